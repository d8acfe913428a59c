/* The source of random weights, for benchmarks and for sizing a model from its config. Each
 * weight's values come from its name.
 *
 * Naive random weights send all tokens to the same few experts, which flatters a MoE benchmark. So
 * some roles get special values, and routing is even unless the config asks for a skew. */
#include "checkpoint/random.h"

#include <math.h>

#include "base/json.h"
#include "checkpoint/experts.h"
#include "checkpoint/sources/router_skew.h"

/* With no file to bear them out, a few digits in a config could ask for any amount of memory. */
enum { MAX_VECTOR_VALUES = 1 << 26 };

typedef struct random_state {
    bool on_host;
    double skew;     /* the busiest expert's load over the mean; 1 is even routing */
    size_t n_values; /* in all vectors so far */
    struct mr_random_weight *made;
} random_state;

static mr_status skew_router(mr_weight *router, mr_source *source, double skew)
{
    MR_TRY(mr_router_check_skew(skew, router->rows, source->top_k, source->err));
    if (mr_code_is_quantized(router->code))
        return mr_fail(source->err, MR_ERR_UNSUPPORTED,
                       "config.json: " MR_ROUTER_SKEW_KEY " needs a router that is not quantised, "
                       "and %s is",
                       router->name);
    if (source->context.sizes_only) return MR_OK;
    float *gains = mr_source_alloc(source, router->rows, sizeof *gains);
    if (!gains) return MR_ERR_MEMORY;
    mr_router_gains(gains, skew, router->rows, source->top_k,
                    mr_hash(1, router->name, strlen(router->name)));
    return mr_weight_fill_random(router, gains, source->context.arena, source->err);
}

static mr_status make_matrix(mr_weight *out, mr_source *source, const mr_matrix_request *request)
{
    const random_state *state = source->state;
    const char *name = request->module.text;
    if (request->like) {
        *out = *request->like;
        out->name = mr_arena_copy(source->context.arena, name, strlen(name));
        if (!out->name) return mr_fail_memory(source->err);
    } else {
        /* The dialect's settings name modules as the checkpoint would. */
        mr_name stored = mr_respell(source, request->module);
        MR_TRY(mr_weight_load(out, &source->context, stored.text, request->role, request->rows,
                              request->columns, source->err));
    }
    /* A router of one row is the shared expert's gate. */
    if (state->skew > 1 && request->role == MR_ROLE_ROUTER && request->rows > 1)
        return skew_router(out, source, state->skew);
    if (!state->on_host) return MR_OK;
    return mr_weight_fill_random(out, NULL, source->context.arena, source->err);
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
    case MR_VECTOR_FINAL_NORM: return source->top_k ? noise : 1 + noise;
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
    /* A choice bias evens out a trained router's loads. A random router's are even without. */
    float spread = mr_ends_with(request->name.text, MR_CHOICE_BIAS) ? 0 : 0.5F;
    uint64_t seed = mr_hash(0, request->name.text, strlen(request->name.text));
    for (size_t i = 0; i < count && !source->context.sizes_only; i++) {
        float unit = (float)(mr_mix(seed + i) >> 40) * 0x1p-24F;
        out[i] = value_for(request->role, (unit - 0.5F) * spread, source);
    }
    return MR_OK;
}

static mr_status make_kv_scales(float *out, mr_source *source, mr_name module, int32_t n_kv_heads)
{
    (void)source, (void)module;
    for (int32_t i = 0; i < 2 * n_kv_heads; i++) out[i] = 1;
    return MR_OK;
}

/* The multiples of a prime that exceeds any vocabulary are distinct, and spread over all of it. */
static mr_status make_token_list(int32_t *out, mr_source *source,
                                 const mr_token_list_request *request)
{
    (void)source;
    for (int32_t i = 0; i < request->count; i++)
        out[i] = (int32_t)(i * INT64_C(2654435761) % request->vocabulary);
    return MR_OK;
}

static bool has_nothing(mr_source *source, mr_name prefix, bool skip)
{
    (void)source, (void)prefix, (void)skip;
    return false;
}

mr_status mr_source_open_random(mr_source *source, const json_t *config, bool on_host)
{
    static const mr_source_type TYPE = {make_matrix, make_vector, make_kv_scales, make_token_list,
                                        .has = has_nothing};
    random_state *state = source->state = mr_source_alloc(source, 1, sizeof *state);
    if (!state) return MR_ERR_MEMORY;
    state->on_host = on_host;
    const json_t *skew = mr_json_field(config, MR_ROUTER_SKEW_KEY);
    state->skew = skew ? json_number_value(skew) : 1;
    if (state->skew < 1)
        return mr_fail(source->err, MR_ERR_FORMAT,
                       "config.json: " MR_ROUTER_SKEW_KEY " must be a number of at least 1");
    source->type = &TYPE;
    source->context.made = &state->made;
    /* Random layers add much the same to every token, which would send all tokens to the same
     * experts. That sum grows with the root of their number; the embedding stays well above it. */
    if (source->top_k && !on_host)
        source->embedding_scale = 8 * sqrtf((float)source->width * (float)source->n_layers);
    return MR_OK;
}
