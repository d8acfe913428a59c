/* The mixture-of-experts (MoE) operator. Given the router's logits, it takes one of two paths:
 *
 *   - For a few tokens, two GEMV kernels (gate and up, then down) read only the active experts.
 *   - For more, moe_group sorts the tokens by expert, two grouped GEMMs follow, and moe_sum
 *     combines their results.
 *
 * The routing never reaches the host, so both paths can be captured in a CUDA graph. A token's
 * *active* experts are its top-k routed experts and any shared expert. An *assignment* is a token
 * paired with one of them. */
#include "backend/cuda/gemm/config_list.h"
#include "backend/cuda/moe/arguments.h"
#include "backend/cuda/runtime/memory.h"

/* GEMV_TOKENS is the largest batch on the GEMV path. MAX_ACTIVE is the size of a warp, since
 * routing.cuh holds one active expert in each lane. */
enum { GEMV_TOKENS = 4, MAX_ACTIVE = 32 };

/* The tokens in a tile of the grouped GEMM. Small tiles suit decode batches, where most experts get
 * few tokens. Large tiles are used once the average expert gets more than 12. */
static const int32_t TILE_TOKENS[] = {16, 64};

/* The gate-and-up GEMM or the down GEMM, for all experts. */
typedef struct projection {
    mr_gemm gemm;
    mr_gemm_shape shape;
    mr_gemm_config gemv, tiled[MR_COUNT(TILE_TOKENS)];
} projection;

typedef struct mr_gpu_moe {
    mr_prepared base;
    struct mr_gpu_moe *next; /* in the device's list of MoE operators */
    int32_t n_experts, n_active, logit_pitch, max_tokens;
    const float *factors;
    projection up, down;
    mr_kernel *group[MR_COUNT(TILE_TOKENS)], *sum;
} moe;

/* An upper bound on the number of tiles: each expert's last tile may be partly empty. */
static size_t max_tiles(const moe *self, size_t n_tokens, int32_t tile_tokens)
{
    size_t assignments = n_tokens * self->n_active;
    return MR_MIN(assignments, assignments / tile_tokens + self->n_experts);
}

/* Points `a` at the arrays in the routing scratch at `base`, and returns the scratch's size. */
static size_t lay_out_routing(mr_moe_arguments *a, const moe *self, uintptr_t base)
{
    size_t tokens = self->max_tokens;
    uintptr_t assignments = base + tokens * self->n_active * sizeof *a->weights;
    uintptr_t n_tiles = assignments + tokens * self->n_experts * sizeof *a->assignments,
              tiles = n_tiles + sizeof *a->n_tiles;
    a->weights = (float *)base, a->assignments = (int *)assignments;
    a->n_tiles = (int *)n_tiles, a->tiles = (mr_expert_tile *)tiles;
    return tiles + max_tiles(self, tokens, TILE_TOKENS[0]) * sizeof *a->tiles - base;
}

/* ---- Running --------------------------------------------------------------------------------- */

/* Launches a projection, after its prologue kernel if it has one. `operands.n_tokens` counts the
 * rows of x, which for down are assignments, but the MoE kernel is given the number of tokens. */
