#include "cli/npy.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/error.h"

/* The magic string, version 1.0 and the length of the description: 118, so that the values begin
 * at byte 128. */
static const char PREFIX[10] = "\x93NUMPY\x01\x00\x76\x00";

static mr_status fail_writing(const cli_npy *npy, mr_error *err)
{
    return mr_fail(err, MR_ERR_IO, "cannot write %s: %s", npy->path, strerror(errno));
}

mr_status cli_npy_open(cli_npy *npy, const char *path, size_t rows, size_t columns, mr_error *err)
{
    *npy = (cli_npy){.path = path};
    struct stat facts;
    if (lstat(path, &facts) != 0 || S_ISREG(facts.st_mode)) {
        npy->draft = mr_format("%s.%d.part", path, (int)getpid());
        if (!npy->draft) return mr_fail_memory(err);
    }
    npy->stream = fopen(npy->draft ? npy->draft : path, "wbe");
    if (!npy->stream) return fail_writing(npy, err);

    char description[118];
    snprintf(description, sizeof description,
             "{'descr': '<f4', 'fortran_order': False, 'shape': (%zu, %zu), }", rows, columns);
    fwrite(PREFIX, 1, sizeof PREFIX, npy->stream);
    fprintf(npy->stream, "%-117s\n", description);
    return ferror(npy->stream) ? fail_writing(npy, err) : MR_OK;
}

mr_status cli_npy_write(cli_npy *npy, const float *values, size_t count, mr_error *err)
{
    bool written = fwrite(values, sizeof *values, count, npy->stream) == count;
    return written ? MR_OK : fail_writing(npy, err);
}

mr_status cli_npy_finish(cli_npy *npy, mr_error *err)
{
    int failed = fclose(npy->stream);
    npy->stream = NULL;
    if (failed || (npy->draft && rename(npy->draft, npy->path) != 0)) return fail_writing(npy, err);
    mr_free(npy->draft);
    npy->draft = NULL;
    return MR_OK;
}

void cli_npy_release(cli_npy *npy)
{
    if (npy->stream) fclose(npy->stream);
    if (npy->draft) unlink(npy->draft);
    mr_free(npy->draft);
    *npy = (cli_npy){0};
}
