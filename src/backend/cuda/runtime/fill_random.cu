/* fill_random: writes `count` values, uniform in (-scale, scale), or random bytes. Benchmarks need
 * them: on zeros a GPU draws less power, and so runs faster than it would on real data.
 *
 * Block    A grid-stride loop, in which one 64-bit hash gives four elements. */
#include "backend/cuda/runtime/common.cuh"

INLINE void write_element(const mr_memory_arguments &a, u64 i, u32 bits)
{
    float value = (bits - 32767.5f) / 33000 * a.scale;
    u8 *bytes = static_cast<u8 *>(a.to);
    switch (a.type) {
    case F32: return store<F32>(a.to, i, value);
    case BF16: return store<BF16>(a.to, i, value);
    case F16: return store<F16>(a.to, i, value);
    case E4M3: bytes[i] = narrow<3, 7, 7>(value, 448); return;
    case E5M2: bytes[i] = narrow<2, 15, 7>(value, 57344); return;
    default: bytes[i] = bits;
    }
}

extern "C" __global__ void fill_random(const mr_memory_arguments a)
{
    u64 stride = u64(gridDim.x) * blockDim.x;
    for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < a.count; i += 4 * stride) {
        u64 bits = mix(a.seed + i);
#pragma unroll
        for (int j = 0; j < 4; j++)
            if (i + j * stride < a.count) write_element(a, i + j * stride, bits >> 16 * j & 0xFFFF);
    }
}
