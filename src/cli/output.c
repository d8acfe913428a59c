#include "cli/output.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "cli/signals.h"

/* ---- The temporary file ----
 * It has no name while it is written, so that even SIGKILL leaves nothing. Where the file system
 * lacks O_TMPFILE, as NFS does, it has one from the start, which a signal handler removes. */

static char
    temp_path[PATH_MAX + sizeof "millrace.2147483647.part"]; /* at file scope for the handler */

static void remove_temp(void)
{
    unlink(temp_path);
}

static FILE *as_stream(int descriptor)
{
    FILE *stream = descriptor < 0 ? NULL : fdopen(descriptor, "w");
    if (!stream && descriptor >= 0) close(descriptor);
    return stream;
}

static FILE *open_temp(cli_output *output)
{
    const char *slash = strrchr(output->target, '/');
    int length = slash ? (int)(slash + 1 - output->target) : 0; /* of the folder's path */
    snprintf(temp_path, sizeof temp_path, "%.*s.", length, output->target);
    int descriptor = open(temp_path, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
    snprintf(output->unnamed, sizeof output->unnamed, "/proc/self/fd/%d", descriptor);

    snprintf(temp_path, sizeof temp_path, "%.*smillrace.%d.part", length, output->target,
             (int)getpid());
    cli_on_fatal_signal(remove_temp);
    unlink(temp_path); /* of a process with our id that was killed */
    if (mr_is_file(output->unnamed)) return as_stream(descriptor);
    if (descriptor >= 0) close(descriptor);
    *output->unnamed = '\0';
    return fopen(temp_path, "wxe");
}

static bool publish_temp(const cli_output *output)
{
    return fdatasync(fileno(output->stream)) == 0 &&
           (!*output->unnamed ||
            linkat(AT_FDCWD, output->unnamed, AT_FDCWD, temp_path, AT_SYMLINK_FOLLOW) == 0) &&
           rename(temp_path, output->target) == 0;
}

/* ---- The output ---- */

/* For free(), or NULL with errno set. Opening the file shows now that it may be written. Behind a
 * link, realpath() needs the file, so a missing one is made for a moment. */
static char *find_target(const char *path, bool exists)
{
    if (*path && !mr_is_entry(path)) return errno == ENOENT ? strdup(path) : NULL;
    int descriptor = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    if (descriptor < 0) return NULL;
    close(descriptor);
    char *target = realpath(path, NULL);
    if (target && !exists) unlink(target);
    return target;
}

static bool same_file(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino && !S_ISCHR(a->st_mode);
}

static FILE *take_standard_output(void)
{
    FILE *stream = as_stream(fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
    if (stream) dup2(STDERR_FILENO, STDOUT_FILENO);
    return stream;
}

mr_status cli_output_open(cli_output *output, const char *path, const char *input, mr_error *err)
{
    *output = (cli_output){.path = path};
    struct stat older, other;
    bool exists = stat(path, &older) == 0;
    bool has_input = (strcmp(input, "-") ? stat(input, &other) : fstat(STDIN_FILENO, &other)) == 0;
    if (exists && S_ISREG(older.st_mode) && has_input && same_file(&older, &other))
        return mr_fail(err, MR_ERR_ARGUMENT, "%s is the input too; name another file", path);

    if (exists && fstat(STDOUT_FILENO, &other) == 0 && same_file(&older, &other))
        output->stream = take_standard_output();
    else if (exists && !S_ISREG(older.st_mode))
        output->stream = fopen(path, "we");
    else if ((output->target = find_target(path, exists)))
        output->stream = open_temp(output);
    if (!output->stream) return mr_fail_system(err, "write", path);
    /* A private file stays private. File systems without modes refuse this, and need none. */
    if (exists && output->target) fchmod(fileno(output->stream), older.st_mode & ACCESSPERMS);
    if (isatty(fileno(output->stream)))
        return mr_fail(err, MR_ERR_ARGUMENT, "%s is a terminal; name a file or a pipe", path);
    return MR_OK;
}

mr_status cli_output_write(cli_output *output, const void *data, size_t size, mr_error *err)
{
    if (fwrite(data, 1, size, output->stream) == size) return MR_OK;
    return mr_fail_system(err, "write", output->path);
}

mr_status cli_output_finish(cli_output *output, mr_error *err)
{
    if (fflush(output->stream) == 0 && (!output->target || publish_temp(output))) return MR_OK;
    return mr_fail_system(err, "write", output->path);
}

void cli_output_release(cli_output *output)
{
    if (output->stream) fclose(output->stream);
    if (output->target) unlink(temp_path);
    free(output->target);
    *output = (cli_output){0};
}
