/* Latent attention and its cache, against the CPU. */
#include <stdlib.h>

#include "latent_case.h"

// clang-format off
#define AT(length) {(length) - 1, 1} /* a decoded token that makes a sequence this long */
#define FIVE_FROM(n) AT(n), AT((n) + 7), AT((n) + 14), AT((n) + 21), AT((n) + 28)

/* Prompts that average 256 tokens or more take the expanded form. */
static const step_spec every_kind[] = {
    {"decode at 38", {AT(38)}},
    {"decode at 1100", {AT(1100)}},
    {"decode of 6", {AT(1), AT(31), AT(32), AT(33), AT(200), AT(513)}},
    {"decode of 40", {FIVE_FROM(1), FIVE_FROM(2), FIVE_FROM(3), FIVE_FROM(30), FIVE_FROM(31),
                      FIVE_FROM(60), FIVE_FROM(120), FIVE_FROM(400)}},
    {"a round", {{0, 4}, {62, 4}, {700, 4}}},
    {"absorbed prefill", {AT(1), AT(334), {0, 2}, {19, 17}, {128, 65}, AT(77), {250, 5}}},
    {"expanded prefill", {{0, 300}}},
    {"both forms", {AT(41), AT(334), {0, 256}, {100, 3}, {77, 520}}},
    {0},
};

/* Together these contexts are longer than either, which is all that the scratch is sized for. */
static const step_spec two_contexts[] = {{"two prompts", {AT(9), {300, 520}, {330, 515}}}, {0}};

static const step_spec every_length[] = {
    {"length 1", {AT(1)}},
    {"length 64", {AT(64)}},
    {"length 129", {AT(129)}},
    {"more tiles than splits", {AT(9001)}},
    {"far apart", {AT(1), AT(9001), AT(16), AT(513)}},
    {"rows that see none of a split", {{120, 40}}},
    {"more row tiles than blocks at once", {{0, 200}, {300, 190}}},
    {0},
};

static const step_spec decoding[] = {
    {"far apart", {AT(2500), AT(65), AT(1), AT(513)}},
    {"short", {AT(1), AT(63), AT(16), AT(40)}},
    {"alike", {AT(700), AT(701), AT(650), AT(704)}},
    {0},
};

static const step_spec rounds[] = {
    {"long", {{1500, 3}, {254, 3}}},
    {"short", {{1, 3}, {30, 3}}},
    {0},
};

static const step_spec runs[] = {{"mixed", {AT(700), {0, 2}, {31, 4}, {90, 300}}}, {0}};

/* Heads; the rank; and the plain, rotated and value sizes. */
#define GLM 20, 512, 192, 64, 256, MR_BF16

static const latent_spec shapes[] = {
    {"glm", GLM, .steps = every_kind},
    {"deepseek_on_a_rank", 16, 512, 128, 64, 128, MR_BF16, .steps = every_kind},
    {"mistral_f16", 32, 256, 64, 64, 128, MR_F16, .query_scaling = true, .steps = every_kind},
    {"small_blocks_of_5", 3, 80, 48, 48, 80, MR_BF16, .rotate_half = true, .block_size = 5,
     .steps = every_kind},
    {"two_passes", GLM, .steps = two_contexts},
    {"uneven_passes", 5, 80, 48, 48, 80, MR_BF16, .steps = two_contexts},
    {"mtp", GLM, .skips_first = true, .steps = decoding},
    {"write_only", 0, 512, 0, 64, 0, MR_BF16, .steps = every_kind},
};

static const latent_spec forms[] = {{"forms", GLM, .steps = every_length}};

static const latent_spec replays[] = {
    {"replay_of_decode", GLM, .steps = decoding},
    {"replay_of_rounds", GLM, .steps = rounds},
};

static const latent_spec deterministic_cases[] = {{"deterministic", GLM, .steps = runs}};
// clang-format on

/* Takes the tested device's place. */
static mr_device *deterministic;

static void prepare_deterministic(trial *t)
{
    const char *arch = getenv("MILLRACE_TEST_CUDA_ARCH");
    const mr_device_config config = {.name = getenv("MILLRACE_TEST_DEVICE"),
                                     .cuda_arch = arch ? (int32_t)strtol(arch, NULL, 10) : 0,
                                     .tuning = MR_TUNING_OFF,
                                     .deterministic = true};
    assert_ok(mr_device_open(&deterministic, &config, &err));
    assert_int_equal(deterministic->is_gpu, t->sides[TESTED].device->is_gpu);
    t->sides[TESTED].device = deterministic;
    prepare_latent(t);
}

static void check_deterministic(trial *t)
{
    ON(&t->sides[TESTED], finish_preparing(deterministic, &err));
    check_latent(t);
    check_latent_runs_change_no_bit(t);
}

int main(int argc, char **argv)
{
    (void)argc;
    const case_list lists[] = {
        {CASES(shapes), .prepare = prepare_latent, .check = check_latent},
        {CASES(forms), .prepare = prepare_latent, .check = check_latent, .every_form = true},
        {CASES(replays), .prepare = prepare_latent, .check = check_latent_replays},
        {CASES(deterministic_cases), .prepare = prepare_deterministic,
         .check = check_deterministic},
    };
    int status = run_trials(argv, lists, MR_COUNT(lists));
    if (deterministic) deterministic->backend->close(deterministic);
    return status;
}
