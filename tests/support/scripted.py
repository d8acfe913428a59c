"""A model whose next token depends on its last alone, so that a test can dictate its replies."""

import json
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file

END, OTHER_END = "<end>", "<other>"  # generation_config.json alone names the second
ADDED = [END, OTHER_END, "END", " N", "OW"]  # after the 256 bytes
WIDTH = 320  # and the vocabulary, as each token has a dimension of its own
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}?"


def token_ids(*pieces):
    """A piece is one byte, one ASCII character or one of ADDED."""
    return [256 + ADDED.index(piece) if piece in ADDED else ord(piece) for piece in pieces]


def _tokenizer():
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    vocabulary = {chr(b): b for b in shown} | {chr(256 + i): b for i, b in enumerate(hidden)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "added_tokens": [
            {"id": 256 + i, "content": text, "special": text in (END, OTHER_END)} | flags
            for i, text in enumerate(ADDED)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def _tensors(chains, poisoned):
    embedding = np.eye(WIDTH, dtype=np.float32)
    head = np.zeros((WIDTH, WIDTH), np.float32)
    for chain in chains:
        for before, after in pairwise(token_ids(*chain)):
            head[after, before] = 1
    if poisoned:
        embedding[token_ids(poisoned)] = np.nan
    tensors = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": np.ones(WIDTH)}
    layer = {"input_layernorm": np.ones(WIDTH), "post_attention_layernorm": np.ones(WIDTH)}
    for name in ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"):
        layer[f"{name}_proj"] = np.zeros((64, WIDTH))
    for name in ("self_attn.o", "mlp.down"):
        layer[f"{name}_proj"] = np.zeros((WIDTH, 64))
    tensors |= {f"model.layers.0.{name}": value for name, value in layer.items()}
    return {f"{name}.weight": value.astype(np.float32) for name, value in tensors.items()}


def write_scripted_model(folder, *chains, poisoned=None, context=2048):
    """Each piece of a chain is followed by the next. After `poisoned` the logits are NaN."""
    config = {
        "model_type": "llama",
        "torch_dtype": "float32",
        "vocab_size": WIDTH,
        "hidden_size": WIDTH,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "head_dim": 64,
        "max_position_embeddings": context,
        "eos_token_id": token_ids(END)[0],
    }
    generation = {"eos_token_id": token_ids(END, OTHER_END)}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer()))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    save_file(_tensors(chains, poisoned), folder / "model.safetensors")
    return folder
