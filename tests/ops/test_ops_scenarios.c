/* Quantised GEMMs with known answers, and fused quantisers, as a user of millrace_ops.h writes
 * them. Uniform weights hide mistakes of order, so a random case follows each kind. */
#include "ops_fixture.h"

#include <glob.h>
#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

/* A bf16 result, from weights that may be rounded to bf16 too: one whole step covers both. */
#define BF16_LIMIT 0x1p-8

static float *filled(fixture *f, size_t count, float value)
{
    float *values = scratch(f, count * sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = value;
    return values;
}

static void assert_gemm(fixture *f, const mr_matrix *matrix, const float *weights,
                        const float *bias, int32_t rows, int32_t columns)
{
    static const int32_t token_counts[] = {1, 2, 40};
    mr_operator *linear = make_linear(f, (mr_linear_options){.parts = {matrix},
                                                             .max_tokens = 40,
                                                             .activations = MR_ACTIVATIONS_16BIT});
    for (int i = 0; i < 3; i++) {
        int32_t n = token_counts[i];
        float *x = normal_values(f, (size_t)n * columns, 0, 1);
        float *y = multiply(f, linear, x, n, columns, rows);
        float *expected = filled(f, (size_t)n * rows, 0);
        for (int32_t at = 0; at < n * rows; at++) {
            double sum = bias ? bias[at % rows] : 0;
            for (int32_t c = 0; c < columns; c++)
                sum += (double)weights[at % rows * columns + c] * x[at / rows * columns + c];
            expected[at] = (float)sum;
        }
        assert_close(y, expected, (size_t)n * rows, BF16_LIMIT);
    }
}

/* ---- FP8, and the tuning profile ------------------------------------------------------------- */

enum { FP8_ROWS = 4864, FP8_COLUMNS = 896, PREFILL = 64 };
typedef enum fp8_mode { DYNAMIC_E4M3, STATIC_E4M3, WEIGHT_ONLY_E5M2 } fp8_mode;

static mr_matrix *matrix_of_ones(fixture *f, fp8_mode mode)
{
    static const char *const configs[] = {
        "{\"quant_method\": \"fp8\", \"activation_scheme\": \"dynamic\"}",
        "{\"quant_method\": \"fp8\", \"activation_scheme\": \"static\"}", NULL};
    const uint16_t bf16_one = 0x3F80;
    size_t size = (size_t)FP8_ROWS * FP8_COLUMNS;
    bool e5m2 = mode == WEIGHT_ONLY_E5M2;
    mr_raw_tensor tensors[] = {
        {"up.weight",
         e5m2 ? "F8_E5M2" : "F8_E4M3",
         2,
         {FP8_ROWS, FP8_COLUMNS},
         size,
         .data = memset(scratch(f, size), e5m2 ? 0x3C : 0x38, size)},
        {"up.weight_scale", "BF16", .length = 2, .data = &bf16_one},
        {"up.input_scale", "BF16", .length = 2, .data = &bf16_one},
    };
    if (mode == DYNAMIC_E4M3)
        tensors[1] = (mr_raw_tensor){"up.weight_scale",
                                     "F32",
                                     1,
                                     {FP8_ROWS},
                                     sizeof(float) * FP8_ROWS,
                                     .data = filled(f, FP8_ROWS, 1)};
    static const size_t n_tensors[] = {2, 3, 1};
    return make_matrix(f, (mr_matrix_options){.module = "up",
                                              .rows = FP8_ROWS,
                                              .columns = FP8_COLUMNS,
                                              .quantization_config = configs[mode],
                                              .tensors = tensors,
                                              .n_tensors = n_tensors[mode]});
}

/* Runs in a context of its own, and says whether that was a GPU's, which leaves a profile. */
static bool ones_sum_to_896(void **state, fp8_mode mode, int32_t n_tokens)
{
    fixture *f = begin(state, MR_TUNING_FULL);
    mr_operator *linear =
        make_linear(f, (mr_linear_options){.parts = {matrix_of_ones(f, mode)},
                                           .max_tokens = n_tokens,
                                           .activations = MR_ACTIVATIONS_CHECKPOINT});
    float *ones = filled(f, (size_t)n_tokens * FP8_COLUMNS, 1);
    const float *y = multiply(f, linear, ones, n_tokens, FP8_COLUMNS, FP8_ROWS);
    for (int32_t i = 0; i < n_tokens * FP8_ROWS; i++)
        if (y[i] != FP8_COLUMNS) fail_msg("[%d][%d] is %g", i / FP8_ROWS, i % FP8_ROWS, y[i]);
    bool gpu = mr_context_is_gpu(f->context);
    end(f);
    return gpu;
}

/* The profile's entries for our shape at this many tokens. */
static json_t *profile_entries(const fixture *f, int32_t n_tokens)
{
    char pattern[128];
    glob_t found;
    snprintf(pattern, sizeof pattern, "%s/tuning-*.json", f->folder);
    if (glob(pattern, 0, NULL, &found) != 0) fail_test(pattern, "there is no profile");
    assert_int_equal(found.gl_pathc, 1);
    json_t *profile = json_load_file(found.gl_pathv[0], 0, NULL), *entries = json_array(), *entry;
    globfree(&found);
    size_t i;
    json_array_foreach(json_object_get(profile, "entries"), i, entry)
    {
        int rows, columns, tokens;
        if (json_unpack(entry, "{s:i, s:i, s:i}", "rows", &rows, "columns", &columns, "tokens",
                        &tokens) == 0 &&
            rows == FP8_ROWS && columns == FP8_COLUMNS && tokens == n_tokens)
            json_array_append(entries, entry);
    }
    json_decref(profile);
    return entries;
}

static void check_fp8_scenario(void **state, fp8_mode mode, int32_t n_tokens)
{
    if (!ones_sum_to_896(state, mode, n_tokens)) return;
    json_t *entries = profile_entries(*state, n_tokens), *times;
    const char *format, *winner;
    assert_int_equal(json_array_size(entries), 1);
    assert_int_equal(json_unpack(json_array_get(entries, 0), "{s:s, s:s, s:o}", "format", &format,
                                 "winner", &winner, "times_us", &times),
                     0);
    assert_contains(format, mode == WEIGHT_ONLY_E5M2 ? "e5m2" : "e4m3");
    assert_true(json_number_value(json_object_get(times, winner)) > 0);
    if (n_tokens == 1)
        assert_true(json_number_value(json_object_get(times, "portable")) > 0);
    else if (!strstr(winner, "tiled-") && !strstr(winner, "persistent") && !strstr(winner, "tma") &&
             !strstr(winner, "cublaslt"))
        fail_msg("%s wins at %d tokens, rather than a tensor-core path", winner, n_tokens);
    json_decref(entries);
}

static void dynamic_e4m3_prefill(void **state)
{
    check_fp8_scenario(state, DYNAMIC_E4M3, PREFILL);
}

static void dynamic_e4m3_decode(void **state)
{
    check_fp8_scenario(state, DYNAMIC_E4M3, 1);
}

static void static_e4m3_prefill(void **state)
{
    check_fp8_scenario(state, STATIC_E4M3, PREFILL);
}

static void static_e4m3_decode(void **state)
{
    check_fp8_scenario(state, STATIC_E4M3, 1);
}

static void unscaled_e5m2_prefill(void **state)
{
    check_fp8_scenario(state, WEIGHT_ONLY_E5M2, PREFILL);
}

static void unscaled_e5m2_decode(void **state)
{
    check_fp8_scenario(state, WEIGHT_ONLY_E5M2, 1);
}

static void profile_names_formats_apart_and_lasts(void **state)
{
    for (fp8_mode mode = DYNAMIC_E4M3; mode <= WEIGHT_ONLY_E5M2; mode++)
        ones_sum_to_896(state, mode, PREFILL);
    json_t *entries = profile_entries(*state, PREFILL);
    assert_int_equal(json_array_size(entries), 3);
    for (size_t i = 0; i < 3; i++)
        assert_false(json_equal(json_object_get(json_array_get(entries, i), "format"),
                                json_object_get(json_array_get(entries, (i + 1) % 3), "format")));

    /* Times that were taken again would differ. */
    ones_sum_to_896(state, STATIC_E4M3, PREFILL);
    json_t *again = profile_entries(*state, PREFILL);
    assert_true(json_equal(entries, again));
    json_decref(again);
    json_decref(entries);
}

static void random_fp8_with_bias(void **state)
{
    enum { ROWS = 75, COLUMNS = 208 };
    fixture *f = begin(state, MR_TUNING_OFF);
    uint8_t codes[ROWS * COLUMNS];
    float *scales = normal_values(f, ROWS, 1e-3f, 2e-4f), *bias = normal_values(f, ROWS, 0, 1);
    float *weights = filled(f, sizeof codes, 0);
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        codes[i] = random_below(&f->seed, 0x7F) | random_below(&f->seed, 2) << 7;
        weights[i] = e4m3_value(codes[i]) * scales[i / COLUMNS];
    }
    const mr_raw_tensor tensors[] = {
        {"q.weight_scale", "F32", 2, {ROWS, 1}, sizeof(float) * ROWS, .data = scales},
        {"q.weight", "F8_E4M3", 2, {ROWS, COLUMNS}, sizeof codes, .data = codes},
        {"q.bias", "F32", 1, {ROWS}, sizeof(float) * ROWS, .data = bias},
    };
    mr_matrix_options options = {.module = "q",
                                 .rows = ROWS,
                                 .columns = COLUMNS,
                                 .quantization_config = "{\"quant_method\": \"fbgemm_fp8\"}",
                                 .tensors = tensors,
                                 .n_tensors = 3};
    assert_gemm(f, make_matrix(f, options), weights, bias, ROWS, COLUMNS);
}

