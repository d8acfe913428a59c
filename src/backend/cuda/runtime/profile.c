#include "backend/cuda/runtime/profile.h"

#include <inttypes.h>
#include <stdio.h>

#include "backend/cuda/runtime/compiler.h"
#include "base/file.h"

void mr_profile_name_format(mr_profile_format name, const mr_weight *weight, mr_input_scheme scheme)
{
    static const char *const INPUTS[] = {
        [MR_INPUT_16BIT] = "",
        [MR_INPUT_E4M3_STATIC] = "+e4m3-static",
        [MR_INPUT_E4M3_TOKEN] = "+e4m3-token",
        [MR_INPUT_E4M3_GROUP] = "+e4m3-group",
        [MR_INPUT_INT8_STATIC] = "+int8-static",
        [MR_INPUT_INT8_TOKEN] = "+int8-token",
        [MR_INPUT_NVFP4] = "+nvfp4",
    };
    char storage[64];
    mr_weight_format_name(storage, weight);
    snprintf(name, sizeof(mr_profile_format), "%s%s", storage, INPUTS[scheme]);
}

bool mr_profile_entry_is_whole(const json_t *entry)
{
    return json_is_string(json_object_get(entry, "key")) &&
           json_is_string(json_object_get(entry, "winner")) &&
           json_is_string(json_object_get(entry, "reason"));
}

static json_t *name_kernels(void)
{
    return json_sprintf("%016" PRIx64, mr_kernel_sources_hash());
}

bool mr_profile_is_current(const json_t *file)
{
    json_t *ours = name_kernels();
    bool same = json_equal(ours, json_object_get(file, "kernels"));
    json_decref(ours);
    return same;
}

static char *profile_path(const mr_gpu *gpu)
{
    if (!gpu->cache_dir) return NULL;
    int32_t setting[] = {gpu->arch, gpu->card.n_sms, gpu->driver.library.version,
                         gpu->nvrtc.library.version};
    uint64_t hash = mr_hash(mr_kernel_sources_hash(), gpu->card.name, strlen(gpu->card.name));
    hash = mr_hash(hash, setting, sizeof setting);
    return mr_format("%s/tuning-sm%d-%016" PRIx64 ".json", gpu->cache_dir, gpu->arch, hash);
}

/* Merges the file's entries into gpu->profile. An entry that is already in memory wins. */
static void read_entries(mr_gpu *gpu)
{
    if (!gpu->profile) gpu->profile = json_object();
    char *path = profile_path(gpu);
    json_t *file = NULL, *entry;
    if (path) mr_json_load(&file, path, NULL);
    size_t i;
    json_array_foreach(json_object_get(file, "entries"), i, entry)
    {
        const char *key = json_string_value(json_object_get(entry, "key"));
        if (mr_profile_entry_is_whole(entry) && !json_object_get(gpu->profile, key))
            json_object_set(gpu->profile, key, entry);
    }
    json_decref(file);
    mr_free(path);
}

const json_t *mr_profile_find(mr_gpu *gpu, const char *key)
{
    if (gpu->config.tuning == MR_TUNING_OFF) return NULL;
    if (!gpu->profile) read_entries(gpu);
    const json_t *entry = json_object_get(gpu->profile, key);
    bool unmeasured =
        entry && strcmp(json_string_value(json_object_get(entry, "reason")), MR_OUT_OF_TIME) == 0;
    return unmeasured && gpu->config.tuning == MR_TUNING_FULL ? NULL : entry;
}

void mr_profile_put(mr_gpu *gpu, json_t *entry)
{
    json_object_set_new(gpu->profile, json_string_value(json_object_get(entry, "key")), entry);
}

void mr_profile_save(mr_gpu *gpu)
{
    read_entries(gpu);
    json_t *entries = json_array(), *entry;
    const char *key;
    json_object_foreach(gpu->profile, key, entry) json_array_append(entries, entry);
    json_t *file = json_pack("{s:s, s:i, s:o, s:o}", "gpu", gpu->card.name, "arch", gpu->arch,
                             "kernels", name_kernels(), "entries", entries);
    char *text = mr_json_print(file, JSON_INDENT(1) | JSON_REAL_PRECISION(5)),
         *path = profile_path(gpu);
    if (text && path && mr_make_folders(gpu->cache_dir, NULL) == MR_OK)
        mr_file_replace(path, text, strlen(text), NULL);
    mr_free(path);
    mr_free(text);
    json_decref(file);
}
