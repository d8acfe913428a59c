#include "text/reply/calls.h"

#include "text/reply/arguments.h"

static void add_terminated(mr_buffer *calls, mr_slice text)
{
    mr_slice_append(calls, text);
    mr_buffer_append_byte(calls, '\0');
}

/* ---- {"name": ..., "arguments": ...} --------------------------------------------------------- */

/* Some models write the arguments as OpenAI's wire form has them, in a string. */
static bool add_object_arguments(mr_buffer *calls, mr_slice text)
{
    if (!text.length || mr_slice_is(text, "null")) text = mr_slice_of("{}");
    json_t *string = text.data[0] == '"' ? mr_decode_json(calls, text) : NULL;
    if (string) text = mr_slice_trim(mr_json_slice(string));
    mr_cursor inside = {.at = text.data, .end = text.data + text.length};
    bool valid = mr_read_json_arguments(calls, &inside) && inside.at == inside.end;
    mr_buffer_append_byte(calls, '\0');
    json_decref(string);
    return valid;
}

static bool read_object(mr_call_reader *reader, mr_cursor *in, bool bare)
{
    mr_slice name = {"", 0}, arguments = {"", 0}, ignored;
    if (!cursor_expect(in, "{")) return false;
    do {
        mr_slice key, *value = &ignored;
        if (!mr_read_json(&key, &reader->calls, in) || !cursor_expect(in, ":")) return false;
        if (mr_slice_is(key, "\"name\""))
            value = &name;
        else if (mr_slice_is(key, "\"arguments\"") || mr_slice_is(key, "\"parameters\""))
            value = &arguments;
        else if (!mr_slice_is(key, "\"id\"") && !mr_slice_is(key, "\"type\""))
            return false; /* dropping an unknown key would lose text */
        if (!mr_read_json(value, &reader->calls, in)) return false;
    } while (cursor_expect(in, ","));
    if (!cursor_take(in, "}")) return false;

    json_t *decoded = mr_decode_json(&reader->calls, name);
    name = mr_json_slice(decoded);
    bool valid = name.length && !memchr(name.data, 0, name.length) &&
                 (!bare || (arguments.length && mr_tools_find(reader->tools, name)));
    if (valid) add_terminated(&reader->calls, name);
    json_decref(decoded);
    return valid && add_object_arguments(&reader->calls, arguments);
}

static bool read_objects(mr_call_reader *reader, mr_cursor *in, bool bare)
{
    if (!cursor_expect(in, "[")) return read_object(reader, in, bare);
    do {
        if (!read_object(reader, in, bare)) return false;
    } while (cursor_expect(in, ","));
    return cursor_take(in, "]");
}

/* ---- A name, then arguments ------------------------------------------------------------------ */

static bool read_named(mr_call_reader *reader, mr_cursor *in)
{
    const mr_call_syntax *syntax = reader->syntax;
    if (!cursor_expect(in, syntax->name_open)) return false;
    cursor_skip_space(in);
    mr_slice name = mr_slice_trim(cursor_take_word(in, "<>[{\"`"));
    if (cursor_take(in, syntax->id_open)) cursor_take_word(in, "[");
    if (!name.length || !cursor_expect(in, syntax->name_close)) return false;
    add_terminated(&reader->calls, name);

    const json_t *schema = json_object_get(mr_tools_find(reader->tools, name), "parameters");
    bool valid = syntax->style == MR_CALL_TAGS
                     ? mr_read_tagged_arguments(&reader->calls, in, syntax, schema)
                 : syntax->style == MR_CALL_GEMMA ? mr_read_gemma_arguments(&reader->calls, in)
                                                  : mr_read_json_arguments(&reader->calls, in);
    mr_buffer_append_byte(&reader->calls, '\0');
    return valid && cursor_expect(in, syntax->arguments_close);
}

bool mr_read_calls(mr_call_reader *reader, mr_cursor *in, bool bare)
{
    const mr_call_syntax *syntax = reader->syntax;
    mr_buffer_truncate(&reader->calls, 0);
    if (!(syntax->style == MR_CALL_OBJECT ? read_objects(reader, in, bare)
                                          : read_named(reader, in)))
        return false;
    if (cursor_expect(in, syntax->close)) return true;
    /* A reply that ends after the arguments, before or inside `close`, still counts as a call. */
    if (!cursor_ends_within(in, mr_slice_of(syntax->close))) return false;
    in->at = in->end;
    return true;
}

/* ---- Harmony --------------------------------------------------------------------------------- */

bool mr_read_harmony_header(mr_harmony_header *header, mr_cursor *in)
{
    *header = (mr_harmony_header){0};
    if (cursor_expect(in, "<|start|>")) cursor_take(in, "assistant");
    for (bool has_channel = false; !cursor_expect(in, "<|message|>");) {
        if (cursor_take(in, "to=")) {
            header->recipient = cursor_take_word(in, " <");
        } else if (cursor_take(in, "<|channel|>")) {
            has_channel = true;
            header->is_reasoning = cursor_take(in, "analysis");
            if (!header->is_reasoning && !cursor_take(in, "commentary") &&
                !cursor_take(in, "final"))
                return false;
        } else if (cursor_take(in, "<|constrain|>")) {
            cursor_take_word(in, "<");
        } else if (!has_channel || !(cursor_take(in, "json") || cursor_take(in, "code"))) {
            return false;
        }
    }
    return true;
}

bool mr_read_harmony_call(mr_call_reader *reader, mr_cursor *in, mr_slice recipient)
{
    mr_cursor name = {.at = recipient.data, .end = recipient.data + recipient.length};
    if (!cursor_take(&name, "functions.") && !mr_tools_find(reader->tools, recipient)) return false;
    mr_buffer_truncate(&reader->calls, 0);
    add_terminated(&reader->calls, (mr_slice){name.at, name.end - name.at});
    bool valid = name.at < name.end && mr_read_json_arguments(&reader->calls, in);
    mr_buffer_append_byte(&reader->calls, '\0');
    return valid;
}
