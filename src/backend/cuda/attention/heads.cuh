/* What the attention kernels share: the way to a token's place in the paged cache, and the input
 * step, in which a warp norms, turns and stores one head.
 *
 * Defines  HEADS, KV_HEADS, HEAD_SIZE (a multiple of 16), INPUT_PITCH, READS_ONLY, QUERY_NORM,
 *          KEY_NORM, VALUE_NORM, ROPE_WIDTH (a multiple of 4), WINDOW, CACHE_TYPE, BLOCK_SIZE,
 *          OUTPUT_GATES, CAPPED, SINKS. */
#pragma once

#include "backend/cuda/attention/arguments.h"
#include "backend/cuda/runtime/common.cuh"

constexpr int GQA_GROUP = HEADS / KV_HEADS; /* query heads for each KV head */
constexpr bool FP8_CACHE = CACHE_TYPE == E4M3;
constexpr int CACHE_ROW = HEAD_SIZE * SIZE<CACHE_TYPE>; /* bytes */

enum Role { KEY, VALUE, QUERY };

/* Rows in shared memory, PITCH_BYTES apart. */
template <int PITCH_BYTES> struct Pitched {
    u8 *base;

    INLINE u8 *at(int row, u32 byte) const
    {
        return base + row * PITCH_BYTES + byte;
    }
};

/* Visits (row, byte, index) for a thread's share of the 16-byte chunks in 16 rows of BYTES. */
template <int THREADS, int BYTES, class F> INLINE void each_chunk(u32 thread, F visit)
{
    constexpr int ACROSS = BYTES / 16;
#pragma unroll
    for (int pass = 0; pass < divide_up(16 * ACROSS, THREADS); pass++) {
        u32 i = pass * THREADS + thread;
        if (16 * ACROSS % THREADS && i / ACROSS >= 16) break;
        visit(i / ACROSS, i % ACROSS * 16, i);
    }
}

/* One KV head of one sequence. */
struct Cache {
    u8 *base;
    u64 page_bytes;
    const int *pages;

    INLINE Cache(const mr_attention_arguments &a, int sequence, int kv_head)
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

    /* Of the 16 rows from `first`, if they share one and any of them is in [begin, end). */
    INLINE int page_of_tile(int first, int begin, int end) const
    {
        return BLOCK_SIZE % 16 == 0 && first < end && first + 16 > begin ? page(first) : 0;
    }

    /* Starts copying TAKEN columns of the 16 rows from `first`, a multiple of 16, as one of THREADS
     * threads. Rows outside [begin, end) become zeros: the cache may hold NaN there, which no mask
     * would undo. */
    template <int THREADS, bool ONCE, int TAKEN = HEAD_SIZE, class Tile>
    INLINE void fetch(Tile to, Role role, int first, int begin, int end, u32 thread,
                      u32 first_column = 0) const
    {
        fetch_from<THREADS, ONCE, TAKEN>(page_of_tile(first, begin, end), to, role, first, begin,
                                         end, thread, first_column);
    }

    template <int THREADS, bool ONCE, int TAKEN = HEAD_SIZE, class Tile>
    INLINE void fetch_from(int tile_page, Tile to, Role role, int first, int begin, int end,
                           u32 thread, u32 first_column = 0) const
    {
        constexpr int BYTES = TAKEN * SIZE<CACHE_TYPE>;
        u32 skipped = first_column * SIZE<CACHE_TYPE>;
        const u8 *tile = BLOCK_SIZE % 16 == 0 ? row(role, first, tile_page) : base;
        each_chunk<THREADS, BYTES>(thread, [&](int down, u32 byte, u32 i) {
            bool wanted = first + down >= begin && first + down < end;
            const u8 *from =
                skipped + (BLOCK_SIZE % 16 && wanted ? row(role, first + down) + byte
                                                     : tile + 16 * i + down * (CACHE_ROW - BYTES));
            if (ONCE)
                cp_async_evict_first(to.at(down, byte), from, wanted);
            else
                cp_async(to.at(down, byte), from, wanted);
        });
    }
};

