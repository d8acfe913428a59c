/* What the kernels of the gated delta rule share. mr_delta_op gives the recurrence.
 *
 * Layout   An input row holds q | k | v from column 0, and the gates z, a and b at their own
 *          columns. A state is f32: each value head's matrix S[KEY_SIZE][VALUE_SIZE], and then the
 *          conv state, a ring of the convolution's last inputs, [RING_ROWS][CHANNELS]; and then
 *          each value head's Log.
 * Defines  ACTIVATION; KEY_HEADS, VALUE_HEADS, KEY_SIZE, VALUE_SIZE; TAPS, the width of the causal
 *          convolution; INPUT_PITCH, the elements in an input row; Z_COLUMN, A_COLUMN, B_COLUMN;
 *          RING_ROWS; ROUND_TOKENS, the most in a round of speculation, or 0; LOG_PERIOD;
 *          LOG_CAPACITY, the entries of a Log, and LOG_FLOATS, the host's count of one. */
#pragma once

#include "backend/cuda/recurrent/arguments.h"
#include "backend/cuda/runtime/common.cuh"

constexpr int GQA_GROUP = VALUE_HEADS / KEY_HEADS;
constexpr int K_COLUMN = KEY_HEADS * KEY_SIZE, V_COLUMN = 2 * K_COLUMN;
constexpr int OUTPUT_PITCH = VALUE_HEADS * VALUE_SIZE, CHANNELS = V_COLUMN + OUTPUT_PITCH;
constexpr float L2NORM_EPSILON = 1e-6f;

/* The state that a sequence continues from; null for a state of zeros. */
INLINE const float *old_state(const mr_delta_arguments &a, int sequence)
{
    int old = a.old_states[sequence];
    return old ? reinterpret_cast<const float *>(a.states + old * a.state_bytes) : nullptr;
}

/* One sequence's new tokens in this step: `count` of them, the first at position `start`. */
struct Run {
    int first_token, count, start;
    const float *from; /* the state to continue from; null for a state of zeros */
    float *to;         /* the state to write, which may be the same */

    INLINE Run(const mr_delta_arguments &a, int sequence, int token, int n_tokens)
        : first_token(token), count(n_tokens), start(a.positions[token])
    {
        from = old_state(a, sequence);
        to = reinterpret_cast<float *>(a.states + a.new_states[sequence] * a.state_bytes);
    }

    INLINE Run(const mr_delta_arguments &a, int sequence)
        : Run(a, sequence, a.first_token[sequence],
              a.first_token[sequence + 1] - a.first_token[sequence])
    {
    }

    /* The most entries that delta_decode leaves in a head's Log. Heads take turns to write S, so
     * that all steps move about as many bytes. */
    INLINE u32 log_limit(int head) const
    {
        return u32(start + head) % LOG_PERIOD;
    }

    /* The entries of a head's Log that come before the run. A state of random bytes, as in a
     * profile, counts as being at the limit. */
    INLINE u32 count_entries(u32 base, int head) const
    {
        return start - base <= LOG_CAPACITY ? start - base : log_limit(head);
    }

    /* Offsets of a token's row in the input and in the conv state. `token` counts from the start of
     * the run, and is negative for a token of an earlier step. */
    INLINE size_t input(int token) const
    {
        return size_t(first_token + token) * INPUT_PITCH;
    }
    INLINE int conv_state(int token) const /* as the host's mr_delta_history() */
    {
        return KEY_SIZE * OUTPUT_PITCH + u32(start + token + RING_ROWS) % RING_ROWS * CHANNELS;
    }
};

/* The offset of S[key][column] of a value head in a state. */
INLINE int matrix_element(int head, int key, int column)
{
    return (head * KEY_SIZE + key) * VALUE_SIZE + column;
}

/* The tokens that a head has taken since its S was last written [ReplaySSM]. Reading S and a few
 * entries moves 40% fewer bytes than reading and writing S, and a run that starts earlier just
 * replays fewer. An entry stands for S = decay S + k u^T. */
template <int ENTRIES> struct LogPrefix {
    /* The position of the first entry, for each 16 columns of S. One warp owns those columns in
     * every kernel, so a base needs no barrier. */
    u32 bases[8];
    float decays[divide_up(LOG_CAPACITY, 8) * 8];
    struct Entry {
        float k[KEY_SIZE], u[VALUE_SIZE];
    } entries[ENTRIES];

    /* The size of all that comes before an entry. */
    static INLINE u32 bytes_before(u32 entry)
    {
        return sizeof(LogPrefix) - (ENTRIES - entry) * sizeof(Entry);
    }
};

struct Log : LogPrefix<LOG_CAPACITY> {
    static INLINE size_t offset(int head)
    {
        return KEY_SIZE * OUTPUT_PITCH + RING_ROWS * CHANNELS + head * LOG_FLOATS;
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
static_assert(sizeof(Log) == 4 * LOG_FLOATS, "the host counts another size");

INLINE void load_inputs(float (&x)[8], const mr_delta_arguments &a, size_t index)
{
    if constexpr ((INPUT_PITCH | Z_COLUMN) % 8 == 0) return load8<ACTIVATION>(x, a.input, index);
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] = load<ACTIVATION>(a.input, index + i);
}

/* Writes one channel of the conv state that a run leaves, once nothing reads the old one. */
INLINE void store_conv_state(const mr_delta_arguments &a, const Run &run, int column)
{
#pragma unroll
    for (int back = 1; back < TAPS; back++) {
        int token = run.count - back, at = run.conv_state(token) + column;
        run.to[at] = token >= 0 ? load<ACTIVATION>(a.input, run.input(token) + column)
                     : run.from ? run.from[at]
                                : 0;
    }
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
