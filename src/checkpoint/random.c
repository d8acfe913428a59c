#include "checkpoint/random.h"

#include <math.h>

#include "base/error.h"

/* Scale groups that get random values; longer arrays repeat them. Prime, so rows differ. */
enum { PERIOD = 4093 };

/* A plausible largest activation, to which static input scales are calibrated. */
#define LARGEST_INPUT 16.0f

typedef struct mr_random_weight {
    struct mr_random_weight *next;
    mr_weight weight;
} mr_random_weight;

/* The root mean square of uniformly random elements, about their middle. */
static float spread_of(mr_code code)
{
    switch (code) {
    case MR_CODE_INT8:
    case MR_CODE_UINT8: return 73.9f;
    case MR_CODE_UINT4: return 4.61f;
    case MR_CODE_E2M1: return 2.93f;
    case MR_CODE_TABLE4: return 0.53f;
    default: return 0.577f;
    }
}

/* Random scales of about `size`. Codes that are not symmetric about zero get both signs, which
 * centres the weights. */
static void random_scales(float scales[PERIOD], float size, mr_code code)
{
    bool symmetric = code == MR_CODE_E4M3 || code == MR_CODE_E5M2 || code == MR_CODE_E2M1;
    for (size_t i = 0; i < PERIOD; i++) {
        uint64_t bits = mr_mix(i);
        scales[i] = size * (0.75f + (bits >> 40) * 0x1p-25f) * (symmetric || bits & 1 ? 1 : -1);
    }
}

static void *repeat(mr_arena *arena, const void *period, size_t count, size_t size)
{
    char *array = mr_arena_alloc(arena, count, size);
    for (size_t at = 0; array && at < count; at += PERIOD)
        memcpy(array + at * size, period, MR_MIN(PERIOD, count - at) * size);
    return array;
}

static void *repeat_floats(mr_arena *arena, const float *period, size_t count, mr_float_type type)
{
    uint8_t narrow[PERIOD * sizeof(float)];
    if (type == MR_E8M0)
        for (size_t i = 0; i < PERIOD; i++) narrow[i] = 127 + lrintf(log2f(period[i]));
    else
        mr_narrow(narrow, type, period, PERIOD);
    return repeat(arena, narrow, count, mr_float_size(type));
}

