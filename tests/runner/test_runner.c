/* The runner, on the CPU and on a CPU that has graphs like a GPU. */
#include "base/memory.h"
#include "check.h"
#include "runner/packer.h"
#include "runner/runner.h"
#include "toy_program.h"
#include "watched_device.h"

enum {
    SEQUENCES = 11,
    CONTEXT = 160,
    TABLE = CONTEXT / TOY_BLOCK_SIZE,
    N_OPS = 2 + 5 * TOY_LAYERS
};

static const mr_limits LIMITS = {
    .tokens = CONTEXT, .sequences = SEQUENCES, .logit_rows = CONTEXT, .context = CONTEXT};

typedef float logits_row[TOY_VOCABULARY];

typedef struct fixture {
    toy_program toy;
    watched_device plain, graphed; /* both with NaN in new memory */
    mr_runner *runner;
    int32_t texts[SEQUENCES][CONTEXT];
    int32_t tables[SEQUENCES][TOY_LAYERS][TABLE]; /* shuffled */
    logits_row expected[SEQUENCES][CONTEXT];
} fixture;

static void start(fixture *f, mr_device *device)
{
    mr_runner_free(f->runner);
    assert_ok(mr_runner_create(&f->runner, device, &f->toy.program, &LIMITS, 0, &err));
    for (int32_t g = 0; g < TOY_LAYERS; g++)
        assert_true(mr_runner_grow_cache(f->runner, g, 1 + SEQUENCES * TABLE) > SEQUENCES * TABLE);
}

static void stop(fixture *f)
{
    mr_runner_free(f->runner);
    f->runner = NULL;
}

static mr_step_sequence part_of(const fixture *f, int32_t s, int32_t first, int32_t n_tokens)
{
    return (mr_step_sequence){
        &f->texts[s][first],  n_tokens,  first,
        .n_logits = n_tokens, .slot = s, .pages = {f->tables[s][0], f->tables[s][1]}};
}

/* Each text's logits from one whole prefill, on one thread and in a cache of zeros. */
static void compute_expected(fixture *f)
{
    mr_device *cpu;
    assert_ok(mr_device_open(&cpu, &(mr_device_config){.name = "cpu", .threads = 1}, &err));
    start(f, cpu);
    for (int32_t s = 0; s < SEQUENCES; s++) {
        mr_step_sequence whole = part_of(f, s, 0, CONTEXT);
        assert_ok(mr_runner_forward(f->runner, &whole, 1, &err));
        assert_ok(mr_runner_read_logits(*f->expected[s], f->runner, 0, CONTEXT, &err));
        for (int32_t t = 0; t < CONTEXT; t++)
            assert_true(isfinite(f->expected[s][t][0]) && f->expected[s][t][0] != 0);
    }
    stop(f);
    cpu->backend->close(cpu);
}

static int set_up(void **state)
{
    fixture *f = *state = mr_alloc(1, sizeof *f);
    build_toy_program(&f->toy);
    uint64_t seed = 2;
    for (int32_t s = 0; s < SEQUENCES; s++) {
        for (int32_t t = 0; t < CONTEXT; t++) f->texts[s][t] = random_below(&seed, TOY_VOCABULARY);
        for (int32_t i = 0; i < TABLE; i++) { /* the strides share no factor with the page count */
            f->tables[s][0][i] = 1 + (s * TABLE + i) * 37 % (SEQUENCES * TABLE);
            f->tables[s][1][i] = 1 + (s * TABLE + i) * 91 % (SEQUENCES * TABLE);
        }
    }
    compute_expected(f);
    open_watched_device(&f->plain, false);
    open_watched_device(&f->graphed, true);
    return 0;
}

static int tear_down(void **state)
{
    fixture *f = *state;
    stop(f);
    assert_int_equal(f->graphed.n_graphs, 0);
    f->plain.table.close(f->plain.device);
    f->graphed.table.close(f->graphed.device);
    mr_free(f);
    return 0;
}

/* Runs a step, whose logits must have the very bits of those from a whole prefill. */
static void check_step(fixture *f, const mr_step_sequence *step, int32_t n_sequences)
{
    assert_ok(mr_runner_forward(f->runner, step, n_sequences, &err));
    int32_t row = 0;
    for (const mr_step_sequence *s = step; s < step + n_sequences; s++) {
        for (int32_t i = s->n_tokens - s->n_logits; i < s->n_tokens; i++) {
            logits_row logits;
            assert_ok(mr_runner_read_logits(logits, f->runner, row++, 1, &err));
            assert_memory_equal(logits, f->expected[s->slot][s->start + i], sizeof logits);
        }
    }
}

