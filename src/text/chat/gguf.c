#include "text/chat/gguf.h"

#include "base/error.h"
#include "base/memory.h"
#include "text/tokenizer/gguf/tokens.h"

/* An empty text counts as absent. */
static mr_status add_text(json_t *object, const char *name, mr_slice text, mr_error *err)
{
    bool failed =
        text.length && json_object_set_new(object, name, json_stringn(text.data, text.length));
    return failed ? mr_fail_memory(err) : MR_OK;
}

static mr_status find_templates(json_t *templates, const mr_gguf *gguf, mr_error *err)
{
    mr_slice source;
    MR_TRY(mr_gguf_slice(&source, gguf, "tokenizer.chat_template", err));
    MR_TRY(add_text(templates, "default", source, err));
    MR_TRY(mr_gguf_slice(&source, gguf, "tokenizer.chat_template.tool_use", err));
    return add_text(templates, "tool_use", source, err);
}

static mr_status find_tokens(json_t *variables, const mr_gguf *gguf, mr_error *err)
{
    static const char *const NAMES[MR_GGUF_N_ROLES] = {
        [MR_GGUF_BOS] = "bos_token", [MR_GGUF_EOS] = "eos_token",  [MR_GGUF_EOT] = "eot_token",
        [MR_GGUF_EOM] = "eom_token", [MR_GGUF_UNK] = "unk_token",  [MR_GGUF_SEP] = "sep_token",
        [MR_GGUF_PAD] = "pad_token", [MR_GGUF_MASK] = "mask_token"};
    mr_gguf_tokens tokens;
    mr_status status = mr_gguf_tokens_read(&tokens, gguf, err);
    for (int role = 0; role < MR_GGUF_N_ROLES && status == MR_OK; role++)
        status = add_text(variables, NAMES[role], mr_gguf_role_spelling(&tokens, role), err);
    mr_free(tokens.by_id);
    return status;
}

mr_status mr_chat_gguf_read(json_t **templates, json_t **tokens, const mr_gguf *gguf, mr_error *err)
{
    *templates = json_object();
    *tokens = json_object();
    if (!*templates || !*tokens) return mr_fail_memory(err);
    MR_TRY(find_templates(*templates, gguf, err));
    return find_tokens(*tokens, gguf, err);
}
