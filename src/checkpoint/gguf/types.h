/* GGUF's tensor types. A quantised row is a run of blocks, each with its own scales. */
#pragma once

#include "checkpoint/weight.h"

enum { MR_GGUF_MAX_BLOCK = 256 };

/* One block, taken apart into the arrays of an mr_weight, of which it is one scale group. */
typedef struct mr_gguf_block {
    /* One to a byte. For IQ3, every 32 bytes start with an mr_iq3_run instead. */
    uint8_t elements[MR_GGUF_MAX_BLOCK];
    uint8_t scale[2], offset[2], subscales[16];
} mr_gguf_block;

typedef struct mr_gguf_type {
    const char *name;
    int32_t block_values, block_bytes;                        /* 0 for a type that we do not run */
    void (*unpack)(mr_gguf_block *out, const uint8_t *block); /* NULL if it is not quantised */

    /* The mr_weight that holds it without loss. */
    mr_code code;
    mr_float_type scale_type;
    mr_subscale_type subscale_type;
    int32_t subgroup_columns, zero;
    bool has_offsets;
    const int8_t *table;
} mr_gguf_type;

const mr_gguf_type *mr_gguf_type_of(uint32_t id);          /* NULL if the id is unknown */
const mr_gguf_type *mr_gguf_type_named(const char *dtype); /* of a tensor that has been read */
