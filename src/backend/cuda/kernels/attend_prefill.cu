/* attend_prefill: causal attention over pages for runs of new tokens, as in FlashAttention-2.
 * cache_write has already stored their keys and values and turned their queries.
 *
 * Bound    The tensor cores.
 * Block    (KV head, tile of query rows, sequence). A row is one query head of one token, and the
 *          heads that share the KV head are neighbours: so a short run still fills a tile, and the
 *          causal edge crosses few keys. Late rows see most keys, and their tiles start first.
 * Warp     Owns 16 TILES rows, so the softmax needs no barrier. Keys arrive while values are
 *          multiplied, and values while keys are.
 * Defines  Those of heads.cuh; TILES; KEYS, taken at a time. */
#include "heads.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS, QUERIES = 16 * TILES * WARPS;
constexpr int PITCH = 2 * HEAD_SIZE + 16, STRIPS = HEAD_SIZE / 16; /* of 16 columns */

struct Shared {
    alignas(16) u8 queries[QUERIES * PITCH], tiles[2][KEYS * PITCH];
    alignas(16) u8 codes[FP8_CACHE ? KEYS * HEAD_SIZE : 16]; /* an FP8 tile on its way in */
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's plan must cover this");

/* This block's rows, of those that its sequence has for its KV head. */
struct Rows {
    int first_token, start, first, count;

    INLINE Rows(const mr_attention_arguments &a, int sequence)
    {
        first_token = a.first_token[sequence];
        start = a.positions[first_token];
        first = (gridDim.y - 1 - blockIdx.y) * QUERIES;
        count = min(QUERIES, (a.first_token[sequence + 1] - first_token) * SHARING - first);
    }
    INLINE int position(int row) const
    {
        return start + (first + min(row, count - 1)) / SHARING;
    }
    /* In an array of [tokens][HEADS][HEAD_SIZE]. */
    INLINE size_t offset(int row) const
    {
        size_t token = first_token + (first + row) / SHARING;
        return (token * HEADS + blockIdx.x * SHARING + (first + row) % SHARING) * HEAD_SIZE;
    }
};

INLINE void fetch(Shared &shared, const Cache &cache, Role role, int first, int begin, int end)
{
    constexpr int TO_PITCH = FP8_CACHE ? HEAD_SIZE : PITCH;
    u8 *to = FP8_CACHE ? shared.codes : shared.tiles[role];
#pragma unroll
    for (int row = 0; row < KEYS; row += 16)
        cache.fetch<THREADS, TO_PITCH, false>(to + row * TO_PITCH, role, first + row, begin, end,
                                              threadIdx.x);
    commit_copies();
}

/* Waits for the last fetch, and widens it if it is FP8. */
INLINE void receive(Shared &shared, Role role)
{
    wait_for_copies<0>();
    __syncthreads();
    if (!FP8_CACHE) return;
#pragma unroll
    for (u32 pass = 0; pass < divide_up(KEYS * HEAD_SIZE / 8, THREADS); pass++) {
        u32 i = pass * THREADS + threadIdx.x;
        if (i >= KEYS * HEAD_SIZE / 8) break;
        uint2 codes = reinterpret_cast<const uint2 *>(shared.codes)[i];
        auto widen_two = [](u32 word, u32 selectors) {
            return pair_from_odd_bytes<ACTIVATION, E4M3>(__byte_perm(word, 0, selectors));
        };
        *reinterpret_cast<uint4 *>(shared.tiles[role] + i / (HEAD_SIZE / 8) * PITCH +
                                   i % (HEAD_SIZE / 8) * 16) = {
            widen_two(codes.x, 0x1404), widen_two(codes.x, 0x3424), widen_two(codes.y, 0x1404),
            widen_two(codes.y, 0x3424)};
    }
    __syncthreads();
}

/* A warp's running softmax. Index [tile][half] is row 16 tile + 8 half + g. */
struct Softmax {
    float weighted[TILES][2 * STRIPS][4] = {}, largest[TILES][2], mass[TILES][2] = {};
    float scores[TILES][KEYS / 8][4];

    INLINE Softmax()
    {
#pragma unroll
        for (auto &rows : largest) rows[0] = rows[1] = -INFINITY;
    }