/* ---- bitsandbytes ---------------------------------------------------------------------------- */

static const float fp4_values[16] = {0,        1 / 192.f, 2 / 3.f,  1,          1 / 3.f,  0.5f,
                                     1 / 6.f,  0.25f,     -0.0f,    -1 / 192.f, -2 / 3.f, -1,
                                     -1 / 3.f, -0.5f,     -1 / 6.f, -0.25f};
static const float nf4_values[16] = {
    -1,         -0.6961928f, -0.5250731f, -0.3949175f, -0.2844414f, -0.1847734f, -0.09105f,  0,
    0.0795803f, 0.1609302f,  0.2461123f,  0.3379152f,  0.4407098f,  0.562617f,   0.7229568f, 1};

/* Plain FP4 in bytes, or nested NF4 in a container that is labelled bf16. Blocks hold 64. */
typedef struct bnb_weight {
    int32_t rows, columns;
    bool nested;
    const uint8_t *codes;
    const void *absmax; /* f32, or if nested indices into: */
    const float *nested_map;
    float nested_absmax, nested_offset;
} bnb_weight;

static mr_matrix *bnb_matrix(fixture *f, const bnb_weight *w)
{
    char state[256], nesting[96] = "";
    if (w->nested)
        snprintf(nesting, sizeof nesting, ", \"nested_blocksize\": 256, \"nested_offset\": %.9f",
                 w->nested_offset);
    int64_t length =
        snprintf(state, sizeof state,
                 "{\"quant_type\": \"%s\", \"blocksize\": 64, \"dtype\": \"bfloat16\", "
                 "\"shape\": [%d, %d]%s}",
                 w->nested ? "nf4" : "fp4", w->rows, w->columns, nesting);
    int64_t n_bytes = w->rows * w->columns / 2, n_blocks = (n_bytes + 31) / 32;
    // clang-format off
    const mr_raw_tensor plain[] = {
        {"o.weight", "U8", 2, {n_bytes, 1}, n_bytes, .data = w->codes},
        {"o.weight.absmax", "F32", 1, {n_blocks}, 4 * n_blocks, .data = w->absmax},
        {"o.weight.quant_map", "F32", 1, {16}, 64, .data = fp4_values},
        {"o.weight.quant_state.bitsandbytes__fp4", "U8", 1, {length}, length, .data = state},
    };
    const mr_raw_tensor nested[] = {
        {"o.weight", "BF16", 2, {n_bytes / 2, 1}, n_bytes, .data = w->codes},
        {"o.weight.absmax", "U8", 1, {n_blocks}, n_blocks, .data = w->absmax},
        {"o.weight.quant_map", "F32", 1, {16}, 64, .data = nf4_values},
        {"o.weight.nested_absmax", "F32", 1, {1}, 4, .data = &w->nested_absmax},
        {"o.weight.nested_quant_map", "F32", 1, {256}, 1024, .data = w->nested_map},
        {"o.weight.quant_state.bitsandbytes__nf4", "U8", 1, {length}, length, .data = state},
    };
    // clang-format on
    const char *config = "{\"quant_method\": \"bitsandbytes\", \"load_in_4bit\": true}";
    return make_matrix(f, (mr_matrix_options){.module = "o",
                                              .rows = w->rows,
                                              .columns = w->columns,
                                              .quantization_config = config,
                                              .tensors = w->nested ? nested : plain,
                                              .n_tensors = w->nested ? 6 : 4});
}

