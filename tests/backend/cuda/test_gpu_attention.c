/* Paged attention and its cache, against the CPU. */
#include "replay_case.h"

// clang-format off
#define AT(length) {(length) - 1, 1} /* a decoded token that makes a sequence this long */
#define FIVE_FROM(n) AT(n), AT((n) + 7), AT((n) + 14), AT((n) + 21), AT((n) + 28)

static const step_spec every_kind[] = {
    {"decode at 38", {AT(38)}},
    {"decode at 1100", {AT(1100)}},
    {"decode of 6", {AT(1), AT(15), AT(16), AT(17), AT(200), AT(513)}},
    {"decode of 40", {FIVE_FROM(1), FIVE_FROM(2), FIVE_FROM(3), FIVE_FROM(30), FIVE_FROM(31),
                      FIVE_FROM(60), FIVE_FROM(61), FIVE_FROM(120)}},
    {"prefill of 2", {{0, 2}}},
    {"prefill of 300", {{0, 300}}},
    {"prefill of 70 after 277", {{277, 70}}},
    {"mixed", {AT(1), AT(41), AT(334), {0, 2}, {19, 17}, {128, 65}, {0, 33}, {250, 5}}},
    {"a single token after a prompt", {AT(20), {3, 9}, AT(77)}},
    {0},
};

static const step_spec every_length[] = {
    {"length 1", {AT(1)}},
    {"length 15", {AT(15)}},
    {"length 16", {AT(16)}},
    {"length 17", {AT(17)}},
    {"length 64", {AT(64)}},
    {"length 65", {AT(65)}},
    {"length 513", {AT(513)}},
    {"length 4097", {AT(4097)}},
    {"all lengths", {AT(1), AT(15), AT(4097), AT(16), AT(17), AT(513)}},
    {"mixed", {AT(513), AT(3), {4000, 97}}},
    {0},
};

/* With 8 KV heads, the first has more merging blocks than a card has SMs, so none of them may poll. */
static const step_spec crowded[] = {
    {"decode of 30", {AT(4500), FIVE_FROM(1), FIVE_FROM(60), FIVE_FROM(120), FIVE_FROM(190),
                      FIVE_FROM(300), AT(64), AT(65), AT(129), AT(4200)}},
    {"decode of 2", {AT(4500), AT(200)}},
    {0},
};

static const step_spec one_of_each[] = {{"mixed", {AT(90), {20, 19}}}, {0}};

static const step_spec growing_alone[] = {
    {"length 1", {AT(1)}},     {"length 64", {AT(64)}},   {"length 65", {AT(65)}},
    {"length 129", {AT(129)}}, {"length 4097", {AT(4097)}}, {"length 17", {AT(17)}},
    {"length 700", {AT(700)}}, {0},
};

static const step_spec growing_together[] = {
    {"below the threshold", {AT(1), AT(63), AT(16), AT(40)}},
    {"at the threshold", {AT(2), AT(64), AT(17), AT(65)}},
    {"far apart", {AT(2500), AT(65), AT(1), AT(513)}},
    {"short again", {AT(5), AT(1), AT(2), AT(64)}},
    {0},
};

