"""Tiny quantised models of the families beyond Llama, above all those with experts, in each way
that they are published.

A case is two folders: `stored`, which each format's library wrote, and `decoded`, a plain f32 model
of the values that the library reads back, which is what transformers runs.
"""

import dataclasses
import re
from collections.abc import Callable

from support import families, oracle
from support.dialects.cases import (
    CASES,
    INPUT_SCALE,
    NVFP4,
    NVFP4_INPUT_SCALE,
    compressed_settings,
    gptq,
    modelopt,
    writer,
)

SIZES = {
    "vocab_size": 52,
    "hidden_size": 256,
    "num_attention_heads": 8,  # for 8 ranks
    "num_key_value_heads": 1,
    "head_dim": 64,
}
DELTA = {"linear_num_value_heads": 8, "linear_value_head_dim": 64}
# Half of a fused matrix ends inside a block of 128 rows.
EXPERTS = {"moe_intermediate_size": 192}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 192}
GEMMA = families.GEMMA4_EXPERTS | EXPERTS | {"intermediate_size": 64}
DENSE = {"intermediate_size": 256}
GPT_OSS = {"intermediate_size": 96}
NEMOTRON = EXPERTS | {
    "num_hidden_layers": 2,
    "hybrid_override_pattern": "*E",
    "moe_shared_expert_intermediate_size": 384,
}


# ---- Layouts: from transformers' own, which has fused stacks, to the stored names ----------------


def unchanged(tensors):
    return tensors


def as_modules(tensors):
    """Stacks keep their shape, and take names that end as a module's do."""
    return families.renamed(tensors, r"(experts\.\w+_proj)$", r"\1.weight")


def gpt_oss_rows(tensors):
    stacks = {name: value.mT for name, value in tensors.items() if name.endswith("_proj")}
    return as_modules(tensors | stacks)


def as_parameters(tensors):
    """Tensors of a stack are parameters beside it: gate_up_proj, gate_up_proj_scales, ..."""
    tensors = families.renamed(tensors, r"(experts\.\w+_proj)\.weight(?!_scale_2)", r"\1")
    return families.renamed(tensors, r"(experts\.\w+_proj)\.", r"\1_")


def qwen_vl_input_major(tensors):
    """Qwen3-VL's FP8 release transposes each stack, and its grid of scales too."""
    tensors = families.renamed(as_parameters(tensors), "^model", "model.language_model")
    return {name: value.mT if value.ndim == 3 else value for name, value in tensors.items()}


def mlx_layout(tensors):
    """As mlx-lm holds a model."""
    hybrid = any("conv1d" in name for name in tensors)
    laid_out = {}
    for name, tensor in tensors.items():
        path, _, last = name.rpartition(".")
        if path.endswith("experts"):
            path = re.sub(r"mlp\.experts$", "mlp.switch_mlp", path)
            path = re.sub(r"\.experts$", ".experts.switch_glu", path)
            parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
            for part, stack in zip(parts, tensor.chunk(len(parts), 1), strict=True):
                laid_out[f"{path}.{part}.weight"] = stack
        elif "conv1d" in name:
            laid_out[name] = tensor.mT
        elif hybrid and name.endswith("norm.weight") and "linear_attn" not in name:
            laid_out[name] = tensor.float() + 1
        else:
            laid_out[name] = tensor
    return laid_out


def mlx_names(tensors):
    tensors = families.renamed(tensors, r"^model\.", "language_model.model.")
    return families.renamed(tensors, r"^lm_head", "language_model.lm_head")


@dataclasses.dataclass(frozen=True)
class Case:
    family: str
    model: dict  # keys of config.json
    settings: dict  # the quantization_config
    writers: dict[str, Callable]  # by a pattern in a matrix's name; the first that is found counts
    formats: set  # that inspect must report, beside bf16
    lay_out: Callable = families.one_by_one
    rename: Callable | None = None  # the written tensors; by default as the family is published
    input_scale: float | None = None  # beside each quantised matrix
    on_gpu: bool = False


def dense(name, pattern=r"\.experts\."):
    """The settings and the writer of a case of cases.py."""
    return CASES[name].settings, {pattern: CASES[name].write}


LAYERS = r"_proj\.weight"
NEXT_LAYERS = r"_proj\.weight|in_proj_qkvz"
MLX_WRITERS = {
    r"gate\.weight|router\.proj": writer("mlx", 8, 64),
    r"proj|embed_tokens|lm_head": writer("mlx", 4, 64),
}
MLX = {"bits": 4, "group_size": 64}, MLX_WRITERS, {"uint4-g64-offsets", "uint8-g64-offsets"}
DENSE_MLX = *MLX[:2], {"uint4-g64-offsets"}

