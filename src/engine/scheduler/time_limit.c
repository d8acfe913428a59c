/* The time limit of a step. A decoding sequence gets one token from each step, so while there is
 * one, prompts get only the tokens that the cost model predicts to fit in `step_seconds`. */
#include <math.h>

#include "engine/scheduler/planner.h"

/* After this many of the smallest steps in a row have overrun the limit, it is lifted until one
 * does not. On so slow a device it cannot be met, and would only slow the prompts. */
enum { MAX_OVERRUNS = 8 };

bool mr_has_time_limit(const mr_scheduler *scheduler)
{
    return isfinite(scheduler->step_seconds) && scheduler->n_overruns < MAX_OVERRUNS;
}

void mr_time_limit_observe(mr_scheduler *scheduler, const mr_step_plan *plan, double seconds)
{
    mr_cost_model_observe(&scheduler->cost_model, &plan->work, seconds);
    /* Deep in a long prompt the smallest chunk may be slow on any device. */
    bool is_smallest = plan->n_tokens - plan->n_runs < scheduler->throttle.min_chunk &&
                       plan->work.amounts[MR_COST_PREFILL_CONTEXT] <= scheduler->limits.tokens;
    if (is_smallest)
        scheduler->n_overruns =
            seconds > scheduler->step_seconds ? MR_MIN(scheduler->n_overruns + 1, MAX_OVERRUNS) : 0;
}

/* A sequence that waits for its mask or its token counts: its next run will be behind this step. */
static bool any_decodes(const mr_planner *planner)
{
    for (const mr_sequence *s = planner->scheduler->queues.running.first; s; s = s->next)
        if (s->paused || s->in_pipeline) return true;
    return planner->plan->n_runs > 0;
}

mr_time_limit mr_find_time_limit(const mr_planner *planner)
{
    const mr_scheduler *scheduler = planner->scheduler;
    if (!mr_has_time_limit(scheduler) || !any_decodes(planner))
        return (mr_time_limit){INFINITY, INFINITY};
    double decoding = mr_cost_model_expected(&scheduler->cost_model, &planner->plan->work);
    return (mr_time_limit){scheduler->step_seconds, (decoding + scheduler->step_seconds) / 2};
}

static bool fits(const mr_planner *planner, const mr_sequence *sequence, int32_t n_tokens,
                 double seconds)
{
    mr_step_work work = planner->plan->work;
    mr_step_work_add(&work, sequence->computed, n_tokens);
    return mr_cost_model_at_most(&planner->scheduler->cost_model, &work) <= seconds;
}

int32_t mr_tokens_in_time(const mr_planner *planner, const mr_sequence *sequence, int32_t n_tokens,
                          double seconds)
{
    if (isinf(seconds) || fits(planner, sequence, n_tokens, seconds)) return n_tokens;
    /* A GEMM costs as much for part of a tile as for all of it, so steps end on a whole one. */
    int32_t tile = planner->scheduler->throttle.min_chunk, fitting = 0;
    for (int32_t n = tile - planner->plan->n_tokens % tile;
         n < n_tokens && fits(planner, sequence, n, seconds); n += tile)
        fitting = n;
    return fitting;
}
