/* A layer's experts. They are stored one by one, as a stack for each of their three matrices, or
 * with gate and up fused in one stack. */
#include <math.h>

#include "checkpoint/slice.h"
#include "model/loader.h"

enum { GATE, UP, DOWN, N_PARTS };

static const char *const PARTS[N_PARTS] = {"gate_proj", "up_proj", "down_proj"};

typedef struct bank {
    mr_loader *load;
    const mr_moe_shape *shape;
    mr_weight *parts[N_PARTS];       /* each has room for a shared expert after the routed ones */
    float *gate_up_bias, *down_bias; /* as in mr_moe_op */
} bank;

static int32_t rows_of(const bank *experts, int part, int32_t inner)
{
    return part == DOWN ? experts->load->architecture->width : inner;
}

static int32_t columns_of(const bank *experts, int part, int32_t inner)
{
    return part == DOWN ? inner : experts->load->architecture->width;
}

static float *bias_of(const bank *experts, int part, size_t expert)
{
    if (part == DOWN) return experts->down_bias + expert * experts->load->architecture->width;
    return experts->gate_up_bias + (2 * expert + part) * experts->shape->width;
}

/* ---- The ways of storing them ---------------------------------------------------------------- */

/* A dialect may search its settings, or all of the checkpoint's names, for each matrix that it
 * reads. That is too slow for tens of thousands, so the first expert stands for the others. */
static mr_status read_later_expert(mr_weight *weight, mr_loader *load, mr_name module,
                                   const mr_weight *first)
{
    if (!load->tensors) {
        *weight = *first;
        return mr_rename_matrix(weight, load, module);
    }
    mr_tensor_table own = mr_tensors_under(load->tensors, module.text);
    mr_weight_source source = load->request->source;
    source.tensors = &own;
    mr_loader_claim(load, mr_make_name("%s.weight", module.text));
    return mr_weight_load(weight, &source, module.text, MR_ROLE_LAYER, first->rows, first->columns,
                          load->err);
}

static mr_status read_one_by_one(bank *experts, mr_name path, int part, const char *part_name)
{
    mr_loader *load = experts->load;
    mr_weight *weights = experts->parts[part];
    int32_t rows = rows_of(experts, part, experts->shape->width);
    int32_t columns = columns_of(experts, part, experts->shape->width);
    for (int32_t e = 0; e < experts->shape->n_routed; e++) {
        mr_name module = mr_make_name("%s.%d.%s", path.text, e, part_name);
        MR_TRY(e == 0 ? mr_read_matrix(weights, load, module, MR_ROLE_LAYER, rows, columns)
                      : read_later_expert(&weights[e], load, module, weights));
        if (experts->shape->biased)
            MR_TRY(mr_read_floats(bias_of(experts, part, e), load,
                                  mr_make_name("%s.bias", module.text), 1, rows, 0));
    }
    return MR_OK;
}

static mr_status read_stack(mr_weight *weights, const bank *experts, mr_name module, int32_t rows,
                            int32_t columns)
{
    mr_loader *load = experts->load;
    mr_loader_claim(load, mr_make_name("%s.weight", module.text));
    return mr_weight_load_stack(weights, experts->shape->n_routed, &load->request->source,
                                module.text, rows, columns, load->err);
}

/* `full` holds the biases of `n_parts` parts from `part` on, which alternate. */
static mr_status read_stacked_biases(bank *experts, mr_name full, int part, int n_parts)
{
    if (!experts->shape->biased) return MR_OK;
    float *stored;
    int32_t rows = n_parts * rows_of(experts, part, experts->shape->width);
    MR_TRY(mr_load_floats(&stored, experts->load, full, experts->shape->n_routed, rows, 0));
    for (int32_t e = 0; e < experts->shape->n_routed; e++)
        for (int32_t row = 0; row < rows; row++)
            bias_of(experts, part + row % n_parts, e)[row / n_parts] = *stored++;
    return MR_OK;
}

static mr_status read_stacked(bank *experts, mr_name path, int part)
{
    int32_t inner = experts->shape->width;
    mr_name module = mr_make_name("%s.%s", path.text, PARTS[part]);
    MR_TRY(read_stack(experts->parts[part], experts, module, rows_of(experts, part, inner),
                      columns_of(experts, part, inner)));
    return read_stacked_biases(experts, mr_make_name("%s.bias", module.text), part, 1);
}

