"""Compares Millrace's CPU back end with transformers, on the same threads.

Both prefill a prompt of random tokens and then decode greedily, and the median of the repeats
counts. transformers runs in f32 and in bf16, and each ratio is against the faster of the two.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

PROGRAM = Path(__file__).resolve().parent.parent / "build" / "millrace"


class Speed(NamedTuple):
    """Tokens a second."""

    prefill: float
    decode: float


def time_millrace(args: argparse.Namespace) -> tuple[str, Speed]:
    command = [str(args.program), "bench", args.model, "--json", "--device", "cpu"]
    for option in ("threads", "prompt", "generate", "repeats"):
        command += [f"--{option}", str(getattr(args, option))]
    finished = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if finished.returncode:
        raise SystemExit(finished.returncode)  # it has said why
    result = json.loads(finished.stdout)
    return result["device"], Speed(result["prefill_tok_s"], result["decode_tok_s"])


def time_generation(model: torch.nn.Module, n_prompt: int, n_steps: int) -> Speed:
    prompt = torch.randint(model.config.vocab_size, (1, n_prompt))
    start = time.perf_counter()
    output = model(prompt, use_cache=True, logits_to_keep=1)
    prefilled = time.perf_counter()
    for _ in range(n_steps):
        output = model(output.logits.argmax(-1), past_key_values=output.past_key_values)
    return Speed(n_prompt / (prefilled - start), n_steps / (time.perf_counter() - prefilled))


def time_transformers(args: argparse.Namespace, dtype: torch.dtype) -> Speed:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).eval()
    with torch.inference_mode():
        time_generation(model, args.prompt, 2)  # warms up
        runs = [time_generation(model, args.prompt, args.generate) for _ in range(args.repeats)]
    return Speed(*map(statistics.median, zip(*runs, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--prompt", type=int, default=128, help="tokens")
    parser.add_argument("--generate", type=int, default=64, help="decode steps")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--program", type=Path, default=PROGRAM)
    args = parser.parse_args()
    if not args.program.is_file():
        parser.error(f"there is no {args.program}; run make first")
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)

    device, ours = time_millrace(args)
    theirs = {
        "transformers, f32": time_transformers(args, torch.float32),
        "transformers, bf16": time_transformers(args, torch.bfloat16),
    }
    best = Speed(*map(max, zip(*theirs.values(), strict=True)))

    print(f"{args.model} on {device}: prompt {args.prompt}, {args.generate} decode steps\n")
    print(f"{'':20}{'prefill tok/s':>15}{'decode tok/s':>15}")
    for name, speed in {"Millrace": ours, **theirs}.items():
        print(f"{name:20}{speed.prefill:15.1f}{speed.decode:15.1f}")
    print(f"{'ratio':20}{ours.prefill / best.prefill:14.2f}x{ours.decode / best.decode:14.2f}x")


if __name__ == "__main__":
    main()
