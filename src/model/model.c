/* Opening a model: finding its folder or GGUF file, and reading what is small. */
#include <errno.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/file.h"
#include "base/names.h"
#include "base/sized.h"
#include "checkpoint/gguf/choice.h"
#include "checkpoint/hub.h"
#include "checkpoint/shards.h"
#include "model/gguf/config.h"
#include "model/handle.h"
#include "model/overrides.h"

/* mr_model_options' two, parsed. Either may be NULL. */
typedef struct overrides {
    json_t *config, *generation;
} overrides;

/* A path wins over a hub name of the same spelling. A name that ends in .gguf is a path even if
 * nothing is there, unless that ending is in a tag. */
static mr_status is_hub_name(bool *is_hub, const char *name, mr_error *err)
{
    *is_hub = !mr_is_folder(name) && !mr_is_file(name);
    if (!*is_hub || !mr_ends_with(name, ".gguf") || strchr(name, ':')) return MR_OK;
    struct stat facts;
    if (stat(name, &facts) == 0) return mr_fail(err, MR_ERR_IO, "%s is not a regular file", name);
    if (errno != ENOENT) return mr_fail_system(err, "open", name);
    return mr_fail(err, MR_ERR_IO,
                   "the file %s is missing; check its path, or for one on the hub write "
                   "owner/model:TAG",
                   name);
}

/* A folder whose only weights are one GGUF model's stands for that file. */
static mr_status enter_gguf_folder(mr_model *model, mr_error *err)
{
    json_t *names;
    char *file = NULL;
    mr_status status = mr_list_folder(&names, model->folder, NULL);
    if (status != MR_OK) return status == MR_ERR_MEMORY ? mr_fail_memory(err) : MR_OK;
    if (mr_gguf_is_only_format(names))
        status = mr_gguf_choose_lone(&file, names, model->folder, err);
    json_decref(names);
    if (!file) return status;
    char *path = mr_format("%s/%s", model->folder, file);
    mr_free(file);
    mr_free(model->folder);
    model->folder = path;
    if (!path) return mr_fail_memory(err);
    if (mr_is_file(path)) return MR_OK;
    return mr_fail(err, MR_ERR_IO, "%s is missing; download it", path);
}

static mr_status find_folder(mr_model *model, const char *name, const mr_model_options *options,
                             mr_error *err)
{
    MR_TRY(is_hub_name(&model->from_hub, name, err));
    if (model->from_hub) return mr_hub_fetch_text(&model->folder, name, options, err);

    size_t length = strlen(name);
    while (length > 1 && name[length - 1] == '/') length--;
    model->folder = mr_copy(name, length);
    if (!model->folder) return mr_fail_memory(err);
    return mr_is_folder(name) ? enter_gguf_folder(model, err) : MR_OK;
}

static mr_status open_any_gguf(mr_model *model, mr_error *err)
{
    if (!model->folder || !mr_is_file(model->folder)) return MR_OK;
    return mr_gguf_open(&model->gguf, model->folder, err);
}

/* An adapter's folder has no config either, and that is the better thing to tell its owner. */
static mr_status explain_missing_config(const char *folder, mr_error *err)
{
    json_t *names;
    const char *entry;
    MR_TRY(mr_list_folder(&names, folder, err));
    mr_status status = mr_shards_choose(&entry, names, NULL, folder, err);
    json_decref(names);
    if (status == MR_ERR_UNSUPPORTED) return status;
    return mr_fail(err, MR_ERR_IO,
                   "%s has no config.json; give the folder of a Hugging Face model, or a GGUF file",
                   folder);
}

static mr_status refuse_adapter(const char *folder, mr_error *err)
{
    json_t *names;
    MR_TRY(mr_list_folder(&names, folder, err));
    mr_status status = mr_refuse_adapter(names, folder, err);
    json_decref(names);
    return status;
}

