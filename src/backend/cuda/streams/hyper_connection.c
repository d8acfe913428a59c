/* The hyper-connection operator, host side. Its two matrices are small, and a model has two such
 * operators in every layer, so in decode the launches cost more than the weights.
 *
 *   a few tokens, 16-bit weights   streams_down, streams_up
 *   otherwise                      streams_norm, a GEMM, streams_activate, a GEMM, streams_mix
 *
 * The GEMMs are linear operators, which own the matrices. */
#include "backend/cuda/gemm/gemm.h"
#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/streams/arguments.h"

enum {
    WARPS = 4,          /* of streams_activate and streams_mix */
    MAX_HELD_VECS = 10, /* of weights, in half the registers of a fused kernel's thread */
    UP_WARPS = 10,
    MAX_FUSED_WIDTH = 6144, /* eight columns for each thread of the largest block */
};

typedef struct connection {
    mr_prepared base;
    mr_streams_arguments constants;
    int32_t n_streams, width, rank, low_pitch;
    mr_prepared *down, *up; /* NULL if it only injects */
    mr_kernel *norm, *activate, *mix;
    mr_kernel *fused_down, *fused_up; /* NULL if they do not suit */
    mr_grid down_grid, up_grid;
} connection;

/* Lays the arrays between the kernels out from `scratch` on, and returns their size. The GEMMs have
 * neither a norm nor a GLU, so they leave MR_SCRATCH_INTERMEDIATE alone. */
static size_t lay_out(mr_streams_arguments *a, const connection *self, size_t n_tokens,
                      char *scratch)
{
    size_t wide = MR_ROUND_UP(n_tokens * self->n_streams * self->width * 2, 256);
    size_t narrow = MR_ROUND_UP(n_tokens * self->low_pitch * sizeof(float), 256);
    size_t partials =
        (size_t)MR_FUSED_STREAM_TOKENS * self->n_streams * (self->low_pitch + 2) * sizeof(float);
    if (a) {
        a->normed = (void *)scratch, a->gates = (void *)(scratch + wide);
        a->activated = (void *)(scratch + 2 * wide), a->low = (void *)(scratch + 2 * wide + narrow);
    }
    return 2 * wide + narrow + MR_MAX(narrow, partials);
}

static mr_status run_gemms(mr_gpu *gpu, const connection *self, const mr_streams_arguments *a,
                           const mr_prepared *next, const mr_batch *batch, mr_error *err)
{
    const mr_operands down = {{a->normed}, a->low, .next_linear = next ? self->up : NULL},
                      up = {{a->activated}, a->gates, .next_linear = next};
    MR_TRY(self->down->run(gpu, self->down, &down, batch, err));
    MR_TRY(mr_launch(gpu, self->activate,
                     (mr_grid){a->n_tokens, MR_DIVIDE_UP(a->down_rows, 32 * WARPS), 1}, a, err));
    MR_TRY(self->up->run(gpu, self->up, &up, batch, err));
    return mr_launch(gpu, self->mix,
                     (mr_grid){a->n_tokens, MR_DIVIDE_UP(self->width, 8 * 32 * WARPS), 1}, a, err);
}

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const connection *self = (const connection *)prepared;
    mr_streams_arguments a = self->constants;
    a.branch = operands->src[0], a.streams = (float *)operands->src[1], a.output = operands->dst;
    a.n_tokens = batch->n_tokens, a.early_pdl = operands->next_linear != NULL;
    if (self->down) lay_out(&a, self, a.n_tokens, gpu->scratch[MR_SCRATCH_INTERMEDIATE].memory);
    if (self->fused_down && a.n_tokens <= MR_FUSED_STREAM_TOKENS) {
        MR_TRY(mr_launch(gpu, self->fused_down, self->down_grid, &a, err));
        return mr_launch(gpu, self->fused_up, self->up_grid, &a, err);
    }
    MR_TRY(mr_launch(gpu, self->norm, (mr_grid){a.n_tokens, self->n_streams, 1}, &a, err));
    return self->down ? run_gemms(gpu, self, &a, operands->next_linear, batch, err) : MR_OK;
}

/* ---- Preparing ------------------------------------------------------------------------------- */

static mr_buffer shape_defines(const connection *self, const mr_op *op, int32_t warps)
{
    mr_buffer defines = {0};
    mr_buffer_printf(&defines, "ACTIVATION=%s STREAMS=%d WIDTH=%d STREAMS_PITCH=%d ",
                     mr_type_define(op->activation_type), self->n_streams, self->width,
                     op->src[1].width);
    mr_buffer_printf(&defines, "RANK=%d LOW_PITCH=%d WARPS=%d ", self->rank, self->low_pitch,
                     warps);
    return defines;
}

static bool is_plain(const mr_gpu_matrix *matrix, int32_t rows)
{
    return mr_matrix_is_plain(&matrix->format) && !matrix->permutation &&
           matrix->format.rows == rows;
}

