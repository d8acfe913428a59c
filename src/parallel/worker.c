#include "parallel/worker.h"

#include <stdio.h>

#include "base/error.h"
#include "executor/loading.h"
#include "parallel/wire.h"

typedef struct worker {
    mr_rank *rank;
    size_t memory_cap;
    mr_buffer call, part; /* the message in hand, and any start of a longer one */
    mr_buffer reply;

    /* While a model is loaded. */
    mr_program *program;
    mr_limits limits;
    mr_runner *runner;
    mr_arena arena; /* holds the arrays below */
    mr_step_sequence *sequences;
    mr_sample *samples;
    int32_t n_sequences, n_samples; /* of the last step */
} worker;

/* Makes the reply this long, for its bytes to be written in place. */
static mr_status make_reply(void *out, worker *w, size_t size, mr_error *err)
{
    if (!mr_reserve(&w->reply.data, &w->reply.capacity, size + 1)) return mr_fail_memory(err);
    w->reply.length = size;
    memcpy(out, &w->reply.data, sizeof w->reply.data);
    return MR_OK;
}

/* The other ranks of the last stage must make the same calls, but have nothing to say. */
static mr_status reply_if_sampler(worker *w, mr_call call, mr_error *err)
{
    if (!mr_is_sampler(&w->program->place)) return MR_OK;
    return mr_rank_send(w->rank, call, w->reply.data, w->reply.length, err);
}

/* ---- Loading --------------------------------------------------------------------------------- */

/* No rank loads before all have said hello, so ranks that share a device see the same memory. */
static mr_status say_hello(worker *w, mr_error *err)
{
    const mr_rank *rank = w->rank;
    mr_device *device = rank->device;
    size_t available, held;
    MR_TRY(device->backend->memory_use(&available, &held, device, err));
    w->memory_cap = mr_memory_cap(device, &rank->options, rank->n_sharing);
    if (!w->memory_cap && rank->n_sharing > 1)
        w->memory_cap = held + available / 8 * (device->has_own_memory ? 7 : 6) / rank->n_sharing;

    mr_hello hello = {.is_gpu = device->is_gpu,
                      .has_fp8 = device->has_fp8,
                      .arithmetic = device->arithmetic,
                      .memory = w->memory_cap ? MR_MIN(w->memory_cap, available) : available};
    snprintf(hello.name, sizeof hello.name, "%s", device->name);
    return mr_rank_send(w->rank, MR_CALL_HELLO, &hello, sizeof hello, err);
}

static mr_status load_share(worker *w, const mr_load_call *call, mr_error *err)
{
    const mr_rank *rank = w->rank;
    const mr_engine_options *options = &rank->options;
    int32_t n_ranks = options->tensor_parallel_size;
    mr_program_options chosen =
        mr_program_options_from(options, rank->device->is_gpu, rank->device->has_fp8);
    chosen.place = (mr_place){rank->index % n_ranks,
                              n_ranks,
                              rank->index / n_ranks,
                              options->pipeline_parallel_size,
                              call->first_layer,
                              call->end_layer,
                              .whole_experts = options->expert_parallel};
    if (!call->speculates) chosen.speculate = MR_SPECULATE_OFF;
    w->limits = call->limits;
    MR_TRY(mr_program_build(&w->program, rank->model, &chosen, err));
    MR_TRY(mr_runner_create(&w->runner, rank->device, w->program, &w->limits, w->memory_cap, err));
    w->sequences = mr_arena_alloc(&w->arena, w->limits.sequences, sizeof *w->sequences);
    w->samples = mr_arena_alloc(&w->arena, w->limits.logit_rows, sizeof *w->samples);
    return w->sequences && w->samples ? MR_OK : mr_fail_memory(err);
}

static void drop_share(worker *w)
{
    mr_runner_free(w->runner);
    mr_program_free(w->program);
    mr_arena_release(&w->arena);
    w->runner = NULL, w->program = NULL;
}

