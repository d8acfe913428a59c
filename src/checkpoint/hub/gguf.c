#include "checkpoint/hub/gguf.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/names.h"
#include "checkpoint/gguf/choice.h"
#include "checkpoint/gguf/parts.h"
#include "checkpoint/hub/listing.h"
#include "checkpoint/shards.h"

/* Lists the parts of the set whose first is `file`, or else that file alone. */
static mr_status list_parts(json_t **parts, const char *file, mr_error *err)
{
    int32_t number, count;
    bool split = mr_gguf_is_part(&number, &count, file);
    *parts = json_object();
    for (int32_t i = 1; i <= (split ? count : 1); i++) {
        char *part = split ? mr_gguf_part_path(file, i) : mr_copy_string(file);
        bool added = part && json_object_set_new_nocheck(*parts, part, json_true()) == 0;
        mr_free(part);
        if (!added) return mr_fail_memory(err);
    }
    return MR_OK;
}

static bool is_cached(const mr_repository *repository, json_t *parts)
{
    for (void *at = json_object_iter(parts); at; at = json_object_iter_next(parts, at))
        if (!mr_snapshot_has(repository, json_object_iter_key(at))) return false;
    return true;
}

static mr_status give_path(char **path, const mr_repository *repository, const char *file,
                           mr_error *err)
{
    mr_path place = mr_snapshot_path(repository, file);
    *path = mr_copy_string(place.text);
    return *path ? MR_OK : mr_fail_memory(err);
}

static bool is_meant(const mr_repository *repository, json_t *names)
{
    return *repository->tag || mr_gguf_is_only_format(names);
}

/* ---- In the cache ---------------------------------------------------------------------------- */

static mr_status find_among(char **path, const mr_repository *repository, json_t *names,
                            mr_error *err)
{
    char *file;
    json_t *parts = NULL;
    mr_status status = mr_gguf_choose_tagged(&file, names, repository->tag, err);
    if (status == MR_OK) status = list_parts(&parts, file, err);
    if (status == MR_OK && is_cached(repository, parts))
        status = give_path(path, repository, file, err);
    json_decref(parts);
    mr_free(file);
    return status;
}

/* Whether the cached files may stand in for the list of all. Without a tag they may only if the
 * name was fetched so before: the hub may have safetensors, or a GGUF file that comes first. */
static bool may_choose_among_cached(const mr_repository *repository)
{
    return *repository->tag || (mr_is_noted_absent(repository, MR_SINGLE_SHARD) &&
                                mr_is_noted_absent(repository, MR_SHARD_INDEX));
}

/* `*names` is NULL if the hub gives none. */
static mr_status ask_for_names(json_t **names, mr_repository *repository,
                               const mr_model_options *options, mr_error *err)
{
    mr_remote remote;
    mr_status status = mr_remote_open(&remote, repository, true, options, NULL);
    *names = status == MR_OK ? json_incref(remote.listing) : NULL;
    mr_remote_release(&remote);
    if (*names) mr_listing_save(repository, *names);
    return status == MR_ERR_MEMORY ? mr_fail_memory(err) : MR_OK;
}

mr_status mr_hub_find_gguf(char **path, bool *is_gguf, mr_repository *repository,
                           const mr_model_options *options, mr_error *err)
{
    json_t *listed, *cached = NULL;
    *path = NULL;
    *is_gguf = *repository->tag;
    if (!*repository->commit) return MR_OK;
    mr_status status = mr_listing_recall(&listed, repository, err);
    if (status == MR_OK && !listed) status = mr_listing_of_snapshot(&cached, repository, err);
    bool may_have_it = mr_gguf_is_among(cached) && is_meant(repository, cached);
    if (may_have_it) status = ask_for_names(&listed, repository, options, err);

    bool can_choose =
        listed ? is_meant(repository, listed) : may_have_it && may_choose_among_cached(repository);
    *is_gguf |= can_choose;
    if (status == MR_OK && can_choose) {
        status = find_among(path, repository, listed ? listed : cached, err);
        if (status != MR_OK && status != MR_ERR_MEMORY && !listed && !mr_hub_is_offline())
            status = MR_OK; /* fetching will find the file, or say why not */
        if (status != MR_OK)
            mr_error_prefix(err, "%s, as the cache knows it (`millrace pull` asks the hub anew)",
                            repository->id);
    }
    json_decref(listed);
    json_decref(cached);
    return status;
}

/* ---- On the hub ------------------------------------------------------------------------------ */

static mr_status fetch_parts(mr_remote *remote, const char *file, json_t *parts, mr_error *err)
{
    for (void *at = json_object_iter(parts); at; at = json_object_iter_next(parts, at))
        if (remote->listing && !json_object_get(remote->listing, json_object_iter_key(at)))
            return mr_fail(err, MR_ERR_IO, "its file %s is missing from the hub",
                           json_object_iter_key(at));
    if (remote->options->without_weights) {
        if (is_cached(remote->repository, parts)) return MR_OK;
        return mr_fail(err, MR_ERR_IO,
                       "no weights were asked for, but its config and tokenizer are in one file "
                       "with them, %s; download that first with `millrace pull`",
                       file);
    }
    for (void *at = json_object_iter(parts); at; at = json_object_iter_next(parts, at))
        MR_TRY(mr_remote_fetch(remote, json_object_iter_key(at), true, err));
    return MR_OK;
}

static mr_status choose(char **file, const mr_remote *remote, mr_error *err)
{
    const char *tag = remote->repository->tag;
    if (remote->listing) return mr_gguf_choose_tagged(file, remote->listing, tag, err);
    if (!mr_ends_with(tag, ".gguf"))
        return mr_fail(err, MR_ERR_IO,
                       "%s gives no list of its files, in which to find the tag %s; give the "
                       "file's whole name as the tag",
                       mr_http_endpoint(remote->http), tag);
    *file = mr_copy_string(tag);
    return *file ? MR_OK : mr_fail_memory(err);
}

mr_status mr_hub_fetch_gguf(char **path, mr_remote *remote, mr_error *err)
{
    *path = NULL;
    if (!is_meant(remote->repository, remote->listing)) return MR_OK;
    if (remote->listing) mr_listing_save(remote->repository, remote->listing);

    char *file = NULL;
    json_t *parts = NULL;
    mr_status status = choose(&file, remote, err);
    if (status == MR_OK) status = list_parts(&parts, file, err);
    if (status == MR_OK) status = fetch_parts(remote, file, parts, err);
    if (status == MR_OK && !*remote->repository->tag) {
        mr_note_absent(remote->repository, MR_SINGLE_SHARD);
        mr_note_absent(remote->repository, MR_SHARD_INDEX);
    }
    if (status == MR_OK) status = give_path(path, remote->repository, file, err);
    json_decref(parts);
    mr_free(file);
    return status;
}
