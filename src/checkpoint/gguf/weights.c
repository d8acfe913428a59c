#include "checkpoint/gguf/weights.h"

#include <assert.h>

#include "base/error.h"
#include "checkpoint/gguf/types.h"

/* The bytes of a file that one task reads and repacks, while they are still in its cache. */
enum { PIECE_BYTES = 256 << 10 };

typedef struct repacker {
    mr_repacker base;
    const mr_gguf_type *type;
    mr_span stored; /* from the first row of the selection on */
    size_t stored_pitch;
    const int32_t *row_order;    /* the stored row of each, or NULL */
    const int32_t *group_places; /* where each stored group of columns goes, or NULL */
    size_t group;                /* in columns: the scale group, or a run of a plain type */
} repacker;

/* ---- One row --------------------------------------------------------------------------------- */

static size_t place_of(const repacker *r, size_t group)
{
    return r->group_places ? (size_t)r->group_places[group] : group;
}

static void copy_row(const repacker *r, const mr_weight *out, size_t row, const uint8_t *stored)
{
    size_t size = r->group * r->type->block_bytes;
    uint8_t *to = (uint8_t *)out->elements.data + row * r->stored_pitch;
    for (size_t group = 0; group < out->columns / r->group; group++)
        memcpy(to + place_of(r, group) * size, stored + group * size, size);
}

/* Packs 32 elements that come one to a byte, and returns the end of the packed ones. */
static inline uint8_t *pack(uint8_t *restrict to, const uint8_t *restrict from, mr_code code)
{
    size_t bits = mr_code_bits(code), size = mr_code_bytes(code, 32);
    if (bits == 8 || code == MR_CODE_IQ3) return (uint8_t *)memcpy(to, from, size) + size;
    if (bits == 4) {
        uint16_t pairs[16];
        memcpy(pairs, from, sizeof pairs);
        for (size_t i = 0; i < 16; i++) to[i] = (uint8_t)(pairs[i] | pairs[i] >> 4);
        return to + size;
    }
    uint64_t words[4]; /* neighbours are joined into pairs, then fours, and then all eight */
    memcpy(words, from, sizeof words);
    for (uint64_t *w = words; w < words + 4; w++) {
        *w = (*w & 0x00FF00FF00FF00FFu) | (*w & 0xFF00FF00FF00FF00u) >> (8 - bits);
        *w = (*w & 0x0000FFFF0000FFFFu) | (*w & 0xFFFF0000FFFF0000u) >> (16 - 2 * bits);
        *w = (*w & 0xFFFFFFFFu) | *w >> 32 << 4 * bits;
    }
    for (size_t i = 0; i < 4; i++) memcpy(to + i * bits, &words[i], bits);
    return to + size;
}

/* A block is one scale group, or several if its columns are reordered. Inlined, so that each code
 * has a loop of its own. */
__attribute__((always_inline)) static inline void repack_row_of(const repacker *r,
                                                                const mr_weight *out, size_t row,
                                                                const uint8_t *stored, mr_code code)
{
    size_t width = r->group, n_groups = out->columns / width;
    size_t per_block = r->type->block_values / width, size = mr_float_size(out->scale_type);
    size_t subscale_bytes = mr_weight_subscale_pitch(out) / n_groups;
    uint8_t *elements = (void *)out->elements.data, *scales = (void *)out->scales.data;
    uint8_t *offsets = (void *)out->offsets.data, *subscales = (void *)out->subscales;
    for (size_t group = 0; group < n_groups; stored += r->type->block_bytes) {
        mr_gguf_block block;
        r->type->unpack(&block, stored);
        for (size_t i = 0; i < per_block; i++, group++) {
            size_t at = row * n_groups + place_of(r, group);
            uint8_t *to = elements + at * mr_code_bytes(code, width);
            for (size_t c = i * width; c < (i + 1) * width; c += 32)
                to = pack(to, block.elements + c, code);
            mr_copy_usually(scales + at * size, block.scale, size, 2);
            if (offsets) memcpy(offsets + 2 * at, block.offset, 2);
            if (subscales)
                mr_copy_usually(subscales + at * subscale_bytes,
                                block.subscales + i * subscale_bytes, subscale_bytes, 16);
        }
    }
}

static void repack_row(const repacker *r, const mr_weight *out, size_t row, const uint8_t *stored)
{
    switch (r->type->code) {
    case MR_CODE_INT8: repack_row_of(r, out, row, stored, MR_CODE_INT8); break;
    case MR_CODE_UINT6: repack_row_of(r, out, row, stored, MR_CODE_UINT6); break;
    case MR_CODE_UINT5: repack_row_of(r, out, row, stored, MR_CODE_UINT5); break;
    case MR_CODE_UINT3: repack_row_of(r, out, row, stored, MR_CODE_UINT3); break;
    case MR_CODE_UINT2: repack_row_of(r, out, row, stored, MR_CODE_UINT2); break;
    case MR_CODE_IQ3: repack_row_of(r, out, row, stored, MR_CODE_IQ3); break;
    default: repack_row_of(r, out, row, stored, MR_CODE_UINT4); /* or any other nibbles */
    }
}

/* ---- Many rows ------------------------------------------------------------------------------- */

typedef struct job {
    const repacker *repacker;
    const mr_weight *out;
    size_t first_row, piece_rows;
    uint8_t *pieces;  /* one for each worker */
    mr_error *faults; /* likewise */
} job;

