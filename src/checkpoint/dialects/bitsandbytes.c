/* bitsandbytes: NF4 and FP4, whose scale blocks run over the flattened matrix, and LLM.int8. */
#include <math.h>

#include "checkpoint/dialects/dialects.h"
#include "checkpoint/dialects/groups.h"
#include "checkpoint/dialects/patterns.h"
#include "checkpoint/dialects/repack.h"
#include "checkpoint/dialects/settings.h"

enum { DEFAULT_BLOCK = 64, BAND = 256 /* rows in a task */ };

static bool is_8bit(const json_t *settings)
{
    return mr_setting_flag(settings, "load_in_8bit",
                           mr_setting_flag(settings, "_load_in_8bit", false));
}

static mr_status check(const json_t *settings, mr_error *err)
{
    MR_TRY(mr_check_types(settings, "load_in_8bit, _load_in_8bit", MR_SETTING_FLAG, err));
    MR_TRY(mr_check_types(settings, "llm_int8_skip_modules", MR_SETTING_NAMES, err));
    return mr_check_choice(settings, "bnb_4bit_quant_type", "nf4, fp4", err);
}

static const char *unsupported_activations(const json_t *settings)
{
    return is_8bit(settings) ? "LLM.int8's outliers" : NULL;
}

static void imply(mr_storage *storage, const mr_module *module)
{
    /* A list replaces the default, which is to leave out the head. */
    bool skipped = mr_json_field(module->settings, "llm_int8_skip_modules")
                       ? mr_module_listed(module, "llm_int8_skip_modules", MR_PATTERN_REGEX)
                       : module->role == MR_ROLE_HEAD;
    if (skipped || module->role == MR_ROLE_EMBEDDING) return;
    if (is_8bit(module->settings))
        *storage = (mr_storage){.code = MR_CODE_INT8, .row_factors = true};
    else
        *storage = (mr_storage){.code = MR_CODE_TABLE4,
                                .group_rows = 1,
                                .group_columns = mr_gcd(module->weight->columns, DEFAULT_BLOCK),
                                .scale_type = MR_F32};
}

static mr_status read_int8(mr_module *module)
{
    mr_weight *weight = module->weight;
    const mr_tensor *tiling = mr_module_take(module, ".weight_format");
    const void *stored;
    if (tiling) MR_TRY(mr_module_view(&stored, module, tiling->bytes));
    if (tiling && tiling->bytes.size && *(const uint8_t *)stored)
        return mr_fail(module->err, MR_ERR_UNSUPPORTED,
                       "tensor %s names a tiled layout; only row-major (0) is supported",
                       tiling->name);
    MR_TRY(mr_module_elements(module, ".weight", "I8", MR_CODE_INT8));

    const mr_tensor *largest;
    MR_TRY(mr_module_matrix(&largest, module, ".SCB", NULL, weight->rows, 1));
    float *factors = mr_arena_alloc(module->context->arena, weight->rows, sizeof *factors);
    if (!factors) return mr_fail_memory(module->err);
    MR_TRY(mr_module_view(&stored, module, largest->bytes));
    mr_widen(factors, stored, mr_tensor_type(largest), weight->rows);
    for (int32_t row = 0; row < weight->rows; row++) factors[row] /= 127;
    weight->row_factors = factors;
    return MR_OK;
}

/* Each block's scale (absmax): stored as f32, or itself quantised ("nested", double
 * quantisation). */
typedef struct block_scales {
    const mr_weight *weight;
    size_t block, nested_block;
    const void *scales;
    mr_span nested_scales;
    float nested_table[256], nested_offset;
    float *grid;
} block_scales;

static float block_scale(const block_scales *blocks, size_t index)
{
    if (!blocks->nested_block) return mr_f32_from_bits(mr_word_at(blocks->scales, index));
    uint8_t code = ((const uint8_t *)blocks->scales)[index];
    uint32_t scale =
        mr_word_at(blocks->nested_scales.data, index >> __builtin_ctzl(blocks->nested_block));
    return blocks->nested_table[code] * mr_f32_from_bits(scale) + blocks->nested_offset;
}

static void dequantize_scale_band(void *context, size_t band, int worker)
{
    (void)worker;
    const block_scales *blocks = context;
    const mr_weight *weight = blocks->weight;
    size_t width = mr_weight_grid_columns(weight), shift = __builtin_ctzl(blocks->block);
    size_t end = MR_MIN((band + 1) * BAND, (size_t)weight->rows) * width;
    for (size_t group = band * BAND * width; group < end; group++)
        blocks->grid[group] = block_scale(blocks, group * weight->group_columns >> shift);
}

static mr_status read_block_size(size_t *size, const json_t *state, const char *key, mr_error *err)
{
    int32_t value = mr_setting_integer(state, key, 0);
    *size = value;
    if (value > 0 && (value & (value - 1)) == 0) return MR_OK;
    return mr_refuse_setting(state, key, "a power of two", err);
}

