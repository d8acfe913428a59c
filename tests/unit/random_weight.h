/* Weights of any format, whose every field is random. */
#pragma once

#include "trial.h"

enum { WHOLE = -1 }; /* a group that spans the matrix */

typedef struct weight_spec {
    int32_t rows;
    mr_code code;
    int32_t group_columns; /* 0 for no grid */
    int32_t group_rows;    /* 0 means 1 */
    mr_float_type scale_type;
    int32_t zero;
    bool zeros, offsets, permutation;
    bool row_factors, one_factor; /* the second gives all rows the same */
    bool unfilled;                /* the back end makes up the elements */
    mr_input_format input;
} weight_spec;

/* Its values are about 1 / sqrt(columns), so a product keeps the size of its input. */
const mr_weight *random_weight(trial *t, const weight_spec *spec, int32_t columns);
