#include "parallel/ranks/setup.h"

#include "base/error.h"
#include "model/options.h"
#include "parallel/ranks/identity.h"
#include "parallel/ranks/options.h"

enum { MODEL_FOLDER, DRAFT_FOLDER, CACHE_FOLDER, N_FOLDERS };

static json_t *pack_model(const mr_model_setup *model)
{
    if (!model->config) return json_null();
    return json_pack("{sOsbss}", "config", model->config, "has_weights", model->has_weights,
                     "files", model->files);
}

static json_t *pack_links(const mr_links *links)
{
    json_t *list = json_pack("[ii]", links->previous, links->next);
    for (int32_t i = 0; i < links->n_ranks; i++) {
        if (json_array_append_new(list, json_integer(links->peers[i])) == 0) continue;
        json_decref(list);
        return NULL;
    }
    return list;
}

mr_status mr_setup_write(mr_buffer *text, const mr_setup *setup, mr_error *err)
{
    const mr_engine_options *options = &setup->options;
    json_t *document =
        json_pack("{sssisisisssbsosososo}", "build", mr_build_id, "index", setup->index,
                  "n_sharing", setup->n_sharing, "parent", setup->parent, "device", options->device,
                  "has_cache_dir", options->cache_dir != NULL, "links", pack_links(&setup->links),
                  "model", pack_model(&setup->model), "draft", pack_model(&setup->draft), "options",
                  mr_options_to_json(options, false));
    char *printed = mr_json_print(document, 0); /* with every digit of the config's numbers */
    json_decref(document);
    if (!printed) return mr_fail_memory(err);
    const char *parts[] = {printed, setup->model.folder, setup->draft.folder, options->cache_dir};
    for (size_t i = 0; i < MR_COUNT(parts); i++) {
        if (parts[i]) mr_buffer_append_string(text, parts[i]);
        mr_buffer_append_byte(text, '\0');
    }
    mr_free(printed);
    return text->failed ? mr_fail_memory(err) : MR_OK;
}

static mr_status refuse(mr_error *err)
{
    return mr_fail(err, MR_ERR_FORMAT, "the rank's setup is damaged");
}

static mr_status check_build(const json_t *document, mr_error *err)
{
    const char *build = json_string_value(json_object_get(document, "build"));
    if (!build) return refuse(err);
    if (strcmp(build, mr_build_id) == 0) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "rank_program is millrace %s, but the library is %s; set rank_program to the "
                   "program that was built with the library",
                   mr_build_id, build);
}

static mr_status read_model(mr_model_setup *model, json_t *object, const char *folder,
                            mr_error *err)
{
    if (json_is_null(object)) return MR_OK;
    int has_weights;
    if (json_unpack(object, "{sosbss}", "config", &model->config, "has_weights", &has_weights,
                    "files", &model->files) != 0 ||
        !json_is_object(model->config) || (has_weights && !*folder))
        return refuse(err);
    model->has_weights = has_weights;
    model->folder = *folder ? folder : NULL;
    return MR_OK;
}

static mr_status read_links(mr_setup *setup, const json_t *list, mr_error *err)
{
    mr_links *links = &setup->links;
    links->n_ranks = setup->options.tensor_parallel_size;
    links->rank = setup->index % links->n_ranks;
    if (json_array_size(list) != (size_t)links->n_ranks + 2) return refuse(err);
    links->previous = (int)json_integer_value(json_array_get(list, 0));
    links->next = (int)json_integer_value(json_array_get(list, 1));
    for (int32_t i = 0; i < MR_MAX_RANKS; i++)
        links->peers[i] =
            i < links->n_ranks ? (int)json_integer_value(json_array_get(list, i + 2)) : -1;
    return MR_OK;
}

static mr_status read_document(mr_setup *setup, const char *const *folders, mr_error *err)
{
    mr_engine_options given = {.size = sizeof given};
    json_t *links, *model, *draft, *options;
    int has_cache_dir;
    if (json_unpack(setup->document, "{sisisisssbsosososo}", "index", &setup->index, "n_sharing",
                    &setup->n_sharing, "parent", &setup->parent, "device", &given.device,
                    "has_cache_dir", &has_cache_dir, "links", &links, "model", &model, "draft",
                    &draft, "options", &options) != 0)
        return refuse(err);
    given.cache_dir = has_cache_dir ? folders[CACHE_FOLDER] : NULL;
    MR_TRY(mr_options_from_json(&given, options, err));
    MR_TRY(mr_read_engine_options(&setup->options, &given, err));
    MR_TRY(read_model(&setup->model, model, folders[MODEL_FOLDER], err));
    MR_TRY(read_model(&setup->draft, draft, folders[DRAFT_FOLDER], err));
    if (!setup->model.config || setup->index < 0 ||
        setup->index >= mr_count_ranks(&setup->options) || setup->n_sharing < 1 ||
        setup->parent < 1)
        return refuse(err);
    return read_links(setup, links, err);
}

mr_status mr_setup_read(mr_setup *setup, const char *text, size_t length, mr_error *err)
{
    *setup = (mr_setup){0};
    size_t at = strnlen(text, length);
    MR_TRY(mr_json_decode(&setup->document, text, at, "the rank's setup", 0, err));
    MR_TRY(check_build(setup->document, err));
    const char *folders[N_FOLDERS];
    for (int i = 0; i < N_FOLDERS; i++) {
        if (++at >= length) return refuse(err);
        folders[i] = text + at;
        at += strnlen(folders[i], length - at);
    }
    return at < length ? read_document(setup, folders, err) : refuse(err);
}

mr_status mr_setup_open_model(mr_model **out, const mr_model_setup *setup, mr_error *err)
{
    *out = NULL;
    if (!setup->config) return MR_OK;
    mr_digest files;
    MR_TRY(mr_model_reopen(out, setup->folder, setup->config, setup->has_weights, err));
    mr_status status = mr_digest_files(&files, *out, err);
    if (status == MR_OK && strcmp(files.hex, setup->files) != 0)
        status = mr_fail(err, MR_ERR_IO, "%s has changed since it was opened; open it again",
                         setup->folder ? setup->folder : "the model");
    if (status == MR_OK) return MR_OK;
    mr_model_free(*out);
    *out = NULL;
    return status;
}
