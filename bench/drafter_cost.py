"""What speculation costs on random weights of real shapes, as a Markdown table.

    PYTHONPATH=python MILLRACE_LIBRARY=build/libmillrace.so python3 bench/drafter_cost.py [NAME...]

Each row compares an engine that has a drafter with one that has none, at the same batch, mean
context and temperature. A row with a number of drafts gives the time of a round over that of a
plain step. It is measured twice: greedy, when random weights make every draft miss, and at a
temperature at which drafts hold, since the drafter and the model share their noise. A row whose
name ends in "-miss" is greedy, lets the engine choose the drafts, and gives the throughput over the
plain one.

Steps are counted by the engine's statistics, after prefill and a warm-up. Each engine starts once,
for all the rows that need it. The status is 1 if a row misses its target or cannot be measured.
"""

import argparse
import contextlib
import json
import random
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from millrace import Engine, Error, RequestOptions, Stream

HOT = 30.0  # a temperature at which the noise outweighs the logits
POLL_SECONDS = 1e-4
STALL_SECONDS = 120  # without a step; a first one may compile its kernels
ADMISSION_STEPS = 100  # in which another sequence must begin, while any waits


@dataclass(frozen=True)
class Setup:
    """What an engine is started with."""

    shape: str
    drafter: str | None = None  # "mtp", or a shape
    drafts: int | None = None  # fixed; or None for the engine to choose


@dataclass(frozen=True)
class Load:
    batch: int
    temperature: float

    @property
    def context(self) -> int:
        """To aim for. A short one saves a large batch's prefill, and makes the drafter's share of a
        step the greatest."""
        return 1024 if self.batch <= 16 else 256


@dataclass(frozen=True)
class Row:
    name: str
    setup: Setup
    load: Load
    target: float  # the most that a round may cost, or the least throughput


@dataclass(frozen=True)
class Timing:
    ms_per_step: float
    tok_s: float
    drafts_per_step: float  # of one sequence
    acceptance_length: float  # the tokens that a sequence gains in a step
    mean_context: int


Timings = dict[tuple[Setup, Load], Timing | str]  # a string says why there is none


class Unmeasured(Exception):
    """A measurement failed. The others go on."""


def all_rows() -> list[Row]:
    dense, moe = ("Qwen3.6-27B-FP8", "mtp"), ("Qwen3.6-35B-A3B-NVFP4", "mtp")
    dflash = ("Qwen3.5-27B", "Qwen3.8-27B-DFlash2")
    rounds = [  # name, models, drafts, batch, target
        ("mtp", dense, 3, 1, 1.35),
        ("mtp", dense, 7, 1, 1.7),
        ("mtp", dense, 3, 16, 1.5),
        ("dflash", dflash, 7, 1, 1.45),
        ("moe", moe, 3, 1, 1.9),
    ]
    misses = [  # 256 recurrent states do not fit in 80 GB beside 27B weights of 16 bits
        ("mtp-miss", dense, (1, 16, 64, 256)),
        ("dflash-miss", dflash, (1, 16, 64)),
        ("moe-miss", moe, (1, 16, 64, 256)),
        ("model-miss", ("Llama-3.1-8B", "Llama-3.2-1B"), (1, 64)),
    ]
    return [
        Row(name, Setup(*models, drafts), Load(batch, temperature), target)
        for name, models, drafts, batch, target in rounds
        for temperature in (0, HOT)
    ] + [
        Row(name, Setup(*models), Load(batch, 0), 0.97)
        for name, models, batches in misses
        for batch in batches
    ]


# ---- Measuring -----------------------------------------------------------------------------------


def await_steps(engine: Engine, count: int) -> tuple[float, dict[str, Any]]:
    """The moment at which the engine has taken `count` more steps, and its statistics then."""
    stats = engine.stats()
    wanted, last, moved_at = stats["steps"] + count, stats["steps"], time.perf_counter()
    while stats["steps"] < wanted:
        time.sleep(POLL_SECONDS)
        stats = engine.stats()
        if stats["steps"] > last:
            last, moved_at = stats["steps"], time.perf_counter()
        elif time.perf_counter() - moved_at > (
            STALL_SECONDS if stats["running"] or stats["waiting"] else 1
        ):
            raise Unmeasured("the engine stopped taking steps")
    return moved_at, stats


