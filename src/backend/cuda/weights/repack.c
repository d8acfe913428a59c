#include "backend/cuda/weights/repack.h"

#include "backend/cuda/weights/format.h"

/* ---- Bit planes ------------------------------------------------------------------------------ */

/* The 8 elements at the low end of `word`, one to a byte. */
static inline uint64_t to_bytes(uint64_t word, int bits)
{
    uint64_t four = (1u << 4 * bits) - 1, two = ((1u << 2 * bits) - 1) * 0x0000000100000001u,
             one = ((1u << bits) - 1) * 0x0001000100010001u;
    word = (word & four) | (word >> 4 * bits & four) << 32;
    word = (word & two) | (word >> 2 * bits & two) << 16;
    return (word & one) | (word >> bits & one) << 8;
}

static inline uint32_t to_nibbles(uint64_t bytes)
{
    bytes = (bytes | bytes >> 4) & 0x00FF00FF00FF00FFu;
    bytes = (bytes | bytes >> 8) & 0x0000FFFF0000FFFFu;
    return (uint32_t)(bytes | bytes >> 16);
}

/* Writes the plane of `count` bits from bit `first` on, for `columns` elements. */
static void write_plane(uint32_t *restrict plane, const uint8_t *restrict elements, mr_code code,
                        size_t columns, int first, int count)
{
    int bits = mr_code_bits(code);
    size_t size = mr_code_bytes(code, columns);
    uint64_t mask = ((1u << count) - 1) * 0x0101010101010101u;
    for (size_t vec = 0, at = 0; at < size; vec++, at += bits) {
        uint64_t word = 0;
        mr_copy_usually(&word, elements + at, MR_MIN(size - at, sizeof word), sizeof word);
        size_t place = vec / 4 * count;
        plane[place / 4 * 4 + vec % 4] |= to_nibbles(to_bytes(word, bits) >> first & mask)
                                          << place % 4;
    }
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
            write_plane(to, from, weight->code, weight->columns, 0, format->bits);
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
    if (format->zeros) {
        float zero = row->zeros[index];
        mr_narrow(to, format->scale_type, &zero, 1);
        to += mr_float_size(format->scale_type);
    }
    if (format->offsets) put_field(to, format->scale_type, weight, row->offsets, index);
}

/* The scales in the record for `count` columns from `first`. */
static void write_record(uint8_t *record, const mr_matrix_format *format, const mr_weight *weight,
                         const grid_row *row, int32_t first, int32_t count)
{
    uint8_t *to = record + format->groups_at;
    int32_t step = format->group, size = format->group_bytes;
    if (format->subscale_type) {
        mr_copy_usually(to, row->subscales + (size_t)(first / step) * size,
                        (size_t)MR_DIVIDE_UP(count, step) * size, 8);
        to = record + format->super_groups_at;
        step = format->super_group, size = 2 + 2 * format->offsets;
    }
    for (int32_t column = first; column < first + count; column += step, to += size)
        put_fields(to, format, weight, row, column);
}

static void write_row_of_scales(uint8_t *to, const mr_matrix_format *format,
                                const mr_weight *weight, const grid_row *row)
{
    bool as_stored = row->scales && !format->high_bits && !format->zeros && !format->offsets &&
                     !format->subscale_type && format->group == weight->group_columns &&
                     format->scale_type == weight->scale_type;
    if (as_stored) memcpy(to, row->scales, mr_weight_grid_columns(weight) * format->group_bytes);
    for (int32_t column = 0; !as_stored && column < weight->columns;
         column += MR_RECORD_COLUMNS, to += format->record_bytes)
        write_record(to, format, weight, row, column,
                     MR_MIN(weight->columns - column, MR_RECORD_COLUMNS));
}

static void write_row_of_high_bits(uint8_t *to, const mr_matrix_format *format,
                                   const uint8_t *elements)
{
    for (int32_t column = 0; column < format->columns;
         column += MR_RECORD_COLUMNS, to += format->record_bytes) {
        const void *from = elements + mr_code_bytes(format->code, column);
        size_t count = MR_MIN(format->columns - column, MR_RECORD_COLUMNS);
        if (format->code == MR_CODE_IQ3)
            write_iq3_high_bits((void *)to, from, count);
        else
            write_plane((void *)to, from, format->code, count, format->bits, format->high_bits);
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
        write_row_of_scales((uint8_t *)out + row * format->scale_pitch, format, weight, &grids);
    }

    if (format->high_bits) MR_TRY(view_elements(&elements, weight, first, count, scratch, err));
    for (size_t row = 0; elements && row < count; row++)
        write_row_of_high_bits((uint8_t *)out + row * format->scale_pitch, format,
                               row_of(elements, row, mr_weight_row_bytes(weight)));
    return MR_OK;
}
