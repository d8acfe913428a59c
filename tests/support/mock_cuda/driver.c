/* A CUDA driver that runs nothing, so that the back end's host code and its compiles can be tested
 * without a GPU. Device memory is host memory, and a launch only checks its configuration.
 * Built as libcuda.so.1, it also stands in for libcublasLt. Besides the settings of mock.h, it
 * takes
 *
 *   MOCK_CUDA_ARCH         the card, as 90; or several, as 75,86
 *   MOCK_CUDA_VERSION      the driver's, as 13000
 *   MOCK_CUDA_SMS          as 132
 *   MOCK_CUDA_FREE_MIB     what cuMemGetInfo() reports, as 40960
 *   MOCK_CUDA_BUSY         the ordinal of a card that gives no context
 *   MOCK_CUDA_PEERS        how many cards in a row have peer access to each other, as 1
 *   MOCK_CUDA_TRAITS       any of: integrated no-vmm mps no-clusters
 *   MOCK_CUDA_NO_LAUNCH    the kernels that do not launch, as for mock_matches()
 *   MOCK_CUDA_FAULT        a path: while a file is there, launches fail as after an illegal access
 *   MOCK_CUDA_LAUNCHES     a path, which gets a line for each launch that succeeds
 *   MOCK_CUBLASLT_VERSION  as 130000
 *   MOCK_CUBLASLT_REFUSES  any of: start fp8 scales all */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend/cuda/attention/arguments.h"
#include "backend/cuda/runtime/api.h"
#include "mock.h"

#pragma GCC visibility push(default)
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define DECLARE(type, name, parameters) type name parameters;
MR_DRIVER_FUNCTIONS(DECLARE)
MR_CUBLASLT_FUNCTIONS(DECLARE)

enum { INVALID_VALUE = 1, ILLEGAL_ADDRESS = 700, NOT_SUPPORTED = 801, HEADER = 4096 };

static long number(const char *name, long otherwise)
{
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : otherwise;
}

static bool lists(const char *name, const char *word)
{
    const char *words = getenv(name);
    return words && strstr(words, word);
}

static bool has_trait(const char *trait)
{
    return lists("MOCK_CUDA_TRAITS", trait);
}

/* 0 past the last card. */
static int arch_of(CUdevice device)
{
    char *rest = getenv("MOCK_CUDA_ARCH");
    int found = rest ? (int)strtol(rest, &rest, 10) : 90;
    for (; device > 0; device--) found = rest && *rest ? (int)strtol(rest + 1, &rest, 10) : 0;
    return found;
}

static _Atomic CUdevice current;
static _Atomic bool capturing;

bool mock_cuda_is_capturing(void)
{
    return capturing;
}

static int arch(void)
{
    return arch_of(current);
}

static int shared_bytes_of(int arch)
{
    return (arch == 80 ? 163 : arch == 90 || arch == 100 ? 227 : 99) << 10;
}

static int shared_bytes(void)
{
    return shared_bytes_of(arch());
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

CUresult cuDeviceGetCount(int *count)
{
    MAY_FAIL;
    for (*count = 0; arch_of(*count);) ++*count;
    return 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    MAY_FAIL;
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = arch_of(device) / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = arch_of(device) % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        *value = (int)number("MOCK_CUDA_SMS", 132);
        break;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: *value = has_trait("integrated"); break;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
        *value = !has_trait("no-vmm");
        break;
    case CU_DEVICE_ATTRIBUTE_MPS_ENABLED:
        if (number("MOCK_CUDA_VERSION", 13000) < 12030) return INVALID_VALUE;
        *value = has_trait("mps");
        break;
    default: *value = shared_bytes_of(arch_of(device));
    }
    return 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    MAY_FAIL;
    if (device == number("MOCK_CUDA_BUSY", -1)) return INVALID_VALUE;
    current = device;
    *context = "context";
    return create(&retained[n_retained++]);
}

/* Pinned memory is listed, because a real driver may read any other after an asynchronous copy has
 * returned. The mock refuses such a copy. */
typedef struct pinned {
    struct pinned *next;
    size_t size;
    _Alignas(max_align_t) char bytes[];
} pinned;

static pinned *all_pinned;
static pthread_mutex_t pinned_lock = PTHREAD_MUTEX_INITIALIZER;

static pinned **link_to(const void *memory)
{
    pinned **link = &all_pinned;
    while (*link && (uintptr_t)memory - (uintptr_t)(*link)->bytes >= (*link)->size)
        link = &(*link)->next;
    return link;
}

