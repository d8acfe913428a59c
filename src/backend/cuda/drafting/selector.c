/* The candidate selector of DFlash 2, in two kernels. See mr_selector_op. */
#include "backend/cuda/drafting/arguments.h"
#include "backend/cuda/runtime/compiler.h"
#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/weights/matrix.h"

/* For 16 of 248,320 logits, chunks of 128 make both of selector_top_k's selections equally long.
 * The maxima of a row must fit in one block's registers, which limits the vocabulary. */
enum { CHUNK = 128, WARP_CHUNKS = 4, WARPS = 8, MAX_VOCABULARY = 1 << 20 };

typedef struct selector {
    mr_prepared base;
    mr_gpu_matrix *predecessors, *successors;
    mr_kernel *top_k, *walk;
    int32_t n_chunks;
} selector;

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const selector *self = (const selector *)prepared;
    unsigned long long *keys = gpu->scratch[MR_SCRATCH_SUMS].memory;
    mr_selector_arguments a = {
        .logits = operands->src[0],
        .hidden = operands->src[1],
        .predecessors = self->predecessors->arrays.elements,
        .successors = self->successors->arrays.elements,
        .chunk_maxima = keys,
        .candidates = keys + (size_t)batch->n_logit_rows * self->n_chunks,
        .counters = gpu->scratch[MR_SCRATCH_COUNTERS].memory,
        .tokens = batch->tokens,
        .slots = batch->slots,
        .first_token = batch->first_token,
        .starts = batch->round.starts,
        .params = (const mr_draft_sampling *)batch->round.params,
        .drafts = batch->round.drafts,
        .n_drafts = batch->n_logit_rows / batch->n_sequences,
    };
    mr_grid grid = {MR_DIVIDE_UP(self->n_chunks, WARPS * WARP_CHUNKS), batch->n_logit_rows, 1};
    MR_TRY(mr_launch(gpu, self->top_k, grid, &a, err));
    MR_TRY(mr_launch(gpu, self->walk, (mr_grid){batch->n_sequences, 1, 1}, &a, err));
    gpu->pdl_next = false; /* the next kernel may read the drafts before its PDL wait */
    return MR_OK;
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    mr_matrix_release(gpu, ((selector *)prepared)->predecessors);
    mr_matrix_release(gpu, ((selector *)prepared)->successors);
}

mr_status mr_gpu_check_selector(const mr_op *op, mr_error *err)
{
    int32_t vocabulary = op->selector.successors->rows;
    if (vocabulary <= MAX_VOCABULARY) return MR_OK;
    return mr_fail(err, MR_ERR_UNSUPPORTED,
                   "on the GPU, DFlash 2 takes a vocab_size of at most %d, not %d", MAX_VOCABULARY,
                   vocabulary);
}

mr_status mr_gpu_prepare_selector(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                                  const mr_limits *limits, mr_error *err)
{
    const mr_selector_op *s = &op->selector;
    int32_t vocabulary = s->successors->rows;
    selector *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    *self = (selector){{run, release}, .n_chunks = MR_DIVIDE_UP(vocabulary, CHUNK)};
    *out = &self->base;
    mr_float_type type = op->activation_type;
    MR_TRY(mr_matrix_acquire(&self->predecessors, gpu, &s->predecessors, 1, 1, type, err));
    MR_TRY(mr_matrix_acquire(&self->successors, gpu, &s->successors, 1, 1, type, err));
    size_t rows = limits->logit_rows;
    mr_scratch_want(gpu, MR_SCRATCH_SUMS, rows * (self->n_chunks + s->top_k) * sizeof(uint64_t));
    mr_scratch_want(gpu, MR_SCRATCH_COUNTERS, rows * sizeof(unsigned));

    mr_buffer top_k = {0}, walk = {0};
    mr_buffer_printf(&top_k, "VOCABULARY=%d LOGITS_PITCH=%d TOP_K=%d ", vocabulary,
                     op->src[0].width, s->top_k);
    mr_buffer_printf(&top_k, "CHUNK=%d WARP_CHUNKS=%d WARPS=%d ", CHUNK, WARP_CHUNKS, WARPS);
    MR_TRY(mr_kernel_request(&self->top_k, gpu, "selector_top_k", &top_k, WARPS, 0, err));
    mr_buffer_printf(&walk, "ACTIVATION=%s RANK=%d CODEBOOK_PITCH=%d ", mr_type_define(type),
                     s->successors->columns, self->successors->format.pitch);
    mr_buffer_printf(&walk, "HIDDEN_PITCH=%d TOP_K=%d MAX_DRAFTS=%d ", op->src[1].width, s->top_k,
                     MR_MAX_DRAFTS);
    return mr_kernel_request(&self->walk, gpu, "selector_walk", &walk, s->top_k, 0, err);
}
