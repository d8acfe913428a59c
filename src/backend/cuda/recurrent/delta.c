/* The gated delta rule (Gated DeltaNet), host side. Sequences with one new token run the recurrent
 * form, delta_decode. The others run the chunked form: delta_solve, delta_scan and delta_norm.
 * Rounds of speculation run delta_recurrent, and under --deterministic all sequences do. A run is
 * the new tokens that one sequence has in a step. */
#include <assert.h>

#include "backend/cuda/recurrent/arguments.h"
#include "backend/cuda/runtime/compiler.h"
#include "backend/cuda/runtime/memory.h"

enum {
    CHUNK = MR_DELTA_CHUNK,
    MIN_HEAD_SIZE = 16,
    MAX_HEAD_SIZE = 128, /* 16 columns of a larger state would not fit a warp's registers */
    MAX_TAPS = 4,
    /* Bounds the scratch: each run may end in a chunk that is nearly empty, yet takes full room. */
    RUNS_PER_LAUNCH = 16,
    SOLVE_WARPS = 4,
    NORM_WARPS = 8,
    HISTORY_WARPS = 8,
    SLICE_BYTES = CHUNK * 16 * 2,
};

typedef struct gpu_delta {
    mr_prepared base;
    mr_delta_op op;
    mr_kernel *decode, *solve, *scan, *norm, *recurrent, *history;
    int32_t scan_warps;
    mr_delta_arguments constants;
} gpu_delta;

static mr_status prefill(mr_gpu *gpu, const gpu_delta *self, mr_delta_arguments a,
                         const mr_batch *batch, mr_error *err)
{
    int32_t heads = self->op.n_value_heads, size = self->op.value_size;
    a.chunks = gpu->scratch[MR_SCRATCH_SUMS].memory;
    for (a.first = batch->n_single; a.first < batch->n_sequences; a.first += RUNS_PER_LAUNCH) {
        int32_t runs = MR_MIN(batch->n_sequences - a.first, RUNS_PER_LAUNCH);
        mr_grid chunks = {heads, MR_DIVIDE_UP(batch->longest_run, CHUNK), runs};
        mr_grid slices = {size / 16 / self->scan_warps, heads, runs};
        MR_TRY(mr_launch(gpu, self->solve, chunks, &a, err));
        MR_TRY(mr_launch(gpu, self->scan, slices, &a, err));
    }
    a.first = batch->n_single;
    mr_grid rows = {batch->n_tokens - a.first, MR_DIVIDE_UP(heads * size, 256 * NORM_WARPS), 1};
    return mr_launch(gpu, self->norm, rows, &a, err);
}

static mr_status run_recurrent(mr_gpu *gpu, const gpu_delta *self, mr_delta_arguments a,
                               const mr_batch *batch, mr_error *err)
{
    a.in_round = (short)(batch->round.n_tokens > 0),
    a.first_draft = (short)batch->round.first_draft;
    assert(!a.in_round || a.first_draft + batch->longest_run <= self->op.round_tokens);
    a.n_resident = 2 * gpu->card.n_sms;
    mr_grid heads = {self->op.n_value_heads, batch->n_sequences, 1};
    size_t slice = mr_delta_state_bytes(&self->op);
    bool is_last = self->op.cache.layer_offset + 2 * slice > a.state_bytes;
    if (!is_last && (int)(heads.x * heads.y) <= gpu->card.n_sms)
        a.next_layer = (int)(slice / sizeof(float));
    MR_TRY(mr_launch(gpu, self->recurrent, heads, &a, err));
    if (a.in_round || batch->n_single == batch->n_sequences) return MR_OK;
    a.first = batch->n_single;
    mr_grid channels = {MR_DIVIDE_UP(mr_delta_channels(&self->op), 32 * HISTORY_WARPS),
                        batch->n_sequences - a.first, 1};
    return mr_launch(gpu, self->history, channels, &a, err);
}

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const gpu_delta *self = (const gpu_delta *)prepared;
    mr_delta_arguments a = self->constants;
    a.input = operands->src[0], a.output = operands->dst;
    a.states = (unsigned char *)operands->cache + self->op.cache.layer_offset;
    a.positions = batch->positions, a.first_token = batch->first_token;
    a.old_states = batch->old_states, a.new_states = batch->new_states;
    a.n_single = batch->n_single;
    if (batch->round.n_tokens || gpu->config.deterministic)
        return run_recurrent(gpu, self, a, batch, err);

    /* Two blocks of the decode kernel fit on an SM. With an odd number of blocks, each meets heads
     * at all phases of their logs. */
    mr_grid heads = {MR_MIN(batch->n_single * self->op.n_value_heads, 2 * gpu->card.n_sms - 1), 1,
                     1};
    if (batch->n_single > 0) MR_TRY(mr_launch(gpu, self->decode, heads, &a, err));
    return batch->n_single < batch->n_sequences ? prefill(gpu, self, a, batch, err) : MR_OK;
}

