#include "backend/cuda/weights/repack.h"

#include <assert.h>

#include "backend/cuda/weights/format.h"

/* ---- Bit planes ------------------------------------------------------------------------------ */

/* A mask of the low `width` bits in every `stride`. */
static inline uint64_t repeated(int width, int stride)
{
    uint64_t mask = 0;
#pragma GCC unroll 8
    for (int at = 0; at < 64; at += stride) mask |= ((1ull << width) - 1) << at;
    return mask;
}

/* A nibble for each of the 8 elements at the low end of `word`, with its bits from `first` on and
 * anything above them. Each step moves every other run of n elements. */
static inline uint32_t to_nibbles(uint64_t word, int bits, int first)
{
    if (bits > 4) word >>= first;
#pragma GCC unroll 3
    for (int step = 0; step < 3; step++) {
        int n = bits > 4 ? 1 << step : 4 >> step;
        uint64_t keep = bits > 4 ? repeated(4 * n, 2 * n * bits) : repeated(n * bits, 8 * n);
        word = (word & keep) | (word >> n * bits & keep) << 4 * n;
    }
    return (uint32_t)word >> (bits > 4 ? 0 : first);
}

/* A run of a row's elements, and how many bytes are left in the row from there. */
typedef struct elements_at {
    const uint8_t *bytes;
    size_t columns, left;
} elements_at;

__attribute__((always_inline)) static inline void
write_plane_of(uint32_t *restrict plane, elements_at from, int bits, int first, int count)
{
    for (size_t vec = 0, at = 0; vec < MR_DIVIDE_UP(from.columns, 8); vec++, at += bits) {
        uint64_t word = 0;
        mr_copy_usually(&word, from.bytes + at, MR_MIN(from.left - at, sizeof word), sizeof word);
        size_t place = vec / 4 * count;
        plane[place / 4 * 4 + vec % 4] |=
            (to_nibbles(word, bits, first) & 0x11111111u * ((1 << count) - 1)) << place % 4;
    }
}

/* Each call has constant widths, and so constant masks. */
static void write_plane(uint32_t *plane, elements_at from, mr_code code, bool high)
{
    if (code == MR_CODE_UINT2) write_plane_of(plane, from, 2, 0, 2);
    if (code == MR_CODE_UINT3)
        high ? write_plane_of(plane, from, 3, 2, 1) : write_plane_of(plane, from, 3, 0, 2);
    if (code == MR_CODE_UINT5)
        high ? write_plane_of(plane, from, 5, 4, 1) : write_plane_of(plane, from, 5, 0, 4);
    if (code == MR_CODE_UINT6)
        high ? write_plane_of(plane, from, 6, 4, 2) : write_plane_of(plane, from, 6, 0, 4);
}

static void write_iq3_entries(uint8_t *to, const mr_iq3_run *runs, size_t columns)
{
    for (size_t k = 0; k < MR_DIVIDE_UP(columns, 32); k++)
        for (size_t t = 0; t < 4; t++)
            memcpy(to + k / 2 * 16 + 4 * t + k % 2 * 2, runs[k].entries + 2 * t, 2);
}

static void write_iq3_high_bits(uint32_t *record, const mr_iq3_run *runs, size_t columns)
{
    for (size_t k = 0; k < MR_DIVIDE_UP(columns, 32); k++) {
        uint32_t signs;
        memcpy(&signs, runs[k].signs, sizeof signs);
        for (size_t t = 0; t < 4; t++) {
            record[t] |= (signs >> t & 0x11111111) << k;
            record[4] |= (runs[k].ninth_bits >> 2 * t & 3u) << (8 * t + 2 * k);
        }
    }
}

/* ---- Elements -------------------------------------------------------------------------------- */

static mr_status view_elements(const void **rows, const mr_weight *weight, size_t first,
                               size_t count, mr_buffer *scratch, mr_error *err)
{
    size_t row_bytes = mr_weight_row_bytes(weight);
    return mr_span_view(rows, mr_span_part(weight->elements, first * row_bytes, count * row_bytes),
                        scratch, NULL, err);
}

static void convert_floats(uint16_t *to, mr_float_type type, const char *from,
                           const mr_weight *weight)
{
    mr_float_type stored = mr_codes[weight->code].float_type;
    float values[256];
    for (size_t at = 0; at < (size_t)weight->columns; at += MR_COUNT(values)) {
        size_t n = MR_MIN(MR_COUNT(values), weight->columns - at);
        mr_widen(values, from + at * mr_float_size(stored), stored, n);
        mr_narrow(to + at, type, values, n);
    }
}

