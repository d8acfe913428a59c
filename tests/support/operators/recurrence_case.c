#include "recurrence_case.h"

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

static float *random_decays(trial *t, int32_t heads, float all)
{
    float *decays = host_array(t, heads, sizeof *decays);
    for (int32_t h = 0; h < heads; h++) {
        float typical = all ? all : powf(10, 4.0f * h / MR_MAX(heads - 1, 1) - 3);
        decays[h] = -typical * random_between(t, 0.5f, 1.5f);
    }
    return decays;
}

static mr_op make_delta(trial *t, const recurrent_shape *shape, int32_t taps, mr_float_type type)
{
    mr_delta_op op = {shape->key_heads,
                      shape->value_heads,
                      shape->key_size,
                      shape->value_size,
                      taps,
                      .round_tokens = shape->round_tokens,
                      .sigmoid_gate = shape->sigmoid_gate};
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
    op.decay = random_decays(t, heads, shape->decay);
    int32_t width = shape->gap ? op.a_column + heads : MR_ROUND_UP(op.a_column + heads, 8);
    return (mr_op){MR_OP_DELTA, "delta", type, {{width, .type = type}}, {values, .type = type},
                   .delta = op};
}

/* A head's state grows with the length of its memory, so one that remembers takes smaller steps, as
 * in a trained model. Otherwise it would drown the other heads of its norm. */
static mr_op make_mamba(trial *t, const recurrent_shape *shape, int32_t taps, mr_float_type type)
{
    mr_mamba_op op = {
        shape->key_heads,    shape->value_heads,   shape->key_size, shape->value_size, taps,
        shape->round_tokens, .most_step = INFINITY};
    int32_t heads = op.n_heads, width = mr_mamba_width(&op), channels = mr_mamba_channels(&op);
    float *decay = random_decays(t, heads, shape->decay),
          *dt_bias = random_floats(t, heads, 0, 0.2f);
    for (int32_t h = 0; h < heads; h++) {
        float step = MR_MIN(-decay[h], 1) / 4;
        decay[h] /= step, dt_bias[h] += logf(step);
    }
    if (shape->clamped) op.least_step = 0.02f, op.most_step = 0.2f;
    op.decay = decay, op.dt_bias = dt_bias, op.skip = random_floats(t, heads, 1, 0.3f);
    op.convolution = random_convolution(t, channels, taps);
    op.convolution_bias = random_floats(t, channels, 0, 0.2f);
    op.norm_width = width / MR_MAX(shape->norm_groups, 1);
    if (shape->norm_groups) op.norm = (mr_rmsnorm){random_floats(t, width, 1, 0.2f), 0.3f};
    int32_t pitch = MR_ROUND_UP(mr_mamba_dt_column(&op) + heads, 8);
    return (mr_op){MR_OP_MAMBA,           "mamba",    type, {{pitch, .type = type}},
                   {width, .type = type}, .mamba = op};
}

static mr_op make_convolution(trial *t, const recurrent_shape *shape, int32_t taps,
                              mr_float_type type)
{
    int32_t width = shape->channels;
    mr_short_convolution_op op = {width, taps, shape->round_tokens,
                                  .weights = random_convolution(t, width, taps)};
    if (shape->biased) op.bias = random_floats(t, width, 0, 0.5f);
    return (mr_op){
        MR_OP_SHORT_CONVOLUTION, "conv", type, {{3 * width, .type = type}}, {width, .type = type},
        .short_convolution = op};
}

mr_op make_recurrent_op(trial *t, const recurrent_shape *shape)
{
    static mr_op (*const MAKERS[])(trial *, const recurrent_shape *, int32_t, mr_float_type) = {
        [GATED_DELTA] = make_delta, [MAMBA] = make_mamba, [SHORT_CONVOLUTION] = make_convolution};
    mr_op op =
        MAKERS[shape->rule](t, shape, shape->taps ? shape->taps : 4, shape->f16 ? MR_F16 : MR_BF16);
    *(mr_cache_layout *)mr_op_cache(&op) =
        (mr_cache_layout){.page_bytes = mr_state_bytes(recurrence_of(&op)) + 2 * OTHER_LAYERS,
                          .layer_offset = OTHER_LAYERS};
    return op;
}

mr_recurrence recurrence_of(const mr_op *op)
{
    return op->kind == MR_OP_DELTA   ? mr_delta_recurrence(&op->delta)
           : op->kind == MR_OP_MAMBA ? mr_mamba_recurrence(&op->mamba)
                                     : mr_short_convolution_recurrence(&op->short_convolution);
}

mr_op without_rounds(mr_op op)
{
    *(op.kind == MR_OP_DELTA   ? &op.delta.round_tokens
      : op.kind == MR_OP_MAMBA ? &op.mamba.round_tokens
                               : &op.short_convolution.round_tokens) = 0;
    return op;
}

void *random_recurrent_rows(trial *t, const recurrent_shape *shape, const mr_op *op, size_t n_rows)
{
    size_t width = op->src[0].width;
    float *rows = random_floats(t, n_rows * width, 0, 1);
    if (shape->alike)
        for (size_t i = width; i < n_rows * width; i++) rows[i] = rows[i % width] + 0.3f * rows[i];
    /* Bounded, since a rare large gate would make one element's error stand out. */
    size_t gate = op->kind == MR_OP_DELTA ? op->delta.z_column : 0;
    for (size_t row = 0; row < n_rows; row++)
        for (int32_t c = 0; c < op->dst.width; c++)
            rows[row * width + gate + c] = random_between(t, -2, 2);
    return narrowed(t, rows, n_rows * width, op->src[0].type);
}

float *state_in(uint8_t *states, mr_recurrence r, int32_t index)
{
    return (float *)(states + index * r.cache.page_bytes + r.cache.layer_offset);
}

float *matrices_at(trial *t, const float *state, mr_recurrence r, int32_t position)
{
    size_t size = (size_t)r.key_size * r.value_size;
    float *matrices = host_array(t, r.n_heads * size, sizeof *matrices);
    for (size_t at = 0; at < r.n_heads * size; at++) {
        const float *log = state + mr_state_log(r, (int32_t)(at / size));
        size_t key = at % size / r.value_size, column = at % r.value_size;
        uint32_t base;
        memcpy(&base, log + column / 16 % MR_LOG_BASES, sizeof base);
        uint32_t count = position - base;
        float element = count <= (uint32_t)mr_log_capacity(r) ? state[at] : NAN;
        for (uint32_t i = 0; !isnan(element) && i < count; i++) {
            const float *k = log + mr_log_entry(r, (int32_t)i), *u = k + r.key_size;
            element = fmaf(k[key], u[column], log[MR_LOG_BASES + i] * element);
        }
        matrices[at] = element;
    }
    return matrices;
}
