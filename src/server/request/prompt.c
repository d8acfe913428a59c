#include "server/request/prompt.h"

#include "base/error.h"
#include "base/numbers.h"
#include "server/request/chat_fields.h"
#include "server/request/template_kwargs.h"

void api_prompt_release(api_prompt *prompt)
{
    mr_free(prompt->ids);
    mr_chat_free(prompt->chat);
}

void api_write_prompt_ids(mr_buffer *out, const api_prompt *prompt)
{
    mr_buffer_append_byte(out, '[');
    for (size_t i = 0; i < prompt->n_ids; i++)
        mr_buffer_printf(out, i ? ",%d" : "%d", prompt->ids[i]);
    mr_buffer_append_byte(out, ']');
}

/* ---- Length ---------------------------------------------------------------------------------- */

/* Agents recognise OpenAI's wording of this error, and react by shortening their history. */
#define TOO_LONG "This model's maximum context length is %d tokens, and the prompt has "

enum { MAX_TRUNCATED_TOKENS = 1 << 20 }; /* of a text that is encoded whole, to be truncated */

static bool check_encoded(api_generation *gen, mr_status status, const char *param,
                          size_t max_tokens, mr_error *err)
{
    if (status == MR_ERR_TOO_LONG)
        mr_error_set(err, status, TOO_LONG "more than %zu tokens; shorten it", gen->server->context,
                     max_tokens);
    return http_check(&gen->error, status, param, err);
}

bool api_check_fits(api_generation *gen, const api_prompt *prompt,
                    const mr_request_options *options)
{
    int32_t context = gen->server->context;
    if (prompt->n_ids + !options->prompt_only <= (size_t)context) return !gen->error.status;
    mr_error err;
    mr_error_set(&err, MR_ERR_TOO_LONG,
                 TOO_LONG "%zu tokens, which leaves none for a reply; shorten it", context,
                 prompt->n_ids);
    return http_check(&gen->error, err.status, prompt->param, &err);
}

typedef struct truncation {
    size_t keep;      /* tokens; 0 for no truncation */
    bool from_left;   /* drop the start, as vLLM does by default */
    size_t to_encode; /* the most tokens that the text may have */
} truncation;

static truncation read_truncation(const api_generation *gen, api_fields fields, size_t max_tokens)
{
    const char *name = "truncate_prompt_tokens", *side = api_get_string(fields, "truncation_side");
    if (side && strcmp(side, "left") != 0 && strcmp(side, "right") != 0)
        http_fail(fields.error, 400, "truncation_side",
                  "truncation_side must be \"left\" or \"right\"");
    if (!api_get(fields, name)) return (truncation){.to_encode = max_tokens};
    int64_t keep = api_get_int(fields, name, 0, INT64_MIN, INT64_MAX);
    if (keep < 1 && keep != -1)
        http_fail(fields.error, 400, name, "%s must be at least 1, or -1 for as many as fit", name);
    return (truncation){.keep = keep > 0 ? keep : gen->server->context - 1,
                        .from_left = !side || !strcmp(side, "left"),
                        .to_encode = max_tokens ? MR_MAX(max_tokens, MAX_TRUNCATED_TOKENS) : 0};
}

/* How many of the prompt's first tokens the tokenizer puts before any text, such as BOS. */
static size_t count_added(api_generation *gen, const api_prompt *prompt)
{
    int32_t *added;
    size_t n_added, count = 0;
    mr_error err;
    http_check(&gen->error,
               mr_model_encode(&added, &n_added, gen->server->model, "", 0, true, &err), NULL,
               &err);
    while (count < n_added && count < prompt->n_ids && added[count] == prompt->ids[count]) count++;
    mr_free(added);
    return count;
}

/* As in the tokenizer's own truncation, what `add_special` put at the start stays. */
static bool truncate_prompt(api_prompt *prompt, api_generation *gen, truncation cut,
                            bool add_special)
{
    if (!cut.keep || prompt->n_ids <= cut.keep) return true;
    size_t n_added = add_special ? count_added(gen, prompt) : 0;
    if (cut.from_left && n_added < cut.keep)
        memmove(prompt->ids + n_added, prompt->ids + prompt->n_ids - (cut.keep - n_added),
                (cut.keep - n_added) * sizeof *prompt->ids);
    prompt->n_ids = cut.keep;
    return !gen->error.status;
}

/* ---- Raw prompts ----------------------------------------------------------------------------- */

bool api_read_prompt(api_prompt *out, api_generation *gen, api_fields fields, const json_t *value,
                     size_t max_tokens)
{
    out->param = "prompt";
    bool add_special = api_get_bool(fields, "add_special_tokens", true);
    truncation cut = read_truncation(gen, fields, max_tokens);
    if (!json_is_string(value) && !json_is_array(value))
        http_fail(&gen->error, 400, "prompt", "prompt must be a string or an array of token ids");
    if (!api_should_continue(gen)) return false;
    if (json_is_array(value)) {
        out->ids = api_token_ids(&out->n_ids, value, "prompt", &gen->error);
        return out->ids && truncate_prompt(out, gen, cut, false);
    }
    mr_error err;
    mr_status status =
        mr_model_encode_within(&out->ids, &out->n_ids, gen->server->model, json_string_value(value),
                               json_string_length(value), add_special, cut.to_encode, &err);
    return check_encoded(gen, status, "prompt", cut.to_encode, &err) &&
           truncate_prompt(out, gen, cut, add_special);
}

/* ---- Chats ----------------------------------------------------------------------------------- */

/* Moves API_CHAT_FIELDS out of the request into JSON text, for mr_free(). */
static char *take_chat(api_fields fields, const api_defaults *defaults)
{
    json_t *chat = json_object();
    int failed = !chat;
    for (const char *const *field = API_CHAT_FIELDS; *field; field++) {
        json_t *value = api_get(fields, *field);
        if (value) failed |= json_object_set(chat, *field, value);
        json_object_del(fields.object, *field);
    }
    failed |= !api_add_template_kwargs(chat, defaults->template_kwargs);
    char *text = failed ? NULL : mr_json_print(chat, JSON_COMPACT);
    json_decref(chat);
    if (!text) http_fail_memory(fields.error);
    return text;
}

bool api_read_messages(api_prompt *out, api_generation *gen, api_fields fields, size_t max_tokens)
{
    out->param = "messages";
    if (!json_array_size(api_get(fields, "messages")))
        http_fail(&gen->error, 400, "messages", "messages must be an array that is not empty");
    bool add_special = api_get_bool(fields, "add_special_tokens", false);
    gen->single_call = !api_get_bool(fields, "parallel_tool_calls", true);
    truncation cut = read_truncation(gen, fields, max_tokens);
    char *text =
        api_should_continue(gen) ? take_chat(fields, &gen->server->options.defaults) : NULL;
    mr_error err;
    if (api_should_continue(gen) &&
        mr_chat_create(&out->chat, gen->server->model, text, &err) != MR_OK)
        http_check(&gen->error, err.status, api_refused_field(&err, "messages"), &err);
    mr_free(text);
    if (!api_should_continue(gen)) return false;
    mr_status status =
        mr_chat_encode(&out->ids, &out->n_ids, out->chat, add_special, cut.to_encode, &err);
    return check_encoded(gen, status, "messages", cut.to_encode, &err) &&
           truncate_prompt(out, gen, cut, add_special);
}
