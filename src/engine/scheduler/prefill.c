/* Chunked prefill and admission: which prompts get a step's tokens, and so which waiting sequences
 * start to run.
 *
 * Prompts are served in order: first those that have begun, then those of the clients with the
 * fewest running sequences, in round robin. With several clients, up to half of the tokens, and
 * of the time, go out of turn to the shortest prompts, so a long prompt neither blocks the others
 * nor starves. Prompts of equal length run one after another, which gives the lowest time to first
 * token. */
#include "engine/cache/paging.h"
#include "engine/cache/prefix.h"
#include "engine/scheduler/planner.h"

enum {
    /* A prompt with at most this many uncached tokens is exempt from the throttle, if its client
     * has nothing else running. */
    SHORT_PROMPT = 64,
    /* Looking this many tokens up in the prefix cache takes the host about as long as a GPU needs
     * to compute one token, so lookups are charged to the budget at this rate. */
    LOOKUPS_PER_TOKEN = 256,
};

/* ---- The order of prompts -------------------------------------------------------------------- */

static bool is_candidate(const mr_scheduler *scheduler, const mr_sequence *sequence)
{
    return sequence->considered_in != scheduler->n_plans && mr_pending_tokens(sequence) > 0;
}

static bool is_waiting(const mr_scheduler *scheduler, const mr_sequence *sequence)
{
    return sequence->queue == &scheduler->queues.waiting;
}

static bool has_priority(const mr_client *one, const mr_client *other)
{
    return one->n_running != other->n_running ? one->n_running < other->n_running
                                              : one->waits_since < other->waits_since;
}

mr_sequence *mr_next_waiting(const mr_scheduler *scheduler)
{
    mr_sequence *next = NULL;
    for (mr_sequence *s = scheduler->queues.waiting.first; s; s = s->next) {
        if (!is_candidate(scheduler, s)) continue;
        if (!next || has_priority(s->client, next->client)) next = s;
        bool unbeatable =
            next->client->n_running == 0 && next->client->waits_since <= next->arrival;
        if (unbeatable || scheduler->queues.n_clients == 1) break;
    }
    return next;
}

static mr_sequence *next_running(const mr_scheduler *scheduler)
{
    mr_sequence *sequence = scheduler->queues.running.first;
    while (sequence && !is_candidate(scheduler, sequence)) sequence = sequence->next;
    return sequence;
}

/* The tokens that a sequence still has to prefill. A waiting sequence is looked up in the prefix
 * cache once, and the answer is remembered. */
static int32_t tokens_left(const mr_scheduler *scheduler, mr_sequence *sequence)
{
    if (!is_waiting(scheduler, sequence)) return mr_pending_tokens(sequence);
    if (sequence->uncached == 0)
        sequence->uncached =
            mr_pending_tokens(sequence) - mr_prefix_cached_tokens(scheduler->cache, sequence);
    return sequence->uncached;
}

/* Whether shorter prompts may be admitted ahead of `next`. If `next` lacks pages, they may only
 * while it would have to wait anyway: until the sequences that arrived before it have ended. */
static bool may_overtake(const mr_scheduler *scheduler, const mr_sequence *next)
{
    if (!next->lacked_pages) return true;
    for (const mr_sequence *s = scheduler->queues.running.first; s; s = s->next)
        if (s->arrival < next->arrival) return true;
    return false;
}

/* The shortest of `first` and the prompts that have begun. With `waiting`, the first waiting prompt
 * of each client that has nothing running competes too. */
static mr_sequence *find_shortest(const mr_scheduler *scheduler, mr_sequence *first, bool waiting)
{
    const mr_queues *queues = &scheduler->queues;
    mr_sequence *shortest = first;
    for (mr_sequence *s = queues->running.first; s; s = s->next)
        if (is_candidate(scheduler, s) &&
            (!shortest || tokens_left(scheduler, s) < tokens_left(scheduler, shortest)))
            shortest = s;
    for (mr_sequence *s = waiting ? queues->waiting.first : NULL; s; s = s->next) {
        bool leads =
            s->client->n_running == 0 && !(s->previous && s->previous->client == s->client);
        if (leads && !s->lacked_pages && is_candidate(scheduler, s) &&
            (!shortest || tokens_left(scheduler, s) < tokens_left(scheduler, shortest)))
            shortest = s;
    }
    return shortest;
}

