#include "checkpoint/gguf/choice.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/names.h"
#include "checkpoint/gguf/parts.h"
#include "checkpoint/shards.h"

#define SEPARATORS "-./"

/* A GGUF file or split set. Its stem is its path without ".gguf" and any number of a part. */
typedef struct candidate {
    const char *path;
    int stem_length;
    int base; /* where the name starts, after any folders */
} candidate;

typedef struct candidates {
    candidate *items; /* sorted by path */
    size_t count;
    json_t *paths; /* owns them, as keys */
} candidates;

/* ---- Names ----------------------------------------------------------------------------------- */

/* Of a file that was cut by bytes, only the first piece counts. It is chosen, to be refused. */
static bool is_first_piece(const char *path)
{
    return fnmatch("*.gguf.part1of[0-9]*", path, 0) == 0;
}

static bool is_gguf(const char *path)
{
    return mr_is_inner_path(path) && (mr_ends_with(path, ".gguf") || is_first_piece(path));
}

static candidate describe(const char *path)
{
    int32_t number, count;
    const char *slash = strrchr(path, '/'), *end = path + strlen(path) - strlen(".gguf");
    if (mr_gguf_is_part(&number, &count, path))
        end -= strlen("-00001-of-00003");
    else if (is_first_piece(path))
        end = strstr(path, ".gguf.part1of");
    return (candidate){path, (int)(end - path), slash && slash < end ? (int)(slash + 1 - path) : 0};
}

static bool is_model(const candidate *file, const char *unused)
{
    static const char *const SIDE_FILES[] = {"mmproj",  "imatrix", "mtp-",
                                             "eagle3-", "dflash-", "dspark-"};
    (void)unused;
    for (size_t i = 0; i < MR_COUNT(SIDE_FILES); i++)
        if (strstr(file->path + file->base, SIDE_FILES[i])) return false;
    return true;
}

static bool has_tag(const candidate *file, const char *tag)
{
    int length = (int)strlen(tag);
    for (int at = 0; at + length <= file->stem_length; at++)
        if ((at == 0 || strchr(SEPARATORS, file->path[at - 1])) &&
            strncasecmp(file->path + at, tag, length) == 0 &&
            strchr(SEPARATORS, file->path[at + length]))
            return is_model(file, NULL);
    return false;
}

/* This also reaches a model whose name happens to hold a side file's word. */
static bool is_named(const candidate *file, const char *tag)
{
    return strcmp(file->path, tag) == 0;
}

/* ---- Candidates ------------------------------------------------------------------------------ */

/* Parts and pieces are left out if the same model is also there as one file. */
static bool add_path(json_t *paths, json_t *names, const char *path)
{
    int32_t number, count;
    char *whole = mr_format("%.*s.gguf", describe(path).stem_length, path);
    char *first =
        mr_gguf_is_part(&number, &count, path) ? mr_gguf_part_path(path, 1) : mr_copy_string(path);
    bool added = whole && first &&
                 !json_object_set_new_nocheck(paths, json_object_get(names, whole) ? whole : first,
                                              json_true());
    mr_free(whole);
    mr_free(first);
    return added;
}

static int by_path(const void *a, const void *b)
{
    return strcmp(((const candidate *)a)->path, ((const candidate *)b)->path);
}

/* Release them after a failure too. */
static mr_status gather(candidates *all, json_t *names, mr_error *err)
{
    *all = (candidates){.items = mr_alloc(json_object_size(names) + 1, sizeof *all->items),
                        .paths = json_object()};
    if (!all->items || !all->paths) return mr_fail_memory(err);
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at)) {
        const char *path = json_object_iter_key(at);
        if (is_gguf(path) && !add_path(all->paths, names, path)) return mr_fail_memory(err);
    }
    for (void *at = json_object_iter(all->paths); at; at = json_object_iter_next(all->paths, at))
        all->items[all->count++] = describe(json_object_iter_key(at));
    qsort(all->items, all->count, sizeof *all->items, by_path);
    return MR_OK;
}

static void release(candidates *all)
{
    mr_free(all->items);
    json_decref(all->paths);
}

/* Keeps only those that pass, unless none does. Returns whether any did. */
static bool narrow(candidates *all, bool (*passes)(const candidate *, const char *),
                   const char *tag)
{
    size_t kept = 0;
    for (size_t i = 0; i < all->count; i++)
        if (passes(&all->items[i], tag)) all->items[kept++] = all->items[i];
    if (kept) all->count = kept;
    return kept > 0;
}

/* ---- Messages -------------------------------------------------------------------------------- */

