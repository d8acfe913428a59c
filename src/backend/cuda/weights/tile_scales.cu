/* Copies an NVFP4 matrix's block scales into the tiled layout of cuBLASLt's FP4 GEMM.
 *
 * Layout   The output is tiles of 128 rows by 4 scales, as mr_tiled_scale_offset() describes. Rows
 *          past ROWS are zeros.
 * Block    Takes 128 rows. A thread moves four scales of one row at a time.
 * Defines  Those of weights.cuh. COLUMNS is a multiple of 64.
 * Check    Only compiled. On Blackwell, the tuner compares the whole GEMM with the portable kernel
 *          before it uses it. */
#include "backend/cuda/weights/weights.cuh"

extern "C" __global__ void __launch_bounds__(256) tile_scales(const mr_dequantize_arguments a)
{
    constexpr int WORDS = 128 * (COLUMNS / 64);
    pdl_wait();
    for (int i = threadIdx.x; i < WORDS; i += 256) {
        int row = 128 * blockIdx.x + i % 4 * 32 + i / 4 % 32;
        auto scales = reinterpret_cast<const u32 *>(a.matrix.scales + size_t(row) * SCALE_PITCH);
        static_cast<u32 *>(a.output)[size_t(blockIdx.x) * WORDS + i] =
            row < ROWS ? scales[i / 128] : 0;
    }
}
