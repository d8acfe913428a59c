/* Free text that ends at the first of several triggers: an Aho-Corasick automaton. XGrammar calls
 * this a structural tag. */
#pragma once

#include "text/constraint/literals.h"

/* Any bytes up to and including the first trigger, then its `next`, which is MR_DEAD to forbid it;
 * or any bytes without one, then `otherwise`. No trigger is empty or lies within another. */
int32_t mr_grammar_until(mr_grammar *grammar, const mr_literal *triggers, size_t count,
                         int32_t otherwise);

/* The text of mr_grammar_until() from after its first byte, if that is `byte`. */
int32_t mr_grammar_after_byte(const mr_grammar *grammar, int32_t text, uint8_t byte);
