"""Tiny models of the families beyond Llama's kin, under the names that their makers publish.

transformers holds experts fused and prefixes rearranged. These functions undo that, and the
reference then reads the result through transformers' own conversion.
"""

import copy
import re

from support import oracle
from support.oracle import ABSENT

GEMMA = {"hidden_act": ABSENT, "tie_word_embeddings": ABSENT, "sliding_window": 21}
GEMMA4 = GEMMA | {
    "rope_theta": ABSENT,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 90.0},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 700.0,
        },
    },
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "global_head_dim": 128,
    "use_bidirectional_attention": "vision",
}
QWEN3_5 = {
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 3,
    "rope_theta": ABSENT,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 700.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
# From its 16th token on, a sequence has more blocks than the budget.
QWEN4 = {
    "shared_expert_intermediate_size": 88,
    "output_gate_type": "sigmoid",
    "hc_lowrank": 40,
    "indexer_n_heads": 3,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1],
    "ple_embed_dim": 96,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 90,
    "make_ngram_vocab_size_divisible_by": 16,
    "split_ngram_parts": 12,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 88}
LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 88}
MROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [12, 10, 10]}}
YARN = {"factor": 8.0, "original_max_position_embeddings": 24, "mscale": 0.8, "mscale_all_dim": 0.6}
MISTRAL_ROPE = {
    "rope_theta": ABSENT,
    "max_position_embeddings": 192,
    "rope_parameters": YARN
    | {"rope_type": "yarn", "rope_theta": 700.0, "llama_4_scaling_beta": 0.5},
}
LATENT = {
    "num_key_value_heads": 6,
    "head_dim": ABSENT,
    "q_lora_rank": 96,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 48,
}
ROUTED = {
    "n_routed_experts": 6,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 88,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.8,
    "n_group": 1,
    "topk_group": 1,
}
DEEPSEEK = (
    LATENT | ROUTED | {"rope_scaling": YARN | {"type": "yarn"}, "max_position_embeddings": 192}
)
GRANITE = {
    "head_dim": ABSENT,
    "hidden_size": 192,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.1,
    "logits_scaling": 1.7,
}
LFM2 = {
    "hidden_size": 192,
    "head_dim": ABSENT,
    "hidden_act": ABSENT,
    "tie_word_embeddings": ABSENT,
    "rms_norm_eps": ABSENT,
    "norm_eps": 1e-2,
}