CUresult cuMemHostAlloc(void **memory, size_t size, unsigned flags)
{
    MAY_FAIL;
    pinned *block = calloc(1, sizeof *block + size);
    if (!block) return CUDA_ERROR_OUT_OF_MEMORY;
    pthread_mutex_lock(&pinned_lock);
    block->next = all_pinned, block->size = size;
    all_pinned = block;
    pthread_mutex_unlock(&pinned_lock);
    *memory = block->bytes;
    return 0;
}

CUresult cuMemFreeHost(void *memory)
{
    pthread_mutex_lock(&pinned_lock);
    pinned **link = link_to(memory), *block = *link;
    if (block) *link = block->next;
    pthread_mutex_unlock(&pinned_lock);
    return destroy(block);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream stream)
{
    MAY_FAIL;
    pthread_mutex_lock(&pinned_lock);
    bool is_pinned = *link_to(from) != NULL;
    pthread_mutex_unlock(&pinned_lock);
    if (!is_pinned) return INVALID_VALUE;
    memcpy(pointer(to), from, size);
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

/* A module, and its one function, is the start of its image. A mock image has its recipe there. */
CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    MAY_FAIL;
    if (strncmp(image, MOCK_IMAGE_START, strlen(MOCK_IMAGE_START)) == 0 &&
        !strstr(image, MOCK_IMAGE_END))
        return INVALID_VALUE;
    if (memcmp(image, "\177ELF", 4) != 0 && memcmp(image, "//", 2) != 0) return INVALID_VALUE;
    *module = strndup(image, HEADER);
    return *module ? 0 : CUDA_ERROR_OUT_OF_MEMORY;
}

/* The kernel's name, and whichever of these words apply. */
static void log_launch(const CUlaunchConfig *c, const char *recipe, const void *arguments)
{
    const char *name = strstr(recipe, "#include \"");
    if (!name) return;
    name = strrchr(name, '/') + 1;
    const mr_attention_arguments *attention = arguments;
    bool splits = strstr(name, "attention_decode") && c->gridDimZ > 1;
    char line[128];
    snprintf(line, sizeof line, "%.*s%s%s%s", (int)strcspn(name, "."), name,
             capturing ? " graph" : "", c->numAttrs ? " pdl" : "",
             !splits            ? ""
             : attention->polls ? " polls"
                                : " counts");
    mock_append("MOCK_CUDA_LAUNCHES", line);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters,
                          void **extra)
{
    MAY_FAIL;
    bool has_pdl = arch() >= 90 && (!capturing || number("MOCK_CUDA_VERSION", 13000) >= 12030);
    int valid = c->gridDimX && c->gridDimY && c->gridDimZ && c->gridDimY < 65536 &&
                c->gridDimZ < 65536 && c->blockDimX <= 1024 &&
                (int)c->sharedMemBytes <= shared_bytes() && (!c->numAttrs || has_pdl);
    if (!valid || mock_matches("MOCK_CUDA_NO_LAUNCH", function)) return INVALID_VALUE;
    if (c->attrs) log_launch(c, function, parameters[0]); /* a trial launch has none */
    return fault();
}

/* A layout is its type. */
cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType_t type,
                                          uint64_t rows, uint64_t columns, int64_t pitch)
{
    MAY_FAIL;
    if (pitch < (int64_t)rows) return INVALID_VALUE;
    create(layout);
    if (*layout) *(char *)*layout = (char)type;
    return 0;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t d,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t out,
                                              cublasLtMatmulPreference_t p, int wanted,
                                              cublasLtMatmulHeuristicResult_t *results, int *count)
{
    MAY_FAIL;
    bool fp8 = a && *(char *)a == CUDA_R_8F_E4M3;
    *count =
        !lists("MOCK_CUBLASLT_REFUSES", "all") && !(fp8 && lists("MOCK_CUBLASLT_REFUSES", "fp8"));
    return 0;
}

