/* sample: chooses a token from each row of logits, reports logprobs, and in a round accepts drafts,
 * all as backend/sampling.h specifies.
 *
 * Layout   Logits are f32 [rows][VOCABULARY].
 * Block    See slices.cuh. For logprobs, a sample's last block goes through the whole row alone. In
 *          a round, the last sample of a sequence to finish finds where the sequence ends.
 * Defines  Those of logits.cuh.
 * Check    The CPU back end's sampler, whose tokens it must choose. */
#include "backend/cuda/sampling/slices.cuh"

/* 1, plus the number of larger logits. */
INLINE int rank_of(float logit, const Logits &logits)
{
    u64 n_larger = 0;
    logits.for_each([&](int, float other) { n_larger += other > logit; });
    return 1 + int(reduce(n_larger, Sum{}));
}

/* Writes the top logprobs, by repeated argmax over a short list. */
INLINE void report_top(mr_sampler_result &result, const Logits &logits, float max_logit,
                       float log_sum)
{
    float own = thread_maximum(logits);
    Shortlist list(logits, own, small_k_bound(own, shared.params.n_top));
    u64 previous = ~0ull;
    for (int i = 0, hole = 0; i < min(shared.params.n_top, VOCABULARY); i++) {
        u64 best = 0;
        list.for_each([&](int token, float logit) {
            if (argmax_key(logit, token) < previous) best = max(best, argmax_key(logit, token));
        });
        previous = reduce(best, Max{});
        if (threadIdx.x > 0) continue;
        while (!previous && logits.row[hole] > -INFINITY) hole++; /* pads with -infinity tokens */
        result.top[i].token = previous ? token_of(previous) : hole++;
        result.top[i].logprob = score_of(previous) - max_logit - log_sum;
    }
}

INLINE void report(mr_sampler_result &result, const float *row, Choice choice)
{
    int rank = 0;
    float logprob = 0;
    if (choice.token >= 0 && shared.params.logprobs) {
        Logits raw(row, 0, VOCABULARY, false);
        float logit = row[choice.token];
        rank = logit == choice.raw_max ? 1 : rank_of(logit, raw);
        logprob = logit - choice.raw_max - choice.log_sum;
        if (shared.params.n_top) report_top(result, raw, choice.raw_max, choice.log_sum);
    }
    if (threadIdx.x == 0) result.token = choice.token, result.logprob = logprob, result.rank = rank;
}

INLINE void accept(const mr_sampler_arguments &a, int token)
{
    const mr_sampler_input &params = shared.params;
    int first = blockIdx.y - params.row % a.round_tokens; /* the sequence's first sample */
    bool holds = token >= 0 && token == params.draft;
    if (threadIdx.x == 0)
        a.scratch.verdicts[blockIdx.y] = {holds ? -1 : max(token, 0), params.slot};
    if (!is_last_block(a.scratch.counters + gridDim.y + first, params.n_in_sequence)) return;
    if (threadIdx.x >= 32) return;

    mr_sampler_verdict verdict = {-1, -1};
    if (threadIdx.x < params.n_in_sequence) {
        const mr_sampler_verdict *own = a.scratch.verdicts + first + threadIdx.x;
        verdict = {__ldcg(&own->token), __ldcg(&own->slot)};
    }
    int n_accepted = __ffs(__ballot_sync(ALL_LANES, verdict.token >= 0)) - 1;
    if (threadIdx.x != n_accepted) return;
    a.accepted[params.row / a.round_tokens] = n_accepted;
    if (verdict.slot < 0) return;
    a.slots[verdict.slot] = verdict.token;
    a.slot_accepted[verdict.slot] = n_accepted;
}

extern "C" __global__ void __launch_bounds__(THREADS) sample(const mr_sampler_arguments a)
{
    if (threadIdx.x < sizeof(mr_sampler_input) / 4)
        reinterpret_cast<u32 *>(&shared.params)[threadIdx.x] =
            reinterpret_cast<const u32 *>(a.samples + blockIdx.y)[threadIdx.x];
    __syncthreads();
    pdl_wait();
    const mr_sampler_input &params = shared.params;
    const float *row = a.logits + size_t(params.row) * VOCABULARY;
    if (!scan_slice(row, a.scratch)) return;

    Choice choice = choose(row, a.scratch);
    /* Before the report, or acceptance would wait for those writes to reach the host. */
    if (a.round_tokens)
        accept(a, choice.token);
    else if (threadIdx.x == 0 && params.slot >= 0)
        a.slots[params.slot] = max(choice.token, 0);
    report(a.results[blockIdx.y], row, choice);
}
