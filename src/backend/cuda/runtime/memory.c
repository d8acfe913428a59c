#include "backend/cuda/runtime/memory.h"

#include "backend/cuda/runtime/compiler.h"
#include "backend/host_memory.h"

mr_status mr_gpu_allocate(void **out, mr_device *device, size_t size, mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    CUdeviceptr address = 0;
    size = MR_ROUND_UP(MR_MAX(size, 1), 256);
    *out = NULL;
    MR_TRY(MR_CU(gpu, err, cuMemAlloc_v2, &address, size));
    gpu->held += size;
    *out = (void *)(uintptr_t)address;
    return MR_OK;
}

void mr_gpu_release(mr_device *device, void *memory)
{
    if (!memory) return;
    mr_gpu *gpu = mr_gpu_enter(device);
    mr_work_queue_wait(&gpu->uploads);
    gpu->driver.cuStreamSynchronize(gpu->stream);
    size_t size = 0;
    gpu->driver.cuMemGetAddressRange_v2(NULL, &size, mr_address(memory));
    gpu->held -= MR_MIN(size, gpu->held);
    gpu->driver.cuMemFree_v2(mr_address(memory));
}

mr_status mr_gpu_memory_use(size_t *available, size_t *held, mr_device *device, mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    size_t total;
    *held = gpu->held;
    MR_TRY(MR_CU(gpu, err, cuMemGetInfo_v2, available, &total));
    /* On an integrated GPU the driver counts the page cache as used, though it can be reclaimed. */
    if (gpu->card.integrated) *available = MR_MIN(mr_host_available_memory(), total);
    return MR_OK;
}

/* ---- Regions: reserved addresses, mapped as they are needed (CUDA VMM) ----------------------- */

/* Where a region's mappings end, since cuMemUnmap() takes ranges only as they were mapped. */
typedef struct mappings {
    size_t granularity;
    size_t *ends, count, capacity;
} mappings;

static CUmemAllocationProp allocation_properties(const mr_gpu *gpu)
{
    return (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu->card.handle}};
}

/* Without virtual memory management a region cannot grow in place, so it is allocated whole. */
static mr_status allocate_region(mr_region *region, mr_gpu *gpu, size_t size, mr_error *err)
{
    CUdeviceptr base;
    MR_TRY(MR_CU(gpu, err, cuMemAlloc_v2, &base, MR_MAX(size, 1)));
    *region = (mr_region){.base = (char *)(uintptr_t)base, .reserved = size, .mapped = size};
    return MR_OK;
}

