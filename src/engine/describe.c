/* What `inspect` reports: a model's shape, formats, memory needs and tuning, and whether it runs.
 */
#include <inttypes.h>

#include "backend/backend.h"
#include "base/error.h"
#include "base/names.h"
#include "base/utf8.h"
#include "checkpoint/shards.h"
#include "executor/fit.h"
#include "executor/loading.h"
#include "executor/stages.h"
#include "model/handle.h"
#include "model/options.h"
#include "parallel/ranks/placement.h"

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
        n_recurrent += layer->mixer && !layer->attention.n_heads;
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

static bool put_needs(json_t *report, const mr_program *program, bool on_gpu, int32_t context)
{
    uint64_t tables = mr_program_host_bytes(program).stored;
    uint64_t cache = mr_sequence_cache_bytes(program, context);
    uint64_t per_token = mr_sequence_cache_bytes(program, 1) / program->block_size;
    const char *drafter = program->drafter.name;
    if (!drafter && program->max_drafts) drafter = "n-gram";
    json_t *formats = json_object();
    mr_program_weights(program, add_format, &formats);

    bool failed = put(report, "formats", formats);
    failed |= put(report, "tied_head", json_boolean(program->tied_head));
    failed |= put(report, "activation_dtype", json_string(mr_float_name(program->activation_type)));
    failed |= put(report, "kv_dtype", json_string(mr_float_name(program->cache_type)));
    failed |= put_count(report, "parameters", program->parameters);
    failed |= put_count(report, "weight_bytes", program->stored_bytes + tables);
    failed |= put_count(report, "host_table_bytes", tables);
    failed |= put_count(report, "step_weight_bytes", program->stored_bytes - program->idle_bytes);
    failed |= put(report, "drafter", drafter ? json_string(drafter) : json_null());
    failed |= put(report, "drafter_reason", json_null());
    failed |= put_count(report, "drafter_bytes", program->drafter.stored_bytes);
    failed |= put_count(report, "kv_bytes_per_token", per_token);
    failed |= put_count(report, "context", context);
    failed |= put_count(report, "kv_bytes", cache);
    failed |= put_count(report, "state_bytes", program->state_bytes);
    return failed | put_count(report, "memory_bytes", mr_needed_bytes(program, on_gpu, context));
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
    if (!model || model->checkpoint || model->load_error.status != MR_OK) return MR_OK;
    if (model->gguf) return mr_model_open_checkpoint(out, model, err);
    if (model->from_hub) return MR_OK;
    MR_TRY(mr_list_folder(&names, model->folder, err));
    bool any = false;
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at)) {
        const char *name = json_object_iter_key(at);
        any |= mr_ends_with(name, ".safetensors") || mr_ends_with(name, ".gguf") ||
               (mr_ends_with(name, ".bin") && strstr(name, "model"));
    }
    json_decref(names);
    return any ? mr_model_open_checkpoint(out, model, err) : MR_OK;
}

static mr_status choose_options(mr_program_options *chosen, const mr_engine_options *options,
                                mr_error *err)
{
    const char *device = mr_device_is_auto(options->device) ? "cuda" : options->device;
    bool cuda = strncmp(device, "cuda", 4) == 0 && (!device[4] || device[4] == ':');
    if (!cuda && strcmp(device, "cpu") != 0)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "the device is \"%s\", but must be auto, cpu, cuda or cuda:N", device);
    mr_placement placement;
    if (cuda && device[4] && mr_count_ranks(options) > 1 && !options->one_rank)
        MR_TRY(mr_place_ranks(&placement, NULL, options, err));
    bool has_fp8 = cuda && (!options->cuda_arch || options->cuda_arch >= MR_FIRST_FP8_ARCH);
    *chosen = mr_program_options_from(options, cuda, has_fp8);
    chosen->sizes_only = true;
    return MR_OK;
}

/* What is being described. Without a checkpoint, the matrices are taken to be as the config says.
 */
typedef struct subject {
    const mr_model *model;
    mr_checkpoints checkpoints;
    const mr_engine_options *options;
    mr_program_options chosen;
    int32_t context;
} subject;

/* What a program needs to run at all. */
static uint64_t least_memory(const mr_program *program, const subject *s)
{
    return mr_needed_bytes(program, s->chosen.for_gpu, MR_MAX(s->options->context, 1));
}

static mr_status add_rank(json_t *ranks, uint64_t *least, subject s, mr_place place, mr_error *err)
{
    mr_program *share;
    s.chosen.place = place;
    MR_TRY(mr_program_build_from(&share, s.model, s.checkpoints, &s.chosen, err));
    json_t *rank =
        json_pack("{si si si sI sI}", "stage", place.stage, "first_layer", place.first_layer,
                  "layers", place.end_layer - place.first_layer, "weight_bytes",
                  (json_int_t)mr_held_weight_bytes(share, s.chosen.for_gpu), "memory_bytes",
                  (json_int_t)mr_needed_bytes(share, s.chosen.for_gpu, s.context));
    *least = MR_MAX(*least, least_memory(share, &s));
    mr_program_free(share);
    return json_array_append_new(ranks, rank) == 0 ? MR_OK : mr_fail_memory(err);
}

