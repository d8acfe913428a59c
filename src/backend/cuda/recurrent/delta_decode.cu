/* delta_decode: one step of the gated delta rule in its recurrent form, for sequences with one new
 * token. It fuses the convolution, the L2 norms of q and k, the state update and the gated RMSNorm.
 *
 * Layout   See delta.cuh.
 * Bound    Latency for a few sequences; for many, memory: each state is read and written once.
 * Block    (value head, sequence). S, the conv state and all constants are in registers before
 *          the PDL wait, so only the token's own inputs are loaded after it.
 * Warp     Owns 16 columns of S, which are independent: lane (g, t) has four of them, in every
 *          eighth row. One pass over the old S gives S^T k and S^T q. With the update
 *          u = beta (v - decay S^T k), the output is decay S^T q + (k . q) u, so the new S is
 *          never read.
 * Defines  Those of delta.cuh.
 * Check    The CPU back end's delta operator. */
#include "backend/cuda/recurrent/delta.cuh"

constexpr int WARPS = VALUE_SIZE / 16, THREADS = 32 * WARPS, ROWS = KEY_SIZE / 8;
constexpr int OWN_CHANNELS = 2 * KEY_SIZE + VALUE_SIZE, PASSES = divide_up(OWN_CHANNELS, THREADS);

/* One channel of the head's q | k | v, with its convolution's weights and inputs. */
struct Channel {
    int column;
    bool owns_conv_state; /* of the value heads that share q and k, only the first stores it */
    float weights[TAPS], x[TAPS];

    INLINE void load_conv_state(const mr_delta_arguments &a, const Run &run, int head, int own)
    {
        bool is_value = own >= 2 * KEY_SIZE;
        column = is_value
                     ? V_COLUMN + head * VALUE_SIZE + own - 2 * KEY_SIZE
                     : own / KEY_SIZE * K_COLUMN + head / GQA_GROUP * KEY_SIZE + own % KEY_SIZE;
        owns_conv_state = is_value || head % GQA_GROUP == 0;
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++) {
            weights[tap] = a.convolution[column * TAPS + tap];
            bool earlier = tap < TAPS - 1 && run.from;
            x[tap] = earlier ? run.from[run.conv_state(tap + 1 - TAPS) + column] : 0;
        }
    }

    INLINE float convolve() const
    {
        float sum = 0;
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++) sum += weights[tap] * x[tap];
        return activate<SILU>(sum);
    }

    INLINE void store_conv_state(const Run &run) const
    {
#pragma unroll
        for (int tap = 1; tap < TAPS; tap++)
            if (owns_conv_state && (tap == TAPS - 1 || run.to != run.from))
                run.to[run.conv_state(tap + 1 - TAPS) + column] = x[tap];
    }
};

/* The dot products of four columns of S with q and with k, and of q and k with each other, all
 * before q and k are normalised. */
struct DotProducts {
    float with_q[4] = {}, with_k[4] = {}, qq = 0, kk = 0, qk = 0;

    INLINE void add_row(const float (&row)[4], float q, float k)
    {
#pragma unroll
        for (int c = 0; c < 4; c++) with_q[c] += row[c] * q, with_k[c] += row[c] * k;
        qq += q * q, kk += k * k, qk += q * k;
    }

    INLINE void reduce()
    {
        auto total = [](float &x) { x = warp_reduce<4>(x, Sum()); };
#pragma unroll
        for (int c = 0; c < 4; c++) total(with_q[c]), total(with_k[c]);
        total(qq), total(kk), total(qk);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) delta_decode(const mr_delta_arguments a)
{
    __shared__ float convolved[OWN_CHANNELS], scratch[WARPS];
    const float *q = convolved, *k = q + KEY_SIZE, *v = k + KEY_SIZE;
    int head = blockIdx.x, g = threadIdx.x % 32 / 4;
    int first_column = threadIdx.x / 32 * 16 + threadIdx.x % 4 * 4;
    Run run(a, blockIdx.y, blockIdx.y, 1);

    float matrix[ROWS][4];
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
        int at = matrix_element(head, 8 * i + g, first_column);
        float4 row = run.from ? *reinterpret_cast<const float4 *>(run.from + at) : float4{};
        matrix[i][0] = row.x, matrix[i][1] = row.y, matrix[i][2] = row.z, matrix[i][3] = row.w;
    }
    /* Threads that the last pass does not need repeat the last channel. */
    auto own_channel = [](int pass) { return min(pass * THREADS + threadIdx.x, OWN_CHANNELS - 1); };
    Channel channels[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++)
        channels[pass].load_conv_state(a, run, head, own_channel(pass));
    HeadConstants constants(a, head);
    int column = first_column + g % 4; /* the output that this thread writes, if g < 4 */
    float weight = a.norm[column];
    pdl_wait();

#pragma unroll
    for (Channel &channel : channels)
        channel.x[TAPS - 1] = load<ACTIVATION>(a.input, run.input(0) + channel.column);
    float z = load<ACTIVATION>(a.input, run.input(0) + Z_COLUMN + head * VALUE_SIZE + column);
    Gates gates = constants.gates(a, run.input(0));
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
        if (pass * THREADS + threadIdx.x >= OWN_CHANNELS) break;
        convolved[own_channel(pass)] = channels[pass].convolve();
        channels[pass].store_conv_state(run);
    }
    __syncthreads();

    DotProducts sums;
#pragma unroll
    for (int i = 0; i < ROWS; i++) sums.add_row(matrix[i], q[8 * i + g], k[8 * i + g]);
    sums.reduce();
    float decay = fast_exp2(gates.log_decay), k_scale = rsqrtf(sums.kk + L2NORM_EPSILON);
    float q_scale = rsqrtf((sums.qq + L2NORM_EPSILON) * KEY_SIZE), u[4], y = 0;
#pragma unroll
    for (int c = 0; c < 4; c++) {
        u[c] = k_scale * gates.beta * (v[first_column + c] - decay * k_scale * sums.with_k[c]);
        if (c == g) y = q_scale * (decay * sums.with_q[c] + sums.qk * u[c]);
    }
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
        auto updated = [&](int c) { return decay * matrix[i][c] + k[8 * i + g] * u[c]; };
        *reinterpret_cast<float4 *>(run.to + matrix_element(head, 8 * i + g, first_column)) = {
            updated(0), updated(1), updated(2), updated(3)};
    }

    y *= rsqrtf(block_reduce<WARPS>(y * y, Sum(), scratch) / VALUE_SIZE + a.epsilon);
    size_t at = size_t(run.first_token) * OUTPUT_PITCH + head * VALUE_SIZE + column;
    if (g < 4) store<ACTIVATION>(a.output, at, y * weight * activate<SILU>(z));
}
