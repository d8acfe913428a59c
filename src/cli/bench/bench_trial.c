#include "cli/bench/bench_trial.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/threads.h"

/* How far the engine may get with the first requests while we are still submitting the others. */
enum { SPARE_STEPS = 1024 };

/* Submitting takes less than a step, so if the engine ran this many, our thread was descheduled. */
enum { STALL_STEPS = 8, MOST_ATTEMPTS = 10 };

typedef struct trial {
    const cli_bench_engine *bench;
    cli_workload workload;
    mr_engine_stats stats; /* before it began */
    mr_request **requests; /* [batch] */
    int32_t *prompts;      /* [batch][prompt] */
    double *submitted_at;  /* [batch] */
    double *seen_at;       /* [1 + generate] when each token of the last request was read */
    int32_t n_seen;
    bool stalled;      /* while submitting */
    double made_at[2]; /* when the engine made the first two */
} trial;

/* ---- Plain decoding -------------------------------------------------------------------------- */

static mr_status submit_all(trial *run, mr_error *err)
{
    const cli_workload *workload = &run->workload;
    /* The first requests decode while the others are in prefill, and must outlast the last. */
    int64_t lead = SPARE_STEPS + (int64_t)workload->batch * workload->prompt /
                                     (run->stats.prefill_chunk - workload->batch + 1);
    for (int32_t i = 0; i < workload->batch; i++) {
        int64_t max_tokens = 1 + workload->generate + (i + 1 < workload->batch ? lead : 0);
        mr_request_options options = cli_bench_request(run->bench, i, workload->batch);
        options.max_tokens = (int32_t)MR_MIN(max_tokens, run->stats.context);
        run->submitted_at[i] = mr_now();
        MR_TRY(mr_engine_submit(&run->requests[i], run->bench->engine,
                                run->prompts + (size_t)i * workload->prompt, workload->prompt,
                                &options, err));
    }
    mr_engine_stats stats = {.size = sizeof stats};
    MR_TRY(mr_engine_read_stats(&stats, run->bench->engine, err));
    run->stalled = stats.steps - run->stats.steps >= STALL_STEPS;
    return MR_OK;
}

/* The last request has a token in every step in which all decode, so it serves as the clock. */
static mr_status follow_last(trial *run, bool mark, mr_error *err)
{
    mr_event event = {.size = sizeof event};
    int32_t last = run->workload.batch - 1;
    while (run->n_seen <= run->workload.generate) {
        MR_TRY(mr_request_next(&event, run->requests[last], true, err));
        if (event.kind != MR_EVENT_TOKEN) break;
        if (run->n_seen < 2) run->made_at[run->n_seen] = run->submitted_at[last] + event.seconds;
        run->seen_at[run->n_seen++] = mr_now();
        if (run->n_seen == 1 && mark) mr_engine_mark_profiler(run->bench->engine, true);
    }
    if (mark) mr_engine_mark_profiler(run->bench->engine, false);
    return MR_OK;
}

/* Ends a request, and counts its tokens from before and after the moment `when`. */
static mr_status count_tokens(int32_t *before, int32_t *after, trial *run, int32_t index,
                              double when, mr_error *err)
{
    *before = *after = 0;
    mr_event event = {.size = sizeof event};
    mr_request_cancel(run->requests[index]);
    for (;;) {
        MR_TRY(mr_request_next(&event, run->requests[index], true, err));
        if (event.kind == MR_EVENT_END) return MR_OK;
        ++*(run->submitted_at[index] + event.seconds <= when ? before : after);
    }
}

static mr_status conclude(cli_timing *timing, trial *run, mr_error *err)
{
    const cli_workload *workload = &run->workload;
    int32_t steps = run->n_seen - 1, before, after;
    double all_began = (run->made_at[0] + run->made_at[1]) / 2; /* safely between two steps */
    int64_t head_starts = 1;                                    /* the last request's first token */
    for (int32_t i = 0; i < workload->batch; i++) {
        MR_TRY(count_tokens(&before, &after, run, i, all_began, err));
        head_starts += before;
        if (i + 1 < workload->batch) steps = MR_MIN(steps, after);
    }
    mr_engine_stats stats = {.size = sizeof stats};
    MR_TRY(mr_engine_read_stats(&stats, run->bench->engine, err));
    if (steps < 1 || stats.preemptions > run->stats.preemptions)
        return mr_fail(err, MR_ERR_TOO_LONG,
                       "%d sequences of %d + %d tokens did not fit the cache and the context "
                       "together; use fewer, or raise --memory",
                       workload->batch, workload->prompt, workload->generate);
    *timing = (cli_timing){
        .prefill_seconds = run->seen_at[0] - run->submitted_at[0],
        /* Measured from when the first token was made: if it was read late, the steps would look
         * fast. */
        .step_seconds = (run->seen_at[steps] - run->made_at[0]) / steps,
        .steps = steps,
        .mean_context = workload->prompt + (int32_t)(head_starts / workload->batch) + steps / 2,
    };
    return MR_OK;
}

