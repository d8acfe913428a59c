#include "text/chat/lossless.h"

#include "base/error.h"
#include "text/chat/continuation.h"
#include "text/chat/repairs/tools.h"

typedef struct job {
    mr_rendering *rendering;
    json_t *messages; /* adapted */
    json_t *tools;    /* an array of our own; NULL if the template is not given the chat's tools */
    mr_trace trace;
    mr_rendering traced; /* with the tagged tools, and steps of its own */
    bool refused;        /* the last attempt failed in the template, rather than losing text */
} job;

static mr_status attempt(mr_marked_text *out, job *j, unsigned repairs, mr_error *err)
{
    j->refused = false;
    if (j->tools && (json_object_set(j->rendering->variables, "tools", j->tools) ||
                     json_object_set(j->traced.variables, "tools", j->trace.tools)))
        return mr_fail_memory(err);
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

static bool rewrite_tool(job *j, size_t index, mr_tool_form form)
{
    return mr_tools_rewrite(j->tools, index, form) && mr_tools_rewrite(j->trace.tools, index, form);
}

/* ---- Tools that the template trips over ------------------------------------------------------ */

/* Attempts a lone user message with `count` of the job's tools from `start`, each in `form`. */
static mr_status attempt_tools(job *j, size_t start, size_t count, mr_tool_form form)
{
    json_t *given = json_array();
    int failed = 0;
    for (size_t i = 0; i < count; i++)
        failed |= json_array_append(given, json_array_get(j->tools, start + i));
    job trial = {.rendering = j->rendering,
                 .messages = json_pack("[{s:s, s:s}]", "role", "user", "content", "?"),
                 .tools = json_array(),
                 .traced = j->traced};
    failed |= !trial.messages || json_array_extend(trial.tools, given) ||
              mr_trace_init(&trial.trace, trial.messages, given, NULL) != MR_OK;
    for (size_t i = 0; i < count; i++) failed |= !failed && !rewrite_tool(&trial, i, form);
    mr_marked_text text = {0};
    mr_status status = failed ? MR_ERR_MEMORY : attempt(&text, &trial, 0, NULL);
    j->traced = trial.traced;
    mr_marked_text_release(&text);
    mr_trace_release(&trial.trace);
    json_decref(trial.messages);
    json_decref(trial.tools);
    json_decref(given);
    return status;
}

/* Gives each tool the first form in which the template shows it whole, and stops at a tool that has
 * none. Tools are tried without the messages, so they keep their forms as a conversation grows. */
static mr_status repair_tools(bool *changed, job *j, mr_error *err)
{
    *changed = false;
    size_t n_tools = json_array_size(j->tools);
    mr_status status = n_tools ? attempt_tools(j, 0, n_tools, MR_TOOL_AS_GIVEN) : MR_OK;
    if (status == MR_OK) return MR_OK;
    for (size_t i = 0; i < n_tools && status != MR_ERR_MEMORY; i++) {
        mr_tool_form form = MR_TOOL_AS_GIVEN;
        while ((status = attempt_tools(j, i, 1, form)) == MR_ERR_ARGUMENT && form < MR_TOOL_OUTLINE)
            form++;
        if (status != MR_OK) break;
        if (!rewrite_tool(j, i, form)) status = MR_ERR_MEMORY;
        *changed |= form != MR_TOOL_AS_GIVEN;
    }
    return status == MR_ERR_MEMORY ? mr_fail_memory(err) : MR_OK;
}

/* ---- Naming what the template refuses -------------------------------------------------------- */

static json_t *first_messages(const job *j, size_t count)
{
    json_t *prefix = json_array();
    for (size_t i = 0; i < count; i++) json_array_append(prefix, json_array_get(j->messages, i));
    return prefix;
}

/* Whether the first `count` messages (or, for 0, a lone user message) fail with the same error. */
static bool refuses_alike(job *j, size_t count, const mr_error *refusal)
{
    json_t *prefix = first_messages(j, count);
    mr_marked_text text = {0};
    mr_error err;
    mr_status status = count ? mr_rendering_run(&text, j->rendering, prefix,
                                                j->rendering->variant->all_repairs, &err)
                             : mr_rendering_run_plain(&text, j->rendering, &err);
    mr_marked_text_release(&text);
    json_decref(prefix);
    return status != MR_OK && !strcmp(err.message, refusal->message);
}

/* A template that knows no tools refuses a result as a turn out of order, which hides the cause. So
 * if the first `count` messages lose the tools or a call, that loss replaces the refusal. */
static bool name_earlier_loss(job *j, size_t count, mr_error *refusal)
{
    json_t *prefix = first_messages(j, count);
    mr_trace trace;
    mr_marked_text text = {0};
    bool is_lost = mr_trace_init(&trace, prefix, j->tools, NULL) == MR_OK &&
                   (!j->tools || !json_object_set(j->traced.variables, "tools", trace.tools)) &&
                   mr_rendering_run(&text, &j->traced, trace.messages,
                                    j->rendering->variant->all_repairs, NULL) == MR_OK &&
                   mr_trace_check(&trace, mr_slice_buffer(&text.text), refusal) != MR_OK;
    mr_marked_text_release(&text);
    mr_trace_release(&trace);
    json_decref(prefix);
    return is_lost;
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
    if (has_steps(j) && !(taken && name_earlier_loss(j, taken, refusal)))
        mr_error_prefix(refusal, "messages[%zu]", taken);
}

/* ---- The attempts ---------------------------------------------------------------------------- */

static mr_status prepare(job *j, const json_t *chat, mr_error *err)
{
    const mr_rendering *rendering = j->rendering;
    json_t *tools = mr_chat_tools(chat);
    MR_TRY(mr_messages_adapt(&j->messages, json_object_get(chat, "messages"),
                             &rendering->variant->style, err));
    if (rendering->continues) MR_TRY(mr_continuation_tag(j->messages, err));
    MR_TRY(mr_trace_init(&j->trace, j->messages, tools, err));
    j->traced = (mr_rendering){.variant = rendering->variant,
                               .variables = mr_json_copy_object(rendering->variables)};
    if (!j->traced.variables) return mr_fail_memory(err);
    /* Tools that "chat_template_kwargs" has replaced are lost, and so get no tags. */
    if (!tools || json_object_get(rendering->variables, "tools") != tools) return MR_OK;
    j->tools = json_array();
    return json_array_extend(j->tools, tools) ? mr_fail_memory(err) : MR_OK;
}

/* The first attempt applies the fewest repairs, so a conversation that transformers renders without
 * loss gives the same prompt here. */
static mr_status render(mr_marked_text *out, job *j, mr_error *err)
{
    const mr_variant *variant = j->rendering->variant;
    mr_status status = attempt(out, j, variant->usual_repairs, err);
    if (status == MR_ERR_ARGUMENT && has_steps(j)) {
        bool changed;
        MR_TRY(repair_tools(&changed, j, err));
        if (changed) status = attempt(out, j, variant->usual_repairs, err);
    }
    if (status == MR_ERR_ARGUMENT && has_steps(j))
        status = attempt(out, j, variant->all_repairs, err);
    if (j->refused && err && has_steps(j)) name_culprit(j, err);
    return status;
}

mr_status mr_render_lossless(mr_marked_text *out, mr_rendering *rendering, const json_t *chat,
                             mr_error *err)
{
    job j = {.rendering = rendering};
    mr_status status = prepare(&j, chat, err);
    if (status == MR_OK) status = render(out, &j, err);
    if (status == MR_OK && rendering->continues) status = mr_continuation_cut(out, err);
    json_decref(j.messages);
    json_decref(j.tools);
    json_decref(j.traced.variables);
    mr_trace_release(&j.trace);
    return status;
}
