/* A sequence's run and its recurrent state, as mr_recurrence describes them.
 *
 * Layout   A state is f32: each value head's matrix S[KEY_SIZE][VALUE_SIZE]; then the conv state, a
 *          ring of the convolution's last inputs, [RING_ROWS][CHANNELS]; and then each head's log.
 * Defines  ACTIVATION; VALUE_HEADS, KEY_SIZE, VALUE_SIZE; CHANNELS and TAPS of the causal
 *          convolution; INPUT_PITCH, the elements in an input row; RING_ROWS; ROUND_TOKENS, the
 * most in a round of speculation, or 0; LOG_PERIOD; LOG_CAPACITY, the entries of a log, and
 *          LOG_FLOATS, the host's count of one. */
#pragma once

#include "backend/cuda/recurrent/arguments.h"
#include "backend/cuda/runtime/common.cuh"

constexpr int MATRIX_FLOATS = VALUE_HEADS * KEY_SIZE * VALUE_SIZE;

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

    /* The first token that the new conv state holds: all that its earliest position looks back on.
     * It counts from the start of the run. */
    INLINE int first_kept(const mr_delta_arguments &a) const
    {
        return (a.in_round ? -a.first_draft : count) - (TAPS - 1);
    }

    /* Offsets of a token's row in the input and in the conv state. `token` counts from the start of
     * the run, and is negative for a token of an earlier step. */
    INLINE size_t input(int token) const
    {
        return size_t(first_token + token) * INPUT_PITCH;
    }
    INLINE int conv_state(int token) const /* as the host's mr_state_history() */
    {
        return MATRIX_FLOATS + u32(start + token + RING_ROWS) % RING_ROWS * CHANNELS;
    }
};
