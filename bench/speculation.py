"""How many drafts trained models accept, as Markdown tables.

    PYTHONPATH=python MILLRACE_LIBRARY=build/libmillrace.so python3 bench/speculation.py [PART...]

    ngram   n-gram drafts for SmolLM2-360M-Instruct, on tasks that repeat their prompt
    draft   SmolLM2-135M-Instruct drafting for 360M, against transformers
    mtp     a small MTP head on 135M, against PyTorch; the first run trains it, in --work

Replies are greedy. Each is compared with plain decoding's, and in the last two parts the rounds
and the accepted drafts must equal PyTorch's, or the status is 1. On the CPU the figures depend on
nothing but the models and the prompts.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from millrace import Chat, Engine
from mtp_head import Head, final_states, load_model, write_with_head
from ngram_tasks import TASKS
from perplexity import ROOT

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
DRAFTS, REPLY_TOKENS = (3, 7), 64
PROMPTS = [
    "Explain how a water mill works.",
    "Write a Python function that checks whether a number is prime.",
    "What should I pack for a week of hiking?",
    "Why is the sky blue?",
    "Write a polite email that asks for a day off.",
    "A train covers 180 km in 2 hours. How far does it go in 5? Explain the steps.",
    "Summarise the plot of Hamlet.",
    "What is the difference between a virus and a bacterium?",
]

# How many of at most `k` drafts hold after the anchor at index `n` of a text: holds(n, k).
Holds = Callable[[int, int], int]


@dataclass
class Counts:
    rounds: int = 0
    accepted: int = 0

    def __str__(self) -> str:
        return f"{self.rounds} | {self.accepted} | {1 + self.accepted / max(self.rounds, 1):.3f}"


def user(prompt: str) -> Chat:
    return Chat([{"role": "user", "content": prompt}])


# ---- N-gram drafts -------------------------------------------------------------------------------


def ngram_part(options: dict[str, Any]) -> bool:
    print("| Task | Tokens | Rounds | Drafted | Accepted | Tokens a step | Same reply |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | --- |")
    with Engine(LARGE, speculate="off", **options) as engine:
        plain = engine.generate_batch(map(user, TASKS.values()), temperature=0, max_tokens=200)
    all_same = True
    for (task, prompt), expected in zip(TASKS.items(), plain, strict=True):
        with Engine(LARGE, speculate="ngram", fixed_drafts=True, **options) as engine:
            ids = engine.generate(user(prompt), temperature=0, max_tokens=200).token_ids
            stats = engine.stats()
        drafted, accepted = stats["drafted_tokens"], stats["accepted_tokens"]
        same = ids == expected.token_ids
        all_same &= same
        print(
            f"| {task} | {len(ids)} | {stats['drafts']} | {drafted} "
            f"| {accepted / max(drafted, 1):.0%} | {len(ids) / (len(ids) - accepted):.2f} "
            f"| {'yes' if same else 'NO'} |",
            flush=True,
        )
    return all_same


# ---- What PyTorch accepts ------------------------------------------------------------------------


def draft_model_holds(drafter: Any, ids: torch.Tensor) -> Holds:
    """Drafts that hold are the text's own tokens, so one pass over the text gives them all."""
    guesses = drafter(ids[None]).logits[0].argmax(-1)

    def holds(n: int, k: int) -> int:
        return int((guesses[n : n + k] == ids[n + 1 : n + k + 1]).cumprod(0).sum())

    return holds


def mtp_holds(head: Head, ids: torch.Tensor) -> Holds:
    true_states = final_states(head.target, ids)

    def holds(n: int, k: int) -> int:
        states = true_states[:n]
        for held in range(k):
            state = head(states, ids[1 : n + held + 1])[-1:]
            if head.target.lm_head(state).argmax() != ids[n + held + 1]:
                return held
            states = torch.cat([states, state])  # the next draft takes the head's own state
        return k

    return holds


def count_rounds(counts: Counts, holds: Holds, n_prompt: int, length: int, k: int) -> None:
    """The prompt gives the first token, and the last is not worth drafting."""
    n = n_prompt
    while n < length - 2:
        held = holds(n, min(k, length - 2 - n))
        counts.rounds += 1
        counts.accepted += held
        n += held + 1


# ---- Comparing -----------------------------------------------------------------------------------


def compare(
    name: str,
    folder: Path,
    target: Any,
    reference: Callable[[torch.Tensor], Holds],
    options: dict[str, Any],
) -> bool:
    """`options` give the drafter of the model in `folder`, which PyTorch has as `target`."""
    all_equal = True
    for k in DRAFTS:
        expected, same = Counts(), True
        with Engine(folder, draft_tokens=k, fixed_drafts=True, **options) as engine:
            for prompt in PROMPTS:
                prompt_ids = engine.model.encode(user(prompt))
                reply = engine.generate(
                    prompt_ids, temperature=0, max_tokens=REPLY_TOKENS, ignore_eos=True
                )
                ids = torch.tensor(prompt_ids + reply.token_ids)
                greedy = target(ids[None, :-1], logits_to_keep=REPLY_TOKENS).logits[0].argmax(-1)
                same &= greedy.tolist() == reply.token_ids
                count_rounds(expected, reference(ids), len(prompt_ids), len(ids), k)
            stats = engine.stats()
        ours = Counts(stats["drafts"], stats["accepted_tokens"])
        print(f"| {name} | {k} | {ours} | {expected} | {'yes' if same else 'NO'} |", flush=True)
        all_equal &= same and ours == expected
    return all_equal


def pull(program: Path, name: str) -> Path:
    return Path(subprocess.check_output([program, "pull", name], text=True).strip())


def trained_parts(parts: list[str], arguments: argparse.Namespace, options: dict[str, Any]) -> bool:
    print(
        "| Drafter | Drafts | Rounds | Accepted | Acceptance length "
        "| PyTorch's rounds | Accepted | Acceptance length | Same replies |"
    )
    print("| --- |" + 7 * " ---: |" + " --- |")
    small, equal = pull(arguments.program, SMALL), True
    if "draft" in parts:
        large = pull(arguments.program, LARGE)
        reference = partial(draft_model_holds, load_model(small))
        drafting = options | {"draft": small}
        equal &= compare("135M for 360M", large, load_model(large), reference, drafting)
    if "mtp" in parts:
        folder = arguments.work / "SmolLM2-135M-Instruct-MTP"
        if not folder.exists():
            write_with_head(folder, small, arguments.threads)
        head = Head(load_model(small))
        head.load(folder)
        drafting = options | {"speculate": "mtp"}
        equal &= compare("MTP on 135M", folder, head.target, partial(mtp_holds, head), drafting)
    return equal


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, names = parser.add_argument, ["ngram", "draft", "mtp"]
    add("parts", nargs="*", metavar="PART", help="default: all")
    add("--work", type=Path, default=Path.home() / ".cache" / "millrace-bench")
    add("--device", default="cpu")
    add("--threads", type=int, default=1)
    add("--program", type=Path, default=ROOT / "build" / "millrace")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(names):
        parser.error(f"there is no part named {min(unknown)}")
    parts = arguments.parts or names
    torch.set_num_threads(arguments.threads)
    options = {"device": arguments.device, "threads": arguments.threads}

    passed = True
    if "ngram" in parts:
        passed &= ngram_part(options)
        print()
    if "draft" in parts or "mtp" in parts:
        passed &= trained_parts(parts, arguments, options)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
