/* millrace_ops.h against plain loops, and what it says to a caller who gets something wrong. */
#include "ops_fixture.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* ---- Attention ------------------------------------------------------------------------------- */

enum { HEADS = 4, KV_HEADS = 2, SIZE = 64, BLOCK = 8, N_PAGES = 12, LENGTH = 37, WINDOW = 20 };
enum { QUERIES = HEADS * SIZE, KEYS = KV_HEADS * SIZE, WIDTH = QUERIES + 2 * KEYS };

static const mr_attention_options layer = {.size = sizeof layer,
                                           .n_heads = HEADS,
                                           .n_kv_heads = KV_HEADS,
                                           .head_size = SIZE,
                                           .block_size = BLOCK,
                                           .max_tokens = LENGTH,
                                           .max_sequences = 2,
                                           .max_context = 40,
                                           .input_stride = WIDTH,
                                           .scale = 0.2f,
                                           .window = WINDOW};
static const int32_t table[] = {7, 2, 11, 0, 5, 3};

/* `rows` is [LENGTH][queries, keys, values]. */
static float *attend_plainly(fixture *f, const float *rows)
{
    float *output = scratch(f, sizeof(float) * LENGTH * QUERIES);
    for (size_t at = 0; at < (size_t)LENGTH * HEADS; at++) {
        size_t position = at / HEADS, kv_column = QUERIES + at % HEADS / (HEADS / KV_HEADS) * SIZE;
        const float *query = rows + position * WIDTH + at % HEADS * SIZE;
        double total = 0, sums[SIZE] = {0};
        for (size_t seen = position < WINDOW ? 0 : position - WINDOW + 1; seen <= position;
             seen++) {
            const float *key = rows + seen * WIDTH + kv_column;
            double score = 0;
            for (int i = 0; i < SIZE; i++) score += (double)query[i] * key[i] * layer.scale;
            total += exp(score);
            for (int i = 0; i < SIZE; i++) sums[i] += exp(score) * key[KEYS + i];
        }
        for (int i = 0; i < SIZE; i++) output[at * SIZE + i] = (float)(sums[i] / total);
    }
    return output;
}

/* A prompt in two chunks and then one token, with the write apart and fused. */
static void attention_follows_the_callers_pages(void **state)
{
    static const int32_t cuts[] = {0, 19, LENGTH - 1, LENGTH};
    fixture *f = begin(state, MR_TUNING_OFF);
    mr_attention_options fused_layer = layer;
    fused_layer.fused = true;
    mr_operator *write = make_cache_write(f, layer), *read = make_attention(f, layer);
    mr_operator *fused = make_attention(f, fused_layer);
    mr_plan *plan = make_plan(f, N_PAGES, BLOCK);
    size_t count = (size_t)LENGTH * QUERIES, cache_bytes = N_PAGES * mr_cache_page_bytes(&layer);
    float *rows = normal_values(f, (size_t)LENGTH * WIDTH, 0, 1);
    const uint16_t *input = bf16_to_device(f, rows, (size_t)LENGTH * WIDTH);

    for (int apart = 0; apart < 2; apart++) {
        void *cache = to_device(f, NULL, cache_bytes);
        uint16_t *output = to_device(f, NULL, count * sizeof *output);
        for (int i = 0; i < 3; i++) {
            const uint16_t *x = input + (size_t)cuts[i] * WIDTH;
            mr_plan_sequence sequence = {cuts[i], cuts[i + 1] - cuts[i], table, 5};
            assert_ok(mr_plan_set(plan, &sequence, 1, &err));
            if (apart)
                must_run(write, .plan = plan, .keys = x + QUERIES, .values = x + QUERIES + KEYS,
                         .cache = cache);
            must_run(apart ? read : fused, .plan = plan, .input = x,
                     .output = output + (size_t)cuts[i] * QUERIES, .cache = cache);
        }
        /* The result is rounded to bf16, and on a GPU so are the weights of the values. */
        assert_close(bf16_to_host(f, output, count), attend_plainly(f, rows), count, 0x1p-8);

        /* Position 9 is slot 1 of page 2; here are the second head's values. */
        size_t offset = (size_t)(((2 * 2 + 1) * KV_HEADS + 1) * BLOCK + 1) * SIZE;
        assert_memory_equal(bf16_to_host(f, (uint16_t *)cache + offset, SIZE),
                            &rows[9 * WIDTH + QUERIES + KEYS + SIZE], SIZE * sizeof(float));
    }
}

