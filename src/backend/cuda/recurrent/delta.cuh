/* What the kernels of the gated delta rule share. mr_delta_op gives the recurrence.
 *
 * Layout   An input row holds q | k | v from column 0, and the gates z, a and b at their own
 *          columns. A state is f32: each value head's matrix S[KEY_SIZE][VALUE_SIZE], and then the
 *          conv state, a ring of the convolution's last inputs, [TAPS][CHANNELS]; and then each
 *          value head's Log.
 * Defines  ACTIVATION; KEY_HEADS, VALUE_HEADS, KEY_SIZE, VALUE_SIZE; TAPS, the width of the causal
 *          convolution; INPUT_PITCH, the elements in an input row; Z_COLUMN, A_COLUMN, B_COLUMN;
 *          LOG_PERIOD, and LOG_FLOATS, the host's count of a Log. */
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

    /* The most entries that a head's Log can have. Heads take turns to write S, so that all steps
     * move about as many bytes. */
    INLINE u32 log_limit(int head) const
    {
        return u32(start + head) % LOG_PERIOD;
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

/* The tokens that a head has decoded since its S was last written [ReplaySSM]. Reading S and a few
 * entries moves 40% fewer bytes than reading and writing S. An entry stands for S = decay S + k
 * u^T. */
struct Log {
    /* The entries that hold, for each 16 columns of S. One warp owns those columns in every kernel,
     * so a count needs no barrier. */
    u32 counts[8];
    float decays[8];
    struct Entry {
        float k[KEY_SIZE], u[VALUE_SIZE];
    } entries[LOG_PERIOD - 1];

    static INLINE size_t offset(int head)
    {
        return KEY_SIZE * OUTPUT_PITCH + TAPS * CHANNELS + head * LOG_FLOATS;
    }
    static INLINE const Log &of(const float *state, int head)
    {
        return *reinterpret_cast<const Log *>(state + offset(head));
    }
    static INLINE Log &of(float *state, int head)
    {
        return *reinterpret_cast<Log *>(state + offset(head));
    }
};
static_assert(sizeof(Log) == 4 * LOG_FLOATS && LOG_PERIOD <= 8, "the host counts another size");

INLINE void load_inputs(float (&x)[8], const mr_delta_arguments &a, size_t index)
{
    if constexpr ((INPUT_PITCH | Z_COLUMN) % 8 == 0) return load8<ACTIVATION>(x, a.input, index);
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] = load<ACTIVATION>(a.input, index + i);
}

/* One token's gates: log2 of the factor by which the state decays, and the update's strength. */
struct Gates {
    float log_decay = 0, beta = 0;

    Gates() = default;
    /* From the token's inputs a and b, and the head's constants. */
    INLINE Gates(float a, float b, float decay, float a_bias)
    {
        float x = a + a_bias, softplus = fmaxf(x, 0) + log1pf(fast_exp2(-LOG2_E * fabsf(x)));
        log_decay = LOG2_E * decay * softplus, beta = __fdividef(1, 1 + fast_exp2(-LOG2_E * b));
    }
};
