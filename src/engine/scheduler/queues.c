#include "engine/scheduler/queues.h"

#include "base/memory.h"

bool mr_queues_init(mr_queues *queues, int32_t n_slots)
{
    *queues = (mr_queues){.free_slots = mr_alloc(n_slots, sizeof(int32_t)), .n_slots = n_slots};
    for (int32_t slot = 0; queues->free_slots && slot < n_slots; slot++)
        queues->free_slots[slot] = slot;
    return queues->free_slots != NULL;
}

void mr_queues_release(mr_queues *queues)
{
    mr_free(queues->free_slots);
    *queues = (mr_queues){0};
}

int32_t mr_queues_free_slots(const mr_queues *queues)
{
    return queues->n_slots - queues->running.count;
}

static void unlink_sequence(mr_sequence *sequence)
{
    mr_queue *queue = sequence->queue;
    if (!queue) return;
    *(sequence->previous ? &sequence->previous->next : &queue->first) = sequence->next;
    *(sequence->next ? &sequence->next->previous : &queue->last) = sequence->previous;
    queue->count--;
    sequence->queue = NULL;
}

/* Moves a sequence into `queue`, before `next`, or to the end if `next` is NULL. */
static void move(mr_sequence *sequence, mr_queue *queue, mr_sequence *next)
{
    unlink_sequence(sequence);
    sequence->queue = queue;
    sequence->next = next;
    sequence->previous = next ? next->previous : queue->last;
    *(sequence->previous ? &sequence->previous->next : &queue->first) = sequence;
    *(next ? &next->previous : &queue->last) = sequence;
    queue->count++;
}

/* A group's sequences tend to arrive together, so the search begins with the latest. */
static mr_client *find_client(const mr_queue *queue, uint64_t group)
{
    for (mr_sequence *sequence = queue->last; sequence && group; sequence = sequence->previous)
        if (sequence->group == group) return sequence->client;
    return NULL;
}

bool mr_queues_add(mr_queues *queues, mr_sequence *sequence)
{
    mr_client *client = find_client(&queues->waiting, sequence->group);
    if (!client) client = find_client(&queues->running, sequence->group);
    if (!client) client = mr_alloc(1, sizeof *client);
    if (!client) return false;
    sequence->client = client;
    sequence->arrival = queues->clock++;
    if (client->n_sequences++ == 0) {
        client->waits_since = sequence->arrival;
        queues->n_clients++;
    }
    move(sequence, &queues->waiting, NULL);
    return true;
}

void mr_queues_admit(mr_queues *queues, mr_sequence *sequence)
{
    move(sequence, &queues->running, NULL);
    sequence->slot = queues->free_slots[mr_queues_free_slots(queues)];
    mr_client *client = sequence->client;
    sequence->rank = client->n_running++;
    if (client->n_sequences > client->n_running) client->waits_since = queues->clock++;
}

static void give_up_slot(mr_queues *queues, mr_sequence *sequence)
{
    if (sequence->queue != &queues->running) return;
    queues->free_slots[mr_queues_free_slots(queues)] = sequence->slot;
    sequence->client->n_running--;
}

void mr_queues_preempt(mr_queues *queues, mr_sequence *sequence)
{
    give_up_slot(queues, sequence);
    move(sequence, &queues->waiting, queues->waiting.first);
}

void mr_queues_remove(mr_queues *queues, mr_sequence *sequence)
{
    give_up_slot(queues, sequence);
    unlink_sequence(sequence);
    if (sequence->client && --sequence->client->n_sequences == 0) {
        mr_free(sequence->client);
        queues->n_clients--;
    }
    sequence->client = NULL;
}

void mr_queues_park(mr_queues *queues, mr_sequence *sequence)
{
    mr_queues_remove(queues, sequence);
    move(sequence, &queues->parked, NULL);
}

/* An insertion sort, since few ranks change between two steps. */
void mr_queues_rank(mr_queues *queues)
{
    for (mr_sequence *sequence = queues->running.first; sequence; sequence = sequence->next)
        sequence->client->n_running = 0;
    for (mr_sequence *sequence = queues->running.first, *next; sequence; sequence = next) {
        next = sequence->next;
        sequence->rank = sequence->client->n_running++;
        mr_sequence *place = sequence;
        while (place->previous && place->previous->rank > sequence->rank) place = place->previous;
        if (place != sequence) move(sequence, &queues->running, place);
    }
}
