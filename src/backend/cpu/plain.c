/* The inner loops as plain loops: the definition, against which the vector forms are tested. */
#include <math.h>

#include "backend/cpu/kernels.h"
#include "backend/cpu/values.h"

static float dot(const char *w, mr_float_type type, const float *x, int32_t count)
{
    float sum = 0;
    for (int32_t c = 0; c < count; c++) sum += mr_float_at(w, type, c) * x[c];
    return sum;
}

static void multiply(const mr_cpu_gemm *p)
{
    size_t width = p->n_columns, row_bytes = width * mr_float_size(p->type);
    for (int32_t t = 0; t < p->n_tokens; t++)
        for (int32_t r = 0; r < p->n_rows; r++)
            p->y[t * p->y_stride + r] =
                dot((const char *)p->w + r * row_bytes, p->type, p->x + t * width, p->n_columns);
}

static void read_stored_rows(float *values, const mr_weight *weight, int32_t first_row,
                             int32_t n_rows)
{
    mr_weight stored = *weight;
    stored.permutation = NULL;
    for (int32_t r = 0; r < n_rows; r++, values += weight->columns)
        mr_weight_read_row(values, &stored, first_row + r);
}

static bool gemv(float *y, const mr_weight *weight, int32_t first_row, int32_t n_rows,
                 const float *x)
{
    (void)y, (void)weight, (void)first_row, (void)n_rows, (void)x;
    return false;
}

static float exponentiate(float *largest, float *values, int32_t count)
{
    for (int32_t i = 0; i < count; i++) *largest = MR_MAX(values[i], *largest);
    float sum = 0;
    for (int32_t i = 0; i < count; i++) {
        values[i] = expf(values[i] - *largest);
        sum += values[i];
    }
    return sum;
}

static void blend(float *sum, float keep, const float *probabilities, const float *rows,
                  int32_t n_rows, int32_t n_columns)
{
    for (int32_t c = 0; c < n_columns; c++) {
        sum[c] *= keep;
        for (int32_t r = 0; r < n_rows; r++) sum[c] += probabilities[r] * rows[r * n_columns + c];
    }
}

static void swiglu(float *gates, const float *ups, int32_t count)
{
    for (int32_t i = 0; i < count; i++) gates[i] = mr_apply_glu(MR_GLU_SILU, gates[i], ups[i]);
}

const mr_cpu_kernels *mr_cpu_plain_kernels(void)
{
    static const mr_cpu_kernels KERNELS = {"plain", multiply, read_stored_rows, gemv, exponentiate,
                                           blend,   swiglu};
    return &KERNELS;
}
