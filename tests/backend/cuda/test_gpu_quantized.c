/* Quantised weights and inputs, and the stand-alone work on rows, against the CPU. */
#include "linear_case.h"
#include "rows_case.h"

// clang-format off
#define ADD .epilogue = MR_EPILOGUE_ADD
#define SILU .epilogue = MR_EPILOGUE_GLU, .glu = MR_GLU_SILU
#define GELU .epilogue = MR_EPILOGUE_GLU, .glu = MR_GLU_GELU_TANH

static const linear_spec weights_only[] = {
    {"e4m3_tensor_qkv", 512, .parts = {FP8_TENSOR(256), FP8_TENSOR(64), FP8_TENSOR(64)},
     .norm = true, .bias = true},
    {"e4m3_row_add_10944_columns", 10944, .parts = {FP8_ROW(96)}, ADD},
    {"e4m3_one_cell_100_columns", 100,
     .parts = {FORMAT(E4M3, 97, GRID(WHOLE, F32), .group_rows = WHOLE)}},
    {"e4m3_row_grid_f16", 512, .parts = {FORMAT(E4M3, 128, GRID(WHOLE, F16))}, .f16 = true},
    {"e4m3_blocks_short_edges", 576, .parts = {FP8_BLOCK(320), FP8_BLOCK(192), FP8_BLOCK(72)},
     .norm = true},
    {"e4m3_mx_groups", 256, .parts = {FORMAT(E4M3, 128, GRID(32, E8M0))}},
    {"e5m2_unscaled", 896, .parts = {FORMAT(E5M2, 192, .zero = 0)}},
    {"e5m2_row_silu_f16", 256, .parts = {FORMAT(E5M2, 200, .row_factors = true),
     FORMAT(E5M2, 200, .row_factors = true)}, .f16 = true, .norm = true, SILU},
    {"int8_row", 520, .parts = {INT8_ROW(131)}, .norm = true, .bias = true},
    {"uint8_g128_zeros_f16", 512, .parts = {FORMAT(UINT8, 128, GRID(128, F16), .zeros = true)},
     .f16 = true, ADD},
    {"uint8_row_grid_zero", 384, .parts = {FORMAT(UINT8, 96, GRID(WHOLE, BF16), .zero = 128)}},
    {"uint8_g64_offsets", 320, .parts = {FORMAT(UINT8, 96, GRID(64, BF16), .offsets = true)}},

    {"uint4_g128_qkv", 1024, .parts = {INT4(512), INT4(128), INT4(128)}, .norm = true, .bias = true},
    {"uint4_g128_silu", 512, .parts = {INT4(704), INT4(704)}, .norm = true, SILU},
    {"uint4_g128_36000_rows", 384, .parts = {INT4(36000)}, .bias = true, ADD},
    {"uint4_g128_14336_columns", 14336, .parts = {INT4(200)}, ADD},
    {"uint4_zeros_repeatable", 14336, .parts = {AWQ(6144)}, .most_tokens = 17, .repeats = 500},
    {"uint4_g128_huge_input", 512, .parts = {INT4(128)}, .huge_input = true},
    {"uint4_g128_unfilled", 512, .parts = {INT4(256, .unfilled = true)}, .norm = true},
    {"uint4_zeros_short_last_group", 10944, .parts = {AWQ(96)}, .f16 = true, ADD},
    {"uint4_zeros_huge_input", 512, .parts = {AWQ(128)}, .huge_input = true},
    {"uint4_offsets_huge_input", 512, .parts = {MLX4(128)}, .huge_input = true},
    {"uint4_zeros_logits", 256, .parts = {AWQ(1003)}, .norm = true, .logit_rows = true},
    {"uint4_g32_zeros", 352, .parts = {FORMAT(UINT4, 72, GRID(32, F32), .zeros = true)}},
    {"uint4_row_grid_odd_columns", 173, .parts = {FORMAT(UINT4, 96, GRID(WHOLE, F16), .zero = 8)}},
    {"uint4_permuted", 512, .parts = {AWQ(128, .permutation = true)}, .f16 = true, ADD},
    {"uint4_permuted_apart", 384, .parts = {AWQ(96, .permutation = true),
     AWQ(96, .permutation = true)}, .f16 = true, .norm = true, SILU},
    {"uint4_g64_offsets_gelu", 576, .parts = {MLX4(160), MLX4(160)}, .norm = true, GELU},

    {"nvfp4_silu_own_factors", 512, .parts = {NVFP4(352), NVFP4(352)}, .norm = true, SILU},
    {"nvfp4_add_10944_columns", 10944, .parts = {NVFP4(96)}, ADD},
    {"nvfp4_f16_odd_rows", 208, .parts = {NVFP4(101)}, .f16 = true, .bias = true},
    {"mxfp4_clamped_gate", 288, .parts = {MXFP4(96), MXFP4(96)}, .norm = true, .bias = true,
     .epilogue = MR_EPILOGUE_GLU, .glu = MR_GLU_CLAMPED},
    {"mxfp4", 2880, .parts = {MXFP4(96)}, .norm = true, .bias = true},
    {"nvfp4_huge_input", 512, .parts = {NVFP4(128)}, .huge_input = true},
    {"mxfp4_huge_input", 512, .parts = {MXFP4(128)}, .huge_input = true},
    {"table_g64_huge_input", 512, .parts = {NF4(128)}, .huge_input = true},
    {"table_g64_qkv", 512, .parts = {NF4(256), NF4(64), NF4(64)}, .norm = true},
    {"table_g64_f16", 1024, .parts = {NF4(128)}, .f16 = true, ADD},
    {"table_g4_100_columns", 100, .parts = {FORMAT(TABLE4, 96, GRID(4, F32))}},
    {"table_g256", 768, .parts = {FORMAT(TABLE4, 64, GRID(256, F32))}},

    {"parts_of_three_formats", 256, .parts = {AWQ(128), FORMAT(BF16, 64, .zero = 0), FP8_ROW(64)},
     .norm = true, .bias = true},
    {"gated_parts_of_two_formats", 256, .parts = {NVFP4(96), FP8_TENSOR(96)}, .norm = true, SILU},
};

