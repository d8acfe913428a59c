/* The loops over quantised weights, for the same instruction sets as simd.h. The GEMV dequantises
 * in registers what read_stored_rows() would write out for multiply(), and so gives their bits. */
#pragma once

#include "backend/cpu/simd.h"

enum {
    STEP = 32,             /* columns, which are whole runs in every code */
    CHUNK = 128,           /* terms of a row that are widened at a time */
    ROW_TERMS = 2 * CHUNK, /* floats: so many scales, and then as many of the other term */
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

/* What a set of loops is compiled for. A row has terms for every `span` columns, 16 or 32, so wider
 * groups repeat theirs. */
typedef struct format {
    mr_code code;
    formula kind;
    size_t span;
} format;

static bool has_format(const mr_weight *weight, formula kind, format f)
{
    mr_code code = weight->code == MR_CODE_E2M1 ? MR_CODE_TABLE4 : weight->code;
    bool fits = kind == f.kind || (kind == AFFINE && f.kind == CENTRED && !weight->offsets.data);
    if (code != f.code || !fits || weight->columns % STEP) return false;
    size_t group = weight->group_columns;
    if (weight->subscale_type) return (size_t)weight->subgroup_columns == f.span;
    return !group || group >= (size_t)weight->columns ||
           (group >= f.span && !(group & (group - 1)));
}

/* What is worked out once for all of a weight's rows. */
typedef struct reader {
    const mr_weight *weight;
    size_t row_bytes, n_terms;     /* in a row */
    size_t n_entries, all_entries; /* in a row of the grid, and in all of it */
    int shift;                     /* from a term to its entry */
    bool only_f16_scales;
} reader;

static reader make_reader(const mr_weight *weight, format f)
{
    reader r = {weight, mr_weight_row_bytes(weight), weight->columns / f.span,
                .n_entries = mr_weight_grid_columns(weight)};
    r.all_entries = mr_weight_grid_rows(weight) * r.n_entries;
    r.shift = r.n_entries > 1 ? __builtin_ctz(weight->group_columns / f.span) : 31;
    r.only_f16_scales = r.n_entries == r.n_terms && weight->scale_type == MR_F16 &&
                        weight->group_rows == 1 && !weight->subscale_type && !weight->zeros &&
                        !weight->offsets.data && f.kind <= AFFINE && f.code != MR_CODE_E4M3;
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

/* Multiplies by the subscales from number `first` on. */
INLINE void apply_subscales(floats *scales, floats *offsets, const reader *r, size_t first)
{
    uint8_t spare[sizeof(floats)];
    mr_subscale_type type = r->weight->subscale_type;
    size_t size = mr_subscale_size(type);
    const uint8_t *bytes = within(spare, r->weight->subscales, first * size, LANES * size,
                                  r->weight->rows * r->n_terms * size);
    if (type == MR_SUBSCALE_INT8) {
        *scales *= decode(bytes, MR_CODE_INT8);
        return;
    }
    int width = 4 * (int)size;
    ints pairs = size == 1 ? load_bytes(bytes, false) : widen(load_shorts(bytes));
    *scales *= to_floats(pairs & ((1 << width) - 1));
    *offsets *= to_floats(pairs >> width);
}

/* read_terms() for the commonest grid, as of Q8_0 and Q4_0: an F16 scale for each term, and nothing
 * else. Without the other cases' branches, their GEMV is a twentieth faster. */
INLINE void read_f16_scales(float *restrict out, const reader *r, size_t first, size_t n_rows,
                            size_t count)
{
    const void *scales = r->weight->scales.data;
    float zero = (float)r->weight->zero;
    for (size_t row = 0; row < n_rows; row++, out += ROW_TERMS, first += r->n_entries) {
        for (size_t i = 0; i < count; i += LANES) {
            uint8_t spare[sizeof(floats)];
            floats own = decode(
                within(spare, scales, 2 * (first + i), 2 * LANES, 2 * r->all_entries), MR_CODE_F16);
            store(out + i, own), store(out + CHUNK + i, own * -zero);
        }
    }
}

/* Up to CHUNK terms from `first` on, in each of `n_rows` rows. Returns how many. */
TARGET __attribute__((noinline)) static size_t read_terms(float *restrict out,
                                                          const reader *restrict r, format f,
                                                          size_t first_row, size_t n_rows,
                                                          size_t first)
{
    static const int32_t LANE[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const mr_weight *weight = r->weight;
    formula kind = f.kind;
    size_t count = MR_MIN(r->n_terms - first, (size_t)CHUNK);
    if (r->only_f16_scales) {
        read_f16_scales(out, r, first_row * r->n_entries + first, n_rows, count);
        return count;
    }
    ints entries = (ints)load(LANE) >> r->shift;
    for (size_t row = first_row; row < first_row + n_rows; row++, out += ROW_TERMS) {
        size_t start = (weight->group_rows > 1 ? row / weight->group_rows : row) * r->n_entries;
        floats factor = splat(weight->row_factors ? weight->row_factors[row] : 1);
        for (size_t i = 0; i < count; i += LANES) {
            uint8_t spare[sizeof(floats)];
            size_t at = start + ((first + i) >> r->shift);
            floats scales =
                r->n_entries ? permute(read_grid(r, weight->scales.data, at), entries) : factor;
            floats others = kind == FACTORED ? factor : splat((float)weight->zero);
            bool has_offsets = kind == AFFINE && weight->offsets.data;
            if (has_offsets)
                others = permute(read_grid(r, weight->offsets.data, at), entries);
            else if ((kind == AFFINE || kind == CENTRED) && weight->zeros)
                others = permute(
                    decode(within(spare, weight->zeros, at, LANES, r->all_entries), MR_CODE_UINT8),
                    entries);
            if (weight->subscale_type)
                apply_subscales(&scales, &others, r, row * r->n_terms + first + i);
            store(out + i, f.code == MR_CODE_E4M3 ? scales * 256.0f : scales);
            if (kind != SCALED)
                store(out + CHUNK + i, kind == AFFINE && !has_offsets ? others * -scales : others);
        }
    }
    return count;
}

/* ---- Elements -------------------------------------------------------------------------------- */

static const float E2M1_VALUES[16] = {0,     0.5f,  1,  1.5f,  2,  3,  4,  6,
                                      -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};

INLINE floats apply_terms(floats elements, formula kind, const float *term)
{
    floats scale = splat(term[0]), other = splat(kind == SCALED ? 0 : term[CHUNK]);
    return kind == AFFINE     ? multiply_add(elements, scale, other)
           : kind == CENTRED  ? (elements - other) * scale
           : kind == FACTORED ? elements * scale * other
                              : elements * scale;
}

/* The values of a step, whose terms start at `term`. `table` is what the codes of at most 4 bits
 * stand for. */
INLINE void dequantize_step(floats out[STEP / LANES], const uint8_t *step, format f,
                            const float table[16], const float *term)
{
    uint32_t nibbles[STEP / 8];
    int bits = mr_code_bits(f.code);
    if (f.code == MR_CODE_IQ3) {
        unrolled_for (size_t j = 0; j < STEP / 8; j++)
            nibbles[j] = mr_iq3_nibbles((const mr_iq3_run *)step, j);
        step = (const uint8_t *)nibbles, bits = 4;
    }
    unrolled_for (int i = 0; i < STEP / LANES; i++) {
        const float *own = term + i * LANES / f.span;
        if (f.code == MR_CODE_E4M3) /* read_terms() has multiplied the scale by 256 */
            out[i] = apply_terms(small_e4m3(step + i * LANES), f.kind, own);
        else if (bits >= 8)
            out[i] = apply_terms(decode(step + i * LANES * bits / 8, f.code), f.kind, own);
        else if (1 << bits <= LANES) /* the table is one vector, and takes the terms once for all */
            out[i] = permute(apply_terms(load(table), f.kind, own), load_packed(step, bits, i));
        else if (mr_code_has_table(f.code))
            out[i] = apply_terms(look_up(table, load_packed(step, bits, i)), f.kind, own);
        else
            out[i] = apply_terms(from_low_bits(load_packed(step, bits, i), bits), f.kind, own);
    }
}

/* ---- Rows ------------------------------------------------------------------------------------ */

INLINE void read_row(float *values, const reader *r, format f, const float table[16], size_t row)
{
    const uint8_t *step = (const uint8_t *)r->weight->elements.data + row * r->row_bytes;
    for (size_t first = 0; first < r->n_terms; first += CHUNK) {
        _Alignas(floats) float terms[ROW_TERMS];
        const float *end = terms + read_terms(terms, r, f, row, 1, first);
        for (const float *term = terms; term < end; term += STEP / f.span) {
            floats weights[STEP / LANES];
            __builtin_prefetch((const void *)((uintptr_t)step + BLOCK_ROWS * r->row_bytes), 0, 2);
            dequantize_step(weights, step, f, table, term);
            unrolled_for (int i = 0; i < STEP / LANES; i++) store(values + i * LANES, weights[i]);
            step += mr_code_bytes(f.code, STEP), values += STEP;
        }
    }
}

/* BLOCK_ROWS adjacent rows times x. */
INLINE row_sums multiply_rows(const float *x, const reader *r, format f, const float table[16],
                              size_t first_row)
{
    size_t row_bytes = r->row_bytes, step_bytes = mr_code_bytes(f.code, STEP);
    const uint8_t *step = (const uint8_t *)r->weight->elements.data + first_row * row_bytes;
    uintptr_t ahead = (uintptr_t)step + BLOCK_ROWS * row_bytes; /* as in multiply_block() */
    floats sums[BLOCK_ROWS] = {0};
    for (size_t first = 0; first < r->n_terms; first += CHUNK) {
        _Alignas(floats) float terms[BLOCK_ROWS * ROW_TERMS];
        const float *end = terms + read_terms(terms, r, f, first_row, BLOCK_ROWS, first);
        for (const float *term = terms; term < end; term += STEP / f.span) {
            unrolled_for (size_t at = 0; at < BLOCK_ROWS * step_bytes; at += 64)
                __builtin_prefetch((const void *)(ahead + at));
#if LANES > 4 /* otherwise a row is long enough already, and four would be slow to compile */
#pragma GCC unroll 4
#endif
            for (int row = 0; row < BLOCK_ROWS; row++) {
                floats weights[STEP / LANES];
                dequantize_step(weights, step + row * row_bytes, f, table, term + row * ROW_TERMS);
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

INLINE void run_format(const job *p, format f)
{
    const mr_weight *weight = p->weight;
    const reader r = make_reader(weight, f);
    float table[16] = {0};
    for (int i = 0; mr_code_bits(f.code) <= 4 && i < 16; i++)
        table[i] = !mr_code_has_table(f.code)     ? (float)(i % (1 << mr_code_bits(f.code)))
                   : weight->code == MR_CODE_E2M1 ? E2M1_VALUES[i]
                                                  : weight->table[i];
    for (size_t done = 0; !p->x && done < (size_t)p->n_rows; done++)
        read_row(p->out + done * weight->columns, &r, f, table, p->first_row + done);
    for (int32_t done = 0; p->x && done < p->n_rows; done += BLOCK_ROWS) {
        int32_t at = MR_MIN(done, p->n_rows - BLOCK_ROWS); /* the last block may overlap */
        row_sums totals = multiply_rows(p->x, &r, f, table, p->first_row + at);
        memcpy(p->out + at, &totals, sizeof totals);
    }
}

/* The formats that have loops of their own. A weight takes the first that fits. */
// clang-format off
#define FORMATS(X) \
    X(E4M3, SCALED, 32) X(E5M2, SCALED, 32) \
    X(INT8, SCALED, 32) X(UINT8, AFFINE, 32) X(UINT8, CENTRED, 32) X(UINT6, AFFINE, 16) \
    X(UINT5, AFFINE, 32) X(UINT4, AFFINE, 32) X(UINT4, CENTRED, 16) X(UINT3, AFFINE, 16) \
    X(UINT2, AFFINE, 16) X(TABLE4, SCALED, 32) X(TABLE4, FACTORED, 16) X(IQ3, SCALED, 32)
// clang-format on

#define DEFINE(code, kind, span)                                                                   \
    TARGET static void run_##code##_##kind(const job *p)                                           \
    {                                                                                              \
        run_format(p, (format){MR_CODE_##code, kind, span});                                       \
    }
FORMATS(DEFINE)

/* Returns false for a weight that has none of the formats. */
static bool run(const job *p)
{
#define ENTRY(code, kind, span) {{MR_CODE_##code, kind, span}, run_##code##_##kind},
    static const struct {
        format format;
        void (*run)(const job *p);
    } LOOPS[] = {FORMATS(ENTRY)};
    formula kind = formula_of(p->weight);
    for (size_t i = 0; i < MR_COUNT(LOOPS); i++) {
        if (!has_format(p->weight, kind, LOOPS[i].format)) continue;
        LOOPS[i].run(p);
        return true;
    }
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
