/* A sequence: the tokens of a request or a session, with their place in the KV cache and in the
 * scheduler.
 *
 * A *block* is block_size consecutive positions of a sequence, and a *page* is the memory that
 * holds one block for one cache group. A page table maps blocks to pages. */
#pragma once

#include "engine/cache/kv_cache.h"

/* A *mark* is a prefix length that a later request is likely to share. See prefix.h. */
enum {
    MR_MARK_CACHE_HIT,  /* the cached prefix that this sequence started from */
    MR_MARK_BRANCH,     /* where it diverges from an earlier one, as after a common system prompt */
    MR_MARK_PROMPT_END, /* near the end of the prompt: for a repeat, or for a chat's next turn */
    MR_MARKS,
};

/* How often drafts have held lately, given that those before them did. Both counts decay. */
typedef struct mr_acceptance {
    float hits, trials;
} mr_acceptance;

/* A zeroed sequence is empty. */
typedef struct mr_sequence {
    int32_t *tokens;
    int32_t n_tokens;    /* known to the host; the device may have sampled more */
    int32_t computed;    /* positions that are in the KV cache, or will be once queued steps run */
    int32_t unsettled;   /* drafts in queued rounds: `computed` grows by those that are accepted */
    bool prefix_caching; /* it reuses pages from the prefix cache, and publishes its own */
    uint64_t salt;       /* it shares pages only with sequences that have the same salt */

    /* What its job asks of the scheduler. Until `goal`, the scheduler assumes that the logits of
     * the last known token are sampled to give the next token. */
    int32_t goal;       /* positions to compute in all */
    int32_t next_logit; /* the first position whose logits are wanted and not yet scheduled */
    int32_t save_at;    /* without prefix caching: a length to snapshot, for rewinding; or 0 */
    uint64_t group;     /* its client, as in mr_request_options */
    bool paused;        /* it keeps its place in the queues, but must not run */
    /* Its runs may have to be undone, so they write a new recurrent state, if one is available,
     * instead of updating the old one in place. */
    bool may_undo;

    /* What it offers to a round of speculation (rounds.c). */
    bool generates;        /* it samples its tokens, and so can take part */
    int32_t n_drafts;      /* the most drafts that it can have */
    bool drafts_on_device; /* the round makes them; otherwise they follow tokens[n_tokens - 1] */
    bool fixed_drafts;     /* they are to be verified, whether or not that pays */
    mr_acceptance acceptance;

    /* Its place in the KV cache (paging.c). */
    int32_t capacity; /* in blocks, of `tokens`, `hashes` and each page table */
    struct mr_page_table {
        int32_t *pages;     /* by block; MR_NO_PAGE outside first to end - 1 */
        int32_t first, end; /* `first` grows as a sliding window moves on */
    } tables[MR_MAX_CACHE_GROUPS];
    int32_t state;    /* the recurrent state after `computed` positions, or MR_NO_PAGE */
    int32_t snapshot; /* the state that its last run read, unless that run wrote in place */

    /* Its place in the prefix cache (prefix.c). Counts and lengths are in blocks. */
    uint64_t *hashes; /* by block: the hash of all tokens up to the end of that block */
    int32_t n_hashed, n_published;
    int32_t marks[MR_MARKS];
    /* The length at its temporary snapshot, the one that is at no mark; 0 if it has none. */
    int32_t temporary_snapshot;
    /* Its private snapshot, which may since have been evicted, and the save_at that it is from. */
    int32_t saved, saved_length;

    /* Its place in the scheduler. */
    struct mr_queue *queue; /* NULL if it is in none */
    struct mr_sequence *previous, *next;
    struct mr_client *client;
    uint64_t arrival;  /* by the queues' clock */
    int32_t slot;      /* while running: where the device keeps its last sampled token */
    int32_t rank;      /* while running: 0 for its client's first running sequence, and so on */
    int32_t uncached;  /* tokens to prefill after the prefix cache's hit; 0 until looked up */
    bool in_pipeline;  /* it has logits in flight through several stages, and must wait for them */
    bool lacked_pages; /* its last attempt at admission failed for lack of pages */
    uint64_t considered_in, runs_in;   /* the last plan that considered it; the last that ran it */
    uint64_t arrived_in, prefilled_in; /* the latest plan when it came; when its prefill ended */
} mr_sequence;
