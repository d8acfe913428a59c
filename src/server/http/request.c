#include "server/http/request.h"

#include <stdlib.h>
#include <strings.h>

#include "base/memory.h"
#include "base/numbers.h"

#define DIGITS "0123456789"
#define BLANKS " \t"

enum { USUAL_LINE_BYTES = 1024 }; /* a longer line's buffer is freed after use */

static const char TOKEN[] =
    DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ!#$%&'*+-.^_`|~";

static const char *const HEADER_NAMES[HTTP_N_HEADERS] = {
    [HTTP_AUTHORIZATION] = "Authorization",
    [HTTP_CONNECTION] = "Connection",
    [HTTP_CONTENT_ENCODING] = "Content-Encoding",
    [HTTP_CONTENT_LENGTH] = "Content-Length",
    [HTTP_EXPECT] = "Expect",
    [HTTP_HOST] = "Host",
    [HTTP_ORIGIN] = "Origin",
    [HTTP_SEC_FETCH_SITE] = "Sec-Fetch-Site",
    [HTTP_TRANSFER_ENCODING] = "Transfer-Encoding",
    [HTTP_X_API_KEY] = "X-Api-Key",
};

/* The cause is logged, so it never quotes the request, which may hold a misplaced API key. */
static bool malformed(http_error *error, const char *cause)
{
    return http_fail(error, 400, NULL, "the request is not valid HTTP/1.1: %s", cause);
}

static bool keep(mr_buffer *out, const char *text, size_t length, http_error *error)
{
    mr_buffer_append(out, text, length);
    return !out->failed || http_fail_memory(error);
}

static bool is_word(const char *text, size_t length, const char *word)
{
    return length == strlen(word) && !strncasecmp(text, word, length);
}

static bool list_holds(const char *list, const char *word)
{
    for (size_t length; list && *(list += strspn(list, "," BLANKS)); list += length) {
        length = strcspn(list, "," BLANKS);
        if (is_word(list, length, word)) return true;
    }
    return false;
}

/* ---- The head -------------------------------------------------------------------------------- */

static bool read_target(http_request *request, const char *target, http_error *error)
{
    if (!strncasecmp(target, "http://", 7) || !strncasecmp(target, "https://", 8)) {
        const char *authority = strchr(target, '/') + 2;
        size_t length = strcspn(authority, "/?#");
        if (!length || memchr(authority, '@', length))
            return malformed(error, "its target has no host, or has a user name");
        if (!keep(&request->authority, authority, length, error)) return false;
        target = authority[length] == '/' ? authority + length : "/";
    } else if (*target != '/' && strcmp(target, "*") != 0) {
        return malformed(error, "its target is neither a path nor a URL");
    }
    return keep(&request->path, target, strcspn(target, "?#"), error);
}

static bool read_request_line(http_request *request, char *line, http_error *error)
{
    size_t n_method = strspn(line, TOKEN);
    char *target = line + n_method + 1;
    char *end = line[n_method] == ' ' ? target + strcspn(target, BLANKS) : NULL;
    if (!end || strncmp(end, " HTTP/", 6) != 0 || n_method >= sizeof request->method)
        return malformed(error, "its first line should be a method, a path and HTTP/1.1");
    memcpy(request->method, line, n_method);
    const char *version = end + 6;
    request->is_1_0 = !strcmp(version, "1.0");
    if (strncmp(version, "1.", 2) != 0 || strspn(version + 2, DIGITS) != 1 || version[3])
        return http_fail(error, 505, NULL, "the server speaks only HTTP/1.1 and HTTP/1.0");
    *end = '\0';
    request->stage = HTTP_HEADERS;
    return read_target(request, target, error);
}

/* A header or a trailer. */
static bool read_field(http_request *request, const char *line, http_error *error)
{
    size_t n_name = strspn(line, TOKEN);
    if (strspn(line, BLANKS)) return malformed(error, "a header is folded over several lines");
    if (!n_name || line[n_name] != ':')
        return malformed(error, "a header should be a name, a colon and a value");
    http_header header = 0;
    while (header < HTTP_N_HEADERS && !is_word(line, n_name, HEADER_NAMES[header])) header++;
    if (header == HTTP_N_HEADERS || request->stage == HTTP_TRAILERS) return true;

    const char *value = line + n_name + 1;
    value += strspn(value, BLANKS);
    size_t length = strlen(value);
    while (length && strchr(BLANKS, value[length - 1])) length--;
    mr_buffer *values = &request->headers[header];
    if (values->data && header == HTTP_HOST) return malformed(error, "it has two Host headers");
    if (values->data) mr_buffer_append_byte(values, ',');
    return keep(values, value, length, error);
}

/* Content-Length may be repeated with the same value. On overflow it saturates, and so exceeds
 * every limit. */
static bool read_length(http_request *request, const char *list, http_error *error)
{
    request->remaining = strtoull(list, NULL, 10);
    for (;; list += 1 + strspn(list + 1, BLANKS)) {
        size_t digits = strspn(list, DIGITS);
        if (!digits || (list[digits] && list[digits] != ','))
            return malformed(error, "its Content-Length is not a number of bytes");
        if (strtoull(list, NULL, 10) != request->remaining)
            return malformed(error, "it has two values of Content-Length that differ");
        list += digits;
        if (!*list) return true;
    }
}

