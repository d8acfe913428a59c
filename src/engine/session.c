/* Sessions stay out of the prefix cache, so that their pages are their own to write again after a
 * rewind. They keep their tokens, so that pages lost to a window or to pre-emption cost only time,
 * as does a rewind to before the last append, which is as far as a recurrent state can go. */
#include "engine/session.h"

#include <string.h>

#include "base/error.h"
#include "base/memory.h"

mr_status mr_session_create(mr_session **out, mr_engine *engine, mr_error *err)
{
    *out = NULL;
    MR_TRY(mr_engine_check_process(engine->process, err));
    *out = mr_alloc(1, sizeof **out);
    if (!*out) return mr_fail_memory(err);
    (*out)->job.is_session = true;
    (*out)->engine = engine;
    return MR_OK;
}

static mr_status leave_scheduler(mr_engine *engine, void *session, mr_error *err)
{
    (void)err;
    mr_scheduler_remove(&engine->scheduler, &((mr_session *)session)->job.sequence);
    return MR_OK;
}

void mr_session_free(mr_session *session)
{
    if (!session || mr_loop_call(session->engine, leave_scheduler, session, NULL) != MR_OK) return;
    mr_sequence_release(&session->job.sequence);
    mr_free(session);
}

size_t mr_session_length(const mr_session *session)
{
    return session->length;
}

static mr_status park_at_length(mr_engine *engine, void *context, mr_error *err)
{
    (void)err;
    mr_session *session = context;
    mr_scheduler_park(&engine->scheduler, &session->job.sequence, session->length);
    return MR_OK;
}

mr_status mr_session_rewind(mr_session *session, size_t length, mr_error *err)
{
    if (length > (size_t)session->length)
        return mr_fail(err, MR_ERR_ARGUMENT, "cannot rewind to %zu tokens: the session has only %d",
                       length, session->length);
    session->length = (int32_t)length;
    return mr_loop_call(session->engine, park_at_length, session, err);
}

static mr_status check_finite(const float *logits, int32_t n_rows, int32_t vocabulary, int32_t end,
                              mr_error *err)
{
    for (int32_t row = 0; row < n_rows; row++) {
        bool finite = true;
        for (int32_t i = 0; i < vocabulary; i++) finite &= *logits++ < INFINITY;
        if (!finite)
            return mr_fail(err, MR_ERR_NUMERIC,
                           "the logits after token %d are not finite; the weights may be damaged",
                           end - n_rows + row);
    }
    return MR_OK;
}

static mr_status run_job(mr_session *session, mr_error *err)
{
    mr_engine *engine = session->engine;
    session->done = false;
    MR_TRY(mr_loop_submit(engine, &session->job, err));
    pthread_mutex_lock(&engine->lock);
    while (!session->done) pthread_cond_wait(&engine->work_done, &engine->lock);
    pthread_mutex_unlock(&engine->lock);
    if (err && session->job.error.status != MR_OK) *err = session->job.error;
    return session->job.error.status;
}

mr_status mr_session_append(float *logits, size_t n_logits, mr_session *session,
                            const int32_t *tokens, size_t n_tokens, mr_error *err)
{
    mr_engine *engine = session->engine;
    if (n_logits > n_tokens)
        return mr_fail(err, MR_ERR_ARGUMENT, "%zu rows of logits were asked of %zu tokens",
                       n_logits, n_tokens);
    if (n_logits > 0 && !logits) return mr_fail(err, MR_ERR_ARGUMENT, "logits is NULL");
    if (n_tokens == 0) return MR_OK;
    MR_TRY(mr_engine_check_tokens(engine, tokens, n_tokens, session->length, "the sequence", err));

    session->appended = tokens;
    session->n_appended = (int32_t)n_tokens;
    session->logits = logits;
    session->n_logits = (int32_t)n_logits;
    MR_TRY(run_job(session, err));

    int32_t length = session->length + (int32_t)n_tokens;
    mr_status status =
        check_finite(logits, (int32_t)n_logits, engine->facts.vocabulary, length, err);
    if (status == MR_OK)
        session->length = length;
    else
        mr_session_rewind(session, session->length, NULL);
    return status;
}

mr_status mr_session_begin(mr_session *session, mr_error *err)
{
    mr_sequence *sequence = &session->job.sequence;
    int32_t length = session->length + session->n_appended;
    if (!mr_sequence_reserve(sequence, &session->engine->cache, length)) return mr_fail_memory(err);
    memcpy(sequence->tokens + session->length, session->appended,
           session->n_appended * sizeof *sequence->tokens);
    sequence->n_tokens = sequence->goal = length;
    sequence->save_at = session->length;
    sequence->next_logit = length - session->n_logits;
    return MR_OK;
}

mr_status mr_session_read_logits(mr_session *session, int32_t first_row, int32_t n_rows,
                                 mr_error *err)
{
    mr_engine *engine = session->engine;
    MR_TRY(mr_runner_read_logits(session->logits, engine->runner, first_row, n_rows, err));
    session->logits += (size_t)n_rows * engine->facts.vocabulary;
    return MR_OK;
}
