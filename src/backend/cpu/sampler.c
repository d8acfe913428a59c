/* sampling.h, step by step. Nothing is sorted: each filter finds a threshold by radix selection. */
#include "backend/cpu/cpu.h"
#include "base/error.h"
#include "base/memory.h"

#define LARGEST_GUMBEL 22.5f /* -log(2^-32), from the smallest uniform variate, rounded up */

typedef struct cpu_sampler {
    mr_cpu *cpu;
    int32_t vocabulary, max_samples;
    /* The last call's. */
    const float *logits;
    const mr_sample *samples;
    int32_t n_samples;
    int32_t *drafts, n_drafts; /* a copy of those that were posted */
    mr_sample_result results[];
} cpu_sampler;

/* The tokens that the filters have kept so far, in order of id. */
typedef struct candidates {
    int32_t count;
    int32_t *tokens;
    float *z;
    float *weights; /* towards the filter at hand */
} candidates;

/* The lowest id with the largest value, or -1 if all are -infinity. */
static int32_t find_largest(const float *values, int32_t count)
{
    int32_t best = -1;
    float largest = -INFINITY;
    for (int32_t i = 0; i < count; i++)
        if (values[i] > largest) largest = values[best = i];
    return best;
}

static bool is_sound(const float *logits, int32_t count)
{
    bool sound = true;
    for (int32_t i = 0; i < count; i++) sound &= logits[i] < INFINITY;
    return sound;
}

/* ---- Logprobs -------------------------------------------------------------------------------- */

static void find_top(mr_token_value *top, int32_t n_top, const float *logits, int32_t count)
{
    for (int32_t token = 0; n_top > 0 && token < count; token++) {
        if (token >= n_top && logits[token] <= top[n_top - 1].value) continue;
        int32_t at = MR_MIN(token, n_top - 1);
        for (; at > 0 && top[at - 1].value < logits[token]; at--) top[at] = top[at - 1];
        top[at] = (mr_token_value){token, logits[token]};
    }
}

static void report_logprobs(mr_sample_result *results, const float *logits, int32_t count,
                            int32_t n_top)
{
    float largest = logits[find_largest(logits, count)];
    double total = 0;
    results->rank = 1;
    for (int32_t i = 0; i < count; i++) {
        total += expf(logits[i] - largest);
        results->rank += logits[i] > logits[results->token];
    }
    float log_total = (float)log(total);
    results->logprob = logits[results->token] - largest - log_total;
    find_top(results->top, n_top, logits, count);
    for (int32_t i = 0; i < n_top; i++)
        results->top[i].value = i < count ? results->top[i].value - largest - log_total : -INFINITY;
}

/* ---- Filters --------------------------------------------------------------------------------- */

static void keep_from(candidates *left, float least)
{
    int32_t n_kept = 0;
    for (int32_t i = 0; i < left->count; i++) {
        left->tokens[n_kept] = left->tokens[i];
        left->z[n_kept] = left->z[i];
        n_kept += left->z[i] >= least;
    }
    left->count = n_kept;
}

/* The largest z such that the candidates that reach it weigh at least `target`. No z is positive,
 * so the bits of |z| are in the order wanted; they are settled one digit at a time. */
static float find_threshold(const candidates *left, double target)
{
    enum { DIGIT_BITS = 11, N_DIGITS = 1 << DIGIT_BITS };
    uint64_t settled = 0;
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        double weights[N_DIGITS] = {0};
        for (int32_t i = 0; i < left->count; i++) {
            uint32_t digits = mr_f32_bits(fabsf(left->z[i])) >> shift;
            if (digits / N_DIGITS == settled) weights[digits % N_DIGITS] += left->weights[i];
        }
        int digit = 0;
        for (; digit < N_DIGITS - 1 && weights[digit] < target; digit++) target -= weights[digit];
        settled = settled * N_DIGITS + digit;
    }
    /* Rounding can leave a target of nearly everything out of reach. */
    return settled < mr_f32_bits(INFINITY) ? -mr_f32_from_bits(settled) : -INFINITY;
}

