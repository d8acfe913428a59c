/* The sampler, which must choose the CPU's tokens. */
#include "trial.h"

enum { N_ROWS = 5, N_SAMPLES = 24, N_ADJUSTMENTS = 30, UNTOUCHED = -7 };

typedef enum logits_kind {
    PEAKED,  /* like a model's */
    FALLING, /* the likely tokens are neighbours, at the lowest ids */
    STEPPED, /* rounded as if to bf16, so that a few share each of the largest values */
    SPARSE,  /* a few dozen are not -infinity */
    FLAT,    /* thousands of tokens share the weight */
    TIED,    /* few distinct values, the largest among them */
    HOLED,   /* most are -infinity */
    SPOILED, /* some rows hold a NaN or +infinity, or nothing but -infinity */
} logits_kind;

typedef enum mask_kind { NO_MASK, HALF, ONE_TOKEN, NO_TOKEN } mask_kind;

typedef struct sample_spec {
    float temperature;
    int32_t top_k;
    float top_p, min_p; /* 0 for all */
    bool logprobs;
    int32_t n_top;
    bool adjustments, revisions, forced;
    mask_kind mask;
} sample_spec;

typedef struct sampler_spec {
    const char *name;
    logits_kind logits;
    sample_spec request;
    bool varied; /* each request takes its settings from another case */
} sampler_spec;

// clang-format off
static const sampler_spec cases[] = {
    {"greedy", PEAKED, .request = {.temperature = 0}},
    {"greedy_ties", TIED, .request = {.temperature = 0}},
    {"greedy_ignores_filters", PEAKED, .request = {0, .top_k = 3, .top_p = 0.2f, .min_p = 0.5f}},
    {"temperature", PEAKED, .request = {.temperature = 1}},
    {"temperature_high", FLAT, .request = {.temperature = 2.5f}},
    {"temperature_tiny", PEAKED, .request = {.temperature = 1e-4f}},
    {"temperature_with_holes", HOLED, .request = {.temperature = 1.3f}},
    {"top_k_1", FLAT, .request = {1, .top_k = 1}},
    {"top_k_7", FLAT, .request = {1.5f, .top_k = 7}},
    {"top_k_64", FLAT, .request = {9, .top_k = 64}},
    {"top_k_65", FLAT, .request = {9, .top_k = 65}},
    {"top_k_among_neighbours", FALLING, .request = {9, .top_k = 50, .top_p = 0.95f}},
    {"top_k_with_a_few_ties", STEPPED, .request = {9, .top_k = 20, .top_p = 0.8f}},
    {"top_k_of_a_sparse_row", SPARSE, .request = {9, .top_k = 20, .top_p = 0.95f}},
    {"top_k_beyond_a_sparse_row", SPARSE, .request = {9, .top_k = 49}},
    {"top_k_2000", FLAT, .request = {3, .top_k = 2000}},
    {"top_k_beyond_the_vocabulary", FLAT, .request = {1, .top_k = 1000000}},
    {"top_k_ties", TIED, .request = {4, .top_k = 9}},
    {"top_k_with_holes", HOLED, .request = {2, .top_k = 40}},
    {"top_p", PEAKED, .request = {1.2f, .top_p = 0.8f}},
    {"top_p_of_a_few", PEAKED, .request = {0.6f, .top_p = 0.9f}},
    {"top_p_among_neighbours", FALLING, .request = {4, .top_p = 0.9f}},
    {"top_p_and_min_p", PEAKED, .request = {2, .top_p = 0.7f, .min_p = 0.1f}},
    {"top_p_of_a_sparse_row", SPARSE, .request = {9, .top_p = 0.6f}},
    {"top_p_flat", FLAT, .request = {1, .top_p = 0.5f}},
    {"top_p_tiny", FLAT, .request = {1, .top_p = 1e-4f}},
    {"top_p_nearly_all", PEAKED, .request = {1, .top_p = 0.9999f}},
    {"top_p_ties", TIED, .request = {2, .top_p = 0.4f}},
    {"min_p", FLAT, .request = {1, .min_p = 0.2f}},
    {"min_p_1", TIED, .request = {1, .min_p = 1}},
    {"all_filters", FLAT, .request = {0.7f, .top_k = 20, .top_p = 0.6f, .min_p = 0.1f}},
    {"edits_greedy", PEAKED, .request = {0, .adjustments = true}},
    {"edits_filtered", PEAKED, .request = {1, .top_k = 10, .top_p = 0.9f, .adjustments = true}},
    {"revisions_alone", PEAKED, .request = {1, .revisions = true}},
    {"revisions_greedy", PEAKED, .request = {0, .adjustments = true, .revisions = true}},
    {"revisions_top_k", PEAKED,
     .request = {3, .top_k = 20, .adjustments = true, .revisions = true, .mask = HALF}},
    {"revisions_top_p", PEAKED, .request = {1, .top_p = 0.9f, .adjustments = true, .revisions = true}},
    {"mask_greedy", PEAKED, .request = {0, .mask = HALF}},
    {"mask_filtered", FLAT, .request = {1, .top_k = 5, .top_p = 0.9f, .mask = HALF}},
    {"mask_of_one_token", PEAKED, .request = {0.01f, .top_p = 0.5f, .mask = ONE_TOKEN}},
    {"mask_of_no_token", PEAKED, .request = {1, .mask = NO_TOKEN}},
    {"mask_of_no_token_greedy", PEAKED, .request = {0, .mask = NO_TOKEN}},
    {"logprobs", PEAKED, .request = {0, .logprobs = true}},
    {"logprobs_top_20", FLAT, .request = {1, .logprobs = true, .n_top = MR_MAX_TOP_LOGPROBS}},
    {"logprobs_ties", TIED, .request = {0, .logprobs = true, .n_top = 12}},
    {"logprobs_with_holes", HOLED, .request = {1, .logprobs = true, .n_top = MR_MAX_TOP_LOGPROBS}},
    {"logprobs_before_adjustments", PEAKED,
     .request = {0.8f, .top_k = 1, .logprobs = true, .n_top = 5, .adjustments = true, .mask = HALF}},
    {"forced", PEAKED, .request = {1, .logprobs = true, .n_top = 2, .forced = true}},
    {"not_finite_forced", SPOILED, .request = {1, .top_k = 5, .forced = true}},
    {"not_finite_greedy", SPOILED, .request = {.temperature = 0}},
    {"not_finite_sampled", SPOILED, .request = {1, .top_k = 5, .top_p = 0.9f, .mask = HALF}},
    {"varied_batch", PEAKED, .varied = true},
};
// clang-format on

