/* latent_prologue: all that comes before attention. It caches the new tokens' normed latents and
 * rotated keys, and makes their queries, in the absorbed form or the expanded.
 *
 * Bound    Latency in decode, so K is fetched before the PDL wait. Memory in prefill.
 * Block    The first blocks absorb: (head, slice of K's columns, group of tokens). Each of the
 *          others takes one token, and does all that is not a GEMM.
 * Defines  Those of latent.cuh; LATENT_PITCH and QUERY_PITCH, of the sources' rows; the flags
 *          ROPE_NEIGHBOURS and QUERY_SCALING; EXPANDED_SIZE, or 0 if there is no such form.
 * Check    The CPU back end's latent attention. */
#include "backend/cuda/latent/latent.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;

INLINE float query_factor(const mr_latent_arguments &a, int token)
{
    if (!QUERY_SCALING) return 1;
    int periods = (a.positions[token] + a.query_offset) / a.query_period;
    return 1 + a.query_strength * log1pf(float(periods));
}

INLINE const u16 *query_of(const mr_latent_arguments &a, int token, int head)
{
    return a.queries + size_t(token) * QUERY_PITCH + head * HEAD_SIZE;
}

INLINE u16 *absorbed_query(const mr_latent_arguments &a, int token, int head)
{
    return a.absorbed_queries + (size_t(token) * HEADS + head) * WIDTH;
}

INLINE u16 *expanded_query(const mr_latent_arguments &a, int token, int head)
{
    return a.expanded_queries + (size_t(token) * HEADS + head) * EXPANDED_SIZE;
}

/* ---- Absorbing: q K for each head ------------------------------------------------------------ */

constexpr int SLICE = MR_LATENT_ABSORB_COLUMNS, SLICES = divide_up(RANK, SLICE);
static_assert(SLICE == 16 * WARPS, "a warp takes 16 columns");

#if HEADS
using KeySlice = u16[PLAIN_SIZE][SLICE + 8];
static_assert(sizeof(KeySlice) <= SHARED_BYTES, "the host asks for too little memory");

INLINE void absorb(KeySlice &keys, const mr_latent_arguments &a)
{
    int head = blockIdx.x % HEADS, first_column = blockIdx.x / HEADS % SLICES * SLICE;
    const u16 *from = a.up_projection + size_t(head) * HEAD_ROWS * RANK + first_column;
    for (u32 i = threadIdx.x; i < PLAIN_SIZE * SLICE / 8; i += THREADS) {
        int row = i / (SLICE / 8), column = i % (SLICE / 8) * 8;
        if (first_column + column < RANK) cp_async(&keys[row][column], from + row * RANK + column);
    }
    cp_async_commit();
    pdl_wait();
    cp_async_wait<0>();
    __syncthreads();

    int lane = threadIdx.x % 32, column = threadIdx.x / 32 * 16, n_tokens = a.n_absorbed_tokens;
    if (first_column + column >= RANK) return;
    for (int first = blockIdx.x / (HEADS * SLICES) * MR_LATENT_ABSORB_TOKENS; first < n_tokens;
         first += a.token_groups * MR_LATENT_ABSORB_TOKENS) {
        const int tokens[] = {first + lane / 4, first + lane / 4 + 8};
        auto pairs_of_token = [&](int token) {
            return reinterpret_cast<const u32 *>(query_of(a, min(token, n_tokens - 1), head)) +
                   lane % 4;
        };
        const u32 *upper = pairs_of_token(tokens[0]), *lower = pairs_of_token(tokens[1]);
        uint4 q[PLAIN_SIZE / 16];
#pragma unroll
        for (int k = 0; k < PLAIN_SIZE / 16; k++)
            q[k] = {upper[8 * k], lower[8 * k], upper[8 * k + 4], lower[8 * k + 4]};

        float sums[2][4] = {};
#pragma unroll
        for (int k = 0; k < PLAIN_SIZE / 16; k++) {
            uint4 w = ldmatrix_x4<true>(&keys[16 * k + lane % 16][column + lane / 16 * 8]);
            mma<ACTIVATION>(sums[0], q[k], w.x, w.y);
            mma<ACTIVATION>(sums[1], q[k], w.z, w.w);
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (tokens[i] >= n_tokens) break;
            float factor = query_factor(a, tokens[i]);
            auto to =
                reinterpret_cast<u32 *>(absorbed_query(a, tokens[i], head) + first_column + column);
#pragma unroll
            for (int j = 0; j < 2; j++)
                to[4 * j + lane % 4] =
                    pair<ACTIVATION>(sums[j][2 * i] * factor, sums[j][2 * i + 1] * factor);
        }
    }
}
#endif

/* ---- One token ------------------------------------------------------------------------------- */

constexpr int PAIRS = ROPE_WIDTH / 2;
static_assert(PAIRS * sizeof(float2) <= SHARED_BYTES, "the host asks for too little memory");

/* The cosine and the sine. The angle is rounded to f32 first, as in the reference. Range reduction
 * is then done in double, which avoids the slow path of sincosf(). */
