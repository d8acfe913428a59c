/* The linear operator. Its parts, such as q, k and v, are stacked into one matrix and run as one
 * GEMM. If the parts differ in storage or input quantisation, each run of like parts is a GEMM of
 * its own. */
#include "backend/cuda/gemm/gemm.h"
#include "backend/cuda/runtime/memory.h"

typedef struct linear {
    mr_prepared base;
    bool logit_rows;
    int32_t n_gemms;
    mr_gemm gemms[MR_MAX_PARTS];
    size_t offsets[MR_MAX_PARTS]; /* where each GEMM's outputs start in a row, in bytes */
    /* If gate and up are separate GEMMs, they write to scratch, and this epilogue kernel applies
     * the GLU. Otherwise NULL. */
    mr_kernel *glu;
    mr_gemm_shape glu_shape;
    bool paired; /* see is_pair() */
} linear;

static mr_input_format quantizer_of(const mr_linear_op *op, int32_t part)
{
    return op->quantize_input || op->prequantized ? op->parts[part]->input : (mr_input_format){0};
}

/* How many parts, from `first` on, can be merged into one GEMM. */
static int32_t count_mergeable(const mr_op *op, int32_t first)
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

/* Prepares the GEMM of `count` parts from `first`. The caller sets the epilogue and the output's
 * type and pitch in `shape`, and the rest is filled in here. */
static mr_status prepare_gemm(mr_gemm *gemm, mr_gpu *gpu, const mr_op *op, int32_t first,
                              int32_t count, int32_t first_row, mr_gemm_shape shape,
                              int32_t max_tokens, mr_error *err)
{
    const mr_linear_op *l = &op->linear;
    const mr_weight *weight = l->parts[first];
    mr_input_format quantizer = quantizer_of(l, first);
    MR_TRY(mr_matrix_acquire(&gemm->matrix, gpu, l->parts + first, count, 1, op->activation_type,
                             err));
    MR_TRY(mr_prologue_constants(&gemm->prologue, gpu, &l->norm, &quantizer, weight->columns,
                                 weight->permutation, err));
    gemm->prologue.permutation = gemm->matrix->permutation;
    shape.matrix = gemm->matrix->format;
    MR_TRY(mr_gpu_constant(&gemm->bias, gpu, l->bias ? l->bias + first_row : NULL,
                           shape.matrix.rows * sizeof(float), err));
    shape.bias = l->bias != NULL;
    shape.capped = l->cap != 0;
    shape.deterministic = gpu->config.deterministic || l->repeatable;
    gemm->cap = l->cap;
    shape.output_aligned = (shape.output_pitch | first_row | mr_gemm_outputs(&shape)) % 8 == 0;
    shape.prologue = (mr_prologue){
        .columns = weight->columns,
        .pitch = op->src[0].width,
        .type = op->src[0].type,
        .activation_type = op->activation_type,
        .scheme = quantizer.scheme,
        .norm = l->norm.weight != NULL,
        .permuted = weight->permutation != NULL,
        .gathered = l->logit_rows,
        .power_of_two = quantizer.power_of_two,
        .prequantized = l->prequantized,
    };
    gemm->name = op->name;
    return mr_gemm_join_plan(gemm, gpu, &shape, max_tokens, err);
}

const mr_gpu_matrix *mr_linear_matrix(const mr_prepared *prepared)
{
    return prepared ? ((const linear *)prepared)->gemms[0].matrix : NULL;
}

/* Whether the GEMMs are a large one and a small one of the same normed x, as where a checkpoint
 * leaves the gates of a delta rule unquantised, or gives V more bits. Run in the usual way, the
 * small one would add two kernels' latency to every layer. */
static bool is_pair(const linear *self)
{
    if (self->n_gemms != 2 || self->glu) return false;
    const mr_gemm_shape *first = &self->gemms[0].plan->shape, *second = &self->gemms[1].plan->shape;
    return first->prologue.norm && !first->prologue.permuted && !second->prologue.permuted &&
           first->matrix.columns % 8 == 0 &&
           mr_padded_columns(&second->matrix) == second->matrix.columns &&
           second->matrix.rows <= MR_FEW_ROWS && second->prologue.scheme == MR_INPUT_16BIT;
}

/* Whether a config is one kernel after its prologue, which triggers the next only when told to or
 * after its PDL wait, and can itself be concurrent. */
static bool can_overlap(const mr_gemm_config *config)
{
    return (config->kind == MR_GEMM_GEMV || config->kind == MR_GEMM_TMA) && !config->epilogue;
}