mr_status mr_repack_elements(void *out, const mr_transfer *transfer, size_t first, size_t count,
                             mr_buffer scratch[2], mr_error *err)
{
    const mr_weight *weight = transfer->source;
    const mr_matrix_format *format = transfer->layout;
    const void *rows;
    size_t row_bytes = mr_weight_row_bytes(weight);
    MR_TRY(view_elements(&rows, weight, first, count, scratch, err));
    memset(out, 0, count * format->pitch);
    for (size_t row = 0; row < count; row++) {
        const void *from = (const char *)rows + row * row_bytes;
        void *to = (char *)out + row * format->pitch;
        if (weight->code != format->code)
            convert_floats(to, format->activation_type, from, weight);
        else if (weight->code == MR_CODE_IQ3)
            write_iq3_entries(to, from, weight->columns);
        else if (mr_matrix_has_planes(format))
            write_plane(to, (elements_at){from, weight->columns, row_bytes}, weight->code, false);
        else
            memcpy(to, from, row_bytes);
    }
    return MR_OK;
}

/* ---- Records --------------------------------------------------------------------------------- */

/* One row of each of a weight's grids. Those that it lacks are NULL. */
typedef struct grid_row {
    const uint8_t *scales, *offsets, *zeros, *subscales;
} grid_row;

/* Writes an entry of `grid` into a field, and returns the next field. Without a grid the value is
 * 1. */
static uint8_t *put_field(uint8_t *to, mr_float_type type, const mr_weight *weight,
                          const uint8_t *grid, size_t index)
{
    size_t stored = mr_float_size(weight->scale_type);
    if (grid && type == weight->scale_type) {
        mr_copy_usually(to, grid + index * stored, stored, 2);
        return to + stored;
    }
    float value = grid ? mr_float_at(grid, weight->scale_type, index) : 1;
    return (uint8_t *)memcpy(to, &value, sizeof value) + sizeof value;
}

/* Writes the scale of the weight's group at `column`, and then any zero point and offset. */
static void put_fields(uint8_t *to, const mr_matrix_format *format, const mr_weight *weight,
                       const grid_row *row, int32_t column)
{
    size_t index = column / weight->group_columns;
    to = put_field(to, format->scale_type, weight, row->scales, index);
    if (row->zeros) {
        float zero = row->zeros[index];
        mr_narrow(to, format->scale_type, &zero, 1);
        to += mr_float_size(format->scale_type);
    }
    if (format->offsets) put_field(to, format->scale_type, weight, row->offsets, index);
}

static void write_one_level(uint8_t *to, const mr_matrix_format *format, const mr_weight *weight,
                            const grid_row *row)
{
    size_t size = format->group_bytes, n_groups = MR_DIVIDE_UP(weight->columns, format->group);
    size_t per_record = MR_RECORD_COLUMNS / format->group;
    bool as_stored = row->scales && !format->zeros && !format->offsets &&
                     format->group == weight->group_columns &&
                     format->scale_type == weight->scale_type;
    if (!format->high_bits) per_record = n_groups; /* nothing lies between the records' groups */
    to += format->groups_at;
    for (size_t first = 0; first < n_groups; first += per_record, to += format->record_bytes) {
        size_t count = MR_MIN(per_record, n_groups - first);
        if (as_stored) mr_copy_usually(to, row->scales + first * size, count * size, 8);
        for (size_t i = 0; !as_stored && i < count; i++)
            put_fields(to + i * size, format, weight, row, (int32_t)(first + i) * format->group);
    }
}

static void write_two_levels(uint8_t *to, const mr_matrix_format *format, const mr_weight *weight,
                             const grid_row *row)
{
    size_t size = (size_t)(MR_RECORD_COLUMNS / format->group) * format->group_bytes;
    size_t left = mr_weight_subscale_pitch(weight);
    const uint8_t *subscales = row->subscales;
    int shift = __builtin_ctz(weight->group_columns);
    assert(subscales && row->scales);
    for (int32_t column = 0; column < weight->columns; to += format->record_bytes) {
        mr_copy_usually(to + format->groups_at, subscales, MR_MIN(size, left), 8);
        subscales += MR_MIN(size, left), left -= MR_MIN(size, left);
        uint8_t *field = to + format->super_groups_at;
        for (int32_t end = MR_MIN(column + MR_RECORD_COLUMNS, weight->columns); column < end;
             column += format->super_group, field += format->offsets ? 4 : 2) {
            size_t at = 2 * (size_t)(column >> shift);
            memcpy(field, row->scales + at, 2);
            if (row->offsets) memcpy(field + 2, row->offsets + at, 2);
        }
    }
}