/* ---- Preparing ------------------------------------------------------------------------------- */

static mr_buffer shape_defines(const mr_op *op)
{
    const mr_delta_op *d = &op->delta;
    mr_buffer defines = {0};
    mr_buffer_printf(&defines,
                     "ACTIVATION=%s KEY_HEADS=%d VALUE_HEADS=%d KEY_SIZE=%d VALUE_SIZE=%d TAPS=%d ",
                     mr_type_define(op->activation_type), d->n_key_heads, d->n_value_heads,
                     d->key_size, d->value_size, d->taps);
    mr_buffer_printf(&defines, "RING_ROWS=%d ROUND_TOKENS=%d ", mr_delta_ring_rows(d),
                     d->round_tokens);
    mr_buffer_printf(&defines, "LOG_PERIOD=%d LOG_CAPACITY=%d LOG_FLOATS=%zu ", MR_DELTA_LOG_PERIOD,
                     mr_delta_log_capacity(d), mr_delta_log(d, 1) - mr_delta_log(d, 0));
    mr_buffer_printf(&defines, "INPUT_PITCH=%d Z_COLUMN=%d A_COLUMN=%d B_COLUMN=%d ",
                     op->src[0].width, d->z_column, d->a_column, d->b_column);
    return defines;
}

static mr_status request_decode(gpu_delta *self, mr_gpu *gpu, const mr_op *op, mr_error *err)
{
    const mr_delta_op *d = &op->delta;
    mr_buffer defines = shape_defines(op);
    /* struct Shared in delta_decode.cu: S, two logs, q | k | v, the norm, and a few sums. */
    size_t floats = (size_t)(d->key_size + 2) * d->value_size +
                    2 * mr_delta_log_entry(d, MR_DELTA_LOG_PERIOD - 1) + 2 * (size_t)d->key_size +
                    32;
    return mr_kernel_request(&self->decode, gpu, "delta_decode", &defines, d->value_size / 16,
                             (int)(floats * sizeof(float)), err);
}

static mr_status request_recurrent(gpu_delta *self, mr_gpu *gpu, const mr_op *op, mr_error *err)
{
    const mr_delta_op *d = &op->delta;
    /* struct Shared in delta_recurrent.cu: a log, the convolution's weights and 16-bit inputs, a
     * token and its output for each warp, and the norm. */
    int32_t own = 2 * d->key_size + d->value_size, warps = d->value_size / 16;
    int32_t floats = (int32_t)mr_delta_log_entry(d, mr_delta_log_capacity(d)) + own * d->taps +
                     (d->taps - 1 + warps) * own / 2 + warps * (own + 4 + d->value_size) +
                     d->value_size;
    mr_buffer defines = shape_defines(op);
    MR_TRY(mr_kernel_request(&self->recurrent, gpu, "delta_recurrent", &defines, warps,
                             floats * (int)sizeof(float), err));
    if (!gpu->config.deterministic) return MR_OK;
    defines = shape_defines(op);
    mr_buffer_printf(&defines, "WARPS=%d ", HISTORY_WARPS);
    return mr_kernel_request(&self->history, gpu, "delta_history", &defines, HISTORY_WARPS, 0, err);
}

