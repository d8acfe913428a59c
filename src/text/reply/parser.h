/* The streaming parser that splits a reply into reasoning, content and tool calls. It implements
 * mr_reply_parser_* of millrace.h. */
#pragma once

#include "text/reply/syntax.h"
#include "text/tokenizer.h"

/* Keeps a reference to `tools`, which may be NULL. The tokenizer must outlive the parser. */
mr_status mr_reply_parser_start(mr_reply_parser **out, const mr_reply_form *form, json_t *tools,
                                const mr_tokenizer *tokenizer, mr_error *err);

/* Says why the reply ends, before its last text is fed. With MR_FINISH_STOP, a call that the text
 * ends inside was finished by the model, and is mended or marked as malformed. With any other
 * reason it was cut off, whatever its last bytes are. Without this the parser goes by the text. */
void mr_reply_parser_set_finish(mr_reply_parser *parser, mr_finish finish);
