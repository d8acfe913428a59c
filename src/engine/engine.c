/* Creating and freeing an engine: its limits, its executor and its KV cache. */
#include "engine/engine.h"

#include <math.h>
#include <sys/random.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/sized.h"
#include "base/threads.h"
#include "executor/fit.h"
#include "executor/loading.h"
#include "model/options.h"
#include "parallel/group_executor.h"

enum {
    DEFAULT_BATCH = 8,
    GPU_SERVING_BATCH = 256,
    CPU_SERVING_BATCH = 32,
    DEFAULT_QUEUE = 4096,
    /* The token budget of a step, and so the largest prefill chunk: enough to be compute-bound. */
    GPU_CHUNK = 2048,
    CPU_CHUNK = 512,
    /* The smallest useful prefill chunk: up to about this size, a step is memory-bound. */
    GPU_MIN_CHUNK = 128,
    CPU_MIN_CHUNK = 2,
    MIN_LOGIT_ROWS = 64,
    /* An MTP head fits if it leaves room for the context that was asked for, or else for this. */
    USEFUL_CONTEXT = 32768,
};

/* The time limit of a step on a GPU while any sequence decodes. It leaves a margin, so that no
 * stream pauses for 100 ms. The CPU has none: there a decode step alone may take longer. */
#define GPU_STEP_SECONDS 0.08

/* What unreferenced pages in the prefix cache may take, unless the whole cache is preallocated. */
#define PREFIX_CACHE_BYTES ((size_t)1 << 30)

/* ---- Options --------------------------------------------------------------------------------- */

static mr_limits choose_limits(const mr_engine *engine, const mr_engine_options *options)
{
    int32_t context = options->context ? options->context : engine->facts.default_context;
    int32_t serving = engine->executor->is_gpu ? GPU_SERVING_BATCH : CPU_SERVING_BATCH;
    int32_t batch = options->max_batch;
    if (!batch) batch = options->preallocate ? serving : DEFAULT_BATCH;
    int64_t chunk = options->prefill_chunk;
    if (!chunk) chunk = MR_MAX(engine->executor->is_gpu ? GPU_CHUNK : CPU_CHUNK, 2 * batch);

    mr_limits limits = {.context = context};
    limits.tokens = (int32_t)MR_MIN(chunk, (int64_t)limits.context * batch);
    limits.sequences = MR_MIN(batch, limits.tokens);
    int32_t run = MR_MAX(1 + engine->program->max_drafts, engine->program->drafter.block_tokens);
    int32_t rows = MR_MAX(batch, MR_MIN(batch * run, MR_MAX_ROUND_TOKENS));
    limits.logit_rows = MR_MIN(MR_MAX(rows, MIN_LOGIT_ROWS), limits.tokens);
    return limits;
}

/* A drafter that can never draft would only cost memory and time. */
static mr_status check_round_fits(const mr_engine *engine, mr_error *err)
{
    const mr_program_drafter *drafter = &engine->program->drafter;
    int32_t least = MR_MAX(2, drafter->block_tokens);
    if (!drafter->name || engine->limits.tokens >= least) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "the drafter needs steps of %d tokens, but --prefill-chunk and --context allow "
                   "only %d; raise them",
                   least, engine->limits.tokens);
}

/* ---- Starting -------------------------------------------------------------------------------- */

static mr_status create_executor(mr_engine *engine, const mr_engine_options *options, mr_error *err)
{
    MR_TRY(mr_model_read_sizes(&engine->facts, engine->model, err));
    if (options->context > engine->facts.max_context)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "a context of %d tokens is more than the model's %d; ask for at most that",
                       options->context, engine->facts.max_context);
    if (mr_count_ranks(options) == 1 || options->one_rank)
        return mr_local_executor_create(&engine->executor, engine->model, err);
    return mr_group_executor_create(&engine->executor, engine->model, options, mr_loop_fail, engine,
                                    err);
}

static mr_status load(mr_engine *engine, const mr_engine_options *options, mr_error *err)
{
    mr_executor *executor = engine->executor;
    MR_TRY(executor->type->build(executor, options, err));
    engine->program = executor->program;
    engine->limits = choose_limits(engine, options);
    MR_TRY(check_round_fits(engine, err));
    return executor->type->load(executor, options, &engine->limits, err);
}

