"""The operator sweeps, the comparison script and the operators' example: their form, not speed."""

import json
import sys
from xml.etree import ElementTree

import pytest
from support import BUILD, PROGRAM, ROOT, attempt, millrace, refusal


def sweep(op, device, *options):
    arguments = ["--op", op, "--device", device, "--tuning", "off", "--repeats", 1, "--json"]
    report = json.loads(millrace("bench", *arguments, *options))
    assert report["op"] == op
    return report["rows"]


def test_attention_sweep_tries_every_form(device):
    rows = sweep("attention", device, "--max-tokens", 256)
    assert [row["tokens"] for row in rows] == [128, 256]
    forms = ["direct", "auto", *(f"split_{n}" for n in (64, 128, 192, 256, 384, 512))]
    for row in rows:
        assert all(row[f"{form}_us"] > 0 for form in forms)
        kv_bytes = row["tokens"] * 2 * 8 * 256 * 2
        assert row["auto_gb_s"] == pytest.approx(kv_bytes / row["auto_us"] / 1e3)


def test_linear_sweep_reads_each_format_at_its_own_size(device):
    rows = sweep("linear", device, "--max-tokens", 1)
    bits = {
        row["format"]: 8e3 * row["weight_gb_s"] * row["us"] / 4096**2
        for row in rows
        if (row["rows"], row["columns"]) == (4096, 4096)
    }
    expected = {"bf16": 16, "fp8-w8a8": 8, "fp8-w8a16": 8}
    expected |= {"nvfp4": 4 + 8 / 16, "mxfp4": 4 + 8 / 32, "nf4": 4 + 16 / 64}
    assert 4.125 <= bits.pop("int4") < 4.4
    assert bits == pytest.approx(expected, abs=0.01)  # a row's factor adds 32 / 4096


def test_fusion_table_has_a_line_for_each_case():
    _, heading, *lines = millrace("bench", "--op", "fusion", "--device", "cpu").splitlines()
    assert heading.split()[:4] == ["step", "quantizer", "rows", "columns"]
    assert {tuple(line.split()[:4]) for line in lines} == {
        (step, quantizer, rows, columns)
        for step in ("norm", "silu", "gelu")
        for quantizer in ("nvfp4", "fp8")
        for rows in ("1", "2")
        for columns in ("2816", "4096")
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--op", "softmax"], "attention"),
        (["--op", "attention", "--max-tokens", 100], "starts at 128 tokens"),
        (["--op", "attention", "--attention", "direct"], "every form"),
    ],
)
def test_usage_errors(arguments, words):
    assert words in refusal("bench", *arguments, status=2)


def test_comparison_goes_on_after_a_section_fails(tmp_path):
    report = tmp_path / "report.json"
    options = ["--program", PROGRAM, "--options=--device cpu", "--json", report]
    options += ["--checkpoint", tmp_path / "missing"]
    script = ROOT / "bench" / "compare.py"
    result = attempt(script, "start", "fusion", *options, program=sys.executable)
    assert result.returncode == 1, result.stderr.decode()
    sections = json.loads(report.read_text())["sections"]
    assert [line["verdict"] for line in sections["start"]] == ["not measured"] * 3
    assert "missing" in sections["start"][0]["detail"]
    assert len(sections["fusion"]) == 6
    for line in sections["fusion"]:
        assert line["verdict"] == ("met" if line["measured"] >= 1.3 else "not met")
        assert line["name"] in result.stdout.decode()


def test_the_chart_shows_the_last_report_and_keeps_names_as_text(tmp_path):
    def report(name, share):
        lines = [
            {"name": "<A>, share", "unit": "%", "measured": share, "detail": "9 tok/s; 1 of 2"},
            {
                "name": "<A>, against tuned PyTorch",
                "unit": "x",
                "measured": 2,
                "detail": "against 4",
            },
            {"name": "B, share", "unit": "%", "measured": None, "detail": "failed"},
        ]
        content = {"sections": {"decode": lines}, "measurements": {"bench": {"device": "X"}}}
        (tmp_path / name).write_text(json.dumps(content))
        return tmp_path / name

    chart, script = tmp_path / "chart.svg", ROOT / "bench" / "chart.py"
    millrace(script, report("old", 10), report("new", 80), chart, program=sys.executable)
    texts = [element.text for element in ElementTree.parse(chart).iter() if element.text]
    assert texts[2:-1] == ["<A>", "80%", "9 tok/s", "tuned PyTorch", "40%", "4"]


def test_linear_example(device):
    output = millrace(device, program=BUILD / "example_linear")
    expected = [64, 128, 192, 256, -32, -64, -96, -128]
    assert [float(word) for word in output.split()] == pytest.approx(expected, rel=1e-5)
