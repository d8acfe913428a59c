/* Finds two writes of a step to one place in the cache. */
#pragma once

#include "runner/step.h"

/* A hash set of numbers that are not negative. */
typedef struct mr_write_set {
    uint64_t *entries; /* [mr_write_set_size()] */
    size_t size;
} mr_write_set;

size_t mr_write_set_size(int32_t n_members);
void mr_write_set_clear(mr_write_set *set, int32_t n_members);
/* Says whether the set has the member already, and adds it if asked. */
bool mr_write_set_has(mr_write_set *set, uint64_t member, bool add);

/* A cache slot, page * block_size + row, that two of a packed step's first `n_tokens` tokens would
 * write; or -1. They would race, and quietly spoil both their sequences. */
int64_t mr_step_find_conflict(const mr_step *step, int32_t n_tokens, int32_t group,
                              int32_t block_size, mr_write_set *set);
