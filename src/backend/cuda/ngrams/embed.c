/* The n-gram look-up, host side. The table is pinned host memory, which under unified addressing a
 * kernel reads by the same pointer. It takes none of the card's. */
#include "backend/cuda/ngrams/arguments.h"
#include "backend/cuda/recurrent/state.h"

enum { WARPS = 16, TOKENS = MR_MAX_NGRAM };
_Static_assert(MR_HASHED_TOKENS == MR_MAX_NGRAM, "a head has a multiplier for every token");

typedef struct ngram_embed {
    mr_gpu_recurrence state;
    mr_ngram_embed_arguments constants;
    mr_kernel *kernel;
} ngram_embed;

/* Sequences that decode have their own launch, or a prompt would give each many idle blocks. */
static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const ngram_embed *self = (const ngram_embed *)prepared;
    mr_ngram_embed_arguments a = self->constants;
    a.runs = mr_step_arguments(&self->state, operands, batch);
    a.tokens = batch->tokens, a.slots = batch->slots;
    mr_grid grid = {1, batch->n_single, 1};
    if (grid.y) MR_TRY(mr_launch(gpu, self->kernel, grid, &a, err));
    a.runs.first = batch->n_single;
    grid.x = MR_DIVIDE_UP(batch->longest_run, TOKENS), grid.y = batch->n_sequences - a.runs.first;
    return grid.y ? mr_launch(gpu, self->kernel, grid, &a, err) : MR_OK;
}

/* ---- Preparing ------------------------------------------------------------------------------- */

typedef struct table_chunk {
    void *held;
    mr_host_table table;
    int64_t first, count;
} table_chunk;

static mr_status read_chunk(void *payload, int worker, mr_error *err)
{
    (void)worker;
    const table_chunk *chunk = payload;
    return mr_host_table_read(chunk->held, &chunk->table, chunk->first, chunk->count, NULL, err);
}

/* The upload threads read the table, beside the weights. */
static mr_status start_reading(ngram_embed *self, mr_gpu *gpu, const mr_host_table *table,
                               mr_error *err)
{
    enum { CHUNK_BYTES = 64 << 20 };
    void *held = NULL;
    size_t bytes = mr_host_table_held_bytes(table);
    mr_status status = MR_CU(gpu, err, cuMemHostAlloc, &held, bytes, 0);
    if (status != MR_OK) {
        mr_error_prefix(err, "pinning %zu bytes of host memory for the n-gram table", bytes);
        return status;
    }
    int64_t rows = mr_host_table_held_rows(table);
    int64_t each = (int64_t)MR_DIVIDE_UP(CHUNK_BYTES, mr_host_table_row_bytes(table));
    self->constants.table = held, self->constants.held_rows = rows;
    for (int64_t first = 0; first < rows; first += each) {
        table_chunk chunk = {held, *table, first, MR_MIN(each, rows - first)};
        MR_TRY(mr_work_queue_add(&gpu->uploads, read_chunk, &chunk, sizeof chunk, 0, err));
    }
    return MR_OK;
}

static mr_status upload_heads(ngram_embed *self, mr_gpu *gpu, const mr_ngram_embed_op *op,
                              mr_error *err)
{
    mr_hash_head *heads = mr_alloc(op->n_heads, sizeof *heads);
    if (!heads) return mr_fail_memory(err);
    for (int32_t h = 0; h < op->n_heads; h++) {
        heads[h].first_row = op->heads[h].first_row, heads[h].n_rows = op->heads[h].n_rows;
        for (int32_t i = 0; i < op->heads[h].n_tokens; i++)
            heads[h].multipliers[i] = op->multipliers[i];
    }
    mr_status status =
        mr_gpu_constant(&self->constants.heads, gpu, heads, op->n_heads * sizeof *heads, err);
    mr_free(heads);
    return status;
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    const mr_ngram_embed_arguments *a = &((ngram_embed *)prepared)->constants;
    mr_gpu_release(&gpu->device, (void *)a->heads);
    if (!a->table) return;
    mr_work_queue_wait(&gpu->uploads);
    gpu->driver.cuStreamSynchronize(gpu->stream);
    gpu->driver.cuMemFreeHost((void *)a->table);
}

mr_status mr_gpu_check_ngram_embed(const mr_op *op, mr_error *err)
{
    const mr_ngram_embed_op *own = &op->ngram_embed;
    if (own->table.columns % 8)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "the rows of the model's n-gram table are %d wide, but on a GPU that must "
                       "be a multiple of 8; use --device cpu",
                       own->table.columns);
    if (op->dst.type != op->activation_type || op->dst.width != own->n_heads * own->table.columns)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "on the GPU, the n-gram look-up writes rows of 16 bits without padding");
    return MR_OK;
}

mr_status mr_gpu_prepare_ngram_embed(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                                     const mr_limits *limits, mr_error *err)
{
    (void)limits;
    ngram_embed *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    const mr_ngram_embed_op *own = &op->ngram_embed;
    self->state = (mr_gpu_recurrence){{run, release}, .shape = mr_ngram_embed_recurrence(own)};
    *out = &self->state.base;

    self->constants.scale = own->table.scale, self->constants.end_token = own->end_token;
    MR_TRY(upload_heads(self, gpu, own, err));
    MR_TRY(start_reading(self, gpu, &own->table, err));
    mr_buffer defines = mr_state_defines(op, self->state.shape);
    mr_buffer_printf(&defines, "HEADS=%d COLUMNS=%d TABLE_TYPE=%s TOKENS=%d WARPS=%d ",
                     own->n_heads, own->table.columns, mr_type_define(own->table.type), TOKENS,
                     WARPS);
    return mr_kernel_request(&self->kernel, gpu, "ngram_embed", &defines, WARPS, 0, err);
}
