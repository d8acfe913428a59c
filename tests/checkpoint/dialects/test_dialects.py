"""Each dialect's matrices against its own library, and what happens when they are damaged."""

import dataclasses
import json

import numpy as np
import pytest
from support import millrace, oracle, refusal
from support.dialects.cases import CASES, compressed_settings, fp8, gptq, modelopt, scheme, writer
from support.dialects.fixtures import MODEL, save, write_module
from support.dialects.matrix import MODULE, assert_same_values, random_matrix, read, refused

SHAPE = (128, 256)
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def write(case, shape=SHAPE):
    return write_module(case, case.write, MODULE, random_matrix(*shape))


@every_case
def test_values_are_those_that_the_library_decodes(case, tmp_path):
    for shape in case.sizes:
        stored, values = write(case, shape)
        assert_same_values(read(save(tmp_path, case, {}, stored), shape)[0], values)


@every_case
def test_a_matrix_is_held_in_its_simplest_form(case, tmp_path):
    _, held = read(save(tmp_path, case, {}, write(case)[0]), SHAPE)
    assert f"{held['format']} {held['scale_type']}".strip() == case.format
    assert held["in_file"] == case.in_place


@every_case
def test_a_missing_cut_or_extra_tensor_is_named(case, tmp_path):
    import torch

    stored, _ = write(case)
    norm = {"model.norm.weight": torch.ones(256)}  # so that no file is left empty
    optional = ["bias", "weight_format", "weight_shape", "g_idx"]
    optional += ["input_scale"] * case.name.startswith("modelopt")
    for name, tensor in stored.items():
        suffix = name.removeprefix(f"{MODULE}.")
        others = norm | {key: value for key, value in stored.items() if key != name}
        if suffix not in optional:
            # With nothing to go by, a scale may be missed under another of its names.
            expected = name.removesuffix("_inv").replace("activation_scale", "input_scale")
            assert expected in refused(save(tmp_path, case, {}, others), SHAPE)
        if suffix not in ("bias", "weight_format"):
            wrong = tensor[:-1] if tensor.ndim and len(tensor) > 1 else torch.stack([tensor] * 3)
            assert name in refused(save(tmp_path, case, {}, others | {name: wrong}), SHAPE)

    extra = f"{MODULE}.pre_quant_scale"
    assert extra in refused(save(tmp_path, case, {}, stored | {extra: torch.ones(256)}), SHAPE)


@pytest.mark.parametrize(
    ("name", "suffix", "value"),
    [
        ("fp8-static", "weight_scale", float("nan")),
        ("fp8-static", "input_scale", 0),
        ("fp8-block", "weight_scale_inv", float("inf")),
        ("gptqmodel-e5m2-row", "weight_scale_inv", 0),
        ("ct-nvfp4", "weight_global_scale", 0),
        ("ct-w4a16", "weight_shape", 7),
        ("ct-w4a16-act-order", "weight_g_idx", 8),
        ("gptq-v1", "g_idx", -1),
        ("gptq-v1", "g_idx", 2),
        ("bnb-int8", "weight_format", 2),
        ("bnb-nf4-nested", "weight.quant_state.bitsandbytes__nf4", 0),
    ],
)
def test_an_impossible_value_is_named(name, suffix, value, tmp_path):
    stored = {key: tensor.clone() for key, tensor in write(CASES[name])[0].items()}
    stored[f"{MODULE}.{suffix}"].view(-1)[-1] = value
    assert f"{MODULE}.{suffix}" in refused(save(tmp_path, CASES[name], {}, stored), SHAPE)


@pytest.mark.parametrize("name", ["fp8-dynamic", "awq", "mlx-4bit", "ct-w8a8", "bnb-nf4-f32-128"])
def test_quantised_tensors_without_their_config_are_refused(name, tmp_path):
    case = dataclasses.replace(CASES[name], settings=None)
    assert f"tensor {MODULE}." in refused(save(tmp_path, case, {}, write(case)[0]), SHAPE)


