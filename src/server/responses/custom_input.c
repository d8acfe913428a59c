#include "server/responses/custom_input.h"

#include <string.h>

#include "base/json_reader.h"
#include "server/responses/tools.h"

/* A space stands for any amount of white space. */
static const char OPENING[] = " { \"" RESPONSES_CUSTOM_PARAMETER "\" : \"";

enum { LONGEST_ESCAPE = 12 }; /* a surrogate pair */

/* Returns whether the whole opening has been read. A byte that does not match is never passed. */
static bool read_opening(responses_custom_input *input)
{
    while (OPENING[input->matched] && input->used < input->arguments.length) {
        char expected = OPENING[input->matched], byte = input->arguments.data[input->used];
        bool is_space = byte && strchr(" \t\r\n", byte);
        if (expected != ' ' && byte != expected) break;
        input->used += expected != ' ' || is_space;
        input->matched += expected != ' ' || !is_space;
    }
    return !OPENING[input->matched];
}

/* Unless this is the `last` call, it waits at an escape that more bytes could complete. A backslash
 * that begins no escape stays as it is. */
static void read_string(mr_buffer *text, responses_custom_input *input, bool last)
{
    while (!input->closed && input->used < input->arguments.length) {
        const char *at = input->arguments.data + input->used;
        size_t left = input->arguments.length - input->used;
        size_t escape = *at == '\\' ? mr_json_unescape(text, at, left) : 0;
        if (*at == '\\' && !escape && left < LONGEST_ESCAPE && !last) return;
        input->closed = *at == '"';
        if (!escape && !input->closed) mr_buffer_append_byte(text, *at);
        input->used += escape ? escape : 1;
    }
}

/* The text is "input", or the only argument under any name. If it is neither, the tool gets the
 * arguments as they are, and can tell the model what is wrong. */
static void read_whole(mr_buffer *text, const mr_buffer *arguments)
{
    json_t *object;
    if (mr_json_decode(&object, arguments->data, arguments->length, "", 0, NULL) == MR_ERR_MEMORY)
        text->failed = true;
    const json_t *value = json_object_size(object) == 1
                              ? json_object_iter_value(json_object_iter(object))
                              : json_object_get(object, RESPONSES_CUSTOM_PARAMETER);
    if (json_is_string(value))
        mr_buffer_append(text, json_string_value(value), json_string_length(value));
    else
        mr_buffer_append(text, arguments->data, arguments->length);
    json_decref(object);
}

void responses_custom_input_feed(mr_buffer *text, responses_custom_input *input,
                                 const char *arguments, size_t length)
{
    mr_buffer_append(&input->arguments, arguments, length);
    text->failed |= input->arguments.failed;
    if (read_opening(input)) read_string(text, input, false);
}

void responses_custom_input_finish(mr_buffer *text, responses_custom_input *input, bool is_cut)
{
    if (read_opening(input))
        read_string(text, input, !is_cut);
    else if (input->used < input->arguments.length) /* they were not cut inside the opening */
        read_whole(text, &input->arguments);
    mr_buffer_release(&input->arguments);
    *input = (responses_custom_input){0};
}
