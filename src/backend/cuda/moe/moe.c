/* The mixture-of-experts (MoE) operator. Given the router's logits, it takes one of two paths:
 *
 *   - For a few tokens, two GEMV kernels (gate and up, then down) read only the active experts.
 *   - For more, moe_route sorts the tokens by expert, two grouped GEMMs follow, and moe_sum
 *     combines their results.
 *
 * Gate and up are one matrix, with a GLU epilogue. If their formats differ they are *apart*: two
 * GEMMs, with the GLU in down's prologue. Without gates, up alone has a ReLU^2 epilogue.
 *
 * The routing never reaches the host, so both paths can be captured in a CUDA graph. A token's
 * *active* experts are its top-k routed experts and the shared ones. An *assignment* is a token
 * paired with one of them. With expert parallelism, an expert that another rank holds is *absent*:
 * its assignments keep their rows in the scratch, but join no expert's list. */
#include "backend/cuda/moe/arguments.h"
#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/tma/tma.h"

/* The GEMV path has a config for each batch bucket of up to GEMV_TOKENS. At 8 tokens the persistent
 * GEMM is faster. */
enum { GEMV_BUCKETS = 3, GEMV_TOKENS = 1 << (GEMV_BUCKETS - 1) };

/* routing.cuh holds one group, as one active expert, in each lane of a warp. */
enum { MAX_GROUPS = 32 };

/* The most tokens in a tile of the grouped GEMM, for small, medium and large batches. */
enum { N_SIZES = 3 };
static const int32_t WGMMA_TOKENS[N_SIZES] = {32, 64, 128}, MMA_TOKENS[N_SIZES] = {16, 64, 64};

/* One of the GEMMs, for all experts. */
typedef struct projection {
    mr_gemm gemm;
    mr_gemm_shape shape;
    mr_gemm_config gemv[GEMV_BUCKETS], grouped[N_SIZES];
} projection;

typedef struct mr_gpu_moe {
    mr_prepared base;
    struct mr_gpu_moe *next; /* in the device's list of MoE operators */
    mr_moe_op op;
    int32_t n_experts, n_active, logit_pitch, max_tokens;
    const float *factors, *choice_bias;
    projection gate, up, down; /* unless they are apart, `up` has the gates too */
    mr_kernel *route, *sum;
} moe;

static bool is_apart(const moe *self)
{
    return self->gate.gemm.matrix != NULL;
}

/* Points `r` at the arrays in the routing scratch at `base`, and returns the scratch's size. */
static size_t lay_out_routing(mr_routing_arguments *r, const moe *self, uintptr_t base)
{
    size_t tokens = self->max_tokens, weights = tokens * self->n_active * sizeof *r->weights;
    r->weights = (float *)base, r->assignments = (int *)(base + weights);
    return weights + tokens * self->n_experts * sizeof *r->assignments;
}

static int32_t count_held_routed(const moe *self)
{
    return self->n_experts - self->op.shared;
}

/* The smallest tiles that hold what the average held expert gets with a quarter to spare. A busier
 * expert takes several tiles, which share its weights in L2. */
static int size_for(const moe *self, int32_t n_tokens)
{
    int size = 0;
    const mr_moe_op *e = &self->op;
    double held = e->n_routed ? (double)count_held_routed(self) / e->n_routed : 0;
    double assignments = n_tokens * (e->top_k * held + e->shared);
    while (size < N_SIZES - 1 &&
           4 * assignments > 3.0 * self->up.grouped[size].tokens * self->n_experts)
        size++;
    return size;
}

/* ---- Running --------------------------------------------------------------------------------- */

/* Launches a projection, after its prologue kernel if it has one. `operands.n_tokens` counts the
 * rows of x, which for down are assignments, but the MoE kernel is given the number of tokens. */