static mr_status multiply(mr_gpu *gpu, const projection *p, const mr_gemm_config *config,
                          mr_moe_arguments a, mr_gemm_operands operands, mr_grid grid,
                          mr_error *err)
{
    int32_t n_tokens = a.gemm.n_tokens;
    mr_prefetch_arguments prefetch = a.gemm.prefetch;
    MR_TRY(mr_gemm_begin(&a.gemm, gpu, config, &p->gemm, &operands, err));
    a.gemm.n_tokens = n_tokens;
    a.gemm.prefetch = prefetch;
    return mr_launch(gpu, config->kernel, grid, &a, err);
}

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const moe *self = (const moe *)prepared;
    int32_t n_tokens = batch->n_tokens, n_assignments = n_tokens * self->n_active;
    void *hidden = gpu->scratch[MR_SCRATCH_INTERMEDIATE].memory,
         *results = gpu->scratch[MR_SCRATCH_SUMS].memory;
    mr_moe_arguments a = {.gemm = {.sums = results, .output = operands->dst, .n_tokens = n_tokens},
                          .routing = {operands->src[1], self->factors, self->logit_pitch},
                          .counters = gpu->scratch[MR_SCRATCH_COUNTERS].memory};
    lay_out_routing(&a, self, (uintptr_t)gpu->scratch[MR_SCRATCH_ROUTING].memory);

    mr_gemm_operands up = {.x = operands->src[0], .output = hidden, .n_tokens = n_tokens};
    mr_gemm_operands down = {.x = hidden, .output = operands->dst, .n_tokens = n_assignments};
    if (n_tokens <= GEMV_TOKENS && self->up.gemv.kernel) {
        int32_t blocks = MR_MAX(self->up.gemv.blocks, self->down.gemv.blocks) * self->n_active;
        mr_grid grid = {MR_MAX(blocks, gpu->card.n_sms), n_tokens, 1};
        MR_TRY(multiply(gpu, &self->up, &self->up.gemv, a, up, grid, err));
        a.gemm.prefetch = mr_prefetch_range(gpu, mr_linear_matrix(operands->next_linear),
                                            (size_t)grid.x * grid.y * self->down.gemv.warps);
        return multiply(gpu, &self->down, &self->down.gemv, a, down, grid, err);
    }

    int large = 4 * n_assignments > 3 * TILE_TOKENS[0] * self->n_experts;
    const mr_gemm_config *up_config = &self->up.tiled[large],
                         *down_config = &self->down.tiled[large];
    unsigned tiles = max_tiles(self, n_tokens, TILE_TOKENS[large]);
    down.output = results;
    MR_TRY(mr_launch(gpu, self->group[large], (mr_grid){MR_DIVIDE_UP(n_tokens, 8), 1, 1}, &a, err));
    MR_TRY(multiply(gpu, &self->up, up_config, a, up, (mr_grid){up_config->blocks, tiles, 1}, err));
    MR_TRY(multiply(gpu, &self->down, down_config, a, down,
                    (mr_grid){down_config->blocks, tiles, 1}, err));
    return mr_launch(gpu, self->sum, mr_epilogue_grid(&self->down.shape, n_tokens), &a, err);
}

/* ---- Preparing ------------------------------------------------------------------------------- */

/* Uploads all experts as one matrix. An expert's rows are those of its weight in `first`, followed
 * by those of its weight in `second` if that is not NULL. */
static mr_status upload_experts(mr_gpu_matrix **out, mr_gpu *gpu, const mr_weight *first,
                                const mr_weight *second, int32_t n_experts, mr_float_type type,
                                mr_error *err)
{
    int32_t each = second ? 2 : 1;
    const mr_weight **parts = mr_alloc((size_t)each * n_experts, sizeof *parts);
    if (!parts) return mr_fail_memory(err);
    for (int32_t i = 0; i < each * n_experts; i++)
        parts[i] = &(i % each ? second : first)[i / each];
    mr_status status = mr_matrix_acquire(out, gpu, parts, each * n_experts, n_experts, type, err);
    mr_free(parts);
    return status;
}

static mr_buffer routing_defines(const mr_op *op)
{
    const mr_moe_op *e = &op->moe;
    mr_buffer defines = {0};
    mr_buffer_printf(&defines, "ROUTED=%d TOP_K=%d SHARED_EXPERT=%d RENORMALIZE=%d ADDS=%d ",
                     e->n_routed, e->top_k, e->shared, e->renormalize,
                     op->moe.epilogue == MR_EPILOGUE_ADD);
    return defines;
}

