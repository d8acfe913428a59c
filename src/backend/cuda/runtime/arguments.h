/* The arguments of this folder's kernels. Both the host and the kernels include this. */
#pragma once

#ifndef __cplusplus
#include <stdalign.h>
#endif

/* Weights to bring into L2: `size` bytes for each warp, `stride` apart. */
typedef struct mr_prefetch_arguments {
    const unsigned char *base; /* NULL outside a model's step */
    unsigned stride, size;
} mr_prefetch_arguments;

/* A CUtensorMap. */
typedef struct mr_tensor_map {
    alignas(128) unsigned long long opaque[16];
} mr_tensor_map;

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
