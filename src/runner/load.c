/* Puts a program on a device: plans its memory, uploads it, and gives what is left to the cache. */
#include <stdio.h>

#include "backend/host_memory.h"
#include "base/error.h"
#include "base/memory.h"
#include "runner/state.h"

/* ---- Sizes ----------------------------------------------------------------------------------- */

/* Tables in host memory count only on a device that has no other. */
static size_t weight_bytes(const mr_runner *runner)
{
    const mr_device *device = runner->device;
    return mr_held_matrix_bytes(runner->program, device->is_gpu) +
           (device->has_own_memory ? 0 : mr_program_host_bytes(runner->program).held);
}

static size_t value_bytes(const mr_runner *runner, int32_t index)
{
    const mr_value *value = &runner->program->values[index];
    const mr_limits *limits = &runner->limits;
    return value->row_bytes * (value->rows == MR_LOGIT_ROWS ? limits->logit_rows : limits->tokens);
}

static size_t slot_bytes(const mr_runner *runner)
{
    size_t each = runner->program->drafter.name ? 1 + MR_MAX_DRAFTS : 1;
    return each * runner->limits.sequences * sizeof(int32_t);
}

static size_t all_buffer_bytes(const mr_runner *runner)
{
    size_t bytes = mr_largest_step_bytes(runner->program, &runner->limits) + slot_bytes(runner);
    for (int32_t v = 0; v < runner->program->n_values; v++) bytes += value_bytes(runner, v);
    return bytes;
}

/* ---- The budget ------------------------------------------------------------------------------ */

typedef struct size_text {
    char text[32];
} size_text;

static size_text in_words(size_t bytes)
{
    static const char *const UNITS[] = {"KiB", "MiB", "GiB"};
    size_t unit = 0;
    double amount = (double)bytes / 1024;
    for (; amount >= 1024 && unit + 1 < MR_COUNT(UNITS); unit++) amount /= 1024;
    size_text size;
    snprintf(size.text, sizeof size.text, "%.1f %s", amount, UNITS[unit]);
    return size;
}

/* Whether `held` bytes of weights and buffers, and the smallest cache, fit in what the device has
 * for us and under the cap. */
static mr_status check_fit(const mr_runner *runner, size_t held, size_t room, size_t cap,
                           mr_error *err)
{
    size_t needed = held + mr_cache_least_budget(runner->program);
    bool capped = cap && cap <= room;
    if (needed <= (capped ? cap : room)) return MR_OK;

    size_t weights = MR_MIN(weight_bytes(runner), held);
    const char *remedy = weights < (capped ? cap : room) ? "lower --prefill-chunk and --context"
                                                         : "use --quantize or a smaller model";
    if (capped)
        mr_error_set(err, MR_ERR_MEMORY, "the memory limit is %s; raise --memory, or %s",
                     in_words(cap).text, remedy);
    else
        mr_error_set(err, MR_ERR_MEMORY, "%s has %s free; free some memory, or %s",
                     runner->device->name, in_words(room).text, remedy);
    mr_error_prefix(err, "too little memory for %s of weights and %s of buffers and cache",
                    in_words(weights).text, in_words(needed - weights).text);
    return MR_ERR_MEMORY;
}

/* The ranks of a stage load their shares of a table at the same time. So each compares all those
 * with the host's whole memory, and only its own with what is free. */
static mr_status check_host_fit(const mr_program *program, mr_error *err)
{
    size_t own = mr_program_host_bytes(program).held;
    if (!own) return MR_OK;
    size_t all = program->place.alone ? own : own * program->place.n_ranks;
    size_t total = mr_host_total_memory(), available = mr_host_available_memory();
    if (all <= total && own <= available) return MR_OK;
    return mr_fail(err, MR_ERR_MEMORY,
                   "too little host memory for %s of n-gram table: the host has %s, of which %s "
                   "are free; free some, or use a release whose table is in FP8",
                   in_words(all).text, in_words(total).text, in_words(available).text);
}

