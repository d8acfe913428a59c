/* Mixtures of experts, and the merge that joins them to the residual stream, against the CPU. */
#include "experts_case.h"
#include "merge_case.h"

// clang-format off
#define GELU .glu = MR_GLU_GELU_TANH
#define CLAMPED .glu = MR_GLU_CLAMPED
#define RELU2 .glu = MR_GLU_RELU2
#define SHARED(count) .shared = (count), .no_shared_gate = true

/* Columns, routed experts, chosen experts, and then the format with an expert's width. */
static const experts_spec mixtures[] = {
    {"experts_bf16", 512, 16, 4, FORMAT(BF16, 192, .zero = 0), .in_place = true},
    {"experts_f16_not_renormalized", 256, 8, 2, FORMAT(F16, 448, .zero = 0), .f16 = true,
     .raw_weights = true},
    {"experts_bf16_256_and_shared", 256, 256, 8, FORMAT(BF16, 64, .zero = 0), .shared = true,
     .in_place = true},
    {"experts_only_shared", 384, 0, 0, FORMAT(BF16, 256, .zero = 0), .shared = true,
     .in_place = true},
    {"experts_bf16_odd_sizes_all_chosen", 100, 3, 3, FORMAT(BF16, 37, .zero = 0), .biases = true,
     .shared = true, .stores = true, .in_place = true},
    {"experts_e4m3_blocks_group_inputs", 512, 12, 4, FP8_BLOCK(384, GROUP_FP8), .shared = true,
     .in_place = true},
    {"experts_e4m3_blocks_short_edges", 320, 6, 1, FP8_BLOCK(192), .stores = true},
    {"experts_e4m3_row_token_inputs", 384, 8, 2, FP8_ROW(256, TOKEN_FP8), .in_place = true},
    {"experts_e4m3_row_f16", 384, 8, 2, FP8_ROW(160), .f16 = true, .factors = true},
    {"experts_nvfp4_factors_704_wide", 2816, 5, 2, NVFP4(704), GELU, .factors = true,
     .own_router_norm = true, .stores = true},
    {"experts_mxfp4_clamped_2880_columns", 2880, 6, 4, MXFP4(352), CLAMPED, .biases = true,
     .in_place = true},
    {"experts_mxfp4_clamped_2880_wide", 160, 4, 2, MXFP4(2880), CLAMPED, .biases = true},
    {"experts_nvfp4_sparse_narrow_tiles", 2048, 32, 2, NVFP4(512), .shared = true, .in_place = true},
    {"experts_uint4_offsets", 320, 40, 6, MLX4(192), .shared = true, .in_place = true},
    {"experts_gguf_q4_k", 512, 16, 4, Q4_K(256, 768), .in_place = true},
    {"experts_gguf_q6_k_cut", 256, 6, 2, Q6_K(64, 192), .shared = true},
    {"experts_gguf_q3_k", 512, 8, 2, Q3_K(256, 256), .stores = true},
    {"experts_gguf_iq3_s", 256, 8, 2, IQ3_S(256, 256), .in_place = true},
    {"experts_gguf_unlike_gates_and_ups", 256, 8, 2, Q4_K(256, 256), .up_format = Q3_K(256, 256),
     .shared = true, .in_place = true},
    {"experts_gguf_unlike_and_biased", 160, 4, 2, MXFP4(1568), .up_format = Q8_0(1568), CLAMPED,
     .biases = true},
    {"experts_sigmoid_bias_shared", 256, 64, 4, FORMAT(BF16, 192, .zero = 0), SHARED(1),
     .routing = {.sigmoid = true, .sum_epsilon = 0.25f}, .choice_bias = true, .factors = true,
     .in_place = true},
    {"experts_sigmoid_groups", 256, 256, 8, FP8_BLOCK(128, GROUP_FP8), SHARED(1),
     .routing = {.sigmoid = true, .n_groups = 8, .top_groups = 4}, .choice_bias = true},
    {"experts_softmax_groups_across_lanes", 128, 160, 6, FORMAT(BF16, 64, .zero = 0), SHARED(2),
     .routing = {.n_groups = 8, .top_groups = 3}, .raw_weights = true, .in_place = true},
    {"experts_relu2_1856_wide", 384, 8, 2, FORMAT(BF16, 1856, .zero = 0), RELU2, SHARED(2),
     .routing.sigmoid = true, .in_place = true},
    {"experts_relu2_nvfp4_22_of_512", 128, 512, 22, NVFP4(64), RELU2, .routing.sigmoid = true,
     .choice_bias = true, .no_norm = true, .stores = true, .in_place = true},
    {"experts_relu2_e4m3_blocks", 256, 32, 2, EXACT_FP8_BLOCK(384), RELU2, .in_place = true},
    {"experts_weighted_inputs", 256, 16, 1, FORMAT(BF16, 192, .zero = 0), SHARED(1),
     .routing = {.sigmoid = true, .scales_input = true}, .raw_weights = true, .in_place = true},
};

static const merge_spec merges[] = {
    {"merge_post_norm", 2304, .input_norm = true},
    {"merge_two_branches", 2816, .second = true, .input_norm = true, .second_norm = true,
     .sum_norm = true},
    {"merge_replacing_8200_columns", 8200, .second = true, .second_norm = true, .replaces = true},
    {"merge_narrow_branches", 256, .second = true, .sum_norm = true, .narrow_branches = true,
     .padding = 24},
    {"merge_odd_columns", 173, .second = true, .input_norm = true, .padding = 3},
    {"merge_scaling_in_place", 100, .replaces = true, .in_place = true},
};
// clang-format on

int main(int argc, char **argv)
{
    (void)argc;
    const case_list lists[] = {
        {CASES(mixtures), .prepare = prepare_experts, .check = check_experts},
        expert_parallel_cases(),
        {CASES(merges), .prepare = prepare_merge, .check = check_merge},
    };
    return run_trials(argv, lists, MR_COUNT(lists));
}
