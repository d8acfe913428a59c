/* Kernel arguments that several folders share, and those of the memory kernels here. Both the host
 * and the kernels include this file. */
#pragma once

#ifndef __cplusplus
#include <stdalign.h>
#endif

/* A range of weights to prefetch into L2: warp w of the grid takes `size` bytes at base + w *
 * stride. */
typedef struct mr_prefetch_arguments {
    const unsigned char *base; /* NULL outside a model's step */
    unsigned stride, size;
} mr_prefetch_arguments;

/* A CUtensorMap: the description of a tensor, and of the box that one TMA copy moves. */
typedef struct mr_tensor_map {
    alignas(128) unsigned long long opaque[16];
} mr_tensor_map;

typedef struct mr_rmsnorm_arguments {
    const float *weight;
    float epsilon;
} mr_rmsnorm_arguments;

/* For copy_words, fill_random and read_all. */
typedef struct mr_memory_arguments {
    void *to;
    const void *from;
    unsigned long long count, seed;
    int type; /* an mr_float_type, or -1 for bytes */
    float scale;
} mr_memory_arguments;
