/* What the engine needs in order to hold a request to an mr_constraint. */
#pragma once

#include "millrace.h"

/* One request's place in a constraint. It holds a reference to the constraint.
 *
 * One thread uses it at a time. A mask or a token waits only for matchers of the same constraint,
 * and the other calls never wait. A mask fails only for want of memory. */
typedef struct mr_matcher mr_matcher;

mr_status mr_matcher_create(mr_matcher **out, const mr_constraint *constraint, mr_error *err);
void mr_matcher_free(mr_matcher *matcher);

/* Gives the tokens that may come next: a bit for each of the model's logits, as mr_sample.mask,
 * valid until the next call on this matcher. End tokens are allowed only where the reply may end.
 */
mr_status mr_matcher_mask(const uint32_t **mask, mr_matcher *matcher, mr_error *err);

/* Moves past a token that the mask allowed. */
mr_status mr_matcher_accept(mr_matcher *matcher, int32_t token, mr_error *err);

/* Whether the last mask or token left the matcher in free text, which is reasoning or the prose
 * around calls, rather than in a constrained value. */
bool mr_matcher_is_free(const mr_matcher *matcher);
