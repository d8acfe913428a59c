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
MISTRAL = families.MISTRAL_ROPE["rope_parameters"] | {"mscale": 1.0}
DEEPSEEK = {"rope_scaling": families.YARN | {"type": "yarn", "mscale": 0.6}}
LLAMA4 = {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1}
# The converter needs these spelt out.
LATENT = {"num_key_value_heads": 4, "norm_topk_prob": True}
MAMBA = {"mamba_expand": 4, "mamba_n_groups": 2, "mamba_d_conv": 4}
NEMOTRON = {"conv_kernel": 4, "ssm_state_size": 128, "mamba_head_dim": 64, "norm_topk_prob": True}
NEMOTRON_DENSE = dict.fromkeys([*families.ROUTED, "moe_shared_expert_intermediate_size"], ABSENT)
LFM2 = {"conv_L_cache": 4, "layer_types": ["conv", FULL], "hidden_size": 128}
LAGUNA = families.SETTINGS["laguna"]["rope_parameters"]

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
    "gemma4-unified": ("gemma4_unified", {}, {}),
    "qwen2.5-vl": ("qwen2_5_vl", {"hidden_size": 128}, {}),
    "qwen3-vl": ("qwen3_vl", {}, {}),
    "qwen3-vl-moe": ("qwen3_vl_moe", {}, {}),
    "qwen3-next": ("qwen3_next", {"linear_conv_kernel_dim": 4}, {}),
    "ministral3": ("mistral3", {"inner": "ministral3", "rope_parameters": MISTRAL}, {}),
    "mistral4": (
        "mistral3",
        LATENT | {"inner": "mistral4", "rope_parameters": MISTRAL | {"llama_4_scaling_beta": 0.1}},
        {},
    ),
    "deepseek-v2": ("deepseek_v2", LATENT | DEEPSEEK | {"norm_topk_prob": False}, {}),
    "deepseek-v3": ("deepseek_v3", LATENT | DEEPSEEK | {"scoring_func": "sigmoid"}, {}),
    "glm-4.7-flash": ("glm4_moe_lite", LATENT, {}),
    "glm-4.5": ("glm4_moe", {"norm_topk_prob": True}, {}),
    "granite": ("granite", {"hidden_size": 128}, {}),
    "granite-hybrid": ("granitemoehybrid", MAMBA | {"num_attention_heads": 6}, {}),
    "granite-4-dense": (
        "granitemoehybrid",
        MAMBA
        | {
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "layer_types": ["attention"] * 2,
            "position_embedding_type": "rope",
            "hidden_size": 128,
            "mamba_expand": 3,
        },
        {},
    ),
    "nemotron-h": (
        "nemotron_h",
        NEMOTRON | NEMOTRON_DENSE | {"hybrid_override_pattern": "M-*-"},
        {},
    ),
    "nemotron-h-moe": (
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "ME*E", "moe_latent_size": 64},
        {},
    ),
    "lfm2": (
        "lfm2",
        LFM2 | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0},
        {},
    ),
    "lfm2-moe": ("lfm2_moe", LFM2 | {"routed_scaling_factor": 1.0}, {}),
    "laguna": (
        "laguna",
        {
            "gating": True,
            "mlp_layer_types": ["dense", "sparse"],
            "rope_parameters": LAGUNA | {FULL: LAGUNA[FULL] | {"attention_factor": 1.1}},
        },
        {},
    ),
    "llama4": ("llama4", LLAMA4, {}),
    "muse-glimmer": ("muse_glimmer", {"post_norm_eps": 1e-8, "layer_types": [WINDOWED, FULL]}, {}),
}


def for_device(device, family, settings):
    """In 16 bits, a near tie would choose other experts. So there all of them are chosen."""
    config = families.config_of(family, **settings)
    text = config.get("text_config", config)
    counts = [
        key for key in ("num_experts", "num_local_experts", "n_routed_experts") if text.get(key)
    ]
    if device == "cpu" or not counts:
        return settings
    groups = {"n_group": 1} if "n_group" in text else {}
    return settings | dict.fromkeys(counts, text.get("num_experts_per_tok", 2)) | groups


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
    # So that a shape which no GPU takes shows without one.
    assert json.loads(millrace("inspect", file, "--json", "--device", "cuda"))["reason"] is None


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


def in_q4_0(rows):
    import torch

    kind = gguf.GGMLQuantizationType.Q4_0
    return torch.from_numpy(
        gguf.dequantize(gguf.quantize(rows.float().contiguous().numpy(), kind), kind)
    )


def up_projection_in_q4_0(matrix):
    """The converter splits it, and transposes the keys' part, before anything is quantised."""
    import torch

    keys, values = matrix.unflatten(0, (4, -1)).split([64, 48], 1)
    return torch.cat([in_q4_0(keys.mT).mT, in_q4_0(values)], 1).flatten(0, 1).contiguous()


