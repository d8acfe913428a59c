#include "checkpoint/sources/stacks.h"

#include "checkpoint/slice.h"

/* Modules are named from the layer on, as in "mlp.experts.down_proj". */
typedef struct stacks {
    mr_source *source;
    mr_experts *experts;
} stacks;

static mr_name stored_name(const stacks *s, mr_name module)
{
    return mr_stored_name(s->source, mr_make_name("%s%s", s->experts->layer.text, module.text));
}

static bool has(const stacks *s, mr_name module, const char *suffix, bool skip)
{
    mr_name prefix = mr_make_name("%s%s%s", s->experts->layer.text, module.text, suffix);
    return s->source->type->has(s->source, prefix, skip);
}

static mr_status read_stack(const stacks *s, mr_expert_part part, mr_name module, int32_t rows,
                            int32_t columns)
{
    has(s, module, ".weight", true);
    mr_name stored = stored_name(s, module);
    return mr_weight_load_stack(s->experts->parts[part], s->experts->count, &s->source->context,
                                stored.text, rows, columns, s->source->err);
}

/* The tensor holds the biases of `n_parts` parts from `part` on, interleaved. */
static mr_status read_biases(const stacks *s, mr_name module, const char *suffix,
                             mr_expert_part part, int n_parts)
{
    const mr_experts *experts = s->experts;
    if (!experts->biased) return MR_OK;
    float *stored;
    int32_t width = s->source->width, rows = n_parts * (part == MR_DOWN ? width : experts->inner);
    mr_vector_request request = {mr_make_name("%s%s%s", experts->layer.text, module.text, suffix),
                                 MR_VECTOR_BIAS, experts->count, rows};
    MR_TRY(mr_source_new_vector(&stored, s->source, &request));
    for (int32_t e = 0; e < experts->count; e++)
        for (int32_t row = 0; row < rows; row++)
            mr_expert_bias(experts, part + row % n_parts, e, width)[row / n_parts] = *stored++;
    return MR_OK;
}

static mr_status read_fused(const stacks *s, mr_name gate_up, mr_name down)
{
    mr_weight *const *parts = s->experts->parts;
    int32_t width = s->source->width, inner = s->experts->inner;
    MR_TRY(read_stack(s, MR_GATE, gate_up, 2 * inner, width));
    for (int32_t e = 0; e < s->experts->count; e++) {
        mr_weight whole = parts[MR_GATE][e];
        MR_TRY(mr_weight_split(&parts[MR_GATE][e], &parts[MR_UP][e], &whole,
                               s->experts->names->interleaved, &s->source->context,
                               s->source->err));
    }
    return read_stack(s, MR_DOWN, down, width, inner);
}

/* gpt-oss's 16-bit release stores each matrix as [inputs][outputs]. */
static mr_status read_transposed(const stacks *s, mr_name gate_up, mr_name down)
{
    const mr_load_context *context = &s->source->context;
    mr_error *err = s->source->err;
    mr_weight *gates = s->experts->parts[MR_GATE], *downs = s->experts->parts[MR_DOWN];
    int32_t width = s->source->width, inner = s->experts->inner;
    MR_TRY(read_stack(s, MR_GATE, gate_up, width, 2 * inner));
    MR_TRY(read_stack(s, MR_DOWN, down, inner, width));
    if (mr_code_is_quantized(gates->code) || mr_code_is_quantized(downs->code))
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "%s is quantised and stored input by input, which is not supported; use the "
                       "MXFP4 or the 16-bit release",
                       (mr_code_is_quantized(gates->code) ? gates : downs)->name);
    for (int32_t e = 0; e < s->experts->count; e++) {
        mr_weight fused = gates[e], last = downs[e];
        MR_TRY(mr_weight_transpose(&gates[e], &fused, 0, 2, context, err));
        MR_TRY(mr_weight_transpose(&s->experts->parts[MR_UP][e], &fused, 1, 2, context, err));
        MR_TRY(mr_weight_transpose(&downs[e], &last, 0, 1, context, err));
    }
    return MR_OK;
}

static mr_status read_three_stacks(const stacks *s)
{
    static const char *const PARTS[] = {"gate_proj", "up_proj", "down_proj"};
    for (int part = 0; part < MR_EXPERT_PARTS; part++) {
        mr_name module = mr_make_name("%s.%s", s->experts->names->mlx_experts, PARTS[part]);
        mr_matrix_request shape =
            mr_expert_request(module, part, s->experts->inner, s->source->width);
        MR_TRY(read_stack(s, part, module, shape.rows, shape.columns));
        MR_TRY(read_biases(s, module, ".bias", part, 1));
    }
    return MR_OK;
}

mr_status mr_read_expert_stacks(bool *found, mr_source *source, mr_experts *experts)
{
    const stacks s = {source, experts};
    const mr_expert_names *names = experts->names;
    mr_name gate_up = mr_make_name("%s.gate_up_proj", names->experts);
    mr_name down = mr_make_name("%s.down_proj", names->experts);
    bool fused = has(&s, gate_up, "", false);
    *found = fused || has(&s, mr_make_name("%s.gate_proj", names->mlx_experts), "", false);
    if (!fused) return *found ? read_three_stacks(&s) : MR_OK;

    mr_name bare = stored_name(&s, gate_up);
    bool transposed = names->interleaved && mr_tensor_find(source->context.tensors, bare.text);
    MR_TRY((transposed ? read_transposed : read_fused)(&s, gate_up, down));
    MR_TRY(read_biases(&s, gate_up, "_bias", MR_GATE, 2));
    return read_biases(&s, down, "_bias", MR_DOWN, 1);
}
