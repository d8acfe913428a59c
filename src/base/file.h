/* Files and folders. Messages name the path. */
#pragma once

#include <sys/stat.h>

#include "millrace.h"

/* Reports errno as "cannot VERB PATH: ...". */
mr_status mr_fail_system(mr_error *err, const char *verb, const char *path);

/* A regular file open for reading. It keeps its stat from opening, so that reads can detect a
 * change. A zeroed struct is closed. */
typedef struct mr_file {
    char *path;
    size_t size;
    int descriptor;
    struct stat opened;
} mr_file;

mr_status mr_file_open(mr_file *file, const char *path, mr_error *err);
void mr_file_close(mr_file *file);

/* Fails if the file has been overwritten or truncated since it was opened. One that was removed, or
 * replaced under its name, is still read as it was. May be called from any thread. */
mr_status mr_file_read_range(void *to, const mr_file *file, uint64_t offset, size_t size,
                             mr_error *err);

/* The same for rows of `run` bytes that start `stride` apart from `offset` on: reads `size` bytes
 * of them, after the first `skipped`. */
typedef struct mr_stride {
    size_t run, stride, skipped;
} mr_stride;

mr_status mr_file_read_strided(void *to, const mr_file *file, uint64_t offset, mr_stride rows,
                               size_t size, mr_error *err);

/* Reads a model's JSON or template, NUL-terminated, for mr_free(). Refuses a file above this
 * size. */
enum { MR_MAX_TEXT_FILE_MIB = 128 };
mr_status mr_file_read_text(char **data, size_t *size, const char *path, mr_error *err);

/* Reads a whole file or pipe, NUL-terminated, for mr_free(). */
mr_status mr_file_read(char **data, size_t *size, const char *path, mr_error *err);

/* Replaces a file atomically: a reader sees all of the old contents or all of the new. */
mr_status mr_file_replace(const char *path, const void *data, size_t size, mr_error *err);

bool mr_is_entry(const char *path); /* anything of that name, even a dangling link */
bool mr_is_file(const char *path);
bool mr_is_folder(const char *path);

/* Makes a folder and those above it, if they are missing. */
mr_status mr_make_folders(const char *path, mr_error *err);

/* $XDG_CACHE_HOME/name or ~/.cache/name, for mr_free(); NULL if there is no home. */
char *mr_user_cache_folder(const char *name);
