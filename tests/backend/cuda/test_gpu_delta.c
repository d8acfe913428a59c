/* The gated delta rule against the CPU. */
#include "recurrent_step_case.h"
#include "rollback_case.h"

// clang-format off
/* Few shapes have rounds, since each costs its own compiles. */
#define ROUNDS_OF_16 {2, 4, 128, 128, .round_tokens = 16}
#define ROUNDS_OF_4_F16 {1, 3, 128, 128, .round_tokens = 4, .f16 = true}
#define ROUNDS_OF_5_SMALL {2, 4, 16, 32, .round_tokens = 5, .decay = 0.1f, .taps = 3, .gap = 1}
#define SIGMOID_GATE {1, 3, 128, 128, .round_tokens = 4, .sigmoid_gate = true}

static const recurrent_spec shapes[] = {
    {"delta_128", {2, 4, 128, 128, .round_tokens = 0}, .steps = every_length},
    {"delta_128_strong_decay", {2, 4, 128, 128, .decay = 30}, .steps = mixed_runs},
    {"delta_128_weak_decay", {2, 4, 128, 128, .decay = 1e-4f}, .steps = long_prompt},
    {"delta_128_tokens_alike", {2, 4, 128, 128, .alike = true}, .steps = mixed_runs},
    {"delta_128_many_runs", {2, 4, 128, 128, .round_tokens = 0}, .steps = many_runs},
    {"delta_128_replay", {2, 4, 128, 128, .round_tokens = 0}, .steps = decode_steps, .recorded = true},
    {"delta_128_f16_three_to_a_key_head", {1, 3, 128, 128, .f16 = true}, .steps = every_length},
    {"delta_128_one_head", {1, 1, 128, 128, .round_tokens = 0}, .steps = mixed_runs},
    {"delta_128_16_and_32_heads", {16, 32, 128, 128, .round_tokens = 0}, .steps = mixed_runs},
    {"delta_128_many_sequences", {12, 36, 128, 128, .round_tokens = 0}, .steps = many_sequences},
    {"delta_64_32_unaligned_3_taps", {3, 3, 64, 32, .taps = 3, .gap = 1}, .steps = every_length},
    /* With hardly any decay, a chunk would overwrite so small a state several times, and lose
     * more to cancellation than a model's heads do. */
    {"delta_16_64", {2, 4, 16, 64, .decay = 0.1f}, .steps = every_length},
    {"delta_32_16_f16", {1, 2, 32, 16, .f16 = true}, .steps = mixed_runs},
    {"sigmoid_gate", SIGMOID_GATE, .steps = mixed_runs},
    {"sigmoid_gate_rounds", SIGMOID_GATE, short_rounds, .in_rounds = true},
    {"round_16", ROUNDS_OF_16, long_rounds, .in_rounds = true},
    {"round_16_replay", ROUNDS_OF_16, replayed_rounds, .in_rounds = true, .recorded = true},
    {"round_16_draft_pass_2", ROUNDS_OF_16, draft_pass, .in_rounds = true, .first_draft = 2},
    {"round_16_draft_pass_14", ROUNDS_OF_16, draft_pass, .in_rounds = true, .first_draft = 14},
    {"round_16_then_decode", ROUNDS_OF_16, .steps = many_sequences},
    {"round_16_then_prefill", ROUNDS_OF_16, .steps = mixed_runs},
    {"round_4_f16", ROUNDS_OF_4_F16, short_rounds, .in_rounds = true},
    {"round_4_f16_then_others", ROUNDS_OF_4_F16, .steps = mixed_runs},
    {"round_5_small_unaligned", ROUNDS_OF_5_SMALL, short_rounds, .in_rounds = true},
    {"round_4_16_and_48_heads", {16, 48, 128, 128, .round_tokens = 4}, wide_round, .in_rounds = true},
};

static const rollback_spec rollbacks[] = {
    {"rollback_16", ROUNDS_OF_16, .exact = false},
    {"rollback_4_f16", ROUNDS_OF_4_F16, .exact = false},
    {"rollback_5_small_unaligned", ROUNDS_OF_5_SMALL, .exact = false},
    {"deterministic_16", ROUNDS_OF_16, .exact = true},
    {"deterministic_5_small_unaligned", ROUNDS_OF_5_SMALL, .exact = true},
};
// clang-format on

int main(int argc, char **argv)
{
    (void)argc;
    const case_list lists[] = {
        {CASES(shapes), .prepare = prepare_recurrent_steps, .check = check_recurrent_steps},
        {CASES(rollbacks), .prepare = prepare_rollback, .check = check_rollback},
    };
    return run_trials(argv, lists, MR_COUNT(lists));
}
