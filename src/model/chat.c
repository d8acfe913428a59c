/* The public mr_chat: a conversation, parsed and rendered once for its ids and reply parsers. */
#include "model/chat.h"

#include "base/error.h"
#include "model/handle.h"
#include "text/reply/parser.h"

mr_status mr_chat_from_json(mr_chat **out, mr_model *model, json_t *conversation, mr_error *err)
{
    const mr_chat_template *chat_template;
    *out = NULL;
    MR_TRY(mr_model_chat_template(&chat_template, model, err));
    mr_chat *chat = mr_alloc(1, sizeof *chat);
    if (!chat) return mr_fail_memory(err);
    *chat = (mr_chat){
        .model = model, .chat_template = chat_template, .conversation = json_incref(conversation)};
    mr_status status = mr_chat_render(&chat->prompt, chat_template, conversation, err);
    if (status != MR_OK) {
        mr_chat_free(chat);
        return status;
    }
    mr_reply_form_detect(&chat->form, &chat->prompt, conversation);
    *out = chat;
    return MR_OK;
}

mr_status mr_chat_create(mr_chat **out, mr_model *model, const char *json, mr_error *err)
{
    json_t *conversation;
    *out = NULL;
    MR_TRY(mr_json_argument(&conversation, json, "the conversation", err));
    mr_status status = mr_chat_from_json(out, model, conversation, err);
    json_decref(conversation);
    return status;
}

void mr_chat_free(mr_chat *chat)
{
    if (!chat) return;
    json_decref(chat->conversation);
    mr_marked_text_release(&chat->prompt.marked);
    mr_free(chat);
}

const char *mr_chat_prompt(size_t *length, const mr_chat *chat)
{
    mr_slice text = mr_slice_buffer(&chat->prompt.marked.text);
    if (length) *length = text.length;
    return text.data;
}

mr_status mr_model_render_chat(char **prompt, size_t *length, mr_model *model, const char *chat,
                               mr_error *err)
{
    mr_chat *rendered;
    *prompt = NULL;
    if (length) *length = 0;
    MR_TRY(mr_chat_create(&rendered, model, chat, err));
    size_t written = rendered->prompt.marked.text.length;
    *prompt = mr_buffer_take(&rendered->prompt.marked.text);
    mr_chat_free(rendered);
    if (!*prompt) return mr_fail_memory(err);
    if (length) *length = written;
    return MR_OK;
}

mr_status mr_chat_encode(int32_t **ids, size_t *n_ids, const mr_chat *chat, bool add_special,
                         size_t max_tokens, mr_error *err)
{
    const mr_tokenizer *tokenizer;
    *ids = NULL;
    *n_ids = 0;
    MR_TRY(mr_model_tokenizer(&tokenizer, chat->model, err));
    const mr_marked_text *marked = &chat->prompt.marked;
    mr_encode_options options = {.add_special = add_special,
                                 .max_tokens = max_tokens,
                                 .marks = marked->marks,
                                 .n_marks = marked->n_marks};
    options.control = mr_chat_turn_tokens(&options.n_control, chat->chat_template);
    mr_slice text = mr_slice_buffer(&marked->text);
    return mr_tokenizer_encode_with(ids, n_ids, tokenizer, text.data, text.length, &options, err);
}

mr_status mr_chat_create_parser(mr_reply_parser **out, const mr_chat *chat, mr_error *err)
{
    const mr_tokenizer *tokenizer;
    *out = NULL;
    MR_TRY(mr_model_tokenizer(&tokenizer, chat->model, err));
    return mr_reply_parser_start(out, &chat->form, mr_chat_tools(chat->conversation), tokenizer,
                                 err);
}

mr_status mr_reply_parser_create(mr_reply_parser **out, mr_model *model, const char *chat,
                                 mr_error *err)
{
    mr_chat *rendered;
    *out = NULL;
    MR_TRY(mr_chat_create(&rendered, model, chat, err));
    mr_status status = mr_chat_create_parser(out, rendered, err);
    mr_chat_free(rendered);
    return status;
}