/* Query heads, KV heads and their size. */
static const attention_spec shapes[] = {
    {"h64_group1", 4, 4, 64, .steps = every_kind},
    {"h64_group3", 9, 3, 64, .steps = every_kind},
    {"h64_group7_f16", 14, 2, 64, .f16 = true, .steps = every_kind},
    {"h96_group1", 3, 3, 96, .steps = every_kind},
    {"h96_group2_partial_rope_norms", 4, 2, 96, .norms = true, .rope_width = 72, .steps = every_kind},
    {"h128_group4_norms", 8, 2, 128, .norms = true, .steps = every_kind},
    {"h128_group16", 16, 1, 128, .steps = every_kind},
    {"h128_group2_partial_rope_f16", 4, 2, 128, .f16 = true, .rope_width = 32, .steps = every_kind},
    {"h256_group2_norms", 4, 2, 256, .norms = true, .steps = every_kind},
    {"h256_group4_no_rope_f16", 4, 1, 256, .f16 = true, .rope_width = NO_ROPE, .steps = every_kind},
    {"h128_one_head", 1, 1, 128, .steps = every_kind},
    {"h128_group5_one_kv_head", 5, 1, 128, .steps = every_kind},
    {"h16_group2", 4, 2, 16, .steps = every_kind},
    {"h32_group2_norms", 4, 2, 32, .norms = true, .steps = every_kind},
    {"h80_group2", 4, 2, 80, .steps = every_kind},

    {"window_1", 4, 2, 64, .window = 1, .steps = every_kind},
    {"window_23", 4, 2, 128, .window = 23, .group = 1, .steps = every_kind},
    {"window_128_h256", 2, 1, 256, .window = 128, .group = 3, .steps = every_kind},
    {"blocks_of_32", 8, 2, 128, .block_size = 32, .steps = every_kind},
    {"blocks_of_5", 4, 2, 64, .block_size = 5, .steps = every_kind},
    {"blocks_of_5_window_f16", 3, 1, 128, .f16 = true, .window = 50, .block_size = 5,
     .steps = every_kind},

    {"fp8_h64", 6, 2, 64, .fp8_cache = true, .steps = every_kind},
    {"fp8_h128_norms", 8, 2, 128, .fp8_cache = true, .norms = true, .steps = every_kind},
    {"fp8_h96_blocks_of_5_f16", 2, 2, 96, .f16 = true, .fp8_cache = true, .block_size = 5,
     .steps = every_kind},
    {"fp8_h256_window", 4, 2, 256, .fp8_cache = true, .window = 100, .steps = every_kind},

    {"gated_h256_group8", 8, 1, 256, .gated = true, .norms = true, .rope_width = 64,
     .steps = every_kind},
    {"gated_h80_group12_f16", 24, 2, 80, .f16 = true, .gated = true, .steps = every_kind},
    {"gates_apart_no_rope_scaled_queries", 16, 1, 128, .gates_apart.function = MR_GATE_SIGMOID,
     .rope_width = NO_ROPE, .query_scaling = {0.3f, 50, 1}, .steps = every_kind},
    {"softplus_head_gates_chunked_neighbours", 10, 2, 128, .gates_apart = {MR_GATE_SOFTPLUS, .per_head = true},
     .window = 100, .chunked = true, .norms = true, .rope_width = 64, .rope_pairs_neighbours = true, .steps = every_kind},
    {"capped_h256_window", 4, 2, 256, .cap = 2.5f, .window = 100, .steps = every_kind},
    {"capped_at_50_h128_f16", 4, 2, 128, .f16 = true, .cap = 50, .steps = every_kind},
    {"sinks_h64_window", 16, 2, 64, .sinks = true, .window = 128, .steps = every_kind},
    {"value_norm_alone", 4, 2, 128, .value_norm = true, .steps = every_kind},
    {"every_option_fp8", 10, 1, 128, .fp8_cache = true, .norms = true, .value_norm = true,
     .gated = true, .sinks = true, .cap = 3, .steps = every_kind},

    {"h512_group8_values_are_keys", 16, 2, 512, .norms = true, .value_norm = true,
     .values_are_keys = true, .steps = every_kind},
    {"h512_fp8_gated_blocks_of_5", 3, 1, 512, .fp8_cache = true, .gated = true, .rope_width = 128,
     .block_size = 5, .steps = every_kind},
    {"h512_read_only_window_f16", 4, 2, 512, .f16 = true, .reads_only = true, .norms = true,
     .window = 70, .steps = every_kind},

    {"write_only", 0, 2, 128, .rope_width = NO_ROPE, .steps = every_kind},
    {"write_only_norm_rope_fp8", 0, 3, 64, .fp8_cache = true, .norms = true, .steps = every_kind},
    {"read_only", 4, 2, 256, .reads_only = true, .rope_width = NO_ROPE, .steps = every_kind},
    {"read_only_norm_rope_window", 8, 2, 64, .reads_only = true, .norms = true, .window = 40,
     .steps = every_kind},

    /* The keys alone are more than 2^32 elements. */
    {"pool_of_70000_pages", 32, 32, 128, .first_page = 70000, .steps = one_of_each},
};

static const attention_spec forms[] = {
    {"forms_h64", 8, 2, 64, .steps = every_length},
    {"forms_h96_f16", 2, 2, 96, .f16 = true, .steps = every_length},
    {"forms_h128_norms", 8, 2, 128, .norms = true, .steps = every_length},
    {"forms_h256", 4, 2, 256, .steps = every_length},
    {"forms_window_blocks_of_5", 7, 1, 128, .window = 300, .block_size = 5, .steps = every_length},
    {"forms_sinks_gated", 11, 1, 64, .sinks = true, .gated = true, .steps = every_length},
    {"forms_h512_fp8", 8, 1, 512, .fp8_cache = true, .norms = true, .value_norm = true,
     .steps = every_length},
    {"forms_crowded_gated", 16, 8, 64, .gated = true, .steps = crowded},
    {"forms_fp8", 4, 1, 128, .fp8_cache = true, .steps = every_length},
};

static const attention_spec replays[] = {
    {"replay_of_one_sequence", 8, 2, 64, .steps = growing_alone},
    {"replay_of_four_sequences", 8, 2, 64, .steps = growing_together},
};
// clang-format on

int main(int argc, char **argv)
{
    (void)argc;
    const case_list lists[] = {
        {CASES(shapes), .prepare = prepare_attention, .check = check_attention},
        {CASES(forms), .prepare = prepare_attention, .check = check_attention, .every_form = true},
        {CASES(replays), .prepare = prepare_replay, .check = check_replay, .every_form = true},
    };
    return run_trials(argv, lists, MR_COUNT(lists));
}
