/* Stops a request's text from being encoded as control tokens. A control token is a special token,
 * or an added token that delimits chat turns. This has the two lookups needed: whether bytes are
 * marked as untrusted (text/marks.h), and whether an id is in a set. */
#pragma once

#include <stdint.h>

#include "text/marks.h"
#include "text/slice.h"

/* The marks of the text at `base`, which can be queried for any slice of it. Zeroed, it has
 * none. */
typedef struct mr_text_marks {
    const char *base;
    const mr_byte_range *ranges;
    size_t count;
} mr_text_marks;

/* The first run of marked characters within `part`, or the empty slice at its end. */
mr_slice mr_text_marks_find(mr_text_marks marks, mr_slice part);

/* A bit for each id. A zeroed one is empty, and cannot be added to. */
typedef struct mr_id_set {
    uint8_t *bits;
} mr_id_set;

static inline void mr_id_set_add(mr_id_set set, int32_t id)
{
    set.bits[id / 8] |= 1 << id % 8;
}

static inline bool mr_id_set_has(mr_id_set set, int32_t id)
{
    return set.bits && set.bits[id / 8] >> id % 8 & 1;
}
