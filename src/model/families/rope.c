/* RoPE's frequencies, with each kind of scaling: linear, Llama 3, YaRN, LongRoPE and so on.
 *
 * A frequency that is one unit in the last place off rotates position 100,000 by 0.01 radians, so
 * the arithmetic here is f32 wherever transformers' is, step for step. In particular PyTorch
 * computes number / tensor as a reciprocal and a product. */
#include "model/families/rope.h"

#include <math.h>

#include "base/error.h"

typedef struct rope_work {
    mr_config settings;
    double theta;
    int32_t original_context; /* before the scaling */
    int32_t context;
    int32_t width;
    double share;       /* partial_rotary_factor, at most 1 */
    float *frequencies; /* [width / 2], unscaled at first; then room for as many again */
    bool has_long;      /* that room holds the frequencies for more than the original context */
    float gain;
} rope_work;

/* Positions per radian, before any scaling. */
static float period(const rope_work *work, int32_t pair)
{
    float exponent = (float)(2 * pair) / (float)work->width;
    return (float)pow((double)(float)work->theta, (double)exponent);
}

static float clamp_to_unit(float value)
{
    return fminf(fmaxf(value, 0), 1);
}

static void scale_linear(rope_work *work)
{
    float factor = (float)mr_config_positive(work->settings, "factor", MR_REQUIRED);
    for (int32_t j = 0; j < work->width / 2; j++) work->frequencies[j] /= factor;
}

/* Llama 3's scaling: slows the pairs that rotate few times in the original context, and blends
 * towards the others. */
static void scale_llama3(rope_work *work)
{
    float factor = (float)mr_config_positive(work->settings, "factor", MR_REQUIRED);
    double low = mr_config_positive(work->settings, "low_freq_factor", MR_REQUIRED);
    double high = mr_config_positive(work->settings, "high_freq_factor", MR_REQUIRED);
    if (high < low) mr_config_reject(work->settings, "high_freq_factor", "above low_freq_factor");

    for (int32_t j = 0; j < work->width / 2; j++) {
        float f = work->frequencies[j];
        float wavelength = 1 / f * (float)(2 * M_PI);
        float rotations = 1 / wavelength * (float)work->original_context;
        float kept = clamp_to_unit((rotations - (float)low) / (float)(high - low));
        work->frequencies[j] = (1 - kept) * f / factor + kept * f;
    }
}

/* The pair, as a real number, that rotates so many times in the original context. */
static double pair_with_rotations(const rope_work *work, double rotations)
{
    return work->width * log(work->original_context / (rotations * 2 * M_PI)) /
           (2 * log(work->theta));
}

static double yarn_magnitude(double factor, double weight)
{
    return factor <= 1 ? 1 : 0.1 * weight * log(factor) + 1;
}

static float yarn_gain(mr_config settings, double factor)
{
    double above = mr_config_number(settings, "mscale", 0);
    double below = mr_config_number(settings, "mscale_all_dim", 0);
    double implied = above != 0 && below != 0
                         ? yarn_magnitude(factor, above) / yarn_magnitude(factor, below)
                         : yarn_magnitude(factor, 1);
    return (float)mr_config_positive(settings, "attention_factor", implied);
}

static void scale_yarn(rope_work *work)
{
    mr_config settings = work->settings;
    double factor =
        mr_config_positive(settings, "factor", (double)work->context / work->original_context);
    double first = pair_with_rotations(work, mr_config_positive(settings, "beta_fast", 32));
    double last = pair_with_rotations(work, mr_config_positive(settings, "beta_slow", 1));
    bool truncate = mr_config_flag(settings, "truncate", true);
    first = fmax(truncate ? floor(first) : first, 0);
    last = fmin(truncate ? ceil(last) : last, work->width - 1);
    if (first == last) last += 0.001;

    for (int32_t j = 0; j < work->width / 2; j++) {
        float kept = 1 - clamp_to_unit(((float)j - (float)first) / (float)(last - first));
        float slowed = 1 / ((float)factor * period(work, j));
        work->frequencies[j] = slowed * (1 - kept) + work->frequencies[j] * kept;
    }
    work->gain = yarn_gain(settings, factor);
    /* Qwen's instructions add yarn to a config and leave max_position_embeddings as it was. */
    work->context =
        (int32_t)fmax(work->context, fmin(factor * work->original_context, MR_MAX_CONTEXT));
}

