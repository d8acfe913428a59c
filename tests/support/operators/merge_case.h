/* Cases of the merge operator. */
#pragma once

#include "trial.h"

typedef struct merge_spec {
    const char *name;
    int32_t columns;
    bool second, input_norm, second_norm, sum_norm, replaces;
    bool narrow_branches; /* bf16; otherwise f32 */
    bool in_place;        /* the input is the output */
    int32_t padding;      /* after each row of a branch */
} merge_spec;

void prepare_merge(trial *t);
void check_merge(trial *t);
