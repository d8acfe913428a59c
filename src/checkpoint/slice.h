/* Matrices that are stored as parts of something larger: halves of a fused matrix, and members of a
 * stack. They point into the whole wherever its layout is theirs, and are copied otherwise. */
#pragma once

#include "checkpoint/dialect.h"

/* Divides the rows into an upper and a lower half, or if `interleaved` into even and odd. */
mr_status mr_weight_split(mr_weight *first, mr_weight *second, const mr_weight *whole,
                          bool interleaved, const mr_load_context *context, mr_error *err);

/* Makes rows of columns `first`, `first + step` and so on of a 16- or 32-bit weight. */
mr_status mr_weight_transpose(mr_weight *out, const mr_weight *whole, int32_t first, int32_t step,
                              const mr_load_context *context, mr_error *err);

/* Reads `count` matrices whose tensors are stacked along a first dimension, in any dialect. These
 * are named like a module's, or like parameters: `module` itself, `module`_scales, ... */
mr_status mr_weight_load_stack(mr_weight *weights, int32_t count, const mr_load_context *context,
                               const char *module, int32_t rows, int32_t columns, mr_error *err);