static mr_status read_architecture(mr_model *model, mr_error *err)
{
    MR_TRY(mr_drafter_read(&model->drafter, model->config, &model->arena, err));
    if (!model->drafter.kind)
        MR_TRY(mr_architecture_read(&model->architecture, model->config, &model->arena, err));
    return mr_dialect_open(&model->dialect, model->config, model->gguf ? NULL : model->folder, err);
}

static mr_status load_config(mr_model *model, mr_error *err)
{
    if (model->gguf) return mr_gguf_config(&model->config, model->gguf, err);
    MR_TRY(mr_json_load_optional(&model->config, model->folder, "config.json", err));
    if (!model->config) return explain_missing_config(model->folder, err);
    return refuse_adapter(model->folder, err);
}

static mr_status read_configs(mr_model *model, overrides given, mr_error *err)
{
    MR_TRY(load_config(model, err));
    MR_TRY(mr_overrides_apply(model->config, given.config, err));
    MR_TRY(read_architecture(model, err));
    if (model->drafter.kind) return MR_OK;
    return mr_generation_read(&model->generation, model->folder, model->gguf, model->config,
                              given.generation, model->architecture.vocabulary, &model->arena, err);
}

mr_status mr_model_open_checkpoint(mr_checkpoint **out, const mr_model *model, mr_error *err)
{
    return model->gguf ? mr_checkpoint_of_gguf(out, model->gguf, err)
                       : mr_checkpoint_open(out, model->folder, model->config, err);
}

static mr_status open_model(mr_model *model, const char *name, const mr_model_options *options,
                            overrides given, mr_error *err)
{
    MR_TRY(find_folder(model, name, options, err));
    MR_TRY(open_any_gguf(model, err));

    /* The text of a model that cannot run is still of use, but its weights are not. */
    mr_error fault = {0};
    mr_status status = read_configs(model, given, &fault);
    if (status != MR_OK && status != MR_ERR_MEMORY && model->config &&
        (given.config || given.generation))
        mr_error_prefix(&fault, "with the overrides");
    if (status != MR_OK) model->load_error = fault;
    if (status == MR_ERR_MEMORY || (!model->config && !options->without_weights))
        return mr_fail_again(err, &fault);
    MR_TRY(mr_model_text_start(&model->text, model->folder, model->gguf, options->chat_template,
                               &model->generation, err));
    if (status != MR_OK || options->without_weights) return MR_OK;

    if (model->from_hub && !model->gguf)
        MR_TRY(mr_hub_fetch_weights(model->folder, name, options, err));
    return mr_model_open_checkpoint(&model->checkpoint, model, err);
}

mr_status mr_model_open(mr_model **out, const char *name, const mr_model_options *options,
                        mr_error *err)
{
    mr_model_options ours;
    *out = NULL;
    if (!name || !*name) return mr_fail(err, MR_ERR_ARGUMENT, "the model's name is empty");
    MR_TRY(mr_read_options(&ours, sizeof ours, options, err));
    mr_model *model = mr_alloc(1, sizeof *model);
    if (!model) return mr_fail_memory(err);
    mr_constraint_cache_init(&model->constraints);

    overrides given = {0};
    mr_status status =
        mr_overrides_parse(&given.config, ours.config_overrides, "config_overrides", err);
    if (status == MR_OK)
        status = mr_overrides_parse(&given.generation, ours.generation_overrides,
                                    "generation_overrides", err);
    if (status == MR_OK) status = open_model(model, name, &ours, given, err);
    json_decref(given.config);
    json_decref(given.generation);
    if (status == MR_OK)
        *out = model;
    else
        mr_model_free(model);
    return status;
}

mr_status mr_model_reopen(mr_model **out, const char *folder, json_t *config, bool with_weights,
                          mr_error *err)
{
    *out = NULL;
    mr_model *model = mr_alloc(1, sizeof *model);
    if (!model) return mr_fail_memory(err);
    mr_constraint_cache_init(&model->constraints);
    model->config = json_incref(config);
    model->folder = folder ? mr_copy_string(folder) : NULL;

    mr_status status = folder && !model->folder ? mr_fail_memory(err) : open_any_gguf(model, err);
    if (status == MR_OK) status = read_architecture(model, err);
    if (status == MR_OK && with_weights)
        status = mr_model_open_checkpoint(&model->checkpoint, model, err);
    if (status == MR_OK)
        *out = model;
    else
        mr_model_free(model);
    return status;
}

