#include "checkpoint/sources/gguf_names.h"

#include <stdlib.h>

typedef enum scope { MODEL, LAYER, MTP } scope;

#define PAIRED_ROPE " llama mistral3 granite granitehybrid muse-glimmer "
#define NEMOTRON " nemotron_h nemotron_h_moe "
#define QWEN3_NEXT " qwen3next "

/* The first row that suits counts. */
static const struct spelling {
    scope scope;
    const char *ours, *stored;
    mr_gguf_change change;
    int32_t from_end;
    const char *fused;
    const char *only; /* these architectures, each between spaces; NULL for all */
} SPELLINGS[] = {
#define SAME .change = MR_GGUF_UNCHANGED
    {MODEL, "lm_head", "output", SAME},
    {MODEL, "model.embed_tokens", "token_embd", SAME},
    {MODEL, "model.norm", "token_embd_norm", .only = " lfm2 lfm2moe "},
    {MODEL, "model.norm", "output_norm", SAME},
    {MODEL, "model.embed_tokens_per_layer", "per_layer_token_embd", SAME},
    {MODEL, "model.per_layer_model_projection", "per_layer_model_proj", SAME},
    {MODEL, "model.per_layer_projection_norm", "per_layer_proj_norm", SAME},

    {MTP, "fc", "nextn.eh_proj", SAME},
    {MTP, "pre_fc_norm_embedding", "nextn.enorm", SAME},
    {MTP, "pre_fc_norm_hidden", "nextn.hnorm", SAME},
    {MTP, "norm", "nextn.shared_head_norm", SAME},
    {MTP, "embed_tokens", "nextn.embed_tokens", SAME},
    {MTP, "shared_head.head", "nextn.shared_head_head", SAME},

    {LAYER, "input_layernorm", "attn_norm", SAME},
    {LAYER, "post_attention_layernorm", "attn_norm", .only = NEMOTRON},
    {LAYER, "post_attention_layernorm", "post_attention_norm",
     .only = " gemma2 gemma3 gemma4 glm4moe gpt-oss muse-glimmer qwen3next qwen35 qwen35moe "},
    {LAYER, "post_attention_layernorm", "ffn_norm", SAME},
    {LAYER, "pre_feedforward_layernorm", "ffn_norm", SAME},
    {LAYER, "post_feedforward_layernorm", "post_ffw_norm", SAME},
    {LAYER, "pre_feedforward_layernorm_2", "pre_ffw_norm_2", SAME},
    {LAYER, "post_feedforward_layernorm_1", "post_ffw_norm_1", SAME},
    {LAYER, "post_feedforward_layernorm_2", "post_ffw_norm_2", SAME},
    {LAYER, "layer_scalar", "layer_output_scale.weight", SAME},
    {LAYER, "per_layer_input_gate", "inp_gate", SAME},
    {LAYER, "per_layer_projection", "proj", SAME},
    {LAYER, "post_per_layer_input_norm", "post_norm", SAME},

    {LAYER, "self_attn.q_proj", "attn_q", MR_GGUF_ROPE_PAIRS, 0, "attn_qkv", PAIRED_ROPE},
    {LAYER, "self_attn.k_proj", "attn_k", MR_GGUF_ROPE_PAIRS, 2, "attn_qkv", PAIRED_ROPE},
    {LAYER, "self_attn.q_proj", "attn_q", .fused = "attn_qkv"},
    {LAYER, "self_attn.k_proj", "attn_k", .fused = "attn_qkv", .from_end = 2},
    {LAYER, "self_attn.v_proj", "attn_v", .fused = "attn_qkv", .from_end = 1},
    {LAYER, "self_attn.qkv_proj", "attn_qkv", .only = " phi3 "},
    {LAYER, "self_attn.o_proj", "attn_output", SAME},
    {LAYER, "self_attn.gate_proj", "attn_gate", SAME},
    {LAYER, "self_attn.q_norm", "attn_q_norm", SAME},
    {LAYER, "self_attn.k_norm", "attn_k_norm", SAME},
    {LAYER, "self_attn.sinks", "attn_sinks.weight", SAME},
    {LAYER, "self_attn.k_scale", "attn_k.k_scale", SAME},
    {LAYER, "self_attn.v_scale", "attn_v.v_scale", SAME},

    {LAYER, "self_attn.q_a_proj", "attn_q_a", SAME},
    {LAYER, "self_attn.q_a_layernorm", "attn_q_a_norm", SAME},
    {LAYER, "self_attn.q_b_proj", "attn_q_b", SAME},
    {LAYER, "self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", SAME},
    {LAYER, "self_attn.kv_a_layernorm", "attn_kv_a_norm", SAME},
    {LAYER, "self_attn.kv_b_proj", "attn_kv_b", SAME},
    {LAYER, "self_attn.k_b_proj", "attn_k_b", SAME},
    {LAYER, "self_attn.v_b_proj", "attn_v_b", SAME},

    {LAYER, "linear_attn.in_proj_qkv", "attn_qkv", MR_GGUF_GROUPED_QKV, 0, "ssm_in", QWEN3_NEXT},
    {LAYER, "linear_attn.in_proj_z", "attn_gate", MR_GGUF_GROUPED_Z, 0, "ssm_in", QWEN3_NEXT},
    {LAYER, "linear_attn.in_proj_b", "ssm_beta", MR_GGUF_GROUPED_B, 0, "ssm_ba", QWEN3_NEXT},
    {LAYER, "linear_attn.in_proj_a", "ssm_alpha", MR_GGUF_GROUPED_A, 0, "ssm_ba", QWEN3_NEXT},
    {LAYER, "linear_attn.in_proj_qkv", "attn_qkv", MR_GGUF_TILED_ROWS, .fused = "attn_qkv_gate"},
    {LAYER, "linear_attn.in_proj_z", "attn_gate", MR_GGUF_TILED_ROWS, 1, .fused = "attn_qkv_gate"},
    {LAYER, "linear_attn.in_proj_b", "ssm_beta", MR_GGUF_TILED_SCALARS, .fused = "ssm_beta_alpha"},
    {LAYER, "linear_attn.in_proj_a", "ssm_alpha", MR_GGUF_TILED_SCALARS, 1,
     .fused = "ssm_beta_alpha"},
    {LAYER, "linear_attn.conv1d", "ssm_conv1d", .change = MR_GGUF_TILED_ROWS},
    {LAYER, "linear_attn.A_log", "ssm_a", .change = MR_GGUF_TILED_DECAYS},
    {LAYER, "linear_attn.dt_bias", "ssm_dt.bias", .change = MR_GGUF_TILED_SCALARS},
    {LAYER, "linear_attn.norm", "ssm_norm", SAME},
    {LAYER, "linear_attn.out_proj", "ssm_out", .change = MR_GGUF_TILED_COLUMNS},

    {LAYER, "mamba.in_proj", "ssm_in", SAME},
    {LAYER, "mamba.conv1d", "ssm_conv1d", SAME},
    {LAYER, "mamba.A_log", "ssm_a", .change = MR_GGUF_DECAYS},
    {LAYER, "mamba.dt_bias", "ssm_dt.bias", SAME},
    {LAYER, "mamba.D", "ssm_d", SAME},
    {LAYER, "mamba.norm", "ssm_norm", SAME},
    {LAYER, "mamba.out_proj", "ssm_out", SAME},

    {LAYER, "conv.in_proj", "shortconv.in_proj", SAME},
    {LAYER, "conv.conv", "shortconv.conv", SAME},
    {LAYER, "conv.out_proj", "shortconv.out_proj", SAME},

    {LAYER, "mlp.gate_proj", "ffn_gate", SAME},
    {LAYER, "mlp.up_proj", "ffn_up", SAME},
    {LAYER, "mlp.gate_up_proj", "ffn_up", .only = " phi3 "},
    {LAYER, "mlp.down_proj", "ffn_down", SAME},

    {LAYER, "mlp.gate.e_score_correction_bias", "exp_probs_b.bias", SAME},
    {LAYER, "mlp.gate", "ffn_gate_inp", SAME},
    {LAYER, "mlp.router", "ffn_gate_inp", SAME},
    {LAYER, "block_sparse_moe.gate", "ffn_gate_inp", SAME},
    {LAYER, "router.proj", "ffn_gate_inp", SAME},
    {LAYER, "router.scale", "ffn_gate_inp.scale", SAME},
    {LAYER, "router.per_expert_scale", "ffn_down_exps.scale", SAME},
    {LAYER, "mlp.shared_expert_gate", "ffn_gate_inp_shexp", SAME},
    {LAYER, "mlp.shared_expert.gate_proj", "ffn_gate_shexp", SAME},
    {LAYER, "mlp.shared_expert.up_proj", "ffn_up_shexp", SAME},
    {LAYER, "mlp.shared_expert.down_proj", "ffn_down_shexp", SAME},
    {LAYER, "mlp.fc1_latent_proj", "ffn_latent_down", SAME},
    {LAYER, "mlp.fc2_latent_proj", "ffn_latent_up", SAME},

    /* What follows "experts.N." */
    {LAYER, "gate_proj", "ffn_gate_exps", .fused = "ffn_gate_up_exps"},
    {LAYER, "up_proj", "ffn_up_exps", .fused = "ffn_gate_up_exps", .from_end = 1},
    {LAYER, "down_proj", "ffn_down_exps", SAME},
    {LAYER, "w1", "ffn_gate_exps", .fused = "ffn_gate_up_exps"},
    {LAYER, "w3", "ffn_up_exps", .fused = "ffn_gate_up_exps", .from_end = 1},
    {LAYER, "w2", "ffn_down_exps", SAME},
#undef SAME
};

