/* Picks the tokenizer class as AutoTokenizer does, and applies its changes to the pipeline. */
#include "text/tokenizer/config.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/memory.h"
#include "text/tokenizer/patterns.h"
#include "text/tokenizer/stages/stage.h"

#define EOT "<|endoftext|>"

static const mr_tokenizer_class CLASSES[] = {
    {"LlamaTokenizer", {"<s>", "</s>", "<unk>"}, MR_CLASS_METASPACE, false},
    {"CodeLlamaTokenizer", {"<s>", "</s>", "<unk>"}, MR_CLASS_METASPACE, false},
    {"GemmaTokenizer",
     {"<bos>", "<eos>", "<unk>", NULL, "<pad>", NULL, "<mask>"},
     MR_CLASS_FIXED,
     false},
    {"GPT2Tokenizer", {EOT, EOT, EOT}, MR_CLASS_BYTE_LEVEL, false},
    {"GPTNeoXTokenizer", {EOT, EOT, EOT, NULL, "<|padding|>"}, MR_CLASS_BYTE_LEVEL, false},
    {"Qwen2Tokenizer", {NULL, EOT, EOT, NULL, EOT}, MR_CLASS_BYTE_LEVEL, true},
    {"Qwen3_5Tokenizer", {NULL, EOT, EOT, NULL, EOT}, MR_CLASS_BYTE_LEVEL, false},
};

/* The class that AutoTokenizer uses for a model_type if the folder names none. With `overrides`, it
 * is used even if the folder names another. */
static const struct usual_class {
    const char *model_type, *name;
    bool overrides;
} USUAL_CLASSES[] = {
    {"mistral", "", true},
    {"ministral", "", true},
    {"mistral3", "", true},
    {"ministral3", "", true},
    {"mixtral", "", true},
    {"deepseek_v2", "", true},
    {"deepseek_v3", "", true},
    {"glm4_moe", "", true},
    {"glm4_moe_lite", "", true},
    {"granite", "", true},
    {"granitemoehybrid", "", true},
    {"phi3", "", true},
    {"qwen2", "Qwen2Tokenizer", true},
    {"qwen3", "Qwen2Tokenizer", false},
    {"qwen3_moe", "Qwen2Tokenizer", false},
    {"qwen2_5_vl", "Qwen2Tokenizer", false},
    {"qwen3_vl", "Qwen2Tokenizer", false},
    {"qwen3_vl_moe", "Qwen2Tokenizer", false},
    {"qwen3_next", "Qwen2Tokenizer", false},
    {"qwen4_exp", "Qwen3_5Tokenizer", false},
    {"qwen3_5", "Qwen3_5Tokenizer", false},
    {"qwen3_5_text", "Qwen3_5Tokenizer", false},
    {"qwen3_5_moe", "Qwen3_5Tokenizer", false},
    {"gemma2", "GemmaTokenizer", false},
    {"gemma3", "GemmaTokenizer", false},
    {"gemma3_text", "GemmaTokenizer", false},
};

/* NULL for the base class, which takes the pipeline of tokenizer.json as it is. */
static const mr_tokenizer_class *choose_class(const json_t *config, const json_t *model)
{
    mr_slice name = mr_stage_text(config, "tokenizer_class");
    if (!name.length) name = mr_stage_text(model, "tokenizer_class");
    const json_t *code = mr_json_field(config, "auto_map");
    bool has_code = json_is_array(code) || mr_json_field(code, "AutoTokenizer");
    for (size_t i = 0; i < MR_COUNT(USUAL_CLASSES); i++) {
        const struct usual_class *usual = &USUAL_CLASSES[i];
        if (mr_slice_is(mr_stage_text(model, "model_type"), usual->model_type) &&
            (!name.length || (usual->overrides && !has_code)))
            name = mr_slice_of(usual->name);
    }
    if (mr_slice_ends(name, mr_slice_of("Fast"))) name.length -= strlen("Fast");
    for (size_t i = 0; i < MR_COUNT(CLASSES); i++)
        if (mr_slice_is(name, CLASSES[i].name)) return &CLASSES[i];
    return NULL;
}

/* `*out` keeps its value if the key is absent or null. */
static mr_status read_flag(bool *out, const json_t *config, const char *key, mr_error *err)
{
    const json_t *value = mr_json_field(config, key);
    if (value && !json_is_boolean(value))
        return mr_fail(err, MR_ERR_FORMAT, "\"%s\" should be true or false", key);
    if (value) *out = json_is_true(value);
    return MR_OK;
}

static json_t *find_byte_level(json_t *step)
{
    const json_t *steps = json_object_get(step, "pretokenizers");
    json_t *found = mr_stage_is(step, "ByteLevel") ? step : NULL;
    for (size_t i = 0; !found && i < json_array_size(steps); i++)
        found = find_byte_level(json_array_get(steps, i));
    return found;
}

