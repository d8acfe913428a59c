#include "server/request/sampling.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "server/request/unsupported.h"

enum { MAX_STOPS = 64, MAX_STOP_BYTES = 4096, MAX_BIAS = 100, MAX_SALT_BYTES = 1024 };
enum { NO_LIMIT = -1 };
enum { DEFAULT_RAW_TOKENS = 16 }; /* OpenAI's */

/* A count beyond any context or vocabulary is clamped, which does not change its meaning. */
static int32_t read_count(api_fields fields, const char *name, int32_t fallback, int32_t least)
{
    int64_t count = api_get_int(fields, name, fallback, least, INT64_MAX);
    return MR_MIN(count, 1 << 30);
}

/* llama.cpp's -1 is no limit. */
static int32_t read_limit(api_fields fields, const char *name, int32_t fallback, int32_t least)
{
    const json_t *value = api_get(fields, name);
    return json_number_value(value) == NO_LIMIT ? NO_LIMIT
                                                : read_count(fields, name, fallback, least);
}

static void read_max_tokens(mr_request_options *options, api_fields fields, api_prompt_kind kind,
                            int32_t cap)
{
    int32_t least = kind == API_RAW_PROMPT ? 0 : 1;
    int32_t limit = read_limit(fields, "max_tokens",
                               kind == API_RAW_PROMPT ? DEFAULT_RAW_TOKENS : NO_LIMIT, least);
    limit = read_limit(fields, "max_completion_tokens", limit, least);
    options->prompt_only = limit == 0;
    options->max_tokens = limit == NO_LIMIT || (cap && limit > cap) ? cap : limit;
}

static uint64_t read_seed(api_generation *gen, api_fields fields)
{
    const api_defaults *defaults = &gen->server->options.defaults;
    if (defaults->seeded && !api_get(fields, "seed"))
        return mr_mix(mr_mix(defaults->seed) + gen->number);
    return api_get_int(fields, "seed", gen->random, INT64_MIN, INT64_MAX);
}

static void read_stop_tokens(api_sampling *out, api_fields fields, int32_t vocabulary)
{
    const char *name = "stop_token_ids";
    const json_t *list = api_get(fields, name);
    if (json_array_size(list) > MR_MAX_STOP_TOKENS)
        http_fail(fields.error, 400, name, "%s may hold at most %d ids", name, MR_MAX_STOP_TOKENS);
    if (!list || fields.error->status) return;
    size_t count;
    out->options.stop_tokens = out->stop_tokens = api_token_ids(&count, list, name, fields.error);
    out->options.n_stop_tokens = out->stop_tokens ? count : 0;
    for (size_t i = 0; i < out->options.n_stop_tokens; i++)
        if (out->stop_tokens[i] >= vocabulary)
            http_fail(fields.error, 400, name, "%s has %d, which is not a token id below %d", name,
                      out->stop_tokens[i], vocabulary);
}

static void read_stops(api_generation *gen, mr_request_options *options, api_fields fields)
{
    const json_t *stop = gen->stop_field = json_incref(api_get(fields, "stop"));
    size_t count = json_is_array(stop) ? json_array_size(stop) : stop != NULL;
    if (count > MAX_STOPS)
        http_fail(fields.error, 400, "stop", "stop may hold at most %d strings", MAX_STOPS);
    const char **strings = gen->stop = mr_alloc(options->n_stop + MAX_STOPS, sizeof *strings);
    if (!strings) {
        http_fail_memory(fields.error);
        return;
    }
    if (options->ids_only) options->n_stop = 0; /* there is no text to match the model's against */
    for (size_t i = 0; i < options->n_stop; i++) strings[i] = options->stop[i];
    for (size_t i = 0; i < count && !fields.error->status; i++) {
        const json_t *item = json_is_array(stop) ? json_array_get(stop, i) : stop;
        const char *text = json_string_value(item);
        if (!text || strlen(text) != json_string_length(item) || strlen(text) > MAX_STOP_BYTES)
            http_fail(fields.error, 400, "stop",
                      "stop must be a string or an array of strings, each of at most %d bytes and "
                      "without U+0000",
                      MAX_STOP_BYTES);
        else if (*text)
            strings[options->n_stop++] = text;
    }
    options->stop = strings;
}

