/* Times GEMMs of common shapes, in each weight format, from one token to a whole prompt. */
#include <stdio.h>

#include "cli/bench/sweep.h"

typedef struct shape {
    int32_t rows, columns;
} shape;

/* Qwen2.5-0.5B's up projection, and Llama-3.1-8B's output, gate with up, and down. */
static const shape shapes[] = {{4864, 896}, {4096, 4096}, {28672, 4096}, {4096, 14336}};
enum { SHAPES_ON_CPU = 2 };

static const int32_t token_counts[] = {1, 8, 16, 64, 2048};

static const struct {
    const char *name;
    mr_quantize quantize;
    mr_activations activations;
    const char *config;
} formats[] = {
    {"bf16", MR_QUANTIZE_NONE, MR_ACTIVATIONS_16BIT, NULL},
    {"fp8-w8a8", MR_QUANTIZE_FP8, MR_ACTIVATIONS_CHECKPOINT, NULL},
    {"fp8-w8a16", MR_QUANTIZE_FP8, MR_ACTIVATIONS_16BIT, NULL},
    {"int4", MR_QUANTIZE_INT4, MR_ACTIVATIONS_16BIT, NULL},
    {"nvfp4", MR_QUANTIZE_NVFP4, MR_ACTIVATIONS_16BIT, NULL},
    {"mxfp4", MR_QUANTIZE_NONE, MR_ACTIVATIONS_16BIT, "{\"quant_method\": \"mxfp4\"}"},
    {"nf4", MR_QUANTIZE_NF4, MR_ACTIVATIONS_16BIT, NULL},
};

/* The copies of one shape in one format. */
typedef struct gemm {
    mr_matrix *matrices[CLI_MOST_COPIES];
    mr_operator *linears[CLI_MOST_COPIES];
    int32_t n_copies;
    uint64_t bytes; /* of one */
    mr_operator_arguments arguments;
} gemm;

static mr_status prepare_copies(gemm *p, const cli_sweep *sweep, shape of, size_t format,
                                int32_t max_tokens, mr_error *err)
{
    p->n_copies = 1;
    for (int32_t copy = 0; copy < p->n_copies; copy++) {
        char module[48]; /* seeds the values */
        snprintf(module, sizeof module, "%s.%d", formats[format].name, copy);
        mr_matrix_options matrix = {.size = sizeof matrix,
                                    .module = module,
                                    .rows = of.rows,
                                    .columns = of.columns,
                                    .quantization_config = formats[format].config,
                                    .random = true,
                                    .quantize = formats[format].quantize};
        MR_TRY(mr_matrix_create(&p->matrices[copy], sweep->context, &matrix, err));
        mr_linear_options linear = {.size = sizeof linear,
                                    .parts = {p->matrices[copy]},
                                    .max_tokens = max_tokens,
                                    .activations = formats[format].activations};
        MR_TRY(mr_linear_prepare(&p->linears[copy], sweep->context, &linear, err));

        mr_matrix_info info = {.size = sizeof info};
        MR_TRY(mr_matrix_read_info(&info, p->matrices[copy], err));
        p->bytes = info.bytes;
        p->n_copies = cli_sweep_copies(sweep, info.bytes);
    }
    return MR_OK;
}

static mr_status multiply(void *user, int32_t copy, mr_error *err)
{
    const gemm *p = user;
    return mr_operator_run(p->linears[copy], &p->arguments, err);
}

static mr_status measure(cli_sweep *sweep, gemm *p, shape of, size_t format, mr_error *err)
{
    double us, tokens = p->arguments.n_tokens;
    MR_TRY(cli_sweep_time(&us, sweep, sweep->context, p->n_copies, multiply, p, err));
    return cli_sweep_add(sweep,
                         json_pack("{s:i, s:i, s:s, s:i, s:f, s:f, s:f}", "rows", of.rows,
                                   "columns", of.columns, "format", formats[format].name, "tokens",
                                   p->arguments.n_tokens, "us", us, "weight_gb_s",
                                   (double)p->bytes / us / 1e3, "tflop_s",
                                   2 * tokens * of.rows * of.columns / us / 1e6),
                         err);
}

/* All formats are prepared before any is timed, so that their kernels compile side by side. */
static mr_status run_formats(cli_sweep *sweep, gemm *gemms, shape of, void **input, void **output,
                             mr_error *err)
{
    size_t n_counts = MR_COUNT(token_counts);
    while (n_counts > 1 && token_counts[n_counts - 1] > sweep->max_tokens) n_counts--;
    int32_t most = token_counts[n_counts - 1];
    for (size_t f = 0; f < MR_COUNT(formats); f++)
        MR_TRY(prepare_copies(&gemms[f], sweep, of, f, most, err));
    MR_TRY(cli_sweep_random(input, sweep, sizeof(uint16_t) * most * of.columns, err));
    MR_TRY(mr_context_allocate(output, sweep->context, sizeof(uint16_t) * most * of.rows, err));

    for (size_t f = 0; f < MR_COUNT(formats); f++)
        for (size_t i = 0; i < n_counts; i++) {
            gemms[f].arguments = (mr_operator_arguments){.size = sizeof(mr_operator_arguments),
                                                         .n_tokens = token_counts[i],
                                                         .input = *input,
                                                         .output = *output};
            MR_TRY(measure(sweep, &gemms[f], of, f, err));
        }
    return MR_OK;
}

static mr_status run_shape(cli_sweep *sweep, shape of, mr_error *err)
{
    gemm *gemms = mr_alloc(MR_COUNT(formats), sizeof *gemms);
    if (!gemms) return mr_fail_memory(err);
    void *input = NULL, *output = NULL;
    mr_status status = run_formats(sweep, gemms, of, &input, &output, err);
    for (gemm *p = gemms; p < gemms + MR_COUNT(formats); p++)
        for (int32_t copy = 0; copy < p->n_copies; copy++) {
            mr_operator_free(p->linears[copy]);
            mr_matrix_free(p->matrices[copy]);
        }
    mr_context_release(sweep->context, input);
    mr_context_release(sweep->context, output);
    mr_free(gemms);
    return status;
}

mr_status cli_sweep_linear(cli_sweep *sweep, mr_error *err)
{
    size_t n_shapes = mr_context_is_gpu(sweep->context) ? MR_COUNT(shapes) : SHAPES_ON_CPU;
    for (size_t i = 0; i < n_shapes; i++) MR_TRY(run_shape(sweep, shapes[i], err));
    return MR_OK;
}
