/* The input is a batch's requests, a form feed, and the results that an earlier run left. Resuming
 * may only cut lines off the end of those, and must leave a file that it refuses as it was. */
#include "server/batch/results.h"

#include "base/file.h"
#include "fuzz.h"

static void resume(batch_requests *requests, const char *left, size_t size)
{
    const char *path = write_scratch_file("results.jsonl", left, size);
    batch_results results;
    mr_error err;
    bool resumed = succeeded(batch_results_open(&results, path, requests, &err), &err);
    size_t n_done = 0, length;
    for (size_t i = 0; i < requests->count; i++) n_done += requests->items[i].done;
    require(n_done == results.n_kept);
    batch_results_release(&results);

    char *kept;
    require(mr_file_read(&kept, &length, path, NULL) == MR_OK);
    require(resumed ? length <= size + 1 && (!length || kept[length - 1] == '\n') : length == size);
    require(mr_same_bytes(kept, left, length < size ? length : size));
    mr_free(kept);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const uint8_t *feed = memchr(data, '\f', size);
    size_t length = feed ? (size_t)(feed - data) : size;
    char *text = mr_copy(data, length);
    batch_requests requests;
    mr_error err;
    if (succeeded(batch_requests_parse(&requests, text, length, "x", 0, &err), &err)) {
        for (batch_request *at = requests.items; at < requests.items + requests.count; at++) {
            require(batch_requests_find(&requests, at->custom_id) == at);
            strcpy(at->id, "batch_req_0"); /* no mutation would find the hash */
        }
        if (feed) resume(&requests, (const char *)feed + 1, size - length - 1);
    }
    batch_requests_release(&requests);
    mr_free(text);
    return 0;
}
