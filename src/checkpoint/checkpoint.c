#include "checkpoint/checkpoint.h"

#include "base/buffer.h"
#include "base/error.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/shards.h"

struct mr_checkpoint {
    mr_file *files;
    size_t n_files;
    mr_tensor *tensors;
    size_t n_tensors, capacity;
    mr_tensor_table table;
    mr_arena arena;
    const mr_gguf *gguf;
};

static mr_status add_shard(mr_checkpoint *checkpoint, const char *path, mr_error *err)
{
    if (!mr_is_file(path))
        return mr_fail(err, MR_ERR_IO, "the weights file %s is missing; download it again", path);
    mr_file *file = &checkpoint->files[checkpoint->n_files++];
    mr_tensor_table shard;
    MR_TRY(mr_file_open(file, path, err));
    MR_TRY(mr_safetensors_read(&shard, (mr_span){.size = file->size, .file = file}, path,
                               &checkpoint->arena, err));
    if (!mr_reserve(&checkpoint->tensors, &checkpoint->capacity,
                    checkpoint->n_tensors + shard.count))
        return mr_fail_memory(err);
    for (size_t i = 0; i < shard.count; i++)
        checkpoint->tensors[checkpoint->n_tensors++] = shard.tensors[i];
    return MR_OK;
}

/* Puts first the one to use of a tensor's `count` copies: that in the shard which the index names.
 * If there is no such copy, they must all be the same. */
static mr_status choose_copy(mr_tensor *copies, size_t count, const json_t *shards,
                             const char *folder, mr_error *err)
{
    for (size_t i = 0; i < count; i++) {
        const char *shard = copies[i].bytes.file->path + strlen(folder) + 1;
        if (!json_object_get(json_object_get(shards, shard), copies->name)) continue;
        copies[0] = copies[i];
        return MR_OK;
    }
    for (size_t i = 1; i < count; i++) {
        bool equal;
        MR_TRY(mr_spans_compare(&equal, copies[0].bytes, copies[i].bytes, NULL, err));
        if (!equal)
            return mr_fail(err, MR_ERR_FORMAT,
                           "%s and %s hold different copies of %s, and the index names neither; "
                           "download them again",
                           copies[0].bytes.file->path, copies[i].bytes.file->path, copies->name);
    }
    return MR_OK;
}

/* Sorts the tensors into the table, with one copy of each. */
static mr_status make_table(mr_checkpoint *checkpoint, const json_t *shards, const char *folder,
                            mr_error *err)
{
    mr_tensor *tensors = checkpoint->tensors;
    if (checkpoint->n_tensors == 0)
        return mr_fail(err, MR_ERR_FORMAT, "the weights files of %s hold no tensors", folder);
    mr_tensors_sort(tensors, checkpoint->n_tensors);
    size_t count = 0;
    for (size_t first = 0, end = 0; first < checkpoint->n_tensors; first = end) {
        while (end < checkpoint->n_tensors && strcmp(tensors[first].name, tensors[end].name) == 0)
            end++;
        MR_TRY(choose_copy(tensors + first, end - first, shards, folder, err));
        tensors[count++] = tensors[first];
    }
    checkpoint->table = (mr_tensor_table){tensors, count};
    return MR_OK;
}

static mr_status check_index(const mr_tensor_table *table, json_t *shards, const char *folder,
                             mr_error *err)
{
    for (void *at = json_object_iter(shards); at; at = json_object_iter_next(shards, at)) {
        json_t *promised = json_object_iter_value(at);
        for (void *in = json_object_iter(promised); in; in = json_object_iter_next(promised, in)) {
            const char *name = json_object_iter_key(in);
            if (!mr_tensor_find(table, name))
                return mr_fail(err, MR_ERR_FORMAT,
                               "%s/%s lacks %s, which the index puts there; download both again",
                               folder, json_object_iter_key(at), name);
        }
    }
    return MR_OK;
}

static mr_status open_shards(mr_checkpoint *checkpoint, const char *folder, json_t *shards,
                             mr_error *err)
{
    checkpoint->files = mr_alloc(json_object_size(shards), sizeof(mr_file));
    if (!checkpoint->files) return mr_fail_memory(err);
    for (void *at = json_object_iter(shards); at; at = json_object_iter_next(shards, at)) {
        char *path = mr_format("%s/%s", folder, json_object_iter_key(at));
        mr_status status = path ? add_shard(checkpoint, path, err) : mr_fail_memory(err);
        mr_free(path);
        MR_TRY(status);
    }
    MR_TRY(make_table(checkpoint, shards, folder, err));
    return check_index(&checkpoint->table, shards, folder, err);
}

static mr_status add_mtp_shards(json_t *shards, const json_t *names, mr_error *err)
{
    for (size_t i = 0; i < MR_COUNT(MR_MTP_SHARDS); i++) {
        const char *name = MR_MTP_SHARDS[i];
        if (!json_object_get(names, name) || json_object_get(shards, name)) continue;
        if (json_object_set_new(shards, name, json_object()) != 0) return mr_fail_memory(err);
    }
    return MR_OK;
}

mr_status mr_checkpoint_open(mr_checkpoint **out, const char *folder, const json_t *config,
                             mr_error *err)
{
    *out = NULL;
    mr_checkpoint *checkpoint = mr_alloc(1, sizeof *checkpoint);
    if (!checkpoint) return mr_fail_memory(err);

    json_t *names = NULL, *shards = NULL;
    const char *entry = NULL;
    mr_status status = mr_list_folder(&names, folder, err);
    if (status == MR_OK) status = mr_shards_choose(&entry, names, config, folder, err);
    if (status == MR_OK) status = mr_shards_list(&shards, folder, entry, err);
    if (status == MR_OK) status = add_mtp_shards(shards, names, err);
    if (status == MR_OK) status = open_shards(checkpoint, folder, shards, err);
    json_decref(names);
    json_decref(shards);
    if (status == MR_OK)
        *out = checkpoint;
    else
        mr_checkpoint_free(checkpoint);
    return status;
}

mr_status mr_checkpoint_of_gguf(mr_checkpoint **out, const mr_gguf *gguf, mr_error *err)
{
    *out = mr_alloc(1, sizeof **out);
    if (!*out) return mr_fail_memory(err);
    **out = (mr_checkpoint){.table = *mr_gguf_tensors(gguf), .gguf = gguf};
    return MR_OK;
}

const mr_gguf *mr_checkpoint_gguf(const mr_checkpoint *checkpoint)
{
    return checkpoint ? checkpoint->gguf : NULL;
}

void mr_checkpoint_free(mr_checkpoint *checkpoint)
{
    if (!checkpoint) return;
    for (size_t i = 0; i < checkpoint->n_files; i++) mr_file_close(&checkpoint->files[i]);
    mr_free(checkpoint->files);
    mr_free(checkpoint->tensors);
    mr_arena_release(&checkpoint->arena);
    mr_free(checkpoint);
}

const mr_tensor_table *mr_checkpoint_tensors(const mr_checkpoint *checkpoint)
{
    return checkpoint ? &checkpoint->table : NULL;
}
