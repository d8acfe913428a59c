/* A model's description: its shape, its formats, its needs, and whether it runs. */
#include <inttypes.h>

#include "base/error.h"
#include "base/utf8.h"
#include "checkpoint/shards.h"
#include "model/handle.h"
#include "model/program.h"

/* ---- Figures --------------------------------------------------------------------------------- */

/* These return true on failure, so that a run of them can be checked once. */
static bool put(json_t *object, const char *key, json_t *value)
{
    return json_object_set_new(object, key, value) != 0;
}

static bool add_to(json_t *totals, const char *key, uint64_t amount)
{
    json_int_t before = json_integer_value(json_object_get(totals, key));
    return put(totals, key, json_integer(before + (json_int_t)amount));
}

static bool put_shape(json_t *report, const mr_architecture *architecture)
{
    const mr_layer *first = &architecture->layers[0];
    int32_t window = 0, n_windowed = 0;
    for (int32_t i = 0; i < architecture->n_layers; i++) {
        window = MR_MAX(window, architecture->layers[i].window);
        n_windowed += architecture->layers[i].window > 0;
    }
    bool failed = put(report, "layers", json_integer(architecture->n_layers));
    failed |= put(report, "hidden_size", json_integer(architecture->width));
    failed |= put(report, "ffn_size", json_integer(first->ffn_width));
    failed |= put(report, "heads", json_integer(first->n_heads));
    failed |= put(report, "kv_heads", json_integer(first->n_kv_heads));
    failed |= put(report, "head_size", json_integer(first->head_size));
    failed |= put(report, "window", json_integer(window));
    failed |= put(report, "windowed_layers", json_integer(n_windowed));
    failed |= put(report, "rope", json_string(architecture->rope_kind));
    failed |= put(report, "vocabulary", json_integer(architecture->vocabulary));
    return failed | put(report, "max_context", json_integer(architecture->max_context));
}

static bool add_format(json_t *formats, const mr_weight *weight)
{
    char name[64];
    mr_weight_format_name(name, weight);
    return add_to(formats, name, mr_weight_bytes(weight));
}

/* The bytes of the matrices in each format. */
static bool put_formats(json_t *report, const mr_model_program *built)
{
    json_t *formats = json_object();
    bool failed = add_format(formats, built->weights.embedding);
    for (int32_t i = 0; i < built->program.n_ops; i++) {
        const mr_op *op = &built->program.ops[i];
        for (int32_t j = 0; op->kind == MR_OP_LINEAR && j < op->linear.n_parts; j++)
            if (op->linear.parts[j] != built->weights.embedding)
                failed |= add_format(formats, op->linear.parts[j]);
    }
    return failed | put(report, "formats", formats);
}

static uint64_t cache_bytes(const mr_program *program, int32_t tokens)
{
    uint64_t bytes = 0, pages = MR_DIVIDE_UP((uint64_t)tokens, program->block_size);
    for (int32_t i = 0; i < program->n_groups; i++) bytes += pages * program->groups[i].page_bytes;
    return bytes;
}

static bool put_needs(json_t *report, const mr_model_program *built, int32_t context)
{
    const mr_program *program = &built->program;
    uint64_t weights, per_step, cache = cache_bytes(program, context);
    uint64_t per_token = cache_bytes(program, 1) / program->block_size;
    mr_program_weight_bytes(&weights, &per_step, program);

    bool tied = built->weights.head == built->weights.embedding;
    bool failed = put(report, "tied_head", json_boolean(tied));
    failed |= put(report, "activation_dtype", json_string(mr_float_name(built->activation_type)));
    failed |= put(report, "kv_dtype", json_string(mr_float_name(built->cache_type)));
    failed |= add_to(report, "parameters", built->weights.parameters);
    failed |= add_to(report, "weight_bytes", weights);
    failed |= add_to(report, "step_weight_bytes", per_step);
    failed |= add_to(report, "kv_bytes_per_token", per_token);
    failed |= add_to(report, "context", context);
    failed |= add_to(report, "kv_bytes", cache);
    return failed | add_to(report, "memory_bytes", weights + cache);
}

/* ---- The verdict ----------------------------------------------------------------------------- */

/* Opens the weights of a folder that has some. `*out` stays NULL beside a lone config, and in the
 * hub's cache, which may rightly be incomplete. */
static mr_status open_stored_weights(mr_checkpoint **out, const mr_model *model, mr_error *err)
{
    json_t *names;
    if (model->from_hub) return MR_OK;
    MR_TRY(mr_list_folder(&names, model->folder, err));
    bool any = false;
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at)) {
        const char *name = json_object_iter_key(at);
        any |= mr_ends_with(name, ".safetensors") || mr_ends_with(name, ".gguf") ||
               (mr_ends_with(name, ".bin") && strstr(name, "model"));
    }
    json_decref(names);
    return any ? mr_checkpoint_open(out, model->folder, model->config, err) : MR_OK;
}

