#include "checkpoint/cut.h"

#include "base/error.h"

/* One direction of an array that has an entry for every `group` rows, or columns, of a matrix. */
typedef struct axis {
    mr_interval kept;
    int32_t group, new_group; /* before the cut, and after it */
    int32_t size;             /* of the whole matrix */
} axis;

static axis make_axis(mr_interval kept, int32_t group, int32_t size)
{
    bool in_one_group = kept.first / group == (kept.first + kept.count - 1) / group;
    return (axis){kept, group, in_one_group ? group : (int32_t)mr_gcd(group, kept.first), size};
}

static size_t new_entries(axis a)
{
    return MR_DIVIDE_UP((size_t)a.kept.count, a.new_group);
}

static size_t old_entry(axis a, size_t new_entry)
{
    return (a.kept.first + new_entry * a.new_group) / a.group;
}

typedef struct cutter {
    const mr_load_context *context;
    mr_error *err;
    bool is_random;
} cutter;

/* Cuts an array whose entries have `size` bytes. One that does not exist is left alone. */
static mr_status cut_array(mr_span *array, const cutter *c, axis down, axis across, size_t size)
{
    mr_span whole = *array;
    size_t pitch = MR_DIVIDE_UP((size_t)across.size, across.group) * size;
    size_t n_rows = new_entries(down), row_bytes = new_entries(across) * size;
    bool repeats = down.new_group != down.group || across.new_group != across.group;
    if (whole.file && !repeats) {
        mr_span rows = mr_span_part(whole, old_entry(down, 0) * pitch, n_rows * pitch);
        *array = mr_span_columns(rows, pitch, old_entry(across, 0) * size, row_bytes);
        return MR_OK;
    }
    array->size = n_rows * row_bytes;
    /* Any part of a random array is as good as another, and thousands of experts share one. */
    if (!mr_span_exists(whole) || c->context->sizes_only || (c->is_random && !repeats))
        return MR_OK;

    const void *from;
    char *to = mr_arena_alloc(c->context->arena, n_rows, row_bytes);
    if (!to) return mr_fail_memory(c->err);
    MR_TRY(mr_load_view(&from, c->context, whole, c->err));
    *array = (mr_span){.data = to, .size = n_rows * row_bytes};
    size_t piece = across.new_group == across.group ? row_bytes : size;
    for (size_t row = 0; row < n_rows; row++)
        for (size_t at = 0; at < row_bytes; at += piece, to += piece)
            memcpy(to,
                   (const char *)from + old_entry(down, row) * pitch +
                       old_entry(across, at / size) * size,
                   piece);
    return MR_OK;
}

static mr_status cut_grid(mr_weight *out, const mr_weight *whole, const cutter *c, mr_interval rows,
                          mr_interval columns)
{
    axis down = make_axis(rows, whole->group_rows, whole->rows);
    axis across = make_axis(columns, whole->group_columns, whole->columns);
    size_t size = mr_float_size(whole->scale_type);
    mr_span zeros = {.data = whole->zeros};
    out->group_rows = down.new_group, out->group_columns = across.new_group;
    MR_TRY(cut_array(&out->scales, c, down, across, size));
    MR_TRY(cut_array(&out->offsets, c, down, across, size));
    MR_TRY(cut_array(&zeros, c, down, across, 1));
    out->zeros = zeros.data;
    if (!whole->subscale_type) return MR_OK;

    mr_span subscales = {.data = whole->subscales};
    across = make_axis(columns, whole->subgroup_columns, whole->columns);
    out->subgroup_columns = across.new_group;
    MR_TRY(cut_array(&subscales, c, down, across, mr_subscale_size(whole->subscale_type)));
    out->subscales = subscales.data;
    return MR_OK;
}

static mr_status cut_arrays(mr_weight *out, const mr_weight *whole, mr_interval rows,
                            mr_interval columns, const mr_load_context *context, mr_error *err)
{
    const mr_code_traits *code = &mr_codes[whole->code];
    if (columns.first % code->run || (whole->permutation && columns.count != whole->columns))
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "%s cannot be cut at its input %d; choose another --tensor-parallel-size",
                       whole->name, columns.first ? columns.first : columns.count);

    const cutter c = {context, err, .is_random = !mr_span_exists(whole->elements)};
    /* A random weight's values come from its name. */
    mr_name own = mr_make_name("%s[%d]", whole->name, rows.first + columns.first);
    const char *name = c.is_random && !context->sizes_only ? own.text : whole->name;
    *out = *whole;
    out->rows = rows.count, out->columns = columns.count;
    out->name = mr_arena_copy(context->arena, name, strlen(name));
    if (!out->name) return mr_fail_memory(err);

    const axis one = make_axis((mr_interval){0, 1}, 1, 1),
               each_row = make_axis(rows, 1, whole->rows);
    mr_span factors = {.data = whole->row_factors}, order = {.data = whole->permutation};
    MR_TRY(cut_array(&out->elements, &c, each_row, make_axis(columns, code->run, whole->columns),
                     code->run_bytes));
    MR_TRY(cut_array(&factors, &c, each_row, one, sizeof *whole->row_factors));
    MR_TRY(cut_array(&order, &c, one, make_axis(columns, 1, whole->columns),
                     sizeof *whole->permutation));
    out->row_factors = factors.data, out->permutation = order.data;
    return whole->group_rows ? cut_grid(out, whole, &c, rows, columns) : MR_OK;
}

mr_status mr_weight_cut(mr_weight *out, const mr_weight *whole, mr_interval rows,
                        mr_interval columns, const mr_load_context *context, mr_error *err)
{
    if (!whole->deferred || context->sizes_only)
        return cut_arrays(out, whole, rows, columns, context, err);
    mr_weight kept;
    mr_arena scratch = {0};
    mr_status status = mr_weight_repack(&kept, whole, rows, &scratch, context->pool, err);
    if (status == MR_OK)
        status = cut_arrays(out, &kept, (mr_interval){0, rows.count}, columns, context, err);
    mr_arena_release(&scratch);
    return status;
}
