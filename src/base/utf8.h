/* UTF-8 as the Unicode standard defines it: no surrogates and no overlong forms. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/buffer.h"

#define MR_UTF8_INVALID (-1)
#define MR_UTF8_UNFINISHED (-2) /* more bytes could still complete it */

/* Decodes one character from non-empty text, and returns the bytes used. An invalid sequence uses
 * its longest valid prefix, or one byte, and gives a negative `*code`. */
size_t mr_utf8_read(int32_t *code, const char *text, size_t length);

/* The offset of the first broken character, or `length` if there is none. */
size_t mr_utf8_valid_length(const char *text, size_t length);

/* The characters that begin in a text. */
size_t mr_utf8_count(const char *text, size_t length);

/* How many bytes at the end begin a character that is not complete: 0 to 3. */
size_t mr_utf8_unfinished(const char *text, size_t length);

void mr_utf8_append(mr_buffer *buffer, int32_t code);

/* Appends `text` with U+FFFD in place of each broken character. */
void mr_utf8_append_repaired(mr_buffer *buffer, const char *text, size_t length);
