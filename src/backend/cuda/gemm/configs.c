/* Which GEMM configs suit a shape and a batch bucket, and in what order. The first is the default,
 * and the others are candidates for the tuner. */
#include <stdio.h>

#include "backend/cuda/gemm/blas.h"
#include "backend/cuda/tma/tma.h"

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

/* Up to 8 tokens. The TMA GEMM beats the GEMV once the prologue is a separate kernel anyway, unless
 * it has to dequantise. While the GEMV can fuse the prologue, it is the faster one, except that
 * quantising two long rows in every block costs more than a kernel. */
static void add_for_few_tokens(mr_gemm_config_list *l, mr_tma_mainloop tma)
{
    const mr_matrix_format *matrix = &l->shape->matrix;
    bool tma_first = tma != MR_TMA_DEQUANTIZES;
    int32_t fused_columns = MR_MAX_FUSED_COLUMNS / (tma == MR_TMA_FP8 && l->tokens > 1 ? 4 : 1);
    bool needs_prologue_kernel =
        matrix->columns > fused_columns && !mr_prologue_is_identity(&l->shape->prologue);
    if (l->tokens <= MR_MAX_FUSED_TOKENS && !needs_prologue_kernel) tma = MR_TMA_UNSUITED;
    if (tma && tma_first) mr_add_tma_configs(l);
    if (mr_suits_tensor_cores(matrix)) mr_add_gemv_configs(l);
    if (tma && !tma_first) mr_add_tma_configs(l);
    mr_add_gemm_config(l, &mr_portable_config);
    if (mr_matrix_is_plain(matrix)) add_blas(l, MR_GEMM_BLAS, "cublaslt", 1);
}

/* Whether our wgmma kernels are expected to beat cuBLASLt. */
static bool tma_leads(const mr_gemm_config_list *l, mr_tma_mainloop tma)
{
    const mr_gemm_shape *shape = l->shape;
    if (tma == MR_TMA_DEQUANTIZES) return l->tokens <= 1024 || shape->epilogue == MR_EPILOGUE_GLU;
    if (tma == MR_TMA_FP8 && !mr_both_sides_are_fp8(shape)) return true;
    return l->tokens <= (shape->matrix.rows <= MR_FEW_ROWS ? 512 : 128) || !shape->output_aligned;
}

static void add_for_many_tokens(mr_gemm_config_list *l, mr_tma_mainloop tma)
{
    const mr_matrix_format *matrix = &l->shape->matrix;
    bool plain = mr_matrix_is_plain(matrix), tiled = mr_suits_tensor_cores(matrix) && !tma;
    if (tma && tma_leads(l, tma)) mr_add_tma_configs(l);
    add_fp8_blas(l);
    if (tiled && !plain && l->tokens <= MR_TILED_TOKENS) mr_add_tiled_configs(l);
    if (tma != MR_TMA_FP8) add_blas(l, MR_GEMM_BLAS, "cublaslt", plain ? MR_BLAS_HEURISTICS : 1);
    /* In 16-bit prefill ours at best equal cuBLASLt, and are not worth the tuner's compiles. */
    if (tma && !(plain && l->tokens > 512 && l->count)) mr_add_tma_configs(l);
    if (tiled && l->tokens <= (plain ? 1 : 4) * MR_TILED_TOKENS) mr_add_tiled_configs(l);
    /* NVFP4 on cuBLASLt is never the default: it has not been run on a Blackwell card, so it is
     * used only after the tuner has checked its result. */
    if (l->count) add_nvfp4_blas(l);
    if (l->tokens <= 64 && !tma) mr_add_gemm_config(l, &mr_portable_config);
}

int mr_list_gemm_configs(mr_gemm_config configs[MR_MAX_GEMM_CONFIGS], const mr_gpu *gpu,
                         const mr_gemm_shape *shape, int bucket, unsigned ruled_out)
{
    bool hopper = mr_gpu_is_hopper(gpu) &&
                  !(ruled_out & mr_gemm_config_bit(&(mr_gemm_config){.kind = MR_GEMM_TMA}));
    mr_tma_mainloop tma = hopper ? mr_tma_mainloop_of(shape) : MR_TMA_UNSUITED;
    mr_gemm_config_list l = {configs, 0, gpu, shape, 1 << bucket, ruled_out};
    if (!shape->deterministic)
        (l.tokens <= GEMV_TOKENS ? add_for_few_tokens : add_for_many_tokens)(&l, tma);
    else if (tma)
        mr_add_tma_configs(&l);
    /* The last resorts. Both take any number of tokens, and both are deterministic. */
    if (!l.count && mr_suits_tensor_cores(&shape->matrix)) mr_add_tiled_configs(&l);
    if (!l.count) mr_add_gemm_config(&l, &mr_portable_config);
    return l.count;
}
