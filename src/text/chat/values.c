#include "text/chat/values.h"

#include "text/jinja/jinja.h"

bool mr_json_is_set(const json_t *value)
{
    return json_is_true(value) || json_string_length(value) || json_array_size(value) ||
           json_object_size(value);
}

/* Goes through our Jinja's `tojson`, because jansson would write 0.1 as 0.10000000000000001. */
void mr_json_append(mr_buffer *out, const json_t *value)
{
    if (!value || json_is_string(value)) {
        mr_slice_append(out, mr_json_slice(value));
        return;
    }
    static const char SOURCE[] = "{{ value | tojson }}";
    json_t *variables = json_pack("{s:O}", "value", value);
    mr_jinja *jinja = NULL;
    mr_marked_text text = {0};
    out->failed |= !variables || mr_jinja_compile(&jinja, SOURCE, strlen(SOURCE), NULL) != MR_OK ||
                   mr_jinja_render(&text, jinja, variables, NULL, &(size_t){0}, NULL) != MR_OK;
    mr_slice_append(out, mr_slice_buffer(&text.text));
    mr_marked_text_release(&text);
    mr_jinja_free(jinja);
    json_decref(variables);
}

json_t *mr_json_take_string(mr_buffer *buffer)
{
    mr_slice text = mr_slice_buffer(buffer);
    json_t *string = buffer->failed ? NULL : json_stringn_nocheck(text.data, text.length);
    mr_buffer_release(buffer);
    return string;
}

/* json_copy() silently omits a member when an allocation fails, so the size is checked. */
json_t *mr_json_copy_object(json_t *object)
{
    json_t *copy = json_copy(object);
    if (json_object_size(copy) == json_object_size(object)) return copy;
    json_decref(copy);
    return NULL;
}

json_t *mr_tool_wrap(json_t *tool)
{
    json_t *function = mr_json_field(tool, "function"), *id = json_object_get(tool, "id");
    json_t *copy = function ? mr_json_copy_object(tool) : json_pack("{s:O*}", "id", id);
    int failed = json_object_set_new(copy, "type", json_string("function"));
    failed |=
        json_object_set_new(copy, "function", mr_json_copy_object(function ? function : tool));
    if (!failed) return copy;
    json_decref(copy);
    return NULL;
}
