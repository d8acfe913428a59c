/* A generation request. request.c is the caller's side: it checks and submits the request, and
 * reads its events. generation.c is the engine's side: the request as a type of job. */
#pragma once

#include "engine/engine.h"
#include "engine/request/adjustments.h"
#include "engine/request/event_queue.h"
#include "engine/request/reply_text.h"
#include "engine/speculation/drafter.h"

struct mr_request {
    mr_engine_job job; /* first, so that a job can be cast to its request */
    unsigned process;  /* the engine's, copied so that an ended request never touches the engine */
    mr_event_queue event_queue;

    /* A shallow copy, so its pointers are invalid once mr_engine_submit() has returned. */
    mr_request_options options;
    int32_t n_prompt;
    double submitted_at;
    mr_token_list stop_tokens; /* the last items of `end_tokens` */
    mr_adjustments adjustments;
    mr_logit_adjustment revisions[MR_MAX_DRAFTS]; /* of `adjustments`, by the round's drafts */
    mr_drafter *drafter;                          /* NULL if the request does not speculate */
    mr_reply_text reply;                          /* unused with ids_only */
    int32_t end_tokens[];                         /* the model's, then the request's stop tokens */
};

extern const mr_job_type MR_REQUEST_JOB;