static void apply_filters(candidates *left, const mr_sample *request)
{
    if (request->top_k > 0 && request->top_k < left->count) {
        for (int32_t i = 0; i < left->count; i++) left->weights[i] = 1;
        keep_from(left, find_threshold(left, request->top_k));
    }
    if (request->top_p < 1) {
        double total = 0;
        for (int32_t i = 0; i < left->count; i++) {
            left->weights[i] = expf(left->z[i]);
            total += left->weights[i];
        }
        keep_from(left, find_threshold(left, total * request->top_p));
    }
    if (request->min_p > 0) keep_from(left, fminf(logf(request->min_p), 0));
}

/* ---- Drawing --------------------------------------------------------------------------------- */

/* Each adjustment starts from the raw logit, so a token's last one is the one that counts. */
static void adjust(float *adjusted, const float *logits, const mr_logit_adjustment *adjustments,
                   int32_t count)
{
    for (int32_t i = 0; i < count; i++) {
        float logit = logits[adjustments[i].token];
        logit = logit > 0 ? logit / adjustments[i].divisor : logit * adjustments[i].divisor;
        adjusted[adjustments[i].token] = logit + adjustments[i].addend;
    }
}

static void apply_mask(float *logits, int32_t count, const uint32_t *mask)
{
    for (int32_t token = 0; token < count; token++)
        if (!(mask[token / 32] >> token % 32 & 1)) logits[token] = -INFINITY;
}

static int32_t gumbel_max(const candidates *left, uint64_t noise)
{
    int32_t winner = MR_SAMPLE_NO_CANDIDATE;
    float best = -INFINITY;
    for (int32_t i = 0; i < left->count; i++) {
        if (left->z[i] + LARGEST_GUMBEL < best) continue;
        float score = left->z[i] + mr_gumbel(noise, left->tokens[i]);
        if (score <= best) continue;
        best = score;
        winner = left->tokens[i];
    }
    return winner;
}

static int32_t choose(const float *logits, int32_t count, const mr_sample *request, float *scratch)
{
    float *adjusted = memcpy(scratch, logits, count * sizeof *logits);
    adjust(adjusted, logits, request->adjustments, request->n_adjustments);
    adjust(adjusted, logits, request->revisions, request->n_revisions);
    if (request->mask) apply_mask(adjusted, count, request->mask);
    int32_t best = find_largest(adjusted, count);
    if (best < 0) return MR_SAMPLE_NO_CANDIDATE;
    if (request->temperature == 0 || adjusted[best] == INFINITY) return best;

    candidates left = {
        .z = adjusted, .weights = scratch + count, .tokens = (int32_t *)(scratch + 2 * count)};
    float largest = adjusted[best];
    for (int32_t token = 0; token < count; token++) {
        float z = (adjusted[token] - largest) / request->temperature;
        left.tokens[left.count] = token;
        left.z[left.count] = z;
        left.count += z > -INFINITY;
    }
    apply_filters(&left, request);
    return gumbel_max(&left, request->noise);
}

int32_t mr_cpu_sample_token(const float *logits, int32_t count, const mr_sample *request,
                            float *scratch)
{
    if (!is_sound(logits, count)) return MR_SAMPLE_NOT_FINITE;
    if (request->forced < 0) return choose(logits, count, request, scratch);
    return find_largest(logits, count) < 0 ? MR_SAMPLE_NO_CANDIDATE : request->forced;
}

mr_cpu_scratch_size mr_cpu_sampling_scratch(int32_t vocabulary)
{
    return (mr_cpu_scratch_size){.per_worker = 3 * (size_t)vocabulary}; /* for candidates */
}

static void sample_one(void *context, size_t index, int worker)
{
    cpu_sampler *self = context;
    const mr_sample *request = &self->samples[index];
    int32_t count = self->vocabulary;
    const float *logits = self->logits + (size_t)request->row * count;
    mr_sample_result *results = &self->results[index];
    float *scratch = mr_cpu_worker_scratch(self->cpu, worker);
    *results = (mr_sample_result){.token = mr_cpu_sample_token(logits, count, request, scratch)};
    if (results->token >= 0 && (request->logprobs || request->n_top))
        report_logprobs(results, logits, count, request->n_top);
}