INLINE int window_start(int position)
{
    return WINDOW ? max(0, position + 1 - WINDOW) : 0;
}

/* A dot product's base-2 exponent is capped(dot) * factor. */
struct Scoring {
    float factor, steepness;

    INLINE Scoring(const mr_attention_arguments &a, int kv_head)
    {
        float scale = a.scale * LOG2_E * (FP8_CACHE ? a.key_scales[kv_head] : 1);
        factor = CAPPED ? a.cap * LOG2_E : scale;
        steepness = CAPPED ? 2 * scale / a.cap : 0;
    }
    /* The hardware's own tanh has 11 bits, and the cap would multiply its error. */
    INLINE float capped(float dot) const
    {
        return CAPPED ? 1 - __fdividef(2, 1 + fast_exp2(dot * steepness)) : dot;
    }
};

/* What turns a sum of cached values into real ones. */
INLINE float value_factor(const mr_attention_arguments &a, int kv_head)
{
    return FP8_CACHE ? a.value_scales[kv_head] : 1;
}

/* The gates of four columns of a head's result. They follow its query. */
INLINE uint2 read_gates(const mr_attention_arguments &a, int token, int head, int column)
{
    if (!OUTPUT_GATES) return {};
    const u16 *row = a.queries + size_t(token) * INPUT_PITCH;
    return *reinterpret_cast<const uint2 *>(row + (2 * head + 1) * HEAD_SIZE + column);
}

INLINE u32 gated_pair(float2 results, u32 gates)
{
    if (!OUTPUT_GATES) return pair<ACTIVATION>(results.x, results.y);
    float2 g = unpair<ACTIVATION>(gates);
    return pair<ACTIVATION>(__fdividef(results.x, 1 + fast_exp2(-LOG2_E * g.x)),
                            __fdividef(results.y, 1 + fast_exp2(-LOG2_E * g.y)));
}

/* A lane holds quads of a head: two adjacent elements, and the two that RoPE turns them with. */
constexpr int QUADS = divide_up(HEAD_SIZE / 4, 32);

INLINE bool holds(int quad)
{
    return 32 * quad + threadIdx.x % 32 < HEAD_SIZE / 4;
}

/* Where side 0 or 1 of a quad starts. Past ROPE_WIDTH a quad is just four adjacent elements. */
INLINE int element_of(int quad, int side)
{
    int index = 32 * quad + threadIdx.x % 32;
    return index < ROPE_WIDTH / 4 ? 2 * index + side * ROPE_WIDTH / 2 : 4 * index + 2 * side;
}

/* What this lane needs for all the heads of a token. No kernel writes any of it. */
struct HeadConstants {
    float cosine[QUADS][2], sine[QUADS][2];
    float2 query_norm[QUADS][2], key_norm[QUADS][2], value_norm[QUADS][2];

    INLINE HeadConstants(const mr_attention_arguments &a, int position)
    {
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++)
#pragma unroll
            for (int i = 0; i < 2; i++) {
                int at = holds(quad) ? element_of(quad, i) : 0;
                auto weights = [at](const mr_rmsnorm_arguments &norm) {
                    return *reinterpret_cast<const float2 *>(norm.weight + at);
                };
                if (QUERY_NORM) query_norm[quad][i] = weights(a.query_norm);
                if (KEY_NORM) key_norm[quad][i] = weights(a.key_norm);
                if (VALUE_NORM) value_norm[quad][i] = weights(a.value_norm);
                cosine[quad][i] = 1, sine[quad][i] = 0;
                if (element_of(quad, 0) >= ROPE_WIDTH) continue;
                /* The angle is rounded to f32 first, as the reference's is. Whole turns then come
                 * off in double, which spares sincosf() its slow path and its stack. */
                double turns = __fmul_rn(position, a.frequencies[element_of(quad, 0) + i]) *
                               0.15915494309189535;
                sincospif(2 * float(turns - rint(turns)), &sine[quad][i], &cosine[quad][i]);
                cosine[quad][i] *= a.rope_gain, sine[quad][i] *= a.rope_gain;
            }
    }
};

