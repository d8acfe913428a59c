/* The experts operator. After the router's linear, a few tokens stream just their own experts, in
 * two kernels; more are grouped by expert for the tiled product. The host never sees a routing. */
#include "backend/cuda/gemm/configs.h"
#include "backend/cuda/moe/arguments.h"
#include "backend/cuda/runtime/memory.h"

enum { STREAMED_TOKENS = 4, MOST_CHOICES = 32 };

/* Uses of one expert in a tile: few for decode batches, where most experts have few, or many. */
static const int32_t TILE_USES[] = {16, 64};

/* One of the two products, for all experts. */
typedef struct side {
    mr_gemm product;
    mr_gemm_shape shape;
    mr_gemm_config stream, tiled[MR_COUNT(TILE_USES)];
} side;

typedef struct mr_gpu_moe {
    mr_prepared base;
    struct mr_gpu_moe *next; /* on the device */
    int32_t n_experts, n_choices, logit_pitch, most_tokens;
    mr_prepared *router;
    const float *factors;
    side up, down;
    mr_kernel *group[MR_COUNT(TILE_USES)], *sum;
} experts;

/* Every expert may end in a tile that is not full. */
static size_t most_tiles(const experts *self, size_t n_tokens, int32_t tile_uses)
{
    size_t uses = n_tokens * self->n_choices;
    return MR_MIN(uses, uses / tile_uses + self->n_experts);
}

/* Carves the routing scratch, and returns its size. */
static size_t lay_out_routing(mr_moe_arguments *a, const experts *self, uintptr_t base)
{
    size_t tokens = self->most_tokens;
    uintptr_t weights = base + tokens * self->logit_pitch * sizeof(float);
    uintptr_t uses = weights + tokens * self->n_choices * sizeof *a->weights;
    uintptr_t n_tiles = uses + tokens * self->n_experts * sizeof *a->uses,
              tiles = n_tiles + sizeof *a->n_tiles;
    a->routing = (mr_routing_arguments){(float *)base, self->factors, self->logit_pitch};
    a->weights = (float *)weights, a->uses = (int *)uses;
    a->n_tiles = (int *)n_tiles, a->tiles = (mr_expert_tile *)tiles;
    return tiles + most_tiles(self, tokens, TILE_USES[0]) * sizeof *a->tiles - base;
}

/* ---- Running --------------------------------------------------------------------------------- */

/* `operands` counts the rows of x, and the kernel counts tokens. */
static mr_status multiply(mr_gpu *gpu, const side *s, const mr_gemm_config *route,
                          mr_moe_arguments a, mr_gemm_operands operands, mr_grid grid,
                          mr_error *err)
{
    int32_t n_tokens = a.product.n_tokens;
    mr_prefetch_arguments ahead = a.product.ahead;
    MR_TRY(mr_gemm_begin(&a.product, gpu, route, &s->product, &operands, err));
    a.product.n_tokens = n_tokens;
    a.product.ahead = ahead;
    return mr_launch(gpu, route->product, grid, &a, err);
}

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const experts *self = (const experts *)prepared;
    int32_t n_tokens = batch->n_tokens, n_uses = n_tokens * self->n_choices;
    void *hidden = gpu->scratch[MR_SCRATCH_INTERMEDIATE].memory,
         *results = gpu->scratch[MR_SCRATCH_SUMS].memory;
    mr_moe_arguments a = {
        .product = {.sums = results, .output = operands->output, .n_tokens = n_tokens},
        .counters = gpu->scratch[MR_SCRATCH_COUNTERS].memory};
    lay_out_routing(&a, self, (uintptr_t)gpu->scratch[MR_SCRATCH_ROUTING].memory);
    mr_operands routing = {.input = operands->input, .output = (void *)a.routing.logits};
    MR_TRY(self->router->run(gpu, self->router, &routing, batch, err));

    mr_gemm_operands up = {.x = operands->input, .output = hidden, .n_tokens = n_tokens};
    mr_gemm_operands down = {.x = hidden, .output = operands->output, .n_tokens = n_uses};
    if (n_tokens <= STREAMED_TOKENS && self->up.stream.product) {
        int32_t blocks = MR_MAX(self->up.stream.blocks, self->down.stream.blocks) * self->n_choices;
        mr_grid grid = {MR_MAX(blocks, gpu->card.n_sms), n_tokens, 1};
        MR_TRY(multiply(gpu, &self->up, &self->up.stream, a, up, grid, err));
        a.product.ahead = mr_prefetch_range(gpu, operands->next_linear,
                                            (size_t)grid.x * grid.y * self->down.stream.warps);
        return multiply(gpu, &self->down, &self->down.stream, a, down, grid, err);
    }

    int size = 4 * n_uses > 3 * TILE_USES[0] * self->n_experts;
    const mr_gemm_config *up_route = &self->up.tiled[size], *down_route = &self->down.tiled[size];
    unsigned tiles = most_tiles(self, n_tokens, TILE_USES[size]);
    down.output = results;
    MR_TRY(mr_launch(gpu, self->group[size], (mr_grid){MR_DIVIDE_UP(n_tokens, 8), 1, 1}, &a, err));
    MR_TRY(multiply(gpu, &self->up, up_route, a, up, (mr_grid){up_route->blocks, tiles, 1}, err));
    MR_TRY(multiply(gpu, &self->down, down_route, a, down, (mr_grid){down_route->blocks, tiles, 1},
                    err));
    return mr_launch(gpu, self->sum, mr_epilogue_grid(&self->down.shape, n_tokens), &a, err);
}