static mr_status read_fused(bank *experts, mr_name gate_up, mr_name down)
{
    mr_loader *load = experts->load;
    mr_weight *gates = experts->parts[GATE], *ups = experts->parts[UP];
    int32_t width = load->architecture->width, inner = experts->shape->width;
    MR_TRY(read_stack(gates, experts, gate_up, 2 * inner, width));
    for (int32_t e = 0; e < experts->shape->n_routed; e++) {
        mr_weight whole = gates[e];
        MR_TRY(mr_weight_split(&gates[e], &ups[e], &whole, experts->shape->names->interleaved,
                               &load->request->source, load->err));
    }
    return read_stack(experts->parts[DOWN], experts, down, width, inner);
}

static mr_status read_transposed(bank *experts, mr_name gate_up, mr_name down)
{
    mr_loader *load = experts->load;
    const mr_weight_source *source = &load->request->source;
    mr_weight *gates = experts->parts[GATE], *downs = experts->parts[DOWN];
    int32_t width = load->architecture->width, inner = experts->shape->width;
    MR_TRY(read_stack(gates, experts, gate_up, width, 2 * inner));
    MR_TRY(read_stack(downs, experts, down, inner, width));
    if (mr_code_is_quantized(gates->code) || mr_code_is_quantized(downs->code))
        return mr_fail(load->err, MR_ERR_UNSUPPORTED,
                       "%s is quantised and stored input by input, which is not supported; use the "
                       "MXFP4 or the 16-bit release",
                       mr_code_is_quantized(gates->code) ? gate_up.text : down.text);
    for (int32_t e = 0; e < experts->shape->n_routed; e++) {
        mr_weight fused = gates[e], last = downs[e];
        MR_TRY(mr_weight_transpose(&gates[e], &fused, 0, 2, source, load->err));
        MR_TRY(mr_weight_transpose(&experts->parts[UP][e], &fused, 1, 2, source, load->err));
        MR_TRY(mr_weight_transpose(&downs[e], &last, 0, 1, source, load->err));
    }
    return MR_OK;
}

static mr_status read_routed(bank *experts, mr_name layer)
{
    mr_loader *load = experts->load;
    const mr_expert_names *names = experts->shape->names;
    mr_name path = mr_make_name("%s%s", layer.text, names->experts);
    mr_name gate_up = mr_make_name("%s.gate_up_proj", path.text);
    mr_name down = mr_make_name("%s.down_proj", path.text);
    if (mr_loader_has(load, gate_up)) {
        bool transposed = names->interleaved && mr_tensor_find(load->tensors, gate_up.text);
        MR_TRY((transposed ? read_transposed : read_fused)(experts, gate_up, down));
        MR_TRY(read_stacked_biases(experts, mr_make_name("%s_bias", gate_up.text), GATE, 2));
        return read_stacked_biases(experts, mr_make_name("%s_bias", down.text), DOWN, 1);
    }
    mr_name stacks = mr_make_name("%s%s", layer.text, names->mlx_experts);
    bool stacked = mr_loader_has(load, mr_make_name("%s.%s", stacks.text, PARTS[GATE]));
    const char *const own_names[N_PARTS] = {names->gate, names->up, names->down};
    for (int part = 0; part < N_PARTS; part++)
        MR_TRY(stacked ? read_stacked(experts, stacks, part)
                       : read_one_by_one(experts, path, part, own_names[part]));
    return MR_OK;
}

/* ---- One storage for all --------------------------------------------------------------------- */

/* In all but their zero points. */
static bool are_alike(const mr_weight *a, const mr_weight *b)
{
    return a->rows == b->rows && a->columns == b->columns && a->code == b->code &&
           a->group_rows == b->group_rows && a->group_columns == b->group_columns &&
           a->scale_type == b->scale_type &&
           mr_span_exists(a->scales) == mr_span_exists(b->scales) &&
           mr_span_exists(a->offsets) == mr_span_exists(b->offsets) &&
           !a->row_factors == !b->row_factors && !a->permutation && !b->permutation &&
           mr_same_bytes(a->table, b->table, sizeof a->table) &&
           a->input.scheme == b->input.scheme && a->input.zero == b->input.zero &&
           (a->group_rows || a->zero == b->zero);
}

