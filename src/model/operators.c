/* Lays an architecture and its weights out as a flat list of operators. Each costs a decoded token
 * a few microseconds whatever it does, so nothing stands alone that another can take in. */
#include <assert.h>
#include <math.h>

#include "base/error.h"
#include "model/program.h"

enum { MOST_OPS_IN_A_LAYER = 16, OTHER_OPS = 4 };

enum {
    RESIDUAL,
    PROJECTED, /* a mixer's input */
    MIXED,
    GATED,
    BRANCH, /* results on their way to a merge */
    SECOND_BRANCH,
    TABLE_INPUTS, /* the two sources of the layers' own inputs, for all layers */
    PROJECTED_INPUTS,
    LOGITS,
    N_BUFFERS,
};

typedef struct builder {
    mr_model_program *built;
    const mr_architecture *architecture;
    const mr_program_options *options;
    mr_op *ops;
    const mr_attention_op **attention; /* of each layer so far that has one */
    mr_value residual, branch, second_branch;
} builder;

static mr_op *add_op(builder *build, mr_op_kind kind, const char *name, mr_value input,
                     mr_value output)
{
    mr_op *op = &build->ops[build->built->program.n_ops++];
    *op = (mr_op){.kind = kind,
                  .name = name,
                  .activation_type = build->built->activation_type,
                  .input = input,
                  .output = output};
    return op;
}

static mr_value activations(const builder *build, int32_t width, int32_t buffer)
{
    return (mr_value){width, build->built->activation_type, buffer, 0};
}

static mr_rmsnorm norm_of(const builder *build, const float *weight)
{
    return (mr_rmsnorm){weight, build->architecture->norm_epsilon};
}

static bool is_quantized(const builder *build, const mr_input_format *input)
{
    return mr_input_is_quantized(input, build->options->activations, build->options->has_fp8);
}

static mr_linear_op *add_linear(builder *build, const char *name, const mr_projection *projection,
                                const float *norm, mr_epilogue epilogue, mr_value input,
                                mr_value output)
{
    mr_linear_op *linear = &add_op(build, MR_OP_LINEAR, name, input, output)->linear;
    *linear = (mr_linear_op){.n_parts = projection->n_parts,
                             .bias = projection->bias,
                             .norm = norm_of(build, norm),
                             .epilogue = epilogue};
    for (int32_t i = 0; i < projection->n_parts; i++) {
        linear->parts[i] = &projection->parts[i];
        linear->quantize_input |= is_quantized(build, &projection->parts[i].input);
    }
    return linear;
}

/* Adds the branch, through its norm if it has one, to the residual stream. */
static mr_op *add_merge(builder *build, const char *name, const float *norm)
{
    mr_op *op = add_op(build, MR_OP_MERGE, name, build->branch, build->residual);
    op->merge = (mr_merge_op){.input_norm = norm_of(build, norm), .scale = 1};
    return op;
}

/* A branch's last product, which can do the adding itself unless a norm comes between. */
static void add_result(builder *build, const char *name, const char *merge_name,
                       const mr_projection *projection, const float *output_norm, mr_value input)
{
    add_linear(build, name, projection, NULL, output_norm ? MR_EPILOGUE_STORE : MR_EPILOGUE_ADD,
               input, output_norm ? build->branch : build->residual);
    if (output_norm) add_merge(build, merge_name, output_norm);
}

/* ---- Mixers ---------------------------------------------------------------------------------- */

static mr_value add_mixer_input(builder *build, const char *name, const mr_mixer_weights *weights)
{
    mr_value projected = activations(build, 0, PROJECTED);
    for (int32_t i = 0; i < weights->in.n_parts; i++) projected.width += weights->in.parts[i].rows;
    add_linear(build, name, &weights->in, weights->norm, MR_EPILOGUE_STORE, build->residual,
               projected);
    return projected;
}

static bool can_share_pages(const mr_attention_op *a, const mr_attention_op *b)
{
    return a->window == b->window && a->n_kv_heads == b->n_kv_heads && a->head_size == b->head_size;
}

