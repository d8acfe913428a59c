/* The arguments of this folder's kernels. Both the host and the kernels include this. */
#pragma once

#include "backend/cuda/gemm/arguments.h"

/* One of the experts that a token is routed to, and the weight of its output. */
typedef struct mr_active_expert {
    int expert;
    float weight;
} mr_active_expert;

typedef struct mr_routing_arguments {
    const float *logits, *factors; /* the router's output; a scale for each expert, or NULL */
    int logit_pitch;
} mr_routing_arguments;

/* A tile of the grouped GEMM: `count` entries of `assignments` from `first`, all for `expert`. */
typedef struct mr_expert_tile {
    int expert, first, count;
} mr_expert_tile;

typedef struct mr_moe_arguments {
    mr_gemm_arguments gemm;
    mr_routing_arguments routing;
    unsigned *counters;
    /* Written by moe_group.cu for the kernels after it. An assignment is a token paired with one of
     * its active experts, and is numbered token * N_ACTIVE + k. */
    int *assignments; /* [experts][tokens]: each expert's list of assignments */
    float *weights;
    mr_expert_tile *tiles;
    int *n_tiles;
} mr_moe_arguments;