static mr_status multiply(mr_gpu *gpu, const projection *p, const mr_gemm_config *config,
                          const mr_moe_arguments *common, mr_gemm_operands operands, mr_grid grid,
                          mr_error *err)
{
    mr_moe_tma_arguments a = {.moe = *common};
    MR_TRY(mr_gemm_begin(&a.moe.gemm, gpu, config, &p->gemm, &operands, err));
    a.moe.gemm.n_tokens = common->gemm.n_tokens;
    a.moe.gemm.prefetch = common->gemm.prefetch;
    a.moe.gemm.output_scales = common->gemm.output_scales;
    if (!mr_uses_wgmma(config)) return mr_launch(gpu, config->kernel, grid, &a.moe, err);
    MR_TRY(mr_tma_map_weights(&a.weights, gpu, config, config->block_rows, &p->shape,
                              p->gemm.matrix, err));
    return mr_launch(gpu, config->kernel, grid, &a, err);
}

/* Where `up` writes in a row of the scratch for h. Gates that are apart come before it. */
static char *up_outputs(const mr_gpu *gpu, const moe *self)
{
    return (char *)gpu->scratch[MR_SCRATCH_INTERMEDIATE].memory +
           2 * (size_t)self->gate.shape.matrix.rows;
}

static mr_grid gemv_up_grid(const mr_gpu *gpu, const moe *self, const mr_gemm_config *config,
                            int32_t n_tokens)
{
    int32_t blocks = config->blocks * self->n_active;
    return (mr_grid){n_tokens == 1 ? MR_MAX(blocks, gpu->card.n_sms) : blocks, n_tokens, 1};
}

static mr_status run_gemv(mr_gpu *gpu, const moe *self, const mr_operands *operands,
                          mr_moe_arguments a, mr_error *err)
{
    int32_t n_tokens = a.gemm.n_tokens;
    void *hidden = gpu->scratch[MR_SCRATCH_INTERMEDIATE].memory;
    mr_gemm_operands up = {.x = operands->src[0], .output = hidden, .n_tokens = n_tokens};
    mr_gemm_operands down = {.x = hidden,
                             .output = operands->dst,
                             .n_tokens = n_tokens * self->n_active,
                             .up = up_outputs(gpu, self)};
    int bucket = mr_gemm_bucket(n_tokens);
    const mr_gemm_config *gate_config = &self->gate.gemv[bucket],
                         *up_config = &self->up.gemv[bucket],
                         *down_config = &self->down.gemv[bucket];
    if (is_apart(self))
        MR_TRY(multiply(gpu, &self->gate, gate_config, &a, up,
                        gemv_up_grid(gpu, self, gate_config, n_tokens), err));
    up.output = up_outputs(gpu, self);
    MR_TRY(multiply(gpu, &self->up, up_config, &a, up, gemv_up_grid(gpu, self, up_config, n_tokens),
                    err));
    mr_grid grid = {down_config->blocks, n_tokens, 1};
    a.gemm.prefetch = mr_prefetch_range(gpu, mr_linear_matrix(operands->next_linear),
                                        (size_t)grid.x * grid.y * down_config->warps);
    return multiply(gpu, &self->down, down_config, &a, down, grid, err);
}

