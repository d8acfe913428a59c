#include "model/gguf/config_rope.h"

#include <math.h>

#include "base/error.h"
#include "model/families/layers.h"

#define TYPE_KEY "rope.scaling.type"
#define FREQ_FACTORS "rope_freqs.weight"
#define LONG_FACTORS "rope_factors_long.weight"
#define SHORT_FACTORS "rope_factors_short.weight"

static const mr_tensor *find(const mr_gguf_keys *keys, const char *name)
{
    return mr_tensor_find(mr_gguf_tensors(keys->gguf), name);
}

/* Gives null after a fault. */
static json_t *read_factors(mr_gguf_keys *keys, const char *name, int32_t count)
{
    float stored[MR_MAX_HEAD_SIZE / 2];
    const mr_tensor *tensor = find(keys, name);
    if (keys->fault.status != MR_OK) return json_null();
    bool valid = mr_tensor_is_plain(tensor) && mr_tensor_count(tensor) == count &&
                 (size_t)count <= MR_COUNT(stored);
    if (valid && mr_span_read(stored, tensor->bytes, NULL, &keys->fault) != MR_OK)
        return json_null();

    json_t *factors = json_array();
    for (int32_t i = 0; valid && i < count; i++) {
        float factor = mr_float_at(stored, mr_tensor_type(tensor), i);
        valid = factor > 0 && isfinite(factor);
        if (valid) mr_keys_append(keys, factors, json_real(factor));
    }
    if (!valid)
        mr_error_set(&keys->fault, MR_ERR_FORMAT,
                     "RoPE needs a tensor %s of %d positive numbers, one for each rotated pair",
                     name, count);
    return factors;
}

static void copy_number(json_t *scaling, const char *name, mr_gguf_keys *keys, const char *key)
{
    if (mr_keys_get(keys, key))
        mr_keys_set(keys, scaling, name, json_real(mr_keys_number(keys, key, 0)));
}

static void add_yarn(json_t *scaling, mr_gguf_keys *keys, bool truncate)
{
    copy_number(scaling, "beta_fast", keys, "rope.scaling.yarn_beta_fast");
    copy_number(scaling, "beta_slow", keys, "rope.scaling.yarn_beta_slow");
    mr_keys_expect(keys, "rope.scaling.yarn_ext_factor", 1);
    mr_name name = mr_keys_name(keys, "rope.scaling.yarn_truncate");
    truncate = mr_config_flag(mr_keys_fetch(keys, name.text), name.text, truncate);
    mr_keys_set(keys, scaling, "truncate", json_boolean(truncate));
}

/* A file names its scaling in a key, or implies it with a tensor, or with a factor alone. */
static const char *find_type(mr_gguf_keys *keys, double factor)
{
    mr_name name = mr_keys_name(keys, TYPE_KEY);
    const char *type = mr_config_string(mr_keys_fetch(keys, name.text), name.text, "linear");
    bool is_linear = strcmp(type, "linear") == 0, is_long = strcmp(type, "longrope") == 0;
    if (strcmp(type, "none") == 0 || (is_linear && factor == 1))
        type = NULL;
    else if (!is_linear && !is_long && strcmp(type, "yarn") != 0)
        mr_keys_refuse(keys, TYPE_KEY, "it may be none, linear, yarn or longrope");

    bool has_long = find(keys, LONG_FACTORS) || find(keys, SHORT_FACTORS);
    bool has_freq = find(keys, FREQ_FACTORS);
    if ((type && !is_long) + (has_long || is_long) + has_freq > 1 && keys->fault.status == MR_OK)
        mr_error_set(&keys->fault, MR_ERR_UNSUPPORTED,
                     "it scales RoPE by %s and in another way too, which is not supported",
                     has_freq ? FREQ_FACTORS : LONG_FACTORS);
    return has_long ? "longrope" : has_freq ? "freq_factors" : type;
}

void mr_gguf_rope_scaling(json_t *config, mr_gguf_keys *keys, int32_t width, bool truncate)
{
    double factor =
        mr_keys_number(keys, "rope.scaling.factor", mr_keys_number(keys, "rope.scale_linear", 0));
    if (factor == 0) factor = 1;
    int32_t original = mr_keys_size(keys, "rope.scaling.original_context_length", 0, 0);
    const char *type = find_type(keys, factor), *gain_key = "rope.scaling.attn_factor";
    if (!type || strcmp(type, "longrope") != 0) mr_keys_expect(keys, gain_key, 1);
    if (!type) return;

    json_t *scaling = json_object();
    mr_keys_set(keys, scaling, "rope_type", json_string(type));
    if (original)
        mr_keys_set(keys, scaling, "original_max_position_embeddings", json_integer(original));
    if (strcmp(type, "freq_factors") == 0) {
        mr_keys_set(keys, scaling, "freq_factors", read_factors(keys, FREQ_FACTORS, width / 2));
    } else if (strcmp(type, "longrope") == 0) {
        mr_keys_set(keys, scaling, "short_factor", read_factors(keys, SHORT_FACTORS, width / 2));
        mr_keys_set(keys, scaling, "long_factor", read_factors(keys, LONG_FACTORS, width / 2));
        copy_number(scaling, "attention_factor", keys, gain_key);
        if (factor != 1) mr_keys_set(keys, scaling, "factor", json_real(factor));
    } else {
        mr_keys_set(keys, scaling, "factor", json_real(factor));
        if (strcmp(type, "yarn") == 0) add_yarn(scaling, keys, truncate);
    }
    mr_keys_set(keys, config, "rope_scaling", scaling);
}
