#include "text/chat/variant.h"

#include "base/error.h"

/* These role names count as trusted, since some templates build a control token from the role, as
 * in '<|' + role + '|>'. They are the first items of `trusted`. */
static const char *const KNOWN_ROLES[] = {"system", "developer", "user", "assistant", "tool"};

mr_status mr_variant_compile(mr_variant *out, mr_slice source, json_t *tokens, mr_error *err)
{
    *out = (mr_variant){
        .source = mr_copy(source.data, source.length),
        .defaults = json_pack("{s:n, s:n}", "tools", "documents"),
        .trusted = json_array(),
    };
    int failed = !out->source || json_object_update(out->defaults, tokens);
    for (size_t i = 0; i < MR_COUNT(KNOWN_ROLES); i++)
        failed |= json_array_append_new(out->trusted, json_string(KNOWN_ROLES[i]));
    for (void *at = json_object_iter(tokens); at; at = json_object_iter_next(tokens, at))
        failed |= json_array_append(out->trusted, json_object_iter_value(at));
    if (failed) return mr_fail_memory(err);
    out->style.source = out->source;
    mr_reply_form_detect(&out->form, &(mr_prompt){.source = out->source}, NULL);
    if (!mr_repairs_add_trusted(out->trusted, out->form.calls)) return mr_fail_memory(err);
    mr_status status = mr_jinja_compile(&out->jinja, source.data, source.length, err);
    if (status != MR_OK) mr_error_prefix(err, "chat template");
    return status;
}

void mr_variant_release(mr_variant *variant)
{
    mr_free(variant->source);
    mr_jinja_free(variant->jinja);
    json_decref(variant->defaults);
    json_decref(variant->trusted);
}

mr_status mr_rendering_init(mr_rendering *out, const mr_variant *variant, const json_t *chat,
                            mr_error *err)
{
    json_t *variables = mr_json_copy_object(variant->defaults), *tools = mr_chat_tools(chat);
    json_t *extra = mr_json_field(chat, "chat_template_kwargs");
    bool generate = !json_is_false(json_object_get(chat, "add_generation_prompt"));
    *out = (mr_rendering){.variant = variant, .variables = variables};
    bool failed = json_object_set_new(variables, "add_generation_prompt", json_boolean(generate)) ||
                  (tools && json_object_set(variables, "tools", tools)) ||
                  (extra && json_object_update(variables, extra));
    return failed ? mr_fail_memory(err) : MR_OK;
}

mr_status mr_rendering_adopt(mr_rendering *rendering, const json_t *chat, const char *name,
                             mr_error *err)
{
    json_t *variables = rendering->variables;
    json_t *value = mr_json_field(chat, name), *variable = mr_json_field(variables, name);
    if (value && variable && !json_equal(value, variable))
        return mr_fail(err, MR_ERR_ARGUMENT, "%s contradicts its value in chat_template_kwargs",
                       name);
    return value && json_object_set(variables, name, value) ? mr_fail_memory(err) : MR_OK;
}

static bool trust_roles(json_t *messages, const json_t *trusted)
{
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        for (size_t j = 0; j < MR_COUNT(KNOWN_ROLES); j++)
            if (json_equal(json_object_get(message, "role"), json_array_get(trusted, j)) &&
                json_object_set(message, "role", json_array_get(trusted, j)))
                return false;
    }
    return true;
}

mr_status mr_rendering_run(mr_marked_text *out, mr_rendering *rendering, json_t *messages,
                           unsigned repairs, mr_error *err)
{
    const mr_variant *variant = rendering->variant;
    mr_marked_text_release(out);
    json_t *repaired = mr_messages_repair(messages, repairs, variant->form.calls, variant->trusted);
    if (json_object_set_new(rendering->variables, "messages", repaired) ||
        !trust_roles(repaired, variant->trusted))
        return mr_fail_memory(err);
    mr_status status = mr_jinja_render(out, variant->jinja, rendering->variables, variant->trusted,
                                       &rendering->steps, err);
    if (status != MR_OK) mr_error_prefix(err, "chat template");
    return status;
}

mr_status mr_rendering_run_plain(mr_marked_text *out, mr_rendering *rendering, mr_error *err)
{
    json_t *messages = json_pack("[{s:s, s:s}]", "role", "user", "content", "?");
    mr_status status = mr_rendering_run(out, rendering, messages, 0, err);
    json_decref(messages);
    return status;
}
