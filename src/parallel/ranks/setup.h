/* What a rank is told by the process that starts it. It never leaves the machine.
 *
 * It is a JSON object, and then the folders of the model, the drafter and the cache, which need not
 * be UTF-8. Each of the four ends with a zero byte. It reaches the rank as a file in memory, so
 * that writing it waits for nobody. */
#pragma once

#include <sys/types.h>

#include "backend/backend.h"
#include "model/model.h"

/* A model as the engine's process has opened it. */
typedef struct mr_model_setup {
    const char *folder; /* absolute; NULL for a model that was made from a config */
    json_t *config;     /* with its overrides; NULL if there is no such model */
    bool has_weights;
    const char *files; /* mr_digest_files() */
} mr_model_setup;

typedef struct mr_setup {
    int32_t index, n_sharing; /* as in mr_rank */
    pid_t parent;
    mr_links links;
    mr_model_setup model, draft;
    mr_engine_options options; /* of its pointers, only `device` and `cache_dir` */
    json_t *document;          /* of one that was read: holds what the others point to */
} mr_setup;

mr_status mr_setup_write(mr_buffer *text, const mr_setup *setup, mr_error *err);

/* Refuses one from another build. `text` must outlive it. Release `document` even after a failure.
 */
mr_status mr_setup_read(mr_setup *setup, const char *text, size_t length, mr_error *err);

/* Opens the model, and refuses one whose files have changed. Gives NULL if there is none. */
mr_status mr_setup_open_model(mr_model **out, const mr_model_setup *setup, mr_error *err);
