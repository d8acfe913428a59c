/* Paged attention, host side. Sequences with one new token run attention_decode. The others run
 * cache_write, and then attention_hopper or attention_prefill; or, in a round of speculation, the
 * kernels of verify.c. Sparse attention runs cache_write and the kernels of sparse.c. */
#include "backend/cuda/attention/attention.h"

#include <math.h>

#include "backend/cuda/attention/heads.h"
#include "backend/cuda/runtime/memory.h"

/* The most value columns whose accumulators fit a warp's registers, at 16 query rows. Prefill takes
 * a head of twice this size in two slices. */
enum { MAX_V_SLICE = 256 };
enum { MAX_SPLITS = 64, MIN_SPLITS = 4 };

/* Split-KV is off for a decode grid of this many blocks or more. There, launching a second split
 * for each block, which is mostly idle, costs more than it is likely to gain. */
static size_t split_limit(const mr_gpu *gpu)
{
    bool forced = gpu->config.attention == MR_ATTENTION_SPLIT;
    return forced ? SIZE_MAX : 8 * (size_t)gpu->card.n_sms;
}

/* Launches decode attention, with enough splits to give every SM a block. A large batch fills the
 * GPU without them, but keeps a few for its longest sequences. The grid does not depend on the
 * context lengths, so one CUDA graph serves them all. */
static mr_status decode(mr_gpu *gpu, const mr_attention *self, mr_attention_arguments a,
                        int32_t n_sequences, mr_error *err)
{
    const mr_device_config *config = &gpu->config;
    int32_t blocks = self->plan->head_tiles * n_sequences, fit = gpu->card.n_sms / blocks;
    a.splits_to_fill = MR_MAX(1, MR_MIN(fit, MAX_SPLITS));
    a.min_split_tokens = self->plan->min_split_tokens;
    int32_t splits = config->attention == MR_ATTENTION_DIRECT || (size_t)blocks >= split_limit(gpu)
                         ? 1
                         : MR_MAX(a.splits_to_fill, fit ? MIN_SPLITS : 2);
    /* Polling must not deadlock. Up to `blocks` blocks poll, and while they are fewer than the SMs,
     * one SM is always left for the splits that they wait for, in whatever order blocks start.
     * Under MIG, n_sms counts our instance's SMs; under MPS, other processes may hold any of
     * them. */
    a.polls = blocks < gpu->card.n_sms && !gpu->card.under_mps;
    a.split_buffers = gpu->scratch[MR_SCRATCH_COUNTERS].memory;
    return mr_launch(gpu, self->plan->decode,
                     (mr_grid){self->plan->head_tiles, n_sequences, splits}, &a, err);
}

static mr_status write_cache(mr_gpu *gpu, const mr_attention *self, const mr_attention_arguments *a,
                             int32_t n_tokens, mr_error *err)
{
    enum { HEADS_PER_BLOCK = 16 };
    const mr_attention_op *op = &self->op.attention;
    int32_t rounds = MR_DIVIDE_UP(op->n_heads + 2 * op->n_kv_heads, HEADS_PER_BLOCK);
    int32_t blocks_per_token = n_tokens <= gpu->card.n_sms ? rounds : 1;
    return mr_launch(gpu, self->plan->write, (mr_grid){n_tokens, blocks_per_token, 1}, a, err);
}

/* Takes the sequences from a->first on. */
static mr_status prefill(mr_gpu *gpu, const mr_attention *self, const mr_attention_arguments *a,
                         const mr_batch *batch, mr_error *err)
{
    const mr_attention_op *op = &self->op.attention;
    if (!self->plan->prefill)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "on the GPU, a drafter's attention takes a run of %d tokens only in a round "
                       "that it was prepared for",
                       batch->longest_run);
    MR_TRY(write_cache(gpu, self, a, batch->n_tokens - a->first, err));
    int32_t rows = batch->longest_run * (op->n_heads / op->n_kv_heads);
    mr_grid grid = {op->n_kv_heads * self->plan->v_slices,
                    MR_DIVIDE_UP(rows, self->plan->prefill_rows), batch->n_sequences - a->first};
    return mr_launch(gpu, self->plan->prefill, grid, a, err);
}