static void bad_steps_are_refused_on_the_host(void **state)
{
    fixture *f = begin(state, MR_TUNING_OFF);
    mr_operator *write = make_cache_write(f, layer), *read = make_attention(f, layer);
    mr_plan *plan = make_plan(f, N_PAGES, BLOCK), *other = make_plan(f, N_PAGES, 0);
    char *memory = to_device(f, NULL, N_PAGES * mr_cache_page_bytes(&layer));
    mr_operator_arguments all = {.plan = plan,
                                 .input = memory,
                                 .output = to_device(f, NULL, sizeof(uint16_t) * 2 * QUERIES),
                                 .keys = memory,
                                 .values = memory,
                                 .cache = memory};
    assert_fails(try_run(read, all, &err), MR_ERR_ARGUMENT, "with a step set");

    const mr_plan_sequence twice[] = {{9, 1, table, 2}, {9, 1, table, 2}, {0, 1, table, 1}};
    assert_ok(mr_plan_set(plan, twice, 2, &err));
    assert_fails(mr_plan_set(plan, &(mr_plan_sequence){0, 17, table, 2}, 1, &err), MR_ERR_ARGUMENT,
                 "sequence 0: its 17 tokens need 3 pages, but its table has 2");
    assert_fails(mr_plan_set(plan, &(mr_plan_sequence){0, 9, (int32_t[]){1, 12}, 2}, 1, &err),
                 MR_ERR_ARGUMENT, "entry 1 of its table is page 12");
    assert_fails(mr_plan_set(plan, &(mr_plan_sequence){INT32_MAX, 2, table, 2}, 1, &err),
                 MR_ERR_ARGUMENT, "cannot have 2 tokens");
    /* The step that was set is still there. Readers may share a slot, and writers may not. */
    assert_ok(try_run(read, all, &err));
    assert_fails(try_run(write, all, &err), MR_ERR_ARGUMENT, "slot 1 of page 2");

    assert_ok(mr_plan_set(plan, twice, 3, &err));
    assert_fails(try_run(read, all, &err), MR_ERR_ARGUMENT, "max_sequences is 2");
    assert_ok(mr_plan_set(plan, &(mr_plan_sequence){40, 1, table, 6}, 1, &err));
    assert_fails(try_run(read, all, &err), MR_ERR_TOO_LONG, "41 tokens");
    assert_ok(mr_plan_set(plan, &(mr_plan_sequence){0, 38, table, 6}, 1, &err));
    assert_fails(try_run(read, all, &err), MR_ERR_ARGUMENT, "got 38 tokens");
    assert_ok(mr_plan_set(other, twice, 1, &err));
    all.plan = other;
    assert_fails(try_run(read, all, &err), MR_ERR_ARGUMENT, "the plan's hold 16");
}

/* ---- Linear, RMSNorm and GLU ----------------------------------------------------------------- */

enum { ROWS = 48, COLUMNS = 80, TOKENS = 3 };

/* Writes three stray bytes, so that nothing is aligned, and then `data`. */
static const char *write_file(fixture *f, const void *data, size_t size)
{
    char *path = scratch(f, 128);
    snprintf(path, 128, "%s/raw bytes", f->folder);
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    assert_true(fwrite("abc", 3, 1, file) == 1 && fwrite(data, size, 1, file) == 1);
    assert_int_equal(fclose(file), 0);
    return path;
}

static float *gated_plainly(fixture *f, const float *x, const float *norm, const float *weights)
{
    float *output = scratch(f, sizeof(float) * TOKENS * ROWS);
    for (int at = 0; at < TOKENS * ROWS; at++) {
        double squares = 0, gate = 0, up = 0;
        for (int c = 0; c < COLUMNS; c++) {
            double value = x[at / ROWS * COLUMNS + c];
            squares += value * value;
            gate += value * norm[c] * weights[at % ROWS * COLUMNS + c];
            up += value * norm[c] * weights[(ROWS + at % ROWS) * COLUMNS + c];
        }
        double factor = 1 / sqrt(squares / COLUMNS + 0.1);
        output[at] = (float)(gate * factor / (1 + exp(-gate * factor)) * up * factor);
    }
    return output;
}

