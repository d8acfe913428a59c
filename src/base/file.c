#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"

mr_status mr_fail_system(mr_error *err, const char *verb, const char *path)
{
    mr_status status = errno == ENOMEM ? MR_ERR_MEMORY : MR_ERR_IO;
    return mr_fail(err, status, "cannot %s %s: %s", verb, path, strerror(errno));
}

mr_status mr_file_open(mr_file *file, const char *path, mr_error *err)
{
    *file = (mr_file){0};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0 && errno == ENOENT && mr_is_entry(path))
        return mr_fail(err, MR_ERR_IO, "%s is a link to a file that is missing; download it again",
                       path);
    if (descriptor < 0) return mr_fail_system(err, "open", path);

    struct stat facts;
    bool regular = fstat(descriptor, &facts) == 0 && S_ISREG(facts.st_mode);
    char *copy = regular ? mr_copy_string(path) : NULL;
    if (copy) {
        *file = (mr_file){copy, facts.st_size, descriptor, facts};
        return MR_OK;
    }
    close(descriptor);
    if (regular) return mr_fail_memory(err);
    return mr_fail(err, MR_ERR_IO, "%s is not a regular file", path);
}

void mr_file_close(mr_file *file)
{
    if (file->path) close(file->descriptor);
    mr_free(file->path);
    *file = (mr_file){0};
}

static bool same_time(struct timespec a, struct timespec b)
{
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

/* A writer can restore the mtime, as `cp -p` does, but not the ctime. The ctime also changes when
 * the file gains or loses a link, which leaves its bytes alone, so it is then ignored. */
static bool is_unchanged(const struct stat *now, const struct stat *then)
{
    return now->st_size == then->st_size && same_time(now->st_mtim, then->st_mtim) &&
           (now->st_nlink != then->st_nlink || same_time(now->st_ctim, then->st_ctim));
}

/* A write sets the times before it changes any byte, so this check comes after a read. */
static mr_status check_read(const mr_file *file, bool complete, mr_error *err)
{
    struct stat now;
    if (fstat(file->descriptor, &now) != 0) return mr_fail_system(err, "read", file->path);
    if (complete && is_unchanged(&now, &file->opened)) return MR_OK;
    return mr_fail(err, MR_ERR_IO,
                   "%s has changed since it was opened; load it again once it is whole",
                   file->path);
}

mr_status mr_file_read_range(void *to, const mr_file *file, uint64_t offset, size_t size,
                             mr_error *err)
{
    size_t done = 0;
    for (ssize_t got = 1; done < size && got != 0;) {
        got = pread(file->descriptor, (char *)to + done, size - done, (off_t)(offset + done));
        if (got > 0) done += got;
        if (got < 0 && errno != EINTR) return mr_fail_system(err, "read", file->path);
    }
    return check_read(file, done == size, err);
}

mr_status mr_file_read_strided(void *to, const mr_file *file, uint64_t offset, mr_stride rows,
                               size_t size, mr_error *err)
{
    /* Reading through a gap of up to a page costs less than another system call. */
    char gap[4096];
    struct iovec pieces[256];
    size_t gap_bytes = rows.stride - rows.run, done = 0;
    for (ssize_t got = 1; done < size && got != 0;) {
        size_t row = (rows.skipped + done) / rows.run, column = (rows.skipped + done) % rows.run;
        size_t n = 0, asked = done;
        do {
            size_t length = MR_MIN(rows.run - (n ? 0 : column), size - asked);
            if (n) pieces[n++] = (struct iovec){gap, gap_bytes};
            pieces[n++] = (struct iovec){(char *)to + asked, length};
            asked += length;
        } while (asked < size && gap_bytes <= sizeof gap && n + 2 <= MR_COUNT(pieces));

        got =
            preadv(file->descriptor, pieces, (int)n, (off_t)(offset + row * rows.stride + column));
        if (got < 0 && errno != EINTR) return mr_fail_system(err, "read", file->path);
        size_t end = column + MR_MAX(got, 0);
        done += end / rows.stride * rows.run + MR_MIN(end % rows.stride, rows.run) - column;
    }
    return check_read(file, done == size, err);
}

static mr_status read_text(char **data, const mr_file *file, mr_error *err)
{
    if (file->size > (size_t)MR_MAX_TEXT_FILE_MIB << 20)
        return mr_fail(err, MR_ERR_FORMAT, "%s is larger than the limit of %d MiB", file->path,
                       MR_MAX_TEXT_FILE_MIB);
    char *text = mr_alloc(file->size + 1, 1);
    if (!text) return mr_fail_memory(err);
    mr_status status = mr_file_read_range(text, file, 0, file->size, err);
    if (status == MR_OK)
        *data = text;
    else
        mr_free(text);
    return status;
}

mr_status mr_file_read_text(char **data, size_t *size, const char *path, mr_error *err)
{
    *data = NULL;
    *size = 0;
    mr_file file;
    MR_TRY(mr_file_open(&file, path, err));
    mr_status status = read_text(data, &file, err);
    if (status == MR_OK) *size = file.size;
    mr_file_close(&file);
    return status;
}

mr_status mr_file_read(char **data, size_t *size, const char *path, mr_error *err)
{
    *data = NULL;
    *size = 0;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return mr_fail_system(err, "open", path);

    mr_status status = MR_OK;
    mr_buffer buffer = {0};
    char piece[32 << 10];
    for (ssize_t got = 1; got != 0 && status == MR_OK && !buffer.failed;) {
        got = read(descriptor, piece, sizeof piece);
        if (got >= 0) mr_buffer_append(&buffer, piece, got);
        if (got < 0 && errno != EINTR) status = mr_fail_system(err, "read", path);
    }
    close(descriptor);
    if (status == MR_OK && buffer.failed) status = mr_fail_memory(err);
    if (status == MR_OK) {
        *size = buffer.length;
        *data = mr_buffer_take(&buffer);
    }
    mr_buffer_release(&buffer);
    return status;
}

static bool write_all(int descriptor, const char *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t put = write(descriptor, data + done, size - done);
        if (put < 0 && errno != EINTR) return false;
        if (put > 0) done += put;
    }
    return true;
}