/* Prompts that are too short for any choice are dense, and the prefill kernel is faster. */
static mr_status run_sparse(mr_gpu *gpu, const mr_attention *self, mr_attention_arguments a,
                            const mr_batch *batch, mr_error *err)
{
    const mr_attention_op *op = &self->op.attention;
    int32_t n_sparse = batch->n_tokens;
    if (self->plan->prefill && !batch->round.n_tokens && batch->n_single < batch->n_tokens &&
        batch->prefill_context <= mr_most_attended(op->sparsity)) {
        a.first = n_sparse = batch->n_single;
        MR_TRY(prefill(gpu, self, &a, batch, err));
        a.first = 0;
    }
    if (!n_sparse) return MR_OK;
    MR_TRY(write_cache(gpu, self, &a, n_sparse, err));
    return mr_sparse_launch(gpu, &self->sparse, op, a, n_sparse, err);
}

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const mr_attention *self = (const mr_attention *)prepared;
    const mr_attention_op *op = &self->op.attention;
    mr_attention_arguments a = self->constants;
    a.queries = operands->src[0], a.keys = operands->src[1], a.values = operands->src[2];
    a.rotated_queries = gpu->scratch[MR_SCRATCH_INPUT].memory;
    a.output = operands->dst;
    /* Only a model has rounds, and its step may end in a drafter's cache writes. */
    a.in_model_step = operands->next_linear || op->round_tokens;
    a.cache = (unsigned char *)operands->cache + op->cache.layer_offset;
    a.positions = batch->positions, a.sequences = batch->sequences,
    a.first_token = batch->first_token;
    a.first_page = batch->first_page[op->cache.pool], a.pages = batch->pages;

    if (!op->n_heads) {
        MR_TRY(write_cache(gpu, self, &a, batch->n_tokens, err));
        /* A later kernel might read these pages before its PDL wait. Within a model's step that
         * would be an attention that writes them too, and there is none. */
        if (!a.in_model_step) gpu->pdl_next = false;
        return MR_OK;
    }
    if (op->sparsity.top_k) return run_sparse(gpu, self, a, batch, err);
    int32_t n_decoded = self->plan->decode ? batch->n_single : 0;
    if (n_decoded < batch->n_tokens && batch->round.n_tokens && self->verify.merge) {
        MR_TRY(write_cache(gpu, self, &a, batch->n_tokens, err));
        return mr_verify_launch(gpu, &self->verify, op, a, batch, err);
    }
    /* Prefill goes first: a sequence may decode from pages that another fills in this step. */
    a.first = n_decoded;
    if (n_decoded < batch->n_tokens) MR_TRY(prefill(gpu, self, &a, batch, err));
    return n_decoded ? decode(gpu, self, a, n_decoded, err) : MR_OK;
}

/* ---- Preparing ------------------------------------------------------------------------------- */

/* The prefill kernels lack these masks, so the operator's other kernels have no fallback. */
static bool has_drafter_mask(const mr_attention_op *op)
{
    return op->skips_first || op->skips_own || op->bidirectional;
}