static void divide_by_list(float *frequencies, const rope_work *work, const char *key)
{
    const json_t *factors = mr_config_get(work->settings, key);
    bool valid = json_array_size(factors) == (size_t)work->width / 2;
    for (int32_t j = 0; valid && j < work->width / 2; j++) {
        float factor = (float)json_number_value(json_array_get(factors, j));
        valid = factor > 0 && isfinite(factor);
        frequencies[j] = 1 / (factor * period(work, j));
    }
    if (!valid) mr_config_reject(work->settings, key, "a positive number for each rotated pair");
}

/* GGUF's form of Llama 3's scaling and of the proportional one: a divisor for each pair. */
static void scale_by_factors(rope_work *work)
{
    divide_by_list(work->frequencies, work, "freq_factors");
}

static void scale_longrope(rope_work *work)
{
    divide_by_list(work->frequencies, work, "short_factor");
    divide_by_list(work->frequencies + work->width / 2, work, "long_factor");
    work->has_long = true;
    double original = work->original_context;
    double factor = mr_config_positive(work->settings, "factor", work->context / original);
    double implied = factor <= 1 ? 1 : sqrt(1 + log(factor) / log(original));
    work->gain = (float)mr_config_positive(work->settings, "attention_factor", implied);
}

/* The whole head is paired as usual, but the slower pairs are not rotated. */
static void scale_proportional(rope_work *work)
{
    float factor = (float)mr_config_positive(work->settings, "factor", 1);
    int32_t turning = (int32_t)(work->share * work->width / 2);
    for (int32_t j = 0; j < work->width / 2; j++)
        work->frequencies[j] = j < turning ? work->frequencies[j] / factor : 0;
}

static const struct rope_kind {
    const char *name;
    void (*scale)(rope_work *work); /* or NULL */
} KINDS[] = {
    {"default", NULL},
    {"linear", scale_linear},
    {"llama3", scale_llama3},
    {"yarn", scale_yarn},
    {"longrope", scale_longrope},
    {"proportional", scale_proportional},
    {"freq_factors", scale_by_factors},
};

static const struct rope_kind *find_kind(mr_config settings, const mr_rope_rules *rules)
{
    const char *key = mr_config_get(settings, "rope_type") ? "rope_type" : "type";
    const char *name = mr_config_string(settings, key, "default");
    if (rules->yarn_means_longrope && (strcmp(name, "yarn") == 0 || strcmp(name, "su") == 0))
        name = "longrope";
    if (strcmp(name, "mrope") == 0) name = "default"; /* text has one position on all three axes */
    for (size_t i = 0; i < MR_COUNT(KINDS); i++)
        if (strcmp(name, KINDS[i].name) == 0) return &KINDS[i];
    mr_config_refuse(settings, key,
                     "RoPE may be default, linear, llama3, yarn, longrope or proportional");
    return &KINDS[0];
}

/* Most settings may stand in two places. This gives the one that counts. */
static mr_config holder(mr_config preferred, mr_config other, const char *key)
{
    return mr_config_get(preferred, key) ? preferred : other;
}

static mr_config shared_settings(mr_config config)
{
    bool old = json_object_size(mr_config_section(config, "rope_scaling").values) > 0;
    const char *key = old ? "rope_scaling" : "rope_parameters";
    mr_config settings = mr_config_section(config, key);
    if (mr_config_get(settings, "full_attention") || mr_config_get(settings, "sliding_attention"))
        mr_config_refuse(config, key, "this family has one RoPE for all layers");
    return settings;
}

/* The new spelling has a section for each type of layer. In the old one, rope_scaling is for the
 * full layers alone. */
