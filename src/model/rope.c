/* A frequency that is one unit in the last place off turns position 100,000 by 0.01 radians, so the
 * arithmetic here is f32 wherever transformers' is, step for step. In particular PyTorch computes
 * number / tensor as a reciprocal and a product. */
#include "model/rope.h"

#include <math.h>

#include "base/error.h"

typedef struct rope_work {
    mr_config settings;
    double theta;
    int32_t original_context; /* before the scaling */
    int32_t context;
    int32_t width;
    float *frequencies; /* [width / 2], unscaled at first */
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

/* Slows the pairs that turn few times in the original context, and blends towards the others. */
static void scale_llama3(rope_work *work)
{
    float factor = (float)mr_config_positive(work->settings, "factor", MR_REQUIRED);
    double low = mr_config_positive(work->settings, "low_freq_factor", MR_REQUIRED);
    double high = mr_config_positive(work->settings, "high_freq_factor", MR_REQUIRED);
    if (high < low) mr_config_reject(work->settings, "high_freq_factor", "above low_freq_factor");

    for (int32_t j = 0; j < work->width / 2; j++) {
        float f = work->frequencies[j];
        float wavelength = 1 / f * (float)(2 * M_PI);
        float turns = 1 / wavelength * (float)work->original_context;
        float kept = clamp_to_unit((turns - (float)low) / (float)(high - low));
        work->frequencies[j] = (1 - kept) * f / factor + kept * f;
    }
}

/* The pair, as a real number, that makes `turns` turns in the original context. */
static double pair_turning(const rope_work *work, double turns)
{
    return work->width * log(work->original_context / (turns * 2 * M_PI)) / (2 * log(work->theta));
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
    double first = pair_turning(work, mr_config_positive(settings, "beta_fast", 32));
    double last = pair_turning(work, mr_config_positive(settings, "beta_slow", 1));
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
    work->context = (int32_t)fmax(work->context, fmin(factor * work->original_context, 1 << 30));
}

static const struct rope_kind {
    const char *name;
    void (*scale)(rope_work *work); /* or NULL */
} kinds[] = {
    {"default", NULL},
    {"linear", scale_linear},
    {"llama3", scale_llama3},
    {"yarn", scale_yarn},
};

static const struct rope_kind *find_kind(mr_config settings)
{
    const char *key = mr_config_get(settings, "rope_type") ? "rope_type" : "type";
    const char *name = mr_config_string(settings, key, "default");
    for (size_t i = 0; i < MR_COUNT(kinds); i++)
        if (strcmp(name, kinds[i].name) == 0) return &kinds[i];
    mr_config_refuse(settings, key, "RoPE may be default, linear, llama3 or yarn");
    return &kinds[0];
}

/* Most settings may stand in two places. This gives the one that counts. */
static mr_config holder(mr_config preferred, mr_config other, const char *key)
{
    return mr_config_get(preferred, key) ? preferred : other;
}

static mr_config find_settings(mr_config config)
{
    bool old = json_object_size(mr_config_section(config, "rope_scaling").values) > 0;
    const char *key = old ? "rope_scaling" : "rope_parameters";
    mr_config settings = mr_config_section(config, key);
    if (mr_config_get(settings, "full_attention") || mr_config_get(settings, "sliding_attention"))
        mr_config_refuse(config, key, "this family has one RoPE for all layers");

    key = "partial_rotary_factor";
    if (mr_config_positive(holder(settings, config, key), key, 1) != 1)
        mr_config_refuse(holder(settings, config, key), key, "this family turns whole heads");
    return settings;
}

void mr_rope_read(mr_rope *rope, mr_architecture *architecture, mr_config config, int32_t head_size,
                  mr_arena *arena)
{
    const char *theta = "rope_theta", *original = "original_max_position_embeddings";
    mr_config settings = find_settings(config);
    rope_work work = {
        .settings = settings,
        .theta = mr_config_positive(holder(settings, config, theta), theta, 10000),
        .original_context = mr_config_integer(holder(config, settings, original), original,
                                              architecture->max_context, 1, INT32_MAX),
        .context = architecture->max_context,
        .width = head_size,
        .frequencies = mr_arena_alloc(arena, head_size / 2, sizeof(float)),
        .gain = 1,
    };
    if (!work.frequencies) {
        (void)mr_fail_memory(config.fault);
        return;
    }
    for (int32_t j = 0; j < work.width / 2; j++) work.frequencies[j] = 1 / period(&work, j);
    const struct rope_kind *kind = find_kind(settings);
    if (kind->scale) kind->scale(&work);

    *rope = (mr_rope){work.width, work.frequencies, work.gain};
    architecture->rope_kind = kind->name;
    architecture->max_context = work.context;
}
