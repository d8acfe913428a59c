/* Products and lookups with 16- and 32-bit weights, against the CPU. */
#include "linear_case.h"

// clang-format off
#define BF16(n) {.rows = (n), .code = MR_CODE_BF16}
#define F16(n) {.rows = (n), .code = MR_CODE_F16}
#define F32(n) {.rows = (n), .code = MR_CODE_F32}
#define ADD .epilogue = MR_EPILOGUE_ADD
#define SILU .epilogue = MR_EPILOGUE_GLU, .glu = MR_GLU_SILU
#define GELU .epilogue = MR_EPILOGUE_GLU, .glu = MR_GLU_GELU_TANH

static const linear_spec gemms[] = {
    {"bf16_plain", 512, .parts = {BF16(256)}},
    {"bf16_f32_in_and_out", 512, .parts = {BF16(256)}, .other_input = true, .other_output = true},
    {"bf16_qkv", 1024, .parts = {BF16(512), BF16(128), BF16(128)}, .norm = true, .bias = true},
    {"bf16_norm_of_16bit_input", 576, .parts = {BF16(192)}, .norm = true, .other_input = true},
    {"bf16_add", 1024, .parts = {BF16(576)}, ADD},
    {"bf16_add_bias", 896, .parts = {BF16(896)}, .bias = true, ADD},
    {"bf16_silu", 576, .parts = {BF16(1536), BF16(1536)}, .norm = true, SILU},
    {"bf16_gelu_bias", 256, .parts = {BF16(320), BF16(320)}, .norm = true, .bias = true, GELU},
    {"bf16_clamped_gate", 256, .parts = {BF16(200), BF16(200)}, .norm = true, .bias = true,
     .epilogue = MR_EPILOGUE_GLU, .glu = MR_GLU_CLAMPED},
    {"bf16_relu2", 2112, .parts = {BF16(600)}, .norm = true, .epilogue = MR_EPILOGUE_RELU2},
    {"bf16_capped_logits", 256, .parts = {BF16(1003)}, .norm = true, .logit_rows = true, .cap = 1.5f},
    {"bf16_capped_after_bias", 512, .parts = {BF16(256)}, .bias = true, .cap = 3},
    {"bf16_logits", 576, .parts = {BF16(2000)}, .norm = true, .logit_rows = true},
    {"bf16_logits_50000_rows", 128, .parts = {BF16(50000)}, .norm = true, .logit_rows = true,
     .most_tokens = 64},
    {"bf16_logits_odd_rows", 192, .parts = {BF16(1003)}, .norm = true, .bias = true,
     .logit_rows = true},
    {"bf16_4096_square", 4096, .parts = {BF16(4096)}, .norm = true, .most_tokens = 17},
    {"bf16_gated_and_split", 2112, .parts = {BF16(264), BF16(264)}, .norm = true, .bias = true, SILU},
    {"bf16_gated_27008_rows", 192, .parts = {BF16(13504), BF16(13504)}, SILU, .most_tokens = 100},
    {"bf16_96_rows_10944_columns", 10944, .parts = {BF16(96)}, ADD},
    {"bf16_14336_columns", 14336, .parts = {BF16(200)}, ADD},
    {"bf16_norm_of_8192_columns", 8192, .parts = {BF16(96)}, .norm = true},
    {"bf16_100_columns", 100, .parts = {BF16(96)}, .norm = true, .bias = true},
    {"bf16_odd_columns_add", 173, .parts = {BF16(100)}, ADD},
    {"bf16_odd_parts", 264, .parts = {BF16(75), BF16(25), BF16(33)}, .norm = true, .bias = true},
    {"bf16_six_parts", 512, .parts = {BF16(128), BF16(128), BF16(128), BF16(128), BF16(1), BF16(1)},
     .norm = true},
    {"bf16_repeatable_router", 2048, .parts = {BF16(128), BF16(1)}, .norm = true,
     .other_output = true, .repeatable = true},
    {"bf16_odd_gated", 100, .parts = {BF16(173), BF16(173)}, .norm = true, SILU},
    {"bf16_tiny", 32, .parts = {BF16(64)}},
    {"bf16_huge_input", 512, .parts = {BF16(128)}, .huge_input = true},
    {"bf16_one_token_at_most", 512, .parts = {BF16(128)}, .norm = true, .most_tokens = 1},
    {"bf16_unfilled", 512, .parts = {{256, MR_CODE_BF16, .unfilled = true}}, .norm = true},

    {"f16_plain", 512, .parts = {F16(256)}, .f16 = true},
    {"f16_qkv", 768, .parts = {F16(384), F16(96), F16(96)}, .f16 = true, .norm = true, .bias = true},
    {"f16_add_10944_columns", 10944, .parts = {F16(96)}, .f16 = true, ADD},
    {"f16_silu", 512, .parts = {F16(344), F16(344)}, .f16 = true, .norm = true, SILU},
    {"f16_gelu", 200, .parts = {F16(99), F16(99)}, .f16 = true, .norm = true, GELU},
    {"f16_logits", 256, .parts = {F16(1001)}, .f16 = true, .norm = true, .logit_rows = true},
    {"f16_norm_of_huge_input", 512, .parts = {F16(128)}, .f16 = true, .norm = true,
     .huge_input = true},
    {"f16_weights_bf16_activations", 512, .parts = {F16(128)}, .norm = true},

    {"f32_plain", 512, .parts = {F32(256)}},
    {"f32_qkv_100_columns", 100, .parts = {F32(96), F32(33), F32(33)}, .norm = true, .bias = true},
    {"f32_silu", 256, .parts = {F32(200), F32(200)}, .norm = true, SILU},
    {"f32_add", 1000, .parts = {F32(96)}, ADD},
    {"parts_of_three_types", 256, .parts = {BF16(128), F32(64), F16(64)}, .norm = true},
};

static const embed_spec lookups[] = {
    {"embed_bf16", 576, BF16(1000), .scale = 1},
    {"embed_bf16_tied", 256, BF16(1003), .scale = 16, .tied = true},
    {"embed_f16_100_columns", 100, F16(333), .scale = 3.3f, .f16 = true},
    {"embed_f32_tied", 72, F32(250), .scale = 1, .tied = true},
    {"embed_first_rank", 576, BF16(334), .scale = 2, .n_ids = 1000},
    {"embed_middle_rank_100_columns", 100, BF16(334), .scale = 1, .first_id = 334, .n_ids = 1000},
    {"embed_last_rank_tied", 256, BF16(332), .scale = 1, .tied = true, .first_id = 668,
     .n_ids = 1000},
};
// clang-format on

int main(int argc, char **argv)
{
    (void)argc;
    const case_list lists[] = {
        {CASES(gemms), .prepare = prepare_linear, .check = check_linear},
        {CASES(lookups), .prepare = prepare_embed, .check = check_embed},
    };
    return run_trials(argv, lists, MR_COUNT(lists));
}