/* Gives a layer its place in the pages of the earlier layers of its kind, or founds a group. */
static mr_status place_in_cache(mr_attention_op *layer, builder *build, int32_t index,
                                mr_error *err)
{
    mr_program *program = &build->built->program;
    layer->group = program->n_groups;
    for (int32_t i = 0; i < index; i++)
        if (build->attention[i] && can_share_pages(build->attention[i], layer))
            layer->group = build->attention[i]->group;
    if (layer->group == MR_MAX_CACHE_GROUPS)
        return mr_fail(err, MR_ERR_UNSUPPORTED, "the model has over %d kinds of attention layer",
                       MR_MAX_CACHE_GROUPS);
    program->n_groups = MR_MAX(program->n_groups, layer->group + 1);

    mr_cache_group *group = &program->groups[layer->group];
    size_t elements = (size_t)2 * layer->n_kv_heads * program->block_size * layer->head_size;
    layer->cache.layer_offset = group->page_bytes;
    group->page_bytes += MR_ROUND_UP(elements * mr_float_size(layer->cache.type), 16);
    group->window = layer->window;
    return MR_OK;
}

static mr_status add_attention(builder *build, int32_t index, const mr_mixer_weights *weights,
                               mr_error *err)
{
    const mr_attention_shape *shape = &build->architecture->layers[index].attention;
    int32_t queries = shape->n_heads * shape->head_size;
    int32_t keys = shape->n_kv_heads * shape->head_size;
    mr_value qkv = add_mixer_input(build, "qkv", weights);
    mr_value mixed = activations(build, queries, MIXED);
    mr_attention_op *op = &add_op(build, MR_OP_ATTENTION, "attention", qkv, mixed)->attention;
    *op = (mr_attention_op){
        .n_heads = shape->n_heads,
        .n_kv_heads = shape->n_kv_heads,
        .head_size = shape->head_size,
        .reads_only = shape->kv_layer != index,
        .gated = shape->gated,
        .query_norm = norm_of(build, weights->query_norm),
        .key_norm = norm_of(build, weights->key_norm),
        .value_norm = norm_of(build, weights->value_norm),
        .rope = shape->rope,
        .scale = shape->score_scale,
        .cap = shape->score_cap,
        .sinks = weights->sinks,
        .window = shape->window,
        .cache = {.type = build->built->cache_type,
                  .block_size = build->built->program.block_size,
                  .key_scales = weights->key_scales,
                  .value_scales = weights->value_scales},
    };
    /* Cached keys cannot be turned again, so the engine's context chooses once for all. */
    if (shape->long_frequencies && build->options->context > build->architecture->short_context)
        op->rope.frequencies = shape->long_frequencies;
    add_result(build, "out", "mixer_merge", &weights->out, weights->output_norm, mixed);

    build->attention[index] = op;
    if (op->reads_only) {
        op->group = build->attention[shape->kv_layer]->group;
        op->cache = build->attention[shape->kv_layer]->cache;
        return MR_OK;
    }
    op->key_column = shape->gated ? 2 * queries : queries;
    op->value_column = op->key_column + (shape->keys_are_values ? 0 : keys);
    return place_in_cache(op, build, index, err);
}

static void add_delta(builder *build, const mr_delta_op *shape, const mr_mixer_weights *weights)
{
    mr_program *program = &build->built->program;
    int32_t channels = mr_delta_channels(shape), values = shape->n_value_heads * shape->value_size;
    mr_value input = add_mixer_input(build, "delta_in", weights);
    mr_value mixed = activations(build, values, MIXED);
    mr_delta_op *op = &add_op(build, MR_OP_DELTA, "delta", input, mixed)->delta;
    *op = *shape;
    op->z_column = channels;
    op->b_column = channels + values;
    op->a_column = channels + values + shape->n_value_heads;
    op->convolution = weights->convolution;
    op->decay = weights->decay;
    op->a_bias = weights->a_bias;
    op->norm = norm_of(build, weights->delta_norm);
    op->state_offset = program->state_bytes;
    program->state_bytes += mr_delta_state_bytes(op);
    add_result(build, "delta_out", "mixer_merge", &weights->out, weights->output_norm, mixed);
}

/* ---- Feed-forward networks ------------------------------------------------------------------- */