static mr_status request_decode(mr_attention_plan *plan, mr_gpu *gpu, const mr_op *op,
                                const mr_limits *limits, mr_error *err)
{
    const mr_attention_op *a = &op->attention;
    int32_t gqa_group = a->n_heads / a->n_kv_heads, heads = MR_MIN(gqa_group, 8);
    int32_t row = a->head_size * (int32_t)mr_float_size(a->cache.type);
    int32_t stage = mr_kv_stage_bytes(a), partials = heads * mr_partial_bytes(a);
    int32_t fixed = heads * (a->head_size + 8) * 2 + 2 * row;
    /* A head over 128 needs more registers than two blocks of 8 warps could have on one SM. With 8
     * warps, an H200 reads its pages at 4.2 TB/s at batch 64. Neither blocks of 4 warps nor keeping
     * each layer's pages together is faster. */
    int32_t warps = a->head_size <= 128 ? 8 : 4;
    int32_t stages = MR_MIN((gpu->half_sm_shared_bytes - fixed) / (warps * stage), 6);
    plan->head_tiles = a->n_kv_heads * MR_DIVIDE_UP(gqa_group, 8);
    plan->min_split_tokens = 16 * warps;

    /* Each block has a split-KV partial of 24 bytes for every 4 columns, and at most one
     * counter. */
    size_t blocks =
        MR_MAX(2 * MR_MIN((size_t)plan->head_tiles * limits->sequences, split_limit(gpu)),
               (size_t)MIN_SPLITS * gpu->card.n_sms);
    mr_scratch_want(gpu, MR_SCRATCH_COUNTERS,
                    blocks * ((size_t)heads * a->head_size * 6 + sizeof(unsigned)));
    mr_buffer defines = mr_head_defines(op);
    mr_buffer_printf(&defines, "WARPS=%d STAGES=%d ", warps, stages);
    MR_TRY(mr_kernel_request(&plan->decode, gpu, "attention_decode", &defines, warps,
                             fixed + warps * MR_MAX(stages * stage, partials), err));
    if (!has_drafter_mask(a)) mr_kernel_make_optional(plan->decode, 1);
    return MR_OK;
}

static mr_buffer prefill_defines(const mr_attention_plan *plan, const mr_op *op, int32_t m_tiles,
                                 int32_t keys)
{
    mr_buffer defines = mr_head_defines(op);
    mr_buffer_printf(&defines, "BLOCK_M=%d M_TILES=%d BLOCK_N=%d VALUE_COLUMNS=%d ",
                     plan->prefill_rows, m_tiles, keys, op->attention.head_size / plan->v_slices);
    return defines;
}

static bool suits_hopper(const mr_gpu *gpu, int32_t head_size)
{
    bool whole_slices = head_size == 64 || head_size % 128 == 0;
    return mr_gpu_is_hopper(gpu) && whole_slices;
}

static mr_status request_hopper_prefill(mr_attention_plan *plan, mr_gpu *gpu, const mr_op *op,
                                        mr_error *err)
{
    enum { STAGE_BYTES = 32 << 10, BARRIER_BYTES = 16, MAX_STAGES = 6, WARPS = 12 };
    int32_t row = 2 * op->attention.head_size, keys = MR_MIN(STAGE_BYTES / row, 128);
    plan->prefill_rows = 128;
    int32_t queries = plan->prefill_rows * row, stage = keys * row + BARRIER_BYTES;
    int32_t stages = MR_MIN((gpu->shared_bytes - queries) / stage, MAX_STAGES);
    mr_buffer defines = prefill_defines(plan, op, 1, keys);
    mr_buffer_printf(&defines, "STAGES=%d ", stages);
    MR_TRY(mr_kernel_request(&plan->prefill, gpu, "attention_hopper", &defines, WARPS,
                             queries + stages * stage, err));
    mr_kernel_make_optional(plan->prefill, 1);
    return MR_OK;
}

static mr_status request_portable_prefill(mr_attention_plan *plan, mr_gpu *gpu, const mr_op *op,
                                          mr_error *err)
{
    const mr_attention_op *a = &op->attention;
    /* The largest tile whose accumulators fit a thread's 255 registers, and whose queries, keys and
     * values fit 99 KB of shared memory. */
    int32_t m_tiles = a->head_size <= 128 ? 2 : 1;
    bool small_head = a->head_size <= 96 && a->cache.block_size % 16 == 0;
    int32_t keys = plan->v_slices > 1 ? 16 : small_head ? 64 : 32;
    plan->prefill_rows = 64 * m_tiles;
    int32_t codes = a->cache.type == MR_E4M3 ? keys * a->head_size : 16;
    int32_t bytes = (plan->prefill_rows + keys) * (2 * a->head_size + 16) +
                    keys * (2 * a->head_size / plan->v_slices + 16) + codes;
    mr_buffer defines = prefill_defines(plan, op, m_tiles, keys);
    return mr_kernel_request(&plan->prefill, gpu, "attention_prefill", &defines, 4, bytes, err);
}

