#include "checkpoint/hub/listing.h"

#include <fts.h>
#include <stdio.h>

#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"

/* Empty if there is no cache folder. */
static mr_path own_path(const mr_repository *repository)
{
    mr_path path = {0};
    char *folder = mr_user_cache_folder("millrace/hub");
    if (folder && snprintf(path.text, sizeof path.text, "%s/%s/%s.json", folder, repository->folder,
                           repository->commit) >= (int)sizeof path.text)
        path.text[0] = '\0';
    mr_free(folder);
    return path;
}

void mr_listing_save(const mr_repository *repository, json_t *names)
{
    mr_path path = own_path(repository);
    char *text;
    if (mr_json_finish(&text, json_pack("{sO}", "files", names), NULL) != MR_OK) return;
    if (*path.text && mr_make_parent_folders(path.text, NULL) == MR_OK)
        mr_file_replace(path.text, text, strlen(text), NULL);
    mr_free(text);
}

mr_status mr_listing_recall(json_t **names, const mr_repository *repository, mr_error *err)
{
    const mr_path paths[] = {mr_tree_path(repository), own_path(repository)};
    *names = NULL;
    for (size_t i = 0; i < MR_COUNT(paths) && !*names; i++) {
        json_t *record;
        if (mr_json_load(&record, paths[i].text, NULL) == MR_ERR_MEMORY) return mr_fail_memory(err);
        json_t *files = json_object_get(record, "files");
        if (json_object_size(files)) *names = json_incref(files);
        json_decref(record);
    }
    return MR_OK;
}

mr_status mr_listing_of_snapshot(json_t **names, const mr_repository *repository, mr_error *err)
{
    mr_path folder = mr_snapshot_folder(repository);
    *names = json_object();
    if (!*names) return mr_fail_memory(err);
    /* glibc can close a walk only once it has been read from. */
    FTS *walk = fts_open((char *[]){folder.text, NULL}, FTS_LOGICAL | FTS_NOCHDIR, NULL);
    bool failed = !walk;
    for (const FTSENT *entry; !failed && (entry = fts_read(walk));)
        if (entry->fts_info == FTS_F && entry->fts_level > 0)
            failed = json_object_set_new_nocheck(*names, entry->fts_path + strlen(folder.text) + 1,
                                                 json_true()) != 0;
    if (walk) fts_close(walk);
    if (!failed) return MR_OK;
    json_decref(*names);
    *names = NULL;
    return mr_fail_memory(err);
}