static mr_status run_grouped(mr_gpu *gpu, const moe *self, const mr_operands *operands,
                             mr_moe_arguments a, mr_error *err)
{
    int32_t n_tokens = a.gemm.n_tokens, n_assignments = n_tokens * self->n_active;
    mr_route_arguments route = {{self->up.gemm.prologue, gpu->scratch[MR_SCRATCH_INPUT].memory,
                                 gpu->scratch[MR_SCRATCH_INPUT_SCALES].memory,
                                 .n_tokens = n_tokens},
                                a.routing};
    route.rows.prologue.x = operands->src[0];
    MR_TRY(mr_launch(gpu, self->route, (mr_grid){n_tokens, 1, 1}, &route, err));

    /* FP8 codes fill half of the scratch for h, and their scales follow. */
    char *hidden = gpu->scratch[MR_SCRATCH_INTERMEDIATE].memory;
    a.gemm.output_scales = (float *)(hidden + (size_t)n_assignments * self->up.shape.output_pitch);
    mr_gemm_operands up = {route.rows.output, route.rows.output_scales, .output = hidden, n_tokens};
    mr_gemm_operands down = {hidden, a.gemm.output_scales, .output = a.gemm.sums, n_assignments,
                             .up = up_outputs(gpu, self)};

    int size = size_for(self, n_tokens);
    mr_grid grid = {gpu->card.n_sms * (mr_uses_wgmma(self->up.grouped) ? 1 : 2), 1, 1};
    if (is_apart(self))
        MR_TRY(multiply(gpu, &self->gate, &self->gate.grouped[size], &a, up, grid, err));
    up.output = up_outputs(gpu, self);
    MR_TRY(multiply(gpu, &self->up, &self->up.grouped[size], &a, up, grid, err));
    a.gemm.prefetch = mr_prefetch_after_grouped(gpu, mr_linear_matrix(operands->next_linear));
    MR_TRY(multiply(gpu, &self->down, &self->down.grouped[size], &a, down, grid, err));
    return mr_launch(gpu, self->sum, mr_epilogue_grid(&self->down.shape, n_tokens), &a, err);
}

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const moe *self = (const moe *)prepared;
    mr_moe_arguments a = {.gemm = {.sums = gpu->scratch[MR_SCRATCH_SUMS].memory,
                                   .output = operands->dst,
                                   .n_tokens = batch->n_tokens},
                          .routing = {operands->src[1], self->factors, self->logit_pitch,
                                      self->op.n_before,
                                      .counters = gpu->scratch[MR_SCRATCH_COUNTERS].memory,
                                      .choice_bias = self->choice_bias}};
    lay_out_routing(&a.routing, self, (uintptr_t)gpu->scratch[MR_SCRATCH_ROUTING].memory);
    bool few =
        batch->n_tokens <= GEMV_TOKENS && self->up.gemv[mr_gemm_bucket(batch->n_tokens)].kernel;
    return (few ? run_gemv : run_grouped)(gpu, self, operands, a, err);
}

/* ---- Preparing ------------------------------------------------------------------------------- */

/* Uploads all experts as one matrix. An expert's rows are those of its weight in `first`, if that
 * is not NULL, followed by those of its weight in `second`. */
static mr_status upload_experts(mr_gpu_matrix **out, mr_gpu *gpu, const mr_weight *first,
                                const mr_weight *second, int32_t n_experts, mr_float_type type,
                                mr_error *err)
{
    int32_t each = first ? 2 : 1;
    const mr_weight **parts = mr_alloc((size_t)each * n_experts, sizeof *parts);
    if (!parts) return mr_fail_memory(err);
    for (int32_t i = 0; i < each * n_experts; i++)
        parts[i] = &(i % each < each - 1 ? first : second)[i / each];
    mr_status status = mr_matrix_acquire(out, gpu, parts, each * n_experts, n_experts, type, err);
    mr_free(parts);
    return status;
}

static mr_buffer routing_defines(const moe *self)
{
    const mr_moe_op *e = &self->op;
    const mr_routing *r = &e->routing;
    uint32_t epsilon;
    memcpy(&epsilon, &r->sum_epsilon, sizeof epsilon);
    mr_buffer defines = {0};
    mr_buffer_printf(&defines, "ROUTED=%d HELD=%d TOP_K=%d SHARED_EXPERTS=%d SHARED_GATE=%d ",
                     e->n_routed, count_held_routed(self), e->top_k, e->shared,
                     e->shared && e->shared_gate);
    mr_buffer_printf(
        &defines, "SIGMOID=%d CHOICE_BIAS=%d RANKS_BY_SCORES=%d GROUPS=%d TOP_GROUPS=%d ",
        r->sigmoid, e->choice_bias != NULL, mr_ranks_by_scores(e), r->n_groups, r->top_groups);
    mr_buffer_printf(&defines, "RENORMALIZE=%d SUM_EPSILON=%u SCALES_INPUT=%d ADDS=%d ",
                     r->renormalize, epsilon, r->scales_input, e->epilogue == MR_EPILOGUE_ADD);
    return defines;
}

/* Completes the projection's shape, and uploads its norm and bias. The caller has set its matrix,
 * its epilogue, its output's pitch, and the type and pitch of its input. */