static mr_status read_state(block_scales *blocks, const json_t *state, mr_error *err)
{
    int32_t rows = 0, columns = 0;
    mr_setting_block(&rows, &columns, state, "shape");
    if (rows != blocks->weight->rows || columns != blocks->weight->columns)
        return mr_fail(err, MR_ERR_FORMAT, "the shape is [%d, %d]; expected [%d, %d]", rows,
                       columns, blocks->weight->rows, blocks->weight->columns);
    MR_TRY(mr_check_choice(state, "quant_type", "nf4, fp4", err));
    MR_TRY(read_block_size(&blocks->block, state, "blocksize", err));

    const json_t *offset = mr_json_field(state, "nested_offset");
    if (!offset && !mr_json_field(state, "nested_blocksize")) return MR_OK;
    blocks->nested_offset = json_number_value(offset);
    if (!json_is_number(offset) || !isfinite(blocks->nested_offset))
        return mr_fail(err, MR_ERR_FORMAT, "nested_offset should be a finite number");
    return read_block_size(&blocks->nested_block, state, "nested_blocksize", err);
}

/* The sizes are in a tensor that holds JSON. */
static mr_status take_state(block_scales *blocks, mr_module *module)
{
    static const char NF4[] = ".weight.quant_state.bitsandbytes__nf4";
    static const char FP4[] = ".weight.quant_state.bitsandbytes__fp4";
    bool nf4 = mr_is_one_of(mr_setting_text(module->settings, "bnb_4bit_quant_type", ""), "nf4");
    const char *const names[] = {nf4 ? NF4 : FP4, nf4 ? FP4 : NF4, NULL};
    const mr_tensor *text;
    MR_TRY(mr_module_require(&text, module, mr_module_choose(module, names)));

    json_t *state;
    const void *stored;
    MR_TRY(mr_module_view(&stored, module, text->bytes));
    MR_TRY(mr_json_parse(&state, stored, text->bytes.size, text->name, 0, module->err));
    mr_status status = read_state(blocks, state, module->err);
    if (status != MR_OK) mr_error_prefix(module->err, "tensor %s", text->name);
    json_decref(state);
    return status;
}

static mr_status take_table(float *table, size_t size, mr_module *module, const char *suffix)
{
    const mr_tensor *tensor;
    MR_TRY(mr_module_matrix(&tensor, module, suffix, NULL, size, 1));
    const void *stored;
    MR_TRY(mr_module_view(&stored, module, tensor->bytes));
    mr_widen(table, stored, mr_tensor_type(tensor), size);
    return MR_OK;
}

static mr_status read_scales(mr_module *module, block_scales *blocks)
{
    mr_weight *weight = module->weight;
    size_t n_blocks = MR_DIVIDE_UP((size_t)weight->rows * weight->columns, blocks->block);
    const mr_tensor *scales, *nested;
    MR_TRY(mr_module_matrix(&scales, module, ".weight.absmax", blocks->nested_block ? "U8" : "F32",
                            n_blocks, 1));
    if (blocks->nested_block) {
        MR_TRY(mr_module_matrix(&nested, module, ".weight.nested_absmax", "F32",
                                MR_DIVIDE_UP(n_blocks, blocks->nested_block), 1));
        blocks->nested_scales = nested->bytes;
        MR_TRY(take_table(blocks->nested_table, 256, module, ".weight.nested_quant_map"));
    }

    /* A scale group of this width lies within one row and within one bitsandbytes block. */
    weight->group_rows = 1;
    weight->group_columns = mr_gcd(weight->columns, blocks->block);
    weight->scale_type = MR_F32;
    weight->scales = scales->bytes;
    bool is_grid = !blocks->nested_block && (size_t)weight->group_columns == blocks->block;
    if (is_grid || module->context->sizes_only) return MR_OK;

    MR_TRY(mr_span_load(&blocks->nested_scales, module->context->arena, NULL, module->err));
    MR_TRY(mr_module_view(&blocks->scales, module, scales->bytes));
    blocks->grid = mr_arena_alloc(module->context->arena, mr_weight_grid_bytes(weight), 1);
    if (!blocks->grid) return mr_fail_memory(module->err);
    weight->scales = (mr_span){.data = blocks->grid, .size = mr_weight_grid_bytes(weight)};
    mr_pool_run(module->context->pool, MR_DIVIDE_UP((size_t)weight->rows, BAND),
                dequantize_scale_band, blocks);
    return MR_OK;
}

static mr_status read_4bit(mr_module *module)
{
    mr_weight *weight = module->weight;
    block_scales blocks = {.weight = weight};
    MR_TRY(take_state(&blocks, module));
    MR_TRY(take_table(weight->table, 16, module, ".weight.quant_map"));

    /* The dtype means nothing: a float container is the same bytes under another label. */
    const mr_tensor *codes;
    size_t expected = MR_DIVIDE_UP((size_t)weight->rows * weight->columns, 2);
    MR_TRY(mr_module_require(&codes, module, ".weight"));
    if (codes->bytes.size != expected)
        return mr_fail(module->err, MR_ERR_FORMAT, "tensor %s has %zu bytes; expected %zu",
                       codes->name, codes->bytes.size, expected);
    weight->code = MR_CODE_TABLE4;
    MR_TRY(read_scales(module, &blocks));
    return mr_repack_high_first(module, codes);
}

static mr_status read_module(mr_module *module)
{
    bool four_bits = mr_module_peek(module, ".weight.absmax") ||
                     !(is_8bit(module->settings) || mr_module_peek(module, ".SCB"));
    return four_bits ? read_4bit(module) : read_int8(module);
}

const mr_dialect_reader mr_bitsandbytes_reader = {
    .name = "bitsandbytes",
    .check = check,
    .imply = imply,
    .read = read_module,
    .unsupported_activations = unsupported_activations,
};
