/* A hub name that stands for a GGUF file: one with a tag, or of a repository that has its weights
 * in no other format. Paths are of the first part, in the snapshot, for mr_free(). */
#pragma once

#include "checkpoint/hub/remote.h"

/* Tells whether the name stands for a GGUF file, as far as the cache knows, and gives its path if
 * all its parts are there. Asks the hub only for the list of the commit's files, if none was kept.
 * Without an answer, chooses among the cached files. */
mr_status mr_hub_find_gguf(char **path, bool *is_gguf, mr_repository *repository,
                           const mr_model_options *options, mr_error *err);

/* Fetches the file and its other parts. `*path` stays NULL if the name stands for no GGUF file.
 * Fails rather than download anything for a caller that wants no weights. */
mr_status mr_hub_fetch_gguf(char **path, mr_remote *remote, mr_error *err);