typedef struct candidates {
    mr_sequence *first, *shortest; /* the prompt whose turn it is, and the shortest; or NULL */
} candidates;

static candidates find_candidates(const mr_planner *planner, bool wants_shortest)
{
    const mr_scheduler *scheduler = planner->scheduler;
    int32_t n_slots = planner->may_admit ? mr_queues_free_slots(&scheduler->queues) : 0;
    mr_sequence *next = n_slots > 0 ? mr_next_waiting(scheduler) : NULL;
    candidates found = {.first = next_running(scheduler)};
    if (!found.first && next && !scheduler->short_of_pages) {
        found.first = next;
        n_slots--; /* this slot is reserved for `first` */
    }
    if (wants_shortest)
        found.shortest = find_shortest(scheduler, found.first,
                                       next && n_slots > 0 && may_overtake(scheduler, next));
    return found;
}

bool mr_prefill_is_burst(const mr_planner *planner)
{
    if (!mr_has_time_limit(planner->scheduler)) return false;
    mr_sequence *prompt = find_candidates(planner, false).first;
    if (!prompt || prompt->client->n_sequences > 1) return false;
    int32_t length = MR_MAX(tokens_left(planner->scheduler, prompt), prompt->uncached);
    const mr_step_plan *plan = planner->plan;
    for (const mr_run *run = plan->runs; run < plan->runs + plan->n_runs; run++) {
        const mr_sequence *stream = run->sequence;
        if (prompt->arrived_in > stream->prefilled_in || length / 2 > stream->uncached)
            return false;
    }
    return true;
}

/* ---- Admission ------------------------------------------------------------------------------- */

/* Whether this step already prefills blocks that `sequence` needs. By waiting, it gets them from
 * the prefix cache instead of computing them again. */
static bool should_wait_to_share(const mr_step_plan *plan, const mr_kv_cache *cache,
                                 mr_sequence *sequence)
{
    for (int32_t i = plan->n_runs - 1; i >= 0 && plan->runs[i].n_tokens > 1; i--)
        if (mr_prefix_is_computing(cache, plan->runs[i].sequence, sequence)) return true;
    return false;
}

static bool admit(mr_planner *planner, mr_sequence *sequence)
{
    mr_scheduler *scheduler = planner->scheduler;
    mr_kv_cache *cache = scheduler->cache;
    mr_paging_advance(cache, sequence); /* a parked sequence has not advanced since its last run */
    mr_prefix_reuse(cache, sequence);
    /* Require a spare page for each running sequence, so that this one is not soon preempted. */
    int32_t others = scheduler->queues.running.count;
    sequence->lacked_pages =
        others > 0 && !mr_paging_has_room(cache, sequence, scheduler->limits.tokens, others);
    if (sequence->lacked_pages || should_wait_to_share(planner->plan, cache, sequence)) {
        if (sequence->prefix_caching) mr_paging_truncate(cache, sequence, 0);
        return false;
    }
    sequence->uncached = mr_pending_tokens(sequence);
    mr_queues_admit(&scheduler->queues, sequence);
    return true;
}

/* ---- Dividing the token budget --------------------------------------------------------------- */

typedef struct token_budget {
    int32_t all;
    int32_t out_of_turn; /* the part of `all` that may go to prompts other than `first` */
    int32_t for_short;   /* what short prompts may have even when `all` is spent */
    mr_time_limit seconds;
    /* What the next run in turn, and the next out of turn, may have however long it takes. Only
     * the step's first run of each kind has any, so that every kind makes progress. */
    int32_t least_in_turn, least_out_of_turn;
} token_budget;

