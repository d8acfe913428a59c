/* Decides which files a model needs, and whether the cache already has them. */
#include "checkpoint/hub.h"

#include <string.h>

#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/names.h"
#include "checkpoint/hub/gguf.h"
#include "checkpoint/shards.h"

/* Every file that we read, other than weights. Offline, with no record of which of them the
 * repository has, a snapshot counts as complete if it has the `usual` ones. So those are fetched
 * last. */
static const struct text_file {
    const char *name;
    bool usual;
    bool decisive; /* without it the model would run, but answer differently */
} TEXT_FILES[] = {
    {MR_ADAPTER_CONFIG, .decisive = true},
    {.name = "additional_chat_templates/tool_use.jinja"},
    {"generation_config.json", .decisive = true},
    {.name = "chat_template.jinja"},
    {.name = "chat_template.json"},
    {.name = "special_tokens_map.json"},
    {.name = "hf_quant_config.json"},
    {.name = "quantize_config.json"},
    {.name = "quant_config.json"},
    {.name = "added_tokens.json"},
    {"tokenizer_config.json", .usual = true, .decisive = true},
    {"tokenizer.json", .usual = true},
    {"config.json", .usual = true},
};

/* ---- What the cache holds -------------------------------------------------------------------- */

/* Treats any failure to read a cached file as a cache miss, except running out of memory. */
static mr_status unless_memory(mr_status status, mr_error *err)
{
    return status == MR_ERR_MEMORY ? mr_fail_memory(err) : MR_OK;
}

/* Whether each file is there or known to be absent. Another tool may have fetched only some. */
static mr_status has_text(bool *whole, const mr_repository *repository, mr_error *err)
{
    json_t *tree;
    MR_TRY(unless_memory(mr_json_load(&tree, mr_tree_path(repository).text, NULL), err));
    const json_t *listing = json_object_get(tree, "files");
    *whole = *repository->commit;
    for (size_t i = 0; i < MR_COUNT(TEXT_FILES) && *whole; i++) {
        const char *name = TEXT_FILES[i].name;
        bool absent = json_is_object(listing) ? !json_object_get(listing, name)
                                              : mr_is_noted_absent(repository, name) ||
                                                    (mr_hub_is_offline() && !TEXT_FILES[i].usual);
        *whole = absent || mr_snapshot_has(repository, name);
    }
    json_decref(tree);
    return MR_OK;
}

/* Refuses a snapshot that is known to lack a decisive file. */
static mr_status check_decisive_files(const mr_repository *repository, mr_error *err)
{
    json_t *tree;
    MR_TRY(unless_memory(mr_json_load(&tree, mr_tree_path(repository).text, NULL), err));
    const char *missing = NULL;
    for (const struct text_file *at = TEXT_FILES; at < TEXT_FILES + MR_COUNT(TEXT_FILES); at++)
        if (at->decisive && json_object_get(json_object_get(tree, "files"), at->name) &&
            !mr_snapshot_has(repository, at->name))
            missing = at->name;
    json_decref(tree);
    if (!missing) return MR_OK;
    return mr_fail(
        err, MR_ERR_IO,
        "the cache lacks %s of %s, which would change its replies, and the hub cannot be "
        "asked; run `millrace pull` where it can",
        missing, repository->id);
}

/* Picks the weights file or index from `listing`, or without one from the snapshot. */
static mr_status choose_entry(char **entry, const mr_repository *repository, json_t *listing,
                              mr_error *err)
{
    mr_path folder = mr_snapshot_folder(repository);
    json_t *config = NULL, *names = json_incref(listing);
    const char *name = NULL;
    /* Opening reports a bad config. */
    mr_status status =
        unless_memory(mr_json_load_optional(&config, folder.text, "config.json", NULL), err);
    if (status == MR_OK && !names) status = mr_list_folder(&names, folder.text, err);
    if (status == MR_OK) status = mr_shards_choose(&name, names, config, "it", err);
    *entry = status == MR_OK ? mr_copy_string(name) : NULL;
    json_decref(names);
    json_decref(config);
    return status == MR_OK && !*entry ? mr_fail_memory(err) : status;
}

