#include "backend/cpu/values.h"

#include <math.h>

void mr_apply_norm(float *x, int32_t count, const mr_norm *norm)
{
    if (!norm->weight) return;
    double squares = 0; /* one long f32 sum would be less exact than the GPU's tree of them */
    for (int32_t i = 0; i < count; i++) squares += (double)x[i] * x[i];
    float factor = 1 / sqrtf((float)(squares / count) + norm->epsilon);
    for (int32_t i = 0; i < count; i++) x[i] = x[i] * factor * norm->weight[i];
}

float mr_apply_gate(mr_gate gate, float x)
{
    if (gate == MR_GATE_SILU) return x / (1 + expf(-x));
    const float root_of_2_over_pi = 0.7978845608f;
    return 0.5f * x * (1 + tanhf(root_of_2_over_pi * (x + 0.044715f * x * x * x)));
}

void mr_round_values(float *x, int32_t count, mr_float_type type)
{
    if (type == MR_F32) return;
    for (int32_t i = 0; i < count; i++) {
        uint16_t code;
        mr_narrow(&code, type, &x[i], 1);
        mr_widen(&x[i], &code, type, 1);
    }
}
