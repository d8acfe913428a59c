/* The loops over quantised weights, for the same instruction sets as simd.h. The GEMV dequantises
 * in registers what read_stored_rows() would write out for multiply(), and so gives their bits. */
#pragma once

#include "backend/cpu/simd.h"

enum {
    STEP = 32,      /* columns, which are whole runs in every code */
    MIN_GROUP = 16, /* columns with the same terms */
    CHUNK = 64,     /* groups whose terms are widened at a time */
};

/* Vector `index` of a step's elements of 2 to 6 bits, with anything in the bits above each. It
 * reads nothing outside the step. */
INLINE ints load_packed(const uint8_t *step, int bits, int index);

/* ---- Terms ----------------------------------------------------------------------------------- */

/* What weight.h's formula comes to for a weight. */
typedef enum formula {
    SCALED,   /* element * scale */
    AFFINE,   /* element * scale + other, where the product is exact and so may be fused */
    CENTRED,  /* (element - other) * scale */
    FACTORED, /* element * scale * other */
    RARE,
} formula;

static formula formula_of(const mr_weight *weight)
{
    bool zero = weight->zeros || weight->zero, offset = weight->offsets.data;
    bool factor = weight->row_factors && weight->group_rows; /* or else it serves as the scale */
    bool exact = weight->group_rows && weight->scale_type != MR_F32;
    if (zero + offset + factor > 1 || !weight->scales.data != !weight->group_rows) return RARE;
    if (zero || offset) return exact ? AFFINE : zero ? CENTRED : RARE;
    return factor ? FACTORED : SCALED;
}

/* What is worked out once for all of a weight's rows. With subscales, a group is a subgroup. */
typedef struct reader {
    const mr_weight *weight;
    formula kind;
    int shift;                  /* from a column to its group */
    int super_shift;            /* from a group to its entry in the grid of scales */
    size_t n_groups, n_entries; /* in a row, and in a row of that grid */
    size_t all_entries, row_bytes;
} reader;

static reader make_reader(const mr_weight *weight)
{
    reader r = {weight,
                formula_of(weight),
                .shift = 31,
                .n_groups = 1,
                .n_entries = mr_weight_grid_columns(weight),
                .row_bytes = mr_weight_row_bytes(weight)};
    r.all_entries = mr_weight_grid_rows(weight) * r.n_entries;
    uint32_t size = weight->subscale_type ? weight->subgroup_columns : weight->group_columns;
    if (weight->columns % STEP) r.kind = RARE;
    if (!weight->subscale_type && r.n_entries <= 1) return r;

    r.shift = __builtin_ctz(size);
    r.super_shift = __builtin_ctz(weight->group_columns) - r.shift;
    r.n_groups = MR_DIVIDE_UP((size_t)weight->columns, size);
    if (size < MIN_GROUP || weight->group_columns != 1 << (r.shift + r.super_shift)) r.kind = RARE;
    return r;
}

/* The `size` bytes at `offset` in an array of `total`, or a copy of as many as there are. */
INLINE const uint8_t *within(uint8_t spare[sizeof(floats)], const void *array, size_t offset,
                             size_t size, size_t total)
{
    const uint8_t *from = (const uint8_t *)array + offset;
    if (__builtin_expect(offset + size <= total, true)) return from;
    return memcpy(memset(spare, 0, size), from, total - offset);
}

/* A vector of the scales or of the offsets, from entry `first` on. */
INLINE floats read_grid(const reader *r, const void *grid, size_t first)
{
    uint8_t spare[sizeof(floats)];
    mr_float_type type = r->weight->scale_type;
    size_t size = mr_float_size(type);
    const uint8_t *bytes = within(spare, grid, first * size, LANES * size, r->all_entries * size);
    if (type == MR_F16) return decode(bytes, MR_CODE_F16);
    if (type == MR_BF16) return decode(bytes, MR_CODE_BF16);
    if (type == MR_F32) return decode(bytes, MR_CODE_F32);
    if (type == MR_E4M3) return decode(bytes, MR_CODE_E4M3);
    if (type == MR_E5M2) return decode(bytes, MR_CODE_E5M2);
    ints codes = load_bytes(bytes, false); /* E8M0 has no zero, and its last code is a NaN */
    return (floats)(codes << 23 | (((codes == 0) | (codes == 255)) & 1 << 22));
}

