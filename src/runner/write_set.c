#include "runner/write_set.h"

/* A power of two, so that the set stays at most half full. */
size_t mr_write_set_size(int32_t n_members)
{
    size_t size = 2;
    while (size < 2 * (size_t)n_members) size *= 2;
    return size;
}

void mr_write_set_clear(mr_write_set *set, int32_t n_members)
{
    set->size = mr_write_set_size(n_members);
    memset(set->entries, 0, set->size * sizeof *set->entries);
}

/* Open addressing. An entry holds its member plus one, so that zero means empty. */
bool mr_write_set_has(mr_write_set *set, uint64_t member, bool add)
{
    size_t at = mr_mix(member) & (set->size - 1);
    for (; set->entries[at]; at = (at + 1) & (set->size - 1))
        if (set->entries[at] == member + 1) return true;
    if (add) set->entries[at] = member + 1;
    return false;
}

int64_t mr_step_find_conflict(const mr_step *step, int32_t n_tokens, int32_t group,
                              int32_t block_size, mr_write_set *set)
{
    mr_batch batch = mr_step_batch(step, step);
    mr_write_set_clear(set, n_tokens);
    for (int32_t t = 0; t < n_tokens; t++) {
        int32_t position = batch.positions[t];
        int64_t page = mr_batch_page(&batch, group, batch.sequences[t], position / block_size);
        int64_t slot = page * block_size + position % block_size;
        if (mr_write_set_has(set, slot, true)) return slot;
    }
    return -1;
}
