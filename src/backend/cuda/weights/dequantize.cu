/* Dequantises rows of a matrix in f32, and rounds them at most once. With EMBED this is the
 * embedding lookup. Otherwise it converts a range of rows to 16 bits for cuBLASLt.
 *
 * Layout   With EMBED the output is f32, a row for each token, with any permutation of the columns
 *          undone. Otherwise it is in the activation type, in the stored order.
 * Bound    Memory.
 * Block    One for each row. A thread takes 8 columns at a time.
 * Defines  Those of weights.cuh; EMBED; OUTPUT_PITCH; N_IDS, the rows of the whole table if the
 *          matrix is one rank's part of it, and otherwise 0.
 * Check    The CPU back end's embedding and linear. */
#include "backend/cuda/weights/weights.cuh"

extern "C" __global__ void __launch_bounds__(256) dequantize(const mr_dequantize_arguments a)
{
    pdl_wait();
    int row = EMBED ? a.tokens[blockIdx.x] : a.first_row + blockIdx.x;
    if (row < 0) row = a.slots[-1 - row];
    if (EMBED) row = N_IDS ? min(row, N_IDS - 1) - a.first_row : min(row, ROWS - 1);
    if (N_IDS && u32(row) >= ROWS) {
        for (int column = threadIdx.x; column < COLUMNS; column += 256)
            store<F32>(a.output, size_t(blockIdx.x) * OUTPUT_PITCH + column, 0);
        return;
    }
    float factor = row_factor(a.matrix, row) * a.scale;
    size_t start = size_t(blockIdx.x) * OUTPUT_PITCH;

#pragma unroll 4
    for (int column = threadIdx.x * 8; column < (EMBED ? COLUMNS : OUTPUT_PITCH);
         column += 256 * 8) {
        float w[8];
        read_weights(w, a.matrix, row, column);
#pragma unroll
        for (float &value : w) value *= factor;
        if (!EMBED || (COLUMNS % 8 == 0 && OUTPUT_PITCH % 4 == 0 && !a.permutation)) {
            store8<EMBED ? F32 : ACTIVATION>(a.output, start + column, w);
            continue;
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (column + i < COLUMNS)
                store<F32>(a.output,
                           start + (a.permutation ? a.permutation[column + i] : column + i), w[i]);
    }
}
