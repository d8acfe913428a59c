/* Multiplies two tokens by an FP8 weight, given as the raw tensors of a checkpoint.
 *
 *     example_linear [DEVICE] */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <millrace_ops.h>

enum { ROWS = 4, COLUMNS = 64, TOKENS = 2 };

static void check(mr_status status, const mr_error *err)
{
    if (status == MR_OK) return;
    fprintf(stderr, "%s\n", err->message);
    exit(1);
}

/* Every element is 1, and the rows' scales are 1, 2, 3 and 4. */
static mr_status make_matrix(mr_matrix **out, mr_context *context, mr_error *err)
{
    uint8_t codes[ROWS][COLUMNS];
    memset(codes, 0x38, sizeof codes);
    const float scales[ROWS] = {1, 2, 3, 4};
    const mr_raw_tensor tensors[] = {
        {"proj.weight", "F8_E4M3", 2, {ROWS, COLUMNS}, sizeof codes, .data = codes},
        {"proj.weight_scale", "F32", 2, {ROWS, 1}, sizeof scales, .data = scales},
    };
    mr_matrix_options options = {.size = sizeof options,
                                 .module = "proj",
                                 .rows = ROWS,
                                 .columns = COLUMNS,
                                 .quantization_config = "{\"quant_method\": \"fbgemm_fp8\"}",
                                 .tensors = tensors,
                                 .n_tensors = 2};
    return mr_matrix_create(out, context, &options, err);
}

int main(int argc, char **argv)
{
    mr_error err;
    mr_context *context;
    mr_context_options device = {.size = sizeof device, .device = argc > 1 ? argv[1] : NULL};
    check(mr_context_create(&context, &device, &err), &err);

    mr_matrix *matrix;
    mr_operator *linear;
    check(make_matrix(&matrix, context, &err), &err);
    mr_linear_options options = {.size = sizeof options,
                                 .parts = {matrix},
                                 .max_tokens = TOKENS,
                                 .f32_input = true,
                                 .f32_output = true};
    check(mr_linear_prepare(&linear, context, &options, &err), &err);

    float x[TOKENS][COLUMNS], y[TOKENS][ROWS];
    for (int i = 0; i < COLUMNS; i++) x[0][i] = 1, x[1][i] = -0.5f;
    void *input, *output;
    check(mr_context_allocate(&input, context, sizeof x, &err), &err);
    check(mr_context_allocate(&output, context, sizeof y, &err), &err);
    check(mr_context_copy_in(context, input, x, sizeof x, &err), &err);
    mr_operator_arguments arguments = {
        .size = sizeof arguments, .n_tokens = TOKENS, .input = input, .output = output};
    check(mr_operator_run(linear, &arguments, &err), &err);
    check(mr_context_copy_out(context, y, output, sizeof y, &err), &err);
    for (int t = 0; t < TOKENS; t++) printf("%g %g %g %g\n", y[t][0], y[t][1], y[t][2], y[t][3]);

    mr_context_release(context, input);
    mr_context_release(context, output);
    mr_operator_free(linear);
    mr_matrix_free(matrix);
    mr_context_free(context);
    return 0;
}
