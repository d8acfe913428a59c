/* Probes a template once, at load time, by rendering small example chats. The results show which
 * message format it expects, and which repairs it needs. */
#pragma once

#include "text/chat/variant.h"
#include "text/tokenizer.h"

/* Added tokens that delimit the turns of a plain chat, but are not flagged special. */
typedef struct mr_turn_tokens {
    int32_t *ids; /* for mr_free() */
    size_t count, capacity;
} mr_turn_tokens;

/* Fills in the variant's style and repairs, and with a `tokenizer` adds to `turn_tokens`. Fails if
 * the variant never renders a message. */
mr_status mr_variant_probe(mr_variant *variant, bool needs_tools, const mr_tokenizer *tokenizer,
                           mr_turn_tokens *turn_tokens, mr_error *err);
