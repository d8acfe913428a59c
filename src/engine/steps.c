#include "engine/steps.h"

#include "base/error.h"
#include "base/threads.h"

mr_status mr_steps_init(mr_steps *steps, mr_executor *executor, mr_scheduler *scheduler,
                        mr_error *err)
{
    size_t n_runs = scheduler->limits.sequences, n_rows = scheduler->limits.logit_rows;
    steps->executor = executor;
    steps->scheduler = scheduler;
    for (int32_t i = 0; i <= executor->n_stages; i++) {
        steps->queued[i].plan.runs = mr_arena_alloc(&steps->arena, n_runs, sizeof(mr_run));
        if (!steps->queued[i].plan.runs) return mr_fail_memory(err);
    }
    steps->sequences = mr_arena_alloc(&steps->arena, n_runs, sizeof *steps->sequences);
    steps->samples = mr_arena_alloc(&steps->arena, n_rows, sizeof *steps->samples);
    steps->results = mr_arena_alloc(&steps->arena, n_rows, sizeof *steps->results);
    steps->drafts = mr_arena_alloc(&steps->arena, n_runs, MR_MAX_DRAFTS * sizeof *steps->drafts);
    steps->need_masks = mr_arena_alloc(&steps->arena, n_runs, sizeof(mr_engine_job *));
    bool allocated =
        steps->sequences && steps->samples && steps->results && steps->drafts && steps->need_masks;
    return allocated ? MR_OK : mr_fail_memory(err);
}

/* The step that an iteration of the loop queues. */
static mr_queued_step *newest(mr_steps *steps)
{
    return &steps->queued[steps->n_in_flight];
}

/* After a failure, no step is in flight. */
static mr_status settle(mr_steps *steps, mr_status status)
{
    if (status == MR_OK) return MR_OK;
    for (int32_t i = 0; i <= steps->n_in_flight; i++) steps->queued[i].plan.n_runs = 0;
    steps->n_in_flight = 0;
    return status;
}

/* ---- Ending jobs ----------------------------------------------------------------------------- */

static void forget_run(mr_step_plan *plan, const mr_sequence *sequence)
{
    for (int32_t i = 0; i < plan->n_runs; i++)
        if (plan->runs[i].sequence == sequence) plan->runs[i].sequence = NULL;
}

void mr_steps_end_job(mr_steps *steps, mr_engine_job *job)
{
    /* The next step was queued before the host saw the stop, so it may have a surplus token. */
    for (int32_t i = 0; i <= steps->n_in_flight; i++)
        forget_run(&steps->queued[i].plan, &job->sequence);
    job->type->unschedule(job);
    job->next = steps->ended;
    steps->ended = job;
}

/* Ends a job that can get no page: the device has less memory than the budget promised, as when
 * another process has taken some. A reply that has begun is cut short rather than failed. */
static void end_stuck(mr_steps *steps, mr_engine_job *job)
{
    if (job->n_generated > 0)
        job->finish = MR_FINISH_LENGTH;
    else
        mr_error_set(&job->error, MR_ERR_MEMORY,
                     "the device had memory for only %d of %d tokens; free some, or use fewer",
                     job->sequence.computed, job->sequence.n_tokens);
    mr_steps_end_job(steps, job);
}

/* ---- The parts of a step: forward, read the drafts, sample and collect ----------------------- */

/* A job's first run starts where its cached prefix ends. Its tokens are still only the prompt. */
static void count_first_run(mr_steps *steps, mr_engine_job *job, const mr_run *run)
{
    job->started_at = mr_now();
    job->cached_tokens = run->start;
    steps->stats.prompt_tokens += job->sequence.n_tokens;
    steps->stats.cached_tokens += run->start;
}

static mr_step_sequence describe_run(const mr_run *run)
{
    const mr_sequence *sequence = run->sequence;
    bool is_known = run->start < sequence->n_tokens;
    mr_step_sequence part = {.tokens = is_known ? sequence->tokens + run->start : NULL,
                             .n_tokens = run->n_tokens,
                             .start = run->start,
                             .n_logits = run->n_logits,
                             .slot = sequence->slot,
                             .old_state = run->old_state,
                             .new_state = run->new_state,
                             .unsettled = run->unsettled};
    for (int32_t g = 0; g < MR_MAX_CACHE_GROUPS; g++) part.pages[g] = sequence->tables[g].pages;
    if (run->n_drafts > 0 && sequence->drafts_on_device) {
        part.params = &((const mr_engine_job *)sequence)->sampling;
    } else {
        part.drafts = sequence->tokens + sequence->n_tokens;
        part.n_drafts = run->n_drafts;
    }
    return part;
}

static mr_status forward(mr_steps *steps, const mr_step_plan *plan, mr_error *err)
{
    for (int32_t i = 0; i < plan->n_runs; i++) {
        const mr_run *run = &plan->runs[i];
        steps->sequences[i] = describe_run(run);
        mr_engine_job *job = (mr_engine_job *)run->sequence;
        if (job->started_at == 0 && job->type->counted) count_first_run(steps, job, run);
    }
    steps->stats.steps++;
    return steps->executor->type->forward(steps->executor, steps->sequences, plan->n_runs,
                                          plan->n_drafts, err);
}

