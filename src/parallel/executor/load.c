/* Starts the ranks, gives each stage its layers, and has them load. */
#include <stdio.h>

#include "executor/loading.h"
#include "executor/stages.h"
#include "parallel/executor/calls.h"

/* ---- The devices ----------------------------------------------------------------------------- */

static mr_status await_hellos(mr_group_executor *self, mr_error *err)
{
    mr_executor *base = &self->base;
    const mr_hello *first = self->hellos;
    bool alike = true;
    base->memory = SIZE_MAX;
    for (int32_t rank = 0; rank < self->all.end; rank++) {
        mr_hello *hello = &self->hellos[rank];
        MR_TRY(mr_await_reply(hello, sizeof *hello, self, rank, MR_CALL_HELLO, err));
        hello->name[sizeof hello->name - 1] = 0;
        if (hello->is_gpu != first->is_gpu)
            return mr_fail(err, MR_ERR_DEVICE,
                           "%s runs on %s and rank 0 on %s, but ranks must all be on GPUs or all "
                           "on CPUs",
                           mr_group_rank_name(self->group, rank), hello->name, first->name);
        alike &= strcmp(hello->name, first->name) == 0;
        base->memory = MR_MIN(base->memory, hello->memory);
    }
    base->is_gpu = first->is_gpu, base->has_fp8 = first->has_fp8;
    snprintf(base->name, sizeof base->name, "%d ranks on %s%s", self->all.end, first->name,
             alike ? "" : " and others");
    return MR_OK;
}

static bool has_router(const mr_program *program)
{
    for (int32_t i = 0; i < program->passes[MR_PASS_BODY].end; i++)
        if (program->ops[i].kind == MR_OP_MOE) return true;
    return false;
}

/* Each rank of a stage routes for itself, and a near tie must fall the same way on all. */
static mr_status check_routers_agree(const mr_group_executor *self, mr_error *err)
{
    for (int32_t rank = 0; rank < self->all.end && has_router(self->base.program); rank++) {
        int32_t first = rank - rank % mr_stage_size(self);
        if (self->hellos[rank].arithmetic != self->hellos[first].arithmetic)
            return mr_fail(
                err, MR_ERR_UNSUPPORTED,
                "rank %d (%s) and rank %d (%s) differ in their devices or compilers, and "
                "could choose different experts; use --pipeline-parallel-size for them",
                first, self->hellos[first].name, rank, self->hellos[rank].name);
    }
    return MR_OK;
}

/* ---- Loading --------------------------------------------------------------------------------- */

static mr_status build(mr_executor *executor, const mr_engine_options *options, mr_error *err)
{
    mr_program_options chosen =
        mr_program_options_from(options, executor->is_gpu, executor->has_fp8);
    chosen.sizes_only = true;
    MR_TRY(mr_program_build(&executor->program, executor->model, &chosen, err));
    MR_TRY(mr_check_cut(&executor->program->cut_limits, options->tensor_parallel_size,
                        executor->n_stages, err));
    return check_routers_agree((mr_group_executor *)executor, err);
}

static mr_status call_load(mr_group_executor *self, const mr_engine_options *options,
                           const mr_limits *limits, mr_error *err)
{
    int32_t size = mr_stage_size(self), starts[MR_MAX_RANKS + 1];
    size_t memory[MR_MAX_RANKS];
    for (int32_t rank = 0; rank < self->all.end; rank++)
        if (rank % size == 0 || self->hellos[rank].memory < memory[rank / size])
            memory[rank / size] = self->hellos[rank].memory;
    MR_TRY(mr_divide_layers(starts, self->base.program, options, memory, err));
    for (int32_t stage = 0; stage < self->base.n_stages; stage++) {
        mr_load_call call = {*limits, starts[stage], starts[stage + 1],
                             .speculates = options->speculate != MR_SPECULATE_OFF};
        MR_TRY(mr_call_ranks(self, (mr_ranks){stage * size, (stage + 1) * size}, MR_CALL_LOAD,
                             &call, sizeof call, err));
    }
    return MR_OK;
}

/* Keeps the first of the ranks' errors. */
static void keep_error(mr_error *kept, const mr_error *sent, const char *rank)
{
    if (kept->status == MR_OK && sent->status != MR_OK)
        mr_error_set(kept, MR_MIN(sent->status, MR_ERR_NUMERIC), "%s: %.*s", rank,
                     (int)sizeof sent->message - 1, sent->message);
}

