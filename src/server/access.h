/* Access control: the API key, CORS and the Host header. A browser lets any web page send requests
 * to localhost, so a foreign page is refused by its Origin. A page whose own domain name has been
 * pointed at this machine (DNS rebinding) looks same-origin, and is refused by its Host. */
#pragma once

#include "server/state.h"

/* Whether the Origin and Host are allowed; a request without an Origin is taken to be a program's.
 * For an origin that --allow-origin names, it sets the CORS header on the response. */
bool api_access_check_origin(const api_server *server, http_connection *conn, http_error *error);

/* Whether the request has the API key as its bearer token or in X-Api-Key, or the server has none.
 */
bool api_access_has_key(const api_server *server, const http_connection *conn);

/* Whether `text` is valid as an item of `api_options.origins`. */
bool api_access_is_origin(const char *text);