/* One row holds +1 at scale 2, and the other -1 at scale 3. */
static void check_bnb_scenario(void **state, bnb_weight weight, uint8_t plus, uint8_t minus,
                               int32_t n_tokens)
{
    fixture *f = begin(state, MR_TUNING_OFF);
    uint8_t codes[64];
    for (int i = 0; i < 64; i++) codes[i] = (i < 32 ? plus : minus) * 0x11;
    weight.codes = codes;
    mr_operator *linear = make_linear(
        f, (mr_linear_options){.parts = {bnb_matrix(f, &weight)}, .max_tokens = n_tokens});
    const float *y = multiply(f, linear, filled(f, (size_t)n_tokens * 64, 1), n_tokens, 64, 2);
    for (int32_t i = 0; i < 2 * n_tokens; i += 2)
        if (y[i] != 128 || y[i + 1] != -192) fail_msg("got %g and %g", y[i], y[i + 1]);
}

static void plain_fp4_in_bytes(void **state)
{
    check_bnb_scenario(state, (bnb_weight){2, 64, .absmax = (const float[]){2, 3}}, 3, 11, 1);
}

static void nested_nf4_in_a_bf16_container(void **state)
{
    const float map[256] = {2, 3};
    bnb_weight weight = {2,
                         64,
                         .nested = true,
                         .absmax = (const uint8_t[]){0, 1},
                         .nested_map = map,
                         .nested_absmax = 1};
    check_bnb_scenario(state, weight, 15, 0, 2);
}