@pytest.mark.parametrize(("version", "label"), [(1, "gptq_v2"), (2, "gptq")])
def test_gptq_under_the_other_formats_label_is_refused(version, label, tmp_path):
    settings = gptq(4, 128, sym=True, checkpoint_format=label)
    case = dataclasses.replace(
        CASES["gptq-v1"], settings=settings, write=writer("gptqmodel", 4, 128, version, True)
    )
    message = refused(save(tmp_path, case, {}, write(case)[0]), SHAPE)
    assert f"{MODULE}.qzeros" in message and "checkpoint_format" in message


def test_gptq_groups_of_unequal_size_become_a_finer_grid(tmp_path):
    import torch

    groups = torch.tensor([1, 0, 1, 1] * 64, dtype=torch.int32)
    case = dataclasses.replace(
        CASES["gptq-v1"], write=writer("gptqmodel", 4, 128, 1, groups=groups)
    )
    stored, values = write(case)
    ours, held = read(save(tmp_path, case, {}, stored), SHAPE)
    assert held["format"] == "uint4-g64-zeros-permuted"
    assert_same_values(ours, values)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("modelopt")])
def test_modelopt_tensors_outrank_the_list_of_layers(name, tmp_path):
    settings = modelopt("MIXED_PRECISION", quantized_layers={})
    case = dataclasses.replace(CASES[name], settings=settings, side_file=None)
    stored, values = write(case)
    assert_same_values(read(save(tmp_path, case, {}, stored), SHAPE)[0], values)


def test_compressed_tensors_of_older_releases(tmp_path):
    """Zero points were signed bytes, an unused order held -1, and a group could be a preset."""
    import torch
    from support.dialects.writers import library

    weights = scheme(4, "int", "group", group_size=128, symmetric=False)
    case = dataclasses.replace(
        CASES["ct-w4a16"],
        settings=compressed_settings("pack-quantized", W4A16_ASYM=["Linear"]),
        write=writer("compressed", **weights),
    )
    stored, values = write(case)
    unpack = library("compressed_tensors.compressors.pack_quantized.helpers").unpack_from_int32
    name = f"{MODULE}.weight_zero_point"
    stored[name] = unpack(stored[name], 4, (128, 2), packed_dim=0)
    stored[f"{MODULE}.weight_g_idx"] = torch.full((256,), -1, dtype=torch.int32)
    assert_same_values(read(save(tmp_path, case, {}, stored), SHAPE)[0], values)


def test_a_weight_that_was_never_compressed_is_not_scaled(tmp_path):
    case, matrix = CASES["ct-fp8-static"], random_matrix(*SHAPE)
    stored = write(case)[0] | {f"{MODULE}.weight": matrix}
    ours, _ = read(save(tmp_path, case, {}, stored), SHAPE)
    assert np.array_equal(ours, matrix.float().numpy())


# ---- From the config alone -----------------------------------------------------------------------


def auto_round(**settings):
    return {"quant_method": "auto-round", "bits": 4, "group_size": 128} | settings


