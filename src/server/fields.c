#include "server/fields.h"

#include <math.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"

json_t *api_parse_body(const mr_buffer *body, api_problem *problem)
{
    json_t *value;
    mr_error err;
    mr_status status =
        mr_json_decode(&value, body->data, body->length, "the body", JSON_DECODE_ANY, &err);
    if (json_is_object(value)) return value;
    if (api_check(problem, status, NULL, &err))
        api_fail(problem, 400, NULL, "the body must be a JSON object");
    json_decref(value);
    return NULL;
}

json_t *api_field(api_fields fields, const char *name)
{
    return mr_json_field(fields.object, name);
}

bool api_flag(api_fields fields, const char *name, bool fallback)
{
    json_t *value = api_field(fields, name);
    if (json_is_boolean(value)) return json_is_true(value);
    if (value) api_fail(fields.problem, 400, name, "%s must be true or false", name);
    return fallback;
}

double api_real(api_fields fields, const char *name, double fallback, double least, double most)
{
    json_t *value = api_field(fields, name);
    double number = json_number_value(value);
    if (json_is_number(value) && number >= least && number <= most) return number;
    if (value)
        api_fail(fields.problem, 400, name, "%s must be a number from %g to %g", name, least, most);
    return fallback;
}

int64_t api_integer(api_fields fields, const char *name, int64_t fallback, int64_t least,
                    int64_t most)
{
    json_t *value = api_field(fields, name);
    double real = json_real_value(value);
    bool whole = json_is_real(value) && real == floor(real) && fabs(real) <= 0x1p53; /* as 16.0 */
    int64_t number = whole ? (int64_t)real : json_integer_value(value);
    if ((whole || json_is_integer(value)) && number >= least && number <= most) return number;
    if (value && most == INT64_MAX && least == INT64_MIN)
        api_fail(fields.problem, 400, name, "%s must be an integer", name);
    else if (value && most == INT64_MAX)
        api_fail(fields.problem, 400, name, "%s must be an integer of at least %lld", name,
                 (long long)least);
    else if (value)
        api_fail(fields.problem, 400, name, "%s must be an integer from %lld to %lld", name,
                 (long long)least, (long long)most);
    return fallback;
}

api_fields api_object(api_fields fields, const char *name)
{
    json_t *value = api_field(fields, name);
    if (value && !json_is_object(value))
        api_fail(fields.problem, 400, name, "%s must be an object", name);
    return (api_fields){json_is_object(value) ? value : NULL, fields.problem};
}

int32_t *api_token_ids(size_t *count, const json_t *array, const char *name, api_problem *problem)
{
    *count = json_array_size(array);
    int32_t *ids = mr_alloc(*count, sizeof *ids);
    if (!ids) api_fail_memory(problem);
    if (!json_is_array(array))
        api_fail(problem, 400, name, "%s must be an array of token ids", name);
    for (size_t i = 0; ids && i < *count && !problem->status; i++) {
        const json_t *id = json_array_get(array, i);
        ids[i] = json_integer_value(id);
        if (!json_is_integer(id) || ids[i] < 0 || ids[i] != json_integer_value(id))
            api_fail(problem, 400, name, "item %zu of %s is not a token id", i, name);
    }
    if (!problem->status) return ids;
    mr_free(ids);
    return NULL;
}

/* Each with the value, if any, at which it asks for nothing. */
static const struct {
    const char *name, *neutral;
} UNSUPPORTED[] = {
    /* OpenAI */
    {"audio", NULL},
    {"best_of", "1"},
    {"function_call", "\"none\""},
    {"functions", "[]"},
    {"modalities", "[\"text\"]"},
    {"reasoning", NULL},
    {"suffix", "\"\""},
    {"verbosity", "\"medium\""},
    {"web_search_options", NULL},
    /* vLLM and SGLang */
    {"allowed_token_ids", NULL},
    {"bad_words", "[]"},
    {"cache_salt", NULL},
    {"chat_template", NULL},
    {"continue_final_message", "false"},
    {"documents", "[]"},
    {"ebnf", NULL},
    {"guided_choice", NULL},
    {"guided_grammar", NULL},
    {"guided_json", NULL},
    {"guided_regex", NULL},
    {"include_stop_str_in_output", "false"},
    {"length_penalty", "1"},
    {"logits_processors", "[]"},
    {"lora_path", NULL},
    {"prompt_embeds", NULL},
    {"prompt_logprobs", NULL},
    {"regex", NULL},
    {"stop_token_ids", "[]"},
    {"structural_tag", NULL},
    {"structured_outputs", NULL},
    {"truncate_prompt_tokens", NULL},
    {"use_beam_search", "false"},
    /* llama.cpp */
    {"dry_multiplier", "0"},
    {"dynatemp_range", "0"},
    {"grammar", "\"\""},
    {"json_schema", NULL},
    {"mirostat", "0"},
    {"n_predict", "-1"},
    {"repeat_penalty", "1"},
    {"tfs_z", "1"},
    {"top_a", "0"},
    {"top_n_sigma", "-1"},
    {"typical_p", "1"},
    {"xtc_probability", "0"},
};

void api_refuse_unsupported(api_fields fields)
{
    for (size_t i = 0; i < MR_COUNT(UNSUPPORTED); i++) {
        const char *name = UNSUPPORTED[i].name;
        json_t *value = api_field(fields, name);
        if (!value) continue;
        json_t *neutral = NULL;
        if (UNSUPPORTED[i].neutral &&
            mr_json_argument(&neutral, UNSUPPORTED[i].neutral, name, NULL))
            api_fail_memory(fields.problem);
        bool harmless = json_is_number(value) && json_is_number(neutral)
                            ? json_number_value(value) == json_number_value(neutral)
                            : json_equal(value, neutral);
        json_decref(neutral);
        if (!harmless) api_fail(fields.problem, 400, name, "%s is not supported", name);
    }
}
