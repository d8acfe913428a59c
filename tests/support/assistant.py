"""Tiny assistants for Gemma 4, and transformers as their oracle."""

import functools
import json

from support import families, oracle
from support.draft_folders import randomized

SLIDING, FULL = "sliding_attention", "full_attention"

# 17 x 59 is the vocabulary.
CENTROIDS = {"use_ordered_embeddings": True, "num_centroids": 59, "centroid_intermediate_top_k": 9}


def config_for(target, text=None, **keys):
    """Only the shapes of the KV heads are the target's. `text` has keys of the text_config."""
    target = target.get("text_config", target)
    shared = ("attention_k_eq_v", "num_global_key_value_heads", "sliding_window")
    own = {key: target[key] for key in shared if key in target} | {
        "hidden_size": 104,
        "intermediate_size": 200,
        "num_attention_heads": 4,
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 3,
        "layer_types": [SLIDING, SLIDING, FULL],
        "rms_norm_eps": 3e-2,
        "final_logit_softcapping": None,
        "vocab_size_per_layer_input": 0,
    }
    return {
        "model_type": "gemma4_assistant",
        "architectures": ["Gemma4AssistantForCausalLM"],
        "backbone_hidden_size": target["hidden_size"],
        "text_config": families.config_of("gemma4_text", **own | (text or {})),
    } | keys


def shapes_of(config):
    import torch
    from transformers import Gemma4AssistantConfig, Gemma4AssistantForCausalLM

    with torch.device("meta"):
        model = Gemma4AssistantForCausalLM(Gemma4AssistantConfig(**json.loads(json.dumps(config))))
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    if config.get("tie_word_embeddings", True):
        del shapes["lm_head.weight"]
    return shapes


def random_tensors(config):
    import torch

    shapes = shapes_of(config)
    tensors = randomized(shapes, "gemma4_text", seed=5)
    # Otherwise each draft doubles the rounding error of the one before, and a GPU's tolerance too.
    for name in tensors:
        if name.endswith(("q_norm.weight", "post_projection.weight")):
            tensors[name] *= 0.5
    for name in tensors.keys() & {"masked_embedding.token_ordering"}:
        tensors[name] = torch.randperm(*shapes[name], generator=torch.Generator().manual_seed(6))
    return tensors


def write_checkpoint(folder, config):
    return oracle.write_checkpoint(folder, config, random_tensors(config))


def make_oracle(target_folder, folder, dtype):
    import torch

    target, model = oracle.load_model(target_folder, dtype), oracle.load_model(folder, dtype)
    body, device = getattr(target.model, "language_model", target.model), target.device
    window = model.config.text_config.sliding_window

    @functools.cache
    def outputs_of(tokens):
        ids = torch.tensor([tokens], device=device)
        return body(ids, use_cache=False, return_shared_kv_states=True)

    @torch.inference_mode()
    def logits(tokens, anchor, drafts):
        outputs = outputs_of(tokens)
        seen = {FULL: slice(anchor), SLIDING: slice(max(anchor - window + 1, 0), anchor)}
        kv = {
            kind: tuple(part[:, :, positions] for part in outputs.shared_kv_states[kind])
            for kind, positions in seen.items()
        }
        state, rows = outputs.last_hidden_state[:, anchor - 1 : anchor], []
        for token in [tokens[anchor], *drafts[:-1]]:
            embedded = body.embed_tokens(torch.tensor([[token]], device=device))
            output = model(
                inputs_embeds=torch.cat([embedded, state], -1),
                position_ids=torch.tensor([[anchor]], device=device),
                shared_kv_states=kv,
            )
            state, row = output.last_hidden_state, output.logits[0, 0].float()
            if model.config.use_ordered_embeddings:  # it gives the others its least logit, less 1
                row = row.masked_fill(row == row.min(), -torch.inf)
            rows.append(row)
        return torch.stack(rows).cpu().numpy()

    return logits
