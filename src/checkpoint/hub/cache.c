#include "checkpoint/hub/cache.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"
#include "checkpoint/shards.h"

#define BLANKS " \t\r\n"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"

/* ---- Settings -------------------------------------------------------------------------------- */

const char *mr_hub_setting(const char *variable)
{
    const char *value = getenv(variable);
    return value && *value ? value : NULL;
}

static bool is_on(const char *variable)
{
    static const char *const affirmations[] = {"1", "on", "yes", "true"};
    const char *value = mr_hub_setting(variable);
    for (size_t i = 0; value && i < MR_COUNT(affirmations); i++)
        if (strcasecmp(value, affirmations[i]) == 0) return true;
    return false;
}

bool mr_hub_is_offline(void)
{
    return is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE");
}

static char *expand_tilde(const char *path)
{
    const char *home = mr_hub_setting("HOME");
    bool tilde = home && path[0] == '~' && (path[1] == '/' || !path[1]);
    return tilde ? mr_format("%s%s", home, path + 1) : mr_copy_string(path);
}

/* The path in `variable`, or else `name` in the Hugging Face home; NULL if there is neither. */
static char *find_place(const char *variable, const char *name)
{
    const char *given = mr_hub_setting(variable), *given_home = mr_hub_setting("HF_HOME");
    if (given) return expand_tilde(given);
    char *home = given_home ? expand_tilde(given_home) : mr_user_cache_folder("huggingface");
    char *path = home ? mr_format("%s/%s", home, name) : NULL;
    mr_free(home);
    return path;
}

static char *first_word(const char *text)
{
    text += strspn(text, BLANKS);
    return *text ? mr_copy(text, strcspn(text, BLANKS)) : NULL;
}

static char *first_word_of_file(const char *path)
{
    char *text;
    size_t size;
    if (!path || mr_file_read(&text, &size, path, NULL) != MR_OK || !text) return NULL;
    char *word = first_word(text);
    mr_free(text);
    return word;
}

char *mr_hub_token(void)
{
    if (is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return NULL;
    const char *given = mr_hub_setting("HF_TOKEN");
    if (!given) given = mr_hub_setting("HUGGING_FACE_HUB_TOKEN");
    if (given) return first_word(given);
    char *path = find_place("HF_TOKEN_PATH", "token"), *token = first_word_of_file(path);
    mr_free(path);
    return token;
}

/* ---- Paths ----------------------------------------------------------------------------------- */

/* Every part has a bounded length, so nothing is cut. */
__attribute__((format(printf, 1, 2))) static mr_path make_path(const char *format, ...)
{
    mr_path path;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    return path;
}

#define path_in(repository, format, ...)                                                           \
    make_path("%s/%s/" format, (repository)->cache, (repository)->folder, __VA_ARGS__)

mr_path mr_snapshot_folder(const mr_repository *repository)
{
    return path_in(repository, "snapshots/%s", repository->commit);
}

mr_path mr_snapshot_path(const mr_repository *repository, const char *file)
{
    return path_in(repository, "snapshots/%s/%s", repository->commit, file);
}

mr_path mr_blob_path(const mr_repository *repository, const char *hash, const char *ending)
{
    return path_in(repository, "blobs/%s%s", hash, ending);
}

mr_path mr_lock_path(const mr_repository *repository, const char *hash)
{
    return make_path("%s/.locks/%s/%s.lock", repository->cache, repository->folder, hash);
}

mr_status mr_make_parent_folders(const char *path, mr_error *err)
{
    mr_path parent = make_path("%.*s", (int)(strrchr(path, '/') - path), path);
    return mr_make_folders(parent.text, err);
}

/* ---- Names and commits ----------------------------------------------------------------------- */

/* The hub's own rule. It also keeps a name inside the cache, and apart from every other. */
static bool is_model_id(const char *id)
{
    if (strstr(id, "..") || strstr(id, "--")) return false;
    for (int n_parts = 1; n_parts <= 2; n_parts++) {
        size_t length = strspn(id, NAME_CHARACTERS);
        if (length == 0 || strchr(".-", id[0]) || strchr(".-", id[length - 1])) return false;
        if (id[length] != '/') return id[length] == '\0';
        id += length + 1;
    }
    return false;
}

static bool is_revision(const char *revision)
{
    return revision[strspn(revision, NAME_CHARACTERS "/+")] == '\0' && mr_is_inner_path(revision);
}

static bool copy_name(char to[MR_HUB_NAME_MAX + 1], const char *from, size_t length)
{
    while (length > 0 && from[length - 1] == '/') length--;
    snprintf(to, MR_HUB_NAME_MAX + 1, "%.*s", (int)length, from);
    return length <= MR_HUB_NAME_MAX;
}

static mr_status read_name(mr_repository *repository, const char *name, mr_error *err)
{
    size_t length = strcspn(name, "@");
    const char *revision = name[length] ? name + length + 1 : "main";
    if (!copy_name(repository->id, name, length) || !is_model_id(repository->id) ||
        !copy_name(repository->revision, revision, strlen(revision)) ||
        !is_revision(repository->revision))
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "%s is neither a folder nor a hub name of the form owner/model[@revision]",
                       name);

    const char *id = repository->id, *slash = strchr(id, '/');
    snprintf(repository->folder, sizeof repository->folder, "models--%.*s%s%s",
             (int)strcspn(id, "/"), id, slash ? "--" : "", slash ? slash + 1 : "");
    return MR_OK;
}

