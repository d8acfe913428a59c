/* The CPU's sampler against sampling.h. */
#include <stdlib.h>

#include "backend/backend.h"
#include "base/memory.h"
#include "check.h"

enum { LARGE = 150001 };

static mr_sample plain_sample(float temperature)
{
    return (mr_sample){.slot = -1, .forced = -1, .temperature = temperature, .top_p = 1};
}

static void sample(mr_sample_result *result, int32_t *slots, const float *logits,
                   int32_t vocabulary, const mr_sample *samples, int32_t n_samples)
{
    mr_device *cpu;
    mr_sampler *sampler;
    assert_ok(mr_cpu_open(&cpu, &(mr_device_config){.threads = 2}, &err));
    assert_ok(cpu->backend->prepare_sampler(&sampler, cpu, vocabulary, n_samples, &err));
    assert_ok(cpu->backend->sample(cpu, sampler, logits, slots, samples, n_samples, NULL, &err));
    assert_ok(cpu->backend->collect(result, cpu, sampler, &err));
    cpu->backend->free_sampler(cpu, sampler);
    cpu->backend->close(cpu);
}

static int32_t sample_one(const float *logits, int32_t vocabulary, mr_sample request)
{
    mr_sample_result result;
    sample(&result, NULL, logits, vocabulary, &request, 1);
    return result.token;
}

/* ---- Distributions --------------------------------------------------------------------------- */

enum { SMALL = 6 };
static const float SHARES[SMALL] = {0.1f, 0.4f, 0.05f, 0.25f, 0.1f, 0.1f};

/* `weights` are proportional to the expected frequencies. */
static void check_frequencies(mr_sample request, const float weights[SMALL])
{
    enum { N = 10000 };
    float logits[SMALL], total = 0;
    for (int t = 0; t < SMALL; t++) logits[t] = logf(SHARES[t]) + 7, total += weights[t];
    mr_sample *samples = mr_alloc(N, sizeof *samples);
    mr_sample_result *result = mr_alloc(N, sizeof *result);
    for (int i = 0; i < N; i++) samples[i] = request, samples[i].noise = mr_mix(i);
    sample(result, NULL, logits, SMALL, samples, N);

    for (int t = 0; t < SMALL; t++) {
        double p = weights[t] / total, count = 0;
        for (int i = 0; i < N; i++) count += result[i].token == t;
        assert_true(fabs(count - N * p) <= 4 * sqrt(N * p * (1 - p))); /* standard deviations */
    }
    mr_free(samples);
    mr_free(result);
}

static mr_sample filtered(int32_t top_k, float top_p, float min_p)
{
    mr_sample request = plain_sample(1);
    request.top_k = top_k, request.top_p = top_p, request.min_p = min_p;
    return request;
}

static void samples_follow_the_filtered_softmax(void **state)
{
    (void)state;
    check_frequencies(plain_sample(1), SHARES);
    check_frequencies(plain_sample(0.5f), (float[]){4, 64, 1, 25, 4, 4});
    check_frequencies(filtered(2, 1, 0), (float[]){0, 8, 0, 5, 0, 0});
    check_frequencies(filtered(0, 0.6f, 0), (float[]){0, 8, 0, 5, 0, 0});
    check_frequencies(filtered(0, 1, 0.2f), (float[]){2, 8, 0, 5, 2, 2});
    /* Equal values stay together, and top_p is a share of what top_k leaves. */
    check_frequencies(filtered(3, 1, 0), (float[]){2, 8, 0, 5, 2, 2});
    check_frequencies(filtered(0, 0.7f, 0), (float[]){2, 8, 0, 5, 2, 2});
    check_frequencies(filtered(2, 0.6f, 0), (float[]){0, 1, 0, 0, 0, 0});
}

static int by_falling_value(const void *a, const void *b)
{
    const mr_token_value *x = a, *y = b;
    return x->value != y->value ? (x->value < y->value) - (x->value > y->value)
                                : x->token - y->token;
}