static void add_experts(builder *build, const char *name, const mr_moe_op *loaded, mr_glu glu,
                        mr_value output)
{
    mr_moe_op *op = &add_op(build, MR_OP_MOE, name, build->residual, output)->moe;
    *op = *loaded;
    op->glu = glu;
    op->epilogue = output.buffer == RESIDUAL ? MR_EPILOGUE_ADD : MR_EPILOGUE_STORE;
    if (!is_quantized(build, &op->input)) op->input = (mr_input_format){0};
    if (!is_quantized(build, &op->hidden_input)) op->hidden_input = (mr_input_format){0};
}

static void add_ffn(builder *build, const mr_layer *layer, const mr_ffn_weights *weights)
{
    if (!layer->ffn_width) {
        /* The shared expert goes first, while the residual stream is still its input. */
        bool apart = weights->shared.shared_router != NULL;
        if (apart) add_experts(build, "shared_expert", &weights->shared, layer->glu, build->branch);
        add_experts(build, "experts", &weights->experts, layer->glu, build->residual);
        if (apart) add_merge(build, "ffn_merge", NULL);
        return;
    }
    mr_value gated = activations(build, layer->ffn_width, GATED);
    mr_linear_op *gate_up = add_linear(build, "gate_up", &weights->gate_up, weights->norm,
                                       MR_EPILOGUE_GLU, build->residual, gated);
    gate_up->glu = layer->glu;
    if (!layer->experts.n_routed) {
        add_result(build, "down", "ffn_merge", &weights->down, weights->output_norm, gated);
        return;
    }
    add_linear(build, "down", &weights->down, NULL, MR_EPILOGUE_STORE, gated, build->branch);
    add_experts(build, "experts", &weights->experts, layer->glu, build->second_branch);
    mr_op *both = add_merge(build, "ffn_merge", weights->dense_output_norm);
    both->second = build->second_branch;
    both->merge.second_norm = norm_of(build, weights->experts_output_norm);
    both->merge.sum_norm = norm_of(build, weights->output_norm);
}

/* ---- The layers' own inputs ------------------------------------------------------------------ */

/* One layer's slice of what all layers get. */
static mr_value layer_inputs(const builder *build, int32_t buffer, int32_t index)
{
    int32_t each = build->architecture->layer_input_width;
    return (mr_value){build->architecture->n_layers * each, MR_F32, buffer, index * each};
}

static void add_layer_input(builder *build, int32_t index, const mr_layer_weights *weights)
{
    const mr_architecture *architecture = build->architecture;
    int32_t width = architecture->layer_input_width;
    mr_value gate = {width, MR_F32, BRANCH, 0}, own = {width, MR_F32, SECOND_BRANCH, 0};
    mr_value gated = activations(build, width, GATED);

    mr_op *sum = add_op(build, MR_OP_MERGE, "layer_input",
                        layer_inputs(build, PROJECTED_INPUTS, index), own);
    sum->second = layer_inputs(build, TABLE_INPUTS, index);
    /* Multiplying epsilon by the width stands for dividing the projection by its root first. */
    mr_rmsnorm norm = {build->built->weights.input_norm,
                       architecture->norm_epsilon * (float)architecture->width};
    sum->merge = (mr_merge_op){.input_norm = norm, .scale = (float)M_SQRT1_2, .replaces = true};

    add_linear(build, "input_gate", &weights->input_gate, NULL, MR_EPILOGUE_STORE, build->residual,
               gate);
    mr_op *product = add_op(build, MR_OP_ROWS, "input_gated", gate, gated);
    product->second = own;
    product->rows = (mr_rows_op){.gated = true, .glu = architecture->layers[index].glu};
    add_result(build, "input_out", "input_merge", &weights->input_projection,
               weights->input_output_norm, gated);
}

/* ---- The whole ------------------------------------------------------------------------------- */

/* The models were trained with this factor rounded to their 16-bit type. */
static float rounded_root(const builder *build, int32_t width)
{
    float root = sqrtf((float)width), rounded;
    mr_narrow(&rounded, build->built->activation_type, &root, 1);
    return mr_float_at(&rounded, build->built->activation_type, 0);
}