/* ---- Results --------------------------------------------------------------------------------- */

/* Sequences 0 and 1 decode beside prompts that go by chunks of random sizes. */
static void check_ragged_steps(fixture *f)
{
    uint64_t seed = 3;
    int32_t done[5] = {0};
    while (done[0] < CONTEXT) {
        mr_step_sequence step[MR_COUNT(done)];
        int32_t n = 0;
        for (int32_t s = 0; s < (int32_t)MR_COUNT(done); s++) {
            int32_t length = s < 2 ? 1 : 2 + (int32_t)random_below(&seed, 40);
            if (done[s] + length > CONTEXT) continue;
            step[n] = part_of(f, s, done[s], length);
            step[n++].n_logits = random_below(&seed, length + 1);
            done[s] += length;
        }
        check_step(f, step, n);
    }
}

static void a_pool_of_nan_and_any_batching_change_no_bit(void **state)
{
    fixture *f = *state;
    start(f, f->plain.device);
    check_ragged_steps(f);
    start(f, f->graphed.device);
    check_ragged_steps(f);
}

static void threads_change_no_bit(void **state)
{
    mr_device *cpu;
    assert_ok(mr_cpu_open(&cpu, &(mr_device_config){.threads = 5}, &err));
    start(*state, cpu);
    check_ragged_steps(*state);
    stop(*state);
    cpu->backend->close(cpu);
}

static void decode_steps_are_padded_and_replayed(void **state)
{
    static const int32_t BUCKETS[SEQUENCES + 1] = {0, 1, 2, 4, 4, 8, 8, 8, 8, 11, 11, 11};
    fixture *f = *state;
    start(f, f->graphed.device);
    int32_t done[SEQUENCES] = {0};
    for (int round = 0; round < 70; round++) {
        int32_t n = 1 + round * 7 % SEQUENCES, copies = f->graphed.n_copies;
        mr_step_sequence step[SEQUENCES];
        for (int32_t s = 0; s < n; s++) step[s] = part_of(f, s, done[s]++, 1);
        check_step(f, step, n);
        assert_int_equal(f->graphed.replayed_sequences, BUCKETS[n]);
        assert_int_equal(f->graphed.n_copies, copies + 1);
    }
    assert_int_equal(f->graphed.n_graphs, 5);
    assert_int_equal(f->graphed.n_replays, 70);
    assert_int_equal(f->graphed.n_runs, 0);
}

/* Queues a round of the first `n` texts, whose drafts are right up to `accepted`, and checks those
 * rows. `unsettled` is what the host has not seen of the round before. */
static void check_round(fixture *f, int32_t n, int32_t start, int32_t unsettled, int32_t accepted)
{
    enum { DRAFTS = 3 };
    mr_step_sequence step[SEQUENCES];
    mr_sample samples[SEQUENCES * (1 + DRAFTS)];
    int32_t drafts[SEQUENCES][DRAFTS];
    for (int32_t s = 0, row = 0; s < n; s++) {
        const int32_t *next = &f->texts[s][start + 1];
        step[s] = part_of(f, s, start - unsettled, 1);
        if (start > 1) step[s].tokens = NULL, step[s].unsettled = DRAFTS;
        step[s].drafts = drafts[s], step[s].n_drafts = DRAFTS;
        for (int32_t i = 0; i <= DRAFTS; i++, row++) {
            if (i < DRAFTS) drafts[s][i] = (next[i] + (i == accepted)) % TOY_VOCABULARY;
            samples[row] =
                (mr_sample){row, s, next[i], .top_p = 1, .draft = i < DRAFTS ? drafts[s][i] : -1};
        }
    }
    assert_ok(mr_runner_forward_round(f->runner, step, n, DRAFTS, &err));
    for (int32_t i = 0; i < n * (1 + accepted); i++) {
        logits_row logits;
        int32_t s = i % n, row = i / n;
        assert_ok(mr_runner_read_logits(logits, f->runner, s * (1 + DRAFTS) + row, 1, &err));
        assert_memory_equal(logits, f->expected[s][start + row], sizeof logits);
    }
    mr_sample_result results[MR_COUNT(samples)];
    assert_ok(mr_runner_sample(f->runner, samples, n * (1 + DRAFTS), &err));
    assert_ok(mr_runner_collect(results, f->runner, &err));
}

