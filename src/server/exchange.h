/* Joins a generation to the HTTP connection that asked for it. */
#pragma once

#include "server/generation.h"

/* Takes over a request whose body has arrived, and responds to it now or later. */
void api_exchange_start(api_server *server, http_connection *conn, const api_adapter *adapter);
