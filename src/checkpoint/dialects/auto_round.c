/* Intel's AutoRound, whose integer weights lie in GPTQ's tensors or in AWQ's, as "packing_format"
 * says. "block_name_to_quantize" names the layers, and "extra_config" lists the exceptions. */
#include "checkpoint/dialects/dialects.h"
#include "checkpoint/dialects/patterns.h"
#include "checkpoint/dialects/settings.h"

#define GPTQ_V1_PACKINGS "auto_round:auto_gptq, auto_round:gptq, auto"
#define GPTQ_V2_PACKINGS "auto_round, auto_round:gptqmodel"
#define AWQ_PACKINGS "auto_round:auto_awq, auto_round:awq"

/* Where prepare() keeps the entries of "extra_config" whose keys are regular expressions. */
static const char PATTERNS[] = "extra_config patterns";

static bool is_packed_as(const json_t *settings, const char *packings)
{
    return mr_is_one_of(mr_setting_text(settings, "packing_format", "auto"), packings);
}

static int32_t bits_of(const json_t *own, const json_t *all)
{
    return mr_setting_integer(own, "bits", mr_setting_integer(all, "bits", 4));
}

/* ---- The settings ---------------------------------------------------------------------------- */

/* `own` is an entry of "extra_config", or `all` itself. */
static mr_status check_scheme(const json_t *own, const json_t *all, mr_error *err)
{
    /* Rotations need the inputs rotated too, and "super_bits" quantises the scales. */
    static const char *const ABSENT[] = {"rotation_config", "spinquant_config", "hadamard_config",
                                         "super_bits"};
    for (size_t i = 0; i < MR_COUNT(ABSENT); i++)
        if (mr_json_field(own, ABSENT[i])) return mr_refuse_setting(own, ABSENT[i], "null", err);
    MR_TRY(mr_check_choice(own, "act_bits", "16, 32", err));
    MR_TRY(mr_check_types(own, "sym", MR_SETTING_FLAG, err));
    if (bits_of(own, all) >= 16) return mr_check_choice(own, "bits", "4, 8, 16, 32", err);
    MR_TRY(mr_check_choice(own, "data_type", "int, int_sym, int_asym", err));
    MR_TRY(mr_check_choice(own, "bits", is_packed_as(all, AWQ_PACKINGS) ? "4" : "4, 8", err));
    return mr_check_group_size(own, "group_size", err);
}

static mr_status check(const json_t *settings, mr_error *err)
{
    MR_TRY(mr_check_choice(settings, "packing_format",
                           GPTQ_V1_PACKINGS ", " GPTQ_V2_PACKINGS ", " AWQ_PACKINGS, err));
    /* Early releases named the packing in "backend", by words whose meaning has changed since. */
    if (!mr_json_field(settings, "packing_format"))
        MR_TRY(mr_check_choice(settings, "backend", "auto", err));
    if (!json_is_string(mr_json_field(settings, "block_name_to_quantize")))
        MR_TRY(mr_check_types(settings, "block_name_to_quantize", MR_SETTING_NAMES, err));
    MR_TRY(mr_check_types(settings, "modules_to_not_convert", MR_SETTING_NAMES, err));
    MR_TRY(mr_check_types(settings, "extra_config", MR_SETTING_OBJECTS, err));
    MR_TRY(check_scheme(settings, settings, err));
    const char *name;
    json_t *entry;
    json_object_foreach(json_object_get(settings, "extra_config"), name, entry)
    {
        mr_status status = check_scheme(entry, settings, err);
        if (status == MR_OK) continue;
        mr_error_prefix(err, "%.200s", name);
        return status;
    }
    return MR_OK;
}

/* An MoE model may list thousands of modules by name. Those are looked up, so that a module is
 * matched against the few patterns alone. */
