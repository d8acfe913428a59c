/* The reply parser behind millrace.h's mr_reply_parser_*. */
#pragma once

#include "text/reply/cursor.h"
#include "text/reply/syntax.h"
#include "text/tokenizer.h"

/* Keeps a reference to `tools`, which may be NULL. The tokenizer must outlive the parser. */
mr_status mr_reply_start(mr_reply_parser **out, const mr_reply_form *form, json_t *tools,
                         const mr_tokenizer *tokenizer, mr_error *err);
void mr_reply_release(mr_reply_parser *parser);

/* Bytes that are not UTF-8 become U+FFFD. */
mr_status mr_reply_feed(mr_reply_parser *parser, mr_substring text, bool last, mr_error *err);
mr_part_kind mr_reply_take(mr_substring *text, mr_reply_parser *parser);
