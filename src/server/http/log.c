/* The access log: one line on standard error for each request. It never holds a prompt, a reply or
 * an API key. */
#include <poll.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/threads.h"
#include "server/http/connection.h"

/* Text from a client is escaped, so it cannot forge a line or a field, or control a terminal. */
static void append_path(mr_buffer *line, const char *path)
{
    for (size_t i = 0; path[i] && i < HTTP_LOG_PATH_BYTES; i++) {
        uint8_t byte = path[i];
        mr_buffer_printf(line, byte > ' ' && byte < 0x7F ? "%c" : "%%%02X", byte);
    }
}

/* A template's error may quote the conversation, so the log has only its line number. */
static size_t loggable_length(const char *reason)
{
    static const char TEMPLATE[] = "chat template: line ";
    const char *line = strstr(reason, TEMPLATE);
    if (!line) return strlen(reason);
    const char *number = line + strlen(TEMPLATE);
    return number + strcspn(number, ":") - reason;
}

static void append_reason(mr_buffer *line, const char *reason)
{
    mr_buffer_append_string(line, " reason=\"");
    for (size_t i = 0, length = loggable_length(reason); i < length; i++) {
        uint8_t byte = reason[i];
        if (byte == '"' || byte == '\\') mr_buffer_append_byte(line, '\\');
        mr_buffer_printf(line, byte >= ' ' && byte < 0x7F ? "%c" : "\\x%02x", byte);
    }
    mr_buffer_append_byte(line, '"');
}

void http_log_exchange(http_connection *conn, int status)
{
    const http_exchange *exchange = &conn->exchange;
    const http_request *request = &exchange->request;
    const char *reason = exchange->reason;
    size_t *dropped = &conn->server->dropped_log_lines;
    if (conn->broken || exchange->output.failed) status = 503, reason = HTTP_NO_MEMORY;

    char stamp[32];
    struct tm parts;
    strftime(stamp, sizeof stamp, "%FT%TZ", gmtime_r(&(time_t){time(NULL)}, &parts));
    mr_buffer line = {0};
    mr_buffer_printf(&line, "%s %s %s ", stamp, conn->peer,
                     *request->method ? request->method : "-");
    append_path(&line, request->path.data ? request->path.data : "-");
    mr_buffer_printf(&line, " %d %.1fms%s", status, (mr_now() - exchange->started) * 1e3,
                     exchange->note);
    if (*reason) append_reason(&line, reason);
    if (*dropped) mr_buffer_printf(&line, " dropped_lines=%zu", *dropped);
    mr_buffer_append_byte(&line, '\n');

    /* The line is dropped if writing would block: a full pipe must not stall the event loop. */
    struct pollfd output = {STDERR_FILENO, POLLOUT, 0};
    bool written = !line.failed && poll(&output, 1, 0) == 1 &&
                   write(STDERR_FILENO, line.data, line.length) > 0;
    *dropped = written ? 0 : *dropped + 1;
    mr_buffer_release(&line);
}