/* The engine may yet try without a drafter, so a failure to load is only a reply. */
static mr_status load(worker *w, mr_error *err)
{
    mr_load_call call;
    mr_load_reply reply = {0};
    MR_TRY(mr_wire_read(&call, sizeof call, &w->call, err));
    drop_share(w);
    if (load_share(w, &call, &reply.failure) == MR_OK) {
        reply.failure.status = MR_OK;
        reply.fallback = w->rank->device->fallback;
        reply.sizes = mr_loaded_sizes_of(w->runner, w->program, w->rank->device->is_gpu);
    } else {
        drop_share(w);
    }
    return mr_rank_send(w->rank, MR_CALL_LOAD, &reply, sizeof reply, err);
}

static mr_status start(worker *w, mr_error *err)
{
    mr_device *device = w->rank->device;
    if (device->backend->register_symmetric)
        MR_TRY(device->backend->register_symmetric(device, err));
    if (w->rank->options.preallocate) MR_TRY(mr_runner_warm(w->runner, err));
    return mr_rank_send(w->rank, MR_CALL_START, NULL, 0, err);
}

static mr_status unload(worker *w, mr_error *err)
{
    drop_share(w);
    return mr_rank_send(w->rank, MR_CALL_UNLOAD, NULL, 0, err);
}

/* ---- Steps ----------------------------------------------------------------------------------- */

static mr_status grow_cache(worker *w, mr_error *err)
{
    int32_t call[2];
    MR_TRY(mr_wire_read(call, sizeof call, &w->call, err));
    if (call[0] < 0 || call[0] >= MR_MAX_POOLS)
        return mr_fail(err, MR_ERR_FORMAT, "there is no pool %d", call[0]);
    int32_t n_pages = mr_runner_grow_cache(w->runner, call[0], call[1]);
    return mr_rank_send(w->rank, MR_CALL_GROW, &n_pages, sizeof n_pages, err);
}

static mr_status read_step(mr_wire_step *step, worker *w, mr_error *err)
{
    MR_TRY(mr_wire_read_step(step, w->sequences, &w->call, w->program, &w->limits, err));
    w->n_sequences = step->n_sequences;
    return MR_OK;
}

static mr_status forward(worker *w, mr_error *err)
{
    mr_wire_step step;
    MR_TRY(read_step(&step, w, err));
    return mr_runner_forward_round(w->runner, step.sequences, step.n_sequences, step.n_drafts, err);
}

static mr_status read_drafts(worker *w, mr_error *err)
{
    int32_t *drafts;
    MR_TRY(make_reply(&drafts, w, sizeof *drafts * MR_MAX_DRAFTS * w->n_sequences, err));
    MR_TRY(mr_runner_read_drafts(drafts, w->runner, err));
    return reply_if_sampler(w, MR_CALL_READ_DRAFTS, err);
}

static mr_status sample(worker *w, mr_error *err)
{
    MR_TRY(mr_wire_read_samples(&w->n_samples, w->samples, &w->call, w->program->vocabulary,
                                &w->limits, err));
    return mr_runner_sample(w->runner, w->samples, w->n_samples, err);
}

static mr_status collect(worker *w, mr_error *err)
{
    mr_sample_result *results;
    MR_TRY(make_reply(&results, w, w->n_samples * sizeof *results, err));
    memset(results, 0, w->reply.length);
    MR_TRY(mr_runner_collect(results, w->runner, err));
    return reply_if_sampler(w, MR_CALL_COLLECT, err);
}

static mr_status read_logits(worker *w, mr_error *err)
{
    int32_t call[2];
    float *logits;
    MR_TRY(mr_wire_read(call, sizeof call, &w->call, err));
    bool is_wanted = mr_is_sampler(&w->program->place);
    int32_t n_rows = is_wanted ? MR_MIN(MR_MAX(call[1], 0), w->limits.logit_rows) : 0;
    MR_TRY(make_reply(&logits, w, sizeof *logits * n_rows * w->program->vocabulary, err));
    MR_TRY(mr_runner_read_logits(logits, w->runner, call[0], n_rows, err));
    return reply_if_sampler(w, MR_CALL_READ_LOGITS, err);
}