static mr_status prepare(json_t *settings, mr_error *err)
{
    json_t *patterns = json_object(), *entry;
    if (json_object_set_new(settings, PATTERNS, patterns)) return mr_fail_memory(err);
    const char *key;
    json_object_foreach(json_object_get(settings, "extra_config"), key, entry)
    {
        if (mr_is_pattern(key) && json_object_size(entry) && json_object_set(patterns, key, entry))
            return mr_fail_memory(err);
    }
    return MR_OK;
}

/* ---- A module -------------------------------------------------------------------------------- */

/* The entry of "extra_config" that names the module, or else the first that matches it. */
static const json_t *find_entry(const mr_module *module)
{
    const json_t *entries = mr_json_field(module->settings, "extra_config");
    const json_t *named = mr_module_entry(module, entries);
    if (named) return named;
    const char *pattern;
    json_t *entry;
    json_object_foreach(json_object_get(module->settings, PATTERNS), pattern, entry)
    {
        if (mr_module_matches(module, pattern, MR_PATTERN_SEARCH)) return entry;
    }
    return mr_module_entry_by_parts(module, entries);
}

static mr_input_major layout_of(const json_t *own, const json_t *all)
{
    return (mr_input_major){
        .bits = bits_of(own, all),
        .group = mr_setting_integer(own, "group_size", mr_setting_integer(all, "group_size", 128)),
        .interleaved = is_packed_as(all, AWQ_PACKINGS),
        .zeros_less_1 = is_packed_as(all, GPTQ_V1_PACKINGS),
        .symmetric = mr_setting_flag(own, "sym", mr_setting_flag(all, "sym", true)),
    };
}

/* Whether the module's name begins with one of `prefixes`, which commas separate. */
static bool has_prefix(const mr_module *module, const char *prefixes)
{
    for (size_t length; *(prefixes += strspn(prefixes, ", ")); prefixes += length) {
        char prefix[MR_MAX_TENSOR_NAME];
        length = strcspn(prefixes, ", ");
        if (length >= sizeof prefix) continue;
        memcpy(prefix, prefixes, length);
        prefix[length] = '\0';
        if (mr_module_matches(module, prefix, MR_PATTERN_PREFIX)) return true;
    }
    return false;
}

static bool is_in_blocks(const mr_module *module)
{
    const json_t *blocks = mr_json_field(module->settings, "block_name_to_quantize");
    if (json_is_string(blocks)) return has_prefix(module, json_string_value(blocks));
    for (size_t i = 0; i < json_array_size(blocks); i++)
        if (has_prefix(module, json_string_value(json_array_get(blocks, i)))) return true;
    return !blocks;
}

static void imply(mr_storage *storage, const mr_module *module)
{
    const json_t *own = find_entry(module);
    mr_input_major layout = layout_of(own, module->settings);
    bool chosen = module->role == MR_ROLE_LAYER ? own || is_in_blocks(module)
                                                : module->role == MR_ROLE_HEAD && own;
    if (!chosen || layout.bits >= 16 ||
        mr_module_listed(module, "modules_to_not_convert", MR_PATTERN_SEARCH))
        return;
    *storage = mr_input_major_storage(module, &layout);
}

static mr_status read_module(mr_module *module)
{
    mr_input_major layout = layout_of(find_entry(module), module->settings);
    if (layout.bits >= 16)
        return mr_fail(module->err, MR_ERR_FORMAT,
                       "tensor %s.weight is missing or quantised, but the config gives it %d bits",
                       module->name, layout.bits);
    MR_TRY(mr_read_input_major(module, &layout));
    if (!mr_input_major_is_mislabelled(module->weight, &layout)) return MR_OK;
    return mr_fail(module->err, MR_ERR_FORMAT,
                   "tensor %s.qzeros holds zero points that are one off for the config's "
                   "packing_format",
                   module->name);
}

const mr_dialect_reader mr_auto_round_reader = {
    .name = "auto-round", .check = check, .prepare = prepare, .imply = imply, .read = read_module};