def await_idle(engine: Engine) -> dict[str, Any]:
    while (stats := engine.stats())["running"] or stats["waiting"]:
        time.sleep(POLL_SECONDS)
    return stats


def await_batch(engine: Engine, batch: int) -> None:
    most, steps_without_more = 0, 0
    while most < batch:
        running = await_steps(engine, 1)[1]["running"]
        steps_without_more = 0 if running > most else steps_without_more + 1
        most = max(most, running)
        if steps_without_more > ADMISSION_STEPS:
            raise Unmeasured(f"the cache holds only {most} of {batch} sequences")


def submit(engine: Engine, load: Load, length: int) -> list[Stream]:
    """As generate_batch() does: as one client, whose prompts do not wait for its own replies."""
    tokens = range(engine.stats()["vocabulary"])
    prompts = [random.Random(seed).choices(tokens, k=length) for seed in range(load.batch)]
    sampling = RequestOptions(
        temperature=load.temperature, top_k=0, top_p=1, seed=0, ignore_eos=True, ids_only=True
    )
    requests = engine._batch(prompts, None, sampling).waiting
    return [Stream(engine._handle, request) for request in requests]


def time_load(engine: Engine, load: Load, warm_up: int, steps: int) -> Timing:
    idle = await_idle(engine)
    gain = 1 + (idle["draft_tokens"] if load.temperature == HOT else 0)  # tokens in a step
    length = max(load.context - gain * (warm_up + steps // 2), 1)
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(stream) for stream in submit(engine, load, length)]
        await_batch(engine, load.batch)
        for stream in streams:
            next(stream)
        began, before = await_steps(engine, warm_up)
        ended, after = await_steps(engine, steps)
    if after["running"] != load.batch or after["preemptions"] > idle["preemptions"]:
        raise Unmeasured(f"the cache or the context does not hold {load.batch} sequences")

    steps = after["steps"] - before["steps"]
    drafted, accepted = (
        (after[key] - before[key]) / (steps * load.batch)
        for key in ("drafted_tokens", "accepted_tokens")
    )
    halfway = (before["generated_tokens"] + after["generated_tokens"]) / 2
    return Timing(
        ms_per_step=1e3 * (ended - began) / steps,
        tok_s=load.batch * steps * (1 + accepted) / (ended - began),
        drafts_per_step=drafted,
        acceptance_length=1 + accepted,
        mean_context=length + round((halfway - idle["generated_tokens"]) / load.batch),
    )


def start_engine(setup: Setup, max_batch: int, arguments: argparse.Namespace) -> Engine:
    options: dict[str, Any] = {"speculate": "off"}
    if setup.drafter == "mtp":
        options = {"speculate": "mtp"}
    elif setup.drafter:
        options = {"draft": arguments.models / setup.drafter}
    if setup.drafts:
        options |= {"draft_tokens": setup.drafts, "fixed_drafts": True}
    options |= {"random_weights": True, "no_prefix_cache": True, "max_batch": max_batch}
    return Engine(arguments.models / setup.shape, **options | arguments.options)


def measure(rows: list[Row], arguments: argparse.Namespace) -> Timings:
    loads: dict[Setup, dict[Load, None]] = {}  # as ordered sets
    for row in rows:
        for setup in Setup(row.setup.shape), row.setup:
            loads.setdefault(setup, {})[row.load] = None

    timings: Timings = {}
    for setup, its_loads in loads.items():
        start = time.perf_counter()
        try:
            with start_engine(setup, max(load.batch for load in its_loads), arguments) as engine:
                device = engine.stats()["device"]
                print(f"{setup} on {device}: {time.perf_counter() - start:.1f} s", file=sys.stderr)
                for load in its_loads:
                    try:
                        timing = time_load(engine, load, arguments.warm_up, arguments.steps)
                        timings[setup, load] = timing
                    except Unmeasured as error:
                        timings[setup, load] = str(error)
                    print(f"  {load}: {timings[setup, load]}", file=sys.stderr, flush=True)
        except Error as error:
            print(f"{setup}: {error}", file=sys.stderr, flush=True)
            for load in its_loads:
                timings.setdefault((setup, load), str(error))
    return timings


# ---- Reporting -----------------------------------------------------------------------------------


def judge(row: Row, timings: Timings) -> dict[str, Any]:
    result = {"name": row.name, **asdict(row.setup), **asdict(row.load), "target": row.target}
    plain, ours = timings[Setup(row.setup.shape), row.load], timings[row.setup, row.load]
    if isinstance(plain, str) or isinstance(ours, str):
        return result | {"met": False, "error": plain if isinstance(plain, str) else ours}
    result |= {"plain": asdict(plain), "speculative": asdict(ours)}
    if not row.setup.drafts:
        ratio = ours.tok_s / plain.tok_s
        return result | {"ratio": ratio, "met": ratio >= row.target}
    if round(ours.drafts_per_step) != row.setup.drafts:
        return result | {"met": False, "error": f"{ours.drafts_per_step:.2f} drafts a step"}
    ratio = ours.ms_per_step / plain.ms_per_step
    return result | {"ratio": ratio, "met": ratio <= row.target}


def print_table(results: list[dict[str, Any]]) -> None:
    print(
        "| Shape | Drafter | Batch | Temperature | Drafts | Acceptance length "
        "| Plain, ms | Drafting, ms | Ratio | Target |"
    )
    print("| --- | --- |" + 7 * " ---: |" + " --- |")
    for result in results:
        cells = [result["shape"], result["drafter"], result["batch"], f"{result['temperature']:g}"]
        if "error" in result:
            cells += [""] * 5 + [f"not measured: {result['error']}"]
        else:
            ours, bound = result["speculative"], "cost <=" if result["drafts"] else "throughput >="
            cells += [
                result["drafts"] or f"{ours['drafts_per_step']:.2f}, chosen",
                f"{ours['acceptance_length']:.2f}",
                f"{result['plain']['ms_per_step']:.2f}",
                f"{ours['ms_per_step']:.2f}",
                f"{result['ratio']:.3f}",
                f"{bound} {result['target']}: {'met' if result['met'] else 'MISSED'}",
            ]
        print("| " + " | ".join(map(str, cells)) + " |")


def main() -> int:
    rows = all_rows()
    names = list(dict.fromkeys(row.name for row in rows))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"of {', '.join(names)}; default all")
    add("--batches", type=int, nargs="+", help="only the rows of these batches")
    add("--drafts", type=int, nargs="+", help="of the rows with fixed drafts, only these")
    add("--warm-up", type=int, default=32, help="untimed steps; default %(default)s")
    add("--steps", type=int, default=96, help="timed steps; default %(default)s")
    add("--models", type=Path, default=Path(__file__).resolve().parent / "models")
    add("--options", type=json.loads, default='{"device": "cuda"}', help="for Engine, as JSON")
    add("--json", type=Path, help="also write every figure to this file")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"there is no row named {min(unknown)}")
    if min(arguments.warm_up, arguments.steps) < 1:
        parser.error("--warm-up and --steps take at least 1")
    rows = [
        row
        for row in rows
        if row.name in (arguments.names or names)
        and (not arguments.batches or row.load.batch in arguments.batches)
        and (not arguments.drafts or row.setup.drafts in (None, *arguments.drafts))
    ]
    if not rows:
        parser.error("no row matches")

    timings = measure(rows, arguments)
    results = [judge(row, timings) for row in rows]
    print_table(results)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    return int(not all(result["met"] for result in results))


if __name__ == "__main__":
    sys.exit(main())
