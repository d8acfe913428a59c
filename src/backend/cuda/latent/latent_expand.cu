/* latent_expand: makes some heads' keys and values for the whole contexts of some sequences, as a
 * paged KV cache that the ordinary prefill kernels can read. It is a GEMM of the cached latents and
 * the up-projection, which gathers from one cache and scatters to the other.
 *
 * Layout   See mr_latent_arguments. The sequences take consecutive pages. A key is its plain part,
 *          the rotated part and zeros. A value's padding is not written.
 * Bound    The tensor cores.
 * Block    (TILE rows of the up-projection, expanded page). The host only has a bound on the pages,
 *          so the last blocks may have none.
 * Warp     64 positions by 64 rows, fed by a cp.async pipeline.
 * Defines  Those of latent.cuh; EXPANDED_SIZE; STAGES.
 * Check    The CPU back end's latent attention. */
#include "backend/cuda/latent/latent.cuh"

constexpr int THREADS = 128, TILE = MR_LATENT_EXPAND_TILE, DEPTH = 32;
constexpr int STEPS = divide_up(RANK, DEPTH);

struct Stage {
    alignas(16) u16 latents[TILE][DEPTH + 8], weights[TILE][DEPTH + 8];
};

union Shared {
    Stage stages[STAGES];
    alignas(16) u16 results[TILE][TILE + 8];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host asks for too little memory");

/* This block's page holds `count` positions of a sequence, from `first`. */
struct Page {
    int sequence, first, count;
};

INLINE Page find_page(const mr_latent_arguments &a)
{
    int first = blockIdx.y * TILE;
    for (int sequence = a.n_absorbed_sequences; sequence < a.n_sequences; sequence++) {
        int length = a.positions[a.first_token[sequence + 1] - 1] + 1;
        if (first < length) return {sequence, first, min(length - first, TILE)};
        first -= divide_up(length, TILE) * TILE;
    }
    return {};
}

INLINE int page_number(const mr_latent_arguments &a)
{
    u32 slab_pages = HEADS / a.n_pass_heads;
    return blockIdx.y / slab_pages * 2 * HEADS + blockIdx.y % slab_pages * a.n_pass_heads;
}

/* Here and below, heads and the up-projection's rows count from the first of the pass. */
INLINE u16 *expanded_row(const mr_latent_arguments &a, bool is_value, int head, int row)
{
    size_t plane = page_number(a) + is_value * HEADS + head;
    return a.expanded_kv + (plane * TILE + row) * EXPANDED_SIZE;
}

/* Four threads copy a row of a stage. Rows past the end of either operand repeat its last. */
struct Loader {
    static constexpr int COPIES = TILE * 4 / THREADS;
    const u16 *latents[COPIES], *weights[COPIES];

    static INLINE int row(int copy)
    {
        return (copy * THREADS + threadIdx.x) / 4;
    }
    INLINE Loader(const mr_latent_arguments &a, const PagedLatents &cache, const Page &page)
    {
        int n_rows = a.n_pass_heads * HEAD_ROWS;
#pragma unroll
        for (int copy = 0; copy < COPIES; copy++) {
            size_t weight_row = min(int(blockIdx.x) * TILE + row(copy), n_rows - 1);
            latents[copy] = cache.row(page.first + min(row(copy), page.count - 1));
            weights[copy] = a.up_projection + (a.first_head * HEAD_ROWS + weight_row) * RANK;
        }
    }

