/* The chat page, whose files are those of page/, embedded by the build. */
#pragma once

#include "server/http.h"

typedef struct api_page_file {
    const char *name, *text;
} api_page_file;

extern const api_page_file api_page_files[]; /* up to one without a name */

const api_page_file *api_page_find(const char *path); /* or NULL */
void api_page_send(http_client *client, const api_page_file *file);
