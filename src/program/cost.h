/* The bytes of matrices that a program holds, and that its operators read. */
#pragma once

#include "program/op.h"

/* As the device lays them out. One that two operators share, such as a tied head, counts once. */
size_t mr_program_matrix_bytes(const mr_program *program, bool on_gpu);

/* What an operator reads of its matrices for so many tokens, not counting a device's padding. With
 * MoE it is what even routing is expected to reach, which for one token is exact. */
size_t mr_op_matrix_reads(const mr_op *op, int32_t n_tokens, bool on_gpu);
