#include "server/page.h"

#include <string.h>

/* The Content-Security-Policy: only our own files load, they can reach only this server, and no
 * string can become markup. */
static const char POLICY[] = "default-src 'none'; script-src 'self'; style-src 'self'; "
                             "img-src 'self'; connect-src 'self'; base-uri 'none'; "
                             "form-action 'none'; frame-ancestors 'none'; "
                             "require-trusted-types-for 'script'; trusted-types 'none'";

const api_page_file *api_page_find(const char *path)
{
    if (path[0] != '/') return NULL;
    const char *name = path[1] ? path + 1 : "index.html";
    for (const api_page_file *file = api_page_files; file->name; file++)
        if (!strcmp(file->name, name)) return file;
    return NULL;
}

static const char *content_type(const char *name)
{
    if (strstr(name, ".js")) return "text/javascript; charset=utf-8";
    if (strstr(name, ".css")) return "text/css; charset=utf-8";
    if (strstr(name, ".svg")) return "image/svg+xml";
    return "text/html; charset=utf-8";
}

void api_page_send(http_connection *conn, const api_page_file *file)
{
    mr_buffer body = {0};
    mr_buffer_append_string(&body, file->text);
    http_set_header(conn, "Content-Security-Policy", POLICY);
    http_set_header(conn, "Cache-Control", "no-cache");
    http_respond(conn, 200, content_type(file->name), &body);
}
