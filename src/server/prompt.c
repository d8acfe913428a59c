#include "server/prompt.h"

#include <string.h>

#include "base/json.h"
#include "base/memory.h"

void api_prompt_release(api_prompt *prompt)
{
    mr_free(prompt->ids);
    mr_free(prompt->chat);
}

static bool encode(api_prompt *out, api_job *job, const char *text, size_t length, bool add_special,
                   const char *param)
{
    mr_error err;
    mr_status status = mr_model_encode(&out->ids, &out->n_ids, job->service->model, text, length,
                                       add_special, &err);
    return api_check(&job->problem, status, param, &err);
}

bool api_prompt_from_text(api_prompt *out, api_job *job, api_fields fields, const json_t *value)
{
    bool add_special = api_flag(fields, "add_special_tokens", true);
    if (json_is_string(value))
        return encode(out, job, json_string_value(value), json_string_length(value), add_special,
                      "prompt");
    if (!json_is_array(value))
        return api_fail(&job->problem, 400, "prompt",
                        "prompt must be a string or an array of token ids");
    out->ids = api_token_ids(&out->n_ids, value, "prompt", &job->problem);
    return out->ids;
}

/* The fields that the library reads, with "reasoning_effort" among the template's variables. */
static char *write_chat(api_fields fields, const char *effort)
{
    static const char *const NAMES[] = {"messages",        "tools",
                                        "tool_choice",     "parallel_tool_calls",
                                        "response_format", "add_generation_prompt"};
    json_t *chat = json_object(), *variables = json_object();
    int failed = 0;
    for (size_t i = 0; i < MR_COUNT(NAMES); i++)
        if (api_field(fields, NAMES[i]))
            failed |= json_object_set(chat, NAMES[i], api_field(fields, NAMES[i]));
    if (effort) {
        failed |= json_object_set_new(variables, "reasoning_effort", json_string(effort));
        failed |=
            json_object_set_new(variables, "enable_thinking", json_boolean(strcmp(effort, "none")));
    }
    json_t *given = api_object(fields, "chat_template_kwargs").object;
    if (given) failed |= json_object_update(variables, given);
    failed |= json_object_set_new(chat, "chat_template_kwargs", variables);

    char *text = failed ? NULL : mr_json_print(chat, JSON_COMPACT);
    json_decref(chat);
    if (!text) api_fail_memory(fields.problem);
    return text;
}

/* An effort that cannot reach the model is refused, as any field that would be ignored is. */
static bool check_effort(api_job *job, api_fields fields, const char *effort, const char *prompt)
{
    if (!effort || !strcmp(effort, "none")) return true;
    char *chat = write_chat(fields, "none"), *other = NULL;
    size_t length;
    if (chat &&
        mr_model_render_chat(&other, &length, job->service->model, chat, NULL) == MR_ERR_MEMORY)
        api_fail_memory(&job->problem);
    if (other && !strcmp(other, prompt))
        api_fail(
            &job->problem, 400, "reasoning_effort",
            "reasoning_effort is not supported: it has no effect on this model's chat template");
    mr_free(chat);
    mr_free(other);
    return !job->problem.status;
}

bool api_prompt_from_messages(api_prompt *out, api_job *job, api_fields fields)
{
    const char *effort = json_string_value(api_field(fields, "reasoning_effort"));
    if (!effort && api_field(fields, "reasoning_effort"))
        api_fail(&job->problem, 400, "reasoning_effort", "reasoning_effort must be a string");
    if (!json_array_size(api_field(fields, "messages")))
        api_fail(&job->problem, 400, "messages", "messages must be an array that is not empty");
    bool add_special = api_flag(fields, "add_special_tokens", false);
    out->chat = write_chat(fields, effort);
    if (job->problem.status) return false;

    char *text;
    size_t length;
    mr_error err;
    mr_status status = mr_model_render_chat(&text, &length, job->service->model, out->chat, &err);
    bool good = api_check(&job->problem, status, "messages", &err) &&
                check_effort(job, fields, effort, text) &&
                encode(out, job, text, length, add_special, "messages");
    mr_free(text);
    return good;
}
