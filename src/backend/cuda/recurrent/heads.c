#include "backend/cuda/recurrent/heads.h"

enum {
    CHUNK = MR_DELTA_CHUNK,
    /* Bounds the scratch: each run may end in a chunk that is nearly empty, yet takes full room. */
    RUNS_PER_LAUNCH = 16,
    HISTORY_WARPS = 8,
};

static mr_status run_chunks(mr_gpu *gpu, const mr_gpu_heads *self, mr_delta_arguments a,
                            const mr_batch *batch, mr_error *err)
{
    const mr_recurrence *shape = &self->state.shape;
    a.chunks = gpu->scratch[MR_SCRATCH_SUMS].memory;
    for (a.first = batch->n_single; a.first < batch->n_sequences; a.first += RUNS_PER_LAUNCH) {
        int32_t runs = MR_MIN(batch->n_sequences - a.first, RUNS_PER_LAUNCH);
        mr_grid chunks = {self->rule.chunk_blocks, MR_DIVIDE_UP(batch->longest_run, CHUNK), runs};
        mr_grid slices = {shape->value_size / 16 / self->scan_warps, shape->n_heads, runs};
        MR_TRY(mr_launch(gpu, self->parallel_half, chunks, &a, err));
        MR_TRY(mr_launch(gpu, self->scan, slices, &a, err));
    }
    return MR_OK;
}

static mr_status run_recurrent(mr_gpu *gpu, const mr_gpu_heads *self, mr_delta_arguments a,
                               const mr_batch *batch, mr_error *err)
{
    const mr_recurrence *shape = &self->state.shape;
    a.n_resident = self->rule.resident_blocks * gpu->card.n_sms;
    mr_grid heads = {shape->n_heads, batch->n_sequences, 1};
    size_t slice = mr_state_bytes(*shape);
    bool is_last = shape->cache.layer_offset + 2 * slice > a.state_bytes;
    if (!is_last && (int)(heads.x * heads.y) <= gpu->card.n_sms)
        a.next_layer = (int)(slice / sizeof(float));
    MR_TRY(mr_launch(gpu, self->recurrent, heads, &a, err));
    if (a.in_round || batch->n_single == batch->n_sequences) return MR_OK;
    a.first = batch->n_single;
    mr_grid channels = {MR_DIVIDE_UP(shape->channels, 32 * HISTORY_WARPS),
                        batch->n_sequences - a.first, 1};
    return mr_launch(gpu, self->history, channels, &a, err);
}

mr_status mr_run_heads(mr_gpu *gpu, const mr_gpu_heads *self, mr_delta_arguments a,
                       const mr_batch *batch, mr_error *err)
{
    if (a.in_round || gpu->config.deterministic) return run_recurrent(gpu, self, a, batch, err);

    /* With an odd number of blocks, each meets heads at all phases of their logs. */
    int32_t most = (self->rule.resident_blocks * gpu->card.n_sms - 1) | 1;
    mr_grid heads = {MR_MIN(batch->n_single * self->state.shape.n_heads, most), 1, 1};
    if (batch->n_single > 0) MR_TRY(mr_launch(gpu, self->decode, heads, &a, err));
    return mr_runs_chunks(self, batch) ? run_chunks(gpu, self, a, batch, err) : MR_OK;
}

/* ---- Preparing ------------------------------------------------------------------------------- */

static mr_status request_decode(mr_gpu_heads *self, mr_gpu *gpu, const mr_op *op, mr_error *err)
{
    const mr_recurrence shape = self->state.shape;
    mr_buffer defines = self->rule.defines(op);
    /* struct Shared in delta_decode.cu: S, two logs, q | k | v, the norm, and a few sums. */
    size_t floats = (size_t)(shape.key_size + 2) * shape.value_size +
                    2 * mr_log_entry(shape, MR_LOG_PERIOD - 1) + 2 * (size_t)shape.key_size + 32;
    return mr_kernel_request(&self->decode, gpu, "delta_decode", &defines, shape.value_size / 16,
                             (int)(floats * sizeof(float)), err);
}

static mr_status request_recurrent(mr_gpu_heads *self, mr_gpu *gpu, const mr_op *op, mr_error *err)
{
    const mr_recurrence shape = self->state.shape;
    /* struct Shared in delta_recurrent.cu: a log, the convolution's weights and 16-bit inputs, a
     * token and its output for each warp, and the rule's own. */
    int32_t own = 2 * shape.key_size + shape.value_size, warps = shape.value_size / 16;
    int32_t floats = (int32_t)mr_log_entry(shape, mr_log_capacity(shape)) + own * shape.taps +
                     (shape.taps - 1 + warps) * own / 2 + warps * (own + 4 + shape.value_size) +
                     self->rule.own_floats;
    mr_buffer defines = self->rule.defines(op);
    MR_TRY(mr_kernel_request(&self->recurrent, gpu, "delta_recurrent", &defines, warps,
                             floats * (int)sizeof(float), err));
    if (!gpu->config.deterministic) return MR_OK;
    defines = self->rule.defines(op);
    mr_buffer_printf(&defines, "WARPS=%d ", HISTORY_WARPS);
    return mr_kernel_request(&self->history, gpu, "delta_history", &defines, HISTORY_WARPS, 0, err);
}

mr_buffer mr_chunk_defines(const mr_gpu_heads *self, const mr_op *op)
{
    mr_buffer defines = self->rule.defines(op);
    mr_buffer_printf(&defines, "CHUNK_BYTES=%zu ", self->rule.chunk_bytes);
    return defines;
}

static mr_status request_scan(mr_gpu_heads *self, mr_gpu *gpu, const mr_op *op,
                              const mr_limits *limits, mr_error *err)
{
    const mr_rule *rule = &self->rule;
    size_t n_chunks = limits->tokens / CHUNK + MR_MIN(limits->sequences, RUNS_PER_LAUNCH);
    mr_scratch_want(gpu, MR_SCRATCH_SUMS, n_chunks * rule->chunk_stride * rule->chunk_bytes);

    /* One warp for each of an SM's four tensor cores, or all five of a head of 80. There are fewer
     * if they do not divide the head, or two stages would not fit. */
    int32_t slices = self->state.shape.value_size / 16, warps = MR_MIN(slices, 5);
    while (warps > 1 && (slices % warps || 2 * (rule->factor_bytes + warps * MR_CHUNK_SLICE_BYTES) >
                                               gpu->shared_bytes))
        warps--;
    int32_t stage = rule->factor_bytes + warps * MR_CHUNK_SLICE_BYTES;
    int32_t stages = 3 * stage <= gpu->shared_bytes ? 3 : 2;
    self->scan_warps = warps;
    mr_buffer defines = mr_chunk_defines(self, op);
    mr_buffer_printf(&defines, "WARPS=%d STAGES=%d ", warps, stages);
    return mr_kernel_request(&self->scan, gpu, "delta_scan", &defines, warps, stages * stage, err);
}

mr_status mr_request_heads(mr_gpu_heads *self, mr_gpu *gpu, const mr_op *op,
                           const mr_limits *limits, mr_error *err)
{
    if (self->state.shape.round_tokens || gpu->config.deterministic)
        MR_TRY(request_recurrent(self, gpu, op, err));
    if (gpu->config.deterministic) return MR_OK;
    MR_TRY(request_decode(self, gpu, op, err));
    return request_scan(self, gpu, op, limits, err);
}