static const int32_t vocabularies[] = {50, 151936};

typedef struct samplers {
    mr_sampler *of[MAX_SIDES];
} samplers;

/* The samples of one case on one vocabulary. */
typedef struct sample_round {
    int32_t vocabulary;
    const float *logits;
    mr_sample samples[N_SAMPLES];
    const samplers *samplers;
    const float *device_logits[MAX_SIDES];
} sample_round;

static void prepare(trial *t)
{
    samplers *all = t->state = host_array(t, MR_COUNT(vocabularies), sizeof *all);
    for (size_t v = 0; v < MR_COUNT(vocabularies); v++)
        for (int i = 0; i < t->n_sides; i++)
            all[v].of[i] = prepare_sampler(&t->sides[i], vocabularies[v], N_SAMPLES);
}

static float *random_logits(trial *t, logits_kind kind, size_t vocabulary)
{
    float *logits = random_floats(t, N_ROWS * vocabulary, -1, kind == FLAT ? 1 : 4);
    for (size_t i = 0; i < N_ROWS * vocabulary; i++) {
        if (kind == TIED) logits[i] = fminf(roundf(logits[i] / 2) * 2, 4);
        if (kind == FALLING) logits[i] -= 8 * log1pf((float)(i % vocabulary));
        if (kind == STEPPED) logits[i] = roundf(logits[i] * 2) / 2;
        if (kind == SPARSE && random_below(&t->seed, vocabulary) >= 30) logits[i] = -INFINITY;
        if (kind == HOLED && i % 7) logits[i] = -INFINITY;
    }
    /* The ends of a row are where a loop goes wrong. */
    if (kind == PEAKED) logits[0] = logits[2 * vocabulary - 1] = 19;
    if (kind == SPOILED) {
        logits[vocabulary - 1] = NAN;
        logits[vocabulary + vocabulary / 2] = INFINITY;
        for (size_t i = 0; i < vocabulary; i++) logits[3 * vocabulary + i] = -INFINITY;
    }
    return logits;
}

/* They fall on the likeliest token and on others, and are large enough to change the winner. */
static const mr_logit_adjustment *random_adjustments(trial *t, const float *row, int32_t vocabulary)
{
    int32_t best = 0;
    for (int32_t i = 0; i < vocabulary; i++)
        if (row[i] > row[best]) best = i;
    mr_logit_adjustment *adjustments = host_array(t, N_ADJUSTMENTS, sizeof *adjustments);
    for (int32_t i = 0; i < N_ADJUSTMENTS; i++)
        adjustments[i] = (mr_logit_adjustment){(best + i * 7 * (vocabulary / 50)) % vocabulary,
                                               random_between(t, 0.6f, 2),
                                               i == 3 ? -INFINITY : random_between(t, -8, 14)};
    return adjustments;
}

