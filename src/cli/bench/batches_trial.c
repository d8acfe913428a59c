/* A batch of B is the last B requests. The very last has a token in every step in which all decode,
 * so it serves as the clock: step n is the one that gives it its token n, counted from 0. */
#include "cli/bench/batches_trial.h"

#include <math.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/threads.h"

/* Untimed steps at each size, in which its CUDA graph is captured; and those that pass while
 * requests are cancelled. */
enum { SETTLING_STEPS = 6, CANCELLING_STEPS = 2 };

typedef struct sequence {
    mr_request *request;
    int32_t prompt;
    double submitted_at;
} sequence;

/* The timed steps of one batch size. */
typedef struct window {
    int32_t last_step;
    int64_t contexts; /* the sum over its sequences, in that step */
    int32_t *tokens;  /* [batch] that step's */
} window;

typedef struct trial {
    const cli_bench_engine *bench;
    cli_batch_timing *timings;
    window *windows; /* one for each timing */
    int32_t n_timings, context, steps;
    sequence *sequences;
    int32_t n_sequences;

    int32_t step;     /* the last that the clock has given; -1 before the first */
    int32_t token;    /* the clock's in that step */
    double made_at;   /* when the engine made that token */
    double all_began; /* a moment between steps 0 and 1 */
} trial;

static mr_status fail_to_fit(const trial *run, mr_error *err)
{
    return mr_fail(err, MR_ERR_TOO_LONG,
                   "%d sequences of about %d tokens did not fit the cache and the context "
                   "together; use fewer, or raise --memory",
                   run->n_sequences, run->context);
}

/* ---- Submitting ------------------------------------------------------------------------------ */

/* A sequence decodes while later ones are prefilled, and while larger batches are timed. Its prompt
 * is shorter by those steps, so that it has the wanted context in the middle of its last window. */
static void plan_prompts(trial *run)
{
    double lead = 0; /* the steps from its first token to the clock's */
    int32_t period = SETTLING_STEPS + run->steps + CANCELLING_STEPS;
    for (int32_t i = run->n_sequences - 1, last = 0; i >= 0; i--) {
        if (run->n_sequences - i > run->timings[last].batch) last++;
        int32_t earlier = run->n_timings - 1 - last;
        double middle = (double)earlier * period + SETTLING_STEPS + (run->steps + 1) / 2.0;
        run->sequences[i].prompt = (int32_t)fmax(round(run->context - middle - lead), 1);
        /* The i sequences before it each take a token of every chunk. */
        lead += (double)run->sequences[i].prompt / MR_MAX(run->bench->stats.prefill_chunk - i, 1);
    }
}

static mr_status submit_all(trial *run, int32_t *ids, mr_error *err)
{
    for (int32_t i = 0; i < run->n_sequences; i++) {
        sequence *s = &run->sequences[i];
        mr_request_options options = cli_bench_request(run->bench, i, run->n_sequences);
        cli_random_tokens(ids, s->prompt, run->bench->n_ids, i);
        s->submitted_at = mr_now();
        MR_TRY(mr_engine_submit(&s->request, run->bench->engine, ids, s->prompt, &options, err));
    }
    return MR_OK;
}

/* ---- Following the clock --------------------------------------------------------------------- */

/* Reads the clock's tokens up to `step`. Without `wait`, reads only those that are ready. */
static mr_status follow_clock(trial *run, int32_t step, bool wait, mr_error *err)
{
    const sequence *clock = &run->sequences[run->n_sequences - 1];
    mr_event event = {.size = sizeof event};
    while (run->step < step) {
        MR_TRY(mr_request_next(&event, clock->request, wait, err));
        if (event.kind == MR_EVENT_NONE) break;
        if (event.kind != MR_EVENT_TOKEN) return fail_to_fit(run, err);
        double made_at = clock->submitted_at + event.seconds;
        if (++run->step == 1) run->all_began = (run->made_at + made_at) / 2;
        run->made_at = made_at, run->token = event.token;
    }
    return MR_OK;
}

static mr_status time_window(trial *run, int32_t index, mr_error *err)
{
    MR_TRY(follow_clock(run, INT32_MAX, false, err)); /* these may be of the larger batch */
    MR_TRY(follow_clock(run, MR_MAX(run->step, 0) + SETTLING_STEPS, true, err));
    /* From when the token was made: if it was read late, the steps would look fast. */
    double began = run->made_at;
    MR_TRY(follow_clock(run, run->step + run->steps, true, err));
    run->timings[index].step_seconds = (mr_now() - began) / run->steps;

    window *timed = &run->windows[index];
    timed->last_step = run->step;
    timed->contexts = (int64_t)run->sequences[run->n_sequences - 1].prompt + run->step;
    timed->tokens[0] = run->token;
    return MR_OK;
}

/* ---- Ending sequences ------------------------------------------------------------------------ */

