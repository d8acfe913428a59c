/* Rearranges the scales and zero points of integer weights into row-major grids, with one entry for
 * each scale group. Handles act-order (g_idx), where the inputs of a group are not contiguous. */
#pragma once

#include "checkpoint/dialects/module.h"

/* An array with a value for each row and group, at [row * row_step + group * group_step]. */
typedef struct mr_group_array {
    mr_span bytes;
    size_t row_step, group_step;
} mr_group_array;

/* Permutes the weight's columns so that each group's are contiguous, by the g_idx tensor `suffix`,
 * if there is one. On entry the weight has the group size that its scales were stored for. If
 * groups are uneven, it leaves with a smaller one, and `*groups` maps each new group to its stored
 * group. Otherwise `*groups` is NULL. */
mr_status mr_sort_groups(const int32_t **groups, mr_module *module, const char *suffix);

/* Gives `array`, whose values have `size` bytes, as a row-major grid. Copies only if it must. */
mr_status mr_gather_grid(mr_span *grid, const mr_module *module, mr_group_array array, size_t size,
                         const int32_t *groups);

/* How zero points are packed in 32-bit words, each of which holds consecutive rows of a group. */
typedef struct mr_packed_zeros {
    mr_group_array words; /* by row of words */
    bool interleaved;     /* in AWQ's order */
    uint32_t added;       /* to each word, with carries from field to field */
} mr_packed_zeros;

/* Sets the weight's zero points. */
mr_status mr_unpack_zeros(mr_module *module, mr_packed_zeros zeros, const int32_t *groups);
