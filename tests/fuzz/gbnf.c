/* The input is a GBNF grammar. A reply is sampled from its masks, which must never be empty, must
 * be what the matcher accepts, and may end only after whole characters. */
#include "base/numbers.h"
#include "fuzz.h"
#include "model/model.h"
#include "text/constraint.h"

enum { MOST_TOKENS = 24 };

/* Returns false at the end of the reply, or if the grammar is too ambiguous. */
static bool extend(mr_buffer *reply, mr_matcher *matcher, const mr_model_facts *facts)
{
    mr_error err;
    const uint32_t *mask;
    if (!succeeded(mr_matcher_mask(&mask, matcher, &err), &err)) return false;
    int32_t token = mr_hash(0, reply->data, reply->length) % facts->vocabulary;
    for (int32_t tried = 1; !(mask[token / 32] >> token % 32 & 1); tried++) {
        require(tried < facts->vocabulary);
        token = (token + 1) % facts->vocabulary;
    }
    if (token == facts->end_tokens[0]) {
        require(is_utf8(reply->data, reply->length));
        return false;
    }
    mr_status status = mr_matcher_accept(matcher, token, &err);
    require(status != MR_ERR_ARGUMENT);
    const char *bytes;
    size_t length;
    require(mr_model_token_bytes(&bytes, &length, fuzz_model(), token, NULL) == MR_OK);
    mr_buffer_append(reply, bytes, length);
    return succeeded(status, &err);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    mr_buffer chat = {0}, reply = {0};
    mr_buffer_append_string(&chat, "{\"structured_outputs\": {\"grammar\": ");
    mr_json_append_string(&chat, (const char *)data, size);
    mr_buffer_append_string(&chat, "}}");

    mr_model_facts facts;
    mr_constraint *constraint;
    mr_matcher *matcher = NULL;
    mr_error err;
    require(mr_model_read_facts(&facts, fuzz_model(), NULL) == MR_OK);
    if (succeeded(mr_constraint_from_chat(&constraint, fuzz_model(), chat.data, &err), &err))
        require(mr_matcher_create(&matcher, constraint, NULL) == MR_OK);
    for (int i = 0; matcher && i < MOST_TOKENS && extend(&reply, matcher, &facts);) i++;
    mr_matcher_free(matcher);
    mr_constraint_free(constraint);
    mr_buffer_release(&reply);
    mr_buffer_release(&chat);
    return 0;
}