/* As one operator, and as an RMSNorm, a GEMM of two parts, and a GLU on the halves of its rows. */
static void a_gated_block_from_file_ranges(void **state)
{
    fixture *f = begin(state, MR_TUNING_OFF);
    size_t bytes = sizeof(float) * ROWS * COLUMNS, count = (size_t)TOKENS * ROWS;
    float *weights = normal_values(f, (size_t)2 * ROWS * COLUMNS, 0, 0.1f);
    const char *path = write_file(f, weights, 2 * bytes);
    const mr_raw_tensor tensors[] = {
        {"gate.weight", "F32", 2, {ROWS, COLUMNS}, bytes, .path = path, .offset = 3},
        {"gate_up.weight", "F32", 2, {ROWS, COLUMNS}, bytes, .path = path, .offset = 3 + bytes}};
    mr_matrix_options matrix = {0, "gate", ROWS, COLUMNS, .tensors = tensors, .n_tensors = 2};
    mr_linear_options linear = {.parts = {make_matrix(f, matrix)}, .max_tokens = TOKENS};
    matrix.module = "gate_up";
    linear.parts[1] = make_matrix(f, matrix);

    mr_rms_norm norm = {normal_values(f, COLUMNS, 1, 0.3f), 0.1f};
    mr_operator *first = make_rows(f, (mr_rows_options){0, COLUMNS, 0, TOKENS, .norm = norm});
    mr_operator *second = make_linear(f, linear);
    mr_operator *third =
        make_rows(f, (mr_rows_options){0, ROWS, 2 * ROWS, TOKENS, .gating = MR_GATING_SILU});
    linear.norm = norm;
    linear.gating = MR_GATING_SILU;
    mr_operator *whole = make_linear(f, linear);

    float *x = normal_values(f, (size_t)TOKENS * COLUMNS, 0, 1);
    const float *at_once = multiply(f, whole, x, TOKENS, COLUMNS, ROWS);
    uint16_t *normed = to_device(f, NULL, 1024), *both = to_device(f, NULL, 1024);
    void *output = to_device(f, NULL, 1024);
    must_run(first, .n_tokens = TOKENS, .input = bf16_to_device(f, x, (size_t)TOKENS * COLUMNS),
             .output = normed);
    must_run(second, .n_tokens = TOKENS, .input = normed, .output = both);
    must_run(third, .n_tokens = TOKENS, .input = both, .up = both + ROWS, .output = output);
    /* Up to three roundings to bf16 in each of two factors, and one of the result. */
    const float *expected = gated_plainly(f, x, norm.weight, weights);
    assert_close(at_once, expected, count, 0x1p-7);
    assert_close(bf16_to_host(f, output, count), expected, count, 0x1p-7);
}

static void uploads_are_whole_or_nothing(void **state)
{
    fixture *f = begin(state, MR_TUNING_OFF);
    const char *data = (const char *)normal_values(f, 1000, 0, 1);
    const char *path = write_file(f, data, 4000);
    char *memory = to_device(f, NULL, 4000);
    const char *before = to_host(f, memory, 4000);
    mr_file_range ranges[] = {{path, 3, 1001, memory + 2999}, {path, 1004, 3000, memory}};
    assert_fails(mr_context_upload(f->context, ranges, 2, &err), MR_ERR_ARGUMENT,
                 "has 4003 bytes, too few for 3000 at offset 1004");
    assert_memory_equal(to_host(f, memory, 4000), before, 4000);
    ranges[1].length--;
    assert_ok(mr_context_upload(f->context, ranges, 2, &err));
    assert_memory_equal(to_host(f, memory + 2999, 1001), data, 1001);
    assert_memory_equal(to_host(f, memory, 2999), data + 1001, 2999);
}

/* ---- Mistakes -------------------------------------------------------------------------------- */

static void bad_tensors_are_named(void **state)
{
    fixture *f = begin(state, MR_TUNING_OFF);
    const uint8_t codes[4 * 32] = {0x38};
    mr_raw_tensor tensors[] = {{"v.weight", "F8_E4M3", 2, {4, 32}, sizeof codes, .data = codes},
                               {"v.weight_scale", "F32", 1, {3}, 12, .data = (float[]){1, 2, 3}}};
    mr_matrix_options options = {
        sizeof options, "v", 4, 32, "{\"quant_method\": \"fbgemm_fp8\"}", tensors, .n_tensors = 1};
    mr_matrix *matrix;
#define REFUSED(status, words)                                                                     \
    assert_fails(mr_matrix_create(&matrix, f->context, &options, &err), status, words)
    REFUSED(MR_ERR_FORMAT, "v.weight_scale");
    options.n_tensors = 2;
    REFUSED(MR_ERR_FORMAT, "v.weight_scale");
    tensors[1].shape[0] = 4;
    REFUSED(MR_ERR_ARGUMENT, "v.weight_scale is F32 [4], which is not 12 bytes");
    tensors[1].dtype = "float32";
    REFUSED(MR_ERR_ARGUMENT, "unknown dtype float32");
    tensors[1] = tensors[0];
    REFUSED(MR_ERR_ARGUMENT, "v.weight is given twice");
    options.quantization_config = "{\"quant_method\": \"hqq\"}";
    REFUSED(MR_ERR_UNSUPPORTED, "hqq");
    options.quantization_config = "[]";
    REFUSED(MR_ERR_ARGUMENT, "JSON object");
#undef REFUSED
    assert_null(matrix);
}

