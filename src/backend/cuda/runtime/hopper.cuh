/* Wrappers for the PTX of sm_90a (Hopper): mbarriers, named barriers, thread block clusters, TMA
 * and wgmma. */
#pragma once

#include "backend/cuda/runtime/common.cuh"

/* ---- Barriers -------------------------------------------------------------------------------- */

/* An mbarrier in shared memory. A phase completes when the number of arrivals given to init() is
 * reached, and the next phase then begins. */
struct MBarrier {
    u64 state;

    INLINE void init(int arrivals)
    {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(arrivals)
                     : "memory");
    }
    INLINE void arrive()
    {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this))
                     : "memory");
    }
    /* The same without a branch, which would make ptxas serialise the wgmmas in flight. */
    INLINE void arrive_if(bool wanted)
    {
        asm volatile(
            "{\n\t.reg .pred wanted;\n\tsetp.ne.u32 wanted, %1, 0;\n\t"
            "@wanted mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(shared_address(this)),
            "r"(u32(wanted))
            : "memory");
    }
    /* Arrives, and makes the phase also wait for `bytes` bytes of TMA loads. */
    INLINE void arrive_expect_tx(u32 bytes)
    {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
            "r"(bytes)
            : "memory");
    }
    /* Arrives for this thread once all the cp.async copies that it has started are complete. */
    INLINE void cp_async_arrive()
    {
        asm volatile(
            "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
            : "memory");
    }
    /* Waits for the phase with this parity to complete. On a new barrier, wait(1) passes. */
    INLINE void wait(u32 parity)
    {
        asm volatile("{\n\t.reg .pred ended;\n"
                     "again:\n\tmbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n\t"
                     "@!ended bra again;\n}" ::"r"(shared_address(this)),
                     "r"(parity)
                     : "memory");
    }
};

/* A position in a circular pipeline with an mbarrier for each stage: `slot` is the stage's index,
 * and `parity` that of its current phase. */
template <int N_STAGES> struct PipelineState {
    u32 slot = 0, parity = 0;

    INLINE void advance()
    {
        if (++slot == N_STAGES) slot = 0, parity ^= 1;
    }
};

/* Named barriers; __syncthreads() uses number 0. `threads` counts those that wait and those that
 * only arrive. */
INLINE void named_barrier_sync(int number, int threads)
{
    asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

INLINE void named_barrier_arrive(int number, int threads)
{
    asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

/* Sets a warpgroup's registers per thread. An increase waits for another warpgroup's decrease. */
template <int COUNT> INLINE void setmaxnreg_dec()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> INLINE void setmaxnreg_inc()
{
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

/* ---- Clusters -------------------------------------------------------------------------------- */

/* A barrier for every thread of the cluster. It orders memory only with RELEASE_ACQUIRE. */
template <bool RELEASE_ACQUIRE> INLINE void cluster_sync()
{
    if (RELEASE_ACQUIRE)
        asm volatile("barrier.cluster.arrive;\n\tbarrier.cluster.wait;" ::: "memory");
    else
        asm volatile("barrier.cluster.arrive.relaxed;\n\tbarrier.cluster.wait;" ::: "memory");
}

/* Distributed shared memory: the address of `own` in the cluster's block `rank`. */
template <class T> INLINE T *map_shared_rank(T *own, u32 rank)
{
    asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
    return own;
}

/* Atomically adds four floats to global memory, without waiting for the old values. */
INLINE void red_add_v4(float *to, const float (&x)[4])
{
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x[0]), "f"(x[1]),
                 "f"(x[2]), "f"(x[3])
                 : "memory");
}

INLINE void red_add_v2(float *to, float x, float y)
{
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(x), "f"(y) : "memory");
}

/* ---- Shared memory tiles and TMA ------------------------------------------------------------- */

/* A tile of HEIGHT rows of 16-bit elements in the 128-byte swizzle of wgmma and TMA, aligned to
 * 1,024 bytes. It is cut into slices of 128 bytes (64 columns), SLICE_STRIDE bytes apart, and those
 * into groups of 8 rows, GROUP_STRIDE bytes apart. Within a row of a slice, the index of each
 * 16-byte chunk is XORed with row % 8. */
template <int HEIGHT, u32 SLICE_STRIDE = HEIGHT * 128, u32 GROUP_STRIDE = 1024> struct Swizzled {
    u8 *base;

    INLINE u8 *at(u32 row, u32 byte) const
    {
        return base + (byte / 128 * SLICE_STRIDE + row * 128 + row / 8 * (GROUP_STRIDE - 1024) +
                       (byte % 128 ^ row % 8 * 16));
    }

    /* The wgmma matrix descriptor of the part that starts at (row, column), where `row` is a
     * multiple of 8. Its fields are the address, the leading byte offset (SLICE_STRIDE) and the
     * stride byte offset (GROUP_STRIDE), all in units of 16 bytes, and the swizzle mode. */
    INLINE u64 descriptor(u32 row, u32 column) const
    {
        u32 start = shared_address(base) / 16 % (1 << 14) + (SLICE_STRIDE / 16 << 16);
        u32 offset = column / 64 * SLICE_STRIDE + row / 8 * GROUP_STRIDE + column % 64 * 2;
        return u64(GROUP_STRIDE / 16 | 1 << 30) << 32 | (start + offset / 16);
    }
};

