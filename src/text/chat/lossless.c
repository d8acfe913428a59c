#include "text/chat/lossless.h"

#include "base/error.h"
#include "text/chat/continuation.h"

typedef struct job {
    mr_rendering *rendering;
    json_t *messages; /* adapted */
    mr_trace trace;
    mr_rendering traced; /* with the tagged tools, and steps of its own */
    bool refused;        /* the last attempt failed in the template, rather than losing text */
} job;

static mr_status attempt(mr_marked_text *out, job *j, unsigned repairs, mr_error *err)
{
    j->refused = false;
    mr_status status = mr_rendering_run(out, &j->traced, j->trace.messages, repairs, err);
    if (status == MR_ERR_MEMORY) return status;
    /* If the template rejects the tagged copy, the untagged run below decides, and gives the
     * error. */
    if (status == MR_OK) MR_TRY(mr_trace_check(&j->trace, mr_slice_buffer(&out->text), err));
    status = mr_rendering_run(out, j->rendering, j->messages, repairs, err);
    j->refused = status == MR_ERR_ARGUMENT;
    return status;
}

static bool has_steps(const job *j)
{
    return j->rendering->steps <= MR_JINJA_MAX_STEPS;
}

/* Whether the first `count` messages (or, for 0, a lone user message) fail with the same error. */
static bool refuses_alike(job *j, size_t count, const mr_error *refusal)
{
    json_t *prefix = json_array();
    for (size_t i = 0; i < count; i++) json_array_append(prefix, json_array_get(j->messages, i));
    mr_marked_text text = {0};
    mr_error err;
    mr_status status = count ? mr_rendering_run(&text, j->rendering, prefix,
                                                j->rendering->variant->all_repairs, &err)
                             : mr_rendering_run_plain(&text, j->rendering, &err);
    mr_marked_text_release(&text);
    json_decref(prefix);
    return status != MR_OK && !strcmp(err.message, refusal->message);
}

/* A template's error does not say which message caused it, so bisect to find that message. */
static void name_culprit(job *j, mr_error *refusal)
{
    if (refuses_alike(j, 0, refusal)) {
        if (j->trace.tools && !json_object_set(j->rendering->variables, "tools", json_null()) &&
            !refuses_alike(j, 0, refusal))
            mr_error_prefix(refusal, "tools");
        return;
    }
    size_t taken = 0, refused = json_array_size(j->messages);
    while (refused - taken > 1 && has_steps(j)) {
        size_t middle = taken + (refused - taken) / 2;
        *(refuses_alike(j, middle, refusal) ? &refused : &taken) = middle;
    }
    if (has_steps(j)) mr_error_prefix(refusal, "messages[%zu]", taken);
}

/* The first attempt applies the fewest repairs, so a conversation that transformers renders without
 * loss gives the same prompt here. */
static mr_status render(mr_marked_text *out, job *j, const json_t *chat, mr_error *err)
{
    const mr_variant *variant = j->rendering->variant;
    const json_t *tools = mr_chat_tools(chat);
    MR_TRY(
        mr_messages_adapt(&j->messages, json_object_get(chat, "messages"), &variant->style, err));
    if (j->rendering->continues) MR_TRY(mr_continuation_tag(j->messages, err));
    MR_TRY(mr_trace_init(&j->trace, j->messages, tools, err));
    j->traced = (mr_rendering){.variant = variant,
                               .variables = mr_json_copy_object(j->rendering->variables)};
    /* Tools that "chat_template_kwargs" has replaced are lost, and so get no tags. */
    if (!j->traced.variables || (tools && json_object_get(j->traced.variables, "tools") == tools &&
                                 json_object_set(j->traced.variables, "tools", j->trace.tools)))
        return mr_fail_memory(err);

    mr_status status = attempt(out, j, variant->usual_repairs, err);
    if (status == MR_ERR_ARGUMENT && has_steps(j))
        status = attempt(out, j, variant->all_repairs, err);
    if (j->refused && err && has_steps(j)) name_culprit(j, err);
    return status == MR_OK && j->rendering->continues ? mr_continuation_cut(out, err) : status;
}

mr_status mr_render_lossless(mr_marked_text *out, mr_rendering *rendering, const json_t *chat,
                             mr_error *err)
{
    job j = {.rendering = rendering};
    mr_status status = render(out, &j, chat, err);
    json_decref(j.messages);
    json_decref(j.traced.variables);
    mr_trace_release(&j.trace);
    return status;
}