/* Completes the projection's shape, and uploads its norm and bias. The caller has set its matrix,
 * its epilogue, and the type and pitch of its input. */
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
    shape->output_pitch = mr_gemm_outputs(shape);
    shape->output_aligned = shape->output_pitch % 8 == 0;
    MR_TRY(mr_prologue_constants(&p->gemm.prologue, gpu, norm, quantizer, shape->prologue.columns,
                                 NULL, err));
    return mr_gpu_constant(&p->gemm.bias, gpu, bias,
                           (size_t)self->n_experts * shape->matrix.rows * sizeof *bias, err);
}

static mr_status prepare_tiled(moe *self, mr_gpu *gpu, bool may_use_wgmma, mr_error *err)
{
    projection *projections[] = {&self->up, &self->down};
    for (size_t i = 0; i < MR_COUNT(projections); i++) {
        projection *p = projections[i];
        int32_t rows_each = p == &self->up ? 1 : self->n_active;
        for (size_t bucket = 0; bucket < MR_COUNT(TILE_TOKENS); bucket++) {
            mr_gemm_config *config = &p->tiled[bucket];
            mr_moe_tiled_config(config, gpu, &p->shape, TILE_TOKENS[bucket], may_use_wgmma);
            mr_buffer defines = {0};
            mr_buffer_printf(&defines, "ASSIGNMENTS_PER_ROW=%d ", self->n_active / rows_each);
            MR_TRY(mr_gemm_prepare_as(config, gpu, &p->shape, self->max_tokens * rows_each,
                                      "moe_gemm", &defines, err));
            if (config->hopper) mr_gemm_make_optional(config);
        }
    }
    return MR_OK;
}

static bool wgmma_failed(const projection *p)
{
    for (size_t bucket = 0; bucket < MR_COUNT(TILE_TOKENS); bucket++)
        if (p->tiled[bucket].hopper && mr_kernel_failed(p->tiled[bucket].kernel)) return true;
    return false;
}

mr_status mr_gpu_fall_back_moe(bool *changed, mr_gpu *gpu, mr_error *err)
{
    for (moe *self = gpu->moes; self; self = self->next) {
        if (mr_kernel_failed(self->up.gemv.kernel) || mr_kernel_failed(self->down.gemv.kernel))
            self->up.gemv.kernel = self->down.gemv.kernel = NULL;
        if (!wgmma_failed(&self->up) && !wgmma_failed(&self->down)) continue;
        *changed = true;
        MR_TRY(prepare_tiled(self, gpu, false, err));
    }
    return MR_OK;
}

/* Prepares the GEMV path. If the rows are too long for a GEMV without split-K, there is no such
 * path, and even one token takes the grouped GEMM. */
static mr_status prepare_gemv(moe *self, mr_gpu *gpu, const mr_op *op, mr_error *err)
{
    if (gpu->config.deterministic) return MR_OK; /* the GEMV sums in another order than the GEMM */
    projection *projections[] = {&self->up, &self->down};
    for (size_t i = 0; i < MR_COUNT(projections); i++)
        if (!mr_moe_gemv_config(&projections[i]->gemv, gpu, &projections[i]->shape, self->n_active))
            return MR_OK;
    for (size_t i = 0; i < MR_COUNT(projections); i++) {
        mr_buffer defines = routing_defines(op);
        MR_TRY(mr_gemm_prepare_as(&projections[i]->gemv, gpu, &projections[i]->shape,
                                  GEMV_TOKENS * self->n_active, "moe_gemv", &defines, err));
        mr_gemm_make_optional(&projections[i]->gemv);
    }
    mr_scratch_want(gpu, MR_SCRATCH_SUMS,
                    (size_t)GEMV_TOKENS * self->n_active * op->dst.width * sizeof(float));
    mr_scratch_want(gpu, MR_SCRATCH_COUNTERS,
                    (size_t)GEMV_TOKENS * self->down.gemv.blocks * sizeof(unsigned));
    return MR_OK;
}

