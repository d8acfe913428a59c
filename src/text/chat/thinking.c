#include "text/chat/thinking.h"

#include "base/error.h"

static mr_slice effort_of(const mr_rendering *rendering)
{
    return mr_json_slice(json_object_get(rendering->variables, "reasoning_effort"));
}

/* Whether the template itself handles a reasoning_effort of "none". */
static bool knows_no_effort(const char *source)
{
    return strstr(source, "reasoning_effort") && mr_source_names(source, "none");
}

static mr_status set_switch(mr_rendering *rendering, bool on, mr_error *err)
{
    const char *source = rendering->variant->source;
    json_t *variables = rendering->variables;
    int failed = json_object_set(variables, "enable_thinking", json_boolean(on));
    const json_t *thinking = json_object_get(variables, "thinking");
    if (!strstr(source, "enable_thinking") && (!thinking || json_is_boolean(thinking)))
        failed |= json_object_set(variables, "thinking", json_boolean(on));
    if (!on && knows_no_effort(source))
        failed |= json_object_set_new(variables, "reasoning_effort", json_string("none"));
    return failed ? mr_fail_memory(err) : MR_OK;
}

static mr_status adopt_field(json_t *variables, const json_t *chat, const char *name, mr_error *err)
{
    json_t *value = mr_json_field(chat, name), *variable = mr_json_field(variables, name);
    if (value && variable && !json_equal(value, variable))
        return mr_fail(err, MR_ERR_ARGUMENT, "%s contradicts its value in chat_template_kwargs",
                       name);
    return value && json_object_set(variables, name, value) ? mr_fail_memory(err) : MR_OK;
}

mr_status mr_thinking_translate(mr_rendering *rendering, const json_t *chat, mr_error *err)
{
    const json_t *level = mr_json_field(chat, "reasoning_effort");
    if (level && !json_is_string(level))
        return mr_fail(err, MR_ERR_ARGUMENT, "reasoning_effort should be a string");
    MR_TRY(adopt_field(rendering->variables, chat, "reasoning_effort", err));
    MR_TRY(adopt_field(rendering->variables, chat, "enable_thinking", err));
    const json_t *wish = mr_json_field(rendering->variables, "enable_thinking");
    const json_t *thinking = json_object_get(rendering->variables, "thinking");
    mr_slice effort = effort_of(rendering);
    if (wish && !json_is_boolean(wish))
        return mr_fail(err, MR_ERR_ARGUMENT, "enable_thinking should be true or false");
    if (wish && json_is_boolean(thinking) && wish != thinking)
        return mr_fail(err, MR_ERR_ARGUMENT, "enable_thinking contradicts thinking");
    if (json_is_boolean(thinking)) wish = thinking;
    if (json_is_true(wish) && mr_slice_is(effort, "none"))
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "reasoning_effort is \"none\", but enable_thinking or thinking is true");
    if (!wish && !effort.length) return MR_OK;
    return set_switch(rendering, wish ? json_is_true(wish) : !mr_slice_is(effort, "none"), err);
}

/* Renders the last messages again with the current variables, and says whether the output differs
 * from `before`. A template error counts as a difference. */
static mr_status changes(bool *changed, const mr_marked_text *before, mr_rendering *rendering,
                         mr_error *err)
{
    mr_marked_text after = {0};
    mr_status status = mr_rendering_run(&after, rendering,
                                        json_object_get(rendering->variables, "messages"), 0, NULL);
    *changed = !mr_slice_equal(mr_slice_buffer(&before->text), mr_slice_buffer(&after.text));
    mr_marked_text_release(&after);
    return status == MR_ERR_MEMORY ? mr_fail_memory(err) : MR_OK;
}

/* Whether reasoning is off in `prompt`: either enable_thinking changes the prompt, or the template
 * reasons only when that is set to true. */
static mr_status is_off(bool *off, const mr_prompt *prompt, mr_rendering *rendering, mr_error *err)
{
    MR_TRY(set_switch(rendering, true, err));
    MR_TRY(changes(off, &prompt->marked, rendering, err));
    if (*off) return MR_OK;
    if (json_object_set(rendering->variables, "tools", json_null())) return mr_fail_memory(err);
    mr_marked_text on = {0};
    mr_status status = mr_rendering_run_plain(&on, rendering, err);
    json_object_del(rendering->variables, "enable_thinking");
    json_object_del(rendering->variables, "thinking");
    if (status != MR_ERR_MEMORY) status = changes(off, &on, rendering, err);
    mr_marked_text_release(&on);
    return status;
}

static mr_status enforce_off(mr_prompt *prompt, const mr_reply_form *form, mr_rendering *rendering,
                             mr_error *err)
{
    if (form->reasoning_state == MR_REASONING_NONE || knows_no_effort(prompt->source)) return MR_OK;
    if (form->reasoning_state == MR_REASONING_OPTIONAL && form->calls->style != MR_CALL_HARMONY) {
        bool off;
        MR_TRY(is_off(&off, prompt, rendering, err));
        /* If the template has no switch, append an empty reasoning block, which is how templates
         * with a switch turn reasoning off. A model that reasons only on request needs none. */
        const mr_reasoning_syntax *syntax = form->reasoning;
        if (!off)
            mr_buffer_printf(&prompt->marked.text, "%s%s%s%s", syntax->open, syntax->gap,
                             syntax->close, syntax->gap);
        return prompt->marked.text.failed ? mr_fail_memory(err) : MR_OK;
    }
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "%s is not supported: this model's chat template cannot turn reasoning off",
                   mr_slice_is(effort_of(rendering), "none") ? "reasoning_effort \"none\""
                                                             : "enable_thinking false");
}

/* Checks that reasoning_effort affects the prompt. For a template with an on/off switch but no
 * levels, any level means "on". */
static mr_status enforce_level(const mr_prompt *prompt, mr_rendering *rendering, mr_error *err)
{
    if (json_object_set_new(rendering->variables, "reasoning_effort", json_string("none")))
        return mr_fail_memory(err);
    bool changed;
    MR_TRY(set_switch(rendering, false, err));
    MR_TRY(changes(&changed, &prompt->marked, rendering, err));
    if (changed) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "reasoning_effort is not supported: it has no effect on this model's chat "
                   "template");
}

mr_status mr_thinking_enforce(mr_prompt *prompt, mr_rendering *rendering, const json_t *chat,
                              mr_error *err)
{
    const json_t *variables = rendering->variables;
    mr_reply_form form;
    mr_reply_form_detect(&form, prompt, NULL);
    if (json_is_false(json_object_get(variables, "add_generation_prompt"))) return MR_OK;
    /* For a model without reasoning, these kwargs are just variables that its template does not
     * read. */
    if (!form.reasoning && !mr_json_field(chat, "reasoning_effort")) return MR_OK;
    rendering->steps = 0;
    if (json_is_false(json_object_get(variables, "enable_thinking")))
        return enforce_off(prompt, &form, rendering, err);
    return effort_of(rendering).length ? enforce_level(prompt, rendering, err) : MR_OK;
}