/* With no device named, the figures are a GPU's if one could run the model. */
static mr_status choose_options(mr_program_options *chosen, const mr_model *model,
                                const mr_engine_options *options, mr_error *err)
{
    const char *device = options->device ? options->device : "auto";
    bool cuda = strncmp(device, "cuda", 4) == 0 && (!device[4] || device[4] == ':');
    bool automatic = strcmp(device, "auto") == 0;
    if (!cuda && !automatic && strcmp(device, "cpu") != 0)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "the device is \"%s\", but must be auto, cpu, cuda or cuda:N", device);
    *chosen = (mr_program_options){
        .for_gpu = cuda || (automatic && mr_check_gpu_shapes(&model->architecture, NULL) == MR_OK),
        .block_size = options->block_size,
        .kv_dtype = options->kv_dtype,
        .quantize = options->quantize,
        .activations = options->activations,
    };
    return MR_OK;
}

static mr_status check_limits(const mr_model_program *built, const mr_architecture *architecture,
                              const mr_engine_options *options, mr_error *err)
{
    if (options->context > architecture->max_context)
        return mr_fail(err, MR_ERR_TOO_LONG,
                       "a context of %d tokens is beyond the model's %d; ask for less",
                       options->context, architecture->max_context);
    uint64_t least =
        built->weights.bytes + cache_bytes(&built->program, MR_MAX(options->context, 1));
    if (options->memory && least > options->memory)
        return mr_fail(err, MR_ERR_TOO_LONG,
                       "the weights and cache need %" PRIu64 " bytes of memory, but the limit is "
                       "%" PRIu64 "; raise it, shorten the context or quantise",
                       least, options->memory);
    return MR_OK;
}

/* Adds the figures to `report`, and fails with whatever would stop the model from running. Without
 * a checkpoint, the matrices are taken to be as the config says. */
static mr_status examine(json_t *report, const mr_model *model, const mr_checkpoint *checkpoint,
                         const mr_engine_options *options, const mr_program_options *chosen,
                         mr_error *err)
{
    const char *dialect = mr_dialect_name(model->dialect);
    const mr_tensor_table *tensors = checkpoint ? mr_checkpoint_tensors(checkpoint) : NULL;
    mr_model_program *built;
    MR_TRY(mr_model_program_build(&built, model, tensors, true, chosen, err));

    int32_t context = options->context > 0 ? options->context : model->architecture.max_context;
    bool failed = put_shape(report, &model->architecture);
    failed |= put(report, "quantization", json_string(dialect));
    failed |= put_formats(report, built);
    failed |= put_needs(report, built, context);
    mr_status status =
        failed ? mr_fail_memory(err) : check_limits(built, &model->architecture, options, err);
    mr_program_free(&built->program);
    return status;
}

static mr_status judge(json_t *report, const mr_model *model, const mr_engine_options *options,
                       const mr_program_options *chosen, mr_error *err)
{
    if (model->obstacle.status != MR_OK) return mr_fail_again(err, &model->obstacle);
    mr_checkpoint *opened = NULL;
    if (!model->checkpoint && !options->random_weights)
        MR_TRY(open_stored_weights(&opened, model, err));
    const mr_checkpoint *checkpoint = options->random_weights ? NULL : model->checkpoint;
    mr_status status = examine(report, model, opened ? opened : checkpoint, options, chosen, err);
    mr_checkpoint_free(opened);
    return status;
}

/* A message may quote a path, and a path need not be UTF-8. */
static json_t *message_text(const char *message)
{
    mr_buffer text = {0};
    mr_utf8_append_repaired(&text, message, strlen(message));
    json_t *value = text.failed ? NULL : json_string(text.data ? text.data : "");
    mr_buffer_release(&text);
    return value;
}

mr_status mr_model_describe(char **json, mr_model *model, const mr_engine_options *options,
                            mr_error *err)
{
    mr_engine_options ours;
    mr_program_options chosen;
    *json = NULL;
    if (!model) return mr_fail(err, MR_ERR_ARGUMENT, "the model is NULL");
    if (!model->config) return mr_fail_again(err, &model->obstacle);
    MR_TRY(mr_read_options(&ours, sizeof ours, options, err));
    MR_TRY(choose_options(&chosen, model, &ours, err));

    /* The keys that are always there, if only as null. */
    const char *family = json_string_value(json_object_get(model->config, "model_type"));
    json_t *report =
        json_pack("{s:b, s:n, s:s?, s:n, s:n, s:n}", "supported", true, "reason", "family", family,
                  "parameters", "weight_bytes", "kv_bytes_per_token");
    mr_error obstacle = {0};
    mr_status verdict = report ? judge(report, model, &ours, &chosen, &obstacle) : MR_ERR_MEMORY;
    bool failed = verdict == MR_ERR_MEMORY;
    if (!failed && verdict != MR_OK)
        failed = put(report, "supported", json_false()) ||
                 put(report, "reason", message_text(obstacle.message));
    if (!failed) return mr_json_finish(json, report, err);
    json_decref(report);
    return mr_fail_memory(err);
}