static mr_status read_rows(uint8_t *to, const repacker *r, size_t first, size_t count,
                           mr_error *err)
{
    size_t pitch = r->stored_pitch, step = r->row_order ? 1 : count;
    for (size_t row = first; row < first + count; row += step, to += step * pitch) {
        size_t stored = r->row_order ? (size_t)r->row_order[row] : row;
        MR_TRY(mr_span_read(to, mr_span_part(r->stored, stored * pitch, step * pitch), NULL, err));
    }
    return MR_OK;
}

static void repack_piece(void *context, size_t index, int worker)
{
    const job *j = context;
    const repacker *r = j->repacker;
    size_t first = index * j->piece_rows, count = MR_MIN(j->piece_rows, j->out->rows - first);
    uint8_t *stored = j->pieces + worker * j->piece_rows * r->stored_pitch;
    mr_error *fault = &j->faults[worker];
    if (fault->status || read_rows(stored, r, j->first_row + first, count, fault)) return;
    for (size_t row = first; row < first + count; row++, stored += r->stored_pitch)
        (r->type->unpack ? repack_row : copy_row)(r, j->out, row, stored);
}

static mr_status fill(const mr_repacker *self, const mr_weight *out, int32_t first, mr_pool *pool,
                      mr_error *err)
{
    const repacker *r = (const repacker *)self;
    size_t n_workers = mr_pool_size(pool);
    size_t piece_rows = MR_MIN(MR_DIVIDE_UP(PIECE_BYTES, r->stored_pitch), (size_t)out->rows);
    job j = {r,
             out,
             first,
             piece_rows,
             mr_alloc(n_workers * piece_rows, r->stored_pitch),
             mr_alloc(n_workers, sizeof *j.faults)};
    mr_status status = j.pieces && j.faults ? MR_OK : mr_fail_memory(err);
    if (status == MR_OK) mr_pool_run(pool, MR_DIVIDE_UP(out->rows, piece_rows), repack_piece, &j);
    for (size_t i = 0; status == MR_OK && i < n_workers; i++)
        if (j.faults[i].status != MR_OK) status = mr_fail_again(err, &j.faults[i]);
    mr_free(j.pieces);
    mr_free(j.faults);
    return status;
}

/* ---- A matrix -------------------------------------------------------------------------------- */

static mr_weight describe(const mr_tensor *tensor, const mr_gguf_type *type, int32_t rows)
{
    mr_weight weight = {.name = tensor->name,
                        .rows = rows,
                        .columns = tensor->rank ? (int32_t)tensor->shape[tensor->rank - 1] : 1,
                        .code = type->code,
                        .elements.deferred = true,
                        .group_rows = type->unpack ? 1 : 0,
                        .group_columns = type->unpack ? type->block_values : 0,
                        .scale_type = type->scale_type,
                        .scales.deferred = type->unpack != NULL,
                        .offsets.deferred = type->has_offsets,
                        .subscale_type = type->subscale_type,
                        .subgroup_columns = type->subgroup_columns,
                        .zero = type->zero};
    for (size_t i = 0; type->table && i < MR_COUNT(weight.table); i++)
        weight.table[i] = type->table[i];
    return weight;
}

/* Returns false if memory runs out. */
static bool keep_orders(repacker *r, const mr_gguf_selection *selection, size_t columns,
                        mr_arena *arena)
{
    if (selection->row_order) {
        r->row_order =
            mr_arena_copy(arena, selection->row_order, selection->rows * sizeof(int32_t));
        if (!r->row_order) return false;
    }
    if (!selection->column_order) return true;
    size_t n_groups = columns / r->group, per_run = selection->run / r->group;
    assert(per_run > 0); /* a group divides a run */
    int32_t *places = mr_arena_alloc(arena, n_groups, sizeof *places);
    for (size_t i = 0; places && i < n_groups; i++)
        places[selection->column_order[i / per_run] * per_run + i % per_run] = (int32_t)i;
    r->group_places = places;
    return places != NULL;
}

mr_status mr_gguf_read_matrix(mr_weight *out, const mr_tensor *tensor,
                              const mr_gguf_selection *selection, const mr_load_context *context,
                              mr_error *err)
{
    const mr_gguf_type *type = mr_gguf_type_named(tensor->dtype);
    *out = describe(tensor, type, selection->rows);
    size_t pitch = (size_t)out->columns / type->block_values * type->block_bytes;
    mr_span stored = mr_span_part(tensor->bytes, selection->first_row * pitch, out->rows * pitch);
    bool reordered = selection->row_order || selection->column_order;
    if (!type->unpack && (!reordered || context->sizes_only)) {
        out->elements = stored;
        return MR_OK;
    }

    size_t group = type->unpack ? type->block_values : out->columns;
    if (selection->column_order) group = mr_gcd(group, selection->run);
    if (type->unpack) out->group_columns = (int32_t)group;
    if (out->group_columns % 32)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "%s has its inputs reordered in runs of %d, which cut through the scale "
                       "groups of %s",
                       tensor->name, selection->run, type->name);

    if (selection->row_order) /* which may reach beyond as many rows as it selects */
        stored = mr_span_part(tensor->bytes, selection->first_row * pitch,
                              tensor->bytes.size - selection->first_row * pitch);
    repacker *r = mr_arena_alloc(context->arena, 1, sizeof *r);
    if (r) *r = (repacker){{fill}, type, stored, pitch, .group = group};
    if (!r || !keep_orders(r, selection, out->columns, context->arena)) return mr_fail_memory(err);
    out->deferred = &r->base;
    /* Plain elements are read as spans, to compare or to quantise them. */
    return type->unpack ? MR_OK : mr_weight_make_resident(out, context->arena, context->pool, err);
}
