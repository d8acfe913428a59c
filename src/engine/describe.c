/* What `inspect` reports: a model's shape, formats, memory needs and tuning, and whether it runs.
 */
#include <inttypes.h>

#include "backend/backend.h"
#include "base/error.h"
#include "base/names.h"
#include "base/utf8.h"
#include "checkpoint/shards.h"
#include "model/handle.h"
#include "model/options.h"

/* ---- Figures --------------------------------------------------------------------------------- */

/* These return true on failure, so that a run of them can be checked once. */
static bool put(json_t *object, const char *key, json_t *value)
{
    return json_object_set_new(object, key, value) != 0;
}

static bool put_count(json_t *object, const char *key, uint64_t count)
{
    return put(object, key, json_integer((json_int_t)count));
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

/* Where layers differ, the sizes are those of the first that has them. */
static bool put_shape(json_t *report, const mr_architecture *architecture)
{
    mr_attention_shape heads = {0};
    mr_moe_shape experts = {0};
    int32_t ffn_width = 0, window = 0, n_windowed = 0, n_recurrent = 0;
    for (int32_t i = 0; i < architecture->n_layers; i++) {
        const mr_layer *layer = &architecture->layers[i];
        if (!heads.n_heads) heads = layer->attention;
        if (!experts.n_routed) experts = layer->experts;
        if (!ffn_width) ffn_width = layer->ffn_width;
        window = MR_MAX(window, layer->attention.window);
        n_windowed += layer->attention.window > 0;
        n_recurrent += layer->delta.taps > 0;
    }
    const struct {
        const char *key;
        int32_t value;
    } figures[] = {
        {"layers", architecture->n_layers},
        {"hidden_size", architecture->width},
        {"ffn_size", ffn_width},
        {"experts", experts.n_routed},
        {"experts_per_token", experts.top_k},
        {"expert_size", experts.width},
        {"heads", heads.n_heads},
        {"kv_heads", heads.n_kv_heads},
        {"head_size", heads.head_size},
        {"window", window},
        {"windowed_layers", n_windowed},
        {"recurrent_layers", n_recurrent},
        {"vocabulary", architecture->vocabulary},
        {"max_context", architecture->max_context},
        {"default_context", architecture->short_context},
    };
    bool failed = false;
    for (size_t i = 0; i < MR_COUNT(figures); i++)
        failed |= put(report, figures[i].key, json_integer(figures[i].value));
    const char *rope = architecture->rope_kind;
    return failed | put(report, "rope", json_string(rope ? rope : "no"));
}

/* Totals the bytes of the matrices in each format. After a failure, `*formats` is NULL. */
static void add_format(void *formats, const mr_weight *weights, int32_t count)
{
    json_t **totals = formats;
    char name[64];
    mr_weight_format_name(name, weights);
    json_int_t before = json_integer_value(json_object_get(*totals, name));
    if (!put_count(*totals, name, before + count * mr_weight_bytes(weights))) return;
    json_decref(*totals);
    *totals = NULL;
}

/* What one sequence holds once it is this long. A window may straddle one more page. */
static uint64_t cache_bytes(const mr_program *program, int32_t tokens)
{
    uint64_t bytes = 0, pages = MR_DIVIDE_UP((uint64_t)tokens, program->block_size);
    for (int32_t i = 0; i < program->n_groups; i++) {
        const mr_cache_group *group = &program->groups[i];
        uint64_t seen = MR_DIVIDE_UP((uint64_t)group->window, program->block_size) + 1;
        bytes += (group->window ? MR_MIN(seen, pages) : pages) * group->page_bytes;
    }
    return bytes;
}

static bool put_needs(json_t *report, const mr_program *program, uint64_t weights, int32_t context)
{
    uint64_t cache = cache_bytes(program, context);
    uint64_t per_token = cache_bytes(program, 1) / program->block_size;
    const char *drafter = program->drafter.name;
    if (!drafter && program->max_drafts) drafter = "n-gram";
    json_t *formats = json_object();
    mr_program_weights(program, add_format, &formats);

    bool failed = put(report, "formats", formats);
    failed |= put(report, "tied_head", json_boolean(program->tied_head));
    failed |= put(report, "activation_dtype", json_string(mr_float_name(program->activation_type)));
    failed |= put(report, "kv_dtype", json_string(mr_float_name(program->cache_type)));
    failed |= put_count(report, "parameters", program->parameters);
    failed |= put_count(report, "weight_bytes", program->stored_bytes);
    failed |= put_count(report, "step_weight_bytes", program->stored_bytes - program->idle_bytes);
    failed |= put(report, "drafter", drafter ? json_string(drafter) : json_null());
    failed |= put(report, "drafter_reason", json_null());
    failed |= put_count(report, "drafter_bytes", program->drafter.stored_bytes);
    failed |= put_count(report, "kv_bytes_per_token", per_token);
    failed |= put_count(report, "context", context);
    failed |= put_count(report, "kv_bytes", cache);
    failed |= put_count(report, "state_bytes", program->state_bytes);
    return failed | put_count(report, "memory_bytes", weights + cache + program->state_bytes);
}

static bool put_tuning(json_t *report, const mr_program *program, const mr_engine_options *options)
{
    mr_device_config config = {.cache_dir = options->cache_dir,
                               .cuda_arch = options->cuda_arch,
                               .attention = options->attention,
                               .tuning = options->tuning,
                               .deterministic = options->deterministic};
    return put(report, "tuning", mr_cuda_describe_tuning(&config, program, options->activations));
}

/* ---- The verdict ----------------------------------------------------------------------------- */

/* Opens the weights of a folder that has some, if its model has not. `*out` stays NULL beside a
 * lone config, and in the hub's cache, which may rightly be incomplete. */
static mr_status open_stored_weights(mr_checkpoint **out, const mr_model *model, mr_error *err)
{
    json_t *names;
    if (!model || model->checkpoint || model->from_hub || model->load_error.status != MR_OK)
        return MR_OK;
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

static mr_status choose_options(mr_program_options *chosen, const mr_engine_options *options,
                                mr_error *err)
{
    const char *device = mr_device_is_auto(options->device) ? "cuda" : options->device;
    bool cuda = strncmp(device, "cuda", 4) == 0 && (!device[4] || device[4] == ':');
    if (!cuda && strcmp(device, "cpu") != 0)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "the device is \"%s\", but must be auto, cpu, cuda or cuda:N", device);
    *chosen = (mr_program_options){
        .for_gpu = cuda,
        .sizes_only = true,
        .has_fp8 = cuda && (!options->cuda_arch || options->cuda_arch >= MR_FIRST_FP8_ARCH),
        .context = options->context,
        .block_size = options->block_size,
        .kv_dtype = options->kv_dtype,
        .quantize = options->quantize,
        .activations = options->activations,
        .speculate = options->speculate,
        .draft = options->draft,
        .draft_tokens = options->draft_tokens,
        .check_op = cuda ? mr_cuda_check_op : NULL,
    };
    return MR_OK;
}

static mr_status check_limits(const mr_program *program, uint64_t weights,
                              const mr_architecture *architecture, const mr_engine_options *options,
                              mr_error *err)
{
    if (options->context > architecture->max_context)
        return mr_fail(err, MR_ERR_TOO_LONG,
                       "a context of %d tokens is beyond the model's %d; ask for less",
                       options->context, architecture->max_context);
    uint64_t least =
        weights + program->state_bytes + cache_bytes(program, MR_MAX(options->context, 1));
    if (options->memory && least > options->memory)
        return mr_fail(err, MR_ERR_TOO_LONG,
                       "the weights and cache need %" PRIu64 " bytes of memory, but the limit is "
                       "%" PRIu64 "; raise it, shorten the context or quantise",
                       least, options->memory);
    return MR_OK;
}

/* Adds the figures to `report`, and fails with whatever would stop the model from running. Without
 * a checkpoint, the matrices are taken to be as the config says. */
static mr_status examine(json_t *report, const mr_model *model, mr_checkpoints checkpoints,
                         const mr_engine_options *options, const mr_program_options *chosen,
                         mr_error *err)
{
    const char *dialect = mr_dialect_name(model->dialect);
    mr_program *program;
    MR_TRY(mr_program_build_from(&program, model, checkpoints, chosen, err));

    int32_t context = options->context > 0 ? options->context : model->architecture.short_context;
    bool failed = put_shape(report, &model->architecture);
    failed |= put(report, "quantization", json_string(dialect));
    uint64_t weights = mr_held_weight_bytes(program, chosen->for_gpu);
    failed |= put_needs(report, program, weights, context);
    if (chosen->for_gpu) failed |= put_tuning(report, program, options);
    mr_status status = failed ? mr_fail_memory(err)
                              : check_limits(program, weights, &model->architecture, options, err);
    mr_program_free(program);
    return status;
}

/* As an engine does, MR_SPECULATE_AUTO leaves out an MTP head that is damaged or does not fit. */
static mr_status examine_with_head(json_t *report, const mr_model *model,
                                   mr_checkpoints checkpoints, const mr_engine_options *options,
                                   const mr_program_options *chosen, mr_error *err)
{
    mr_status status = examine(report, model, checkpoints, options, chosen, err);
    if (status == MR_OK || status == MR_ERR_MEMORY || chosen->speculate != MR_SPECULATE_AUTO ||
        chosen->draft)
        return status;
    mr_error why = *err;
    mr_program_options plain = *chosen;
    plain.speculate = MR_SPECULATE_OFF;
    MR_TRY(examine(report, model, checkpoints, options, &plain, err));
    return put(report, "drafter_reason", message_text(why.message)) ? mr_fail_memory(err) : MR_OK;
}

/* Likewise, the device "auto" falls back to the CPU. */
static mr_status examine_on_device(json_t *report, const mr_model *model,
                                   mr_checkpoints checkpoints, const mr_engine_options *options,
                                   const mr_program_options *chosen, mr_error *err)
{
    mr_status status = examine_with_head(report, model, checkpoints, options, chosen, err);
    if (status != MR_ERR_UNSUPPORTED || !chosen->for_gpu || !mr_device_is_auto(options->device))
        return status;
    mr_program_options on_cpu = *chosen;
    on_cpu.for_gpu = on_cpu.has_fp8 = false;
    on_cpu.check_op = NULL;
    return examine_with_head(report, model, checkpoints, options, &on_cpu, err);
}

static mr_status judge(json_t *report, const mr_model *model, const mr_engine_options *options,
                       const mr_program_options *chosen, mr_error *err)
{
    MR_TRY(mr_model_check_runs(model, err));
    if (options->random_weights)
        return examine_on_device(report, model, (mr_checkpoints){0}, options, chosen, err);
    mr_checkpoint *target = NULL, *draft = NULL;
    mr_status status = open_stored_weights(&target, model, err);
    if (status == MR_OK) status = open_stored_weights(&draft, options->draft, err);
    mr_checkpoints checkpoints = {target ? target : model->checkpoint,
                                  draft || !options->draft ? draft : options->draft->checkpoint};
    if (status == MR_OK)
        status = examine_on_device(report, model, checkpoints, options, chosen, err);
    mr_checkpoint_free(target);
    mr_checkpoint_free(draft);
    return status;
}

/* Says whether there is a usable tokenizer and template. An absent one is no failure. */
static mr_status judge_text(json_t *report, mr_model *model, mr_error *err)
{
    bool has_tokenizer, has_template;
    mr_status status = mr_model_check_text(&has_tokenizer, &has_template, model, err);
    bool failed = put(report, "has_tokenizer", json_boolean(has_tokenizer)) ||
                  put(report, "has_chat_template", json_boolean(has_template));
    return failed ? mr_fail_memory(err) : status;
}

mr_status mr_model_describe(char **json, mr_model *model, const mr_engine_options *options,
                            mr_error *err)
{
    mr_engine_options ours;
    mr_program_options chosen;
    *json = NULL;
    if (!model) return mr_fail(err, MR_ERR_ARGUMENT, "the model is NULL");
    if (!model->config) return mr_fail_again(err, &model->load_error);
    MR_TRY(mr_read_engine_options(&ours, options, err));
    MR_TRY(choose_options(&chosen, &ours, err));

    /* The keys that are always there, if only as null. */
    const char *family = json_string_value(json_object_get(model->config, "model_type"));
    json_t *report =
        json_pack("{s:b, s:n, s:s?, s:n, s:n, s:n, s:n}", "supported", true, "reason", "family",
                  family, "parameters", "weight_bytes", "kv_bytes_per_token", "tuning");
    mr_error load_error = {0};
    mr_status verdict = report ? judge(report, model, &ours, &chosen, &load_error) : MR_ERR_MEMORY;
    bool failed = verdict == MR_ERR_MEMORY;
    if (!failed) {
        mr_status text_verdict = judge_text(report, model, verdict == MR_OK ? &load_error : NULL);
        failed = text_verdict == MR_ERR_MEMORY;
        if (verdict == MR_OK) verdict = text_verdict;
    }
    if (!failed && verdict != MR_OK)
        failed = put(report, "supported", json_false()) ||
                 put(report, "reason", message_text(load_error.message));
    if (!failed) return mr_json_finish(json, report, err);
    json_decref(report);
    return mr_fail_memory(err);
}
