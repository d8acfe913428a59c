/* Bytes that lie in host memory or still in a file. Files are read and never mapped: a mapping
 * would follow a file that is overwritten, and raise SIGBUS for one that is truncated. */
#pragma once

#include "base/buffer.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/threads.h"

typedef struct mr_span {
    const void *data; /* with no promise of alignment; NULL if the bytes are in `file` */
    size_t size;
    const mr_file *file;
    uint64_t offset; /* in the file */
    mr_stride rows;  /* zero, unless the bytes are not adjacent there */
    bool deferred;   /* they are nowhere yet, and cannot be read: see mr_weight.deferred */
} mr_span;

static inline bool mr_span_exists(mr_span span)
{
    return span.data || span.file || span.deferred;
}

mr_span mr_span_part(mr_span span, size_t start, size_t size);

/* The same part of each row of `row_bytes`, of a span that is in one piece in a file. */
mr_span mr_span_columns(mr_span span, size_t row_bytes, size_t start, size_t size);

/* These fail, naming the file, if it has changed since it was opened. `pool` may be NULL. */

/* Copies the bytes. */
mr_status mr_span_read(void *to, mr_span span, mr_pool *pool, mr_error *err);

/* Gives the bytes where they lie in memory, or reads them over whatever `scratch` held. */
mr_status mr_span_view(const void **bytes, mr_span span, mr_buffer *scratch, mr_pool *pool,
                       mr_error *err);

/* Moves a span that is in a file to `arena`, and leaves any other as it is. */
mr_status mr_span_load(mr_span *span, mr_arena *arena, mr_pool *pool, mr_error *err);

mr_status mr_spans_compare(bool *equal, mr_span a, mr_span b, mr_pool *pool, mr_error *err);
