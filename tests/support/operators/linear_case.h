/* Cases of the linear and embedding operators. Each runs at every count of tokens where a back end
 * might change kernels. */
#pragma once

#include "random_weight.h"

typedef struct linear_spec {
    const char *name;
    int32_t columns;
    weight_spec parts[MR_MAX_PARTS];
    bool f16; /* activations; otherwise bf16 */
    bool norm, bias, logit_rows, quantize_input, repeatable;
    /* As in a model, the input is f32 before a norm, and the output is f32 if it is the residual
     * stream or logits. These choose the other type. */
    bool other_input, other_output;
    bool huge_input; /* beyond the range of f16 */
    mr_epilogue epilogue;
    mr_glu glu;
    float cap;
    int32_t most_tokens; /* 0 for 300 */
    int32_t repeats;     /* further runs on a GPU, which must give the same bits; not with ADD */
} linear_spec;

void prepare_linear(trial *t);
void check_linear(trial *t);

typedef struct embed_spec {
    const char *name;
    int32_t columns;
    weight_spec table;
    float scale;
    bool f16;
    bool tied;               /* a linear shares the table, and is checked too */
    int32_t first_id, n_ids; /* as in mr_embed_op */
} embed_spec;

void prepare_embed(trial *t);
void check_embed(trial *t);
