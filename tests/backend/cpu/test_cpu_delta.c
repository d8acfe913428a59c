/* Speculation changes no bit of a recurrent operator's results. */
#include <stdlib.h>

#include "rollback_case.h"

static const rollback_spec cases[] = {
    {"rounds_of_2", {2, 4, 16, 16, .round_tokens = 2}, .exact = true},
    {"rounds_of_4_odd_sizes", {1, 3, 9, 21, .round_tokens = 4, .taps = 2}, .exact = true},
    {"rounds_of_8", {2, 2, 8, 32, .round_tokens = 8, .taps = 6}, .exact = true},
    {"rounds_of_16", {2, 6, 16, 8, .round_tokens = 16}, .exact = true},
    {"mamba_rounds_of_4", {2, 6, 9, 5, MAMBA, .round_tokens = 4, .norm_groups = 2}, .exact = true},
    {"mamba_rounds_of_16", {1, 2, 8, 20, MAMBA, .round_tokens = 16, .taps = 2}, .exact = true},
    {"convolution_rounds_of_2", {.rule = SHORT_CONVOLUTION, 70, .round_tokens = 2}, .exact = true},
    {"convolution_rounds_of_9", {.rule = SHORT_CONVOLUTION, 5, 9, .taps = 3}, .exact = true},
};

int main(int argc, char **argv)
{
    (void)argc;
    setenv("MILLRACE_TEST_DEVICE", "cpu", 1);
    const case_list list = {CASES(cases), .prepare = prepare_rollback, .check = check_rollback};
    return run_trials(argv, &list, 1);
}
