/* Lays an architecture and its weights out as a flat list of operators. */
#include "model/program.h"

#include "base/error.h"
#include "model/handle.h"

enum { OPS_PER_LAYER = 5, DEFAULT_BLOCK_SIZE = 16, MAX_BLOCK_SIZE = 1 << 16 };
enum { GPU_HEAD_STEP = 16, GPU_MAX_HEAD_SIZE = 256 }; /* tensor cores' tiles, and registers */
enum { RESIDUAL, QKV, ATTENDED, GATED, LOGITS, N_BUFFERS };

typedef struct builder {
    mr_model_program *built;
    const mr_architecture *architecture;
    const mr_program_options *options;
    mr_op *ops;
    mr_value residual;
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

static mr_norm norm_of(const builder *build, const float *weight)
{
    return (mr_norm){weight, build->architecture->norm_epsilon};
}

static bool quantizes_input(const mr_program_options *options, const mr_weight *weight)
{
    return mr_input_is_quantized(&weight->input, options->activations, options->has_fp8);
}

static mr_linear_op *add_linear(builder *build, const char *name, const mr_projection *projection,
                                const float *norm, mr_output_step step, mr_value input,
                                mr_value output)
{
    mr_linear_op *linear = &add_op(build, MR_OP_LINEAR, name, input, output)->linear;
    *linear = (mr_linear_op){.n_parts = projection->n_parts,
                             .bias = projection->bias,
                             .norm = norm_of(build, norm),
                             .step = step};
    for (int32_t i = 0; i < projection->n_parts; i++) {
        linear->parts[i] = &projection->parts[i];
        linear->quantize_input |= quantizes_input(build->options, &projection->parts[i]);
    }
    return linear;
}

static void add_layer(builder *build, const mr_layer *layer, const mr_layer_weights *weights)
{
    mr_float_type type = build->built->activation_type;
    int32_t queries = layer->n_heads * layer->head_size;
    int32_t keys = layer->n_kv_heads * layer->head_size;
    mr_value residual = build->residual, qkv = {queries + 2 * keys, type, QKV, 0};
    mr_value attended = {queries, type, ATTENDED, 0}, gated = {layer->ffn_width, type, GATED, 0};

    add_linear(build, "qkv", &weights->qkv, weights->mixer_norm, MR_OUTPUT_STORE, residual, qkv);
    add_op(build, MR_OP_ATTENTION, "attention", qkv, attended)->attention = (mr_attention_op){
        .n_heads = layer->n_heads,
        .n_kv_heads = layer->n_kv_heads,
        .head_size = layer->head_size,
        .key_column = queries,
        .value_column = queries + keys,
        .query_norm = norm_of(build, weights->query_norm),
        .key_norm = norm_of(build, weights->key_norm),
        .rope = layer->rope,
        .scale = layer->score_scale,
        .window = layer->window,
        .cache = {.type = build->built->cache_type,
                  .block_size = build->built->program.block_size,
                  .key_scales = weights->key_scales,
                  .value_scales = weights->value_scales},
    };
    add_linear(build, "out", &weights->out, NULL, MR_OUTPUT_ADD, attended, residual);

    mr_linear_op *gate_up = add_linear(build, "gate_up", &weights->gate_up, weights->ffn_norm,
                                       MR_OUTPUT_GATED, residual, gated);
    gate_up->gate = layer->gate;
    add_linear(build, "down", &weights->down, NULL, MR_OUTPUT_ADD, gated, residual);
}

static void add_model(builder *build)
{
    const mr_architecture *architecture = build->architecture;
    const mr_model_weights *weights = &build->built->weights;
    mr_value logits = {architecture->vocabulary, MR_F32, LOGITS, 0};

    add_op(build, MR_OP_EMBED, "embed", (mr_value){0}, build->residual)->embed =
        (mr_embed_op){weights->embedding, 1};
    for (int32_t i = 0; i < architecture->n_layers; i++)
        add_layer(build, &architecture->layers[i], &weights->layers[i]);
    add_op(build, MR_OP_LINEAR, "head", build->residual, logits)->linear = (mr_linear_op){
        .parts = {weights->head},
        .n_parts = 1,
        .norm = norm_of(build, weights->final_norm),
        .logit_rows = true,
        .quantize_input = quantizes_input(build->options, weights->head),
    };
}

static bool can_share_pages(const mr_attention_op *a, const mr_attention_op *b)
{
    return a->window == b->window && a->n_kv_heads == b->n_kv_heads && a->head_size == b->head_size;
}

/* Sorts the attention layers into cache groups, and gives each its place in its group's page. */
static mr_status lay_out_cache(mr_program *program, mr_op *ops, mr_error *err)
{
    const mr_attention_op *founders[MR_MAX_CACHE_GROUPS];
    int32_t n_groups = 0;
    for (mr_op *op = ops; op < ops + program->n_ops; op++) {
        if (op->kind != MR_OP_ATTENTION) continue;
        mr_attention_op *layer = &op->attention;
        int32_t index = 0;
        while (index < n_groups && !can_share_pages(founders[index], layer)) index++;
        if (index == MR_MAX_CACHE_GROUPS)
            return mr_fail(err, MR_ERR_UNSUPPORTED,
                           "the model has over %d kinds of attention layer", MR_MAX_CACHE_GROUPS);
        if (index == n_groups) founders[n_groups++] = layer;

        mr_cache_group *group = &program->groups[index];
        size_t elements = (size_t)2 * layer->n_kv_heads * program->block_size * layer->head_size;
        layer->group = index;
        layer->cache.layer_offset = group->page_bytes;
        group->page_bytes += MR_ROUND_UP(elements * mr_float_size(layer->cache.type), 16);
        group->window = layer->window;
    }
    program->n_groups = n_groups;
    for (mr_op *op = ops; op < ops + program->n_ops; op++)
        if (op->kind == MR_OP_ATTENTION)
            op->attention.cache.page_bytes = program->groups[op->attention.group].page_bytes;
    return MR_OK;
}

/* The stored matrices know better than the config, which conversions often leave as it was. */
static mr_float_type sixteen_bit_type(const mr_weight *embedding, mr_float_type declared)
{
    bool quantized = mr_code_bits(embedding->code) < 16;
    return (quantized ? declared == MR_F16 : embedding->code == MR_CODE_F16) ? MR_F16 : MR_BF16;
}

static mr_status load_weights(mr_model_program *built, const mr_model *model,
                              const mr_tensor_table *tensors, bool sizes_only,
                              const mr_program_options *options, mr_error *err)
{
    struct mr_random_weight *made = NULL;
    mr_weights_request request = {
        .source = {.dialect = model->dialect,
                   .tensors = tensors,
                   .plain_type = model->architecture.declared_type,
                   .arena = &built->arena,
                   .sizes_only = sizes_only,
                   .made = &made},
        .quantize = options->quantize,
        .kv_scales = options->kv_dtype == MR_KV_FP8,
    };
    if (!sizes_only) MR_TRY(mr_pool_create(&request.source.pool, 0, err));
    mr_status status = mr_model_weights_load(&built->weights, &model->architecture, &request, err);
    mr_pool_free(request.source.pool);
    return status;
}

static mr_status lay_out(mr_model_program *built, const mr_architecture *architecture,
                         const mr_program_options *options, mr_error *err)
{
    mr_op *ops =
        mr_arena_alloc(&built->arena, architecture->n_layers * OPS_PER_LAYER + 2, sizeof *ops);
    if (!ops) return mr_fail_memory(err);
    built->activation_type =
        options->for_gpu ? sixteen_bit_type(built->weights.embedding, architecture->declared_type)
                         : MR_F32;
    built->cache_type = options->kv_dtype == MR_KV_FP8 ? MR_E4M3 : built->activation_type;
    built->program = (mr_program){
        .ops = ops,
        .n_buffers = N_BUFFERS,
        .vocabulary = architecture->vocabulary,
        .block_size = options->block_size ? options->block_size : DEFAULT_BLOCK_SIZE,
    };
    builder build = {built, architecture, options, ops, {architecture->width, MR_F32, RESIDUAL, 0}};
    add_model(&build);
    return lay_out_cache(&built->program, ops, err);
}

mr_status mr_check_gpu_shapes(const mr_architecture *architecture, mr_error *err)
{
    for (int32_t i = 0; i < architecture->n_layers; i++) {
        int32_t size = architecture->layers[i].head_size;
        if (size % GPU_HEAD_STEP != 0 || size > GPU_MAX_HEAD_SIZE)
            return mr_fail(err, MR_ERR_UNSUPPORTED,
                           "the model's head size is %d, but on a GPU it must be a multiple of %d "
                           "up to %d; use --device cpu",
                           size, GPU_HEAD_STEP, GPU_MAX_HEAD_SIZE);
    }
    return MR_OK;
}

mr_status mr_model_program_build(mr_model_program **out, const mr_model *model,
                                 const mr_tensor_table *tensors, bool sizes_only,
                                 const mr_program_options *options, mr_error *err)
{
    *out = NULL;
    if (model->obstacle.status != MR_OK) return mr_fail_again(err, &model->obstacle);
    if (options->block_size < 0 || options->block_size > MAX_BLOCK_SIZE)
        return mr_fail(err, MR_ERR_ARGUMENT, "the block size is %d, but must be from 1 to %d",
                       options->block_size, MAX_BLOCK_SIZE);
    if (options->for_gpu) MR_TRY(mr_check_gpu_shapes(&model->architecture, err));
    mr_model_program *built = mr_alloc(1, sizeof *built);
    if (!built) return mr_fail_memory(err);

    mr_status status = load_weights(built, model, tensors, sizes_only, options, err);
    if (status == MR_OK) status = lay_out(built, &model->architecture, options, err);
    if (status == MR_OK)
        *out = built;
    else
        mr_program_free(&built->program);
    return status;
}

mr_status mr_program_build(mr_program **out, const mr_model *model,
                           const mr_program_options *options, mr_error *err)
{
    *out = NULL;
    if (model->obstacle.status != MR_OK) return mr_fail_again(err, &model->obstacle);
    if (!options->random_weights && !model->checkpoint)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "the model was opened without its weights, so it can only run random ones");
    const mr_tensor_table *tensors =
        options->random_weights ? NULL : mr_checkpoint_tensors(model->checkpoint);
    mr_model_program *built;
    MR_TRY(mr_model_program_build(&built, model, tensors, false, options, err));
    *out = &built->program;
    return MR_OK;
}

void mr_program_free(mr_program *program)
{
    mr_model_program *built = (mr_model_program *)program;
    if (!built) return;
    mr_arena_release(&built->arena);
    mr_free(built);
}

void mr_program_weight_bytes(uint64_t *all, uint64_t *per_step, const mr_program *program)
{
    const mr_model_weights *weights = &((const mr_model_program *)program)->weights;
    *all = *per_step = weights->bytes;
    /* Of an embedding that is not also the head, a step reads a row or so. */
    if (weights->head != weights->embedding) *per_step -= mr_weight_bytes(weights->embedding);
}
