#include "backend/cuda/gemm/blas.h"

#include "backend/cuda/runtime/memory.h"

#define WORKSPACE_BYTES ((size_t)32 << 20) /* what Hopper's kernels ask for */

/* The first cuBLASLt version with each scaling mode. */
static const int FIRST_VERSION[] = {[MR_BLAS_OUTER] = 12090, [MR_BLAS_NVFP4] = 12080};

/* cuBLASLt is column-major, so it sees the GEMM as y = w^T x, with w as its A and x as its B. */
typedef struct descriptors {
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t w, x, y;
    cublasLtMatmulPreference_t preference;
} descriptors;

static cudaDataType_t data_type(mr_float_type type)
{
    static const cudaDataType_t TYPES[] = {[MR_F32] = CUDA_R_32F,
                                           [MR_BF16] = CUDA_R_16BF,
                                           [MR_F16] = CUDA_R_16F,
                                           [MR_E4M3] = CUDA_R_8F_E4M3,
                                           [MR_E5M2] = CUDA_R_8F_E5M2};
    return TYPES[type];
}

#define CHECK(call)                                                                                \
    do {                                                                                           \
        cublasStatus_t result_ = (call);                                                           \
        if (result_) return result_;                                                               \
    } while (0)

#define SET(lt, operation, attribute, value)                                                       \
    (lt)->cublasLtMatmulDescSetAttribute(operation, attribute, &(value), sizeof(value))

static cublasStatus_t describe_scaling(const mr_cublaslt *lt, cublasLtMatmulDesc_t operation,
                                       const mr_blas_gemm *p)
{
    if (p->scaling == MR_BLAS_UNSCALED) return 0;
    int32_t mode = p->scaling == MR_BLAS_OUTER ? CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F
                                               : CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3;
    CHECK(SET(lt, operation, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, mode));
    CHECK(SET(lt, operation, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, mode));
    CHECK(SET(lt, operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, p->w_scales));
    return SET(lt, operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, p->x_scales);
}

static cublasStatus_t describe_preference(const mr_cublaslt *lt,
                                          cublasLtMatmulPreference_t preference,
                                          const mr_blas_gemm *p, uint64_t workspace)
{
    /* Split-K partial sums are added in f32, never in the output's type. */
    uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    CHECK(lt->cublasLtMatmulPreferenceSetAttribute(
        preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace, sizeof workspace));
    CHECK(lt->cublasLtMatmulPreferenceSetAttribute(
        preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reductions, sizeof reductions));
    /* The operands A to D, whose alignment attributes have consecutive numbers. */
    const void *operands[] = {p->w, p->x, p->y, p->y};
    for (unsigned i = 0; i < MR_COUNT(operands); i++) {
        uint32_t low_bits = (uint32_t)mr_address(operands[i]) | 256,
                 alignment = low_bits & -low_bits;
        CHECK(lt->cublasLtMatmulPreferenceSetAttribute(
            preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i, &alignment,
            sizeof alignment));
    }
    return 0;
}

