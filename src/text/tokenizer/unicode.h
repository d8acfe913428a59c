/* What a tokenizer needs to know about characters. All text here is valid UTF-8. */
#pragma once

#include "text/slice.h"

/* The bytes of white space at the start, or at the end, of a text. */
size_t mr_unicode_leading_space(mr_slice text);
size_t mr_unicode_trailing_space(mr_slice text);

/* Whether the first, or the last, character is one that words are made of. */
bool mr_unicode_starts_in_word(mr_slice text);
bool mr_unicode_ends_in_word(mr_slice text);

void mr_unicode_lowercase(mr_buffer *out, mr_slice text);

/* NFD, or NFC if `compose`; their K forms if `compatible`. */
void mr_unicode_normalize(mr_buffer *out, mr_slice text, bool compose, bool compatible);

/* GPT-2's alphabet, which spells every byte as a printable character. Reading appends nothing and
 * gives false if the text has any other character. */
void mr_byte_level_spell(mr_buffer *out, mr_slice bytes);
bool mr_byte_level_read(mr_buffer *out, mr_slice text);
