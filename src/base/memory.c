#include "base/memory.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/numbers.h"

enum { ARENA_BLOCK_BYTES = 32 << 10 };

typedef struct mr_arena_block {
    struct mr_arena_block *next;
    size_t used, capacity;
    alignas(max_align_t) char bytes[];
} mr_arena_block;

void *mr_alloc(size_t count, size_t size)
{
    return calloc(count ? count : 1, size ? size : 1);
}

void mr_free(void *memory)
{
    free(memory);
}

bool mr_reserve_items(void *array, size_t *capacity, size_t needed, size_t size)
{
    if (needed <= *capacity) return true;
    size_t grown = MR_MAX(MR_MAX(needed, (size_t)8), 2 * *capacity);
    void *items;
    memcpy(&items, array, sizeof items);
    items = reallocarray(items, grown, size);
    if (!items) return false;
    memcpy(array, &items, sizeof items);
    *capacity = grown;
    return true;
}

void *mr_copy(const void *data, size_t size)
{
    void *copy = mr_alloc(size + 1, 1);
    return copy && size ? memcpy(copy, data, size) : copy;
}

char *mr_copy_string(const char *string)
{
    return mr_copy(string, strlen(string));
}

/* A large array is about to be written whole, and small pages would spend most of that time in
 * faults. This is only advice, so it cannot fail. */
static void prefer_huge_pages(char *bytes, size_t size)
{
    const size_t huge = 2 << 20, before = -(uintptr_t)bytes % huge;
    if (size >= before + huge)
        madvise(bytes + before, (size - before) / huge * huge, MADV_HUGEPAGE);
}

void *mr_arena_alloc(mr_arena *arena, size_t count, size_t size)
{
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > PTRDIFF_MAX) return NULL;
    bytes = MR_ROUND_UP(bytes, alignof(max_align_t));

    mr_arena_block *block = arena->blocks;
    if (!block || block->capacity - block->used < bytes) {
        bool alone = bytes > ARENA_BLOCK_BYTES / 4;
        size_t capacity = alone ? bytes : ARENA_BLOCK_BYTES;
        /* A large allocation goes behind the current block, which keeps its spare room. */
        mr_arena_block **link = alone && block ? &block->next : &arena->blocks;
        block = mr_alloc(1, sizeof *block + capacity);
        if (!block) return NULL;
        prefer_huge_pages(block->bytes, capacity);
        block->next = *link;
        block->capacity = capacity;
        *link = block;
    }
    block->used += bytes;
    return block->bytes + block->used - bytes;
}

void *mr_arena_copy(mr_arena *arena, const void *data, size_t size)
{
    void *copy = mr_arena_alloc(arena, size + 1, 1);
    return copy && size ? memcpy(copy, data, size) : copy;
}

void mr_arena_release(mr_arena *arena)
{
    while (arena->blocks) {
        mr_arena_block *block = arena->blocks;
        arena->blocks = block->next;
        mr_free(block);
    }
}
