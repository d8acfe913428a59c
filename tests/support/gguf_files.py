"""Tiny Llamas in GGUF, of random blocks, and their weights as the `gguf` package decodes them."""

import itertools

import gguf
import numpy as np

from support import oracle

TYPES = gguf.GGMLQuantizationType

# Where a block has its F16 scales.
SCALES = {
    "Q8_0": [0],
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
    "IQ3_S": [0],
}
NAMES = ["F32", "F16", "BF16", "MXFP4", *SCALES]

CONFIG = oracle.tiny_config(hidden_size=256, intermediate_size=512, num_attention_heads=4)
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "vocab_size": "vocab_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}


def random_rows(rng, name, rows, columns, size):
    """Stored rows whose values spread by about `size`. Any bytes with sane scales are valid."""
    kind = TYPES[name]
    values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if values == 1:
        return gguf.quantize(size * rng.standard_normal((rows, columns), np.float32), kind)
    blocks = rng.integers(256, size=(rows * columns // values, block_bytes), dtype=np.uint8)
    stored = blocks.reshape(rows, -1)
    if name == "MXFP4":
        blocks[:, 0] = 127 + round(np.log2(size / 4)) + rng.integers(-1, 2, len(blocks))
        return stored

    scales = rng.uniform(0.5, 1.5, (len(SCALES[name]), len(blocks), 1))
    scales *= rng.choice([-1, 1], scales.shape)
    for _ in range(2):  # the first measures the spread
        for at, each in zip(SCALES[name], scales, strict=True):
            blocks[:, at : at + 2] = each.astype(np.float16).view(np.uint8)
        scales *= size / gguf.dequantize(stored[:16], kind).std()
    return stored


def random_tensors(names, seed=0):
    """By GGUF's name: the stored rows, and their type. The matrices take the types in turn."""
    rng, turns = np.random.default_rng(seed), itertools.cycle(names)
    width, inner, vocabulary = (
        CONFIG[key] for key in ("hidden_size", "intermediate_size", "vocab_size")
    )
    kv = CONFIG["num_key_value_heads"] * CONFIG["head_dim"]
    layer = {"attn_norm": (width,), "ffn_norm": (width,), "attn_output": (width, width)}
    layer |= {"attn_q": (width, width), "attn_k": (kv, width), "attn_v": (kv, width)}
    layer |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    shapes = {"token_embd": (vocabulary, width), "output": (vocabulary, width)}
    shapes["output_norm"] = (width,)
    for i in range(CONFIG["num_hidden_layers"]):
        shapes |= {f"blk.{i}.{name}": shape for name, shape in layer.items()}

    tensors = {}
    for name, shape in shapes.items():
        if len(shape) == 1:
            kind, stored = "F32", 1 + 0.25 * rng.standard_normal(shape, np.float32)
        else:
            size = 0.3 if name == "token_embd" else shape[1] ** -0.5
            size *= 1.7 if name.endswith(("attn_q", "attn_k")) else 1
            kind = next(turns)
            stored = random_rows(rng, kind, *shape, size)
        tensors[name + ".weight"] = stored, TYPES[kind]
    return tensors


def write(path, tensors, alignment=None, **options):
    """Returns the paths of the file or its parts. `options` are GGUFWriter's."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    for ours, theirs in KEYS.items():
        add = writer.add_uint32 if isinstance(CONFIG[theirs], int) else writer.add_float32
        add("llama." + ours, CONFIG[theirs])
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, (stored, kind) in tensors.items():
        writer.add_tensor(name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


def write_decoded(folder, tensors):
    """The same model as a Hugging Face folder, in f32."""
    import torch

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, CONFIG["num_hidden_layers"])
    decoded = {}
    for name in oracle.parameter_shapes(CONFIG):
        values = gguf.dequantize(*tensors[names.get_name(name, [".weight"])])
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # RoPE's pairs are stored adjacent
            pairs = values.reshape(-1, CONFIG["head_dim"] // 2, 2, values.shape[1])
            values = pairs.swapaxes(1, 2).reshape(values.shape)
        decoded[name] = torch.tensor(values)
    return oracle.write_checkpoint(folder, CONFIG, decoded)
