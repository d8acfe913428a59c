/* From the options of speculation to a program's drafter. */
#pragma once

#include "model/drafters/drafter.h"

typedef struct mr_speculation {
    mr_drafter drafter;    /* its kind is NULL for n-gram lookup, and without speculation */
    const mr_model *owner; /* whose checkpoint holds the drafter: the target, or the draft */
    mr_features features;
    int32_t max_drafts; /* 0 without speculation */
} mr_speculation;

/* Chooses the drafter, and refuses one that does not match the target. `tensors` are the target's,
 * or NULL for random weights. The result points into `arena` and the models. */
mr_status mr_choose_speculation(mr_speculation *out, const mr_model *target,
                                const mr_tensor_table *tensors, const mr_program_options *options,
                                mr_arena *arena, mr_error *err);
