/* What all kernels share: number formats, and the PTX that we use, under names. Nothing here needs
 * a toolkit's headers. ACTIVATION, where it is defined, is BF16 or F16. */
#pragma once

#include "backend/cuda/runtime/arguments.h"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define INFINITY __int_as_float(0x7F800000)

constexpr u32 ALL_LANES = ~0u;
constexpr float LOG2_E = 1.44269504089f;

__host__ __device__ constexpr int divide_up(int a, int b)
{
    return (a + b - 1) / b;
}

/* ---- Numbers --------------------------------------------------------------------------------- */

enum Type { F32, BF16, F16, E4M3, E5M2, E8M0 };

template <Type T> constexpr int SIZE = T == F32 ? 4 : T <= F16 ? 2 : 1;

template <Type T> INLINE float widen(u32 code)
{
    if (T == F32) return __uint_as_float(code);
    if (T == BF16) return __uint_as_float(code << 16);
    if (T == E8M0) return __uint_as_float(code ? code << 23 : 1 << 22);
#if __CUDA_ARCH__ >= 890
    if (T == E4M3) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(code) : "h"(u16(code)));
#else
    if (T == E4M3) return __uint_as_float((code & 0x80) << 24 | (code & 0x7F) << 20) * 0x1p120f;
#endif
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(T == E5M2 ? code << 8 : code)));
    return value;
}

template <Type T> INLINE float load(const void *array, size_t index)
{
    if (SIZE<T> == 4) return static_cast<const float *>(array)[index];
    if (SIZE<T> == 2) return widen<T>(static_cast<const u16 *>(array)[index]);
    return widen<T>(static_cast<const u8 *>(array)[index]);
}

