/* The device memory behind the KV cache and the recurrent states. Each pool reserves addresses for
 * its share of one budget and maps memory on demand, so pointers in CUDA graphs stay valid. */
#pragma once

#include "backend/backend.h"

typedef struct mr_cache_memory {
    mr_region region;
    size_t page_bytes;
    int32_t n_usable, n_allowed; /* pages, the spare one included */
    int32_t growth;              /* pages to map at a time */
} mr_cache_memory;

/* The smallest budget that holds a token. */
size_t mr_cache_least_budget(const mr_program *program);

/* Shares out a budget of at least that, and maps each pool's spare page. `pools` start zeroed,
 * and are released even after a failure. */
mr_status mr_cache_reserve(mr_cache_memory pools[MR_MAX_POOLS], mr_device *device,
                           const mr_program *program, const mr_limits *limits, size_t budget,
                           mr_error *err);
void mr_cache_release(mr_cache_memory pools[MR_MAX_POOLS], mr_device *device);

/* Makes `wanted` pages usable, or as many as the pool's share and the device allow. */
void mr_cache_grow(mr_cache_memory *pool, mr_device *device, int32_t wanted);