static void rounds_replay_a_graph_and_follow_each_other_on_the_device(void **state)
{
    fixture *f = *state;
    f->toy.program.max_drafts = 3;
    start(f, f->graphed.device);
    mr_step_sequence first[] = {part_of(f, 0, 0, 1), part_of(f, 1, 0, 1), part_of(f, 2, 0, 1)};
    check_step(f, first, 3);
    int32_t done = 1, accepted = 0;
    for (int round = 0; round < 28; round++) {
        int32_t unsettled = accepted;
        accepted = round * round / 3 % 4;
        check_round(f, 3, done, unsettled, accepted);
        assert_int_equal(f->graphed.replayed_sequences, 4);
        done += 1 + accepted;
    }
    mr_step_sequence last = part_of(f, 2, done - accepted, 1);
    last.tokens = NULL, last.unsettled = 3;
    logits_row logits;
    assert_ok(mr_runner_forward(f->runner, &last, 1, &err));
    assert_ok(mr_runner_read_logits(logits, f->runner, 0, 1, &err));
    assert_memory_equal(logits, f->expected[2][done], sizeof logits);
    assert_int_equal(f->graphed.n_graphs, 3);
    assert_int_equal(f->graphed.n_runs, 0);

    last = part_of(f, 0, CONTEXT - 3, 1);
    assert_fails(mr_runner_forward_round(f->runner, &last, 1, 3, &err), MR_ERR_TOO_LONG,
                 "4 tokens");
    assert_fails(mr_runner_forward_round(f->runner, &last, 1, 4, &err), MR_ERR_ARGUMENT,
                 "4 drafts");
    assert_fails(mr_runner_forward_round(f->runner, first, 1, 3, &err), MR_ERR_ARGUMENT,
                 "cannot take part");
}

static void batch_buckets_end_at_the_limit(void **state)
{
    static const int32_t BUCKETS[] = {1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 150};
    mr_limits limits = {.tokens = 512, .sequences = 150, .logit_rows = 512};
    for (int32_t n = 1, i = 0; n <= limits.sequences; i += n++ == BUCKETS[i])
        assert_int_equal(mr_batch_bucket(&limits, n), BUCKETS[i]);

    fixture *f = *state;
    start(f, f->graphed.device);
    assert_ok(mr_runner_warm(f->runner, &err));
    assert_int_equal(f->graphed.n_graphs, 5);
}

static void a_failed_capture_is_ended_and_dropped(void **state)
{
    fixture *f = *state;
    start(f, f->graphed.device);
    mr_step_sequence one = part_of(f, 0, 0, 1);
    f->graphed.runs_fail = true;
    assert_fails(mr_runner_forward(f->runner, &one, 1, &err), MR_ERR_DEVICE, "a kernel failed");
    f->graphed.runs_fail = false;
    check_step(f, &one, 1);
    assert_int_equal(f->graphed.n_graphs, 1);
}

static void pages_before_a_window_are_neither_sent_nor_read(void **state)
{
    fixture *f = *state;
    start(f, f->graphed.device);
    mr_step_sequence prompt = part_of(f, 0, 0, 100), next = part_of(f, 0, 100, 1);
    prompt.n_logits = 0;
    check_step(f, &prompt, 1);
    assert_int_equal(f->graphed.n_runs, N_OPS - 1); /* no head */

    int32_t first_seen = (100 - TOY_WINDOW + 1) / TOY_BLOCK_SIZE, end = 100 / TOY_BLOCK_SIZE + 1;
    for (int32_t i = 0; i < first_seen; i++) f->tables[0][1][i] = MR_SPARE_PAGE;
    check_step(f, &next, 1);
    int32_t arrays = (4 + 7) * 4; /* the header and the arrays, in pieces of 16 bytes */
    assert_int_equal(f->graphed.copied_bytes, 4 * (arrays + end + (end - first_seen)));
}

static void a_sampled_token_feeds_a_step_queued_before_it_is_known(void **state)
{
    fixture *f = *state;
    start(f, f->plain.device);
    mr_step_sequence prompt = part_of(f, 3, 0, 9), next = part_of(f, 3, 9, 1);
    mr_sample sample = {.row = 8, .slot = 3, .forced = f->texts[3][9]};
    next.tokens = NULL;
    assert_ok(mr_runner_forward(f->runner, &prompt, 1, &err));
    assert_ok(mr_runner_sample(f->runner, &sample, 1, &err));
    assert_ok(mr_runner_forward(f->runner, &next, 1, &err));
    mr_sample_result result;
    assert_ok(mr_runner_collect(&result, f->runner, &err));
    assert_int_equal(result.token, sample.forced);
    assert_int_equal(f->plain.n_runs, N_OPS); /* the second step was put off, */

    mr_step_sequence third = part_of(f, 3, 10, 1);
    check_step(f, &third, 1); /* but not lost */
}

