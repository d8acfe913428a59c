/* The scheduler at a GPU's sizes, driven as the engine drives it, on a device that is only a clock.
 * (scheduler_world.h checks what the pages hold, at small sizes.) */
#pragma once

#include "check.h"
#include "engine/scheduler/scheduler.h"

enum { MOST_STREAMS = 256, FULL_CHUNK = 2048, MIN_CHUNK = 128 };
#define STEP_SECONDS 0.08

/* What a step costs, in seconds. The shape differs on purpose from the cost model's: a step takes
 * the longer of its memory-bound and its compute-bound time, and both have steps and floors. */
typedef struct timed_device {
    double decode, decode_sequence, decode_position; /* a step; each sequence; each KV position */
    double token, attention;           /* with prefill: each token; each token times its context */
    double overhead;                   /* added to a step with prefill */
    double launch;                     /* the host's time to queue a step with prefill */
    int32_t gemm_tile, attention_tile; /* tokens are rounded up to these, unless they are 0 */
    double noise;                      /* times vary by up to this share */
} timed_device;

typedef struct stream {
    mr_sequence sequence;
    int32_t n_prompt;
    double first_token_at, last_token_at, longest_gap;
    bool ended;
} stream;

typedef struct timed_world {
    timed_device device;
    uint64_t random;
    mr_kv_cache cache;
    mr_scheduler scheduler;
    bool unthrottled; /* the throttle gets no say */
    double stall;     /* added once, to the next step with prefill */

    mr_run runs[2][MOST_STREAMS];
    mr_step_plan running; /* the step in flight */
    double clock, queued_at, collected_at, ends_at;
    int64_t n_steps;
    stream streams[MOST_STREAMS];
    int32_t n_streams, n_ended;
} timed_world;

timed_world *make_timed_world(const timed_device *device, double step_seconds);
void free_timed_world(timed_world *w);

/* Streams of one nonzero `group` are one client. With `n_cached`, the prompt begins with that many
 * tokens that all such prompts share. */
stream *start_stream(timed_world *w, uint64_t group, int32_t n_cached, int32_t n_prompt,
                     int32_t n_reply);

/* One round of the engine's loop: queues a step, and collects the one before. */
void timed_turn(timed_world *w);
void run_to_first_token(timed_world *w, const stream *s);
void run_to_end(timed_world *w);

/* The longest time between two tokens of any stream, since the last call. */
double take_longest_gap(timed_world *w);
