#include "engine/scheduler.h"

#include "base/error.h"
#include "base/memory.h"
#include "engine/prefix.h"

mr_status mr_scheduler_init(mr_scheduler *scheduler, mr_paging *paging, const mr_limits *limits,
                            mr_error *err)
{
    *scheduler = (mr_scheduler){.paging = paging, .limits = *limits};
    scheduler->free_slots = mr_alloc(limits->sequences, sizeof(int32_t));
    if (!scheduler->free_slots) return mr_fail_memory(err);
    for (int32_t slot = 0; slot < limits->sequences; slot++) scheduler->free_slots[slot] = slot;
    return MR_OK;
}

void mr_scheduler_release(mr_scheduler *scheduler)
{
    mr_free(scheduler->free_slots);
    *scheduler = (mr_scheduler){0};
}

/* ---- Queues ---------------------------------------------------------------------------------- */

static int32_t count_free_slots(const mr_scheduler *scheduler)
{
    return scheduler->limits.sequences - scheduler->running.count;
}

static void leave_queue(mr_scheduler *scheduler, mr_sequence *sequence)
{
    mr_queue *queue = sequence->queue;
    if (!queue) return;
    if (queue == &scheduler->running)
        scheduler->free_slots[count_free_slots(scheduler)] = sequence->slot;
    *(sequence->previous ? &sequence->previous->next : &queue->first) = sequence->next;
    *(sequence->next ? &sequence->next->previous : &queue->last) = sequence->previous;
    queue->count--;
    sequence->queue = NULL;
}

/* Moves a sequence to its place before `next`, or with NULL to the end. */
static void join_queue(mr_scheduler *scheduler, mr_sequence *sequence, mr_queue *queue,
                       mr_sequence *next)
{
    leave_queue(scheduler, sequence);
    sequence->queue = queue;
    sequence->next = next;
    sequence->previous = next ? next->previous : queue->last;
    *(sequence->previous ? &sequence->previous->next : &queue->first) = sequence;
    *(next ? &next->previous : &queue->last) = sequence;
    queue->count++;
    if (queue == &scheduler->running)
        sequence->slot = scheduler->free_slots[count_free_slots(scheduler)];
}

void mr_scheduler_add(mr_scheduler *scheduler, mr_sequence *sequence)
{
    join_queue(scheduler, sequence, &scheduler->waiting, NULL);
}

void mr_scheduler_park(mr_scheduler *scheduler, mr_sequence *sequence, int32_t length)
{
    mr_paging_truncate(scheduler->paging, sequence, length);
    join_queue(scheduler, sequence, &scheduler->parked, NULL);
    scheduler->short_of_pages = false;
}

void mr_scheduler_remove(mr_scheduler *scheduler, mr_sequence *sequence)
{
    mr_paging_truncate(scheduler->paging, sequence, 0);
    leave_queue(scheduler, sequence);
    scheduler->short_of_pages = false;
}

/* ---- Making room ----------------------------------------------------------------------------- */

static mr_sequence *first_with_pages(const mr_queue *queue)
{
    mr_sequence *sequence = queue->first;
    while (sequence && sequence->computed == 0) sequence = sequence->next;
    return sequence;
}

/* Takes the pages of a younger sequence. Those that are not running lose theirs only to the last
 * one that is, since otherwise waiting will do. */
static bool preempt_for(mr_scheduler *scheduler, const mr_sequence *needy)
{
    mr_sequence *victim = scheduler->running.last;
    if (victim != needy) {
        join_queue(scheduler, victim, &scheduler->waiting, scheduler->waiting.first);
    } else {
        if (scheduler->running.count > 1) return false;
        victim = first_with_pages(&scheduler->parked);
        if (!victim) victim = first_with_pages(&scheduler->waiting);
        if (!victim) return false;
    }
    mr_paging_truncate(scheduler->paging, victim, 0);
    scheduler->preemptions++;
    return true;
}

/* ---- Drafts ---------------------------------------------------------------------------------- */