static void the_profile_counts_what_a_step_reads(void **state)
{
    fixture *f = *state;
    start(f, f->graphed.device);
    mr_step_sequence step[] = {part_of(f, 0, 99, 1), part_of(f, 1, 9, 1)};
    json_t *rows;
    assert_ok(mr_runner_profile(&rows, f->runner, step, 2, &err));
    assert_int_equal(json_array_size(rows), 7);
    const char *name;
    int count, bytes;
    double seconds;
    json_unpack(json_array_get(rows, 2), "{ss si sf si}", "operator", &name, "count", &count,
                "seconds", &seconds, "bytes", &bytes);
    assert_string_equal(name, "attention");
    assert_true(count == TOY_LAYERS && seconds > 0);
    assert_int_equal(bytes, (100 + 10 + TOY_WINDOW + 10) * TOY_PAGE_BYTES / TOY_BLOCK_SIZE);
    assert_int_equal(json_integer_value(json_object_get(json_array_get(rows, 6), "bytes")),
                     TOY_VOCABULARY * TOY_WIDTH * 2);
    assert_int_equal(f->graphed.n_runs, 0);
    json_decref(rows);
}

/* ---- Bad steps ------------------------------------------------------------------------------- */

#define assert_refused(words, ...)                                                                 \
    do {                                                                                           \
        mr_step_sequence bad[] = {__VA_ARGS__};                                                    \
        assert_fails(mr_runner_forward(f->runner, bad, MR_COUNT(bad), &err), MR_ERR_ARGUMENT,      \
                     words);                                                                       \
    } while (0)

static void bad_write_plans_are_refused(void **state)
{
    fixture *f = *state;
    start(f, f->graphed.device);
    assert_refused("written twice", part_of(f, 0, 5, 1), part_of(f, 0, 2, 4));
    f->tables[1][1][2] = f->tables[1][1][0];
    assert_refused("cache group 1 would be written twice", part_of(f, 1, 3, 9));
    f->tables[2][0][1] = MR_SPARE_PAGE;
    assert_refused("page 0 of cache group 0", part_of(f, 2, 4, 1));
    f->tables[3][1][0] = mr_runner_grow_cache(f->runner, 1, 0); /* only read */
    assert_refused("of cache group 1, which has pages 1 to", part_of(f, 3, 8, 1));
    assert_int_equal(f->graphed.n_runs + f->graphed.n_replays, 0);

    mr_step_sequence one_page[] = {part_of(f, 4, 0, 1), part_of(f, 4, 1, 2)};
    check_step(f, one_page, 2);
}

static void prefetch_passes_over_a_router_and_into_the_head(void **state)
{
    fixture *f = *state;
    enum { ATTENTION = 2, OUT, GATE_UP, LAST_DOWN = N_OPS - 2, HEAD };
    f->toy.ops[OUT].linear.skips_prefetch = true;
    start(f, f->graphed.device);
    mr_step_sequence prompt = part_of(f, 0, 0, 20);
    check_step(f, &prompt, 1);
    const watched_device *device = &f->graphed;
    assert_ptr_equal(device->first_runs[ATTENTION].prefetched, device->first_runs[GATE_UP].op);
    assert_null(device->first_runs[OUT].prefetched);
    assert_ptr_equal(device->first_runs[LAST_DOWN].prefetched, device->first_runs[HEAD].op);
    assert_null(device->first_runs[HEAD].prefetched);
}

