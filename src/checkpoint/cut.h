/* A rank's share of a matrix, for tensor parallelism. */
#pragma once

#include "checkpoint/dialect.h"

/* Makes a weight of some rows and columns of another, without loss: where the cut runs through
 * scale groups, they become smaller and repeat their scales. Arrays that are still in a file stay
 * there, so that only this share of them is ever read. The others are copied to the context's
 * arena, and `whole` may then be freed, unless it is random.
 *
 * The columns of a weight with a permutation cannot be cut. */
mr_status mr_weight_cut(mr_weight *out, const mr_weight *whole, mr_interval rows,
                        mr_interval columns, const mr_load_context *context, mr_error *err);
