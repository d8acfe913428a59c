/* The CUDA back end's entry points: it opens a GPU and fills in the mr_backend table. */
#include <stdio.h>

#include "backend/cuda/collectives/communicators.h"
#include "backend/cuda/collectives/symmetric.h"
#include "backend/cuda/gemm/blas.h"
#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/runtime/timing.h"
#include "backend/cuda/runtime/upload.h"
#include "backend/cuda/sampling/sampler.h"
#include "backend/cuda/tuning/tuner.h"
#include "base/threads.h"

static mr_status wait_for_stream(mr_device *device, mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    return MR_CU(gpu, err, cuStreamSynchronize, gpu->stream);
}

static void close_device(mr_device *device)
{
    mr_gpu *gpu = (mr_gpu *)device;
    mr_work_queue_wait(&gpu->compiles);
    if (gpu->context) {
        wait_for_stream(device, NULL);
        mr_upload_finish(gpu, NULL);
        mr_communicators_close(gpu);
        mr_scratch_release(gpu);
        mr_blas_close(gpu);
        for (size_t i = 0; i < MR_COUNT(gpu->step_staging); i++)
            mr_staging_release(gpu, &gpu->step_staging[i]);
        for (size_t i = 0; i < MR_COUNT(gpu->timer); i++)
            if (gpu->timer[i]) gpu->driver.cuEventDestroy_v2(gpu->timer[i]);
        if (gpu->own_stream) gpu->driver.cuStreamDestroy_v2(gpu->own_stream);
        mr_compiler_close(gpu);
        gpu->driver.cuDevicePrimaryCtxRelease_v2(gpu->card.handle);
    }
    mr_work_queue_release(&gpu->compiles);
    mr_work_queue_release(&gpu->uploads);
    json_decref(gpu->profile);
    mr_free(gpu->cache_dir);
    mr_free(gpu);
}

static mr_status upload(mr_device *device, void *to, const mr_span *from, mr_error *err)
{
    mr_transfer transfer = {to, from->size, 1, .span = *from};
    return mr_upload_start(mr_gpu_enter(device), &transfer, err);
}

static mr_status fill_random(mr_device *device, void *to, mr_float_type type, size_t count,
                             uint64_t seed, mr_error *err)
{
    return mr_gpu_fill(mr_gpu_enter(device), to, type, count, 1, seed, err);
}

static void free_prepared(mr_device *device, mr_prepared *prepared)
{
    if (!prepared) return;
    if (prepared->release) prepared->release(mr_gpu_enter(device), prepared);
    mr_free(prepared);
}

static const struct {
    mr_gpu_preparer *prepare;
    mr_gpu_checker *check; /* NULL if every operator of the kind is supported */
} OPERATORS[] = {
    [MR_OP_EMBED] = {mr_gpu_prepare_embed, NULL},
    [MR_OP_LINEAR] = {mr_gpu_prepare_linear, mr_gpu_check_linear},
    [MR_OP_ATTENTION] = {mr_gpu_prepare_attention, mr_gpu_check_attention},
    [MR_OP_ROWS] = {mr_gpu_prepare_rows, NULL},
    [MR_OP_MERGE] = {mr_gpu_prepare_merge, mr_gpu_check_merge},
    [MR_OP_MOE] = {mr_gpu_prepare_moe, mr_gpu_check_moe},
    [MR_OP_DELTA] = {mr_gpu_prepare_delta, mr_gpu_check_delta},
    [MR_OP_LATENT_ATTENTION] = {mr_gpu_prepare_latent_attention, mr_gpu_check_latent_attention},
    [MR_OP_MAMBA] = {mr_gpu_prepare_mamba, mr_gpu_check_mamba},
    [MR_OP_SHORT_CONVOLUTION] = {mr_gpu_prepare_short_convolution, mr_gpu_check_short_convolution},
    [MR_OP_HYPER_CONNECTION] = {mr_gpu_prepare_hyper_connection, mr_gpu_check_hyper_connection},
    [MR_OP_INDEXER] = {mr_gpu_prepare_indexer, mr_gpu_check_indexer},
    [MR_OP_NGRAM_EMBED] = {mr_gpu_prepare_ngram_embed, mr_gpu_check_ngram_embed},
    [MR_OP_NGRAM_GATE] = {mr_gpu_prepare_ngram_gate, mr_gpu_check_ngram_gate},
    [MR_OP_CONCAT] = {mr_gpu_prepare_concat, NULL},
    [MR_OP_SHIFT] = {mr_gpu_prepare_shift, NULL},
    [MR_OP_SAMPLE] = {mr_gpu_prepare_sample, NULL},
    [MR_OP_SCATTER] = {mr_gpu_prepare_scatter, NULL},
    [MR_OP_CENTROID_HEAD] = {mr_gpu_prepare_centroid_head, mr_gpu_check_centroid_head},
    [MR_OP_CONVOLUTION] = {mr_gpu_prepare_convolution, NULL},
    [MR_OP_SELECTOR] = {mr_gpu_prepare_selector, mr_gpu_check_selector},
    [MR_OP_COLLECTIVE] = {mr_gpu_prepare_collective, NULL},
};

