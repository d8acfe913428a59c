/* Downloads one file from the hub into a snapshot. */
#pragma once

#include "checkpoint/hub/http.h"

typedef struct mr_download {
    const mr_repository *repository;
    const char *file; /* its name in the snapshot */
    const char *path; /* and on the hub */
    const char *etag; /* checked as a hash, if it has the length of one */
    int64_t size;     /* -1 if unknown */
    const mr_model_options *options;
} mr_download;

/* Reuses the blob if it is there, resumes a partial download, and waits if another process is
 * writing it. A blob gets its final name only when complete and verified. A failure keeps the
 * partial file. */
mr_status mr_download_file(mr_http *http, const mr_download *download, mr_error *err);
