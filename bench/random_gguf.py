"""Writes a GGUF file of random weights in the shape of a config.json, for benchmarks.

The types are those that llama.cpp's recipe of that name gives a Llama 3 or a Qwen3 whose rows are
multiples of 256. The tokenizer has the 256 bytes, and padding.
"""

import argparse
import json
import math
import random
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Type(NamedTuple):
    number: int
    values: int  # in a block
    size: int  # of a block, in bytes
    spread: float = 1  # of a block of random bytes whose scale is 1
    scale_at: int = 0
    offset_at: int | None = None
    centre: float = 0  # the offset, in scales, that centres such a block


TYPES = {
    "F32": Type(0, 1, 4),
    "BF16": Type(30, 1, 2),
    "Q8_0": Type(8, 32, 34, 74),
    "Q4_0": Type(2, 32, 18, 4.6),
    "Q5_0": Type(6, 32, 22, 9.2),
    "Q2_K": Type(10, 256, 84, 14, 80, 82, 1.5),
    "Q3_K": Type(11, 256, 110, 43, 108),
    "Q4_K": Type(12, 256, 144, 258, 0, 2, 7.5),
    "Q5_K": Type(13, 256, 176, 527, 0, 2, 15.5),
    "Q6_K": Type(14, 256, 210, 1366, 208),
    "IQ3_S": Type(21, 256, 110, 140),
    "IQ4_XS": Type(23, 256, 136, 1270),
}
RECIPES = [*list(TYPES)[1:], "Q4_K_M", "Q5_K_M"]
ARCHITECTURES = {"llama": "llama", "qwen3": "qwen3", "qwen3_moe": "qwen3moe"}
ALIGNMENT = 32
PERIOD = 16_381  # blocks that are random; a prime, so that rows differ

Config = dict[str, Any]
Tensor = tuple[str, tuple[int, ...], str]  # its name, shape and type


def tensors_of(config: Config, recipe: str) -> Iterator[Tensor]:
    width, n_layers = config["hidden_size"], config["num_hidden_layers"]
    head = config.get("head_dim") or width // config["num_attention_heads"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    stack = (config["num_experts"],) if "num_experts" in config else ()
    inner = config["moe_intermediate_size" if stack else "intermediate_size"]
    usual = recipe.removesuffix("_M")
    head_type = usual if usual in ("BF16", "Q8_0") else "Q6_K"
    tied = config.get("tie_word_embeddings")

    yield "token_embd", (config["vocab_size"], width), head_type if tied else usual
    yield "output_norm", (width,), "F32"
    if not tied:
        yield "output", (config["vocab_size"], width), head_type
    for i in range(n_layers):
        eighth = n_layers // 8
        favoured = i < eighth or i >= 7 * n_layers // 8 or (i - eighth) % 3 == 2
        wider = "Q6_K" if favoured and recipe.endswith("_M") else usual
        suffix = "_exps" * len(stack)
        layer: list[Tensor] = [
            ("attn_norm", (width,), "F32"),
            ("attn_q", (queries, width), usual),
            ("attn_k", (keys, width), usual),
            ("attn_v", (keys, width), wider),
            ("attn_output", (width, queries), usual),
            ("ffn_norm", (width,), "F32"),
            ("ffn_gate" + suffix, (*stack, inner, width), usual),
            ("ffn_up" + suffix, (*stack, inner, width), usual),
            ("ffn_down" + suffix, (*stack, width, inner), wider),
        ]
        if config["model_type"] != "llama":
            layer += [("attn_q_norm", (head,), "F32"), ("attn_k_norm", (head,), "F32")]
        if stack:
            layer.append(("ffn_gate_inp", (*stack, width), "F32"))
        yield from ((f"blk.{i}.{name}", shape, kind) for name, shape, kind in layer)