/* The scratch for cache_write's rotated queries. */
static void want_queries(mr_gpu *gpu, const mr_attention_op *op, const mr_limits *limits)
{
    mr_scratch_want(gpu, MR_SCRATCH_INPUT,
                    (size_t)limits->tokens * op->n_heads * op->head_size * 2);
}

static mr_status request_prefill(mr_attention_plan *plan, mr_gpu *gpu, const mr_op *op,
                                 const mr_limits *limits, mr_error *err)
{
    const mr_attention_op *a = &op->attention;
    plan->v_slices = MR_DIVIDE_UP(a->head_size, MAX_V_SLICE);
    want_queries(gpu, a, limits);
    return suits_hopper(gpu, a->head_size) ? request_hopper_prefill(plan, gpu, op, err)
                                           : request_portable_prefill(plan, gpu, op, err);
}

mr_status mr_gpu_fall_back_attention(bool *changed, mr_gpu *gpu, mr_error *err)
{
    for (mr_attention_plan *plan = gpu->attention_plans; plan; plan = plan->next) {
        const mr_kernel *prefill = plan->prefill;
        if (mr_kernel_failed(plan->decode)) plan->decode = NULL;
        if (mr_kernel_failed(prefill))
            MR_TRY(request_portable_prefill(plan, gpu, &plan->users->op, err));
        *changed |= plan->prefill != prefill;
        for (mr_attention *user = plan->users; user; user = user->next)
            if (mr_verify_failed(&user->verify)) user->verify = (mr_verify_plan){0};
    }
    return MR_OK;
}

/* Deterministic mode runs everything on the prefill kernel. The kernels round differently, and only
 * prefill's order of summation depends on nothing but the positions. Drafters are exempt, since
 * their results change no reply. Sparse attention runs everything on its own kernel instead. */
static mr_status request_attending(mr_attention_plan *plan, mr_attention *self, mr_gpu *gpu,
                                   mr_error *err)
{
    const mr_attention_op *a = &self->op.attention;
    if (a->sparsity.top_k) {
        want_queries(gpu, a, &self->limits);
        MR_TRY(mr_sparse_request(&self->sparse, gpu, &self->op, err));
        return gpu->config.deterministic
                   ? MR_OK
                   : request_prefill(plan, gpu, &self->op, &self->limits, err);
    }
    bool has_prefill = !has_drafter_mask(a);
    if (has_prefill) MR_TRY(request_prefill(plan, gpu, &self->op, &self->limits, err));
    if (has_prefill && gpu->config.deterministic) return MR_OK;
    if (a->round_tokens > 1)
        MR_TRY(mr_verify_request(&self->verify, gpu, &self->op, has_prefill, err));
    return request_decode(plan, gpu, &self->op, &self->limits, err);
}

/* Requests the operator's kernels, and adds it to the plan for its shape. Equal requests share a
 * kernel, so cache_write identifies the shape. */
