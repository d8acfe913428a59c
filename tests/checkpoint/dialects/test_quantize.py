"""Quantising on load, against the libraries whose formats it writes."""

import json

import numpy as np
import pytest
from support import millrace, oracle, refusal
from support.dialects import fixtures
from support.dialects.cases import writer
from support.dialects.matrix import MODULE, QUANTIZE, random_matrix, read, refused

FORMATS = QUANTIZE[1:]


def int4(matrix):
    """No library rounds its scales to 16 bits before it picks the codes, so this is torch."""
    import torch

    groups = []
    for group in matrix.float().split(128, 1):
        low, high = group.amin(1, True).clamp(max=0), group.amax(1, True).clamp(min=0)
        scale = (high / 15 - low / 15).to(matrix.dtype).float()
        zero = (-low / scale).round().clamp(0, 15)
        groups.append((((group / scale).round() + zero).clamp(0, 15) - zero) * scale)
    return {}, torch.cat(groups, 1)


REFERENCES = {
    "fp8": writer("torch_fp8", True),
    "int4": int4,
    "nvfp4": writer("modelopt_nvfp4"),
    "nf4": writer("bitsandbytes_4bit", "nf4"),
}


def reference(format, matrix):
    """Our rows end their last block early, which is to pad them with zeros."""
    import torch

    padded = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % 128))
    return REFERENCES[format](padded)[1][:, : matrix.shape[1]]


def quantized(folder, matrix, format):
    oracle.write_checkpoint(folder, {}, {f"{MODULE}.weight": matrix})
    return read(folder, matrix.shape, format)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("shape", [(70, 640), (33, 201), (3, 1)])
@pytest.mark.parametrize("format", FORMATS)
def test_values_are_those_of_the_formats_own_quantiser(format, shape, dtype, tmp_path):
    matrix = random_matrix(*shape, dtype)
    matrix[:, 1::7] /= 3000  # subnormal in F16 and in E4M3
    ours, theirs = quantized(tmp_path, matrix, format)[0], reference(format, matrix).numpy()
    differs = ~np.isclose(ours, theirs, rtol=5e-7, atol=0)
    # bitsandbytes multiplies by an inverse and looks codes up in a table, so it may settle a near
    # tie the other way, which can leave ours no further from the original.
    original = matrix.float().numpy()
    assert differs.mean() <= (0.001 if format == "nf4" else 0)
    assert (np.abs(ours - original) <= np.abs(theirs - original) + 1e-7)[differs].all()


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_a_matrix_that_is_read_in_two_slabs_has_the_same_values(format, tmp_path):
    """A slab is 64 MiB."""
    few = random_matrix(37, 4096, "float32")
    expected = np.tile(quantized(tmp_path / "few", few, format)[0], (112, 1))
    assert np.array_equal(quantized(tmp_path / "many", few.repeat(112, 1), format)[0], expected)


@pytest.mark.parametrize(
    ("format", "held", "error"),
    [
        ("fp8", ("e4m3", "", 2), 0.03),
        ("int4", ("uint4-g128-zeros", "bf16", 0), 0.11),
        ("nvfp4", ("e2m1-g16", "e4m3", 0), 0.10),
        ("nf4", ("table4-g64", "bf16", 0), 0.10),
    ],
)
def test_f32_with_rows_of_zeros_and_of_one_sign(format, held, error, tmp_path):
    matrix = random_matrix(40, 300, "float32")
    matrix[3], matrix[4], matrix[5], matrix[6] = 0, matrix[4].abs(), -matrix[5].abs(), 1e-42
    ours, facts = quantized(tmp_path, matrix, format)
    assert (facts["format"], facts["scale_type"], facts["input"]) == held
    assert not ours[3].any()
    assert oracle.relative_error(ours, matrix.numpy()) < error


@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_that_is_not_finite_is_named(format, value, tmp_path):
    matrix = random_matrix(40, 300, "float16")
    matrix[37, 299] = value
    oracle.write_checkpoint(tmp_path, {}, {f"{MODULE}.weight": matrix})
    assert f"{MODULE}.weight" in refused(tmp_path, matrix.shape, format)


@pytest.mark.parametrize("format", FORMATS)
def test_random_weights_stay_random(format, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    values = read(tmp_path, (1024, 200), format)[0] * 200**0.5
    assert values.std() == pytest.approx(1, abs=0.15)
    assert abs(values.mean()) < 0.02


@pytest.mark.parametrize("format", FORMATS)
def test_logits(format, device, kernel_cache, tmp_path):
    """The reference has the values that we quantised to, which the tests above vouch for. The
    gated activations pass 100,000, so they must never be held in F16, which ends at 65,504."""
    import torch

    config = oracle.tiny_config(**fixtures.MODEL | {"intermediate_size": 200})
    tensors = fixtures.plain_tensors(config)
    tensors["model.layers.0.mlp.up_proj.weight"] *= 2**15
    tensors["model.layers.0.mlp.down_proj.weight"] /= 2**15
    folder = oracle.write_checkpoint(tmp_path / "model", config, tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name] = torch.from_numpy(quantized(tmp_path / "one", tensors[name], format)[0])
    fixtures.write_reference(folder, config, tensors)

    options = ["--device", device, "--quantize", format, "--activations", "16bit"]
    options += ["--tuning", "off", "--cache-dir", kernel_cache]
    ours = oracle.our_logits(folder, fixtures.IDS, *options, prefill=280)
    errors = json.loads((folder / "errors.json").read_text())
    limit = 1e-4 if device == "cpu" else 2 * errors["plain"]["cuda"]
    assert oracle.relative_error(ours, np.load(folder / "logits.npy")) <= limit


def test_a_quantised_checkpoint_is_not_quantised_again(tmp_path):
    config = oracle.tiny_config(quantization_config={"quant_method": "awq"})
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = ["--random-weights", "--device", "cpu", "--quantize", "fp8"]
    assert "quantised already" in refusal("bench", tmp_path, *options)


@pytest.mark.parametrize(
    ("format", "bits"), [("fp8", 8), ("int4", 4 + 24 / 128), ("nvfp4", 4.5), ("nf4", 4.25)]
)
def test_inspect_sizes_the_quantised_model(format, bits, shared_data):
    folder = shared_data / "configs" / "meta-llama--Llama-3.1-8B-Instruct"
    report = json.loads(millrace("inspect", folder, "--json", "--quantize", format))
    expected = 6_979_321_856 * bits / 8 + 1_050_939_392 * 2
    assert report["weight_bytes"] == pytest.approx(expected, rel=0.002)
