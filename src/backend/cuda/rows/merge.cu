/* Residual add with RMSNorms (mr_merge_op), where each norm and the second branch are optional:
 *
 *     output = (output + norm(norm(input) + norm(second))) * scale
 *
 * Bound    Latency in decode. So the norms' weights are loaded before the PDL wait, and all three
 *          rows at once after it.
 * Block    One for each token, with the rows in registers.
 * Defines  COLUMNS, WARPS; INPUT_TYPE and INPUT_PITCH; SECOND_TYPE and SECOND_PITCH, which is 0 if
 *          there is no second branch; INPUT_NORM, SECOND_NORM and SUM_NORM, each 0 or 1; REPLACES
 *          to overwrite the output rather than add to it.
 * Check    The CPU back end's merge. */
#include "backend/cuda/rows/arguments.h"
#include "backend/cuda/runtime/common.cuh"

constexpr int VECS = divide_up(COLUMNS, 8 * 32 * WARPS);

/* A thread's share of a row, in vectors of 8 adjacent values. Columns past the end are zero. */
struct Fragment {
    float x[VECS][8] = {};

    static INLINE int column(int vec)
    {
        return 8 * (threadIdx.x + vec * 32 * WARPS);
    }

    template <class F> INLINE void each(F visit)
    {
#pragma unroll
        for (int i = 0; i < 8 * VECS; i++) visit(x[i / 8][i % 8], i / 8, i % 8);
    }

    template <Type T, int PITCH> INLINE void read(const void *array, size_t row)
    {
        if (COLUMNS % 8 || PITCH % 8)
            return each([&](float &value, int p, int i) {
                if (column(p) + i < COLUMNS) value = load<T>(array, row * PITCH + column(p) + i);
            });
#pragma unroll
        for (int p = 0; p < VECS; p++)
            if (column(p) < COLUMNS) load8<T>(x[p], array, row * PITCH + column(p));
    }

    INLINE void write(float *array, size_t row)
    {
        if (COLUMNS % 8)
            return each([&](float value, int p, int i) {
                if (column(p) + i < COLUMNS) array[row * COLUMNS + column(p) + i] = value;
            });
#pragma unroll
        for (int p = 0; p < VECS; p++)
            if (column(p) < COLUMNS) store8<F32>(array, row * COLUMNS + column(p), x[p]);
    }

    INLINE void add(const Fragment &other)
    {
        each([&](float &value, int p, int i) { value += other.x[p][i]; });
    }
};

/* An RMSNorm across the block, which does nothing unless PRESENT. */
template <bool PRESENT> struct Norm {
    Fragment weight;
    float epsilon;

    INLINE explicit Norm(const mr_rmsnorm_arguments &norm) : epsilon(norm.epsilon)
    {
        if (PRESENT) weight.read<F32, COLUMNS>(norm.weight, 0);
    }

    INLINE void apply(Fragment &row, float *scratch) const
    {
        if (!PRESENT) return;
        float squares = 0;
        row.each([&](float value, int, int) { squares = fmaf(value, value, squares); });
        squares = block_reduce<WARPS>(squares, Sum{}, scratch);
        float factor = rsqrtf(fmaf(squares, 1.0f / COLUMNS, epsilon));
        row.each([&](float &value, int p, int i) { value = value * factor * weight.x[p][i]; });
    }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS) merge(const mr_merge_arguments a)
{
    __shared__ float scratch[3][WARPS];
    const Norm<INPUT_NORM> input_norm(a.norms[0]);
    const Norm<SECOND_NORM> second_norm(a.norms[1]);
    const Norm<SUM_NORM> sum_norm(a.norms[2]);
    pdl_wait();

    Fragment sum, second, before;
    sum.read<INPUT_TYPE, INPUT_PITCH>(a.input, blockIdx.x);
    if (SECOND_PITCH) second.read<SECOND_TYPE, SECOND_PITCH>(a.second, blockIdx.x);
    if (!REPLACES) before.read<F32, COLUMNS>(a.output, blockIdx.x);

    input_norm.apply(sum, scratch[0]);
    if (SECOND_PITCH) {
        second_norm.apply(second, scratch[1]);
        sum.add(second);
    }
    sum_norm.apply(sum, scratch[2]);
    if (!REPLACES) sum.add(before);
    sum.each([&](float &value, int, int) { value *= a.scale; });
    sum.write(a.output, blockIdx.x);
}