INLINE float2 find_rotation(const mr_latent_arguments &a, int position, int index)
{
    double turns = __fmul_rn(position, a.frequencies[index]) * 0.15915494309189535;
    float sine, cosine;
    sincospif(2 * float(turns - rint(turns)), &sine, &cosine);
    return {cosine * a.rope_gain, sine * a.rope_gain};
}

/* One warp's work, which includes its PDL wait. */
INLINE void norm_latent(u16 *to, const u16 *from, const mr_rmsnorm_arguments &norm)
{
    constexpr int PASSES = divide_up(RANK, 32 * 8);
    float weights[PASSES][8], x[PASSES][8] = {}, squares = 0;
    auto for_own_chunks = [](auto visit) {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++)
            if (int column = (32 * pass + threadIdx.x) * 8; column < RANK) visit(pass, column);
    };
    for_own_chunks([&](int pass, int column) { load8<F32>(weights[pass], norm.weight, column); });
    pdl_wait();
    for_own_chunks([&](int pass, int column) { load8<ACTIVATION>(x[pass], from, column); });
#pragma unroll
    for (int i = 0; i < 8 * PASSES; i++) squares += x[i / 8][i % 8] * x[i / 8][i % 8];
    float factor = rsqrtf(warp_reduce(squares, Sum{}) / RANK + norm.epsilon);
    for_own_chunks([&](int pass, int column) {
#pragma unroll
        for (int i = 0; i < 8; i++) x[pass][i] *= factor * weights[pass][i];
        store8<ACTIVATION>(to, column, x[pass]);
    });
}

/* The other warps' work: RoPE on each head's query, and on the key, which counts as one more head.
 * All loads come before the first store, so that they overlap. */
INLINE void rotate(const mr_latent_arguments &a, int token, const u16 *key, u16 *cached_key,
                   const float2 *rotations)
{
    constexpr int ITEMS = (HEADS + 1) * PAIRS, PASSES = divide_up(ITEMS, THREADS - 32);
    auto for_own_pairs = [](auto visit) {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++)
            if (u32 i = pass * (THREADS - 32) + threadIdx.x - 32; i < ITEMS)
                visit(pass, i / PAIRS, i % PAIRS);
    };
    u32 pairs[PASSES];
    float factor = query_factor(a, token);
    pdl_wait();
    for_own_pairs([&](int pass, int head, int j) {
        const u16 *from = head == HEADS ? key : query_of(a, token, head) + PLAIN_SIZE;
        pairs[pass] = ROPE_NEIGHBOURS ? reinterpret_cast<const u32 *>(from)[j]
                                      : low_halves(from[j], from[PAIRS + j]);
    });
    for_own_pairs([&](int pass, int head, int j) {
        u16 *to = head == HEADS                 ? cached_key
                  : token < a.n_absorbed_tokens ? absorbed_query(a, token, head) + RANK
                                                : expanded_query(a, token, head) + PLAIN_SIZE;
        float2 x = unpair<ACTIVATION>(pairs[pass]), r = rotations[j];
        float gain = head == HEADS ? 1 : factor;
        reinterpret_cast<u32 *>(to)[j] =
            pair<ACTIVATION>((x.x * r.x - x.y * r.y) * gain, (x.y * r.x + x.x * r.y) * gain);
    });
}

/* All of the expanded queries but their rotated parts: the plain parts, and zeros as padding. */
INLINE void copy_queries(const mr_latent_arguments &a, int token)
{
#if EXPANDED_SIZE
    float factor = query_factor(a, token);
#pragma unroll 4
    for (u32 i = threadIdx.x; i < HEADS * EXPANDED_SIZE / 8; i += THREADS) {
        int head = i / (EXPANDED_SIZE / 8), column = i % (EXPANDED_SIZE / 8) * 8;
        if (column >= PLAIN_SIZE && column < HEAD_SIZE) continue;
        float x[8] = {};
        if (column < PLAIN_SIZE) load8<ACTIVATION>(x, query_of(a, token, head), column);
#pragma unroll
        for (float &value : x) value *= factor;
        store8<ACTIVATION>(expanded_query(a, token, head), column, x);
    }
#endif
}

INLINE void take_token(float2 *rotations, const mr_latent_arguments &a, int token)
{
    int position = a.positions[token];
    u16 *cached = PagedLatents(a, a.sequences[token]).row(position);
    const u16 *latent = a.latents + size_t(token) * LATENT_PITCH;
    if (threadIdx.x < PAIRS) rotations[threadIdx.x] = find_rotation(a, position, threadIdx.x);
    __syncthreads();
    if (threadIdx.x < 32)
        norm_latent(cached, latent, a.latent_norm);
    else
        rotate(a, token, latent + RANK, cached + RANK, rotations);
    if (token >= a.n_absorbed_tokens) copy_queries(a, token);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    latent_prologue(const mr_latent_arguments a)
{
    extern __shared__ __align__(128) u8 memory[];
    if (a.in_model_step) pdl_launch_dependents();
    int token = int(blockIdx.x) - HEADS * SLICES * a.token_groups;
#if HEADS
    if (token < 0) return absorb(*reinterpret_cast<KeySlice *>(memory), a);
#endif
    take_token(reinterpret_cast<float2 *>(memory), a, token);
}