static const linear_spec gguf[] = {
    {"gguf_q8_0_silu", 352, .parts = {Q8_0(96), Q8_0(96)}, .norm = true, SILU},
    {"gguf_q4_0_add", 1024, .parts = {Q4_0(200)}, ADD},
    {"gguf_q5_0_silu", 960, .parts = {Q5_0(104), Q5_0(104)}, .norm = true, SILU},
    {"gguf_q5_1_f16", 352, .parts = {Q5_1(101)}, .f16 = true, .bias = true},
    {"gguf_q2_k_silu", 768, .parts = {Q2_K(256, 104), Q2_K(256, 104)}, .norm = true, SILU},
    {"gguf_q3_k_add", 2304, .parts = {Q3_K(256, 200)}, ADD},
    {"gguf_q3_k_cut_f16", 352, .parts = {Q3_K(32, 101)}, .f16 = true, .norm = true},
    {"gguf_q4_k_silu", 1024, .parts = {Q4_K(256, 352), Q4_K(256, 352)}, .norm = true, SILU},
    {"gguf_q4_k_cut_inside_groups", 200, .parts = {FORMAT(UINT4, 72, SUBSCALES(8, UINT6_PAIR, 8),
     .offsets = true)}},
    {"gguf_q5_k_reordered", 768, .parts = {Q5_K(128, 96)}, ADD},
    {"gguf_q6_k_14336_columns", 14336, .parts = {Q6_K(256, 96)}, ADD},
    {"gguf_q6_k_logits_f16", 256, .parts = {Q6_K(256, 1003)}, .f16 = true, .norm = true,
     .logit_rows = true},
    {"gguf_q6_k_huge_input", 512, .parts = {Q6_K(256, 128)}, .huge_input = true},
    {"gguf_iq4_xs", 768, .parts = {IQ4_XS(256, 96)}, .norm = true},
    {"gguf_iq3_s_silu", 768, .parts = {IQ3_S(256, 104), IQ3_S(256, 104)}, .norm = true, SILU},
    {"gguf_iq3_s_cut_f16", 352, .parts = {IQ3_S(32, 96)}, .f16 = true, ADD},
    {"gguf_q4_k_m_qkv", 512, .parts = {Q4_K(256, 256), Q4_K(256, 64), Q6_K(256, 64)}, .norm = true},
};

#define QUANTIZED .quantize_input = true

