/* The names of a split set's parts: NAME-00001-of-00003.gguf. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Whether `path` is named as a part; if so, gives its number, from 1, and how many there are. */
bool mr_gguf_is_part(int32_t *number, int32_t *count, const char *path);

/* The path of another part of the same set, for mr_free(); NULL if there is no memory. */
char *mr_gguf_part_path(const char *part, int32_t number);
