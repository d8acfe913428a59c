/* The linear operator: a product for each run of parts that can share a matrix. Usually that is
 * one. */
#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/tuning/tuner.h"

typedef struct linear {
    mr_prepared base;
    bool logit_rows;
    int32_t n_products;
    mr_gemm products[MR_MAX_PARTS];
    size_t offsets[MR_MAX_PARTS]; /* of each product's outputs in a row, in bytes */
    /* Where gate and up are two products, they leave their results in scratch for this. */
    mr_kernel *gate;
    mr_gemm_shape gate_shape;
} linear;

static mr_status join_plan(mr_gemm *product, mr_gpu *gpu, const mr_gemm_shape *shape,
                           int32_t most_tokens, mr_error *err)
{
    mr_gemm_plan *plan = gpu->plans;
    while (plan &&
           (plan->most_tokens != most_tokens || !mr_same_bytes(&plan->shape, shape, sizeof *shape)))
        plan = plan->next;
    if (!plan) {
        plan = mr_alloc(1, sizeof *plan);
        if (!plan) return mr_fail_memory(err);
        *plan = (mr_gemm_plan){.next = gpu->plans, .shape = *shape, .most_tokens = most_tokens};
        gpu->plans = plan;
    }
    product->plan = plan;
    product->next = plan->products;
    plan->products = product;
    return product->next ? MR_OK : mr_gemm_plan_choose(gpu, plan, err);
}

static void leave_plan(mr_gpu *gpu, mr_gemm *product)
{
    mr_gemm_plan *plan = product->plan;
    if (!plan) return;
    MR_UNLINK(&plan->products, product);
    if (plan->products) return;
    MR_UNLINK(&gpu->plans, plan);
    mr_free(plan);
}

/* cuBLASLt is asked once for each kind of route, since that loads its kernels. */
static bool route_fails(mr_gpu *gpu, mr_gemm_plan *plan, int size)
{
    const mr_gemm_config *route = &plan->routes[size];
    if (mr_kernel_failed(route->product) || mr_kernel_failed(route->expand)) return true;
    if (route->kind < MR_GEMM_BLAS || plan->accepted & mr_gemm_config_bit(route)) return false;
    mr_error why;
    if (mr_gemm_check_blas(gpu, route, plan->products, mr_gemm_plan_tokens(plan, size), &why) !=
        MR_OK) {
        mr_gpu_note_fallback(gpu, &why);
        return true;
    }
    plan->accepted |= mr_gemm_config_bit(route);
    return false;
}

/* A route that fails at one size is ruled out at all, so that a fixed order stays one order. */
mr_status mr_gpu_fall_back_linear(bool *changed, mr_gpu *gpu, mr_error *err)
{
    for (mr_gemm_plan *plan = gpu->plans; plan; plan = plan->next) {
        unsigned before = plan->ruled_out;
        for (int size = 0; size <= mr_gemm_bucket(plan->most_tokens); size++)
            if (route_fails(gpu, plan, size))
                plan->ruled_out |= mr_gemm_config_bit(&plan->routes[size]);
        if (plan->ruled_out == before) continue;
        *changed = true;
        MR_TRY(mr_gemm_plan_choose(gpu, plan, err));
    }
    return MR_OK;
}

static mr_input_format quantizer_of(const mr_linear_op *op, int32_t part)
{
    return op->quantize_input || op->prequantized ? op->parts[part]->input : (mr_input_format){0};
}

/* How many parts, from `first` on, can be one product. */
static int32_t run_length(const mr_op *op, int32_t first)
{
    const mr_linear_op *l = &op->linear;
    mr_input_format a = quantizer_of(l, first);
    int32_t end = first + 1;
    for (; end < l->n_parts; end++) {
        mr_input_format b = quantizer_of(l, end);
        if (!mr_weights_agree(l->parts[first], l->parts[end], op->activation_type) ||
            a.scheme != b.scheme || a.scale != b.scale || a.bound != b.bound || a.zero != b.zero ||
            a.power_of_two != b.power_of_two)
            break;
    }
    return end - first;
}

