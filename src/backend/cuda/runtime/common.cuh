/* What all kernels share: number formats, activations, PDL, reductions, and wrappers for cp.async,
 * ldmatrix and mma. It needs none of the toolkit's headers. Where a kernel has the define
 * ACTIVATION, that is the type of its activations, BF16 or F16. */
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

/* Converts the bits of one value of type T to f32. */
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

/* Packs a pair (bf16x2 or f16x2): two 16-bit floats in a register, the first in the low half. */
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

/* The pair that has half `HIGH` of `both` twice. ptxas folds this into the instruction that uses
 * it. */
template <bool HIGH> INLINE u32 broadcast_half(u32 both)
{
    u16 low, high;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(both));
    asm("mov.b32 %0, {%1, %1};" : "=r"(both) : "h"(HIGH ? high : low));
    return both;
}

INLINE u32 low_halves(u32 a, u32 b)
{
    return __byte_perm(a, b, 0x5410);
}

INLINE u32 high_halves(u32 a, u32 b)
{
    return __byte_perm(a, b, 0x7632);
}

/* Regroups 8 values so that the two of each pair were SPAN apart. 1 gives (0 1)(2 3)(4 5)(6 7), 2
 * gives (0 2)(1 3)(4 6)(5 7), and 4 gives (0 4)(1 5)(2 6)(3 7). */