mr_status mr_gpu_reserve_region(mr_region *region, mr_device *device, size_t size, mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    *region = (mr_region){0};
    if (!gpu->card.has_vmm) return allocate_region(region, gpu, size, err);
    CUmemAllocationProp properties = allocation_properties(gpu);
    size_t granularity;
    MR_TRY(MR_CU(gpu, err, cuMemGetAllocationGranularity, &granularity, &properties,
                 CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    mappings *mapped = mr_alloc(1, sizeof *mapped);
    if (!mapped) return mr_fail_memory(err);
    mapped->granularity = granularity;
    size = MR_ROUND_UP(MR_MAX(size, 1), granularity);
    CUdeviceptr base;
    mr_status status = MR_CU(gpu, err, cuMemAddressReserve, &base, size, 0, 0, 0);
    if (status == MR_OK)
        *region = (mr_region){(char *)(uintptr_t)base, size, 0, mapped};
    else
        mr_free(mapped);
    return status;
}

static mr_status map_memory(mr_gpu *gpu, CUdeviceptr at, size_t size, mr_error *err)
{
    CUmemAllocationProp properties = allocation_properties(gpu);
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle;
    MR_TRY(MR_CU(gpu, err, cuMemCreate, &handle, size, &properties, 0));
    mr_status status = MR_CU(gpu, err, cuMemMap, at, size, 0, handle, 0);
    gpu->driver.cuMemRelease(handle); /* the mapping keeps it alive */
    if (status != MR_OK) return status;
    status = MR_CU(gpu, err, cuMemSetAccess, at, size, &access, 1);
    if (status != MR_OK) gpu->driver.cuMemUnmap(at, size);
    return status;
}

mr_status mr_gpu_grow_region(mr_region *region, mr_device *device, size_t size, mr_error *err)
{
    if (size <= region->mapped) return MR_OK;
    if (size > region->reserved) return mr_fail(err, MR_ERR_MEMORY, "the cache is at its limit");
    mappings *mapped = region->private_state;
    if (!mr_reserve(&mapped->ends, &mapped->capacity, mapped->count + 1))
        return mr_fail_memory(err);
    size = MR_ROUND_UP(size, mapped->granularity);
    MR_TRY(map_memory(mr_gpu_enter(device), mr_address(region->base + region->mapped),
                      size - region->mapped, err));
    region->mapped = mapped->ends[mapped->count++] = size;
    return MR_OK;
}

static void unmap_region(const mr_region *region, mr_gpu *gpu)
{
    mappings *mapped = region->private_state;
    for (size_t i = 0, start = 0; i < mapped->count; start = mapped->ends[i++])
        gpu->driver.cuMemUnmap(mr_address(region->base + start), mapped->ends[i] - start);
    gpu->driver.cuMemAddressFree(mr_address(region->base), region->reserved);
    mr_free(mapped->ends);
    mr_free(mapped);
}

void mr_gpu_release_region(mr_region *region, mr_device *device)
{
    if (!region->base) return;
    mr_gpu *gpu = mr_gpu_enter(device);
    gpu->driver.cuStreamSynchronize(gpu->stream);
    if (gpu->card.has_vmm)
        unmap_region(region, gpu);
    else
        gpu->driver.cuMemFree_v2(mr_address(region->base));
    *region = (mr_region){0};
}

/* ---- Copies ---------------------------------------------------------------------------------- */

mr_status mr_staging_acquire(mr_gpu *gpu, mr_staging *staging, mr_error *err)
{
    if (!staging->sent)
        MR_TRY(MR_CU(gpu, err, cuEventCreate, &staging->sent, CU_EVENT_DISABLE_TIMING));
    if (!staging->bytes)
        return MR_CU(gpu, err, cuMemHostAlloc, &staging->bytes, MR_STAGING_BYTES, 0);
    return MR_CU(gpu, err, cuEventSynchronize, staging->sent);
}

void mr_staging_release(mr_gpu *gpu, mr_staging *staging)
{
    if (staging->sent) gpu->driver.cuEventDestroy_v2(staging->sent);
    if (staging->bytes) gpu->driver.cuMemFreeHost(staging->bytes);
    *staging = (mr_staging){0};
}

static mr_status copy_staged(mr_gpu *gpu, void *to, const void *from, size_t size, mr_error *err)
{
    enum { KERNEL_BYTES = 64 << 10 }; /* above this size cuMemcpy is faster than copy_words */
    mr_staging *staging = &gpu->step_staging[gpu->next_step_staging];
    gpu->next_step_staging = (gpu->next_step_staging + 1) % (int)MR_COUNT(gpu->step_staging);
    MR_TRY(mr_staging_acquire(gpu, staging, err));
    memcpy(staging->bytes, from, size);

    gpu->pdl_next = false;
    if (size <= KERNEL_BYTES && (size | mr_address(to)) % 4 == 0 &&
        mr_kernel_ready(gpu->copy_words)) {
        mr_memory_arguments arguments = {.to = to, .from = staging->bytes, .count = size / 4};
        MR_TRY(mr_launch(gpu, gpu->copy_words, (mr_grid){MR_DIVIDE_UP(size / 4, 256), 1, 1},
                         &arguments, err));
    } else {
        MR_TRY(MR_CU(gpu, err, cuMemcpyHtoDAsync_v2, mr_address(to), staging->bytes, size,
                     gpu->stream));
    }
    gpu->pdl_next = false; /* kernels read the step's metadata before their PDL wait */
    return MR_CU(gpu, err, cuEventRecord, staging->sent, gpu->stream);
}

mr_status mr_gpu_copy_in(mr_device *device, void *to, const void *from, size_t size, mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    for (size_t done = 0; done < size; done += MR_STAGING_BYTES)
        MR_TRY(copy_staged(gpu, (char *)to + done, (const char *)from + done,
                           MR_MIN(size - done, MR_STAGING_BYTES), err));
    return MR_OK;
}

mr_status mr_gpu_copy_out(mr_device *device, void *to, const void *from, size_t size, mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    if (size)
        MR_TRY(MR_CU(gpu, err, cuMemcpyDtoHAsync_v2, to, mr_address(from), size, gpu->stream));
    return MR_CU(gpu, err, cuStreamSynchronize, gpu->stream);
}

mr_status mr_gpu_clear(mr_gpu *gpu, void *memory, size_t size, mr_error *err)
{
    gpu->pdl_next = false;
    return MR_CU(gpu, err, cuMemsetD8Async, mr_address(memory), 0, size, gpu->stream);
}

mr_status mr_gpu_fill(mr_gpu *gpu, void *to, int type, size_t count, float scale, uint64_t seed,
                      mr_error *err)
{
    if (!mr_kernel_ready(gpu->fill_random)) MR_TRY(mr_compiler_finish(gpu, err));
    mr_memory_arguments arguments = {
        .to = to, .count = count, .seed = mr_mix(seed), .type = type, .scale = scale};
    /* No PDL on either side: fill_random has no PDL wait, and the next kernel may read what it
     * writes, such as weights, before its own. */
    gpu->pdl_next = false;
    MR_TRY(mr_launch(gpu, gpu->fill_random, (mr_grid){8 * gpu->card.n_sms, 1, 1}, &arguments, err));
    gpu->pdl_next = false;
    return MR_OK;
}

mr_status mr_gpu_constant(void *out, mr_gpu *gpu, const void *from, size_t size, mr_error *err)
{
    void *copy = NULL;
    if (from) MR_TRY(mr_gpu_allocate(&copy, &gpu->device, size, err));
    memcpy(out, &copy, sizeof copy);
    return from ? mr_gpu_copy_in(&gpu->device, copy, from, size, err) : MR_OK;
}

mr_status mr_gpu_norm(mr_rmsnorm_arguments *out, mr_gpu *gpu, const mr_rmsnorm *norm, size_t width,
                      mr_error *err)
{
    out->epsilon = norm->epsilon;
    return mr_gpu_constant(&out->weight, gpu, norm->weight, width * sizeof(float), err);
}

/* ---- Scratch --------------------------------------------------------------------------------- */

void mr_scratch_want(mr_gpu *gpu, mr_scratch which, size_t size)
{
    gpu->scratch[which].wanted = MR_MAX(gpu->scratch[which].wanted, size);
}

mr_status mr_scratch_allocate(mr_gpu *gpu, mr_error *err)
{
    for (int i = 0; i < MR_SCRATCH_COUNT; i++) {
        size_t wanted = gpu->scratch[i].wanted;
        gpu->scratch[i].wanted = 0;
        if (wanted <= gpu->scratch[i].size) continue;
        if (!mr_reserve(&gpu->outgrown, &gpu->outgrown_capacity, gpu->n_outgrown + 1))
            return mr_fail_memory(err);
        void *memory;
        MR_TRY(mr_gpu_allocate(&memory, &gpu->device, wanted, err));
        if (gpu->n_graphs)
            gpu->outgrown[gpu->n_outgrown++] = gpu->scratch[i].memory;
        else
            mr_gpu_release(&gpu->device, gpu->scratch[i].memory);
        gpu->scratch[i].memory = memory;
        gpu->scratch[i].size = wanted;
        if (i == MR_SCRATCH_COUNTERS) MR_TRY(mr_gpu_clear(gpu, memory, wanted, err));
    }
    return MR_OK;
}

void mr_scratch_release(mr_gpu *gpu)
{
    for (int i = 0; i < MR_SCRATCH_COUNT; i++) mr_gpu_release(&gpu->device, gpu->scratch[i].memory);
    for (size_t i = 0; i < gpu->n_outgrown; i++) mr_gpu_release(&gpu->device, gpu->outgrown[i]);
    mr_free(gpu->outgrown);
}