SETTINGS = {
    "llama": {},
    "mistral": {"sliding_window": 21},
    "qwen2": {},
    "qwen3": {},
    "gemma2": GEMMA
    | {"query_pre_attn_scalar": 40, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA
    | {
        "query_pre_attn_scalar": 80,
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 90.0,
        "rope_scaling": {"rope_type": "linear", "factor": 3.0},
    },
    "gemma4_text": GEMMA4,
    "phi3": {
        "hidden_size": 192,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": ABSENT,
        "pad_token_id": 0,
    },
    "mixtral": LOCAL_EXPERTS,
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "gpt_oss": LOCAL_EXPERTS | {"sliding_window": 21, "swiglu_limit": 7.0},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 88},
    "qwen4_exp_text": QWEN3_5 | EXPERTS | QWEN4,
    "gemma4_unified_text": GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "qwen2_5_vl_text": {
        "hidden_size": 192,
        "head_dim": ABSENT,
        "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]},
    },
    "qwen3_vl_text": MROPE,
    "qwen3_vl_moe_text": MROPE | EXPERTS,
    "qwen3_next": EXPERTS
    | {
        "full_attention_interval": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 64,
        "shared_expert_intermediate_size": 88,
    },
    "ministral3": MISTRAL_ROPE,
    "mistral4": LATENT | ROUTED | MISTRAL_ROPE,
    "granite": GRANITE,
    "granitemoehybrid": GRANITE
    | LOCAL_EXPERTS
    | {
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "nope",
        "shared_intermediate_size": 104,
        "mamba_n_heads": 6,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
    },
    "muse_glimmer_text": {
        "hidden_act": ABSENT,
        "sliding_window": 21,
        "post_norm_eps": 0.05,
        "qk_scale_factor": 2.5,
        "output_multiplier": 1.3,
        "final_logit_softcapping": 3.0,
    },
    "deepseek_v2": DEEPSEEK | {"q_lora_rank": None, "n_shared_experts": 2},
    "deepseek_v3": DEEPSEEK | {"n_routed_experts": 8, "n_group": 2},
    "glm4_moe": ROUTED | {"attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": LATENT | ROUTED,
    "nemotron_h": ROUTED
    | {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "ME*-",
        "first_k_dense_replace": ABSENT,
        "hidden_act": ABSENT,
        "rms_norm_eps": ABSENT,
        "layer_norm_epsilon": 1e-2,
        "moe_shared_expert_intermediate_size": 176,
        "mamba_num_heads": 6,
        "n_groups": 2,
        "time_step_min": 1e-12,  # transformers 5.17 clamps to it, and later releases do not
    },
    "lfm2": LFM2 | {"full_attn_idxs": [1], "block_ff_dim": 470, "block_multiple_of": 8},
    "lfm2_moe": LFM2
    | EXPERTS
    | {
        "layer_types": ["conv", "full_attention"],
        "num_dense_layers": 1,
        "routed_scaling_factor": 1.8,
    },
    "laguna": EXPERTS
    | {
        "layer_types": ["full_attention", "sliding_attention"],
        "num_attention_heads_per_layer": [6, 10],
        "sliding_window": 21,
        "shared_expert_intermediate_size": 88,
        "moe_routed_scaling_factor": 1.8,
        "rope_theta": ABSENT,
        "rope_parameters": {
            "full_attention": {
                "rope_type": "yarn",
                "rope_theta": 700.0,
                "factor": 8.0,
                "original_max_position_embeddings": 512,
                "partial_rotary_factor": 0.5,
            },
            "sliding_attention": {"rope_type": "default", "rope_theta": 90.0},
        },
    },
    "llama4_text": LOCAL_EXPERTS
    | {
        "num_experts_per_tok": 1,
        "intermediate_size_mlp": 328,
        "interleave_moe_layer_step": 2,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 21,
        "floor_scale": 24,
        "attn_scale": 0.5,
    },
}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 88,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}

SIGLIP = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 8,
}
QWEN3_TOWER = QWEN_TOWER | {"deepstack_visual_indexes": []}
INNER, OUTER = "model.language_model.", "language_model.model."
# By multimodal model_type: its class, the prefix of its text model, a tensor beside that, and the
# config of a small tower, if transformers builds one.
WRAPPERS = {
    "gemma3": ("Gemma3", OUTER, "vision_tower.unused.weight", SIGLIP),
    "gemma4": ("Gemma4", INNER, "model.vision_tower.unused.weight", None),
    "gemma4_unified": ("Gemma4Unified", INNER, "model.vision_embedder.unused.weight", None),
    "llama4": (
        "Llama4",
        OUTER,
        "vision_model.unused.weight",
        SIGLIP | {"projector_input_dim": 8, "projector_output_dim": 8, "vision_output_dim": 8},
    ),
    "mistral3": ("Mistral3", OUTER, "vision_tower.unused.weight", SIGLIP),
    "muse_glimmer": ("MuseGlimmer", INNER, "model.vision_tower.unused.weight", SIGLIP),
    "qwen2_5_vl": ("Qwen2_5_VL", "model.", "visual.unused.weight", QWEN_TOWER),
    "qwen3_vl": ("Qwen3VL", INNER, "model.visual.unused.weight", QWEN3_TOWER),
    "qwen3_vl_moe": ("Qwen3VLMoe", INNER, "model.visual.unused.weight", QWEN3_TOWER),
    "qwen3_5": ("Qwen3_5", INNER, "mtp.layers.0.input_layernorm.weight", None),
    "qwen3_5_moe": ("Qwen3_5Moe", INNER, "model.visual.blocks.0.norm1.weight", None),
    "qwen4_exp": ("Qwen4Exp", INNER, "mtp.layers.0.self_attn.q_norm.weight", None),
}
# What the makers' files have for transformers' names, in this order.
NUMBERED = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
SPELLINGS = {
    "mixtral": {"mlp": "block_sparse_moe"} | NUMBERED,
    "lfm2_moe": NUMBERED,
    "nemotron_h": {r"^model\.": "backbone."},
    "laguna": {"gate.e_score": "experts.e_score", "shared_experts": "shared_expert"},
    "granitemoehybrid": {
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
        "router.weight": "router.layer.weight",
    },
}
STORED_APART = {
    *("mixtral", "qwen3_moe", "qwen3_5_moe_text", "qwen3_next", "nemotron_h", "lfm2_moe", "laguna"),
    *("deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen4_exp_text"),
}


