#include "engine/scheduler/scheduler.h"

#include "base/error.h"
#include "engine/cache/paging.h"
#include "engine/scheduler/planner.h"

mr_status mr_scheduler_init(mr_scheduler *scheduler, mr_kv_cache *cache, const mr_limits *limits,
                            int32_t min_chunk, double step_seconds, mr_error *err)
{
    *scheduler = (mr_scheduler){.cache = cache,
                                .limits = *limits,
                                .throttle.min_chunk = min_chunk,
                                .n_stages = 1,
                                .step_seconds = step_seconds};
    mr_cost_model_init(&scheduler->cost_model);
    return mr_queues_init(&scheduler->queues, limits->sequences) ? MR_OK : mr_fail_memory(err);
}

void mr_scheduler_release(mr_scheduler *scheduler)
{
    mr_queues_release(&scheduler->queues);
}

mr_status mr_scheduler_add(mr_scheduler *scheduler, mr_sequence *sequence, mr_error *err)
{
    sequence->uncached = 0;
    sequence->in_pipeline = false;
    sequence->arrived_in = scheduler->n_plans;
    scheduler->short_of_pages = false; /* the new sequence may be next, and may fit */
    return mr_queues_add(&scheduler->queues, sequence) ? MR_OK : mr_fail_memory(err);
}

void mr_scheduler_park(mr_scheduler *scheduler, mr_sequence *sequence, int32_t length)
{
    mr_paging_truncate(scheduler->cache, sequence, length);
    mr_queues_park(&scheduler->queues, sequence);
    scheduler->short_of_pages = false;
}

void mr_scheduler_remove(mr_scheduler *scheduler, mr_sequence *sequence)
{
    mr_paging_truncate(scheduler->cache, sequence, 0);
    mr_queues_remove(&scheduler->queues, sequence);
    scheduler->short_of_pages = false;
}

void mr_scheduler_observe(mr_scheduler *scheduler, const mr_step_plan *plan,
                          const mr_step_plan *next, double seconds)
{
    mr_throttle_observe(&scheduler->throttle, &plan->load,
                        next->n_runs > 0 ? &next->load : &(mr_step_load){0}, seconds);
    mr_time_limit_observe(scheduler, plan, seconds);
    for (const mr_run *run = plan->runs; run < plan->runs + plan->n_runs; run++) {
        if (run->sequence && run->n_tokens > 1) run->sequence->prefilled_in = scheduler->n_plans;
        if (run->sequence && run->n_logits > 0) run->sequence->in_pipeline = false;
    }
    if (plan->n_tokens == plan->n_runs)
        mr_draft_policy_observe(&scheduler->draft_policy, plan->n_runs, plan->n_drafts, seconds);
}

/* ---- Preemption ------------------------------------------------------------------------------ */

/* Preempts for fairness: the client with the most running sequences gives one up if the next
 * waiting client has at least two fewer, and lacks a slot or pages. */
static void yield_to_waiting(mr_scheduler *scheduler)
{
    const mr_queues *queues = &scheduler->queues;
    mr_sequence *last = queues->running.last;
    if (!last || last->rank == 0) return;
    const mr_sequence *next = mr_next_waiting(scheduler);
    if (!next || next->client->n_running >= last->rank) return;
    if (mr_queues_free_slots(queues) == 0 || next->lacked_pages) mr_preempt(scheduler, last);
}

void mr_scheduler_undo_run(mr_scheduler *scheduler, const mr_run *run)
{
    mr_sequence *sequence = run->sequence;
    sequence->next_logit -= run->n_logits;
    sequence->in_pipeline = false;
    if (!mr_paging_undo_run(scheduler->cache, sequence, run->start))
        mr_preempt(scheduler, sequence);
}

/* ---- Planning -------------------------------------------------------------------------------- */

/* Whether a client has prefill to do, in a running or a waiting sequence. */
static bool has_prompts(const mr_client *client)
{
    return client->n_prefilling > 0 || client->n_sequences > client->n_running;
}

static bool decodes(const mr_sequence *sequence)
{
    return mr_pending_tokens(sequence) == 1 || sequence->in_pipeline;
}

/* The most sequences that decode in one step: in a pipeline, few enough to occupy every stage. */
static int32_t microbatch_size(const mr_scheduler *scheduler)
{
    if (scheduler->n_stages == 1 || mr_pipeline_would_draft(scheduler)) return INT32_MAX;
    int32_t count = 0;
    for (const mr_sequence *s = scheduler->queues.running.first; s; s = s->next)
        count += decodes(s);
    return MR_DIVIDE_UP(count, scheduler->n_stages);
}

