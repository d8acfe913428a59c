#include "cli/run/structured.h"

#include "base/error.h"
#include "cli/input.h"

/* This and read_file() give NULL if jansson runs out of memory, and its next call then fails. */
static mr_status argument_as_string(json_t **out, const char *argument, const char *option,
                                    mr_error *err)
{
    char *text;
    size_t length;
    MR_TRY(cli_copy_text(&text, &length, argument, option, CLI_RAW, err));
    *out = json_stringn(text, length);
    mr_free(text);
    return MR_OK;
}

static mr_status read_file(json_t **out, const char *path, bool is_json, mr_error *err)
{
    char *text;
    size_t length;
    MR_TRY(cli_read_text(&text, &length, path, CLI_TIDY, err));
    mr_status status = MR_OK;
    if (is_json)
        status = mr_json_decode(out, text, length, cli_input_name(path), 0, err);
    else
        *out = json_stringn(text, length);
    mr_free(text);
    return status;
}

static mr_status add_choices(json_t *array, const cli_list *choices, mr_error *err)
{
    for (size_t i = 0; i < choices->count; i++) {
        json_t *choice;
        MR_TRY(argument_as_string(&choice, choices->items[i], "--choice", err));
        if (json_array_append_new(array, choice) != 0) return mr_fail_memory(err);
    }
    return MR_OK;
}

/* Takes over `value`, and makes it the one member of "structured_outputs". */
static mr_status set_output(json_t *fields, const char *form, json_t *value, mr_error *err)
{
    json_t *output = json_pack("{s:o}", form, value);
    return json_object_set_new(fields, "structured_outputs", output) ? mr_fail_memory(err) : MR_OK;
}

static mr_status add_fields(json_t *fields, const cli_structured *given, mr_error *err)
{
    if (given->thinking_budget >= 0 &&
        json_object_set_new(fields, "thinking_token_budget", json_integer(given->thinking_budget)))
        return mr_fail_memory(err);
    json_t *value;
    if (given->schema_path) {
        MR_TRY(read_file(&value, given->schema_path, true, err));
        return set_output(fields, "json", value, err);
    }
    if (given->grammar_path) {
        MR_TRY(read_file(&value, given->grammar_path, false, err));
        return set_output(fields, "grammar", value, err);
    }
    if (given->regex) {
        MR_TRY(argument_as_string(&value, given->regex, "--regex", err));
        return set_output(fields, "regex", value, err);
    }
    if (given->choices.count == 0) return MR_OK;
    value = json_array();
    MR_TRY(set_output(fields, "choice", value, err));
    return add_choices(value, &given->choices, err);
}

mr_status cli_structured_fields(json_t **out, const cli_structured *given, mr_error *err)
{
    json_t *fields = json_object();
    mr_status status = fields ? add_fields(fields, given, err) : mr_fail_memory(err);
    if (status != MR_OK) json_decref(fields);
    *out = status == MR_OK ? fields : NULL;
    return status;
}
