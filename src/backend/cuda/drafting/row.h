/* The host side of row.cuh. */
#pragma once

#include "backend/cuda/runtime/compiler.h"

/* Appends the defines of row.cuh, and returns the warps of a block. `sizes` is the bitwise OR of
 * every width and pitch. */
static inline int mr_row_define(mr_buffer *defines, int32_t columns, int32_t sizes)
{
    int vector = sizes % 4 ? 1 : 4;
    /* Up to 16 warps, which is the most that leaves each thread 128 registers. */
    int warps = MR_MIN(MR_DIVIDE_UP(columns, 32 * vector), 16);
    mr_buffer_printf(defines, "COLUMNS=%d WARPS=%d VECTOR=%d ", columns, warps, vector);
    return warps;
}
