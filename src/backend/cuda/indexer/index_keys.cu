/* index_keys: the indexer's prologue. It norms and rotates a token's queries, caches its raw key,
 * and pools the key block that the token completes, if any.
 *
 * Bound    Latency.
 * Block    (token, WARPS of its heads). The key counts as the last head.
 * Warp     One head. A lane has pairs of elements: those that RoPE turns together, and past
 *          ROPE_WIDTH neighbours.
 * Defines  Those of indexer.cuh.
 * Check    The CPU back end's indexer. */
#include "backend/cuda/indexer/indexer.cuh"

constexpr int PAIRS = divide_up(HEAD_SIZE / 2, 32);

/* Calls visit(i, side, element) for each side of each of the lane's pairs. */
template <class F> INLINE void for_each_element(F visit)
{
#pragma unroll
    for (int i = 0, index = threadIdx.x % 32; i < PAIRS; i++, index += 32)
#pragma unroll
        for (int side = 0; side < 2; side++)
            if (index < HEAD_SIZE / 2)
                visit(i, side,
                      index < ROPE_WIDTH / 2 ? index + side * ROPE_WIDTH / 2 : 2 * index + side);
}

/* A lane's norm weights and rotation. No kernel writes their inputs, so they are made before the
 * PDL wait. */
struct Transform {
    float weights[PAIRS][2] = {}, cosine[PAIRS], sine[PAIRS], epsilon;

    INLINE Transform(const mr_indexer_arguments &a, bool is_key, int position)
    {
        const float *norm = is_key ? a.key_norm.weight : a.query_norm.weight;
        epsilon = is_key ? a.key_norm.epsilon : a.query_norm.epsilon;
        for_each_element([&](int i, int side, int element) { weights[i][side] = norm[element]; });
#pragma unroll
        for (int i = 0, index = threadIdx.x % 32; i < PAIRS; i++, index += 32) {
            cosine[i] = 1, sine[i] = 0;
            if (index >= ROPE_WIDTH / 2) continue;
            /* As in attention, the angle is rounded to f32 and reduced in double. */
            double turns = __fmul_rn(position, a.frequencies[index]) * 0.15915494309189535;
            sincospif(2 * float(turns - rint(turns)), &sine[i], &cosine[i]);
            cosine[i] *= a.rope_gain, sine[i] *= a.rope_gain;
        }
    }

    INLINE void apply_and_store(u16 *to, const float (&x)[PAIRS][2]) const
    {
        float squares = 0;
#pragma unroll
        for (const auto &both : x) squares += both[0] * both[0] + both[1] * both[1];
        const float factor = rsqrtf(warp_reduce(squares, Sum{}) / HEAD_SIZE + epsilon);
        for_each_element([&](int i, int side, int element) {
            float own = x[i][side] * factor * weights[i][side];
            float other = x[i][!side] * factor * weights[i][!side];
            store<ACTIVATION>(to, element, own * cosine[i] + (side ? other : -other) * sine[i]);
        });
    }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS) index_keys(const mr_indexer_arguments a)
{
    const int token = blockIdx.x, head = blockIdx.y * WARPS + threadIdx.x / 32;
    if (head > HEADS) return;
    const int position = a.positions[token], sequence = a.sequences[token];
    const int earlier = token - a.first_token[sequence]; /* tokens of its run */
    const bool is_key = head == HEADS;
    const PagedKeys cache(a, sequence);
    u16 *raw = cache.raw(position), *pooled = cache.pooled(position / POOLED);
    const Transform transform(a, is_key, is_key ? position - (POOLED - 1) : position);
    const u16 *input = a.input + size_t(token) * INPUT_PITCH + head * HEAD_SIZE;
    float x[PAIRS][2] = {};
    pdl_wait();

    for_each_element(
        [&](int i, int side, int element) { x[i][side] = load<ACTIVATION>(input, element); });
    if (!is_key)
        return transform.apply_and_store(a.queries + (size_t(token) * HEADS + head) * HEAD_SIZE, x);
    for_each_element(
        [&](int i, int side, int element) { store<ACTIVATION>(raw, element, x[i][side]); });
    if ((position + 1) % POOLED) return;

        /* Other thread blocks are caching the run's own keys, so those come from the input. */
#pragma unroll 4
    for (int back = 1; back < POOLED; back++) {
        const u16 *key = back <= earlier ? input - back * INPUT_PITCH : raw - back * HEAD_SIZE;
        for_each_element(
            [&](int i, int side, int element) { x[i][side] += load<ACTIVATION>(key, element); });
    }
    for_each_element([&](int i, int side, int) { x[i][side] *= 1.0f / POOLED; });
    transform.apply_and_store(pooled, x);
}
