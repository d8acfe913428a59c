#include "text/reply/arguments.h"

#include "base/memory.h"

enum { MAX_SCHEMAS = 200 }; /* visited to find the type of one value */

/* ---- JSON ------------------------------------------------------------------------------------ */

json_t *mr_decode_json(mr_buffer *out, mr_slice text)
{
    json_t *value;
    out->failed |= mr_json_decode(&value, text.data, text.length, "",
                                  JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL, NULL) == MR_ERR_MEMORY;
    return value;
}

static bool is_json(mr_buffer *out, mr_slice text)
{
    json_t *value = mr_decode_json(out, text);
    json_decref(value);
    return value;
}

static bool skip_string(mr_cursor *in)
{
    for (in->at++; cursor_peek(in) >= ' '; in->at++) {
        if (cursor_take(in, "\"")) return true;
        if (cursor_take(in, "\\") && cursor_peek(in) < 0) break;
    }
    return false;
}

/* Stops at the first byte that JSON cannot hold, so a broken call does not swallow the next. */
static bool skip_brackets(mr_cursor *in)
{
    for (size_t depth = 0;;) {
        int byte = cursor_peek(in);
        if (byte == '"') {
            if (!skip_string(in)) return false;
            continue;
        }
        if (byte <= 0 || !strchr("{}[],: \t\r\n+-.0123456789Eaeflnrstu", byte)) return false;
        in->at++;
        if (byte == '{' || byte == '[') depth++;
        if ((byte == '}' || byte == ']') && !--depth) return true;
    }
}

bool mr_read_json(mr_slice *value, mr_buffer *out, mr_cursor *in)
{
    cursor_skip_space(in);
    const char *start = in->at;
    int first = cursor_peek(in);
    bool whole = first == '"'                   ? skip_string(in)
                 : first == '{' || first == '[' ? skip_brackets(in)
                                                : cursor_take_word(in, " ,]}<").length > 0;
    *value = (mr_slice){start, in->at - start};
    return whole && is_json(out, *value);
}

bool mr_read_json_arguments(mr_buffer *out, mr_cursor *in)
{
    mr_slice object;
    cursor_skip_space(in);
    if (cursor_peek(in) != '{' || !mr_read_json(&object, out, in)) return false;
    mr_slice_append(out, object);
    return true;
}

/* Templates print constants as Python does, so models have learned both spellings. */
static mr_slice in_json_spelling(mr_slice word)
{
    if (mr_slice_is(word, "True")) return mr_slice_of("true");
    if (mr_slice_is(word, "False")) return mr_slice_of("false");
    return mr_slice_is(word, "None") ? mr_slice_of("null") : word;
}

/* ---- Gemma 4 --------------------------------------------------------------------------------- */

/* A string in Gemma's quotes or in JSON's, or else a bare key or constant. */
static bool read_gemma_scalar(mr_buffer *out, mr_cursor *in, bool is_key)
{
    mr_slice text;
    cursor_skip_space(in);
    if (cursor_take(in, MR_GEMMA_QUOTE)) {
        const char *start = in->at;
        if (!cursor_seek(in, MR_GEMMA_QUOTE)) return false;
        mr_json_append_string(out, start, in->at - start);
        return cursor_take(in, MR_GEMMA_QUOTE);
    }
    if (cursor_peek(in) == '"') {
        if (!mr_read_json(&text, out, in)) return false;
    } else if (is_key) {
        text = mr_slice_trim(cursor_take_word(in, ":{}<"));
        mr_json_append_string(out, text.data, text.length);
        return text.length;
    } else {
        text = in_json_spelling(cursor_take_word(in, " ,]}<"));
        if (!is_json(out, text)) return false;
    }
    mr_slice_append(out, text);
    return true;
}

static bool read_gemma_value(mr_buffer *out, mr_cursor *in, int depth)
{
    bool is_object = cursor_expect(in, "{");
    if (!is_object && !cursor_take(in, "[")) return read_gemma_scalar(out, in, false);
    if (depth == MR_JSON_MAX_DEPTH) return false;
    const char *close = is_object ? "}" : "]";
    mr_buffer_append_byte(out, is_object ? '{' : '[');
    for (bool first = true; !cursor_expect(in, close); first = false) {
        if (!first && !cursor_take(in, ",")) return false;
        if (!first) mr_buffer_append_string(out, ", ");
        if (is_object && !(read_gemma_scalar(out, in, true) && cursor_expect(in, ":")))
            return false;
        if (is_object) mr_buffer_append_string(out, ": ");
        if (!read_gemma_value(out, in, depth + 1)) return false;
    }
    mr_buffer_append_string(out, close);
    return true;
}

bool mr_read_gemma_arguments(mr_buffer *out, mr_cursor *in)
{
    cursor_skip_space(in);
    return cursor_peek(in) == '{' && read_gemma_value(out, in, 0);
}

/* ---- Tags ------------------------------------------------------------------------------------ */

