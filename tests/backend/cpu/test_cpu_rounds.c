/* The CPU's acceptance, sample, concat and shift, against the headers' rules. */
#include <stdlib.h>

#include "hidden_case.h"
#include "round_case.h"

// clang-format off
static const round_spec rounds[] = {
    {"round_one_draft", 1000, .n_sequences = 12, .rows_each = 1, .first_draft = 14},
    {"round_batch", 1000, .n_sequences = 13, .rows_each = 3, .first_draft = 2, .padding = 5},
    {"round_longest", 50, .n_sequences = 16, .rows_each = 16},
};

static const concat_spec concats[] = {
    {"concat_three_unequal", {100, 284, 36}, {true, false, true}, MR_F32, .padding = 4, .column = 4},
    {"concat_odd", {131, 0, 5}, {true, false, true}, MR_BF16, .padding = 1, .column = 12},
};

static const shift_spec shifts[] = {
    {"shift_f32", 64, .block_size = 16, .type = MR_F32},
    {"shift_pages_of_one", 36, .block_size = 1, .type = MR_F16, .padding = 4},
    {"shift_odd", 61, .block_size = 3, .type = MR_BF16, .padding = 1},
};
// clang-format on

int main(int argc, char **argv)
{
    (void)argc;
    setenv("MILLRACE_TEST_DEVICE", "cpu", 1);
    const case_list lists[] = {
        {CASES(rounds), .prepare = prepare_round, .check = check_round},
        {CASES(concats), .prepare = prepare_concat, .check = check_concat},
        {CASES(shifts), .prepare = prepare_shift, .check = check_shift},
    };
    return run_trials(argv, lists, MR_COUNT(lists));
}
