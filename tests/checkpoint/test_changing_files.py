"""A weights file that changes after the model was opened: the old logits, or an error naming it."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from millrace import Engine, Error, Model
from support import ROOT, attempt, oracle
from support.mocked_gpu import environment

IDS = oracle.random_ids(9)
MATRIX = "model.layers.1.mlp.up_proj.weight"
LONE = "lone.safetensors"


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(np.random.default_rng(0).bytes(4096))


def overwrite_and_restore_times(path):
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(path):
    os.truncate(path, 100)


def replace(path):
    overwrite(shutil.copy(path, path.with_suffix(".new")))
    path.with_suffix(".new").rename(path)


IN_PLACE = [overwrite, overwrite_and_restore_times, truncate]


@pytest.fixture
def folder(tmp_path):
    """One matrix has a shard to itself, which only a back end or a quantiser reads."""
    from safetensors.torch import save_file

    tensors = oracle.random_tensors(oracle.tiny_config())
    places = dict.fromkeys(tensors, "rest.safetensors") | {MATRIX: LONE}
    save_file({MATRIX: tensors.pop(MATRIX)}, tmp_path / LONE)
    save_file(tensors, tmp_path / "rest.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (tmp_path / "config.json").write_text(json.dumps(oracle.tiny_config()))
    return tmp_path


def logits(engine):
    with engine.session() as session:
        return session.append(IDS)


@pytest.mark.parametrize("change", IN_PLACE)
def test_a_running_engine_keeps_its_weights(folder, change):
    with Model(folder) as model, Engine(model, device="cpu", no_prefix_cache=True) as engine:
        before = logits(engine)
        for shard in folder.glob("*.safetensors"):
            change(shard)
        assert np.array_equal(logits(engine), before)


@pytest.mark.parametrize("change", IN_PLACE)
@pytest.mark.parametrize(
    ("shard", "options"), [("rest.safetensors", {}), (LONE, {}), (LONE, {"quantize": "int4"})]
)
def test_a_change_before_the_load_is_named(folder, change, shard, options):
    with Model(folder) as model:
        change(folder / shard)
        with pytest.raises(Error, match=f"{shard} has changed"):
            Engine(model, device="cpu", **options)


@pytest.mark.parametrize("change", [replace, os.unlink])
def test_a_file_that_only_lost_its_name_is_read_as_it_was(folder, change):
    with Model(folder) as model, Engine(model, device="cpu") as first:
        change(folder / LONE)
        with Engine(model, device="cpu") as second:
            assert np.array_equal(logits(second), logits(first))


UPLOAD = """
import os, sys
from millrace import Engine, Model
folder, shard, size = sys.argv[1:]
model = Model(folder)
options = dict(device="cuda", tuning="off", cache_dir=folder + "/cache")
Engine(model, **options).close()
os.truncate(shard, 0)
os.truncate(shard, int(size))
Engine(model, **options)
"""


@pytest.mark.parametrize("share_left", [0, 1])
def test_a_change_before_an_upload_is_named(folder, share_left):
    shard = folder / LONE
    arguments = "-c", UPLOAD, folder, shard, shard.stat().st_size * share_left
    env = environment(PYTHONPATH=ROOT / "python")
    result = attempt(*arguments, program=sys.executable, env=env)
    assert result.returncode == 1
    assert f"{shard} has changed" in result.stderr.decode()
