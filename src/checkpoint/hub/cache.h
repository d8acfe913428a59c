/* One model's part of the Hugging Face cache:
 *
 *   models--OWNER--MODEL/refs/REVISION            the commit that a branch or tag stood for
 *   models--OWNER--MODEL/blobs/HASH               contents; HASH.incomplete while they arrive
 *   models--OWNER--MODEL/snapshots/COMMIT/FILE    a link to a blob
 *   models--OWNER--MODEL/.no_exist/COMMIT/FILE    says that the commit has no such file
 *   models--OWNER--MODEL/trees/COMMIT.json        huggingface_hub's list of the commit's files
 *   .locks/models--OWNER--MODEL/HASH.lock         held while that blob is written */
#pragma once

#include <limits.h>

#include "base/json.h"

#define MR_COMMIT_LENGTH 40
#define MR_HUB_NAME_MAX 200 /* of a model, a revision, a tag, a file or a blob */

/* A path by value, so that nothing here needs freeing. It fits any that the functions below
 * make. */
typedef struct mr_path {
    char text[PATH_MAX];
} mr_path;

typedef struct mr_repository {
    char id[MR_HUB_NAME_MAX + 1]; /* "owner/model" */
    char revision[MR_HUB_NAME_MAX + 1];
    char tag[MR_HUB_NAME_MAX + 1];     /* chooses a GGUF file; empty if there is none */
    char commit[MR_COMMIT_LENGTH + 1]; /* empty until known */
    char cache[PATH_MAX / 2];
    char folder[MR_HUB_NAME_MAX + 16]; /* "models--owner--model" */
} mr_repository;

/* Checks a name, and looks up its cached commit. */
mr_status mr_repository_find(mr_repository *repository, const char *name, mr_error *err);

/* Sets the commit, if `text` is one. */
bool mr_repository_set_commit(mr_repository *repository, const char *text);

/* Writes refs/REVISION, so that the revision resolves to this commit from now on. */
mr_status mr_repository_save_commit(const mr_repository *repository, mr_error *err);

mr_path mr_snapshot_folder(const mr_repository *repository);
mr_path mr_snapshot_path(const mr_repository *repository, const char *file);
mr_path mr_blob_path(const mr_repository *repository, const char *hash, const char *ending);
mr_path mr_tree_path(const mr_repository *repository);
mr_path mr_lock_path(const mr_repository *repository, const char *hash);

mr_status mr_make_parent_folders(const char *path, mr_error *err);

/* Puts a finished blob in the snapshot. */
mr_status mr_snapshot_link(const mr_repository *repository, const char *file, const char *hash,
                           mr_error *err);

bool mr_snapshot_has(const mr_repository *repository, const char *file);
bool mr_is_noted_absent(const mr_repository *repository, const char *file);
void mr_note_absent(const mr_repository *repository, const char *file);

/* An environment variable, or NULL if it is unset or empty. */
const char *mr_hub_setting(const char *variable);

bool mr_hub_is_offline(void);

typedef struct mr_word {
    char text[8192];
} mr_word;

/* The user's access token; empty if there is none. */
mr_word mr_hub_token(void);
