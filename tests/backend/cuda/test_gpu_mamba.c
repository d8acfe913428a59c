/* Mamba-2 and the short convolution against the CPU. */
#include "recurrent_step_case.h"
#include "rollback_case.h"

// clang-format off
/* Each shape costs its own compiles. The first two have the heads of Nemotron 3 and of Granite. */
#define GROUPED {2, 16, 128, 64, MAMBA, .round_tokens = 16, .norm_groups = 2}
#define ONE_NORM {1, 72, 128, 64, MAMBA, .norm_groups = 1}
#define HEADS_OF_80_F16 {2, 6, 128, 80, MAMBA, .round_tokens = 4, .norm_groups = 2, .f16 = true}
#define SMALL_NO_NORM {1, 5, 16, 32, MAMBA, .round_tokens = 5, .taps = 3, .clamped = true}
#define CONVOLUTION {.rule = SHORT_CONVOLUTION, 1032, .round_tokens = 16, .taps = 3}
#define UNALIGNED_F16 {.rule = SHORT_CONVOLUTION, 133, .round_tokens = 4, .taps = 5, .f16 = true, .biased = true}

static const recurrent_spec shapes[] = {
    {"mamba_grouped", GROUPED, .steps = every_length},
    {"mamba_grouped_long_prompt", GROUPED, .steps = long_prompt},
    {"mamba_grouped_many_runs", GROUPED, .steps = many_runs},
    {"mamba_grouped_replay", GROUPED, .steps = decode_steps, .recorded = true},
    {"mamba_grouped_rounds", GROUPED, long_rounds, .in_rounds = true},
    {"mamba_grouped_rounds_replay", GROUPED, replayed_rounds, .in_rounds = true, .recorded = true},
    {"mamba_grouped_draft_pass", GROUPED, draft_pass, .in_rounds = true, .first_draft = 14},
    {"mamba_one_norm", ONE_NORM, .steps = mixed_runs},
    {"mamba_one_norm_many_sequences", ONE_NORM, .steps = many_sequences},
    {"mamba_80_f16", HEADS_OF_80_F16, .steps = every_length},
    {"mamba_80_f16_rounds", HEADS_OF_80_F16, short_rounds, .in_rounds = true},
    {"mamba_small_no_norm", SMALL_NO_NORM, .steps = every_length},
    {"mamba_small_no_norm_rounds", SMALL_NO_NORM, short_rounds, .in_rounds = true},
    {"convolution", CONVOLUTION, .steps = every_length},
    {"convolution_many_runs", CONVOLUTION, .steps = many_runs},
    {"convolution_replay", CONVOLUTION, .steps = decode_steps, .recorded = true},
    {"convolution_rounds", CONVOLUTION, long_rounds, .in_rounds = true},
    {"convolution_draft_pass", CONVOLUTION, draft_pass, .in_rounds = true, .first_draft = 14},
    {"convolution_unaligned_f16", UNALIGNED_F16, .steps = every_length},
    {"convolution_unaligned_f16_rounds", UNALIGNED_F16, short_rounds, .in_rounds = true},
};

static const rollback_spec rollbacks[] = {
    {"mamba_rollback_80_f16", HEADS_OF_80_F16, .exact = false},
    {"mamba_rollback_small_no_norm", SMALL_NO_NORM, .exact = false},
    {"mamba_deterministic", GROUPED, .exact = true},
    {"convolution_deterministic", CONVOLUTION, .exact = true},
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
