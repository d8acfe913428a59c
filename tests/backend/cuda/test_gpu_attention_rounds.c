/* Attention in rounds of speculation, against the CPU: verification, and the masks of drafters. */
#include <stdlib.h>

#include "replay_case.h"

// clang-format off
#define FOUR_FROM(start, n) {start, n}, {(start) + 5, n}, {(start) + 15, n}, {(start) + 46, n}
#define SIXTEEN_FROM(start, n) \
    FOUR_FROM(start, n), FOUR_FROM((start) + 1, n), FOUR_FROM((start) + 63, n), FOUR_FROM((start) + 130, n)

/* A run's length picks the variant of the kernel, and the context the number of splits. */
static const step_spec every_run[] = {
    {"2 at 1", {{1, 2}}},
    {"2 at 700 and 15", {{700, 2}, {15, 2}}},
    {"3 at 14", {{14, 3}}},
    {"4 at 512", {{512, 4}}},
    {"4, uneven", {{1, 4}, {1300, 4}, {29, 4}, {64, 4}}},
    {"7 at 250", {{250, 7}}},
    {"8 at 1021", {{1021, 8}}},
    {"11, uneven", {{90, 11}, {5, 11}, {333, 11}}},
    {"16 at 1 and 601", {{1, 16}, {601, 16}}},
    {"1, uneven", {{1, 1}, {2, 1}, {16, 1}, {17, 1}, {900, 1}}},
    {0},
};

/* As an autoregressive drafter has them. */
static const step_spec draft_passes[] = {
    {"1 at 1", {{1, 1}}},
    {"1 at 1100", {{1100, 1}}},
    {"1, uneven", {{1, 1}, {2, 1}, {15, 1}, {16, 1}, {17, 1}, {200, 1}, {513, 1}}},
    {0},
};

static const step_spec largest_rounds[] = {
    {"16 runs of 16", {SIXTEEN_FROM(1, 16)}},
    {"32 runs of 8", {SIXTEEN_FROM(1, 8), SIXTEEN_FROM(1000, 8)}},
    {0},
};

/* In the second, a pipeline has more than the 32 tiles whose pages it looks up at once. */
static const step_spec long_contexts[] = {
    {"4 at 33000", {{33000, 4}}},
    {"16 at 20000 and 3", {{20000, 16}, {3, 16}}},
    {0},
};

static const step_spec growing[] = {
    {"short", {{1, 4}, {13, 4}}},
    {"far apart", {{2500, 4}, {62, 4}}},
    {"both long", {{700, 4}, {1100, 4}}},
    {"short again", {{30, 4}, {1, 4}}},
    {0},
};

#define ROUNDS .round_tokens = 16, .steps = every_run
#define DRAFTS .round_tokens = 1, .steps = draft_passes

/* Query heads, KV heads and their size. */
static const attention_spec shapes[] = {
    {"qwen_h256_group6_gated", 12, 2, 256, .gated = true, .norms = true, .rope_width = 64, ROUNDS},
    {"chunked_head_gates", 10, 2, 128, .gates_apart = {MR_GATE_SOFTPLUS, .per_head = true}, .window = 24,
     .chunked = true, .query_scaling = {0.3f, 50, 0}, ROUNDS},
    {"llama_h128_group4", 8, 2, 128, ROUNDS},
    {"gemma_h512_group8", 8, 1, 512, .norms = true, .value_norm = true, .values_are_keys = true, ROUNDS},
    {"gemma_h256_read_only_window_capped", 4, 2, 256, .reads_only = true, .window = 100, .cap = 2.5f,
     .group = 1, ROUNDS},
    {"gpt_oss_h64_sinks_window", 16, 2, 64, .sinks = true, .window = 128, ROUNDS},
    {"h80_group3_window_3_blocks_of_5_f16", 3, 1, 80, .f16 = true, .window = 3, .block_size = 5, ROUNDS},
    {"fp8_h256_group12_every_option", 24, 2, 256, .fp8_cache = true, .norms = true, .gated = true,
     .sinks = true, .cap = 3, .block_size = 32, ROUNDS},
    {"write_only", 0, 2, 128, .norms = true, ROUNDS},
    {"largest", 16, 8, 64, .round_tokens = 16, .steps = largest_rounds},

    {"mtp_skips_first", 12, 2, 256, .gated = true, .norms = true, .skips_first = true, DRAFTS},
    {"assistant_skips_own_fp8_window", 4, 2, 256, .reads_only = true, .skips_own = true,
     .fp8_cache = true, .window = 100, DRAFTS},
    {"dflash_bidirectional", 8, 2, 128, .norms = true, .bidirectional = true, ROUNDS},
    {"bidirectional_window_6", 2, 2, 64, .bidirectional = true, .window = 6, ROUNDS},
    {"skips_both", 2, 1, 64, .reads_only = true, .skips_first = true, .skips_own = true, ROUNDS},
};

static const attention_spec forms[] = {
    {"forms_sinks_window", 4, 1, 64, .sinks = true, .window = 500, ROUNDS},
    {"forms_long", 4, 1, 32, .round_tokens = 16, .steps = long_contexts},
};

static const attention_spec replays[] = {
    {"replay_of_a_round", 8, 2, 64, .round_tokens = 4, .steps = growing},
};

static const attention_spec deterministic_targets[] = {
    {"deterministic_target", 8, 2, 128, ROUNDS},
};

static const attention_spec deterministic_drafters[] = {
    {"deterministic_mtp", 12, 2, 256, .gated = true, .norms = true, .skips_first = true, DRAFTS},
    {"deterministic_dflash", 8, 2, 128, .norms = true, .bidirectional = true, ROUNDS},
};
// clang-format on

/* Takes the tested device's place in the cases that are named for it. */
static mr_device *deterministic;

static void prepare_deterministic(trial *t)
{
    const char *arch = getenv("MILLRACE_TEST_CUDA_ARCH");
    const mr_device_config config = {.name = getenv("MILLRACE_TEST_DEVICE"),
                                     .cuda_arch = arch ? (int32_t)strtol(arch, NULL, 10) : 0,
                                     .tuning = MR_TUNING_OFF,
                                     .deterministic = true};
    if (!deterministic) assert_ok(mr_device_open(&deterministic, &config, &err));
    assert_int_equal(deterministic->is_gpu, t->sides[TESTED].device->is_gpu);
    t->sides[TESTED].device = deterministic;
    prepare_attention(t);
}

static void check_deterministic_drafter(trial *t)
{
    ON(&t->sides[TESTED], finish_preparing(deterministic, &err));
    check_attention(t);
}

static void check_deterministic_target(trial *t)
{
    check_deterministic_drafter(t);
    check_rounds_change_no_bit(t);
}

int main(int argc, char **argv)
{
    (void)argc;
    const case_list lists[] = {
        {CASES(shapes), .prepare = prepare_attention, .check = check_attention},
        {CASES(forms), .prepare = prepare_attention, .check = check_attention, .every_form = true},
        {CASES(replays), .prepare = prepare_replay, .check = check_replay, .every_form = true},
        {CASES(deterministic_targets), .prepare = prepare_deterministic,
         .check = check_deterministic_target},
        {CASES(deterministic_drafters), .prepare = prepare_deterministic,
         .check = check_deterministic_drafter},
    };
    int status = run_trials(argv, lists, MR_COUNT(lists));
    if (deterministic) deterministic->backend->close(deterministic);
    return status;
}
