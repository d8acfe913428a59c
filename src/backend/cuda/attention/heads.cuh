/* What the attention kernels share: addressing in the paged KV cache, score scaling, output gates,
 * and the prologue, in which a warp applies RMSNorm and RoPE to one head and stores it.
 *
 * Layout   In a page, a layer has [keys, values][KV_HEADS][BLOCK_SIZE][HEAD_SIZE] of CACHE_TYPE.
 *          Queries, keys and values arrive in rows that are INPUT_PITCH elements apart.
 * Defines  ACTIVATION; HEADS, KV_HEADS, HEAD_SIZE (a multiple of 16); INPUT_PITCH; CACHE_TYPE
 *          (ACTIVATION or E4M3); BLOCK_SIZE (tokens in a page); ROPE_WIDTH (a multiple of 4);
 *          WINDOW (the sliding window, or 0); QUERY_PITCH and GATE_COLUMN. Flags for the options of
 *          mr_attention_op: READS_ONLY, QUERY_NORM, KEY_NORM, VALUE_NORM, SOFTCAP, SINKS, CHUNKED,
 *          ROPE_NEIGHBOURS, QUERY_SCALING, OUTPUT_GATES, SOFTPLUS_GATES, HEAD_GATES; and
 *          SKIPS_FIRST, SKIPS_OWN and BIDIRECTIONAL, which the prefill kernels are never given. */
#pragma once

#include "backend/cuda/attention/arguments.h"
#include "backend/cuda/runtime/common.cuh"

constexpr int GQA_GROUP = HEADS / KV_HEADS; /* query heads for each KV head */
constexpr bool FP8_CACHE = CACHE_TYPE == E4M3;
constexpr int CACHE_ROW = HEAD_SIZE * SIZE<CACHE_TYPE>; /* bytes */

enum Role { KEY, VALUE, QUERY };

/* A row-major tile in shared memory, whose rows are PITCH_BYTES apart. */
template <int PITCH_BYTES> struct Pitched {
    u8 *base;

    INLINE u8 *at(int row, u32 byte) const
    {
        return base + row * PITCH_BYTES + byte;
    }
};

/* Calls visit(row, byte, index) for this thread's share of the 16-byte chunks in a tile of 16 rows
 * of BYTES bytes. */
template <int THREADS, int BYTES, class F> INLINE void for_each_chunk(u32 thread, F visit)
{
    constexpr int ROW_CHUNKS = BYTES / 16;
#pragma unroll
    for (int pass = 0; pass < divide_up(16 * ROW_CHUNKS, THREADS); pass++) {
        u32 i = pass * THREADS + thread;
        if (16 * ROW_CHUNKS % THREADS && i / ROW_CHUNKS >= 16) break;
        visit(i / ROW_CHUNKS, i % ROW_CHUNKS * 16, i);
    }
}

/* The cached keys and values of one KV head of one sequence, reached through its page table. */
struct PagedKv {
    u8 *base;
    u64 page_bytes;
    const int *pages;

    INLINE PagedKv(const mr_attention_arguments &a, int sequence, int kv_head)
        : base(a.cache + kv_head * BLOCK_SIZE * CACHE_ROW), page_bytes(a.page_bytes),
          pages(a.pages + a.first_page[sequence])
    {
    }
    INLINE int page(u32 position) const
    {
        return __ldg(pages + position / BLOCK_SIZE);
    }
    INLINE u8 *row(Role role, u32 position, u32 its_page) const
    {
        u32 within = (role * KV_HEADS * BLOCK_SIZE + position % BLOCK_SIZE) * CACHE_ROW;
        return base + its_page * page_bytes + within;
    }
    INLINE u8 *row(Role role, u32 position) const
    {
        return row(role, position, page(position));
    }

    /* The page of the 16 positions from `first`. It is 0, with no look-up, if none of them is in
     * [begin, end), or if BLOCK_SIZE lets a tile span pages. */
    INLINE int page_of_tile(int first, int begin, int end) const
    {
        return BLOCK_SIZE % 16 == 0 && first < end && first + 16 > begin ? page(first) : 0;
    }

