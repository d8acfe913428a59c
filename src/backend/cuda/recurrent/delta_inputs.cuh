/* How delta_solve and mamba_scores, whose blockIdx.y is the chunk, read a chunk's inputs. */
#pragma once

#include "backend/cuda/recurrent/delta_chunk.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS;

/* The causal convolution and SiLU of one head of q, k or v, and with L2NORM its normalisation. A
 * thread takes eight channels through a few consecutive tokens, so that each input is read little
 * more than once. It calls emit(token in the chunk, channel in the head, eight results). */
template <int SIZE, bool L2NORM, class Emit>
INLINE void convolve(const mr_delta_arguments &a, const Run &run, int head_column, Emit emit)
{
    constexpr int LANES = SIZE / 8, TOKENS = CHUNK * LANES / THREADS;
    int channel = threadIdx.x % LANES * 8, column = head_column + channel;
    int first = threadIdx.x / LANES * TOKENS, in_run = blockIdx.y * CHUNK + first;

    float weights[TAPS][8], biases[8] = {}, x[TOKENS + TAPS - 1][8] = {};
#pragma unroll
    for (int i = 0; i < TAPS; i++) load8<F32>(weights[i], a.convolution, column * TAPS + 8 * i);
    if (MAMBA) load8<F32>(biases, a.convolution_bias, column);
#pragma unroll
    for (int i = 0; i < TOKENS + TAPS - 1; i++) {
        int token = in_run + i - (TAPS - 1);
        if (i >= TAPS - 1 || token >= 0)
            load_inputs(x[i], a, run.input(min(token, run.count - 1)) + column);
        else if (run.from)
            load8<F32>(x[i], run.from, run.conv_state(token) + column);
    }
#pragma unroll
    for (int i = 0; i < TOKENS; i++) {
        float y[8], squares = 0;
#pragma unroll
        for (int c = 0; c < 8; c++) {
            y[c] = biases[c];
#pragma unroll
            for (int tap = 0, w = c * TAPS; tap < TAPS; tap++, w++)
                y[c] += weights[w / 8][w % 8] * x[i + tap][c];
            y[c] = in_run + i < run.count ? activate<SILU>(y[c]) : 0;
            squares += y[c] * y[c];
        }
        if (L2NORM) {
            float scale = rsqrtf(warp_reduce<1, LANES / 2>(squares, Sum()) + L2NORM_EPSILON);
#pragma unroll
            for (float &value : y) value *= scale;
        }
        emit(first + i, channel, pairs_of<ACTIVATION>(y));
    }
}

INLINE void store_pairs(u16 *to, uint4 pairs)
{
    *reinterpret_cast<uint4 *>(to) = pairs;
}

/* A head's gates over a chunk. */
struct ChunkGates {
    float log_decay[CHUNK], beta[CHUNK]; /* log_decay is G, in base 2 */
};

/* Computes the gates, and G as a prefix sum. One warp calls this, with two tokens to a lane. */
template <class Factors>
INLINE void sum_decays(ChunkGates &gates, Factors &out, const mr_delta_arguments &a, const Run &run,
                       int head, int lane)
{
    int first = blockIdx.y * CHUNK + 2 * lane;
    Gates tokens[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (first + i < run.count)
            tokens[i] = {load<ACTIVATION>(a.input, run.input(first + i) + A_COLUMN + head),
                         load<ACTIVATION>(a.input, run.input(first + i) + B_COLUMN + head),
                         a.decay[head], a.a_bias[head]};

    float sum = tokens[0].log_decay + tokens[1].log_decay;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        float earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        if (lane >= distance) sum += earlier;
    }
    float last = __shfl_sync(ALL_LANES, sum, 31), before = __shfl_up_sync(ALL_LANES, sum, 1);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        float log_decay = i ? sum : (lane ? before : 0) + tokens[0].log_decay;
        gates.log_decay[2 * lane + i] = log_decay;
        gates.beta[2 * lane + i] = tokens[i].beta;
        out.decay_in[2 * lane + i] = fast_exp2(log_decay);
        out.decay_out[2 * lane + i] = fast_exp2(last - log_decay) * (MAMBA ? tokens[i].beta : 1);
    }
}
