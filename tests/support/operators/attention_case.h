/* Cases of the attention operator. */
#pragma once

#include "step.h"

typedef struct attention_spec {
    const char *name;
    int32_t n_heads, n_kv_heads, head_size;
    bool f16; /* activations and cache; otherwise bf16 */
    bool fp8_cache;
    bool norms, reads_only;
    bool value_norm, gated, sinks;
    bool values_are_keys; /* in the input */
    float cap;
    int32_t rope_width; /* 0 for the whole head, and NO_ROPE for none */
    int32_t window, group;
    int32_t block_size;     /* 0 for 16 */
    int32_t first_page;     /* on the tested device, the sequences live from this page on */
    const step_spec *steps; /* ends at one without a name */
} attention_spec;

enum { NO_ROPE = -1 };

extern const mr_limits attention_limits;

/* The pages hold another layer too, which must stay as it is, unless there are very many. */
mr_op describe_attention(trial *t, const attention_spec *spec);

/* A pool that holds random keys and values for the positions before the step, and poison. */
uint8_t *random_pool(trial *t, const mr_attention_op *op, const step *st);

void prepare_attention(trial *t);
void check_attention(trial *t);
