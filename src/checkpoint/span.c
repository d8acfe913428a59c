#include "checkpoint/span.h"

#include <stdatomic.h>

#include "base/error.h"
#include "base/numbers.h"

/* Enough that a system call costs little, and few enough that one matrix occupies every thread. */
enum { PIECE_BYTES = 512 << 10 };

/* Work on spans of one size, a piece in each task. It ends at the first fault or difference. */
typedef struct job {
    mr_span first, second;
    char *memory; /* the destination; for a comparison, two pieces for each worker */
    atomic_bool ended;
    mr_error fault; /* set by the task that ended the job */
} job;

mr_span mr_span_part(mr_span span, size_t start, size_t size)
{
    if (span.data) span.data = (const char *)span.data + start;
    if (span.rows.run)
        span.rows.skipped += start;
    else
        span.offset += start;
    span.size = size;
    return span;
}

mr_span mr_span_columns(mr_span span, size_t row_bytes, size_t start, size_t size)
{
    if (size == row_bytes) return span;
    span = mr_span_part(span, start, span.size / row_bytes * size);
    span.rows = (mr_stride){.run = size, .stride = row_bytes};
    return span;
}

static mr_span piece_of(mr_span span, size_t index)
{
    size_t start = index * PIECE_BYTES;
    return mr_span_part(span, start, MR_MIN(span.size - start, (size_t)PIECE_BYTES));
}

static mr_status read_whole(void *to, mr_span span, mr_error *err)
{
    if (span.rows.run)
        return mr_file_read_strided(to, span.file, span.offset, span.rows, span.size, err);
    if (span.file) return mr_file_read_range(to, span.file, span.offset, span.size, err);
    if (span.size) memcpy(to, span.data, span.size);
    return MR_OK;
}

static void end_job(job *self, const mr_error *fault)
{
    if (!atomic_exchange(&self->ended, true)) self->fault = *fault;
}

static mr_status run_job(job *self, mr_task *task, mr_pool *pool, mr_error *err)
{
    mr_pool_run(pool, MR_DIVIDE_UP(self->first.size, PIECE_BYTES), task, self);
    return self->fault.status == MR_OK ? MR_OK : mr_fail_again(err, &self->fault);
}

static void read_piece(void *context, size_t index, int worker)
{
    (void)worker;
    job *self = context;
    mr_error fault;
    if (!self->ended &&
        read_whole(self->memory + index * PIECE_BYTES, piece_of(self->first, index), &fault))
        end_job(self, &fault);
}

mr_status mr_span_read(void *to, mr_span span, mr_pool *pool, mr_error *err)
{
    if (!pool) return read_whole(to, span, err);
    return run_job(&(job){.first = span, .memory = to}, read_piece, pool, err);
}

mr_status mr_span_view(const void **bytes, mr_span span, mr_buffer *scratch, mr_pool *pool,
                       mr_error *err)
{
    *bytes = span.data;
    if (!span.file) return MR_OK;
    if (!mr_reserve(&scratch->data, &scratch->capacity, span.size + 1)) return mr_fail_memory(err);
    *bytes = scratch->data;
    return mr_span_read(scratch->data, span, pool, err);
}

mr_status mr_span_load(mr_span *span, mr_arena *arena, mr_pool *pool, mr_error *err)
{
    if (!span->file) return MR_OK;
    void *bytes = mr_arena_alloc(arena, span->size, 1);
    if (!bytes) return mr_fail_memory(err);
    MR_TRY(mr_span_read(bytes, *span, pool, err));
    *span = (mr_span){.data = bytes, .size = span->size};
    return MR_OK;
}

static void compare_piece(void *context, size_t index, int worker)
{
    job *self = context;
    if (self->ended) return;
    mr_span first = piece_of(self->first, index), second = piece_of(self->second, index);
    char *a = self->memory + (size_t)worker * 2 * PIECE_BYTES, *b = a + PIECE_BYTES;
    mr_error fault = {0};
    if (read_whole(a, first, &fault) || read_whole(b, second, &fault) ||
        !mr_same_bytes(a, b, first.size))
        end_job(self, &fault);
}

mr_status mr_spans_compare(bool *equal, mr_span a, mr_span b, mr_pool *pool, mr_error *err)
{
    *equal = false;
    if (a.size != b.size) return MR_OK;
    job self = {a, b, .memory = mr_alloc(2 * (size_t)mr_pool_size(pool), PIECE_BYTES)};
    if (!self.memory) return mr_fail_memory(err);
    mr_status status = run_job(&self, compare_piece, pool, err);
    mr_free(self.memory);
    *equal = !self.ended;
    return status;
}