/* Gives each sequence's last token to its slot. Outside a round, every sample is a sequence. */
static void fill_slots(const cpu_sampler *self, int32_t *slots, const mr_round *round)
{
    bool ended = false;
    for (int32_t i = 0; i < self->n_samples; i++) {
        const mr_sample *request = &self->samples[i];
        int32_t token = self->results[i].token;
        if (round) {
            int32_t n_before = request->row % round->n_tokens;
            if (ended && n_before > 0) continue;
            ended = token < 0 || token != request->draft;
            if (!ended) continue;
            round->accepted[request->row / round->n_tokens] = n_before;
            if (request->slot >= 0) round->slot_accepted[request->slot] = n_before;
        }
        if (request->slot >= 0) slots[request->slot] = MR_MAX(token, 0);
    }
}

/* ---- The back end's entries ------------------------------------------------------------------ */

mr_status mr_cpu_prepare_sampler(mr_sampler **out, mr_device *device, int32_t vocabulary,
                                 int32_t max_samples, mr_error *err)
{
    *out = NULL;
    mr_cpu *cpu = mr_as_cpu(device);
    MR_TRY(mr_cpu_need_scratch(cpu, mr_cpu_sampling_scratch(vocabulary), err));
    size_t sample_bytes = sizeof(mr_sample_result) + MR_MAX_DRAFTS * sizeof(int32_t);
    cpu_sampler *self = mr_alloc(1, sizeof *self + max_samples * sample_bytes);
    if (!self) return mr_fail_memory(err);
    *self = (cpu_sampler){.cpu = cpu, .vocabulary = vocabulary, .max_samples = max_samples};
    self->drafts = (int32_t *)(self->results + max_samples);
    *out = (mr_sampler *)self;
    return MR_OK;
}

mr_status mr_cpu_sample(mr_device *device, mr_sampler *sampler, const float *logits, int32_t *slots,
                        const mr_sample *samples, int32_t n_samples, const mr_round *round,
                        mr_error *err)
{
    cpu_sampler *self = (cpu_sampler *)sampler;
    if (n_samples > self->max_samples)
        return mr_fail(err, MR_ERR_ARGUMENT, "%d samples exceed the %d that were prepared for",
                       n_samples, self->max_samples);
    self->logits = logits;
    self->samples = samples;
    self->n_samples = n_samples;
    mr_pool_run(mr_as_cpu(device)->pool, n_samples, sample_one, self);
    fill_slots(self, slots, round);
    return MR_OK;
}

mr_status mr_cpu_collect(mr_sample_result *results, mr_device *device, mr_sampler *sampler,
                         mr_error *err)
{
    (void)device, (void)err;
    const cpu_sampler *self = (cpu_sampler *)sampler;
    for (int32_t i = 0; i < self->n_samples; i++) results[i] = self->results[i];
    return MR_OK;
}

void mr_cpu_free_sampler(mr_device *device, mr_sampler *sampler)
{
    (void)device;
    mr_free(sampler);
}

mr_status mr_cpu_post_drafts(mr_device *device, mr_sampler *sampler, const int32_t *drafts,
                             int32_t count, mr_error *err)
{
    (void)device;
    cpu_sampler *self = (cpu_sampler *)sampler;
    if (count > self->max_samples * MR_MAX_DRAFTS)
        return mr_fail(err, MR_ERR_ARGUMENT, "%d drafts exceed the %d that were prepared for",
                       count, self->max_samples * MR_MAX_DRAFTS);
    for (int32_t i = 0; i < count; i++) self->drafts[i] = drafts[i];
    self->n_drafts = count;
    return MR_OK;
}

mr_status mr_cpu_collect_drafts(int32_t *drafts, mr_device *device, mr_sampler *sampler,
                                mr_error *err)
{
    (void)device, (void)err;
    const cpu_sampler *self = (cpu_sampler *)sampler;
    for (int32_t i = 0; i < self->n_drafts; i++) drafts[i] = self->drafts[i];
    return MR_OK;
}

mr_status mr_cpu_advance_positions(mr_device *device, mr_sampler *sampler, int32_t *positions,
                                   const int32_t *slots, int32_t count,
                                   const int32_t *slot_accepted, mr_error *err)
{
    (void)device, (void)sampler, (void)err;
    for (int32_t i = 0; i < count; i++)
        if (slots[i] >= 0) positions[i] += slot_accepted[slots[i]];
    return MR_OK;
}
