/* Rounds of speculation, as the scheduler sees them.
 *
 * The host plans a step before it knows how many drafts the round in flight will accept. So a
 * sequence's `computed` counts only the anchors, and its `unsettled` the drafts. Pages are reserved
 * as if all drafts held, and released or published as if none did. The device moves the next run's
 * positions on by itself, and the host catches up when it collects the round. */
#include "engine/cache/paging.h"
#include "engine/cache/prefix.h"
#include "engine/scheduler/planner.h"

void mr_scheduler_allow_rounds(mr_scheduler *scheduler, const mr_program *program)
{
    mr_draft_policy_init(&scheduler->draft_policy, program->max_drafts);
    scheduler->block_tokens = program->drafter.block_tokens;
}

/* ---- Planning -------------------------------------------------------------------------------- */

static bool is_decoding(const mr_run *run)
{
    const mr_sequence *sequence = run->sequence;
    return sequence->generates && run->n_logits == 1 && run->start > 0 &&
           run->start >= sequence->n_tokens - 1;
}

/* The most drafts for which a sequence has room in `n_positions`. */
static int32_t drafts_within(const mr_scheduler *scheduler, int32_t n_positions)
{
    return n_positions < scheduler->block_tokens ? 0 : n_positions - 1;
}

/* The most drafts that a round of so many sequences has rows for. */
static int32_t room_in_round(const mr_scheduler *scheduler, int32_t n_sequences)
{
    if (!scheduler->draft_policy.max_drafts || n_sequences == 0) return 0;
    int32_t rows = MR_MIN(scheduler->limits.logit_rows, MR_MAX_ROUND_TOKENS) / n_sequences;
    return MR_MIN(drafts_within(scheduler, rows), scheduler->draft_policy.max_drafts);
}

/* The same for a plan's runs; 0 if they cannot make a round. */
static int32_t room_for_drafts(const mr_scheduler *scheduler, const mr_step_plan *plan)
{
    return plan->n_tokens > plan->n_runs ? 0 : room_in_round(scheduler, plan->n_runs);
}

static int32_t drafts_offered(const mr_run *run)
{
    const mr_sequence *sequence = run->sequence;
    if (!sequence->drafts_on_device && run->start != sequence->n_tokens - 1) return 0;
    return MR_MIN(sequence->n_drafts, sequence->goal - 1 - run->start);
}

/* Reserves a run's pages, and returns for how many drafts, up to `n_drafts`, it has them. That
 * includes the position after them all, so that the next step never lacks a page on their account.
 */
static int32_t reserve(mr_scheduler *scheduler, const mr_run *run, int32_t n_drafts)
{
    int32_t latest_start = run->start + run->unsettled;
    int32_t wanted = latest_start + MR_MAX(1 + n_drafts, scheduler->block_tokens) + 1;
    int32_t end = mr_paging_reserve(scheduler->cache, run->sequence,
                                    MR_MIN(wanted, scheduler->limits.context));
    return MR_MIN(drafts_within(scheduler, end - 1 - latest_start), n_drafts);
}

void mr_plan_round(mr_planner *planner)
{
    mr_scheduler *scheduler = planner->scheduler;
    mr_step_plan *plan = planner->plan;
    mr_run *runs = plan->runs, *end = runs + plan->n_runs;
    mr_draft_offers offers = {.room = planner->may_admit ? room_for_drafts(scheduler, plan) : 0};
    for (const mr_run *run = runs; run < end && offers.room > 0; run++) {
        if (!is_decoding(run)) return;
        mr_draft_offers_add(&offers, &scheduler->draft_policy, run->sequence, drafts_offered(run));
    }
    int32_t n_drafts = mr_draft_policy_choose(&scheduler->draft_policy, &offers);
    for (const mr_run *run = runs; run < end && n_drafts > 0; run++)
        n_drafts = reserve(scheduler, run, n_drafts);
    if (n_drafts <= 0) return;

    plan->n_drafts = n_drafts;
    for (mr_run *run = runs; run < end; run++) {
        run->n_drafts = MR_MIN(drafts_offered(run), n_drafts);
        run->sequence->unsettled += run->n_drafts;
    }
}

bool mr_pipeline_would_draft(const mr_scheduler *scheduler)
{
    const mr_queues *queues = &scheduler->queues;
    if (queues->waiting.count > 0 && mr_queues_free_slots(queues) > 0) return false;
    mr_draft_offers offers = {.room = room_in_round(scheduler, queues->running.count)};
    for (const mr_sequence *s = queues->running.first; s && offers.room > 0; s = s->next) {
        if (!s->generates || s->computed < s->n_tokens - 1) return false;
        mr_draft_offers_add(&offers, &scheduler->draft_policy, s, s->n_drafts);
    }
    return mr_draft_policy_would_draft(&scheduler->draft_policy, &offers);
}

bool mr_scheduler_must_wait(const mr_scheduler *scheduler, const mr_step_plan *plan)
{
    if (scheduler->n_stages > 1) return mr_pipeline_would_draft(scheduler);
    /* The drafts that the host had a step ago foretell those that it will have. */
    mr_draft_offers offers = {.room = room_for_drafts(scheduler, plan)};
    for (int32_t i = 0; i < plan->n_runs && offers.room > 0; i++) {
        const mr_sequence *s = plan->runs[i].sequence;
        if (s)
            mr_draft_offers_add(&offers, &scheduler->draft_policy, s,
                                s->drafts_on_device ? 0 : s->n_drafts);
    }
    return mr_draft_policy_would_draft(&scheduler->draft_policy, &offers);
}

/* ---- Settling -------------------------------------------------------------------------------- */

/* The recurrent state that a run wrote, unless the next run is overwriting it. */
static int32_t state_left_by(const mr_run *run)
{
    const mr_sequence *sequence = run->sequence;
    bool runs_again = sequence->computed > run->start + 1;
    return runs_again ? sequence->snapshot : sequence->state;
}

void mr_scheduler_settle_run(mr_scheduler *scheduler, mr_run *run, int32_t n_accepted, bool ends)
{
    mr_sequence *sequence = run->sequence;
    run->n_tokens = run->n_logits = 1 + n_accepted;
    sequence->next_logit += n_accepted;
    if (!ends) mr_draft_policy_learn(&scheduler->draft_policy, sequence, run->n_drafts, n_accepted);
    if (sequence->computed == 0) return; /* it has been preempted since */

    mr_prefix_publish_round(scheduler->cache, sequence, state_left_by(run), run->start,
                            run->start + run->n_tokens);
    sequence->computed += n_accepted;
    /* If it ends, a queued run may start further on than the host counts, and leave a state that
     * must not be published. */
    if (!ends) sequence->unsettled -= run->n_drafts;
}

void mr_scheduler_settle_starts(mr_step_plan *next)
{
    for (mr_run *run = next->runs; run < next->runs + next->n_runs; run++) {
        if (run->sequence && run->unsettled) run->start = run->sequence->computed - 1;
        run->unsettled = 0;
    }
}
