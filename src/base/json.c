#include "base/json.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/utf8.h"

/* ---- Strict JSON ----------------------------------------------------------------------------- */

static mr_status check_extent(const char *text, size_t length, const char *name, mr_error *err)
{
    int64_t depth = 0, n_values = 1; /* an empty array or object counts twice */
    bool quoted = false;
    for (size_t i = 0; i < length; i++) {
        char byte = text[i];
        quoted ^= byte == '"';
        if (quoted) {
            i += byte == '\\';
            continue;
        }
        bool opens = byte == '[' || byte == '{';
        depth += opens - (byte == ']' || byte == '}');
        n_values += opens || byte == ',';
        if (depth > MR_JSON_MAX_DEPTH)
            return mr_fail(err, MR_ERR_ARGUMENT, "%s is nested more than %d deep", name,
                           MR_JSON_MAX_DEPTH);
    }
    if (n_values <= MR_JSON_MAX_VALUES) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT, "%s holds more than the limit of %d JSON values", name,
                   MR_JSON_MAX_VALUES);
}

mr_status mr_json_decode(json_t **out, const char *text, size_t length, const char *name,
                         size_t flags, mr_error *err)
{
    *out = NULL;
    MR_TRY(check_extent(text, length, name, err));
    mr_json_fault fault;
    *out = mr_json_read(length ? text : "", length, flags, &fault);
    if (*out) return MR_OK;
    if (!fault.what) return mr_fail_memory(err);
    size_t line = 1, column = 1;
    for (size_t i = 0; i < fault.offset; i++) {
        line += text[i] == '\n';
        column = text[i] == '\n' ? 1 : column + mr_utf8_count(text + i, 1);
    }
    if (!length || !memchr(text, '\n', length)) /* which may be one line of a longer file */
        return mr_fail(err, MR_ERR_ARGUMENT, "%s is not valid JSON: column %zu: %s", name, column,
                       fault.what);
    return mr_fail(err, MR_ERR_ARGUMENT, "%s is not valid JSON: line %zu, column %zu: %s", name,
                   line, column, fault.what);
}

mr_status mr_json_argument(json_t **out, const char *text, const char *name, mr_error *err)
{
    *out = NULL;
    if (!text) return mr_fail(err, MR_ERR_ARGUMENT, "%s is NULL", name);
    return mr_json_decode(out, text, strlen(text), name, MR_JSON_REQUEST, err);
}

/* ---- Models' files --------------------------------------------------------------------------- */

mr_status mr_json_parse(json_t **out, const char *text, size_t length, const char *name,
                        size_t flags, mr_error *err)
{
    static const char POINTER[] = "version https://git-lfs";
    mr_status status = mr_json_decode(out, text, length, name, flags | MR_JSON_LIKE_PYTHON, err);
    if (status != MR_ERR_ARGUMENT) return status;
    if (length >= strlen(POINTER) && mr_same_bytes(text, POINTER, strlen(POINTER)))
        return mr_fail(err, MR_ERR_FORMAT,
                       "%s is a Git LFS pointer, not the file; run `git lfs pull`", name);
    if (err) err->status = MR_ERR_FORMAT;
    return MR_ERR_FORMAT;
}

mr_status mr_json_load(json_t **out, const char *path, mr_error *err)
{
    *out = NULL;
    char *text;
    size_t length;
    MR_TRY(mr_file_read_text(&text, &length, path, err));
    mr_status status = mr_json_parse(out, text, length, path, 0, err);
    mr_free(text);
    if (status == MR_OK && !json_is_object(*out)) {
        json_decref(*out);
        *out = NULL;
        status = mr_fail(err, MR_ERR_FORMAT, "%s should hold a JSON object", path);
    }
    return status;
}

mr_status mr_json_load_optional(json_t **out, const char *folder, const char *name, mr_error *err)
{
    *out = NULL;
    char *path = mr_format("%s/%s", folder, name);
    if (!path) return mr_fail_memory(err);
    mr_status status = mr_is_entry(path) ? mr_json_load(out, path, err) : MR_OK;
    mr_free(path);
    return status;
}

/* ---- Printing -------------------------------------------------------------------------------- */

void mr_json_append_string(mr_buffer *out, const char *text, size_t length)
{
    static const char SHORT[] = {
        ['\n'] = 'n', ['\r'] = 'r', ['\t'] = 't', ['"'] = '"', ['\\'] = '\\'};
    mr_buffer_append_byte(out, '"');
    for (size_t at = 0, used; at < length; at += used) {
        int32_t code;
        used = mr_utf8_read(&code, text + at, length - at);
        /* Some clients split a stream at anything that Unicode calls the end of a line. */
        bool ends_line = code == 0x85 || code == 0x2028 || code == 0x2029;
        if (code < 0)
            mr_utf8_append(out, 0xFFFD);
        else if (code <= '\\' && SHORT[code])
            mr_buffer_append(out, (char[]){'\\', SHORT[code]}, 2);
        else if (code < ' ' || ends_line)
            mr_buffer_printf(out, "\\u%04x", code);
        else
            mr_buffer_append(out, text + at, used);
    }
    mr_buffer_append_byte(out, '"');
}

static int append_piece(const char *piece, size_t length, void *text)
{
    mr_buffer_append(text, piece, length);
    return 0;
}

char *mr_json_print(const json_t *value, size_t flags)
{
    mr_buffer text = {0};
    if (json_dump_callback(value, append_piece, &text, flags | JSON_ENCODE_ANY)) text.failed = true;
    return mr_buffer_take(&text);
}

char *mr_json_quote(const json_t *value)
{
    double real = json_real_value(value);
    if (real == MR_JSON_NAN) return mr_copy_string("NaN");
    if (fabs(real) == DBL_MAX) return mr_copy_string(real < 0 ? "-Infinity" : "Infinity");
    return mr_json_print(value, JSON_REAL_PRECISION(9));
}

mr_status mr_json_finish(char **text, json_t *value, mr_error *err)
{
    *text = mr_json_print(value, JSON_REAL_PRECISION(9));
    json_decref(value);
    return *text ? MR_OK : mr_fail_memory(err);
}
