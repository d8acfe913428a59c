/* Constrained decoding, as the engine sees it: a matcher gives a token mask for each step, and is
 * advanced by the sampled token, like XGrammar's GrammarMatcher.
 *
 * In constraint/, a JSON Schema (schema.h), a regex, choices or GBNF (content.h) is compiled to a
 * byte-level pushdown automaton (grammar.h). In constraint/masks/, that is determinised lazily
 * (automaton.h), and a mask comes from walking a trie of the vocabulary through it
 * (vocabulary.h). */
#pragma once

#include "millrace.h"

/* One request's state in a constraint. It holds a reference to the constraint.
 *
 * One thread uses it at a time. mr_matcher_mask() and mr_matcher_accept() take a lock that only
 * matchers of the same grammar share, and the other calls never block. Computing a mask fails
 * only when memory runs out, or a GBNF grammar or structural tag proves too ambiguous. */
typedef struct mr_matcher mr_matcher;

mr_status mr_matcher_create(mr_matcher **out, const mr_constraint *constraint, mr_error *err);
void mr_matcher_free(mr_matcher *matcher);

/* Puts `*to` where `from` is, so that drafts can be tried on it. If it is NULL, it is created;
 * otherwise it has the same constraint. */
mr_status mr_matcher_copy(mr_matcher **to, const mr_matcher *from, mr_error *err);

/* Gives the token mask: one bit for each of the model's logits, as in mr_sample.mask. It is valid
 * until the next call on this matcher. End tokens are allowed only where the reply may end. */
mr_status mr_matcher_mask(const uint32_t **mask, mr_matcher *matcher, mr_error *err);

/* Moves past a token that the mask allowed. */
mr_status mr_matcher_accept(mr_matcher *matcher, int32_t token, mr_error *err);

/* Whether the last mask or token left the matcher in free text, which is reasoning or the prose
 * around calls, rather than in a constrained value. */
bool mr_matcher_is_free(const mr_matcher *matcher);