    /* Starts the cp.async of a tile, as one of THREADS threads: COLUMNS columns of the 16 positions
     * from `first`, a multiple of 16. Positions outside [begin, end) are filled with zeros, since
     * the cache may hold NaN there, which would survive the mask. */
    template <int THREADS, bool EVICT_FIRST, int COLUMNS = HEAD_SIZE, class Tile>
    INLINE void fetch(Tile to, Role role, int first, int begin, int end, u32 thread,
                      u32 first_column = 0) const
    {
        fetch_from<THREADS, EVICT_FIRST, COLUMNS>(page_of_tile(first, begin, end), to, role, first,
                                                  begin, end, thread, first_column);
    }

    template <int THREADS, bool EVICT_FIRST, int COLUMNS = HEAD_SIZE, class Tile>
    INLINE void fetch_from(int tile_page, Tile to, Role role, int first, int begin, int end,
                           u32 thread, u32 first_column = 0) const
    {
        constexpr int BYTES = COLUMNS * SIZE<CACHE_TYPE>;
        u32 skipped = first_column * SIZE<CACHE_TYPE>;
        const u8 *tile = BLOCK_SIZE % 16 == 0 ? row(role, first, tile_page) : base;
        for_each_chunk<THREADS, BYTES>(thread, [&](int tile_row, u32 byte, u32 i) {
            bool valid = first + tile_row >= begin && first + tile_row < end;
            const u8 *from = skipped + (BLOCK_SIZE % 16 && valid
                                            ? row(role, first + tile_row) + byte
                                            : tile + 16 * i + tile_row * (CACHE_ROW - BYTES));
            if (EVICT_FIRST)
                cp_async_evict_first(to.at(tile_row, byte), from, valid);
            else
                cp_async(to.at(tile_row, byte), from, valid);
        });
    }
};

INLINE int window_start(int position)
{
    if (CHUNKED && WINDOW) return position - position % max(WINDOW, 1);
    return WINDOW ? max(0, position + 1 - WINDOW) : 0;
}

/* The token at `position`, in a sequence of `length`, sees from first_seen() to before
 * end_of_seen(). */
INLINE int first_seen(int position)
{
    return SKIPS_FIRST ? max(window_start(position), 1) : window_start(position);
}

INLINE int end_of_seen(int position, int length)
{
    if (!BIDIRECTIONAL) return position + !SKIPS_OWN;
    return WINDOW ? position + min(WINDOW, length - position) : length;
}

/* Scales scores for a softmax in base 2: a key's weight is exp2(softcap(q . k) * factor). An FP8
 * cache's key scale is folded in. */
struct Scaling {
    float factor, tanh_scale;

    INLINE Scaling(const mr_attention_arguments &a, int kv_head)
    {
        float scale = a.scale * LOG2_E * (FP8_CACHE ? a.key_scales[kv_head] : 1);
        factor = SOFTCAP ? a.cap * LOG2_E : scale;
        tanh_scale = SOFTCAP ? 2 * scale / a.cap : 0;
    }
    /* Logit soft-capping: tanh(score / cap), by exp2. tanh.approx has only 11 bits, and the cap
     * would multiply its error. */
    INLINE float softcap(float dot) const
    {
        return SOFTCAP ? 1 - __fdividef(2, 1 + fast_exp2(dot * tanh_scale)) : dot;
    }
};

/* The scale that dequantises a weighted sum of cached values. */
INLINE float value_factor(const mr_attention_arguments &a, int kv_head)
{
    return FP8_CACHE ? a.value_scales[kv_head] : 1;
}

/* The output gates of four columns of a head. */
INLINE uint2 read_gates(const mr_attention_arguments &a, int token, int head, int column)
{
    if (!OUTPUT_GATES) return {};
    const u16 *row = a.queries + size_t(token) * INPUT_PITCH;
    if (HEAD_GATES) {
        u32 twice = row[GATE_COLUMN + head] * 0x10001u;
        return {twice, twice};
    }
    int start = GATE_COLUMN ? GATE_COLUMN + head * HEAD_SIZE : (2 * head + 1) * HEAD_SIZE;
    return *reinterpret_cast<const uint2 *>(row + start + column);
}