/* TMA load of the tensor map's box at coordinates `at`, which counts its bytes on `barrier`.
 * Elements outside the tensor read as zero. */
INLINE void tma_load_2d(void *to, const mr_tensor_map &map, int2 at, MBarrier &barrier)
{
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
                 "l"(&map), "r"(at.x), "r"(at.y), "r"(shared_address(&barrier))
                 : "memory");
}

/* TMA load in five dimensions. With `once`, L2 is told to evict the data first. Otherwise there is
 * no hint, because an explicit evict_normal is slower than none, by 13% in a 16-bit GEMM. */
INLINE void tma_load_5d(void *to, const mr_tensor_map &map, const int (&at)[5], bool once,
                        MBarrier &barrier)
{
#define LOAD "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS                                                                                   \
    "r"(shared_address(to)), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),            \
        "r"(at[4]), "r"(shared_address(&barrier))
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    if (once)
        asm volatile(LOAD ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::OPERANDS,
                     "l"(policy)
                     : "memory");
    else
        asm volatile(LOAD " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::OPERANDS : "memory");
#undef LOAD
#undef OPERANDS
}

INLINE void prefetch_tensor_map(const mr_tensor_map &map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/* Makes this thread's writes to shared memory visible to wgmma, which reads through the async
 * proxy. A barrier must follow. */
INLINE void fence_proxy_async()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Stores four 8 x 8 matrices of 16-bit elements, transposed. A lane gives the pair at (g, 2t) of
 * each matrix, and lane i passes the address for column i % 8 of matrix i / 8. */
INLINE void stmatrix_x4_trans(void *row, uint4 m)
{
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(row)),
                 "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
                 : "memory");
}

/* ---- wgmma ----------------------------------------------------------------------------------- *
 * A warpgroup (four warps) computes c[64 x N] += a[64 x 16] b[16 x N] asynchronously. Each warp
 * has 16 of the rows. Its fragments of c, and of an `a` in registers, are laid out as for N / 8
 * calls of mma(). Nothing else may touch those registers from wgmma_fence() until wgmma_wait(). */

/* A compiler fence, which emits no code: work on these registers is not moved across it. */
template <int N> INLINE void wgmma_fence_operands(float (*c)[4])
{
#pragma unroll
    for (int i = 0; i < N / 2; i++) asm volatile("" : "+f"(c[i / 4][i % 4])::"memory");
}

template <int N> INLINE void wgmma_fence_operands(float (&c)[N][4])
{
    wgmma_fence_operands<8 * N>(&c[0]);
}

template <int N> INLINE void wgmma_fence_operands(uint4 (&a)[N])
{
#pragma unroll
    for (int i = 0; i < N; i++)
        asm volatile("" : "+r"(a[i].x), "+r"(a[i].y), "+r"(a[i].z), "+r"(a[i].w));
}

INLINE void wgmma_fence()
{
    asm volatile("wgmma.fence.sync.aligned;");
}

INLINE void wgmma_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;");
}

/* Waits until at most PENDING of the committed wgmma groups are still in flight. */
template <int PENDING> INLINE void wgmma_wait()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING));
}

// clang-format off
#define NAMES_8 "%0, %1, %2, %3"
#define NAMES_16 NAMES_8 ", %4, %5, %6, %7"
#define NAMES_24 NAMES_16 ", %8, %9, %10, %11"
#define NAMES_32 NAMES_24 ", %12, %13, %14, %15"
#define NAMES_40 NAMES_32 ", %16, %17, %18, %19"
#define NAMES_48 NAMES_40 ", %20, %21, %22, %23"
#define NAMES_56 NAMES_48 ", %24, %25, %26, %27"
#define NAMES_64 NAMES_56 ", %28, %29, %30, %31"
#define NAMES_72 NAMES_64 ", %32, %33, %34, %35"
#define NAMES_80 NAMES_72 ", %36, %37, %38, %39"
#define NAMES_88 NAMES_80 ", %40, %41, %42, %43"
#define NAMES_96 NAMES_88 ", %44, %45, %46, %47"
#define NAMES_104 NAMES_96 ", %48, %49, %50, %51"
#define NAMES_112 NAMES_104 ", %52, %53, %54, %55"
#define NAMES_120 NAMES_112 ", %56, %57, %58, %59"
#define NAMES_128 NAMES_120 ", %60, %61, %62, %63"
#define NAMES_136 NAMES_128 ", %64, %65, %66, %67"
#define NAMES_144 NAMES_136 ", %68, %69, %70, %71"
#define SUMS(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define SUMS_8 SUMS(0)
#define SUMS_16 SUMS_8, SUMS(1)
#define SUMS_24 SUMS_16, SUMS(2)
#define SUMS_32 SUMS_24, SUMS(3)
#define SUMS_40 SUMS_32, SUMS(4)
#define SUMS_48 SUMS_40, SUMS(5)
#define SUMS_56 SUMS_48, SUMS(6)
#define SUMS_64 SUMS_56, SUMS(7)
#define SUMS_72 SUMS_64, SUMS(8)
#define SUMS_80 SUMS_72, SUMS(9)
#define SUMS_88 SUMS_80, SUMS(10)
#define SUMS_96 SUMS_88, SUMS(11)
#define SUMS_104 SUMS_96, SUMS(12)
#define SUMS_112 SUMS_104, SUMS(13)
#define SUMS_120 SUMS_112, SUMS(14)
#define SUMS_128 SUMS_120, SUMS(15)
#define SUMS_136 SUMS_128, SUMS(16)
#define SUMS_144 SUMS_136, SUMS(17)
#define WGMMA_OF(depth, type, n, rest, ...)                                                        \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n depth ".f32." type "." type                \
                 " {" NAMES_##n "}, " rest ";" : SUMS_##n    : __VA_ARGS__)
