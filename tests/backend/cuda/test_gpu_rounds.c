/* Acceptance, and the operators that every drafter uses: sample, concat and shift. */
#include "hidden_case.h"
#include "round_case.h"

// clang-format off
static const round_spec rounds[] = {
    {"round_one_draft", 248320, .n_sequences = 1, .rows_each = 1, .first_draft = 14},
    {"round_one_sequence", 248320, .n_sequences = 1, .rows_each = 8, .padding = 64},
    {"round_batch", 248320, .n_sequences = 6, .rows_each = 3, .first_draft = 2},
    {"round_longest", 50, .n_sequences = 16, .rows_each = 16},
    {"round_block", 50, .n_sequences = 16, .rows_each = 15, .padding = 3},
};

static const concat_spec concats[] = {
    {"concat_two_norms", {5120, 5120}, {true, true}, .type = MR_BF16},
    {"concat_three_unequal", {100, 2884, 36}, {true, false, true}, MR_F16, .padding = 4, .column = 4},
    {"concat_into_a_wider_row", {256}, .type = MR_F32, .padding = 128, .column = 512},
    {"concat_odd", {1031, 0, 5}, {true, false, true}, MR_BF16, .padding = 1, .column = 12},
    {"concat_odd_f32", {64, 66}, {false, true}, .type = MR_F32},
};

static const shift_spec shifts[] = {
    {"shift_wide", 5120, .block_size = 16, .type = MR_BF16},
    {"shift_pages_of_one", 36, .block_size = 1, .type = MR_F16, .padding = 4},
    {"shift_odd", 601, .block_size = 3, .type = MR_BF16, .padding = 1},
};
// clang-format on

int main(int argc, char **argv)
{
    (void)argc;
    const case_list lists[] = {
        {CASES(rounds), .prepare = prepare_round, .check = check_round},
        {CASES(concats), .prepare = prepare_concat, .check = check_concat},
        {CASES(shifts), .prepare = prepare_shift, .check = check_shift},
    };
    return run_trials(argv, lists, MR_COUNT(lists));
}
