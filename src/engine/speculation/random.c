/* The random drafter. Its picks depend only on the sequence's length, so timings repeat. */
#include "base/memory.h"
#include "base/numbers.h"
#include "engine/speculation/drafter.h"

typedef struct random_drafter {
    mr_drafter base;
    int32_t count;
} random_drafter;

static int32_t propose(mr_drafter *base, int32_t *tokens, int32_t n_tokens, int32_t limit)
{
    int32_t count = MR_MIN(((random_drafter *)base)->count, limit);
    for (int32_t i = 0; i < count; i++)
        tokens[n_tokens + i] = tokens[mr_mix(mr_mix(n_tokens) + i) % n_tokens];
    return count;
}

mr_drafter *mr_random_drafter_create(int32_t count)
{
    random_drafter *drafter = mr_alloc(1, sizeof *drafter);
    if (drafter) *drafter = (random_drafter){{.propose = propose}, count};
    return (mr_drafter *)drafter;
}
