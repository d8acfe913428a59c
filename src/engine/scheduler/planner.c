/* Adding a run to the step that is being planned, and preempting other sequences for its pages. */
#include "engine/scheduler/planner.h"

#include "engine/cache/paging.h"
#include "engine/cache/prefix.h"

void mr_preempt(mr_scheduler *scheduler, mr_sequence *victim)
{
    if (victim->queue == &scheduler->queues.running) mr_queues_preempt(&scheduler->queues, victim);
    mr_paging_truncate(scheduler->cache, victim, 0);
    victim->uncached = 0;
    /* Not to be readmitted by this plan: its last sampled token may still be on the device. */
    victim->considered_in = scheduler->n_plans;
    scheduler->preemptions++;
    scheduler->short_of_pages = false;
}

static mr_sequence *first_with_pages(const mr_queue *queue)
{
    mr_sequence *sequence = queue->first;
    while (sequence && sequence->computed == 0) sequence = sequence->next;
    return sequence;
}

/* Tries to free pages for `sequence` by preempting the last in the running queue. Parked and
 * waiting sequences lose their pages only if `sequence` is the only one running; otherwise it can
 * wait for the others to end. */
static bool preempt_for(mr_scheduler *scheduler, const mr_sequence *sequence)
{
    const mr_queues *queues = &scheduler->queues;
    mr_sequence *victim = queues->running.last;
    if (victim == sequence) {
        if (queues->running.count > 1) return false;
        victim = first_with_pages(&queues->parked);
        if (!victim) victim = first_with_pages(&queues->waiting);
    }
    if (!victim || victim->runs_in == scheduler->n_plans) return false;
    mr_preempt(scheduler, victim);
    return true;
}

static void add_run(mr_step_plan *plan, mr_sequence *sequence, int32_t n_tokens)
{
    int32_t end = sequence->computed + n_tokens;
    mr_run run = {.sequence = sequence,
                  .start = sequence->computed,
                  .n_tokens = n_tokens,
                  .n_logits = MR_MAX(0, end - sequence->next_logit),
                  .unsettled = sequence->unsettled,
                  .old_state = sequence->snapshot ? sequence->snapshot : sequence->state,
                  .new_state = sequence->state};
    sequence->computed = end;
    sequence->next_logit += run.n_logits;

    /* Runs of one token go before the longer ones. */
    int32_t place = plan->n_runs++;
    for (; n_tokens == 1 && place > 0 && plan->runs[place - 1].n_tokens > 1; place--)
        plan->runs[place] = plan->runs[place - 1];
    plan->runs[place] = run;
    plan->n_tokens += n_tokens;
    plan->n_logits += run.n_logits;
    mr_step_work_add(&plan->work, run.start, n_tokens);
}

int32_t mr_plan_run(mr_planner *planner, mr_sequence *sequence, int32_t limit)
{
    mr_scheduler *scheduler = planner->scheduler;
    mr_step_plan *plan = planner->plan;
    int32_t tokens_left = scheduler->limits.tokens - plan->n_tokens;
    int32_t rows_left = scheduler->limits.logit_rows - plan->n_logits;
    int32_t allowed = MR_MIN(tokens_left, sequence->next_logit - sequence->computed + rows_left);
    allowed = MR_MIN(allowed, MR_MIN(limit, mr_pending_tokens(sequence)));
    if (allowed == 0) return 0;

    allowed = mr_prefix_limit_run(scheduler->cache, sequence, allowed);
    int32_t n_tokens, first_logit = sequence->next_logit;
    do {
        n_tokens = mr_paging_extend(scheduler->cache, sequence, allowed);
        planner->may_admit &= n_tokens == allowed;
    } while (n_tokens == 0 && preempt_for(scheduler, sequence));

    if (n_tokens > 0) {
        add_run(plan, sequence, n_tokens);
        sequence->runs_in = scheduler->n_plans;
        sequence->in_pipeline = scheduler->n_stages > 1 && sequence->next_logit > first_logit;
    } else if (scheduler->queues.running.count == 1) {
        plan->stuck = sequence;
    }
    return n_tokens;
}
