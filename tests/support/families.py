"""Tiny models of the families beyond Llama's kin, under the names that their makers publish.

transformers holds experts fused and prefixes rearranged. These functions undo that, and the
reference then reads the result through transformers' own conversion.
"""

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
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 88}
LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 88}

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
# By multimodal model_type: its class, the prefix of its text model, and a tensor beside that.
WRAPPERS = {
    "gemma3": ("Gemma3", "language_model.model.", "vision_tower.unused.weight"),
    "gemma4": ("Gemma4", "model.language_model.", "model.vision_tower.unused.weight"),
    "qwen3_5": ("Qwen3_5", "model.language_model.", "mtp.layers.0.input_layernorm.weight"),
    "qwen3_5_moe": ("Qwen3_5Moe", "model.language_model.", "model.visual.blocks.0.norm1.weight"),
}


def config_of(family, **overrides):
    """`family` is a model_type. A multimodal one gets `overrides` in its text_config."""
    if family not in WRAPPERS:
        return oracle.tiny_config(family, **SETTINGS[family] | overrides)
    text = config_of(f"{family}_text", **overrides)
    return {
        "model_type": family,
        "architectures": [f"{WRAPPERS[family][0]}ForConditionalGeneration"],
        "dtype": text.pop("torch_dtype"),
        "text_config": text,
    } | ({"vision_config": SIGLIP} if family == "gemma3" else {})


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
    if family == "mixtral":
        names = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
        return renamed(tensors, "|".join(names), lambda found: names[found[0]])
    if family not in WRAPPERS:
        return tensors
    _, prefix, stranger = WRAPPERS[family]
    return renamed(tensors, r"^model\.", prefix) | {stranger: tensors["model.norm.weight"].clone()}


def published(config, tensors):
    apart = config["model_type"] in ("mixtral", "qwen3_moe", "qwen3_5_moe_text")
    return with_published_names(config, one_by_one(tensors) if apart else tensors)


def make_checkpoint(folder, family, **overrides):
    config = config_of(family, **overrides)
    return oracle.write_checkpoint(folder, config, published(config, oracle.random_tensors(config)))