static mr_status check_fit_before_upload(const mr_runner *runner, size_t cap, mr_error *err)
{
    MR_TRY(check_host_fit(runner->program, err));
    size_t available, held;
    MR_TRY(runner->backend->memory_use(&available, &held, runner->device, err));
    size_t planned = weight_bytes(runner) + all_buffer_bytes(runner);
    return check_fit(runner, held + planned, held + available, cap, err);
}

static mr_status reserve_cache(mr_runner *runner, size_t cap, mr_error *err)
{
    size_t available, held;
    MR_TRY(runner->backend->memory_use(&available, &held, runner->device, err));
    MR_TRY(check_fit(runner, held, held + available, cap, err));
    /* CUDA graphs, libraries and other programs need some memory later; on the host, much more. */
    size_t budget = available - available / (runner->device->has_own_memory || cap ? 16 : 4);
    if (cap) budget = MR_MIN(budget, cap - held);
    budget = MR_MAX(budget, mr_cache_least_budget(runner->program));
    return mr_cache_reserve(runner->cache, runner->device, runner->program, &runner->limits, budget,
                            err);
}

size_t mr_runner_cache_budget(const mr_runner *runner)
{
    size_t bytes = 0;
    for (int32_t p = 0; p < MR_MAX_POOLS; p++)
        bytes += runner->cache[p].n_allowed * runner->cache[p].page_bytes;
    return bytes;
}

int32_t mr_runner_cache_pages(const mr_runner *runner, int32_t pool)
{
    return runner->cache[pool].n_allowed;
}

int32_t mr_runner_grow_cache(mr_runner *runner, int32_t pool, int32_t wanted)
{
    mr_cache_grow(&runner->cache[pool], runner->device, wanted);
    return runner->cache[pool].n_usable;
}

/* ---- Loading --------------------------------------------------------------------------------- */

static mr_status allocate_on_host(mr_runner *runner, mr_error *err)
{
    /* There are at most as many buckets as batch sizes, and a round has two graphs. */
    size_t n_keys = (size_t)runner->limits.sequences * (1 + 2 * runner->program->max_drafts);
    runner->graphs = mr_alloc(n_keys, sizeof *runner->graphs);
    runner->prepared = mr_alloc(runner->program->n_ops, sizeof *runner->prepared);
    if (!runner->prepared || !runner->graphs) return mr_fail_memory(err);
    bool has_graphs = runner->backend->begin_capture != NULL;
    return mr_packer_init(&runner->packer, runner->program, &runner->limits, has_graphs, err);
}

static mr_status clear(mr_runner *runner, void *memory, size_t size, mr_error *err)
{
    if (size == 0) return MR_OK;
    void *zeros = mr_alloc(size, 1);
    if (!zeros) return mr_fail_memory(err);
    mr_status status = runner->backend->copy_in(runner->device, memory, zeros, size, err);
    mr_free(zeros);
    return status;
}

static bool is_all_reduced(const mr_program *program, int32_t value)
{
    for (const mr_op *op = program->ops; op < program->ops + program->n_ops; op++)
        if (op->kind == MR_OP_COLLECTIVE && op->collective.kind == MR_ALL_REDUCE &&
            op->dst.value == value)
            return true;
    return false;
}

static mr_status allocate_on_device(mr_runner *runner, mr_error *err)
{
    const mr_backend *backend = runner->backend;
    mr_device *device = runner->device;
    for (int32_t v = 0; v < runner->program->n_values; v++) {
        bool symmetric = backend->allocate_symmetric && is_all_reduced(runner->program, v);
        MR_TRY((symmetric ? backend->allocate_symmetric : backend->allocate)(
            &runner->values[v], device, value_bytes(runner, v), err));
    }
    size_t step_bytes = mr_largest_step_bytes(runner->program, &runner->limits);
    MR_TRY(backend->allocate(&runner->step, device, step_bytes, err));
    MR_TRY(backend->allocate(&runner->slots, device, slot_bytes(runner), err));
    MR_TRY(clear(runner, runner->slots, slot_bytes(runner), err));
    if (!runner->program->max_drafts) return MR_OK;
    size_t counts = runner->limits.sequences * sizeof(int32_t);
    MR_TRY(backend->allocate(&runner->slot_accepted, device, counts, err));
    return clear(runner, runner->slot_accepted, counts, err);
}

