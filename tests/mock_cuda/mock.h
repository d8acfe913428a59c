/* What the mock driver and the mock NVRTC share. */
#pragma once

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#define MOCK_IMAGE_START "// mock image\n"
#define MOCK_IMAGE_END "// end of the mock image\n"

/* Adds a line to the file that MOCK_CUDA_LOG names, if it is set. */
static inline void mock_log(const char *event)
{
    const char *path = getenv("MOCK_CUDA_LOG");
    FILE *file = path ? fopen(path, "ae") : NULL;
    if (!file) return;
    fprintf(file, "%s\n", event);
    fclose(file);
}

/* A program that defines this chooses which calls fail. Those that only release never do. */
__attribute__((weak, visibility("default"))) bool mock_cuda_call_fails(void);

#define MOCK_UNKNOWN_ERROR 999
#define MAY_FAIL                                                                                   \
    if (mock_cuda_call_fails && mock_cuda_call_fails()) return MOCK_UNKNOWN_ERROR