static void a_copy_of_a_steps_bytes_is_the_whole_step(void **state)
{
    (void)state;
    const mr_program program = {.vocabulary = 9, .block_size = 2, .n_groups = 1};
    const mr_cache_memory pools[MR_MAX_POOLS] = {{.n_usable = 8}};
    const mr_step_sequence sequences[] = {
        {(int32_t[]){8}, 1, 3, 0, .pages = {(int32_t[]){5, 2}}},
        {(int32_t[]){4, 6, 7}, 3, 0, 1, .pages = {(int32_t[]){7, 1}}}};
    mr_packer packer;
    assert_ok(mr_packer_init(&packer, &program, &LIMITS, true, &err));
    assert_ok(mr_packer_pack(&packer, sequences, 2, 0, pools, &err));
    mr_step *copy = mr_copy(packer.step, mr_step_bytes(packer.step));
    mr_packer_release(&packer);

    mr_batch batch = mr_step_batch(copy, copy);
    assert_int_equal(copy->key.passes, 1 << MR_PASS_BODY | 1 << MR_PASS_HEAD);
    assert_true(batch.n_tokens == 4 && batch.n_sequences == 2 && batch.n_single == 1);
    assert_memory_equal(batch.tokens, ((int32_t[]){8, 4, 6, 7}), 16);
    assert_memory_equal(batch.positions, ((int32_t[]){3, 0, 1, 2}), 16);
    assert_true(batch.n_logit_rows == 1 && batch.logit_rows[0] == 3);
    assert_true(mr_batch_page(&batch, 0, 0, 1) == 2 && mr_batch_page(&batch, 0, 1, 1) == 1);
    mr_free(copy);
}

static void states_are_checked_and_padding_takes_the_spare(void **state)
{
    (void)state;
    mr_program program = {.vocabulary = 1, .block_size = 1, .state_bytes = 256};
    mr_cache_memory pools[MR_MAX_POOLS] = {[MR_STATE_POOL] = {.n_usable = 6}};
    mr_packer packer;
    assert_ok(mr_packer_init(&packer, &program, &LIMITS, true, &err));
    mr_step_sequence three[3];
    for (int32_t s = 0; s < 3; s++)
        three[s] = (mr_step_sequence){NULL, 1, s, 1, .old_state = 5, .new_state = 1 + s};
    assert_ok(mr_packer_pack(&packer, three, 3, 0, pools, &err));
    mr_batch batch = mr_step_batch(packer.step, packer.step);
    assert_memory_equal(batch.old_states, ((int32_t[]){MR_SPARE_STATE, 5, 5, MR_SPARE_STATE}), 16);
    assert_memory_equal(batch.new_states, ((int32_t[]){1, 2, 3, MR_SPARE_STATE}), 16);

    static const struct {
        int32_t old_state, new_state;
        const char *words;
    } BAD[] = {{4, 2, "state 2 would be written twice"},
               {5, 5, "state 5 would be written while another sequence reads it"},
               {4, MR_SPARE_STATE, "uses state 0"},
               {6, 4, "uses state 6, but there are states 1 to 5"}};
    for (size_t i = 0; i < MR_COUNT(BAD); i++) {
        three[2].old_state = BAD[i].old_state;
        three[2].new_state = BAD[i].new_state;
        assert_fails(mr_packer_pack(&packer, three, 3, 0, pools, &err), MR_ERR_ARGUMENT,
                     BAD[i].words);
    }
    mr_packer_release(&packer);
}

static void bad_steps_and_samples_are_refused(void **state)
{
    fixture *f = *state;
    start(f, f->plain.device);
    assert_refused("come first", part_of(f, 0, 0, 2), part_of(f, 1, 0, 1));
    assert_refused("at most 160 tokens", part_of(f, 0, 0, 100), part_of(f, 1, 0, 61));
    assert_refused("cannot add 0 tokens", part_of(f, 0, 0, 0));
    assert_refused("slot 11", {.n_tokens = 1, .slot = SEQUENCES});
    assert_refused("no pages", {.n_tokens = 1});
    f->texts[0][2] = TOY_VOCABULARY;
    assert_refused("token id 101", part_of(f, 0, 0, 3));
    mr_step_sequence beyond = part_of(f, 1, CONTEXT - 1, 2), good = part_of(f, 1, 0, 2);
    assert_fails(mr_runner_forward(f->runner, &beyond, 1, &err), MR_ERR_TOO_LONG, "context of 160");

    check_step(f, &good, 1);
    logits_row logits;
    assert_fails(mr_runner_read_logits(logits, f->runner, 2, 1, &err), MR_ERR_ARGUMENT,
                 "of 2 rows");
    assert_fails(mr_runner_sample(f->runner, &(mr_sample){.row = 2}, 1, &err), MR_ERR_ARGUMENT,
                 "row");
    mr_sample biased = {.adjustments = &(mr_logit_adjustment){.token = -1}, .n_adjustments = 1};
    assert_fails(mr_runner_sample(f->runner, &biased, 1, &err), MR_ERR_ARGUMENT, "biased token");
    assert_fails(mr_runner_collect(NULL, f->runner, &err), MR_ERR_ARGUMENT, "no samples");
}

