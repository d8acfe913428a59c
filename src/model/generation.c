#include "model/generation.h"

#include "base/error.h"
#include "model/config.h"

#define END_KEY "eos_token_id" /* one id, or a list */

enum { MAX_END_TOKENS = 1024 };

static size_t count_end_tokens(const json_t *file)
{
    const json_t *value = json_object_get(file, END_KEY);
    return json_is_array(value) ? json_array_size(value) : value && !json_is_null(value);
}

static void add_end_tokens(int32_t *tokens, int32_t *count, mr_config file, int32_t vocabulary)
{
    const json_t *value = mr_config_get(file, END_KEY);
    if (json_array_size(value) > MAX_END_TOKENS)
        mr_config_reject(file, END_KEY, "a list of at most 1024 ids");
    for (size_t i = 0; i < count_end_tokens(file.values) && file.fault->status == MR_OK; i++) {
        const json_t *item = json_is_array(value) ? json_array_get(value, i) : value;
        if (!json_is_integer(item)) mr_config_reject(file, END_KEY, "a token id or a list of them");
        json_int_t id = json_integer_value(item);
        bool wanted = id >= 0 && id < vocabulary; /* no other can be generated */
        for (int32_t j = 0; j < *count; j++) wanted &= tokens[j] != id;
        if (wanted) tokens[(*count)++] = (int32_t)id;
    }
}

static float read_share(mr_config file, const char *key)
{
    double share = mr_config_number(file, key, 0);
    if (share > 1) mr_config_reject(file, key, "from 0 to 1");
    return (float)share;
}

static void read_sampling(mr_generation *generation, mr_config file)
{
    /* As in transformers, a temperature counts only beside do_sample. */
    if (mr_config_flag(file, "do_sample", false))
        generation->temperature = (float)mr_config_number(file, "temperature", 1);
    int32_t top_k = mr_config_integer(file, "top_k", 0, -1, INT32_MAX);
    generation->top_k = top_k > 0 ? top_k : 0;
    generation->top_p = read_share(file, "top_p");
    generation->min_p = read_share(file, "min_p");
    generation->repetition_penalty = (float)mr_config_number(file, "repetition_penalty", 0);
}

mr_status mr_generation_read(mr_generation *generation, const char *folder, const json_t *config,
                             int32_t vocabulary, mr_arena *arena, mr_error *err)
{
    json_t *own;
    *generation = (mr_generation){0};
    MR_TRY(mr_json_load_optional(&own, folder, "generation_config.json", err));
    const json_t *text = json_object_get(config, "text_config");
    size_t most = count_end_tokens(config) + count_end_tokens(text) + count_end_tokens(own);
    int32_t *tokens = mr_arena_alloc(arena, most, sizeof *tokens);
    if (!tokens) {
        json_decref(own);
        return mr_fail_memory(err);
    }

    mr_error fault = {0};
    mr_generation read = {.end_tokens = tokens};
    add_end_tokens(tokens, &read.n_end_tokens, (mr_config){config, &fault}, vocabulary);
    add_end_tokens(tokens, &read.n_end_tokens, (mr_config){text, &fault}, vocabulary);
    const char *file = own && fault.status == MR_OK ? "generation_config.json" : "config.json";
    add_end_tokens(tokens, &read.n_end_tokens, (mr_config){own, &fault}, vocabulary);
    read_sampling(&read, (mr_config){own ? own : config, &fault});
    json_decref(own);
    if (fault.status != MR_OK) return mr_fail(err, fault.status, "%s: %s", file, fault.message);
    *generation = read;
    return MR_OK;
}
