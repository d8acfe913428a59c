/* The positions that a drafter's attention sees, on the CPU, against a plain softmax in double. */
#include "backend/cpu/cpu.h"
#include "check.h"

enum { LENGTH = 150, HEADS = 4, KV_HEADS = 2, SIZE = 24, BLOCK = 7 };
enum { PAGES = MR_DIVIDE_UP(LENGTH, BLOCK), SEQUENCES = 2 };
enum { KEYS, VALUES };

typedef struct token {
    float queries[HEADS][SIZE], kv[2][KV_HEADS][SIZE];
} token;
typedef float result[HEADS][SIZE];
typedef struct run {
    int32_t start, n_tokens;
} run;

static token text[SEQUENCES][LENGTH];
static float pool[SEQUENCES * PAGES][2][KV_HEADS][BLOCK][SIZE];
static int32_t pages[SEQUENCES * PAGES];

static int make_text(void **state)
{
    (void)state;
    uint64_t seed = 1;
    for (size_t i = 0; i < sizeof text / sizeof(float); i++)
        ((float *)text)[i] = random_normal(&seed);
    for (int32_t i = 0; i < SEQUENCES * PAGES; i++) pages[i] = i * 5 % (SEQUENCES * PAGES);
    return 0;
}

static bool sees(const mr_attention_op *op, run r, int32_t own, int32_t other)
{
    if (op->skips_first && other == 0) return false;
    if (op->skips_own && other == own) return false;
    if (op->window && abs(other - own) >= op->window) return false;
    return other <= own || (op->bidirectional && other < r.start + r.n_tokens);
}

/* Caches what the run's tokens see and do not write themselves. All else is NaN. */
static void fill_cache(const mr_attention_op *op, int32_t sequence, run r)
{
    for (int32_t p = 0; p < (op->reads_only ? LENGTH : r.start); p++) {
        bool seen = false;
        for (int32_t own = r.start; own < r.start + r.n_tokens; own++) seen |= sees(op, r, own, p);
        for (int32_t i = 0; seen && i < 2 * KV_HEADS; i++)
            memcpy(pool[pages[sequence * PAGES + p / BLOCK]][i % 2][i / 2][p % BLOCK],
                   text[sequence][p].kv[i % 2][i / 2], SIZE * sizeof(float));
    }
}

/* One step, with a run of each sequence. */
static void attend(result *results, const mr_attention_op *options, const run runs[SEQUENCES])
{
    static token input[SEQUENCES * LENGTH];
    int32_t positions[MR_COUNT(input)], sequences[MR_COUNT(input)], first_token[SEQUENCES + 1],
        n = 0;
    memset(pool, 0xFF, sizeof pool);
    for (int32_t s = 0; s < SEQUENCES; s++) {
        fill_cache(options, s, runs[s]);
        first_token[s] = n;
        for (int32_t p = runs[s].start; p < runs[s].start + runs[s].n_tokens; p++, n++)
            input[n] = text[s][p], positions[n] = p, sequences[n] = s;
    }
    first_token[SEQUENCES] = n;

    mr_op op = {MR_OP_ATTENTION,
                "attention",
                MR_F32,
                {{sizeof(token) / sizeof(float), MR_F32, 0, 0}},
                {HEADS * SIZE, MR_F32, 0, 0},
                .attention = *options};
    op.attention.n_heads = HEADS, op.attention.n_kv_heads = KV_HEADS, op.attention.head_size = SIZE;
    op.attention.scale = 1.0f / 4;
    op.attention.cache = (mr_cache_layout){0, MR_F32, BLOCK, .page_bytes = sizeof *pool};
    const mr_batch batch = {.n_tokens = n,
                            .n_sequences = SEQUENCES,
                            .positions = positions,
                            .sequences = sequences,
                            .first_token = first_token,
                            .first_page = {(int32_t[]){0, PAGES}},
                            .pages = pages};
    const mr_operands operands = {
        {input, input->kv[KEYS], input->kv[VALUES]}, results, .cache = pool};

    mr_device *cpu;
    mr_prepared *prepared;
    assert_ok(mr_cpu_open(&cpu, &(mr_device_config){.threads = 2}, &err));
    assert_ok(
        cpu->backend->prepare(&prepared, cpu, &op, &(mr_limits){n, SEQUENCES, n, LENGTH}, &err));
    assert_ok(cpu->backend->run(cpu, prepared, &operands, &batch, &err));
    cpu->backend->free_prepared(cpu, prepared);
    cpu->backend->close(cpu);
}

