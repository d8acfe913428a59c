/* Cases of the rows operator. The norm or gate alone must agree with the CPU's. If there is a
 * consumer, its quantiser must also write the CPU's very bytes, the fused operator those of the
 * separate pair, and a prequantized linear must make of them what the CPU's does. */
#pragma once

#include "random_weight.h"

typedef struct rows_spec {
    const char *name;
    int32_t columns;
    bool norm, gated;
    mr_glu glu;
    bool side_by_side; /* gate and up are the halves of one row */
    bool f16, f32_input;
    weight_spec consumer;
} rows_spec;

void prepare_rows(trial *t);
void check_rows(trial *t);
