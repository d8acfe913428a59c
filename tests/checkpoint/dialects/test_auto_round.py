"""Checkpoints that AutoRound quantised, saved and loaded itself; and configs that vary on them."""

import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import zlib

import numpy as np
import pytest
from support import ROOT, millrace, oracle, refusal
from support.dialects.fixtures import IDS, MODEL
from support.llama_cpp import cached

LAYER = "model.layers.0"
MIXED = {
    "mlp.gate": {"bits": 4, "group_size": 32},
    "up_proj$": {"bits": 4, "group_size": 32},
    f"{LAYER}.mlp.down_proj": {"bits": 8, "group_size": -1},
    "self_attn.[qv]_proj": {"bits": 8},
    f"{LAYER}.self_attn.k_proj": {"bits": 16},
    "lm_head": {"bits": 4, "group_size": 64},
}
# The packing that the config names, the format that asks for it, and the quantiser's options.
PACKINGS = {
    "auto_round:auto_gptq": ("auto_round", {"sym": True, "layer_config": MIXED}),
    "auto_round": ("auto_round", {"sym": False, "layer_config": MIXED}),
    "auto_round:gptqmodel": ("auto_round:gptqmodel", {"sym": False}),
    "auto_round:auto_awq": ("auto_round", {"sym": False, "layer_config": {"k_proj": {"bits": 16}}}),
}
SHAPE = MODEL | {"vocab_size": 64, "torch_dtype": "float16"}
WRITER = ROOT / "tests/support/dialects/auto_round_writer.py"


def write_checkpoints(folder):
    source = oracle.make_checkpoint(folder / "source", **SHAPE)
    jobs = [
        {"source": source, "out": folder / str(i), "format": format, "options": options, "ids": IDS}
        for i, (format, options) in enumerate(PACKINGS.values())
    ]
    command = [
        sys.executable,
        "-m",
        "support.dialects.auto_round_writer",
        json.dumps(jobs, default=str),
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    subprocess.run(command, check=True, cwd=source, env=environment, timeout=300)


@pytest.fixture
def checkpoints(tmp_path_factory):
    """The library takes long to import, so its work is kept until the recipe changes."""
    if not importlib.util.find_spec("auto_round"):
        pytest.skip("auto_round is not installed; see tests/requirements-nodeps.txt")
    recipe = [importlib.metadata.version("auto-round"), WRITER.read_text(), PACKINGS, SHAPE, IDS]
    kept = cached(f"auto-round-{zlib.crc32(repr(recipe).encode()):08x}", write_checkpoints)
    copy = shutil.copytree(kept, tmp_path_factory.mktemp("packed"), dirs_exist_ok=True)
    return {packing: copy / str(i) for i, packing in enumerate(PACKINGS)}


def formats(folder):
    report = json.loads(millrace("inspect", folder, "--json"))
    assert report["supported"], report["reason"]
    return {name: size for name, size in report["formats"].items() if name.startswith("uint")}


def with_settings(folder, config, **changes):
    settings = config["quantization_config"] | changes
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def test_every_packing_gives_the_librarys_logits(checkpoints, tmp_path):
    for packing, folder in checkpoints.items():
        config = json.loads((folder / "config.json").read_text())
        assert config["quantization_config"]["packing_format"] == packing
        ours = oracle.our_logits(folder, IDS, "--device", "cpu", prefill=len(IDS) - 8)
        assert oracle.relative_error(ours, np.load(folder / "logits.npy")) <= 1e-4, packing
        assert formats(with_settings(tmp_path, config)) == formats(folder), packing

    # The library also lists by name what its patterns match, but its loader does not need that.
    folder = checkpoints["auto_round:auto_gptq"]
    config, expected = json.loads((folder / "config.json").read_text()), formats(folder)
    entries = config["quantization_config"]["extra_config"]
    for name in ["mlp.gate_proj", "mlp.up_proj", "self_attn.q_proj", "self_attn.v_proj"]:
        del entries[f"{LAYER}.{name}"]
    assert len(expected) == 5 and formats(with_settings(folder, config)) == expected

    for changes, words in [
        ({"packing_format": "auto_round"}, "qzeros holds zero points that are one off"),
        ({"packing_format": "auto_round:auto_awq"}, "bits 8 is not supported"),
        ({"extra_config": entries | {"o_proj": {"bits": 16}}}, "o_proj.weight is missing"),
        ({"group_size": 64}, "scales has shape"),
    ]:
        assert words in refusal(
            "bench", with_settings(folder, config, **changes), "--device", "cpu"
        )


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        ({}, 3),
        ({"block_name_to_quantize": "model.visual.blocks,model.language_model.layers"}, 3),
        ({"block_name_to_quantize": ["model.layers.0", "model.layers.2"]}, 2),
        ({"block_name_to_quantize": "model.layers.0, model.layers.2"}, 2),
        ({"block_name_to_quantize": "model.layers.0", "extra_config": {r"s\.1": {"bits": 4}}}, 2),
        ({"extra_config": {r".*layers\.1\..*": {"bits": 16, "data_type": "float"}}}, 2),
        ({"extra_config": {"layers.[01]": {"bits": 32}, "layers.[12]": {"bits": 4}}}, 1),
        ({"modules_to_not_convert": ["model.layers.1"]}, 2),
    ],
)
def test_the_config_chooses_the_layers(settings, layers, tmp_path):
    def quantised(count, **more):
        config = oracle.tiny_config(**SHAPE | {"num_hidden_layers": count}, quantization_config={})
        folder = with_settings(tmp_path, config, quant_method="auto-round", **more)
        return formats(folder)["uint4-g128"]

    assert quantised(3, **settings) == quantised(layers)