/* A pair is two 16-bit floats in a register, the first in the low half. */
template <Type T> INLINE u32 pair(float low, float high)
{
    u32 both;
    if (T == BF16)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

template <Type T> INLINE float2 unpair(u32 both)
{
    return {widen<T>(both & 0xFFFF), widen<T>(both >> 16)};
}

template <Type T> INLINE u32 pair_fma(u32 a, u32 b, u32 c)
{
    u32 result;
    if (T == BF16)
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    else
        asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

template <Type T> constexpr int EXPONENT_BITS = T == BF16 ? 8 : T == E4M3 ? 4 : 5;
template <Type T> constexpr int EXPONENT_BIAS = (1 << (EXPONENT_BITS<T> - 1)) - 1;

/* The pair (2^N, 2^N). */
template <Type T, int N>
constexpr u32 PAIR_POWER = 0x10001u * ((EXPONENT_BIAS<T> + N) << (15 - EXPONENT_BITS<T>));

/* Before sm_90, bf16 pairs have a multiply-add and nothing else. */
template <Type T> INLINE u32 pair_multiply(u32 a, u32 b)
{
    return pair_fma<T>(a, b, 0x80008000);
}

template <Type T> INLINE u32 pair_subtract(u32 a, u32 b)
{
    return pair_fma<T>(b, PAIR_POWER<T, 0> | 0x80008000, a);
}

/* Bytes 1 and 3 of a word, both FP8, as a pair. Moving the fields into place gives the value over a
 * power of two, subnormals included, and one multiplication puts that right. */
template <Type T, Type FP8> INLINE u32 pair_from_odd_bytes(u32 word)
{
    constexpr int SHIFT = EXPONENT_BITS<T> - EXPONENT_BITS<FP8>;
    if (SHIFT == 0) return word & 0xFF00FF00;
    u32 fields = (word & 0x80008000) | (word >> SHIFT & 0x7F007F00 >> SHIFT);
    return pair_multiply<T>(fields, PAIR_POWER<T, EXPONENT_BIAS<T> - EXPONENT_BIAS<FP8>>);
}

template <Type T> INLINE void store(void *array, size_t index, float value)
{
    if (T == F32)
        static_cast<float *>(array)[index] = value;
    else
        static_cast<u16 *>(array)[index] = pair<T>(value, 0);
}

/* Eight values at an address that is aligned to 16 bytes. */
template <Type T> INLINE void load8(float (&x)[8], const void *array, size_t index)
{
    auto from = reinterpret_cast<const uint4 *>(static_cast<const u8 *>(array) + index * SIZE<T>);
    uint4 a = from[0], b = T == F32 ? from[1] : a;
    u32 words[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
    for (int i = 0; i < 8; i++)
        x[i] = widen<T>(T == F32 ? words[i] : words[i / 2] >> i % 2 * 16 & 0xFFFF);
}

template <Type T> INLINE uint4 pairs_of(const float (&x)[8])
{
    return {pair<T>(x[0], x[1]), pair<T>(x[2], x[3]), pair<T>(x[4], x[5]), pair<T>(x[6], x[7])};
}

template <Type T> INLINE void store8(void *array, size_t index, const float (&x)[8])
{
    u8 *to = static_cast<u8 *>(array) + index * SIZE<T>;
    if (T == F32) {
        reinterpret_cast<float4 *>(to)[0] = {x[0], x[1], x[2], x[3]};
        reinterpret_cast<float4 *>(to)[1] = {x[4], x[5], x[6], x[7]};
    } else {
        *reinterpret_cast<uint4 *>(to) = pairs_of<T>(x);
    }
}

/* N is 8, or 1 where there is no alignment to count on. */
template <Type T, int N> INLINE void load_vector(float (&x)[8], const void *array, size_t index)
{
    if (N == 8) return load8<T>(x, array, index);
    x[0] = load<T>(array, index);
}

template <Type T, int N> INLINE void store_vector(void *array, size_t index, const float (&x)[8])
{
    if (N == 8) return store8<T>(array, index, x);
    store<T>(array, index, x[0]);
}

/* The code of a small float without infinities: to nearest, ties to even, saturating. */
template <int MANTISSA, int OFFSET, int SIGN_BIT> INLINE u32 narrow(float value, float largest)
{
    constexpr int DROPPED = 23 - MANTISSA;
    constexpr u32 SHIFTER = (128 - OFFSET + DROPPED) << 23; /* its last bit is one subnormal step */
    float magnitude = fminf(fabsf(value), largest);
    u32 bits = __float_as_uint(magnitude) - ((127 - OFFSET) << 23);
    u32 fields = int(bits) < 1 << 23
                     ? __float_as_uint(magnitude + __uint_as_float(SHIFTER)) - SHIFTER
                     : (bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
    return __float_as_uint(value) >> 31 << SIGN_BIT | fields;
}

INLINE u32 to_e2m1(float value)
{
    return narrow<1, 1, 3>(value, 6);
}

INLINE float from_e2m1(u32 code)
{
    return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126f;
}

/* Two codes, the first in the low byte. */
INLINE u32 to_e4m3x2(float low, float high)
{
#if __CUDA_ARCH__ >= 890
    u16 codes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    return codes;
#else
    return narrow<3, 7, 7>(low, 448) | narrow<3, 7, 7>(high, 448) << 8;
#endif
}

/* The codes in the low half, as a pair of f16. */
INLINE u32 e4m3x2_to_f16(u32 codes)
{
#if __CUDA_ARCH__ >= 890
    u32 both;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"(u16(codes)));
    return both;
#else
    return pair_from_odd_bytes<F16, E4M3>(__byte_perm(codes, 0, 0x1404));
#endif
}

INLINE uint4 e4m3x8_to_f16(uint2 codes)
{
    return {e4m3x2_to_f16(codes.x), e4m3x2_to_f16(codes.x >> 16), e4m3x2_to_f16(codes.y),
            e4m3x2_to_f16(codes.y >> 16)};
}

INLINE float2 from_e4m3x2(u32 codes)
{
    return unpair<F16>(e4m3x2_to_f16(codes));
}

INLINE float fast_exp2(float x)
{
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

enum Glu { NO_GATE, SILU, GELU_TANH, CLAMPED };

/* Each is x * sigmoid(something) * up, since 1 + tanh(u) = 2 sigmoid(2 u). */
template <Glu G> INLINE float glu(float x, float up)
{
    if (G == CLAMPED) x = x > 7 ? 7 : x, up = (up > 7 ? 7 : up < -7 ? -7 : up) + 1; /* NaN stays */
    float inner = G == SILU      ? x
                  : G == CLAMPED ? 1.702f * x
                                 : 1.59576912161f * (x + 0.044715f * x * x * x);
    return __fdividef(x, 1 + fast_exp2(-LOG2_E * inner)) * up;
}

template <Glu G> INLINE float activate(float x)
{
    return glu<G>(x, 1);
}

/* Integers in the order of the floats. */
INLINE u32 ordered_key(float value)
{
    u32 bits = __float_as_uint(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

INLINE float from_ordered_key(u32 key)
{
    return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
}

/* mr_mix() of the host. */
INLINE u64 mix(u64 bits)
{
    bits += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

/* ---- Between kernels ------------------------------------------------------------------------- */

/* Lets the next kernel start, as soon as there is room for it. */
INLINE void pdl_launch_dependents()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* With programmatic dependent launch a kernel starts while the one before it runs. Until this call
 * it may read only what no kernel of the step writes, and may write nothing global. Unless it has
 * been admitted already, the next kernel starts only now, and so finds the last one complete. */
INLINE void pdl_wait()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    pdl_launch_dependents();
}

/* Keeps DRAM busy while one kernel writes its results and the next one takes them in. */
INLINE void prefetch_l2_bulk(const mr_prefetch_arguments &range)
{
#if __CUDA_ARCH__ >= 900
    u32 block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    u64 warp = (block * blockDim.x + threadIdx.x) / 32;
    if (range.size && threadIdx.x % 32 == 0)
        asm volatile(
            "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(range.base + warp * range.stride),
            "r"(range.size)
            : "memory");
#endif
}

/* True in the one block, of `n_blocks` that share `ticket`, that gets here last. It then sees what
 * the others wrote, if it reads past L1. The ticket is left at zero for the next launch. */
INLINE bool is_last_block(u32 *counter, u32 n_blocks)
{
    __syncthreads();
    u32 before = 0;
    if (threadIdx.x == 0)
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(before)
                     : "l"(counter), "r"(n_blocks - 1)
                     : "memory");
    return __syncthreads_or(threadIdx.x == 0 && before == n_blocks - 1);
}

/* ---- Within a block -------------------------------------------------------------------------- */

struct Sum {
    template <class T> INLINE T operator()(T a, T b) const
    {
        return a + b;
    }
};

struct Max {
    template <class T> INLINE T operator()(T a, T b) const
    {
        return max(a, b);
    }
};

/* Over the lanes that differ in the bits from FIRST up to LAST; all of them get the result. */
template <int FIRST = 1, int LAST = 16, class T, class Op> INLINE T warp_reduce(T value, Op op)
{
#pragma unroll
    for (int bit = FIRST; bit <= LAST; bit *= 2)
        value = op(value, __shfl_xor_sync(ALL_LANES, value, bit));
    return value;
}

/* In a fixed order. `scratch` may be used again after the next barrier. */
template <int N_WARPS, class T, class Op> INLINE T block_reduce(T value, Op op, T *scratch)
{
    value = warp_reduce(value, op);
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = value;
    __syncthreads();
    value = scratch[0];
#pragma unroll
    for (int warp = 1; warp < N_WARPS; warp++) value = op(value, scratch[warp]);
    return value;
}

INLINE u32 shared_address(const void *pointer)
{
    return u32(__cvta_generic_to_shared(pointer));
}

/* Starts a copy to shared memory. If not `wanted`, it reads nothing and writes zeros. */
template <int BYTES = 16> INLINE void cp_async(void *to, const void *from, bool valid = true)
{
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                     "l"(from), "r"(valid ? 16 : 0)
                     : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
                     "l"(from), "n"(BYTES), "r"(valid ? BYTES : 0)
                     : "memory");
}

/* The same for data that is read once, which should not push activations and code out of L2. A
 * caller that takes only a NARROW piece of each row, and the next soon, has L2 fetch ahead. */
template <bool L2_256B = false>
INLINE void cp_async_evict_first(void *to, const void *from, bool valid)
{
    /* With a cache hint, ptxas 13.0 makes an illegal instruction of a shared address that ends in
     * adding a warp-uniform offset. So the address ends in a zero that it cannot see through. */
    u32 address = shared_address(to) ^ (u32(u64(from) >> 32) & 1u << 31);
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    if (L2_256B)
        asm volatile(
            "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
            "l"(from), "r"(valid ? 16 : 0)
            : "memory");
    else
        asm volatile(
            "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(address),
            "l"(from), "r"(valid ? 16 : 0), "l"(policy)
            : "memory");
}

INLINE void cp_async_commit()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Until at most PENDING of this thread's committed groups are still under way. */
template <int PENDING> INLINE void cp_async_wait()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

INLINE void prefetch_l2(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* ---- Tensor cores ---------------------------------------------------------------------------- *
 * With g = lane / 4 and t = lane % 4, a lane holds, for c[16 x 8] += a[16 x 16] b[16 x 8]:
 *   a  pairs at (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8), running along the row
 *   b  pairs at (2t, g), (2t + 8, g), running down the column
 *   c  (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1) */

template <Type T> INLINE void mma(float (&c)[4], uint4 a, u32 b0, u32 b1)
{
#define MMA(type)                                                                                  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                             \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                           \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
    if (T == BF16)
        MMA("bf16");
    else
        MMA("f16");
#undef MMA
}

/* Four 8 x 8 matrices of 16-bit elements, where lane i points at row i % 8 of matrix i / 8. A lane
 * gets the pair at (g, 2t) of each, or of its transpose. */
template <bool TRANSPOSED = false> INLINE uint4 ldmatrix_x4(const void *row)
{
    uint4 m;
#define LOAD(how)                                                                                  \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];"         \
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)                                      \
                 : "r"(shared_address(row))                                                        \
                 : "memory")
    if (TRANSPOSED)
        LOAD(".trans");
    else
        LOAD("");
#undef LOAD
    return m;
}

template <bool TRANSPOSED> INLINE uint2 ldmatrix_x2(const void *row)
{
    uint2 m;
#define LOAD(how)                                                                                  \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" how ".shared.b16 {%0, %1}, [%2];"                 \
                 : "=r"(m.x), "=r"(m.y)                                                            \
                 : "r"(shared_address(row))                                                        \
                 : "memory")
    if (TRANSPOSED)
        LOAD(".trans");
    else
        LOAD("");
#undef LOAD
    return m;
}

INLINE u32 movmatrix_trans(u32 pairs)
{
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pairs));
    return pairs;
}
