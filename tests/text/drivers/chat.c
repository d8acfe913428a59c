/* Makes many chats in one process, through the public interface. Standard input is {"folder",
 * "source"?, "encode"?, "chats": [JSON text]}. Standard output has, for each chat, {"text"}, with
 * "ids" and the reply's "reasoning_state" if "encode" is true; or {"status", "error"}. */
#include "model/chat.h"

#include <stdio.h>

static mr_status describe(json_t *result, const mr_chat *chat, bool encode, mr_error *err)
{
    size_t length;
    const char *text = mr_chat_prompt(&length, chat);
    json_object_set_new(result, "text", json_stringn(text, length));
    if (!encode) return MR_OK;
    int32_t *ids;
    mr_status status = mr_chat_encode(&ids, &length, chat, false, 0, err);
    json_t *list = json_array();
    for (size_t i = 0; i < length; i++) json_array_append_new(list, json_integer(ids[i]));
    json_object_set_new(result, "ids", list);
    json_object_set_new(result, "reasoning_state", json_integer(chat->form.reasoning_state));
    mr_free(ids);
    return status;
}

int main(void)
{
    json_t *job = json_loadf(stdin, 0, NULL), *chats = json_object_get(job, "chats");
    mr_model_options options = {.size = sizeof options,
                                .without_weights = true,
                                .chat_template = json_string_value(json_object_get(job, "source"))};
    mr_model *model;
    mr_error err;
    if (mr_model_open(&model, json_string_value(json_object_get(job, "folder")), &options, &err)) {
        fprintf(stderr, "%s\n", err.message);
        json_decref(job);
        return 1;
    }
    json_t *results = json_array();
    for (size_t i = 0; i < json_array_size(chats); i++) {
        json_t *result = json_object();
        mr_chat *chat;
        mr_status status =
            mr_chat_create(&chat, model, json_string_value(json_array_get(chats, i)), &err);
        if (status == MR_OK)
            status = describe(result, chat, json_is_true(json_object_get(job, "encode")), &err);
        json_array_append_new(results, status == MR_OK ? json_incref(result)
                                                       : json_pack("{s:i, s:s}", "status", status,
                                                                   "error", err.message));
        json_decref(result);
        mr_chat_free(chat);
    }
    int failed = json_dumpf(results, stdout, 0);
    mr_model_free(model);
    json_decref(results);
    json_decref(job);
    return failed != 0;
}
