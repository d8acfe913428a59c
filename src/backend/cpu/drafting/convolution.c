/* The dynamic convolution of DFlash 2. See mr_convolution_op. */
#include "backend/cpu/cpu.h"
#include "backend/cpu/values.h"

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    (void)limits;
    return (mr_cpu_scratch_size){.shared = 2 * (size_t)op->dst.width};
}

static void run_convolution(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                            const mr_batch *batch)
{
    const mr_convolution_op *convolution = &op->convolution;
    size_t width = op->dst.width, group_size = convolution->group_size;
    float *sum = cpu->scratch, *x = sum + width;
    for (int32_t t = 0; t < batch->n_tokens; t++) {
        memset(sum, 0, width * sizeof *sum);
        if (convolution->epilogue == MR_EPILOGUE_ADD)
            mr_read_values(sum, operands->dst, &op->dst, t, 0, width);

        const float *base = convolution->base, *dynamic = operands->src[1];
        dynamic += (size_t)t * op->src[1].width + convolution->dynamic_column;
        int32_t n_before = t - batch->first_token[batch->sequences[t]];
        for (int32_t j = 0; j < convolution->taps && j <= n_before; j++) {
            mr_read_values(x, operands->src[0], &op->src[0], t - j, 0, width);
            for (size_t c = 0; c < width; c++) sum[c] += (base[c] + dynamic[c / group_size]) * x[c];
            base += width, dynamic += width / group_size;
        }
        mr_write_values(operands->dst, &op->dst, t, 0, sum, width);
    }
}

const mr_cpu_operator mr_cpu_convolution_operator = {scratch_size, run_convolution};