static mr_status prepare_projection(projection *p, const moe *self, mr_gpu *gpu, const mr_op *op,
                                    const mr_rmsnorm *norm, const mr_input_format *quantizer,
                                    const float *bias, mr_error *err)
{
    mr_gemm_shape *shape = &p->shape;
    shape->matrix = p->gemm.matrix->format;
    shape->prologue.columns = shape->matrix.columns;
    shape->prologue.activation_type = shape->output_type = op->activation_type;
    shape->prologue.scheme = quantizer->scheme;
    shape->prologue.power_of_two = quantizer->power_of_two;
    shape->prologue.norm = norm->weight != NULL;
    shape->bias = bias != NULL;
    shape->deterministic = gpu->config.deterministic;
    shape->output_aligned = mr_gemm_outputs(shape) % 8 == 0;
    MR_TRY(mr_prologue_constants(&p->gemm.prologue, gpu, norm, quantizer, shape->prologue.columns,
                                 NULL, err));
    return mr_gpu_constant(&p->gemm.bias, gpu, bias,
                           (size_t)self->n_experts * shape->matrix.rows * sizeof *bias, err);
}

/* Uploads the gates (0) or the ups (1) alone, with their half of each expert's bias. */
static mr_status prepare_half(projection *p, const moe *self, mr_gpu *gpu, const mr_op *op,
                              size_t half, mr_error *err)
{
    const mr_moe_op *e = &op->moe;
    size_t rows = e->gates->rows;
    p->shape = (mr_gemm_shape){.prologue = {.pitch = op->src[0].width, .type = op->src[0].type},
                               .output_pitch = 2 * e->gates->rows};
    MR_TRY(upload_experts(&p->gemm.matrix, gpu, NULL, half ? e->ups : e->gates, self->n_experts,
                          op->activation_type, err));
    float *bias = e->gate_up_bias ? mr_alloc(self->n_experts * rows, sizeof *bias) : NULL;
    if (e->gate_up_bias && !bias) return mr_fail_memory(err);
    for (size_t i = 0; bias && i < (size_t)self->n_experts; i++)
        memcpy(bias + i * rows, e->gate_up_bias + (2 * i + half) * rows, rows * sizeof *bias);
    mr_status status = prepare_projection(p, self, gpu, op, &e->norm, &e->input, bias, err);
    mr_free(bias);
    return status;
}

static mr_status prepare_projections(moe *self, mr_gpu *gpu, const mr_op *op, mr_error *err)
{
    const mr_moe_op *e = &op->moe;
    mr_float_type type = op->activation_type;
    if (!e->gates || mr_weights_agree(e->gates, e->ups, type)) {
        self->up.shape =
            (mr_gemm_shape){.prologue = {.pitch = op->src[0].width, .type = op->src[0].type},
                            .epilogue = e->gates ? MR_EPILOGUE_GLU : MR_EPILOGUE_RELU2,
                            .glu = e->glu,
                            .output_pitch = e->ups->rows};
        MR_TRY(upload_experts(&self->up.gemm.matrix, gpu, e->gates, e->ups, self->n_experts, type,
                              err));
        MR_TRY(prepare_projection(&self->up, self, gpu, op, &e->norm, &e->input, e->gate_up_bias,
                                  err));
    } else {
        MR_TRY(prepare_half(&self->gate, self, gpu, op, 0, err));
        MR_TRY(prepare_half(&self->up, self, gpu, op, 1, err));
    }
    mr_prologue hidden = {
        .pitch = self->up.shape.output_pitch, .type = type, .glu = e->glu, .gated = is_apart(self)};
    self->down.shape = (mr_gemm_shape){.prologue = hidden, .output_pitch = e->downs->rows};
    MR_TRY(
        upload_experts(&self->down.gemm.matrix, gpu, NULL, e->downs, self->n_experts, type, err));
    return prepare_projection(&self->down, self, gpu, op, &(mr_rmsnorm){0}, &e->hidden_input,
                              e->down_bias, err);
}

