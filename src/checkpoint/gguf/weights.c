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
    uint8_t *elements, *scales, *offsets, *subscales;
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

/* Packs 32 elements that come one to a byte, and returns the end of the packed ones. */
static inline uint8_t *pack(uint8_t *restrict to, const uint8_t *restrict from, mr_code code)
{
    size_t bits = mr_code_bits(code), size = mr_code_bytes(code, 32);
    if (bits == 8 || code == MR_CODE_IQ3) return (uint8_t *)memcpy(to, from, size) + size;
    for (size_t i = 0; bits == 4 && i < 16; i++) to[i] = from[2 * i] | from[2 * i + 1] << 4;
    for (size_t i = 0; bits != 4 && i < 4; i++) {
        uint64_t word; /* neighbours are joined into pairs, then fours, and then all eight */
        memcpy(&word, from + 8 * i, sizeof word);
        word = (word & 0x00FF00FF00FF00FFu) | (word & 0xFF00FF00FF00FF00u) >> (8 - bits);
        word = (word & 0x0000FFFF0000FFFFu) | (word & 0xFFFF0000FFFF0000u) >> (16 - 2 * bits);
        word = (word & 0xFFFFFFFFu) | word >> 32 << 4 * bits;
        memcpy(to + i * bits, &word, bits);
    }
    return to + size;
}

/* A block is one scale group, or several if its columns are reordered. Inlined, so that each code
 * has a loop of its own. */
__attribute__((always_inline)) static inline void repack_row_of(const repacker *r, size_t row,
                                                                const uint8_t *stored, mr_code code)
{
    const mr_weight *weight = r->weight;
    size_t width = weight->group_columns, n_groups = weight->columns / width;
    size_t per_block = r->type->block_values / width, size = mr_float_size(weight->scale_type);
    size_t subscale_bytes = mr_weight_subscale_pitch(weight) / n_groups;
    for (size_t group = 0; group < n_groups; stored += r->type->block_bytes) {
        mr_gguf_block block;
        r->type->unpack(&block, stored);
        for (size_t i = 0; i < per_block; i++, group++) {
            size_t at = row * n_groups +
                        (r->run_places ? place_of_column(r, group * width) / width : group);
            uint8_t *to = r->elements + at * mr_code_bytes(code, width);
            for (size_t c = i * width; c < (i + 1) * width; c += 32)
                to = pack(to, block.elements + c, code);
            mr_copy_usually(r->scales + at * size, block.scale, size, 2);
            if (r->offsets) memcpy(r->offsets + 2 * at, block.offset, 2);
            if (r->subscales)
                mr_copy_usually(r->subscales + at * subscale_bytes,
                                block.subscales + i * subscale_bytes, subscale_bytes, 16);
        }
    }
}

static void repack_row(const repacker *r, size_t row, const uint8_t *stored)
{
    switch (r->type->code) {
    case MR_CODE_INT8: repack_row_of(r, row, stored, MR_CODE_INT8); break;
    case MR_CODE_UINT6: repack_row_of(r, row, stored, MR_CODE_UINT6); break;
    case MR_CODE_UINT5: repack_row_of(r, row, stored, MR_CODE_UINT5); break;
    case MR_CODE_UINT3: repack_row_of(r, row, stored, MR_CODE_UINT3); break;
    case MR_CODE_UINT2: repack_row_of(r, row, stored, MR_CODE_UINT2); break;
    case MR_CODE_IQ3: repack_row_of(r, row, stored, MR_CODE_IQ3); break;
    default: repack_row_of(r, row, stored, MR_CODE_UINT4); /* or any other nibbles */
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
                        .group_rows = type->unpack ? 1 : 0,
                        .group_columns = type->unpack ? type->block_values : 0,
                        .scale_type = type->scale_type,
                        .subscale_type = type->subscale_type,
                        .subgroup_columns = type->subgroup_columns,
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
    if (selection->column_order && type->unpack)
        out->group_columns = (int32_t)mr_gcd(out->group_columns, selection->run);
    if (out->group_columns % 32)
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
    if (type->subscale_type) {
        mr_span array;
        r.subscales = make_array(&array, out->rows * mr_weight_subscale_pitch(out), context);
        if (!(out->subscales = r.subscales)) return mr_fail_memory(err);
    }
    if (context->sizes_only) return MR_OK;

    mr_arena scratch = {0};
    mr_status status = repack(&r, selection, context->pool, &scratch, err);
    mr_arena_release(&scratch);
    return status;
}
