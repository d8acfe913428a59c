#include "model/gguf/generation.h"

#include <float.h>

#include "base/error.h"
#include "base/memory.h"
#include "text/tokenizer/gguf/tokens.h"

#define SAMPLING "general.sampling."

static bool is_sampling_key(const char *key)
{
    return mr_slice_starts(mr_slice_of(key), mr_slice_of(SAMPLING));
}

bool mr_gguf_generation_drops(const mr_gguf *gguf, const char *key, const json_t *value)
{
    return gguf && json_is_null(value) && is_sampling_key(key) && mr_gguf_find(gguf, key);
}

/* ---- Sampling -------------------------------------------------------------------------------- */

static const struct setting {
    const char *key;
    const char *name;   /* in generation_config.json; NULL for a sampler that we lack */
    double least, most; /* the values that are valid; without a name, those that change nothing */
    bool samples;       /* GGUF has no do_sample, so this key implies it */
} SETTINGS[] = {
    {SAMPLING "temp", "temperature", 0, FLT_MAX, true},
    {SAMPLING "top_k", "top_k", -1, INT32_MAX, true},
    {SAMPLING "top_p", "top_p", 0, 1, true},
    {SAMPLING "min_p", "min_p", 0, 1, true},
    {SAMPLING "penalty_repeat", "repetition_penalty", 0, FLT_MAX, false},
    {SAMPLING "penalty_last_n", NULL, -1, -1, false}, /* the whole context */
    {SAMPLING "mirostat", NULL, 0, 0, false},
    {SAMPLING "mirostat_eta", NULL, -DBL_MAX, DBL_MAX, false},
    {SAMPLING "mirostat_tau", NULL, -DBL_MAX, DBL_MAX, false},
    {SAMPLING "xtc_probability", NULL, 0, 0, false},
    {SAMPLING "xtc_threshold", NULL, -DBL_MAX, DBL_MAX, false},
};

static mr_status refuse(const mr_gguf *gguf, const char *key, mr_error *err)
{
    return mr_gguf_fail(err, MR_ERR_UNSUPPORTED, gguf,
                        "%s is not supported; to generate without it, set that key to null in the "
                        "generation overrides",
                        key);
}

static mr_status read_setting(json_t *settings, const mr_gguf *gguf, const char *key, mr_error *err)
{
    const struct setting *own = SETTINGS, *end = SETTINGS + MR_COUNT(SETTINGS);
    while (own < end && strcmp(own->key, key) != 0) own++;
    if (own == end) return refuse(gguf, key, err);

    double number = 0;
    MR_TRY(mr_gguf_real(&number, gguf, own->key, err));
    bool in_range = number >= own->least && number <= own->most;
    if (!own->name) return in_range ? MR_OK : refuse(gguf, own->key, err);
    if (!in_range)
        return mr_gguf_fail(err, MR_ERR_FORMAT, gguf, "%s is %g, but must be from %g to %g",
                            own->key, number, own->least, own->most);
    int64_t count = 0;
    bool is_count = strcmp(own->name, "top_k") == 0;
    if (is_count) MR_TRY(mr_gguf_integer(&count, gguf, own->key, err));
    json_t *json = is_count ? json_integer(count) : json_real(number);
    bool failed = json_object_set_new(settings, own->name, json) ||
                  (own->samples && json_object_set(settings, "do_sample", json_true()));
    return failed ? mr_fail_memory(err) : MR_OK;
}

static mr_status read_sampling(json_t *settings, const mr_gguf *gguf, const json_t *overrides,
                               mr_error *err)
{
    size_t count;
    const mr_gguf_value *values = mr_gguf_values(gguf, &count);
    for (const mr_gguf_value *at = values; at < values + count; at++)
        if (is_sampling_key(at->key) && !json_is_null(json_object_get(overrides, at->key)))
            MR_TRY(read_setting(settings, gguf, at->key, err));
    return MR_OK;
}

/* ---- Tokens ---------------------------------------------------------------------------------- */

static mr_status read_ends(json_t *ids, const mr_gguf *gguf, mr_error *err)
{
    mr_gguf_tokens tokens;
    mr_status status = mr_gguf_tokens_read(&tokens, gguf, err);
    bool failed = false;
    for (int32_t id = 0; id < tokens.count && status == MR_OK; id++)
        if (tokens.by_id[id].ends_reply) failed |= json_array_append_new(ids, json_integer(id));
    /* A file without a tokenizer may still give the ids. */
    for (int role = MR_GGUF_EOS; role <= MR_GGUF_EOM && !tokens.count && status == MR_OK; role++)
        failed |= json_array_append_new(ids, json_integer(tokens.ids[role]));
    mr_free(tokens.by_id);
    return failed ? mr_fail_memory(err) : status;
}

static mr_status read_suppressed(json_t *ids, const mr_gguf *gguf, mr_error *err)
{
    const char *key = MR_GGUF_TOKENIZER "suppress_tokens";
    const mr_gguf_value *list = NULL;
    MR_TRY(mr_gguf_array(&list, gguf, key, MR_GGUF_INTEGER, err));
    for (size_t i = 0; list && i < list->count; i++) {
        double id = mr_gguf_number_at(list, i);
        if (id < 0 || id > INT32_MAX)
            return mr_gguf_fail(err, MR_ERR_FORMAT, gguf, "%s[%zu] is not a token id", key, i);
        if (json_array_append_new(ids, json_integer((json_int_t)id))) return mr_fail_memory(err);
    }
    return MR_OK;
}

mr_status mr_gguf_generation(json_t **out, const mr_gguf *gguf, const json_t *overrides,
                             mr_error *err)
{
    *out = NULL;
    json_t *settings = json_pack("{s:[], s:[]}", "eos_token_id", "suppress_tokens");
    if (!settings) return mr_fail_memory(err);
    mr_status status = read_ends(json_object_get(settings, "eos_token_id"), gguf, err);
    if (status == MR_OK)
        status = read_suppressed(json_object_get(settings, "suppress_tokens"), gguf, err);
    if (status == MR_OK) status = read_sampling(settings, gguf, overrides, err);
    if (status == MR_OK)
        *out = settings;
    else
        json_decref(settings);
    return status;
}