static mr_status has_weights(bool *whole, const mr_repository *repository, mr_error *err)
{
    mr_path folder = mr_snapshot_folder(repository);
    char *entry;
    json_t *shards = NULL;
    mr_status status = choose_entry(&entry, repository, NULL, NULL);
    if (status == MR_OK) status = mr_shards_list(&shards, folder.text, entry, NULL);
    *whole = status == MR_OK;
    for (void *at = json_object_iter(shards); at; at = json_object_iter_next(shards, at))
        *whole &= mr_snapshot_has(repository, json_object_iter_key(at));
    json_decref(shards);
    mr_free(entry);
    return unless_memory(status, err);
}

/* ---- Fetching -------------------------------------------------------------------------------- */

static mr_status fetch_text(mr_remote *remote, mr_error *err)
{
    json_t *listing = remote->listing;
    const mr_repository *repository = remote->repository;
    for (size_t i = 0; i < MR_COUNT(TEXT_FILES); i++) {
        const char *name = TEXT_FILES[i].name;
        if (!remote->optional || !mr_snapshot_has(repository, name))
            MR_TRY(mr_remote_fetch(remote, name, false, err));
    }
    if (mr_snapshot_has(repository, "config.json") || mr_snapshot_has(repository, "tokenizer.json"))
        return MR_OK;
    const char *entry;
    if (listing && mr_shards_choose(&entry, listing, NULL, "it", err) == MR_ERR_UNSUPPORTED)
        return MR_ERR_UNSUPPORTED; /* an adapter, say */
    return mr_fail(err, MR_ERR_IO, "the hub has no config.json for it at revision %s",
                   repository->revision);
}

/* Without a list of files, tries the two standard names. */
static mr_status probe_for_weights(mr_remote *remote, mr_error *err)
{
    if (mr_snapshot_has(remote->repository, MR_ADAPTER_CONFIG)) return MR_OK; /* to be refused */
    MR_TRY(mr_remote_fetch(remote, MR_SINGLE_SHARD, false, err));
    if (mr_snapshot_has(remote->repository, MR_SINGLE_SHARD)) return MR_OK;
    return mr_remote_fetch(remote, MR_SHARD_INDEX, false, err);
}

static mr_status fetch_weights(mr_remote *remote, mr_error *err)
{
    char *entry;
    /* These come first, as a snapshot that has the other shards counts as whole. */
    for (size_t i = 0; i < MR_COUNT(MR_MTP_SHARDS); i++)
        MR_TRY(mr_remote_fetch(remote, MR_MTP_SHARDS[i], false, err));
    if (!remote->listing) MR_TRY(probe_for_weights(remote, err));
    MR_TRY(choose_entry(&entry, remote->repository, remote->listing, err));

    mr_path folder = mr_snapshot_folder(remote->repository);
    json_t *shards = NULL;
    mr_status status =
        mr_ends_with(entry, ".json") ? mr_remote_fetch(remote, entry, true, err) : MR_OK;
    if (status == MR_OK) status = mr_shards_list(&shards, folder.text, entry, err);
    for (void *at = json_object_iter(shards); at && status == MR_OK;
         at = json_object_iter_next(shards, at))
        status = mr_remote_fetch(remote, json_object_iter_key(at), true, err);
    json_decref(shards);
    mr_free(entry);
    return status;
}

enum { TEXT = 1, WEIGHTS = 2, IF_REACHABLE = 4 };

/* Fetches from the repository's commit. If it has none, fetches the latest and records it in
 * refs/. If `gguf` is given and the name stands for a GGUF file, that file is all that is fetched,
 * and `*gguf` is its path. */