static void random_bnb_with_blocks_across_rows(void **state)
{
    enum { ROWS = 50, COLUMNS = 160, N_BLOCKS = ROWS * COLUMNS / 64 };
    fixture *f = begin(state, MR_TUNING_OFF);
    uint8_t codes[ROWS * COLUMNS / 2], indices[N_BLOCKS];
    for (size_t i = 0; i < sizeof codes; i++) codes[i] = random_below(&f->seed, 256);
    for (size_t i = 0; i < sizeof indices; i++) indices[i] = random_below(&f->seed, 256);
    const float *absmax = normal_values(f, N_BLOCKS, 1, 0.3f),
                *map = normal_values(f, 256, 0, 0.5f);
    const bnb_weight forms[] = {{ROWS, COLUMNS, false, codes, .absmax = absmax},
                                {ROWS, COLUMNS, true, codes, indices, map, 0.4f, 0.75f}};

    for (const bnb_weight *w = forms; w < forms + 2; w++) {
        float *weights = filled(f, 2 * sizeof codes, 0);
        for (int i = 0; i < ROWS * COLUMNS; i++) {
            int code = i % 2 ? codes[i / 2] & 15 : codes[i / 2] >> 4;
            weights[i] = w->nested ? nf4_values[code] * (map[indices[i / 64]] * 0.4f + 0.75f)
                                   : fp4_values[code] * absmax[i / 64];
        }
        assert_gemm(f, bnb_matrix(f, w), weights, NULL, ROWS, COLUMNS);
    }
}

/* ---- Fused quantisers ------------------------------------------------------------------------ */

