#include "text/chat/thinking.h"

#include "base/error.h"

/* ---- Levels of effort ------------------------------------------------------------------------ */

enum { NO_EFFORT, MINIMAL, LOW, MEDIUM, HIGH, XHIGH, MAX_EFFORT, N_EFFORTS };
static const char *const EFFORTS[N_EFFORTS] = {"none", "minimal", "low", "medium",
                                               "high", "xhigh",   "max"};

/* The index of `word` in `words`, or `count`. */
static int find_word(const char *const *words, int count, mr_slice word)
{
    int i = 0;
    while (i < count && !mr_slice_is(word, words[i])) i++;
    return i;
}

static mr_slice effort_of(const mr_rendering *rendering)
{
    return mr_json_slice(json_object_get(rendering->variables, "reasoning_effort"));
}

/* The template's own variable for the level. Muse Glimmer's has another name for it. */
static const char *effort_variable(const mr_variant *variant)
{
    return strstr(variant->source, "reasoning_strength") ? "reasoning_strength"
                                                         : "reasoning_effort";
}

static mr_status set_effort(mr_rendering *rendering, int level, mr_error *err)
{
    return json_object_set_new(rendering->variables, effort_variable(rendering->variant),
                               json_string(EFFORTS[level]))
               ? mr_fail_memory(err)
               : MR_OK;
}

static mr_status probe_default(mr_variant *variant, mr_rendering *rendering, mr_error *err)
{
    mr_marked_text unset = {0}, none = {0};
    mr_status status = mr_rendering_run_plain(&unset, rendering, NULL);
    if (status == MR_OK) status = set_effort(rendering, NO_EFFORT, NULL);
    if (status == MR_OK) status = mr_rendering_run_plain(&none, rendering, NULL);
    variant->defaults_to_no_effort = status == MR_OK && mr_slice_equal(mr_slice_buffer(&unset.text),
                                                                       mr_slice_buffer(&none.text));
    mr_marked_text_release(&unset);
    mr_marked_text_release(&none);
    return status == MR_ERR_MEMORY ? mr_fail_memory(err) : MR_OK;
}

/* A template may print whatever level it is given, as gpt-oss's does. Its model is then taken to
 * know OpenAI's original three, and any other that the source names. */
mr_status mr_thinking_probe(mr_variant *variant, mr_rendering *rendering, mr_error *err)
{
    if (!strstr(variant->source, effort_variable(variant))) return MR_OK;
    MR_TRY(probe_default(variant, rendering, err));
    for (int level = 0; level < N_EFFORTS; level++) {
        MR_TRY(set_effort(rendering, level, err));
        mr_marked_text text = {0};
        mr_status status = mr_rendering_run_plain(&text, rendering, NULL);
        mr_marked_text_release(&text);
        if (status == MR_ERR_MEMORY) return mr_fail_memory(err);
        if (status != MR_OK) continue;
        variant->rendered_efforts |= 1u << level;
        if ((level >= LOW && level <= HIGH) || mr_source_names(variant->source, EFFORTS[level]))
            variant->known_efforts |= 1u << level;
    }
    json_object_del(rendering->variables, effort_variable(variant));
    return MR_OK;
}

static bool knows_no_effort(const mr_variant *variant)
{
    return variant->known_efforts & 1u << NO_EFFORT;
}

/* Sets the known level nearest to `wanted`, and the higher of two that are as near. That is never
 * "none", which would turn reasoning off. */
static mr_status set_nearest_effort(mr_rendering *rendering, int wanted, mr_error *err)
{
    unsigned known = rendering->variant->known_efforts & ~(1u << NO_EFFORT);
    for (int distance = 0; distance < N_EFFORTS; distance++) {
        if (known & 1u << (wanted + distance)) return set_effort(rendering, wanted + distance, err);
        if (distance < wanted && known & 1u << (wanted - distance))
            return set_effort(rendering, wanted - distance, err);
    }
    return MR_OK;
}

/* A level in "chat_template_kwargs" is addressed to the template, so it stays if that renders it.
 */
static mr_status fit_effort(mr_rendering *rendering, const json_t *chat, mr_error *err)
{
    const mr_variant *variant = rendering->variant;
    mr_slice effort = effort_of(rendering);
    int level = find_word(EFFORTS, N_EFFORTS, effort);
    bool is_variable = !mr_json_field(chat, "reasoning_effort");
    if (level < N_EFFORTS)
        return is_variable && variant->rendered_efforts & 1u << level
                   ? set_effort(rendering, level, err)
                   : set_nearest_effort(rendering, level, err);
    if (is_variable || (variant->rendered_efforts && mr_source_names(variant->source, effort.data)))
        return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "reasoning_effort should be none, minimal, low, medium, high, xhigh or max");
}

/* ---- The request's hints --------------------------------------------------------------------- */

static bool has_switch(const mr_variant *variant)
{
    return strstr(variant->source, "enable_thinking");
}

