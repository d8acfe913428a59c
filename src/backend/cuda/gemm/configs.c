/* Which GEMM configs suit a shape and a batch bucket, and in what order. The first is the default,
 * and the others are candidates for the tuner. */
#include <stdio.h>

#include "backend/cuda/gemm/blas.h"
#include "backend/cuda/gemm/config_list.h"

/* Tokens are the N = 8 side of the GEMV's MMA. Even at 8, int4 is slower on the tiled GEMM. */
enum { GEMV_TOKENS = 8 };

static void add_blas(mr_gemm_config_list *l, mr_gemm_kind kind, const char *name,
                     int32_t n_heuristics)
{
    for (int32_t heuristic = 0; heuristic < n_heuristics; heuristic++) {
        mr_gemm_config config = {.kind = kind, .split_k = 1, .heuristic = heuristic};
        snprintf(config.name, sizeof config.name, heuristic ? "%s-%d" : "%s", name, heuristic + 1);
        mr_add_gemm_config(l, &config);
    }
}

/* cuBLASLt's kernels that apply the row and token scales save our epilogue kernel, yet on an H200
 * they are slower up to 256 tokens. A config that is added twice keeps its first place. */
static void add_fp8_blas(mr_gemm_config_list *l)
{
    if (!l->gpu->device.has_fp8 || !mr_both_sides_are_fp8(l->shape) || l->shape->matrix.rows % 16)
        return;
    if (l->tokens <= 256) add_blas(l, MR_GEMM_BLAS_FP8, "cublaslt-fp8", 2);
    if (mr_gpu_is_hopper(l->gpu)) add_blas(l, MR_GEMM_BLAS_SCALED, "cublaslt-fp8-scaled", 2);
    add_blas(l, MR_GEMM_BLAS_FP8, "cublaslt-fp8", 2);
}

static void add_nvfp4_blas(mr_gemm_config_list *l)
{
    const mr_matrix_format *matrix = &l->shape->matrix;
    if (l->gpu->arch >= 100 && l->shape->prologue.scheme == MR_INPUT_NVFP4 &&
        matrix->code == MR_CODE_E2M1 && matrix->group == MR_NVFP4_BLOCK &&
        matrix->scale_type == MR_E4M3 && matrix->rows % 16 == 0 && matrix->columns % 64 == 0)
        add_blas(l, MR_GEMM_BLAS_NVFP4, "cublaslt-nvfp4", 1);
}

const mr_gemm_config mr_portable_config = {"portable", MR_GEMM_PORTABLE, .tokens = 4, .warps = 4,
                                           .split_k = 1};

static void add_configs(mr_gemm_config_list *l)
{
    const mr_matrix_format *matrix = &l->shape->matrix;
    bool tensor_cores = mr_suits_tensor_cores(matrix), plain = mr_matrix_is_plain(matrix);
    bool tma = mr_tma_gemm_suits(l);
    if (l->shape->deterministic) {
        if (tma) mr_add_tma_configs(l);
        return;
    }
    /* The TMA GEMM beats the GEMV once the prologue is a separate kernel anyway. While the GEMV can
     * fuse the prologue, it is the faster one, in FP8 too. */
    if (tma && l->tokens > MR_MAX_FUSED_TOKENS) mr_add_tma_configs(l);
    if (l->tokens <= GEMV_TOKENS) {
        if (tensor_cores) mr_add_gemv_configs(l);
        mr_add_gemm_config(l, &mr_portable_config);
        if (plain) add_blas(l, MR_GEMM_BLAS, "cublaslt", 1);
        return;
    }
    add_fp8_blas(l);
    bool tiled = tensor_cores && !tma;
    if (tiled && !plain && l->tokens <= MR_TILED_TOKENS) mr_add_tiled_configs(l);
    add_blas(l, MR_GEMM_BLAS, "cublaslt", plain ? MR_BLAS_HEURISTICS : 1);
    if (tiled && l->tokens <= (plain ? 1 : 4) * MR_TILED_TOKENS) mr_add_tiled_configs(l);
    /* NVFP4 on cuBLASLt is never the default: it has not been run on a Blackwell card, so it is
     * used only after the tuner has checked its result. */
    if (l->count) add_nvfp4_blas(l);
    if (l->tokens <= 64) mr_add_gemm_config(l, &mr_portable_config);
}

int mr_list_gemm_configs(mr_gemm_config configs[MR_MAX_GEMM_CONFIGS], const mr_gpu *gpu,
                         const mr_gemm_shape *shape, int bucket, unsigned ruled_out)
{
    bool hopper = mr_gpu_is_hopper(gpu) &&
                  !(ruled_out & mr_gemm_config_bit(&(mr_gemm_config){.hopper = true}));
    mr_gemm_config_list l = {configs, 0, gpu, shape, 1 << bucket, ruled_out, hopper};
    add_configs(&l);
    /* The last resorts. Both take any number of tokens, and both are deterministic. */
    if (!l.count && mr_suits_tensor_cores(&shape->matrix)) mr_add_tiled_configs(&l);
    if (!l.count) mr_add_gemm_config(&l, &mr_portable_config);
    return l.count;
}
