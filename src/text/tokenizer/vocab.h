/* A hash table from a token's string (its spelling) to its id. A zeroed table is empty. */
#pragma once

#include <stdint.h>

#include "text/slice.h"

/* Far above any real vocabulary, and low enough that a table by id is always affordable. */
enum { MR_ID_LIMIT = 1 << 24 };

typedef struct mr_vocab_entry {
    uint32_t offset, length; /* in `text` */
    int32_t id;
} mr_vocab_entry;

typedef struct mr_vocab {
    mr_buffer text;
    mr_vocab_entry *entries; /* in the order given */
    size_t count, capacity;
    struct mr_vocab_slot *slots;
    size_t n_slots; /* a power of two, at most half full */
    size_t longest; /* the longest spelling, in bytes */
    int32_t end_id; /* one more than the largest */
} mr_vocab;

/* A spelling that is there already takes the new id. False if memory runs out. */
bool mr_vocab_put(mr_vocab *vocab, mr_slice spelling, int32_t id);
int32_t mr_vocab_find(const mr_vocab *vocab, mr_slice spelling); /* or -1 */
void mr_vocab_release(mr_vocab *vocab);

static inline mr_slice mr_vocab_spelling(const mr_vocab *vocab, const mr_vocab_entry *entry)
{
    return (mr_slice){vocab->text.data + entry->offset, entry->length};
}
