/* ngram_gate: the gate of each stream on the n-gram value. Both what a stream gains and the
 * convolution's input are multiples of the value, so this kernel leaves only their factors.
 *
 * Layout   An input row is a key for each stream and then the value.
 * Bound    Memory; latency for a few tokens.
 * Block    (token, stream).
 * Defines  ACTIVATION; INPUT_PITCH; STREAMS; WIDTH, a multiple of 8; STREAMS_PITCH; WARPS.
 * Check    The CPU back end's n-gram gate. */
#include "backend/cuda/ngrams/arguments.h"
#include "backend/cuda/runtime/common.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS) ngram_gate(const mr_ngram_gate_arguments a)
{
    __shared__ float scratch[4][WARPS];
    const size_t token = blockIdx.x;
    const int start = blockIdx.y * WIDTH;
    float dot = 0, key_squares = 0, query_squares = 0, value_squares = 0;
    pdl_wait();

    for (int column = 8 * threadIdx.x; column < WIDTH; column += 8 * 32 * WARPS) {
        float key[8], query[8], value[8], key_weights[8], query_weights[8];
        load8<ACTIVATION>(key, a.runs.input, token * INPUT_PITCH + start + column);
        load8<ACTIVATION>(value, a.runs.input, token * INPUT_PITCH + STREAMS * WIDTH + column);
        load8<F32>(query, a.runs.output, token * STREAMS_PITCH + start + column);
        load8<F32>(key_weights, a.key_norm.weight, start + column);
        load8<F32>(query_weights, a.query_norm.weight, start + column);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            dot = fmaf(key[i] * key_weights[i], query[i] * query_weights[i], dot);
            key_squares = fmaf(key[i], key[i], key_squares);
            query_squares = fmaf(query[i], query[i], query_squares);
            value_squares = fmaf(value[i], value[i], value_squares);
        }
    }
    dot = block_reduce<WARPS>(dot, Sum{}, scratch[0]);
    key_squares = block_reduce<WARPS>(key_squares, Sum{}, scratch[1]);
    query_squares = block_reduce<WARPS>(query_squares, Sum{}, scratch[2]);
    value_squares = block_reduce<WARPS>(value_squares, Sum{}, scratch[3]);
    if (threadIdx.x != 0) return;

    auto norm_factor = [](float squares, const mr_rmsnorm_arguments &norm) {
        return rsqrtf(fmaf(squares, 1.0f / WIDTH, norm.epsilon));
    };
    dot *= norm_factor(key_squares, a.key_norm) * norm_factor(query_squares, a.query_norm) *
           rsqrtf(WIDTH);
    const float gate = fast_sigmoid(dot == 0 ? 0 : copysignf(sqrtf(fmaxf(fabsf(dot), 1e-6f)), dot));
    a.factors[token * STREAMS + blockIdx.y] = {
        gate, gate * norm_factor(gate * gate * value_squares, a.convolution_norm)};
}
