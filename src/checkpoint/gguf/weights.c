#include "checkpoint/gguf/weights.h"

#include "base/error.h"
#include "checkpoint/gguf/types.h"

/* The bytes of a file that one task reads and repacks, while they are still in its cache. */
enum { PIECE_BYTES = 256 << 10 };

typedef struct repacker {
    const mr_gguf_type *type;
    const mr_weight *weight;
    mr_span stored; /* the selected rows */
    size_t stored_pitch;
    int32_t piece_rows;
    const int32_t *row_places, *run_places; /* where each stored one goes; or NULL */
    int32_t run;
    mr_interval kept_rows;
    uint8_t *elements, *scales, *offsets;
    uint8_t *pieces;  /* one for each worker */
    mr_error *faults; /* likewise */
} repacker;

static size_t place_of_column(const repacker *r, size_t column)
{
    return r->run_places ? (size_t)r->run_places[column / r->run] * r->run + column % r->run
                         : column;
}

static void copy_row(const repacker *r, size_t row, const uint8_t *stored)
{
    size_t columns = r->weight->columns, size = r->type->block_bytes;
    size_t run = r->run_places ? (size_t)r->run : columns;
    for (size_t column = 0; column < columns; column += run)
        memcpy(r->elements + (row * columns + place_of_column(r, column)) * size,
               stored + column * size, run * size);
}

static void store_scales(uint8_t *grid, mr_float_type type, size_t at, const float *scales,
                         size_t count)
{
    if (type != MR_E8M0)
        mr_narrow(grid + at * mr_float_size(type), type, scales, count);
    else
        for (size_t i = 0; i < count; i++) grid[at + i] = mr_f32_bits(scales[i]) >> 23;
}

/* Stores `count` values of a block, from its value `first` on, as the weight's from `at` on. */
static void store(const repacker *r, size_t at, const mr_gguf_block *block, size_t first,
                  size_t count)
{
    const mr_gguf_type *type = r->type;
    const uint8_t *restrict from = block->elements + first;
    if (mr_code_bits(type->code) == 8) {
        memcpy(r->elements + at, from, count);
    } else {
        uint8_t *restrict to = r->elements + at / 2;
        for (size_t i = 0; i < count / 2; i++) to[i] = from[2 * i] | from[2 * i + 1] << 4;
    }
    at /= type->group, first /= type->group, count /= type->group;
    store_scales(r->scales, type->scale_type, at, block->scales + first, count);
    if (type->has_offsets)
        store_scales(r->offsets, type->scale_type, at, block->offsets + first, count);
}

static void repack_row(const repacker *r, size_t row, const uint8_t *stored)
{
    size_t columns = r->weight->columns, length = r->type->block_values;
    size_t step = r->run_places ? mr_gcd(r->run, length) : length;
    for (size_t column = 0; column < columns; column += length, stored += r->type->block_bytes) {
        mr_gguf_block block;
        r->type->unpack(&block, stored);
        for (size_t i = 0; i < length; i += step)
            store(r, row * columns + place_of_column(r, column + i), &block, i, step);
    }
}

static void repack_piece(void *context, size_t index, int worker)
{
    const repacker *r = context;
    int32_t first = (int32_t)index * r->piece_rows;
    int32_t count = MR_MIN(r->piece_rows, r->weight->rows - first);
    mr_interval kept = r->kept_rows;
    if (kept.count && (first >= kept.first + kept.count || first + count <= kept.first)) return;

    uint8_t *stored = r->pieces + (size_t)worker * r->piece_rows * r->stored_pitch;
    mr_span piece = mr_span_part(r->stored, first * r->stored_pitch, count * r->stored_pitch);
    if (r->faults[worker].status || mr_span_read(stored, piece, NULL, &r->faults[worker])) return;
    for (int32_t row = first; row < first + count; row++, stored += r->stored_pitch)
        (r->type->unpack ? repack_row : copy_row)(r, r->row_places ? r->row_places[row] : row,
                                                  stored);
}

