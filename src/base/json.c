#include "base/json.h"

#include <errno.h>
#include <string.h>

#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/utf8.h"

enum { SAFE_INTEGER_DIGITS = 18 };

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
    json_error_t problem;
    errno = 0; /* jansson itself calls a failed allocation a syntax error */
    *out = json_loadb(length ? text : "", length, flags | JSON_ALLOW_NUL, &problem);
    if (*out) return MR_OK;
    if (errno == ENOMEM) return mr_fail_memory(err);
    return mr_fail(err, MR_ERR_ARGUMENT, "%s is not valid JSON: line %d, column %d: %s", name,
                   problem.line, problem.column, problem.text);
}

mr_status mr_json_argument(json_t **out, const char *text, const char *name, mr_error *err)
{
    *out = NULL;
    if (!text) return mr_fail(err, MR_ERR_ARGUMENT, "%s is NULL", name);
    return mr_json_decode(out, text, strlen(text), name, JSON_DECODE_ANY, err);
}

/* ---- Models' files --------------------------------------------------------------------------- */

static bool starts_with(const char *at, const char *end, const char *word)
{
    size_t length = strlen(word);
    return (size_t)(end - at) >= length && memcmp(at, word, length) == 0;
}

static bool is_one_of(char byte, const char *set)
{
    return byte && strchr(set, byte);
}

static const char *mend_string(mr_buffer *out, const char *at, const char *end)
{
    const char *close = at + 1;
    while (close < end && *close != '"') close += *close == '\\' && close + 1 < end ? 2 : 1;
    const char *stop = close < end ? close + 1 : end, *next = stop;
    while (next < end && is_one_of(*next, " \t\r\n")) next++;
    bool is_key = next < end && *next == ':';

    while (at < stop) {
        bool nul = is_key && starts_with(at, stop, "\\u0000");
        size_t width = nul ? 6 : *at == '\\' && at + 1 < stop ? 2 : 1;
        mr_buffer_append(out, nul ? "\xF4\x8F\xBF\xBF" : at, nul ? 4 : width);
        at += width;
    }
    return stop;
}

static const char *mend_number(mr_buffer *out, const char *at, const char *end)
{
    const char *digits = at;
    while (digits < end && is_one_of(*digits, "0123456789")) digits++;
    const char *stop = digits;
    while (stop < end && is_one_of(*stop, "0123456789.eE+-")) stop++;
    mr_buffer_append(out, at, stop - at);
    bool fits = digits - at <= SAFE_INTEGER_DIGITS || (digits - at == SAFE_INTEGER_DIGITS + 1 &&
                                                       memcmp(at, "9223372036854775807", 19) <= 0);
    if (stop == digits && !fits) mr_buffer_append_string(out, ".0");
    return stop;
}

static void mend(mr_buffer *out, const char *at, const char *end)
{
    while (at < end) {
        if (*at == '"') {
            at = mend_string(out, at, end);
        } else if (is_one_of(*at, "0123456789")) {
            at = mend_number(out, at, end);
        } else if (starts_with(at, end, "Infinity")) {
            mr_buffer_append_string(out, "1.7976931348623157e308");
            at += strlen("Infinity");
        } else if (starts_with(at, end, "NaN")) {
            mr_buffer_append_string(out, "null");
            at += strlen("NaN");
        } else {
            mr_buffer_append_byte(out, *at++);
        }
    }
}

mr_status mr_json_parse(json_t **out, const char *text, size_t length, const char *name,
                        size_t flags, mr_error *err)
{
    const char *end = text + length;
    if (starts_with(text, end, "\xEF\xBB\xBF")) text += 3;
    mr_status status = mr_json_decode(out, text, end - text, name, flags, err);
    if (status == MR_ERR_ARGUMENT) { /* few files need mending, so it is not done first */
        mr_buffer mended = {0};
        mend(&mended, text, end);
        status = mended.failed ? mr_fail_memory(err)
                               : mr_json_decode(out, mended.data, mended.length, name, flags, err);
        mr_buffer_release(&mended);
    }
    if (status != MR_ERR_ARGUMENT) return status;
    if (starts_with(text, end, "version https://git-lfs"))
        return mr_fail(err, MR_ERR_FORMAT,
                       "%s is a Git LFS pointer, not the file; run `git lfs pull`", name);
    if (err) err->status = MR_ERR_FORMAT;
    return MR_ERR_FORMAT;
}

mr_status mr_json_load(json_t **out, const char *path, mr_error *err)
{
    *out = NULL;
    mr_file file;
    MR_TRY(mr_file_map_text(&file, path, err));
    mr_status status = mr_json_parse(out, file.data, file.size, path, 0, err);
    mr_file_unmap(&file);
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
    mr_status status = mr_is_file(path) ? mr_json_load(out, path, err) : MR_OK;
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

mr_status mr_json_finish(char **text, json_t *value, mr_error *err)
{
    *text = mr_json_print(value, JSON_REAL_PRECISION(9));
    json_decref(value);
    return *text ? MR_OK : mr_fail_memory(err);
}
