#include "engine/steps.h"

#include "base/error.h"
#include "base/threads.h"
#include "engine/request/request.h"
#include "engine/session.h"

static bool init_step(mr_queued_step *step, const mr_limits *limits)
{
    step->plan.runs = mr_alloc(limits->sequences, sizeof *step->plan.runs);
    step->n_samples = mr_alloc(limits->sequences, sizeof *step->n_samples);
    return step->plan.runs && step->n_samples;
}

static void release_step(mr_queued_step *step)
{
    mr_free(step->plan.runs);
    mr_free(step->n_samples);
}

mr_status mr_steps_init(mr_steps *steps, mr_engine *engine, mr_error *err)
{
    const mr_limits *limits = &engine->limits;
    *steps = (mr_steps){
        .engine = engine,
        .sequences = mr_alloc(limits->sequences, sizeof *steps->sequences),
        .samples = mr_alloc(limits->logit_rows, sizeof *steps->samples),
        .results = mr_alloc(limits->logit_rows, sizeof *steps->results),
        .need_masks = mr_alloc(limits->sequences, sizeof(mr_request *)),
    };
    bool allocated = steps->sequences && steps->samples && steps->results && steps->need_masks &&
                     init_step(&steps->older, limits) && init_step(&steps->newer, limits);
    return allocated ? MR_OK : mr_fail_memory(err);
}

void mr_steps_release(mr_steps *steps)
{
    release_step(&steps->older);
    release_step(&steps->newer);
    mr_free(steps->sequences);
    mr_free(steps->samples);
    mr_free(steps->results);
    mr_free((void *)steps->need_masks);
}

bool mr_steps_pending(const mr_steps *steps)
{
    return steps->older.plan.n_runs > 0;
}

/* ---- Ending ---------------------------------------------------------------------------------- */

static void forget_run(mr_queued_step *step, const mr_sequence *sequence)
{
    for (int32_t i = 0; i < step->plan.n_runs; i++)
        if (step->plan.runs[i].sequence == sequence) step->plan.runs[i].sequence = NULL;
}

void mr_steps_end_job(mr_steps *steps, mr_engine_job *job)
{
    mr_scheduler *scheduler = &steps->engine->scheduler;
    mr_sequence *sequence = &job->sequence;
    forget_run(&steps->older, sequence);
    forget_run(&steps->newer, sequence); /* this is how a surplus token is discarded */
    if (!job->is_session)
        mr_scheduler_remove(scheduler, sequence);
    else if (job->error.status == MR_OK)
        mr_scheduler_park(scheduler, sequence, sequence->goal);
    else
        mr_scheduler_park(scheduler, sequence, ((mr_session *)job)->length);
    job->next = steps->ended;
    steps->ended = job;
}

/* The device has less memory than the budget promised, as when another process has taken it. */
static void end_stuck(mr_steps *steps, mr_engine_job *job)
{
    if (!job->is_session && job->sequence.n_tokens > ((mr_request *)job)->n_prompt)
        job->finish = MR_FINISH_LENGTH;
    else
        mr_error_set(&job->error, MR_ERR_MEMORY,
                     "the device had memory for only %d of %d tokens; free some, or use fewer",
                     job->sequence.computed, job->sequence.n_tokens);
    mr_steps_end_job(steps, job);
}

/* ---- The three parts of a step --------------------------------------------------------------- */

static void note_start(mr_steps *steps, mr_request *request, const mr_run *run)
{
    request->started = true;
    request->queue_seconds = mr_now() - request->submitted_at;
    request->cached_tokens = run->start;
    steps->prompt_tokens += request->n_prompt;
    steps->cached_tokens += run->start;
}

static mr_status forward(mr_steps *steps, const mr_step_plan *plan, mr_error *err)
{
    for (int32_t i = 0; i < plan->n_runs; i++) {
        const mr_run *run = &plan->runs[i];
        const mr_sequence *sequence = run->sequence;
        const int32_t *tokens =
            run->start < sequence->n_tokens ? sequence->tokens + run->start : NULL;
        steps->sequences[i] = (mr_step_sequence){.tokens = tokens,
                                                 .n_tokens = run->n_tokens,
                                                 .start = run->start,
                                                 .n_logits = run->n_logits,
                                                 .slot = sequence->slot,
                                                 .old_state = run->old_state,
                                                 .new_state = run->new_state};
        for (int32_t g = 0; g < MR_MAX_CACHE_GROUPS; g++)
            steps->sequences[i].pages[g] = sequence->tables[g].pages;

        mr_engine_job *job = mr_job_of(run->sequence);
        if (!job->is_session && !((mr_request *)job)->started)
            note_start(steps, (mr_request *)job, run);
    }
    steps->count++;
    return mr_runner_forward(steps->engine->runner, steps->sequences, plan->n_runs, err);
}

