#include "backend/cpu/values.h"

void mr_apply_norm(float *x, int32_t count, const mr_rmsnorm *norm)
{
    if (!norm->weight) return;
    double squares = 0; /* one long f32 sum would be less exact than the GPU's tree of them */
    for (int32_t i = 0; i < count; i++) squares += (double)x[i] * x[i];
    float factor = 1 / sqrtf((float)(squares / count) + norm->epsilon);
    for (int32_t i = 0; i < count; i++) x[i] = x[i] * factor * norm->weight[i];
}

/* Unlike fminf() and fmaxf(), this keeps a NaN. */
static float clamp(float x, float least, float most)
{
    return x < least ? least : x > most ? most : x;
}

float mr_apply_glu(mr_glu glu, float x, float up)
{
    if (glu == MR_GLU_SILU) return x / (1 + expf(-x)) * up;
    if (glu == MR_GLU_CLAMPED) {
        float g = clamp(x, -INFINITY, 7);
        return g * mr_sigmoid(1.702f * g) * (clamp(up, -7, 7) + 1);
    }
    const float root_of_2_over_pi = 0.7978845608f;
    return 0.5f * x * (1 + tanhf(root_of_2_over_pi * (x + 0.044715f * x * x * x))) * up;
}

void mr_apply_cap(float *x, int32_t count, float cap)
{
    for (int32_t i = 0; cap != 0 && i < count; i++) x[i] = cap * tanhf(x[i] / cap);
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