static mr_status find_cache(mr_repository *repository, mr_error *err)
{
    char *cache = find_place(
        mr_hub_setting("HF_HUB_CACHE") ? "HF_HUB_CACHE" : "HUGGINGFACE_HUB_CACHE", "hub");
    bool usable = cache && strlen(cache) < sizeof repository->cache;
    if (usable) memcpy(repository->cache, cache, strlen(cache) + 1);
    mr_free(cache);
    if (usable) return MR_OK;
    return mr_fail(err, MR_ERR_IO,
                   "there is no usable place for downloads; set HF_HOME to a folder");
}

bool mr_repository_set_commit(mr_repository *repository, const char *text)
{
    if (!text || strlen(text) != MR_COMMIT_LENGTH || text[strspn(text, "0123456789abcdef")])
        return false;
    memcpy(repository->commit, text, sizeof repository->commit);
    return true;
}

mr_status mr_repository_find(mr_repository *repository, const char *name, mr_error *err)
{
    *repository = (mr_repository){0};
    MR_TRY(read_name(repository, name, err));
    MR_TRY(find_cache(repository, err));
    if (mr_repository_set_commit(repository, repository->revision)) return MR_OK;
    mr_path ref = path_in(repository, "refs/%s", repository->revision);
    char *commit = first_word_of_file(ref.text);
    mr_repository_set_commit(repository, commit);
    mr_free(commit);
    return MR_OK;
}

mr_status mr_repository_save_commit(const mr_repository *repository, mr_error *err)
{
    if (strcmp(repository->revision, repository->commit) == 0) return MR_OK;
    mr_path ref = path_in(repository, "refs/%s", repository->revision);
    MR_TRY(mr_make_parent_folders(ref.text, err));
    return mr_file_replace(ref.text, repository->commit, MR_COMMIT_LENGTH, err);
}

/* ---- Snapshots ------------------------------------------------------------------------------- */

mr_status mr_snapshot_link(const mr_repository *repository, const char *file, const char *hash,
                           mr_error *err)
{
    mr_path place = mr_snapshot_path(repository, file), blob = mr_blob_path(repository, hash, "");
    mr_path target = make_path("../../blobs/%s", hash); /* relative, so that the cache can move */
    for (const char *slash = strchr(file, '/'); slash; slash = strchr(slash + 1, '/'))
        target = make_path("../%s", target.text);
    MR_TRY(mr_make_parent_folders(place.text, err));

    unlink(place.text); /* whatever is there has been found wanting */
    if (symlink(target.text, place.text) == 0) return MR_OK;
    /* A file system without links holds the files themselves. */
    if ((errno == EPERM || errno == ENOTSUP) && rename(blob.text, place.text) == 0) return MR_OK;
    return mr_fail(err, MR_ERR_IO, "cannot write %s: %s", place.text, strerror(errno));
}

bool mr_snapshot_has(const mr_repository *repository, const char *file)
{
    mr_path path = mr_snapshot_path(repository, file);
    return mr_is_file(path.text);
}

bool mr_is_noted_absent(const mr_repository *repository, const char *file)
{
    mr_path note = path_in(repository, ".no_exist/%s/%s", repository->commit, file);
    return mr_is_file(note.text);
}

void mr_note_absent(const mr_repository *repository, const char *file)
{
    /* Without the note we would only ask again. */
    mr_path note = path_in(repository, ".no_exist/%s/%s", repository->commit, file);
    if (mr_make_parent_folders(note.text, NULL) == MR_OK) mr_file_replace(note.text, "", 0, NULL);
}

json_t *mr_cached_listing(const mr_repository *repository)
{
    json_t *tree;
    mr_path path = path_in(repository, "trees/%s.json", repository->commit);
    if (mr_json_load(&tree, path.text, NULL) != MR_OK) return NULL;
    json_t *files = json_object_get(tree, "files");
    files = json_is_object(files) ? json_incref(files) : NULL;
    json_decref(tree);
    return files;
}
