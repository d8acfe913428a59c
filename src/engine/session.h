/* A session, as the engine's thread drives it. Each append is one job. */
#pragma once

#include "engine/engine.h"

struct mr_session {
    mr_engine_job
        job; /* the scheduler may take its pages at any time, so the caller leaves it alone */
    mr_engine *engine;
    int32_t length; /* which an append changes only by succeeding */

    /* The append that the caller is waiting for. */
    const int32_t *appended;
    float *logits; /* where the next row goes */
    int32_t n_appended, n_logits;
    bool done; /* under the engine's lock */
};

/* Sets the sequence up for the append. */
mr_status mr_session_begin(mr_session *session, mr_error *err);

/* Copies the session's rows of the last forward pass to its caller. */
mr_status mr_session_read_logits(mr_session *session, int32_t first_row, int32_t n_rows,
                                 mr_error *err);
