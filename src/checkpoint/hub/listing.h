/* The list of a commit's files, without asking the hub. A tag must be looked up among all of them,
 * or what it means would depend on what had been downloaded before. Lists are as in shards.h. */
#pragma once

#include "checkpoint/hub/cache.h"

/* Keeps the list in Millrace's own cache folder, if it can. */
void mr_listing_save(const mr_repository *repository, json_t *names);

/* The list that we or huggingface_hub kept; NULL if there is none. */
mr_status mr_listing_recall(json_t **names, const mr_repository *repository, mr_error *err);

/* Lists what the snapshot holds, in subfolders too. */
mr_status mr_listing_of_snapshot(json_t **names, const mr_repository *repository, mr_error *err);