static int32_t map_pages(void *user, int32_t pool, int32_t wanted)
{
    mr_executor *executor = user;
    return executor->type->grow_cache(executor, pool, wanted);
}

static mr_status set_up_cache(mr_engine *engine, const mr_engine_options *options, mr_error *err)
{
    /* `preallocate` maps the whole cache now. On the CPU it does so only under a memory cap, since
     * the host's memory is not ours to fill. */
    mr_executor *executor = engine->executor;
    bool whole = options->preallocate &&
                 (executor->is_gpu || options->memory > 0 || options->memory_share > 0);
    mr_kv_cache_config config = {
        .keep = whole ? SIZE_MAX : PREFIX_CACHE_BYTES,
        .map = map_pages,
        .user = executor,
    };
    for (int32_t p = 0; p < MR_MAX_POOLS; p++) {
        int32_t n_pages = executor->sizes.n_pages[p];
        config.n_pages[p] = whole ? map_pages(executor, p, n_pages) : n_pages;
    }
    if (getrandom(&config.salt, sizeof config.salt, GRND_NONBLOCK) < 0)
        config.salt = (uintptr_t)engine;
    mr_kv_cache_init(&engine->cache, engine->program, &config);

    engine->longest = mr_kv_cache_longest(&engine->cache, engine->limits.context);
    if (engine->longest == 0)
        return mr_fail(err, MR_ERR_MEMORY,
                       "the weights and buffers leave no memory for the cache; raise --memory");
    int32_t min_chunk = executor->is_gpu ? GPU_MIN_CHUNK : CPU_MIN_CHUNK;
    double step_seconds = executor->is_gpu ? GPU_STEP_SECONDS : INFINITY;
    MR_TRY(mr_scheduler_init(&engine->scheduler, &engine->cache, &engine->limits, min_chunk,
                             step_seconds, err));
    mr_scheduler_allow_rounds(&engine->scheduler, engine->program);
    engine->scheduler.n_stages = executor->n_stages;
    return MR_OK;
}

static void release_cache(mr_engine *engine)
{
    mr_scheduler_release(&engine->scheduler);
    mr_kv_cache_release(&engine->cache);
}

static mr_status start_with_head(mr_engine *engine, const mr_engine_options *options, mr_error *err)
{
    MR_TRY(load(engine, options, err));
    MR_TRY(set_up_cache(engine, options, err));
    int32_t needed =
        options->context ? options->context : MR_MIN(engine->limits.context, USEFUL_CONTEXT);
    if (engine->longest >= needed) return MR_OK;
    return mr_fail(err, MR_ERR_MEMORY, "with it the cache would hold only %d of %d tokens",
                   engine->longest, needed);
}

static void suggest_ranks(const mr_engine *engine, const mr_engine_options *options, mr_error *err)
{
    const mr_executor *executor = engine->executor;
    mr_program_options chosen = mr_program_options_from(options, true, executor->has_fp8);
    mr_suggest_ranks(err, engine->model, mr_checkpoints_of(engine->model, &chosen), chosen,
                     mr_count_ranks(options), executor->memory);
}

static mr_status start(mr_engine *engine, mr_engine_options options, mr_error *err)
{
    MR_TRY(create_executor(engine, &options, err));
    if (mr_head_is_optional(engine->model, &options)) {
        if (start_with_head(engine, &options, &engine->no_drafter) == MR_OK) return MR_OK;
        release_cache(engine);
        engine->executor->type->unload(engine->executor);
        options.speculate = MR_SPECULATE_OFF;
    }
    mr_status status = load(engine, &options, err);
    if (status == MR_ERR_MEMORY && engine->executor->is_gpu) suggest_ranks(engine, &options, err);
    return status == MR_OK ? set_up_cache(engine, &options, err) : status;
}