static void bad_descriptions_and_arguments_are_named(void **state)
{
    fixture *f = begin(state, MR_TUNING_OFF);
    mr_matrix *wide = make_matrix(f, (mr_matrix_options){0, "wide", 8, 64, .random = true});
    mr_matrix *narrow = make_matrix(f, (mr_matrix_options){0, "narrow", 8, 32, .random = true});
    mr_operator *op;
#define REFUSED(kind, words, ...)                                                                  \
    assert_fails(mr_##kind##_prepare(                                                              \
                     &op, f->context,                                                              \
                     &(mr_##kind##_options){sizeof(mr_##kind##_options), __VA_ARGS__}, &err),      \
                 MR_ERR_ARGUMENT, words)
    REFUSED(linear, "narrow has 32 columns, but wide has 64", .parts = {wide, narrow});
    REFUSED(linear, "two parts", .parts = {wide}, .gating = MR_GATING_SILU);
    REFUSED(linear, "wide takes neither FP8 nor NVFP4", .parts = {wide}, .prequantized = true);
    REFUSED(linear, "max_tokens", .parts = {wide}, .max_tokens = -1);
    REFUSED(rows, "multiple of 16 columns, not 40", .columns = 40, .quantizer = MR_QUANTIZER_NVFP4);
    REFUSED(rows, "input_stride is 8", .columns = 40, .input_stride = 8);
    REFUSED(attention, "multiple of the 2 KV heads", .n_heads = 3, .n_kv_heads = 2,
            .head_size = 64);
    REFUSED(attention, "RoPE", .n_heads = 1, .n_kv_heads = 1, .head_size = 64, .rope_width = 64);
#undef REFUSED
    assert_null(op);

    op = make_linear(f, (mr_linear_options){.parts = {wide}});
    char *memory = to_device(f, NULL, 1024);
    assert_fails(try_run(op, (mr_operator_arguments){.n_tokens = 1, .input = memory}, &err),
                 MR_ERR_ARGUMENT, "linear: `output` is missing");
    mr_operator_arguments arguments = {.n_tokens = 1, .input = memory + 2, .output = memory + 512};
    assert_fails(try_run(op, arguments, &err), MR_ERR_ARGUMENT, "`input` is not aligned");
    arguments.n_tokens = 2;
    assert_fails(try_run(op, arguments, &err), MR_ERR_ARGUMENT, "prepared for 1 to 1");
}

/* ---- Timing ---------------------------------------------------------------------------------- */

typedef struct timed {
    mr_context *context;
    mr_operator *op;
    mr_operator_arguments arguments;
} timed;

static mr_status run_once(void *user, mr_error *err)
{
    const timed *t = user;
    return try_run(t->op, t->arguments, err);
}

static mr_status wait_instead(void *user, mr_error *err)
{
    return mr_context_wait(((const timed *)user)->context, err);
}

static void timing_runs_the_work_and_nothing_else(void **state)
{
    fixture *f = begin(state, MR_TUNING_OFF);
    float *x = normal_values(f, 64, 0, 1);
    timed t = {
        f->context,
        make_rows(f, (mr_rows_options){.columns = 64}),
        {.n_tokens = 1, .input = bf16_to_device(f, x, 64), .output = to_device(f, NULL, 128)}};
    double seconds;
    assert_fails(mr_context_time(&seconds, f->context, wait_instead, &t, 3, &err), MR_ERR_ARGUMENT,
                 "may only run operators");
    assert_ok(mr_context_time(&seconds, f->context, run_once, &t, 3, &err));
    assert_true(seconds > 0);
    assert_memory_equal(bf16_to_host(f, t.arguments.output, 64), x, 64 * sizeof *x);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_BOTH(attention_follows_the_callers_pages),
        ON_BOTH(bad_steps_are_refused_on_the_host),
        ON_BOTH(a_gated_block_from_file_ranges),
        ON_BOTH(uploads_are_whole_or_nothing),
        ON_DEVICE(bad_tensors_are_named, "cpu"),
        ON_DEVICE(bad_descriptions_and_arguments_are_named, "cpu"),
        ON_BOTH(timing_runs_the_work_and_nothing_else),
    };
    apply_name_filter();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
