#include "timed_world.h"

#include <math.h>

#include "base/memory.h"
#include "engine/cache/paging.h"

enum { BLOCK_SIZE = 16, N_PAGES = 1 << 17 };

static int32_t map_all(void *user, int32_t pool, int32_t wanted)
{
    (void)user, (void)pool;
    return wanted;
}

timed_world *make_timed_world(const timed_device *device, double step_seconds)
{
    timed_world *w = mr_alloc(1, sizeof *w);
    assert_non_null(w);
    w->device = *device;
    mr_program program = {.block_size = BLOCK_SIZE, .n_groups = 1, .groups = {{1, 0}}};
    mr_kv_cache_config config = {.n_pages = {N_PAGES}, .keep = SIZE_MAX, .map = map_all};
    config.n_pages[MR_STATE_POOL] = 1;
    mr_kv_cache_init(&w->cache, &program, &config);
    mr_limits limits = {
        .tokens = FULL_CHUNK, .sequences = MOST_STREAMS, .logit_rows = MOST_STREAMS};
    assert_ok(mr_scheduler_init(&w->scheduler, &w->cache, &limits, MIN_CHUNK, step_seconds, &err));
    return w;
}

void free_timed_world(timed_world *w)
{
    for (stream *s = w->streams; s < w->streams + w->n_streams; s++) {
        mr_scheduler_remove(&w->scheduler, &s->sequence);
        mr_sequence_release(&s->sequence);
    }
    mr_scheduler_release(&w->scheduler);
    mr_kv_cache_release(&w->cache);
    mr_free(w);
}

stream *start_stream(timed_world *w, uint64_t group, int32_t n_cached, int32_t n_prompt,
                     int32_t n_reply)
{
    assert_true(w->n_streams < MOST_STREAMS);
    stream *s = &w->streams[w->n_streams++];
    s->n_prompt = n_prompt;
    mr_sequence sequence = {.n_tokens = n_prompt,
                            .prefix_caching = n_cached > 0,
                            .goal = n_prompt - 1 + n_reply,
                            .next_logit = n_prompt - 1,
                            .group = group};
    assert_true(mr_sequence_reserve(&sequence, &w->cache, n_prompt + n_reply));
    s->sequence = sequence;
    for (int32_t p = 0; p < n_prompt + n_reply; p++)
        s->sequence.tokens[p] = p < n_cached ? 0 : w->n_streams;
    assert_ok(mr_scheduler_add(&w->scheduler, &s->sequence, &err));
    return s;
}

static bool has_prefill(const mr_step_plan *plan)
{
    return plan->n_tokens > plan->n_runs;
}

static int32_t in_tiles(int32_t n_tokens, int32_t tile)
{
    return tile ? MR_ROUND_UP(n_tokens, tile) : n_tokens;
}

static double device_seconds(timed_world *w, const mr_step_plan *plan)
{
    const timed_device *d = &w->device;
    double sequences = 0, attention = 0;
    for (const mr_run *run = plan->runs; run < plan->runs + plan->n_runs; run++) {
        if (run->n_tokens == 1)
            sequences += d->decode_sequence + d->decode_position * run->start;
        else
            attention += d->attention * in_tiles(run->n_tokens, d->attention_tile) *
                         (run->start + run->n_tokens / 2.0);
    }
    double seconds = d->decode + sequences;
    if (has_prefill(plan)) {
        double gemms = d->token * in_tiles(plan->n_tokens, d->gemm_tile);
        seconds = fmax(d->decode, gemms) + sequences + attention + d->overhead + w->stall;
        w->stall = 0;
    }
    return seconds * (1 + d->noise * (random_below(&w->random, 2001) / 1000.0 - 1));
}

static void collect(timed_world *w, const mr_step_plan *next)
{
    const mr_step_plan *plan = &w->running;
    w->clock = fmax(w->clock, w->ends_at);
    mr_scheduler_observe(&w->scheduler, plan, next, w->clock - fmax(w->collected_at, w->queued_at));
    w->collected_at = w->clock;
    for (const mr_run *run = plan->runs; run < plan->runs + plan->n_runs; run++) {
        stream *s = (stream *)run->sequence;
        if (run->n_logits == 0) continue;
        if (s->sequence.n_tokens++ == s->n_prompt)
            s->first_token_at = w->clock;
        else
            s->longest_gap = fmax(s->longest_gap, w->clock - s->last_token_at);
        s->last_token_at = w->clock;
        s->ended = mr_run_is_last(run);
        w->n_ended += s->ended;
        if (s->ended) mr_scheduler_remove(&w->scheduler, &s->sequence);
    }
}

void timed_turn(timed_world *w)
{
    if (w->unthrottled)
        w->scheduler.throttle = (mr_throttle){
            .min_chunk = MIN_CHUNK, .base_seconds = 1, .token_seconds = 1.0 / (2 * FULL_CHUNK)};
    mr_step_plan plan = {.runs = w->runs[w->n_steps++ % 2]};
    mr_scheduler_plan(&plan, &w->scheduler);
    assert_true(plan.n_runs > 0 || w->running.n_runs > 0 || w->n_ended == w->n_streams);

    double queued_at = w->clock, ends_at = fmax(w->clock, w->ends_at);
    if (plan.n_runs > 0) ends_at += device_seconds(w, &plan);
    if (has_prefill(&plan)) w->clock += w->device.launch;
    if (w->running.n_runs > 0) collect(w, &plan);
    w->running = plan;
    w->queued_at = queued_at;
    w->ends_at = fmax(ends_at, w->clock);
}

void run_to_first_token(timed_world *w, const stream *s)
{
    while (s->first_token_at == 0) timed_turn(w);
}

void run_to_end(timed_world *w)
{
    while (w->n_ended < w->n_streams) timed_turn(w);
}

double take_longest_gap(timed_world *w)
{
    double longest = 0;
    for (stream *s = w->streams; s < w->streams + w->n_streams; s++) {
        longest = fmax(longest, s->longest_gap);
        s->longest_gap = 0;
    }
    return longest;
}