/* Packs two outputs, each multiplied by the function of its gate if there are gates. */
INLINE u32 gated_pair(float2 results, u32 gates)
{
    if (!OUTPUT_GATES) return pair<ACTIVATION>(results.x, results.y);
    float2 g = unpair<ACTIVATION>(gates);
    auto softplus = [](float x) { return fmaxf(x, 0) + log1pf(fast_exp2(-LOG2_E * fabsf(x))); };
    if (SOFTPLUS_GATES)
        return pair<ACTIVATION>(results.x * softplus(g.x), results.y * softplus(g.y));
    return pair<ACTIVATION>(__fdividef(results.x, 1 + fast_exp2(-LOG2_E * g.x)),
                            __fdividef(results.y, 1 + fast_exp2(-LOG2_E * g.y)));
}

/* In the prologue a lane holds VECS vectors of four elements: two adjacent elements of the head
 * (side 0), and the two that rotate-half RoPE pairs them with (side 1). */
constexpr int VECS = divide_up(HEAD_SIZE / 4, 32);

INLINE bool in_head(int vec)
{
    return 32 * vec + threadIdx.x % 32 < HEAD_SIZE / 4;
}

/* The first element of one side of a vector. Past ROPE_WIDTH, or if RoPE pairs
 * neighbours, a vector is four adjacent elements. */
INLINE int element_of(int vec, int side)
{
    int index = 32 * vec + threadIdx.x % 32;
    return !ROPE_NEIGHBOURS && index < ROPE_WIDTH / 4 ? 2 * index + side * ROPE_WIDTH / 2
                                                      : 4 * index + 2 * side;
}

/* This lane's RoPE cosines and sines and RMSNorm weights, for all the heads of one token. No kernel
 * writes their inputs, so they are computed before the PDL wait. */
struct HeadConstants {
    float cosine[VECS][2], sine[VECS][2], query_factor = 1;
    float2 query_norm[VECS][2], key_norm[VECS][2], value_norm[VECS][2];

    INLINE HeadConstants(const mr_attention_arguments &a, int position)
    {
        if (QUERY_SCALING)
            query_factor += a.query_strength * log1pf((position + a.query_offset) / a.query_period);
#pragma unroll
        for (int vec = 0; vec < VECS; vec++)
#pragma unroll
            for (int i = 0; i < 2; i++) {
                int at = in_head(vec) ? element_of(vec, i) : 0;
                auto weights = [at](const mr_rmsnorm_arguments &norm) {
                    return *reinterpret_cast<const float2 *>(norm.weight + at);
                };
                if (QUERY_NORM) query_norm[vec][i] = weights(a.query_norm);
                if (KEY_NORM) key_norm[vec][i] = weights(a.key_norm);
                if (VALUE_NORM) value_norm[vec][i] = weights(a.value_norm);
                cosine[vec][i] = 1, sine[vec][i] = 0;
                if (element_of(vec, 0) >= ROPE_WIDTH) continue;
                /* The angle is rounded to f32 first, as in the reference. Range reduction is then
                 * done in double, which avoids the slow path of sincosf() and its stack frame. */
                int first_pair = element_of(vec, 0) / (ROPE_NEIGHBOURS ? 2 : 1);
                double turns =
                    __fmul_rn(position, a.frequencies[first_pair + i]) * 0.15915494309189535;
                sincospif(2 * float(turns - rint(turns)), &sine[vec][i], &cosine[vec][i]);
                cosine[vec][i] *= a.rope_gain, sine[vec][i] *= a.rope_gain;
            }
    }
};

/* One head of one token (a query, a key or a value), spread over a warp's registers. */
struct Head {
    u32 pairs[VECS][2];

