#include "checkpoint/hub/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/names.h"

#define BLANKS " \t\r\n"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"

/* The cache's own folder and every name in it have a bounded length, so nothing is cut. */
__attribute__((format(printf, 1, 2))) static mr_path make_path(const char *format, ...)
{
    mr_path path;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    return path;
}

/* ---- Settings -------------------------------------------------------------------------------- */

const char *mr_hub_setting(const char *variable)
{
    const char *value = getenv(variable);
    return value && *value ? value : NULL;
}

static bool is_on(const char *variable)
{
    static const char *const AFFIRMATIONS[] = {"1", "on", "yes", "true"};
    const char *value = mr_hub_setting(variable);
    for (size_t i = 0; value && i < MR_COUNT(AFFIRMATIONS); i++)
        if (strcasecmp(value, AFFIRMATIONS[i]) == 0) return true;
    return false;
}

bool mr_hub_is_offline(void)
{
    return is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE");
}

static mr_path expand_tilde(const char *path)
{
    const char *home = mr_hub_setting("HOME");
    bool tilde = home && path[0] == '~' && (path[1] == '/' || !path[1]);
    return make_path("%s%s", tilde ? home : "", path + tilde);
}

/* The path in `variable`, or else `name` in the Hugging Face home; empty if there is neither. */
static mr_path find_place(const char *variable, const char *name)
{
    const char *given = mr_hub_setting(variable), *own_home = mr_hub_setting("HF_HOME");
    const char *caches = mr_hub_setting("XDG_CACHE_HOME"), *home = mr_hub_setting("HOME");
    if (given) return expand_tilde(given);
    if (own_home) return make_path("%s/%s", expand_tilde(own_home).text, name);
    if (caches) return make_path("%s/huggingface/%s", caches, name);
    return home ? make_path("%s/.cache/huggingface/%s", home, name) : (mr_path){0};
}

static mr_word first_word(const char *text)
{
    mr_word word;
    text += strspn(text, BLANKS);
    snprintf(word.text, sizeof word.text, "%.*s", (int)strcspn(text, BLANKS), text);
    return word;
}

/* Empty if the file cannot be read. */
static mr_word first_word_of_file(mr_path path)
{
    mr_word start = {0};
    int descriptor = open(path.text, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return start;
    bool got = read(descriptor, start.text, sizeof start.text - 1) > 0;
    close(descriptor);
    return first_word(got ? start.text : "");
}

mr_word mr_hub_token(void)
{
    if (is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return (mr_word){0};
    const char *given = mr_hub_setting("HF_TOKEN");
    if (!given) given = mr_hub_setting("HUGGING_FACE_HUB_TOKEN");
    return given ? first_word(given) : first_word_of_file(find_place("HF_TOKEN_PATH", "token"));
}

/* ---- Paths ----------------------------------------------------------------------------------- */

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

mr_path mr_tree_path(const mr_repository *repository)
{
    return path_in(repository, "trees/%s.json", repository->commit);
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

/* A revision or a tag. */
static bool is_suffix(const char *text)
{
    return text[strspn(text, NAME_CHARACTERS "/+")] == '\0' && mr_is_inner_path(text);
}

static bool copy_name(char to[MR_HUB_NAME_MAX + 1], const char *from, size_t length)
{
    while (length > 0 && from[length - 1] == '/') length--;
    snprintf(to, MR_HUB_NAME_MAX + 1, "%.*s", (int)length, from);
    return length <= MR_HUB_NAME_MAX;
}

/* Reads what follows `mark` in the name, if it has one, up to the `other` mark. */
static bool read_suffix(char to[MR_HUB_NAME_MAX + 1], const char *name, char mark, char other)
{
    const char *start = strchr(name, mark);
    if (!start) return true;
    return !strchr(start + 1, mark) &&
           copy_name(to, start + 1, strchrnul(start, other) - (start + 1)) && is_suffix(to);
}

static mr_status read_name(mr_repository *repository, const char *name, mr_error *err)
{
    if (!copy_name(repository->id, name, strcspn(name, ":@")) || !is_model_id(repository->id) ||
        !read_suffix(repository->revision, name, '@', ':') ||
        !read_suffix(repository->tag, name, ':', '@'))
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "%s is neither a folder, a file nor a hub name of the form "
                       "owner/model[:tag][@revision]",
                       name);

    const char *id = repository->id, *slash = strchr(id, '/');
    snprintf(repository->folder, sizeof repository->folder, "models--%.*s%s%s",
             (int)strcspn(id, "/"), id, slash ? "--" : "", slash ? slash + 1 : "");
    return MR_OK;
}

static mr_status find_cache(mr_repository *repository, mr_error *err)
{
    mr_path cache = find_place(
        mr_hub_setting("HF_HUB_CACHE") ? "HF_HUB_CACHE" : "HUGGINGFACE_HUB_CACHE", "hub");
    size_t length = strlen(cache.text);
    bool usable = length > 0 && length < sizeof repository->cache;
    if (usable) memcpy(repository->cache, cache.text, length + 1);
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
    *repository = (mr_repository){.revision = "main"};
    MR_TRY(read_name(repository, name, err));
    MR_TRY(find_cache(repository, err));
    if (mr_repository_set_commit(repository, repository->revision)) return MR_OK;
    mr_path ref = path_in(repository, "refs/%s", repository->revision);
    mr_repository_set_commit(repository, first_word_of_file(ref).text);
    return MR_OK;
}

mr_status mr_repository_save_commit(const mr_repository *repository, mr_error *err)
{
    if (strcmp(repository->revision, repository->commit) == 0) return MR_OK;
    mr_path ref = path_in(repository, "refs/%s", repository->revision);
    if (strcmp(first_word_of_file(ref).text, repository->commit) == 0) return MR_OK;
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

    unlink(place.text); /* whatever is there is incomplete or stale */
    if (symlink(target.text, place.text) == 0) return MR_OK;
    /* A file system without links holds the files themselves. */
    if ((errno == EPERM || errno == ENOTSUP) && rename(blob.text, place.text) == 0) return MR_OK;
    return mr_fail_system(err, "write", place.text);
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