/* One of our names, taken apart. */
typedef struct parsed_name {
    scope scope;
    int32_t block, expert;
    const char *rest;
} parsed_name;

/* What follows `opening`, or NULL if the text starts otherwise. */
static const char *after(const char *text, const char *opening)
{
    return strncmp(text, opening, strlen(opening)) == 0 ? text + strlen(opening) : NULL;
}

static int32_t take_index(const char **text)
{
    char *end;
    int32_t index = (int32_t)strtol(*text, &end, 10);
    *text = end + (*end == '.');
    return index;
}

static parsed_name parse(const mr_gguf_naming *naming, const char *name)
{
    const char *mtp = after(name, "mtp.");
    const char *layer = mtp ? after(mtp, "layers.") : after(name, "model.layers.");
    if (!layer) return (parsed_name){mtp ? MTP : MODEL, naming->mtp_layer, -1, mtp ? mtp : name};

    parsed_name parsed = {LAYER, .expert = -1, .rest = layer};
    parsed.block = take_index(&parsed.rest) + (mtp ? naming->mtp_layer : 0);
    const char *experts = strstr(parsed.rest, "experts.");
    if (experts) {
        parsed.rest = after(experts, "experts.");
        parsed.expert = take_index(&parsed.rest);
    }
    return parsed;
}

