#include "cli/vllm_speculation.h"

#include <stdio.h>
#include <string.h>

#include "base/buffer.h"
#include "base/file.h"
#include "base/memory.h"
#include "cli/values.h"

#define CONFIG "--speculative-config"

static bool is_among(const char *words, const char *text)
{
    return cli_read_choice(&(int){0}, words, text);
}

/* ---- Keys that are not obeyed ---------------------------------------------------------------- */

#define OBEYED "method|model|revision|num_speculative_tokens"

/* These change only which tokens vLLM drafts, or how fast, and so never an answer. */
#define WITHOUT_EFFECT                                                                             \
    "attention_backend|code_revision|disable_by_batch_size|disable_padded_drafter_batch|"          \
    "draft_load_config|draft_sample_method|draft_tensor_parallel_size|enforce_eager|"              \
    "kv_cache_dtype|max_model_len|moe_backend|num_speculative_tokens_per_batch_size|"              \
    "prompt_lookup_max|prompt_lookup_min|quantization|use_local_argmax_reduction"

#define NO_SYNTHETIC "a draft is accepted only if it is the model's own token"

/* Refused, but for the values that ask for what we do. */
static const struct refused_key {
    const char *name, *only, *refusal;
} REFUSED[] = {
    {"parallel_drafting", "false", "of the drafters, only DFlash drafts a block at once"},
    {"rejection_sample_method", "\"standard\"|\"strict\"|\"probabilistic\"", NO_SYNTHETIC},
    {"synthetic_acceptance_length", "", NO_SYNTHETIC},
    {"synthetic_acceptance_rates", "", NO_SYNTHETIC},
};

static void check_key(const char *key, const json_t *value, const char *command)
{
    if (json_is_null(value) || is_among(OBEYED, key)) return;
    if (is_among(WITHOUT_EFFECT, key)) {
        fprintf(stderr, "note: %s of " CONFIG " has no effect\n", key);
        return;
    }
    for (const struct refused_key *at = REFUSED; at < REFUSED + MR_COUNT(REFUSED); at++) {
        if (strcmp(key, at->name) != 0) continue;
        char text[64] = "";
        json_dumpb(value, text, sizeof text - 1, JSON_ENCODE_ANY);
        if (is_among(at->only, text)) return;
        cli_usage_error(command, CONFIG ": %s %s is not supported: %s", key, text, at->refusal);
    }
    cli_usage_error(command, CONFIG ": the key '%s' is not supported", key);
}

/* ---- Keys that are obeyed -------------------------------------------------------------------- */

/* `option` is the value of the key's --spec-* option. Gives NULL if neither has one. */
static const char *read_text(const json_t *config, const char *key, const char *option,
                             const char *command)
{
    const json_t *value = json_object_get(config, key);
    if (!value || json_is_null(value)) return option;
    const char *text = json_string_value(value);
    if (!text || !*text || strlen(text) != json_string_length(value))
        cli_usage_error(command, CONFIG ": %s takes a name", key);
    if (option && strcmp(option, text) != 0)
        cli_usage_error(command, CONFIG ": %s contradicts --spec-%s", key, key);
    return text;
}

/* vLLM has an alias for each family, such as qwen3_next_mtp. */
static bool is_mtp(const char *method)
{
    const char *last = strrchr(method, '_');
    return is_among("mtp", last ? last + 1 : method);
}

/* Gives MR_SPECULATE_AUTO if `*draft` is the drafter, whose own config says what kind it is, or if
 * nothing names one. Otherwise clears `*draft`. */
static mr_speculate read_method(const char **draft, const char *method, const char *target,
                                const char *command)
{
    bool names_ngram = *draft && is_among("ngram|[ngram]", *draft);
    if (method ? is_among("ngram|ngram_gpu", method) : names_ngram) {
        if (*draft && !names_ngram)
            cli_usage_error(command, CONFIG ": the method %s takes no model", method);
        *draft = NULL;
        return MR_SPECULATE_NGRAM;
    }
    if (!method) return MR_SPECULATE_AUTO;
    if (is_mtp(method)) {
        size_t length = strcspn(target, "@"); /* without a revision */
        if (*draft && strlen(*draft) == length && !strncmp(*draft, target, length)) *draft = NULL;
        return *draft ? MR_SPECULATE_AUTO : MR_SPECULATE_MTP;
    }
    if (!is_among("dflash|eagle3|draft_model", method))
        cli_usage_error(command,
                        CONFIG ": the method '%s' is not supported; there are mtp, dflash, eagle3, "
                               "draft_model and ngram",
                        method);
    if (!*draft) cli_usage_error(command, CONFIG ": the method %s needs a model", method);
    return MR_SPECULATE_AUTO;
}

static void apply_drafter(cli_vllm_speculation *given, mr_engine_options *engine, cli_source *model,
                          const char *command)
{
    const char *method = read_text(given->config, "method", given->method, command);
    const char *draft = read_text(given->config, "model", given->model, command);
    const char *revision = read_text(given->config, "revision", NULL, command);
    if (method || draft) {
        if (model->draft || engine->speculate != MR_SPECULATE_AUTO)
            cli_usage_error(command, CONFIG " and %s each choose the drafter; give only one",
                            model->draft ? "--draft" : "--speculate");
        engine->speculate = read_method(&draft, method, model->name, command);
        model->draft = draft;
    }
    if (!revision) return;
    if (!draft || mr_is_entry(draft) || strchr(draft, '@'))
        cli_usage_error(command, CONFIG ": revision is for a model that is a hub name without "
                                        "@REVISION");
    model->draft = given->draft = mr_format("%s@%s", draft, revision);
    cli_require_memory(model->draft);
}

static void apply_tokens(const json_t *config, mr_engine_options *engine, const char *command)
{
    const json_t *value = json_object_get(config, "num_speculative_tokens");
    if (!value || json_is_null(value)) return;
    json_int_t count = json_integer_value(value);
    if (count < 1 || count > CLI_MAX_DRAFT_TOKENS)
        cli_usage_error(command,
                        CONFIG ": num_speculative_tokens takes a whole number from 1 to %d",
                        CLI_MAX_DRAFT_TOKENS);
    if (engine->speculate == MR_SPECULATE_OFF)
        cli_usage_error(command, CONFIG ": num_speculative_tokens contradicts --speculate off");
    if (engine->draft_tokens && engine->draft_tokens != count)
        cli_usage_error(command, CONFIG ": num_speculative_tokens contradicts --draft-tokens");
    engine->draft_tokens = (int32_t)count;
}

/* ---- The options ----------------------------------------------------------------------------- */

cli_vllm_speculation *cli_vllm_speculation_start(void)
{
    static cli_vllm_speculation kept;
    kept.config = json_object();
    cli_require_memory(kept.config);
    return &kept;
}

void cli_vllm_speculation_apply(cli_vllm_speculation *given, mr_engine_options *engine,
                                cli_source *model, const char *command)
{
    apply_drafter(given, engine, model, command);
    apply_tokens(given->config, engine, command);
    const char *key;
    json_t *value;
    json_object_foreach(given->config, key, value) check_key(key, value, command);
}