def keys_of(config: Config) -> dict[str, Any]:
    names = {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "attention.value_length": "head_dim",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
    }
    name = ARCHITECTURES[config["model_type"]]
    keys = {f"{name}.{key}": config[ours] for key, ours in names.items() if ours in config}
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(code) for code in (*visible, *range(256, 512 - len(visible)))] + ["ĠĠ"]
    n_padding = config["vocab_size"] - len(tokens)
    return keys | {
        "general.architecture": name,
        f"{name}.rope.freq_base": float(config.get("rope_parameters", config)["rope_theta"]),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{i}]" for i in range(n_padding)],
        "tokenizer.ggml.token_type": [1] * len(tokens) + [5] * n_padding,
        "tokenizer.ggml.merges": ["Ġ Ġ"],
    }


def encode(value: Any) -> tuple[int, bytes]:
    """A value's type in GGUF, and its bytes."""
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        items = b"".join(encode(item)[1] for item in value)
        kind = 5 if isinstance(value[0], int) else encode(value[0])[0]
        return 9, struct.pack("<IQ", kind, len(value)) + items
    if isinstance(value, int):
        return 4, struct.pack("<I", value)
    return 6, struct.pack("<f", value)


def random_blocks(rng: random.Random, kind: Type, size: float) -> bytes:
    """PERIOD blocks whose values spread by about `size`."""
    if kind.values == 1:
        return b"".join(struct.pack("<f", rng.gauss(0, size))[-kind.size :] for _ in range(PERIOD))
    blocks = bytearray(rng.randbytes(PERIOD * kind.size))
    for start in range(0, len(blocks), kind.size):
        scale = size / kind.spread * rng.uniform(0.75, 1.25) * rng.choice((-1, 1))
        struct.pack_into("<e", blocks, start + kind.scale_at, scale)
        if kind.offset_at:
            struct.pack_into("<e", blocks, start + kind.offset_at, scale * kind.centre)
    return bytes(blocks)


def size_of(name: str, columns: int, config: Config) -> float:
    """Random layers add much the same to every token, which would send all tokens to the same
    experts. So the embedding stays well above that sum."""
    if name == "token_embd" and "num_experts" in config:
        return 8 * math.sqrt(config["num_hidden_layers"])
    return 1 / math.sqrt(columns)


def stored_bytes(shape: tuple[int, ...], kind: str) -> int:
    if shape[-1] % TYPES[kind].values:
        raise ValueError(f"rows of {shape[-1]} are not whole blocks of {kind}")
    return math.prod(shape) // TYPES[kind].values * TYPES[kind].size


def header_of(keys: dict[str, Any], tensors: list[Tensor]) -> bytes:
    header, offset = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)), 0
    for key, value in keys.items():
        number, stored = encode(value)
        header += encode(key)[1] + struct.pack("<I", number) + stored
    for name, shape, kind in tensors:
        header += encode(name + ".weight")[1]
        header += struct.pack(
            f"<I{len(shape)}QIQ", len(shape), *shape[::-1], TYPES[kind].number, offset
        )
        offset += stored_bytes(shape, kind)
        offset += -offset % ALIGNMENT
    return header


def write(path: Path, config: Config, recipe: str) -> None:
    rng, tensors = random.Random(0), list(tensors_of(config, recipe))
    periods: dict[tuple[str, float], bytes] = {}
    with path.open("wb") as file:
        file.write(header_of(keys_of(config), tensors))
        for name, shape, kind in tensors:
            file.write(bytes(-file.tell() % ALIGNMENT))
            if len(shape) == 1:
                file.write(struct.pack("<f", 1) * shape[0])
                continue
            size = size_of(name, shape[-1], config)
            if (kind, size) not in periods:
                periods[kind, size] = random_blocks(rng, TYPES[kind], size)
            period = periods[kind, size]
            start = rng.randrange(PERIOD) * TYPES[kind].size
            period = period[start:] + period[:start]
            for left in range(stored_bytes(shape, kind), 0, -len(period)):
                file.write(period[:left])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    write(options.output, json.loads((options.model / "config.json").read_text()), options.recipe)


if __name__ == "__main__":
    main()
