/* The executor for one device, which is a runner in the engine's own process. */
#include <stdio.h>

#include "base/error.h"
#include "executor/loading.h"

/* ---- Loading --------------------------------------------------------------------------------- */

static void describe_device(mr_executor *self, const mr_engine_options *options)
{
    const mr_device *device = self->device;
    snprintf(self->name, sizeof self->name, "%s", device->name);
    self->is_gpu = device->is_gpu, self->has_fp8 = device->has_fp8;
    self->no_gpu = device->no_gpu;
    size_t cap = mr_memory_cap(device, options, 1);
    self->memory = cap ? MR_MIN(cap, device->total_memory) : device->total_memory;
}

static mr_status build_program(mr_executor *self, const mr_engine_options *options, mr_error *err)
{
    describe_device(self, options);
    mr_program_options chosen = mr_program_options_from(options, self->is_gpu, self->has_fp8);
    return mr_program_build(&self->program, self->model, &chosen, err);
}

/* If "auto" chose a GPU that does not support the model, it falls back to the CPU. */
static mr_status build(mr_executor *self, const mr_engine_options *options, mr_error *err)
{
    mr_device_config config = mr_device_config_from(options);
    MR_TRY(mr_device_open(&self->device, &config, err));
    mr_error why;
    if (build_program(self, options, &why) == MR_OK) return MR_OK;
    if (why.status != MR_ERR_UNSUPPORTED || !self->is_gpu || !mr_device_is_auto(config.name) ||
        mr_head_is_optional(self->model, options))
        return mr_fail_again(err, &why);

    self->device->backend->close(self->device);
    MR_TRY(mr_cpu_open(&self->device, &config, err));
    self->device->no_gpu = why;
    return build_program(self, options, err);
}

static mr_status load(mr_executor *self, const mr_engine_options *options, const mr_limits *limits,
                      mr_error *err)
{
    MR_TRY(mr_runner_create(&self->runner, self->device, self->program, limits,
                            mr_memory_cap(self->device, options, 1), err));
    self->sizes = mr_loaded_sizes_of(self->runner, self->program, self->is_gpu);
    self->fallback = self->device->fallback;
    return options->preallocate ? mr_runner_warm(self->runner, err) : MR_OK;
}

static void unload(mr_executor *self)
{
    mr_runner_free(self->runner);
    if (self->device) self->device->backend->close(self->device);
    mr_program_free(self->program);
    self->runner = NULL, self->device = NULL, self->program = NULL;
}

static void free_executor(mr_executor *self)
{
    unload(self);
    mr_free(self);
}

/* ---- Steps ----------------------------------------------------------------------------------- */

static int32_t grow_cache(mr_executor *self, int32_t pool, int32_t wanted)
{
    return mr_runner_grow_cache(self->runner, pool, wanted);
}

static mr_status forward(mr_executor *self, const mr_step_sequence *sequences, int32_t n_sequences,
                         int32_t n_drafts, mr_error *err)
{
    return mr_runner_forward_round(self->runner, sequences, n_sequences, n_drafts, err);
}

static mr_status read_drafts(int32_t *drafts, mr_executor *self, mr_error *err)
{
    return mr_runner_read_drafts(drafts, self->runner, err);
}

static mr_status sample(mr_executor *self, const mr_sample *samples, int32_t n_samples,
                        mr_error *err)
{
    return mr_runner_sample(self->runner, samples, n_samples, err);
}

static mr_status collect(mr_sample_result *results, mr_executor *self, mr_error *err)
{
    return mr_runner_collect(results, self->runner, err);
}

static mr_status read_logits(float *logits, mr_executor *self, int32_t first_row, int32_t n_rows,
                             mr_error *err)
{
    return mr_runner_read_logits(logits, self->runner, first_row, n_rows, err);
}

/* ---- Measuring ------------------------------------------------------------------------------- */

static mr_status profile(json_t **out, mr_executor *self, const mr_step_sequence *sequences,
                         int32_t n_sequences, mr_error *err)
{
    return mr_runner_profile(out, self->runner, sequences, n_sequences, err);
}

static mr_status measure_routing(double *busiest, mr_executor *self,
                                 const mr_step_sequence *sequence, mr_error *err)
{
    return mr_runner_measure_routing(busiest, self->runner, sequence, err);
}

static mr_status measure_bandwidth(double *bytes_per_second, mr_executor *self, mr_error *err)
{
    return self->device->backend->measure_bandwidth(bytes_per_second, self->device, err);
}

static void mark_profiler(mr_executor *self, bool collects)
{
    const mr_backend *backend = self->device->backend;
    if (backend->mark_profiler) backend->mark_profiler(self->device, collects);
}

mr_status mr_local_executor_create(mr_executor **out, const mr_model *model, mr_error *err)
{
    static const mr_executor_type TYPE = {
        .build = build,
        .load = load,
        .unload = unload,
        .free = free_executor,
        .grow_cache = grow_cache,
        .forward = forward,
        .read_drafts = read_drafts,
        .sample = sample,
        .collect = collect,
        .read_logits = read_logits,
        .profile = profile,
        .measure_routing = measure_routing,
        .measure_bandwidth = measure_bandwidth,
        .mark_profiler = mark_profiler,
    };
    *out = mr_alloc(1, sizeof **out);
    if (!*out) return mr_fail_memory(err);
    **out = (mr_executor){&TYPE, model, .n_stages = 1};
    return MR_OK;
}
