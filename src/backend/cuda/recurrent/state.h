/* What the host code of all operators with a recurrent state shares; see state.cuh. */
#pragma once

#include "backend/cuda/recurrent/arguments.h"
#include "backend/cuda/runtime/compiler.h"
#include "backend/cuda/runtime/memory.h"

/* The first member of each such operator. */
typedef struct mr_gpu_recurrence {
    mr_prepared base;
    mr_recurrence shape;
    mr_delta_arguments constants; /* it owns their arrays */
} mr_gpu_recurrence;

void mr_release_recurrence(mr_gpu *gpu, mr_prepared *prepared);

mr_buffer mr_state_defines(const mr_op *op, mr_recurrence shape);

/* The constants, with the step's operands and runs. */
mr_delta_arguments mr_step_arguments(const mr_gpu_recurrence *self, const mr_operands *operands,
                                     const mr_batch *batch);
