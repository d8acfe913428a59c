/* Measuring an engine: its device's bandwidth, the bytes that a step reads, the time of each
 * operator, and the balance of MoE routing. */
#include "base/error.h"
#include "base/memory.h"
#include "engine/engine.h"

static mr_status measure_bandwidth(mr_engine *engine, void *bytes_per_second, mr_error *err)
{
    return engine->executor->type->measure_bandwidth(bytes_per_second, engine->executor, err);
}

mr_status mr_engine_measure_bandwidth(double *bytes_per_second, mr_engine *engine, mr_error *err)
{
    *bytes_per_second = 0;
    return mr_loop_call(engine, measure_bandwidth, bytes_per_second, err);
}

static mr_status mark_profiler(mr_engine *engine, void *collect, mr_error *err)
{
    (void)err;
    engine->executor->type->mark_profiler(engine->executor, *(bool *)collect);
    return MR_OK;
}

void mr_engine_mark_profiler(mr_engine *engine, bool collect)
{
    mr_loop_call(engine, mark_profiler, &collect, NULL);
}

uint64_t mr_engine_step_bytes(const mr_engine *engine, int32_t batch, int32_t context)
{
    const mr_program *program = engine->program;
    /* Starts from what one token reads as stored, and swaps in what the batch reads as held. */
    uint64_t bytes = program->stored_bytes - program->idle_bytes;
    const mr_step_shape one = {.n_tokens = 1};
    const mr_step_shape all = {MR_MAX(batch, 1), batch, (int64_t)batch * context,
                               .on_gpu = engine->executor->is_gpu};
    for (const mr_op *op = program->ops; op < program->ops + program->passes[MR_PASS_HEAD].end;
         op++) {
        mr_cost cost = mr_op_cost(op, &all);
        bytes = bytes + cost.matrices - mr_op_cost(op, &one).matrices;
        const mr_cache_layout *cache = mr_op_cache(op);
        if (cache && cache->pool == MR_STATE_POOL) bytes += cost.gathered;
        bytes -= cost.unread; /* of the pages, which are added below */
    }
    for (int32_t g = 0; g < program->n_groups; g++) {
        const mr_cache_group *group = &program->groups[g];
        uint64_t seen = group->window ? MR_MIN(group->window, context) : context;
        bytes += batch * seen * group->page_bytes / program->block_size;
    }
    return bytes;
}

/* ---- Profiling ------------------------------------------------------------------------------- */

typedef struct profile_args {
    int32_t batch, tokens, context;
    mr_sequence *sequences; /* [batch] */
    mr_step_sequence *step; /* [batch] */
    json_t *result;
    double *busiest; /* if not NULL, MoE routing is measured instead of time */
} profile_args;

/* Gives a sequence random tokens for the step, and the pages that it would hold by then. Its
 * earlier positions are never computed. */
static mr_status stage_sequence(profile_args *args, mr_engine *engine, int32_t index, mr_error *err)
{
    mr_kv_cache *cache = &engine->cache;
    mr_sequence *sequence = &args->sequences[index];
    int32_t start = args->context - args->tokens;
    if (!mr_sequence_reserve(sequence, cache, args->context)) return mr_fail_memory(err);
    /* A rank that is timed alone embeds only the first ids. */
    int32_t n_ids = engine->facts.vocabulary / engine->program->place.n_ranks;
    for (int32_t i = 0; i < args->tokens; i++)
        sequence->tokens[i] = (int32_t)(mr_mix(mr_mix(index) + i) % n_ids);
    args->step[index] = (mr_step_sequence){sequence->tokens, args->tokens, start, 1, .slot = index};
    for (int32_t g = 0; g < cache->n_groups; g++) {
        sequence->tables[g].first = sequence->tables[g].end =
            mr_kv_cache_first_block(cache, g, start);
        args->step[index].pages[g] = sequence->tables[g].pages;
    }
    if (mr_paging_extend(cache, sequence, args->context) < args->context) {
        mr_status status = mr_kv_cache_retry_growth(cache) ? MR_ERR_MEMORY : MR_ERR_TOO_LONG;
        return mr_fail(err, status, "the cache does not hold %d sequences of %d tokens",
                       args->batch, args->context);
    }
    args->step[index].old_state = start > 0 ? sequence->state : MR_SPARE_STATE;
    args->step[index].new_state = sequence->state;
    return MR_OK;
}

static mr_status run_profile(mr_engine *engine, void *context, mr_error *err)
{
    profile_args *args = context;
    mr_executor *executor = engine->executor;
    const mr_scheduler *scheduler = &engine->scheduler;
    if (scheduler->queues.n_clients + scheduler->queues.parked.count > 0)
        return mr_fail(err, MR_ERR_BUSY, "an engine with requests or sessions cannot be profiled");

    mr_status status = MR_OK;
    for (int32_t i = 0; i < args->batch && status == MR_OK; i++)
        status = stage_sequence(args, engine, i, err);
    if (status == MR_OK && args->busiest)
        status = executor->type->measure_routing(args->busiest, executor, args->step, err);
    else if (status == MR_OK)
        status = executor->type->profile(&args->result, executor, args->step, args->batch, err);
    for (int32_t i = 0; i < args->batch; i++) {
        mr_paging_truncate(&engine->cache, &args->sequences[i], 0);
        mr_sequence_release(&args->sequences[i]);
    }
    return status;
}

static mr_status start_profile(profile_args *args, mr_engine *engine, mr_error *err)
{
    int32_t batch = args->batch, tokens = args->tokens, context = args->context;
    const mr_limits *limits = &engine->limits;
    if (batch < 1 || batch > limits->sequences || tokens < 1 || tokens > limits->tokens / batch ||
        context < tokens || context > limits->context)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "cannot profile %d sequences that add %d tokens to reach %d: a step has at "
                       "most %d sequences and %d tokens, and the context is %d",
                       batch, tokens, context, limits->sequences, limits->tokens, limits->context);

    args->sequences = mr_alloc(batch, sizeof *args->sequences);
    args->step = mr_alloc(batch, sizeof *args->step);
    mr_status status = args->sequences && args->step ? mr_loop_call(engine, run_profile, args, err)
                                                     : mr_fail_memory(err);
    mr_free(args->sequences);
    mr_free(args->step);
    return status;
}

mr_status mr_engine_profile(char **json, mr_engine *engine, int32_t batch, int32_t tokens,
                            int32_t context, mr_error *err)
{
    *json = NULL;
    profile_args args = {.batch = batch, .tokens = tokens, .context = context};
    MR_TRY(start_profile(&args, engine, err));
    return mr_json_finish(json, args.result, err);
}

mr_status mr_engine_measure_routing(double *busiest, mr_engine *engine, int32_t tokens,
                                    mr_error *err)
{
    *busiest = 0;
    profile_args args = {.batch = 1, .tokens = tokens, .context = tokens, .busiest = busiest};
    return start_profile(&args, engine, err);
}
