import json
import sys

from support import ROOT, attempt
from support.serving import WITH_MTP, write_config


def test_the_table_of_costs_counts_rounds_and_names_what_is_missing(tmp_path):
    shape = tmp_path / "Qwen3.6-27B-FP8"
    shape.mkdir()
    write_config(shape, **WITH_MTP)
    result = attempt(
        *(ROOT / "bench/drafter_cost.py", "mtp", "moe", "--batches", 1, "--drafts", 3),
        *("--models", tmp_path, "--json", tmp_path / "out.json", "--steps", 200),
        *("--options", '{"device": "cpu", "threads": 1}'),
        program=sys.executable,
        env={"PYTHONPATH": str(ROOT / "python")},
    )
    assert result.returncode == 1, result.stderr
    greedy, hot, *absent = json.loads((tmp_path / "out.json").read_text())
    assert greedy["plain"]["drafts_per_step"] == 0
    assert round(greedy["speculative"]["drafts_per_step"]) == 3
    assert hot["speculative"]["acceptance_length"] > 2
    assert ["Qwen3.6-35B-A3B-NVFP4" in row["error"] for row in absent] == [True, True]
    assert result.stdout.count(b"not measured") == 2
