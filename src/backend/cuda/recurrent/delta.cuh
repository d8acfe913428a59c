/* What the kernels of the gated delta rule share. mr_delta_op gives the recurrence.
 *
 * Layout   An input row holds q | k | v from column 0, and the gates z, a and b at their own
 *          columns. A state is f32: each value head's matrix S[KEY_SIZE][VALUE_SIZE], and then the
 *          conv state, a ring of the convolution's last inputs, [TAPS][CHANNELS].
 * Defines  ACTIVATION; KEY_HEADS, VALUE_HEADS, KEY_SIZE, VALUE_SIZE; TAPS, the width of the causal
 *          convolution; INPUT_PITCH, the elements in an input row; Z_COLUMN, A_COLUMN, B_COLUMN. */
#pragma once

#include "backend/cuda/recurrent/arguments.h"
#include "backend/cuda/runtime/common.cuh"

constexpr int GQA_GROUP = VALUE_HEADS / KEY_HEADS;
constexpr int K_COLUMN = KEY_HEADS * KEY_SIZE, V_COLUMN = 2 * K_COLUMN;
constexpr int OUTPUT_PITCH = VALUE_HEADS * VALUE_SIZE, CHANNELS = V_COLUMN + OUTPUT_PITCH;
constexpr float L2NORM_EPSILON = 1e-6f;

/* One sequence's new tokens in this step: `count` of them, the first at position `start`. */
struct Run {
    int first_token, count, start;
    const float *from; /* the state to continue from; null for a state of zeros */
    float *to;         /* the state to write, which may be the same */

    INLINE Run(const mr_delta_arguments &a, int sequence, int token, int n_tokens)
        : first_token(token), count(n_tokens), start(a.positions[token])
    {
        int old = a.old_states[sequence];
        from = old ? reinterpret_cast<const float *>(a.states + old * a.state_bytes) : nullptr;
        to = reinterpret_cast<float *>(a.states + a.new_states[sequence] * a.state_bytes);
    }

    INLINE Run(const mr_delta_arguments &a, int sequence)
        : Run(a, sequence, a.first_token[sequence],
              a.first_token[sequence + 1] - a.first_token[sequence])
    {
    }

    /* Offsets of a token's row in the input and in the conv state. `token` counts from the start of
     * the run, and is negative for a token of an earlier step. */
    INLINE size_t input(int token) const
    {
        return size_t(first_token + token) * INPUT_PITCH;
    }
    INLINE int conv_state(int token) const /* as the host's mr_delta_history() */
    {
        return KEY_SIZE * OUTPUT_PITCH + u32(start + token + TAPS) % TAPS * CHANNELS;
    }
};

/* The offset of S[key][column] of a value head in a state. */
INLINE int matrix_element(int head, int key, int column)
{
    return (head * KEY_SIZE + key) * VALUE_SIZE + column;
}

INLINE void load_inputs(float (&x)[8], const mr_delta_arguments &a, size_t index)
{
    if constexpr ((INPUT_PITCH | Z_COLUMN) % 8 == 0) return load8<ACTIVATION>(x, a.input, index);
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] = load<ACTIVATION>(a.input, index + i);
}

/* One token's gates: log2 of the factor by which the state decays, and the update's strength. */
struct Gates {
    float log_decay = 0, beta = 0;
};

struct HeadConstants {
    int head;
    float decay, bias;

    INLINE HeadConstants(const mr_delta_arguments &a, int value_head)
        : head(value_head), decay(LOG2_E * a.decay[head]), bias(a.a_bias[head])
    {
    }

    INLINE Gates gates(const mr_delta_arguments &a, size_t row) const
    {
        float x = load<ACTIVATION>(a.input, row + A_COLUMN + head) + bias;
        float b = load<ACTIVATION>(a.input, row + B_COLUMN + head);
        float softplus = fmaxf(x, 0) + log1pf(fast_exp2(-LOG2_E * fabsf(x)));
        return {decay * softplus, __fdividef(1, 1 + fast_exp2(-LOG2_E * b))};
    }
};