mr_status mr_model_from_config(mr_model **out, json_t *config, mr_error *err)
{
    return mr_model_reopen(out, NULL, config, false, err);
}

void mr_model_free(mr_model *model)
{
    if (!model) return;
    mr_constraint_cache_release(&model->constraints);
    mr_model_text_release(&model->text);
    mr_checkpoint_free(model->checkpoint);
    mr_gguf_free(model->gguf);
    mr_dialect_free(model->dialect);
    mr_arena_release(&model->arena);
    json_decref(model->config);
    mr_free(model->folder);
    mr_free(model);
}

mr_status mr_model_pull(char **folder, const char *name, const mr_model_options *options,
                        mr_error *err)
{
    mr_model_options ours;
    *folder = NULL;
    if (!name || !*name) return mr_fail(err, MR_ERR_ARGUMENT, "the model's name is empty");
    MR_TRY(mr_read_options(&ours, sizeof ours, options, err));
    bool is_hub;
    MR_TRY(is_hub_name(&is_hub, name, err));
    if (is_hub) return mr_hub_pull(folder, name, &ours, err);
    *folder = mr_copy_string(name); /* there is nothing to fetch */
    return *folder ? MR_OK : mr_fail_memory(err);
}

mr_status mr_model_check_runs(const mr_model *model, mr_error *err)
{
    if (model->load_error.status != MR_OK) return mr_fail_again(err, &model->load_error);
    if (!model->drafter.kind) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "this is a drafter (%s), which cannot run alone; run the model that it was made "
                   "for, and give this one as --draft",
                   model->drafter.traits.name);
}

bool mr_model_has_mtp(const mr_model *model, bool random_weights)
{
    const mr_checkpoint *checkpoint = random_weights ? NULL : model->checkpoint;
    return mr_mtp_exists(&model->architecture, model->config, mr_checkpoint_tensors(checkpoint));
}

mr_status mr_model_read_sizes(mr_model_facts *facts, const mr_model *model, mr_error *err)
{
    *facts = (mr_model_facts){0};
    MR_TRY(mr_model_check_runs(model, err));
    *facts = (mr_model_facts){
        .vocabulary = model->architecture.vocabulary,
        .max_context = model->architecture.max_context,
        .default_context = model->architecture.short_context,
    };
    return MR_OK;
}

mr_status mr_model_read_facts(mr_model_facts *facts, mr_model *model, mr_error *err)
{
    MR_TRY(mr_model_read_sizes(facts, model, err));
    if (!model->text.folder) return MR_OK;
    /* A model without a usable tokenizer still runs on token ids. */
    const mr_tokenizer *tokenizer;
    if (mr_model_tokenizer(&tokenizer, model, NULL) == MR_ERR_MEMORY) return mr_fail_memory(err);
    facts->end_tokens = model->generation.end_tokens;
    facts->n_end_tokens = model->generation.n_end_tokens;
    return MR_OK;
}

void mr_model_default_sampling(mr_request_options *options, const mr_model *model)
{
    const mr_request_options *own = &model->generation.defaults;
    options->temperature = own->temperature;
    options->top_k = own->top_k;
    options->top_p = own->top_p;
    options->min_p = own->min_p;
    options->repetition_penalty = own->repetition_penalty;
    if (!options->presence_penalty) options->presence_penalty = own->presence_penalty;
    if (!options->frequency_penalty) options->frequency_penalty = own->frequency_penalty;
    if (!options->max_tokens) options->max_tokens = own->max_tokens;
    if (own->n_logit_bias && !options->n_logit_bias) {
        options->logit_bias = own->logit_bias;
        options->n_logit_bias = own->n_logit_bias;
    }
    if (own->n_stop && !options->n_stop) {
        options->stop = own->stop;
        options->n_stop = own->n_stop;
    }
}
