/* Only a POST to an adapter needs its body. Every other response, errors included, is decided from
 * the request line and the headers. */
#include "server/routes.h"

#include <strings.h>

#include "server/access.h"
#include "server/anthropic/anthropic.h"
#include "server/exchange.h"
#include "server/openai/openai.h"
#include "server/page.h"
#include "server/responses/responses.h"

/* If the engine has failed, responds with a 503 and returns false. */
static bool read_stats(mr_engine_stats *stats, api_server *server, http_connection *conn)
{
    mr_error err;
    *stats = (mr_engine_stats){.size = sizeof *stats};
    if (mr_engine_read_stats(stats, server->engine, &err) == MR_OK) return true;
    /* The cause may name the model's files, so a /health request without the key is not told. */
    http_error error = {0};
    http_fail(&error, 503, NULL, "%s",
              api_access_has_key(server, conn) ? err.message : "the engine has failed");
    http_log_reason(conn, err.message);
    http_respond_error(conn, &error);
    return false;
}

static void get_health(api_server *server, http_connection *conn)
{
    mr_engine_stats stats;
    mr_buffer body = {0};
    if (!read_stats(&stats, server, conn)) return;
    if (server->draining) {
        http_respond_error(conn, &(http_error){503, .message = "the server is shutting down"});
    } else {
        mr_buffer_append_string(&body, "{\"status\":\"ok\"}");
        http_respond(conn, 200, NULL, &body);
    }
}

static void get_version(api_server *server, http_connection *conn)
{
    (void)server;
    mr_buffer body = {0};
    mr_buffer_printf(&body, "{\"version\":\"%s\"}", mr_version());
    http_respond(conn, 200, NULL, &body);
}

static void get_metrics(api_server *server, http_connection *conn)
{
    mr_engine_stats stats;
    mr_buffer body = {0};
    if (!read_stats(&stats, server, conn)) return;
    api_metrics_write(&body, &server->metrics, &stats, server->options.names[0]);
    http_respond(conn, 200, "text/plain; version=0.0.4; charset=utf-8", &body);
}

/* What follows `prefix` in `path`, or NULL. A run of slashes within the prefix counts as one, as
 * clients join a base URL that ends with a slash to a path that begins with one. */
static const char *after(const char *path, const char *prefix)
{
    for (; *prefix; prefix++) {
        if (*path != *prefix) return NULL;
        path += *path == '/' ? strspn(path, "/") : 1;
    }
    return !*path || *path == '/' ? path : NULL;
}

static const char MODELS[] = "/v1/models";

static void get_model(api_server *server, http_connection *conn)
{
    openai_get_model(server, conn, after(http_request_of(conn)->path.data, MODELS) + 1);
}

/* A route has `get`, which responds at once, or `post`, an adapter for the generation core. */
typedef struct route {
    const char *path;
    void (*get)(api_server *server, http_connection *conn);
    const api_adapter *post;
    bool takes_subpaths;
} route;

static const route ROUTES[] = {
    {"/v1/chat/completions", .post = &OPENAI_CHAT},
    {"/v1/chat/completions/render", .post = &OPENAI_RENDER_CHAT},
    {"/v1/completions", .post = &OPENAI_COMPLETIONS},
    {"/v1/messages", .post = &ANTHROPIC_MESSAGES},
    {"/v1/messages/count_tokens", .post = &ANTHROPIC_COUNT_TOKENS},
    {"/v1/responses", .post = &RESPONSES_CREATE},
    {"/v1/responses/render", .post = &RESPONSES_RENDER},
    {MODELS, .get = openai_list_models},
    {MODELS, .get = get_model, .takes_subpaths = true},
    {"/tokenize", .post = &OPENAI_TOKENIZE},
    {"/detokenize", .post = &OPENAI_DETOKENIZE},
    {"/health", .get = get_health},
    {"/metrics", .get = get_metrics},
    {"/version", .get = get_version},
};

static const route *find_route(const char *path)
{
    for (const route *at = ROUTES; at < ROUTES + MR_COUNT(ROUTES); at++) {
        const char *rest = after(path, at->path);
        if (rest && (at->takes_subpaths || !rest[strspn(rest, "/")])) return at;
    }
    return NULL;
}

const api_adapter *api_route_adapter(const char *path)
{
    const route *found = find_route(path);
    return found ? found->post : NULL;
}

/* A CORS preflight request, whose origin has been checked. */
static void respond_to_preflight(http_connection *conn)
{
    http_set_header(conn, "Access-Control-Allow-Methods", "GET, POST");
    /* The wildcard does not cover Authorization. */
    http_set_header(conn, "Access-Control-Allow-Headers",
                    "Authorization, Content-Type, X-Api-Key, *");
    http_set_header(conn, "Access-Control-Max-Age", "600");
    http_respond(conn, 204, NULL, &(mr_buffer){0});
}

void api_route_head(void *server, http_connection *conn)
{
    const http_request *request = http_request_of(conn);
    const route *found = find_route(request->path.data);
    const api_page_file *page_file = api_page_find(request->path.data);
    const mr_buffer *coding = &request->headers[HTTP_CONTENT_ENCODING];
    bool is_get = !strcmp(request->method, "GET") || !strcmp(request->method, "HEAD");
    http_error error = {0};

    if (!api_access_check_origin(server, conn, &error)) {
        http_respond_error(conn, &error);
        return;
    }
    if (!strcmp(request->method, "OPTIONS") && request->headers[HTTP_ORIGIN].data) {
        respond_to_preflight(conn);
    } else if (page_file && is_get) {
        api_page_send(conn, page_file); /* it holds no secret, and asks for the key itself */
    } else if (!(found && found->get == get_health) && !api_access_has_key(server, conn)) {
        http_set_header(conn, "WWW-Authenticate", "Bearer");
        http_fail(&error, 401, NULL,
                  "the API key is missing or wrong; send it as \"Authorization: Bearer KEY\" or as "
                  "\"X-Api-Key: KEY\"");
    } else if (!found) {
        http_fail(&error, 404, NULL,
                  "there is no such path; see /v1/chat/completions, /v1/completions, "
                  "/v1/responses, /v1/messages and /v1/models");
    } else if (found->get && is_get) {
        found->get(server, conn);
    } else if (found->get || strcmp(request->method, "POST") != 0) {
        http_set_header(conn, "Allow", found->get ? "GET, HEAD" : "POST");
        http_fail(&error, 405, NULL, "this path takes %s", found->get ? "GET" : "POST");
    } else if (coding->length && strcasecmp(coding->data, "identity") != 0) {
        http_set_header(conn, "Accept-Encoding", "identity");
        http_fail(&error, 415, NULL,
                  "Content-Encoding %.40s is not supported; send the body uncompressed",
                  coding->data);
    }
    if (error.status) http_respond_error(conn, &error);
}

void api_route_body(void *server, http_connection *conn)
{
    api_exchange_start(server, conn, api_route_adapter(http_request_of(conn)->path.data));
}

/* A path below an adapter's, such as /v1/messages/batches, belongs to the same API. */
void api_route_error(mr_buffer *out, const http_request *request, const http_error *error)
{
    const api_adapter *adapter = &OPENAI_CHAT;
    for (const route *at = ROUTES; request->path.data && at < ROUTES + MR_COUNT(ROUTES); at++)
        if (at->post && after(request->path.data, at->path)) adapter = at->post;
    adapter->write_error(out, error);
}
