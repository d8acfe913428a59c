/* Our own JSON parser, which builds jansson's values. jansson's parser does not notice when its
 * buffer fails to grow, and then overruns it. It also rejects some things that models' files
 * contain. */
#pragma once

#include <jansson.h>

#include "base/buffer.h"

/* Extra parsing flags. */
enum {
    MR_JSON_LIKE_PYTHON = 1 << 16, /* the extensions that mr_json_parse() describes */
    /* An integer beyond 64 bits becomes a real, rounded towards zero so that a range around zero
     * does not grow. Generated schemas give 2^64 - 1 as the "maximum" of an unsigned field. */
    MR_JSON_ROUND_INTEGERS = 1 << 17,
};

/* jansson holds only finite numbers. NaN is stored as the second largest double, which fails every
 * range check. */
#define MR_JSON_NAN 0x1.ffffffffffffep1023

typedef struct mr_json_fault {
    const char *what; /* NULL if memory ran out */
    size_t offset;
} mr_json_fault;

/* Returns the value, or NULL and fills `fault`. It supports JSON_DECODE_ANY,
 * JSON_DECODE_INT_AS_REAL and JSON_REJECT_DUPLICATES. It recurses, so the caller must have bounded
 * the nesting. */
json_t *mr_json_read(const char *text, size_t length, size_t flags, mr_json_fault *fault);

/* Appends the character of the escape that `text` begins with. Gives its length, or 0 if none.
 * Half of a surrogate pair becomes U+FFFD. */
size_t mr_json_unescape(mr_buffer *out, const char *text, size_t length);
