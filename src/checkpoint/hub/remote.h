/* One commit of a model's repository on the hub: lists its files, and fetches them. */
#pragma once

#include "checkpoint/hub/http.h"

typedef struct mr_remote {
    mr_repository *repository;
    const mr_model_options *options;
    mr_http *http;
    json_t *listing;   /* the commit's files as keys; NULL from a mirror that gives no list */
    bool optional;     /* the cache is a fallback, so a busy hub is not retried */
    bool has_answered; /* it has listed its files, or offered one */
} mr_remote;

/* Lists the repository's commit, or if that is empty finds the revision's and sets it. Release the
 * remote even after a failure. */
mr_status mr_remote_open(mr_remote *remote, mr_repository *repository, bool optional,
                         const mr_model_options *options, mr_error *err);
void mr_remote_release(mr_remote *remote);

/* Makes the snapshot's copy of a file whole. The hub may lack one that is not `needed`. */
mr_status mr_remote_fetch(mr_remote *remote, const char *file, bool needed, mr_error *err);
