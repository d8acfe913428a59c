/* Questions about the names of files and tensors. */
#pragma once

#include <stdbool.h>

bool mr_ends_with(const char *text, const char *ending);

/* Whether a name from a file or a server stays inside the folder that it is joined to. */
bool mr_is_inner_path(const char *name);
