/* The input's first byte picks a syntax, its second the kind of chat, and the rest is a reply. The
 * parts must be the same whether it comes whole or in pieces. Arguments must be an object, but
 * those of the last call of a reply that may have been cut off can be the start of one. */
#include "base/numbers.h"
#include "fuzz.h"
#include "model/model.h"
#include "text/reply/parser.h"

/* Templates that show each syntax of calls, and among them each syntax of reasoning. */
static const char *const EVIDENCE[] = {
    "think>",
    "<|channel|>",
    "<|tool_call> <|channel>",
    "<parameter= think>",
    "<arg_key> think>",
    "[ARGS] [THINK]",
    "[TOOL_CALLS]",
    "<|tool_call|>",
    "<｜tool▁outputs▁begin｜> think>",
    "<｜tool▁calls▁begin｜>",
    "<|start_header_id|>ipython",
    "<|/tool|> <response></response>",
    "<atem:invoke",
    "<|tool_call_start|> think>",
    "[func_name1(",
    "<|header_start|>ipython",
};

static const char CHAT[] =
    "{\"messages\": [{\"role\": \"user\", \"content\": \"?\"}], \"tools\": [{\"function\": "
    "{\"name\": \"f\", \"parameters\": {\"properties\": {\"s\": {\"type\": \"string\"}, "
    "\"n\": {\"anyOf\": [{\"type\": [\"integer\"]}, {\"enum\": [null]}, {\"$ref\": \"#\"}]}}}}}]}";

static json_t *chat;
static mr_reply_form forms[MR_COUNT(EVIDENCE)];

static void detect_forms(void)
{
    chat = json_loads(CHAT, 0, NULL);
    for (size_t i = 0; i < MR_COUNT(EVIDENCE); i++)
        mr_reply_form_detect(&forms[i], &(mr_prompt){.source = EVIDENCE[i]}, chat);
}

static void end_call(mr_buffer *arguments, bool may_be_cut)
{
    if (!arguments->length) return;
    json_error_t problem;
    json_t *value = json_loadb(arguments->data, arguments->length,
                               JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &problem);
    require(arguments->data[0] == '{');
    require(value || json_error_code(&problem) == json_error_null_byte_in_key ||
            (may_be_cut && json_error_code(&problem) == json_error_premature_end_of_input));
    json_decref(value);
    mr_buffer_release(arguments);
}

/* The parts in a row, each run of one kind behind a byte that UTF-8 lacks. */
static mr_buffer parse(const mr_reply_form *form, mr_slice reply, size_t piece, bool stops,
                       mr_finish finish)
{
    const mr_tokenizer *tokenizer;
    mr_reply_parser *parser;
    require(mr_model_tokenizer(&tokenizer, fuzz_model(), NULL) == MR_OK);
    require(mr_reply_parser_start(&parser, form, mr_chat_tools(chat), tokenizer, NULL) == MR_OK);
    static const char *const STOP[] = {"aab", "\n\n", "}<", "</think>", "</tool_call>", "<|end|>"};
    require(mr_reply_parser_set_stops(parser, STOP, stops ? MR_COUNT(STOP) : 0, NULL) == MR_OK);
    if (finish) mr_reply_parser_set_finish(parser, finish);
    mr_buffer parts = {0}, arguments = {0};
    mr_buffer_append_byte(&parts, '>');
    mr_part_kind kind, previous = MR_PART_NONE;
    for (size_t at = 0; at <= reply.length; at += piece) {
        size_t length = MR_MIN(piece, reply.length - at);
        require(mr_reply_parser_feed(parser, reply.data + at, length, length < piece, NULL) ==
                MR_OK);
        for (const char *text; (kind = mr_reply_parser_next(&text, &length, parser));) {
            require(is_utf8(text, length) && previous != MR_PART_STOP);
            if (kind == MR_PART_ARGUMENTS) {
                require(previous == MR_PART_CALL || previous == MR_PART_ARGUMENTS);
                mr_buffer_append(&arguments, text, length);
            } else {
                require(length && previous != MR_PART_CALL);
                end_call(&arguments, false);
            }
            if (kind != previous) mr_buffer_append_byte(&parts, (char)(0xF8 + kind));
            mr_buffer_append(&parts, text, length);
            previous = kind;
        }
    }
    require(previous != MR_PART_CALL);
    end_call(&arguments, finish != MR_FINISH_STOP);
    mr_reply_parser_free(parser);
    return parts;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!chat) detect_forms();
    if (size < 2) return 0;
    mr_reply_form form = forms[(uint8_t)(data[0] - 'a') % MR_COUNT(forms)];
    form.may_call = !(data[1] & 1);
    form.answer = !(data[1] & 2)  ? MR_ANSWER_FREE
                  : data[1] & 128 ? MR_ANSWER_EXACT
                                  : MR_ANSWER_JSON;
    mr_finish finish = !(data[1] & 64) ? MR_FINISH_NONE
                       : data[1] & 16  ? MR_FINISH_LENGTH
                                       : MR_FINISH_STOP;
    form.reasoning_state = form.reasoning && data[1] & 4 ? MR_REASONING_OPEN : MR_REASONING_NONE;

    mr_slice reply = {(const char *)data + 2, size - 2};
    mr_buffer whole = parse(&form, reply, size, data[1] & 8, finish);
    mr_buffer pieces = parse(&form, reply, 1 + size % 3, data[1] & 8, finish);
    require(whole.length == pieces.length && mr_same_bytes(whole.data, pieces.data, whole.length));
    mr_buffer_release(&whole);
    mr_buffer_release(&pieces);
    return 0;
}