/* With more sequences, those that do not draft would lose more than the others could gain. */
enum { MOST_SEQUENCES_WITH_DRAFTS = 4 };

static int32_t room_for_drafts(const mr_scheduler *scheduler, const mr_step_plan *plan)
{
    if (plan->n_tokens > plan->n_runs || plan->n_runs > MOST_SEQUENCES_WITH_DRAFTS) return 0;
    return MR_MIN(1 + MR_MOST_DRAFTS, scheduler->limits.logit_rows) - plan->n_runs;
}

/* The drafts that could go on from a run of one token, which must be the last that is known. */
static int32_t drafts_after(const mr_run *run)
{
    const mr_sequence *sequence = run->sequence;
    if (run->n_logits == 0 || run->start != sequence->n_tokens - 1) return 0;
    return MR_MIN(sequence->n_drafts, sequence->goal - sequence->n_tokens);
}

void mr_run_set_drafts(mr_run *run, int32_t n_drafts)
{
    run->n_drafts = n_drafts;
    run->n_tokens = run->n_logits = 1 + n_drafts;
    run->sequence->computed = run->sequence->next_logit = run->start + run->n_tokens;
}

static void add_drafts(mr_step_plan *plan, mr_scheduler *scheduler)
{
    int32_t room = room_for_drafts(scheduler, plan), n_sharing = 0;
    if (room == 0) return;
    for (int32_t i = 0; i < plan->n_runs; i++) n_sharing += drafts_after(&plan->runs[i]) > 0;

    for (int32_t i = plan->n_runs - 1, n_single = plan->n_runs; n_sharing > 0; i--) {
        mr_run run = plan->runs[i];
        if (drafts_after(&run) == 0) continue;
        int32_t share = (room - plan->n_drafts) / n_sharing--;
        int32_t n_drafts =
            mr_paging_extend(scheduler->paging, run.sequence, MR_MIN(drafts_after(&run), share));
        if (n_drafts == 0) continue;
        mr_run_set_drafts(&run, n_drafts);
        plan->runs[i] = plan->runs[--n_single];
        plan->runs[n_single] = run;
        plan->n_drafts += n_drafts;
    }
    plan->n_tokens += plan->n_drafts;
    plan->n_logits += plan->n_drafts;
}

bool mr_scheduler_must_wait(const mr_scheduler *scheduler, const mr_step_plan *plan)
{
    if (room_for_drafts(scheduler, plan) == 0) return plan->n_drafts > 0;
    for (int32_t i = 0; i < plan->n_runs; i++)
        if (plan->runs[i].sequence && plan->runs[i].sequence->n_drafts > 0) return true;
    return false;
}

/* ---- Planning -------------------------------------------------------------------------------- */

static void add_run(mr_step_plan *plan, mr_sequence *sequence, int32_t n_tokens)
{
    int32_t end = sequence->computed + n_tokens;
    mr_run run = {.sequence = sequence,
                  .start = sequence->computed,
                  .n_tokens = n_tokens,
                  .n_logits = MR_MAX(0, end - sequence->next_logit),
                  .old_state = sequence->snapshot ? sequence->snapshot : sequence->state,
                  .new_state = sequence->state};
    sequence->computed = end;
    sequence->next_logit += run.n_logits;

    int32_t place = plan->n_runs++;
    for (; n_tokens == 1 && place > 0 && plan->runs[place - 1].n_tokens > 1; place--)
        plan->runs[place] = plan->runs[place - 1];
    plan->runs[place] = run;
    plan->n_tokens += n_tokens;
    plan->n_logits += run.n_logits;
}

/* Gives a running sequence what it can use of the step. Returns whether that was all it wanted, or
 * all but the end of its prompt, for which nobody need wait. */
