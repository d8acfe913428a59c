/* The built-in chat page: the static files of page/, which the build embeds in the program. */
#pragma once

#include "server/http/http.h"

typedef struct api_page_file {
    const char *name, *text;
} api_page_file;

extern const api_page_file api_page_files[]; /* ends with an entry whose name is NULL */

const api_page_file *api_page_find(const char *path); /* or NULL */
void api_page_send(http_connection *conn, const api_page_file *file);
