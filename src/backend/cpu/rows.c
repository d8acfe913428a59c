/* The rows operator: RMSNorm or a GLU, and perhaps activation quantisation. */
#include "backend/cpu/cpu.h"
#include "backend/cpu/quantize.h"
#include "backend/cpu/values.h"

typedef struct rows_job {
    mr_cpu *cpu;
    const mr_op *op;
    const mr_operands *operands;
} rows_job;

static size_t count_scales(const mr_input_format *format, int32_t width)
{
    return MR_DIVIDE_UP(width, mr_input_group_size(format, width));
}

static size_t code_bytes(const mr_input_format *format, int32_t width)
{
    return format->scheme == MR_INPUT_NVFP4 ? width / 2 : width;
}

static void write_quantized_row(const mr_operands *operands, size_t token, const float *x,
                                float *scales, int32_t width, const mr_input_format *format)
{
    uint8_t *codes = (uint8_t *)operands->dst + token * code_bytes(format, width);
    mr_quantize_input(codes, scales, x, width, format);
    size_t n_scales = count_scales(format, width);
    if (format->scheme == MR_INPUT_NVFP4) {
        uint8_t *tiles = operands->dst_scales;
        for (size_t b = 0; b < n_scales; b++)
            tiles[mr_tiled_scale_offset(token, b, n_scales)] =
                mr_to_e4m3(scales[b] / format->scale);
    } else if (format->scheme != MR_INPUT_E4M3_STATIC) {
        memcpy((float *)operands->dst_scales + token * n_scales, scales, n_scales * sizeof *scales);
    }
}

void mr_cpu_read_quantized_row(float *x, const mr_operands *operands, size_t token, int32_t width,
                               const mr_input_format *format)
{
    const uint8_t *codes = (const uint8_t *)operands->src[0] + token * code_bytes(format, width);
    size_t n_scales = count_scales(format, width), size = mr_input_group_size(format, width);
    for (int32_t c = 0; c < width; c++) {
        if (format->scheme == MR_INPUT_NVFP4) {
            const uint8_t *tiles = operands->src_scales;
            float scale = mr_from_e4m3(tiles[mr_tiled_scale_offset(token, c / size, n_scales)]);
            x[c] = mr_from_e2m1(codes[c / 2] >> c % 2 * 4 & 15) * (scale * format->scale);
        } else if (format->scheme == MR_INPUT_E4M3_STATIC) {
            x[c] = mr_from_e4m3(codes[c]) * format->scale;
        } else {
            const float *scales = operands->src_scales;
            x[c] = mr_from_e4m3(codes[c]) * scales[token * n_scales + c / size];
        }
    }
}

static void compute_row(void *context, size_t token, int worker)
{
    const rows_job *job = context;
    const mr_op *op = job->op;
    int32_t width = op->dst.width;
    float *x = mr_cpu_worker_scratch(job->cpu, worker), *other = x + width;
    mr_read_values(x, job->operands->src[0], &op->src[0], token, 0, width);
    mr_apply_norm(x, width, &op->rows.norm);
    if (op->rows.gated) {
        mr_read_values(other, job->operands->src[1], &op->src[0], token, 0, width);
        for (int32_t c = 0; c < width; c++) x[c] = mr_apply_glu(op->rows.glu, x[c], other[c]);
    }
    mr_round_values(x, width, op->activation_type);
    if (op->rows.quantizer.scheme == MR_INPUT_16BIT)
        mr_write_values(job->operands->dst, &op->dst, token, 0, x, width);
    else
        write_quantized_row(job->operands, token, x, other, width, &op->rows.quantizer);
}

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    (void)limits;
    return (mr_cpu_scratch_size){.per_worker = 2 * (size_t)op->dst.width};
}

static void run_rows(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                     const mr_batch *batch)
{
    if (op->rows.quantizer.scheme == MR_INPUT_NVFP4)
        memset(operands->dst_scales, 0,
               mr_tiled_scale_bytes(batch->n_tokens, op->dst.width / MR_NVFP4_BLOCK));
    mr_pool_run(cpu->pool, batch->n_tokens, compute_row, &(rows_job){cpu, op, operands});
}

const mr_cpu_operator mr_cpu_rows_operator = {scratch_size, run_rows};
