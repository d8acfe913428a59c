/* The input is what a client sends. However it is cut into pieces, the parser must find the same
 * requests in it, or the same fault; and what it finds must be safe to put in a header. */
#include "base/numbers.h"
#include "fuzz.h"
#include "server/http/request.h"

static void record(mr_buffer *out, const mr_buffer *part)
{
    mr_buffer_printf(out, " %zu:", part->length);
    mr_buffer_append(out, part->data, part->length);
}

static void record_request(mr_buffer *out, const http_request *request, size_t end)
{
    require(request->method[0] && request->path.length);
    mr_buffer_printf(out, "%zu %s %d", end, request->method, request->keep_alive);
    record(out, &request->path);
    record(out, &request->body);
    for (const mr_buffer *at = request->headers; at < request->headers + HTTP_N_HEADERS; at++) {
        require(!at->data || strcspn(at->data, "\r\n") == at->length);
        record(out, at);
    }
    const char *length = request->headers[HTTP_CONTENT_LENGTH].data;
    require(!length || strtoull(length, NULL, 10) == request->body.length);
}

static mr_buffer transcribe(const char *data, size_t size, size_t piece)
{
    mr_buffer out = {0};
    http_request request = {0};
    http_error error = {0};
    for (size_t at = 0; at < size && !error.status;) {
        size_t taken = http_request_parse(&request, data + at, MR_MIN(piece, size - at), &error);
        require(taken || error.status);
        at += taken;
        if (error.status || request.stage != HTTP_COMPLETE) continue;
        record_request(&out, &request, at);
        http_request_release(&request);
    }
    mr_buffer_printf(&out, "%d %d %s", request.stage, error.status, error.message);
    http_request_release(&request);
    return out;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    mr_buffer whole = transcribe((const char *)data, size, size);
    mr_buffer cut = transcribe((const char *)data, size, 1 + size % 7);
    require(whole.length == cut.length && mr_same_bytes(whole.data, cut.data, cut.length));
    mr_buffer_release(&whole);
    mr_buffer_release(&cut);
    return 0;
}
