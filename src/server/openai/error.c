/* Errors in OpenAI's format. */
#include "server/json_writer.h"
#include "server/openai/openai.h"

static const char *code_of(const http_error *error)
{
    if (error->cause == HTTP_PROMPT_TOO_LONG) return "context_length_exceeded";
    if (error->cause == HTTP_UNKNOWN_MODEL) return "model_not_found";
    return error->status == 401 ? "invalid_api_key" : error->status == 404 ? "unknown_url" : NULL;
}

void openai_write_error(mr_buffer *out, const http_error *error)
{
    mr_buffer_append_string(out, "{\"error\":{");
    api_write_field(out, "message", error->message);
    api_write_field(out, "type", error->status < 500 ? "invalid_request_error" : "server_error");
    api_write_field(out, "param", error->param);
    api_write_field(out, "code", code_of(error));
    mr_buffer_append_string(out, "}}");
}