mr_status mr_cuda_check_op(const mr_op *op, mr_error *err)
{
    if (op->kind >= MR_COUNT(OPERATORS))
        return mr_fail(err, MR_ERR_UNSUPPORTED, "the GPU has no %s operator; use --device cpu",
                       op->name);
    if (op->activation_type != MR_BF16 && op->activation_type != MR_F16)
        return mr_fail(err, MR_ERR_UNSUPPORTED, "the GPU computes in bf16 or f16, not in %s",
                       mr_float_name(op->activation_type));
    return OPERATORS[op->kind].check ? OPERATORS[op->kind].check(op, err) : MR_OK;
}

static mr_status prepare(mr_prepared **out, mr_device *device, const mr_op *op,
                         const mr_limits *limits, mr_error *err)
{
    *out = NULL;
    MR_TRY(mr_cuda_check_op(op, err));
    mr_status status = OPERATORS[op->kind].prepare(out, mr_gpu_enter(device), op, limits, err);
    if (status != MR_OK) {
        free_prepared(device, *out);
        *out = NULL;
    }
    return status;
}

/* Waits for the compiles, and replaces the optional kernels that have failed. A replacement may
 * fail in its turn, but each round rules a kernel out for good, so the loop ends. */
static mr_status finish_with_fallbacks(mr_gpu *gpu, mr_error *err)
{
    static mr_gpu_fallback *const FALLBACKS[] = {mr_gpu_fall_back_linear,
                                                 mr_gpu_fall_back_attention, mr_gpu_fall_back_moe};
    for (bool changed = true; changed;) {
        changed = false;
        MR_TRY(mr_gpu_finish_pending(gpu, err));
        for (size_t i = 0; i < MR_COUNT(FALLBACKS) && !changed; i++)
            MR_TRY(FALLBACKS[i](&changed, gpu, err));
    }
    return MR_OK;
}

static mr_status finish_preparing(mr_device *device, mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    MR_TRY(finish_with_fallbacks(gpu, err));
    MR_TRY(mr_matrices_fill(gpu, err));
    MR_TRY(wait_for_stream(device, err));
    /* The tuner captures CUDA graphs, which a caller's stream may not allow, so it runs on our own
     * stream. Its work is complete before this function returns. */
    CUstream stream = gpu->stream;
    gpu->stream = gpu->own_stream;
    mr_status status = mr_tune(gpu, err);
    if (status == MR_OK) status = wait_for_stream(device, err);
    gpu->stream = stream;
    return status;
}

static mr_status run(mr_device *device, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    return prepared->run(mr_gpu_enter(device), prepared, operands, batch, err);
}

static void mark_profiler(mr_device *device, bool collect)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    (collect ? gpu->driver.cuProfilerStart : gpu->driver.cuProfilerStop)();
}

static mr_status use_stream(mr_device *device, void *stream, mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    if (!stream) stream = gpu->own_stream;
    /* Work on two streams at once would share the scratch buffers. */
    if (stream != gpu->stream) MR_TRY(wait_for_stream(device, err));
    gpu->stream = stream;
    gpu->pdl_next = false;
    return MR_OK;
}

static const mr_backend BACKEND = {
    .close = close_device,
    .allocate = mr_gpu_allocate,
    .release = mr_gpu_release_any,
    .reserve_region = mr_gpu_reserve_region,
    .grow_region = mr_gpu_grow_region,
    .release_region = mr_gpu_release_region,
    .memory_use = mr_gpu_memory_use,
    .copy_in = mr_gpu_copy_in,
    .copy_out = mr_gpu_copy_out,
    .upload = upload,
    .fill_random = fill_random,
    .prepare = prepare,
    .finish_preparing = finish_preparing,
    .run = run,
    .free_prepared = free_prepared,
    .prepare_sampler = mr_gpu_prepare_sampler,
    .sample = mr_gpu_sample,
    .collect = mr_gpu_collect,
    .free_sampler = mr_gpu_free_sampler,
    .post_drafts = mr_gpu_post_drafts,
    .collect_drafts = mr_gpu_collect_drafts,
    .advance_positions = mr_gpu_advance_positions,
    .connect = mr_gpu_connect,
    .broadcast = mr_gpu_broadcast,
    .check_connections = mr_gpu_check_connections,
    .allocate_symmetric = mr_gpu_allocate_symmetric,
    .register_symmetric = mr_gpu_register_symmetric,
    .begin_capture = mr_gpu_begin_capture,
    .end_capture = mr_gpu_end_capture,
    .replay = mr_gpu_replay,
    .free_graph = mr_gpu_free_graph,
    .wait = wait_for_stream,
    .start_timer = mr_gpu_start_timer,
    .stop_timer = mr_gpu_stop_timer,
    .measure_bandwidth = mr_gpu_measure_bandwidth,
    .mark_profiler = mark_profiler,
    .use_stream = use_stream,
};

