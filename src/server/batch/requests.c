#include "server/batch/requests.h"

#include <inttypes.h>
#include <stdio.h>
#include <strings.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/utf8.h"
#include "server/routes.h"

#define NOT_JSON_LINES "each line must be one JSON object, with no array around them"

/* The field if it is a string without U+0000, or NULL. */
static const char *get_text(const json_t *object, const char *name)
{
    const json_t *value = json_object_get(object, name);
    const char *text = json_string_value(value);
    return text && strlen(text) == json_string_length(value) ? text : NULL;
}

static mr_status check_line(const batch_requests *requests, const json_t *line, mr_error *err)
{
    const char *custom_id = get_text(line, "custom_id"), *method = get_text(line, "method"),
               *url = get_text(line, "url");
    if (!json_is_object(line)) return mr_fail(err, MR_ERR_ARGUMENT, NOT_JSON_LINES);
    if (!custom_id) return mr_fail(err, MR_ERR_ARGUMENT, "\"custom_id\" must be a string");
    const batch_request *earlier = batch_requests_find(requests, custom_id);
    if (earlier)
        return mr_fail(err, MR_ERR_ARGUMENT, "the custom_id \"%.100s\" is that of line %zu too",
                       custom_id, earlier->line);
    if (mr_json_field(line, "method") && (!method || strcasecmp(method, "POST") != 0))
        return mr_fail(err, MR_ERR_ARGUMENT, "\"method\" must be POST");
    if (!url || !api_route_adapter(url))
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "\"url\" must be a path that the server takes a POST on, such as "
                       "/v1/chat/completions");
    if (!json_is_object(json_object_get(line, "body")))
        return mr_fail(err, MR_ERR_ARGUMENT, "\"body\" must be an object");
    return MR_OK;
}

static uint64_t hash_text(uint64_t seed, const char *text)
{
    return mr_hash(seed, text, strlen(text) + 1);
}

static mr_status add_request(batch_requests *requests, const json_t *line, size_t number,
                             uint64_t settings, mr_error *err)
{
    const char *custom_id = json_string_value(json_object_get(line, "custom_id"));
    const char *url = json_string_value(json_object_get(line, "url"));
    json_t *body = json_object_get(line, "body");
    json_object_del(body, "stream"); /* a result is always whole */
    if (!mr_reserve(&requests->items, &requests->capacity, requests->count + 1) ||
        json_object_set_new(requests->by_custom_id, custom_id, json_integer(requests->count)))
        return mr_fail_memory(err);
    batch_request *request = &requests->items[requests->count++];
    *request = (batch_request){
        .custom_id = json_object_iter_key(json_object_iter_at(requests->by_custom_id, custom_id)),
        .line = number,
        .adapter = api_route_adapter(url),
        .body = mr_json_print(body, JSON_COMPACT),
    };
    if (!request->body) return mr_fail_memory(err);

    uint64_t hash = hash_text(hash_text(hash_text(settings, custom_id), url), request->body);
    snprintf(request->id, sizeof request->id, "batch_req_%016" PRIx64, hash);
    return MR_OK;
}

static mr_status read_line(batch_requests *requests, const char *text, size_t length, size_t number,
                           uint64_t settings, mr_error *err)
{
    /* Files that were joined have a byte-order mark at the start of each. */
    if (length >= 3 && mr_same_bytes(text, "\xEF\xBB\xBF", 3)) text += 3, length -= 3;
    if (strspn(text, " \t\r") >= length) return MR_OK;
    if (memchr(text, '\0', length) || mr_utf8_valid_length(text, length) < length)
        return mr_fail(err, MR_ERR_ARGUMENT, "it is not UTF-8 text; save the file as UTF-8");
    if (strspn(text, "[{ \t\r") >= length) /* as indented JSON begins */
        return mr_fail(err, MR_ERR_ARGUMENT, NOT_JSON_LINES);
    json_t *line;
    mr_status status = mr_json_decode(&line, text, length, "the line", MR_JSON_REQUEST, err);
    if (status == MR_OK) status = check_line(requests, line, err);
    if (status == MR_OK) status = add_request(requests, line, number, settings, err);
    json_decref(line);
    return status;
}

mr_status batch_requests_parse(batch_requests *out, const char *text, size_t length,
                               const char *name, uint64_t settings, mr_error *err)
{
    *out = (batch_requests){.by_custom_id = json_object()};
    if (!out->by_custom_id) return mr_fail_memory(err);
    for (size_t start = 0, number = 1; start < length; number++) {
        const char *newline = memchr(text + start, '\n', length - start);
        size_t end = newline ? (size_t)(newline - text) : length;
        mr_status status = read_line(out, text + start, end - start, number, settings, err);
        if (status != MR_OK) {
            mr_error_prefix(err, "%s, line %zu", name, number);
            return status;
        }
        start = end + 1;
    }
    return out->count ? MR_OK : mr_fail(err, MR_ERR_ARGUMENT, "%s has no requests", name);
}

void batch_requests_release(batch_requests *requests)
{
    for (size_t i = 0; i < requests->count; i++) mr_free(requests->items[i].body);
    mr_free(requests->items);
    json_decref(requests->by_custom_id);
}

batch_request *batch_requests_find(const batch_requests *requests, const char *custom_id)
{
    const json_t *index = custom_id ? json_object_get(requests->by_custom_id, custom_id) : NULL;
    return index ? &requests->items[json_integer_value(index)] : NULL;
}
