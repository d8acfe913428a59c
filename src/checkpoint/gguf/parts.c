#include "checkpoint/gguf/parts.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"

#define DIGITS "[0-9][0-9][0-9][0-9][0-9]"

/* How far before the name's end each number starts. */
enum { NUMBER = sizeof "00001-of-00003.gguf" - 1, COUNT = sizeof "00003.gguf" - 1 };

bool mr_gguf_is_part(int32_t *number, int32_t *count, const char *path)
{
    if (fnmatch("*-" DIGITS "-of-" DIGITS ".gguf", path, 0) != 0) return false;
    const char *end = path + strlen(path);
    *number = (int32_t)strtol(end - NUMBER, NULL, 10);
    *count = (int32_t)strtol(end - COUNT, NULL, 10);
    return *number >= 1 && *number <= *count;
}

char *mr_gguf_part_path(const char *part, int32_t number)
{
    size_t length = strlen(part);
    return mr_format("%.*s%05d-of-%s", (int)(length - NUMBER), part, number, part + length - COUNT);
}
