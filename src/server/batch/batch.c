#include "server/batch/batch.h"

#include "base/error.h"
#include "base/numbers.h"

/* A place for one request in flight. */
typedef struct slot {
    struct batch *batch;
    const batch_request *request;
    api_generation *gen; /* NULL if the slot is empty */
} slot;

typedef struct batch {
    api_server server;
    batch_requests *requests;
    batch_results *results;
    batch_watcher watcher;
    batch_progress progress;
    size_t next; /* the first request that has not been looked at */
    size_t n_in_flight;
    mr_error failure; /* which ends the run */
    slot slots[BATCH_MAX_IN_FLIGHT];
} batch;

static void respond(api_generation *gen);

static const api_transport TO_RESULTS = {.respond = respond};

/* Starts the next request that is not done, if there is one. */
static mr_status fill(slot *place, mr_error *err)
{
    batch *b = place->batch;
    while (b->next < b->requests->count && b->requests->items[b->next].done) b->next++;
    if (b->next == b->requests->count) return MR_OK;
    b->server.next_number = b->next; /* so that resuming does not change a drawn seed */
    batch_request *request = &b->requests->items[b->next++];
    size_t length = strlen(request->body);
    mr_buffer body = {request->body, length, .capacity = length + 1};
    request->body = NULL;
    place->request = request;
    place->gen = api_generation_start(&b->server, request->adapter, body, &TO_RESULTS, place);
    b->n_in_flight += place->gen != NULL;
    return place->gen ? MR_OK : mr_fail_memory(err);
}

static mr_status record(batch *b, const batch_request *request, const api_generation *gen,
                        mr_error *err)
{
    /* The queue is never full, so a 503 is a lack of memory or a device that has failed. */
    if (gen->error.status == 503) return mr_fail(err, MR_ERR_DEVICE, "%s", gen->error.message);
    MR_TRY(batch_results_add(b->results, request, gen, err));
    ++*(gen->error.status ? &b->progress.n_failed : &b->progress.n_succeeded);
    b->progress.generated_tokens += gen->usage.generated;
    b->watcher.on_result(b->watcher.user, &b->progress, request,
                         gen->error.status ? gen->error.message : NULL);
    return MR_OK;
}

static void respond(api_generation *gen)
{
    slot *place = gen->client;
    batch *b = place->batch;
    place->gen = NULL;
    b->n_in_flight--;
    if (b->failure.status == MR_OK && record(b, place->request, gen, &b->failure) == MR_OK)
        fill(place, &b->failure);
    if (b->failure.status != MR_OK || !b->n_in_flight) event_base_loopbreak(b->server.loop);
}

static void on_signal(evutil_socket_t number, short what, void *user)
{
    (void)number, (void)what;
    batch *b = user;
    mr_error_set(&b->failure, MR_ERR_IO, "interrupted");
    event_base_loopbreak(b->server.loop);
}

static mr_status run(batch *b, mr_error *err)
{
    mr_engine_stats stats = {.size = sizeof stats};
    MR_TRY(mr_engine_read_stats(&stats, b->server.engine, err));
    /* As many wait, tokenised, as run, so that a place in the batch is refilled at once. */
    for (int32_t i = 0; i < MR_MIN(2 * stats.max_batch, BATCH_MAX_IN_FLIGHT); i++) {
        b->slots[i].batch = b;
        MR_TRY(fill(&b->slots[i], err));
    }
    if (b->n_in_flight && event_base_dispatch(b->server.loop) < 0)
        return mr_fail(err, MR_ERR_IO, "the event loop failed");
    if (b->failure.status != MR_OK) return mr_fail_again(err, &b->failure);
    return batch_results_finish(b->results, err);
}

mr_status batch_run(batch_requests *requests, batch_results *results, mr_model *model,
                    mr_engine *engine, const api_options *options, batch_watcher watcher,
                    mr_error *err)
{
    batch *b = mr_alloc(1, sizeof *b);
    if (!b) return mr_fail_memory(err);
    b->requests = requests;
    b->results = results;
    b->watcher = watcher;
    b->progress = (batch_progress){.n_total = requests->count, .n_kept = results->n_kept};
    mr_status status = api_server_init(&b->server, model, engine, options, on_signal, b, err);
    if (status == MR_OK) status = run(b, err);
    for (size_t i = 0; i < MR_COUNT(b->slots); i++)
        if (b->slots[i].gen) api_generation_abandon(b->slots[i].gen);
    api_server_release(&b->server);
    mr_free(b);
    return status;
}