/* The first GEMM's prologue serves both, and the second runs beside the first. */
static mr_status run_pair(mr_gpu *gpu, const linear *self, mr_gemm_operands first, mr_error *err)
{
    int bucket = mr_gemm_bucket(first.n_tokens);
    const mr_gemm_config *large = &self->gemms[0].plan->configs[bucket],
                         *small = &self->gemms[1].plan->configs[bucket];
    mr_gemm_operands second = first;
    second.output = (char *)first.output + self->offsets[1];
    bool in_order = !mr_gemm_input_format(small, &self->gemms[1].plan->shape).pair_span;
    if (large->prologue && small->prologue && in_order) {
        second.x = first.copy = gpu->scratch[MR_SCRATCH_INTERMEDIATE].memory;
        second.ready = true;
    }
    second.concurrent =
        can_overlap(large) && can_overlap(small) && (second.ready || !small->prologue);
    if (first.next) first.next = second.concurrent ? NULL : self->gemms[1].matrix;
    MR_TRY(mr_gemm_run(gpu, large, &self->gemms[0], &first, err));
    return mr_gemm_run(gpu, small, &self->gemms[1], &second, err);
}

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const linear *self = (const linear *)prepared;
    const mr_prepared *next = operands->next_linear;
    char *output = self->glu ? gpu->scratch[MR_SCRATCH_INTERMEDIATE].memory : operands->dst;
    mr_gemm_operands each = {
        .x = operands->src[0],
        .x_scales = operands->src_scales,
        .row_indices = self->logit_rows ? batch->logit_rows : NULL,
        .n_tokens = self->logit_rows ? batch->n_logit_rows : batch->n_tokens,
        .output = output,
        .next = mr_linear_matrix(next),
        .in_step = next != NULL,
    };
    if (!each.n_tokens) return MR_OK;
    if (self->paired) return run_pair(gpu, self, each, err);
    for (int32_t i = 0; i < self->n_gemms; i++) {
        const mr_gemm *gemm = &self->gemms[i];
        each.output = output + self->offsets[i];
        if (next) each.next = i + 1 < self->n_gemms ? gemm[1].matrix : mr_linear_matrix(next);
        MR_TRY(mr_gemm_run(gpu, &gemm->plan->configs[mr_gemm_bucket(each.n_tokens)], gemm, &each,
                           err));
    }
    if (!self->glu) return MR_OK;
    mr_gemm_arguments arguments = {
        .sums = output, .output = operands->dst, .factor = 1, .n_tokens = each.n_tokens};
    return mr_launch(gpu, self->glu, mr_epilogue_grid(&self->glu_shape, each.n_tokens), &arguments,
                     err);
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    linear *self = (linear *)prepared;
    for (mr_gemm *gemm = self->gemms; gemm < self->gemms + self->n_gemms; gemm++) {
        mr_gemm_leave_plan(gpu, gemm);
        mr_gemm_release(gpu, gemm);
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

    int32_t max_tokens = l->logit_rows ? limits->logit_rows : limits->tokens;
    mr_gemm_shape shape = {.epilogue = l->epilogue,
                           .glu = l->glu,
                           .output_type = op->dst.type,
                           .output_pitch = op->dst.width};
    if (l->epilogue == MR_EPILOGUE_GLU && count_mergeable(op, 0) < l->n_parts) {
        self->glu_shape = shape;
        self->glu_shape.matrix.rows = 2 * op->dst.width;
        self->glu_shape.output_aligned = op->dst.width % 8 == 0;
        MR_TRY(mr_epilogue_kernel(&self->glu, gpu, &self->glu_shape, 1, MR_F32, false, false, err));
        shape = (mr_gemm_shape){.output_type = MR_F32, .output_pitch = 2 * op->dst.width};
        mr_scratch_want(gpu, MR_SCRATCH_INTERMEDIATE,
                        (size_t)max_tokens * shape.output_pitch * sizeof(float));
    }
    for (int32_t first = 0, row = 0, count; first < l->n_parts; first += count) {
        count = count_mergeable(op, first);
        self->offsets[self->n_gemms] = row * mr_float_size(shape.output_type);
        mr_gemm *gemm = &self->gemms[self->n_gemms++];
        MR_TRY(prepare_gemm(gemm, gpu, op, first, count, row, shape, max_tokens, err));
        row += gemm->matrix->format.rows;
    }
    self->paired = is_pair(self);
    if (self->paired)
        mr_scratch_want(gpu, MR_SCRATCH_INTERMEDIATE,
                        (size_t)max_tokens * l->parts[0]->columns * 2);
    return MR_OK;
}
