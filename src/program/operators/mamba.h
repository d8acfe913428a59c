/* Mamba-2. */
#pragma once

#include "program/operators/common.h"

typedef struct mr_mamba_op {
    mr_cache_layout cache;
} mr_mamba_op;

/* As mr_cost.gathered. */
size_t mr_mamba_gathered(const mr_mamba_op *op, const mr_step_shape *shape);
