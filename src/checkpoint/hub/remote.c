#include "checkpoint/hub/remote.h"

#include <string.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/names.h"
#include "checkpoint/hub/download.h"

enum { MAX_LISTING_BYTES = 64 << 20 };

static const char *wanted_revision(const mr_repository *repository)
{
    return *repository->commit ? repository->commit : repository->revision;
}

/* For mr_free(), or NULL. */
static char *file_path(const mr_repository *repository, const char *file)
{
    mr_buffer path = {0};
    mr_buffer_printf(&path, "%s/resolve/", repository->id);
    mr_http_escape(&path, wanted_revision(repository), true);
    mr_buffer_append_byte(&path, '/');
    mr_http_escape(&path, file, false);
    return mr_buffer_take(&path);
}

static mr_status explain_refusal(const mr_remote *remote, const mr_http_reply *reply, mr_error *err)
{
    const char *endpoint = mr_http_endpoint(remote->http), *id = remote->repository->id;
    const char *remedy = mr_http_has_token(remote->http)
                             ? "check that your token (HF_TOKEN) is valid and has access"
                             : "set HF_TOKEN to a token that has access";
    if (strcmp(reply->error_code, "GatedRepo") == 0)
        return mr_fail(err, MR_ERR_IO, "it is gated; accept its terms at %s/%s, and %s", endpoint,
                       id, remedy);
    if (strcmp(reply->error_code, "RevisionNotFound") == 0)
        return mr_fail(err, MR_ERR_IO, "%s has no revision %s of it", endpoint,
                       wanted_revision(remote->repository));
    if (reply->status == 401 || reply->status == 403 || reply->status == 404)
        return mr_fail(err, MR_ERR_IO,
                       "it was not found at %s (status %ld); check the spelling, or if the model "
                       "is private or gated, %s",
                       endpoint, reply->status, remedy);
    if (reply->retry_seconds > 0)
        return mr_fail(err, MR_ERR_IO, "%s answers with status %ld; try again in %ld seconds",
                       endpoint, reply->status, reply->retry_seconds);
    return mr_fail(err, MR_ERR_IO, "%s answers with status %ld; try again later", endpoint,
                   reply->status);
}

/* ---- Commits --------------------------------------------------------------------------------- */

static mr_status collect(void *context, uint64_t offset, const char *data, size_t size,
                         mr_error *err)
{
    if (offset > MAX_LISTING_BYTES) return mr_fail(err, MR_ERR_IO, "its list of files has no end");
    mr_buffer *body = context;
    mr_buffer_append(body, data, size);
    return body->failed ? mr_fail_memory(err) : MR_OK;
}

static mr_status read_listing(mr_remote *remote, const json_t *facts, mr_error *err)
{
    const json_t *files = json_object_get(facts, "siblings");
    if (!*remote->repository->commit)
        mr_repository_set_commit(remote->repository,
                                 json_string_value(json_object_get(facts, "sha")));
    if (json_array_size(files) == 0) return MR_OK;
    remote->has_answered = true;
    remote->listing = json_object();
    for (size_t i = 0; i < json_array_size(files); i++) {
        const char *name =
            json_string_value(json_object_get(json_array_get(files, i), "rfilename"));
        if (name && json_object_set_new(remote->listing, name, json_true()) != 0)
            return mr_fail_memory(err);
    }
    return MR_OK;
}

/* An HTTP error is not a failure here, since the request for a file will give a more useful one. */
static mr_status ask_for_listing(mr_remote *remote, mr_error *err)
{
    mr_buffer path = {0}, body = {0};
    mr_buffer_printf(&path, "api/models/%s/revision/", remote->repository->id);
    mr_http_escape(&path, wanted_revision(remote->repository), true);
    mr_http_request request = {.path = path.data, .sink = collect, .context = &body};
    mr_http_reply reply;
    mr_status status =
        path.failed ? mr_fail_memory(err) : mr_http_get(&reply, remote->http, &request, err);

    json_t *facts = NULL;
    if (status == MR_OK &&
        mr_json_decode(&facts, body.data, body.length, "", 0, NULL) == MR_ERR_MEMORY)
        status = mr_fail_memory(err);
    if (status == MR_OK) status = read_listing(remote, facts, err);
    json_decref(facts);
    mr_buffer_release(&path);
    mr_buffer_release(&body);
    return status;
}

