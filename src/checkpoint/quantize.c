/* Quantising on load: round-to-nearest (RTN), with no calibration.
 *
 * A row is taken in pieces of one fixed length, the last padded with zeros, and the loops over a
 * piece have no branches, so that compilers make vector code of them. Magnitudes are compared as
 * integers, which also lets an infinity or a NaN come out as the largest. */
#include <math.h>
#include <stdatomic.h>

#include "base/error.h"
#include "checkpoint/dialect.h"
#include "checkpoint/random.h"

/* A large matrix, such as an LM head, is read from its file this much at a time. */
enum { SLAB_BYTES = 64 << 20 };

enum { PIECE = 128, INT4_GROUP = 128, NF4_BLOCK = 64, BAND = 16 /* rows */ };

#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__) && !defined(__clang__)
#define VECTORIZED __attribute__((target_clones("avx2", "default"), flatten))
#else
#define VECTORIZED
#endif

typedef struct quantizer {
    mr_weight from; /* a slab: some rows of the plain matrix, from first_row on */
    const mr_weight *to;
    size_t first_row;
    mr_quantize format;
    uint8_t *elements, *scales, *zeros;
    float *row_factors;
    atomic_bool not_finite;
} quantizer;

/* `mask` is all ones or all zeros. */
static inline uint32_t pick(uint32_t mask, uint32_t if_set, uint32_t otherwise)
{
    return (if_set & mask) | (otherwise & ~mask);
}

static inline float from_f16(uint16_t code)
{
    uint32_t fields = (uint32_t)(code & 0x7FFF) << 13, normal = fields + (112u << 23);
    uint32_t subnormal = mr_f32_bits(mr_f32_from_bits(fields + (113u << 23)) - 0x1p-14f);
    uint32_t bits = pick(-(fields < 1u << 23), subnormal, normal);
    return mr_f32_from_bits(bits | (-(fields >= 31u << 23) & 0x7F800000) | (code & 0x8000u) << 16);
}

/* mr_to_e4m3() and mr_to_e2m1() without their branches. */
static inline uint32_t to_small_float(float value, int bits, int mantissa, int bias, float largest)
{
    int32_t dropped = 23 - mantissa, limit = mr_f32_bits(largest);
    int32_t magnitude = MR_MIN((int32_t)(mr_f32_bits(value) & 0x7FFFFFFF), limit);
    uint32_t shifter = (uint32_t)(128 - bias + dropped) << 23;
    uint32_t subnormal = mr_f32_bits(mr_f32_from_bits(magnitude) + mr_f32_from_bits(shifter));
    uint32_t rebased = magnitude - ((uint32_t)(127 - bias) << 23);
    uint32_t normal = (rebased + (1u << (dropped - 1)) - 1 + (rebased >> dropped & 1)) >> dropped;
    return mr_f32_bits(value) >> 31 << (bits - 1) |
           pick(-(magnitude < (128 - bias) << 23), subnormal - shifter, normal);
}

static inline uint32_t to_e4m3(float value)
{
    return to_small_float(value, 8, 3, 7, MR_E4M3_MAX);
}

/* The largest of zero and the values, once `keep` and then `flip` are applied to their bits. */
static inline float largest_of(const float *values, int count, uint32_t keep, uint32_t flip)
{
    int32_t largest = 0;
    for (int i = 0; i < count; i++) {
        int32_t bits = (mr_f32_bits(values[i]) & keep) ^ flip;
        largest = MR_MAX(largest, bits);
    }
    return mr_f32_from_bits(largest);
}

static inline float largest_magnitude(const float *values, int count)
{
    return largest_of(values, count, 0x7FFFFFFF, 0);
}