static float embedding_scale(const builder *build)
{
    const mr_architecture *architecture = build->architecture;
    /* Random layers add much the same to every token, which would send them all to the same
     * experts. Their sum grows with the root of their number; the embedding stays well above it. */
    if (!mr_span_exists(build->built->weights.embedding->elements) &&
        mr_first_expert_layer(architecture))
        return 8 * sqrtf((float)architecture->width * (float)architecture->n_layers);
    return architecture->scaled_embedding ? rounded_root(build, architecture->width) : 1;
}

static void add_embeddings(builder *build)
{
    const mr_model_weights *weights = &build->built->weights;
    int32_t each = build->architecture->layer_input_width;
    add_op(build, MR_OP_EMBED, "embed", (mr_value){0}, build->residual)->embed =
        (mr_embed_op){weights->embedding, embedding_scale(build)};
    if (!each) return;
    add_op(build, MR_OP_EMBED, "embed_inputs", (mr_value){0}, layer_inputs(build, TABLE_INPUTS, 0))
        ->embed = (mr_embed_op){&weights->input_table, rounded_root(build, each)};
    add_linear(build, "project_inputs", &weights->input_projection, NULL, MR_EPILOGUE_STORE,
               build->residual, layer_inputs(build, PROJECTED_INPUTS, 0));
}

static mr_status add_layer(builder *build, int32_t index, mr_error *err)
{
    const mr_layer *layer = &build->architecture->layers[index];
    const mr_layer_weights *weights = &build->built->weights.layers[index];
    if (layer->attention.n_heads)
        MR_TRY(add_attention(build, index, &weights->mixer, err));
    else
        add_delta(build, &layer->delta, &weights->mixer);
    add_ffn(build, layer, &weights->ffn);
    if (build->architecture->layer_input_width) add_layer_input(build, index, weights);

    /* A family with scalars also has output norms, and so ends each layer with a merge. */
    mr_op *last = &build->ops[build->built->program.n_ops - 1];
    assert(last->kind == MR_OP_MERGE || !build->architecture->layer_scalars);
    if (build->architecture->layer_scalars) last->merge.scale = weights->scalar;
    return MR_OK;
}

static void add_head(builder *build)
{
    const mr_model_weights *weights = &build->built->weights;
    mr_value logits = {build->architecture->vocabulary, MR_F32, LOGITS, 0};
    add_op(build, MR_OP_LINEAR, "head", build->residual, logits)->linear = (mr_linear_op){
        .parts = {weights->head},
        .n_parts = 1,
        .norm = norm_of(build, weights->final_norm),
        .logit_rows = true,
        .quantize_input = is_quantized(build, &weights->head->input),
        .cap = build->architecture->logit_cap,
    };
}

mr_status mr_lay_out_operators(mr_model_program *built, const mr_architecture *architecture,
                               const mr_program_options *options, mr_error *err)
{
    size_t n_layers = architecture->n_layers;
    builder build = {
        .built = built,
        .architecture = architecture,
        .options = options,
        .ops = mr_arena_alloc(&built->arena, n_layers * MOST_OPS_IN_A_LAYER + OTHER_OPS,
                              sizeof(mr_op)),
        .attention = mr_arena_alloc(&built->arena, n_layers, sizeof(mr_attention_op *)),
        .residual = {architecture->width, MR_F32, RESIDUAL, 0},
        .branch = {architecture->width, MR_F32, BRANCH, 0},
        .second_branch = {architecture->width, MR_F32, SECOND_BRANCH, 0},
    };
    if (!build.ops || !build.attention) return mr_fail_memory(err);
    mr_program *program = &built->program;
    program->ops = build.ops;
    program->n_buffers = N_BUFFERS;

    add_embeddings(&build);
    for (int32_t i = 0; i < architecture->n_layers; i++) MR_TRY(add_layer(&build, i, err));
    add_head(&build);

    /* Only now is it known how far apart pages and states lie. */
    for (mr_op *op = build.ops; op < build.ops + program->n_ops; op++) {
        if (op->kind == MR_OP_DELTA) op->delta.state_bytes = program->state_bytes;
        if (op->kind == MR_OP_ATTENTION)
            op->attention.cache.page_bytes = program->groups[op->attention.group].page_bytes;
    }
    return MR_OK;
}