static void check_head(const float *ours, const mr_attention_op *op, const token *tokens, run r,
                       int32_t own, int32_t head)
{
    int32_t kv_head = head / (HEADS / KV_HEADS);
    double total = 0, sum[SIZE] = {0};
    for (int32_t p = 0; p < LENGTH; p++) {
        if (!sees(op, r, own, p)) continue;
        double score = 0;
        for (int i = 0; i < SIZE; i++)
            score += (double)tokens[own].queries[head][i] * tokens[p].kv[KEYS][kv_head][i];
        total += exp(score / 4);
        for (int i = 0; i < SIZE; i++) sum[i] += exp(score / 4) * tokens[p].kv[VALUES][kv_head][i];
    }
    /* The values are about 1, and f32 rounds a few hundred times on the way. */
    for (int i = 0; i < SIZE; i++)
        if (!(fabs(ours[i] - (total > 0 ? sum[i] / total : 0)) < 1e-5))
            fail_msg("position %d, head %d: %g, not %g", own, head, ours[i], sum[i] / total);
}

static const mr_attention_op OPTIONS[] = {
    {.skips_first = true},
    {.skips_first = true, .window = 70},
    {.skips_own = true, .reads_only = true},
    {.skips_own = true, .reads_only = true, .window = 9},
    {.skips_own = true, .reads_only = true, .skips_first = true}, /* position 1 sees nothing */
    {.bidirectional = true},
    {.bidirectional = true, .window = 5},
    {.bidirectional = true, .window = 70, .skips_first = true},
};

static void each_token_sees_what_the_options_say(void **state)
{
    (void)state;
    static const run STEPS[][SEQUENCES] = {
        {{1, 1}, {64, 1}}, {{1, 16}, {120, 16}}, {{60, 40}, {2, 3}}};
    static result results[SEQUENCES * LENGTH];
    for (size_t i = 0; i < MR_COUNT(OPTIONS) * MR_COUNT(STEPS); i++) {
        const mr_attention_op *op = &OPTIONS[i / MR_COUNT(STEPS)];
        const run *runs = STEPS[i % MR_COUNT(STEPS)];
        attend(results, op, runs);
        for (int32_t s = 0, n = 0; s < SEQUENCES; s++)
            for (int32_t p = runs[s].start; p < runs[s].start + runs[s].n_tokens; p++, n++)
                for (int32_t h = 0; h < HEADS; h++)
                    check_head(results[n][h], op, text[s], runs[s], p, h);
    }
}

static void causal_results_do_not_depend_on_the_runs(void **state)
{
    (void)state;
    static result whole[SEQUENCES * LENGTH], part[SEQUENCES * LENGTH];
    for (const mr_attention_op *op = OPTIONS; !op->bidirectional; op++) {
        attend(whole, op, (run[]){{1, LENGTH - 1}, {1, 1}});
        for (run r = {1, 1}; r.start + r.n_tokens <= LENGTH; r.start += r.n_tokens++) {
            attend(part, op, (run[]){r, {30, 7}});
            assert_memory_equal(part, whole[r.start - 1], r.n_tokens * sizeof *part);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_token_sees_what_the_options_say),
        cmocka_unit_test(causal_results_do_not_depend_on_the_runs),
    };
    return cmocka_run_group_tests(tests, make_text, NULL);
}