static mr_status await_loads(mr_group_executor *self, mr_error *err)
{
    mr_loaded_sizes *total = &self->base.sizes;
    mr_error failure = {0};
    *total = (mr_loaded_sizes){0};
    for (int32_t rank = 0; rank < self->all.end; rank++) {
        mr_load_reply reply;
        MR_TRY(mr_await_reply(&reply, sizeof reply, self, rank, MR_CALL_LOAD, err));
        keep_error(&failure, &reply.failure, mr_group_rank_name(self->group, rank));
        keep_error(&self->base.fallback, &reply.fallback, mr_group_rank_name(self->group, rank));
        self->sizes[rank] = reply.sizes;
        total->weight_bytes += reply.sizes.weight_bytes;
        for (int32_t p = 0; p < MR_MAX_POOLS; p++) {
            if (!reply.sizes.page_bytes[p]) continue;
            if (!total->page_bytes[p] || reply.sizes.n_pages[p] < total->n_pages[p])
                total->n_pages[p] = MR_MAX(reply.sizes.n_pages[p], 1);
            total->page_bytes[p] += reply.sizes.page_bytes[p];
        }
    }
    return failure.status == MR_OK ? MR_OK : mr_fail_again(err, &failure);
}

static mr_status call_all_and_wait(mr_group_executor *self, mr_call call, mr_error *err)
{
    MR_TRY(mr_call_ranks(self, self->all, call, NULL, 0, err));
    for (int32_t rank = 0; rank < self->all.end; rank++)
        MR_TRY(mr_await_reply(NULL, 0, self, rank, call, err));
    return MR_OK;
}

static mr_status load(mr_executor *executor, const mr_engine_options *options,
                      const mr_limits *limits, mr_error *err)
{
    mr_group_executor *self = (mr_group_executor *)executor;
    self->sequences = mr_arena_alloc(&self->arena, limits->sequences, sizeof *self->sequences);
    self->drafts = mr_arena_alloc(&self->arena, limits->sequences, MR_MAX_DRAFTS * sizeof(int32_t));
    if (!self->sequences || !self->drafts) return mr_fail_memory(err);
    MR_TRY(call_load(self, options, limits, err));
    MR_TRY(await_loads(self, err));
    return call_all_and_wait(self, MR_CALL_START, err);
}

/* If the group has failed, the next load says so. */
static void unload(mr_executor *executor)
{
    call_all_and_wait((mr_group_executor *)executor, MR_CALL_UNLOAD, NULL);
    mr_program_free(executor->program);
    executor->program = NULL;
}

static void fail(mr_executor *executor, const mr_error *why)
{
    mr_error named = *why;
    mr_error_prefix(&named, "machine 0");
    mr_group_fail(((mr_group_executor *)executor)->group, -1, &named, NULL);
}

static void free_executor(mr_executor *executor)
{
    mr_group_executor *self = (mr_group_executor *)executor;
    mr_group_free(self->group);
    mr_program_free(executor->program);
    mr_arena_release(&self->arena);
    mr_buffer_release(&self->call);
    mr_buffer_release(&self->reply);
    mr_free(self);
}

mr_status mr_group_executor_create(mr_executor **out, const mr_model *model,
                                   const mr_engine_options *options, mr_group_listener *listener,
                                   void *user, mr_error *err)
{
    static const mr_executor_type TYPE = {
        .build = build,
        .load = load,
        .unload = unload,
        .free = free_executor,
        .fail = fail,
        .grow_cache = mr_ranks_grow_cache,
        .forward = mr_ranks_forward,
        .read_drafts = mr_ranks_read_drafts,
        .sample = mr_ranks_sample,
        .collect = mr_ranks_collect,
        .read_logits = mr_ranks_read_logits,
        .profile = mr_ranks_profile,
        .measure_routing = mr_ranks_measure_routing,
        .measure_bandwidth = mr_ranks_measure_bandwidth,
        .mark_profiler = mr_ranks_mark_profiler,
    };
    *out = NULL;
    mr_group_executor *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    self->base = (mr_executor){&TYPE, model, .n_stages = options->pipeline_parallel_size};
    self->all.end = self->base.n_stages * options->tensor_parallel_size;
    self->last_stage = (mr_ranks){self->all.end - options->tensor_parallel_size, self->all.end};

    mr_status status =
        mr_group_start(&self->group, &self->base.no_gpu, model, options, listener, user, err);
    if (status == MR_OK) {
        mr_error why = {0};
        status = await_hellos(self, &why);
        if (status != MR_OK) {
            fail(&self->base, &why);
            mr_error_set(err, status, "%s", why.message);
        }
    }
    if (status == MR_OK)
        *out = &self->base;
    else
        free_executor(&self->base);
    return status;
}
