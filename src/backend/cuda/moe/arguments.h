/* The arguments of this folder's kernels. Both the host and the kernels include this. */
#pragma once

#include "backend/cuda/gemm/arguments.h"

/* Each expert's count has a 32-byte sector to itself, so that atomics on two do not queue. */
#define MR_COUNT_STRIDE 8

/* One of the experts that a token is routed to, and its weight. */
typedef struct mr_active_expert {
    int expert; /* counted from the first that this rank holds, or -1 if it is absent */
    float weight;
} mr_active_expert;

typedef struct mr_routing_arguments {
    const float *logits, *factors; /* the router's output; a scale for each expert, or NULL */
    int logit_pitch;
    int first_held; /* mr_moe_op's n_before; not a define, so that ranks share their kernels */
    /* Written by moe_route.cu for the kernels after it. An assignment is a token paired with one of
     * its active experts, and is numbered token * N_ACTIVE + k. */
    unsigned *counters;       /* the length of each held expert's list; zero between operators */
    int *assignments;         /* [experts][tokens]: each expert's list of assignments */
    float *weights;           /* [assignments]; 0 for an absent expert */
    const float *choice_bias; /* as in mr_moe_op */
} mr_routing_arguments;

typedef struct mr_route_arguments {
    mr_rows_arguments rows;
    mr_routing_arguments routing;
} mr_route_arguments;

typedef struct mr_moe_arguments {
    mr_gemm_arguments gemm;
    mr_routing_arguments routing;
} mr_moe_arguments;

typedef struct mr_moe_tma_arguments {
    mr_tensor_map weights;
    mr_moe_arguments moe;
} mr_moe_tma_arguments;
