/* A CUDA driver that runs nothing, so that the back end's host code and its compiles can be tested
 * without a GPU. Device memory is host memory, and a launch only checks its configuration.
 * Built as libcuda.so.1, it also stands in for libcublasLt.so.13. Besides the log of mock.h, it
 * takes
 *
 *   MOCK_CUDA_ARCH   the card, as 90
 *   MOCK_CUDA_12     if set, the driver is for CUDA 12.8 and not 13.0
 *   MOCK_CUDA_FAULT  a path: while a file is there, launches fail as after an illegal access */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend/cuda/api.h"
#include "mock.h"

#pragma GCC visibility push(default)
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define DECLARE(type, name, parameters) type name parameters;
MR_DRIVER_FUNCTIONS(DECLARE)
MR_CUBLASLT_FUNCTIONS(DECLARE)

enum { INVALID_VALUE = 1, ILLEGAL_ADDRESS = 700, HEADER = 4096 };

static int arch(void)
{
    const char *name = getenv("MOCK_CUDA_ARCH");
    return name ? (int)strtol(name, NULL, 10) : 90;
}

static int shared_bytes(void)
{
    return (arch() == 80 ? 163 : arch() == 90 || arch() == 100 ? 227 : 99) << 10;
}

static CUresult fault(void)
{
    const char *path = getenv("MOCK_CUDA_FAULT");
    return path && access(path, F_OK) == 0 ? ILLEGAL_ADDRESS : 0;
}

/* Handles are allocated, so that a leak checker sees one that is never destroyed. */
static CUresult create(void **handle)
{
    *handle = calloc(1, 1);
    return 0;
}

static CUresult destroy(void *handle)
{
    free(handle);
    return 0;
}

/* One for each hold on the context. */
static void *retained[256];
static _Atomic int n_retained;

static void *pointer(CUdeviceptr address)
{
    return (void *)(uintptr_t)address;
}

static CUdeviceptr map(size_t size)
{
    return (uintptr_t)mmap(NULL, size, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    MAY_FAIL;
    *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR   ? arch() / 10
             : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? arch() % 10
             : attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT     ? 132
                                                                         : shared_bytes();
    return 0;
}

/* Lies before each allocation. The leak checker does not follow mappings, but misses the handle. */
typedef struct header {
    size_t size;
    void *handle;
} header;

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size)
{
    MAY_FAIL;
    header *before = pointer(map(size + HEADER));
    before->size = size;
    *address = (uintptr_t)before + HEADER;
    return create(&before->handle);
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
    MAY_FAIL;
    *size = ((header *)pointer(address - HEADER))->size;
    return 0;
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
    header *before = pointer(address - HEADER);
    destroy(before->handle);
    return munmap(before, before->size + HEADER);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    MAY_FAIL;
    if (strncmp(image, MOCK_IMAGE_START, strlen(MOCK_IMAGE_START)) == 0 &&
        !strstr(image, MOCK_IMAGE_END))
        return INVALID_VALUE;
    return memcmp(image, "\177ELF", 4) == 0 || memcmp(image, "//", 2) == 0 ? create(module)
                                                                           : INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters,
                          void **extra)
{
    MAY_FAIL;
    int valid = c->gridDimX && c->gridDimY && c->gridDimZ && c->gridDimY < 65536 &&
                c->gridDimZ < 65536 && c->blockDimX <= 1024 &&
                (int)c->sharedMemBytes <= shared_bytes() && (!c->numAttrs || arch() >= 90);
    return valid ? fault() : INVALID_VALUE;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *tensor, CUtensorMapDataType type, uint32_t rank,
                                void *base, const uint64_t *sizes, const uint64_t *strides,
                                const uint32_t *box, const uint32_t *steps, CUtensorMapInterleave i,
                                CUtensorMapSwizzle s, CUtensorMapL2promotion p,
                                CUtensorMapFloatOOBfill f)
{
    MAY_FAIL;
    int valid = arch() >= 90 && (uintptr_t)tensor % 64 == 0 &&
                ((uintptr_t)base | strides[0]) % 16 == 0 && sizes[1] && box[1] && box[1] <= 256;
    return valid ? 0 : INVALID_VALUE;
}

/* Times drift down and jump back, so that some of the tuner's candidates win and some lose. */
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent stop)
{
    MAY_FAIL;
    static int count;
    mock_log("measure");
    *milliseconds = 2 - (float)(count++ % 61) / 61;
    return 0;
}

