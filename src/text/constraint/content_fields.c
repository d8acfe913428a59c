/* Reads an mr_content from the fields of a chat. */
#include "base/json.h"
#include "text/constraint/content.h"

static bool is(const json_t *value, const char *text)
{
    return mr_slice_is(mr_json_slice(value), text);
}

static mr_status keep(mr_content *out, mr_content_kind kind, json_t *source, mr_error *err)
{
    out->kind = kind;
    out->source = source;
    return source ? MR_OK : mr_fail_memory(err);
}

static json_t *any_object(void)
{
    return json_pack("{ss}", "type", "object");
}

static mr_status read_format(mr_content *out, json_t *format, mr_error *err)
{
    const json_t *type = mr_json_field(format, "type"),
                 *details = mr_json_field(format, "json_schema");
    if (!format || is(type, "text")) return MR_OK;
    if (is(type, "structural_tag"))
        return keep(out, MR_CONTENT_STRUCTURAL_TAG, json_incref(format), err);
    if (!is(type, "json_object") && !is(type, "json_schema"))
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "\"response_format\" must have the \"type\" text, json_object, json_schema "
                       "or structural_tag");
    if (is(type, "json_schema") && !json_is_object(details))
        return mr_fail(
            err, MR_ERR_ARGUMENT,
            "\"response_format\" lacks \"json_schema\", the object that holds the \"schema\"");
    json_t *schema = mr_json_field(is(type, "json_schema") ? details : format, "schema");
    return keep(out, MR_CONTENT_JSON, schema ? json_incref(schema) : any_object(), err);
}

static bool is_choice(const json_t *value)
{
    size_t count = 0;
    while (json_is_string(json_array_get(value, count))) count++;
    return count && count == json_array_size(value);
}

static bool is_text(const json_t *value)
{
    return json_is_string(value);
}

static bool is_document(const json_t *value)
{
    return json_is_object(value) || json_is_string(value);
}

static bool is_true(const json_t *value)
{
    return json_is_true(value);
}

typedef struct constraint_field {
    const char *name;
    mr_content_kind kind;
    bool (*fits)(const json_t *value);
    const char *expected;
} constraint_field;

static const constraint_field CONSTRAINTS[] = {
    {"json", MR_CONTENT_JSON, is_document, "a JSON Schema, as an object or as text"},
    {"json_object", MR_CONTENT_JSON, is_true, "true"},
    {"regex", MR_CONTENT_REGEX, is_text, "a string"},
    {"choice", MR_CONTENT_CHOICE, is_choice, "an array of one or more strings"},
    {"grammar", MR_CONTENT_GRAMMAR, is_text, "a string of GBNF"},
    {"structural_tag", MR_CONTENT_STRUCTURAL_TAG, is_document, "an object, or its JSON text"},
};

static mr_status read_constraint(mr_content *out, const constraint_field *field, json_t *value,
                                 mr_error *err)
{
    if (!field->fits(value))
        return mr_fail(err, MR_ERR_ARGUMENT, "\"structured_outputs.%s\" must be %s", field->name,
                       field->expected);
    json_t *source;
    if (field->fits == is_document && json_is_string(value))
        MR_TRY(mr_json_decode(&source, json_string_value(value), json_string_length(value),
                              "\"structured_outputs\" has text that", JSON_DECODE_ANY, err));
    else
        source = json_is_true(value) ? any_object() : json_incref(value);
    return keep(out, field->kind, source, err);
}

static mr_status read_option(mr_content *out, const char *name, const json_t *value, mr_error *err)
{
    if (!strcmp(name, "disable_any_whitespace") && json_is_true(value))
        out->is_compact = true;
    else if (strcmp(name, "disable_fallback") != 0) /* there is no other back end to fall to */
        return mr_fail(err, MR_ERR_UNSUPPORTED, "\"structured_outputs.%.100s\" is not supported",
                       name);
    return MR_OK;
}

/* Clients send the members that they leave unset as null or false. */
static mr_status read_structured(mr_content *out, json_t *structured, mr_error *err)
{
    const char *name;
    json_t *value;
    int n_constraints = 0;
    json_object_foreach(structured, name, value)
    {
        const constraint_field *field = NULL;
        for (size_t i = 0; i < MR_COUNT(CONSTRAINTS); i++)
            if (!strcmp(name, CONSTRAINTS[i].name)) field = &CONSTRAINTS[i];
        if (json_is_null(value) || (json_is_false(value) && (!field || field->fits == is_true)))
            continue;
        if (!field)
            MR_TRY(read_option(out, name, value, err));
        else if (!n_constraints++)
            MR_TRY(read_constraint(out, field, value, err));
    }
    if (n_constraints == 1) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "\"structured_outputs\" must be an object with exactly one of json, "
                   "json_object, regex, choice, grammar and structural_tag");
}

mr_status mr_content_read(mr_content *out, const json_t *chat, mr_error *err)
{
    json_t *structured = mr_json_field(chat, "structured_outputs");
    *out = (mr_content){.field = structured ? "structured_outputs" : "response_format"};
    MR_TRY(read_format(out, mr_json_field(chat, "response_format"), err));
    if (!structured) return MR_OK;
    if (!out->source) return read_structured(out, structured, err);
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "\"structured_outputs\" and \"response_format\" both constrain the reply; "
                   "give one");
}
