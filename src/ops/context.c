/* A device behind the public interface: its memory, copies and timing. */
#include <stdlib.h>

#include "ops/ops.h"

static mr_status read_config(mr_device_config *config, const mr_context_options *given,
                             mr_error *err)
{
    mr_context_options options;
    MR_TRY(mr_read_options(&options, sizeof options, given, err));
    if ((unsigned)options.attention > MR_ATTENTION_SPLIT)
        return mr_fail(err, MR_ERR_ARGUMENT, "there is no attention form %d", options.attention);
    if ((unsigned)options.tuning > MR_TUNING_FULL)
        return mr_fail(err, MR_ERR_ARGUMENT, "there is no tuning mode %d", options.tuning);
    if (options.threads < 0 || options.cuda_arch < 0)
        return mr_fail(err, MR_ERR_ARGUMENT, "threads and cuda_arch cannot be negative");
    *config = (mr_device_config){.name = options.device,
                                 .cache_dir = options.cache_dir,
                                 .threads = options.threads,
                                 .cuda_arch = options.cuda_arch,
                                 .attention = options.attention,
                                 .tuning = options.tuning};
    if (options.attention != MR_ATTENTION_SPLIT) return MR_OK;
    MR_TRY(mr_read_count(&config->attention_partition, options.attention_partition, 0,
                         "attention_partition", err));
    return mr_read_count(&config->attention_threshold, options.attention_threshold,
                         config->attention_partition + 1, "attention_threshold", err);
}

mr_status mr_context_create(mr_context **out, const mr_context_options *options, mr_error *err)
{
    *out = NULL;
    mr_device_config config;
    MR_TRY(read_config(&config, options, err));
    mr_context *context = mr_alloc(1, sizeof *context);
    if (!context) return mr_fail_memory(err);

    mr_status status = MR_OK;
    if (config.cache_dir) {
        config.cache_dir = context->cache_dir = mr_copy_string(config.cache_dir);
        if (!config.cache_dir) status = mr_fail_memory(err);
    }
    if (status == MR_OK) status = mr_device_open(&context->device, &config, err);
    if (status == MR_OK)
        *out = context;
    else
        mr_context_free(context);
    return status;
}

void mr_context_free(mr_context *context)
{
    if (!context) return;
    if (context->device) context->device->backend->close(context->device);
    mr_free(context->cache_dir);
    mr_free(context);
}

const char *mr_context_device(const mr_context *context)
{
    return context->device->name;
}

bool mr_context_is_gpu(const mr_context *context)
{
    return context->device->is_gpu;
}

static mr_status repeat_failure(const mr_context *context, mr_error *err)
{
    if (err && context->failure.status != MR_OK) *err = context->failure;
    return context->failure.status;
}

mr_status mr_context_check(const mr_context *context, mr_error *err)
{
    if (context->timing)
        return mr_fail(err, MR_ERR_ARGUMENT, "work that is being timed may only run operators");
    return repeat_failure(context, err);
}

mr_status mr_context_finish_preparing(mr_context *context, mr_error *err)
{
    mr_device *device = context->device;
    if (context->preparing) {
        mr_error why = {0};
        if (device->backend->finish_preparing(device, &why) != MR_OK) context->failure = why;
        context->preparing = false;
    }
    return repeat_failure(context, err);
}

mr_status mr_context_wait(mr_context *context, mr_error *err)
{
    MR_TRY(mr_context_check(context, err));
    MR_TRY(mr_context_finish_preparing(context, err));
    return context->device->backend->wait(context->device, err);
}

mr_status mr_context_use_stream(mr_context *context, void *stream, mr_error *err)
{
    mr_device *device = context->device;
    MR_TRY(mr_context_check(context, err));
    if (device->backend->use_stream) return device->backend->use_stream(device, stream, err);
    if (!stream) return MR_OK;
    return mr_fail(err, MR_ERR_UNSUPPORTED, "%s has no CUDA streams", device->name);
}

/* ---- Memory ---------------------------------------------------------------------------------- */

mr_status mr_read_count(int32_t *out, int32_t value, int32_t fallback, const char *name,
                        mr_error *err)
{
    enum { LARGEST = 1 << 24 };
    *out = value ? value : fallback;
    if (*out >= 1 && *out <= LARGEST) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT, "%s must be from 1 to %d, not %d", name, LARGEST, *out);
}

mr_status mr_dtype_type(mr_float_type *type, mr_dtype dtype, mr_error *err)
{
    static const mr_float_type TYPES[] = {MR_BF16, MR_F16, MR_F32, MR_E4M3};
    if ((unsigned)dtype >= MR_COUNT(TYPES))
        return mr_fail(err, MR_ERR_ARGUMENT, "there is no dtype %d", dtype);
    *type = TYPES[dtype];
    return MR_OK;
}

