"""Which attention kernels a round of speculation launches, on the mock driver."""

import itertools
import json

import pytest
from support import millrace, mtp, refusal
from support.mocked_gpu import cached_kernels, environment

CONFIG = mtp.config_of("qwen3_5")
MTP = ("--speculate", "mtp", "--draft-tokens", 3, "--fixed-drafts")


@pytest.fixture
def bench(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    steps = ("--prompt", 8, "--generate", 8, "--repeats", 1, "--context", 64, "--json")
    setup = ("--random-weights", "--device", "cuda", "--tuning", "off", "--cache-dir", tmp_path)
    return "bench", tmp_path, *steps, *setup


@pytest.fixture
def run(bench, tmp_path):
    """Gives the report, and the launches as the mock driver describes them."""

    def start(*options, **machine):
        log = tmp_path / "launches"
        env = environment(MOCK_CUDA_LAUNCHES=log, **machine)
        report = json.loads(millrace(*bench, *options, env=env))
        return report, log.read_text().splitlines()

    return start


def in_graphs(launches):
    return {line.split()[0] for line in launches if "graph" in line}


def test_without_rounds_verification_is_not_compiled(run, tmp_path):
    run()
    names = {kernel.name for kernel in cached_kernels(tmp_path)}
    assert "attention_decode" in names
    assert not names & {"attention_verify", "attention_merge"}


def test_a_round_verifies_by_split_kv(run):
    _, launches = run(*MTP)
    assert {"attention_verify", "attention_merge", "attention_decode"} <= in_graphs(launches)
    assert "attention_hopper" not in in_graphs(launches)


def test_a_drafters_cache_write_keeps_the_pdl_chain(run):
    _, launches = run(*MTP)
    following = {b for a, b in itertools.pairwise(launches) if a == "cache_write pdl"}
    assert following == {"attention_hopper pdl", "shift pdl"}


def test_deterministic_verification_is_prefill(run):
    _, launches = run(*MTP, "--deterministic")
    assert "attention_hopper" in in_graphs(launches)
    assert "attention_verify" not in in_graphs(launches)


@pytest.mark.parametrize("kernel", ["attention_verify", "attention_merge"])
def test_verification_gives_way_to_prefill(kernel, run):
    report, launches = run(*MTP, MOCK_NVRTC_REFUSES=f"/{kernel}.cu")
    assert kernel in report["kernel_fallback"]
    assert "attention_hopper" in in_graphs(launches)
    assert not in_graphs(launches) & {"attention_verify", "attention_merge"}


def test_a_drafters_mask_has_no_fallback(bench):
    env = environment(MOCK_NVRTC_REFUSES="/attention_decode.cu")
    assert "cannot compile the kernel attention_decode" in refusal(*bench, *MTP, env=env)
