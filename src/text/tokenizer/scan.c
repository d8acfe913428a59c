#include "text/tokenizer/scan.h"

#include <ctype.h>

#include "base/error.h"
#include "base/json.h"
#include "base/json_reader.h"

static void advance(mr_slice *json, size_t count)
{
    json->data += count;
    json->length -= count;
}

static void skip_space(mr_slice *json)
{
    const char *at = json->data, *end = at + json->length;
    while (at < end && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t')) at++;
    advance(json, at - json->data);
}

bool mr_scan_byte(mr_slice *json, char byte)
{
    skip_space(json);
    if (!json->length || *json->data != byte) return false;
    advance(json, 1);
    return true;
}

bool mr_scan_number(int32_t *out, mr_slice *json, int32_t limit)
{
    skip_space(json);
    int64_t value = 0;
    size_t n = 0;
    for (; n < json->length && isdigit((uint8_t)json->data[n]) && value < limit; n++)
        value = value * 10 + (json->data[n] - '0');
    if (!n || value >= limit) return false;
    advance(json, n);
    *out = value;
    return true;
}

bool mr_scan_string(mr_buffer *out, mr_slice *json)
{
    if (!mr_scan_byte(json, '"')) return false;
    for (;;) {
        size_t plain = 0;
        while (plain < json->length && json->data[plain] != '"' && json->data[plain] != '\\')
            plain++;
        mr_buffer_append(out, json->data, plain);
        advance(json, plain);
        if (mr_scan_byte(json, '"')) return true;
        size_t escape = mr_json_unescape(out, json->data, json->length);
        if (!escape) return false;
        advance(json, escape);
    }
}

/* Takes what comes before the next ':' or ',' or closing bracket of this level: a key or a value.
 * It checks nothing, as whoever reads the result does that. */
static mr_slice take_item(mr_slice *json)
{
    skip_space(json);
    size_t at = 0, depth = 0;
    for (; at < json->length; at++) {
        char byte = json->data[at];
        if (byte == '"') {
            for (at++; at < json->length && json->data[at] != '"'; at++)
                at += json->data[at] == '\\';
        } else if (byte == '{' || byte == '[') {
            depth++;
        } else if (byte == '}' || byte == ']') {
            if (!depth--) break;
        } else if (!depth && (byte == ',' || byte == ':')) {
            break;
        }
    }
    mr_slice item = {json->data, at < json->length ? at : json->length};
    advance(json, item.length);
    return item;
}

static bool is_key(mr_slice item, const char *quoted)
{
    return mr_slice_starts(item, mr_slice_of(quoted));
}

/* Moves to the value of the document's "model". */
static bool find_model(mr_slice *json)
{
    if (mr_slice_starts(*json, mr_slice_of("\xEF\xBB\xBF"))) advance(json, 3);
    for (bool more = mr_scan_byte(json, '{'); more; more = mr_scan_byte(json, ',')) {
        mr_slice key = take_item(json);
        if (mr_scan_byte(json, ':') && is_key(key, "\"model\"")) return true;
        take_item(json);
    }
    return false;
}

/* Copies the document to `rest`, with null in place of "vocab" and "merges". */
static void cut_bulk(mr_tokenizer_file *out, mr_buffer *rest, mr_slice text)
{
    mr_slice json = text;
    size_t copied = 0;
    bool more = find_model(&json) && mr_scan_byte(&json, '{');
    for (; more; more = mr_scan_byte(&json, ',')) {
        mr_slice key = take_item(&json);
        if (!mr_scan_byte(&json, ':')) break;
        mr_slice value = take_item(&json);
        if (!is_key(key, "\"vocab\"") && !is_key(key, "\"merges\"")) continue;
        *(is_key(key, "\"vocab\"") ? &out->vocab : &out->merges) = value;
        mr_slice_append(rest, mr_slice_part(text, copied, value.data - text.data));
        mr_buffer_append_string(rest, "null");
        copied = json.data - text.data;
    }
    mr_slice_append(rest, mr_slice_part(text, copied, text.length));
}

mr_status mr_tokenizer_file_parse(mr_tokenizer_file *out, mr_slice text, const char *path,
                                  mr_error *err)
{
    *out = (mr_tokenizer_file){0};
    mr_buffer rest = {0};
    cut_bulk(out, &rest, text);
    mr_status status = rest.failed
                           ? mr_fail_memory(err)
                           : mr_json_parse(&out->settings, rest.data, rest.length, path, 0, err);
    mr_buffer_release(&rest);
    if (status == MR_ERR_FORMAT) { /* again, for a message with the true line number */
        json_t *whole;
        if (mr_json_parse(&whole, text.data, text.length, path, 0, err) == MR_OK)
            json_decref(whole);
    }
    return status;
}