static inline size_t load_piece(float *restrict values, const mr_weight *weight, size_t row,
                                size_t first)
{
    size_t count = MR_MIN(PIECE, weight->columns - first), size = mr_code_bits(weight->code) / 8;
    const char *from = (const char *)weight->elements.data + (row * weight->columns + first) * size;
    if (weight->code == MR_CODE_F32) {
        if (count < PIECE) memset(values, 0, PIECE * sizeof *values);
        mr_copy_usually(values, from, count * size, PIECE * sizeof *values);
        return count;
    }
    uint16_t codes[PIECE] = {0};
    mr_copy_usually(codes, from, count * size, sizeof codes);
    if (weight->code == MR_CODE_BF16)
        for (int i = 0; i < PIECE; i++) values[i] = mr_from_bf16(codes[i]);
    else
        for (int i = 0; i < PIECE; i++) values[i] = from_f16(codes[i]);
    return count;
}

static inline float row_magnitude(const mr_weight *weight, size_t row)
{
    float values[PIECE];
    uint32_t largest = 0;
    for (size_t first = 0; first < (size_t)weight->columns; first += PIECE) {
        load_piece(values, weight, row, first);
        uint32_t bits = mr_f32_bits(largest_magnitude(values, PIECE));
        largest = MR_MAX(largest, bits);
    }
    return mr_f32_from_bits(largest);
}

/* A scale of zero belongs to values that are all zero, or too small to tell from it. */
static inline float divisor(float scale)
{
    return scale > 0 ? scale : INFINITY;
}

/* Stores a 16-bit scale, and returns what it became. */
static inline float store_scale(const quantizer *job, size_t group, float scale)
{
    bool is_f16 = job->to->scale_type == MR_F16;
    uint16_t code = is_f16 ? mr_to_f16(scale) : mr_to_bf16(MR_MIN(scale, 0x1.FEp127f));
    memcpy(job->scales + group * sizeof code, &code, sizeof code);
    return is_f16 ? from_f16(code) : mr_from_bf16(code);
}

/* The range of a group includes zero, so that its zero point is one of the codes. */
static inline void encode_int4(int32_t *restrict codes, const float *values, const quantizer *job,
                               size_t group)
{
    float above = largest_of(values, INT4_GROUP, UINT32_MAX, 0);
    float below = largest_of(values, INT4_GROUP, UINT32_MAX, 0x80000000);
    float scale = divisor(store_scale(job, group, above / 15 + below / 15));
    int32_t zero = lrintf(fminf(below / scale, 15));
    job->zeros[group] = zero;
    for (int i = 0; i < INT4_GROUP; i++) {
        /* Adding 1.5 * 2^23 leaves the rounded quotient in the low bits. */
        int32_t code = mr_f32_bits(values[i] / scale + 0x1.8p23f) - mr_f32_bits(0x1.8p23f) + zero;
        codes[i] = MR_MIN(MR_MAX(code, 0), 15);
    }
}

static inline void encode_nf4(int32_t *restrict codes, const float *values, const quantizer *job,
                              size_t group)
{
    float scale = divisor(store_scale(job, group, largest_magnitude(values, NF4_BLOCK)));
    float bounds[15];
    for (int j = 0; j < 15; j++) bounds[j] = (mr_nf4_table[j] + mr_nf4_table[j + 1]) / 2;
    for (int i = 0; i < NF4_BLOCK; i++) {
        float ratio = values[i] / scale;
        int32_t code = 0;
#pragma GCC unroll 15
        for (int j = 0; j < 15; j++) code += ratio > bounds[j];
        codes[i] = code;
    }
}

static inline void encode_nvfp4(int32_t *restrict codes, const float *values, const quantizer *job,
                                size_t group, float global)
{
    uint8_t code =
        to_e4m3(largest_magnitude(values, MR_NVFP4_BLOCK) / divisor(MR_E2M1_MAX * global));
    job->scales[group] = code;
    /* E4M3 is F16 with a smaller bias and fewer bits. */
    float scale = divisor(from_f16(code << 7) * 256 * global);
    for (int i = 0; i < MR_NVFP4_BLOCK; i++)
        codes[i] = to_small_float(values[i] / scale, 4, 1, 1, MR_E2M1_MAX);
}

