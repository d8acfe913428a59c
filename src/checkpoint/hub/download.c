#include "checkpoint/hub/download.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/numbers.h"

#define PARTIAL ".incomplete"

enum { LOCK_POLL_MICROSECONDS = 100000 };

/* A download in progress. The digest covers exactly the `stored` bytes that are in the file. */
typedef struct transfer {
    const mr_download *download;
    mr_path path;
    int descriptor;
    uint64_t stored;
    EVP_MD_CTX *digest;
} transfer;

static void report(const mr_download *download, uint64_t done)
{
    const mr_model_options *options = download->options;
    if (options->on_progress)
        options->on_progress(options->user, download->file, done, MR_MAX(download->size, 0));
}

static bool is_whole(const mr_download *download, mr_path path)
{
    struct stat facts;
    return stat(path.text, &facts) == 0 && (download->size < 0 || facts.st_size == download->size);
}

/* ---- Hashes ---------------------------------------------------------------------------------- */

static bool etag_is_hex(const mr_download *download, size_t digits)
{
    return strlen(download->etag) == digits && strspn(download->etag, "0123456789abcdef") == digits;
}

static bool has_git_hash(const mr_download *download)
{
    return etag_is_hex(download, 40) && download->size >= 0;
}

/* An ETag is the SHA-256 of an LFS file, or else Git's blob id: the SHA-1 of a header and then the
 * file. Only this step of a hash allocates or looks up the algorithm, so only it can fail. */
static mr_status start_digest(transfer *job, mr_error *err)
{
    bool is_git = has_git_hash(job->download);
    if (!job->digest) job->digest = EVP_MD_CTX_new();
    if (!job->digest) return mr_fail_memory(err);
    if (!EVP_DigestInit_ex(job->digest, is_git ? EVP_sha1() : EVP_sha256(), NULL))
        return mr_fail(err, MR_ERR_UNSUPPORTED, "OpenSSL cannot compute %s, which checks the file",
                       is_git ? "SHA-1" : "SHA-256");
    char header[32];
    int length = snprintf(header, sizeof header, "blob %" PRId64, job->download->size);
    if (is_git) EVP_DigestUpdate(job->digest, header, length + 1);
    return MR_OK;
}

static bool matches_hash(transfer *job)
{
    if (!has_git_hash(job->download) && !etag_is_hex(job->download, 64)) return true;
    uint8_t hash[EVP_MAX_MD_SIZE];
    unsigned size = 0;
    EVP_DigestFinal_ex(job->digest, hash, &size);
    char hex[2 * sizeof hash + 1] = "";
    for (size_t i = 0; i < size; i++) snprintf(hex + 2 * i, 3, "%02x", hash[i]);
    return strcmp(hex, job->download->etag) == 0;
}

/* ---- Receiving ------------------------------------------------------------------------------- */

/* Starts the digest, and hashes what an earlier attempt left in the partial file. */
static mr_status read_stored(transfer *job, mr_error *err)
{
    char piece[64 << 10];
    MR_TRY(start_digest(job, err));
    job->stored = 0;
    for (;;) {
        ssize_t got = pread(job->descriptor, piece, sizeof piece, (off_t)job->stored);
        if (got == 0) return MR_OK;
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) return mr_fail_system(err, "read", job->path.text);
        EVP_DigestUpdate(job->digest, piece, got);
        job->stored += got;
    }
}

static mr_status store(void *context, uint64_t offset, const char *data, size_t size, mr_error *err)
{
    transfer *job = context;
    uint64_t end = offset + size;
    if (offset > job->stored || end > (uint64_t)job->download->size)
        return mr_fail(err, MR_ERR_IO, "the hub sent other bytes than those asked for");
    while (job->stored < end) { /* a server that knows no ranges repeats what we have */
        const char *fresh = data + (job->stored - offset);
        ssize_t put = pwrite(job->descriptor, fresh, end - job->stored, (off_t)job->stored);
        if (put < 0 && errno == EINTR) continue;
        if (put < 0) return mr_fail_system(err, "write", job->path.text);
        EVP_DigestUpdate(job->digest, fresh, put);
        job->stored += put;
    }
    report(job->download, job->stored);
    return MR_OK;
}