/* A matrix whose zero points happen to be equal was read as having only one. */
static mr_status spell_out_zeros(mr_weight *weights, size_t count, mr_loader *load)
{
    size_t cells = mr_weight_grid_rows(weights) * mr_weight_grid_columns(weights);
    for (mr_weight *weight = weights; weight < weights + count; weight++) {
        if (weight->zeros) continue;
        uint8_t *zeros = mr_arena_alloc(load->arena, cells, 1);
        if (!zeros) return mr_fail_memory(load->err);
        weight->zeros = memset(zeros, weight->zero, cells);
        weight->zero = 0;
    }
    return MR_OK;
}

static mr_status refuse_unlike(const mr_weight *weight, const mr_weight *first, mr_error *err)
{
    if (weight->permutation)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "%s has reordered inputs (act-order), which experts may not have; use a "
                       "release without it",
                       weight->name);
    char own[64], usual[64];
    mr_weight_format_name(own, weight);
    mr_weight_format_name(usual, first);
    return mr_fail(err, MR_ERR_UNSUPPORTED,
                   "%s (%s) and %s (%s) differ in their format or their input scales, but a "
                   "layer's experts must be stored alike",
                   weight->name, own, first->name, usual);
}

/* Checks `count` weights of each of `n_parts` parts, and finds the one quantiser of their input.
 * Static scales become the largest of them, under which no expert's input is clipped. */
static mr_status unify(mr_input_format *input, mr_weight *const *parts, int n_parts, size_t count,
                       mr_loader *load)
{
    const mr_weight *first = parts[0];
    bool zeros_differ = false;
    *input = first->input;
    for (int part = 0; part < n_parts; part++) {
        for (const mr_weight *weight = parts[part]; weight < parts[part] + count; weight++) {
            if (!are_alike(weight, first)) return refuse_unlike(weight, first, load->err);
            zeros_differ |= !weight->zeros != !first->zeros || weight->zero != first->zero;
            input->scale = fmaxf(input->scale, weight->input.scale);
        }
    }
    for (int part = 0; zeros_differ && part < n_parts; part++)
        MR_TRY(spell_out_zeros(parts[part], count, load));
    return MR_OK;
}

static mr_status give_experts(mr_moe_op *op, const bank *experts, size_t first, size_t count)
{
    mr_weight *parts[N_PARTS];
    for (int part = 0; part < N_PARTS; part++) parts[part] = experts->parts[part] + first;
    op->gates = parts[GATE];
    op->ups = parts[UP];
    op->downs = parts[DOWN];
    MR_TRY(unify(&op->input, &parts[GATE], 2, count, experts->load));
    return unify(&op->hidden_input, &parts[DOWN], 1, count, experts->load);
}

/* ---- The layer ------------------------------------------------------------------------------- */

static mr_status load_router(const mr_weight **out, mr_loader *load, mr_name module, int32_t rows)
{
    mr_weight *router = mr_arena_alloc(load->arena, 1, sizeof *router);
    if (!router) return mr_fail_memory(load->err);
    *out = router;
    return mr_load_matrix(router, load, module, MR_ROLE_ROUTER, rows, load->architecture->width);
}

/* Beside a dense network, the experts and their router each norm the input in their own way. */
static mr_status load_own_norms(mr_moe_op *op, mr_loader *load, mr_name path)
{
    int32_t width = load->architecture->width;
    float *scale, *factors;
    MR_TRY(mr_load_norm(&op->norm.weight, load, path, "pre_feedforward_layernorm_2", width));
    MR_TRY(mr_load_floats(&scale, load, mr_make_name("%srouter.scale", path.text), 1, width, 1));
    MR_TRY(mr_load_floats(&factors, load, mr_make_name("%srouter.per_expert_scale", path.text), 1,
                          op->n_routed, 1));
    for (int32_t i = 0; i < width; i++) scale[i] /= sqrtf((float)width);
    op->router_norm.weight = scale;
    op->factors = factors;
    return MR_OK;
}

