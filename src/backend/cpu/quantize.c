#include "backend/cpu/quantize.h"

#include <math.h>

#define INT8_LARGEST 127.0f

int32_t mr_input_group_size(const mr_input_format *format, int32_t count)
{
    if (format->scheme == MR_INPUT_E4M3_GROUP) return 128;
    return format->scheme == MR_INPUT_NVFP4 ? MR_NVFP4_BLOCK : count;
}

static float round_up_to_power_of_two(float scale)
{
    int exponent;
    return frexpf(scale, &exponent) > 0.5f ? ldexpf(1, exponent) : scale;
}

static float group_scale(const float *x, int32_t count, const mr_input_format *format)
{
    float largest = 0, scale = 0;
    for (int32_t i = 0; i < count; i++) largest = MR_MAX(fabsf(x[i]), largest);
    switch (format->scheme) {
    case MR_INPUT_16BIT: return 1;
    case MR_INPUT_E4M3_STATIC:
    case MR_INPUT_INT8_STATIC: return format->scale;
    case MR_INPUT_NVFP4:
        return mr_from_e4m3(mr_to_e4m3(largest / MR_E2M1_MAX / format->scale)) * format->scale;
    case MR_INPUT_E4M3_TOKEN:
        if (format->bound > 0) largest = fminf(largest, format->bound);
        scale = fmaxf(largest / MR_E4M3_MAX, 1 / (MR_E4M3_MAX * 512));
        break;
    case MR_INPUT_E4M3_GROUP: scale = fmaxf(largest, 1e-4f) / MR_E4M3_MAX; break;
    case MR_INPUT_INT8_TOKEN: scale = largest / INT8_LARGEST; break;
    }
    return format->power_of_two ? round_up_to_power_of_two(scale) : scale;
}

static bool is_int8(const mr_input_format *format)
{
    return format->scheme == MR_INPUT_INT8_STATIC || format->scheme == MR_INPUT_INT8_TOKEN;
}

static float zero_point(const mr_input_format *format)
{
    return format->scheme == MR_INPUT_INT8_STATIC ? (float)format->zero : 0;
}

static uint8_t encode(float x, float scale, const mr_input_format *format)
{
    float q = scale == 0 ? 0 : x / scale;
    if (!is_int8(format)) return format->scheme == MR_INPUT_NVFP4 ? mr_to_e2m1(q) : mr_to_e4m3(q);
    return (int8_t)fminf(fmaxf(rintf(q) + zero_point(format), -INT8_LARGEST - 1), INT8_LARGEST);
}

static float decode(uint8_t code, const mr_input_format *format)
{
    if (is_int8(format)) return (float)(int8_t)code - zero_point(format);
    return format->scheme == MR_INPUT_NVFP4 ? mr_from_e2m1(code) : mr_from_e4m3(code);
}

void mr_quantize_input(uint8_t *codes, float *scales, const float *x, int32_t count,
                       const mr_input_format *format)
{
    int32_t size = mr_input_group_size(format, count);
    for (int32_t i = 0; i < count; i++) {
        if (i % size == 0) scales[i / size] = group_scale(x + i, MR_MIN(size, count - i), format);
        uint8_t code = encode(x[i], scales[i / size], format);
        if (format->scheme != MR_INPUT_NVFP4)
            codes[i] = code;
        else
            codes[i / 2] = i % 2 ? codes[i / 2] | code << 4 : code;
    }
}

void mr_round_input(float *x, int32_t count, const mr_input_format *format)
{
    if (format->scheme == MR_INPUT_16BIT) return;
    int32_t size = mr_input_group_size(format, count);
    for (int32_t start = 0; start < count; start += size) {
        int32_t end = MR_MIN(start + size, count);
        float scale = group_scale(x + start, end - start, format);
        /* Only E4M3 has a code for NaN, and a NaN that vanished here would hide a broken model. */
        for (int32_t i = start; i < end; i++)
            if (!isnan(x[i])) x[i] = decode(encode(x[i], scale, format), format) * scale;
    }
}