# fmt: off
EXPERT_CASES = {
    "qwen3-fp8-block": Case("qwen3_moe", EXPERTS, *dense("fp8-block", LAYERS), {"e4m3-b128x128"},
                            on_gpu=True),
    "qwen3-nvfp4": Case("qwen3_moe", EXPERTS, *dense("modelopt-nvfp4", LAYERS), {"e2m1-g16"},
                        input_scale=NVFP4_INPUT_SCALE),
    "qwen3-awq": Case("qwen3_moe", {"moe_intermediate_size": 256}, *dense("awq", LAYERS),
                      {"uint4-g128-zeros"}),
    "qwen3-gptq": Case("qwen3_moe", EXPERTS, gptq(4, 64, sym=False),
                       {r"experts\.[02]\.": writer("gptqmodel", 4, 64, 1, True),  # one zero point
                        LAYERS: writer("gptqmodel", 4, 64, 1)}, {"uint4-g64-zeros"}, on_gpu=True),
    "qwen3-mlx": Case("qwen3_moe", EXPERTS, *MLX, mlx_layout, unchanged),
    "mixtral-fp8-static": Case("mixtral", GPT_OSS, *dense("fp8-static", LAYERS), {"e4m3"},
                               input_scale=INPUT_SCALE),
    "mixtral-w4a16": Case("mixtral", {"intermediate_size": 256}, *dense("ct-w4a16", LAYERS),
                          {"uint4-g128"}),
    "gpt-oss-mxfp4": Case("gpt_oss", GPT_OSS, *dense("mxfp4"), {"e2m1-g32"}, gpt_oss_rows,
                          as_parameters, on_gpu=True),
    "gemma4-nvfp4": Case("gemma4", GEMMA, *dense("modelopt-nvfp4"), {"e2m1-g16"},
                         input_scale=NVFP4_INPUT_SCALE, on_gpu=True),
    "gemma4-fp8-dynamic": Case("gemma4", GEMMA, *dense("ct-fp8-dynamic", LAYERS), {"e4m3"}),
    "gemma4-fp8-block-fused": Case("gemma4_text", GEMMA, *dense("fp8-block"),
                                   {"e4m3-g128", "e4m3-b128x128"}, as_modules, as_parameters),
    "gemma4-mlx": Case("gemma4", GEMMA, *MLX, mlx_layout, mlx_names),
    "qwen3.5-nvfp4-fused": Case("qwen3_5_moe_text", SHARED, modelopt("W4A16_NVFP4"),
                                {r"\.experts\.": writer("modelopt_nvfp4")}, {"e2m1-g16"},
                                as_modules, as_parameters),
    "qwen3.5-mixed": Case("qwen3_5_moe", SHARED, modelopt("MIXED_PRECISION"),
                          {r"experts?\.": writer("modelopt_nvfp4"),
                           r"_proj(_qkv|_z)?\.": writer("modelopt_fp8", "tensor")},
                          {"e2m1-g16", "e4m3"}),
    "qwen3.5-ct-nvfp4": Case("qwen3_5_moe", SHARED,
                             compressed_settings("nvfp4-pack-quantized",
                                                 group_0={"targets": ["Linear"], "weights": NVFP4}),
                             {LAYERS: writer("compressed", **NVFP4)}, {"e2m1-g16"}),
    "qwen3.5-mlx": Case("qwen3_5_moe", SHARED, *MLX, mlx_layout, mlx_names, on_gpu=True),
    "qwen3-vl-fp8-block": Case("qwen3_vl_moe", {"moe_intermediate_size": 384},
                               *dense("fp8-block", LAYERS), {"e4m3-b128x128"}, as_modules,
                               qwen_vl_input_major),
    # The first's shared expert runs as two routed ones, and the second's as an MLP.
    "nemotron-nvfp4": Case("nemotron_h", NEMOTRON, *dense("modelopt-nvfp4", LAYERS), {"e2m1-g16"},
                           input_scale=NVFP4_INPUT_SCALE),
    "nemotron-mixed": Case("nemotron_h", NEMOTRON, modelopt("MIXED_PRECISION"),
                           {r"\.experts\.": writer("modelopt_nvfp4"),
                            LAYERS: writer("modelopt_fp8", "tensor")}, {"e2m1-g16", "e4m3"}),
    # Their rows are regrouped inside blocks of scales, and under a permutation of the inputs.
    "qwen3-next-fp8-block": Case("qwen3_next", SHARED | DELTA, *dense("fp8-block", NEXT_LAYERS),
                                 {"e4m3-b128x128", "e4m3-b64x128", "e4m3-b32x128"}),
    "qwen3-next-gptq-act-order": Case("qwen3_next", SHARED | DELTA,
                                      *dense("gptq-8-act-order", r"in_proj_"),
                                      {"uint8-g64-zeros-permuted"}),
    "glm4-fp8-dynamic": Case("glm4_moe", EXPERTS, *dense("ct-fp8-dynamic", LAYERS), {"e4m3"}),
    # No experts, but matrices that are divided in the same way.
    "phi3-fp8-block": Case("phi3", {"intermediate_size": 192}, *dense("fp8-block", LAYERS),
                           {"e4m3-g128", "e4m3-b128x128"}, unchanged),
    "phi3-gptq-act-order": Case("phi3", {"intermediate_size": 192},
                                gptq(4, 64, sym=False, desc_act=True),
                                {LAYERS: writer("gptqmodel", 4, 64, 1, order="own")},
                                {"uint4-g64-zeros-permuted"}, unchanged),
    # Dense families other than Llama, in the formats that they are mostly published in.
    "mistral-gptq": Case("mistral", DENSE, *dense("gptq-v1", LAYERS), {"uint4-g128-zeros"}),
    "qwen2-awq": Case("qwen2", DENSE, *dense("awq", LAYERS), {"uint4-g128-zeros"}),
    "qwen3-dense-fp8-block": Case("qwen3", DENSE, *dense("fp8-block", LAYERS), {"e4m3-b128x128"}),
    "qwen3-dense-nf4": Case("qwen3", DENSE, *dense("bnb-nf4-nested", LAYERS), {"table4-g64"}),
    "qwen3-dense-mlx": Case("qwen3", DENSE, *DENSE_MLX, mlx_layout, unchanged),
    "qwen3.5-dense-mixed": Case("qwen3_5", DENSE, modelopt("MIXED_PRECISION"),
                                {r"mlp\.": writer("modelopt_nvfp4"),
                                 r"_proj(_qkv|_z)?\.": writer("modelopt_fp8", "tensor")},
                                {"e2m1-g16", "e4m3"}),
    "qwen3.5-dense-mlx": Case("qwen3_5", DENSE, *DENSE_MLX, mlx_layout, mlx_names),
    "gemma3-w4a16": Case("gemma3", DENSE, *dense("ct-w4a16", LAYERS), {"uint4-g128"}),
    "gemma3-nf4": Case("gemma3", DENSE, *dense("bnb-nf4-nested", LAYERS), {"table4-g64"}),
}
# fmt: on


