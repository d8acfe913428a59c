"""Whole quantised models against transformers on the weights that their own library decodes."""

import json
import os

import numpy as np
import pytest
from support import BUILD, has_gpu, millrace, oracle, ranks
from support.dialects import fixtures
from support.dialects.cases import CASES

STEPS = [1, 2, 7, 16, 17, 64, 300]
ACTIVATIONS = {"auto": 0, "16bit": 1, "checkpoint": 2}


def runs(wanted=lambda case: True, for_gpu=lambda case: case.on_gpu):
    """Every case on the CPU, and on a GPU those that give it a different kind of weight."""
    cases = [case for case in CASES.values() if wanted(case)]
    marks = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="no GPU")]
    on_gpu = [pytest.param(case.name, "cuda", marks=marks) for case in cases if for_gpu(case)]
    return pytest.mark.parametrize(("name", "device"), [(c.name, "cpu") for c in cases] + on_gpu)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return fixtures.finder(fixtures.build, CASES, tmp_path_factory)


@pytest.fixture
def stepped_logits(tmp_path, kernel_cache):
    """Gives logits [step sizes][tokens][vocabulary]."""

    def compute(folder, device, activations="16bit", fp8_cache=False):
        job = {
            "model": str(folder),
            "out": str(tmp_path / "logits"),
            "ids": fixtures.IDS,
            "steps": STEPS,
            "device": device,
            "cache_dir": str(kernel_cache),
            "cuda_arch": int(os.environ.get("MILLRACE_TEST_CUDA_ARCH", "0"))
            if device == "cuda"
            else 0,
            "activations": ACTIVATIONS[activations],
            "kv_dtype": int(fp8_cache),
        }
        millrace(json.dumps(job), program=BUILD / "tests" / "stepped_logits")
        return np.fromfile(job["out"], np.float32).reshape(len(STEPS), len(fixtures.IDS), -1)

    return compute


def errors_by_step(logits, folder):
    reference = np.load(folder / "logits.npy")
    errors = [oracle.relative_error(ours, reference) for ours in logits]
    return dict(zip(STEPS, errors, strict=True))


def reference_error(folder, mode, device):
    return json.loads((folder / "errors.json").read_text())[mode][device]


@runs()
def test_logits(name, device, model, stepped_logits):
    folder = model(name)
    limit = 1e-4 if device == "cpu" else 2 * reference_error(folder, "plain", device)
    errors = errors_by_step(stepped_logits(folder, device), folder)
    assert all(error <= limit for error in errors.values()), (limit, errors)


def logits_on_ranks(folder, device, tp, kernel_cache, *options):
    options += (*ranks.options(device, tp), "--cache-dir", kernel_cache, "--tuning", "off")
    return oracle.our_logits(folder, fixtures.IDS, *options, prefill=len(fixtures.IDS) - 8)


# Ranks that share a GPU are slow, so it gets only the kinds of cut that differ most.
RANKS_ON_GPU = {"fp8-block", "modelopt-fp8", "awq", "auto-gptq-act-order"}


def rank_runs(wanted=lambda case: True):
    return runs(wanted, lambda case: case.name in RANKS_ON_GPU)


@rank_runs()
@pytest.mark.ranks
def test_logits_on_several_ranks(name, device, model, kernel_cache):
    folder = model(name)
    limit = 1e-4 if device == "cpu" else 2 * reference_error(folder, "plain", device)
    for tp in (2, 4, 8) if device == "cpu" else (2, 4):
        ours = logits_on_ranks(folder, device, tp, kernel_cache, "--activations", "16bit")
        error = oracle.relative_error(ours, np.load(folder / "logits.npy"))
        print(f"{tp} ranks: error {error:.3g}, limit {limit:.3g}")
        assert error <= limit, tp


@rank_runs(lambda case: case.round_inputs or case.kv_scales)
@pytest.mark.ranks
def test_rounding_on_several_ranks(name, device, model, kernel_cache):
    """A dynamic scale covers only a rank's own inputs, so it rounds otherwise, but no worse."""
    folder, case = model(name), CASES[name]
    modes = {"round_inputs": ("--activations", "checkpoint")} if case.round_inputs else {}
    if case.kv_scales:
        modes["kv_scales"] = ("--activations", "16bit", "--kv-dtype", "fp8")
    for mode, options in modes.items():
        for tp in (2, 4) if device == "cuda" else (4,):
            ours = logits_on_ranks(folder, device, tp, kernel_cache, *options)
            error = oracle.relative_error(ours, np.load(folder / "logits.npy"))
            ratio = error / reference_error(folder, mode, device)
            print(f"{tp} ranks, {mode}: {ratio:.3g} times the error of a reference")
            assert 0.5 <= ratio <= 1.5, (mode, tp)


def assert_rounds_alike(logits, folder, mode, device):
    """Much less error than the reference's is a fault too: the rounding was left out, or its
    scale was not the checkpoint's. The CPU's arithmetic is the reference's, but for near ties."""
    alike = reference_error(folder, mode, device)
    least, most = (0.98, 1.02) if device == "cpu" else (0.5, 1.5)
    errors = errors_by_step(logits, folder)
    assert all(least <= error / alike <= most for error in errors.values()), (alike, errors)


@runs(lambda case: case.round_inputs)
def test_the_checkpoints_activations(name, device, model, stepped_logits):
    logits = stepped_logits(model(name), device, activations="checkpoint")
    assert_rounds_alike(logits, model(name), "round_inputs", device)


@runs(lambda case: case.kv_scales)
def test_an_fp8_cache_uses_the_checkpoints_scales(name, device, model, stepped_logits):
    logits = stepped_logits(model(name), device, fp8_cache=True)
    assert_rounds_alike(logits, model(name), "kv_scales", device)


def test_both_gptq_formats_give_identical_logits(model):
    first, second = (
        oracle.our_logits(model(name), fixtures.IDS[:20], "--device", "cpu")
        for name in ("gptq-v1", "gptq-v2")
    )
    assert np.array_equal(first, second)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.settings])
def test_the_config_alone_tells_each_matrix_its_format(name, model, tmp_path):
    """`inspect` before a download says what it says after, but for what only tensors record."""
    for file in model(name).glob("*config.json"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    stored, implied = (
        json.loads(millrace("inspect", folder, "--json")) for folder in (model(name), tmp_path)
    )
    assert stored["supported"] and implied["supported"]
    assert stored["parameters"] == implied["parameters"]

    def names(report):  # bitsandbytes' block size is not in the config
        return {"table4" if key.startswith("table4") else key for key in report["formats"]}

    assert names(implied) == names(stored)
    assert implied["weight_bytes"] == pytest.approx(stored["weight_bytes"], rel=0.11)
