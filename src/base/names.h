/* Checks on the names of files and tensors. */
#pragma once

#include <stdbool.h>

bool mr_ends_with(const char *text, const char *ending);

/* Whether a relative path from a file or a server is safe from path traversal: it has no empty or
 * ".." component, so it stays inside the folder that it is joined to. */
bool mr_is_inner_path(const char *name);

/* A name that some files have in place of the usual one. A list of them ends with NULLs. */
typedef struct mr_spelling {
    const char *usual, *stored;
} mr_spelling;