static void unknown_devices_are_refused(void **state)
{
    (void)state;
    static const char *const NAMES[] = {
        "", "gpu", "cuda:", "cuda:-1", "cuda:1x", "cuda:9999999999"};
    for (size_t i = 0; i < MR_COUNT(NAMES); i++) {
        mr_device *device;
        assert_fails(mr_device_open(&device, &(mr_device_config){.name = NAMES[i]}, &err),
                     MR_ERR_ARGUMENT, "choose auto, cpu, cuda or cuda:N");
    }
}

/* ---- Memory ---------------------------------------------------------------------------------- */

static mr_status create_within(fixture *f, size_t memory, mr_error *err)
{
    stop(f);
    return mr_runner_create(&f->runner, f->plain.device, &f->toy.program, &LIMITS, memory, err);
}

static size_t bytes_held(fixture *f)
{
    size_t available, held;
    assert_ok(f->plain.table.memory_use(&available, &held, f->plain.device, &err));
    return held;
}

static void too_little_memory_is_refused_before_any_upload(void **state)
{
    fixture *f = *state;
    /* The tied head counts once. */
    assert_fails(create_within(f, 100 << 10, &err), MR_ERR_MEMORY, "121.0 KiB of weights");
    assert_fails(create_within(f, 100 << 10, &err), MR_ERR_MEMORY, "limit is 100.0 KiB; raise");
    f->plain.available = 200 << 10;
    assert_fails(create_within(f, 0, &err), MR_ERR_MEMORY, "has 200.0 KiB free");
    assert_fails(create_within(f, 1 << 30, &err), MR_ERR_MEMORY, "has 200.0 KiB free");
    assert_int_equal(f->plain.n_prepared, 0);
    assert_null(f->runner);
}

static void a_small_budget_is_shared_to_the_last_page(void **state)
{
    fixture *f = *state;
    assert_ok(create_within(f, 0, &err));
    size_t held = bytes_held(f);
    assert_fails(create_within(f, held + 4 * TOY_PAGE_BYTES - 1, &err), MR_ERR_MEMORY, "--memory");
    for (int32_t n_pages = 2; n_pages < 100; n_pages += 19) {
        assert_ok(create_within(f, held + 2 * n_pages * TOY_PAGE_BYTES, &err));
        assert_int_equal(mr_runner_cache_budget(f->runner), 2 * n_pages * TOY_PAGE_BYTES);
        assert_int_equal(mr_runner_grow_cache(f->runner, 0, INT32_MAX), n_pages);
        assert_int_equal(mr_runner_grow_cache(f->runner, 1, INT32_MAX), n_pages);
    }
}

static void the_cache_grows_as_needed_until_the_device_is_full(void **state)
{
    fixture *f = *state;
    assert_ok(create_within(f, 0, &err));
    int32_t most = mr_runner_cache_pages(f->runner, 0);
    assert_in_range(most, SEQUENCES * TABLE + 1, 5 * SEQUENCES * TABLE);
    assert_in_range(mr_runner_grow_cache(f->runner, 0, 10), 10, most / 4);
    f->plain.region_room = 512 * TOY_PAGE_BYTES;
    assert_int_equal(mr_runner_grow_cache(f->runner, 0, most), 512);
    f->plain.region_room = 0;
    assert_int_equal(mr_runner_grow_cache(f->runner, 0, most), most);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_pool_of_nan_and_any_batching_change_no_bit),
        TEST(threads_change_no_bit),
        TEST(decode_steps_are_padded_and_replayed),
        TEST(rounds_replay_a_graph_and_follow_each_other_on_the_device),
        TEST(batch_buckets_end_at_the_limit),
        TEST(a_failed_capture_is_ended_and_dropped),
        TEST(pages_before_a_window_are_neither_sent_nor_read),
        TEST(prefetch_passes_over_a_router_and_into_the_head),
        cmocka_unit_test(a_copy_of_a_steps_bytes_is_the_whole_step),
        TEST(a_sampled_token_feeds_a_step_queued_before_it_is_known),
        TEST(the_profile_counts_what_a_step_reads),
        TEST(bad_write_plans_are_refused),
        cmocka_unit_test(states_are_checked_and_padding_takes_the_spare),
        TEST(bad_steps_and_samples_are_refused),
        cmocka_unit_test(unknown_devices_are_refused),
        TEST(too_little_memory_is_refused_before_any_upload),
        TEST(a_small_budget_is_shared_to_the_last_page),
        TEST(the_cache_grows_as_needed_until_the_device_is_full),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