/* Describes each rank, on devices of one size, and gives the least memory that those need. */
static mr_status put_ranks(json_t *report, uint64_t *least, const mr_program *whole,
                           const subject *s, mr_error *err)
{
    int32_t size = s->options->tensor_parallel_size, n_stages = s->options->pipeline_parallel_size;
    int32_t starts[MR_MAX_RANKS + 1];
    MR_TRY(mr_check_cut(&whole->cut_limits, size, n_stages, err));
    MR_TRY(mr_divide_layers(starts, whole, s->options, NULL, err));
    if (put(report, "ranks", json_array()) || put_count(report, "tensor_parallel_size", size) ||
        put_count(report, "pipeline_parallel_size", n_stages))
        return mr_fail_memory(err);
    *least = 0;
    for (int32_t i = 0; i < size * n_stages; i++) {
        int32_t stage = i / size;
        mr_place place = {i % size,
                          size,
                          stage,
                          n_stages,
                          starts[stage],
                          starts[stage + 1],
                          .whole_experts = s->options->expert_parallel};
        MR_TRY(add_rank(json_object_get(report, "ranks"), least, *s, place, err));
    }
    return MR_OK;
}

static mr_status check_limits(uint64_t least, const subject *s, mr_error *err)
{
    const mr_engine_options *options = s->options;
    int32_t max_context = s->model->architecture.max_context, n_ranks = mr_count_ranks(options);
    if (options->context > max_context)
        return mr_fail(err, MR_ERR_TOO_LONG,
                       "a context of %d tokens is beyond the model's %d; ask for less",
                       options->context, max_context);
    if (!options->memory || least <= options->memory) return MR_OK;
    mr_error_set(err, MR_ERR_TOO_LONG,
                 "the weights and cache need %" PRIu64 " bytes of memory%s, but the limit is "
                 "%" PRIu64 "; raise it, shorten the context or quantise",
                 least, n_ranks > 1 ? " on a rank" : "", options->memory);
    if (s->chosen.for_gpu)
        mr_suggest_ranks(err, s->model, s->checkpoints, s->chosen, n_ranks, options->memory);
    return MR_ERR_TOO_LONG;
}

/* Adds the figures to `report`, and fails with whatever would stop the model from running. */
static mr_status examine(json_t *report, const subject *s, mr_error *err)
{
    mr_program *program;
    MR_TRY(mr_program_build_from(&program, s->model, s->checkpoints, &s->chosen, err));

    bool failed = put_shape(report, &s->model->architecture);
    failed |= put(report, "quantization",
                  json_string(s->model->gguf ? "gguf" : mr_dialect_name(s->model->dialect)));
    failed |= put_needs(report, program, s->chosen.for_gpu, s->context);
    if (s->chosen.for_gpu) failed |= put_tuning(report, program, s->options);
    mr_status status = failed ? mr_fail_memory(err) : MR_OK;
    uint64_t least = least_memory(program, s);
    if (status == MR_OK && mr_count_ranks(s->options) > 1 && !s->options->one_rank)
        status = put_ranks(report, &least, program, s, err);
    mr_program_free(program);
    return status == MR_OK ? check_limits(least, s, err) : status;
}

/* As an engine does, MR_SPECULATE_AUTO leaves out an MTP head that is damaged or does not fit. */
static mr_status examine_with_head(json_t *report, subject s, mr_error *err)
{
    mr_status status = examine(report, &s, err);
    if (status == MR_OK || status == MR_ERR_MEMORY || s.chosen.speculate != MR_SPECULATE_AUTO ||
        s.chosen.draft)
        return status;
    mr_error why = *err;
    s.chosen.speculate = MR_SPECULATE_OFF;
    MR_TRY(examine(report, &s, err));
    return put(report, "drafter_reason", message_text(why.message)) ? mr_fail_memory(err) : MR_OK;
}

/* Likewise, the device "auto" falls back to the CPU, unless there are several ranks. */
static mr_status examine_on_device(json_t *report, subject s, mr_error *err)
{
    mr_status status = examine_with_head(report, s, err);
    if (status != MR_ERR_UNSUPPORTED || !s.chosen.for_gpu ||
        !mr_device_is_auto(s.options->device) || mr_count_ranks(s.options) > 1)
        return status;
    s.chosen.for_gpu = s.chosen.has_fp8 = false;
    s.chosen.check_op = NULL;
    return examine_with_head(report, s, err);
}

static mr_status judge(json_t *report, const mr_model *model, const mr_engine_options *options,
                       const mr_program_options *chosen, mr_error *err)
{
    MR_TRY(mr_model_check_runs(model, err));
    subject s = {model, mr_checkpoints_of(model, chosen), options, *chosen,
                 options->context > 0 ? options->context : model->architecture.short_context};
    if (options->random_weights) return examine_on_device(report, s, err);
    mr_checkpoint *target = NULL, *draft = NULL;
    mr_status status = open_stored_weights(&target, model, err);
    if (status == MR_OK) status = open_stored_weights(&draft, options->draft, err);
    if (target) s.checkpoints.target = target;
    if (draft) s.checkpoints.draft = draft;
    if (status == MR_OK) status = examine_on_device(report, s, err);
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