static int32_t *invert(mr_arena *arena, const int32_t *order, int32_t count)
{
    int32_t *places = mr_arena_alloc(arena, count, sizeof *places);
    for (int32_t i = 0; places && i < count; i++) places[order[i]] = i;
    return places;
}

static mr_status repack(repacker *r, const mr_gguf_selection *selection, mr_pool *pool,
                        mr_arena *scratch, mr_error *err)
{
    size_t n_workers = mr_pool_size(pool);
    r->piece_rows =
        (int32_t)MR_MIN(MR_DIVIDE_UP(PIECE_BYTES, r->stored_pitch), (size_t)selection->rows);
    r->pieces = mr_arena_alloc(scratch, n_workers * r->piece_rows, r->stored_pitch);
    r->faults = mr_arena_alloc(scratch, n_workers, sizeof *r->faults);
    if (selection->row_order)
        r->row_places = invert(scratch, selection->row_order, selection->rows);
    if (selection->column_order)
        r->run_places = invert(scratch, selection->column_order, r->weight->columns / r->run);
    if (!r->pieces || !r->faults || !r->row_places != !selection->row_order ||
        !r->run_places != !selection->column_order)
        return mr_fail_memory(err);

    mr_pool_run(pool, MR_DIVIDE_UP(selection->rows, r->piece_rows), repack_piece, r);
    for (const mr_error *fault = r->faults; fault < r->faults + n_workers; fault++)
        if (fault->status != MR_OK) return mr_fail_again(err, fault);
    return MR_OK;
}

static mr_weight describe(const mr_tensor *tensor, const mr_gguf_type *type, int32_t rows)
{
    mr_weight weight = {.name = tensor->name,
                        .rows = rows,
                        .columns = tensor->rank ? (int32_t)tensor->shape[tensor->rank - 1] : 1,
                        .code = type->code,
                        .group_rows = type->group ? 1 : 0,
                        .group_columns = type->group,
                        .scale_type = type->scale_type,
                        .zero = type->zero};
    for (size_t i = 0; type->table && i < MR_COUNT(weight.table); i++)
        weight.table[i] = type->table[i];
    return weight;
}

/* A weight that is only measured has its arrays' sizes, and a byte to show that each exists. */
static uint8_t *make_array(mr_span *array, size_t size, const mr_load_context *context)
{
    uint8_t *bytes = mr_arena_alloc(context->arena, context->sizes_only ? 1 : size, 1);
    *array = (mr_span){.data = bytes, .size = size};
    return bytes;
}

mr_status mr_gguf_read_matrix(mr_weight *out, const mr_tensor *tensor,
                              const mr_gguf_selection *selection, const mr_load_context *context,
                              mr_error *err)
{
    const mr_gguf_type *type = mr_gguf_type_named(tensor->dtype);
    *out = describe(tensor, type, selection->rows);
    size_t pitch = (size_t)out->columns / type->block_values * type->block_bytes;
    out->elements = mr_span_part(tensor->bytes, selection->first_row * pitch, out->rows * pitch);
    if (!type->unpack && !selection->row_order && !selection->column_order) return MR_OK;
    if (selection->column_order && type->group && selection->run % type->group)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "%s has its inputs reordered in runs of %d, which cut through the scale "
                       "groups of %s",
                       tensor->name, selection->run, type->name);

    repacker r = {type, out, out->elements, pitch, .run = selection->run};
    if (!selection->row_order) r.kept_rows = context->kept_rows;
    size_t grid = mr_weight_grid_bytes(out);
    if (!(r.elements = make_array(&out->elements, out->rows * mr_weight_row_bytes(out), context)) ||
        (grid && !(r.scales = make_array(&out->scales, grid, context))) ||
        (type->has_offsets && !(r.offsets = make_array(&out->offsets, grid, context))))
        return mr_fail_memory(err);
    if (context->sizes_only) return MR_OK;

    mr_arena scratch = {0};
    mr_status status = repack(&r, selection, context->pool, &scratch, err);
    mr_arena_release(&scratch);
    return status;
}
