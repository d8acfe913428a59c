#include "server/request/aliases.h"

#include <stdio.h>

#include "base/memory.h"

#define STRUCTURED "structured_outputs"

/* A key names a member of the field, which is then an object. */
typedef struct alias {
    const char *name, *key;
    const char *field, *field_key;
} alias;

static const alias ALIASES[] = {
    /* vLLM */
    {"guided_json", NULL, STRUCTURED, "json"},
    {"guided_regex", NULL, STRUCTURED, "regex"},
    {"guided_choice", NULL, STRUCTURED, "choice"},
    {"guided_grammar", NULL, STRUCTURED, "grammar"},
    {"structural_tag", NULL, STRUCTURED, "structural_tag"},
    /* SGLang */
    {"regex", NULL, STRUCTURED, "regex"},
    {"ebnf", NULL, STRUCTURED, "grammar"},
    /* llama.cpp */
    {"grammar", NULL, STRUCTURED, "grammar"},
    {"json_schema", NULL, STRUCTURED, "json"},
    {"repeat_penalty", .field = "repetition_penalty"},
    /* OpenRouter */
    {"reasoning", "effort", .field = "reasoning_effort"},
    {"reasoning", "enabled", .field = "enable_thinking"},
    {"reasoning", "max_tokens", .field = "thinking_token_budget"},
    {0},
};

bool api_same_value(const json_t *a, const json_t *b)
{
    if (json_is_number(a) && json_is_number(b)) return json_number_value(a) == json_number_value(b);
    return json_equal(a, b);
}

/* NULL if it is not given. To llama.cpp, an empty grammar is none. */
static json_t *value_of(api_fields fields, const alias *known)
{
    json_t *value = api_get(fields, known->name);
    if (known->key) return mr_json_field(value, known->key);
    bool empty = json_is_string(value) && !json_string_length(value);
    return empty && !strcmp(known->name, "grammar") ? NULL : value;
}

/* The first alias in the request that stands for the field which `text` begins with, or NULL. */
static const alias *find_given(api_fields fields, const char *text)
{
    for (const alias *known = ALIASES; known->name; known++)
        if (!strncmp(text, known->field, strlen(known->field)) && value_of(fields, known))
            return known;
    return NULL;
}

static void resolve(api_fields fields, const alias *known, json_t *value)
{
    const json_t *present = api_get(fields, known->field);
    json_t *resolved =
        known->field_key ? json_pack("{sO}", known->field_key, value) : json_incref(value);
    if (resolved && present && !api_same_value(present, resolved)) {
        const alias *first = find_given(fields, known->field);
        http_fail(fields.error, 400, known->name, "%s conflicts with %s; give only one of them",
                  known->name, first && first != known ? first->name : known->field);
    }
    if (json_object_set_new(fields.object, known->field, resolved)) http_fail_memory(fields.error);
}

/* The members of OpenRouter's "reasoning" that are no plain aliases. */
static void resolve_reasoning(api_fields fields)
{
    api_fields reasoning = api_get_object(fields, "reasoning");
    const char *key;
    json_t *value;
    json_object_foreach(reasoning.object, key, value)
    {
        bool known = json_is_null(value) || !strcmp(key, "summary"); /* we write no summaries */
        for (const alias *row = ALIASES; row->name; row++)
            known |= row->key && !strcmp(key, row->key);
        if (!strcmp(key, "exclude") && json_is_boolean(value))
            resolve(fields, &(alias){"reasoning", .field = "include_reasoning"},
                    json_boolean(json_is_false(value)));
        else if (!known)
            http_fail(fields.error, 400, "reasoning", "reasoning.%.40s is not supported", key);
    }
}

void api_resolve_aliases(api_fields fields)
{
    resolve_reasoning(fields);
    for (const alias *known = ALIASES; known->name && !fields.error->status; known++)
        if (value_of(fields, known)) resolve(fields, known, value_of(fields, known));
}

void api_blame_alias(api_fields fields)
{
    http_error *error = fields.error;
    if (error->status != 400) return;
    const alias *given = find_given(fields, error->message + (*error->message == '"'));
    if (!given && error->param) given = find_given(fields, error->param);
    if (!given) return;
    const http_error old = *error;
    error->param = given->name;
    snprintf(error->message, sizeof error->message, "%s: %.1000s", given->name, old.message);
}
