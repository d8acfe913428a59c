/* Most tokens are words over one of a few alphabets, such as the small letters. A state that takes
 * every word over an alphabet, as [a-z]{1,20} or free text does, takes all those tokens, and their
 * trie needs no walk. llguidance calls such sets of tokens slices. */
#pragma once

#include "text/constraint/masks/automaton.h"
#include "text/slice.h"

/* The widest alphabet has all the characters of the others. */
enum { MR_WIDEST_ALPHABET = 8, MR_N_ALPHABETS, MR_MAX_WORD_CHARACTERS = 32 };

/* The first alphabet that has all the characters of `text`, or MR_N_ALPHABETS. `text` is UTF-8. */
int mr_alphabet_of(mr_slice text);

/* Returns n if `state` takes exactly those words that have up to n characters, among the words over
 * the alphabet of up to MR_MAX_WORD_CHARACTERS. Otherwise returns -1, as it also may if the proof
 * is long, or would grow the automaton beyond `most_bytes`. */
int mr_alphabet_reach(int alphabet, mr_automaton *automaton, int32_t state, size_t most_bytes);