/* Every answer about a file names its commit, even one that says that there is no such file. */
static mr_status ask_for_commit(mr_remote *remote, mr_error *err)
{
    mr_http_reply reply;
    char *path = file_path(remote->repository, "config.json");
    if (!path) return mr_fail_memory(err);
    mr_status status = mr_http_get(&reply, remote->http, &(mr_http_request){.path = path}, err);
    mr_free(path);
    if (status != MR_OK || mr_repository_set_commit(remote->repository, reply.commit))
        return status;
    if (reply.status != 200) return explain_refusal(remote, &reply, err);
    return mr_fail(err, MR_ERR_IO, "%s names no commit, so it is not a hub; check HF_ENDPOINT",
                   mr_http_endpoint(remote->http));
}

mr_status mr_remote_open(mr_remote *remote, mr_repository *repository, bool optional,
                         const mr_model_options *options, mr_error *err)
{
    *remote = (mr_remote){.repository = repository, .options = options, .optional = optional};
    if (mr_hub_is_offline())
        return mr_fail(err, MR_ERR_IO,
                       "it is not all in the cache at %s, and offline mode is on; unset "
                       "HF_HUB_OFFLINE (or TRANSFORMERS_OFFLINE)",
                       repository->cache);
    MR_TRY(mr_http_open(&remote->http, !optional, err));
    MR_TRY(ask_for_listing(remote, err));
    return *repository->commit ? MR_OK : ask_for_commit(remote, err);
}

void mr_remote_release(mr_remote *remote)
{
    mr_http_free(remote->http);
    json_decref(remote->listing);
}

/* ---- Files ----------------------------------------------------------------------------------- */

static mr_status note_absence(const mr_remote *remote, const char *file, bool needed, mr_error *err)
{
    if (needed) return mr_fail(err, MR_ERR_IO, "its file %s is missing from the hub", file);
    mr_note_absent(remote->repository, file);
    return MR_OK;
}

/* An ETag becomes the name of a file. */
static bool is_blob_name(const char *etag)
{
    return *etag && *etag != '.' && !strchr(etag, '/') && strlen(etag) <= MR_HUB_NAME_MAX;
}

static mr_status fetch_from(mr_remote *remote, const char *file, const char *path, bool needed,
                            mr_error *err)
{
    mr_http_reply reply;
    MR_TRY(mr_http_get(&reply, remote->http, &(mr_http_request){.path = path}, err));
    if (reply.status == 404 && strcmp(reply.error_code, "EntryNotFound") == 0)
        return note_absence(remote, file, needed, err);
    /* A 404 without the hub's own code may be a proxy's, so it stays out of the shared cache. */
    if (reply.status == 404 && !*reply.error_code) {
        if (!needed && !remote->listing) return MR_OK;
        return mr_fail(err, MR_ERR_IO,
                       "%s answers with status 404 for its file %s; check any mirror or proxy",
                       mr_http_endpoint(remote->http), file);
    }
    if (reply.status != 200) return explain_refusal(remote, &reply, err);
    remote->has_answered = true;
    if (!is_blob_name(reply.etag))
        return mr_fail(err, MR_ERR_IO, "the hub gives no usable ETag for %s; check HF_ENDPOINT",
                       file);

    mr_download download = {.repository = remote->repository,
                            .file = file,
                            .path = path,
                            .etag = reply.etag,
                            .size = reply.size,
                            .options = remote->options};
    mr_status status = mr_download_file(remote->http, &download, err);
    if (status != MR_OK && err)
        mr_error_set(err, status, "%s: %s; run the command again to resume", file, err->message);
    return status;
}

mr_status mr_remote_fetch(mr_remote *remote, const char *file, bool needed, mr_error *err)
{
    if (!mr_is_inner_path(file) || strlen(file) > MR_HUB_NAME_MAX)
        return mr_fail(err, MR_ERR_FORMAT, "it names the file %s, which cannot be in its folder",
                       file);
    if (remote->listing && !json_object_get(remote->listing, file))
        return note_absence(remote, file, needed, err);
    char *path = file_path(remote->repository, file);
    mr_status status = path ? fetch_from(remote, file, path, needed, err) : mr_fail_memory(err);
    mr_free(path);
    return status;
}