mr_status mr_file_replace(const char *path, const void *data, size_t size, mr_error *err)
{
    char *draft = mr_format("%s.XXXXXX", path);
    if (!draft) return mr_fail_memory(err);
    int descriptor = mkostemp(draft, O_CLOEXEC);
    bool written =
        descriptor >= 0 && fchmod(descriptor, 0644) == 0 && write_all(descriptor, data, size);
    if (descriptor >= 0 && close(descriptor) != 0) written = false;

    mr_status status = MR_OK;
    if (!written || rename(draft, path) != 0) {
        status = mr_fail_system(err, "write", path);
        if (descriptor >= 0) unlink(draft);
    }
    mr_free(draft);
    return status;
}

bool mr_is_entry(const char *path)
{
    struct stat facts;
    return lstat(path, &facts) == 0;
}

bool mr_is_file(const char *path)
{
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISREG(facts.st_mode);
}

bool mr_is_folder(const char *path)
{
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}

mr_status mr_make_folders(const char *path, mr_error *err)
{
    char *prefix = mr_format("%s/", path);
    if (!prefix) return mr_fail_memory(err);
    mr_status status = MR_OK;
    for (char *slash = strchr(prefix + 1, '/'); slash && status == MR_OK;
         slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (!mr_is_folder(prefix) && mkdir(prefix, 0777) != 0 && !mr_is_folder(prefix))
            status = mr_fail_system(err, "make the folder", prefix);
        *slash = '/';
    }
    mr_free(prefix);
    return status;
}

char *mr_user_cache_folder(const char *name)
{
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (cache && *cache) return mr_format("%s/%s", cache, name);
    return home && *home ? mr_format("%s/.cache/%s", home, name) : NULL;
}
