#include "text/reply/malformed.h"

#include "base/json.h"

static const char VOID_VALUE[] = ": {\"malformed\": true}, ";

/* The offset after the string that opens at `at`. It is beyond the text if the string is open. */
static size_t skip_string(mr_slice json, size_t at)
{
    for (at++; at < json.length && json.data[at] != '"'; at++) at += json.data[at] == '\\';
    return at + 1;
}

/* Finds the members that void the keys of `json`, and the closing marks that it lacks, outermost
 * first. */
static void survey(mr_buffer *voided, mr_buffer *closers, mr_slice json)
{
    bool key_is_next = true;
    for (size_t at = 0, next; at < json.length; at = next) {
        char byte = json.data[at];
        next = byte == '"' ? skip_string(json, at) : at + 1;
        if (next > json.length) {
            mr_buffer_append_byte(closers, '"');
        } else if (byte == '"' && key_is_next) {
            mr_slice_append(voided, mr_slice_part(json, at, next));
            mr_buffer_append_string(voided, VOID_VALUE);
            key_is_next = false;
        } else if (byte == '{' || byte == '[') {
            mr_buffer_append_string(closers, byte == '{' ? "}" : "]");
        } else if ((byte == '}' || byte == ']') && closers->length) {
            mr_buffer_truncate(closers, closers->length - 1);
        } else if (byte == ',') {
            key_is_next = closers->length == 1;
        }
    }
}

static void void_declared(mr_buffer *voided, const json_t *parameters)
{
    json_t *properties = json_object_get(parameters, "properties");
    for (void *at = json_object_iter(properties); at; at = json_object_iter_next(properties, at)) {
        mr_json_append_string(voided, json_object_iter_key(at), json_object_iter_key_len(at));
        mr_buffer_append_string(voided, VOID_VALUE);
    }
}

void mr_end_malformed(mr_buffer *json, const json_t *parameters, mr_slice written)
{
    mr_buffer voided = {0}, closers = {0};
    survey(&voided, &closers, mr_slice_buffer(json));
    for (size_t i = closers.length; i > 1; i--) mr_buffer_append_byte(json, closers.data[i - 1]);
    if (voided.length)
        mr_buffer_append_string(json, ", ");
    else
        void_declared(&voided, parameters);
    mr_slice_append(json, mr_slice_buffer(&voided));
    mr_buffer_append_string(json, "\"malformed_arguments\": ");
    mr_json_append_string(json, written.data, written.length);
    mr_buffer_append_byte(json, '}');
    json->failed |= voided.failed || closers.failed;
    mr_buffer_release(&voided);
    mr_buffer_release(&closers);
}