    /* Commits a cp.async group, even past the last step. */
    INLINE void fetch(Shared &shared, int step) const
    {
        Stage &stage = shared.stages[step % STAGES];
        int own = threadIdx.x % 4 * 8, column = step * DEPTH + own;
        bool exists = RANK % DEPTH == 0 || column < RANK;
#pragma unroll
        for (int copy = 0; copy < COPIES; copy++) {
            if (step >= STEPS) break;
            cp_async(&stage.latents[row(copy)][own], latents[copy] + column, exists);
            cp_async(&stage.weights[row(copy)][own], weights[copy] + column, exists);
        }
        cp_async_commit();
    }
};

INLINE void multiply(Shared &shared, const Loader &loader)
{
    int lane = threadIdx.x % 32, position0 = threadIdx.x / 64 * 64,
        row0 = threadIdx.x / 32 % 2 * 64;
    float sums[4][8][4] = {};
#pragma unroll
    for (int step = 0; step < STAGES - 1; step++) loader.fetch(shared, step);
#pragma unroll STAGES
    for (int step = 0; step < STEPS; step++) {
        cp_async_wait<STAGES - 2>();
        __syncthreads();
        loader.fetch(shared, step + STAGES - 1);
        const Stage &stage = shared.stages[step % STAGES];
#pragma unroll
        for (int k = 0; k < DEPTH; k += 16) {
            uint4 x[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                x[i] =
                    ldmatrix_x4(&stage.latents[position0 + 16 * i + lane % 16][k + lane / 16 * 8]);
#pragma unroll
            for (int j = 0; j < 8; j += 2) {
                uint4 w = ldmatrix_x4(
                    &stage.weights[row0 + 8 * j + lane / 16 * 8 + lane % 8][k + (lane & 8)]);
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    mma<ACTIVATION>(sums[i][j], x[i], w.x, w.y);
                    mma<ACTIVATION>(sums[i][j + 1], x[i], w.z, w.w);
                }
            }
        }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; i++)
#pragma unroll
        for (int j = 0; j < 8; j++) {
            const float *two = sums[i / 2][j] + i % 2 * 2;
            u16 *to = &shared.results[position0 + 8 * i + lane / 4][row0 + 8 * j + lane % 4 * 2];
            *reinterpret_cast<u32 *>(to) = pair<ACTIVATION>(two[0], two[1]);
        }
    __syncthreads();
}

/* A thread keeps to eight rows of the up-projection, which lie within one key or one value. */
INLINE void scatter(const Shared &shared, const mr_latent_arguments &a, const Page &page)
{
    int own = threadIdx.x % (TILE / 8) * 8, weight_row = blockIdx.x * TILE + own;
    if (weight_row >= a.n_pass_heads * HEAD_ROWS) return;
    int head = weight_row / HEAD_ROWS, within = weight_row % HEAD_ROWS;
    bool is_value = within >= PLAIN_SIZE;
    u16 *to = expanded_row(a, is_value, head, 0) + within - is_value * PLAIN_SIZE;
#pragma unroll 4
    for (int row = threadIdx.x / (TILE / 8); row < page.count; row += THREADS / (TILE / 8))
        chunk_at(to + row * EXPANDED_SIZE) = chunk_at(&shared.results[row][own]);
}

/* The rest of each key. The page's blocks share out its positions, and write every head's. */
INLINE void copy_rotated(const mr_latent_arguments &a, const PagedLatents &cache, const Page &page)
{
    constexpr int CHUNKS = (EXPANDED_SIZE - PLAIN_SIZE) / 8;
    for (int row = blockIdx.x; row < page.count; row += gridDim.x) {
        const u16 *key = cache.row(page.first + row) + RANK;
        for (u32 i = threadIdx.x; i < a.n_pass_heads * CHUNKS; i += THREADS) {
            int column = i % CHUNKS * 8;
            chunk_at(expanded_row(a, false, i / CHUNKS, row) + PLAIN_SIZE + column) =
                column < ROPE_WIDTH ? chunk_at(key + column) : uint4{};
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) latent_expand(const mr_latent_arguments a)
{
    extern __shared__ __align__(128) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    const Page page = find_page(a);
    if (page.count == 0) return;
    const PagedLatents cache(a, page.sequence);
    const Loader loader(a, cache, page);
    pdl_wait();

    if (blockIdx.x == 0 && threadIdx.x == 0) {
        a.expanded_pages[blockIdx.y] = page_number(a);
        if (page.first == 0) a.expanded_first_page[page.sequence] = blockIdx.y;
    }
    multiply(shared, loader);
    scatter(shared, a, page);
    copy_rotated(a, cache, page);
}