#define WGMMA(n, ...)                                                                              \
    if constexpr (N == n && T == BF16) WGMMA_OF("k16", "bf16", n, __VA_ARGS__);                    \
    if constexpr (N == n && T == F16) WGMMA_OF("k16", "f16", n, __VA_ARGS__)
// clang-format on

/* wgmma with both operands in shared memory: c = a b^T, or with ACCUMULATE c += a b^T. The
 * descriptors `a` and `b` are K-major and cover 32 bytes of K: 16 elements, or 32 of E4M3. */
template <Type T, int N, bool ACCUMULATE> INLINE void wgmma_ss(float (*c)[4], u64 a, u64 b)
{
    static_assert(N % 8 == 0 && N <= 144, "no wgmma of this N is spelled out");
#define FROM_SHARED(n, names)                                                                      \
    WGMMA(n, names ", 1, 1, 0, 0", "l"(a), "l"(b), "n"(int(ACCUMULATE)));                          \
    if constexpr (N == n && T == E4M3)                                                             \
    WGMMA_OF("k32", "e4m3", n, names ", 1, 1", "l"(a), "l"(b), "n"(int(ACCUMULATE)))
    FROM_SHARED(8, "%4, %5, %6");
    FROM_SHARED(16, "%8, %9, %10");
    FROM_SHARED(24, "%12, %13, %14");
    FROM_SHARED(32, "%16, %17, %18");
    FROM_SHARED(40, "%20, %21, %22");
    FROM_SHARED(48, "%24, %25, %26");
    FROM_SHARED(56, "%28, %29, %30");
    FROM_SHARED(64, "%32, %33, %34");
    FROM_SHARED(72, "%36, %37, %38");
    FROM_SHARED(80, "%40, %41, %42");
    FROM_SHARED(88, "%44, %45, %46");
    FROM_SHARED(96, "%48, %49, %50");
    FROM_SHARED(104, "%52, %53, %54");
    FROM_SHARED(112, "%56, %57, %58");
    FROM_SHARED(120, "%60, %61, %62");
    FROM_SHARED(128, "%64, %65, %66");
    FROM_SHARED(136, "%68, %69, %70");
    FROM_SHARED(144, "%72, %73, %74");
#undef FROM_SHARED
}

/* wgmma with `a` in registers: c += a b. The descriptor `b` is of 16 rows by N columns, or if
 * TRANSPOSED of N rows by 16 columns (K-major). */
template <Type T, int N, bool TRANSPOSED = false>
INLINE void wgmma_rs(float (*c)[4], uint4 a, u64 b)
{
    static_assert(N == 8 || (N % 16 == 0 && N <= 128), "no wgmma of this N is spelled out");
#define OPERANDS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int(!TRANSPOSED))
    WGMMA(8, "{%4, %5, %6, %7}, %8, 1, 1, 1, %9", OPERANDS);
    WGMMA(16, "{%8, %9, %10, %11}, %12, 1, 1, 1, %13", OPERANDS);
    WGMMA(32, "{%16, %17, %18, %19}, %20, 1, 1, 1, %21", OPERANDS);
    WGMMA(48, "{%24, %25, %26, %27}, %28, 1, 1, 1, %29", OPERANDS);
    WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, %37", OPERANDS);
    WGMMA(80, "{%40, %41, %42, %43}, %44, 1, 1, 1, %45", OPERANDS);
    WGMMA(96, "{%48, %49, %50, %51}, %52, 1, 1, 1, %53", OPERANDS);
    WGMMA(112, "{%56, %57, %58, %59}, %60, 1, 1, 1, %61", OPERANDS);
    WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, %69", OPERANDS);
#undef OPERANDS
}
