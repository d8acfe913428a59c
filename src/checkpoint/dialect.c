#include "checkpoint/dialect.h"

#include <math.h>
#include <strings.h>

#include "checkpoint/dialects/dialects.h"
#include "checkpoint/dialects/settings.h"

struct mr_dialect {
    const mr_dialect_reader *reader;
    json_t *settings; /* NULL if nothing is quantised */
};

static const mr_dialect_reader PLAIN_READER = {.name = "none", .read = mr_read_bare_fp8};

static const mr_dialect_reader *const READERS[] = {
    &mr_auto_round_reader, &mr_awq_reader,   &mr_bitsandbytes_reader, &mr_compressed_tensors_reader,
    &mr_fbgemm_reader,     &mr_fp8_reader,   &mr_gptq_reader,         &mr_mlx_reader,
    &mr_modelopt_reader,   &mr_mxfp4_reader,
};

#define METHODS                                                                                    \
    "auto-round, awq, bitsandbytes, compressed-tensors, fbgemm_fp8, fp8, gptq, mlx, modelopt, "    \
    "mxfp4"

/* Finds the settings, and the method that their place implies if they name none. */
static mr_status find_settings(json_t **out, const char **method, const json_t *config,
                               const char *folder, mr_error *err)
{
    const struct {
        const json_t *settings;
        const char *method;
    } places[] = {
        {mr_json_field(config, "quantization_config"), NULL},
        {mr_json_field(mr_json_field(config, "text_config"), "quantization_config"), NULL},
        {mr_json_field(config, "compression_config"), "compressed-tensors"},
        {mr_json_field(config, "quantization"), "mlx"},
    };
    static const struct {
        const char *name, *method;
    } SIDE_FILES[] = {{"hf_quant_config.json", "modelopt"},
                      {"quantize_config.json", "gptq"},
                      {"quant_config.json", "awq"}};

    *out = NULL;
    const char *keys = "quantization_config, compression_config, quantization";
    MR_TRY(mr_check_types(config, keys, MR_SETTING_OBJECT, err));
    MR_TRY(mr_check_types(mr_json_field(config, "text_config"), "quantization_config",
                          MR_SETTING_OBJECT, err));
    for (size_t i = 0; i < MR_COUNT(places); i++) {
        const json_t *settings = places[i].settings;
        if (!json_object_size(settings)) continue;
        *method = places[i].method;
        *out = json_deep_copy(settings);
        return *out ? MR_OK : mr_fail_memory(err);
    }
    for (size_t i = 0; folder && !*out && i < MR_COUNT(SIDE_FILES); i++) {
        MR_TRY(mr_json_load_optional(out, folder, SIDE_FILES[i].name, err));
        *method = SIDE_FILES[i].method;
    }
    return MR_OK;
}

/* Some writers name no method, but their keys give them away. */
static const char *method_of(const json_t *settings, const char *implied)
{
    const char *method =
        mr_setting_text(settings, "quant_method", mr_setting_text(settings, "method", implied));
    if (method) return strncasecmp(method, "modelopt", 8) == 0 ? "modelopt" : method;
    if (mr_json_field(settings, "load_in_4bit") || mr_json_field(settings, "load_in_8bit"))
        return "bitsandbytes";
    if (mr_json_field(settings, "quant_algo") || mr_json_field(settings, "quantization"))
        return "modelopt";
    if (mr_json_field(settings, "desc_act")) return "gptq";
    return mr_json_field(settings, "bits") && mr_json_field(settings, "group_size") ? "mlx" : "";
}

static mr_status choose_reader(mr_dialect *dialect, const char *implied, mr_error *err)
{
    MR_TRY(mr_check_types(dialect->settings, "quant_method, method", MR_SETTING_TEXT, err));
    const char *method = method_of(dialect->settings, implied);
    const mr_dialect_reader *reader = NULL;
    for (size_t i = 0; i < MR_COUNT(READERS); i++)
        if (mr_is_one_of(method, READERS[i]->name)) reader = READERS[i];
    if (!reader)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "quant_method \"%.200s\" is not supported (supported: " METHODS ")", method);

    /* ModelOpt's own file wraps its settings. */
    json_t *inner = json_object_get(dialect->settings, "quantization");
    if (reader == &mr_modelopt_reader && json_is_object(inner)) {
        json_incref(inner);
        json_decref(dialect->settings);
        dialect->settings = inner;
    }
    dialect->reader = reader;
    mr_status status = reader->check ? reader->check(dialect->settings, err) : MR_OK;
    if (status == MR_OK && reader->prepare) status = reader->prepare(dialect->settings, err);
    if (status != MR_OK) mr_error_prefix(err, "%s quantisation", reader->name);
    return status;
}

mr_status mr_dialect_open(mr_dialect **out, const json_t *config, const char *folder, mr_error *err)
{
    *out = NULL;
    mr_dialect *dialect = mr_alloc(1, sizeof *dialect);
    if (!dialect) return mr_fail_memory(err);
    dialect->reader = &PLAIN_READER;

    const char *implied = NULL;
    mr_status status = find_settings(&dialect->settings, &implied, config, folder, err);
    if (status == MR_OK && dialect->settings) status = choose_reader(dialect, implied, err);
    if (status == MR_OK)
        *out = dialect;
    else
        mr_dialect_free(dialect);
    return status;
}

void mr_dialect_free(mr_dialect *dialect)
{
    if (!dialect) return;
    json_decref(dialect->settings);
    mr_free(dialect);
}

const char *mr_dialect_name(const mr_dialect *dialect)
{
    return dialect->reader->name;
}

bool mr_dialect_quantizes(const mr_dialect *dialect)
{
    return dialect->settings != NULL;
}