static mr_status join_plan(mr_attention *self, mr_gpu *gpu, mr_error *err)
{
    mr_attention_plan wanted = {.next = gpu->attention_plans};
    if (self->op.attention.n_heads) MR_TRY(request_attending(&wanted, self, gpu, err));
    mr_buffer defines = mr_head_defines(&self->op);
    /* A plan without decode must not serve a dense operator of the same shape. */
    if (self->op.attention.sparsity.top_k) mr_buffer_printf(&defines, "SPARSE=1 ");
    MR_TRY(mr_kernel_request(&wanted.write, gpu, "cache_write", &defines, 4, 0, err));

    mr_attention_plan *plan = gpu->attention_plans;
    while (plan && plan->write != wanted.write) plan = plan->next;
    if (!plan) plan = mr_copy(&wanted, sizeof wanted);
    if (!plan) return mr_fail_memory(err);
    if (!plan->users) gpu->attention_plans = plan;
    self->plan = plan;
    self->next = plan->users;
    plan->users = self;
    return MR_OK;
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    mr_attention *self = (mr_attention *)prepared;
    const mr_attention_arguments *a = &self->constants;
    const float *arrays[] = {
        a->frequencies, a->query_norm.weight, a->key_norm.weight, a->value_norm.weight,
        a->sinks,       a->key_scales,        a->value_scales};
    for (size_t i = 0; i < MR_COUNT(arrays); i++) mr_gpu_release(&gpu->device, (void *)arrays[i]);
    if (!self->plan) return;
    MR_UNLINK(&self->plan->users, self);
    if (self->plan->users) return;
    MR_UNLINK(&gpu->attention_plans, self->plan);
    mr_free(self->plan);
}

mr_status mr_gpu_check_attention(const mr_op *op, mr_error *err)
{
    const mr_attention_op *a = &op->attention;
    if (a->head_size % 16 || (a->head_size > MAX_V_SLICE && a->head_size != 2 * MAX_V_SLICE) ||
        a->rope.width % 4)
        return mr_fail(
            err, MR_ERR_UNSUPPORTED,
            "the model's head size is %d, of which RoPE rotates %d, but on a GPU it must "
            "be a multiple of 16 up to %d, or %d, with a multiple of 4 rotated; use "
            "--device cpu",
            a->head_size, a->rope.width, MAX_V_SLICE, 2 * MAX_V_SLICE);
    if (op->src[0].type != op->activation_type ||
        (a->n_heads && op->dst.type != op->activation_type) ||
        (a->cache.type != op->activation_type && a->cache.type != MR_E4M3))
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "on the GPU, attention takes one 16-bit type throughout, or an E4M3 cache");
    if (a->n_heads && !(a->scale > 0))
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "on the GPU, attention's score scale must be positive");
    return a->sparsity.top_k ? mr_sparse_check(a, err) : MR_OK;
}

mr_status mr_gpu_prepare_attention(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                                   const mr_limits *limits, mr_error *err)
{
    mr_attention *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    *self = (mr_attention){{run, release}, .op = *op, .limits = *limits};
    *out = &self->base;

    const mr_attention_op *from = &op->attention;
    mr_attention_arguments *a = &self->constants;
    a->page_bytes = from->cache.page_bytes;
    a->query_strength = from->query_scaling.strength;
    a->query_period = from->query_scaling.period, a->query_offset = from->query_scaling.offset;
    a->rope_gain = from->rope.gain, a->scale = from->scale, a->cap = fabsf(from->cap);
    const mr_device_config *config = &gpu->config;
    if (config->attention == MR_ATTENTION_SPLIT) {
        a->partition = config->attention_partition;
        a->threshold = config->attention_threshold ? config->attention_threshold : a->partition + 1;
    }
    size_t scales = from->n_kv_heads * sizeof(float);
    const float *frequencies = from->rope.width ? from->rope.frequencies : NULL;
    MR_TRY(mr_gpu_constant(&a->frequencies, gpu, frequencies, from->rope.width / 2 * sizeof(float),
                           err));
    MR_TRY(mr_gpu_norm(&a->query_norm, gpu, &from->query_norm, from->head_size, err));
    MR_TRY(mr_gpu_norm(&a->key_norm, gpu, &from->key_norm, from->head_size, err));
    MR_TRY(mr_gpu_norm(&a->value_norm, gpu, &from->value_norm, from->head_size, err));
    MR_TRY(mr_gpu_constant(&a->sinks, gpu, from->sinks, from->n_heads * sizeof(float), err));
    MR_TRY(mr_gpu_constant(&a->key_scales, gpu, from->cache.key_scales, scales, err));
    MR_TRY(mr_gpu_constant(&a->value_scales, gpu, from->cache.value_scales, scales, err));
    return join_plan(self, gpu, err);
}