/* ---- Measuring ------------------------------------------------------------------------------- */

static mr_status profile(worker *w, mr_error *err)
{
    mr_wire_step step;
    json_t *rows;
    char *text;
    MR_TRY(read_step(&step, w, err));
    MR_TRY(mr_runner_profile(&rows, w->runner, step.sequences, step.n_sequences, err));
    MR_TRY(mr_json_finish(&text, rows, err));
    mr_status status = mr_rank_send(w->rank, MR_CALL_PROFILE, text, strlen(text), err);
    mr_free(text);
    return status;
}

static mr_status measure_routing(worker *w, mr_error *err)
{
    mr_wire_step step;
    double busiest;
    MR_TRY(read_step(&step, w, err));
    MR_TRY(mr_runner_measure_routing(&busiest, w->runner, step.sequences, err));
    return mr_rank_send(w->rank, MR_CALL_ROUTING, &busiest, sizeof busiest, err);
}

static mr_status measure_bandwidth(worker *w, mr_error *err)
{
    double speed;
    MR_TRY(w->rank->device->backend->measure_bandwidth(&speed, w->rank->device, err));
    return mr_rank_send(w->rank, MR_CALL_BANDWIDTH, &speed, sizeof speed, err);
}

static mr_status mark_profiler(worker *w, mr_error *err)
{
    int32_t collects;
    mr_device *device = w->rank->device;
    MR_TRY(mr_wire_read(&collects, sizeof collects, &w->call, err));
    if (device->backend->mark_profiler) device->backend->mark_profiler(device, collects);
    return MR_OK;
}

/* ---- The loop -------------------------------------------------------------------------------- */

static mr_status receive_call(int *kind, worker *w, mr_error *err)
{
    MR_TRY(mr_rank_receive(&w->call, kind, w->rank, err));
    while (*kind == MR_CALL_PART) {
        /* The longest call has an adjustment for each logit. */
        size_t n_logits = w->runner ? (size_t)w->limits.logit_rows * w->program->vocabulary : 0;
        if (w->call.length > 2 * n_logits * sizeof(mr_logit_adjustment))
            return mr_fail(err, MR_ERR_FORMAT, "a call is longer than any step needs");
        MR_TRY(mr_rank_receive(&w->part, kind, w->rank, err));
        mr_buffer_append(&w->call, w->part.data, w->part.length);
        if (w->call.failed) return mr_fail_memory(err);
    }
    return MR_OK;
}

mr_status mr_worker_run(mr_rank *rank, mr_error *err)
{
    static mr_status (*const CALLS[])(worker *, mr_error *) = {
        [MR_CALL_LOAD] = load,
        [MR_CALL_START] = start,
        [MR_CALL_UNLOAD] = unload,
        [MR_CALL_GROW] = grow_cache,
        [MR_CALL_FORWARD] = forward,
        [MR_CALL_READ_DRAFTS] = read_drafts,
        [MR_CALL_SAMPLE] = sample,
        [MR_CALL_COLLECT] = collect,
        [MR_CALL_READ_LOGITS] = read_logits,
        [MR_CALL_PROFILE] = profile,
        [MR_CALL_ROUTING] = measure_routing,
        [MR_CALL_BANDWIDTH] = measure_bandwidth,
        [MR_CALL_MARK] = mark_profiler,
    };
    worker w = {.rank = rank};
    MR_TRY(say_hello(&w, err));
    for (;;) {
        int kind;
        MR_TRY(receive_call(&kind, &w, err));
        bool is_due = w.runner || kind == MR_CALL_LOAD || kind == MR_CALL_UNLOAD;
        if ((size_t)kind >= MR_COUNT(CALLS) || !CALLS[kind] || !is_due)
            return mr_fail(err, MR_ERR_FORMAT, "a message of kind %d was not expected", kind);
        MR_TRY(CALLS[kind](&w, err));
    }
}
