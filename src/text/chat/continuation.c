#include "text/chat/continuation.h"

#include "base/error.h"
#include "text/jinja/values/unicode.h"

#define FIELD "continue_final_message"

/* A space follows the tag, and shows whether the template trims the message. */
#define TAG "CONTINUE_FINAL_MESSAGE_TAG"

mr_status mr_continuation_read(mr_rendering *rendering, const json_t *chat, mr_error *err)
{
    MR_TRY(mr_rendering_adopt(rendering, chat, FIELD, err));
    const json_t *wish = mr_json_field(rendering->variables, FIELD);
    if (wish && !json_is_boolean(wish))
        return mr_fail(err, MR_ERR_ARGUMENT, FIELD " should be true or false");
    rendering->continues = json_is_true(wish);
    json_object_del(rendering->variables, FIELD); /* transformers does not pass it on */
    if (!rendering->continues) return MR_OK;

    const json_t *extra = json_object_get(chat, "chat_template_kwargs");
    if (json_is_true(json_object_get(chat, "add_generation_prompt")) ||
        json_is_true(json_object_get(extra, "add_generation_prompt")))
        return mr_fail(err, MR_ERR_ARGUMENT,
                       FIELD " contradicts add_generation_prompt, which begins a new message");
    return json_object_set(rendering->variables, "add_generation_prompt", json_false())
               ? mr_fail_memory(err)
               : MR_OK;
}

mr_status mr_continuation_tag(json_t *messages, mr_error *err)
{
    json_t *holder = json_array_get(messages, json_array_size(messages) - 1);
    const char *key = "content";
    if (mr_message_n_calls(holder))
        return mr_fail(err, MR_ERR_ARGUMENT, FIELD ": the last message ends in tool_calls");
    if (mr_message_has_parts(holder)) {
        json_t *parts = json_deep_copy(json_object_get(holder, key));
        if (json_object_set_new(holder, key, parts)) return mr_fail_memory(err);
        holder = json_array_get(parts, json_array_size(parts) - 1);
        key = "text";
    }
    if (!json_is_string(json_object_get(holder, key)))
        return mr_fail(err, MR_ERR_ARGUMENT, FIELD ": the last message has no text to continue");
    mr_buffer text = {0};
    mr_slice_append(&text, mr_json_slice(json_object_get(holder, key)));
    mr_buffer_append_string(&text, TAG " ");
    return json_object_set_new(holder, key, mr_json_take_string(&text)) ? mr_fail_memory(err)
                                                                        : MR_OK;
}

/* The length of `text` after Python's rstrip(). */
static size_t stripped_length(py_text text)
{
    size_t length = text.length;
    for (size_t at = length; at && mr_py_in_class(mr_py_previous(text, &at), PY_SPACE);)
        length = at;
    return length;
}

mr_status mr_continuation_cut(mr_marked_text *prompt, mr_error *err)
{
    mr_slice text = mr_slice_buffer(&prompt->text), tag = mr_slice_of(TAG);
    size_t end = text.length;
    while (end && !mr_slice_ends(mr_slice_part(text, 0, end), tag)) end--;
    if (!end)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       FIELD ": the model's chat template leaves out the end of the last message");
    size_t length = end - tag.length;
    if (text.data[end] != ' ')
        length = stripped_length((py_text){.data = text.data, .length = length});
    mr_buffer_truncate(&prompt->text, length);
    while (prompt->n_marks && prompt->marks[prompt->n_marks - 1].start >= length) prompt->n_marks--;
    if (prompt->n_marks && prompt->marks[prompt->n_marks - 1].end > length)
        prompt->marks[prompt->n_marks - 1].end = length;
    return MR_OK;
}