static mr_status fetch(char **gguf, mr_repository *repository, int parts,
                       const mr_model_options *options, mr_error *err)
{
    bool adopt = !*repository->commit;
    mr_remote remote;
    mr_status status = mr_remote_open(&remote, repository, parts & IF_REACHABLE, options, err);
    if (status == MR_OK && gguf) status = mr_hub_fetch_gguf(gguf, &remote, err);
    if (gguf && *gguf) parts = 0;
    if (status == MR_OK && parts & TEXT) status = fetch_text(&remote, err);
    if (status == MR_ERR_IO && remote.optional && !remote.has_answered) status = MR_OK;
    if (status == MR_OK && parts & WEIGHTS) status = fetch_weights(&remote, err);
    if (status == MR_OK && adopt) status = mr_repository_save_commit(repository, err);
    mr_remote_release(&remote);
    if (status != MR_OK) mr_error_prefix(err, "cannot download %s", repository->id);
    return status;
}

static mr_status give_folder(char **folder, const mr_repository *repository, mr_error *err)
{
    mr_path snapshot = mr_snapshot_folder(repository);
    *folder = mr_copy_string(snapshot.text);
    return *folder ? MR_OK : mr_fail_memory(err);
}

static mr_status is_whole(bool *whole, const mr_repository *repository,
                          const mr_model_options *options, mr_error *err)
{
    MR_TRY(has_text(whole, repository, err));
    return *whole && !options->without_weights ? has_weights(whole, repository, err) : MR_OK;
}

/* Fetches, and gives the path of the GGUF file or else of the folder. */
static mr_status fetch_model(char **path, mr_repository *repository, int parts,
                             const mr_model_options *options, mr_error *err)
{
    mr_status status = fetch(path, repository, parts, options, err);
    if (status == MR_OK) return *path ? MR_OK : give_folder(path, repository, err);
    mr_free(*path);
    *path = NULL;
    return status;
}

mr_status mr_hub_fetch_text(char **path, const char *name, const mr_model_options *options,
                            mr_error *err)
{
    mr_repository repository;
    bool is_gguf;
    *path = NULL;
    MR_TRY(mr_repository_find(&repository, name, err));
    MR_TRY(mr_hub_find_gguf(path, &is_gguf, &repository, options, err));
    if (*path) return MR_OK;
    bool cached = !is_gguf && *repository.commit &&
                  (mr_snapshot_has(&repository, "config.json") ||
                   mr_snapshot_has(&repository, "tokenizer.json"));
    bool whole = false;
    if (cached) MR_TRY(is_whole(&whole, &repository, options, err));
    if (whole) return give_folder(path, &repository, err);

    /* Without the hub, part of a model may be all that the caller needs. */
    mr_status status =
        fetch_model(path, &repository, cached ? TEXT | IF_REACHABLE : TEXT, options, err);
    if (status != MR_OK && !*repository.commit) mr_error_prefix(err, "there is no folder %s", name);
    return status;
}

mr_status mr_hub_fetch_weights(const char *folder, const char *name,
                               const mr_model_options *options, mr_error *err)
{
    mr_repository repository;
    MR_TRY(mr_repository_find(&repository, name, err));
    /* The folder's own commit, as another process may have moved the revision since. */
    mr_repository_set_commit(&repository, strrchr(folder, '/') + 1);
    MR_TRY(check_decisive_files(&repository, err));
    bool whole;
    MR_TRY(has_weights(&whole, &repository, err));
    return whole ? MR_OK : fetch(NULL, &repository, WEIGHTS, options, err);
}

mr_status mr_hub_pull(char **path, const char *name, const mr_model_options *options, mr_error *err)
{
    mr_repository repository;
    *path = NULL;
    MR_TRY(mr_repository_find(&repository, name, err));
    if (mr_hub_is_offline()) {
        bool is_gguf, whole = false;
        MR_TRY(mr_hub_find_gguf(path, &is_gguf, &repository, options, err));
        if (*path) return MR_OK;
        if (!is_gguf) MR_TRY(is_whole(&whole, &repository, options, err));
        if (whole) return give_folder(path, &repository, err);
    }
    repository.commit[0] = '\0';
    return fetch_model(path, &repository, options->without_weights ? TEXT : TEXT | WEIGHTS, options,
                       err);
}
