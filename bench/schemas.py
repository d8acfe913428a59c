"""Coverage of JSON Schema: how many schemas of JSONSchemaBench are compiled and judged rightly.

    python bench/schemas.py JSONSCHEMABENCH/maskbench/data --count 300 --seed 1

JSONSchemaBench is github.com/guidance-ai/jsonschemabench. Each of MaskBench's files in it holds a
schema with valid and invalid instances. A schema passes if it compiles, the masks let each valid
instance through, token by token, and they stop each invalid one. The status is 1 if an invalid
instance gets through.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import IO, Any

from vocabulary import write_tokenizer

DRIVER = Path(__file__).resolve().parent.parent / "build" / "tests" / "constraint"
BYTE_TOKENS = 256
PASSED, UNSOUND = "passed", "accepted an invalid instance"


def write_model(folder: Path) -> None:
    """A model without weights, whose tokens are the bytes and an end token."""
    write_tokenizer(folder / "tokenizer.json", BYTE_TOKENS)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
        "vocab_size": BYTE_TOKENS + 1,
        "eos_token_id": BYTE_TOKENS,
    }
    (folder / "config.json").write_text(json.dumps(config))


def judge(case: dict[str, Any], jobs: IO[str], answers: IO[str]) -> tuple[str, str]:
    """The outcome for one schema, and its cause."""
    tests = case.get("tests", [])
    texts = [json.dumps(test["data"], ensure_ascii=False) for test in tests]  # as MaskBench does
    print(json.dumps({"schema": json.dumps(case["schema"]), "texts": texts}), file=jobs, flush=True)
    answer = json.loads(answers.readline())
    if "error" in answer:
        return "refused", json.dumps(answer["error"])
    verdicts = [(test["valid"], got) for test, got in zip(tests, answer["accepted"], strict=True)]
    for wrong, outcome in (((False, True), UNSOUND), ((True, False), "stopped a valid instance")):
        if wrong in verdicts:
            return outcome, f"instance {verdicts.index(wrong)}"
    return PASSED, ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of MaskBench's files")
    parser.add_argument("--count", type=int, default=300, help="how many schemas to draw")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    files = sorted(options.data.glob("*.json"))
    if not 0 < options.count <= len(files):
        parser.error(f"cannot draw {options.count} of the {len(files)} files in {options.data}")

    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        with subprocess.Popen(
            [DRIVER, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as driver:
            assert driver.stdin and driver.stdout
            for path in random.Random(options.seed).sample(files, options.count):
                outcome, cause = judge(json.loads(path.read_bytes()), driver.stdin, driver.stdout)
                outcomes[outcome] += 1
                if outcome != PASSED:
                    print(path.name, outcome, cause, sep="\t")
    for outcome, count in outcomes.most_common():
        print(f"{count:6} {count / options.count:6.1%} {outcome}")
    return int(UNSOUND in outcomes)


if __name__ == "__main__":
    sys.exit(main())