/* Chooses the grouped GEMMs' configs: all on wgmma, or else all on mma. A block also keeps the
 * experts' counts, and on mma its tile's assignments, in shared memory. */
static void choose_grouped(moe *self, const mr_gpu *gpu, bool wgmma)
{
    int32_t reserved = 2 * MR_ROUND_UP(self->n_experts, 32) * (int32_t)sizeof(int32_t);
    projection *projections[] = {&self->up, &self->down};
    /* wgmma takes x in an order that depends on the code, and moe_route writes only one. */
    wgmma &= !is_apart(self);
    for (int i = 0; i < N_SIZES && is_apart(self); i++)
        mr_moe_tiled_config(&self->gate.grouped[i], gpu, &self->gate.shape, MMA_TOKENS[i],
                            reserved + 512);
    for (int i = 0; i < 2 * N_SIZES && wgmma; i++)
        wgmma = mr_moe_persistent_config(&projections[i % 2]->grouped[i / 2], gpu,
                                         &projections[i % 2]->shape, WGMMA_TOKENS[i / 2], reserved);
    for (int i = 0; i < 2 * N_SIZES && !wgmma; i++)
        mr_moe_tiled_config(&projections[i % 2]->grouped[i / 2], gpu, &projections[i % 2]->shape,
                            MMA_TOKENS[i / 2], reserved + 512);
}

/* Whether the epilogue of `up` can leave h in the form `input`, which saves down's prologue. */
static bool can_fuse_hidden(const moe *self, const mr_gemm_config *up, mr_row_format input)
{
    const mr_prologue *prologue = &self->down.shape.prologue;
    if (!mr_uses_wgmma(up) || prologue->columns != input.pitch) return false;
    if (prologue->scheme == MR_INPUT_16BIT) return true;
    int32_t block_outputs = up->block_rows / (self->op.gates ? 2 : 1);
    return input.form == MR_ROW_CODES && prologue->scheme == MR_INPUT_E4M3_GROUP &&
           (prologue->columns | block_outputs) % 128 == 0;
}

/* Requests one grouped GEMM. `output` and `next` are as for mr_tma_define_output(). */
static mr_status request_grouped(mr_gemm_config *config, const moe *self, mr_gpu *gpu,
                                 const mr_gemm_shape *shape, const mr_row_format *output,
                                 mr_error *err)
{
    mr_buffer defines = routing_defines(self);
    int32_t rows = self->max_tokens * self->n_active;
    mr_buffer_printf(&defines, "DOWN_PROJECTION=%d ", shape == &self->down.shape);
    if (!mr_uses_wgmma(config))
        return mr_gemm_prepare_as(config, gpu, shape, rows, "moe_tiled", &defines, err);
    mr_tma_define_output(&defines, output, &self->down.shape.prologue);
    MR_TRY(mr_gemm_prepare_as(config, gpu, shape, rows, "moe_persistent", &defines, err));
    mr_gemm_make_optional(config);
    return MR_OK;
}

static mr_status prepare_grouped(moe *self, mr_gpu *gpu, bool may_use_wgmma, mr_error *err)
{
    choose_grouped(self, gpu, may_use_wgmma);
    for (int size = 0; size < N_SIZES; size++) {
        mr_gemm_config *up = &self->up.grouped[size], *down = &self->down.grouped[size];
        mr_row_format hidden = mr_gemm_input_format(down, &self->down.shape);
        mr_gemm_config *gate = &self->gate.grouped[size];
        gate->fused = up->fused = true;
        down->fused = can_fuse_hidden(self, up, hidden);
        if (size > size_for(self, self->max_tokens)) continue;
        if (is_apart(self)) MR_TRY(request_grouped(gate, self, gpu, &self->gate.shape, NULL, err));
        MR_TRY(request_grouped(up, self, gpu, &self->up.shape, down->fused ? &hidden : NULL, err));
        MR_TRY(request_grouped(down, self, gpu, &self->down.shape, NULL, err));
    }
    mr_gemm_want_input(gpu, &self->up.shape, self->max_tokens);
    mr_buffer defines = routing_defines(self);
    int warps = mr_rows_define(&defines, &self->up.shape.prologue,
                               mr_gemm_input_format(self->up.grouped, &self->up.shape));
    return mr_kernel_request(&self->route, gpu, "moe_route", &defines, warps, 0, err);
}