static bool serve(mr_step_plan *plan, mr_scheduler *scheduler, mr_sequence *sequence)
{
    mr_paging *paging = scheduler->paging;
    /* Logits that are queued already stand for a token that the host has not seen yet. */
    int32_t length = MR_MAX(sequence->n_tokens, sequence->next_logit + 1);
    int32_t wanted = MR_MIN(length, sequence->goal) - sequence->computed;
    if (wanted == 0) return true;

    int32_t tokens_left = scheduler->limits.tokens - plan->n_tokens;
    int32_t rows_left = scheduler->limits.logit_rows - plan->n_logits;
    int32_t allowed = MR_MIN(tokens_left, sequence->next_logit - sequence->computed + rows_left);
    if (allowed == 0) return false;
    allowed = mr_prefix_limit_run(paging, sequence, MR_MIN(wanted, allowed));
    int32_t n_tokens;
    do n_tokens = mr_paging_extend(paging, sequence, allowed);
    while (n_tokens == 0 && preempt_for(scheduler, sequence));

    if (n_tokens > 0)
        add_run(plan, sequence, n_tokens);
    else if (scheduler->running.count == 1)
        plan->stuck = sequence;
    int32_t turn = sequence->marks[MR_MARK_TURN] * paging->block_size;
    return n_tokens == wanted || (paging->has_states && n_tokens > 0 && sequence->computed == turn);
}

static bool has_space(const mr_step_plan *plan, const mr_scheduler *scheduler)
{
    return count_free_slots(scheduler) > 0 && plan->n_tokens < scheduler->limits.tokens &&
           plan->n_logits < scheduler->limits.logit_rows;
}

/* Whether this step computes the start of what `sequence` lacks, which it can then share. */
static bool should_wait_to_share(const mr_step_plan *plan, const mr_paging *paging,
                                 mr_sequence *sequence)
{
    for (int32_t i = plan->n_runs - 1; i >= 0 && plan->runs[i].n_tokens > 1; i--)
        if (mr_prefix_is_computing(paging, plan->runs[i].sequence, sequence)) return true;
    return false;
}

static void admit(mr_step_plan *plan, mr_scheduler *scheduler)
{
    mr_paging *paging = scheduler->paging;
    for (mr_sequence *sequence = scheduler->waiting.first, *next;
         sequence && !scheduler->short_of_pages && has_space(plan, scheduler); sequence = next) {
        next = sequence->next;
        mr_paging_advance(paging, sequence); /* a parked one kept its last run, for a rewind */
        mr_prefix_adopt(paging, sequence);
        /* A page to spare for each of the others keeps it from being pre-empted at once. */
        int32_t others = scheduler->running.count;
        scheduler->short_of_pages =
            others > 0 && !mr_paging_has_room(paging, sequence, scheduler->limits.tokens, others);
        if (scheduler->short_of_pages || should_wait_to_share(plan, paging, sequence)) {
            if (sequence->shared) mr_paging_truncate(paging, sequence, 0);
            continue;
        }
        join_queue(scheduler, sequence, &scheduler->running, NULL);
        if (!serve(plan, scheduler, sequence)) return;
    }
}

void mr_scheduler_plan(mr_step_plan *plan, mr_scheduler *scheduler)
{
    *plan = (mr_step_plan){.runs = plan->runs};
    mr_paging *paging = scheduler->paging;
    if (scheduler->running.count == 0) /* another process may have freed memory since */
        for (int32_t p = 0; p < MR_MAX_POOLS; p++) paging->pools[p].device_full = false;
    for (mr_sequence *sequence = scheduler->running.first; sequence; sequence = sequence->next)
        if (mr_paging_advance(paging, sequence)) scheduler->short_of_pages = false;

    uint64_t preemptions = scheduler->preemptions;
    bool all_served = true;
    for (mr_sequence *sequence = scheduler->running.first; sequence; sequence = sequence->next)
        all_served &= serve(plan, scheduler, sequence);
    /* A sequence that was just pre-empted may still await a token, without which it cannot run. */
    if (all_served && preemptions == scheduler->preemptions) admit(plan, scheduler);
    add_drafts(plan, scheduler);
}