static int32_t sample_by_sorting(const mr_token_value *sorted, const mr_sample *request)
{
    int32_t n = request->top_k ? request->top_k : LARGE, winner = -1;
    double total = 0, before = 0;
    float best = -INFINITY;
    for (int32_t i = 0; i < n; i++)
        total += expf((sorted[i].value - sorted[0].value) / request->temperature);
    for (int32_t i = 0; i < n && before < request->top_p * total; i++) {
        float z = (sorted[i].value - sorted[0].value) / request->temperature;
        float score = z + mr_gumbel(request->noise, sorted[i].token);
        if (score > best) best = score, winner = sorted[i].token;
        before += expf(z);
    }
    return winner;
}

static void a_large_vocabulary_gives_what_sorting_gives(void **state)
{
    (void)state;
    enum { N = 24 };
    uint64_t seed = 5;
    float *logits = mr_alloc(LARGE, sizeof *logits);
    mr_token_value *sorted = mr_alloc(LARGE, sizeof *sorted);
    double total = 0;
    for (int32_t t = 0; t < LARGE; t++) {
        sorted[t] = (mr_token_value){t, logits[t] = 2 * random_normal(&seed)};
        total += exp((double)logits[t]);
    }
    qsort(sorted, LARGE, sizeof *sorted, by_falling_value);

    mr_sample samples[N];
    for (int i = 0; i < N; i++) {
        samples[i] =
            filtered((int[]){0, 3, 5000}[i % 3], (float[]){1, 0.02f, 0.5f, 0.95f}[i % 4], 0);
        samples[i].temperature = i < N / 2 ? 0.7f : 1.6f;
        samples[i].noise = mr_mix(i);
        samples[i].logprobs = true;
        samples[i].n_top = i % (MR_MAX_TOP_LOGPROBS + 1);
    }
    mr_sample_result result[N];
    sample(result, NULL, logits, LARGE, samples, N);
    for (int i = 0; i < N; i++) {
        assert_int_equal(result[i].token, sample_by_sorting(sorted, &samples[i]));
        assert_true(fabs(result[i].logprob - (logits[result[i].token] - log(total))) < 1e-5);
        int32_t n_larger = 0;
        while (sorted[n_larger].value > logits[result[i].token]) n_larger++;
        assert_int_equal(result[i].rank, 1 + n_larger);
        for (int32_t j = 0; j < samples[i].n_top; j++) {
            assert_int_equal(result[i].top[j].token, sorted[j].token);
            assert_true(fabs(result[i].top[j].value - (sorted[j].value - log(total))) < 1e-5);
        }
    }
    mr_free(logits);
    mr_free(sorted);
}

/* ---- Edges ----------------------------------------------------------------------------------- */

static void tiny_settings_approach_greedy_choice(void **state)
{
    (void)state;
    const float logits[] = {-80, 29.9f, 30, -INFINITY, 1};
    mr_sample samples[] = {plain_sample(0),       plain_sample(1e-4f), plain_sample(1e-45f),
                           filtered(0, 1e-4f, 0), filtered(0, 0, 0),   filtered(1, 1, 0),
                           filtered(0, 1, 1)};
    for (int round = 0; round < 20; round++) {
        mr_sample_result result[MR_COUNT(samples)];
        for (size_t i = 0; i < MR_COUNT(samples); i++) samples[i].noise = mr_mix(round);
        sample(result, NULL, logits, MR_COUNT(logits), samples, MR_COUNT(samples));
        for (size_t i = 0; i < MR_COUNT(samples); i++) assert_int_equal(result[i].token, 2);
    }
    assert_int_equal(sample_one((float[]){1, 3, 3}, 3, plain_sample(0)), 1);
}

