/* What a model computes, as data. Every family's config is read into this one description, and
 * nothing after that knows a family's name. */
#pragma once

#include "backend/operator.h"
#include "base/json.h"
#include "base/memory.h"

/* x += attention(norm(x)), then x += down(gate(gate_proj norm(x)) * up_proj norm(x)). */
typedef struct mr_layer {
    int32_t n_heads, n_kv_heads, head_size;
    int32_t window; /* 0 sees everything */
    mr_rope rope;
    float score_scale;
    bool head_norms; /* on queries and keys, before RoPE */
    bool qkv_bias, out_bias;

    int32_t ffn_width;
    mr_gate gate;
    bool ffn_bias;
} mr_layer;

typedef struct mr_architecture {
    const char *family; /* the config's model_type */
    const char *rope_kind;
    int32_t width, vocabulary, max_context;
    float norm_epsilon;
    bool tied_head;
    mr_float_type declared_type; /* of the weights, by the config: f32, bf16 or f16 */
    const mr_layer *layers;
    int32_t n_layers;
} mr_architecture;

/* Reads config.json. A value that would change the model's answer, and that we do not implement,
 * is refused by name. The result points into `config` and `arena`. */
mr_status mr_architecture_read(mr_architecture *architecture, const json_t *config, mr_arena *arena,
                               mr_error *err);
