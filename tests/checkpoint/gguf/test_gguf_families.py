"""A file from llama.cpp's converter gives transformers' logits for the original checkpoint."""

import json
import re

import gguf
import numpy as np
import pytest
from support import drafting, families, millrace, mtp, oracle, ranks, refusal
from support.gguf_converter import convert
from support.oracle import ABSENT, Reference, our_logits, random_ids

WINDOWED, FULL = "sliding_attention", "full_attention"
SMALL = {"hidden_size": 96, "intermediate_size": 96, "num_attention_heads": 4}
# With one key head, or as many as value heads, the converter's order would be the original.
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "type": "longrope",
    "short_factor": np.linspace(1, 2, 32).tolist(),
    "long_factor": np.linspace(1.5, 30, 32).tolist(),
}
# A GGUF file has no place for other values of these.
GEMMA2 = {"query_pre_attn_scalar": 64, "rope_theta": 10000.0}
GEMMA3 = {"query_pre_attn_scalar": 64, "sliding_window_pattern": 6, "num_hidden_layers": 7}

# The family, its settings, and the converter's.
CASES = {
    "llama-3": ("llama", {"rope_scaling": LLAMA3, "tie_word_embeddings": True}, {}),
    "llama-biased-fused": (
        "llama",
        {"attention_bias": True, "mlp_bias": True},
        {"fuse_qkv": True, "outtype": "F32"},
    ),
    "mixtral": ("mixtral", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, {}),
    "qwen2-yarn": ("qwen2", {"rope_scaling": YARN | {"beta_fast": 8.0}}, {}),
    "qwen3": ("qwen3", {}, {}),
    "qwen3-moe-fused": ("qwen3_moe", {}, {"fuse_qkv": True}),
    "qwen3.5": ("qwen3_5_text", DELTA, {}),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA, {"fuse_gate_up_exps": True}),
    "phi3-window": (
        "phi3",
        {"hidden_size": 192, "num_attention_heads": 2, "sliding_window": 21},
        {},
    ),
    "gemma2": ("gemma2", GEMMA2, {}),
    "gemma3": ("gemma3_text", GEMMA3, {}),
    "gemma4-shared-kv-layer-inputs": (
        "gemma4_text",
        {
            "num_hidden_layers": 4,
            "layer_types": [WINDOWED, FULL, WINDOWED, FULL],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 24,
            "vocab_size_per_layer_input": oracle.VOCABULARY,
        },
        {},
    ),
    "gemma4-experts": ("gemma4_text", families.GEMMA4_EXPERTS, {}),
    "gpt-oss": ("gpt_oss", {"rope_scaling": YARN | {"truncate": False}}, {}),
}


def for_device(device, family, settings):
    """In 16 bits, a near tie would choose other experts. So there all of them are chosen."""
    counts = (families.SETTINGS[family] | settings).keys() & {"num_experts", "num_local_experts"}
    return settings | dict.fromkeys(counts if device != "cpu" else (), 2)


@pytest.fixture
def untuned(kernel_cache):
    return "--cache-dir", kernel_cache, "--tuning", "off"


def check(file, folder, device, *options, count=40):
    reference = Reference(folder, random_ids(count))
    ours = our_logits(file, reference.ids, "--device", device, *options, prefill=count - 6)
    reference.check(ours, device)
    return reference


@pytest.mark.parametrize("case", CASES)
def test_logits_are_those_of_the_original(case, device, untuned, llama_cpp_source, tmp_path):
    family, settings, options = CASES[case]
    settings = for_device(device, family, SMALL | settings)
    folder = families.make_checkpoint(tmp_path, family, **settings)
    file = convert(llama_cpp_source, folder, tmp_path / "model.gguf", **options)
    check(file, folder, device, *untuned)


@pytest.mark.parametrize("case, expected", [("qwen3", "f16"), ("gemma3", "bf16")])
def test_f16_files_compute_in_f16_unless_that_overflows(case, expected, llama_cpp_source, tmp_path):
    family, settings, _ = CASES[case]
    folder = families.make_checkpoint(tmp_path, family, **SMALL | settings)
    file = convert(llama_cpp_source, folder, tmp_path / "model.gguf", outtype="F16")
    report = json.loads(millrace("inspect", file, "--json", "--device", "cuda"))
    assert report["activation_dtype"] == expected


def test_longrope_has_both_sets_of_factors_and_a_partial_width(llama_cpp_source, tmp_path):
    settings = {"rope_scaling": LONGROPE, "partial_rotary_factor": 2 / 3}
    settings |= {"original_max_position_embeddings": 32, "max_position_embeddings": 256}
    folder = families.make_checkpoint(tmp_path, "phi3", **settings)
    file = convert(llama_cpp_source, folder, tmp_path / "model.gguf")
    for count in (32, 33):
        check(file, folder, "cpu", count=count)