/* A JSON type as a bit. All numbers are one type, and so are true and false. */
static unsigned type_bit(json_type type)
{
    return 1u << (type == JSON_INTEGER ? JSON_REAL : type == JSON_FALSE ? JSON_TRUE : type);
}

static unsigned named_type(const json_t *name)
{
    static const char *const names[] = {
        [JSON_OBJECT] = "object",   [JSON_ARRAY] = "array", [JSON_STRING] = "string",
        [JSON_INTEGER] = "integer", [JSON_REAL] = "number", [JSON_TRUE] = "boolean",
        [JSON_FALSE] = "boolean",   [JSON_NULL] = "null",
    };
    for (size_t type = 0; type < MR_COUNT(names) && json_is_string(name); type++)
        if (!strcmp(json_string_value(name), names[type])) return type_bit(type);
    return 0;
}

static const json_t *follow_reference(const json_t *root, const json_t *schema)
{
    const char *path = json_string_value(json_object_get(schema, "$ref"));
    if (!path || *path++ != '#') return NULL;
    for (size_t length; *path == '/'; path += length) {
        length = strcspn(++path, "/");
        root = json_object_getn(root, path, length);
    }
    return root;
}

/* The JSON types that a schema mentions, as bits. `budget` stops circular references. */
static unsigned schema_types(const json_t *root, const json_t *schema, int *budget)
{
    static const char *const lists[] = {"anyOf", "oneOf", "allOf"};
    if (!schema || --*budget < 0) return 0;
    const json_t *type = json_object_get(schema, "type"),
                 *choices = json_object_get(schema, "enum");
    const json_t *constant = json_object_get(schema, "const");
    unsigned types = named_type(type) | schema_types(root, follow_reference(root, schema), budget);
    if (constant) types |= type_bit(json_typeof(constant));
    for (size_t i = 0; i < json_array_size(type); i++) types |= named_type(json_array_get(type, i));
    for (size_t i = 0; i < json_array_size(choices); i++)
        types |= type_bit(json_typeof(json_array_get(choices, i)));
    for (size_t list = 0; list < MR_COUNT(lists); list++) {
        const json_t *members = json_object_get(schema, lists[list]);
        for (size_t i = 0; i < json_array_size(members); i++)
            types |= schema_types(root, json_array_get(members, i), budget);
    }
    return types;
}

/* Between tags, strings are unquoted and other values are JSON, so only the schema can tell 8001
 * from "8001". */
static void write_typed(mr_buffer *out, mr_slice text, const json_t *schema, mr_slice key)
{
    int budget = MAX_SCHEMAS;
    const json_t *property =
        json_object_getn(json_object_get(schema, "properties"), key.data, key.length);
    unsigned types = schema_types(
        schema, property ? property : json_object_get(schema, "additionalProperties"), &budget);
    mr_slice literal = in_json_spelling(mr_slice_trim(text));
    json_t *value = types == type_bit(JSON_STRING) ? NULL : mr_decode_json(out, literal);
    if (value && !json_is_string(value) &&
        (types & type_bit(json_typeof(value)) || !(types & type_bit(JSON_STRING))))
        mr_slice_append(out, literal);
    else
        mr_json_append_string(out, text.data, text.length);
    json_decref(value);
}

/* A value may contain its own closing tag. The real one is followed by another tag of the call. */
static bool read_tagged_value(mr_slice *value, mr_cursor *in, const mr_call_syntax *syntax)
{
    if (syntax->padded_values) cursor_take(in, "\n");
    for (const char *start = in->at; cursor_seek(in, syntax->value_close);) {
        *value = (mr_slice){start, in->at - start};
        cursor_take(in, syntax->value_close);
        const char *after = in->at;
        if (!cursor_expect(in, syntax->key_open) && !cursor_take(in, syntax->arguments_close) &&
            !cursor_take(in, syntax->close))
            continue;
        in->at = after;
        if (syntax->padded_values && value->length && value->data[value->length - 1] == '\n')
            value->length--;
        return true;
    }
    return false;
}

bool mr_read_tagged_arguments(mr_buffer *out, mr_cursor *in, const mr_call_syntax *syntax,
                              const json_t *schema)
{
    cursor_skip_space(in);
    if (cursor_peek(in) == '{') return mr_read_json_arguments(out, in);
    mr_buffer_append_byte(out, '{');
    for (bool first = true; cursor_expect(in, syntax->key_open); first = false) {
        mr_slice key = mr_slice_trim(cursor_take_word(in, "<>")), value;
        if (!cursor_expect(in, syntax->key_close) || !cursor_expect(in, syntax->value_open) ||
            !read_tagged_value(&value, in, syntax))
            return false;
        if (!first) mr_buffer_append_string(out, ", ");
        mr_json_append_string(out, key.data, key.length);
        mr_buffer_append_string(out, ": ");
        write_typed(out, value, schema, key);
    }
    mr_buffer_append_byte(out, '}');
    return true;
}
