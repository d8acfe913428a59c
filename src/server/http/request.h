/* A strict, incremental parser of HTTP/1.1 requests (RFC 9112). It does no I/O. To prevent request
 * smuggling, it refuses whatever a proxy might frame differently. */
#pragma once

#include "base/buffer.h"
#include "server/http/error.h"

enum { HTTP_MAX_HEAD_BYTES = 64 << 10 }; /* the request line, the headers and any trailers */

/* The headers that the server reads. Others are checked and dropped, as are all trailers. */
typedef enum http_header {
    HTTP_AUTHORIZATION,
    HTTP_CONNECTION,
    HTTP_CONTENT_ENCODING,
    HTTP_CONTENT_LENGTH,
    HTTP_EXPECT,
    HTTP_HOST,
    HTTP_ORIGIN,
    HTTP_SEC_FETCH_SITE,
    HTTP_TRANSFER_ENCODING,
    HTTP_X_API_KEY,
    HTTP_N_HEADERS,
} http_header;

/* What the parser expects next. From HTTP_BODY on, the head (the request line and the headers) is
 * complete. */
typedef enum http_stage {
    HTTP_FIRST_BYTE,
    HTTP_REQUEST_LINE,
    HTTP_HEADERS,
    HTTP_BODY,
    HTTP_CHUNK_SIZE,
    HTTP_CHUNK_DATA,
    HTTP_CHUNK_END,
    HTTP_TRAILERS,
    HTTP_COMPLETE,
} http_stage;

/* Starts zeroed. A buffer's `data` is NULL for a part that the request lacks. */
typedef struct http_request {
    http_stage stage;
    char method[24];
    mr_buffer path;                    /* without the query, and still percent-encoded */
    mr_buffer authority;               /* of a target in absolute form */
    mr_buffer headers[HTTP_N_HEADERS]; /* the values of a repeated header are joined by commas */
    bool is_1_0, keep_alive, expects_continue;

    mr_buffer body;
    uint64_t remaining; /* bytes still to come of the body, or of the current chunk */

    mr_buffer line;    /* the part of a line that has arrived */
    size_t head_bytes; /* so far */
} http_request;

/* Returns the number of bytes consumed. It stops after the head, at the end of the request, and at
 * an error, after which parsing must not go on. The caller must limit the body's size. */
size_t http_request_parse(http_request *request, const char *data, size_t length,
                          http_error *error);

void http_request_release(http_request *request);
