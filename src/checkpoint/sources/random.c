/* The source of random weights, for benchmarks and for sizing a model from its config. Each
 * weight's values come from its name.
 *
 * A MoE benchmark is fair only if tokens spread evenly over the experts, as training makes them.
 * Naive random weights send all tokens to the same few, so some roles get special values. */
#include "checkpoint/random.h"

#include <math.h>

#include "checkpoint/source.h"

/* With no file to bear them out, a few digits in a config could ask for any amount of memory. */
enum { MAX_VECTOR_VALUES = 1 << 26 };

typedef struct random_state {
    bool on_host;
    size_t n_values; /* in all vectors so far */
    struct mr_random_weight *made;
} random_state;

static mr_status make_matrix(mr_weight *out, mr_source *source, const mr_matrix_request *request)
{
    const random_state *state = source->state;
    const char *name = request->module.text;
    if (request->like) {
        *out = *request->like;
        out->name = mr_arena_copy(source->context.arena, name, strlen(name));
        if (!out->name) return mr_fail_memory(source->err);
    } else {
        MR_TRY(mr_weight_load(out, &source->context, name, request->role, request->rows,
                              request->columns, source->err));
    }
    return state->on_host ? mr_weight_fill_random(out, source->context.arena, source->err) : MR_OK;
}

/* `noise` lies within +-1/4. */
static float value_for(mr_vector_role role, float noise, const mr_source *source)
{
    switch (role) {
    case MR_VECTOR_BIAS: return noise;
    /* Small, so that the router favours no expert much. */
    case MR_VECTOR_ROUTER_BIAS: return noise / 8;
    /* A product of random scalars could drown the embedding, which tells the tokens apart. */
    case MR_VECTOR_LAYER_SCALAR: return 1;
    /* With experts the embedding outweighs the layers, so a tied head would only repeat its token,
     * and with it the choice of experts. Weights of both signs prevent that. */
    case MR_VECTOR_FINAL_NORM: return source->has_experts ? noise : 1 + noise;
    default: return 1 + noise;
    }
}

static mr_status make_vector(float *out, mr_float_type *type, mr_source *source,
                             const mr_vector_request *request)
{
    random_state *state = source->state;
    size_t count = (size_t)request->rows * request->columns;
    *type = source->context.plain_type;
    state->n_values += count;
    if (state->n_values > MAX_VECTOR_VALUES)
        return mr_fail(source->err, MR_ERR_UNSUPPORTED,
                       "config.json calls for more than the limit of %d values in norms and biases",
                       MAX_VECTOR_VALUES);
    uint64_t seed = mr_hash(0, request->name.text, strlen(request->name.text));
    for (size_t i = 0; i < count && !source->context.sizes_only; i++) {
        float unit = (float)(mr_mix(seed + i) >> 40) * 0x1p-24F;
        out[i] = value_for(request->role, (unit - 0.5F) / 2, source);
    }
    return MR_OK;
}

static mr_status make_kv_scales(float *out, mr_source *source, mr_name module, int32_t n_kv_heads)
{
    (void)source, (void)module;
    for (int32_t i = 0; i < 2 * n_kv_heads; i++) out[i] = 1;
    return MR_OK;
}

static bool has_nothing(mr_source *source, mr_name prefix, bool skip)
{
    (void)source, (void)prefix, (void)skip;
    return false;
}

mr_status mr_source_open_random(mr_source *source, bool on_host)
{
    static const mr_source_type TYPE = {make_matrix, make_vector, make_kv_scales,
                                        .has = has_nothing};
    random_state *state = source->state = mr_source_alloc(source, 1, sizeof *state);
    if (!state) return MR_ERR_MEMORY;
    state->on_host = on_host;
    source->type = &TYPE;
    source->context.made = &state->made;
    /* Random layers add much the same to every token, which would send all tokens to the same
     * experts. That sum grows with the root of their number; the embedding stays well above it. */
    if (source->has_experts && !on_host)
        source->embedding_scale = 8 * sqrtf((float)source->width * (float)source->n_layers);
    return MR_OK;
}