/* The static scales are small enough to clip the outliers. */
static const linear_spec inputs_too[] = {
    {"input_e4m3_static", 896, .parts = {FP8_TENSOR(256, STATIC_FP8(0.03f))}, QUANTIZED, ADD},
    {"input_e4m3_static_own_scales", 512, .parts = {FP8_TENSOR(128, STATIC_FP8(0.013f)),
     FP8_TENSOR(64, STATIC_FP8(0.07f)), FP8_TENSOR(64, STATIC_FP8(0.07f))}, QUANTIZED,
     .norm = true, .bias = true},
    {"input_e4m3_token_silu", 512, .parts = {FP8_ROW(352, TOKEN_FP8), FP8_ROW(352, TOKEN_FP8)},
     QUANTIZED, .norm = true, SILU},
    {"input_e4m3_token_split_f16", 2176, .parts = {FP8_ROW(264, TOKEN_FP8)}, QUANTIZED, .bias = true,
     .f16 = true},
    {"input_e4m3_token_27008_rows", 128, .parts = {FP8_ROW(13504, TOKEN_FP8),
     FP8_ROW(13504, TOKEN_FP8)}, QUANTIZED, SILU, .most_tokens = 100},
    {"input_e4m3_token_14336_columns", 14336, .parts = {FP8_ROW(96, TOKEN_FP8)}, QUANTIZED, ADD},
    {"input_e4m3_token_bounded_f16", 200, .parts = {FP8_ROW(99, INPUT(E4M3_TOKEN, .bound = 6))},
     QUANTIZED, .f16 = true},
    {"input_e4m3_token_e5m2_weights", 256, .parts = {FORMAT(E5M2, 128, TOKEN_FP8)}, QUANTIZED},
    {"input_e4m3_group", 512, .parts = {FP8_BLOCK(256, GROUP_FP8), FP8_BLOCK(128, GROUP_FP8)},
     QUANTIZED, .norm = true},
    {"input_e4m3_group_power_of_two", 576,
     .parts = {FP8_BLOCK(200, INPUT(E4M3_GROUP, .power_of_two = true))}, QUANTIZED, ADD},
    {"input_e4m3_group_silu_split", 2176, .parts = {FP8_BLOCK(384, GROUP_FP8),
     FP8_BLOCK(384, GROUP_FP8)}, QUANTIZED, .norm = true, SILU},
    {"input_e4m3_group_short_edges", 576, .parts = {FP8_BLOCK(352, GROUP_FP8)}, QUANTIZED, ADD},
    {"input_e4m3_group_34816_rows", 256, .parts = {FP8_BLOCK(17408, GROUP_FP8),
     FP8_BLOCK(17408, GROUP_FP8)}, QUANTIZED, SILU},
    {"input_e4m3_token_block_weights", 384, .parts = {FP8_BLOCK(256, TOKEN_FP8)}, QUANTIZED},
    {"input_e4m3_group_with_16bit_gates", 1024, .parts = {FP8_BLOCK(512, GROUP_FP8),
     FORMAT(BF16, 24, .zero = 0), FORMAT(BF16, 24, .zero = 0)}, QUANTIZED, .norm = true},
    {"input_e4m3_group_long_rows_with_16bit_gates", 5120, .parts = {FP8_BLOCK(128, GROUP_FP8),
     FORMAT(BF16, 24, .zero = 0)}, QUANTIZED, .norm = true, .most_tokens = 9},
    {"input_e4m3_group_17408_columns", 17408, .parts = {FP8_BLOCK(128, GROUP_FP8)}, QUANTIZED, ADD,
     .most_tokens = 64},
    {"input_e4m3_group_17952_rows", 384, .parts = {FP8_BLOCK(17952, GROUP_FP8)}, QUANTIZED, .bias = true},
    {"input_e4m3_group_21120_rows_add", 256, .parts = {FP8_BLOCK(21120, GROUP_FP8)}, QUANTIZED, ADD},
    {"input_e4m3_group_repeatable", 4096, .parts = {FP8_BLOCK(4096, GROUP_FP8)}, QUANTIZED,
     .repeats = 100},
    {"input_int8_static", 512, .parts = {INT8_ROW(128, INPUT(INT8_STATIC, .scale = 0.11f,
     .zero = -23))}, QUANTIZED},
    {"input_int8_token", 520, .parts = {INT8_ROW(128, INPUT(INT8_TOKEN, .bound = 0))}, QUANTIZED,
     .norm = true},
    {"input_nvfp4", 528, .parts = {NVFP4(128, INPUT(NVFP4, .scale = 0.007f))}, QUANTIZED,
     .norm = true},
    {"input_of_one_part_only", 256, .parts = {FP8_ROW(128, TOKEN_FP8),
     FORMAT(BF16, 64, .zero = 0)}, QUANTIZED, .norm = true},
    {"input_scheme_not_asked_for", 256, .parts = {FP8_ROW(128, TOKEN_FP8)}},
    {"e4m3_blocks_six_parts", 512, .norm = true, .quantize_input = true,
     .parts = {FP8_BLOCK(128, GROUP_FP8), FP8_BLOCK(128, GROUP_FP8), FP8_BLOCK(384, GROUP_FP8),
               FP8_BLOCK(384, GROUP_FP8), FORMAT(BF16, 3, .zero = 0), FORMAT(BF16, 3, .zero = 0)}},
    {"e4m3_blocks_stores_f32", 384, .parts = {FP8_BLOCK(2048, GROUP_FP8)}, .quantize_input = true,
     .other_output = true},
};

