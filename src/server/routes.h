/* Request routing. These are the callbacks of http_options, and `server` is an api_server. */
#pragma once

#include "server/generation.h"

void api_route_head(void *server, http_connection *conn);
void api_route_body(void *server, http_connection *conn);

/* Formats an error as the adapter of the request's path does; on any other path, as OpenAI does. */
void api_route_error(mr_buffer *out, const http_request *request, const http_error *error);

/* The adapter for a POST to `path`, or NULL. */
const api_adapter *api_route_adapter(const char *path);