/* ---- Preparing ------------------------------------------------------------------------------- */

static mr_status prepare_router(experts *self, mr_gpu *gpu, const mr_op *op,
                                const mr_limits *limits, mr_error *err)
{
    const mr_moe_op *e = &op->moe;
    float *bias = mr_alloc(self->n_experts, sizeof *bias);
    if (!bias) return mr_fail_memory(err);
    if (e->router_bias) memcpy(bias, e->router_bias, e->n_routed * sizeof *bias);
    mr_op router = {MR_OP_LINEAR,
                    "router",
                    op->activation_type,
                    op->input,
                    .output = {.width = self->logit_pitch, .type = MR_F32},
                    .linear = {.bias = e->router_bias ? bias : NULL, .norm = e->router_norm}};
    if (e->n_routed) router.linear.parts[router.linear.n_parts++] = e->router;
    if (e->shared_router) router.linear.parts[router.linear.n_parts++] = e->shared_router;
    mr_status status = mr_gpu_prepare_linear(&self->router, gpu, &router, limits, err);
    mr_free(bias);
    return status;
}

/* Each expert's matrix is its weight of `first` over its weight of `second`, if there is one. */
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
                     e->n_routed, e->top_k, e->shared_router != NULL, e->renormalize,
                     op->moe.epilogue == MR_EPILOGUE_ADD);
    return defines;
}

/* The side has its matrix, and its shape's steps. */
static mr_status prepare_side(side *s, const experts *self, mr_gpu *gpu, const mr_op *op,
                              const mr_rmsnorm *norm, const mr_input_format *quantizer,
                              const float *bias, mr_error *err)
{
    mr_gemm_shape *shape = &s->shape;
    shape->matrix = s->product.matrix->format;
    shape->input.columns = shape->matrix.columns;
    shape->input.activation_type = shape->output_type = op->activation_type;
    shape->input.scheme = quantizer->scheme;
    shape->input.power_of_two = quantizer->power_of_two;
    shape->input.norm = norm->weight != NULL;
    shape->bias = bias != NULL;
    shape->output_pitch = mr_gemm_outputs(shape);
    shape->output_aligned = shape->output_pitch % 8 == 0;
    MR_TRY(mr_prologue_constants(&s->product.input, gpu, norm, quantizer, shape->input.columns,
                                 NULL, err));
    return mr_gpu_constant(&s->product.bias, gpu, bias,
                           (size_t)self->n_experts * shape->matrix.rows * sizeof *bias, err);
}

static mr_status prepare_tiles(experts *self, mr_gpu *gpu, bool may_use_wgmma, mr_error *err)
{
    side *sides[] = {&self->up, &self->down};
    for (size_t i = 0; i < MR_COUNT(sides); i++) {
        side *s = sides[i];
        int32_t rows_each = s == &self->up ? 1 : self->n_choices;
        for (size_t size = 0; size < MR_COUNT(TILE_USES); size++) {
            mr_gemm_config *route = &s->tiled[size];
            mr_moe_tiled_config(route, gpu, &s->shape, TILE_USES[size], may_use_wgmma);
            mr_buffer defines = {0};
            mr_buffer_printf(&defines, "USES_PER_ROW=%d ", self->n_choices / rows_each);
            MR_TRY(mr_gemm_prepare_as(route, gpu, &s->shape, self->most_tokens * rows_each,
                                      "moe_gemm", &defines, err));
            if (route->hopper) mr_gemm_make_optional(route);
        }
    }
    return MR_OK;
}

static bool wgmma_failed(const side *s)
{
    for (size_t size = 0; size < MR_COUNT(TILE_USES); size++)
        if (s->tiled[size].hopper && mr_kernel_failed(s->tiled[size].product)) return true;
    return false;
}

mr_status mr_gpu_fall_back_moe(bool *changed, mr_gpu *gpu, mr_error *err)
{
    for (experts *self = gpu->moes; self; self = self->next) {
        if (mr_kernel_failed(self->up.stream.product) ||
            mr_kernel_failed(self->down.stream.product))
            self->up.stream.product = self->down.stream.product = NULL;
        if (!wgmma_failed(&self->up) && !wgmma_failed(&self->down)) continue;
        *changed = true;
        MR_TRY(prepare_tiles(self, gpu, false, err));
    }
    return MR_OK;
}

