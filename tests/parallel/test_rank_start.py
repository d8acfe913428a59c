"""How ranks are started on one machine, and what is refused then."""

import os
import re
import shutil

import millrace
import pytest
from support import PROGRAM, mocked_gpu, refusal
from support.machines import Machine, listening_addresses, write_random_model


@pytest.fixture
def model(tmp_path):
    return write_random_model(tmp_path / "model")


def start_engine(model, program=PROGRAM):
    return millrace.Engine(model, device="cpu", tensor_parallel_size=2, rank_program=str(program))


def test_one_machine_opens_no_port_but_the_servers(model):
    with Machine(model, "-tp", 2, "-pp", 2).await_ready() as machine:
        assert listening_addresses(machine.process.pid) == {("127.0.0.1", machine.port)}
        assert [listening_addresses(pid) for pid in machine.ranks.values()] == [set()] * 4


def test_a_folders_name_need_not_be_utf8(model):
    folder = shutil.copytree(model, model.parent / os.fsdecode(b"caf\xe9"))
    options = ("-tp", 2, "--served-model-name", "m", "--cache-dir", folder / "cache")
    with Machine(folder, *options).await_ready() as machine:
        assert len(machine.chat()[0]) == 24


def test_a_rank_is_not_a_command_for_users():
    assert "ranks are started by Millrace itself" in refusal("rank")


def test_a_program_of_another_build_is_refused(model, tmp_path):
    other, count = re.subn(rb"(?<=\.\d\+)[0-9a-f]{16}\0", b"0" * 16 + b"\0", PROGRAM.read_bytes())
    assert count
    (tmp_path / "other").write_bytes(other)
    (tmp_path / "other").chmod(0o755)
    with pytest.raises(millrace.Error, match=r"rank_program is millrace \S+0{16}, but the library"):
        start_engine(model, tmp_path / "other")


def test_weights_that_were_replaced_after_opening_are_refused(model, tmp_path):
    opened = millrace.Model(model)
    newer = write_random_model(tmp_path / "newer", seed=1)
    (newer / "model.safetensors").replace(model / "model.safetensors")
    with pytest.raises(millrace.Error, match="has changed since it was opened"):
        start_engine(opened)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_too_few_cards_are_no_reason_to_take_the_cpu(model, device):
    env = mocked_gpu.environment()
    message = refusal("run", model, "-tp", 2, "--device", device, "Hi", env=env)
    assert "runs 2 ranks, which need a GPU each, but it has 1" in message


@pytest.mark.parametrize("cards", ["0,0", "0,1"])
def test_only_ranks_that_share_a_card_pose_as_hosts(model, tmp_path, cards):
    recorder = tmp_path / "recorder"
    recorder.write_text(
        f'#!/bin/sh\nenv >"{tmp_path}/$$.tmp"; mv "{tmp_path}/$$.tmp" "{tmp_path}/$$.env"\n'
        f'until [ "$(ls "{tmp_path}" | grep -c env)" = 2 ]; do sleep 0.01; done\n'
    )
    recorder.chmod(0o755)
    with pytest.raises(millrace.Error, match="before it answered"):
        millrace.Engine(
            model, device=f"cuda:{cards}", tensor_parallel_size=2, rank_program=str(recorder)
        )
    texts = [file.read_text() for file in tmp_path.glob("*.env")]
    hosts = {host for text in texts for host in re.findall("NCCL_HOSTID=.*", text)}
    assert len(texts) == 2
    assert len(hosts) == (2 if cards == "0,0" else 0)
    assert all(("NCCL_P2P_DISABLE=1" in text) == (cards == "0,0") for text in texts)