/* Two in three are of tokens that have an adjustment, and the later ones repeat the earlier. */
static const mr_logit_adjustment *random_revisions(trial *t, const float *row, int32_t vocabulary)
{
    const mr_logit_adjustment *others = random_adjustments(t, row, vocabulary);
    mr_logit_adjustment *revisions = host_array(t, MR_MAX_DRAFTS, sizeof *revisions);
    for (int32_t i = 0; i < MR_MAX_DRAFTS; i++) {
        revisions[i] = others[i];
        revisions[i].token = (others[i % 9].token + (i % 3 == 2)) % vocabulary;
    }
    return revisions;
}

/* The bits past the vocabulary are set, and must be ignored. */
static const uint32_t *random_mask(trial *t, mask_kind kind, int32_t vocabulary)
{
    uint32_t *mask = host_array(t, MR_DIVIDE_UP(vocabulary, 32), sizeof *mask);
    for (int32_t i = 0; kind == HALF && i < MR_DIVIDE_UP(vocabulary, 32); i++)
        mask[i] = random_below(&t->seed, UINT32_MAX);
    uint32_t token = random_below(&t->seed, vocabulary);
    if (kind == ONE_TOKEN) mask[token / 32] = 1u << token % 32;
    if (vocabulary % 32) mask[vocabulary / 32] |= UINT32_MAX << vocabulary % 32;
    return mask;
}

static mr_sample make_sample(trial *t, const sample_round *r, const sample_spec *spec,
                             int32_t index)
{
    int32_t row = index * 3 % N_ROWS;
    const float *logits = r->logits + (size_t)row * r->vocabulary;
    return (mr_sample){
        .row = row,
        .slot = index % 6 == 5 ? -1 : N_SAMPLES - 1 - index,
        .forced = spec->forced ? (int32_t)random_below(&t->seed, r->vocabulary) : -1,
        .temperature = spec->temperature,
        .top_k = spec->top_k,
        .top_p = spec->top_p ? spec->top_p : 1,
        .min_p = spec->min_p,
        .noise = mr_mix(t->seed + index),
        .logprobs = spec->logprobs,
        .n_top = spec->n_top,
        .adjustments = spec->adjustments ? random_adjustments(t, logits, r->vocabulary) : NULL,
        .n_adjustments = spec->adjustments ? N_ADJUSTMENTS : 0,
        .revisions = spec->revisions ? random_revisions(t, logits, r->vocabulary) : NULL,
        .n_revisions = spec->revisions ? MR_MAX_DRAFTS - index % 8 : 0,
        .mask = spec->mask ? random_mask(t, spec->mask, r->vocabulary) : NULL,
    };
}

/* Also checks the slots against the results. */
static const mr_sample_result *sample(trial *t, int place, const sample_round *r,
                                      const mr_sample *samples, int32_t n_samples)
{
    side *s = &t->sides[place];
    mr_sampler *sampler = r->samplers->of[place];
    mr_sample_result *result = host_array(t, n_samples, sizeof *result);
    int32_t expected[N_SAMPLES];
    for (int i = 0; i < N_SAMPLES; i++) expected[i] = UNTOUCHED;
    int32_t *slots = put(s, expected, sizeof expected);
    ON(s,
       sample(s->device, sampler, r->device_logits[place], slots, samples, n_samples, NULL, &err));
    ON(s, collect(result, s->device, sampler, &err));
    for (int32_t i = 0; i < n_samples; i++)
        if (samples[i].slot >= 0) expected[samples[i].slot] = MR_MAX(result[i].token, 0);
    compare_bytes(s, "slots", fetch(s, slots, sizeof expected, "slots"), expected, sizeof expected);
    return result;
}

static double noisy_score(const sample_round *r, const mr_sample *request, int32_t token)
{
    mr_logit_adjustment last = {token, 1, 0};
    for (int32_t i = 0; i < request->n_adjustments; i++)
        if (request->adjustments[i].token == token) last = request->adjustments[i];
    for (int32_t i = 0; i < request->n_revisions; i++)
        if (request->revisions[i].token == token) last = request->revisions[i];
    float logit = r->logits[(size_t)request->row * r->vocabulary + token];
    logit = (logit > 0 ? logit / last.divisor : logit * last.divisor) + last.addend;
    return (double)logit / request->temperature + mr_gumbel(request->noise, token);
}

/* Logarithms and sums differ in their last bits. That explains another token only if the two scores
 * all but tie, or if the CPU chooses it too when a filter's edge moves by as little. */