static void find_settings(rope_work *work, mr_config config, const mr_rope_request *request)
{
    const char *key = "rope_theta";
    double theta;
    if (request->family->rope.by_layer_type) {
        mr_config all = mr_config_section(config, "rope_parameters");
        if (mr_config_get(all, "rope_type") || mr_config_get(all, key))
            mr_config_reject(config, "rope_parameters", "keyed by the type of layer");
        mr_config own =
            mr_config_section(all, request->windowed ? "sliding_attention" : "full_attention");
        mr_config old = mr_config_section(config, "rope_scaling");
        work->settings = !request->windowed && json_object_size(old.values) ? old : own;
        theta = mr_config_positive(config, request->windowed ? "rope_local_base_freq" : key, 10000);
        theta = mr_config_positive(own, key, theta);
    } else {
        work->settings = shared_settings(config);
        theta = mr_config_positive(config, key, 10000);
    }
    work->theta = mr_config_positive(work->settings, key, theta);
}

static void read_width(rope_work *work, mr_config config, bool may_be_partial, bool proportional)
{
    const char *key = "partial_rotary_factor";
    mr_config place = holder(work->settings, config, key);
    double share = mr_config_positive(place, key, 1);
    work->share = fmin(share, 1);
    if (share == 1 || (proportional && share < 1)) return;

    int32_t width = (int32_t)(work->width * work->share);
    if (!may_be_partial && !proportional)
        mr_config_refuse(place, key, "this family rotates whole heads");
    else if (share > 1 || width < 2 || width % 2 != 0)
        mr_config_reject(place, key, "a share of the head that comes to an even size");
    else
        work->width = width;
}

/* Some configs repeat qk_rope_head_dim as a share of the whole head. */
static void check_latent_share(rope_work *work, mr_config config, int32_t head_size)
{
    const char *key = "partial_rotary_factor";
    mr_config place = holder(work->settings, config, key);
    double share = mr_config_positive(place, key, 1);
    work->share = 1;
    if (share != 1 && fabs(share * head_size - work->width) > 0.5)
        mr_config_refuse(place, key, "qk_rope_head_dim says how much of a head is rotated");
}

void mr_rope_read(mr_attention_shape *shape, mr_architecture *architecture, mr_config config,
                  const mr_rope_request *request, mr_arena *arena)
{
    const mr_rope_rules *rules = &request->family->rope;
    rope_work work = {
        .context = request->context,
        .width = request->size,
        .frequencies = mr_arena_alloc(arena, request->size, sizeof(float)),
        .gain = 1,
    };
    if (!work.frequencies) {
        (void)mr_fail_memory(config.fault);
        return;
    }
    find_settings(&work, config, request);
    const char *key = "original_max_position_embeddings";
    work.original_context =
        mr_config_integer(holder(config, work.settings, key), key, work.context, 1, INT32_MAX);
    const struct rope_kind *kind = find_kind(work.settings, rules);
    if (request->family->attention.latent)
        check_latent_share(&work, config, shape->head_size);
    else
        read_width(&work, config, rules->partial, kind->scale == scale_proportional);
    for (int32_t j = 0; j < work.width / 2; j++) work.frequencies[j] = 1 / period(&work, j);
    if (kind->scale) kind->scale(&work);

    shape->rope = (mr_rope){work.width, work.frequencies, work.gain,
                            mr_is_present(rules->neighbours, config, "rope_interleave")};
    if (work.has_long) {
        shape->long_frequencies = work.frequencies + work.width / 2;
        architecture->short_context = work.original_context;
    }
    if (kind->scale || !architecture->rope_kind) architecture->rope_kind = kind->name;
    architecture->max_context = MR_MAX(architecture->max_context, work.context);
}

float mr_rope_score_factor(mr_config config)
{
    mr_config settings = shared_settings(config);
    double weight = mr_config_number(settings, "mscale_all_dim", 0);
    if (weight == 0 || !find_kind(settings, &(mr_rope_rules){0})->scale) return 1;
    double magnitude = yarn_magnitude(mr_config_positive(settings, "factor", MR_REQUIRED), weight);
    return (float)(magnitude * magnitude);
}

mr_query_scaling mr_rope_query_scaling(mr_config config)
{
    mr_config settings = shared_settings(config);
    const char *key = "original_max_position_embeddings";
    float strength = (float)mr_config_number(settings, "llama_4_scaling_beta", 0);
    if (strength == 0) return (mr_query_scaling){0};
    return (mr_query_scaling){
        strength,
        .period = mr_config_integer(holder(config, settings, key), key, MR_REQUIRED, 1, INT32_MAX)};
}
