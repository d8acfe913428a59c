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
    mr_output_gates gates_apart; /* in place of `gated`: they follow the values */
    bool rope_pairs_neighbours, chunked;
    mr_query_scaling query_scaling;
    bool values_are_keys; /* in the input */
    bool skips_first, skips_own, bidirectional;
    int32_t round_tokens; /* a step whose runs have one length, of at most this, is a round */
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

step make_attention_step(trial *t, const step_spec *spec, const mr_attention_op *op);

/* A pool that holds random keys and values where the step sees them without writing them, and
 * poison elsewhere. */
uint8_t *random_pool(trial *t, const mr_attention_op *op, const step *st);

void prepare_attention(trial *t);
void check_attention(trial *t);

/* For a deterministic device, and steps that are rounds: the tested side gives a round's tokens the
 * same bits as it does in prefill, and each run's last token the same as in decode. */
void check_rounds_change_no_bit(trial *t);
