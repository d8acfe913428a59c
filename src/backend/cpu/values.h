/* What several operators do to one row of values. */
#pragma once

#include <math.h>

#include "program/op.h"

/* Read and write `count` elements of an array of `value`s, from [row][column] on. */
static inline void mr_read_values(float *to, const void *array, const mr_view *value, size_t row,
                                  size_t column, size_t count)
{
    size_t offset = (row * value->width + column) * mr_float_size(value->type);
    mr_widen(to, (const char *)array + offset, value->type, count);
}

static inline void mr_write_values(void *array, const mr_view *value, size_t row, size_t column,
                                   const float *from, size_t count)
{
    size_t offset = (row * value->width + column) * mr_float_size(value->type);
    mr_narrow((char *)array + offset, value->type, from, count);
}

void mr_apply_norm(float *x, int32_t count, const mr_rmsnorm *norm);
float mr_apply_glu(mr_glu glu, float x, float up);

/* The norm of one of several residual streams, each of which has its own weights. */
static inline void mr_apply_stream_norm(float *x, int32_t width, const mr_rmsnorm *norm,
                                        int32_t stream)
{
    mr_apply_norm(x, width, &(mr_rmsnorm){norm->weight + (size_t)stream * width, norm->epsilon});
}

/* x becomes cap * tanh(x / cap), unless the cap is 0. */
void mr_apply_cap(float *x, int32_t count, float cap);

static inline float mr_sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

static inline float mr_softplus(float x)
{
    return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
}

/* Rounds values to those that `type` can hold. */
void mr_round_values(float *x, int32_t count, mr_float_type type);
