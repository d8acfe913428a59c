/* One line on standard error for each request. It never holds a prompt, a reply or a key. */
#pragma once

#include <stddef.h>

typedef struct request_log {
    size_t dropped; /* lines that standard error had no room for */
} request_log;

void request_log_write(request_log *log, const char *peer, const char *method, const char *path,
                       int status, double seconds, const char *note);