static void write_row_of_high_bits(uint8_t *to, const mr_matrix_format *format,
                                   const uint8_t *elements)
{
    size_t size = mr_code_bytes(format->code, format->columns);
    size_t step = mr_code_bytes(format->code, MR_RECORD_COLUMNS), at = 0;
    for (int32_t column = 0; column < format->columns;
         column += MR_RECORD_COLUMNS, to += format->record_bytes, at += step) {
        const void *from = elements + at;
        size_t count = MR_MIN(format->columns - column, MR_RECORD_COLUMNS);
        if (format->code == MR_CODE_IQ3)
            write_iq3_high_bits((void *)to, from, count);
        else
            write_plane((void *)to, (elements_at){from, count, size - at}, format->code, true);
    }
}

static const uint8_t *row_of(const void *grid, size_t row, size_t row_bytes)
{
    return grid ? (const uint8_t *)grid + row * row_bytes : NULL;
}

mr_status mr_repack_scales(void *out, const mr_transfer *transfer, size_t first, size_t count,
                           mr_buffer scratch[2], mr_error *err)
{
    const mr_weight *weight = transfer->source;
    const mr_matrix_format *format = transfer->layout;
    /* The rows of the checkpoint's scale grid that cover these, each of which serves `repeats`. */
    size_t repeats = MR_MAX(1, weight->group_rows / format->scale_rows);
    size_t top = first / repeats, end = (first + count - 1) / repeats + 1;
    size_t across = mr_weight_grid_columns(weight);
    size_t row_bytes = across * mr_float_size(weight->scale_type);
    size_t skipped = top * row_bytes, size = (end - top) * row_bytes;
    const void *scales, *offsets, *elements = NULL;
    MR_TRY(
        mr_span_view(&scales, mr_span_part(weight->scales, skipped, size), &scratch[0], NULL, err));
    MR_TRY(mr_span_view(&offsets, mr_span_part(weight->offsets, skipped, size), &scratch[1], NULL,
                        err));

    memset(out, 0, count * format->scale_pitch);
    for (size_t row = 0; row < count; row++) {
        size_t own = (first + row) / repeats;
        grid_row grids = {row_of(scales, own - top, row_bytes),
                          row_of(offsets, own - top, row_bytes), row_of(weight->zeros, own, across),
                          row_of(weight->subscales, own, mr_weight_subscale_pitch(weight))};
        (format->subscale_type ? write_two_levels : write_one_level)(
            (uint8_t *)out + row * format->scale_pitch, format, weight, &grids);
    }

    if (format->high_bits) MR_TRY(view_elements(&elements, weight, first, count, scratch, err));
    for (size_t row = 0; elements && row < count; row++)
        write_row_of_high_bits((uint8_t *)out + row * format->scale_pitch, format,
                               row_of(elements, row, mr_weight_row_bytes(weight)));
    return MR_OK;
}

/* ---- Deferred weights ------------------------------------------------------------------------ */

mr_status mr_repack_deferred(void *out, const mr_transfer *transfer, size_t first, size_t count,
                             mr_buffer scratch[2], mr_error *err)
{
    /* Few enough that they stay in the L2 cache, and that malloc() reuses their pages. */
    enum { SLAB_BYTES = 96 << 10 };
    size_t step = MR_DIVIDE_UP(SLAB_BYTES, transfer->row_bytes + transfer->second_row_bytes);
    char *elements = out, *scales = elements + count * transfer->row_bytes;
    mr_status status = MR_OK;
    for (size_t done = 0; status == MR_OK && done < count; done += step) {
        size_t n = MR_MIN(step, count - done);
        mr_weight slab;
        mr_arena arena = {0};
        const mr_transfer own = {.source = &slab, .layout = transfer->layout};
        mr_interval rows = {(int32_t)(first + done), (int32_t)n};
        status = mr_weight_repack(&slab, transfer->source, rows, &arena, NULL, err);
        if (status == MR_OK)
            status =
                mr_repack_elements(elements + done * transfer->row_bytes, &own, 0, n, scratch, err);
        if (status == MR_OK)
            status = mr_repack_scales(scales + done * transfer->second_row_bytes, &own, 0, n,
                                      scratch, err);
        mr_arena_release(&arena);
    }
    return status;
}
