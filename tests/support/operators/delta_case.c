#include "delta_case.h"

enum { OTHER_LAYERS = 256 }; /* bytes on each side of ours in a state */

/* The comparison takes errors to be spread evenly, so no channel may be much louder than others. */
static float *random_convolution(trial *t, size_t channels, int32_t taps)
{
    float *weights = random_floats(t, channels * taps, 0, 1);
    for (float *w = weights; w < weights + channels * taps; w += taps) {
        float length = 0;
        for (int32_t tap = 0; tap < taps; tap++) length = hypotf(length, w[tap]);
        for (int32_t tap = 0; tap < taps; tap++) w[tap] /= length;
    }
    return weights;
}

mr_op make_delta_op(trial *t, const delta_shape *shape)
{
    mr_delta_op op = {shape->key_heads,
                      shape->value_heads,
                      shape->key_size,
                      shape->value_size,
                      .taps = shape->taps ? shape->taps : 4,
                      .round_tokens = shape->round_tokens};
    int32_t heads = op.n_value_heads, values = heads * op.value_size;
    op.z_column = mr_delta_channels(&op) + shape->gap;
    op.b_column = op.z_column + values;
    op.a_column = op.b_column + heads;
    op.convolution = random_convolution(t, mr_delta_channels(&op), op.taps);
    op.a_bias = random_floats(t, heads, 0, 0.5f);
    /* Near a head's usual mean square, so that both count, and so that the norm cannot magnify
     * the rounding errors of a head whose terms happen to cancel. */
    float epsilon = 1.6f / (float)(op.key_size * op.key_size);
    op.norm = (mr_rmsnorm){random_floats(t, op.value_size, 1, 0.3f), epsilon};
    float *decay = host_array(t, heads, sizeof *decay);
    for (int32_t h = 0; h < heads; h++) {
        float typical = shape->decay ? shape->decay : powf(10, 4.0f * h / MR_MAX(heads - 1, 1) - 3);
        decay[h] = -typical * random_between(t, 0.5f, 1.5f);
    }
    op.decay = decay;
    op.cache.layer_offset = OTHER_LAYERS;
    op.cache.page_bytes = mr_delta_state_bytes(&op) + 2 * OTHER_LAYERS;

    mr_float_type type = shape->f16 ? MR_F16 : MR_BF16;
    int32_t width = shape->gap ? op.a_column + heads : MR_ROUND_UP(op.a_column + heads, 8);
    return (mr_op){MR_OP_DELTA, "delta", type, {{width, .type = type}}, {values, .type = type},
                   .delta = op};
}

void *random_delta_rows(trial *t, const delta_shape *shape, const mr_op *op, size_t n_rows)
{
    size_t width = op->src[0].width;
    float *rows = random_floats(t, n_rows * width, 0, 1);
    if (shape->alike)
        for (size_t i = width; i < n_rows * width; i++) rows[i] = rows[i % width] + 0.3f * rows[i];
    /* Bounded, since a rare large gate would make one element's error stand out. */
    for (size_t row = 0; row < n_rows; row++)
        for (int32_t c = 0; c < op->dst.width; c++)
            rows[row * width + op->delta.z_column + c] = random_between(t, -2, 2);
    return narrowed(t, rows, n_rows * width, op->src[0].type);
}

float *delta_state_in(uint8_t *states, const mr_delta_op *op, int32_t index)
{
    return (float *)(states + index * op->cache.page_bytes + op->cache.layer_offset);
}

float *delta_matrices_at(trial *t, const float *state, const mr_delta_op *op, int32_t position)
{
    size_t size = (size_t)op->key_size * op->value_size;
    float *matrices = host_array(t, op->n_value_heads * size, sizeof *matrices);
    for (size_t at = 0; at < op->n_value_heads * size; at++) {
        const float *log = state + mr_delta_log(op, (int32_t)(at / size));
        size_t key = at % size / op->value_size, column = at % op->value_size;
        uint32_t base;
        memcpy(&base, log + column / 16 % MR_DELTA_LOG_BASES, sizeof base);
        uint32_t count = position - base;
        float element = count <= (uint32_t)mr_delta_log_capacity(op) ? state[at] : NAN;
        for (uint32_t i = 0; !isnan(element) && i < count; i++) {
            const float *k = log + mr_delta_log_entry(op, (int32_t)i), *u = k + op->key_size;
            element = fmaf(k[key], u[column], log[MR_DELTA_LOG_BASES + i] * element);
        }
        matrices[at] = element;
    }
    return matrices;
}
