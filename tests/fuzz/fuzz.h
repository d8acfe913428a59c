/* What the fuzz targets share. They run in tests/fuzz, and abort when a promise is broken. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/utf8.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define require(condition)                                                                         \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), abort()))

/* Whether a call succeeded. If it did not, it must have said why. */
bool succeeded(mr_status status, const mr_error *err);

static inline bool is_utf8(const char *text, size_t length)
{
    return mr_utf8_valid_length(text, length) == length;
}

/* The model in tests/fuzz/model, without weights. */
mr_model *fuzz_model(void);

/* A folder that lasts as long as the process, and a file in it. The path lasts until the next. */
const char *scratch_folder(void);
const char *write_scratch_file(const char *name, const void *data, size_t size);

/* The input as a JSON object, or NULL. */
json_t *parse_object(const uint8_t *data, size_t size);
