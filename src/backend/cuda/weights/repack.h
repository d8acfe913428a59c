/* Converts a weight's rows to the layout of weights.cuh, on their way to the device. Each takes a
 * transfer whose source is an mr_weight, and whose layout is its mr_matrix_format. */
#pragma once

#include "backend/cuda/runtime/upload.h"

mr_row_writer mr_repack_elements, mr_repack_scales;
mr_row_writer mr_repack_deferred; /* both, since a deferred weight makes them together */