/* Older files put "▁" after every special token too, which only "legacy" keeps. */
static mr_status use_metaspace(json_t *settings, bool prepends, bool legacy, mr_error *err)
{
    const char *scheme = !prepends ? "never" : legacy ? "always" : "first";
    json_t *stages = json_pack("{s:n, s:{s:s, s:s, s:s, s:b}, s:{s:s, s:[{s:s, s:{s:s}, s:s}, "
                               "{s:s}, {s:s}, {s:s, s:s, s:i}]}}",
                               "normalizer", "pre_tokenizer", "type", "Metaspace", "replacement",
                               "▁", "prepend_scheme", scheme, "split", false, "decoder", "type",
                               "Sequence", "decoders", "type", "Replace", "pattern", "String", "▁",
                               "content", " ", "type", "ByteFallback", "type", "Fuse", "type",
                               "Strip", "content", " ", "start", prepends);
    return json_object_update_new(settings, stages) ? mr_fail_memory(err) : MR_OK;
}

/* Applies the class's prefix-space rule. A Metaspace class is not applied to a byte-level
 * vocabulary, or the reverse, because that would lose every space. */
static mr_status set_prefix_space(json_t *settings, const mr_vocab *vocab, const json_t *config,
                                  const mr_tokenizer_class *class, mr_error *err)
{
    json_t *byte_level = find_byte_level(json_object_get(settings, "pre_tokenizer"));
    bool prepends = class->prefix_space == MR_CLASS_METASPACE, legacy = false;
    MR_TRY(read_flag(&prepends, config, "add_prefix_space", err));
    MR_TRY(read_flag(&legacy, config, "legacy", err));
    if (class->prefix_space == MR_CLASS_METASPACE && !byte_level &&
        mr_vocab_find(vocab, mr_slice_of("▁")) >= 0)
        return use_metaspace(settings, prepends, legacy, err);
    if (class->prefix_space == MR_CLASS_BYTE_LEVEL && byte_level &&
        json_object_set_new(byte_level, "add_prefix_space", json_boolean(prepends)))
        return mr_fail_memory(err);
    return MR_OK;
}

/* Mistral's large vocabularies were first converted with another model's pattern. */
static mr_status fix_mistral_regex(json_t *settings, const mr_vocab *vocab, const json_t *model,
                                   mr_error *err)
{
    const char *type = mr_stage_text(model, "model_type").data;
    long version = strtol(mr_stage_text(model, "transformers_version").data, NULL, 10);
    bool is_mistral =
        !strcmp(type, "mistral") || !strcmp(type, "mistral3") || !strcmp(type, "ministral");
    const json_t *pre = mr_json_field(settings, "pre_tokenizer");
    if (!pre || vocab->count <= 100000 || version >= 5 || (version && !is_mistral)) return MR_OK;

    json_t *steps = json_object_get(pre, "pretokenizers");
    if (!json_array_size(steps))
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "\"fix_mistral_regex\" needs a Sequence of pre-tokenizers");
    json_t *split =
        json_pack("{s:s, s:{s:s}}", "type", "Split", "pattern", "Regex", MR_PATTERN_TEKKEN);
    return json_array_set_new(steps, 0, split) ? mr_fail_memory(err) : MR_OK;
}

/* "add_bos_token" and "add_eos_token" are not here: beside a tokenizer.json, transformers goes by
 * its post-processor alone. */
static mr_status change_pipeline(bool *split_special, json_t *settings, const mr_vocab *vocab,
                                 const json_t *config, const json_t *model,
                                 const mr_tokenizer_class *class, mr_error *err)
{
    static const char CLEAN_UP[] =
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";
    if (json_array_size(json_object_get(config, "fast_tokenizer_files")))
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "\"fast_tokenizer_files\" is not supported; name the file tokenizer.json, "
                       "and remove the key");
    if (mr_stage_flag(config, CLEAN_UP, false) &&
        mr_stage_flag(config, "clean_up_tokenization_spaces", false))
        return mr_fail(err, MR_ERR_UNSUPPORTED, "\"%s\" is not supported; remove it", CLEAN_UP);
    bool fixes_regex = false;
    MR_TRY(read_flag(split_special, config, "split_special_tokens", err));
    MR_TRY(read_flag(&fixes_regex, config, "fix_mistral_regex", err));
    if (class) MR_TRY(set_prefix_space(settings, vocab, config, class, err));
    return fixes_regex ? fix_mistral_regex(settings, vocab, model, err) : MR_OK;
}

mr_status mr_tokenizer_config_apply(mr_tokenizer_config *out, json_t *settings,
                                    const mr_vocab *vocab, const char *folder, mr_error *err)
{
    json_t *config, *model = NULL;
    *out = (mr_tokenizer_config){0};
    MR_TRY(mr_json_load_optional(&config, folder, "tokenizer_config.json", err));
    /* Opening the model reports a bad config.json, and leaves its text usable. */
    bool failed =
        config && mr_json_load_optional(&model, folder, "config.json", NULL) == MR_ERR_MEMORY;
    const mr_tokenizer_class *class = choose_class(config, model);
    mr_status status =
        failed ? mr_fail_memory(err)
               : change_pipeline(&out->split_special, settings, vocab, config, model, class, err);
    if (status != MR_OK)
        mr_error_prefix(err, "%s/tokenizer_config.json", folder);
    else
        status = mr_tokenizer_config_add_tokens(out, settings, vocab, config, class, folder, err);
    json_decref(config);
    json_decref(model);
    return status;
}
