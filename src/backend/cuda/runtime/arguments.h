/* The arguments of this folder's kernels. Both the host and the kernels include this. */
#pragma once

typedef struct mr_rmsnorm_arguments {
    const float *weight;
    float epsilon;
} mr_rmsnorm_arguments;

typedef struct mr_memory_arguments {
    void *to;
    const void *from;
    unsigned long long count, seed;
    int type; /* an mr_float_type, or -1 for bytes */
    float scale;
} mr_memory_arguments;
