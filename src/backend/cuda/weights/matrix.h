/* Weight matrices on the device, laid out as weights.cuh describes. */
#pragma once

#include "backend/cuda/runtime/gpu.h"
#include "backend/cuda/weights/arguments.h"
#include "backend/cuda/weights/format.h"

/* One or more weights with the same storage, such as q, k and v, stacked by rows. Operators that
 * use the same weights share the matrix, which is reference-counted. */
typedef struct mr_gpu_matrix {
    struct mr_gpu_matrix *next;
    int32_t n_parts, n_users;
    size_t n_rows; /* of all experts together; format.rows is of one expert */
    bool filled;   /* mr_matrices_fill() has generated any random parts */
    mr_matrix_format format;
    mr_matrix_arguments arrays;
    const int32_t *permutation;
    const mr_weight *parts[];
} mr_gpu_matrix;

/* Whether two weights can be stacked into one matrix. */
bool mr_weights_agree(const mr_weight *a, const mr_weight *b, mr_float_type activation_type);

/* Returns the matrix of `parts`, and starts its upload unless the device already has it. The parts
 * make up `n_experts` equal matrices, stored one after another. */
mr_status mr_matrix_acquire(mr_gpu_matrix **out, mr_gpu *gpu, const mr_weight *const *parts,
                            int32_t n_parts, int32_t n_experts, mr_float_type activation_type,
                            mr_error *err);
void mr_matrix_release(mr_gpu *gpu, mr_gpu_matrix *matrix);

/* Generates the random weights of the matrices acquired since the last call. */
mr_status mr_matrices_fill(mr_gpu *gpu, mr_error *err);