def one_group(weights, **others):
    return compressed_settings(
        "pack-quantized", a={"targets": ["Linear"], "weights": weights} | others
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "mxfp8"}, "mxfp8"),
        ({"quant_method": 7}, "quant_method"),
        ("awq", 'quantization_config "awq"'),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "awq", "bits": 3}, "bits 3"),
        ({"quant_method": "awq", "group_size": 0}, "group_size 0"),
        (auto_round(bits=2), "bits 2"),
        (auto_round(data_type="nv_fp"), "nv_fp"),
        (auto_round(act_bits=8), "act_bits 8"),
        (auto_round(packing_format="auto_round:llm_compressor"), "llm_compressor"),
        (auto_round(backend="auto_round:exllamav2"), "exllamav2"),
        (auto_round(rotation_config={"block_size": 32}), "rotation_config"),
        (auto_round(extra_config={"a.b": {"bits": 3}}), "a.b: bits 3"),
        (auto_round(block_name_to_quantize=7), "block_name_to_quantize 7"),
        (gptq(3, 128), "bits 3"),
        (gptq("4", 128), 'bits "4"'),
        (gptq(4, 128, checkpoint_format="marlin"), "marlin"),
        (gptq(4, 128, is_marlin_format=True), "is_marlin_format"),
        (gptq(4, 128, pack_dtype="int16"), "int16"),
        (gptq(4, 128, dynamic={"+:.*": {"bits": 2}}), "bits 2"),
        (fp8(weight_block_size=[128, 0]), "weight_block_size [128, 0]"),
        (fp8(activation_scheme="adaptive"), "adaptive"),
        (fp8(format="float8_e4m3fnuz"), "float8_e4m3fnuz"),
        (modelopt("W4A8_AWQ"), "W4A8_AWQ"),
        (modelopt("NVFP4", group_size=32), "group_size 32"),
        (modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "MXFP8"}}), "MXFP8"),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "af4"}, "af4"),
        ({"bits": 6, "group_size": 64}, "bits 6"),
        ({"bits": 4, "group_size": 32, "mode": "mxfp4"}, "mxfp4"),
        (compressed_settings("marlin-24"), "marlin-24"),
        (compressed_settings("dense", W3A3=["Linear"]), "W3A3"),
        (compressed_settings("dense") | {"transform_config": {"a": 1}}, "transform_config"),
        (compressed_settings("dense") | {"sparsity_config": {"format": "sparse-bitmask"}}, "bitm"),
        (one_group(scheme(3, "int", "channel")), "num_bits 3"),
        (one_group(scheme(4, "int", "group")), "group_size"),
        (one_group(scheme(4, "int", "channel"), input_activations={"num_bits": 4}), "num_bits 4"),
    ],
)
def test_other_variants_are_refused_by_name(settings, words, tmp_path):
    config = oracle.tiny_config(quantization_config=settings)
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = json.loads(millrace("inspect", tmp_path, "--json"))
    assert not report["supported"] and words in report["reason"]
    assert words in refusal("bench", tmp_path, "--random-weights", "--device", "cpu")


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.settings])
def test_random_weights_are_centred_and_of_the_usual_size(name, tmp_path):
    (save(tmp_path, CASES[name], {}, {}) / "model.safetensors").unlink()
    values, _ = read(tmp_path, (1024, 512))
    assert (values * 512**0.5).std() == pytest.approx(1, abs=0.15)
    assert abs((values * 512**0.5).mean()) < 0.02


def test_the_settings_of_published_checkpoints_are_understood(shared_data, tmp_path):
    """Each goes with a model of ours, so that it does not matter whether its family runs."""
    found = 0
    for path in sorted(shared_data.glob("more-configs/*/config.json")):
        config, side_file = json.loads(path.read_text()), path.with_name("hf_quant_config.json")
        settings = (config.get("text_config", {}) | config).get("quantization_config")
        if side_file.exists():
            settings = json.loads(side_file.read_text())
        if settings:
            ours = oracle.tiny_config(**MODEL, quantization_config=settings)
            (tmp_path / "config.json").write_text(json.dumps(ours))
            report = json.loads(millrace("inspect", tmp_path, "--json"))
            assert report["supported"], (path, report["reason"])
            found += 1
    assert found >= 12


# Each is the sum of the tensors' sizes by the published layout, and we may differ by how we hold
# zero points (a byte each), orders (only if needed) and nested scales (in f32).
@pytest.mark.parametrize(
    ("model", "matrices", "bits", "plain"),
    [
        ("Qwen--Qwen2.5-7B-Instruct-AWQ", 6_525_288_448, 4 + 20 / 128, 1_090_328_064),
        ("Qwen--Qwen3-32B-FP8", 31_205_621_760, 8, 1_556_501_504),
        ("TheBloke--MythoMax-L2-13B-GPTQ", 12_687_769_600, 4 + 20 / 128, 328_094_720),
        ("TheBloke--Wizard-Vicuna-30B-Uncensored-GPTQ", 32_102_154_240, 4, 426_789_376),
        ("mlx-community--Qwen3-0.6B-4bit", 595_984_384, 4.5, 65_536),
        ("nvidia--Llama-3.1-70B-Instruct-FP8", 68_451_041_280, 8, 2_102_665_216),
        ("unsloth--Llama-3.2-1B-Instruct-bnb-4bit", 973_078_528, 4.5, 262_735_872),
    ],
)
def test_sizes_of_published_checkpoints(model, matrices, bits, plain, shared_data):
    report = json.loads(millrace("inspect", shared_data / "configs" / model, "--json"))
    assert report["supported"], report["reason"]
    assert report["parameters"] == matrices + plain
    assert report["weight_bytes"] == pytest.approx(matrices * bits / 8 + plain * 2, rel=0.01)