static bool is_near_tie(trial *t, const sample_round *r, const mr_sample *request, int32_t ours,
                        int32_t reference)
{
    if (request->temperature == 0 || request->forced >= 0) return false;
    if (ours < 0 || ours >= r->vocabulary || reference < 0) return false;
    if (fabs(noisy_score(r, request, ours) - noisy_score(r, request, reference)) < 1e-5)
        return true;
    mr_sample moved[2] = {*request, *request};
    for (int i = 0; i < 2; i++) {
        float factor = i ? 1 + 1e-5f : 1 - 1e-5f;
        moved[i].slot = -1;
        if (request->top_p < 1) moved[i].top_p *= factor;
        if (request->min_p < 1) moved[i].min_p *= factor;
    }
    const mr_sample_result *result = sample(t, REFERENCE, r, moved, 2);
    return result[0].token == ours || result[1].token == ours;
}

/* An f32 sum of 151,936 terms is good to about sqrt(151,936) * 2^-24, or 2.3e-5, on each side. */
static bool logprobs_agree(float ours, float reference)
{
    return ours == reference || fabsf(ours - reference) <= 1e-4f;
}

static void compare_sample(trial *t, const sample_round *r, int32_t index,
                           const mr_sample_result *ours, const mr_sample_result *reference)
{
    const mr_sample *request = &r->samples[index];
    if (ours->token != reference->token) {
        if (!is_near_tie(t, r, request, ours->token, reference->token))
            complain(t, "vocabulary %d, request %d of row %d: token %d, not %d", r->vocabulary,
                     index, request->row, ours->token, reference->token);
        return;
    }
    if (!request->logprobs || ours->token < 0) return;
    if (!logprobs_agree(ours->logprob, reference->logprob))
        complain(t, "vocabulary %d, request %d: logprob %.7g, not %.7g", r->vocabulary, index,
                 ours->logprob, reference->logprob);
    if (ours->rank != reference->rank)
        complain(t, "vocabulary %d, request %d: rank %d, not %d", r->vocabulary, index, ours->rank,
                 reference->rank);
    for (int32_t i = 0; i < request->n_top; i++) {
        mr_token_value a = ours->top[i], b = reference->top[i];
        if (a.token == b.token && logprobs_agree(a.value, b.value)) continue;
        complain(t, "vocabulary %d, request %d: top[%d] is token %d at %.7g, not %d at %.7g",
                 r->vocabulary, index, i, a.token, a.value, b.token, b.value);
        return;
    }
}

static void check_round(trial *t, int32_t vocabulary, const samplers *prepared)
{
    const sampler_spec *spec = t->spec;
    size_t logit_bytes = sizeof(float) * N_ROWS * vocabulary;
    sample_round r = {vocabulary, random_logits(t, spec->logits, vocabulary), .samplers = prepared};
    for (int32_t i = 0; i < N_SAMPLES; i++) {
        const sampler_spec *from = spec->varied ? &cases[i * 5 % (MR_COUNT(cases) - 1)] : spec;
        r.samples[i] = make_sample(t, &r, &from->request, i);
        /* Some share a list of adjustments, and take less of it, or more, than the one before. */
        if (i % 8 < 5 || !r.samples[i].n_adjustments || !r.samples[i - 1].n_adjustments) continue;
        r.samples[i].adjustments = r.samples[i - 1].adjustments;
        if (i % 8 == 6) r.samples[i].n_adjustments /= 4;
    }
    for (int i = 0; i < t->n_sides; i++)
        r.device_logits[i] = put(&t->sides[i], r.logits, logit_bytes);

    const mr_sample_result *expected = sample(t, REFERENCE, &r, r.samples, N_SAMPLES);
    const mr_sample_result *ours = sample(t, TESTED, &r, r.samples, N_SAMPLES);
    int earlier = t->n_complaints;
    for (int32_t i = 0; i < N_SAMPLES && t->n_complaints < earlier + 4; i++)
        compare_sample(t, &r, i, &ours[i], &expected[i]);

    sample(t, TESTED, &r, NULL, 0);
    int32_t alone = sample(t, TESTED, &r, &r.samples[N_SAMPLES - 2], 1)->token;
    if (alone != ours[N_SAMPLES - 2].token)
        complain(t, "vocabulary %d: a request gives %d alone and %d in a batch", vocabulary, alone,
                 ours[N_SAMPLES - 2].token);
    side *tested = &t->sides[TESTED];
    compare_bytes(tested, "the logits afterwards",
                  fetch(tested, r.device_logits[TESTED], logit_bytes, "logits"), r.logits,
                  logit_bytes);
}

static void check(trial *t)
{
    const samplers *all = t->state;
    for (size_t v = 0; v < MR_COUNT(vocabularies); v++) check_round(t, vocabularies[v], &all[v]);
}

int main(int argc, char **argv)
{
    (void)argc;
    return run_trials(argv, &(case_list){CASES(cases), .prepare = prepare, .check = check}, 1);
}