static mr_status fetch_drafts(mr_steps *steps, const mr_step_plan *plan, mr_error *err)
{
    bool fetched = false;
    for (int32_t i = 0; i < plan->n_runs && plan->n_drafts > 0; i++) {
        mr_sequence *sequence = plan->runs[i].sequence;
        if (!steps->sequences[i].params) continue;
        if (!fetched)
            MR_TRY(steps->executor->type->read_drafts(steps->drafts, steps->executor, err));
        fetched = true;
        if (sequence)
            memcpy(sequence->tokens + sequence->n_tokens, steps->drafts + (size_t)i * MR_MAX_DRAFTS,
                   plan->runs[i].n_drafts * sizeof *steps->drafts);
    }
    return MR_OK;
}

mr_status mr_steps_read_drafts(mr_steps *steps, mr_error *err)
{
    mr_status status = settle(steps, fetch_drafts(steps, &newest(steps)->plan, err));
    for (int32_t i = 0; i < steps->n_need_masks && status == MR_OK; i++) {
        const mr_sequence *sequence = &steps->need_masks[i]->sequence;
        mr_row_masks *rows = &steps->need_masks[i]->mask_task.rows;
        /* The device's drafts are those of the queued round, and the host's are for a later one. */
        rows->n_drafts = sequence->drafts_on_device ? sequence->unsettled : sequence->n_drafts;
        memcpy(rows->drafts, sequence->tokens + sequence->n_tokens,
               rows->n_drafts * sizeof *rows->drafts);
    }
    return status;
}

static mr_status sample(mr_steps *steps, mr_step_plan *plan, mr_error *err)
{
    mr_executor *executor = steps->executor;
    int32_t n_samples = 0;
    for (int32_t i = 0, row = 0; i < plan->n_runs;
         row += plan->runs[i++].n_logits + plan->n_drafts) {
        mr_run *run = &plan->runs[i];
        mr_engine_job *job = (mr_engine_job *)run->sequence;
        if (!job || run->n_logits == 0) continue;
        if (job->sequence.paused) { /* its mask is late, and the others must not wait for it */
            mr_scheduler_undo_run(steps->scheduler, run);
            run->sequence = NULL;
            continue;
        }
        mr_outputs wanted = {.first_row = row, .samples = steps->samples + n_samples};
        job->type->request_outputs(&wanted, job, run);
        if (wanted.logits)
            MR_TRY(executor->type->read_logits(wanted.logits, executor, row, run->n_logits, err));
        run->n_samples = wanted.n_samples;
        n_samples += wanted.n_samples;
    }
    return executor->type->sample(executor, steps->samples, n_samples, err);
}

static mr_status collect(mr_steps *steps, mr_error *err)
{
    mr_queued_step *step = &steps->queued[0], *next = step + 1;
    MR_TRY(steps->executor->type->collect(steps->results, steps->executor, err));
    double now = mr_now();
    steps->seconds = now - MR_MAX(steps->collected_at, step->queued_at);
    steps->collected_at = now;
    const mr_step_plan *plan = &step->plan;
    mr_scheduler_observe(steps->scheduler, plan, &next->plan, steps->seconds);

    for (int32_t i = 0, first = 0; i < plan->n_runs; first += plan->runs[i++].n_samples) {
        mr_engine_job *job = (mr_engine_job *)plan->runs[i].sequence;
        if (!job) continue;
        int32_t n_before = job->n_generated;
        job->type->accept(job, &plan->runs[i], steps->results + first, now);
        if (mr_job_has_ended(job))
            mr_steps_end_job(steps, job);
        else if (mr_job_is_constrained(job) && job->n_generated > n_before)
            steps->need_masks[steps->n_need_masks++] = job;
    }
    mr_scheduler_settle_starts(&next->plan);

    mr_queued_step empty = {.plan.runs = plan->runs};
    memmove(step, next, steps->n_in_flight * sizeof *step);
    steps->queued[steps->n_in_flight--] = empty;
    return MR_OK;
}

mr_status mr_steps_overlap(mr_steps *steps, bool drain, mr_error *err)
{
    mr_step_plan *plan = &newest(steps)->plan;
    bool pending = mr_steps_pending(steps);
    drain |= pending && mr_scheduler_must_wait(steps->scheduler, &newest(steps)[-1].plan);
    newest(steps)->queued_at = mr_now();
    if (!drain) mr_scheduler_plan(plan, steps->scheduler);
    steps->stalled = plan->n_runs == 0 && !plan->stuck && !pending;
    mr_status status = plan->n_runs > 0 ? forward(steps, plan, err) : MR_OK;
    /* A step in flight may yet end a stuck job. If none does, the next plan is stuck again. */
    if (!drain && plan->stuck && !pending) end_stuck(steps, (mr_engine_job *)plan->stuck);
    bool fills_pipeline = plan->n_runs > 0 && steps->n_in_flight < steps->executor->n_stages;
    if (status == MR_OK && pending && !fills_pipeline) status = collect(steps, err);
    return settle(steps, status);
}

mr_status mr_steps_sample(mr_steps *steps, mr_error *err)
{
    if (newest(steps)->plan.n_runs == 0) return MR_OK;
    MR_TRY(settle(steps, sample(steps, &newest(steps)->plan, err)));
    steps->n_in_flight++;
    return MR_OK;
}
