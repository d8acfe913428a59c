/* The arguments of this folder's kernels. Both the host and the kernels include this. */
#pragma once

#define MR_COLLECTIVE_WARPS 8
#define MR_GATHER_BLOCK 1024 /* vectors that a block copies */
#define MR_GATHER_MAX_RANKS 64

/* Sizes count vectors, of the kernel's VECTOR_BYTES. */
typedef struct mr_gather_arguments {
    const void *parts;
    void *output;
    unsigned long long part_stride; /* from one rank's rows to the next rank's */
    int starts[MR_GATHER_MAX_RANKS + 1];
} mr_gather_arguments;

typedef struct mr_sum_ranks_arguments {
    const float *terms; /* [RANKS][count] */
    float *sum;
    unsigned count;
} mr_sum_ranks_arguments;