def test_gemma_of_27b_layers_scales_scores_by_its_width(llama_cpp_source, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "head_dim": 16, "num_attention_heads": 2}
    settings = GEMMA2 | sizes | {"num_hidden_layers": 46, "query_pre_attn_scalar": 8}
    folder = families.make_checkpoint(tmp_path, "gemma2", **settings)
    check(convert(llama_cpp_source, folder, tmp_path / "model.gguf"), folder, "cpu", count=10)


# ---- Quantised files

# The original's name, GGUF's, and their type. Matrices that are multiplied together differ.
TYPES = [
    ("embed_tokens", "token_embd", "Q8_0"),
    ("q_proj", "attn_q.", "Q4_0"),
    ("k_proj", "attn_k.", "Q5_1"),
    ("v_proj", "attn_v.", "Q8_0"),
    ("o_proj", "attn_output", "Q5_0"),
    ("in_proj_qkv", "attn_qkv.", "Q5_0"),
    ("in_proj_z", "attn_gate", "Q4_1"),
    ("in_proj_a", "ssm_alpha", "Q8_0"),
    ("out_proj", "ssm_out", "Q4_1"),
    ("mlp.gate_proj", "ffn_gate.", "Q4_0"),
    ("mlp.up_proj", "ffn_up.", "Q8_0"),
    ("shared_expert.", ("gate_shexp", "up_shexp", "down_shexp"), "Q8_0"),
    ("experts.", "_exps", "MXFP4"),
]
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
WIDE_EXPERTS = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
QUANTIZED = {
    "llama": WIDE,
    "qwen3_5_moe_text": WIDE | WIDE_EXPERTS | DELTA | {"num_experts": 3},
    "gpt_oss": WIDE | {"num_local_experts": 3},
}


def type_of(name):
    for _, parts, kind in TYPES:
        if name.endswith(".weight") and any(part in name for part in np.atleast_1d(parts)):
            return kind
    return None


def as_dequantized(name, tensor, family):
    import torch

    kind = next((gguf.GGMLQuantizationType[kind] for part, _, kind in TYPES if part in name), None)
    if kind is None or name.endswith("bias"):
        return tensor
    is_transposed = family == "gpt_oss" and "experts" in name
    rows = (tensor.mT if is_transposed else tensor).float().contiguous().numpy()
    rows = torch.from_numpy(gguf.dequantize(gguf.quantize(rows, kind), kind))
    return (rows.mT if is_transposed else rows).contiguous()


@pytest.mark.parametrize("family", QUANTIZED)
def test_mixed_types_give_their_dequantised_logits(
    family, device, untuned, llama_cpp_source, tmp_path
):
    config = families.config_of(family, **for_device(device, family, QUANTIZED[family]))
    tensors = families.published(config, oracle.random_tensors(config))
    original = oracle.write_checkpoint(tmp_path / "original", config, tensors)
    file = convert(llama_cpp_source, original, tmp_path / "model.gguf", type_of=type_of)
    decoded = {name: as_dequantized(name, tensor, family) for name, tensor in tensors.items()}
    folder = oracle.write_checkpoint(tmp_path / "decoded", config, decoded)
    reference = check(file, folder, device, *untuned)
    if device == "cpu":
        layouts = [{"tp": 2, "pp": 2} if family == "llama" else {"tp": 2}]
        ranks.check_logits(file, reference, layouts, device)
        assert json.loads(millrace("inspect", file, "--json", "--device", "cuda"))["supported"]


