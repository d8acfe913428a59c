/* Warp-specialised GEMM for sm_90a, for weights that need no dequantising: 16-bit weights, or E4M3
 * weights with E4M3 activations. TMA loads both operands, and wgmma reads them from shared memory.
 *
 * Layout   W and x are row-major, behind the tensor maps of gemm_tma.c. Weights are wgmma's A
 *          operand (M = 64), and tokens are its N.
 * Bound    Memory, up to about 128 tokens. Where it can, the host chooses BLOCK_ROWS so that the
 *          grid is one wave, with one block per SM. A block fills its pipeline with weights before
 *          its PDL wait, which covers the gap between two kernels.
 * Block    (token tile, row tile, split): TOKENS tokens by BLOCK_ROWS rows. With a GLU, the first
 *          half of the rows are gate rows and the second half their up rows.
 * Warp     One thread of the last warp is the producer. The other warps are consumer warpgroups,
 *          each with a tile of 64 rows. The last tile may reach past BLOCK_ROWS into whatever lies
 *          there, and those sums are dropped.
 * Order    With 16-bit weights, the order of summation depends only on SPLIT_K, as in tile.cuh.
 * Defines  Those of weights.cuh and split_k.cuh; BLOCK_ROWS, a multiple of 16; WARPS; STAGES, each
 *          of TILE_K columns; BLOCKS_PER_SM, for the launch bounds.
 * Check    The CPU back end's linear. */
#include "backend/cuda/gemm/split_k.cuh"
#include "backend/cuda/weights/weights.cuh"

constexpr Type ELEMENT = CODE == PLAIN ? ACTIVATION : E4M3;
/* The tensor maps and Swizzled count columns of 16 bits, so they see two E4M3 values as one column.
 * SPAN is a stage's width in those columns. */
constexpr int PACKED = 2 / SIZE<ELEMENT>, SPAN = TILE_K / PACKED;

constexpr int CONSUMER_WARPS = WARPS - 1, PARTS = EPILOGUE == GLU ? 2 : 1;
constexpr int BLOCK_OUTPUTS = BLOCK_ROWS / PARTS;

/* In shared memory, weights are [8-row group][128-byte K slice] and x is [K slice][token]. */
struct Stage {
    u8 weights[PARTS][BLOCK_OUTPUTS * 2 * SPAN], x[SPAN / 64][TOKENS * 128];
};

/* The rows by which the last warpgroup's tile reads past the end of a stage. */
constexpr int OVERHANG = 16 * CONSUMER_WARPS - BLOCK_ROWS - TOKENS;