struct Head {
    u32 pairs[QUADS][2];

    INLINE void read(const mr_attention_arguments &a, Role role, int token, int head)
    {
        const u16 *from = role == QUERY ? a.queries : role == KEY ? a.keys : a.values;
        int stride = OUTPUT_GATES && role == QUERY ? 2 * HEAD_SIZE : HEAD_SIZE;
        from += size_t(token) * INPUT_PITCH + head * stride;
#pragma unroll
        for (int i = 0; i < 2 * QUADS; i++)
            pairs[i / 2][i % 2] =
                holds(i / 2) ? *reinterpret_cast<const u32 *>(from + element_of(i / 2, i % 2)) : 0;
    }

    INLINE void norm_and_turn(const mr_attention_arguments &a, Role role,
                              const HeadConstants &constants)
    {
        bool is_value = VALUE_NORM && role == VALUE;
        if (role == VALUE && !VALUE_NORM) return;
        float2 x[QUADS][2];
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 2 * QUADS; i++) {
            float2 v = x[i / 2][i % 2] = unpair<ACTIVATION>(pairs[i / 2][i % 2]);
            squares += v.x * v.x + v.y * v.y;
        }
        if (is_value || (role == QUERY ? QUERY_NORM : KEY_NORM)) {
            float epsilon = role == QUERY ? a.query_norm.epsilon
                            : is_value    ? a.value_norm.epsilon
                                          : a.key_norm.epsilon;
            float factor = rsqrtf(warp_reduce(squares, Sum{}) / HEAD_SIZE + epsilon);
#pragma unroll
            for (int i = 0; i < 2 * QUADS; i++) {
                float2 w = role == QUERY ? constants.query_norm[i / 2][i % 2]
                           : is_value    ? constants.value_norm[i / 2][i % 2]
                                         : constants.key_norm[i / 2][i % 2];
                x[i / 2][i % 2].x *= factor * w.x, x[i / 2][i % 2].y *= factor * w.y;
            }
        }
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            const float *c = constants.cosine[quad], *s = constants.sine[quad];
            float2 front = x[quad][0], back = x[quad][1];
            if (is_value) {
                pairs[quad][0] = pair<ACTIVATION>(front.x, front.y);
                pairs[quad][1] = pair<ACTIVATION>(back.x, back.y);
                continue;
            }
            pairs[quad][0] =
                pair<ACTIVATION>(front.x * c[0] - back.x * s[0], front.y * c[1] - back.y * s[1]);
            pairs[quad][1] =
                pair<ACTIVATION>(back.x * c[0] + front.x * s[0], back.y * c[1] + front.y * s[1]);
        }
    }

    INLINE void write(void *row) const
    {
#pragma unroll
        for (int i = 0; i < 2 * QUADS; i++)
            if (holds(i / 2))
                static_cast<u32 *>(row)[element_of(i / 2, i % 2) / 2] = pairs[i / 2][i % 2];
    }

    /* In the cache's type. */
    INLINE void write_cached(void *row, const mr_attention_arguments &a, Role role,
                             int kv_head) const
    {
        if (!FP8_CACHE) return write(row);
        float scale = (role == KEY ? a.key_scales : a.value_scales)[kv_head];
#pragma unroll
        for (int i = 0; i < 2 * QUADS; i++) {
            float2 v = unpair<ACTIVATION>(pairs[i / 2][i % 2]);
            if (holds(i / 2))
                static_cast<u16 *>(row)[element_of(i / 2, i % 2) / 2] =
                    to_e4m3x2(v.x / scale, v.y / scale);
        }
    }
};
