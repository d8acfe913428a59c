/* The scheduler and its pages, driven as the engine drives them, but on a pretend device.
 *
 * The device's cache holds, for each position, a hash of all tokens up to it. A step checks every
 * entry that it attends to, so a page that is stale, shared too soon or handed on too early fails
 * at once. A recurrent state is the hash of all tokens that it has taken in. */
#pragma once

#include "check.h"
#include "engine/cache/paging.h"
#include "engine/scheduler/scheduler.h"

enum { MOST_STAGES = 4 };
enum { CONTEXT = 96, MOST_PAGES = 600, LARGEST_BLOCK = 8, MOST_BATCH = 6, N_CLIENTS = 40 };

typedef enum client_state { UNBORN, ACTIVE, PARKED, ANSWERED } client_state;

typedef struct client {
    mr_sequence sequence;
    client_state state;
    bool is_session;
    int32_t n_prompt, stop_at;             /* a request stops early at that length */
    int32_t rows_from, n_rows;             /* logits that it asked for, and has had */
    int32_t first_start;                   /* of its first run, or -1 */
    int64_t first_token_in, last_token_in; /* steps */
    double last_token_at, longest_gap;
    uint64_t history[CONTEXT]; /* what the cache should hold */
} client;

typedef struct queued_step {
    mr_run runs[MOST_BATCH];
    int32_t starts[MOST_BATCH]; /* as the device has them */
    int32_t drafts[MOST_BATCH][MR_MAX_DRAFTS], results[MOST_BATCH][1 + MR_MAX_DRAFTS];
    mr_step_plan plan;
    int64_t number;
} queued_step;

typedef struct world {
    uint64_t random;
    mr_limits limits;
    mr_kv_cache cache;
    mr_scheduler scheduler;
    int32_t device_pages; /* which may be fewer than were promised */
    struct {
        uint64_t value;
        int64_t step;
        const client *writer;
    } memory[2][MOST_PAGES][LARGEST_BLOCK];
    struct world_state {
        int32_t first, last; /* the positions at which a run may go on from it */
        uint64_t values[2 + MR_MAX_DRAFTS];
        int64_t step;
    } states[MOST_PAGES];
    int32_t slots[MOST_BATCH], slot_accepted[MOST_BATCH];
    queued_step steps[MOST_STAGES + 1]; /* as in mr_steps */
    int32_t n_in_flight;
    enum { NO_DRAFTS, HOST_DRAFTS, DEVICE_DRAFTS } speculates;
    bool masks_are_late; /* now and then, for sequences that may_undo */
    /* A step takes 1, and so much for each token. The throttle is told, unless this is 0. */
    double token_cost, prompt_cost; /* the second is added if it has any run of a prompt */
    double launch_cost; /* the least that a step seems to take if the next has extra tokens */
    double clock;
    int64_t n_steps, n_stuck, n_waits, n_accepted, n_rejected, n_undone;
    client clients[N_CLIENTS];
} world;

world *make_world(mr_limits limits, int32_t block_size, const int32_t *windows, int32_t n_groups,
                  int32_t n_pages, int32_t n_states, size_t keep);

/* Requests then have drafts that are right, each but for one time in four. */
void let_speculate(world *w, int speculates, int32_t max_drafts, int32_t block_tokens);

/* Runs it out, checks that every page is free, and frees it. */
void end_world(world *w);
int32_t between(world *w, int32_t low, int32_t high);
void fill_tokens(client *c, int32_t from, int32_t to, uint64_t family);
void start_job(world *w, client *c, int32_t goal, int32_t next_logit);

/* Prompts of one family agree as far as both go. */
void submit(world *w, client *c, uint64_t family, int32_t n_prompt, int32_t n_reply, bool scores);
void answer(world *w, client *c);

/* One iteration of the engine's loop. Returns whether there was anything to do. */
bool turn(world *w, bool drain);
void run_until_idle(world *w);