template <int SPAN> INLINE uint4 regroup_pairs(uint4 v)
{
    if (SPAN == 1) return v;
    if (SPAN == 2)
        return {low_halves(v.x, v.y), high_halves(v.x, v.y), low_halves(v.z, v.w),
                high_halves(v.z, v.w)};
    return {low_halves(v.x, v.z), high_halves(v.x, v.z), low_halves(v.y, v.w),
            high_halves(v.y, v.w)};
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

/* Multiplication and subtraction are written as FMA, the only bf16x2 arithmetic of the three that
 * exists before sm_90. */
template <Type T> INLINE u32 pair_multiply(u32 a, u32 b)
{
    return pair_fma<T>(a, b, 0x80008000);
}

template <Type T> INLINE u32 pair_subtract(u32 a, u32 b)
{
    return pair_fma<T>(b, PAIR_POWER<T, 0> | 0x80008000, a);
}

/* Converts the FP8 values in bytes 1 and 3 of a word to a pair. Shifting the exponent and mantissa
 * into place gives the value divided by a power of two, subnormals included, and one multiplication
 * corrects that. */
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

/* Vector load of eight values, from an address that is aligned to 16 bytes. */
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

/* Loads N values. N is 8, or 1 where the address may be unaligned. */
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

/* Converts to the bits of an FP8 or FP4 format whose exponent bias is OFFSET. Rounds to nearest,
 * ties to even, and saturates at `largest`. */
template <int MANTISSA, int OFFSET, int SIGN_BIT> INLINE u32 narrow(float value, float largest)
{
    constexpr int DROPPED = 23 - MANTISSA;
    /* Adding this float rounds to a whole number of the format's subnormal steps. */
    constexpr u32 SHIFTER = (128 - OFFSET + DROPPED) << 23;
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

/* Converts to two E4M3 values, the first in the low byte. */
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

/* Converts the two E4M3 values in the low 16 bits to a pair of f16. */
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

INLINE float fast_sigmoid(float x)
{
    return __fdividef(1, 1 + fast_exp2(-LOG2_E * x));
}

enum Glu { NO_GATE, SILU, GELU_TANH, CLAMPED };

/* act(x) * up: SwiGLU, GeGLU or the clamped SwiGLU of mr_glu. Each has the form x * sigmoid(inner)
 * * up, since 1 + tanh(u) = 2 sigmoid(2 u). */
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

/* Maps a float to an unsigned integer that sorts the same way. Both zeros get the same key. */
INLINE u32 ordered_key(float value)
{
    u32 bits = __float_as_uint(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

INLINE float from_ordered_key(u32 key)
{
    return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
}

/* The SplitMix64 hash, as the host's mr_mix(). */
INLINE u64 mix(u64 bits)
{
    bits += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

/* ---- Programmatic dependent launch (PDL) ----------------------------------------------------- *
 * From sm_90, a kernel may start while its predecessor still runs, and load what does not depend
 * on it. On older GPUs the PDL calls do nothing.
 *
 * A step is a CUDA graph of such kernels rather than one persistent kernel, which would save only
 * the wait at each kernel's end. On an H200, resident blocks that poll for their input instead are
 * 1 to 2.5% slower in bf16 and FP8, and no faster in int4. Kernel boundaries also keep a step from
 * hanging on a GPU that is shared. */

/* The PDL trigger: once every block has called it, the next kernel starts wherever it has room. */
INLINE void pdl_launch_dependents()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* The PDL wait: returns when the previous kernel is complete and its writes are visible. Before
 * this call a kernel may read only what no kernel of the step writes, and may write no global
 * memory. The call also triggers the next kernel, which, unless it was triggered earlier, therefore
 * finds all kernels before this one complete. */
INLINE void pdl_wait()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    pdl_launch_dependents();
}

/* Prefetches `size` bytes, a multiple of 16, into L2. Before sm_90 it does nothing. */
INLINE void prefetch_l2_range(const void *from, u32 size)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(size) : "memory");
#endif
}

/* A warp prefetches share number `index` of `range`. */
INLINE void prefetch_share(const mr_prefetch_arguments &range, u64 index)
{
    if (range.size && threadIdx.x % 32 == 0)
        prefetch_l2_range(range.base + index * range.stride, range.size);
}

/* Every warp of the grid prefetches its share of `range`. That keeps DRAM busy while one kernel
 * writes its results and the next one reads them. */
INLINE void prefetch_l2_bulk(const mr_prefetch_arguments &range)
{
    u32 block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    prefetch_share(range, (block * blockDim.x + threadIdx.x) / 32);
}

/* True in the last of the `n_blocks` blocks that share an atomic counter to get here. That block
 * sees the others' writes, provided that its loads bypass L1. The counter starts at zero, and wraps
 * to zero for the next launch. */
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

/* ---- Reductions and asynchronous copies ------------------------------------------------------ */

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

/* Butterfly all-reduce over the lanes whose numbers differ in the bits FIRST to LAST, both given as
 * masks. The default is the whole warp, and <1, 2> is each group of four lanes. */
template <int FIRST = 1, int LAST = 16, class T, class Op> INLINE T warp_reduce(T value, Op op)
{
#pragma unroll
    for (int bit = FIRST; bit <= LAST; bit *= 2)
        value = op(value, __shfl_xor_sync(ALL_LANES, value, bit));
    return value;
}

/* All-reduce over a block, in a fixed order. `scratch` holds N_WARPS values, and may be used again
 * after the next __syncthreads(). */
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

/* cp.async from global to shared memory. Unless `valid`, it reads nothing and writes zeros. */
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

/* cp.async of 16 bytes for data that is read once, with an evict-first hint so that it does not
 * push activations and code out of L2. With L2_256B it asks L2 to fetch 256 bytes instead, for a
 * caller that reads a narrow piece of each row now and the next piece soon. */
template <bool L2_256B = false>
INLINE void cp_async_evict_first(void *to, const void *from, bool valid)
{
    /* With a cache hint, ptxas 13.0 emits an illegal instruction if the shared address ends in
     * adding a warp-uniform offset. So the last operation is an XOR with a zero that ptxas cannot
     * predict. */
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

/* Waits until at most PENDING of this thread's committed cp.async groups are still in flight. */
template <int PENDING> INLINE void cp_async_wait()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

INLINE void prefetch_l2(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* ---- Tensor cores ---------------------------------------------------------------------------- *
 * mma.m16n8k16 computes c[16 x 8] += a[16 x 16] b[16 x 8]. Throughout the kernels, g = lane / 4
 * and t = lane % 4. A lane's fragments, as (row, column), are:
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

/* Loads four 8 x 8 matrices of 16-bit elements from shared memory. Lane i passes the address of row
 * i % 8 of matrix i / 8, and gets the pair at (g, 2t) of each matrix, or of its transpose. */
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

/* Transposes an 8 x 8 matrix of 16-bit elements that the warp holds as ldmatrix leaves it. */
INLINE u32 movmatrix_trans(u32 pairs)
{
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pairs));
    return pairs;
}
