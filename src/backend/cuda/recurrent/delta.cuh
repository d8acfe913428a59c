/* What the kernels of the gated delta rule share. mr_delta_op gives the recurrence. With MAMBA they
 * compute mr_mamba_op's instead, up to its y: q and k are not normalised, the update is just beta
 * v, and the output gains D v. They leave that in f32, for mamba_gate.
 *
 * Layout   An input row holds the convolution's channels from column 0: q | k | v, or with MAMBA
 *          v | k | q. The gates z, a and b have their own columns. state.cuh has the state.
 * Defines  Those of state.cuh; MAMBA; SIGMOID_GATE; KEY_HEADS; Z_COLUMN, A_COLUMN, B_COLUMN;
 * RESIDENT_BLOCKS, of the recurrent form on an SM. With MAMBA, the bits of LEAST_STEP and
 * MOST_STEP. */
#pragma once

#include "backend/cuda/recurrent/state.cuh"

constexpr int GQA_GROUP = VALUE_HEADS / KEY_HEADS;
constexpr int ALL_KEYS = KEY_HEADS * KEY_SIZE, OUTPUT_PITCH = VALUE_HEADS * VALUE_SIZE;
constexpr int Q_COLUMN = MAMBA ? OUTPUT_PITCH + ALL_KEYS : 0;
constexpr int K_COLUMN = MAMBA ? OUTPUT_PITCH : ALL_KEYS, V_COLUMN = MAMBA ? 0 : 2 * ALL_KEYS;
constexpr float L2NORM_EPSILON = 1e-6f;

/* An output, under its gate z. */
INLINE float gated(float z, float y)
{
    return SIGMOID_GATE ? fast_sigmoid(z) * y : glu<SILU>(z, y);
}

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
        return MATRIX_FLOATS + RING_ROWS * CHANNELS + head * LOG_FLOATS;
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
#if MAMBA
        const float least = __uint_as_float(LEAST_STEP), most = __uint_as_float(MOST_STEP);
        beta = softplus < least ? least : softplus > most ? most : softplus; /* NaN stays */
        log_decay = LOG2_E * decay * beta;
#else
        log_decay = LOG2_E * decay * softplus, beta = __fdividef(1, 1 + fast_exp2(-LOG2_E * b));
#endif
    }
};

/* Mamba-2's D. */
INLINE float skip_of(const mr_delta_arguments &a, int head)
{
    return MAMBA ? a.decay[VALUE_HEADS + head] : 0;
}