/* The statistics that never change. */
static mr_engine_stats fixed_stats(const mr_engine *engine)
{
    const mr_program *program = engine->program;
    const mr_executor *executor = engine->executor;
    mr_engine_stats stats = {
        .size = sizeof stats,
        .device = executor->name,
        .vocabulary = engine->facts.vocabulary,
        .context = engine->limits.context,
        .max_batch = engine->limits.sequences,
        .prefill_chunk = engine->limits.tokens,
        .longest_sequence = engine->longest,
        .cpu_reason = executor->no_gpu.status ? executor->no_gpu.message : NULL,
        .kernel_fallback = executor->fallback.status ? executor->fallback.message : NULL,
        .max_requests = engine->max_requests,
        .weight_bytes = executor->sizes.weight_bytes,
        .drafter = program->drafter.name ? program->drafter.name
                   : program->max_drafts ? "n-gram"
                                         : NULL,
        .drafter_reason = engine->no_drafter.status ? engine->no_drafter.message : NULL,
        .draft_tokens = MR_MIN(program->max_drafts, engine->limits.tokens - 1),
    };
    for (int32_t p = 0; p < MR_MAX_POOLS; p++)
        stats.cache_bytes += executor->sizes.page_bytes[p] * engine->cache.pools[p].limit;
    return stats;
}

mr_status mr_engine_create(mr_engine **out, mr_model *model, const mr_engine_options *options,
                           mr_error *err)
{
    *out = NULL;
    mr_engine_options ours;
    MR_TRY(mr_read_engine_options(&ours, options, err));
    if (!model) return mr_fail(err, MR_ERR_ARGUMENT, "the model is NULL");

    mr_engine *engine = mr_alloc(1, sizeof *engine);
    if (!engine) return mr_fail_memory(err);
    engine->model = model;
    engine->process = mr_fork_depth();
    engine->prefix_cache = !ours.no_prefix_cache;
    engine->fixed_drafts = ours.fixed_drafts;
    pthread_mutex_init(&engine->lock, NULL);
    mr_timed_cond_init(&engine->work_ready);
    pthread_cond_init(&engine->masks.changed, NULL);
    pthread_cond_init(&engine->work_done, NULL);

    mr_error why = {0};
    mr_status status = start(engine, ours, &why);
    if (status == MR_OK) status = mr_model_read_facts(&engine->facts, model, &why);
    if (status == MR_OK) {
        engine->max_requests =
            engine->limits.sequences + (ours.max_queue ? ours.max_queue : DEFAULT_QUEUE);
        engine->stats = fixed_stats(engine);
        status = mr_loop_start(engine, &why);
    }
    if (status == MR_OK) {
        *out = engine;
        return MR_OK;
    }
    mr_loop_fail(engine, &why);
    mr_engine_free(engine);
    return mr_fail(err, status, "%s", why.message);
}

static void free_executor(mr_engine *engine)
{
    mr_executor *executor = engine->executor;
    pthread_mutex_lock(&engine->lock);
    const mr_error fault = engine->fault;
    pthread_mutex_unlock(&engine->lock);
    if (fault.status != MR_OK && executor->type->fail) executor->type->fail(executor, &fault);
    executor->type->free(executor);
}

void mr_engine_free(mr_engine *engine)
{
    if (!engine || engine->process != mr_fork_depth()) return;
    mr_loop_stop(engine);
    mr_masks_stop(engine);
    mr_arena_release(&engine->steps.arena);
    release_cache(engine);
    if (engine->executor) free_executor(engine);
    pthread_cond_destroy(&engine->work_done);
    pthread_cond_destroy(&engine->work_ready);
    pthread_cond_destroy(&engine->masks.changed);
    pthread_mutex_destroy(&engine->lock);
    mr_free(engine);
}

/* ---- Statistics ------------------------------------------------------------------------------ */

mr_status mr_engine_read_stats(mr_engine_stats *stats, mr_engine *engine, mr_error *err)
{
    MR_TRY(mr_engine_check_process(engine->process, err));
    pthread_mutex_lock(&engine->lock);
    engine->stats.waiting = engine->n_requests - engine->stats.running;
    mr_status status = mr_write_sized(stats, &engine->stats, sizeof engine->stats, err);
    if (engine->fault.status != MR_OK) status = mr_fail_again(err, &engine->fault);
    pthread_mutex_unlock(&engine->lock);
    return status;
}
