#include "server/access.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* An origin ("https://host:port") or a Host header ("host:port"), normalised for comparison. */
typedef struct site {
    char scheme[32]; /* empty for a Host header */
    char host[256];  /* without brackets or a trailing dot */
    long port;       /* 0 if it is left out, or is the scheme's default */
} site;

static const char DELIMITERS[] = ":/\\?#@*, \t\r\n";

static bool copy_part(char *out, size_t size, const char *text, size_t length)
{
    snprintf(out, size, "%.*s", (int)length, text);
    return length && length < size;
}

/* A trailing slash is allowed, since people copy an origin from the address bar. */
static bool read_site(site *out, const char *text, bool has_scheme)
{
    *out = (site){0};
    if (has_scheme) {
        size_t length = strcspn(text, DELIMITERS);
        if (strncmp(text + length, "://", 3) != 0 ||
            !copy_part(out->scheme, sizeof out->scheme, text, length))
            return false;
        text += length + 3;
    }
    bool is_ipv6 = *text == '[';
    text += is_ipv6;
    size_t length = strcspn(text, is_ipv6 ? "]" : DELIMITERS);
    bool has_dot = length > 1 && text[length - 1] == '.';
    if (!copy_part(out->host, sizeof out->host, text, length - has_dot)) return false;
    text += length;
    if (is_ipv6 && *text++ != ']') return false;
    if (*text == ':') {
        out->port = strtol(++text, NULL, 10);
        text += strspn(text, "0123456789");
    }
    if (!strcasecmp(out->scheme, out->port == 80 ? "http" : out->port == 443 ? "https" : "-"))
        out->port = 0;
    return !*text || (has_scheme && !strcmp(text, "/"));
}

bool api_access_is_origin(const char *text)
{
    return !strcmp(text, "*") || !strcmp(text, "null") || read_site(&(site){0}, text, true);
}

static bool is_local(const char *host)
{
    return !strcasecmp(host, "localhost") || http_is_loopback(host);
}

/* Whether a Host is safe from DNS rebinding: a loopback name, or one that --host or --allow-origin
 * gives. */
static bool is_known_host(const api_server *server, const char *text)
{
    const api_options *options = &server->options;
    site given, allowed;
    if (!read_site(&given, text, false)) return false;
    for (size_t i = 0; i < options->n_origins; i++)
        if (read_site(&allowed, options->origins[i], true) && !strcasecmp(given.host, allowed.host))
            return true;
    return is_local(given.host) || !strcasecmp(given.host, server->listener.host);
}

static bool is_same_origin(const char *a, const char *b)
{
    site x, y;
    if (!read_site(&x, a, true) || !read_site(&y, b, true)) return !strcmp(a, b);
    return !strcasecmp(x.scheme, y.scheme) && !strcasecmp(x.host, y.host) && x.port == y.port;
}

/* Whether the origin is on this machine, or is the server's own. Behind a proxy that rewrites Host,
 * only the browser knows the latter. It says so in Sec-Fetch-Site, which no page can set. */
static bool is_own_origin(const http_request *request, const char *text)
{
    const char *relation = request->headers[HTTP_SEC_FETCH_SITE].data;
    const char *host = request->headers[HTTP_HOST].data;
    site origin, own;
    if (!read_site(&origin, text, true)) return false;
    return is_local(origin.host) || (relation && !strcmp(relation, "same-origin")) ||
           (host && read_site(&own, host, false) && !strcasecmp(origin.host, own.host) &&
            origin.port == own.port);
}

static bool allow_cors(const api_options *options, http_connection *conn, const char *origin)
{
    for (size_t i = 0; i < options->n_origins; i++) {
        bool is_any = !strcmp(options->origins[i], "*");
        if (!is_any && !is_same_origin(options->origins[i], origin)) continue;
        http_set_header(conn, "Access-Control-Allow-Origin", is_any ? "*" : origin);
        return true;
    }
    return false;
}

bool api_access_check_origin(const api_server *server, http_connection *conn, http_error *error)
{
    const api_options *options = &server->options;
    const http_request *request = http_request_of(conn);
    const char *origin = request->headers[HTTP_ORIGIN].data;
    if (options->n_origins) http_set_header(conn, "Vary", "Origin");
    if (origin && !allow_cors(options, conn, origin) && !is_own_origin(request, origin))
        return http_fail(error, 403, NULL,
                         "pages from the Origin %.100s may not use this server; see --allow-origin",
                         origin);

    /* An API key defeats DNS rebinding by itself. And on any address but loopback, we cannot know
     * which host names are ours. */
    if (options->key || !server->listener.is_loopback) return true;
    const mr_buffer *hosts[] = {&request->headers[HTTP_HOST], &request->authority};
    for (int i = 0; i < 2; i++)
        if (hosts[i]->length && !is_known_host(server, hosts[i]->data))
            return http_fail(error, 403, NULL,
                             "the Host %.100s is not this machine's loopback; to serve it, set "
                             "--api-key, or name it in --allow-origin",
                             hosts[i]->data);
    return true;
}

/* A constant-time comparison: its time depends only on the length of `given`. */
static bool is_key(const char *given, const char *key)
{
    size_t n_given = strlen(given), n_key = strlen(key);
    volatile size_t difference = n_given ^ n_key;
    for (size_t i = 0; i < n_given; i++) difference |= (uint8_t)(given[i] ^ key[i % n_key]);
    return !difference;
}

/* The token of an Authorization header, or NULL. */
static const char *bearer_token(const char *value)
{
    static const char SCHEME[] = "Bearer ";
    if (!value || strncasecmp(value, SCHEME, strlen(SCHEME)) != 0) return NULL;
    value += strlen(SCHEME);
    return value + strspn(value, " ");
}

/* Either header will do, as Anthropic's clients may send a placeholder in the other. */
bool api_access_has_key(const api_server *server, const http_connection *conn)
{
    const mr_buffer *headers = http_request_of(conn)->headers;
    const char *key = server->options.key;
    const char *token = bearer_token(headers[HTTP_AUTHORIZATION].data);
    const char *plain = headers[HTTP_X_API_KEY].data;
    return !key || (token && is_key(token, key)) || (plain && is_key(plain, key));
}
