/* GET /v1/models and /v1/models/NAME */
#include <event2/http.h>
#include <stdlib.h>

#include "server/json_writer.h"
#include "server/openai/openai.h"

static void write_model(mr_buffer *out, const api_server *server, const char *name)
{
    api_write_comma(out);
    mr_buffer_append_byte(out, '{');
    api_write_field(out, "id", name);
    mr_buffer_printf(out,
                     ",\"object\":\"model\",\"created\":%lld,\"owned_by\":\"millrace\","
                     "\"max_model_len\":%d}",
                     (long long)server->started, server->context);
}

void openai_list_models(api_server *server, http_connection *conn)
{
    mr_buffer body = {0};
    mr_buffer_append_string(&body, "{\"object\":\"list\",\"data\":[");
    for (size_t i = 0; i < server->options.n_names; i++)
        write_model(&body, server, server->options.names[i]);
    mr_buffer_append_string(&body, "]}");
    http_respond(conn, 200, NULL, &body);
}

void openai_get_model(api_server *server, http_connection *conn, const char *encoded_name)
{
    static const http_error UNKNOWN = {404, HTTP_UNKNOWN_MODEL,
                                       .message = "there is no such model; /v1/models lists them"};
    size_t length;
    char *name = evhttp_uridecode(encoded_name, 0, &length);
    mr_buffer body = {.failed = !name};
    bool is_text = name && length == strlen(name); /* false if it held %00 */
    const char *found = api_find_model(&server->options, is_text ? name : "");
    if (!found && is_text && name[length - 1] == '/') {
        name[length - 1] = '\0';
        found = api_find_model(&server->options, name);
    }
    free(name);
    if (found) write_model(&body, server, found);
    if (found || body.failed)
        http_respond(conn, 200, NULL, &body);
    else
        http_respond_error(conn, &UNKNOWN);
}
