/* The streaming parser that splits a reply into reasoning, content and tool calls. It implements
 * mr_reply_parser_* of millrace.h. */
#pragma once

#include "text/reply/syntax.h"
#include "text/tokenizer.h"

/* Keeps a reference to `tools`, which may be NULL. The tokenizer must outlive the parser. */
mr_status mr_reply_parser_start(mr_reply_parser **out, const mr_reply_form *form, json_t *tools,
                                const mr_tokenizer *tokenizer, mr_error *err);
