/* Host memory. Every allocation of ours passes through here, and is released by mr_free(). */
#pragma once

#include <string.h>

#include "millrace.h"

#define MR_COUNT(array) (sizeof(array) / sizeof *(array))

/* Zeroed memory for `count` items, or NULL if there is none or the size overflows. */
void *mr_alloc(size_t count, size_t size);

/* Makes `*array`, which has room for `*capacity` items, hold at least `needed`. New items are not
 * initialised. On failure the array is unchanged. */
bool mr_reserve_items(void *array, size_t *capacity, size_t needed, size_t size);
#define mr_reserve(array, capacity, needed)                                                        \
    mr_reserve_items((array), (capacity), (needed), sizeof **(array))

/* A copy with a zero byte after it. */
void *mr_copy(const void *data, size_t size);
char *mr_copy_string(const char *string);

/* memcpy() for a size that is nearly always the constant `usual`. Compilers turn a constant size
 * into a few moves, but a variable size that they know to be small into a slow string
 * instruction. */
static inline void mr_copy_usually(void *to, const void *from, size_t size, size_t usual)
{
    if (size == usual)
        memcpy(to, from, usual);
    else
        memcpy(to, from, size);
}

/* An arena: a bump allocator whose allocations are all freed together. A zeroed arena is empty. One
 * thread uses it at a time. */
typedef struct mr_arena {
    struct mr_arena_block *blocks;
} mr_arena;

/* Zeroed, and aligned for any type. */
void *mr_arena_alloc(mr_arena *arena, size_t count, size_t size);
void *mr_arena_copy(mr_arena *arena, const void *data, size_t size); /* as mr_copy() */
void mr_arena_release(mr_arena *arena);

static inline bool mr_same_bytes(const void *a, const void *b, size_t size)
{
    return memcmp(a, b, size) == 0;
}
