#include "text/chat/files.h"

#include <string.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/utf8.h"

static mr_status add_source(json_t *templates, const char *name, const char *text, size_t length,
                            const char *path, mr_error *err)
{
    static const char POINTER[] = "version https://git-lfs";
    if (mr_utf8_valid_length(text, length) < length)
        return mr_fail(err, MR_ERR_FORMAT, "%s is not UTF-8", path);
    if (length >= strlen(POINTER) && mr_same_bytes(text, POINTER, strlen(POINTER)))
        return mr_fail(err, MR_ERR_FORMAT,
                       "%s is a Git LFS pointer, not the file; run `git lfs pull`", path);
    bool failed = json_object_set_new(templates, name, json_stringn(text, length));
    return failed ? mr_fail_memory(err) : MR_OK;
}

static mr_status add_file(json_t *templates, const char *name, const char *folder,
                          const char *entry, mr_error *err)
{
    char *path = mr_format("%s/%s", folder, entry);
    if (!path) return mr_fail_memory(err);
    char *text = NULL;
    size_t length = 0;
    mr_status status = mr_is_entry(path) ? mr_file_read_text(&text, &length, path, err) : MR_OK;
    if (text) status = add_source(templates, name, text, length, path, err);
    mr_free(text);
    mr_free(path);
    return status;
}

/* A "chat_template" field holds one source, or several by name in an array or an object. */
static mr_status add_field(json_t *templates, const json_t *config, const char *file, mr_error *err)
{
    json_t *field = mr_json_field(config, "chat_template");
    if (!field) return MR_OK;
    if (json_is_object(field))
        return json_object_update(templates, field) ? mr_fail_memory(err) : MR_OK;
    if (!json_is_array(field))
        return json_object_set(templates, "default", field) ? mr_fail_memory(err) : MR_OK;
    for (size_t i = 0; i < json_array_size(field); i++) {
        const char *name = json_string_value(json_object_get(json_array_get(field, i), "name"));
        json_t *source = json_object_get(json_array_get(field, i), "template");
        if (!name || !source)
            return mr_fail(err, MR_ERR_FORMAT,
                           "%s: chat_template[%zu] should have a \"name\" and a \"template\"", file,
                           i);
        if (json_object_set(templates, name, source)) return mr_fail_memory(err);
    }
    return MR_OK;
}

static mr_status find_templates(json_t *templates, const json_t *config, const char *folder,
                                mr_error *err)
{
    MR_TRY(add_file(templates, "default", folder, "chat_template.jinja", err));
    MR_TRY(
        add_file(templates, "tool_use", folder, "additional_chat_templates/tool_use.jinja", err));
    if (!json_object_size(templates))
        MR_TRY(add_field(templates, config, "tokenizer_config.json", err));
    if (json_object_size(templates)) return MR_OK;
    json_t *processor;
    MR_TRY(mr_json_load_optional(&processor, folder, "chat_template.json", err));
    mr_status status = add_field(templates, processor, "chat_template.json", err);
    json_decref(processor);
    return status;
}

/* A token is a string, or an object with one as its "content". */
static mr_status add_tokens(json_t *tokens, json_t *fields, bool any_name, mr_error *err)
{
    for (void *at = json_object_iter(fields); at; at = json_object_iter_next(fields, at)) {
        const char *name = json_object_iter_key(at), *suffix = strrchr(name, '_');
        if (!any_name && (!suffix || strcmp(suffix, "_token") != 0)) continue;
        json_t *token = json_object_iter_value(at);
        if (json_is_object(token)) token = json_object_get(token, "content");
        if (json_is_string(token) && json_object_set(tokens, name, token))
            return mr_fail_memory(err);
    }
    return any_name
               ? MR_OK
               : add_tokens(tokens, json_object_get(fields, "extra_special_tokens"), true, err);
}

static mr_status find_tokens(json_t *tokens, json_t *config, const char *folder, mr_error *err)
{
    MR_TRY(add_tokens(tokens, config, false, err));
    /* transformers reads special_tokens_map.json only if the config is too old to have
     * added_tokens_decoder, and the map then overrides the config. */
    if (json_object_get(config, "added_tokens_decoder")) return MR_OK;
    json_t *map;
    MR_TRY(mr_json_load_optional(&map, folder, "special_tokens_map.json", err));
    mr_status status = add_tokens(tokens, map, false, err);
    json_decref(map);
    return status;
}

mr_status mr_chat_files_read(json_t **templates, json_t **tokens, const char *folder, mr_error *err)
{
    json_t *config = NULL;
    *templates = json_object();
    *tokens = json_object();
    mr_status status = *templates && *tokens
                           ? mr_json_load_optional(&config, folder, "tokenizer_config.json", err)
                           : mr_fail_memory(err);
    if (status == MR_OK) status = find_templates(*templates, config, folder, err);
    if (status == MR_OK) status = find_tokens(*tokens, config, folder, err);
    json_decref(config);
    return status;
}
