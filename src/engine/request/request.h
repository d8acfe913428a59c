/* A request, as the engine's thread drives it. */
#pragma once

#include <stdatomic.h>

#include "engine/engine.h"
#include "engine/request/adjustments.h"
#include "engine/request/event_queue.h"
#include "engine/request/reply_text.h"
#include "engine/speculation/drafter.h"
#include "text/constraint.h"

struct mr_request {
    mr_engine_job job;
    mr_engine *engine;
    atomic_int ref_count; /* the caller, the engine until it has ended, and a mask's task */
    unsigned process;     /* the engine's */
    mr_event_queue event_queue;

    mr_request_options options; /* its pointers are not to be followed */
    int32_t n_prompt;
    mr_adjustments adjustments;
    mr_drafter *drafter;
    mr_matcher *matcher; /* or NULL */
    mr_mask_task mask_task;
    mr_reply_text reply;

    double submitted_at, queue_seconds;
    bool started;
    int32_t cached_tokens;
};

/* Describes the draws for a run whose logits begin at `first_row`. Returns how many: at most
 * one for each row. The token before them must have been accepted, and any mask be ready. */
int32_t mr_request_sample(mr_sample *samples, const mr_request *request, const mr_run *run,
                          int32_t first_row);

/* Takes in the results of those draws, as far as the run's drafts were right, posts their events
 * and drafts anew. Sets job.finish if a token stops the reply. */
mr_status mr_request_accept(mr_request *request, const mr_run *run, const mr_sample_result *results,
                            int32_t n_samples, double now, mr_error *err);

/* Posts the end, as job.finish and job.error have it, and gives up the engine's share. */
void mr_request_end(mr_request *request, double now);

/* Gives up one owner's share. */
void mr_request_unref(mr_request *request);
