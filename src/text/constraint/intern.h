/* An interning hash table, which numbers byte strings 0, 1, 2, ... in order of first insertion. A
 * zeroed table is empty. */
#pragma once

#include "base/memory.h"

typedef struct mr_interned {
    const void *key; /* aligned for any type, and never moves */
    uint32_t size, hash;
    int32_t value; /* for the caller's use; -1 until it is set */
} mr_interned;

typedef struct mr_interner {
    mr_interned *items;
    size_t count, capacity;
    uint32_t *slots; /* an item's number plus one, by open addressing */
    size_t n_slots;
    mr_arena keys;
    size_t bytes; /* roughly what the table occupies */
} mr_interner;

/* The number of `key`, which is copied if it is new; or -1 if there is no memory. */
int32_t mr_intern(mr_interner *table, const void *key, size_t size);
void mr_interner_release(mr_interner *table);