static inline void encode_piece(int32_t *restrict codes, const float *values, size_t count,
                                const quantizer *job, size_t row, size_t first)
{
    if (job->format == MR_QUANTIZE_FP8) {
        float scale = divisor(job->row_factors[row]);
        for (int i = 0; i < PIECE; i++) codes[i] = to_e4m3(values[i] / scale);
        return;
    }
    uint32_t width = job->to->group_columns;
    size_t group = row * mr_weight_grid_columns(job->to) + (uint32_t)first / width;
    for (size_t at = 0; at < count; at += width, group++) {
        if (job->format == MR_QUANTIZE_INT4)
            encode_int4(codes + at, values + at, job, group);
        else if (job->format == MR_QUANTIZE_NF4)
            encode_nf4(codes + at, values + at, job, group);
        else
            encode_nvfp4(codes + at, values + at, job, group, job->row_factors[row]);
    }
}

static inline void encode_row(const quantizer *job, size_t row)
{
    uint8_t *to = job->elements + row * mr_weight_row_bytes(job->to), bytes[PIECE];
    float values[PIECE];
    int32_t codes[PIECE] = {0};
    for (size_t first = 0; first < (size_t)job->from.columns; first += PIECE) {
        size_t count = load_piece(values, &job->from, row - job->first_row, first);
        encode_piece(codes, values, count, job, row, first);
        if (job->format == MR_QUANTIZE_FP8) {
            for (int i = 0; i < PIECE; i++) bytes[i] = codes[i];
            mr_copy_usually(to + first, bytes, count, PIECE);
        } else {
            for (int i = 0; i < PIECE / 2; i++) bytes[i] = codes[2 * i] | codes[2 * i + 1] << 4;
            mr_copy_usually(to + first / 2, bytes, MR_DIVIDE_UP(count, 2), PIECE / 2);
        }
    }
}

static size_t band_end(const quantizer *job, size_t band)
{
    return MR_MIN((band + 1) * BAND, (size_t)job->from.rows);
}

/* NVFP4's global scale depends on every row, so they are all measured first. */
VECTORIZED static void measure_band(void *context, size_t band, int worker)
{
    (void)worker;
    quantizer *job = context;
    for (size_t row = band * BAND; row < band_end(job, band); row++) {
        job->row_factors[row] = row_magnitude(&job->from, row);
        if (!isfinite(job->row_factors[row])) job->not_finite = true;
    }
}

VECTORIZED static void encode_band(void *context, size_t band, int worker)
{
    (void)worker;
    quantizer *job = context;
    for (size_t row = band * BAND; row < band_end(job, band); row++) {
        float magnitude = job->format == MR_QUANTIZE_NVFP4 ? 0 : row_magnitude(&job->from, row);
        if (job->format == MR_QUANTIZE_FP8)
            job->row_factors[job->first_row + row] = magnitude / MR_E4M3_MAX;
        if (isfinite(magnitude))
            encode_row(job, job->first_row + row);
        else
            job->not_finite = true;
    }
}

static void set_global_scale(quantizer *job)
{
    float largest = 0;
    for (int32_t row = 0; row < job->from.rows; row++)
        largest = MR_MAX(largest, job->row_factors[row]);
    for (int32_t row = 0; row < job->from.rows; row++)
        job->row_factors[row] = largest / (MR_E2M1_MAX * MR_E4M3_MAX);
}