/* clang-format off */
CUresult cuInit(unsigned flags) { MAY_FAIL; return 0; }
CUresult cuDriverGetVersion(int *version) { MAY_FAIL; *version = getenv("MOCK_CUDA_12") ? 12080 : 13000; return 0; }
CUresult cuGetErrorString(CUresult result, const char **text) { *text = "refused by the mock"; return 0; }
CUresult cuDeviceGetCount(int *count) { MAY_FAIL; *count = 1; return 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { MAY_FAIL; *device = ordinal; return 0; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { MAY_FAIL; snprintf(name, size, "Mock"); return 0; }
CUresult cuDeviceTotalMem_v2(size_t *size, CUdevice device) { MAY_FAIL; *size = (size_t)40 << 30; return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { MAY_FAIL; *context = "context"; return create(&retained[n_retained++]); }
CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) { return destroy(retained[--n_retained]); }
CUresult cuCtxSetCurrent(CUcontext context) { MAY_FAIL; return 0; }
CUresult cuMemGetInfo_v2(size_t *available, size_t *total) { MAY_FAIL; *available = *total = (size_t)40 << 30; return 0; }
CUresult cuMemHostAlloc(void **memory, size_t size, unsigned flags) { MAY_FAIL; *memory = calloc(1, size); return 0; }
CUresult cuMemFreeHost(void *memory) { return destroy(memory); }
CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *p, CUmemAllocationGranularity_flags f) { MAY_FAIL; *size = 2 << 20; return 0; }
CUresult cuMemAddressReserve(CUdeviceptr *base, size_t size, size_t alignment, CUdeviceptr hint, unsigned long long f) { return cuMemAlloc_v2(base, size); }
CUresult cuMemAddressFree(CUdeviceptr base, size_t size) { return cuMemFree_v2(base); }
CUresult cuMemCreate(CUmemGenericAllocationHandle *slab, size_t size, const CUmemAllocationProp *p, unsigned long long f) { MAY_FAIL; return create((void **)slab); }
CUresult cuMemRelease(CUmemGenericAllocationHandle slab) { return destroy(pointer(slab)); }
CUresult cuMemMap(CUdeviceptr at, size_t size, size_t offset, CUmemGenericAllocationHandle slab, unsigned long long f) { MAY_FAIL; return (size | offset) % (2 << 20) ? INVALID_VALUE : 0; }
CUresult cuMemUnmap(CUdeviceptr at, size_t size) { return 0; }
CUresult cuMemSetAccess(CUdeviceptr at, size_t size, const CUmemAccessDesc *access, size_t count) { MAY_FAIL; return 0; }
CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream s) { MAY_FAIL; memcpy(pointer(to), from, size); return 0; }
CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream s) { MAY_FAIL; memcpy(to, pointer(from), size); return 0; }
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t size, CUstream s) { MAY_FAIL; memset(pointer(to), byte, size); return 0; }
CUresult cuStreamCreate(CUstream *stream, unsigned flags) { MAY_FAIL; return create(stream); }
CUresult cuStreamDestroy_v2(CUstream stream) { return destroy(stream); }
CUresult cuStreamSynchronize(CUstream stream) { MAY_FAIL; return 0; }
CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) { MAY_FAIL; return 0; }
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) { MAY_FAIL; return create(graph); }
CUresult cuGraphInstantiateWithFlags(CUgraphExec *ready, CUgraph graph, unsigned long long f) { MAY_FAIL; return create(ready); }
CUresult cuGraphUpload(CUgraphExec ready, CUstream stream) { MAY_FAIL; return 0; }
CUresult cuGraphLaunch(CUgraphExec ready, CUstream stream) { MAY_FAIL; return fault(); }
CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec ready) { return destroy(ready); }
CUresult cuEventCreate(CUevent *event, unsigned flags) { MAY_FAIL; return create(event); }
CUresult cuEventDestroy_v2(CUevent event) { return destroy(event); }
CUresult cuEventRecord(CUevent event, CUstream stream) { MAY_FAIL; return 0; }
CUresult cuEventSynchronize(CUevent event) { MAY_FAIL; return 0; }
CUresult cuModuleUnload(CUmodule module) { return destroy(module); }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) { MAY_FAIL; *function = module; return 0; }
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) { MAY_FAIL; return value <= shared_bytes() ? 0 : INVALID_VALUE; }
CUresult cuProfilerStart(void) { MAY_FAIL; mock_log("collect"); return 0; }
CUresult cuProfilerStop(void) { MAY_FAIL; mock_log("stop-collecting"); return 0; }

size_t cublasLtGetVersion(void) { return 130000; }
const char *cublasLtGetStatusString(cublasStatus_t status) { return "refused by the mock"; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) { MAY_FAIL; return create(handle); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy(handle); }
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *d, cublasComputeType_t compute, cudaDataType_t scale) { MAY_FAIL; return create(d); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t d) { return destroy(d); }
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t d, cublasLtMatmulDescAttributes_t a, const void *value, size_t size) { MAY_FAIL; return 0; }
cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType_t type, uint64_t rows, uint64_t columns, int64_t pitch) { MAY_FAIL; return pitch < (int64_t)rows ? INVALID_VALUE : create(layout); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy(layout); }
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *p) { MAY_FAIL; return create(p); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t p) { return destroy(p); }
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t p, cublasLtMatmulPreferenceAttributes_t a, const void *value, size_t size) { MAY_FAIL; return 0; }
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t d, cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t out, cublasLtMatmulPreference_t p, int wanted, cublasLtMatmulHeuristicResult_t *results, int *count) { MAY_FAIL; *count = 1; return 0; }
cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t d, const void *alpha, const void *a, cublasLtMatrixLayout_t al, const void *b, cublasLtMatrixLayout_t bl, const void *beta, const void *c, cublasLtMatrixLayout_t cl, void *out, cublasLtMatrixLayout_t ol, const cublasLtMatmulAlgo_t *algo, void *workspace, size_t size, CUstream stream) { MAY_FAIL; return a && b && out ? 0 : INVALID_VALUE; }
/* clang-format on */