static bool wgmma_failed(const projection *p)
{
    for (const mr_gemm_config *config = p->grouped; config < p->grouped + N_SIZES; config++)
        if (mr_uses_wgmma(config) && mr_kernel_failed(config->kernel)) return true;
    return false;
}

mr_status mr_gpu_fall_back_moe(bool *changed, mr_gpu *gpu, mr_error *err)
{
    for (moe *self = gpu->moes; self; self = self->next) {
        for (int b = 0; b < GEMV_BUCKETS; b++)
            if (mr_kernel_failed(self->gate.gemv[b].kernel) ||
                mr_kernel_failed(self->up.gemv[b].kernel) ||
                mr_kernel_failed(self->down.gemv[b].kernel))
                self->up.gemv[b].kernel = self->down.gemv[b].kernel = NULL;
        if (!wgmma_failed(&self->up) && !wgmma_failed(&self->down)) continue;
        *changed = true;
        MR_TRY(prepare_grouped(self, gpu, false, err));
    }
    return MR_OK;
}

/* The GEMV path reads an expert once for each token that chooses it. Against the persistent GEMM
 * that pays only while few tokens share one. */
static bool suits_gemv(const moe *self, const mr_gpu *gpu, int32_t n_tokens)
{
    if (gpu->config.deterministic) return false; /* it sums in another order than the GEMM */
    return n_tokens == 1 || !mr_uses_wgmma(self->up.grouped) ||
           (self->op.n_routed > 0 && 4 * n_tokens * self->op.top_k <= self->op.n_routed);
}

/* Prepares the GEMV path for a batch bucket. If the rows are too long for a GEMV without split-K,
 * there is no such path, and even one token takes the grouped GEMM. */
static mr_status prepare_gemv(moe *self, mr_gpu *gpu, int bucket, mr_error *err)
{
    int32_t n_tokens = 1 << bucket, n_active = self->n_active;
    if (!suits_gemv(self, gpu, n_tokens) ||
        (is_apart(self) && !mr_moe_up_gemv_config(&self->gate.gemv[bucket], gpu, &self->gate.shape,
                                                  n_active, n_tokens)) ||
        !mr_moe_up_gemv_config(&self->up.gemv[bucket], gpu, &self->up.shape, n_active, n_tokens) ||
        !mr_moe_down_gemv_config(&self->down.gemv[bucket], gpu, &self->down.shape, n_active,
                                 n_tokens))
        return MR_OK;
    projection *projections[] = {&self->gate, &self->up, &self->down};
    for (size_t i = !is_apart(self); i < MR_COUNT(projections); i++) {
        projection *p = projections[i];
        mr_buffer defines = routing_defines(self);
        MR_TRY(mr_gemm_prepare_as(&p->gemv[bucket], gpu, &p->shape, n_tokens * n_active,
                                  p == &self->down ? "moe_gemv_down" : "moe_gemv_up", &defines,
                                  err));
        mr_gemm_make_optional(&p->gemv[bucket]);
    }
    return MR_OK;
}

/* Requests moe_sum, and the scratch of the grouped path. */
static mr_status prepare_sum(moe *self, mr_gpu *gpu, const mr_op *op, mr_error *err)
{
    size_t assignments = (size_t)self->max_tokens * self->n_active;
    mr_scratch_want(gpu, MR_SCRATCH_ROUTING, lay_out_routing(&(mr_routing_arguments){0}, self, 0));
    mr_scratch_want(gpu, MR_SCRATCH_INTERMEDIATE, assignments * self->up.shape.output_pitch * 2);
    mr_scratch_want(gpu, MR_SCRATCH_SUMS, assignments * op->dst.width * 2);
    mr_scratch_want(gpu, MR_SCRATCH_COUNTERS,
                    (size_t)self->n_experts * MR_COUNT_STRIDE * sizeof(unsigned));
    mr_buffer defines = routing_defines(self);
    mr_buffer_printf(&defines, "ACTIVATION=%s COLUMNS=%d ", mr_type_define(op->activation_type),
                     op->dst.width);
    return mr_kernel_request(&self->sum, gpu, "moe_sum", &defines, 4, 0, err);
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    moe *self = (moe *)prepared;
    MR_UNLINK(&gpu->moes, self);
    mr_gpu_release(&gpu->device, (void *)self->factors);
    mr_gpu_release(&gpu->device, (void *)self->choice_bias);
    mr_gemm_release(gpu, &self->gate.gemm);
    mr_gemm_release(gpu, &self->up.gemm);
    mr_gemm_release(gpu, &self->down.gemm);
}