def test_an_experts_gate_and_up_may_differ(device, untuned, llama_cpp_source, tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    folder = families.make_checkpoint(tmp_path, "mixtral", **for_device(device, "mixtral", SMALL))
    types = {"blk.0.ffn_gate_exps.weight": "Q4_0", "blk.0.ffn_up_exps.weight": "Q8_0"}
    file = convert(llama_cpp_source, folder, tmp_path / "model.gguf", type_of=types.get)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if part := re.search(r"layers\.0\..*experts\.\d+\.(w1|w3)", name):
            kind = gguf.GGMLQuantizationType["Q4_0" if part[1] == "w1" else "Q8_0"]
            rows = gguf.dequantize(gguf.quantize(tensor.float().numpy(), kind), kind)
            tensors[name] = torch.from_numpy(rows)
    save_file(tensors, folder / "model.safetensors")
    check(file, folder, device, *untuned)


def test_an_fp8_cache_takes_the_files_scales(llama_cpp_source, tmp_path):
    import torch

    config = families.config_of("llama", **SMALL)
    scales = {
        f"model.layers.1.self_attn.{which}_proj.{which}_scale": torch.tensor(scale)
        for which, scale in (("k", 0.003), ("v", 0.002))  # small enough to clip
    }
    folder = oracle.write_checkpoint(tmp_path, config, oracle.random_tensors(config) | scales)
    file = convert(llama_cpp_source, folder, tmp_path / "model.gguf")
    ours, original = (
        our_logits(model, random_ids(20), "--device", "cpu", "--kv-dtype", "fp8")
        for model in (file, folder)
    )
    assert oracle.relative_error(ours, original) < 1e-4


# ---- MTP layers


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe_text"])
def test_mtp_layers_draft_as_in_the_original(family, llama_cpp_source, tmp_path):
    config = mtp.config_of(family, **SMALL | DELTA)
    head = mtp.random_head(config)
    tensors = families.published(config, oracle.random_tensors(config))
    folder = oracle.write_checkpoint(tmp_path, config, tensors | head)
    file = convert(llama_cpp_source, folder, tmp_path / "model.gguf")

    request = {"prompt": random_ids(20), "max_tokens": 4, "temperature": 0}
    ours, original = (
        drafting.run(model, [[request]], speculate="mtp", device="cpu")["rounds"]
        for model in (file, folder)
    )
    assert ours
    for one, other in zip(ours, original, strict=True):
        assert oracle.relative_error(one.logits, other.logits) < 1e-4
    for choice, drafter in (("auto", "MTP"), ("off", None)):
        ours, original = (
            json.loads(millrace("inspect", model, "--json", "--speculate", choice))
            for model in (file, folder)
        )
        assert (ours["drafter"], ours["parameters"]) == (drafter, original["parameters"])


# ---- Refusals


def reason(file):
    ids = file.with_name("ids.json")
    ids.write_text("[1, 2, 3]")
    message = refusal("score", file, "--ids", ids, "--device", "cpu")
    assert "config.json" not in message
    return message


@pytest.fixture(scope="module")
def small_files(llama_cpp_source, tmp_path_factory):
    files = {}
    for family, settings in (("llama", {}), ("qwen3_moe", {}), ("qwen3_5_text", DELTA)):
        folder = families.make_checkpoint(
            tmp_path_factory.mktemp(family), family, **SMALL | settings
        )
        file = convert(llama_cpp_source, folder, folder / "model.gguf", "F32", fuse_qkv=True)
        files[family] = gguf.GGUFReader(file)
    return files


def rewrite(reader, file, changes):
    """An array in `changes` is a tensor, and anything else a key's value."""
    items = {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    items |= {tensor.name: tensor.data for tensor in reader.tensors} | changes
    writer = gguf.GGUFWriter(file, items.pop("general.architecture"))
    for name, value in items.items():
        if isinstance(value, np.ndarray):
            writer.add_tensor(name, value)
        elif value is not ABSENT:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("llama", {"general.architecture": "deepseek2"}, '"deepseek2", which is not supported'),
        ("llama", {"general.architecture": "clip", "general.type": "mmproj"}, "an mmproj file"),
        ("llama", {"general.type": "adapter"}, "merge the adapter"),
        ("llama", {"llama.logit_scale": 2.0}, "llama.logit_scale is 2.0"),
        ("llama", {"prism.hadamard.version": 1}, "prism.hadamard.version is 1"),
        ("llama", {"llama.attention.causal": False}, "llama.attention.causal is false"),
        ("llama", {"llama.rope.dimension_count": 32}, "llama.rope.dimension_count is 32"),
        ("llama", {"llama.rope.scaling.type": "ntk\x1b"}, 'scaling.type is "ntk\\u001'),
        ("llama", {"llama.rope.freq_base": float("nan")}, "llama.rope.freq_base is"),
        ("llama", {"llama.block_count": ABSENT}, "llama.block_count is missing"),
        ("llama", {"llama.feed_forward_length": [96, 64]}, "all layers must have the same"),
        ("llama", {"llama.attention.head_count_kv": 3}, "divisor of llama.attention.head_count"),
        ("llama", {"rope_freqs.weight": ones(31)}, "rope_freqs.weight of 32 positive numbers"),
        ("llama", {"rope_freqs.weight": ones(32), "llama.rope.scale_linear": 2.0}, "another way"),
        ("llama", {"llama.block_count": 1}, "holds blk.1."),
        ("llama", {"output.bias": ones(1003)}, "holds output.bias"),
        ("llama", {"blk.1.ffn_up.weight": ABSENT}, "lacks blk.1.ffn_up.weight"),
        ("llama", {"blk.0.ffn_down.weight": ones(192, 48)}, "[192, 48], but the file's keys"),
        ("llama", {"blk.0.attn_qkv.weight": ones(576, 96)}, "attn_qkv.weight has the shape"),
        ("qwen3_moe", {"blk.0.ffn_up_exps.weight": ones(5, 88, 96)}, "for expert 5"),
        ("qwen3_moe", {"blk.0.ffn_up_exps.weight": ones(7, 88, 96)}, "[7, 88, 96]"),
        ("qwen3_moe", {"qwen3moe.expert_gating_func": 2}, "expert_gating_func is 2"),
        ("qwen3_5_text", {"blk.0.ssm_a": ones(6)}, "blk.0.ssm_a holds 1"),
    ],
)
def test_what_would_change_the_answer_is_refused(family, changes, words, small_files, tmp_path):
    assert words in reason(rewrite(small_files[family], tmp_path / "model.gguf", changes))
