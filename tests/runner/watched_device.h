/* The CPU, made to act like a GPU towards the runner: it captures and replays graphs, its new
 * memory is full of NaN, and that memory can run out. It counts what it is asked to do. */
#pragma once

#include "backend/backend.h"

typedef struct watched_device {
    mr_backend table; /* first, so that device->backend leads here */
    const mr_backend *cpu;
    mr_device *device;
    mr_graph *graph; /* being made */

    /* Settings, where 0 leaves things alone. */
    size_t available;   /* what memory_use() reports */
    size_t region_room; /* bytes that a region can grow to */
    bool runs_fail;

    int n_prepared, n_runs, n_graphs, n_replays, n_copies;
    int32_t replayed_sequences;
    struct {
        const mr_prepared *op, *prefetched;
    } first_runs[16];    /* outside graphs */
    size_t copied_bytes; /* by the last copy_in() */
} watched_device;

void open_watched_device(watched_device *watched, bool has_graphs);
