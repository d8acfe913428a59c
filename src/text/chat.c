/* Loads a model's chat templates, and validates and renders a chat request. */
#include "text/chat.h"

#include "base/error.h"
#include "text/chat/continuation.h"
#include "text/chat/files.h"
#include "text/chat/gguf.h"
#include "text/chat/lossless.h"
#include "text/chat/probes.h"
#include "text/chat/thinking.h"

struct mr_chat_template {
    mr_variant plain, for_tools;
    mr_turn_tokens turn_tokens;
};

static const mr_variant *choose_variant(const mr_chat_template *chat_template, const json_t *chat)
{
    return mr_chat_tools(chat) && chat_template->for_tools.source ? &chat_template->for_tools
                                                                  : &chat_template->plain;
}

/* ---- Rendering ------------------------------------------------------------------------------- */

static mr_status check_tool(const json_t *function, size_t index, mr_error *err)
{
    if (!json_is_object(function))
        return mr_fail(err, MR_ERR_ARGUMENT, "tools[%zu] should be an object", index);
    const json_t *description = mr_json_field(function, "description");
    if (description && !json_is_string(description))
        return mr_fail(err, MR_ERR_ARGUMENT, "tools[%zu]: description should be a string", index);
    const json_t *strict = mr_json_field(function, "strict");
    if (strict && !json_is_boolean(strict))
        return mr_fail(err, MR_ERR_ARGUMENT, "tools[%zu]: strict should be true or false", index);
    return MR_OK;
}

static mr_status check_fields(const json_t *chat, mr_error *err)
{
    if (!json_is_object(chat))
        return mr_fail(err, MR_ERR_ARGUMENT, "a chat should be a JSON object with \"messages\"");
    const json_t *tools = mr_json_field(chat, "tools");
    if (tools && !json_is_array(tools))
        return mr_fail(err, MR_ERR_ARGUMENT, "\"tools\" should be an array");
    for (size_t i = 0; i < json_array_size(tools); i++)
        MR_TRY(check_tool(mr_tool_function(json_array_get(tools, i)), i, err));
    const json_t *generate = mr_json_field(chat, "add_generation_prompt");
    if (generate && !json_is_boolean(generate))
        return mr_fail(err, MR_ERR_ARGUMENT, "\"add_generation_prompt\" should be true or false");
    const json_t *extra = mr_json_field(chat, "chat_template_kwargs");
    if (extra && !json_is_object(extra))
        return mr_fail(err, MR_ERR_ARGUMENT, "\"chat_template_kwargs\" should be an object");
    if (json_object_get(extra, "messages"))
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "\"chat_template_kwargs\" cannot replace \"messages\"");
    /* In other servers these fields change the prompt, so they must not be ignored. Other unknown
     * fields are allowed, since `chat` may be a whole request with its sampling options. */
    static const char *const FOREIGN[] = {"chat_template", "documents", "functions", "system"};
    for (size_t i = 0; i < MR_COUNT(FOREIGN); i++)
        if (mr_json_is_set(json_object_get(chat, FOREIGN[i])))
            return mr_fail(err, MR_ERR_ARGUMENT, "\"%s\" is not supported", FOREIGN[i]);
    return MR_OK;
}

mr_status mr_chat_render(mr_prompt *prompt, const mr_chat_template *chat_template,
                         const json_t *chat, mr_error *err)
{
    const mr_variant *variant = choose_variant(chat_template, chat);
    *prompt = (mr_prompt){.source = variant->source};
    MR_TRY(check_fields(chat, err));
    if (!variant->source)
        return mr_fail(err, MR_ERR_ARGUMENT, "the model's only chat template needs tools");
    mr_rendering rendering;
    mr_status status = mr_rendering_init(&rendering, variant, chat, err);
    if (status == MR_OK) status = mr_continuation_read(&rendering, chat, err);
    if (status == MR_OK) status = mr_thinking_translate(&rendering, chat, err);
    if (status == MR_OK) status = mr_render_lossless(&prompt->marked, &rendering, chat, err);
    if (status == MR_OK) status = mr_thinking_enforce(prompt, &rendering, err);
    json_decref(rendering.variables);
    return status;
}

const int32_t *mr_chat_turn_tokens(size_t *count, const mr_chat_template *chat_template)
{
    *count = chat_template->turn_tokens.count;
    return chat_template->turn_tokens.ids;
}

/* ---- Loading --------------------------------------------------------------------------------- */

static mr_status load_variant(mr_chat_template *loaded, mr_variant *variant, mr_slice source,
                              json_t *tokens, const mr_tokenizer *tokenizer, mr_error *err)
{
    if (!mr_slice_trim(source).length)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "the chat template is empty; supply another, or use a raw prompt");
    MR_TRY(mr_variant_compile(variant, source, tokens, err));
    return mr_variant_probe(variant, variant == &loaded->for_tools, tokenizer, &loaded->turn_tokens,
                            err);
}

static mr_status load_variants(mr_chat_template *loaded, const json_t *templates, json_t *tokens,
                               const mr_tokenizer *tokenizer, mr_error *err)
{
    for (int for_tools = 0; for_tools < 2; for_tools++) {
        const json_t *source = json_object_get(templates, for_tools ? "tool_use" : "default");
        if (source && !json_is_string(source))
            return mr_fail(err, MR_ERR_FORMAT, "the model's chat_template should be a string");
        /* Base models may have an empty template, which counts as none. */
        if (mr_slice_trim(mr_json_slice(source)).length)
            MR_TRY(load_variant(loaded, for_tools ? &loaded->for_tools : &loaded->plain,
                                mr_json_slice(source), tokens, tokenizer, err));
    }
    return MR_OK;
}

mr_status mr_chat_template_load(mr_chat_template **out, const char *folder, const mr_gguf *gguf,
                                const char *source, const mr_tokenizer *tokenizer, mr_error *err)
{
    *out = NULL;
    mr_chat_template *loaded = mr_alloc(1, sizeof *loaded);
    if (!loaded) return mr_fail_memory(err);
    json_t *templates, *tokens;
    mr_status status = gguf ? mr_chat_gguf_read(&templates, &tokens, gguf, err)
                            : mr_chat_files_read(&templates, &tokens, folder, err);
    if (status == MR_OK && source)
        status = load_variant(loaded, &loaded->plain, mr_slice_of(source), tokens, tokenizer, err);
    else if (status == MR_OK)
        status = load_variants(loaded, templates, tokens, tokenizer, err);
    json_decref(templates);
    json_decref(tokens);
    if (status == MR_OK && (loaded->plain.source || loaded->for_tools.source))
        *out = loaded;
    else
        mr_chat_template_free(loaded);
    return status;
}

void mr_chat_template_free(mr_chat_template *chat_template)
{
    if (!chat_template) return;
    mr_variant_release(&chat_template->plain);
    mr_variant_release(&chat_template->for_tools);
    mr_free(chat_template->turn_tokens.ids);
    mr_free(chat_template);
}