/* Rows too long to stream leave even one token to the tiles. */
static mr_status prepare_streams(experts *self, mr_gpu *gpu, const mr_op *op, mr_error *err)
{
    if (gpu->config.deterministic) return MR_OK; /* streams add in another order than tiles */
    side *sides[] = {&self->up, &self->down};
    for (size_t i = 0; i < MR_COUNT(sides); i++)
        if (!mr_moe_gemv_config(&sides[i]->stream, gpu, &sides[i]->shape, self->n_choices))
            return MR_OK;
    for (size_t i = 0; i < MR_COUNT(sides); i++) {
        mr_buffer defines = routing_defines(op);
        MR_TRY(mr_gemm_prepare_as(&sides[i]->stream, gpu, &sides[i]->shape,
                                  STREAMED_TOKENS * self->n_choices, "moe_gemv", &defines, err));
        mr_gemm_make_optional(&sides[i]->stream);
    }
    mr_scratch_want(gpu, MR_SCRATCH_SUMS,
                    (size_t)STREAMED_TOKENS * self->n_choices * op->output.width * sizeof(float));
    mr_scratch_want(gpu, MR_SCRATCH_COUNTERS,
                    (size_t)STREAMED_TOKENS * self->down.stream.blocks * sizeof(unsigned));
    return MR_OK;
}

static mr_status prepare_grouping(experts *self, mr_gpu *gpu, const mr_op *op, mr_error *err)
{
    size_t uses = (size_t)self->most_tokens * self->n_choices;
    mr_scratch_want(gpu, MR_SCRATCH_ROUTING, lay_out_routing(&(mr_moe_arguments){0}, self, 0));
    mr_scratch_want(gpu, MR_SCRATCH_INTERMEDIATE, uses * op->moe.gates->rows * 2);
    mr_scratch_want(gpu, MR_SCRATCH_SUMS, uses * op->output.width * 2);
    mr_scratch_want(gpu, MR_SCRATCH_COUNTERS, (1 + (size_t)self->n_experts) * sizeof(unsigned));
    for (size_t i = 0; i < MR_COUNT(TILE_USES); i++) {
        mr_buffer defines = routing_defines(op);
        mr_buffer_printf(&defines, "TOKENS=%d ", TILE_USES[i]);
        MR_TRY(mr_kernel_request(&self->group[i], gpu, "moe_group", &defines, 8, 0, err));
    }
    mr_buffer defines = {0};
    mr_buffer_printf(&defines, "ACTIVATION=%s CHOICES=%d COLUMNS=%d ADDS=%d ",
                     mr_type_define(op->activation_type), self->n_choices, op->output.width,
                     op->moe.epilogue == MR_EPILOGUE_ADD);
    return mr_kernel_request(&self->sum, gpu, "moe_sum", &defines, 4, 0, err);
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    experts *self = (experts *)prepared;
    MR_UNLINK(&gpu->moes, self);
    if (self->router) self->router->release(gpu, self->router);
    mr_free(self->router);
    mr_gpu_release(&gpu->device, (void *)self->factors);
    mr_gemm_release(gpu, &self->up.product);
    mr_gemm_release(gpu, &self->down.product);
}

/* `weights` are to be parts of one matrix with `first`. */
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
    if (mr_experts_per_token(e) > MOST_CHOICES)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "the model has %d experts for each token, but a GPU takes up to %d; use "
                       "--device cpu",
                       mr_experts_per_token(e), MOST_CHOICES);
    MR_TRY(check_storage(e->gates, e->gates, op, err));
    MR_TRY(check_storage(e->ups, e->gates, op, err));
    return check_storage(e->downs, e->downs, op, err);
}

mr_status mr_gpu_prepare_moe(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                             const mr_limits *limits, mr_error *err)
{
    const mr_moe_op *e = &op->moe;
    int32_t shared = e->shared_router != NULL, n_experts = e->n_routed + shared;
    experts *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    *self = (experts){{run, release},
                      gpu->moes,
                      n_experts,
                      e->top_k + shared,
                      MR_ROUND_UP(n_experts, 8),
                      .most_tokens = limits->tokens};
    gpu->moes = self;
    *out = &self->base;

    self->up.shape = (mr_gemm_shape){.input = {.pitch = op->input.width, .type = op->input.type},
                                     .epilogue = MR_EPILOGUE_GLU,
                                     .glu = e->glu};
    self->down.shape =
        (mr_gemm_shape){.input = {.pitch = e->gates->rows, .type = op->activation_type}};
    MR_TRY(prepare_router(self, gpu, op, limits, err));
    MR_TRY(mr_gpu_constant(&self->factors, gpu, e->factors, e->n_routed * sizeof *e->factors, err));
    MR_TRY(upload_experts(&self->up.product.matrix, gpu, e->gates, e->ups, n_experts,
                          op->activation_type, err));
    MR_TRY(upload_experts(&self->down.product.matrix, gpu, e->downs, NULL, n_experts,
                          op->activation_type, err));
    MR_TRY(prepare_side(&self->up, self, gpu, op, &e->norm, &e->input, e->gate_up_bias, err));
    MR_TRY(prepare_side(&self->down, self, gpu, op, &(mr_rmsnorm){0}, &e->hidden_input,
                        e->down_bias, err));
    MR_TRY(prepare_tiles(self, gpu, mr_gpu_is_hopper(gpu), err));
    MR_TRY(prepare_streams(self, gpu, op, err));
    return prepare_grouping(self, gpu, op, err);
}
