/* The gated delta rule (Gated DeltaNet), host side. Its chunked form is delta_solve, delta_scan and
 * delta_norm; the recurrent form applies the norm itself. */
#include "backend/cuda/recurrent/heads.h"

enum { RESIDENT_BLOCKS = 2, NORM_WARPS = 8 };

typedef struct gpu_delta {
    mr_gpu_heads heads;
    mr_kernel *norm;
} gpu_delta;

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const gpu_delta *self = (const gpu_delta *)prepared;
    const mr_recurrence *shape = &self->heads.state.shape;
    mr_delta_arguments a = mr_step_arguments(&self->heads.state, operands, batch);
    MR_TRY(mr_run_heads(gpu, &self->heads, a, batch, err));
    if (!mr_runs_chunks(&self->heads, batch)) return MR_OK;
    a.first = batch->n_single;
    mr_grid rows = {batch->n_tokens - a.first,
                    MR_DIVIDE_UP(shape->n_heads * shape->value_size, 256 * NORM_WARPS), 1};
    return mr_launch(gpu, self->norm, rows, &a, err);
}

mr_status mr_gpu_check_delta(const mr_op *op, mr_error *err)
{
    const mr_delta_op *d = &op->delta;
    if (!mr_is_key_size(d->key_size) || !mr_is_key_size(d->value_size) || d->taps > MR_GPU_MAX_TAPS)
        return mr_fail(
            err, MR_ERR_UNSUPPORTED,
            "the model's gated-delta heads are %d by %d with %d taps, but on a GPU each size "
            "must be 16, 32, 64 or 128, with at most %d taps; use --device cpu",
            d->key_size, d->value_size, d->taps, MR_GPU_MAX_TAPS);
    if (op->src[0].type != op->activation_type || op->dst.type != op->activation_type ||
        op->dst.width != d->n_value_heads * d->value_size || !d->norm.weight)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "on the GPU, the delta rule takes one 16-bit type throughout, a norm, and "
                       "an output that is as wide as its values");
    return MR_OK;
}

static mr_buffer shape_defines(const mr_op *op)
{
    const mr_delta_op *d = &op->delta;
    mr_buffer defines = mr_state_defines(op, mr_delta_recurrence(d));
    mr_buffer_printf(&defines, "MAMBA=0 SIGMOID_GATE=%d RESIDENT_BLOCKS=%d KEY_HEADS=%d ",
                     d->sigmoid_gate, RESIDENT_BLOCKS, d->n_key_heads);
    mr_buffer_printf(&defines, "Z_COLUMN=%d A_COLUMN=%d B_COLUMN=%d ", d->z_column, d->a_column,
                     d->b_column);
    return defines;
}

static mr_rule describe_rule(const mr_delta_op *d)
{
    int32_t factors =
        2 * (MR_CHUNK_KEYS_BYTES(d->key_size) + MR_CHUNK_LOWER_BYTES + MR_CHUNK_VECTOR_BYTES);
    return (mr_rule){shape_defines,
                     RESIDENT_BLOCKS,
                     .own_floats = d->value_size,
                     .factor_bytes = factors,
                     .chunk_bytes = factors + d->value_size / 16 * MR_CHUNK_SLICE_BYTES,
                     .chunk_stride = d->n_value_heads,
                     .chunk_blocks = d->n_value_heads};
}

mr_status mr_gpu_prepare_delta(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                               const mr_limits *limits, mr_error *err)
{
    gpu_delta *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    const mr_delta_op *d = &op->delta;
    mr_gpu_heads *heads = &self->heads;
    heads->state =
        (mr_gpu_recurrence){{run, mr_release_recurrence}, .shape = mr_delta_recurrence(d)};
    heads->rule = describe_rule(d);
    *out = &heads->state.base;

    mr_delta_arguments *a = &heads->state.constants;
    size_t weights = (size_t)mr_delta_channels(d) * d->taps, n_heads = d->n_value_heads;
    a->epsilon = d->norm.epsilon;
    MR_TRY(mr_gpu_constant(&a->convolution, gpu, d->convolution, weights * sizeof(float), err));
    MR_TRY(mr_gpu_constant(&a->decay, gpu, d->decay, n_heads * sizeof(float), err));
    MR_TRY(mr_gpu_constant(&a->a_bias, gpu, d->a_bias, n_heads * sizeof(float), err));
    MR_TRY(mr_gpu_constant(&a->norm, gpu, d->norm.weight, d->value_size * sizeof(float), err));

    MR_TRY(mr_request_heads(heads, gpu, op, limits, err));
    if (!heads->scan) return MR_OK;
    /* struct Shared in delta_solve.cu: q, k, a padded square of floats, and the gates. */
    int32_t shared_bytes =
        2 * MR_CHUNK_KEYS_BYTES(d->key_size) + (MR_DELTA_CHUNK + 6) * MR_CHUNK_VECTOR_BYTES;
    mr_buffer defines = mr_chunk_defines(heads, op);
    MR_TRY(mr_kernel_request(&heads->parallel_half, gpu, "delta_solve", &defines, MR_CHUNK_WARPS,
                             shared_bytes, err));
    defines = shape_defines(op);
    mr_buffer_printf(&defines, "WARPS=%d ", NORM_WARPS);
    return mr_kernel_request(&self->norm, gpu, "delta_norm", &defines, NORM_WARPS, 0, err);
}
