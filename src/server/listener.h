/* The server's socket. It is bound before the model loads, so that a port in use fails at once,
 * and listens only when requests can be answered. */
#pragma once

#include "millrace.h"

typedef struct http_listener {
    int descriptor;
    bool is_loopback;
    char url[96]; /* with the port that the system chose, if 0 was asked for */
} http_listener;

mr_status http_listener_bind(http_listener *out, const char *host, int port, mr_error *err);