struct Shared {
    union {
        Stage stages[STAGES];
        u8 padded_stages[STAGES * sizeof(Stage) + (OVERHANG > 0 ? OVERHANG * 2 * SPAN : 16)];
        SplitKSums<BLOCK_ROWS, BLOCK_OUTPUTS> results;
    };
    MBarrier full[STAGES], empty[STAGES];
    float token_scales[TOKENS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's plan must cover this");

/* The producer, for columns `begin` to `end`. The first stages' weights are requested before the
 * PDL wait, and x only after it. */
INLINE void produce(Shared &shared, const mr_tma_gemm_arguments &a, int begin, int end)
{
    int n_k_tiles = divide_up(end - begin, SPAN);
    auto fetch_weights = [&](int slot, int k_tile) {
        shared.full[slot].arrive_expect_tx(sizeof(Stage));
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            int row = part * OUTPUTS + blockIdx.y * BLOCK_OUTPUTS;
            tma_load_4d_evict_first(shared.stages[slot].weights[part], a.weights,
                                    {0, 0, (begin + k_tile * SPAN) / 64, row / 8},
                                    shared.full[slot]);
        }
    };
    for (int k_tile = 0; k_tile < min(n_k_tiles, STAGES); k_tile++) fetch_weights(k_tile, k_tile);
    prefetch_tensor_map(a.x);
    pdl_wait();
    PipelineState<STAGES> state;
    for (int k_tile = 0; k_tile < n_k_tiles; k_tile++, state.advance()) {
        if (k_tile >= STAGES) {
            shared.empty[state.slot].wait(state.parity ^ 1);
            fetch_weights(state.slot, k_tile);
        }
#pragma unroll
        for (int slice = 0; slice < SPAN / 64; slice++)
            tma_load_2d(shared.stages[state.slot].x[slice], a.x,
                        {begin + k_tile * SPAN + 64 * slice, int(blockIdx.x) * TOKENS},
                        shared.full[state.slot]);
    }
}

/* Multiplies one stage for the N tokens from `first`. With ADD it accumulates into `sums`, and
 * otherwise overwrites them. */
template <bool ADD, int N>
INLINE void multiply_stage(float (&sums)[N / 8][4], Stage &stage, int tile, int first)
{
    const Swizzled<8, 1024, 16 * SPAN> weights{stage.weights[0] + tile * 64 * 2 * SPAN};
    const Swizzled<TOKENS> x{stage.x[0]};
    wgmma_fence_operands(sums);
    wgmma_fence();
    wgmma_ss<ELEMENT, N, ADD>(sums, weights.descriptor(0, 0), x.descriptor(first, 0));
#pragma unroll
    for (int k = 16; k < SPAN; k += 16)
        wgmma_ss<ELEMENT, N, true>(sums, weights.descriptor(0, k), x.descriptor(first, k));
    wgmma_commit();
    wgmma_wait<0>();
    wgmma_fence_operands(sums);
}

/* Accumulates one stage. FP8 wgmma keeps only about 14 bits of a sum, so each stage starts from
 * zero, and its result is added in f32 on the CUDA cores. */
INLINE void add_stage(float (&sums)[TOKENS / 8][4], Stage &stage, int tile)
{
    if constexpr (ELEMENT != E4M3) return multiply_stage<true, TOKENS>(sums, stage, tile, 0);
    /* As many tokens at a time as there are registers for. */
    constexpr int MMA_TOKENS = TOKENS <= 64 ? TOKENS : WARPS > 16 ? 32 : 64;
    float part[MMA_TOKENS / 8][4];
#pragma unroll
    for (int first = 0; first < TOKENS; first += MMA_TOKENS) {
        multiply_stage<false, MMA_TOKENS>(part, stage, tile, first);
#pragma unroll
        for (int i = 0; i < MMA_TOKENS / 2; i++)
            sums[first / 8 + i / 4][i % 4] += part[i / 4][i % 4];
    }
}

INLINE void consume(Shared &shared, int warp, int begin, int end)
{
    float sums[TOKENS / 8][4] = {};
    PipelineState<STAGES> state;
#pragma unroll 1
    for (int column = begin; column < end; column += SPAN, state.advance()) {
        shared.full[state.slot].wait(state.parity);
        add_stage(sums, shared.stages[state.slot], warp / 4);
        if (threadIdx.x % 32 == 0) shared.empty[state.slot].arrive();
    }
    named_barrier_sync(1, 32 * CONSUMER_WARPS); /* the results overwrite the stages */
#pragma unroll
    for (int i = 0; TOKEN_SCALES && i < TOKENS / 2; i++)
        sums[i / 4][i % 4] *= shared.token_scales[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2];
    if (16 * warp < BLOCK_ROWS) shared.results.put(16 * warp, sums);
}

extern "C" __global__ void CLUSTER __launch_bounds__(32 * WARPS, BLOCKS_PER_SM)
    gemm_tma(const __grid_constant__ mr_tma_gemm_arguments a)
{
    extern __shared__ __align__(1024) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    if (a.gemm.prefetch.base) pdl_launch_dependents(); /* early, for the reason in gemv.cu */
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    int begin = first_column_of_split(blockIdx.z) / PACKED;
    int end = first_column_of_split(blockIdx.z + 1) / PACKED;
    if (threadIdx.x < STAGES) {
        shared.full[threadIdx.x].init(1);
        shared.empty[threadIdx.x].init(CONSUMER_WARPS);
        fence_proxy_async();
    }
    __syncthreads();
    int first = blockIdx.x * TOKENS, count = min(TOKENS, a.gemm.n_tokens - first);
    int first_output = blockIdx.y * BLOCK_OUTPUTS;
    if (warp < CONSUMER_WARPS) {
        if (threadIdx.x < BLOCK_OUTPUTS) prefetch_terms(a.gemm, first_output + threadIdx.x);
        pdl_wait();
        if (TOKEN_SCALES && threadIdx.x < TOKENS)
            shared.token_scales[threadIdx.x] =
                token_scale(a.gemm, first + min(int(threadIdx.x), count - 1));
        consume(shared, warp, begin, end);
    } else {
        if (threadIdx.x % 32 == 0) produce(shared, a, begin, end);
        __syncwarp();
    }
    prefetch_l2_bulk(a.gemm.prefetch);
    shared.results.write<32 * WARPS>(a.gemm, first_output, blockIdx.z, count,
                                     [=](int i) { return first + i; });
}