    INLINE void read(const mr_attention_arguments &a, Role role, int token, int head)
    {
        const u16 *from = role == QUERY ? a.queries : role == KEY ? a.keys : a.values;
        int stride = role == QUERY ? QUERY_PITCH : HEAD_SIZE;
        from += size_t(token) * INPUT_PITCH + head * stride;
#pragma unroll
        for (int i = 0; i < 2 * VECS; i++)
            pairs[i / 2][i % 2] =
                in_head(i / 2) ? *reinterpret_cast<const u32 *>(from + element_of(i / 2, i % 2))
                               : 0;
    }

    INLINE void norm_and_rope(const mr_attention_arguments &a, Role role,
                              const HeadConstants &constants)
    {
        bool is_value = VALUE_NORM && role == VALUE;
        if (role == VALUE && !VALUE_NORM) return;
        float2 x[VECS][2];
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 2 * VECS; i++) {
            float2 v = x[i / 2][i % 2] = unpair<ACTIVATION>(pairs[i / 2][i % 2]);
            squares += v.x * v.x + v.y * v.y;
        }
        if (is_value || (role == QUERY ? QUERY_NORM : KEY_NORM)) {
            float epsilon = role == QUERY ? a.query_norm.epsilon
                            : is_value    ? a.value_norm.epsilon
                                          : a.key_norm.epsilon;
            float factor = rsqrtf(warp_reduce(squares, Sum{}) / HEAD_SIZE + epsilon);
#pragma unroll
            for (int i = 0; i < 2 * VECS; i++) {
                float2 w = role == QUERY ? constants.query_norm[i / 2][i % 2]
                           : is_value    ? constants.value_norm[i / 2][i % 2]
                                         : constants.key_norm[i / 2][i % 2];
                x[i / 2][i % 2].x *= factor * w.x, x[i / 2][i % 2].y *= factor * w.y;
            }
        }
#pragma unroll
        for (int vec = 0; vec < VECS; vec++) {
            const float *c = constants.cosine[vec], *s = constants.sine[vec];
            float2 x1 = x[vec][0], x2 = x[vec][1];
            if (is_value) {
                pairs[vec][0] = pair<ACTIVATION>(x1.x, x1.y);
                pairs[vec][1] = pair<ACTIVATION>(x2.x, x2.y);
                continue;
            }
            if (QUERY_SCALING && role == QUERY) {
                float factor = constants.query_factor;
                x1 = {x1.x * factor, x1.y * factor}, x2 = {x2.x * factor, x2.y * factor};
            }
            if (ROPE_NEIGHBOURS) {
                pairs[vec][0] =
                    pair<ACTIVATION>(x1.x * c[0] - x1.y * s[0], x1.y * c[0] + x1.x * s[0]);
                pairs[vec][1] =
                    pair<ACTIVATION>(x2.x * c[1] - x2.y * s[1], x2.y * c[1] + x2.x * s[1]);
            } else {
                pairs[vec][0] =
                    pair<ACTIVATION>(x1.x * c[0] - x2.x * s[0], x1.y * c[1] - x2.y * s[1]);
                pairs[vec][1] =
                    pair<ACTIVATION>(x2.x * c[0] + x1.x * s[0], x2.y * c[1] + x1.y * s[1]);
            }
        }
    }

    INLINE void write(void *row) const
    {
#pragma unroll
        for (int i = 0; i < 2 * VECS; i++)
            if (in_head(i / 2))
                static_cast<u32 *>(row)[element_of(i / 2, i % 2) / 2] = pairs[i / 2][i % 2];
    }

    /* Writes a key or a value in the cache's type, which for FP8 means quantising it. */
    INLINE void write_cached(void *row, const mr_attention_arguments &a, Role role,
                             int kv_head) const
    {
        if (!FP8_CACHE) return write(row);
        float scale = (role == KEY ? a.key_scales : a.value_scales)[kv_head];
#pragma unroll
        for (int i = 0; i < 2 * VECS; i++) {
            float2 v = unpair<ACTIVATION>(pairs[i / 2][i % 2]);
            if (in_head(i / 2))
                static_cast<u16 *>(row)[element_of(i / 2, i % 2) / 2] =
                    to_e4m3x2(v.x / scale, v.y / scale);
        }
    }
};
