/* Sessions: sequences to which the caller appends tokens, and from which it gets logits. Each
 * append is a job, and between appends the sequence is parked with its pages.
 *
 * A session does not use the prefix cache, so its pages are its own to overwrite after a rewind. It
 * keeps its tokens, so whatever the KV cache lacks is recomputed: pages lost to preemption or to a
 * sliding window, and recurrent state after a rewind to before the last append. */
#include "base/error.h"
#include "engine/engine.h"

struct mr_session {
    /* The scheduler may preempt even a parked sequence, so the caller's thread never touches it. */
    mr_engine_job job;
    int32_t length; /* a failed append leaves this unchanged */

    /* The append that the caller is waiting for. */
    const int32_t *appended;
    float *logits; /* [n_logits][vocabulary], for the last n_logits of the appended tokens */
    int32_t n_appended, n_logits;
    bool done; /* under the engine's lock */
};

/* ---- An append, as a job --------------------------------------------------------------------- */

static mr_status begin(mr_engine_job *job, mr_error *err)
{
    const mr_session *session = (mr_session *)job;
    mr_sequence *sequence = &job->sequence;
    int32_t length = session->length + session->n_appended;
    if (!mr_sequence_reserve(sequence, &job->engine->cache, length)) return mr_fail_memory(err);
    memcpy(sequence->tokens + session->length, session->appended,
           session->n_appended * sizeof *sequence->tokens);
    sequence->n_tokens = sequence->goal = length;
    sequence->save_at = session->length;
    sequence->next_logit = length - session->n_logits;
    return MR_OK;
}

static void request_outputs(mr_outputs *out, mr_engine_job *job, const mr_run *run)
{
    const mr_session *session = (mr_session *)job;
    size_t row = mr_run_first_logit(run) - (job->sequence.goal - session->n_logits);
    out->logits = session->logits + row * job->engine->facts.vocabulary;
}

static void accept_run(mr_engine_job *job, mr_run *run, const mr_sample_result *results, double now)
{
    (void)results, (void)now;
    if (mr_run_is_last(run)) job->finish = MR_FINISH_LENGTH;
}

static void unschedule(mr_engine_job *job)
{
    int32_t length = job->error.status == MR_OK ? job->sequence.goal : ((mr_session *)job)->length;
    mr_scheduler_park(&job->engine->scheduler, &job->sequence, length);
}

static void end(mr_engine_job *job)
{
    pthread_mutex_lock(&job->engine->lock);
    ((mr_session *)job)->done = true;
    pthread_mutex_unlock(&job->engine->lock);
    pthread_cond_broadcast(&job->engine->work_done);
}

static void destroy(mr_engine_job *job)
{
    mr_sequence_release(&job->sequence);
    mr_free(job);
}

static const mr_job_type APPEND_JOB = {
    .counted = false, begin, request_outputs, accept_run, unschedule, end, destroy};

/* ---- The caller's side ----------------------------------------------------------------------- */

mr_status mr_session_create(mr_session **out, mr_engine *engine, mr_error *err)
{
    *out = NULL;
    MR_TRY(mr_engine_check_process(engine->process, err));
    *out = mr_alloc(1, sizeof **out);
    if (!*out) return mr_fail_memory(err);
    (*out)->job = (mr_engine_job){.type = &APPEND_JOB, .engine = engine, .ref_count = 1};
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
    if (session && mr_loop_call(session->job.engine, leave_scheduler, session, NULL) == MR_OK)
        mr_job_unref(&session->job);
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
    return mr_loop_call(session->job.engine, park_at_length, session, err);
}

/* Fails on a NaN or +infinity. The rows are the last of a sequence of `length` tokens. */
static mr_status check_finite(const float *logits, int32_t n_rows, int32_t vocabulary,
                              int32_t length, mr_error *err)
{
    for (int32_t row = 0; row < n_rows; row++) {
        bool finite = true;
        for (int32_t i = 0; i < vocabulary; i++) finite &= *logits++ < INFINITY;
        if (!finite)
            return mr_fail(err, MR_ERR_NUMERIC, MR_NOT_FINITE_MESSAGE, length - n_rows + row);
    }
    return MR_OK;
}

/* Submits the append, and waits for it to end. */
static mr_status run_job(mr_session *session, mr_error *err)
{
    mr_engine *engine = session->job.engine;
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
    mr_engine *engine = session->job.engine;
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