/* Operators that only draft have no prefill to be prepared for. */
static mr_limits limits_of(const mr_runner *runner, int32_t op)
{
    mr_limits limits = runner->limits;
    const mr_pass *passes = runner->program->passes;
    for (const mr_pass *pass = passes; pass < passes + MR_PASS_DRAFT_START; pass++)
        if (op >= pass->first && op < pass->end) return limits;
    limits.tokens = limits.logit_rows;
    return limits;
}

/* A round's padding attends to a position that it has not written. */
static mr_status clear_spare_pages(mr_runner *runner, mr_error *err)
{
    for (int32_t g = 0; runner->program->max_drafts && g < runner->program->n_groups; g++)
        MR_TRY(clear(runner, runner->cache[g].region.base, runner->cache[g].page_bytes, err));
    return MR_OK;
}

static mr_status prepare(mr_runner *runner, mr_error *err)
{
    const mr_backend *backend = runner->backend;
    const mr_program *program = runner->program;
    for (int32_t i = 0; i < program->n_ops; i++) {
        mr_limits limits = limits_of(runner, i);
        MR_TRY(
            backend->prepare(&runner->prepared[i], runner->device, &program->ops[i], &limits, err));
    }
    MR_TRY(backend->prepare_sampler(&runner->sampler, runner->device, program->vocabulary,
                                    runner->limits.logit_rows, err));
    return backend->finish_preparing(runner->device, err);
}

static mr_status load(mr_runner *runner, size_t cap, mr_error *err)
{
    const mr_limits *limits = &runner->limits;
    if (limits->tokens < 1 || limits->sequences < 1 || limits->logit_rows < 1 ||
        limits->context < 1)
        return mr_fail(err, MR_ERR_ARGUMENT, "every limit of a step must be at least 1");
    if (mr_largest_step_bytes(runner->program, limits) / sizeof(int32_t) > INT32_MAX)
        return mr_fail(err, MR_ERR_MEMORY,
                       "the page tables of %d sequences of %d tokens are too large; lower the "
                       "context or the batch",
                       limits->sequences, limits->context);
    MR_TRY(check_fit_before_upload(runner, cap, err));
    MR_TRY(allocate_on_host(runner, err));
    MR_TRY(allocate_on_device(runner, err));
    MR_TRY(prepare(runner, err));
    MR_TRY(reserve_cache(runner, cap, err));
    return clear_spare_pages(runner, err);
}

mr_status mr_runner_create(mr_runner **out, mr_device *device, const mr_program *program,
                           const mr_limits *limits, size_t memory, mr_error *err)
{
    *out = NULL;
    mr_runner *runner = mr_alloc(1, sizeof *runner);
    if (!runner) return mr_fail_memory(err);
    *runner = (mr_runner){
        .device = device, .backend = device->backend, .program = program, .limits = *limits};
    mr_status status = load(runner, memory, err);
    if (status == MR_OK)
        *out = runner;
    else
        mr_runner_free(runner);
    return status;
}

void mr_runner_free(mr_runner *runner)
{
    if (!runner) return;
    const mr_backend *backend = runner->backend;
    mr_device *device = runner->device;
    mr_error ignored; /* memory is given back even by a device that has failed */
    backend->wait(device, &ignored);

    for (int32_t i = 0; i < runner->n_graphs; i++)
        backend->free_graph(device, runner->graphs[i].graph);
    if (runner->sampler) backend->free_sampler(device, runner->sampler);
    for (int32_t i = 0; runner->prepared && i < runner->program->n_ops; i++)
        if (runner->prepared[i]) backend->free_prepared(device, runner->prepared[i]);
    for (int32_t v = 0; v < runner->program->n_values; v++)
        if (runner->values[v]) backend->release(device, runner->values[v]);
    if (runner->step) backend->release(device, runner->step);
    if (runner->slots) backend->release(device, runner->slots);
    if (runner->slot_accepted) backend->release(device, runner->slot_accepted);
    mr_cache_release(runner->cache, device);

    mr_packer_release(&runner->packer);
    mr_free(runner->graphs);
    mr_free(runner->prepared);
    mr_free(runner);
}
