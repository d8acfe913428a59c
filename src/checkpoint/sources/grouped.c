#include "checkpoint/sources/grouped.h"

#include "checkpoint/gather.h"

mr_grouped_layout mr_grouped_layout_of(const mr_delta_heads *heads, mr_grouped_matrix matrix)
{
    int32_t each = heads->n_value_heads / heads->n_key_heads;
    int32_t key = heads->key_size, values = each * heads->value_size;
    const mr_grouped_layout layouts[] = {
        [MR_GROUPED_QKV] = {2 * key + 2 * values, {{0, key}, {key, key}, {2 * key, values}}},
        [MR_GROUPED_Z] = {2 * key + 2 * values, {{2 * key + values, values}}},
        [MR_GROUPED_B] = {2 * each, {{0, each}}},
        [MR_GROUPED_A] = {2 * each, {{each, each}}},
    };
    return layouts[matrix];
}

bool mr_is_grouped(mr_name stored)
{
    return mr_ends_with(stored.text, ".in_proj_qkvz") || mr_ends_with(stored.text, ".in_proj_ba");
}

mr_status mr_read_grouped(mr_weight *out, mr_source *source, const mr_matrix_request *request,
                          mr_name stored)
{
    const mr_delta_heads *heads = &source->delta_heads;
    static const char *const ENDINGS[] = {"_qkv", "_z", "_b"};
    mr_grouped_matrix matrix = MR_GROUPED_QKV;
    while (matrix < MR_GROUPED_A && !mr_ends_with(request->module.text, ENDINGS[matrix])) matrix++;
    const mr_grouped_layout layout = mr_grouped_layout_of(heads, matrix);

    mr_interval *ranges = mr_source_alloc(source, heads->n_key_heads, sizeof layout.parts);
    if (!ranges) return MR_ERR_MEMORY;
    int32_t count = 0;
    for (const mr_interval *part = layout.parts; part < layout.parts + 3 && part->count; part++)
        for (int32_t head = 0; head < heads->n_key_heads; head++)
            ranges[count++] = (mr_interval){head * layout.group + part->first, part->count};

    /* Whatever a dialect repacks of the whole is needed only until its rows have been copied. */
    mr_arena temporary = {0};
    mr_load_context context = source->context;
    context.arena = &temporary, context.kept_rows = (mr_interval){0};
    mr_weight whole;
    mr_status status =
        mr_weight_load(&whole, &context, stored.text, request->role,
                       heads->n_key_heads * layout.group, request->columns, source->err);
    if (status == MR_OK)
        status = mr_weight_gather(out, &whole, ranges, count, &source->context, source->err);
    mr_arena_release(&temporary);
    return status;
}