static mr_status attempt_trial(cli_timing *timing, bool *stalled, const cli_bench_engine *bench,
                               const cli_workload *workload, uint64_t seed, bool mark,
                               mr_error *err)
{
    trial run = {bench, *workload, .stats.size = sizeof run.stats};
    MR_TRY(mr_engine_read_stats(&run.stats, bench->engine, err));
    size_t n_ids = (size_t)workload->batch * workload->prompt;
    mr_arena arena = {0};
    run.requests = mr_arena_alloc(&arena, workload->batch, sizeof *run.requests);
    run.prompts = mr_arena_alloc(&arena, n_ids, sizeof *run.prompts);
    run.submitted_at = mr_arena_alloc(&arena, workload->batch, sizeof *run.submitted_at);
    run.seen_at = mr_arena_alloc(&arena, (size_t)workload->generate + 1, sizeof *run.seen_at);
    if (!run.requests || !run.prompts || !run.submitted_at || !run.seen_at) {
        mr_arena_release(&arena);
        return mr_fail_memory(err);
    }
    cli_random_tokens(run.prompts, n_ids, bench->n_ids, seed);

    mr_status status = submit_all(&run, err);
    if (status == MR_OK) status = follow_last(&run, mark, err);
    if (status == MR_OK) status = conclude(timing, &run, err);
    for (int32_t i = 0; i < workload->batch; i++) mr_request_free(run.requests[i]);
    mr_arena_release(&arena);
    *stalled = run.stalled;
    return status;
}

/* After a stall the first requests may use up their context before the last has begun. That says
 * nothing of the workload, so it is tried again, with prompts that are not in the prefix cache. */
mr_status cli_run_trial(cli_timing *timing, const cli_bench_engine *bench,
                        const cli_workload *workload, uint64_t seed, bool mark, mr_error *err)
{
    for (uint64_t attempt = 0;; attempt++) {
        bool stalled = false;
        mr_status status =
            attempt_trial(timing, &stalled, bench, workload, seed + (attempt << 32), mark, err);
        bool cut = status == MR_OK ? timing->steps < workload->generate : status == MR_ERR_TOO_LONG;
        if (!cut || !stalled || attempt + 1 == MOST_ATTEMPTS) return status;
    }
}

/* ---- Verifying drafts ------------------------------------------------------------------------ */

/* Times the steps that give `n_tokens` after the first `n_before`. A step that accepts a draft
 * gives several tokens with one timestamp. */
static mr_status time_steps(double *step_seconds, mr_request *request, double submitted_at,
                            int32_t n_before, int32_t n_tokens, mr_error *err)
{
    mr_event event = {.size = sizeof event};
    for (int32_t i = 0; i < n_before; i++) MR_TRY(mr_request_next(&event, request, true, err));
    double began = submitted_at + event.seconds;
    int32_t steps = 0;
    for (int32_t i = 0; i < n_tokens; i++) {
        double previous = event.seconds;
        MR_TRY(mr_request_next(&event, request, true, err));
        steps += event.seconds > previous;
    }
    *step_seconds = (mr_now() - began) / steps;
    do MR_TRY(mr_request_next(&event, request, true, err));
    while (event.kind != MR_EVENT_END);
    return MR_OK;
}

mr_status cli_run_speculative_trial(double *step_seconds, const cli_bench_engine *bench,
                                    const cli_workload *workload, bool random_drafts, uint64_t seed,
                                    mr_error *err)
{
    const mr_engine_stats *stats = &bench->stats;
    int32_t n_drafts = (int32_t)stats->draft_tokens;
    /* The prompt gives the first token, and the next step is queued before the host sees that: too
     * early for drafts that the host makes. */
    int32_t n_before = random_drafts ? 2 : 1;
    mr_request_options options = {
        .size = sizeof options,
        /* The last timed step needs room for its drafts too. */
        .max_tokens = n_before + workload->generate + n_drafts,
        .ignore_eos = true,
        .ids_only = true,
        .random_drafts = random_drafts ? n_drafts : 0,
    };
    if (options.max_tokens > stats->longest_sequence - workload->prompt)
        return mr_fail(err, MR_ERR_TOO_LONG,
                       "timing drafts takes %d tokens after --prompt %d, but a sequence holds %d",
                       options.max_tokens, workload->prompt, stats->longest_sequence);
    if (n_drafts == 0)
        return mr_fail(err, MR_ERR_ARGUMENT, "timing drafts needs a --prefill-chunk above 1");

    int32_t *prompt = mr_alloc(workload->prompt, sizeof *prompt);
    if (!prompt) return mr_fail_memory(err);
    cli_random_tokens(prompt, workload->prompt, bench->n_ids, seed);
    mr_request *request;
    double now = mr_now();
    mr_status status =
        mr_engine_submit(&request, bench->engine, prompt, workload->prompt, &options, err);
    if (status == MR_OK)
        status = time_steps(step_seconds, request, now, n_before, workload->generate, err);
    mr_request_free(request);
    mr_free(prompt);
    return status;
}
