/* The scheduler's queues, and the clients whose sequences are in them. */
#pragma once

#include "engine/cache/paging.h"

typedef struct mr_queue {
    mr_sequence *first, *last;
    int32_t count;
} mr_queue;

/* The waiting and running sequences of one group. It exists while there are any. */
typedef struct mr_client {
    int32_t n_sequences, n_running;
    /* The arrival of its first sequence, or its last admission that left some waiting. */
    uint64_t waits_since;
    int32_t n_decoding, n_prefilling, n_served; /* of the running, in the step being planned */
} mr_client;

typedef struct mr_queues {
    mr_queue waiting;    /* in order of arrival, after those that were pre-empted */
    mr_queue running;    /* each client's first, then each one's second, and so on */
    mr_queue parked;     /* nothing to run; they keep their pages while others can do without */
    int32_t *free_slots; /* n_slots - running.count of them */
    int32_t n_slots, n_clients;
    uint64_t clock; /* counts arrivals and admissions */
} mr_queues;

/* These two return false when memory runs out. */
bool mr_queues_init(mr_queues *queues, int32_t n_slots);
bool mr_queues_add(mr_queues *queues, mr_sequence *sequence); /* a new or a parked one */
void mr_queues_release(mr_queues *queues);

int32_t mr_queues_free_slots(const mr_queues *queues);

/* From waiting to running, which takes a free slot; and back. */
void mr_queues_admit(mr_queues *queues, mr_sequence *sequence);
void mr_queues_preempt(mr_queues *queues, mr_sequence *sequence);

/* From any queue, or from none. */
void mr_queues_park(mr_queues *queues, mr_sequence *sequence);
void mr_queues_remove(mr_queues *queues, mr_sequence *sequence);

/* Numbers each client's running sequences by `rank`, and restores the order of that queue. */
void mr_queues_rank(mr_queues *queues);
