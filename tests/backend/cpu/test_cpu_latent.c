/* The CPU's latent attention, which absorbs, against the expanded form in double. */
#include <stdlib.h>

#include "latent_case.h"

// clang-format off
static const step_spec steps[] = {
    {"decode", {{0, 1}, {1, 1}, {63, 1}, {64, 1}, {150, 1}}},
    {"one token", {{77, 1}}},
    {"mixed", {{40, 1}, {0, 35}, {58, 9}}},
    {0},
};

/* Heads; the rank; and the plain, rotated and value sizes. */
static const latent_spec cases[] = {
    {"odd_sizes", 3, 21, 9, 6, 13, MR_F32, .block_size = 7, .steps = steps},
    {"rotate_half_scaled", 2, 40, 16, 8, 24, MR_F32, .rotate_half = true, .query_scaling = true,
     .steps = steps},
    {"skips_first_bf16", 2, 32, 8, 16, 8, MR_BF16, .skips_first = true, .steps = steps},
    {"more_heads_than_a_task", 35, 12, 4, 2, 3, MR_F32, .block_size = 1, .steps = steps},
    {"write_only", 0, 24, 0, 8, 0, MR_F16, .steps = steps},
};
// clang-format on

static void check(trial *t)
{
    check_latent_definition(t);
    check_latent_runs_change_no_bit(t);
}

int main(int argc, char **argv)
{
    (void)argc;
    setenv("MILLRACE_TEST_DEVICE", "cpu", 1);
    const case_list list = {CASES(cases), .prepare = prepare_latent, .check = check};
    return run_trials(argv, &list, 1);
}