static mr_status load_routing(mr_moe_op *op, mr_loader *load, mr_name path, const mr_layer *layer)
{
    mr_name module = mr_make_name("%s%s", path.text, layer->experts.names->router);
    MR_TRY(load_router(&op->router, load, module, op->n_routed));
    if (layer->ffn_width) MR_TRY(load_own_norms(op, load, path));
    if (!layer->experts.biased) return MR_OK;

    float *bias;
    MR_TRY(mr_load_floats(&bias, load, mr_make_name("%s.bias", module.text), 1, op->n_routed, 0));
    /* Random biases stay small, so that they favour no expert much. */
    for (int32_t e = 0; !load->tensors && e < op->n_routed; e++) bias[e] /= 8;
    op->router_bias = bias;
    return MR_OK;
}

static mr_status load_shared(mr_ffn_weights *out, bank *experts, mr_name path)
{
    mr_loader *load = experts->load;
    int32_t last = experts->shape->n_routed, inner = experts->shape->shared_width;
    bool alike = true;
    for (int part = 0; part < N_PARTS; part++) {
        mr_weight *weight = &experts->parts[part][last];
        mr_name module = mr_make_name("%smlp.shared_expert.%s", path.text, PARTS[part]);
        MR_TRY(mr_load_matrix(weight, load, module, MR_ROLE_LAYER, rows_of(experts, part, inner),
                              columns_of(experts, part, inner)));
        alike &= are_alike(weight, experts->parts[part]);
    }
    if (!alike) {
        out->shared = (mr_moe_op){.norm = out->experts.norm, .router_norm = out->experts.norm};
        MR_TRY(give_experts(&out->shared, experts, last, 1));
    }
    return load_router(alike ? &out->experts.shared_router : &out->shared.shared_router, load,
                       mr_make_name("%smlp.shared_expert_gate", path.text), 1);
}

static mr_status allocate(bank *experts)
{
    mr_arena *arena = experts->load->arena;
    size_t count = experts->shape->n_routed;
    bool failed = false;
    for (int part = 0; part < N_PARTS; part++) {
        experts->parts[part] = mr_arena_alloc(arena, count + 1, sizeof(mr_weight));
        failed |= !experts->parts[part];
    }
    if (experts->shape->biased) {
        size_t width = experts->load->architecture->width;
        experts->gate_up_bias =
            mr_arena_alloc(arena, count * 2 * experts->shape->width, sizeof(float));
        experts->down_bias = mr_arena_alloc(arena, count * width, sizeof(float));
        failed |= !experts->gate_up_bias || !experts->down_bias;
    }
    return failed ? mr_fail_memory(experts->load->err) : MR_OK;
}

mr_status mr_load_moe(mr_ffn_weights *out, mr_loader *load, mr_name path, const mr_layer *layer)
{
    const mr_moe_shape *shape = &layer->experts;
    bank experts = {.load = load, .shape = shape};
    MR_TRY(allocate(&experts));
    mr_rmsnorm norm = {out->norm, load->architecture->norm_epsilon};
    out->experts = (mr_moe_op){.n_routed = shape->n_routed,
                               .top_k = shape->top_k,
                               .router_norm = norm,
                               .norm = norm,
                               .renormalize = shape->renormalize,
                               .gate_up_bias = experts.gate_up_bias,
                               .down_bias = experts.down_bias};
    MR_TRY(load_routing(&out->experts, load, path, layer));

    uint64_t before = load->weights->bytes;
    MR_TRY(read_routed(&experts, path));
    for (int32_t e = 0; e < shape->n_routed; e++)
        for (int part = 0; part < N_PARTS; part++)
            MR_TRY(mr_finish_matrix(&experts.parts[part][e], load, MR_ROLE_LAYER));
    uint64_t each = (load->weights->bytes - before) / shape->n_routed;
    load->weights->idle_bytes += each * (shape->n_routed - shape->top_k);

    if (shape->shared_width) MR_TRY(load_shared(out, &experts, path));
    return give_experts(&out->experts, &experts, 0, mr_count_experts(&out->experts));
}