@pytest.mark.parametrize(
    ("case", "stored", "module", "decode"),
    [
        ("qwen3-next", ("ssm_ba",), "in_proj_ba", in_q4_0),
        ("glm-4.7-flash", ("attn_k_b", "attn_v_b"), "kv_b_proj", up_projection_in_q4_0),
    ],
)
def test_matrices_that_are_taken_apart_may_be_quantised(
    case, stored, module, decode, llama_cpp_source, tmp_path
):
    from safetensors.torch import load_file, save_file

    family, settings, _ = CASES[case]
    folder = families.make_checkpoint(tmp_path, family, **SMALL | settings)
    types = {f"blk.{i}.{name}.weight": "Q4_0" for i in range(2) for name in stored}
    file = convert(llama_cpp_source, folder, tmp_path / "model.gguf", type_of=types.get)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: decode(tensor) for name, tensor in tensors.items() if module in name}
    save_file(tensors, folder / "model.safetensors")
    ranks.check_logits(file, check(file, folder, "cpu"), [{"tp": 2}], "cpu")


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


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe_text", "glm4_moe", "glm4_moe_lite"])
def test_mtp_layers_draft_as_in_the_original(family, llama_cpp_source, tmp_path):
    config = mtp.config_of(family, **SMALL | (LATENT if "glm" in family else DELTA))
    folder = mtp.write_checkpoint(tmp_path, config, mtp.random_head(config))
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
    others = [CASES[case][:2] for case in ("deepseek-v3", "nemotron-h-moe", "muse-glimmer")]
    for family, settings in (("llama", {}), ("qwen3_moe", {}), ("qwen3_5_text", DELTA), *others):
        folder = families.make_checkpoint(
            tmp_path_factory.mktemp(family), family, **SMALL | settings
        )
        file = convert(
            llama_cpp_source,
            folder,
            folder / "model.gguf",
            "F32",
            fuse_qkv=family in ("llama", "qwen3_moe", "qwen3_5_text"),
        )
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


@pytest.mark.parametrize("case", ["qwen3-next", "deepseek-v2"])
def test_earlier_converters_left_these_matrices_whole(case, llama_cpp_source, tmp_path):
    from safetensors.torch import load_file

    family, settings, _ = CASES[case]
    folder = families.make_checkpoint(tmp_path, family, **SMALL | settings)
    file = convert(llama_cpp_source, folder, tmp_path / "new.gguf", "F32")
    tensors = {
        name: t.float().numpy() for name, t in load_file(folder / "model.safetensors").items()
    }
    if family == "qwen3_next":
        changes = dict.fromkeys(["blk.0.attn_qkv.weight", "blk.0.attn_gate.weight"], ABSENT)
        changes["blk.0.ssm_in.weight"] = tensors["model.layers.0.linear_attn.in_proj_qkvz.weight"]
    else:
        sizes = {"head_count_kv": 4, "key_length": 96, "value_length": 48}
        sizes |= dict.fromkeys(["key_length_mla", "value_length_mla"], ABSENT)
        changes = {f"deepseek2.attention.{key}": size for key, size in sizes.items()}
        for i in range(2):
            changes |= {f"blk.{i}.attn_{part}_b.weight": ABSENT for part in "kv"}
            changes[f"blk.{i}.attn_kv_b.weight"] = tensors[
                f"model.layers.{i}.self_attn.kv_b_proj.weight"
            ]
    check(rewrite(gguf.GGUFReader(file), tmp_path / "old.gguf", changes), folder, "cpu")


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("llama", {"general.architecture": "falcon"}, '"falcon", which is not supported'),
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
        ("deepseek_v3", {"deepseek2.expert_gating_func": 3}, "expert_gating_func is 3"),
        ("deepseek_v3", {"deepseek2.expert_group_count": 3}, "deepseek2.expert_group_count is 3"),
        (
            "deepseek_v3",
            {"deepseek2.expert_group_used_count": ABSENT},
            "group_used_count is missing",
        ),
        ("deepseek_v3", {"deepseek2.attention.temperature_scale": 0.5}, "temperature_scale is 0.5"),
        ("deepseek_v3", {"deepseek2.rope.scaling.type": "linear"}, "be scaled by yarn"),
        ("nemotron_h", {"nemotron_h_moe.feed_forward_length": 88}, "0 in a layer that attends"),
        ("nemotron_h", {"nemotron_h_moe.attention.head_count_kv": [1, 0, 2, 0]}, "the same, or 0"),
        (
            "nemotron_h",
            {"nemotron_h_moe.ssm.group_count": 4},
            "nemotron_h_moe.ssm.group_count is 4",
        ),
        ("muse_glimmer", {"blk.1.attn_q_norm.weight": ones(64)}, "one positive number throughout"),
    ],
)
def test_what_would_change_the_answer_is_refused(family, changes, words, small_files, tmp_path):
    assert words in reason(rewrite(small_files[family], tmp_path / "model.gguf", changes))
