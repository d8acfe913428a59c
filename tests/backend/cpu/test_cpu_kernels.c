/* Each set of vector loops against the plain ones. */
#include <math.h>

#include "backend/cpu/kernels.h"
#include "base/memory.h"
#include "check.h"

static const mr_cpu_kernels *kernels_under_test(void **state)
{
    const mr_cpu_kernels *kernels = *state;
    if (!kernels) skip(); /* this processor lacks the instructions */
    return kernels;
}

static float *random_floats(uint64_t *seed, size_t count)
{
    float *values = mr_alloc(count, sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = random_normal(seed);
    return values;
}

/* The array starts one byte into the allocation, and ends with it. */
static uint8_t *unaligned_floats(uint64_t *seed, mr_float_type type, size_t count)
{
    float *values = random_floats(seed, count);
    uint8_t *bytes = mr_alloc(1 + count * mr_float_size(type), 1);
    mr_narrow(bytes + 1, type, values, count);
    mr_free(values);
    return bytes;
}

static void check_product(const mr_cpu_kernels *kernels, mr_float_type type, int32_t n_tokens,
                          int32_t n_rows, int32_t n_columns)
{
    enum { STRIDE = 16, MOST_TOKENS = 16 };
    uint64_t seed = n_columns;
    uint8_t *w = unaligned_floats(&seed, type, (size_t)n_rows * n_columns);
    float *x = random_floats(&seed, (size_t)n_tokens * n_columns);
    float ours[MOST_TOKENS][STRIDE], plain[MOST_TOKENS][STRIDE];
    memset(ours, 0xFF, sizeof ours);
    kernels->multiply(&(mr_cpu_gemm){*ours, STRIDE, w + 1, type, x, n_tokens, n_rows, n_columns});
    mr_cpu_plain_kernels()->multiply(
        &(mr_cpu_gemm){*plain, STRIDE, w + 1, type, x, n_tokens, n_rows, n_columns});

    for (int32_t t = 0; t < MOST_TOKENS; t++) {
        for (int32_t r = 0; r < STRIDE; r++) {
            if (t >= n_tokens || r >= n_rows) {
                assert_int_equal(mr_f32_bits(ours[t][r]), UINT32_MAX);
                continue;
            }
            /* n roundings of sums near sqrt(n) add up, as a random walk, to about n * 2^-24. */
            assert_true(fabsf(ours[t][r] - plain[t][r]) <= 8 * 0x1p-24f * (float)n_columns);
            float alone;
            kernels->multiply(&(mr_cpu_gemm){&alone, 1, w + 1 + r * n_columns * mr_float_size(type),
                                             type, x + t * n_columns, 1, 1, n_columns});
            assert_int_equal(mr_f32_bits(alone), mr_f32_bits(ours[t][r]));
        }
    }
    mr_free(w);
    mr_free(x);
}

static void gemms_agree_and_ignore_their_batch(void **state)
{
    static const int32_t WIDTHS[] = {1, 3, 8, 15, 16, 17, 100, 577};
    for (mr_float_type type = MR_F32; type <= MR_F16; type++)
        for (size_t i = 0; i < MR_COUNT(WIDTHS); i++)
            for (int32_t n_tokens = 1; n_tokens <= 15; n_tokens += 2)
                check_product(kernels_under_test(state), type, n_tokens, 1 + (n_tokens + i) % 11,
                              WIDTHS[i]);
}

typedef struct format {
    mr_code code;
    int32_t columns, group_columns;
    int terms; /* a bit each for one zero point, zero points, offsets and row factors */
    mr_subscale_type subscale_type;
    int32_t subgroup_columns;
} format;

enum { ROWS = 7, ZERO = 1, ZEROS = 2, OFFSETS = 4, FACTORS = 8, MOST_ARRAYS = 8 };

/* Each array is an allocation of its exact size, so that a sanitizer sees a read past its end. */
typedef struct arrays {
    uint64_t seed;
    void *all[MOST_ARRAYS];
    int count;
} arrays;

static void *keep(arrays *a, void *array)
{
    return a->all[a->count++] = array;
}

static uint8_t *random_bytes(arrays *a, size_t count, uint8_t mask)
{
    uint8_t *bytes = keep(a, mr_alloc(count, 1));
    for (size_t i = 0; i < count; i++) bytes[i] = random_below(&a->seed, 256) & mask;
    return bytes;
}

static const void *random_grid(arrays *a, mr_float_type type, size_t count)
{
    if (type == MR_E8M0) return random_bytes(a, count, 0x8F);
    return (uint8_t *)keep(a, unaligned_floats(&a->seed, type, count)) + 1;
}

static mr_weight random_weight(arrays *a, const format *f)
{
    mr_weight w = {.rows = ROWS, .columns = f->columns, .code = f->code};
    /* The mask leaves no NaN among floats. */
    w.elements.data =
        random_bytes(a, ROWS * mr_weight_row_bytes(&w), mr_codes[f->code].is_float ? 0xBF : 0xFF);
    for (int i = 0; i < 16; i++) w.table[i] = random_normal(&a->seed);
    w.zero = f->terms & ZERO ? 3 : 0;
    if (f->terms & FACTORS) w.row_factors = keep(a, random_floats(&a->seed, ROWS));
    if (!f->group_columns) return w;

    w.group_rows = f->subscale_type ? 1 : 1 + (int32_t)random_below(&a->seed, 2);
    w.group_columns = f->group_columns;
    w.scale_type = f->subscale_type ? MR_F16 : random_below(&a->seed, MR_E8M0 + 1);
    size_t n_groups = mr_weight_grid_rows(&w) * mr_weight_grid_columns(&w);
    w.scales.data = random_grid(a, w.scale_type, n_groups);
    if (f->terms & OFFSETS) w.offsets.data = random_grid(a, w.scale_type, n_groups);
    if (f->terms & ZEROS) w.zeros = random_bytes(a, n_groups, 15);
    w.subscale_type = f->subscale_type, w.subgroup_columns = f->subgroup_columns;
    w.subscales = random_bytes(a, ROWS * mr_weight_subscale_pitch(&w),
                               f->subscale_type == MR_SUBSCALE_UINT6_PAIR ? 63 : 0xFF);
    return w;
}

/* The rows are read exactly, and the GEMV has the bits of a batch. Returns whether the GEMV takes
 * the format. */
static bool check_format(const mr_cpu_kernels *kernels, format f)
{
    enum { FIRST = 2, COUNT = ROWS - FIRST };
    arrays a = {.seed = mr_hash(0, &f, sizeof f)};
    mr_weight weight = random_weight(&a, &f);
    size_t size = (size_t)COUNT * f.columns;
    float *ours = mr_alloc(size, sizeof *ours), *plain = mr_alloc(size, sizeof *plain);
    kernels->read_stored_rows(ours, &weight, FIRST, COUNT);
    mr_cpu_plain_kernels()->read_stored_rows(plain, &weight, FIRST, COUNT);
    size_t n_equal = 0;
    for (size_t i = 0; i < size; i++) n_equal += ours[i] == plain[i];
    assert_int_equal(n_equal, size);

    float y[COUNT + 1] = {[COUNT] = 7}, expected[COUNT + 1] = {[COUNT] = 7};
    const float *x = keep(&a, random_floats(&a.seed, f.columns));
    bool taken = kernels->gemv(y, &weight, FIRST, COUNT, x);
    kernels->multiply(&(mr_cpu_gemm){expected, COUNT, ours, MR_F32, x, 1, COUNT, f.columns});
    if (taken) assert_memory_equal(y, expected, sizeof y);
    while (a.count) mr_free(a.all[--a.count]);
    mr_free(ours);
    mr_free(plain);
    return taken;
}

static void every_code_is_read_exactly_and_its_gemv_has_the_bits_of_a_batch(void **state)
{
    static const int32_t WIDTHS[] = {31, 96, 1120}, GROUPS[] = {0, 7, 16, 32, 96, 128};
    for (mr_code code = 0; code < MR_COUNT(mr_codes); code++) {
        int n_taken = 0;
        for (size_t w = 0; w < MR_COUNT(WIDTHS); w++)
            for (size_t g = 0; g < MR_COUNT(GROUPS); g++)
                for (int terms = 0; terms < 16; terms++)
                    n_taken += check_format(kernels_under_test(state),
                                            (format){code, WIDTHS[w], GROUPS[g], .terms = terms});
        assert_true(n_taken > 0 || !mr_code_is_quantized(code));
    }
}

static void all_fp8_codes_keep_their_values_and_nans(void **state)
{
    uint8_t codes[256];
    for (int i = 0; i < 256; i++) codes[i] = i;
    for (mr_code code = MR_CODE_E4M3; code <= MR_CODE_E5M2; code++) {
        mr_weight weight = {.rows = 1, .columns = 256, .code = code, .elements.data = codes};
        float ours[256], plain[256];
        kernels_under_test(state)->read_stored_rows(ours, &weight, 0, 1);
        mr_weight_read_row(plain, &weight, 0);
        for (int i = 0; i < 256; i++)
            assert_true(isnan(plain[i]) ? isnan(ours[i]) : ours[i] == plain[i]);
    }
}

/* Groups narrower than 256 are those of reordered or cut weights. */
static void two_levels_of_scales_take_the_gemv(void **state)
{
    static const format FORMATS[] = {
        {MR_CODE_UINT2, .terms = OFFSETS, MR_SUBSCALE_UINT4_PAIR, 16},
        {MR_CODE_UINT3, .terms = ZERO, MR_SUBSCALE_INT8, 16},
        {MR_CODE_UINT4, .terms = OFFSETS, MR_SUBSCALE_UINT6_PAIR, 32},
        {MR_CODE_UINT5, .terms = OFFSETS, MR_SUBSCALE_UINT6_PAIR, 32},
        {MR_CODE_UINT6, .terms = ZERO, MR_SUBSCALE_INT8, 16},
        {MR_CODE_TABLE4, .terms = 0, MR_SUBSCALE_INT8, 32},
        {MR_CODE_IQ3, .terms = 0, MR_SUBSCALE_INT8, 32},
    };
    for (size_t i = 0; i < MR_COUNT(FORMATS); i++) {
        format f = FORMATS[i];
        for (f.group_columns = 32; f.group_columns <= 256; f.group_columns *= 2)
            for (f.columns = 32; f.columns < 2500; f.columns += 19 * 32)
                assert_true(check_format(kernels_under_test(state), f));
    }
}

static void exponentials_are_as_exact_as_floats(void **state)
{
    const mr_cpu_kernels *kernels = kernels_under_test(state);
    uint64_t seed = 1;
    for (int32_t count = 1; count <= 64; count++) {
        float ours[65], plain[65];
        for (int32_t i = 0; i <= count; i++) ours[i] = plain[i] = 30 * random_normal(&seed);
        float our_top = count % 2 ? -INFINITY : 40, plain_top = our_top;
        float sum = kernels->exponentiate(&our_top, ours, count);
        float plain_sum = mr_cpu_plain_kernels()->exponentiate(&plain_top, plain, count);
        assert_true(our_top == plain_top && ours[count] == plain[count]);
        for (int32_t i = 0; i < count; i++)
            assert_true(fabsf(ours[i] - plain[i]) <= 0x1p-22f * plain[i] + 0x1p-125f);
        assert_true(fabsf(sum - plain_sum) <= 0x1p-20f * plain_sum + 0x1p-120f);
    }
    float top = 0, broken[] = {-1, NAN, -2};
    assert_true(isnan(kernels->exponentiate(&top, broken, 3)));
}

static void swiglus_are_as_exact_as_floats_and_ignore_their_place(void **state)
{
    enum { COUNT = 61 };
    const mr_cpu_kernels *kernels = kernels_under_test(state);
    uint64_t seed = 1;
    float gates[COUNT] = {0, 200, -200}, ups[COUNT], ours[COUNT], plain[COUNT];
    for (int i = 3; i < COUNT; i++) gates[i] = 8 * random_normal(&seed);
    for (int i = 0; i < COUNT; i++) ours[i] = plain[i] = gates[i], ups[i] = random_normal(&seed);
    kernels->swiglu(ours, ups, COUNT);
    mr_cpu_plain_kernels()->swiglu(plain, ups, COUNT);
    for (int i = 0; i < COUNT; i++) {
        assert_true(fabsf(ours[i] - plain[i]) <= 0x1p-21f * fabsf(plain[i]));
        kernels->swiglu(&gates[i], &ups[i], 1);
        assert_int_equal(mr_f32_bits(gates[i]), mr_f32_bits(ours[i]));
    }
    float broken = NAN;
    kernels->swiglu(&broken, ups, 1);
    assert_true(isnan(broken));
}

static void blends_agree(void **state)
{
    static const int32_t WIDTHS[] = {2, 24, 64, 96, 251, 256};
    enum { COUNT = 37 };
    const mr_cpu_kernels *kernels = kernels_under_test(state);
    for (size_t i = 0; i < MR_COUNT(WIDTHS); i++) {
        uint64_t seed = i;
        int32_t width = WIDTHS[i];
        float *rows = random_floats(&seed, (size_t)COUNT * width);
        float *shares = random_floats(&seed, COUNT), *ours = random_floats(&seed, width);
        float *plain = mr_copy(ours, width * sizeof *ours);
        kernels->blend(ours, 0.3f, shares, rows, COUNT, width);
        mr_cpu_plain_kernels()->blend(plain, 0.3f, shares, rows, COUNT, width);
        assert_true(relative_error(ours, plain, width) < 1e-6);
        float *owned[] = {rows, shares, ours, plain};
        for (size_t j = 0; j < MR_COUNT(owned); j++) mr_free(owned[j]);
    }
}

static int test_kernels(const char *name, const mr_cpu_kernels *kernels)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(gemms_agree_and_ignore_their_batch, (void *)kernels),
        cmocka_unit_test_prestate(every_code_is_read_exactly_and_its_gemv_has_the_bits_of_a_batch,
                                  (void *)kernels),
        cmocka_unit_test_prestate(all_fp8_codes_keep_their_values_and_nans, (void *)kernels),
        cmocka_unit_test_prestate(two_levels_of_scales_take_the_gemv, (void *)kernels),
        cmocka_unit_test_prestate(exponentials_are_as_exact_as_floats, (void *)kernels),
        cmocka_unit_test_prestate(swiglus_are_as_exact_as_floats_and_ignore_their_place,
                                  (void *)kernels),
        cmocka_unit_test_prestate(blends_agree, (void *)kernels),
    };
    return cmocka_run_group_tests_name(name, tests, NULL, NULL);
}

int main(void)
{
    return test_kernels("portable", mr_cpu_portable_kernels()) +
           test_kernels("AVX2", mr_cpu_avx2_kernels()) +
           test_kernels("AVX-512", mr_cpu_avx512_kernels());
}
