#include "server/request/template_kwargs.h"

#include <string.h>

#define KWARGS "chat_template_kwargs"

/* A variable that the conversation sets, as a field of its own or in its kwargs; or NULL. */
static const json_t *asked(const json_t *chat, const char *name)
{
    const json_t *value = mr_json_field(chat, name);
    return value ? value : mr_json_field(json_object_get(chat, KWARGS), name);
}

static bool is_none(const json_t *effort)
{
    return json_is_string(effort) && !strcmp(json_string_value(effort), "none");
}

/* Whether a default must give way. A default effort stays if the request only turns reasoning on.
 */
static bool gives_way(const json_t *chat, const char *name, const json_t *value)
{
    if (mr_json_field(json_object_get(chat, KWARGS), name)) return true;
    const json_t *effort = asked(chat, "reasoning_effort"), *on = asked(chat, "enable_thinking");
    if (!on && json_is_boolean(asked(chat, "thinking"))) on = asked(chat, "thinking");
    if (!strcmp(name, "reasoning_effort"))
        return effort || json_is_false(on) || (on && is_none(value));
    bool is_switch = !strcmp(name, "enable_thinking") || !strcmp(name, "thinking");
    return is_switch && json_is_boolean(value) && (effort || on);
}

bool api_add_template_kwargs(json_t *chat, json_t *defaults)
{
    json_t *own = mr_json_field(chat, KWARGS);
    if (!defaults || (own && !json_is_object(own))) return true; /* the library refuses that */
    json_t *merged = json_object(), *value;
    bool failed = own && json_object_update(merged, own);
    const char *name;
    json_object_foreach(defaults, name, value)
    {
        if (!gives_way(chat, name, value)) failed |= json_object_set(merged, name, value) != 0;
    }
    return !json_object_set_new(chat, KWARGS, merged) && !failed;
}
