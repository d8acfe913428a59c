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

static void check_rows(const mr_cpu_kernels *kernels, mr_code code, int32_t n_columns,
                       int32_t group_columns)
{
    enum { ROWS = 5 };
    uint64_t seed = code * 1000 + group_columns;
    mr_weight weight = {.rows = ROWS, .columns = n_columns, .code = code, .zero = 3};
    size_t size = ROWS * mr_weight_row_bytes(&weight), n_cells = (size_t)ROWS * n_columns;
    uint8_t *elements = mr_alloc(size, 1), *zeros = mr_alloc(n_cells, 1);
    for (size_t i = 0; i < size; i++) elements[i] = random_below(&seed, 256);
    for (size_t i = 0; i < n_cells; i++) zeros[i] = random_below(&seed, 16);
    for (int i = 0; i < 16; i++) weight.table[i] = random_normal(&seed);
    weight.elements = (mr_span){.data = elements, .size = size};
    weight.scale_type = group_columns % 32 ? MR_E4M3 : MR_F16;
    uint8_t *scales = unaligned_floats(&seed, weight.scale_type, n_cells + 1);
    float *factors = random_floats(&seed, ROWS);
    if (group_columns) {
        weight.group_rows = 2;
        weight.group_columns = group_columns;
        weight.scales.data = scales + 1;
        weight.offsets.data = n_columns % 2 ? scales + 1 + mr_float_size(weight.scale_type) : NULL;
        weight.zeros = code == MR_CODE_UINT4 || code == MR_CODE_UINT8 ? zeros : NULL;
        weight.row_factors = group_columns % 3 ? factors : NULL;
    }

    float *ours = mr_alloc(n_columns, sizeof *ours), *plain = mr_alloc(n_columns, sizeof *plain);
    for (int32_t row = 0; row < ROWS; row++) {
        kernels->read_stored_row(ours, &weight, row);
        mr_weight_read_row(plain, &weight, row);
        for (int32_t c = 0; c < n_columns; c++)
            assert_true(ours[c] == plain[c] || (isnan(ours[c]) && isnan(plain[c])));
    }
    void *owned[] = {elements, zeros, scales, factors, ours, plain};
    for (size_t i = 0; i < MR_COUNT(owned); i++) mr_free(owned[i]);
}

static void rows_of_every_code_are_read_exactly(void **state)
{
    static const int32_t WIDTHS[] = {1, 31, 128, 1101}, GROUPS[] = {0, 7, 16, 24, 128, 1101};
    for (mr_code code = MR_CODE_F32; code <= MR_CODE_TABLE4; code++)
        for (size_t w = 0; w < MR_COUNT(WIDTHS); w++)
            for (size_t g = 0; g < MR_COUNT(GROUPS); g++)
                check_rows(kernels_under_test(state), code, WIDTHS[w], GROUPS[g]);
}

/* `terms` has a bit each for one zero point, zero points, offsets and row factors. Returns whether
 * the GEMV takes the format. */
static bool check_gemv(const mr_cpu_kernels *kernels, mr_code code, int32_t group_columns,
                       int terms)
{
    enum { ROWS = 9, FIRST = 2, COLUMNS = 304, CELLS = ROWS * COLUMNS / 16 };
    uint64_t seed = code * 1000 + group_columns + terms;
    uint8_t elements[ROWS * COLUMNS], zeros[CELLS];
    for (size_t i = 0; i < sizeof elements; i++) /* no NaN in FP8 */
        elements[i] = random_below(&seed, 256) & (mr_codes[code].is_float ? 0xBF : 0xFF);
    for (size_t i = 0; i < CELLS; i++) zeros[i] = random_below(&seed, 16);
    mr_weight weight = {.rows = ROWS, .columns = COLUMNS, .code = code, .elements.data = elements};
    for (int i = 0; i < 16; i++) weight.table[i] = random_normal(&seed);
    weight.scale_type = random_below(&seed, MR_E4M3 + 1);
    uint8_t *grids = unaligned_floats(&seed, weight.scale_type, CELLS + 1);
    float *factors = random_floats(&seed, ROWS), *x = random_floats(&seed, COLUMNS);
    weight.zero = terms & 1 ? 3 : 0;
    weight.row_factors = terms & 8 ? factors : NULL;
    if (group_columns) {
        weight.group_rows = 1 + (int32_t)random_below(&seed, 2);
        weight.group_columns = group_columns;
        weight.scales.data = grids + 1;
        weight.zeros = terms & 2 ? zeros : NULL;
        weight.offsets.data = terms & 4 ? grids + 1 + mr_float_size(weight.scale_type) : NULL;
    }

    float y[ROWS] = {[ROWS - FIRST] = 7}, row[COLUMNS], expected;
    bool taken = kernels->gemv(&(mr_cpu_gemv){y, &weight, FIRST, ROWS - FIRST, x, row});
    for (int32_t r = FIRST; taken && r < ROWS; r++) {
        kernels->read_stored_row(row, &weight, r);
        kernels->multiply(&(mr_cpu_gemm){&expected, 1, row, MR_F32, x, 1, 1, COLUMNS});
        assert_int_equal(mr_f32_bits(y[r - FIRST]), mr_f32_bits(expected));
    }
    assert_true(y[ROWS - FIRST] == 7);
    void *owned[] = {grids, factors, x};
    for (size_t i = 0; i < MR_COUNT(owned); i++) mr_free(owned[i]);
    return taken;
}

static void gemvs_give_the_bits_of_a_batch(void **state)
{
    static const int32_t GROUPS[] = {0, 16, 24, 32, 128};
    for (mr_code code = MR_CODE_E4M3; code <= MR_CODE_TABLE4; code++) {
        int n_taken = 0;
        for (size_t g = 0; g < MR_COUNT(GROUPS); g++)
            for (int terms = 0; terms < 16; terms++)
                n_taken += check_gemv(kernels_under_test(state), code, GROUPS[g], terms);
        assert_true(n_taken > 0 || code == MR_CODE_E5M2);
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

static void blends_agree(void **state)
{
    static const int32_t WIDTHS[] = {2, 24, 64, 96, 251, 256};
    enum { ROWS = 37 };
    const mr_cpu_kernels *kernels = kernels_under_test(state);
    for (size_t i = 0; i < MR_COUNT(WIDTHS); i++) {
        uint64_t seed = i;
        int32_t width = WIDTHS[i];
        float *rows = random_floats(&seed, (size_t)ROWS * width);
        float *shares = random_floats(&seed, ROWS), *ours = random_floats(&seed, width);
        float *plain = mr_copy(ours, width * sizeof *ours);
        kernels->blend(ours, 0.3f, shares, rows, ROWS, width);
        mr_cpu_plain_kernels()->blend(plain, 0.3f, shares, rows, ROWS, width);
        assert_true(relative_error(ours, plain, width) < 1e-6);
        float *owned[] = {rows, shares, ours, plain};
        for (size_t j = 0; j < MR_COUNT(owned); j++) mr_free(owned[j]);
    }
}

static int test_kernels(const char *name, const mr_cpu_kernels *kernels)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(gemms_agree_and_ignore_their_batch, (void *)kernels),
        cmocka_unit_test_prestate(rows_of_every_code_are_read_exactly, (void *)kernels),
        cmocka_unit_test_prestate(gemvs_give_the_bits_of_a_batch, (void *)kernels),
        cmocka_unit_test_prestate(exponentials_are_as_exact_as_floats, (void *)kernels),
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
