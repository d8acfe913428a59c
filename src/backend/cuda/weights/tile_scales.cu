/* tile_scales: an NVFP4 matrix's scales in cuBLASLt's tiled layout. A block takes 128 rows, and a
 * thread moves four scales of one row at a time.
 *
 * Defines  Those of weights.cuh. COLUMNS is a multiple of 64. */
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