static mr_status sample(mr_steps *steps, mr_queued_step *step, mr_error *err)
{
    int32_t n_samples = 0;
    for (int32_t i = 0, row = 0; i < step->plan.n_runs; row += step->plan.runs[i++].n_logits) {
        mr_run *run = &step->plan.runs[i];
        mr_engine_job *job = mr_job_of(run->sequence);
        step->n_samples[i] = 0;
        if (!job || run->n_logits == 0) continue;
        if (job->is_session) {
            MR_TRY(mr_session_read_logits((mr_session *)job, row, run->n_logits, err));
        } else if (job->sequence.paused) { /* its mask is late */
            mr_scheduler_undo_run(&steps->engine->scheduler, run);
            run->sequence = NULL;
        } else {
            step->n_samples[i] =
                mr_request_sample(steps->samples + n_samples, (mr_request *)job, run, row);
        }
        n_samples += step->n_samples[i];
    }
    return mr_runner_sample(steps->engine->runner, steps->samples, n_samples, err);
}

static void count_drafts(mr_steps *steps, mr_run *run, int32_t n_accepted)
{
    steps->drafts++;
    steps->drafted_tokens += run->n_drafts;
    steps->accepted_tokens += n_accepted;
    mr_run_set_drafts(run, n_accepted);
}

static void process_run(mr_steps *steps, mr_run *run, const mr_sample_result *results,
                        int32_t n_samples, double now)
{
    mr_engine_job *job = mr_job_of(run->sequence);
    int32_t n_before = job->sequence.n_tokens;
    if (n_samples > 0) {
        mr_request_accept((mr_request *)job, run, results, n_samples, now, &job->error);
        int32_t n_new = job->sequence.n_tokens - n_before;
        steps->generated_tokens += n_new;
        if (run->n_drafts > 0) count_drafts(steps, run, MR_MAX(n_new - 1, 0));
    }
    if (job->finish == MR_FINISH_NONE && run->start + run->n_tokens == job->sequence.goal)
        job->finish = MR_FINISH_LENGTH;
    if (job->finish != MR_FINISH_NONE || job->error.status != MR_OK) {
        mr_steps_end_job(steps, job);
    } else if (n_samples > 0) {
        mr_request *request = (mr_request *)job;
        if (request->matcher && job->sequence.n_tokens > n_before)
            steps->need_masks[steps->n_need_masks++] = request;
        mr_event_queue_wake(&request->event_queue);
    }
}

static mr_status collect(mr_steps *steps, mr_queued_step *step, mr_error *err)
{
    MR_TRY(mr_runner_collect(steps->results, steps->engine->runner, err));
    double now = mr_now();
    steps->seconds = now - MR_MAX(steps->collected_at, step->queued_at);
    steps->collected_at = now;
    const mr_step_plan *next = &steps->newer.plan;
    mr_throttle_observe(&steps->engine->scheduler.throttle, &step->plan.load,
                        next->n_runs > 0 ? &next->load : &(mr_step_load){0}, steps->seconds);
    const mr_sample_result *results = steps->results;
    for (int32_t i = 0; i < step->plan.n_runs; results += step->n_samples[i++])
        if (step->plan.runs[i].sequence)
            process_run(steps, &step->plan.runs[i], results, step->n_samples[i], now);
    return MR_OK;
}

mr_status mr_steps_overlap(mr_steps *steps, bool drain, mr_error *err)
{
    mr_step_plan *plan = &steps->newer.plan;
    mr_scheduler *scheduler = &steps->engine->scheduler;
    drain |= mr_steps_pending(steps) && mr_scheduler_must_wait(scheduler, &steps->older.plan);
    steps->newer.queued_at = mr_now();
    if (!drain) mr_scheduler_plan(plan, scheduler);
    steps->stalled = plan->n_runs == 0 && !plan->stuck && !mr_steps_pending(steps);
    /* With a step under way it may yet end by itself, and else it will be stuck again. */
    if (!drain && plan->stuck && !mr_steps_pending(steps)) end_stuck(steps, mr_job_of(plan->stuck));

    mr_status status = plan->n_runs > 0 ? forward(steps, plan, err) : MR_OK;
    if (status == MR_OK && mr_steps_pending(steps)) status = collect(steps, &steps->older, err);
    steps->older.plan.n_runs = 0;
    if (status != MR_OK) plan->n_runs = 0;
    return status;
}

mr_status mr_steps_sample(mr_steps *steps, mr_error *err)
{
    if (steps->newer.plan.n_runs == 0) return MR_OK;
    mr_status status = sample(steps, &steps->newer, err);
    if (status != MR_OK) steps->newer.plan.n_runs = 0;
    mr_queued_step empty = steps->older;
    steps->older = steps->newer;
    steps->newer = empty;
    return status;
}
