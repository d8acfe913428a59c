/* The input is a JSON Schema. A reply is sampled from its masks, which must never be empty, must be
 * what the matcher accepts, and may end only after a whole JSON value. */
#include "base/numbers.h"
#include "fuzz.h"
#include "model/model.h"
#include "text/constraint.h"

enum { MOST_TOKENS = 48 };

static int32_t sample(const uint32_t *mask, int32_t vocabulary, uint64_t random)
{
    for (int32_t i = 0; i < vocabulary; i++) {
        int32_t token = (int32_t)((random % vocabulary + i) % vocabulary);
        if (mask[token / 32] >> token % 32 & 1) return token;
    }
    return -1;
}

static void require_json(const mr_buffer *reply)
{
    json_error_t problem;
    json_t *value =
        json_loadb(reply->data, reply->length,
                   JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &problem);
    require(value || json_error_code(&problem) == json_error_numeric_overflow ||
            json_error_code(&problem) == json_error_null_byte_in_key); /* jansson's own limits */
    json_decref(value);
}

static void draw_reply(mr_matcher *matcher, uint64_t random)
{
    mr_model_facts facts;
    require(mr_model_read_facts(&facts, fuzz_model(), NULL) == MR_OK);
    mr_buffer reply = {0};
    mr_error err;
    const uint32_t *mask;
    for (int i = 0; i < MOST_TOKENS && succeeded(mr_matcher_mask(&mask, matcher, &err), &err);
         i++) {
        int32_t token = sample(mask, facts.vocabulary, random = mr_mix(random));
        require(token >= 0);
        if (token == facts.end_tokens[0]) {
            require_json(&reply);
            break;
        }
        mr_status status = mr_matcher_accept(matcher, token, &err);
        require(status != MR_ERR_ARGUMENT);
        if (!succeeded(status, &err)) break;
        const char *bytes;
        size_t length;
        require(mr_model_token_bytes(&bytes, &length, fuzz_model(), token, NULL) == MR_OK);
        mr_buffer_append(&reply, bytes, length);
    }
    mr_buffer_release(&reply);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *schema = mr_copy(data, size);
    mr_constraint *constraint;
    mr_matcher *matcher;
    mr_error err;
    if (succeeded(mr_constraint_from_schema(&constraint, fuzz_model(), schema, &err), &err)) {
        require(mr_matcher_create(&matcher, constraint, NULL) == MR_OK);
        draw_reply(matcher, mr_hash(0, data, size));
        mr_matcher_free(matcher);
    }
    mr_constraint_free(constraint);
    mr_free(schema);
    return 0;
}
