/* A matrix made of another's rows, in another order. */
#pragma once

#include "checkpoint/dialect.h"

/* Copies ranges of rows, one after another, to the context's arena, without loss: scale groups that
 * a range runs through become smaller. `whole` is neither random nor deferred, and may then be
 * freed. */
mr_status mr_weight_gather(mr_weight *out, const mr_weight *whole, const mr_interval *ranges,
                           int32_t n_ranges, const mr_load_context *context, mr_error *err);