static bool end_head(http_request *request, http_error *error)
{
    const char *connection = request->headers[HTTP_CONNECTION].data;
    request->keep_alive = !list_holds(connection, "close") &&
                          (!request->is_1_0 || list_holds(connection, "keep-alive"));

    const char *coding = request->headers[HTTP_TRANSFER_ENCODING].data;
    const char *length = request->headers[HTTP_CONTENT_LENGTH].data;
    if (coding && length)
        return malformed(error, "it has both Transfer-Encoding and Content-Length");
    if (coding && request->is_1_0) return malformed(error, "HTTP/1.0 has no Transfer-Encoding");
    if (coding && strcasecmp(coding, "chunked") != 0)
        return http_fail(error, 400, NULL, "the only Transfer-Encoding supported is chunked");
    if (length && !read_length(request, length, error)) return false;
    request->stage = coding ? HTTP_CHUNK_SIZE : request->remaining ? HTTP_BODY : HTTP_COMPLETE;

    const mr_buffer *expect = &request->headers[HTTP_EXPECT];
    request->expects_continue = expect->length && !request->is_1_0;
    return !request->expects_continue || !strcasecmp(expect->data, "100-continue") ||
           http_fail(error, 417, NULL, "the only Expect supported is 100-continue");
}

/* ---- Lines and the body ---------------------------------------------------------------------- */

static bool read_chunk_size(http_request *request, const char *line, http_error *error)
{
    size_t digits = strspn(line, DIGITS "abcdefABCDEF");
    char after = line[digits + strspn(line + digits, BLANKS)]; /* ';' begins an extension */
    if (!digits || (after && after != ';'))
        return malformed(error, "a chunk's size is not a hexadecimal number");
    request->remaining = strtoull(line, NULL, 16);
    request->stage = request->remaining ? HTTP_CHUNK_DATA : HTTP_TRAILERS;
    return true;
}

/* `length` leaves out the LF. The head's lines may lack the CR, for requests typed by hand. */
static bool read_line(http_request *request, char *line, size_t length, http_error *error)
{
    bool has_cr = length && line[length - 1] == '\r';
    if (!has_cr && request->stage > HTTP_HEADERS)
        return malformed(error, "a line of its chunked body does not end with CR LF");
    length -= has_cr;
    line[length] = '\0';
    for (size_t i = 0; i < length; i++)
        if (((uint8_t)line[i] < ' ' && line[i] != '\t') || line[i] == 0x7F)
            return malformed(error, "a line holds a control character");

    switch (request->stage) {
    case HTTP_REQUEST_LINE: return read_request_line(request, line, error);
    case HTTP_HEADERS: return length ? read_field(request, line, error) : end_head(request, error);
    case HTTP_CHUNK_SIZE: return read_chunk_size(request, line, error);
    case HTTP_CHUNK_END:
        request->stage = HTTP_CHUNK_SIZE;
        return !length || malformed(error, "a chunk is longer than its size");
    default:
        if (!length) request->stage = HTTP_COMPLETE;
        return !length || read_field(request, line, error);
    }
}

static size_t take_line(http_request *request, const char *data, size_t length, http_error *error)
{
    const char *end = memchr(data, '\n', length);
    if (end) length = end + 1 - data;
    mr_buffer *line = &request->line;
    if (request->head_bytes + line->length + length > HTTP_MAX_HEAD_BYTES) {
        http_fail(error, 400, NULL,
                  "the request's headers or trailers exceed the limit of %d bytes",
                  HTTP_MAX_HEAD_BYTES);
    } else if (keep(line, data, length, error) && end) {
        if (request->stage <= HTTP_HEADERS || request->stage == HTTP_TRAILERS)
            request->head_bytes += line->length;
        read_line(request, line->data, line->length - 1, error);
        mr_buffer_truncate(line, 0);
        if (line->capacity > USUAL_LINE_BYTES) mr_buffer_release(line);
    }
    return length;
}

static size_t take_body(http_request *request, const char *data, size_t length, http_error *error)
{
    length = MR_MIN(length, request->remaining);
    keep(&request->body, data, length, error);
    request->remaining -= length;
    if (!request->remaining)
        request->stage = request->stage == HTTP_BODY ? HTTP_COMPLETE : HTTP_CHUNK_END;
    return length;
}

/* Some clients end a body with a line break, which is no part of the next request. */
static size_t take_first_byte(http_request *request, char byte, http_error *error)
{
    if (byte == '\r' || byte == '\n') return 1;
    request->stage = HTTP_REQUEST_LINE;
    if (!byte || !strchr(TOKEN, byte))
        malformed(error, "it does not begin with a method (the server has no TLS)");
    return 0;
}

size_t http_request_parse(http_request *request, const char *data, size_t length, http_error *error)
{
    http_stage stop = request->stage < HTTP_BODY ? HTTP_BODY : HTTP_COMPLETE;
    size_t taken = 0;
    while (taken < length && request->stage < stop && !error->status) {
        if (request->stage == HTTP_FIRST_BYTE)
            taken += take_first_byte(request, data[taken], error);
        else if (request->stage == HTTP_BODY || request->stage == HTTP_CHUNK_DATA)
            taken += take_body(request, data + taken, length - taken, error);
        else
            taken += take_line(request, data + taken, length - taken, error);
    }
    return taken;
}

void http_request_release(http_request *request)
{
    mr_buffer *parts[] = {&request->path, &request->authority, &request->body, &request->line};
    for (size_t i = 0; i < MR_COUNT(parts); i++) mr_buffer_release(parts[i]);
    for (size_t i = 0; i < HTTP_N_HEADERS; i++) mr_buffer_release(&request->headers[i]);
    *request = (http_request){0};
}