mr_status mr_context_allocate(void **out, mr_context *context, size_t size, mr_error *err)
{
    *out = NULL;
    MR_TRY(mr_context_check(context, err));
    return context->device->backend->allocate(out, context->device, MR_MAX(size, 1), err);
}

void mr_context_release(mr_context *context, void *memory)
{
    if (!memory) return;
    context->device->backend->wait(context->device, NULL);
    context->device->backend->release(context->device, memory);
}

static mr_status check_copy(mr_context *context, const void *to, const void *from, size_t size,
                            mr_error *err)
{
    if (size && (!to || !from))
        return mr_fail(err, MR_ERR_ARGUMENT, "cannot copy %zu bytes %s NULL", size,
                       to ? "from" : "to");
    return mr_context_check(context, err);
}

mr_status mr_context_copy_in(mr_context *context, void *to, const void *from, size_t size,
                             mr_error *err)
{
    MR_TRY(check_copy(context, to, from, size, err));
    return size ? context->device->backend->copy_in(context->device, to, from, size, err) : MR_OK;
}

mr_status mr_context_copy_out(mr_context *context, void *to, const void *from, size_t size,
                              mr_error *err)
{
    MR_TRY(check_copy(context, to, from, size, err));
    return size ? context->device->backend->copy_out(context->device, to, from, size, err) : MR_OK;
}

mr_status mr_context_fill_random(mr_context *context, void *to, mr_dtype dtype, size_t count,
                                 uint64_t seed, mr_error *err)
{
    mr_float_type type;
    MR_TRY(mr_context_check(context, err));
    MR_TRY(mr_dtype_type(&type, dtype, err));
    if (!count) return MR_OK;
    if (!to) return mr_fail(err, MR_ERR_ARGUMENT, "cannot fill NULL with %zu values", count);
    return context->device->backend->fill_random(context->device, to, type, count, seed, err);
}

/* ---- Timing ---------------------------------------------------------------------------------- */

typedef struct timed_work {
    mr_context *context;
    mr_status (*work)(void *user, mr_error *err);
    void *user;
    mr_graph *graph; /* NULL on a device that keeps none */
} timed_work;

static mr_status call_work(const timed_work *timed, mr_error *err)
{
    timed->context->timing = true;
    mr_status status = timed->work(timed->user, err);
    timed->context->timing = false;
    return status;
}

static mr_status record(timed_work *timed, mr_error *err)
{
    mr_device *device = timed->context->device;
    MR_TRY(device->backend->begin_capture(device, err));
    mr_status status = call_work(timed, err);
    mr_status ended =
        device->backend->end_capture(&timed->graph, device, status == MR_OK ? err : NULL);
    return status == MR_OK ? ended : status;
}

static mr_status time_once(double *seconds, const timed_work *timed, mr_error *err)
{
    mr_device *device = timed->context->device;
    const mr_backend *backend = device->backend;
    /* A graph replay before the timer starts keeps the device busy while the host launches the
     * timed one. */
    if (timed->graph) MR_TRY(backend->replay(device, timed->graph, err));
    MR_TRY(backend->start_timer(device, err));
    MR_TRY(timed->graph ? backend->replay(device, timed->graph, err) : call_work(timed, err));
    return backend->stop_timer(seconds, device, err);
}

static int compare_seconds(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

mr_status mr_context_time(double *seconds, mr_context *context,
                          mr_status (*work)(void *user, mr_error *err), void *user, int32_t repeats,
                          mr_error *err)
{
    *seconds = 0;
    if (!work) return mr_fail(err, MR_ERR_ARGUMENT, "there is no work to time");
    MR_TRY(mr_read_count(&repeats, repeats, 0, "repeats", err));
    MR_TRY(mr_context_wait(context, err));
    double *times = mr_alloc(repeats, sizeof *times);
    if (!times) return mr_fail_memory(err);

    const mr_backend *backend = context->device->backend;
    timed_work timed = {.context = context, .work = work, .user = user};
    mr_status status = call_work(&timed, err); /* to warm up */
    if (status == MR_OK && backend->begin_capture) status = record(&timed, err);
    for (int32_t i = 0; status == MR_OK && i < repeats; i++)
        status = time_once(&times[i], &timed, err);
    if (status == MR_OK) {
        qsort(times, repeats, sizeof *times, compare_seconds);
        *seconds = times[repeats / 2];
    }
    if (timed.graph) backend->free_graph(context->device, timed.graph);
    mr_free(times);
    return status;
}
