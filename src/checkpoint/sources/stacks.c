#include "checkpoint/sources/stacks.h"

#include "checkpoint/slice.h"

/* Modules are named from the layer on, as in "mlp.experts.down_proj". */
typedef struct stacks {
    mr_source *source;
    mr_experts *experts;
    mr_stored_namer *namer;
} stacks;

static mr_name stored_name(const stacks *s, mr_name module)
{
    return s->namer(s->source, mr_make_name("%s%s", s->experts->layer.text, module.text));
}

static bool has(const stacks *s, mr_name module, const char *suffix, bool skip)
{
    mr_name prefix = mr_make_name("%s%s%s", s->experts->layer.text, module.text, suffix);
    return s->source->type->has(s->source, prefix, skip);
}

static mr_status read_stack(const stacks *s, mr_expert_part part, mr_name module, int32_t rows,
                            int32_t columns, mr_stack_order order)
{
    has(s, module, ".weight", true);
    mr_name stored = stored_name(s, module);
    return mr_weight_load_stack(s->experts->parts[part], s->experts->count, &s->source->context,
                                stored.text, rows, columns, order, s->source->err);
}

/* The tensor holds the biases of `n_parts` parts from `part` on, interleaved. */
static mr_status read_biases(const stacks *s, mr_name module, const char *suffix,
                             mr_expert_part part, int n_parts)
{
    const mr_experts *experts = s->experts;
    if (!experts->biased) return MR_OK;
    float *stored;
    int32_t rows = n_parts * (part == MR_DOWN ? experts->width : experts->inner);
    mr_vector_request request = {mr_make_name("%s%s%s", experts->layer.text, module.text, suffix),
                                 MR_VECTOR_BIAS, experts->count, rows};
    MR_TRY(mr_source_new_vector(&stored, s->source, &request));
    for (int32_t e = 0; e < experts->count; e++)
        for (int32_t row = 0; row < rows; row++)
            mr_expert_bias(experts, part + row % n_parts, e)[row / n_parts] = *stored++;
    return MR_OK;
}

/* gpt-oss's 16-bit release, Llama 4 and the published Qwen3-VL store each matrix as
 * [inputs][outputs], while transformers saves Qwen3-VL the other way. A square matrix is read as
 * transformers reads it: input-major only for the families that it holds so. */
static bool is_input_major(const stacks *s, mr_name module, int32_t rows, int32_t columns)
{
    const mr_tensor_table *tensors = s->source->context.tensors;
    mr_name stored = stored_name(s, module);
    const mr_tensor *stack = mr_tensor_find(tensors, stored.text);
    if (s->experts->names->interleaved) return stack != NULL;
    if (!stack) stack = mr_tensor_find(tensors, mr_make_name("%s.weight", stored.text).text);
    return stack && stack->rank == 3 && stack->shape[1] == columns && stack->shape[2] == rows &&
           (rows != columns || s->experts->names->input_major);
}

static mr_status read_fused(const stacks *s, mr_name gate_up, mr_name down)
{
    const mr_experts *experts = s->experts;
    mr_weight *gates = experts->parts[MR_GATE], *downs = experts->parts[MR_DOWN];
    int32_t width = experts->width, inner = experts->inner;
    bool interleaved = experts->names->interleaved;
    mr_stack_order order = !is_input_major(s, gate_up, 2 * inner, width) ? MR_STACK_OUTPUT_MAJOR
                           : interleaved ? MR_STACK_INPUT_MAJOR_INTERLEAVED
                                         : MR_STACK_INPUT_MAJOR;
    MR_TRY(read_stack(s, MR_GATE, gate_up, 2 * inner, width, order));
    MR_TRY(read_stack(s, MR_DOWN, down, width, inner,
                      is_input_major(s, down, width, inner) ? MR_STACK_INPUT_MAJOR
                                                            : MR_STACK_OUTPUT_MAJOR));
    const mr_weight *quantized = mr_code_is_quantized(gates->code) ? gates : downs;
    if (order == MR_STACK_INPUT_MAJOR_INTERLEAVED && mr_code_is_quantized(quantized->code))
        return mr_fail(s->source->err, MR_ERR_UNSUPPORTED,
                       "%s is quantised and stored input by input, which is not supported; use the "
                       "MXFP4 or the 16-bit release",
                       quantized->name);
    for (int32_t e = 0; e < experts->count; e++) {
        mr_weight whole = gates[e];
        MR_TRY(mr_weight_split(&gates[e], &experts->parts[MR_UP][e], &whole,
                               interleaved && order == MR_STACK_OUTPUT_MAJOR, &s->source->context,
                               s->source->err));
    }
    MR_TRY(read_biases(s, gate_up, "_bias", MR_GATE, 2));
    return read_biases(s, down, "_bias", MR_DOWN, 1);
}

static mr_status read_stack_for_each_part(const stacks *s, const char *parent)
{
    static const char *const PARTS[] = {"gate_proj", "up_proj", "down_proj"};
    for (int part = s->experts->first_part; part < MR_EXPERT_PARTS; part++) {
        mr_name module = mr_make_name("%s.%s", parent, PARTS[part]);
        mr_matrix_request shape =
            mr_expert_request(module, part, s->experts->inner, s->experts->width);
        MR_TRY(read_stack(s, part, module, shape.rows, shape.columns, MR_STACK_OUTPUT_MAJOR));
        MR_TRY(read_biases(s, module, ".bias", part, 1));
    }
    return MR_OK;
}

mr_status mr_read_expert_stacks(bool *found, mr_source *source, mr_experts *experts,
                                mr_stored_namer *namer)
{
    const stacks s = {source, experts, namer};
    const mr_expert_names *names = experts->names;
    mr_name gate_up = mr_make_name("%s.gate_up_proj", names->experts);
    *found = true;
    if (experts->first_part == MR_GATE && has(&s, gate_up, "", false))
        return read_fused(&s, gate_up, mr_make_name("%s.down_proj", names->experts));
    const char *const parents[] = {names->mlx_experts, names->experts};
    for (size_t i = 0; i < MR_COUNT(parents); i++)
        if (has(&s, mr_make_name("%s.up_proj", parents[i]), "", false))
            return read_stack_for_each_part(&s, parents[i]);
    *found = false;
    return MR_OK;
}
