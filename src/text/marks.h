/* A rendered prompt, with marks on its untrusted bytes: those that came from the request rather
 * than from the chat template. The tokenizer encodes a control token as plain text if it overlaps a
 * mark, so a message that contains "<|im_end|>" cannot end its own turn. */
#pragma once

#include "base/buffer.h"
#include "base/memory.h"

/* The bytes from `start` up to, but not including, `end`. */
typedef struct mr_byte_range {
    size_t start, end;
} mr_byte_range;

/* The index of the first of the sorted `ranges` that ends after `offset`, or `count` if none. */
static inline size_t mr_first_range_after(const mr_byte_range *ranges, size_t count, size_t offset)
{
    size_t low = 0;
    for (size_t high = count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (ranges[middle].end <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* A zeroed struct is empty. The marks are sorted and not empty, and adjacent marks are merged. */
typedef struct mr_marked_text {
    mr_buffer text;
    mr_byte_range *marks;
    size_t n_marks, capacity;
} mr_marked_text;

static inline void mr_marked_text_release(mr_marked_text *marked)
{
    mr_buffer_release(&marked->text);
    mr_free(marked->marks);
    *marked = (mr_marked_text){0};
}
