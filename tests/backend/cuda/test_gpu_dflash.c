/* DFlash 2's convolution and candidate selector, against the CPU. */
#include "random_weight.h"

static const mr_limits limits = {512, 32, 256, 4096};

typedef struct case_state {
    mr_op op;
    mr_prepared *prepared[MAX_SIDES];
} case_state;

static void prepare_on_each_side(trial *t, const mr_op *op)
{
    case_state *state = t->state = host_array(t, 1, sizeof *state);
    state->op = *op;
    for (int i = 0; i < t->n_sides; i++)
        state->prepared[i] = prepare_op(&t->sides[i], &state->op, &limits);
}

/* ---- The convolution ------------------------------------------------------------------------- */

typedef struct convolution_spec {
    const char *name;
    int32_t columns, taps, group_size;
    mr_float_type input, output;
    bool adds; /* as for a sublayer's output, whose dynamic weights are the second half */
} convolution_spec;

static const convolution_spec convolutions[] = {
    {"convolution_of_input", 5120, 2, 16, MR_BF16, MR_BF16, false},
    {"convolution_of_output", 5120, 2, 16, MR_F32, MR_F32, true},
    {"convolution_odd_sizes", 165, 3, 5, MR_F16, MR_F32, true},
};

static void prepare_convolution(trial *t)
{
    const convolution_spec *spec = t->spec;
    int32_t dynamic = spec->taps * spec->columns / spec->group_size;
    const mr_op op = {
        MR_OP_CONVOLUTION,
        t->name,
        MR_BF16,
        {{.width = spec->columns, spec->input}, {.width = 2 * dynamic, MR_F32}},
        {.width = spec->columns, spec->output},
        .convolution = {spec->taps, spec->group_size, spec->adds ? dynamic : 0,
                        random_floats(t, (size_t)spec->taps * spec->columns, 0, 1),
                        spec->adds ? MR_EPILOGUE_ADD : MR_EPILOGUE_STORE},
    };
    prepare_on_each_side(t, &op);
}

static void check_convolution(trial *t)
{
    enum { TOKENS = 27 };
    static const int32_t first_token[] = {0, 8, 9, 25, TOKENS};
    int32_t sequences[TOKENS];
    for (int32_t i = 0, s = 0; i < TOKENS; i++) sequences[i] = s += i == first_token[s + 1];

    const convolution_spec *spec = t->spec;
    const case_state *state = t->state;
    size_t count = (size_t)TOKENS * spec->columns,
           n_dynamic = (size_t)TOKENS * state->op.src[1].width;
    const void *input = narrowed(t, random_floats(t, count, 0, 1), count, spec->input);
    const float *dynamic = random_floats(t, n_dynamic, 0, 1);
    const float *before = spec->adds ? random_floats(t, count, 0, 1) : NULL;

    const float *outputs[MAX_SIDES] = {0};
    for (int i = 0; i < t->n_sides; i++) {
        side *s = &t->sides[i];
        mr_operands operands = {{put(s, input, count * mr_float_size(spec->input)),
                                 put(s, dynamic, n_dynamic * sizeof *dynamic)},
                                .dst = put(s, before, count * mr_float_size(spec->output))};
        mr_batch batch = {TOKENS, MR_COUNT(first_token) - 1,
                          .sequences = put(s, sequences, sizeof sequences),
                          .first_token = put(s, first_token, sizeof first_token)};
        ON(s, run(s->device, state->prepared[i], &operands, &batch, &err));
        outputs[i] = fetch_floats(s, operands.dst, count, spec->output, "output");
    }
    /* Only the GPU fuses each multiplication with its addition. */
    compare_rows(&t->sides[TESTED], "output", outputs[TESTED], outputs[REFERENCE], TOKENS,
                 spec->columns, (tolerance){spec->output, 4 * roundoff(MR_F32)});
}

/* ---- The selector ---------------------------------------------------------------------------- */

typedef struct selector_spec {
    const char *name;
    int32_t vocabulary, rank, top_k;
    int32_t n_sequences, n_drafts;
    mr_float_type type;
} selector_spec;

static const selector_spec selectors[] = {
    {"selector_real_vocabulary", 248320, 8, 16, 3, 7, MR_BF16},
    {"selector_real_rank", 5003, 256, 32, 6, 15, MR_BF16},
    {"selector_fewer_chunks_than_candidates", 301, 45, 5, 32, 5, MR_F16},
};

static void prepare_selector(trial *t)
{
    const selector_spec *spec = t->spec;
    weight_spec codebook = {spec->vocabulary,
                            .code = spec->type == MR_F16 ? MR_CODE_F16 : MR_CODE_BF16};
    mr_op op = {MR_OP_SELECTOR, t->name, spec->type,
                .src = {{.width = spec->vocabulary, MR_F32}, {.width = spec->rank, MR_F32}}};
    op.selector.predecessors = random_weight(t, &codebook, spec->rank);
    op.selector.successors = random_weight(t, &codebook, spec->rank);
    op.selector.top_k = spec->top_k;
    prepare_on_each_side(t, &op);
}

