"""What each --quantize format and an FP8 cache cost a model in perplexity, as a Markdown table.

Run on the CPU, the figures depend on nothing but the model and the text.
"""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent

SETTINGS = [
    [],
    ["--kv-dtype", "fp8"],
    ["--quantize", "fp8"],
    ["--quantize", "fp8", "--activations", "checkpoint"],
    ["--quantize", "nvfp4"],
    ["--quantize", "nf4"],
    ["--quantize", "int4"],
]


def report(program: Path, *arguments: str) -> Any:
    command = [str(program), *arguments, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", default="/usr/share/common-licenses/Apache-2.0")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--program", type=Path, default=ROOT / "build" / "millrace")
    arguments = parser.parse_args()

    print("| Options | Weights (MB) | Perplexity | Change |\n| --- | ---: | ---: | ---: |")
    scores = []
    for settings in SETTINGS:
        options = [arguments.model, "--device", arguments.device, *settings]
        facts = report(arguments.program, "inspect", *options, "--speculate=off")
        size = facts["weight_bytes"] / 1e6
        scores.append(report(arguments.program, "score", *options, "--text", arguments.text))
        perplexity = scores[-1]["perplexity"]
        change = perplexity / scores[0]["perplexity"] - 1
        name = f"`{' '.join(settings)}`" if settings else "none"
        print(f"| {name} | {size:.0f} | {perplexity:.3f} | {change:+.1%} |", flush=True)
    print(f"\n{scores[0]['tokens']} tokens of {arguments.text}")


if __name__ == "__main__":
    main()