    INLINE void score(const u8 *queries, const u8 *keys)
    {
        int lane = threadIdx.x % 32, own = lane % 16 * PITCH + lane / 16 * 16;
#pragma unroll
        for (int i = 0; i < TILES * KEYS / 2; i++)
            scores[i / (KEYS / 2)][i / 4 % (KEYS / 8)][i % 4] = 0;
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++) {
            uint4 q[TILES];
#pragma unroll
            for (int tile = 0; tile < TILES; tile++)
                q[tile] = load_matrices(queries + 16 * tile * PITCH + own + 32 * strip);
#pragma unroll
            for (int j = 0; j < KEYS / 8; j += 2) {
                /* Matrices in the order (keys, columns): (0, 0), (0, 8), (8, 0), (8, 8). */
                int row = 8 * j + lane / 16 * 8 + lane % 8;
                uint4 k = load_matrices(keys + row * PITCH + 32 * strip + lane / 8 % 2 * 16);
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    mma<ACTIVATION>(scores[tile][j], q[tile], k.x, k.y);
                    mma<ACTIVATION>(scores[tile][j + 1], q[tile], k.z, k.w);
                }
            }
        }
    }

    INLINE void mask(const Rows &rows, int top, int first_key)
    {
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            int position = rows.position(top + 8 * i + threadIdx.x % 32 / 4);
#pragma unroll
            for (int j = 0; j < KEYS / 4; j++) {
                int key = first_key + j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2;
                if (key > position || (WINDOW && key <= position - WINDOW))
                    scores[i / 2][j / 2][i % 2 * 2 + j % 2] = -INFINITY;
            }
        }
    }

    /* Turns the scores into weights. `factor` is positive. */
    INLINE void weigh(float factor)
    {
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            int tile = i / 2, at = i % 2 * 2;
            float old = largest[tile][i % 2], top = old, added = 0;
#pragma unroll
            for (auto &s : scores[tile]) top = fmaxf(top, fmaxf(s[at], s[at + 1]));
            top = largest[tile][i % 2] = reduce_lanes<1, 2>(top, Max{});
            float shift =
                top == -INFINITY ? 0 : top * factor; /* a window may have hidden all so far */
            float fade = fast_exp2(old * factor - shift);
#pragma unroll
            for (auto &s : scores[tile]) {
                s[at] = fast_exp2(s[at] * factor - shift),
                s[at + 1] = fast_exp2(s[at + 1] * factor - shift);
                added += s[at] + s[at + 1];
            }
            mass[tile][i % 2] = mass[tile][i % 2] * fade + added;
#pragma unroll
            for (auto &sums : weighted[tile]) sums[at] *= fade, sums[at + 1] *= fade;
        }
    }

    INLINE void add(const u8 *values)
    {
        int lane = threadIdx.x % 32, own = lane % 16 * PITCH + lane / 16 * 16;
#pragma unroll
        for (int j = 0; j < KEYS / 8; j += 2) {
            uint4 p[TILES]; /* two results of one mma lie exactly as an operand of the next */
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                const float *left = scores[tile][j], *right = scores[tile][j + 1];
                p[tile] = {pair<ACTIVATION>(left[0], left[1]), pair<ACTIVATION>(left[2], left[3]),
                           pair<ACTIVATION>(right[0], right[1]),
                           pair<ACTIVATION>(right[2], right[3])};
            }
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) {
                uint4 v = load_matrices<true>(values + 8 * j * PITCH + own + 32 * strip);
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    mma<ACTIVATION>(weighted[tile][2 * strip], p[tile], v.x, v.y);
                    mma<ACTIVATION>(weighted[tile][2 * strip + 1], p[tile], v.z, v.w);
                }
            }
        }
    }

    /* Into the warp's rows of shared memory, from where they can be stored in whole lines. */
    INLINE void write(u8 *to, float factor) const
    {
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            float scale = factor / reduce_lanes<1, 2>(mass[i / 2][i % 2], Sum{});
            auto row = reinterpret_cast<u32 *>(to + (8 * i + threadIdx.x % 32 / 4) * PITCH);
#pragma unroll
            for (int j = 0; j < 2 * STRIPS; j++) {
                const float *sums = weighted[i / 2][j] + i % 2 * 2;
                row[4 * j + threadIdx.x % 4] = pair<ACTIVATION>(sums[0] * scale, sums[1] * scale);
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    attend_prefill(const mr_attention_arguments a)
{
    extern __shared__ __align__(128) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    constexpr int ACROSS = HEAD_SIZE / 8;
    int sequence = a.first + blockIdx.z, kv_head = blockIdx.x, top = threadIdx.x / 32 * 16 * TILES;
    const Rows rows(a, sequence);
    const Cache cache(a, sequence, kv_head);
    wait_for_inputs();
    if (rows.count <= 0) return;

    for (u32 i = threadIdx.x; i < QUERIES * ACROSS; i += THREADS)
        copy_async(shared.queries + i / ACROSS * PITCH + i % ACROSS * 16,
                   a.turned_queries + rows.offset(i / ACROSS) + i % ACROSS * 8,
                   i / ACROSS < rows.count);
    int earliest = rows.position(0), latest = rows.position(QUERIES);
    int begin = window_start(earliest), end = latest + 1;
    float factor = score_factor(a, kv_head);
    Softmax softmax;

    fetch(shared, cache, KEY, begin / KEYS * KEYS, begin, end);
    for (int key = begin / KEYS * KEYS; key < end; key += KEYS) {
        receive(shared, KEY);
        fetch(shared, cache, VALUE, key, begin, end);
        softmax.score(shared.queries + top * PITCH, shared.tiles[KEY]);
        if (key + KEYS - 1 > earliest || key < window_start(latest)) softmax.mask(rows, top, key);
        receive(shared, VALUE);
        if (key + KEYS < end) fetch(shared, cache, KEY, key + KEYS, begin, end);
        softmax.weigh(factor);
        softmax.add(shared.tiles[VALUE]);
    }

    softmax.write(shared.queries + top * PITCH, value_factor(a, kv_head));
    __syncthreads();
    for (u32 i = threadIdx.x; i < rows.count * ACROSS; i += THREADS)
        *reinterpret_cast<uint4 *>(a.output + rows.offset(i / ACROSS) + i % ACROSS * 8) =
            *reinterpret_cast<const uint4 *>(shared.queries + i / ACROSS * PITCH + i % ACROSS * 16);
}