/* Most rows are plain noise. The others are what a search for the top k could get wrong. */
static float *awkward_logits(trial *t, int32_t rows, int32_t width)
{
    float *logits = random_floats(t, (size_t)rows * width, 0, 1);
    for (int32_t row = 0; row < rows; row++)
        for (int32_t i = 0; i < width; i++) {
            float *logit = &logits[(size_t)row * width + i];
            if (row % 10 == 1 && i >= width - 40) *logit += 8; /* all in the last chunk or two */
            if (row % 10 == 3) *logit = floorf(*logit);        /* ties */
            if (row % 10 == 5 && i % 3) *logit = NAN;
            if (row % 10 == 7) *logit = NAN;
            if (row % 10 == 9 && i != 77) *logit = -INFINITY;
        }
    return logits;
}

static void compare_drafts(trial *t, const int32_t *ours, const int32_t *reference)
{
    const selector_spec *spec = t->spec;
    for (int32_t s = 0; s < spec->n_sequences; s++)
        for (int32_t j = 0, i = s * MR_MAX_DRAFTS; j < MR_MAX_DRAFTS; j++, i++) {
            /* The rest of a sequence's drafts must keep the poison. */
            bool valid =
                j < spec->n_drafts ? ours[i] >= 0 && ours[i] < spec->vocabulary : ours[i] == -1;
            if (valid && ours[i] == reference[i]) continue;
            complain(t, "draft %d of sequence %d (row %d) is %d, and on the CPU %d", j, s,
                     s * spec->n_drafts + j, ours[i], reference[i]);
            break;
        }
}

static void check_selector(trial *t)
{
    const selector_spec *spec = t->spec;
    const case_state *state = t->state;
    enum { BLOCK = 16, MOST = 32 };
    int32_t n = spec->n_sequences, rows = n * spec->n_drafts;
    int32_t tokens[MOST * BLOCK] = {0}, first_token[MOST + 1] = {0}, slots[MOST] = {0},
                          starts[MOST] = {0};
    mr_draft_params params[MOST] = {0};
    for (int32_t s = 0; s < n; s++) {
        first_token[s + 1] = (s + 1) * BLOCK;
        slots[s] = (int32_t)random_between(t, 0, (float)spec->vocabulary - 1);
        tokens[first_token[s]] = s % 2 ? -1 - s : slots[s];
        starts[s] = (int32_t)random_between(t, 1, 4000);
        params[s] = (mr_draft_params){mr_mix(s), .temperature = (float)(s % 3)};
    }
    const float *logits = awkward_logits(t, rows, spec->vocabulary);
    /* Large enough for the codebooks to outweigh the differences between the candidates' logits. */
    float *hidden = random_floats(t, (size_t)rows * spec->rank, 0, 2 * sqrtf((float)spec->rank));
    hidden[(size_t)(rows - 1) * spec->rank] = NAN;

    size_t size = sizeof(int32_t) * n * MR_MAX_DRAFTS;
    const int32_t *reference = NULL;
    for (int i = 0; i < t->n_sides; i++) {
        side *s = &t->sides[i];
        mr_operands operands = {.src = {put(s, logits, sizeof(float) * rows * spec->vocabulary),
                                        put(s, hidden, sizeof(float) * rows * spec->rank)}};
        mr_batch batch = {n * BLOCK,
                          n,
                          rows,
                          .tokens = put(s, tokens, sizeof tokens),
                          .first_token = put(s, first_token, sizeof first_token),
                          .slots = put(s, slots, sizeof slots),
                          .round = {1 + spec->n_drafts, .starts = put(s, starts, sizeof starts),
                                    .params = put(s, params, sizeof params)}};
        /* The second run depends on the first's having reset its counters. */
        for (int run = 0; run < 2; run++) {
            batch.round.drafts = put(s, NULL, size);
            ON(s, run(s->device, state->prepared[i], &operands, &batch, &err));
            const int32_t *drafts = fetch(s, batch.round.drafts, size, "drafts");
            if (!reference) reference = drafts;
            if (i != REFERENCE) compare_drafts(t, drafts, reference);
        }
    }
}

int main(int argc, char **argv)
{
    (void)argc;
    const case_list lists[] = {
        {CASES(convolutions), .prepare = prepare_convolution, .check = check_convolution},
        {CASES(selectors), .prepare = prepare_selector, .check = check_selector},
    };
    return run_trials(argv, lists, MR_COUNT(lists));
}
