#include "server/request/chat.h"

#include <stdio.h>

#include "server/request/aliases.h"
#include "server/request/sampling.h"

bool api_submit_chat(api_generation *gen, api_fields fields, const api_prompt *prompt)
{
    api_sampling sampling;
    api_sampling_read(&sampling, gen, fields, API_CHAT_PROMPT);
    api_refuse_completion_fields(fields);
    api_refuse_untranslated_fields(fields);
    if (sampling.n > 1) http_fail(&gen->error, 400, "n", "n must be 1: this API has one reply");
    if (api_check_fits(gen, prompt, &sampling.options) && api_reserve_choices(gen, 1, NULL))
        api_submit(gen, prompt, sampling.options, 1);
    api_sampling_release(&sampling);
    api_blame_alias(fields);
    return !gen->error.status;
}

void api_render_chat(api_generation *gen, api_fields fields)
{
    api_prompt prompt = {0};
    if (api_check_supported(gen, fields) &&
        api_read_messages(&prompt, gen, fields, gen->server->context)) {
        mr_buffer_append_string(&gen->output, "{\"token_ids\":");
        api_write_prompt_ids(&gen->output, &prompt);
        mr_buffer_append_byte(&gen->output, '}');
    }
    api_prompt_release(&prompt);
}

void api_rename_error(http_error *error, const api_field_name *names)
{
    while (names->chat && !(error->param && !strcmp(error->param, names->chat))) names++;
    if (!names->chat) return;
    error->param = names->own;

    /* An index after the name counts items of the translation, which the client has not seen. */
    const http_error old = *error;
    const char *quote = *old.message == '"' ? "\"" : "", *words = old.message + strlen(quote);
    size_t length = strlen(names->chat);
    if (strncmp(words, names->chat, length) != 0) return;
    if (words[length] == '[')
        snprintf(error->message, sizeof error->message, "%s, as a chat: %.1000s", names->own,
                 old.message);
    else
        snprintf(error->message, sizeof error->message, "%s%s%.1000s", quote, names->own,
                 words + length);
}
