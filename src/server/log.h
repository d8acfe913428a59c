/* One line on standard error for each request. It never holds a prompt, a reply or a key. */
#pragma once

#include <stddef.h>

typedef struct http_log {
    size_t dropped; /* lines that standard error had no room for */
} http_log;

void http_log_write(http_log *log, const char *peer, const char *method, const char *path,
                    int status, double seconds, const char *note);