/* The length of the words that all the names start with, short of any name's last word. */
static int shared_length(const candidates *all)
{
    const char *first = all->items->path + all->items->base;
    int shared = 0;
    for (int at = 0;; at++) {
        for (const candidate *file = all->items; file < all->items + all->count; file++)
            if (file->base + at >= file->stem_length || file->path[file->base + at] != first[at])
                return shared;
        if (strchr(SEPARATORS, first[at])) shared = at + 1;
    }
}

typedef struct list {
    char text[700];
} list;

/* Their paths, or their tags: what is left of each stem after the words that all share. */
static list list_of(const candidates *all, bool as_tags)
{
    enum { ROOM_FOR_COUNT = 40 };
    list out = {0};
    int shared = as_tags ? shared_length(all) : 0;
    size_t used = 0, i = 0;
    for (; i < all->count; i++) {
        const candidate *file = &all->items[i];
        int start = as_tags ? file->base + shared : 0;
        int length = as_tags ? file->stem_length - start : (int)strlen(file->path);
        if (used + length + ROOM_FOR_COUNT > sizeof out.text) break;
        used += snprintf(out.text + used, sizeof out.text - used, "%s%.*s", i ? ", " : "", length,
                         file->path + start);
    }
    if (i < all->count)
        snprintf(out.text + used, sizeof out.text - used, " and %zu more", all->count - i);
    return out;
}

/* ---- Choosing -------------------------------------------------------------------------------- */

bool mr_gguf_is_among(json_t *names)
{
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at))
        if (is_gguf(json_object_iter_key(at))) return true;
    return false;
}

bool mr_gguf_is_only_format(json_t *names)
{
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at)) {
        const char *path = json_object_iter_key(at);
        if (mr_ends_with(path, ".safetensors") || mr_ends_with(path, ".safetensors.index.json"))
            return false;
    }
    return mr_gguf_is_among(names) && mr_refuse_adapter(names, "", NULL) == MR_OK;
}

static mr_status take_first(char **file, const candidates *all, mr_error *err)
{
    *file = mr_copy_string(all->items->path);
    return *file ? MR_OK : mr_fail_memory(err);
}

static mr_status choose_lone(char **file, candidates *all, const char *folder, mr_error *err)
{
    if (!narrow(all, is_model, NULL))
        return mr_fail(err, MR_ERR_IO,
                       "%s has no GGUF model, only what are named as side files: %s; if one is the "
                       "model, give its path",
                       folder, list_of(all, false).text);
    if (all->count == 1) return take_first(file, all, err);
    return mr_fail(err, MR_ERR_ARGUMENT, "%s holds %zu GGUF models; give the path of one: %s",
                   folder, all->count, list_of(all, false).text);
}

mr_status mr_gguf_choose_lone(char **file, json_t *names, const char *folder, mr_error *err)
{
    candidates all;
    *file = NULL;
    mr_status status = gather(&all, names, err);
    if (status == MR_OK) status = choose_lone(file, &all, folder, err);
    release(&all);
    return status;
}

static mr_status narrow_to_tag(candidates *all, const char *tag, mr_error *err)
{
    static const char *const DEFAULT_TAGS[] = {"Q4_K_M", "Q8_0"};
    if (!all->count) return mr_fail(err, MR_ERR_IO, "it has no GGUF files; leave out :%s", tag);
    bool found = narrow(all, is_named, tag);
    if (!found && !narrow(all, is_model, NULL))
        return mr_fail(err, MR_ERR_IO,
                       "it has no GGUF model, only what are named as side files: %s; if one is the "
                       "model, give its name as the tag",
                       list_of(all, false).text);
    for (size_t i = 0; !*tag && i < MR_COUNT(DEFAULT_TAGS); i++)
        if (narrow(all, has_tag, DEFAULT_TAGS[i])) tag = DEFAULT_TAGS[i];
    if (!*tag) return MR_OK;
    if (!found && !narrow(all, has_tag, tag))
        return mr_fail(err, MR_ERR_ARGUMENT, "it has no GGUF file with the tag %s; its tags are %s",
                       tag, list_of(all, true).text);
    if (all->count == 1) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "the tag %s fits %zu of its GGUF files; give the name of one as the tag: %s",
                   tag, all->count, list_of(all, false).text);
}

mr_status mr_gguf_choose_tagged(char **file, json_t *names, const char *tag, mr_error *err)
{
    candidates all;
    *file = NULL;
    mr_status status = gather(&all, names, err);
    if (status == MR_OK) status = narrow_to_tag(&all, tag, err);
    if (status == MR_OK && is_first_piece(all.items->path))
        status = mr_fail(err, MR_ERR_UNSUPPORTED,
                         "%s is a piece of a GGUF file; download the pieces, and join them in "
                         "order with cat",
                         all.items->path);
    if (status == MR_OK) status = take_first(file, &all, err);
    release(&all);
    return status;
}
