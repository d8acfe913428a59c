/* The OpenAI-compatible API, and vLLM's /tokenize, /detokenize and /render: all that the rest of
 * the server needs of this folder. */
#pragma once

#include "server/generation.h"

extern const api_adapter OPENAI_CHAT, OPENAI_COMPLETIONS, OPENAI_TOKENIZE, OPENAI_DETOKENIZE,
    OPENAI_RENDER_CHAT;

/* {"error": {"message", "type", "param", "code"}} */
void openai_write_error(mr_buffer *out, const http_error *error);

/* GET /v1/models and GET /v1/models/NAME. `encoded_name` is still percent-encoded. */
void openai_list_models(api_server *server, http_connection *conn);
void openai_get_model(api_server *server, http_connection *conn, const char *encoded_name);