/* Asks for the rest, and again after a broken connection for as long as that brings more. */
static mr_status receive_rest(transfer *job, mr_http *http, mr_error *err)
{
    const mr_download *download = job->download;
    while (job->stored < (uint64_t)download->size) {
        mr_http_request request = {download->path, store, job, job->stored};
        mr_http_reply reply;
        mr_status status = mr_http_get(&reply, http, &request, err);
        if (status == MR_OK && reply.status != 200 && reply.status != 206)
            return mr_fail(err, MR_ERR_IO, "the hub answers with status %ld", reply.status);
        if (status == MR_OK && download->size < 0) return MR_OK;
        if (job->stored > request.from) continue;
        MR_TRY(status);
        return mr_fail(err, MR_ERR_IO, "the hub sends only %" PRIu64 " of its %" PRId64 " bytes",
                       job->stored, download->size);
    }
    return MR_OK;
}

static mr_status receive_checked(transfer *job, mr_http *http, mr_error *err)
{
    for (;;) {
        MR_TRY(read_stored(job, err));
        bool resumed = job->stored > 0;
        MR_TRY(receive_rest(job, http, err));
        if (job->stored <= (uint64_t)job->download->size && matches_hash(job)) return MR_OK;

        /* The corruption may be in what an earlier run left, so a resumed download restarts
         * once. */
        if (ftruncate(job->descriptor, 0) != 0) return mr_fail_system(err, "write", job->path.text);
        if (!resumed)
            return mr_fail(err, MR_ERR_IO,
                           "what arrived does not have the hash that the hub gives");
    }
}

static mr_status fetch_blob(mr_http *http, const mr_download *download, mr_error *err)
{
    mr_path blob = mr_blob_path(download->repository, download->etag, "");
    if (is_whole(download, blob)) return MR_OK;
    transfer job = {download, .path = mr_blob_path(download->repository, download->etag, PARTIAL)};
    MR_TRY(mr_make_parent_folders(blob.text, err));
    job.descriptor = open(job.path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (job.descriptor < 0) return mr_fail_system(err, "write", job.path.text);

    mr_status status = receive_checked(&job, http, err);
    if (status == MR_OK &&
        (fdatasync(job.descriptor) != 0 || rename(job.path.text, blob.text) != 0))
        status = mr_fail_system(err, "write", blob.text);
    EVP_MD_CTX_free(job.digest);
    close(job.descriptor);
    return status;
}

/* ---- Locking --------------------------------------------------------------------------------- */

/* huggingface_hub may delete a lock file on release, and a lock on a deleted file guards
 * nothing. */
static bool is_still_there(int descriptor, const char *path)
{
    struct stat held, named;
    return fstat(descriptor, &held) == 0 && stat(path, &named) == 0 && held.st_ino == named.st_ino;
}

/* The lock ends with its holder, however that dies. Meanwhile we show the holder's progress. */
static mr_status take_lock(int *descriptor, const mr_download *download, mr_error *err)
{
    mr_path lock = mr_lock_path(download->repository, download->etag);
    mr_path partial = mr_blob_path(download->repository, download->etag, PARTIAL);
    MR_TRY(mr_make_parent_folders(lock.text, err));
    for (;;) {
        *descriptor = open(lock.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        if (*descriptor < 0) return mr_fail_system(err, "write", lock.text);
        /* Some network file systems have no locks. There the hash is the only guard. */
        bool taken = flock(*descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
        if (taken && is_still_there(*descriptor, lock.text)) return MR_OK;
        close(*descriptor);

        struct stat facts;
        report(download, stat(partial.text, &facts) == 0 ? facts.st_size : 0);
        usleep(LOCK_POLL_MICROSECONDS);
    }
}

mr_status mr_download_file(mr_http *http, const mr_download *download, mr_error *err)
{
    mr_path place = mr_snapshot_path(download->repository, download->file);
    if (is_whole(download, place)) return MR_OK;

    int lock;
    MR_TRY(take_lock(&lock, download, err));
    bool done = is_whole(download, place); /* by the process that we waited for */
    mr_status status = done ? MR_OK : fetch_blob(http, download, err);
    if (status == MR_OK && !done)
        status = mr_snapshot_link(download->repository, download->file, download->etag, err);
    close(lock);
    return status;
}
