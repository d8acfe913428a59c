#include "text/reply/arguments.h"

void mr_arguments_clear(mr_arguments *arguments)
{
    arguments->is_object = false;
    mr_buffer_truncate(&arguments->json, 0);
}

void mr_arguments_release(mr_arguments *arguments)
{
    mr_buffer_release(&arguments->json);
    mr_converter_release(&arguments->converter);
    mr_tags_release(&arguments->tags);
}

void mr_arguments_begin(mr_arguments *arguments, mr_arguments_form form, const json_t *parameters)
{
    bool is_gemma = arguments->syntax->style == MR_CALL_GEMMA;
    arguments->form = form;
    arguments->is_object = form != MR_ARGUMENTS_STRING;
    if (form == MR_ARGUMENTS_NONE)
        mr_buffer_append_byte(&arguments->json, '{');
    else if (form == MR_ARGUMENTS_TAGS)
        mr_tags_begin(&arguments->json, &arguments->tags, arguments->syntax, parameters);
    else if (form == MR_ARGUMENTS_KEYWORDS)
        mr_converter_begin(&arguments->converter, MR_NOTATION_KEYWORDS);
    else
        mr_converter_begin(&arguments->converter, is_gemma ? MR_NOTATION_GEMMA : MR_NOTATION_JSON);
}

/* Replaces a JSON string with the object in it. */
static bool unquote(mr_buffer *json)
{
    json_t *string = mr_decode_json(json, mr_slice_buffer(json));
    mr_slice text = mr_slice_trim(mr_json_slice(string));
    mr_buffer_truncate(json, 0);
    if (!text.length) text = mr_slice_of("{}");
    bool is_object = string && *text.data == '{' && mr_convert_value(json, text);
    json_decref(string);
    return is_object;
}

static mr_progress read_value(mr_arguments *arguments, mr_cursor *in)
{
    const char *start = in->at;
    mr_progress result = mr_converter_step(&arguments->json, &arguments->converter, in);
    if (result != MR_PROGRESS_FAILED || cursor_waits(in)) return result;
    in->at = start;
    bool closed = mr_sees_call_end(in, arguments->syntax) &&
                  mr_converter_close(&arguments->json, &arguments->converter);
    return closed ? MR_PROGRESS_DONE : MR_PROGRESS_FAILED;
}

mr_progress mr_arguments_step(mr_arguments *arguments, mr_cursor *in)
{
    mr_buffer *json = &arguments->json;
    mr_progress result = arguments->form == MR_ARGUMENTS_TAGS
                             ? mr_tags_step(json, &arguments->tags, in)
                             : read_value(arguments, in);
    if (result != MR_PROGRESS_DONE) return result;
    if (arguments->form == MR_ARGUMENTS_STRING) arguments->is_object = unquote(json);
    if (!arguments->is_object || json->failed) return MR_PROGRESS_FAILED;
    mr_buffer_truncate(json, json->length - 1);
    return MR_PROGRESS_DONE;
}
