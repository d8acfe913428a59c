/* One random matrix in any storage format. sources/random.c makes whole models of these. */
#pragma once

#include "checkpoint/dialect.h"

/* The format of an mr_weight, without its size or its data. */
typedef struct mr_storage {
    mr_code code;
    int32_t group_rows, group_columns; /* 0 without a grid */
    mr_float_type scale_type;
    bool zeros, offsets, row_factors, permutation;
    mr_input_scheme input;
} mr_storage;

/* Gives `weight`, which has its name and size, this format and no elements. The arrays that the
 * format has point to a placeholder, which is enough to measure and name it. */
void mr_weight_outline(mr_weight *weight, const mr_storage *storage);

/* The same with real arrays, unless the context wants only sizes. */
mr_status mr_weight_randomize(mr_weight *weight, const mr_storage *storage,
                              const mr_load_context *context, mr_error *err);

/* Gives a random weight that is not quantised its elements, which a device would otherwise make in
 * a way of its own. They come from its name. `gains` is NULL, or has a factor for each row. */
mr_status mr_weight_fill_random(mr_weight *weight, const float *gains, mr_arena *arena,
                                mr_error *err);
