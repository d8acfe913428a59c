/* The reference for activation quantisation, one row at a time: see mr_input_scheme. */
#pragma once

#include "program/op.h"

/* How many of a row's `count` inputs share a scale. The last group may be short. */
int32_t mr_input_group_size(const mr_input_format *format, int32_t count);

/* Writes the codes and each group's s, for any scheme but MR_INPUT_16BIT. A code is E4M3, int8 with
 * the zero point added, or E2M1, two to a byte with the first in the low nibble. An NVFP4 s is an
 * E4M3 value times format->scale. */
void mr_quantize_input(uint8_t *codes, float *scales, const float *x, int32_t count,
                       const mr_input_format *format);

/* Replaces each input with the q * s that a GEMM uses: fake quantisation. */
void mr_round_input(float *x, int32_t count, const mr_input_format *format);