/* Counts each client's decoding and prefilling sequences, and returns the *share*: the tokens that
 * a client may decode in the step's base (throttle.h). That is the fewest that any client without
 * prompts decodes, or INT32_MAX if there is no such client. */
static int32_t count_demands(const mr_queues *queues)
{
    for (mr_sequence *sequence = queues->running.first; sequence; sequence = sequence->next) {
        mr_client *client = sequence->client;
        if (sequence->rank == 0) client->n_decoding = client->n_prefilling = client->n_served = 0;
        client->n_decoding += decodes(sequence);
        client->n_prefilling += mr_pending_tokens(sequence) > 1;
    }
    int32_t share = INT32_MAX;
    for (mr_sequence *s = queues->running.first; s && s->rank == 0; s = s->next)
        if (s->client->n_decoding > 0 && !has_prompts(s->client))
            share = MR_MIN(share, s->client->n_decoding);
    return share;
}

static bool is_heavy(const mr_client *client, int32_t share)
{
    return share < INT32_MAX && (client->n_decoding > share || has_prompts(client));
}

/* Counts the heavy clients. One with nothing running counts if there is a free slot for it. */
static int32_t count_heavy(const mr_queues *queues, int32_t share)
{
    if (share == INT32_MAX) return 0;
    int32_t n_heavy = 0, only_waiting = queues->n_clients;
    for (mr_sequence *s = queues->running.first; s && s->rank == 0; s = s->next, only_waiting--)
        n_heavy += is_heavy(s->client, share);
    return n_heavy + MR_MIN(only_waiting, mr_queues_free_slots(queues));
}

/* Adds the decode runs: each client's share as base tokens, and the rest as extra tokens while
 * `budget` lasts. Returns the extra tokens used. A heavy client gets a share of the base only if
 * another heavy client competes with it for the budget. */
static int32_t plan_decoding(mr_planner *planner, int32_t share, int32_t budget)
{
    mr_step_load *load = &planner->plan->load;
    int32_t n_extra = 0, most = microbatch_size(planner->scheduler);
    for (mr_sequence *s = planner->scheduler->queues.running.first; s; s = s->next) {
        if (mr_pending_tokens(s) != 1) continue;
        s->considered_in = planner->scheduler->n_plans;
        if (planner->plan->n_runs >= most) continue;
        if (s->client->n_served++ < share && (load->n_heavy > 1 || !is_heavy(s->client, share)))
            load->n_base += mr_plan_run(planner, s, 1);
        else if (n_extra < budget)
            n_extra += mr_plan_run(planner, s, 1);
    }
    return n_extra;
}

void mr_scheduler_plan(mr_step_plan *plan, mr_scheduler *scheduler)
{
    *plan = (mr_step_plan){.runs = plan->runs};
    mr_planner planner = {scheduler, plan, .may_admit = true};
    mr_queues *queues = &scheduler->queues;
    scheduler->n_plans++;
    /* Another process may have freed device memory since a pool failed to grow. */
    if (queues->running.count == 0) mr_kv_cache_retry_growth(scheduler->cache);
    for (mr_sequence *sequence = queues->running.first; sequence; sequence = sequence->next)
        if (mr_paging_advance(scheduler->cache, sequence)) scheduler->short_of_pages = false;
    mr_queues_rank(queues);
    yield_to_waiting(scheduler);

    mr_step_load *load = &plan->load;
    int32_t share = count_demands(queues);
    load->n_heavy = count_heavy(queues, share);
    int32_t budget = mr_throttle_budget(&scheduler->throttle, load->n_heavy);
    int32_t for_prompts = budget - plan_decoding(&planner, share, budget);
    if (budget > 0) for_prompts = MR_MAX(for_prompts, scheduler->throttle.min_chunk);
    if (plan->n_runs == 0 && load->n_heavy > 0) {
        /* The light clients got no pages, so the throttle has nobody to protect. */
        load->n_heavy = 0;
        plan_decoding(&planner, INT32_MAX, 0);
        for_prompts = INT32_MAX;
    } else if (load->n_heavy > 0 && mr_prefill_is_burst(&planner)) {
        load->n_heavy = 0;
        for_prompts = INT32_MAX;
    }
    mr_plan_prefill(&planner, for_prompts);
    load->n_extra = plan->n_tokens - load->n_base;
    mr_plan_round(&planner);
}
