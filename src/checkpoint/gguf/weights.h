/* From a GGUF tensor to an mr_weight, without loss. */
#pragma once

#include "checkpoint/dialect.h"

/* The matrix to make of a tensor, whose rows are counted through all dimensions but the last. The
 * caller has checked that they exist. */
typedef struct mr_gguf_selection {
    int64_t first_row;
    int32_t rows;
    const int32_t *row_order; /* NULL, or the stored row of each, counted from first_row */
    /* If there is a column_order, run i of `run` columns is the stored run column_order[i]. */
    const int32_t *column_order;
    int32_t run;
} mr_gguf_selection;

/* A quantised matrix is deferred. Plain rows stay in the file, or if reordered go to the arena. */
mr_status mr_gguf_read_matrix(mr_weight *out, const mr_tensor *tensor,
                              const mr_gguf_selection *selection, const mr_load_context *context,
                              mr_error *err);
