/* The scheduler's waiting, running and parked queues, the slots of the batch, and the clients. */
#pragma once

#include "engine/cache/sequence.h"

/* A doubly linked list of sequences. */
typedef struct mr_queue {
    mr_sequence *first, *last;
    int32_t count;
} mr_queue;

/* A *client*, the unit of fairness: the waiting and running sequences that have the same nonzero
 * `group`, or a single sequence of group 0. It exists while it has any such sequence. */
typedef struct mr_client {
    int32_t n_sequences, n_running;
    /* Its place in the round robin: when its first sequence arrived, or when it last had one
     * admitted while others still waited. */
    uint64_t waits_since;
    /* In the step being planned: its running sequences that decode and that prefill, and how many
     * of the former have been considered. */
    int32_t n_decoding, n_prefilling, n_served;
} mr_client;

typedef struct mr_queues {
    mr_queue waiting;    /* preempted sequences first, then the others in order of arrival */
    mr_queue running;    /* by rank: every client's first sequence, then every second, and so on */
    mr_queue parked;     /* sessions between appends; they keep their pages until preempted */
    int32_t *free_slots; /* a stack of n_slots - running.count */
    int32_t n_slots, n_clients;
    uint64_t clock; /* logical time, which arrivals and admissions advance */
} mr_queues;

/* These two return false when memory runs out. */
bool mr_queues_init(mr_queues *queues, int32_t n_slots);
bool mr_queues_add(mr_queues *queues, mr_sequence *sequence); /* a new or parked one, to waiting */
void mr_queues_release(mr_queues *queues);

int32_t mr_queues_free_slots(const mr_queues *queues);

/* Move a sequence from waiting to running, for which a slot must be free; and back. */
void mr_queues_admit(mr_queues *queues, mr_sequence *sequence);
void mr_queues_preempt(mr_queues *queues, mr_sequence *sequence);

/* For these two, the sequence may be in any queue or in none. */
void mr_queues_park(mr_queues *queues, mr_sequence *sequence);
void mr_queues_remove(mr_queues *queues, mr_sequence *sequence);

/* Renumbers each client's running sequences from rank 0, and sorts the running queue by rank. */
void mr_queues_rank(mr_queues *queues);