/* A descriptor says whether it has a mode of scaling. */
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t d,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void *value, size_t size)
{
    MAY_FAIL;
    if (attribute != CUBLASLT_MATMUL_DESC_A_SCALE_MODE || !d) return 0;
    *(bool *)d = true;
    return lists("MOCK_CUBLASLT_REFUSES", "scales") ? INVALID_VALUE : 0;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t d, const void *alpha,
                              const void *a, cublasLtMatrixLayout_t al, const void *b,
                              cublasLtMatrixLayout_t bl, const void *beta, const void *c,
                              cublasLtMatrixLayout_t cl, void *out, cublasLtMatrixLayout_t ol,
                              const cublasLtMatmulAlgo_t *algo, void *workspace, size_t size,
                              CUstream stream)
{
    MAY_FAIL;
    if (!a || !b || !out) return INVALID_VALUE;
    bool scaled = d && *(bool *)d, fp8 = al && *(char *)al == CUDA_R_8F_E4M3;
    if (workspace) /* the warm-up has none */
        mock_append("MOCK_CUDA_LAUNCHES", scaled ? "cublaslt-scaled"
                                          : fp8  ? "cublaslt-fp8"
                                                 : "cublaslt");
    return 0;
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
CUresult cuDriverGetVersion(int *version) { MAY_FAIL; *version = (int)number("MOCK_CUDA_VERSION", 13000); return 0; }
CUresult cuGetErrorString(CUresult result, const char **text) { *text = "refused by the mock"; return 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { MAY_FAIL; *device = ordinal; return 0; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { MAY_FAIL; snprintf(name, size, "Mock"); return 0; }
CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) { MAY_FAIL; long size = number("MOCK_CUDA_PEERS", 1); *can = device != peer && device / size == peer / size; return 0; }
CUresult cuDeviceTotalMem_v2(size_t *size, CUdevice device) { MAY_FAIL; *size = (size_t)40 << 30; return 0; }
CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) { return destroy(retained[--n_retained]); }
CUresult cuCtxSetCurrent(CUcontext context) { MAY_FAIL; return 0; }
CUresult cuMemGetInfo_v2(size_t *available, size_t *total) { MAY_FAIL; *available = (size_t)number("MOCK_CUDA_FREE_MIB", 40 << 10) << 20; *total = (size_t)40 << 30; return 0; }
CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *p, CUmemAllocationGranularity_flags f) { MAY_FAIL; *size = 2 << 20; return has_trait("no-vmm") ? NOT_SUPPORTED : 0; }
CUresult cuMemAddressReserve(CUdeviceptr *base, size_t size, size_t alignment, CUdeviceptr hint, unsigned long long f) { return has_trait("no-vmm") ? NOT_SUPPORTED : cuMemAlloc_v2(base, size); }
CUresult cuMemAddressFree(CUdeviceptr base, size_t size) { return cuMemFree_v2(base); }
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *p, unsigned long long f) { MAY_FAIL; return create((void **)handle); }
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return destroy(pointer(handle)); }
CUresult cuMemMap(CUdeviceptr at, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long f) { MAY_FAIL; return (size | offset) % (2 << 20) ? INVALID_VALUE : 0; }
CUresult cuMemUnmap(CUdeviceptr at, size_t size) { return 0; }
CUresult cuMemSetAccess(CUdeviceptr at, size_t size, const CUmemAccessDesc *access, size_t count) { MAY_FAIL; return 0; }
CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream s) { MAY_FAIL; memcpy(to, pointer(from), size); return 0; }
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t size, CUstream s) { MAY_FAIL; memset(pointer(to), byte, size); return 0; }
CUresult cuStreamCreate(CUstream *stream, unsigned flags) { MAY_FAIL; return create(stream); }
CUresult cuStreamDestroy_v2(CUstream stream) { return destroy(stream); }
CUresult cuStreamSynchronize(CUstream stream) { MAY_FAIL; return 0; }
CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) { MAY_FAIL; capturing = true; return 0; }
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) { capturing = false; MAY_FAIL; return create(graph); }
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
CUresult cuOccupancyMaxActiveClusters(int *count, CUfunction function, const CUlaunchConfig *c) { MAY_FAIL; *count = !has_trait("no-clusters"); return 0; }
CUresult cuProfilerStart(void) { MAY_FAIL; mock_log("collect"); return 0; }
CUresult cuProfilerStop(void) { MAY_FAIL; mock_log("stop-collecting"); return 0; }

size_t cublasLtGetVersion(void) { return number("MOCK_CUBLASLT_VERSION", 130000); }
const char *cublasLtGetStatusString(cublasStatus_t status) { return "refused by the mock"; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) { MAY_FAIL; return lists("MOCK_CUBLASLT_REFUSES", "start") ? INVALID_VALUE : create(handle); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy(handle); }
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *d, cublasComputeType_t compute, cudaDataType_t scale) { MAY_FAIL; return create(d); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t d) { return destroy(d); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy(layout); }
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *p) { MAY_FAIL; return create(p); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t p) { return destroy(p); }
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t p, cublasLtMatmulPreferenceAttributes_t a, const void *value, size_t size) { MAY_FAIL; return 0; }
/* clang-format on */
