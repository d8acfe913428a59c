"""--speculate, --draft and their companions."""

import json
import re

import pytest
from support import attempt, millrace, refusal
from support.scripted import END, write_scripted_model
from support.serving import TINY, WITH_MTP, Server, write_config
from support.terminal import screen

CPU = ("--device", "cpu", "--threads", 1)
ALPHABET = "abcdefghijklm"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("target"), [*ALPHABET, END])


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    """Wrong only after "c"."""
    return write_scripted_model(tmp_path_factory.mktemp("draft"), "abcx", [*ALPHABET[3:], END])


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("mtp"), **WITH_MTP)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run MODEL a --draft x --speculate off", "--draft contradicts --speculate off"),
        ("serve MODEL --speculate mtp --draft x", "--draft contradicts --speculate mtp"),
        ("inspect MODEL --speculate ngram --draft x", "--draft contradicts --speculate ngram"),
        ("run MODEL a --speculate off --draft-tokens 2", "--draft-tokens contradicts --speculate"),
        ("tune MODEL --speculate off --fixed-drafts", "--fixed-drafts contradicts --speculate"),
        ("bench MODEL --draft-tokens 2", "--draft-tokens needs --speculate or --draft"),
        ("bench MODEL --batches 1 --speculate mtp", "time plain decoding"),
        ("run MODEL a --draft-tokens 16", "a whole number from 1 to 15"),
        ("run MODEL a --draft x --draft y", "give --draft only once"),
    ],
)
def test_contradictions_are_usage_errors(line, cause):
    assert cause in refusal(*line.split(), status=2)


def test_a_missing_drafter_is_named(model, tmp_path):
    assert "the drafter: " in refusal("run", model, "a", *CPU, "--draft", tmp_path / "absent")


def test_run_counts_a_draft_model_s_rounds(model, draft):
    command = ["run", model, "a", "--raw", "--json", *CPU, "--max-tokens", 11]
    plain = json.loads(millrace(*command))
    ours = json.loads(millrace(*command, "--draft", draft, "--draft-tokens", 3, "--fixed-drafts"))
    assert ours["text"] == plain["text"] == ALPHABET[1:12]
    counts = ("drafts", "drafted_tokens", "accepted_tokens", "acceptance_rate")
    assert [plain[key] for key in ("drafter", *counts)] == [None, 0, 0, 0, 0]
    # The prompt gives "b". The rounds give "cd", "efgh" and "ijkl".
    assert ours["drafter"] == "draft model"
    assert [ours[key] for key in counts] == [3, 9, 7, pytest.approx(7 / 9)]


def test_only_a_terminal_is_told_of_the_drafter(model, draft):
    command = ["run", model, "d", "--raw", *CPU, "--draft", draft, "--draft-tokens=4"]
    assert attempt(*command).stderr == b""
    shown = screen(*command, "--fixed-drafts", "--max-tokens", 6)
    assert "Drafter: draft model, 4 tokens a round" in shown
    assert "100% of 4 drafted tokens were accepted" in shown


def test_inspect_shows_the_drafter_that_serve_would_load(model, draft, with_head):
    facts = json.loads(millrace("inspect", with_head, "--json", *CPU))
    assert (facts["drafter"], facts["drafter_bytes"] > 0) == ("MTP", True)
    assert "\ndrafter      MTP, " in millrace("inspect", with_head, *CPU)
    assert "\ndrafter " not in millrace("inspect", with_head, *CPU, "--speculate=off")
    assert "\ndrafter      draft model, " in millrace("inspect", model, *CPU, "--draft", draft)


def test_bench_times_a_drafter_only_when_asked(with_head, tmp_path):
    command = ["bench", with_head, *CPU, "--random-weights", "--prompt=8", "--generate=4", "--json"]
    plain = json.loads(millrace(*command))
    assert "speculative_step_ms" not in plain
    for options in ["--speculate=auto"], ["--draft", write_config(tmp_path)]:
        result = json.loads(millrace(*command, *options, "--draft-tokens=3"))
        assert (result["draft_tokens"], result["speculative_step_ms"] > 0) == (3, True)
        assert result["bytes_per_step"] == plain["bytes_per_step"]


def test_a_head_that_is_left_out_is_explained(tmp_path):
    folder = write_config(tmp_path, **WITH_MTP | {"mtp_num_hidden_layers": 2})
    assert re.search(r"\ndrafter      none: .*one layer", millrace("inspect", folder, *CPU))
    with Server(folder, *TINY, "--memory", "64M") as server:
        assert re.search(r"\nDrafter: none \(.*one layer", server.log())
    assert "one layer" in refusal("serve", folder, *CPU, *TINY, "--port=0", "--speculate=mtp")
