/* short_convolution: LFM2's C * convolve(B * x), for runs of every kind. A token's sum has one
 * order, so no bit depends on how the tokens were cut into runs.
 *
 * Layout   An input row is B | C | x. The conv state (state.cuh) holds B * x, which is exact in
 * f32. Bound    Memory for many tokens; for few, the latency of one load and one store. Block
 * (TOKENS of a run, a share of the channels, sequence), with VECTOR channels to a thread. Only the
 * run's first block reads the old conv state, before its PDL wait, and so that block writes the new
 * one too. Defines  Those of state.cuh; WARPS; TOKENS; VECTOR, which is 8, or 1 if rows are
 * unaligned. Check    The CPU back end's short convolution. */
#include "backend/cuda/recurrent/state.cuh"

constexpr int PAST = TAPS - 1;
static_assert(TOKENS >= PAST, "a later block would read the conv state");

INLINE void load_product(float (&x)[8], const mr_delta_arguments &a, size_t at)
{
    float b[8];
    load_vector<ACTIVATION, VECTOR>(b, a.input, at);
    load_vector<ACTIVATION, VECTOR>(x, a.input, at + 2 * CHANNELS);
#pragma unroll
    for (int c = 0; c < VECTOR; c++) x[c] *= b[c];
}

/* Leaves all that the new state's earliest position looks back on, and what follows. */
INLINE void store_conv_state(const mr_delta_arguments &a, const Run &run, int channel)
{
#pragma unroll 1
    for (int token = (a.in_round ? -a.first_draft : run.count) - PAST; token < run.count; token++) {
        if (token < 0 && run.to == run.from) continue;
        const int at = run.conv_state(token) + channel;
        float x[8] = {};
        if (token >= 0)
            load_product(x, a, run.input(token) + channel);
        else if (run.from)
            load_vector<F32, VECTOR>(x, run.from, at);
        store_vector<F32, VECTOR>(run.to, at, x);
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    short_convolution(const mr_delta_arguments a)
{
    const Run run(a, a.first + blockIdx.z);
    const int first = blockIdx.x * TOKENS,
              channel = VECTOR * (blockIdx.y * 32 * WARPS + threadIdx.x);
    if (first >= run.count || channel >= CHANNELS) return;
    float weights[TAPS][8], biases[8] = {}, x[PAST + TOKENS][8] = {}, gates[TOKENS][8];
#pragma unroll
    for (int i = 0; i < TAPS; i++)
        load_vector<F32, VECTOR>(weights[i], a.convolution, channel * TAPS + VECTOR * i);
    if (a.convolution_bias) load_vector<F32, VECTOR>(biases, a.convolution_bias, channel);
#pragma unroll
    for (int i = 0; i < PAST; i++)
        if (first == 0 && run.from)
            load_vector<F32, VECTOR>(x[i], run.from, run.conv_state(i - PAST) + channel);
    pdl_wait();

    /* Tokens past the run's end repeat its last, so that all loads can be in flight at once. */
#pragma unroll
    for (int i = 0; i < PAST + TOKENS; i++) {
        const size_t at = run.input(min(first + i - PAST, run.count - 1)) + channel;
        if (i >= PAST || first > 0) load_product(x[i], a, at);
        if (i >= PAST) load_vector<ACTIVATION, VECTOR>(gates[i - PAST], a.input, at + CHANNELS);
    }
#pragma unroll
    for (int i = 0; i < TOKENS; i++) {
#pragma unroll
        for (int c = 0; c < VECTOR; c++) {
            float sum = biases[c];
#pragma unroll
            for (int tap = 0, w = c * TAPS; tap < TAPS; tap++, w++)
                sum = fmaf(weights[w / VECTOR][w % VECTOR], x[i + tap][c], sum);
            gates[i][c] *= sum;
        }
        if (first + i < run.count)
            store_vector<ACTIVATION, VECTOR>(
                a.output, size_t(run.first_token + first + i) * CHANNELS + channel, gates[i]);
    }
    if (first == 0) store_conv_state(a, run, channel);
}
