/* LFM2's gated short convolution. */
#pragma once

#include "program/operators/common.h"

typedef struct mr_short_convolution_op {
    mr_cache_layout cache;
} mr_short_convolution_op;

/* As mr_cost.gathered. */
size_t mr_short_convolution_gathered(const mr_short_convolution_op *op, const mr_step_shape *shape);