static void read_bias(api_sampling *out, api_fields fields, int32_t vocabulary)
{
    json_t *object = api_get_object(fields, "logit_bias").object, *value;
    size_t n_default = out->options.n_logit_bias;
    out->bias = mr_alloc(n_default + json_object_size(object), sizeof *out->bias);
    if (!out->bias) {
        http_fail_memory(fields.error);
        return;
    }
    for (size_t i = 0; i < n_default; i++) out->bias[i] = out->options.logit_bias[i];
    out->options.logit_bias = out->bias;
    const char *key;
    json_object_foreach(object, key, value)
    {
        char *end;
        long token = strtol(key, &end, 10);
        if (!isdigit((uint8_t)*key) || *end || token >= vocabulary)
            http_fail(fields.error, 400, "logit_bias",
                      "logit_bias has the key \"%.40s\", which is not a token id below %d", key,
                      vocabulary);
        else if (!json_is_number(value) || fabs(json_number_value(value)) > MAX_BIAS)
            http_fail(fields.error, 400, "logit_bias",
                      "the logit_bias of token %ld must be a number from -%d to %d", token,
                      MAX_BIAS, MAX_BIAS);
        else
            out->bias[out->options.n_logit_bias++] =
                (mr_token_value){token, json_number_value(value)};
    }
}

static void read_filters(mr_request_options *options, api_fields fields)
{
    options->temperature = api_get_number(fields, "temperature", options->temperature, 0, 2);
    int32_t top_k = read_count(fields, "top_k", options->top_k, -1);
    options->top_k = MR_MAX(top_k, 0);
    options->top_p = api_get_number(fields, "top_p", options->top_p ? options->top_p : 1, 0, 1);
    if (!options->top_p) options->top_k = 1; /* greedy; to the engine, a top_p of 0 means none */
    options->min_p = api_get_number(fields, "min_p", options->min_p, 0, 1);
    options->repetition_penalty =
        api_get_number(fields, "repetition_penalty", options->repetition_penalty, 0.01, 100);
    options->presence_penalty =
        api_get_number(fields, "presence_penalty", options->presence_penalty, -2, 2);
    options->frequency_penalty =
        api_get_number(fields, "frequency_penalty", options->frequency_penalty, -2, 2);
    if (options->presence_penalty || options->frequency_penalty ||
        (options->repetition_penalty && options->repetition_penalty != 1))
        api_refuse_penalty_fields(fields);
}

static void read_salt(api_sampling *out, const api_generation *gen, api_fields fields)
{
    const char *salt = api_get_string(fields, "cache_salt");
    if (salt && (!*salt || strlen(salt) > MAX_SALT_BYTES))
        http_fail(fields.error, 400, "cache_salt", "cache_salt must have from 1 to %d bytes",
                  MAX_SALT_BYTES);
    snprintf(out->unique_salt, sizeof out->unique_salt, "%016" PRIx64, gen->random);
    out->options.cache_salt = api_get_bool(fields, "cache_prompt", true) ? salt : out->unique_salt;
}

void api_sampling_read(api_sampling *out, api_generation *gen, api_fields fields,
                       api_prompt_kind kind)
{
    const api_server *server = gen->server;
    *out = (api_sampling){.options.size = sizeof out->options};
    mr_request_options *options = &out->options;
    mr_model_default_sampling(options, server->model);

    out->n = api_get_int(fields, "n", 1, 1, API_MAX_CHOICES);
    options->seed = read_seed(gen, fields);
    options->min_tokens = read_count(fields, "min_tokens", 0, 0);
    options->ignore_eos = api_get_bool(fields, "ignore_eos", false);
    options->ids_only = !server->has_tokenizer;
    read_max_tokens(options, fields, kind, server->options.defaults.max_tokens);
    read_filters(options, fields);
    read_stop_tokens(out, fields, server->vocabulary);
    read_stops(gen, options, fields);
    read_salt(out, gen, fields);
    read_bias(out, fields, server->vocabulary);
    gen->stream = api_get_bool(fields, "stream", false);
}

void api_sampling_release(api_sampling *sampling)
{
    mr_free(sampling->bias);
    mr_free(sampling->stop_tokens);
}
