#include "model/overrides.h"

#include "base/error.h"
#include "base/memory.h"

mr_status mr_overrides_parse(json_t **out, const char *text, const char *name, mr_error *err)
{
    *out = NULL;
    if (!text) return MR_OK;
    MR_TRY(mr_json_argument(out, text, name, err));
    if (json_is_object(*out)) return MR_OK;
    json_decref(*out);
    *out = NULL;
    return mr_fail(err, MR_ERR_ARGUMENT, "%s must be a JSON object", name);
}

/* ---- Merging --------------------------------------------------------------------------------- */

static const char *const SPELLINGS[][2] = {
    {"rope_scaling", "rope_parameters"}, {"rope_type", "type"}, {"dtype", "torch_dtype"}};

static bool has_layer_types(const json_t *rope)
{
    return json_object_get(rope, "full_attention") || json_object_get(rope, "sliding_attention");
}

/* Returns true if memory ran out. */
static bool merge(json_t *target, json_t *overrides, bool recursively)
{
    for (size_t i = 0; i < MR_COUNT(SPELLINGS); i++)
        for (int given = 0; given < 2; given++)
            if (json_object_get(overrides, SPELLINGS[i][given]))
                json_object_del(target, SPELLINGS[i][!given]);

    bool failed = false;
    const char *key;
    json_t *value;
    json_object_foreach(overrides, key, value)
    {
        json_t *old = json_object_get(target, key);
        if (json_is_object(old) && json_is_object(value) && (recursively || has_layer_types(old)))
            failed |= merge(old, value, true);
        else
            failed |= json_object_set(target, key, value) != 0;
    }
    return failed;
}

/* ---- RoPE ------------------------------------------------------------------------------------ */

/* Newer files keep these two beside the scaling. At the outer level, where older files have them,
 * they survive an override of the scaling, and do not hide an override of themselves. */
static bool hoist_rope_base(json_t *model)
{
    static const char *const KEYS[] = {"rope_theta", "partial_rotary_factor"};
    json_t *rope = json_object_get(model, "rope_scaling");
    if (!json_object_size(rope)) rope = json_object_get(model, "rope_parameters");
    bool failed = false;
    for (size_t i = 0; i < MR_COUNT(KEYS); i++) {
        json_t *value = mr_json_field(rope, KEYS[i]);
        if (!value) continue;
        failed |= json_object_set(model, KEYS[i], value) != 0;
        json_object_del(rope, KEYS[i]);
    }
    return failed;
}

static mr_status check_rope_spelling(const json_t *model, const json_t *overrides, mr_error *err)
{
    static const char *const KEYS[] = {"rope_scaling", "rope_theta", "rope_local_base_freq"};
    if (!has_layer_types(json_object_get(model, "rope_parameters"))) return MR_OK;
    for (size_t i = 0; i < MR_COUNT(KEYS); i++)
        if (json_object_get(overrides, KEYS[i]))
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "%s cannot be overridden: this config has a RoPE for each type of "
                           "layer, so set rope_parameters.full_attention or .sliding_attention",
                           KEYS[i]);
    return MR_OK;
}

/* ---- The whole ------------------------------------------------------------------------------- */

static mr_status override_text_model(json_t *model, json_t *overrides, bool recursively,
                                     mr_error *err)
{
    MR_TRY(check_rope_spelling(model, overrides, err));
    bool failed = hoist_rope_base(model) || merge(model, overrides, recursively);
    return failed ? mr_fail_memory(err) : MR_OK;
}

mr_status mr_overrides_apply(json_t *config, json_t *overrides, mr_error *err)
{
    if (!json_object_size(overrides)) return MR_OK;
    json_t *inner = json_incref(json_object_get(overrides, "text_config"));
    json_t *model = json_object_get(config, "text_config");
    json_object_del(overrides, "text_config");

    mr_status status = MR_OK;
    if (inner && !json_is_object(inner))
        status = mr_fail(err, MR_ERR_ARGUMENT, "the override of text_config must be an object");
    else if (!json_is_object(model))
        model = config;
    else if (merge(config, overrides, false)) /* some keys, such as dtype, are read there first */
        status = mr_fail_memory(err);
    if (status == MR_OK) status = override_text_model(model, overrides, false, err);
    if (status == MR_OK) status = override_text_model(model, inner, true, err);
    json_decref(inner);
    return status;
}
