/* Runs the scheduler's plans on the device, and turns the results into events and ended jobs. The
 * device is kept a step ahead of the host, except around drafts. Only the engine's thread comes
 * here. */
#pragma once

#include "engine/engine.h"

/* A step that has been queued. A run whose job has ended since has no sequence any more. */
typedef struct mr_queued_step {
    mr_step_plan plan;
    int32_t *n_samples; /* of each run */
    double queued_at;
} mr_queued_step;

typedef struct mr_steps {
    mr_engine *engine;
    /* Between turns only the older has runs: it is sampled, but not collected. */
    mr_queued_step older, newer;
    mr_step_sequence *sequences;
    mr_sample *samples;
    mr_sample_result *results;

    double collected_at, seconds; /* of the last step that was collected */
    bool stalled;                 /* the last plan had nothing to run */

    mr_request **need_masks; /* constrained ones that have a new token, for the caller to post */
    int32_t n_need_masks;
    mr_engine_job *ended; /* out of the scheduler's hands, for the caller to announce */
    uint64_t count, prompt_tokens, cached_tokens, generated_tokens;
    uint64_t drafts, drafted_tokens, accepted_tokens;
} mr_steps;

mr_status mr_steps_init(mr_steps *steps, mr_engine *engine, mr_error *err);
void mr_steps_release(mr_steps *steps);

/* Whether a step is under way. */
bool mr_steps_pending(const mr_steps *steps);

/* Every turn calls these two, and may announce what has ended in between, since a CPU does all its
 * work in the second. A failure is the device's, and leaves no step under way. */

/* Queues the next forward pass, if anything can run and neither `drain` nor drafts make it wait;
 * then finishes the step before. */
mr_status mr_steps_overlap(mr_steps *steps, bool drain, mr_error *err);

/* Queues the draws from that pass. */
mr_status mr_steps_sample(mr_steps *steps, mr_error *err);

/* Ends a job in any state, as its `finish` or `error` says. */
void mr_steps_end_job(mr_steps *steps, mr_engine_job *job);
