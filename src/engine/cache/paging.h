/* Which pages hold which positions of a sequence, in every cache group at once, and which
 * recurrent state follows them.
 *
 * The device runs steps in order. So a page may be handed on as soon as the last step that reads
 * it is queued, and shared as soon as the step that fills it is. */
#pragma once

#include "engine/cache/pages.h"
#include "program/op.h"

/* Lengths from which later requests are likely to go on. */
enum {
    MR_MARK_CACHE_HIT,  /* as this one did */
    MR_MARK_BRANCH,     /* where it parted from an earlier one, as after a common system prompt */
    MR_MARK_PROMPT_END, /* near the end of the prompt: for the same again, or a chat's next turn */
    MR_MARKS,
};

/* A zeroed sequence is empty. A block is a page's worth of positions. */
typedef struct mr_sequence {
    int32_t *tokens;
    int32_t n_tokens;    /* known to the host; the device may be one ahead */
    int32_t computed;    /* positions that queued steps have put in the cache */
    bool prefix_caching; /* takes pages from the prefix cache, and adds its own */
    uint64_t salt;       /* it shares only with sequences that have the same */

    /* What its owner wants of the scheduler. The logits of the last known token, unless that is
     * the goal, are taken to be sampled for the next. */
    int32_t goal;       /* positions to compute in all */
    int32_t next_logit; /* logits are wanted from this position on */
    int32_t n_drafts;   /* guesses that follow the known tokens, for a step to check if it can */
    int32_t save_at;    /* if it is not shared: a length that it may be cut back to, or 0 */
    uint64_t group;     /* as in mr_request_options */
    bool paused;        /* it keeps its place, but must not run */
    bool may_undo;      /* its runs keep the state that they read, where there is room */

    int32_t capacity; /* in blocks, of `tokens`, `hashes` and each table */
    uint64_t *hashes; /* of all tokens up to the end of each block */
    int32_t n_hashed, n_published;
    struct mr_page_table {
        int32_t *pages; /* MR_NO_PAGE outside first to end - 1 */
        int32_t first, end;
    } tables[MR_MAX_CACHE_GROUPS];
    int32_t state;    /* after `computed` positions, or MR_NO_PAGE */
    int32_t snapshot; /* which its last run read, if that did not write `state` in place */

    /* The prefix cache's, in blocks. */
    int32_t marks[MR_MARKS];
    int32_t temporary_snapshot; /* the length of its snapshot that is at no mark, or 0 */

    int32_t saved, saved_length; /* its snapshot at the last save_at, unless that was evicted */

    /* The scheduler's. */
    struct mr_queue *queue;
    struct mr_sequence *previous, *next;
    struct mr_client *client;
    uint64_t arrival;
    int32_t slot, rank;
    int32_t uncached;  /* known tokens that the cache lacked when it was first asked, or 0 */
    bool lacked_pages; /* when it was last considered for admission */
    uint64_t considered_in, runs_in; /* the last plans in which it had its turn, and a run */
} mr_sequence;

typedef struct mr_kv_cache {
    int32_t block_size, n_groups;
    mr_cache_group groups[MR_MAX_CACHE_GROUPS];
    bool has_states;
    mr_pages pools[MR_MAX_POOLS];
    uint64_t salt; /* starts every hash chain, so that nobody can work out a collision */
} mr_kv_cache;

typedef struct mr_kv_cache_config {
    int32_t n_pages[MR_MAX_POOLS]; /* that each pool may grow to, with its spare */
    size_t keep; /* bytes of cached pages, and again of snapshots, beyond which no pool grows */
    uint64_t salt;
    mr_map_pages *map;
    void *user;
} mr_kv_cache_config;

void mr_kv_cache_init(mr_kv_cache *cache, const mr_program *program,
                      const mr_kv_cache_config *config);
void mr_kv_cache_release(mr_kv_cache *cache);

/* The most positions, up to `context`, that a sequence can reach with the cache to itself. */
int32_t mr_kv_cache_longest(const mr_kv_cache *cache, int32_t context);

/* The share of the fullest pool that sequences hold. */
double mr_kv_cache_use(const mr_kv_cache *cache);

/* The first block that a token at `position` attends to. */
int32_t mr_kv_cache_first_block(const mr_kv_cache *cache, int32_t group, int32_t position);

/* Host memory for `length` tokens. These two may be called from any thread that has the sequence
 * to itself. */
bool mr_sequence_reserve(mr_sequence *sequence, const mr_kv_cache *cache, int32_t length);
void mr_sequence_release(mr_sequence *sequence);

/* Whether the known tokens would fit, in steps of `step_tokens`, and leave `spare` pages. */
bool mr_paging_has_room(const mr_kv_cache *cache, const mr_sequence *sequence, int32_t step_tokens,
                        int32_t spare);

/* Takes pages for up to `n_tokens` more positions, and returns how many have them. Unless that is
 * none, it also has a state to write, and the caller must run them. */
int32_t mr_paging_extend(mr_kv_cache *cache, mr_sequence *sequence, int32_t n_tokens);

/* Undoes the last run, which began at `start`. Fails if that overwrote a recurrent state. */
bool mr_paging_undo_run(mr_kv_cache *cache, mr_sequence *sequence, int32_t start);

/* Comes between any two runs. Publishes the blocks that are complete, and gives back those that
 * have left a window and any snapshot that the last run read. Returns whether it gave anything. */
bool mr_paging_advance(mr_kv_cache *cache, mr_sequence *sequence);

/* Gives back the pages from position `length` on, which for a shared sequence must be 0. If a
 * window has dropped what that position attends to, it gives back all and computes anew. A
 * recurrent state goes back to its last save_at, or failing that to the start. */
void mr_paging_truncate(mr_kv_cache *cache, mr_sequence *sequence, int32_t length);
