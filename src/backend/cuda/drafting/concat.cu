/* Joins f32 rows, each after an optional RMSNorm (mr_concat_op).
 *
 * Bound    Latency in decode. So a norm's weight is loaded before the PDL wait, and the whole
 *          row at once after it.
 * Block    (token, part), with the row in registers.
 * Defines  Those of row.cuh; OUTPUT_TYPE.
 * Check    The CPU back end's concat. */
#include "backend/cuda/drafting/arguments.h"
#include "backend/cuda/drafting/row.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS) concat(const mr_concat_arguments a)
{
    __shared__ float scratch[WARPS];
    const mr_concat_part part = a.parts[blockIdx.y];
    size_t token = blockIdx.x;
    Row weight, row;
    if (part.norm.weight) weight.read<F32>(part.norm.weight, part.width);
    pdl_wait();

    row.read<F32>(part.input + token * part.pitch, part.width);
    if (part.norm.weight) {
        float squares = 0;
        row.each([&](float value, int, int) { squares = fmaf(value, value, squares); });
        squares = block_reduce<WARPS>(squares, Sum{}, scratch);
        float factor = rsqrtf(squares / part.width + part.norm.epsilon);
        row.each([&](float &value, int p, int i) { value = value * factor * weight.x[p][i]; });
    }
    size_t start = token * a.output_pitch + part.column;
    row.write<OUTPUT_TYPE>(static_cast<u8 *>(a.output) + start * SIZE<OUTPUT_TYPE>, part.width);
}