/* The scale must be a nearest E4M3 for the block, and each code a nearest E2M1 under that scale. */
static void assert_nvfp4_block(const uint8_t *codes, float scale, const float *values, float global)
{
    static const float sizes[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    float largest = 0;
    for (int i = 0; i < 16; i++) {
        int code = codes[i / 2] >> i % 2 * 4 & 15;
        float exact = scale > 0 ? values[i] / (scale * global) : 0;
        float distance = fabsf((code & 8 ? -1 : 1) * sizes[code & 7] - exact);
        for (int other = 0; other < 8; other++)
            assert_true(distance <= fabsf(sizes[other] - fabsf(exact)) + 1e-5f);
        largest = fmaxf(largest, fabsf(values[i]));
    }
    float wanted = largest / 6 / global;
    for (int other = 0; other < 0x7F; other++)
        assert_true(fabsf(scale - wanted) <= fabsf(e4m3_value(other) - wanted) + 1e-6f * wanted);
}

static void assert_nvfp4_layout(const uint8_t *codes, const uint8_t *scales, const float *values,
                                size_t n_rows, const mr_rows_options *options)
{
    size_t blocks = options->columns / 16, tiles = (blocks + 3) / 4, n_scales = 0;
    for (size_t i = 0; i < n_rows * blocks; i++) {
        size_t row = i / blocks, block = i % blocks;
        uint8_t scale = scales[(row / 128 * tiles + block / 4) * 512 + row % 32 * 16 +
                               row % 128 / 32 * 4 + block % 4];
        assert_nvfp4_block(codes + 8 * i, e4m3_value(scale), values + 16 * i, options->scale);
        n_scales += scale != 0;
    }
    /* All the rest is padding. */
    size_t size = mr_quantizer_scale_bytes(MR_QUANTIZER_NVFP4, n_rows, options->columns);
    for (size_t i = 0; i < size; i++) n_scales -= scales[i] != 0;
    assert_int_equal(n_scales, 0);
}

static void assert_fusion(fixture *f, mr_rows_options fused, float *input, float *up)
{
    int32_t n = fused.max_tokens;
    mr_rows_options first = fused, second = fused;
    first.quantizer = MR_QUANTIZER_NONE;
    second.norm.weight = NULL;
    second.gating = MR_GATING_NONE;
    mr_operator *ops[] = {make_rows(f, first), make_rows(f, second), make_rows(f, fused)};

    size_t count = (size_t)n * fused.columns;
    size_t code_bytes = fused.quantizer == MR_QUANTIZER_NVFP4 ? count / 2 : count;
    size_t scale_bytes = mr_quantizer_scale_bytes(fused.quantizer, n, fused.columns);
    void *x = bf16_to_device(f, input, count), *other = up ? bf16_to_device(f, up, count) : NULL;
    void *between = to_device(f, NULL, 2 * count);
    void *codes[] = {to_device(f, NULL, code_bytes), to_device(f, NULL, code_bytes)};
    void *scales[] = {to_device(f, NULL, scale_bytes), to_device(f, NULL, scale_bytes)};
    must_run(ops[0], .n_tokens = n, .input = x, .up = other, .output = between);
    must_run(ops[1], .n_tokens = n, .input = between, .output = codes[0],
             .output_scales = scales[0]);
    must_run(ops[2], .n_tokens = n, .input = x, .up = other, .output = codes[1],
             .output_scales = scales[1]);

    const uint8_t *fused_codes = to_host(f, codes[1], code_bytes);
    const uint8_t *fused_scales = to_host(f, scales[1], scale_bytes);
    assert_memory_equal(fused_codes, to_host(f, codes[0], code_bytes), code_bytes);
    assert_memory_equal(fused_scales, to_host(f, scales[0], scale_bytes), scale_bytes);
    if (fused.quantizer == MR_QUANTIZER_NVFP4)
        assert_nvfp4_layout(fused_codes, fused_scales, bf16_to_host(f, between, count), n, &fused);
}

static float *sawtooth(fixture *f, int count, int period, float rise, float start)
{
    float *values = filled(f, count, start);
    for (int i = 0; i < count; i++) values[i] += (float)(i % period) * rise;
    return values;
}

static const mr_rows_options two_rows_to_nvfp4 = {
    .columns = 128, .max_tokens = 2, .quantizer = MR_QUANTIZER_NVFP4, .scale = 0.25f};

static void fused_norm_to_nvfp4(void **state)
{
    fixture *f = begin(state, MR_TUNING_OFF);
    mr_rows_options options = two_rows_to_nvfp4;
    options.norm = (mr_rms_norm){sawtooth(f, 128, 11, 1 / 32.f, 0.75f), 1e-6f};
    assert_int_equal(mr_quantizer_scale_bytes(MR_QUANTIZER_NVFP4, 2, 128), 1024);
    assert_fusion(f, options, sawtooth(f, 256, 29, 1 / 16.f, -0.875f), NULL);
}

static void fused_gate_to_nvfp4(void **state)
{
    fixture *f = begin(state, MR_TUNING_OFF);
    mr_rows_options options = two_rows_to_nvfp4;
    for (options.gating = MR_GATING_SILU; options.gating <= MR_GATING_GELU_TANH; options.gating++)
        assert_fusion(f, options, sawtooth(f, 256, 31, 1 / 16.f, -0.9375f),
                      sawtooth(f, 256, 17, 1 / 8.f, -1));
}

static void fused_quantizers_on_random_rows(void **state)
{
    enum { N_ROWS = 131, COLUMNS = 336, COUNT = N_ROWS * COLUMNS };
    static const struct {
        mr_gating gating;
        mr_quantizer quantizer;
    } pairs[] = {{MR_GATING_NONE, MR_QUANTIZER_NVFP4},
                 {MR_GATING_SILU, MR_QUANTIZER_NVFP4},
                 {MR_GATING_NONE, MR_QUANTIZER_FP8_TOKEN},
                 {MR_GATING_SILU, MR_QUANTIZER_FP8_GROUP},
                 {MR_GATING_GELU_TANH, MR_QUANTIZER_FP8_STATIC}};
    fixture *f = begin(state, MR_TUNING_OFF);
    for (size_t i = 0; i < sizeof pairs / sizeof *pairs; i++) {
        mr_rows_options options = {.columns = COLUMNS,
                                   .max_tokens = N_ROWS,
                                   .gating = pairs[i].gating,
                                   .quantizer = pairs[i].quantizer,
                                   .scale = 0.03f};
        if (!options.gating)
            options.norm = (mr_rms_norm){normal_values(f, COLUMNS, 1, 0.2f), 1e-6f};
        assert_fusion(f, options, normal_values(f, COUNT, 0, 1), normal_values(f, COUNT, 0, 1));
    }
}

static void a_linear_consumes_quantized_rows(void **state)
{
    enum { ROWS = 64, COLUMNS = 256, N = 9, COUNT = N * COLUMNS };
    static const char *const configs[] = {
        "{\"quant_method\": \"modelopt\", \"quant_algo\": \"NVFP4\"}",
        "{\"quant_method\": \"fp8\", \"weight_block_size\": [128, 128]}"};
    fixture *f = begin(state, MR_TUNING_OFF);
    for (int i = 0; i < 2; i++) {
        mr_matrix *matrix = make_matrix(f, (mr_matrix_options){.module = "down",
                                                               .rows = ROWS,
                                                               .columns = COLUMNS,
                                                               .quantization_config = configs[i],
                                                               .random = true});
        mr_matrix_info info = {.size = sizeof info};
        assert_ok(mr_matrix_read_info(&info, matrix, &err));
        assert_int_equal(info.quantizer, i ? MR_QUANTIZER_FP8_GROUP : MR_QUANTIZER_NVFP4);
        mr_linear_options options = {
            .parts = {matrix}, .max_tokens = N, .activations = MR_ACTIVATIONS_CHECKPOINT};
        mr_operator *whole = make_linear(f, options);
        options.prequantized = true;
        mr_operator *gemm = make_linear(f, options);
        mr_operator *quantizer = make_rows(
            f, (mr_rows_options){.columns = COLUMNS, .max_tokens = N, .consumer = matrix});

        float *x = normal_values(f, COUNT, 0, 1);
        void *codes = to_device(f, NULL, COUNT),
             *y = to_device(f, NULL, sizeof(uint16_t) * N * ROWS);
        void *scales = to_device(f, NULL, mr_quantizer_scale_bytes(info.quantizer, N, COLUMNS));
        must_run(quantizer, .n_tokens = N, .input = bf16_to_device(f, x, COUNT), .output = codes,
                 .output_scales = scales);
        must_run(gemm, .n_tokens = N, .input = codes, .input_scales = scales, .output = y);
        assert_close(bf16_to_host(f, y, (size_t)N * ROWS), multiply(f, whole, x, N, COLUMNS, ROWS),
                     (size_t)N * ROWS, BF16_LIMIT);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_BOTH(dynamic_e4m3_prefill),
        ON_BOTH(dynamic_e4m3_decode),
        ON_BOTH(static_e4m3_prefill),
        ON_BOTH(static_e4m3_decode),
        ON_BOTH(unscaled_e5m2_prefill),
        ON_BOTH(unscaled_e5m2_decode),
        ON_DEVICE(profile_names_formats_apart_and_lasts, "cuda"),
        ON_BOTH(random_fp8_with_bias),
        ON_BOTH(plain_fp4_in_bytes),
        ON_BOTH(nested_nf4_in_a_bf16_container),
        ON_BOTH(random_bnb_with_blocks_across_rows),
        ON_BOTH(fused_norm_to_nvfp4),
        ON_BOTH(fused_gate_to_nvfp4),
        ON_BOTH(fused_quantizers_on_random_rows),
        ON_BOTH(a_linear_consumes_quantized_rows),
    };
    apply_name_filter();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
