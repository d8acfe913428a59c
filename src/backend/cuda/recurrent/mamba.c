/* Mamba-2, host side. The gated delta rule's kernels, with mamba_scores as the parallel half of the
 * chunked form, leave y in scratch. mamba_gate then gates and normalises it. */
#include "backend/cuda/recurrent/heads.h"

enum { MAX_GATE_WARPS = 16 };

typedef struct gpu_mamba {
    mr_gpu_heads heads;
    mr_kernel *gate;
    mr_mamba_gate_arguments gate_constants;
    int32_t width, norm_width;
} gpu_mamba;

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const gpu_mamba *self = (const gpu_mamba *)prepared;
    mr_delta_arguments a = mr_step_arguments(&self->heads.state, operands, batch);
    a.input += self->width; /* past z */
    a.output = gpu->scratch[MR_SCRATCH_INTERMEDIATE].memory;
    MR_TRY(mr_run_heads(gpu, &self->heads, a, batch, err));

    mr_mamba_gate_arguments gate = self->gate_constants;
    gate.z = operands->src[0], gate.y = a.output, gate.output = operands->dst;
    gate.early_pdl = operands->next_linear != NULL;
    mr_grid rows = {batch->n_tokens, self->width / self->norm_width, 1};
    return mr_launch(gpu, self->gate, rows, &gate, err);
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    mr_release_recurrence(gpu, prepared);
    mr_gpu_release(&gpu->device, (void *)((gpu_mamba *)prepared)->gate_constants.norm);
}

mr_status mr_gpu_check_mamba(const mr_op *op, mr_error *err)
{
    const mr_mamba_op *m = &op->mamba;
    if (!mr_is_key_size(m->state_size) || m->head_size % 16 ||
        m->head_size > MR_GPU_MAX_HEAD_SIZE || m->taps > MR_GPU_MAX_TAPS)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "the model's Mamba heads have a size of %d, a state size of %d and %d taps, "
                       "but a GPU takes a multiple of 16 up to %d, a state size of 16, 32, 64 or "
                       "128, and at most %d taps; use --device cpu",
                       m->head_size, m->state_size, m->taps, MR_GPU_MAX_HEAD_SIZE, MR_GPU_MAX_TAPS);
    if (op->src[0].type != op->activation_type || op->dst.type != op->activation_type ||
        op->src[0].width % 8 || op->dst.width != mr_mamba_width(m))
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "on the GPU, Mamba takes one 16-bit type throughout, input rows that are "
                       "aligned to 16 bytes, and an output that is as wide as its heads");
    return MR_OK;
}

/* Three blocks of four warps leave a thread enough registers, and an SM enough loads in flight. */
static int32_t resident_blocks(const mr_mamba_op *m)
{
    return m->head_size <= 64 ? 3 : 2;
}

static uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* dt is the gate a. The kernels make no use of z and b. */
static mr_buffer shape_defines(const mr_op *op)
{
    const mr_mamba_op *m = &op->mamba;
    mr_buffer defines = mr_state_defines(op, mr_mamba_recurrence(m));
    mr_buffer_printf(&defines, "MAMBA=1 SIGMOID_GATE=0 RESIDENT_BLOCKS=%d KEY_HEADS=%d ",
                     resident_blocks(m), m->n_groups);
    mr_buffer_printf(&defines, "Z_COLUMN=0 A_COLUMN=CHANNELS B_COLUMN=0 ");
    mr_buffer_printf(&defines, "LEAST_STEP=%#x MOST_STEP=%#x ", bits_of(m->least_step),
                     bits_of(m->most_step));
    return defines;
}

/* The heads in a block of mamba_scores, which convolves their B and C once. */
static int32_t heads_per_block(const mr_mamba_op *m)
{
    int32_t heads = MR_CHUNK_WARPS;
    while (m->n_heads / m->n_groups % heads) heads--;
    return heads;
}

