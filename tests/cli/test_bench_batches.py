"""`millrace bench --batches`, skewed routing, and the scripts in bench/ that sweep a model."""

import json
import math
import sys
from xml.etree import ElementTree

import pytest
from support import PROGRAM, ROOT, attempt, millrace, refusal

DENSE, MOE, HYBRID = "Llama-3.2-1B", "Qwen3-30B-A3B", "Qwen3.6-35B-A3B-NVFP4"
NARROW = dict(hidden_size=64, intermediate_size=32, moe_intermediate_size=16, vocab_size=512)
NARROW |= dict(num_attention_heads=2, num_key_value_heads=2, head_dim=16, num_hidden_layers=4)
NARROW |= dict(linear_num_key_heads=1, linear_num_value_heads=2, linear_key_head_dim=16)
NARROW |= dict(linear_value_head_dim=16, shared_expert_intermediate_size=16)
ON_CPU = ("--random-weights", "--device", "cpu", "--threads", 1)


@pytest.fixture
def narrow(tmp_path):
    def write(name, folder="model", text=None, **changes):
        config = json.loads((ROOT / "bench/models" / name / "config.json").read_text())
        config.get("text_config", config).update(NARROW | (text or {}))
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "config.json").write_text(json.dumps(config | changes))
        return tmp_path / folder

    return write


def bench(model, *options):
    return json.loads(millrace("bench", model, *ON_CPU, *options, "--json"))


def script(name, *arguments):
    """Without site-packages, since the scripts need only the standard library."""
    return attempt("-S", ROOT / "bench" / name, *arguments, program=sys.executable)


def test_each_size_has_figures_that_agree(narrow):
    model = narrow(DENSE)
    sizes = ("--batches", "4,1,16,4", "--prefills", "90,20", "--mean-context", 60, "--generate", 4)
    report = bench(model, *sizes)
    facts = json.loads(millrace("inspect", model, "--device", "cpu", "--json"))
    assert [row["batch"] for row in report["decode"]] == [1, 4, 16]
    for row in report["decode"]:
        cache = row["batch"] * row["mean_context"] * facts["kv_bytes_per_token"]
        assert row["bytes_per_step"] == facts["step_weight_bytes"] + cache
        assert row["decode_tok_s"] == pytest.approx(1e3 * row["batch"] / row["ms_per_step"])
        read_gb_s = row["bytes_per_step"] / row["ms_per_step"] / 1e6
        assert row["ceiling_share"] == pytest.approx(read_gb_s / report["read_ceiling_gb_s"])
    assert [row["prompt"] for row in report["prefill"]] == [20, 90]
    for row in report["prefill"]:
        assert row["prefill_tok_s"] == pytest.approx(1e3 * row["prompt"] / row["prefill_ms"])
    assert "busiest_expert" not in report
    assert millrace("bench", model, *ON_CPU, *sizes).count(" tok/s ") == 5


def test_every_batch_is_timed_near_the_wanted_context(narrow):
    """The first sequence decodes 40 tokens while the others are prefilled, and the last 80 before
    its own batch is timed. A reader that is descheduled adds to that, so it has several tries."""
    model = narrow(DENSE, text={"intermediate_size": 512})
    sizes = ("--batches", "1,4,16", "--mean-context", 200, "--prefill-chunk", 64)
    tries = ([row["mean_context"] for row in bench(model, *sizes)["decode"]] for _ in range(10))
    assert any(contexts == pytest.approx([200] * 3, abs=12) for contexts in tries)


def test_recurrent_state_counts_twice(narrow):
    model = narrow(HYBRID, text={"num_experts": 8})  # all are chosen, at any batch
    facts = json.loads(
        millrace("inspect", model, "--device", "cpu", "--json", "--speculate", "off")
    )
    report = bench(model, "--batch", 3, "--prompt", 8, "--generate", 2, "--profile")
    state = 3 * 4 * (2 * 16 * 16 + 3 * (16 + 16 + 2 * 16))  # layers, f32, matrices and convolution
    each = 2 * state + report["mean_context"] * facts["kv_bytes_per_token"]
    assert report["bytes_per_step"] == facts["step_weight_bytes"] + 3 * each
    assert 3 * 2 * state in [row["bytes"] for row in report["profile"]["decode"]]


def test_the_sequences_of_a_moe_model_do_not_fall_together(narrow):
    """Of 32 independent tokens from this vocabulary, about 30 are distinct."""
    sizes = ("--batches", 32, "--mean-context", 8, "--generate", 60)
    assert bench(narrow(HYBRID), *sizes)["decode"][0]["distinct_tokens"] >= 24


