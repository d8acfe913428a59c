/* What the mock driver and the mock NVRTC share. */
#pragma once

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOCK_IMAGE_START "// mock image\n"
#define MOCK_IMAGE_END "// end of the mock image\n"

/* Adds a line to the file that a variable names, if it is set. */
static inline void mock_append(const char *variable, const char *line)
{
    const char *path = getenv(variable);
    FILE *file = path ? fopen(path, "ae") : NULL;
    if (!file) return;
    fprintf(file, "%s\n", line);
    fclose(file);
}

static inline void mock_log(const char *event)
{
    mock_append("MOCK_CUDA_LOG", event);
}

/* Whether a kernel's recipe holds any of a variable's texts, such as "gemm_tma.cu,TOKENS 8". */
static inline bool mock_matches(const char *variable, const char *recipe)
{
    for (const char *text = getenv(variable); text && *text; text += *text == ',') {
        size_t length = strcspn(text, ",");
        if (memmem(recipe, strlen(recipe), text, length)) return true;
        text += length;
    }
    return false;
}

/* The mock driver's answer, for the mock NCCL. */
__attribute__((visibility("default"))) bool mock_cuda_is_capturing(void);

/* A program that defines this chooses which calls fail. Those that only release never do. */
__attribute__((weak, visibility("default"))) bool mock_cuda_call_fails(void);

#define MOCK_UNKNOWN_ERROR 999
#define MAY_FAIL                                                                                   \
    if (mock_cuda_call_fails && mock_cuda_call_fails()) return MOCK_UNKNOWN_ERROR
