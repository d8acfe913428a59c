#include "checkpoint/gather.h"

#include "base/error.h"

typedef struct gathering {
    const mr_interval *ranges;
    int32_t n_ranges, rows;
    const mr_load_context *context;
    mr_error *err;
} gathering;

/* Gathers an array that has `row_bytes` for every `group` rows, and will for every `new_group`. One
 * that does not exist is left alone. */
static mr_status gather(mr_span *array, const gathering *job, size_t row_bytes, int32_t group,
                        int32_t new_group)
{
    mr_span whole = *array;
    size_t size = job->rows / new_group * row_bytes;
    if (whole.size) array->size = size;
    if (!mr_span_exists(whole) || job->context->sizes_only) return MR_OK;
    const void *from;
    char *to = mr_arena_alloc(job->context->arena, size, 1);
    if (!to) return mr_fail_memory(job->err);
    MR_TRY(mr_load_view(&from, job->context, whole, job->err));
    *array = (mr_span){.data = to, .size = size};
    for (const mr_interval *range = job->ranges; range < job->ranges + job->n_ranges; range++)
        for (int32_t row = range->first; row < range->first + range->count; row += new_group)
            to = mempcpy(to, (const char *)from + row / group * row_bytes, row_bytes);
    return MR_OK;
}

mr_status mr_weight_gather(mr_weight *out, const mr_weight *whole, const mr_interval *ranges,
                           int32_t n_ranges, const mr_load_context *context, mr_error *err)
{
    gathering job = {ranges, n_ranges, 0, context, err};
    int32_t group = MR_MAX(whole->group_rows, 1), new_group = group;
    for (const mr_interval *range = ranges; range < ranges + n_ranges; range++) {
        job.rows += range->count;
        new_group = (int32_t)mr_gcd(mr_gcd(new_group, range->first), range->count);
    }
    *out = *whole;
    out->rows = job.rows;
    if (whole->group_rows) out->group_rows = new_group;
    out->name = mr_arena_copy(context->arena, whole->name, strlen(whole->name));
    if (!out->name) return mr_fail_memory(err);

    size_t across = mr_weight_grid_columns(whole), size = mr_float_size(whole->scale_type);
    size_t pitch = mr_weight_subscale_pitch(whole);
    mr_span zeros = {whole->zeros, .size = mr_weight_grid_rows(whole) * across};
    mr_span factors = {whole->row_factors, .size = whole->rows * sizeof(float)};
    mr_span subscales = {whole->subscales, .size = whole->rows * pitch};
    MR_TRY(gather(&out->elements, &job, mr_weight_row_bytes(whole), 1, 1));
    MR_TRY(gather(&out->scales, &job, across * size, group, new_group));
    MR_TRY(gather(&out->offsets, &job, across * size, group, new_group));
    MR_TRY(gather(&zeros, &job, across, group, new_group));
    MR_TRY(gather(&factors, &job, sizeof(float), 1, 1));
    MR_TRY(gather(&subscales, &job, pitch, 1, 1));
    out->zeros = zeros.data, out->row_factors = factors.data, out->subscales = subscales.data;
    if (!whole->permutation || context->sizes_only) return MR_OK;
    int32_t *permutation = mr_arena_alloc(context->arena, whole->columns, sizeof *permutation);
    if (!permutation) return mr_fail_memory(err);
    out->permutation =
        memcpy(permutation, whole->permutation, whole->columns * sizeof *permutation);
    return MR_OK;
}