static bool suits(const struct spelling *row, const mr_gguf_naming *naming, scope wanted)
{
    return row->scope == wanted &&
           (!row->only || strstr(row->only, mr_make_name(" %s ", naming->architecture).text));
}

static mr_gguf_location locate(const struct spelling *row, parsed_name parsed, const char *ending)
{
    mr_name block = parsed.scope == MODEL ? (mr_name){""} : mr_make_name("blk.%d.", parsed.block);
    mr_gguf_location location = {mr_make_name("%s%s%s", block.text, row->stored, ending),
                                 row->change, parsed.expert, .from_end = row->from_end};
    if (row->fused) location.fused = mr_make_name("%s%s%s", block.text, row->fused, ending);
    return location;
}

bool mr_gguf_locate(mr_gguf_location *out, const mr_gguf_naming *naming, const char *name)
{
    parsed_name parsed = parse(naming, name);
    for (const struct spelling *row = SPELLINGS; row < SPELLINGS + MR_COUNT(SPELLINGS); row++) {
        const char *ending = after(parsed.rest, row->ours);
        if (!ending || (*ending && *ending != '.') || !suits(row, naming, parsed.scope)) continue;
        *out = locate(row, parsed, ending);
        return true;
    }
    return false;
}

bool mr_gguf_next_under(mr_gguf_location *out, size_t *cursor, const mr_gguf_naming *naming,
                        const char *prefix)
{
    parsed_name parsed = parse(naming, prefix);
    while (*cursor < MR_COUNT(SPELLINGS)) {
        const struct spelling *row = &SPELLINGS[(*cursor)++];
        if (!suits(row, naming, parsed.scope) ||
            !after(mr_make_name("%s.", row->ours).text, parsed.rest))
            continue;
        *out = locate(row, parsed, "");
        return true;
    }
    return false;
}