/* The same for every weight of a width, as in real checkpoints for those that share an input. */
static int32_t *shuffle(mr_arena *arena, int32_t count)
{
    int32_t *order = mr_arena_alloc(arena, count, sizeof *order);
    for (int32_t i = 0; order && i < count; i++) {
        int32_t other = mr_mix(i) % (i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

/* Replaces each placeholder with a real array. Returns false if memory runs out. */
static bool fill_arrays(mr_weight *weight, mr_arena *arena)
{
    size_t n_groups = mr_weight_grid_rows(weight) * mr_weight_grid_columns(weight);
    int middle = 1 << (mr_code_bits(weight->code) - 1);
    float size = 1 / (sqrtf(weight->columns) * spread_of(weight->code));
    float period[PERIOD];

    if (weight->row_factors) {
        random_scales(period, size, weight->code);
        weight->row_factors = repeat_floats(arena, period, weight->rows, MR_F32);
        if (!weight->row_factors) return false;
        size = 1;
    }
    if (weight->scales.data) {
        random_scales(period, size, weight->code);
        weight->scales.data = repeat_floats(arena, period, n_groups, weight->scale_type);
        if (!weight->scales.data) return false;
        if (weight->offsets.data) {
            for (size_t i = 0; i < PERIOD; i++) period[i] *= 0.5f - middle;
            weight->offsets.data = repeat_floats(arena, period, n_groups, weight->scale_type);
            if (!weight->offsets.data) return false;
        }
    }
    if (weight->zeros) {
        uint8_t zeros[PERIOD];
        for (size_t i = 0; i < PERIOD; i++) zeros[i] = middle - 2 + (mr_mix(i) >> 8 & 3);
        weight->zeros = repeat(arena, zeros, n_groups, 1);
        if (!weight->zeros) return false;
    }
    if (weight->permutation) {
        weight->permutation = shuffle(arena, weight->columns);
        if (!weight->permutation) return false;
    }
    return true;
}

static float input_scale(mr_input_scheme scheme)
{
    return scheme == MR_INPUT_E4M3_STATIC   ? LARGEST_INPUT / MR_E4M3_MAX
           : scheme == MR_INPUT_INT8_STATIC ? LARGEST_INPUT / 127
           : scheme == MR_INPUT_NVFP4       ? LARGEST_INPUT / (MR_E4M3_MAX * MR_E2M1_MAX)
                                            : 0;
}

void mr_weight_outline(mr_weight *weight, const mr_storage *storage)
{
    static const max_align_t PLACEHOLDER;
    const void *present = &PLACEHOLDER;
    bool is_unsigned = storage->code == MR_CODE_UINT4 || storage->code == MR_CODE_UINT8;
    bool centred = is_unsigned && !storage->zeros && !storage->offsets;
    *weight = (mr_weight){
        .name = weight->name,
        .rows = weight->rows,
        .columns = weight->columns,
        .code = storage->code,
        .group_rows = storage->group_rows,
        .group_columns = storage->group_columns,
        .scale_type = storage->scale_type,
        .zeros = storage->zeros ? present : NULL,
        .zero = centred ? 1 << (mr_code_bits(storage->code) - 1) : 0,
        .row_factors = storage->row_factors ? present : NULL,
        .input = {.scheme = storage->input, .scale = input_scale(storage->input)},
    };
    weight->elements.size = weight->rows * mr_weight_row_bytes(weight);
    mr_span grid = {.data = present, .size = mr_weight_grid_bytes(weight)};
    if (storage->group_rows) weight->scales = grid;
    if (storage->offsets) weight->offsets = grid;
    if (storage->code == MR_CODE_TABLE4) memcpy(weight->table, mr_nf4_table, sizeof weight->table);
    if (storage->permutation && mr_weight_grid_columns(weight) > 1) weight->permutation = present;
    if (mr_weight_grid_is_row_factors(weight)) {
        mr_weight_drop_grid(weight);
        weight->row_factors = present;
    }
}

static bool same_arrays(const mr_weight *a, const mr_weight *b)
{
    return a->rows == b->rows && a->columns == b->columns && a->code == b->code &&
           a->group_rows == b->group_rows && a->group_columns == b->group_columns &&
           a->scale_type == b->scale_type && !a->offsets.data == !b->offsets.data &&
           !a->zeros == !b->zeros && !a->row_factors == !b->row_factors &&
           !a->permutation == !b->permutation;
}

mr_status mr_weight_randomize(mr_weight *weight, const mr_storage *storage,
                              const mr_load_context *context, mr_error *err)
{
    mr_weight_outline(weight, storage);
    if (context->sizes_only || !mr_code_is_quantized(weight->code)) return MR_OK;
    if (!context->made) return fill_arrays(weight, context->arena) ? MR_OK : mr_fail_memory(err);

    mr_random_weight *twin = *context->made;
    while (twin && !same_arrays(&twin->weight, weight)) twin = twin->next;
    if (!twin) {
        twin = mr_arena_alloc(context->arena, 1, sizeof *twin);
        if (!twin || !fill_arrays(weight, context->arena)) return mr_fail_memory(err);
        *twin = (mr_random_weight){.next = *context->made, .weight = *weight};
        *context->made = twin;
    }
    weight->scales = twin->weight.scales;
    weight->offsets = twin->weight.offsets;
    weight->zeros = twin->weight.zeros;
    weight->row_factors = twin->weight.row_factors;
    weight->permutation = twin->weight.permutation;
    return MR_OK;
}

mr_status mr_weight_fill_random(mr_weight *weight, const float *gains, mr_arena *arena,
                                mr_error *err)
{
    mr_float_type type = mr_codes[weight->code].float_type;
    size_t count = (size_t)weight->rows * weight->columns, size = mr_float_size(type);
    char *elements = mr_arena_alloc(arena, count, size);
    if (!elements) return mr_fail_memory(err);
    uint64_t seed = mr_hash(0, weight->name, strlen(weight->name));
    float bound = sqrtf(3.0f / (float)weight->columns); /* a row's length is then about 1 */
    for (size_t i = 0; i < count; i++) {
        float value = (float)(int16_t)mr_mix(seed + i) * 0x1p-15f * bound;
        if (gains) value *= gains[i / weight->columns];
        mr_narrow(elements + i * size, type, &value, 1);
    }
    weight->elements = (mr_span){.data = elements, .size = count * size};
    return MR_OK;
}
