/* The server's listening socket. It is bound before the model loads, so that a port in use fails at
 * once, but listen() is called only when the server is ready for requests. */
#pragma once

#include "millrace.h"

typedef struct http_listener {
    int descriptor;
    const char *host; /* as it was given */
    bool is_loopback;
    char url[96]; /* with the port that the system chose, if 0 was asked for */
} http_listener;

mr_status http_listener_bind(http_listener *out, const char *host, int port, mr_error *err);

/* Whether `address` is a numeric one, IPv4 or IPv6, that only this machine can reach. */
bool http_is_loopback(const char *address);