static const embed_spec lookups[] = {
    {"embed_uint4_offsets_tied", 320, MLX4(1003), .scale = 1, .tied = true},
    {"embed_uint8_offsets", 128, FORMAT(UINT8, 300, GRID(32, F16), .offsets = true), .scale = 2.5f,
     .f16 = true},
    {"embed_gguf_q6_k_tied", 512, Q6_K(256, 300), .scale = 1, .tied = true},
    {"embed_gguf_q2_k", 512, Q2_K(256, 300), .scale = 1},
    {"embed_gguf_iq3_s", 256, IQ3_S(256, 300), .scale = 2.5f},
    {"embed_e4m3_row", 100, FP8_ROW(300), .scale = 1},
    {"embed_e4m3_row_rank", 128, FP8_ROW(300), .scale = 1, .first_id = 300, .n_ids = 900},
};

static const rows_spec rows[] = {
    {"rows_norm_100_columns", 100, .norm = true},
    {"rows_norm_f32_input_f16", 4096, .norm = true, .f32_input = true, .f16 = true},
    {"rows_silu_side_by_side", 1536, .gated = true, .side_by_side = true},
    {"rows_clamped_gate", 704, .gated = true, .glu = MR_GLU_CLAMPED},
    {"rows_gelu_odd_columns", 173, .gated = true, .glu = MR_GLU_GELU_TANH},
    {"rows_norm_nvfp4", 2816, .norm = true, .consumer = NVFP4(96, INPUT(NVFP4, .scale = 0.25f))},
    {"rows_silu_nvfp4_short_tile", 208, .gated = true,
     .consumer = NVFP4(64, INPUT(NVFP4, .scale = 0.0013f))},
    {"rows_gelu_nvfp4_f16", 128, .gated = true, .glu = MR_GLU_GELU_TANH, .f16 = true,
     .consumer = NVFP4(64, INPUT(NVFP4, .scale = 0.01f))},
    {"rows_norm_e4m3_static", 896, .norm = true, .consumer = FP8_TENSOR(96, STATIC_FP8(0.007f))},
    {"rows_silu_e4m3_token", 14336, .gated = true, .side_by_side = true,
     .consumer = FP8_ROW(32, TOKEN_FP8)},
    {"rows_norm_e4m3_token_bounded", 100, .norm = true, .f32_input = true,
     .consumer = FP8_ROW(33, INPUT(E4M3_TOKEN, .bound = 2.5f))},
    {"rows_norm_e4m3_group_power_of_two", 576, .norm = true,
     .consumer = FP8_BLOCK(200, INPUT(E4M3_GROUP, .power_of_two = true))},
};
// clang-format on

int main(int argc, char **argv)
{
    (void)argc;
    const case_list lists[] = {
        {CASES(weights_only), .prepare = prepare_linear, .check = check_linear},
        {CASES(gguf), .prepare = prepare_linear, .check = check_linear},
        {CASES(inputs_too), .prepare = prepare_linear, .check = check_linear},
        {CASES(lookups), .prepare = prepare_embed, .check = check_embed},
        {CASES(rows), .prepare = prepare_rows, .check = check_rows},
    };
    return run_trials(argv, lists, MR_COUNT(lists));
}