const json_t *mr_dialect_settings(const mr_dialect *dialect)
{
    return dialect->settings;
}

mr_status mr_dialect_check_activations(const mr_dialect *dialect, mr_activations activations,
                                       mr_error *err)
{
    const mr_dialect_reader *reader = dialect->reader;
    if (activations != MR_ACTIVATIONS_CHECKPOINT || !reader->unsupported_activations) return MR_OK;
    const char *scheme = reader->unsupported_activations(dialect->settings);
    if (!scheme) return MR_OK;
    return mr_fail(err, MR_ERR_UNSUPPORTED,
                   "--activations checkpoint is not supported for %s of this %s checkpoint; leave "
                   "it at auto, which keeps those activations in 16 bits",
                   scheme, reader->name);
}

static mr_code plain_code(mr_float_type type)
{
    return type == MR_F32 ? MR_CODE_F32 : type == MR_BF16 ? MR_CODE_BF16 : MR_CODE_F16;
}

static mr_status read_module(mr_module *module, const mr_dialect_reader *reader)
{
    /* bitsandbytes can keep 4-bit codes in a tensor labelled as floats. */
    const mr_tensor *tensor = mr_module_peek(module, ".weight");
    bool disguised =
        reader == &mr_bitsandbytes_reader &&
        (mr_module_peek(module, ".weight.absmax") || mr_module_peek(module, ".weight.quant_map"));
    if (mr_tensor_is_plain(tensor) && !disguised) {
        for (const char *const *suffix = reader->unused; suffix && *suffix; suffix++)
            mr_module_take(module, *suffix);
        return mr_module_elements(module, ".weight", NULL, plain_code(mr_tensor_type(tensor)));
    }

    /* If there is nothing at all, name the tensor that the config leads one to expect. */
    mr_storage expected = {.code = MR_CODE_F32};
    if (!tensor && reader->imply) reader->imply(&expected, module);
    if (!tensor && !mr_code_is_quantized(expected.code) && mr_module_is_empty(module))
        return mr_module_require(&tensor, module, ".weight");
    MR_TRY(reader->read(module));
    return mr_module_simplify(module);
}

static mr_status read_or_make(mr_module *module, const mr_dialect_reader *reader)
{
    if (module->context->tensors) {
        MR_TRY(read_module(module, reader));
        return mr_module_check_leftovers(module);
    }
    mr_storage storage = {.code = plain_code(module->context->plain_type)};
    if (reader->imply) reader->imply(&storage, module);
    return mr_weight_randomize(module->weight, &storage, module->context, module->err);
}

mr_status mr_weight_load(mr_weight *weight, const mr_load_context *context, const char *module,
                         mr_weight_role role, int32_t rows, int32_t columns, mr_error *err)
{
    *weight = (mr_weight){.rows = rows, .columns = columns};
    weight->name = mr_arena_copy(context->arena, module, strlen(module));
    if (!weight->name) return mr_fail_memory(err);
    mr_error fault = {0};
    mr_module reading = {.name = module,
                         .role = role,
                         .dialect = mr_dialect_name(context->dialect),
                         .settings = context->dialect->settings,
                         .context = context,
                         .weight = weight,
                         .err = err,
                         .pattern_fault = &fault};
    mr_status status = read_or_make(&reading, context->dialect->reader);
    return fault.status == MR_OK ? status : mr_fail_again(err, &fault);
}

/* Reads one scale for all heads, or one for each. */
static mr_status read_kv_scales(float *scales, int32_t n_heads, mr_module *module,
                                const char *suffix)
{
    const mr_tensor *tensor;
    MR_TRY(mr_module_require(&tensor, module, suffix));
    bool shared = mr_tensor_count(tensor) == 1;
    MR_TRY(mr_module_matrix(&tensor, module, suffix, NULL, shared ? 1 : n_heads, 1));
    const void *stored;
    MR_TRY(mr_module_view(&stored, module, tensor->bytes));
    for (int32_t head = 0; head < n_heads; head++) {
        scales[head] = mr_float_at(stored, mr_tensor_type(tensor), shared ? 0 : head);
        if (!isfinite(scales[head]) || scales[head] <= 0)
            return mr_fail(module->err, MR_ERR_FORMAT,
                           "tensor %s holds %g, which cannot be a scale", tensor->name,
                           scales[head]);
    }
    return MR_OK;
}

mr_status mr_kv_scales_load(float *key_scales, float *value_scales, int32_t n_kv_heads,
                            const mr_load_context *context, const char *module, mr_error *err)
{
    static const char *const NAMES[][2] = {
        {".k_scale", ".v_scale"},                         /* compressed-tensors */
        {".k_proj.k_scale", ".v_proj.v_scale"},           /* ModelOpt */
        {".qkv_proj.k_scale", ".qkv_proj.v_scale"},       /* the same, where they are fused */
        {".k_proj.output_scale", ".v_proj.output_scale"}, /* older files */
        {".kv_scale", ".kv_scale"},
    };
    mr_module attention = {.name = module, .context = context, .err = err};
    for (size_t i = 0; context->tensors && i < MR_COUNT(NAMES); i++) {
        if (!mr_module_peek(&attention, NAMES[i][0]) && !mr_module_peek(&attention, NAMES[i][1]))
            continue;
        MR_TRY(read_kv_scales(key_scales, n_kv_heads, &attention, NAMES[i][0]));
        return read_kv_scales(value_scales, n_kv_heads, &attention, NAMES[i][1]);
    }
    for (int32_t head = 0; head < n_kv_heads; head++) key_scales[head] = value_scales[head] = 1;
    return MR_OK;
}
