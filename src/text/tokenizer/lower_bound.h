/* Rejects an over-long text without encoding it, from a cheap lower bound on its token count. */
#pragma once

#include "text/tokenizer/pipeline.h"

/* True only if `text` is sure to have more than `max_tokens`. `search` is at its start, and finds
 * the added tokens that are not normalised. */
bool mr_lower_bound_exceeds(const mr_tokenizer *tokenizer, mr_added_search search,
                            size_t max_tokens);