/* Checks that all experts in `weights` can share a matrix with `first`, in a format that the
 * tensor-core kernels can dequantise. */
static mr_status check_storage(const mr_weight *weights, const mr_weight *first, const mr_op *op,
                               mr_error *err)
{
    for (int32_t i = 0; i < mr_count_experts(&op->moe); i++)
        if (weights[i].permutation || !mr_weights_agree(first, &weights[i], op->activation_type))
            return mr_fail(err, MR_ERR_UNSUPPORTED,
                           "the GPU takes experts of one storage, with their inputs in order, "
                           "which %s lacks; use --device cpu",
                           weights[i].name);
    mr_matrix_format format = mr_matrix_format_of(first, op->activation_type);
    if (mr_suits_tensor_cores(&format)) return MR_OK;
    return mr_fail(err, MR_ERR_UNSUPPORTED,
                   "%s has a scale for every %d inputs, too fine for the GPU's experts; use "
                   "--device cpu",
                   first->name, format.group);
}

mr_status mr_gpu_check_moe(const mr_op *op, mr_error *err)
{
    const mr_moe_op *e = &op->moe;
    if (mr_experts_per_token(e) > MR_MAX_ACTIVE_EXPERTS)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "the model has %d experts for each token, but a GPU takes up to %d; use "
                       "--device cpu",
                       mr_experts_per_token(e), MR_MAX_ACTIVE_EXPERTS);
    if (e->routing.n_groups > MAX_GROUPS)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "the model has %d groups of experts, but a GPU takes up to %d; use "
                       "--device cpu",
                       e->routing.n_groups, MAX_GROUPS);
    MR_TRY(check_storage(e->downs, e->downs, op, err));
    if (!e->gates) return check_storage(e->ups, e->ups, op, err);
    MR_TRY(check_storage(e->gates, e->gates, op, err));
    /* Gates and ups that are apart read one x, so their rows must be padded alike. */
    mr_matrix_format gate = mr_matrix_format_of(e->gates, op->activation_type),
                     up = mr_matrix_format_of(e->ups, op->activation_type);
    bool may_differ = mr_padded_columns(&gate) == mr_padded_columns(&up);
    return check_storage(e->ups, may_differ ? e->ups : e->gates, op, err);
}

mr_status mr_gpu_prepare_moe(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                             const mr_limits *limits, mr_error *err)
{
    const mr_moe_op *e = &op->moe;
    int32_t n_experts = mr_count_experts(e);
    moe *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    *self = (moe){{run, release},
                  gpu->moes,
                  *e,
                  n_experts,
                  mr_experts_per_token(e),
                  op->src[1].width,
                  .max_tokens = limits->tokens};
    gpu->moes = self;
    *out = &self->base;

    MR_TRY(mr_gpu_constant(&self->factors, gpu, e->factors, e->n_routed * sizeof *e->factors, err));
    MR_TRY(mr_gpu_constant(&self->choice_bias, gpu, e->choice_bias,
                           e->n_routed * sizeof *e->choice_bias, err));
    MR_TRY(prepare_projections(self, gpu, op, err));
    MR_TRY(prepare_grouped(self, gpu, mr_gpu_is_hopper(gpu), err));
    for (int b = 0; b < GEMV_BUCKETS; b++) MR_TRY(prepare_gemv(self, gpu, b, err));
    return prepare_sum(self, gpu, op, err);
}
