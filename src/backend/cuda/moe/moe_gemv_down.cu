/* MoE for a few tokens: the down projection of each token's active experts, and their weighted sum.
 *
 * Layout   x has a row for each assignment. The output is f32.
 * Bound    Latency. The router's logits are two kernels old, so a block routes the token and loads
 *          most of its weights before its PDL wait.
 * Block    (row block, token). It takes up to 32 rows of every active expert, so that the sum over
 *          the experts needs no trip through global memory.
 * Warp     Takes one expert, or a range of its columns, with its own cp.async pipeline and its own
 *          copy of the prologue.
 * Order    The warps' results are added in top-k order, so the result is repeatable.
 * Defines  Those of gemv_sums.cuh with TOKENS = 1, and of routing.cuh; WARPS, a multiple of
 *          N_ACTIVE; BLOCKS, STAGES; ADDS to add the result to the output.
 * Check    The CPU back end's MoE operator. */
#define ROW_WARPS 1
#include "backend/cuda/gemm/gemv_sums.cuh"
#include "backend/cuda/moe/routing.cuh"

constexpr int EXPERT_WARPS = WARPS / N_ACTIVE, ROW_TILES = divide_up(divide_up(ROWS, BLOCKS), 16);
static_assert(ROW_TILES <= 2, "each lane finishes one output");

struct Shared {
    Stage stages[WARPS][STAGES];
    SharedInput inputs[N_ACTIVE];
    PairTable table;
    float sums[WARPS][2][1][16];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's plan must cover this");

/* Brings the vectors [begin, end) of a row of x into shared memory, and returns the row's scale. */
INLINE float load_x(SharedInput &input, const mr_gemm_arguments &a, int row_of_x, int begin,
                    int end)
{
    const int lane = threadIdx.x % 32;
    if constexpr (FUSED) {
        RowScratch unused;
        const Row row(a.prologue, NormWeight(a.prologue), row_of_x, unused);
#pragma unroll
        for (int own = 0; own < divide_up(X_VECS, 32); own++) {
            int vec = 32 * own + lane;
            input.put_own(0, row, own, vec >= begin && vec < end);
        }
        return row.scale[0];
    }
    auto x = static_cast<const uint4 *>(a.prologue.x) + size_t(row_of_x) * (X_PITCH / 8);
    constexpr int BATCH = 6; /* loads in flight */
#pragma unroll 1
    for (int first = begin; first < end; first += 32 * BATCH) {
        uint4 vecs[BATCH];
#pragma unroll
        for (int i = 0, vec = first + lane; i < BATCH; i++, vec += 32)
            vecs[i] = vec < min(end, ROW_VECS) ? x[vec] : uint4{};
#pragma unroll
        for (int i = 0, vec = first + lane; i < BATCH && vec - lane < end; i++, vec += 32) {
            uint4 values = operand_of(vecs[i]);
            float sum = X_SUMS ? sum_of_group(values) : 0;
            if (vec < end) input.put(0, vec, values, sum);
        }
    }
    return token_scale(a, row_of_x);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, WARPS <= 9 ? 2 : 1)
    moe_gemv_down(const mr_moe_arguments e)
{
    extern __shared__ __align__(128) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    if (e.gemm.prefetch.base) pdl_launch_dependents(); /* early, for the reason in gemv.cu */
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const int token = blockIdx.y, k = warp / EXPERT_WARPS, part = warp % EXPERT_WARPS;
    const int first = u64(ROWS) * blockIdx.x / BLOCKS,
              count = u64(ROWS) * (blockIdx.x + 1) / BLOCKS - first;
    int begin = K_TILES * part / EXPERT_WARPS, end = K_TILES * (part + 1) / EXPERT_WARPS;

    const mr_active_expert active = Router(e.routing).route(token);
    const int expert = __shfl_sync(ALL_LANES, active.expert, k);
    /* An absent expert's warps take no columns, but still meet the block's barriers. */
    const bool absent = is_absent(expert);
    if (absent) end = begin;
    const mr_gemm_arguments a = of_expert(e.gemm, absent ? 0 : expert);
    /* A warp's weight tiles are numbered along the rows first. */
    auto fetch = [&](int i) {
        int top = i % ROW_TILES * 16, k_tile = begin + i / ROW_TILES;
        if (k_tile < end)
            shared.stages[warp][i % STAGES].fetch<32>(a.matrix, {first + top, count - top}, k_tile,
                                                      lane);
        cp_async_commit();
    };
#pragma unroll 1
    for (int i = 0; i < STAGES; i++) fetch(i);
    EpilogueTerms terms(a, min(first + lane, ROWS - 1));
    if (part > 0) terms.bias[0] = 0;
    shared.table.fill();
    if (part == 0 && lane == 0) shared.inputs[k].clear_padding();
    __syncthreads();

    pdl_wait();
    float scale = absent ? 0
                         : load_x(shared.inputs[k], a, token * N_ACTIVE + k, begin * TILE_K / 8,
                                  end * TILE_K / 8);
    Accumulators sums[ROW_TILES];
#pragma unroll 1
    for (int k_tile = begin, i = 0; k_tile < end; k_tile++)
#pragma unroll
        for (Accumulators &tile : sums) {
            cp_async_wait<STAGES - 1>();
            __syncwarp();
            tile.add(shared.stages[warp][i % STAGES], shared.inputs[k], shared.table, k_tile,
                     k_tile);
            __syncwarp();
            fetch(i++ + STAGES);
        }
    prefetch_l2_bulk(e.gemm.prefetch);
#pragma unroll
    for (int i = 0; i < ROW_TILES; i++) sums[i].flush(shared.sums[warp][i]);
    __syncwarp();
    float &own = shared.sums[warp][lane / 16][0][lane % 16];
    own = output_weight(__shfl_sync(ALL_LANES, active.weight, k)) *
          terms.apply(0, TOKEN_SCALES ? own * scale : own);
    if (absent) own = 0;
    __syncthreads();
    if (threadIdx.x >= count) return;

    float total = 0,
          *to = static_cast<float *>(a.output) + size_t(token) * OUTPUT_PITCH + first + lane;
#pragma unroll
    for (auto &of_warp : shared.sums) total += of_warp[lane / 16][0][lane % 16];
    if (ADDS)
        atomicAdd(to, total); /* the only writer; see write_output() */
    else
        *to = total;
}
