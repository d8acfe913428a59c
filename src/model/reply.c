/* Makes a reply parser from a chat's syntax and a model's special tokens. */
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
        status = mr_reply_parser_start(out, &form, mr_chat_tools(conversation), tokenizer, err);
    json_decref(conversation);
    return status;
}
