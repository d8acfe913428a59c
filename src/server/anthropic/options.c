#include "server/anthropic/options.h"

#include <string.h>

#include "base/memory.h"

/* Gives a field of chat completions the `value`, which it takes over, that translates the field
 * `name` of `owner`. A request that has both fields would lose one. */
static void translate(api_fields request, const char *chat_name, json_t *value, api_fields owner,
                      const char *name)
{
    const json_t *other = api_get(request, chat_name);
    if (value && other && !json_equal(value, other))
        api_refuse(owner, name, "contradicts %s", chat_name);
    api_set(request, chat_name, value);
}

static void refuse_hosted_features(api_fields request)
{
    static const char *const NAMES[] = {"compaction", "container", "mcp_servers", "resumption",
                                        "thread"};
    for (size_t i = 0; i < MR_COUNT(NAMES); i++) {
        const json_t *value = api_get(request, NAMES[i]);
        if (value && (!json_is_array(value) || json_array_size(value)))
            api_refuse(request, NAMES[i], "is not supported");
    }
}

static void translate_stops(api_fields request)
{
    json_t *stops = api_get_array(request, "stop_sequences");
    for (size_t i = 0; i < json_array_size(stops); i++)
        if (!json_is_string(json_array_get(stops, i)))
            api_refuse(request, "stop_sequences", "must be an array of strings");
    if (stops) translate(request, "stop", json_incref(stops), request, "stop_sequences");
    api_remove(request, "stop_sequences");
}

static bool translate_thinking(api_fields request)
{
    enum { ENABLED, ADAPTIVE, DISABLED };
    static const char *const TYPES[] = {"enabled", "adaptive", "disabled", NULL};
    api_fields thinking = api_get_object(request, "thinking");
    if (!thinking.object || !api_require(thinking, "type")) return false;
    int type = api_get_enum(thinking, "type", TYPES, ADAPTIVE);
    translate(request, "enable_thinking", json_boolean(type != DISABLED), thinking, "type");
    if (type == ENABLED) api_require(thinking, "budget_tokens");
    int64_t budget = api_get_int(thinking, "budget_tokens", -1, 0, INT32_MAX);
    if (budget >= 0 && type != DISABLED)
        translate(request, "thinking_token_budget", json_integer(budget), thinking,
                  "budget_tokens");

    /* The other ways to display it are summaries, for which the reasoning itself stands. */
    const char *display = api_get_string(thinking, "display");
    bool omitted = display && !strcmp(display, "omitted");
    api_remove(request, "thinking");
    return omitted;
}

static void translate_format(api_fields request, api_fields format)
{
    static const char *const TYPES[] = {"json_schema", NULL};
    if (!format.object) return;
    api_require(format, "type");
    api_get_enum(format, "type", TYPES, 0);
    api_require(format, "schema");
    json_t *schema = api_get_object(format, "schema").object;
    if (!schema) return;
    translate(request, "response_format",
              json_pack("{ss s{sO sb}}", "type", "json_schema", "json_schema", "schema", schema,
                        "strict", true),
              format, NULL);
}

static void translate_output_config(api_fields request)
{
    api_fields config = api_get_object(request, "output_config");
    json_t *effort = api_get_text(config, "effort");
    if (effort) translate(request, "reasoning_effort", json_incref(effort), config, "effort");
    if (api_get(config, "task_budget")) api_refuse(config, "task_budget", "is not supported");
    translate_format(request, api_get_object(config, "format"));
    translate_format(request, api_get_object(request, "output_format")); /* its name in the beta */
    api_remove(request, "output_config");
    api_remove(request, "output_format");
}

bool anthropic_translate_options(api_fields request)
{
    refuse_hosted_features(request);
    translate_stops(request);
    translate_output_config(request);
    return translate_thinking(request);
}

/* How many of the latest assistant messages with reasoning keep it under this edit. */
static int64_t read_kept_thinking(api_fields edit)
{
    enum { ALL, TURNS };
    static const char *const KEEP_ALL[] = {"all", NULL};
    static const char *const TYPES[] = {"all", "thinking_turns", NULL};
    if (!api_get(edit, "keep")) return 1;
    if (json_is_string(api_get(edit, "keep"))) {
        api_get_enum(edit, "keep", KEEP_ALL, ALL);
        return INT64_MAX;
    }
    api_fields keep = api_get_object(edit, "keep");
    api_require(keep, "type");
    if (api_get_enum(keep, "type", TYPES, ALL) == ALL) return INT64_MAX;
    api_require(keep, "value");
    return api_get_int(keep, "value", 1, 1, INT64_MAX);
}

void anthropic_manage_context(api_fields request)
{
    static const char *const EDITS[] = {"clear_thinking_20251015", NULL};
    api_fields management = api_get_object(request, "context_management");
    size_t n_edits = json_array_size(api_get_array(management, "edits"));
    int64_t kept = INT64_MAX;
    for (size_t i = 0; i < n_edits && !request.error->status; i++) {
        api_fields edit = api_get_item(management, "edits", i);
        api_require(edit, "type");
        api_get_enum(edit, "type", EDITS, 0);
        int64_t count = read_kept_thinking(edit);
        if (count < kept) kept = count;
    }

    const json_t *messages = api_get(request, "messages");
    for (size_t i = json_array_size(messages); i--;) {
        json_t *message = json_array_get(messages, i);
        if (json_object_get(message, "reasoning_content") && kept-- <= 0)
            json_object_del(message, "reasoning_content");
    }
}