/* The byte counts mirror the structs of delta_chunk.cuh and delta_solve.cu, which assert them. */
static mr_status request_prefill(gpu_delta *self, mr_gpu *gpu, const mr_op *op,
                                 const mr_limits *limits, mr_error *err)
{
    const mr_delta_op *d = &op->delta;
    int32_t keys = CHUNK * (d->key_size + 8) * 2, lower = CHUNK * (CHUNK + 16), column = CHUNK * 4;
    int32_t factors = 2 * (keys + lower + column), slices = d->value_size / 16;
    int32_t chunk_bytes = factors + slices * SLICE_BYTES;
    size_t n_chunks = limits->tokens / CHUNK + MR_MIN(limits->sequences, RUNS_PER_LAUNCH);
    mr_scratch_want(gpu, MR_SCRATCH_SUMS, n_chunks * d->n_value_heads * chunk_bytes);

    mr_buffer defines = shape_defines(op);
    mr_buffer_printf(&defines, "CHUNK_BYTES=%d ", chunk_bytes);
    MR_TRY(mr_kernel_request(&self->solve, gpu, "delta_solve", &defines, SOLVE_WARPS,
                             2 * keys + (CHUNK + 6) * column, err));

    /* One warp for each of an SM's four tensor cores, or fewer if two stages would not fit. */
    int32_t warps = MR_MIN(slices, 4);
    while (warps > 1 && 2 * (factors + warps * SLICE_BYTES) > gpu->shared_bytes) warps /= 2;
    int32_t stage = factors + warps * SLICE_BYTES, stages = 3 * stage <= gpu->shared_bytes ? 3 : 2;
    self->scan_warps = warps;
    defines = shape_defines(op);
    mr_buffer_printf(&defines, "CHUNK_BYTES=%d WARPS=%d STAGES=%d ", chunk_bytes, warps, stages);
    MR_TRY(mr_kernel_request(&self->scan, gpu, "delta_scan", &defines, warps, stages * stage, err));

    defines = shape_defines(op);
    mr_buffer_printf(&defines, "WARPS=%d ", NORM_WARPS);
    return mr_kernel_request(&self->norm, gpu, "delta_norm", &defines, NORM_WARPS, 0, err);
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    const mr_delta_arguments *a = &((gpu_delta *)prepared)->constants;
    const float *arrays[] = {a->convolution, a->decay, a->a_bias, a->norm};
    for (size_t i = 0; i < MR_COUNT(arrays); i++) mr_gpu_release(&gpu->device, (void *)arrays[i]);
}

static bool is_supported_size(int32_t size)
{
    return size >= MIN_HEAD_SIZE && size <= MAX_HEAD_SIZE && (size & (size - 1)) == 0;
}

mr_status mr_gpu_check_delta(const mr_op *op, mr_error *err)
{
    const mr_delta_op *d = &op->delta;
    if (!is_supported_size(d->key_size) || !is_supported_size(d->value_size) || d->taps > MAX_TAPS)
        return mr_fail(
            err, MR_ERR_UNSUPPORTED,
            "the model's gated-delta heads are %d by %d with %d taps, but on a GPU each size "
            "must be 16, 32, 64 or 128, with at most %d taps; use --device cpu",
            d->key_size, d->value_size, d->taps, MAX_TAPS);
    if (op->src[0].type != op->activation_type || op->dst.type != op->activation_type ||
        op->dst.width != d->n_value_heads * d->value_size || !d->norm.weight)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "on the GPU, the delta rule takes one 16-bit type throughout, a norm, and "
                       "an output that is as wide as its values");
    return MR_OK;
}

mr_status mr_gpu_prepare_delta(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                               const mr_limits *limits, mr_error *err)
{
    gpu_delta *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    const mr_delta_op *d = &op->delta;
    *self = (gpu_delta){{run, release}, .op = *d};
    *out = &self->base;

    mr_delta_arguments *a = &self->constants;
    a->state_bytes = d->cache.page_bytes, a->epsilon = d->norm.epsilon;
    size_t weights = (size_t)mr_delta_channels(d) * d->taps, heads = d->n_value_heads;
    MR_TRY(mr_gpu_constant(&a->convolution, gpu, d->convolution, weights * sizeof(float), err));
    MR_TRY(mr_gpu_constant(&a->decay, gpu, d->decay, heads * sizeof(float), err));
    MR_TRY(mr_gpu_constant(&a->a_bias, gpu, d->a_bias, heads * sizeof(float), err));
    MR_TRY(mr_gpu_constant(&a->norm, gpu, d->norm.weight, d->value_size * sizeof(float), err));

    if (d->round_tokens || gpu->config.deterministic) MR_TRY(request_recurrent(self, gpu, op, err));
    if (gpu->config.deterministic) return MR_OK;
    MR_TRY(request_decode(self, gpu, op, err));
    return request_prefill(self, gpu, op, limits, err);
}
