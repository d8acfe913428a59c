#include "server/log.h"

#include <poll.h>
#include <stdint.h>
#include <time.h>
#include <unistd.h>

#include "base/buffer.h"

enum { MAX_PATH_BYTES = 200 };

/* The path is the client's, and must not forge a line or steer a terminal. */
static void append_path(mr_buffer *line, const char *path)
{
    for (size_t i = 0; path[i] && i < MAX_PATH_BYTES; i++) {
        uint8_t byte = path[i];
        if (byte > ' ' && byte < 0x7F)
            mr_buffer_append_byte(line, byte);
        else
            mr_buffer_printf(line, "%%%02X", byte);
    }
}

void http_log_write(http_log *log, const char *peer, const char *method, const char *path,
                    int status, double seconds, const char *note)
{
    char stamp[32];
    struct tm parts;
    strftime(stamp, sizeof stamp, "%FT%TZ", gmtime_r(&(time_t){time(NULL)}, &parts));
    mr_buffer line = {0};
    mr_buffer_printf(&line, "%s %s %s ", stamp, peer, method);
    append_path(&line, path);
    mr_buffer_printf(&line, " %d %.1fms%s", status, seconds * 1e3, note);
    if (log->dropped) mr_buffer_printf(&line, " dropped_lines=%zu", log->dropped);
    mr_buffer_append_byte(&line, '\n');

    /* A pipe that nobody reads must not stop every stream. */
    struct pollfd output = {STDERR_FILENO, POLLOUT, 0};
    bool written = !line.failed && poll(&output, 1, 0) == 1 &&
                   write(STDERR_FILENO, line.data, line.length) > 0;
    log->dropped = written ? 0 : log->dropped + 1;
    mr_buffer_release(&line);
}
