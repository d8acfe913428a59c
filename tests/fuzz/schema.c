/* The input is a JSON Schema. A reply is sampled from its masks, which must never be empty, must be
 * what the matcher accepts, and may end only after a whole JSON value. The same goes for a call to
 * a tool with that schema, in one syntax or another, which the reply parser must read undamaged. */
#include "base/numbers.h"
#include "fuzz.h"
#include "model/handle.h"
#include "text/constraint.h"
#include "text/constraint/fallback.h"
#include "text/constraint/masks/matcher.h"
#include "text/reply/parser.h"

enum { MOST_TOKENS = 48, MOST_CALL_TOKENS = 224 };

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

/* Returns whether the reply ended. */
static bool draw_reply(mr_buffer *reply, const mr_constraint *constraint, int most_tokens,
                       uint64_t random)
{
    mr_model_facts facts;
    mr_matcher *matcher;
    require(mr_model_read_facts(&facts, fuzz_model(), NULL) == MR_OK);
    require(mr_matcher_create(&matcher, constraint, NULL) == MR_OK);
    mr_error err;
    const uint32_t *mask;
    bool ended = false;
    for (int i = 0; i < most_tokens && succeeded(mr_matcher_mask(&mask, matcher, &err), &err);
         i++) {
        int32_t token = sample(mask, facts.vocabulary, random = mr_mix(random));
        require(token >= 0);
        ended = token == facts.end_tokens[0];
        if (ended) break;
        mr_status status = mr_matcher_accept(matcher, token, &err);
        require(status != MR_ERR_ARGUMENT);
        if (!succeeded(status, &err)) break;
        const char *bytes;
        size_t length;
        require(mr_model_token_bytes(&bytes, &length, fuzz_model(), token, NULL) == MR_OK);
        mr_buffer_append(reply, bytes, length);
    }
    mr_matcher_free(matcher);
    return ended;
}

static void require_call(const mr_buffer *reply, const mr_reply_form *form, const json_t *chat)
{
    const mr_tokenizer *tokenizer;
    mr_reply_parser *parser;
    require(mr_model_tokenizer(&tokenizer, fuzz_model(), NULL) == MR_OK);
    require(mr_reply_parser_start(&parser, form, mr_chat_tools(chat), tokenizer, NULL) == MR_OK);
    require(mr_reply_parser_feed(parser, reply->data, reply->length, true, NULL) == MR_OK);
    const char *text;
    size_t length;
    mr_buffer arguments = {0};
    require(mr_reply_parser_next(&text, &length, parser) == MR_PART_CALL);
    for (mr_part_kind kind; (kind = mr_reply_parser_next(&text, &length, parser));) {
        require(kind == MR_PART_ARGUMENTS);
        mr_buffer_append(&arguments, text, length);
    }
    require_json(&arguments);
    require(!strstr(arguments.data, "malformed_arguments") ||
            strstr(reply->data, "malformed_arguments"));
    mr_buffer_release(&arguments);
    mr_reply_parser_free(parser);
}

static void draw_call(const json_t *chat, uint64_t random)
{
    static const char *const EVIDENCE[] = {"<parameter=",         "<arg_key>",    "<|tool_call>",
                                           "<|tool_call_start|>", "<atem:invoke", ""};
    const mr_vocabulary *vocabulary = fuzz_model()->constraints.vocabulary;
    mr_demands demands;
    mr_grammar grammar;
    mr_error err;
    require(mr_demands_read(&demands, chat, NULL) == MR_OK);
    mr_reply_form_detect(&demands.form,
                         &(mr_prompt){.source = EVIDENCE[random % MR_COUNT(EVIDENCE)]}, chat);
    if (succeeded(mr_demands_compile(&grammar, &demands, &err), &err)) {
        mr_compiled_grammar *compiled;
        mr_constraint *constraint;
        mr_buffer reply = {0};
        require(mr_compiled_grammar_create(&compiled, &grammar, vocabulary, NULL) == MR_OK);
        require(mr_constraint_create(&constraint, compiled, (mr_thinking_budget){0}, vocabulary,
                                     NULL) == MR_OK);
        if (draw_reply(&reply, constraint, MOST_CALL_TOKENS, random))
            require_call(&reply, &demands.form, chat);
        mr_buffer_release(&reply);
        mr_constraint_free(constraint);
        mr_compiled_grammar_free(compiled);
    }
    mr_grammar_release(&grammar);
    mr_demands_release(&demands);
}

/* The schema is that of the arguments, or of one of them. */
static json_t *chat_with_tool(const char *text, bool is_parameter, bool is_strict)
{
    json_t *schema = json_loads(text, JSON_DECODE_ANY, NULL);
    if (is_parameter) schema = json_pack("{s{so}s[s]}", "properties", "a", schema, "required", "a");
    return json_pack("{s[{s{sssosb}}]sssb}", "tools", "function", "name", "f", "parameters", schema,
                     "strict", is_strict, "tool_choice", "required", "parallel_tool_calls", false);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *schema = mr_copy(data, size);
    uint64_t random = mr_hash(0, data, size);
    mr_constraint *constraint;
    mr_error err;
    if (succeeded(mr_constraint_from_schema(&constraint, fuzz_model(), schema, &err), &err)) {
        mr_buffer reply = {0};
        if (draw_reply(&reply, constraint, MOST_TOKENS, random)) require_json(&reply);
        mr_buffer_release(&reply);
        json_t *chat = chat_with_tool(schema, random >> 8 & 1, random >> 9 & 1);
        if (chat) draw_call(chat, random);
        json_decref(chat);
    }
    mr_constraint_free(constraint);
    mr_free(schema);
    return 0;
}