/* Deterministic mode does without them, since they round otherwise than the GEMMs. */
static mr_status request_fused(connection *self, mr_gpu *gpu, const mr_op *op, mr_error *err)
{
    const mr_gpu_matrix *down = mr_linear_matrix(self->down), *up = mr_linear_matrix(self->up);
    int32_t n = self->n_streams, n_sms = gpu->card.n_sms, lanes = 32;
    while (lanes * n > 32) lanes /= 2;
    int32_t vecs = MR_DIVIDE_UP(self->rank / 8, lanes);
    if (gpu->config.deterministic || op->hyper_connection.quantize_input ||
        !is_plain(down, self->constants.down_rows) || !is_plain(up, n * self->width) ||
        self->width > MAX_FUSED_WIDTH || vecs > MAX_HELD_VECS)
        return MR_OK;
    self->constants.down = (const void *)down->arrays.elements;
    self->constants.up = (const void *)up->arrays.elements;

    int32_t rows = MR_MIN(MR_DIVIDE_UP(self->rank + n, MR_MAX(n_sms / n, 1)), MAX_HELD_VECS);
    int32_t warps = MR_DIVIDE_UP(self->width, 8 * 32);
    self->down_grid = (mr_grid){MR_DIVIDE_UP(self->constants.down_rows, rows), n, 1};
    mr_buffer defines = shape_defines(self, op, warps);
    mr_buffer_printf(&defines, "ROWS=%d ", rows);
    MR_TRY(mr_kernel_request(&self->fused_down, gpu, "streams_down", &defines, warps, 0, err));

    int32_t columns =
        MR_MIN(MR_DIVIDE_UP(self->width, UP_WARPS * n_sms), MR_MIN(MAX_HELD_VECS / vecs, 4));
    self->up_grid = (mr_grid){MR_DIVIDE_UP(self->width, UP_WARPS * columns) + 1, 1, 1};
    defines = shape_defines(self, op, UP_WARPS);
    mr_buffer_printf(&defines, "COLUMNS=%d LANES=%d ", columns, lanes);
    return mr_kernel_request(&self->fused_up, gpu, "streams_up", &defines, UP_WARPS, 0, err);
}

static mr_status prepare_mixing(connection *self, mr_gpu *gpu, const mr_op *op,
                                const mr_limits *limits, mr_error *err)
{
    const mr_hyper_connection_op *own = &op->hyper_connection;
    mr_op down, up;
    mr_hyper_connection_linears(&down, &up, op);
    self->rank = own->down->rows, self->low_pitch = down.dst.width;
    self->constants.down_rows = self->rank + (own->inject ? own->n_streams : 0);
    MR_TRY(mr_gpu_norm(&self->constants.norm, gpu, &own->norm, own->down->columns, err));
    MR_TRY(mr_gpu_prepare_linear(&self->down, gpu, &down, limits, err));
    MR_TRY(mr_gpu_prepare_linear(&self->up, gpu, &up, limits, err));
    mr_scratch_want(gpu, MR_SCRATCH_INTERMEDIATE, lay_out(NULL, self, limits->tokens, NULL));

    mr_buffer defines = shape_defines(self, op, WARPS);
    MR_TRY(mr_kernel_request(&self->activate, gpu, "streams_activate", &defines, WARPS, 0, err));
    defines = shape_defines(self, op, WARPS);
    MR_TRY(mr_kernel_request(&self->mix, gpu, "streams_mix", &defines, WARPS, 0, err));
    return request_fused(self, gpu, op, err);
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    connection *self = (connection *)prepared;
    mr_prepared *linears[] = {self->down, self->up};
    for (size_t i = 0; i < MR_COUNT(linears); i++) {
        if (linears[i]) linears[i]->release(gpu, linears[i]);
        mr_free(linears[i]);
    }
    mr_gpu_release(&gpu->device, (void *)self->constants.norm.weight);
}

mr_status mr_gpu_check_hyper_connection(const mr_op *op, mr_error *err)
{
    const mr_weight *matrix = op->hyper_connection.down;
    if (op->src[0].width % 8 || (matrix && matrix->rows % 8))
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "on a GPU, hyper-connections need a hidden_size and an hc_lowrank that are "
                       "multiples of 8; use --device cpu");
    if (!matrix) return MR_OK;
    if ((op->dst.type != op->activation_type && op->dst.type != MR_F32) ||
        op->dst.width != op->src[0].width)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "on the GPU, a hyper-connection writes rows of f32 or the activation type, "
                       "without padding");
    mr_op down, up;
    mr_hyper_connection_linears(&down, &up, op);
    MR_TRY(mr_gpu_check_linear(&down, err));
    return mr_gpu_check_linear(&up, err);
}

mr_status mr_gpu_prepare_hyper_connection(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                                          const mr_limits *limits, mr_error *err)
{
    connection *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    const mr_hyper_connection_op *own = &op->hyper_connection;
    *self = (connection){
        {run, release},
        .constants = {.output_in_f32 = op->dst.type == MR_F32, .injection = own->injection},
        .n_streams = own->n_streams,
        .width = op->src[0].width,
        .low_pitch = own->n_streams};
    *out = &self->base;
    if (own->down) MR_TRY(prepare_mixing(self, gpu, op, limits, err));
    int32_t warps = MR_MIN(MR_DIVIDE_UP(self->width, 8 * 32), 16);
    mr_buffer defines = shape_defines(self, op, warps);
    return mr_kernel_request(&self->norm, gpu, "streams_norm", &defines, warps, 0, err);
}