/* `shape` comes with its output step, and gains the rest. */
static mr_status prepare_product(mr_gemm *product, mr_gpu *gpu, const mr_op *op, int32_t first,
                                 int32_t count, int32_t first_row, mr_gemm_shape shape,
                                 int32_t most_tokens, mr_error *err)
{
    const mr_linear_op *l = &op->linear;
    const mr_weight *weight = l->parts[first];
    mr_input_format quantizer = quantizer_of(l, first);
    MR_TRY(mr_matrix_acquire(&product->matrix, gpu, l->parts + first, count, 1, op->activation_type,
                             err));
    MR_TRY(mr_prologue_constants(&product->input, gpu, &l->norm, &quantizer, weight->columns,
                                 weight->permutation, err));
    product->input.permutation = product->matrix->permutation;
    shape.matrix = product->matrix->format;
    MR_TRY(mr_gpu_constant(&product->bias, gpu, l->bias ? l->bias + first_row : NULL,
                           shape.matrix.rows * sizeof(float), err));
    shape.bias = l->bias != NULL;
    shape.capped = l->cap != 0;
    shape.fixed_order = gpu->config.deterministic;
    product->cap = l->cap;
    shape.output_aligned = (shape.output_pitch | first_row | mr_gemm_outputs(&shape)) % 8 == 0;
    shape.input = (mr_prologue){
        .columns = weight->columns,
        .pitch = op->input.width,
        .type = op->input.type,
        .activation_type = op->activation_type,
        .scheme = quantizer.scheme,
        .norm = l->norm.weight != NULL,
        .permuted = weight->permutation != NULL,
        .picked = l->logit_rows,
        .power_of_two = quantizer.power_of_two,
        .prequantized = l->prequantized,
    };
    product->name = op->name;
    return join_plan(product, gpu, &shape, most_tokens, err);
}

const mr_gpu_matrix *mr_linear_matrix(const mr_prepared *prepared)
{
    return ((const linear *)prepared)->products[0].matrix;
}

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const linear *self = (const linear *)prepared;
    const mr_prepared *next = operands->next_linear;
    char *output = self->gate ? gpu->scratch[MR_SCRATCH_INTERMEDIATE].memory : operands->output;
    mr_gemm_operands each = {
        .x = operands->input,
        .x_scales = operands->input_scales,
        .picked_rows = self->logit_rows ? batch->logit_rows : NULL,
        .n_tokens = self->logit_rows ? batch->n_logit_rows : batch->n_tokens,
    };
    if (!each.n_tokens) return MR_OK;
    for (int32_t i = 0; i < self->n_products; i++) {
        const mr_gemm *product = &self->products[i];
        each.output = output + self->offsets[i];
        if (next) each.next = i + 1 < self->n_products ? product[1].matrix : mr_linear_matrix(next);
        MR_TRY(mr_gemm_run(gpu, &product->plan->routes[mr_gemm_bucket(each.n_tokens)], product,
                           &each, err));
    }
    if (!self->gate) return MR_OK;
    mr_gemm_arguments arguments = {
        .sums = output, .output = operands->output, .factor = 1, .n_tokens = each.n_tokens};
    return mr_launch(gpu, self->gate, mr_epilogue_grid(&self->gate_shape, each.n_tokens),
                     &arguments, err);
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    linear *self = (linear *)prepared;
    for (mr_gemm *product = self->products; product < self->products + self->n_products;
         product++) {
        leave_plan(gpu, product);
        mr_gemm_release(gpu, product);
    }
}

mr_status mr_gpu_check_linear(const mr_op *op, mr_error *err)
{
    const mr_linear_op *l = &op->linear;
    for (int32_t i = 0; i < l->n_parts; i++) {
        mr_input_scheme scheme = quantizer_of(l, i).scheme;
        if (l->parts[i]->permutation &&
            (l->prequantized || scheme == MR_INPUT_E4M3_GROUP || scheme == MR_INPUT_NVFP4))
            return mr_fail(err, MR_ERR_UNSUPPORTED,
                           "%s has reordered inputs, which the GPU cannot take in quantised "
                           "groups; use --activations 16bit",
                           l->parts[i]->name);
    }
    return MR_OK;
}

mr_status mr_gpu_prepare_linear(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                                const mr_limits *limits, mr_error *err)
{
    const mr_linear_op *l = &op->linear;
    linear *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    *self = (linear){{run, release}, .logit_rows = l->logit_rows};
    *out = &self->base;

    int32_t most_tokens = l->logit_rows ? limits->logit_rows : limits->tokens;
    mr_gemm_shape shape = {.epilogue = l->epilogue,
                           .glu = l->glu,
                           .output_type = op->output.type,
                           .output_pitch = op->output.width};
    if (l->epilogue == MR_EPILOGUE_GLU && run_length(op, 0) < l->n_parts) {
        self->gate_shape = shape;
        self->gate_shape.matrix.rows = 2 * op->output.width;
        self->gate_shape.output_aligned = op->output.width % 8 == 0;
        MR_TRY(
            mr_epilogue_kernel(&self->gate, gpu, &self->gate_shape, 1, MR_F32, false, false, err));
        shape = (mr_gemm_shape){.output_type = MR_F32, .output_pitch = 2 * op->output.width};
        mr_scratch_want(gpu, MR_SCRATCH_INTERMEDIATE,
                        (size_t)most_tokens * shape.output_pitch * sizeof(float));
    }
    for (int32_t first = 0, row = 0, count; first < l->n_parts; first += count) {
        count = run_length(op, first);
        self->offsets[self->n_products] = row * mr_float_size(shape.output_type);
        mr_gemm *product = &self->products[self->n_products++];
        MR_TRY(prepare_product(product, gpu, op, first, count, row, shape, most_tokens, err));
        row += product->matrix->format.rows;
    }
    return MR_OK;
}
