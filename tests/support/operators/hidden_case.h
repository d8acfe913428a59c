/* Cases of concat and shift, which carry hidden states to a drafter. Each side is held to op.h's
 * formulas, so they test the CPU too. */
#pragma once

#include "step.h"

typedef struct concat_spec {
    const char *name;
    int32_t widths[MR_MAX_SRC];
    bool norms[MR_MAX_SRC];
    mr_float_type type;
    int32_t padding; /* after each row of a source, and twice that in dst */
    int32_t column;  /* of dst */
} concat_spec;

void prepare_concat(trial *t);
void check_concat(trial *t);

typedef struct shift_spec {
    const char *name;
    int32_t width, block_size;
    mr_float_type type;
    int32_t padding; /* after each row of src[0], and twice that in dst */
} shift_spec;

void prepare_shift(trial *t);
void check_shift(trial *t);