static bool is_short(const mr_scheduler *scheduler, mr_sequence *sequence, const token_budget *left)
{
    int32_t n_others = sequence->client->n_running - !is_waiting(scheduler, sequence);
    return n_others == 0 && tokens_left(scheduler, sequence) <= left->for_short &&
           sequence->uncached <= SHORT_PROMPT;
}

static int32_t budget_of(const mr_sequence *sequence, candidates next, const token_budget *left)
{
    return sequence == next.first ? left->all : MR_MIN(left->all, left->out_of_turn);
}

/* Chooses the next prompt, or NULL, and sets `limit` to the most tokens that it may have. */
static mr_sequence *choose(int32_t *limit, const mr_scheduler *scheduler, candidates next,
                           const token_budget *left)
{
    if (next.shortest) {
        *limit = budget_of(next.shortest, next, left);
        if (is_short(scheduler, next.shortest, left)) *limit = MR_MAX(*limit, left->for_short);
        if (*limit > 0) return next.shortest;
    }
    *limit = left->all;
    return *limit > 0 ? next.first : NULL;
}

/* How many of `wanted` tokens there is time for. */
static int32_t limit_by_time(const mr_planner *planner, const mr_sequence *sequence, bool in_turn,
                             int32_t wanted, token_budget *left)
{
    int32_t *least = in_turn ? &left->least_in_turn : &left->least_out_of_turn;
    int32_t n_tokens = MR_MIN(*least, wanted);
    *least = 0;
    double seconds = in_turn ? left->seconds.all : left->seconds.out_of_turn;
    int32_t fitting = mr_tokens_in_time(planner, sequence, wanted, seconds);
    return MR_MAX(n_tokens, fitting);
}

void mr_plan_prefill(mr_planner *planner, int32_t budget)
{
    mr_scheduler *scheduler = planner->scheduler;
    const mr_limits *limits = &scheduler->limits;
    mr_step_plan *plan = planner->plan;
    int32_t room = limits->tokens - plan->n_tokens;
    token_budget left = {.all = budget,
                         .out_of_turn = MR_MIN(budget, room) / 2,
                         .for_short = MR_MIN(SHORT_PROMPT, room / 2),
                         .seconds = mr_find_time_limit(planner),
                         .least_in_turn = scheduler->throttle.min_chunk,
                         .least_out_of_turn = SHORT_PROMPT};
    bool wants_shortest = scheduler->queues.n_clients > 1;

    /* Limiting the attempts bounds the time spent on a long queue of prompts that all wait to share
     * one prefix. */
    for (int32_t attempts = 2 * limits->sequences;
         attempts > 0 && plan->n_tokens < limits->tokens && plan->n_logits < limits->logit_rows;
         attempts--) {
        candidates next = find_candidates(planner, wants_shortest);
        int32_t limit;
        mr_sequence *sequence = choose(&limit, scheduler, next, &left);
        if (!sequence) return;
        sequence->considered_in = scheduler->n_plans;
        if (is_waiting(scheduler, sequence)) {
            left.all -= sequence->n_tokens / LOOKUPS_PER_TOKEN;
            if (!admit(planner, sequence)) {
                scheduler->short_of_pages |= sequence == next.first && sequence->lacked_pages;
                wants_shortest = false;
                continue;
            }
        }
        bool in_turn = sequence == next.first;
        limit = MR_MIN(limit, MR_MIN(mr_pending_tokens(sequence), limits->tokens - plan->n_tokens));
        int32_t in_time = limit_by_time(planner, sequence, in_turn, limit, &left);
        int32_t n_tokens = mr_plan_run(planner, sequence, in_time);
        sequence->prefilled_in = scheduler->n_plans; /* and again when the step has ended */
        int32_t n_charged = MR_MIN(n_tokens, MR_MAX(budget_of(sequence, next, &left), 0));
        plan->load.n_exempt += n_tokens - n_charged;
        left.all -= n_charged;
        left.for_short -= n_tokens;
        if (!in_turn) left.out_of_turn -= n_charged;
        if (in_time < limit && in_turn) return;
        if (in_time < limit) wants_shortest = false;
    }
}
