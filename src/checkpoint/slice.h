/* Matrices that are stored as parts of something larger: halves of a fused matrix, and members of a
 * stack. They point into the whole wherever its layout is theirs, and are copied otherwise. */
#pragma once

#include "checkpoint/dialect.h"

/* Divides the rows into an upper and a lower half, or if `interleaved` into even and odd. */
mr_status mr_weight_split(mr_weight *first, mr_weight *second, const mr_weight *whole,
                          bool interleaved, const mr_load_context *context, mr_error *err);

/* How the matrices of a stack, and their grids of scales, are stored. */
typedef enum mr_stack_order {
    MR_STACK_OUTPUT_MAJOR, /* [outputs][inputs], as a weight is */
    MR_STACK_INPUT_MAJOR,  /* [inputs][outputs] */
    /* The same, and the even outputs are to become the upper half of the rows. */
    MR_STACK_INPUT_MAJOR_INTERLEAVED,
} mr_stack_order;

/* Reads `count` matrices whose tensors are stacked along a first dimension, in any dialect. These
 * are named like a module's, or like parameters: `module` itself, `module`_scales, ... */
mr_status mr_weight_load_stack(mr_weight *weights, int32_t count, const mr_load_context *context,
                               const char *module, int32_t rows, int32_t columns,
                               mr_stack_order order, mr_error *err);
