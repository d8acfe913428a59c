/* Uploads of weights and other large arrays. They use several threads, each double-buffered in
 * pinned memory, because one thread reads a cached file at 2 GB/s and the bus carries 50. */
#pragma once

#include "backend/cuda/runtime/gpu.h"

typedef struct mr_transfer mr_transfer;

/* Writes rows [first, first + count) of a transfer to `out`, in the device's layout. Any rows of
 * the second array follow them. `scratch` is room for viewing up to two spans. */
typedef mr_status mr_row_writer(void *out, const mr_transfer *transfer, size_t first, size_t count,
                                mr_buffer scratch[2], mr_error *err);

struct mr_transfer {
    char *to;
    size_t n_rows, row_bytes;
    mr_row_writer *write_rows; /* NULL copies `span` as it is */
    mr_span span;
    const void *source, *layout; /* for the writer; they outlive the transfer */
    char *second_to;             /* a second array of as many rows, which the writer makes too */
    size_t second_row_bytes;     /* 0 if there is none */
};

mr_status mr_upload_start(mr_gpu *gpu, const mr_transfer *transfer, mr_error *err);

/* Waits for every transfer, and frees the pinned memory. */
mr_status mr_upload_finish(mr_gpu *gpu, mr_error *err);
