/* The results of decode attention over parts of a context, and how they are merged: between the
 * warps of a block, and between blocks. */
#pragma once

#include "backend/cuda/attention/heads.cuh"

/* A block takes a bundle of the query heads that share a KV head. */
constexpr int BUNDLES = divide_up(GQA_GROUP, 8), BUNDLE_HEADS = GQA_GROUP < 8 ? GQA_GROUP : 8;

/* Attention over some of the tokens: the answer is weighted / mass. */
struct alignas(16) Partial {
    float weighted[HEAD_SIZE], largest, mass;
};

/* Four columns of a Partial. */
struct Quad {
    float4 weighted = {};
    float largest = -1e30f, mass = 0;

    /* The common top comes first, so that no term has to wait for another. */
    template <int N> INLINE void merge(const Quad (&others)[N])
    {
        float top = largest;
#pragma unroll
        for (const Quad &other : others) top = fmaxf(top, other.largest);
        Quad sum = {{}, top};
        sum.add(*this);
#pragma unroll
        for (const Quad &other : others) sum.add(other);
        *this = sum;
    }

    INLINE void add(const Quad &other)
    {
        float share = fast_exp2(other.largest - largest);
        weighted.x += other.weighted.x * share, weighted.y += other.weighted.y * share;
        weighted.z += other.weighted.z * share, weighted.w += other.weighted.w * share;
        mass += other.mass * share;
    }

    INLINE void write_answer(u16 *to, float factor, uint2 gates) const
    {
        factor /= mass;
        *reinterpret_cast<uint2 *>(to) = {
            gated_pair({weighted.x * factor, weighted.y * factor}, gates.x),
            gated_pair({weighted.z * factor, weighted.w * factor}, gates.y)};
    }
};

/* Split-KV partial result for four columns. Each word is encoded to be non-zero, so the merging
 * block can poll the data itself. That saves two of the four trips to L2 that an atomic counter
 * and a fence take. */
struct Letter {
    uint4 weighted;
    uint2 rest;

    static INLINE Letter of(const Quad &q)
    {
        auto seal = [](float value) { return max(~__float_as_uint(value), 1u); };
        return {{seal(q.weighted.x), seal(q.weighted.y), seal(q.weighted.z), seal(q.weighted.w)},
                {seal(q.largest), seal(q.mass)}};
    }
    INLINE u32 least_word() const
    {
        return min(min(min(weighted.x, weighted.y), min(weighted.z, weighted.w)),
                   min(rest.x, rest.y));
    }
    INLINE Quad read() const
    {
        auto open = [](u32 word) { return __uint_as_float(~word); };
        return {{open(weighted.x), open(weighted.y), open(weighted.z), open(weighted.w)},
                open(rest.x),
                open(rest.y)};
    }
};

constexpr int QUADS_ACROSS = HEAD_SIZE / 4, LETTERS = BUNDLE_HEADS * QUADS_ACROSS;

/* One split's letters, in two arrays so that a warp takes whole lines of each. */
struct Mail {
    uint4 weighted[LETTERS];
    uint2 rest[LETTERS];

    INLINE void put(u32 i, Letter l)
    {
        asm volatile("st.relaxed.gpu.global.v4.u32 [%6], {%0, %1, %2, %3};\n\t"
                     "st.relaxed.gpu.global.v2.u32 [%7], {%4, %5};" ::"r"(l.weighted.x),
                     "r"(l.weighted.y), "r"(l.weighted.z), "r"(l.weighted.w), "r"(l.rest.x),
                     "r"(l.rest.y), "l"(weighted + i), "l"(rest + i)
                     : "memory");
    }
    INLINE Letter peek(u32 i) const
    {
        Letter l;
        asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%6];\n\t"
                     "ld.relaxed.gpu.global.v2.u32 {%4, %5}, [%7];"
                     : "=&r"(l.weighted.x), "=&r"(l.weighted.y), "=&r"(l.weighted.z),
                       "=&r"(l.weighted.w), "=r"(l.rest.x), "=r"(l.rest.y)
                     : "l"(weighted + i), "l"(rest + i)
                     : "memory");
        return l;
    }
};

/* Merges letter i of each other split, and clears it. Spare places repeat the last: with a
 * condition on each load, ptxas would wait for one before it started the next. */
template <int AT_ONCE> INLINE void receive(Quad &total, Mail *mail, u32 i, int n_senders)
{
#pragma unroll 1
    for (int first = 0; first < n_senders; first += AT_ONCE) {
        Letter seen[AT_ONCE];
        for (u32 least = 0; !least;) {
#pragma unroll
            for (int j = 0; j < AT_ONCE; j++) seen[j] = mail[min(first + j, n_senders - 1)].peek(i);
            least = ~0u;
#pragma unroll
            for (const Letter &letter : seen) least = min(least, letter.least_word());
        }
        Quad quads[AT_ONCE];
#pragma unroll
        for (int j = 0; j < AT_ONCE; j++) {
            quads[j] = seen[j].read();
            if (first + j < n_senders)
                mail[first + j].put(i, {});
            else
                quads[j].largest = -INFINITY;
        }
        total.merge(quads);
    }
}