/* Whether only a level turns reasoning on, as for Mistral Small 4. */
static bool needs_level(const mr_variant *variant)
{
    return !has_switch(variant) && knows_no_effort(variant) && variant->defaults_to_no_effort;
}

static mr_status set_switch(mr_rendering *rendering, bool on, mr_error *err)
{
    json_t *variables = rendering->variables;
    int failed = json_object_set(variables, "enable_thinking", json_boolean(on));
    const json_t *thinking = json_object_get(variables, "thinking");
    if (!has_switch(rendering->variant) && (!thinking || json_is_boolean(thinking)))
        failed |= json_object_set(variables, "thinking", json_boolean(on));
    return failed ? mr_fail_memory(err) : MR_OK;
}

static mr_status adopt_hints(mr_rendering *rendering, const json_t *chat, mr_error *err)
{
    static const char *const VERBOSITIES[] = {"low", "medium", "high"};
    enum { N_VERBOSITIES = MR_COUNT(VERBOSITIES) };
    const json_t *effort = mr_json_field(chat, "reasoning_effort");
    const json_t *verbosity = mr_json_field(chat, "verbosity");
    if (effort && !json_is_string(effort))
        return mr_fail(err, MR_ERR_ARGUMENT, "reasoning_effort should be a string");
    if (verbosity &&
        find_word(VERBOSITIES, N_VERBOSITIES, mr_json_slice(verbosity)) == N_VERBOSITIES)
        return mr_fail(err, MR_ERR_ARGUMENT, "verbosity should be low, medium or high");
    MR_TRY(mr_rendering_adopt(rendering, chat, "verbosity", err));
    MR_TRY(mr_rendering_adopt(rendering, chat, "reasoning_effort", err));
    return mr_rendering_adopt(rendering, chat, "enable_thinking", err);
}

mr_status mr_thinking_translate(mr_rendering *rendering, const json_t *chat, mr_error *err)
{
    MR_TRY(adopt_hints(rendering, chat, err));
    const json_t *wish = mr_json_field(rendering->variables, "enable_thinking");
    const json_t *thinking = json_object_get(rendering->variables, "thinking");
    bool has_effort = effort_of(rendering).length;
    bool no_effort = mr_slice_is(effort_of(rendering), "none");
    if (wish && !json_is_boolean(wish))
        return mr_fail(err, MR_ERR_ARGUMENT, "enable_thinking should be true or false");
    if (wish && json_is_boolean(thinking) && wish != thinking)
        return mr_fail(err, MR_ERR_ARGUMENT, "enable_thinking contradicts thinking");
    if (json_is_boolean(thinking)) wish = thinking;
    if (json_is_true(wish) && no_effort)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "reasoning_effort is \"none\", but enable_thinking or thinking is true");
    if (!wish && !has_effort) return MR_OK;

    bool on = wish ? json_is_true(wish) : !no_effort;
    MR_TRY(set_switch(rendering, on, err));
    if (has_effort) MR_TRY(fit_effort(rendering, chat, err));
    if (on && !has_effort && needs_level(rendering->variant))
        return set_nearest_effort(rendering, MEDIUM, err);
    if (on) return MR_OK;
    if (knows_no_effort(rendering->variant)) return set_effort(rendering, NO_EFFORT, err);
    return no_effort || !has_switch(rendering->variant)
               ? set_nearest_effort(rendering, MINIMAL, err)
               : MR_OK;
}

/* ---- Closing the reasoning ------------------------------------------------------------------- */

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

/* The prompt is made to end in an empty block of reasoning, which is how templates with a switch
 * turn reasoning off. Where a reply has messages that is an empty one, after which the model may
 * still choose between a call and its answer. */
mr_status mr_thinking_enforce(mr_prompt *prompt, mr_rendering *rendering, mr_error *err)
{
    if (!json_is_false(json_object_get(rendering->variables, "enable_thinking")) ||
        json_is_false(json_object_get(rendering->variables, "add_generation_prompt")) ||
        knows_no_effort(rendering->variant))
        return MR_OK;
    mr_reply_form form;
    mr_reply_form_detect(&form, prompt, NULL);
    const mr_reasoning_syntax *syntax = form.reasoning;
    mr_buffer *text = &prompt->marked.text;
    if (form.reasoning_state == MR_REASONING_NONE) return MR_OK;
    if (form.reasoning_state == MR_REASONING_OPEN) {
        mr_slice opened = mr_slice_trim(mr_prompt_ending(prompt));
        size_t end = opened.data + opened.length - text->data;
        mr_buffer_truncate(text, end - mr_slice_trim(mr_slice_of(syntax->open)).length);
    } else {
        bool off;
        rendering->steps = 0;
        MR_TRY(is_off(&off, prompt, rendering, err));
        if (off) return MR_OK;
    }
    mr_buffer_printf(text, "%s%s%s%s", syntax->open, syntax->gap, syntax->close, syntax->gap);
    return text->failed ? mr_fail_memory(err) : MR_OK;
}
