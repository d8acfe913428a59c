#include "text/chat/repairs/tools.h"

#include "text/chat/repairs/passes.h"

static json_t *outline_property(const json_t *given)
{
    const json_t *type = json_object_get(given, "type");
    mr_buffer description = {0};
    mr_json_append(&description, mr_json_field(given, "description"));
    return json_pack("{s:O*, s:o}", "type", json_is_string(type) ? type : NULL, "description",
                     mr_json_take_string(&description));
}

static json_t *outline_schema(mr_repairer *r, const json_t *schema)
{
    json_t *given = json_object_get(schema, "properties"), *properties = json_object();
    for (void *at = json_object_iter(given); at; at = json_object_iter_next(given, at))
        put(r, properties, json_object_iter_key(at), outline_property(json_object_iter_value(at)));
    const json_t *required = json_object_get(schema, "required");
    return json_pack("{s:s, s:o, s:O*}", "type", "object", "properties", properties, "required",
                     json_is_array(required) ? required : NULL);
}

bool mr_tools_rewrite(json_t *tools, size_t index, mr_tool_form form)
{
    if (form == MR_TOOL_AS_GIVEN) return true;
    mr_repairer r = {0};
    json_t *tool = mr_tool_wrap(json_array_get(tools, index));
    json_t *function = json_object_get(tool, "function");
    const json_t *schema = mr_json_field(function, "parameters");
    mr_buffer description = {0};
    mr_json_append(&description, mr_json_field(function, "description"));
    if (form == MR_TOOL_OUTLINE && schema) {
        if (description.length) mr_buffer_append_byte(&description, '\n');
        mr_buffer_append_string(&description, "The parameters, as JSON Schema: ");
        mr_json_append(&description, schema);
    }
    put(&r, function, "description", mr_json_take_string(&description));
    if (form == MR_TOOL_OUTLINE || !schema)
        put(&r, function, "parameters", outline_schema(&r, schema));
    return !json_array_set_new(tools, index, tool) && !r.failed;
}