/* Turns entries of the grids into the terms of a row's groups from `first` on. */
INLINE void apply_subscales(floats *scales, floats *offsets, const reader *r, size_t row,
                            size_t first)
{
    static const int32_t LANE[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    uint8_t spare[sizeof(floats)];
    mr_subscale_type type = r->weight->subscale_type;
    size_t size = mr_subscale_size(type);
    const uint8_t *bytes = within(spare, r->weight->subscales, (row * r->n_groups + first) * size,
                                  LANES * size, r->weight->rows * r->n_groups * size);
    ints entry = (ints)load(LANE) >> r->super_shift;
    if (type == MR_SUBSCALE_INT8) {
        *scales = permute(*scales, entry) * to_floats(load_bytes(bytes, true));
        return;
    }
    int width = 4 * (int)size;
    ints pairs = size == 1 ? load_bytes(bytes, false) : widen(load_shorts(bytes));
    *scales = permute(*scales, entry) * to_floats(pairs & ((1 << width) - 1));
    *offsets = permute(*offsets, entry) * to_floats(pairs >> width);
}

typedef struct terms {
    _Alignas(floats) float scales[CHUNK], others[CHUNK];
} terms;

/* The terms of up to CHUNK groups from `first` on, in each of `count` rows. */
TARGET static void read_terms(terms *out, const reader *shared, size_t first_row, size_t count,
                              size_t first)
{
    const reader r = *shared; /* a copy, which stores cannot touch */
    const mr_weight *weight = r.weight;
    size_t n_groups = MR_MIN(r.n_groups - first, (size_t)CHUNK);
    for (size_t row = first_row; row < first_row + count; row++, out++) {
        size_t start = (weight->group_rows > 1 ? row / weight->group_rows : row) * r.n_entries;
        floats factor = splat(weight->row_factors ? weight->row_factors[row] : 1);
        for (size_t i = 0; i < n_groups; i += LANES) {
            uint8_t spare[sizeof(floats)];
            size_t at = start + ((first + i) >> r.super_shift);
            floats scales = r.n_entries ? read_grid(&r, weight->scales.data, at) : factor;
            floats others = r.kind == FACTORED ? factor : splat((float)weight->zero);
            if (weight->offsets.data) others = read_grid(&r, weight->offsets.data, at);
            if (weight->zeros)
                others =
                    decode(within(spare, weight->zeros, at, LANES, r.all_entries), MR_CODE_UINT8);
            if (weight->subscale_type) apply_subscales(&scales, &others, &r, row, first + i);
            if (r.kind == AFFINE && !weight->offsets.data) others *= -scales;
            store(out->scales + i, scales), store(out->others + i, others);
        }
    }
}

/* The end of the columns whose terms read_terms() gives. */
INLINE size_t chunk_end(const reader *r, size_t first_group)
{
    return MR_MIN((first_group + CHUNK) << r->shift, (size_t)r->weight->columns);
}

/* ---- Elements -------------------------------------------------------------------------------- */

static const float E2M1_VALUES[16] = {0,     0.5f,  1,  1.5f,  2,  3,  4,  6,
                                      -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};

/* The elements of a step. E2M1 comes here as a table. */
INLINE void decode_step(floats out[STEP / LANES], const uint8_t *step, mr_code code,
                        const float table[16])
{
    uint32_t nibbles[STEP / 8];
    int bits = mr_code_bits(code);
    if (code == MR_CODE_IQ3) {
        unrolled_for (size_t j = 0; j < STEP / 8; j++)
            nibbles[j] = mr_iq3_nibbles((const mr_iq3_run *)step, j);
        step = (const uint8_t *)nibbles, bits = 4;
    }
    unrolled_for (int i = 0; i < STEP / LANES; i++)
        out[i] = bits == 8                 ? decode(step + i * LANES, code)
                 : mr_code_has_table(code) ? look_up(table, load_packed(step, bits, i))
                                           : from_low_bits(load_packed(step, bits, i), bits);
}

/* The values of the step at `column`, which is counted from the start of the chunk. */
INLINE void dequantize_step(floats out[STEP / LANES], const uint8_t *step, mr_code code,
                            const float table[16], formula kind, const terms *t, size_t column,
                            int shift)
{
    decode_step(out, step, code, table);
    unrolled_for (int i = 0; i < STEP / LANES; i++) {
        size_t group = (column + i * LANES / MIN_GROUP * MIN_GROUP) >> shift;
        floats scale = splat(t->scales[group]), other = splat(t->others[group]);
        out[i] = kind == AFFINE     ? multiply_add(out[i], scale, other)
                 : kind == CENTRED  ? (out[i] - other) * scale
                 : kind == FACTORED ? out[i] * scale * other
                                    : out[i] * scale;
    }
}

/* ---- Rows ------------------------------------------------------------------------------------ */

INLINE void read_row(float *values, const reader *r, mr_code code, const float table[16],
                     formula kind, size_t row)
{
    const uint8_t *step = (const uint8_t *)r->weight->elements.data + row * r->row_bytes;
    int shift = r->shift;
    for (size_t group = 0; group < r->n_groups; group += CHUNK) {
        terms t;
        read_terms(&t, r, row, 1, group);
        for (size_t c = 0, count = chunk_end(r, group) - (group << shift); c < count; c += STEP) {
            floats weights[STEP / LANES];
            dequantize_step(weights, step, code, table, kind, &t, c, shift);
            unrolled_for (int i = 0; i < STEP / LANES; i++) store(values + i * LANES, weights[i]);
            step += mr_code_bytes(code, STEP), values += STEP;
        }
    }
}

/* BLOCK_ROWS adjacent rows times x. */
INLINE row_sums multiply_rows(const float *x, const reader *r, mr_code code, const float table[16],
                              formula kind, size_t first)
{
    size_t row_bytes = r->row_bytes, step_bytes = mr_code_bytes(code, STEP);
    const uint8_t *step = (const uint8_t *)r->weight->elements.data + first * row_bytes;
    uintptr_t ahead = (uintptr_t)step + BLOCK_ROWS * row_bytes; /* as in multiply_block() */
    floats sums[BLOCK_ROWS] = {0};
    int shift = r->shift;
    for (size_t group = 0; group < r->n_groups; group += CHUNK) {
        terms t[BLOCK_ROWS];
        read_terms(t, r, first, BLOCK_ROWS, group);
        for (size_t c = 0, count = chunk_end(r, group) - (group << shift); c < count; c += STEP) {
            unrolled_for (size_t at = 0; at < BLOCK_ROWS * step_bytes; at += 64)
                __builtin_prefetch((const void *)(ahead + at));
            unrolled_for (int row = 0; row < BLOCK_ROWS; row++) {
                floats weights[STEP / LANES];
                dequantize_step(weights, step + row * row_bytes, code, table, kind, &t[row], c,
                                shift);
                unrolled_for (int i = 0; i < STEP / LANES; i++)
                    sums[row] = multiply_add(weights[i], load(x + i * LANES), sums[row]);
            }
            step += step_bytes, ahead += BLOCK_ROWS * step_bytes, x += STEP;
        }
    }
    return add_lanes(sums);
}

/* Asks for some rows' values, or if there is an x, for their products with it. */
typedef struct job {
    float *out;
    const mr_weight *weight;
    int32_t first_row, n_rows;
    const float *x;
} job;

INLINE bool run_format(const job *p, const reader *r, mr_code code, formula kind)
{
    float table[16];
    memcpy(table, r->weight->code == MR_CODE_E2M1 ? E2M1_VALUES : r->weight->table, sizeof table);
    for (size_t done = 0; !p->x && done < (size_t)p->n_rows; done++)
        read_row(p->out + done * r->weight->columns, r, code, table, kind, p->first_row + done);
    for (int32_t done = 0; p->x && done < p->n_rows; done += BLOCK_ROWS) {
        int32_t at = MR_MIN(done, p->n_rows - BLOCK_ROWS); /* the last block may overlap */
        row_sums totals = multiply_rows(p->x, r, code, table, kind, p->first_row + at);
        memcpy(p->out + at, &totals, sizeof totals);
    }
    return true;
}

/* With a constant code and formula, each call compiles to loops of its own. Returns false for a
 * format that has none. */
TARGET static bool run(const job *p)
{
    const reader r = make_reader(p->weight);
    mr_code code = p->weight->code == MR_CODE_E2M1 ? MR_CODE_TABLE4 : p->weight->code;
#define FORMAT(own_code, own_kind)                                                                 \
    if (code == MR_CODE_##own_code && r.kind == (own_kind))                                        \
    return run_format(p, &r, MR_CODE_##own_code, own_kind)
    FORMAT(E4M3, SCALED);
    FORMAT(E5M2, SCALED);
    FORMAT(INT8, SCALED);
    FORMAT(UINT8, AFFINE);
    FORMAT(UINT8, CENTRED);
    FORMAT(UINT6, AFFINE);
    FORMAT(UINT5, AFFINE);
    FORMAT(UINT4, AFFINE);
    FORMAT(UINT4, CENTRED);
    FORMAT(UINT3, AFFINE);
    FORMAT(UINT2, AFFINE);
    FORMAT(TABLE4, SCALED);
    FORMAT(TABLE4, FACTORED);
    FORMAT(IQ3, SCALED);
#undef FORMAT
    return false;
}

TARGET static void read_stored_rows(float *values, const mr_weight *weight, int32_t first_row,
                                    int32_t n_rows)
{
    if (!run(&(job){values, weight, first_row, n_rows, NULL}))
        mr_cpu_plain_kernels()->read_stored_rows(values, weight, first_row, n_rows);
}

TARGET static bool gemv(float *y, const mr_weight *weight, int32_t first_row, int32_t n_rows,
                        const float *x)
{
    return n_rows >= BLOCK_ROWS && run(&(job){y, weight, first_row, n_rows, x});
}