static cublasStatus_t describe(descriptors *d, const mr_cublaslt *lt, const mr_blas_gemm *p,
                               size_t workspace)
{
    bool fp4 = p->scaling == MR_BLAS_NVFP4;
    int32_t transposed = CUBLAS_OP_T;
    CHECK(lt->cublasLtMatmulDescCreate(&d->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    CHECK(SET(lt, d->operation, CUBLASLT_MATMUL_DESC_TRANSA, transposed));
    CHECK(describe_scaling(lt, d->operation, p));
    CHECK(lt->cublasLtMatrixLayoutCreate(&d->w, fp4 ? CUDA_R_4F_E2M1 : data_type(p->w_type),
                                         p->columns, p->rows, p->columns));
    CHECK(lt->cublasLtMatrixLayoutCreate(&d->x, fp4 ? CUDA_R_4F_E2M1 : data_type(p->x_type),
                                         p->columns, p->tokens, p->columns));
    CHECK(lt->cublasLtMatrixLayoutCreate(&d->y, data_type(p->y_type), p->rows, p->tokens,
                                         p->y_pitch));
    CHECK(lt->cublasLtMatmulPreferenceCreate(&d->preference));
    return describe_preference(lt, d->preference, p, workspace);
}

typedef struct launch {
    void *workspace;
    size_t workspace_bytes;
    CUstream stream;
    bool dry; /* query the heuristic, but launch nothing */
} launch;

/* cuBLASLt caches its heuristic's results by shape, so querying on every call costs little. */
static mr_status multiply(const mr_gpu *gpu, const mr_blas_gemm *p, launch how, mr_error *err)
{
    const mr_cublaslt *lt = &gpu->cublaslt;
    if (!gpu->blas) return mr_fail(err, MR_ERR_DEVICE, "%s", gpu->blas_failure.message);
    /* An older cuBLASLt might ignore a scaling mode that it does not know, rather than refuse. */
    if (lt->library.version < FIRST_VERSION[p->scaling])
        return mr_fail(err, MR_ERR_DEVICE, "cuBLASLt %d.%d cannot scale this GEMM; %d.%d can",
                       MR_MAJOR_MINOR(lt->library.version),
                       MR_MAJOR_MINOR(FIRST_VERSION[p->scaling]));
    descriptors d = {0};
    cublasLtMatmulHeuristicResult_t found[MR_BLAS_HEURISTICS];
    int count = 0;
    float alpha = 1, beta = p->add;
    cublasStatus_t result = describe(&d, lt, p, how.workspace_bytes);
    if (!result)
        result = lt->cublasLtMatmulAlgoGetHeuristic(gpu->blas, d.operation, d.w, d.x, d.y, d.y,
                                                    d.preference, p->heuristic + 1, found, &count);
    if (!result && count && !how.dry)
        result = lt->cublasLtMatmul(gpu->blas, d.operation, &alpha, p->w, d.w, p->x, d.x, &beta,
                                    p->y, d.y, p->y, d.y, &found[count - 1].algo, how.workspace,
                                    how.workspace_bytes, how.stream);
    if (d.preference) lt->cublasLtMatmulPreferenceDestroy(d.preference);
    if (d.y) lt->cublasLtMatrixLayoutDestroy(d.y);
    if (d.x) lt->cublasLtMatrixLayoutDestroy(d.x);
    if (d.w) lt->cublasLtMatrixLayoutDestroy(d.w);
    if (d.operation) lt->cublasLtMatmulDescDestroy(d.operation);
    if (!result && count) return MR_OK;
    return mr_fail(err, MR_ERR_DEVICE,
                   "cuBLASLt cannot multiply %d tokens by %d x %d %s weights: %s", p->tokens,
                   p->rows, p->columns, mr_float_name(p->w_type),
                   result ? lt->cublasLtGetStatusString(result) : "it has no kernel for that");
}

mr_status mr_blas_check(const mr_gpu *gpu, const mr_blas_gemm *gemm, mr_error *err)
{
    return multiply(gpu, gemm, (launch){.workspace_bytes = WORKSPACE_BYTES, .dry = true}, err);
}

mr_status mr_blas_multiply(mr_gpu *gpu, const mr_blas_gemm *gemm, mr_error *err)
{
    launch how = {gpu->scratch[MR_SCRATCH_BLAS].memory, WORKSPACE_BYTES, .stream = gpu->stream};
    return multiply(gpu, gemm, how, err);
}

/* cuBLASLt defers much of its start-up to its first GEMM, so this runs one in the background. */
static void warm_up(mr_gpu *gpu)
{
    enum { SIDE = 512, BYTES = 2 * SIDE * SIDE };
    CUdeviceptr memory;
    if (gpu->driver.cuMemAlloc_v2(&memory, 2 * BYTES)) return;
    char *bytes = (char *)(uintptr_t)memory;
    mr_blas_gemm gemm = {bytes,   bytes, bytes + BYTES, MR_BF16, MR_BF16,
                         MR_BF16, SIDE,  SIDE,          SIDE,    .y_pitch = SIDE};
    multiply(gpu, &gemm, (launch){0}, NULL);
    gpu->driver.cuMemFree_v2(memory);
}

static mr_status start(mr_gpu *gpu, mr_error *err)
{
    MR_TRY(mr_cublaslt_open(&gpu->cublaslt, gpu->driver.library.version, err));
    cublasLtHandle_t handle;
    cublasStatus_t result = gpu->cublaslt.cublasLtCreate(&handle);
    if (result)
        return mr_fail(err, MR_ERR_DEVICE, "%s does not start: %s", gpu->cublaslt.library.path,
                       gpu->cublaslt.cublasLtGetStatusString(result));
    gpu->blas = handle;
    return MR_OK;
}

static mr_status open_library(void *payload, int worker, mr_error *err)
{
    (void)worker, (void)err;
    mr_gpu *gpu = mr_gpu_enter(*(mr_device **)payload);
    if (start(gpu, &gpu->blas_failure) == MR_OK) warm_up(gpu);
    return MR_OK;
}

mr_status mr_blas_request(mr_gpu *gpu, mr_error *err)
{
    mr_scratch_want(gpu, MR_SCRATCH_BLAS, WORKSPACE_BYTES);
    if (gpu->blas_requested) return MR_OK;
    gpu->blas_requested = true;
    mr_device *device = &gpu->device;
    return mr_work_queue_add(&gpu->compiles, open_library, &device, sizeof device, 0, err);
}

void mr_blas_close(mr_gpu *gpu)
{
    if (gpu->blas) gpu->cublaslt.cublasLtDestroy(gpu->blas);
}