static mr_rule describe_rule(const mr_mamba_op *m)
{
    int32_t of_group = 2 * MR_CHUNK_KEYS_BYTES(m->state_size);
    int32_t of_head = MR_CHUNK_LOWER_BYTES + 2 * MR_CHUNK_VECTOR_BYTES;
    size_t head_bytes = of_head + m->head_size / 16 * MR_CHUNK_SLICE_BYTES;
    return (mr_rule){shape_defines,
                     resident_blocks(m),
                     .own_floats = 2 * m->state_size + m->head_size,
                     .factor_bytes = of_group + of_head,
                     .chunk_bytes = (size_t)m->n_groups * of_group + m->n_heads * head_bytes,
                     .chunk_stride = 1,
                     .chunk_blocks = m->n_heads / heads_per_block(m)};
}

static mr_status upload_constants(mr_delta_arguments *a, mr_gpu *gpu, const mr_mamba_op *m,
                                  mr_error *err)
{
    size_t channels = mr_mamba_channels(m) * sizeof(float), heads = m->n_heads * sizeof(float);
    MR_TRY(mr_gpu_constant(&a->convolution, gpu, m->convolution, channels * m->taps, err));
    MR_TRY(mr_gpu_constant(&a->convolution_bias, gpu, m->convolution_bias, channels, err));
    MR_TRY(mr_gpu_constant(&a->a_bias, gpu, m->dt_bias, heads, err));
    char *both = mr_alloc(2, heads);
    if (!both) return mr_fail_memory(err);
    memcpy(mempcpy(both, m->decay, heads), m->skip, heads);
    mr_status status = mr_gpu_constant(&a->decay, gpu, both, 2 * heads, err);
    mr_free(both);
    return status;
}

static mr_status request_scores(mr_gpu_heads *heads, mr_gpu *gpu, const mr_op *op, mr_error *err)
{
    int32_t n_heads = heads_per_block(&op->mamba);
    int32_t shared_bytes =
        2 * (MR_CHUNK_KEYS_BYTES(op->mamba.state_size) + n_heads * MR_CHUNK_VECTOR_BYTES);
    mr_buffer defines = mr_chunk_defines(heads, op);
    mr_buffer_printf(&defines, "HEADS=%d ", n_heads);
    return mr_kernel_request(&heads->parallel_half, gpu, "mamba_scores", &defines, MR_CHUNK_WARPS,
                             shared_bytes, err);
}

static mr_status prepare_gate(gpu_mamba *self, mr_gpu *gpu, const mr_op *op, mr_error *err)
{
    const mr_rmsnorm *norm = &op->mamba.norm;
    self->gate_constants.epsilon = norm->epsilon;
    MR_TRY(mr_gpu_constant(&self->gate_constants.norm, gpu, norm->weight,
                           self->width * sizeof(float), err));
    int32_t warps = MR_MIN(MR_DIVIDE_UP(self->norm_width, 256), MAX_GATE_WARPS);
    mr_buffer defines = {0};
    mr_buffer_printf(&defines,
                     "ACTIVATION=%s INPUT_PITCH=%d WIDTH=%d NORM_WIDTH=%d NORM=%d WARPS=%d ",
                     mr_type_define(op->activation_type), op->src[0].width, self->width,
                     self->norm_width, norm->weight != NULL, warps);
    return mr_kernel_request(&self->gate, gpu, "mamba_gate", &defines, warps, 0, err);
}

mr_status mr_gpu_prepare_mamba(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                               const mr_limits *limits, mr_error *err)
{
    gpu_mamba *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    const mr_mamba_op *m = &op->mamba;
    mr_gpu_heads *heads = &self->heads;
    heads->state = (mr_gpu_recurrence){{run, release}, .shape = mr_mamba_recurrence(m)};
    heads->rule = describe_rule(m);
    self->width = mr_mamba_width(m), self->norm_width = m->norm_width;
    *out = &heads->state.base;

    mr_scratch_want(gpu, MR_SCRATCH_INTERMEDIATE,
                    (size_t)limits->tokens * self->width * sizeof(float));
    MR_TRY(upload_constants(&heads->state.constants, gpu, m, err));
    MR_TRY(mr_request_heads(heads, gpu, op, limits, err));
    if (heads->scan) MR_TRY(request_scores(heads, gpu, op, err));
    return prepare_gate(self, gpu, op, err);
}