def write_matrices(write, tensor):
    """A matrix, or a stack of them."""
    import torch

    if tensor.ndim == 2:
        return write(tensor.contiguous())
    parts, values = zip(*(write(matrix.contiguous()) for matrix in tensor), strict=True)
    return {key: torch.stack([part[key] for part in parts]) for key in parts[0]}, torch.stack(
        values
    )


def quantize(case, plain):
    """Gives the stored tensors, and the decoded ones in transformers' layout."""
    import torch

    # Laying out the elements' own indices shows where each decoded value belongs.
    decoded = torch.cat([tensor.float().flatten() for tensor in plain.values()])
    sizes = [tensor.numel() for tensor in plain.values()]

    def shaped(flat):
        pieces = zip(plain.items(), flat.split(sizes), strict=True)
        return {name: piece.reshape(tensor.shape) for (name, tensor), piece in pieces}

    places, stored = case.lay_out(shaped(torch.arange(len(decoded)))), {}
    for name, tensor in case.lay_out(plain).items():
        write = next((w for pattern, w in case.writers.items() if re.search(pattern, name)), None)
        if not write or tensor.ndim == 1 or not name.endswith(".weight"):
            stored[name] = tensor
            continue
        parts, decoded[places[name]] = write_matrices(write, tensor)
        parts |= {"input_scale": torch.tensor(case.input_scale)} if case.input_scale else {}
        stored |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
    return stored, shaped(decoded)


def copies(tensors):
    return {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}


def build(folder, case):
    delta = DELTA if case.family.startswith("qwen3_5") else {}
    config = families.config_of(case.family, **SIZES | delta | case.model)
    stored, decoded = quantize(case, oracle.random_tensors(config))
    stored = case.rename(stored) if case.rename else families.with_published_names(config, stored)
    quantized = config | {"quantization_config": case.settings}
    oracle.write_checkpoint(folder / "stored", quantized, copies(stored))
    oracle.write_checkpoint(folder / "decoded", config, copies(families.published(config, decoded)))
    return folder
