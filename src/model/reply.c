/* The public reply parser: a chat's syntax joined to a model's special tokens. */
#include "base/error.h"
#include "model/model.h"
#include "text/reply/parser.h"

mr_status mr_reply_parser_create(mr_reply_parser **out, mr_model *model, const char *chat,
                                 mr_error *err)
{
    const mr_chat_template *chat_template;
    const mr_tokenizer *tokenizer;
    json_t *conversation;
    *out = NULL;
    MR_TRY(mr_model_chat_template(&chat_template, model, err));
    MR_TRY(mr_model_tokenizer(&tokenizer, model, err));
    MR_TRY(mr_json_argument(&conversation, chat, "the conversation", err));
    mr_reply_form form;
    mr_status status = mr_reply_form_detect(&form, chat_template, conversation, err);
    if (status == MR_OK)
        status = mr_reply_start(out, &form, mr_chat_tools(conversation), tokenizer, err);
    json_decref(conversation);
    return status;
}

void mr_reply_parser_free(mr_reply_parser *parser)
{
    mr_reply_release(parser);
}

mr_status mr_reply_parser_feed(mr_reply_parser *parser, const char *text, size_t length, bool last,
                               mr_error *err)
{
    if (!parser) return mr_fail(err, MR_ERR_ARGUMENT, "the parser is NULL");
    if (!text && length) return mr_fail(err, MR_ERR_ARGUMENT, "the text is NULL");
    return mr_reply_feed(parser, (mr_substring){text ? text : "", length}, last, err);
}

mr_part_kind mr_reply_parser_next(const char **text, size_t *length, mr_reply_parser *parser)
{
    mr_substring part = substring_of("");
    mr_part_kind kind = parser ? mr_reply_take(&part, parser) : MR_PART_NONE;
    *text = part.data;
    if (length) *length = part.length;
    return kind;
}