@pytest.mark.parametrize(
    ("name", "skew"), [(MOE, 3), (MOE, 7), (HYBRID, 10), ("Gemma-4-26B-A4B-NVFP4", 5)]
)
def test_a_skewed_router_gives_its_ratio(narrow, name, skew):
    """The busiest expert has 190 tokens or more, so chance is 7%; and the worst layer counts."""
    text = {"hidden_size": 256, "num_hidden_layers": 2, "vocab_size": 8192, "global_head_dim": 16}
    model = narrow(name, text=text, random_router_skew=skew)
    sizes = ("--batches", 1, "--mean-context", 1024, "--generate", 1, "--prefill-chunk", 1024)
    assert bench(model, *sizes)["busiest_expert"] == pytest.approx(skew, rel=0.2)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"random_router_skew": 8}, "8 of 128 experts reaches at most 7.2"),
        ({"random_router_skew": 0.5}, "random_router_skew must be a number of at least 1"),
        ({"random_router_skew": "5"}, "random_router_skew must be a number of at least 1"),
        ({"random_router_skew": 5, "quantization": {"bits": 4, "group_size": 32}}, "not quantised"),
    ],
)
def test_a_skew_that_cannot_be_given_is_refused(narrow, changes, words):
    model = narrow(MOE, text={"moe_intermediate_size": 32}, **changes)
    assert words in refusal("bench", model, *ON_CPU)


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (("--batches", "1,,2"), 2, "not '1,,2'"),
        (("--batches", "2000"), 2, "from 1 to 1024"),
        (("--prefills", "4k"), 2, "not '4k'"),
        (("--batches", "1,8", "--max-batch", 4), 2, "more than --max-batch"),
        (("--prefills", "8,63", "--context", 64), 1, "--prefills 63"),
        (("--batches", 1, "--context", 64), 1, "--mean-context 1024"),
        (("--batches", "1,64", "--memory", "20M"), 1, "--batches 64 needs"),
        (("--batches", "1,2,3", "--context", 64, "--mean-context", 8), 1, "did not fit"),
    ],
)
def test_sizes_that_cannot_be_timed_are_refused(narrow, options, status, words):
    assert words in refusal("bench", narrow(DENSE), *ON_CPU, *options, status=status)


def test_the_sweep_prints_a_table_and_draws_a_chart(narrow, tmp_path):
    dense, moe = narrow(DENSE, "dense"), narrow(MOE, "<a> mixture")
    report, chart = tmp_path / "sweep.json", tmp_path / "sweep.svg"
    sizes = ("--batches", "1,2,8", "--prompts", "20,400", "--context", 40, "--skew", "1,6,9")
    options = ("--program", PROGRAM, "--options=--device cpu --threads 1 --generate 2")
    models = (f"{dense} --quantize fp8", moe)
    result = script("sweep.py", *models, *sizes, *options, "--json", report, "--chart", chart)

    assert result.returncode == 1 and b"skew 9: millrace ended" in result.stderr
    *runs, failed = json.loads(report.read_text())["runs"]
    assert "at most 7.2" in failed["error"]
    names = ["dense --quantize fp8", "<a> mixture", "<a> mixture, skew 6"]
    assert [run["name"] for run in runs] == names
    assert runs[1]["busiest_expert"] < 4 < runs[2]["busiest_expert"]
    for run, line in zip(runs, result.stdout.decode().splitlines()[2:], strict=True):
        cells, row = [cell.strip() for cell in line.split("|")[1:]], run["decode"][2]
        assert cells[0] == run["name"]
        assert cells[3] == f"{row['decode_tok_s']:,.0f} ({row['ceiling_share']:.0%})"
        assert cells[5] == f"{run['prefill'][1]['prefill_tok_s']:,.0f}"

    assert set(names) <= {element.text for element in ElementTree.parse(chart).iter()}
    assert script("sweep_chart.py", report, tmp_path / "again.svg").returncode == 0
    assert (tmp_path / "again.svg").read_text() == chart.read_text()


def test_the_chart_has_a_log_axis_and_shows_the_last_report(tmp_path):
    def report(name, shares):
        rows = [dict(batch=b, ceiling_share=s, decode_tok_s=1) for b, s in shares.items()]
        runs = [{"name": "A", "device": "X", "decode": rows}]
        (tmp_path / name).write_text(json.dumps({"runs": runs}))
        return tmp_path / name

    old, new = report("old", {1: 0.1}), report("new", {1: 0.9, 8: 0.5, 256: 0.7})
    assert script("sweep_chart.py", old, new, tmp_path / "chart.svg").returncode == 0
    (line,) = ElementTree.parse(tmp_path / "chart.svg").findall("{*}polyline")
    x, y = zip(*(map(float, point.split(",")) for point in line.get("points").split()), strict=True)
    assert (x[1] - x[0]) / (x[2] - x[0]) == pytest.approx(math.log(8, 256), abs=1e-3)
    assert y[0] < y[2] == pytest.approx((y[0] + y[1]) / 2)


def test_clients_that_start_together(narrow, tmp_path):
    options = ("--model", narrow(HYBRID), "--program", PROGRAM, "--json", tmp_path / "out.json")
    sizes = ("--clients", "1,3", "--tokens", 24, 10, "--device", "cpu", "--context", 64)
    result = script("serve.py", "--sections", "clients", *options, *sizes)
    assert result.returncode == 0, result.stderr.decode()
    results = json.loads((tmp_path / "out.json").read_text())
    assert [row["value"] * row["details"]["seconds"] for row in results] == pytest.approx([10, 30])