static mr_status prepare_grouping(moe *self, mr_gpu *gpu, const mr_op *op, mr_error *err)
{
    size_t assignments = (size_t)self->max_tokens * self->n_active;
    mr_scratch_want(gpu, MR_SCRATCH_ROUTING, lay_out_routing(&(mr_moe_arguments){0}, self, 0));
    mr_scratch_want(gpu, MR_SCRATCH_INTERMEDIATE, assignments * op->moe.gates->rows * 2);
    mr_scratch_want(gpu, MR_SCRATCH_SUMS, assignments * op->dst.width * 2);
    mr_scratch_want(gpu, MR_SCRATCH_COUNTERS, (1 + (size_t)self->n_experts) * sizeof(unsigned));
    for (size_t i = 0; i < MR_COUNT(TILE_TOKENS); i++) {
        mr_buffer defines = routing_defines(op);
        mr_buffer_printf(&defines, "TOKENS=%d ", TILE_TOKENS[i]);
        MR_TRY(mr_kernel_request(&self->group[i], gpu, "moe_group", &defines, 8, 0, err));
    }
    mr_buffer defines = {0};
    mr_buffer_printf(&defines, "ACTIVATION=%s N_ACTIVE=%d COLUMNS=%d ADDS=%d ",
                     mr_type_define(op->activation_type), self->n_active, op->dst.width,
                     op->moe.epilogue == MR_EPILOGUE_ADD);
    return mr_kernel_request(&self->sum, gpu, "moe_sum", &defines, 4, 0, err);
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    moe *self = (moe *)prepared;
    MR_UNLINK(&gpu->moes, self);
    mr_gpu_release(&gpu->device, (void *)self->factors);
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
    if (mr_experts_per_token(e) > MAX_ACTIVE)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "the model has %d experts for each token, but a GPU takes up to %d; use "
                       "--device cpu",
                       mr_experts_per_token(e), MAX_ACTIVE);
    MR_TRY(check_storage(e->gates, e->gates, op, err));
    MR_TRY(check_storage(e->ups, e->gates, op, err));
    return check_storage(e->downs, e->downs, op, err);
}

mr_status mr_gpu_prepare_moe(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                             const mr_limits *limits, mr_error *err)
{
    const mr_moe_op *e = &op->moe;
    int32_t n_experts = mr_count_experts(e);
    moe *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    *self = (moe){{run, release},          gpu->moes,        n_experts,
                  mr_experts_per_token(e), op->src[1].width, .max_tokens = limits->tokens};
    gpu->moes = self;
    *out = &self->base;

    self->up.shape =
        (mr_gemm_shape){.prologue = {.pitch = op->src[0].width, .type = op->src[0].type},
                        .epilogue = MR_EPILOGUE_GLU,
                        .glu = e->glu};
    self->down.shape =
        (mr_gemm_shape){.prologue = {.pitch = e->gates->rows, .type = op->activation_type}};
    MR_TRY(mr_gpu_constant(&self->factors, gpu, e->factors, e->n_routed * sizeof *e->factors, err));
    MR_TRY(upload_experts(&self->up.gemm.matrix, gpu, e->gates, e->ups, n_experts,
                          op->activation_type, err));
    MR_TRY(upload_experts(&self->down.gemm.matrix, gpu, e->downs, NULL, n_experts,
                          op->activation_type, err));
    MR_TRY(prepare_projection(&self->up, self, gpu, op, &e->norm, &e->input, e->gate_up_bias, err));
    MR_TRY(prepare_projection(&self->down, self, gpu, op, &(mr_rmsnorm){0}, &e->hidden_input,
                              e->down_bias, err));
    MR_TRY(prepare_tiled(self, gpu, mr_gpu_is_hopper(gpu), err));
    MR_TRY(prepare_gemv(self, gpu, op, err));
    return prepare_grouping(self, gpu, op, err);
}