def config_of(family, inner=None, **overrides):
    """`family` is a model_type. A multimodal one gets `overrides` in its text_config, whose type is
    `inner` where there is a choice."""
    if family not in WRAPPERS:
        return oracle.tiny_config(family, **SETTINGS[family] | overrides)
    text = config_of(inner or f"{family}_text", **overrides)
    name, _, _, tower = WRAPPERS[family]
    return {
        "model_type": family,
        "architectures": [f"{name}ForConditionalGeneration"],
        "dtype": text.pop("torch_dtype"),
        "text_config": text,
    } | ({"vision_config": tower} if tower else {})


def one_by_one(tensors):
    """Takes the stacks of experts apart."""
    apart = {}
    for name, tensor in tensors.items():
        path, _, last = name.rpartition(".")
        if not path.endswith("experts"):
            apart[name] = tensor
            continue
        parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
        for part, stack in zip(parts, tensor.chunk(len(parts), 1), strict=True):
            apart |= {f"{path}.{e}.{part}.weight": one.clone() for e, one in enumerate(stack)}
    return apart


def renamed(tensors, pattern, replacement):
    return {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}


def with_published_names(config, tensors):
    family = config["model_type"]
    for pattern, replacement in SPELLINGS.get(family, {}).items():
        tensors = renamed(tensors, pattern, replacement)
    if family not in WRAPPERS:
        return tensors
    _, prefix, stranger, _ = WRAPPERS[family]
    beside = {stranger: next(t for t in reversed(tensors.values()) if t.ndim == 1).clone()}
    tensors = renamed(tensors, r"^model\.", prefix) | beside
    return (
        renamed(tensors, "^lm_head", "language_model.lm_head")
        if family in ("mistral3", "llama4")
        else tensors
    )


def with_ngram_shards(config, tensors):
    """Cuts each n-gram table into its row ranges, and adds the hash that transformers gives it."""
    from transformers import AutoConfig
    from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextNGramEmbedding

    text = AutoConfig.for_model(**copy.deepcopy(config.get("text_config", config)))
    tensors = dict(tensors)
    for number, layer in enumerate(text.ple_layer_ids):
        path = f"model.layers.{layer - 1}.ple.ple_embedding."
        made = Qwen4ExpTextNGramEmbedding(text, text.ple_embed_dim, layer - 1, number)
        tensors |= {path + name: buffer for name, buffer in made.named_buffers()}
        shards = tensors.pop(f"{path}ngram_embedding.weight").tensor_split(text.split_ngram_parts)
        for index, shard in enumerate(shards):
            tensors[f"{path}ngram_embedding.shard_{index}.weight"] = shard.clone()
    return tensors


def published(config, tensors):
    family = config["model_type"]
    if family.startswith("qwen4"):
        tensors = with_ngram_shards(config, tensors)
    if family == "qwen3_vl_moe":
        stacks = {name: tensor for name, tensor in tensors.items() if ".experts." in name}
        tensors = tensors | {name: stack.mT.contiguous() for name, stack in stacks.items()}
    return with_published_names(config, one_by_one(tensors) if family in STORED_APART else tensors)


def make_checkpoint(folder, family, **overrides):
    config = config_of(family, **overrides)
    return oracle.write_checkpoint(folder, config, published(config, oracle.random_tensors(config)))
