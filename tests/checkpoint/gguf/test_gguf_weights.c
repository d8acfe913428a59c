/* What becomes of each quantised type after the loader: its size, its parts and its orders. The
 * values themselves are held to the gguf package's in test_gguf_types.py. */
#include <math.h>

#include "backend/backend.h"
#include "check.h"
#include "checkpoint/cut.h"
#include "checkpoint/gguf/types.h"
#include "checkpoint/gguf/weights.h"
#include "checkpoint/slice.h"

enum { ROWS = 6, COLUMNS = 768, N_IDS = 64, N_QUANTIZED = 14 };

typedef struct sample {
    mr_tensor tensor;
    mr_load_context context;
    mr_weight whole;
    float values[ROWS][COLUMNS];
} sample;

static mr_weight resident(const sample *s, mr_weight weight)
{
    assert_ok(mr_weight_make_resident(&weight, s->context.arena, NULL, &err));
    return weight;
}

static void for_each_type(void (*check)(const sample *))
{
    int n_types = 0;
    for (uint32_t id = 0; id < N_IDS; id++) {
        const mr_gguf_type *type = mr_gguf_type_of(id);
        if (!type || !type->unpack) continue;
        mr_arena arena = {0};
        mr_buffer scratch = {0};
        size_t size = (size_t)ROWS * COLUMNS / type->block_values * type->block_bytes;
        uint8_t *bytes = mr_arena_alloc(&arena, size, 1);
        uint64_t seed = id;
        for (size_t i = 0; i < size; i++) bytes[i] = random_below(&seed, 256);

        sample s = {{type->name, type->name, 2, {ROWS, COLUMNS}, {.data = bytes, .size = size}},
                    .context = {.arena = &arena, .scratch = &scratch}};
        assert_ok(mr_gguf_read_matrix(&s.whole, &s.tensor, &(mr_gguf_selection){.rows = ROWS},
                                      &s.context, &err));
        mr_weight made = resident(&s, s.whole);
        for (int32_t row = 0; row < ROWS; row++) mr_weight_read_row(s.values[row], &made, row);
        check(&s);
        mr_buffer_release(&scratch);
        mr_arena_release(&arena);
        n_types++;
    }
    assert_int_equal(n_types, N_QUANTIZED);
}

/* Random bytes make a few scales NaN. */
static void assert_same(const float *ours, const float *expected, size_t count)
{
    size_t n_same = 0;
    for (size_t i = 0; i < count; i++)
        n_same += ours[i] == expected[i] || (isnan(ours[i]) && isnan(expected[i]));
    assert_int_equal(n_same, count);
}

static void check_size(const sample *s)
{
    size_t stored = s->tensor.bytes.size;
    assert_in_range(mr_weight_bytes(&s->whole), stored, stored + stored / 10);
    assert_in_range(mr_cuda_weight_bytes(&s->whole), stored, stored + stored / 10);
}

static void no_type_grows_by_more_than_a_tenth(void **state)
{
    (void)state;
    for_each_type(check_size);
}

static void check_reordering(const sample *s)
{
    for (int32_t run = 32; run <= 256; run *= 2) {
        int32_t order[COLUMNS / 32], n_runs = COLUMNS / run;
        for (int32_t i = 0; i < n_runs; i++) order[i] = (5 * i + 1) % n_runs;
        mr_gguf_selection selection = {.rows = ROWS, .column_order = order, .run = run};
        mr_weight moved;
        assert_ok(mr_gguf_read_matrix(&moved, &s->tensor, &selection, &s->context, &err));
        moved = resident(s, moved);
        for (int32_t row = 0; row < ROWS; row++) {
            float values[COLUMNS];
            mr_weight_read_row(values, &moved, row);
            for (int32_t i = 0; i < n_runs; i++)
                assert_same(values + (size_t)i * run, s->values[row] + (size_t)order[i] * run, run);
        }
    }
}

/* As Qwen3.5's value heads do, which are half a block of a K-quant. */
static void columns_move_without_loss(void **state)
{
    (void)state;
    for_each_type(check_reordering);
}

static void check_parts(const sample *s)
{
    static const mr_interval CUTS[] = {{0, 192}, {192, 192}, {288, 32}, {256, 512}, {176, 176}};
    float values[COLUMNS];
    mr_weight parts[2];
    for (const mr_interval *cut = CUTS; cut < CUTS + MR_COUNT(CUTS); cut++) {
        const mr_interval rows = {1, 3};
        if (s->whole.code == MR_CODE_IQ3 && cut->first % 32) {
            assert_fails(mr_weight_cut(parts, &s->whole, rows, *cut, &s->context, &err),
                         MR_ERR_UNSUPPORTED, "cannot be cut at its input 176");
            continue;
        }
        assert_ok(mr_weight_cut(parts, &s->whole, rows, *cut, &s->context, &err));
        for (int32_t row = 0; row < rows.count; row++) {
            mr_weight_read_row(values, parts, row);
            assert_same(values, s->values[rows.first + row] + cut->first, cut->count);
        }
    }
    assert_ok(mr_weight_split(&parts[0], &parts[1], &s->whole, false, &s->context, &err));
    parts[0] = resident(s, parts[0]), parts[1] = resident(s, parts[1]);
    for (int32_t row = 0; row < ROWS; row++) {
        mr_weight_read_row(values, &parts[row / (ROWS / 2)], row % (ROWS / 2));
        assert_same(values, s->values[row], COLUMNS);
    }
}

static void cuts_and_halves_keep_their_values(void **state)
{
    (void)state;
    for_each_type(check_parts);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_type_grows_by_more_than_a_tenth),
        cmocka_unit_test(columns_move_without_loss),
        cmocka_unit_test(cuts_and_halves_keep_their_values),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