/* Checks that there are a driver, a supported GPU and an NVRTC that can compile for it. Creates no
 * context, and nothing else that needs releasing. */
static mr_status examine_card(mr_gpu *gpu, int ordinal, mr_error *err)
{
    MR_TRY(mr_driver_open(&gpu->driver, err));
    MR_TRY(mr_card_query(&gpu->card, &gpu->driver, ordinal, err));
    return mr_compiler_open(gpu, err);
}

static mr_status open_card(mr_gpu *gpu, int ordinal, mr_error *err)
{
    MR_TRY(examine_card(gpu, ordinal, err));
    snprintf(gpu->device.name, sizeof gpu->device.name, "%s", gpu->card.name);
    gpu->device.total_memory = gpu->card.memory;
    gpu->device.has_own_memory = !gpu->card.integrated;

    MR_TRY(MR_CU(gpu, err, cuDevicePrimaryCtxRetain, &gpu->context, gpu->card.handle));
    mr_gpu_enter(&gpu->device);
    MR_TRY(MR_CU(gpu, err, cuStreamCreate, &gpu->own_stream, CU_STREAM_NON_BLOCKING));
    gpu->stream = gpu->own_stream;
    for (size_t i = 0; i < MR_COUNT(gpu->timer); i++)
        MR_TRY(MR_CU(gpu, err, cuEventCreate, &gpu->timer[i], 0));
    MR_TRY(mr_kernel_request(&gpu->copy_words, gpu, "copy_words", &(mr_buffer){0}, 8, 0, err));
    return mr_kernel_request(&gpu->fill_random, gpu, "fill_random", &(mr_buffer){0}, 8, 0, err);
}

mr_status mr_cuda_open(mr_device **out, int ordinal, const mr_device_config *config, mr_error *err)
{
    *out = NULL;
    mr_gpu *gpu = mr_alloc(1, sizeof *gpu);
    if (!gpu) return mr_fail_memory(err);
    gpu->device = (mr_device){.backend = &BACKEND, .is_gpu = true};
    gpu->config = *config;
    gpu->config.name = gpu->config.cache_dir = NULL;
    gpu->cache_dir = mr_gpu_cache_dir(config);
    mr_work_queue_init(&gpu->compiles, MR_MIN(mr_core_count(), MR_MAX_LOADER_THREADS), 0);
    mr_work_queue_init(&gpu->uploads, MR_MIN(MR_MAX(2, mr_core_count() - 2), MR_MAX_LOADER_THREADS),
                       0);

    mr_status status = open_card(gpu, ordinal, err);
    if (status == MR_OK)
        *out = &gpu->device;
    else
        close_device(&gpu->device);
    return status;
}

/* Finds the first usable GPU, and opens it unless `out` is NULL. If none is usable, the error is
 * that of GPU 0. */
static mr_status try_cards(mr_device **out, int *ordinal, const mr_device_config *config,
                           mr_error *err)
{
    mr_gpu gpu = {.config = *config};
    mr_status first = MR_OK;
    MR_TRY(mr_driver_open(&gpu.driver, err));
    for (*ordinal = 0; *ordinal < gpu.driver.n_devices; ++*ordinal) {
        mr_error *why = first == MR_OK ? err : NULL;
        mr_status status =
            out ? mr_cuda_open(out, *ordinal, config, why) : examine_card(&gpu, *ordinal, why);
        if (status == MR_OK) return MR_OK;
        if (first == MR_OK) first = status;
    }
    return first;
}

mr_status mr_cuda_find(int *ordinal, const mr_device_config *config, mr_error *err)
{
    return try_cards(NULL, ordinal, config, err);
}

mr_status mr_cuda_open_any(mr_device **out, const mr_device_config *config, mr_error *err)
{
    return try_cards(out, &(int){0}, config, err);
}

mr_status mr_cuda_count(int *count, mr_error *err)
{
    mr_driver driver = {0};
    MR_TRY(mr_driver_open(&driver, err));
    *count = driver.n_devices;
    return MR_OK;
}
