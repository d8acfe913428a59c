/* The reply parser behind millrace.h's mr_reply_parser_*. */
#pragma once

#include "text/reply/syntax.h"
#include "text/tokenizer.h"

/* Keeps a reference to `tools`, which may be NULL. The tokenizer must outlive the parser. */
mr_status mr_reply_parser_start(mr_reply_parser **out, const mr_reply_form *form, json_t *tools,
                                const mr_tokenizer *tokenizer, mr_error *err);
