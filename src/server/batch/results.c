#include "server/batch/results.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/numbers.h"
#include "server/json_writer.h"

static const char LINE_START[] = "{\"id\":\"batch_req_";

/* ---- Resuming -------------------------------------------------------------------------------- */

/* Marks the line's request as done, if the line is a success; `*kept` says whether it is. */
static mr_status read_result(bool *kept, batch_requests *requests, const json_t *line,
                             mr_error *err)
{
    const char *id = json_string_value(json_object_get(line, "id")),
               *custom_id = json_string_value(json_object_get(line, "custom_id"));
    if (!id || !custom_id || !json_object_get(line, "response"))
        return mr_fail(err, MR_ERR_ARGUMENT, "it is not the result of a batch");
    *kept = !mr_json_field(line, "error");
    if (!*kept) return MR_OK;
    batch_request *request = batch_requests_find(requests, custom_id);
    if (!request)
        return mr_fail(err, MR_ERR_ARGUMENT, "the input has no custom_id \"%.100s\"", custom_id);
    if (strcmp(id, request->id) != 0)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "\"%.100s\" was answered for another request, model or settings", custom_id);
    if (request->done)
        return mr_fail(err, MR_ERR_ARGUMENT, "\"%.100s\" has a second result", custom_id);
    request->done = true;
    return MR_OK;
}

static mr_status read_line(bool *kept, batch_requests *requests, const char *text, size_t length,
                           mr_error *err)
{
    *kept = false;
    bool torn = text[length - 1] != '\n' &&
                mr_same_bytes(text, LINE_START, MR_MIN(length, strlen(LINE_START)));
    if (torn || strspn(text, " \t\r\n") == length) return MR_OK;
    json_t *line;
    mr_status status = mr_json_decode(&line, text, length, "the line", MR_JSON_REQUEST, err);
    if (status == MR_OK) status = read_result(kept, requests, line, err);
    json_decref(line);
    return status;
}

/* Keeps the file up to the end of its last success. */
static mr_status resume(batch_results *results, batch_requests *requests, mr_error *err)
{
    char *text = NULL;
    size_t capacity = 0, number = 0;
    off_t end = 0;
    bool ends_line = true;
    mr_status status = MR_OK;
    for (ssize_t length; !status && (length = getline(&text, &capacity, results->stream)) > 0;) {
        bool kept;
        number++;
        status = read_line(&kept, requests, text, length, err);
        results->n_kept += kept;
        if (kept) end = ftello(results->stream), ends_line = text[length - 1] == '\n';
    }
    free(text);
    if (status == MR_ERR_ARGUMENT)
        mr_error_prefix(err, "cannot resume from %s (remove it, or name another file): line %zu",
                        results->name, number);
    if (status != MR_OK) return status;
    if (!feof(results->stream)) return mr_fail_system(err, "read", results->name);
    if (ftruncate(fileno(results->stream), end) || fseeko(results->stream, end, SEEK_SET) ||
        (!ends_line && fputc('\n', results->stream) == EOF))
        return mr_fail_system(err, "write", results->name);
    return MR_OK;
}

mr_status batch_results_open(batch_results *out, const char *path, batch_requests *requests,
                             mr_error *err)
{
    *out = (batch_results){stdout, .name = "standard output"};
    if (!path) return MR_OK;
    bool resumable = mr_is_file(path) || !mr_is_entry(path);
    *out = (batch_results){fopen(path, resumable ? "a+e" : "ae"), path, .resumable = resumable};
    if (!out->stream) return mr_fail_system(err, "open", path);
    if (!resumable) return MR_OK;
    /* Some file systems have no locks, which is no reason to refuse them. */
    if (flock(fileno(out->stream), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return mr_fail(err, MR_ERR_IO, "another batch is writing to %s", path);
    return resume(out, requests, err);
}

/* ---- Writing --------------------------------------------------------------------------------- */

static mr_status write_lines(batch_results *results, const mr_buffer *lines, mr_error *err)
{
    if (lines->failed) return mr_fail_memory(err);
    if (!lines->length) return MR_OK;
    bool written = fwrite(lines->data, lines->length, 1, results->stream) == 1;
    if (written && fflush(results->stream) == 0) return MR_OK;
    return mr_fail_system(err, "write", results->name);
}

static void format_result(mr_buffer *out, const batch_request *request, const api_generation *gen)
{
    const http_error *error = &gen->error;
    mr_buffer_printf(out, "{\"id\":\"%s\"", request->id);
    api_write_field(out, "custom_id", request->custom_id);
    mr_buffer_printf(out, ",\"response\":{\"status_code\":%d,\"request_id\":\"%s\",\"body\":",
                     error->status ? error->status : 200, gen->id);
    if (error->status) {
        gen->adapter->write_error(out, error);
        mr_buffer_printf(out, "},\"error\":{\"code\":\"%s\"",
                         error->status < 500 ? "invalid_request" : "server_error");
        api_write_field(out, "message", error->message);
        mr_buffer_append_string(out, "}}\n");
    } else {
        mr_buffer_append(out, gen->output.data, gen->output.length);
        mr_buffer_append_string(out, "},\"error\":null}\n");
        out->failed |= gen->output.failed;
    }
}

mr_status batch_results_add(batch_results *results, const batch_request *request,
                            const api_generation *gen, mr_error *err)
{
    mr_buffer line = {0};
    format_result(gen->error.status ? &results->failures : &line, request, gen);
    mr_status status = write_lines(results, &line, err);
    mr_buffer_release(&line);
    return status;
}

mr_status batch_results_finish(batch_results *results, mr_error *err)
{
    MR_TRY(write_lines(results, &results->failures, err));
    if (!results->resumable || fsync(fileno(results->stream)) == 0) return MR_OK;
    return mr_fail_system(err, "write", results->name);
}

void batch_results_release(batch_results *results)
{
    if (results->stream && results->stream != stdout) fclose(results->stream);
    mr_buffer_release(&results->failures);
}
