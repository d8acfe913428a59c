"""Which sizes cut a model, what each rank then reads and holds, and what is said of the rest."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from millrace import Engine
from support import ROOT, assistant, attempt, families, millrace, oracle, ranks, refusal
from support.draft_folders import write_config
from support.mocked_gpu import environment

LLAMA_70B = ROOT / "bench" / "models" / "Llama-3.1-70B-FP8"
WORK = ("--random-weights", "--prompt", 2, "--generate", 2, "--repeats", 1, "--tuning", "off")


def inspect(folder, *options):
    return json.loads(attempt("inspect", folder, "--json", *options).stdout)


def layers(report):
    return list({rank["stage"]: rank["layers"] for rank in report["ranks"]}.values())


# ---- Refusals ------------------------------------------------------------------------------------


@pytest.mark.parametrize("option", [("-tp", 7), ("-pp", 3)])
def test_a_size_that_is_too_large_is_refused_with_those_that_are_not(option, tmp_path):
    folder = write_config(tmp_path, oracle.tiny_config())
    sizes = "--tensor-parallel-size from 1 to 6, and a --pipeline-parallel-size from 1 to 2"
    assert sizes in inspect(folder, *option)["reason"]
    assert sizes in refusal("bench", folder, *WORK, "--device", "cpu", *option)


def test_layers_that_share_a_cache_stay_in_the_last_stage(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 4
    config = families.config_of("gemma4_text", num_hidden_layers=8, layer_types=kinds)
    plain = write_config(tmp_path / "plain", config)
    shared = write_config(tmp_path / "shared", config | {"num_kv_shared_layers": 4})
    assert layers(inspect(shared, "-pp", 3)) == [1, 1, 6]
    assert "--pipeline-parallel-size from 1 to 3" in inspect(shared, "-pp", 4)["reason"]
    reason = inspect(shared, "-pp", 2, "--stage-layers", "3,5")["reason"]
    assert "needs 6 or more, which share their KV cache" in reason
    assert "adds up to 9" in inspect(plain, "-pp", 2, "--stage-layers", "3,6")["reason"]

    draft = write_config(tmp_path / "assistant", assistant.config_for(config))
    reason = inspect(plain, "--draft", draft, "-tp", 5)["reason"]
    assert "size from 1 to 4, and a --pipeline-parallel-size from 1 to 7" in reason


def test_unlike_cards_may_not_route_together(tmp_path):
    def run(family, *sizes):
        folder = write_config(tmp_path / family, families.config_of(family))
        options = (*WORK, "--device", "cuda:0,1", "--cache-dir", tmp_path / "cache", *sizes)
        return attempt("bench", folder, *options, env=environment("90,80")).stderr.decode()

    assert "could choose different experts" in run("qwen3_moe", "-tp", 2)
    assert "different experts" not in run("qwen3_moe", "-pp", 2) + run("qwen3", "-tp", 2)


# ---- Fitting -------------------------------------------------------------------------------------


@pytest.mark.parametrize(("memory", "size"), [("48G", 2), ("32G", 3), ("24G", 4), ("10G", 8)])
def test_inspect_says_which_size_fits(memory, size):
    reason = inspect(LLAMA_70B, "--memory", memory)["reason"]
    assert reason.endswith(f"It would fit {size} such GPUs, with --tensor-parallel-size {size}")
    assert inspect(LLAMA_70B, "--memory", memory, "-tp", size)["supported"]
    assert not inspect(LLAMA_70B, "--memory", memory, "-tp", size // 2)["supported"]


def test_an_engine_that_does_not_fit_says_which_size_would(tmp_path):
    """The mock's cards have 40 GiB."""
    options = ("bench", LLAMA_70B, *WORK, "--cache-dir", tmp_path)
    assert "with --tensor-parallel-size 2" in refusal(*options, env=environment())
    message = refusal(*options, "-tp", 2, "--memory", "24G", env=environment("90,90"))
    assert "rank 0 (cuda:0): too little memory" in message
    assert "with --tensor-parallel-size 4" in message


@pytest.mark.parametrize("model", ["Llama-3.1-70B-FP8", "Qwen3-30B-A3B-FP8"])
def test_the_ranks_hold_the_model_once_and_evenly(model):
    """The second has experts that are 6 scale groups wide."""
    folder = LLAMA_70B.with_name(model)
    whole = inspect(folder)["weight_bytes"]
    for sizes in (("-tp", 4), ("-tp", 8), ("-pp", 5), ("-tp", 3, "-pp", 2)):
        shares = [rank["weight_bytes"] for rank in inspect(folder, *sizes)["ranks"]]
        assert sum(shares) == pytest.approx(whole, rel=0.015)
        assert max(shares) < 1.06 * whole / len(shares)


def test_every_published_model_can_be_cut(shared_data):
    def check(folder):
        whole = inspect(folder)
        for size in (2, 8) if whole["supported"] and whole["parameters"] < 40e9 else ():
            report = inspect(folder, "-tp", size, "--device", "cuda")
            assert report["supported"] or size > whole["heads"], (folder.name, report["reason"])

    for folder in sorted((shared_data / "configs").iterdir())[::4]:
        check(folder)


# ---- Reading -------------------------------------------------------------------------------------


def bytes_read_by_ranks():
    children = (path.read_text().split() for path in Path("/proc/self/task").glob("*/children"))
    files = (Path("/proc", child, "io").read_text() for own in children for child in own)
    return [int(re.search(r"rchar: (\d+)", text)[1]) for text in files]


def write_wide_model(folder, awq):
    """Its MLPs are nearly all of it, and any codes will do."""
    import torch

    config = oracle.tiny_config("qwen3", hidden_size=128, intermediate_size=16384, vocab_size=64)
    tensors, generator = oracle.random_tensors(config), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if awq and name.endswith("_proj.weight")]:
        (rows, columns), module = tensors.pop(name).shape, name.removesuffix("weight")
        for suffix, height in (("qweight", columns), ("qzeros", columns // 128)):
            shape = (height, rows // 8)
            tensors[module + suffix] = torch.randint(1 << 31, shape, generator=generator).int()
        tensors[module + "scales"] = torch.full((columns // 128, rows), 0.01).half()
    settings = {"quant_method": "awq", "bits": 4, "group_size": 128}
    return oracle.write_checkpoint(
        folder, config | ({"quantization_config": settings} if awq else {}), tensors
    )


@pytest.mark.parametrize("awq", [False, True])
def test_a_rank_reads_only_its_share(awq, tmp_path):
    if not Path("/proc/self/io").exists() or not Path("/proc/thread-self/children").exists():
        pytest.skip("this kernel does not count a process's reads, or list its children")
    folder = write_wide_model(tmp_path, awq)
    size = (folder / "model.safetensors").stat().st_size
    for layout, share in ((dict(tp=4), 1 / 4), (dict(pp=2), 1 / 2)):
        with Engine(folder, **ranks.keywords("cpu", **layout)):
            read = np.array(bytes_read_by_ranks()) / size
        assert len(read) == 1 / share
        assert (read > 0.9 * share).all() and (read < share + 0.12).all(), layout


def test_a_rank_that_is_timed_alone_routes_evenly(tmp_path):
    """It would not if the ids of other ranks all gave one embedding."""
    config = families.config_of("qwen3_moe", num_experts=16, vocab_size=4096)
    options = ("--random-weights", "--one-rank", "-tp", 6, "--device", "cpu", "--generate", 2)
    report = json.loads(millrace("bench", write_config(tmp_path, config), *options, "--json"))
    assert report["busiest_expert"] < 2
