/* Unicode support for the tokenizer: character classes, normal forms and the byte-level alphabet.
 * All text here is valid UTF-8. */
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

/* GPT-2's bytes_to_unicode alphabet, which maps every byte to a printable character. Decoding
 * appends nothing and returns false if the text has a character outside the alphabet. */
void mr_byte_level_encode(mr_buffer *out, mr_slice bytes);
bool mr_byte_level_decode(mr_buffer *out, mr_slice text);