static mr_storage storage_of(mr_quantize format, mr_code plain)
{
    mr_float_type type = plain == MR_CODE_F16 ? MR_F16 : MR_BF16;
    switch (format) {
    case MR_QUANTIZE_FP8:
        return (mr_storage){MR_CODE_E4M3, .row_factors = true, .input = MR_INPUT_E4M3_TOKEN};
    case MR_QUANTIZE_INT4: return (mr_storage){MR_CODE_UINT4, 1, INT4_GROUP, type, .zeros = true};
    case MR_QUANTIZE_NVFP4:
        return (mr_storage){MR_CODE_E2M1, 1, MR_NVFP4_BLOCK, MR_E4M3, .row_factors = true};
    default: return (mr_storage){MR_CODE_TABLE4, 1, NF4_BLOCK, .scale_type = type};
    }
}

/* Gives the outline of a quantised weight its arrays. Returns false if memory runs out. */
static bool allocate(quantizer *job, mr_weight *to, mr_arena *arena)
{
    size_t n_groups = mr_weight_grid_rows(to) * mr_weight_grid_columns(to);
    job->elements = mr_arena_alloc(arena, to->elements.size, 1);
    job->scales = mr_arena_alloc(arena, n_groups, mr_float_size(to->scale_type));
    job->zeros = mr_arena_alloc(arena, to->zeros ? n_groups : 0, 1);
    job->row_factors = mr_arena_alloc(arena, to->row_factors ? to->rows : 0, sizeof(float));
    to->elements.data = job->elements;
    if (to->scales.data) to->scales.data = job->scales;
    if (to->zeros) to->zeros = job->zeros;
    if (to->row_factors) to->row_factors = job->row_factors;
    return job->elements && job->scales && job->zeros && job->row_factors;
}

/* NVFP4 takes the whole matrix as one slab, for its global scale. */
static mr_status encode_slabs(quantizer *job, const mr_weight *whole,
                              const mr_load_context *context, mr_error *err)
{
    bool global = job->format == MR_QUANTIZE_NVFP4;
    size_t row_bytes = mr_weight_row_bytes(whole), rows = whole->rows;
    if (!global && context->kept_rows.count) {
        job->first_row = context->kept_rows.first;
        rows = job->first_row + context->kept_rows.count;
    }
    size_t step = global ? rows : MR_DIVIDE_UP((size_t)SLAB_BYTES, row_bytes);
    mr_weight *slab = &job->from;
    for (; job->first_row < rows && !job->not_finite; job->first_row += step) {
        slab->rows = (int32_t)MR_MIN(step, rows - job->first_row);
        mr_span span =
            mr_span_part(whole->elements, job->first_row * row_bytes, slab->rows * row_bytes);
        MR_TRY(mr_load_view(&slab->elements.data, context, span, err));
        size_t bands = MR_DIVIDE_UP((size_t)slab->rows, BAND);
        if (global) {
            mr_pool_run(context->pool, bands, measure_band, job);
            set_global_scale(job);
        }
        if (!job->not_finite) mr_pool_run(context->pool, bands, encode_band, job);
    }
    return MR_OK;
}

mr_status mr_weight_quantize(mr_weight *weight, mr_quantize format, const mr_load_context *context,
                             mr_error *err)
{
    if (format == MR_QUANTIZE_NONE) return MR_OK;
    if (mr_code_is_quantized(weight->code))
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "%s is quantised already; only 16- and 32-bit weights can be quantised",
                       weight->name);
    mr_storage storage = storage_of(format, weight->code);
    if (!mr_span_exists(weight->elements))
        return mr_weight_randomize(weight, &storage, context, err);

    mr_weight quantized = *weight;
    mr_weight_outline(&quantized, &storage);
    quantizer job = {.from = *weight, .to = &quantized, .format = format};
    if (!context->sizes_only) {
        if (!allocate(&job, &quantized, context->arena)) return mr_fail_memory(err);
        MR_TRY(encode_slabs(&job, weight, context, err));
    }
    if (job.not_finite)
        return mr_fail(err, MR_ERR_FORMAT,
                       "tensor %s.weight holds an infinity or a NaN, and cannot be quantised",
                       weight->name);
    *weight = quantized;
    return MR_OK;
}
