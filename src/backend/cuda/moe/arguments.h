/* The arguments of this folder's kernels. Both the host and the kernels include this. */
#pragma once

#include "backend/cuda/gemm/arguments.h"

typedef struct mr_active_expert {
    int expert;
    float weight;
} mr_active_expert;

typedef struct mr_routing_arguments {
    const float *logits, *factors; /* the factors may be NULL */
    int logit_pitch;
} mr_routing_arguments;

/* Uses `first` to `first + count - 1` of the lists, all of one expert. */
typedef struct mr_expert_tile {
    int expert, first, count;
} mr_expert_tile;

typedef struct mr_moe_arguments {
    mr_gemm_arguments gemm;
    mr_routing_arguments routing;
    unsigned *counters;
    /* What moe_group leaves for the kernels after it. */
    int *assignments; /* [experts][tokens] */
    float *weights;
    mr_expert_tile *tiles;
    int *n_tiles;
} mr_moe_arguments;
