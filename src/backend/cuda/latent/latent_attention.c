/* Latent attention, host side. latent_prologue caches the new tokens and makes their queries.
 * Prompts then take the expanded form where it suits them. All other sequences take the absorbed
 * form: those that decode, the runs of a round, and prompts that are short for their contexts. */
#include "backend/cuda/latent/absorbed.h"
#include "backend/cuda/latent/expanded.h"
#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/weights/matrix.h"

enum { PROLOGUE_WARPS = 8 };
enum { MAX_RANK = 512, MAX_ROPE_WIDTH = 64, MAX_PLAIN_SIZE = 256 }; /* that the registers hold */

typedef struct latent_attention {
    mr_prepared base;
    mr_latent_attention_op op;
    mr_gpu_matrix *up_projection;
    mr_kernel *prologue;
    mr_absorbed_form absorbed;
    mr_expanded_form expanded;
    mr_latent_arguments constants; /* those that are the same in every step */
} latent_attention;

static mr_status run_prologue(mr_gpu *gpu, const latent_attention *self, mr_latent_arguments a,
                              int32_t n_tokens, mr_error *err)
{
    int32_t slices = self->op.n_heads * MR_DIVIDE_UP(self->op.rank, MR_LATENT_ABSORB_COLUMNS);
    if (slices)
        a.token_groups = MR_MIN(mr_token_groups(gpu, slices),
                                MR_DIVIDE_UP(a.n_absorbed_tokens, MR_LATENT_ABSORB_TOKENS));
    mr_grid grid = {slices * a.token_groups + n_tokens, 1, 1};
    return mr_launch(gpu, self->prologue, grid, &a, err);
}

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const latent_attention *self = (const latent_attention *)prepared;
    const mr_latent_attention_op *op = &self->op;
    mr_latent_arguments a = self->constants;
    a.latents = operands->src[0], a.queries = operands->src[1], a.output = operands->dst;
    a.cache = (unsigned char *)operands->cache + op->cache.layer_offset;
    a.positions = batch->positions, a.sequences = batch->sequences;
    a.first_token = batch->first_token, a.n_sequences = batch->n_sequences;
    a.first_page = batch->first_page[op->cache.pool], a.pages = batch->pages;
    a.in_model_step = operands->next_linear != NULL;
    a.absorbed_queries = gpu->scratch[MR_SCRATCH_INTERMEDIATE].memory;
    a.expanded_queries = gpu->scratch[MR_SCRATCH_INPUT].memory;

    bool expands = mr_expanded_suits(&self->expanded, batch);
    a.n_absorbed_sequences = expands ? batch->n_single : batch->n_sequences;
    a.n_absorbed_tokens = expands ? batch->n_single : batch->n_tokens;
    MR_TRY(run_prologue(gpu, self, a, batch->n_tokens, err));
    if (expands) MR_TRY(mr_expanded_run(gpu, &self->expanded, op, a, batch, err));
    if (!op->n_heads || !a.n_absorbed_tokens) return MR_OK;
    return mr_absorbed_run(gpu, &self->absorbed, op, a, expands ? 1 : batch->longest_run, err);
}

/* ---- Preparing ------------------------------------------------------------------------------- */

mr_status mr_gpu_check_latent_attention(const mr_op *op, mr_error *err)
{
    const mr_latent_attention_op *l = &op->latent_attention;
    if ((l->rank | l->rope.width | l->plain_size | l->value_size) % 16 || l->rank > MAX_RANK ||
        l->rope.width > MAX_ROPE_WIDTH || l->plain_size > MAX_PLAIN_SIZE || !l->rope.width ||
        (l->n_heads && !l->plain_size))
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "the model's kv_lora_rank, qk_rope_head_dim, qk_nope_head_dim and "
                       "v_head_dim are %d, %d, %d and %d, but on a GPU they must be positive "
                       "multiples of 16, and the first three at most %d, %d and %d; use --device "
                       "cpu",
                       l->rank, l->rope.width, l->plain_size, l->value_size, MAX_RANK,
                       MAX_ROPE_WIDTH, MAX_PLAIN_SIZE);
    if (op->src[0].width % 8)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "the model's q_lora_rank is %d, but on a GPU it must be a multiple of 8; "
                       "use --device cpu",
                       op->src[0].column);
    mr_float_type type = op->activation_type;
    if (op->src[0].type != type || l->cache.type != type ||
        (l->n_heads && (op->src[1].type != type || op->dst.type != type)))
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "on the GPU, latent attention takes one 16-bit type throughout");
    if (l->n_heads && !(l->scale > 0))
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "on the GPU, attention's score scale must be positive");
    return MR_OK;
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    latent_attention *self = (latent_attention *)prepared;
    mr_expanded_release(gpu, &self->expanded);
    mr_matrix_release(gpu, self->up_projection);
    mr_gpu_release(&gpu->device, (void *)self->constants.frequencies);
    mr_gpu_release(&gpu->device, (void *)self->constants.latent_norm.weight);
}

static mr_status request_prologue(latent_attention *self, mr_gpu *gpu, const mr_op *op,
                                  mr_error *err)
{
    const mr_latent_attention_op *l = &self->op;
    mr_buffer defines = mr_latent_defines(op);
    mr_buffer_printf(
        &defines,
        "LATENT_PITCH=%d QUERY_PITCH=%d ROPE_NEIGHBOURS=%d QUERY_SCALING=%d EXPANDED_SIZE=%d ",
        op->src[0].width, op->src[1].width, l->rope.pairs_neighbours,
        l->query_scaling.strength != 0, self->expanded.head_size);
    int32_t keys = l->n_heads ? l->plain_size * (MR_LATENT_ABSORB_COLUMNS + 8) * 2 : 0;
    int32_t rotations = l->rope.width * (int32_t)sizeof(float);
    return mr_kernel_request(&self->prologue, gpu, "latent_prologue", &defines, PROLOGUE_WARPS,
                             MR_MAX(keys, rotations), err);
}

mr_status mr_gpu_prepare_latent_attention(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                                          const mr_limits *limits, mr_error *err)
{
    const mr_latent_attention_op *l = &op->latent_attention;
    latent_attention *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    *self = (latent_attention){{run, release}, .op = *l};
    *out = &self->base;

    mr_latent_arguments *a = &self->constants;
    *a = (mr_latent_arguments){.page_bytes = l->cache.page_bytes,
                               .latent_norm.epsilon = l->latent_norm.epsilon,
                               .rope_gain = l->rope.gain,
                               .scale = l->scale,
                               .query_strength = l->query_scaling.strength,
                               .query_period = l->query_scaling.period,
                               .query_offset = l->query_scaling.offset,
                               .first_seen = l->skips_first};
    MR_TRY(mr_gpu_constant(&a->frequencies, gpu, l->rope.frequencies,
                           l->rope.width / 2 * sizeof(float), err));
    MR_TRY(mr_gpu_constant(&a->latent_norm.weight, gpu, l->latent_norm.weight,
                           l->rank * sizeof(float), err));
    if (l->n_heads) {
        MR_TRY(mr_matrix_acquire(&self->up_projection, gpu, &l->up_projection, 1, 1,
                                 op->activation_type, err));
        a->up_projection = (const unsigned short *)self->up_projection->arrays.elements;
        MR_TRY(mr_absorbed_prepare(&self->absorbed, gpu, op, limits, err));
        MR_TRY(mr_expanded_prepare(&self->expanded, gpu, op, limits, err));
    }
    return request_prologue(self, gpu, op, err);
}
