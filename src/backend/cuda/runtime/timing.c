#include "backend/cuda/runtime/timing.h"

#include "backend/cuda/runtime/compiler.h"
#include "backend/cuda/runtime/memory.h"

mr_status mr_gpu_begin_capture(mr_device *device, mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    gpu->pdl_next = false;
    MR_TRY(MR_CU(gpu, err, cuStreamBeginCapture_v2, gpu->stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    gpu->capturing = true;
    return MR_OK;
}

mr_status mr_gpu_end_capture(mr_graph **out, mr_device *device, mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    CUgraph graph;
    CUgraphExec ready;
    *out = NULL;
    gpu->pdl_next = gpu->capturing = false;
    MR_TRY(MR_CU(gpu, err, cuStreamEndCapture, gpu->stream, &graph));
    mr_status status = MR_CU(gpu, err, cuGraphInstantiateWithFlags, &ready, graph, 0);
    gpu->driver.cuGraphDestroy(graph);
    if (status != MR_OK) return status;
    gpu->driver.cuGraphUpload(ready, gpu->stream); /* otherwise the first replay pays for it */
    gpu->n_graphs++;
    *out = ready;
    return MR_OK;
}

mr_status mr_gpu_replay(mr_device *device, mr_graph *graph, mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    gpu->pdl_next = false;
    return MR_CU(gpu, err, cuGraphLaunch, graph, gpu->stream);
}

void mr_gpu_free_graph(mr_device *device, mr_graph *graph)
{
    if (!graph) return;
    mr_gpu *gpu = mr_gpu_enter(device);
    gpu->driver.cuGraphExecDestroy(graph);
    gpu->n_graphs--;
}

mr_status mr_gpu_start_timer(mr_device *device, mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    return MR_CU(gpu, err, cuEventRecord, gpu->timer[0], gpu->stream);
}

mr_status mr_gpu_stop_timer(double *seconds, mr_device *device, mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    float milliseconds;
    MR_TRY(MR_CU(gpu, err, cuEventRecord, gpu->timer[1], gpu->stream));
    MR_TRY(MR_CU(gpu, err, cuEventSynchronize, gpu->timer[1]));
    MR_TRY(MR_CU(gpu, err, cuEventElapsedTime, &milliseconds, gpu->timer[0], gpu->timer[1]));
    *seconds = milliseconds / 1e3;
    return MR_OK;
}

static mr_status time_replays(double *seconds, mr_device *device, mr_graph *graph, mr_error *err)
{
    enum { TRIES = 3 };
    *seconds = INFINITY;
    for (int i = 0; i < TRIES; i++) {
        double taken;
        /* An untimed replay keeps the GPU busy, which hides the launch of the timed one. */
        MR_TRY(mr_gpu_replay(device, graph, err));
        MR_TRY(mr_gpu_start_timer(device, err));
        MR_TRY(mr_gpu_replay(device, graph, err));
        MR_TRY(mr_gpu_stop_timer(&taken, device, err));
        *seconds = MR_MIN(*seconds, taken);
    }
    return MR_OK;
}

mr_status mr_gpu_time(double *seconds, mr_gpu *gpu,
                      mr_status (*enqueue)(mr_gpu *, void *, mr_error *), void *context,
                      mr_error *err)
{
    mr_graph *graph;
    MR_TRY(mr_gpu_begin_capture(&gpu->device, err));
    mr_status status = enqueue(gpu, context, err);
    mr_status ended = mr_gpu_end_capture(&graph, &gpu->device, status == MR_OK ? err : NULL);
    if (status == MR_OK) status = ended;
    if (status == MR_OK) status = time_replays(seconds, &gpu->device, graph, err);
    mr_gpu_free_graph(&gpu->device, graph);
    return status;
}

enum { READ_BLOCK_BYTES = 64 << 10 };

typedef struct read_context {
    mr_kernel *kernel;
    void *memory;
    size_t size;
} read_context;

static mr_status read_all(mr_gpu *gpu, void *context, mr_error *err)
{
    const read_context *r = context;
    mr_memory_arguments arguments = {.to = r->memory, .from = r->memory, .seed = 1};
    return mr_launch(gpu, r->kernel, (mr_grid){r->size / READ_BLOCK_BYTES, 1, 1}, &arguments, err);
}

mr_status mr_gpu_measure_bandwidth(double *bytes_per_second, mr_device *device, mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    read_context r;
    size_t available, held;
    MR_TRY(mr_kernel_request(&r.kernel, gpu, "read_all", &(mr_buffer){0}, 16, 0, err));
    MR_TRY(mr_gpu_finish_pending(gpu, err));
    MR_TRY(mr_gpu_memory_use(&available, &held, device, err));
    r.size = MR_ROUND_UP(MR_MIN(available / 2 + 1, (size_t)8 << 30), READ_BLOCK_BYTES);
    MR_TRY(mr_gpu_allocate(&r.memory, device, r.size, err));

    double seconds = 0;
    mr_status status = mr_gpu_fill(gpu, r.memory, MR_F32, r.size / sizeof(float), 1, 0, err);
    if (status == MR_OK) status = mr_gpu_time(&seconds, gpu, read_all, &r, err);
    if (status == MR_OK) *bytes_per_second = (double)r.size / seconds;
    mr_gpu_release(device, r.memory);
    return status;
}
