#include "checkpoint/shards.h"

#include <dirent.h>
#include <fnmatch.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/file.h"
#include "base/names.h"

mr_status mr_list_folder(json_t **names, const char *folder, mr_error *err)
{
    *names = NULL;
    DIR *listing = opendir(folder);
    if (!listing) return mr_fail_system(err, "list", folder);
    json_t *found = json_object();
    bool failed = !found;
    for (struct dirent *item; !failed && (item = readdir(listing));)
        if (item->d_name[0] != '.')
            failed = json_object_set_new_nocheck(found, item->d_name, json_true()) != 0;
    closedir(listing);
    if (failed) {
        json_decref(found);
        return mr_fail_memory(err);
    }
    *names = found;
    return MR_OK;
}

/* How many names match the shell pattern, and one that does. */
static size_t match(const char **example, json_t *names, const char *pattern)
{
    size_t count = 0;
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at)) {
        if (fnmatch(pattern, json_object_iter_key(at), FNM_PATHNAME) != 0) continue;
        *example = json_object_iter_key(at);
        count++;
    }
    return count;
}

mr_status mr_refuse_adapter(json_t *names, const char *place, mr_error *err)
{
    const char *name;
    if (!match(&name, names, "adapter_model.*") && !match(&name, names, "adapters.safetensors") &&
        !match(&name, names, MR_ADAPTER_CONFIG))
        return MR_OK;
    return mr_fail(err, MR_ERR_UNSUPPORTED,
                   "%s holds an adapter (%s), which Millrace does not apply; merge it into its "
                   "base model, as PEFT's merge_and_unload() does, or to run whole weights as they "
                   "are, keep them in a folder without the adapter's files",
                   place, name);
}

static mr_status explain_absence(json_t *names, const char *place, mr_error *err)
{
    const char *name;
    if (match(&name, names, "*.safetensors"))
        return mr_fail(err, MR_ERR_FORMAT,
                       "%s has shards such as %s, but " MR_SHARD_INDEX
                       " is missing; download it too",
                       place, name);
    if (match(&name, names, "*.gguf"))
        return mr_fail(
            err, MR_ERR_UNSUPPORTED,
            "%s has no safetensors weights of its own, but has GGUF files; give the path "
            "of one, such as %s, or its tag after a hub name",
            place, name);
    if (match(&name, names, "*model*.bin") || match(&name, names, "*.pt*"))
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "%s has its weights as PyTorch pickles (%s), which Millrace does not read; "
                       "save the model as safetensors with transformers' save_pretrained()",
                       place, name);
    return mr_fail(err, MR_ERR_IO,
                   "%s has no weights: neither " MR_SINGLE_SHARD " nor " MR_SHARD_INDEX
                   " is there; download them",
                   place);
}

mr_status mr_shards_choose(const char **entry, json_t *names, const json_t *config,
                           const char *place, mr_error *err)
{
    const json_t *named = mr_json_field(config, "transformers_weights");
    *entry = json_string_value(named);
    MR_TRY(mr_refuse_adapter(names, place, err));
    if (named && !*entry)
        return mr_fail(err, MR_ERR_FORMAT, "%s: transformers_weights should name a file", place);
    if (*entry && !mr_is_inner_path(*entry))
        return mr_fail(err, MR_ERR_FORMAT, "%s: transformers_weights names %s, outside the folder",
                       place, *entry);
    if (*entry || match(entry, names, MR_SINGLE_SHARD) || match(entry, names, MR_SHARD_INDEX))
        return MR_OK;

    /* Some quantisers name their output after its settings. A lone candidate is not a guess. */
    const char *name;
    if (match(entry, names, "*.safetensors.index.json") == 1) return MR_OK;
    if (match(entry, names, "*.safetensors") == 1 && !match(&name, names, "*-of-*.safetensors"))
        return MR_OK;
    *entry = NULL;
    return explain_absence(names, place, err);
}

static mr_status group_by_shard(json_t *shards, json_t *index, const char *path, mr_error *err)
{
    json_t *map = json_object_get(index, "weight_map");
    if (json_object_size(map) == 0)
        return mr_fail(err, MR_ERR_FORMAT, "%s has no weight_map; download it again", path);
    for (void *at = json_object_iter(map); at; at = json_object_iter_next(map, at)) {
        const char *tensor = json_object_iter_key(at);
        const char *shard = json_string_value(json_object_iter_value(at));
        if (!shard || !mr_is_inner_path(shard))
            return mr_fail(err, MR_ERR_FORMAT,
                           "%s puts %s in \"%s\", which is not a file inside the model's folder",
                           path, tensor, shard ? shard : "");
        if (!json_object_get(shards, shard)) json_object_set_new(shards, shard, json_object());
        if (json_object_set_new(json_object_get(shards, shard), tensor, json_true()) != 0)
            return mr_fail_memory(err);
    }
    return MR_OK;
}

mr_status mr_shards_list(json_t **shards, const char *folder, const char *entry, mr_error *err)
{
    json_t *index = NULL;
    char *path = mr_format("%s/%s", folder, entry);
    *shards = json_object();
    mr_status status = path && *shards ? MR_OK : mr_fail_memory(err);
    if (status == MR_OK && mr_ends_with(entry, ".json")) {
        status = mr_json_load(&index, path, err);
        if (status == MR_OK) status = group_by_shard(*shards, index, path, err);
    } else if (status == MR_OK && json_object_set_new_nocheck(*shards, entry, json_object()) != 0) {
        status = mr_fail_memory(err);
    }
    json_decref(index);
    mr_free(path);
    if (status != MR_OK) {
        json_decref(*shards);
        *shards = NULL;
    }
    return status;
}
