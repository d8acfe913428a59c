/* GGUF's tensor types. A quantised row is a run of blocks, each with its own scales. */
#pragma once

#include "checkpoint/weight.h"

enum { MR_GGUF_MAX_BLOCK = 256 };

/* One block, taken apart. For value i, in group g = i / group:
 *
 *     value = (element[i] - zero) * scales[g] + offsets[g]
 */
typedef struct mr_gguf_block {
    uint8_t elements[MR_GGUF_MAX_BLOCK]; /* one to a byte, in the type's code */
    float scales[MR_GGUF_MAX_BLOCK / 16], offsets[MR_GGUF_MAX_BLOCK / 16];
} mr_gguf_block;

typedef struct mr_gguf_type {
    const char *name;
    int32_t block_values, block_bytes; /* 0 for a type that we do not run */

    /* The mr_weight that holds it without loss. */
    mr_code code;
    int32_t group, zero;
    mr_float_type scale_type;
    bool has_offsets;
    const int8_t *table;
    void (*unpack)(mr_gguf_block *out, const uint8_t *block); /* NULL if it is not quantised */
} mr_gguf_type;

const mr_gguf_type *mr_gguf_type_of(uint32_t id);          /* NULL if the id is unknown */
const mr_gguf_type *mr_gguf_type_named(const char *dtype); /* of a tensor that has been read */
