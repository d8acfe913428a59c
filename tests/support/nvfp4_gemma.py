"""Writes a seeded random checkpoint laid out like nvidia/Gemma-4-26B-A4B-NVFP4, for its config:
experts one by one in ModelOpt's NVFP4, and all else in bf16. Needs torch alone."""

import json
import struct
from concurrent.futures import ThreadPoolExecutor

import torch

PREFIX = "model.language_model."
DTYPES = {
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.uint8: "U8",
    torch.float8_e4m3fn: "F8_E4M3",
}
NORMS = [
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "pre_feedforward_layernorm_2",
    "post_feedforward_layernorm",
    "post_feedforward_layernorm_1",
    "post_feedforward_layernorm_2",
]
E2M1_RMS = 2.93  # of uniformly random codes


class Maker:
    def __init__(self, seed):
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.generator = torch.Generator(self.device).manual_seed(seed)

    def draw(self, function, *arguments, **options):
        return function(*arguments, generator=self.generator, device=self.device, **options)

    def normal(self, *shape, centre=0.0, spread=1.0):
        return self.draw(torch.randn, shape, dtype=torch.bfloat16).mul_(spread).add_(centre).cpu()

    def matrix(self, rows, columns):
        return self.normal(rows, columns, spread=columns**-0.5)

    def vector(self, size, centre=1.0):
        return self.normal(size, centre=centre, spread=0.1 * centre)

    def experts(self, part, count, rows, columns):
        """Every code is valid, so random bytes are a random matrix."""
        codes = self.draw(torch.randint, 256, (count, rows, columns // 2), dtype=torch.uint8).cpu()
        scales = 128 + 256 * self.draw(torch.rand, (count, rows, columns // 16))
        stacks = {
            "weight": codes,
            "weight_scale": scales.to(torch.float8_e4m3fn).cpu(),
            "weight_scale_2": torch.full((count,), columns**-0.5 / (256 * E2M1_RMS)),
            "input_scale": torch.full((count,), 16 / (448 * 6)),
        }
        return {
            f"experts.{e}.{part}.{suffix}": stack[e]
            for suffix, stack in stacks.items()
            for e in range(count)
        }


def layer_tensors(text, index, make):
    width, dense, inner = (
        text[f"{key}_size"] for key in ("hidden", "intermediate", "moe_intermediate")
    )
    types = text.get("layer_types")
    full = types[index] == "full_attention" if types else index % 6 == 5
    full |= index == text["num_hidden_layers"] - 1
    size = text["global_head_dim" if full else "head_dim"]
    queries = size * text["num_attention_heads"]
    keys = size * text["num_global_key_value_heads" if full else "num_key_value_heads"]
    count = text["num_experts"]

    matrices = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (dense, width),
        "mlp.up_proj": (dense, width),
        "mlp.down_proj": (width, dense),
        "router.proj": (count, width),
    } | ({} if full else {"self_attn.v_proj": (keys, width)})
    tensors = {f"{name}.weight": make.matrix(*shape) for name, shape in matrices.items()}
    tensors |= {f"{name}.weight": make.vector(width) for name in NORMS}
    tensors |= {f"self_attn.{n}_norm.weight": make.vector(size, 1.25 * size**-0.25) for n in "qk"}
    tensors["router.scale"] = make.vector(width, width**0.5)
    tensors["router.per_expert_scale"] = make.vector(count)
    tensors["layer_scalar"] = torch.ones(1, dtype=torch.bfloat16)
    tensors |= make.experts("gate_proj", count, inner, width)
    tensors |= make.experts("up_proj", count, inner, width)
    tensors |= make.experts("down_proj", count, width, inner)
    return {f"{PREFIX}layers.{index}.{name}": tensor for name, tensor in tensors.items()}


def end_tensors(text, make):
    """The embedding outweighs the layers, so that tokens stay distinct and spread over the
    experts. A final norm of both signs keeps the tied head from merely repeating its token."""
    width = text["hidden_size"]
    spread = 8 * (text["num_hidden_layers"] / width) ** 0.5
    return {
        f"{PREFIX}embed_tokens.weight": make.normal(text["vocab_size"], width, spread=spread),
        f"{PREFIX}norm.weight": make.normal(width, spread=2 / (spread * width**0.5)),
    }


def write_shard(path, tensors):
    """As safetensors does, but from views and without holding up other threads."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    header, end = {}, 0
    for name, tensor in ordered:
        start, end = end, end + tensor.nbytes
        header[name] = {
            "dtype": DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, tensor in ordered:
            file.write(tensor.reshape(-1).view(torch.uint8).numpy())


def write(folder, config):
    """The index comes last, and so marks a whole checkpoint."""
    text = config["text_config"]
    n_shards = text["num_hidden_layers"] + 1
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))

    def shard(index):
        make = Maker(seed=index)
        tensors = layer_tensors(text, index - 1, make) if index else end_tensors(text, make)
        name = f"model-{index + 1:05}-of-{n_shards:05}.safetensors"
        write_shard(folder / name, tensors)
        return dict.fromkeys(tensors, name)

    with ThreadPoolExecutor(8) as pool:
        places = {
            key: name for part in pool.map(shard, range(n_shards)) for key, name in part.items()
        }
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    torch.cuda.empty_cache()
