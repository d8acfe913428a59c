/* ngram_convolution: adds the gated n-gram value and its dilated convolution to the streams, for
 * runs of every kind. A token's sum has one order, so no bit depends on how the tokens were cut
 * into runs.
 *
 * Layout   As in ngram_gate. The conv state (state.cuh) has every position of the span, TAPS.
 * Bound    Memory; latency for a few tokens.
 * Block    (TOKENS of a run, a share of the channels, sequence), with a channel to a thread. Only
 *          the run's first block reads the old conv state, and so that block writes the new one
 * too. Defines  Those of state.cuh and ngram_gate; DILATION; TOKENS. Check    The CPU back end's
 * n-gram gate. */
#include "backend/cuda/ngrams/arguments.h"
#include "backend/cuda/recurrent/state.cuh"

constexpr int PAST = TAPS - 1, N_WEIGHTS = PAST / DILATION + 1;
static_assert(TOKENS >= PAST, "a later block would read the conv state");

/* One channel of a run, whose tokens count from its start. */
struct Channel {
    const mr_ngram_gate_arguments &a;
    const Run &run;
    int index;
    float norm_weight = a.convolution_norm.weight[index];

    INLINE float value(int token) const
    {
        return load<ACTIVATION>(a.runs.input, run.input(token) + CHANNELS + index % WIDTH);
    }
    INLINE mr_ngram_factors factors(int token) const
    {
        return a.factors[size_t(run.first_token + token) * STREAMS + index / WIDTH];
    }
    INLINE float input(int token) const
    {
        if (token < 0) return run.from ? run.from[run.conv_state(token) + index] : 0;
        return value(token) * factors(token).normed * norm_weight;
    }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    ngram_convolution(const mr_ngram_gate_arguments a)
{
    const Run run(a.runs, a.runs.first + blockIdx.z);
    const int first = blockIdx.x * TOKENS, index = blockIdx.y * 32 * WARPS + threadIdx.x;
    if (first >= run.count || index >= CHANNELS) return;
    const Channel channel{a, run, index};
    float weights[N_WEIGHTS];
#pragma unroll
    for (int tap = 0; tap < N_WEIGHTS; tap++)
        weights[tap] = a.runs.convolution[index * N_WEIGHTS + tap];
    pdl_wait();

#pragma unroll 1
    for (int token = first; token < min(first + TOKENS, run.count); token++) {
        float &x = static_cast<float *>(
            a.runs.output)[size_t(run.first_token + token) * STREAMS_PITCH + index];
        float sum = 0;
#pragma unroll
        for (int tap = 0; tap < N_WEIGHTS; tap++)
            sum = fmaf(weights[tap], channel.input(token - PAST + tap * DILATION), sum);
        x = fmaf(channel.factors(token).gate, channel.value(token), x) + activate<SILU>(sum);
    }
    if (first > 0) return;
#pragma unroll 1
    for (int token = run.first_kept(a.runs); token < run.count; token++)
        if (token >= 0 || run.to != run.from)
            run.to[run.conv_state(token) + index] = channel.input(token);
}