static void adjustments_and_masks_touch_only_their_own_sample(void **state)
{
    (void)state;
    const float logits[] = {4, 3, -1, -1.5f};
    const mr_logit_adjustment halve = {0, 2, 0}, triple = {2, 3, 0}, lift = {3, 1, 6};
    const uint32_t last_two = 0xC;
    mr_sample samples[5];
    for (int i = 0; i < 5; i++) samples[i] = plain_sample(0), samples[i].logprobs = true;
    samples[0].adjustments = &halve, samples[0].n_adjustments = 1;
    samples[2].adjustments = &lift, samples[2].n_adjustments = 1;
    samples[3].adjustments = &triple, samples[3].n_adjustments = 1, samples[3].mask = &last_two;
    samples[4].mask = &last_two;
    mr_sample_result result[5];
    sample(result, NULL, logits, 4, samples, 5);
    for (int i = 0; i < 5; i++) {
        assert_int_equal(result[i].token, ((int[]){1, 0, 3, 3, 2}[i]));
        /* Logprobs are the model's own. */
        assert_true(fabsf(result[i].logprob - result[1].logprob - (logits[result[i].token] - 4)) <
                    1e-6f);
    }
}

static void a_revision_replaces_what_came_before(void **state)
{
    (void)state;
    const float logits[] = {4, 3, 2.5f, 1};
    const mr_logit_adjustment adjustments[] = {{0, 2, 0}, {3, 1, -9}};
    const mr_logit_adjustment revisions[] = {{1, 1, -1}, {0, 1, -1}, {3, 1, 2.25f}, {3, 1, 1}};
    /* The adjusted rows are 2 3 2.5 -8, 2 2 2.5 -8, 3 2 2.5 -8, 3 2 2.5 3.25 and 3 2 2.5 2. */
    const int32_t winners[] = {1, 2, 0, 3, 0};
    mr_sample request = plain_sample(0);
    request.adjustments = adjustments, request.n_adjustments = 2, request.revisions = revisions;
    for (; request.n_revisions <= 4; request.n_revisions++)
        assert_int_equal(sample_one(logits, 4, request), winners[request.n_revisions]);
}

static void a_single_candidate_still_has_alternatives(void **state)
{
    (void)state;
    const float logits[] = {0, 2, -INFINITY, 2, 5, 1};
    mr_sample request = filtered(1, 1, 0);
    request.logprobs = true, request.n_top = 5;
    mr_sample_result result;
    sample(&result, NULL, logits, 6, &request, 1);
    for (int i = 0; i < 5; i++) {
        assert_int_equal(result.top[i].token, ((int[]){4, 1, 3, 5, 0}[i]));
        assert_true(isfinite(result.top[i].value));
    }
}

static void failed_samples_say_why_and_leave_token_0(void **state)
{
    (void)state;
    const float logits[][3] = {
        {1, NAN, 2}, {1, 2, INFINITY}, {-INFINITY, -INFINITY, -INFINITY}, {1, 2, 3}, {1, 2, 3}};
    const uint32_t nothing = 0;
    mr_sample samples[5];
    for (int i = 0; i < 5; i++) samples[i] = plain_sample(1), samples[i].row = samples[i].slot = i;
    samples[3].mask = &nothing;
    samples[4].forced = 1;
    mr_sample_result result[5];
    int32_t slots[] = {9, 9, 9, 9, 9, 9};
    sample(result, slots, (const float *)logits, 3, samples, 5);
    const int32_t tokens[] = {MR_SAMPLE_NOT_FINITE, MR_SAMPLE_NOT_FINITE, MR_SAMPLE_NO_CANDIDATE,
                              MR_SAMPLE_NO_CANDIDATE, 1};
    for (int i = 0; i < 5; i++) assert_int_equal(result[i].token, tokens[i]);
    assert_memory_equal(slots, ((int32_t[]){0, 0, 0, 0, 1, 9}), sizeof slots);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(samples_follow_the_filtered_softmax),
        cmocka_unit_test(a_large_vocabulary_gives_what_sorting_gives),
        cmocka_unit_test(tiny_settings_approach_greedy_choice),
        cmocka_unit_test(adjustments_and_masks_touch_only_their_own_sample),
        cmocka_unit_test(a_revision_replaces_what_came_before),
        cmocka_unit_test(a_single_candidate_still_has_alternatives),
        cmocka_unit_test(failed_samples_say_why_and_leave_token_0),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