/* Reads a cancelled sequence to its end, and enters it in its windows: those from `smallest` up. */
static mr_status drain(trial *run, int32_t index, int32_t smallest, mr_error *err)
{
    const sequence *s = &run->sequences[index];
    mr_event event = {.size = sizeof event};
    int32_t next = run->n_timings - 1, context = s->prompt - 1, step = 0, token = 0;
    do {
        MR_TRY(mr_request_next(&event, s->request, true, err));
        if (event.kind == MR_EVENT_TOKEN) {
            step += s->submitted_at + event.seconds > run->all_began;
            context++, token = event.token;
        }
        /* A cancelled one ran through all its windows, even if its times say otherwise because
         * this thread was descheduled while it submitted the request. */
        bool cancelled = event.kind == MR_EVENT_END && event.finish == MR_FINISH_CANCELLED;
        for (; next >= smallest && (cancelled || step == run->windows[next].last_step); next--) {
            run->windows[next].contexts += context;
            run->windows[next].tokens[run->n_sequences - 1 - index] = token;
        }
    } while (event.kind != MR_EVENT_END);
    return next < smallest ? MR_OK : fail_to_fit(run, err);
}

/* Ends the sequences of this batch that the next smaller one lacks. The clock goes on. */
static mr_status shrink(trial *run, int32_t index, mr_error *err)
{
    int32_t first = run->n_sequences - run->timings[index].batch;
    int32_t end = run->n_sequences - (index > 0 ? run->timings[index - 1].batch : 1);
    for (int32_t i = first; i < end; i++) mr_request_cancel(run->sequences[i].request);
    for (int32_t i = first; i < end; i++) MR_TRY(drain(run, i, index, err));
    return MR_OK;
}

static int32_t count_distinct(const int32_t *tokens, int32_t count)
{
    int32_t n_distinct = 0;
    for (int32_t i = 0; i < count; i++) {
        int32_t first = 0;
        while (tokens[first] != tokens[i]) first++;
        n_distinct += first == i;
    }
    return n_distinct;
}

/* ---- The trial ------------------------------------------------------------------------------- */

static mr_status run_trial(trial *run, int32_t *ids, mr_error *err)
{
    mr_engine_stats before = {.size = sizeof before}, after = before;
    MR_TRY(mr_engine_read_stats(&before, run->bench->engine, err));
    plan_prompts(run);
    MR_TRY(submit_all(run, ids, err));
    for (int32_t i = run->n_timings - 1; i >= 0; i--) {
        MR_TRY(time_window(run, i, err));
        MR_TRY(shrink(run, i, err));
    }
    MR_TRY(mr_engine_read_stats(&after, run->bench->engine, err));
    if (after.preemptions > before.preemptions) return fail_to_fit(run, err);

    for (int32_t i = 0; i < run->n_timings; i++) {
        cli_batch_timing *timing = &run->timings[i];
        double at_end = (double)run->windows[i].contexts / timing->batch;
        timing->mean_context = (int32_t)lround(at_end - (run->steps - 1) / 2.0);
        timing->distinct_tokens = count_distinct(run->windows[i].tokens, timing->batch);
    }
    return MR_OK;
}

/* Waits for the request to end, so that the engine is idle for the next measurement. */
static void finish_request(mr_request *request)
{
    mr_event event = {.size = sizeof event};
    while (request && event.kind != MR_EVENT_END)
        if (mr_request_next(&event, request, true, NULL) != MR_OK) break;
    mr_request_free(request);
}

mr_status cli_time_batches(cli_batch_timing *timings, int32_t n_timings,
                           const cli_bench_engine *bench, int32_t context, int32_t steps,
                           mr_error *err)
{
    mr_arena arena = {0};
    int32_t largest = timings[n_timings - 1].batch;
    trial run = {bench,     timings, .n_timings = n_timings, context, steps, .n_sequences = largest,
                 .step = -1};
    run.windows = mr_arena_alloc(&arena, n_timings, sizeof *run.windows);
    run.sequences = mr_arena_alloc(&arena, largest, sizeof *run.sequences);
    int32_t *ids = mr_arena_alloc(&arena, context, sizeof *ids);
    int32_t *tokens = mr_arena_alloc(&arena, (size_t)n_timings * largest, sizeof *tokens);
    if (!run.windows || !run.sequences || !ids || !tokens) {
        mr_arena_release(&arena);
        return mr_fail_memory(err);
    }
    for (int32_t i = 0; i < n_timings; i++) run.windows[i].tokens = tokens + (size_t)i * largest;

    mr_status status = run_trial(&run, ids, err);
    for (int32_t i = 0; i < largest; i++) mr_request_cancel(run.sequences[i].request);
    for (int32_t i = 0; i < largest; i++) finish_request(run.sequences[i].request);
    mr_arena_release(&arena);
    return status;
}
