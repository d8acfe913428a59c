"""Measures decode at several batch sizes and prefill at several lengths, on random weights.

A MODEL is a folder with a config.json. Options of `millrace bench`, and --skew, may follow the
folder in the same argument: "bench/models/Llama-3.1-8B --quantize int4".
"""

import argparse
import contextlib
import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from measure import HERE, Figures, Unmeasured, last_line
from sweep_chart import draw


@dataclass
class Model:
    folder: Path
    options: list[str]
    skews: list[float]

    def name(self, skew: float) -> str:
        words = [self.folder.resolve().name, *self.options]
        return " ".join(words) + (f", skew {skew:g}" if skew != 1 else "")


def skew_list(text: str) -> list[float]:
    skews = [float(word) for word in text.split(",")]
    if not all(1 <= skew < float("inf") for skew in skews):
        raise argparse.ArgumentTypeError(f"a skew is a number of at least 1, unlike '{text}'")
    return skews


def read_model(argument: str, skews: list[float]) -> Model:
    folder, *words = [argument] if Path(argument).is_dir() else shlex.split(argument)
    parser = argparse.ArgumentParser(prog=folder, add_help=False, allow_abbrev=False)
    parser.add_argument("--skew", type=skew_list, default=skews)
    own, options = parser.parse_known_args(words)
    if not Path(folder, "config.json").is_file():
        raise ValueError(f"{folder} has no config.json")
    return Model(Path(folder), options, own.skew)


def millrace(program: Path, *arguments: object) -> Figures:
    command = [str(program), *map(str, arguments), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise Unmeasured(f"millrace ended with {result.returncode}: {last_line(result.stderr)}")
    figures: Figures = json.loads(result.stdout)
    return figures


@contextlib.contextmanager
def skewed(folder: Path, skew: float) -> Iterator[Path]:
    """A temporary twin of the model, whose config asks the random router for that skew."""
    if skew == 1:
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for file in folder.resolve().iterdir():
            if file.name != "config.json":
                Path(scratch, file.name).symlink_to(file)
        config = json.loads((folder / "config.json").read_bytes())
        Path(scratch, "config.json").write_text(json.dumps(config | {"random_router_skew": skew}))
        yield Path(scratch)


def measure(model: Model, arguments: argparse.Namespace) -> Iterator[Figures]:
    """A dense model has no routing to skew, and so runs once."""
    workload = ["--random-weights", "--mean-context", arguments.context]
    workload += ["--batches", arguments.batches] if arguments.batches else []
    workload += ["--prefills", arguments.prompts] if arguments.prompts else []
    workload += [*shlex.split(arguments.options), *model.options]
    skews = model.skews
    with contextlib.suppress(Unmeasured):  # the benchmark then meets the same fault
        if skews != [1] and not millrace(arguments.program, "inspect", model.folder)["experts"]:
            skews = [1]
    for skew in skews:
        start = time.perf_counter()
        try:
            with skewed(model.folder, skew) as folder:
                figures = millrace(arguments.program, "bench", folder, *workload)
        except (Unmeasured, ValueError) as error:
            figures = {"error": str(error)}
        outcome = figures.get("error", f"{time.perf_counter() - start:.1f} s")
        print(f"{model.name(skew)}: {outcome}", file=sys.stderr, flush=True)
        yield {"name": model.name(skew), "skew": skew} | figures


def cells(run: Figures, batches: list[int], prompts: list[int]) -> list[str]:
    decode = {
        row["batch"]: f"{row['decode_tok_s']:,.0f} ({row['ceiling_share']:.0%})"
        for row in run["decode"]
    }
    prefill = {row["prompt"]: f"{row['prefill_tok_s']:,.0f}" for row in run["prefill"]}
    contexts = [row["mean_context"] for row in run["decode"]]
    return [
        run["name"],
        *(decode.get(batch, "") for batch in batches),
        *(prefill.get(prompt, "") for prompt in prompts),
        f"{min(contexts):,} to {max(contexts):,}" if contexts else "",
        f"{run['busiest_expert']:.1f}" if "busiest_expert" in run else "",
        f"{run['read_ceiling_gb_s']:,.0f}",
    ]


def table(runs: list[Figures]) -> str:
    """In Markdown, aligned so that it also reads well in a terminal."""
    batches = sorted({row["batch"] for run in runs for row in run["decode"]})
    prompts = sorted({row["prompt"] for run in runs for row in run["prefill"]})
    heading = ["Model, in tok/s (share)", *(f"Batch {batch}" for batch in batches)]
    heading += [f"Prefill {prompt:,}" for prompt in prompts]
    heading += ["Mean context", "Busiest expert", "Ceiling, GB/s"]
    rows = [heading, ["---", *["---:"] * (len(heading) - 1)]]
    rows += [cells(run, batches, prompts) for run in runs]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ([name.ljust(first), *map(str.rjust, rest, widths)] for name, *rest in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL")
    add("--batches", default="1,8,64,256", help="default %(default)s; '' for none")
    add("--prompts", default="4000,32000", help="default %(default)s; '' for none")
    add("--context", type=int, default=1024, help="of the decode steps; default %(default)s")
    add("--skew", type=skew_list, default=[1], help="busiest expert over the mean, such as 1,5")
    add("--options", default="", help="for every model, as in --options='--device cpu'")
    add("--program", type=Path, default=HERE.parent / "build" / "millrace")
    add("--json", type=Path, help="also write the figures here")
    add("--chart", type=Path, help="draw the shares in this SVG file")
    arguments = parser.parse_args()
    try:
        models = [read_model(argument, arguments.skew) for argument in arguments.models]
    except ValueError as error:
        parser.error(str(error))
    if not arguments.batches and (arguments.chart or not arguments.prompts):
        parser.error("--batches may be empty only with --prompts and without --chart")
    for path in filter(None, [arguments.json, arguments.chart]):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent} for {path.name}")

    runs = []
    for run in (run for model in models for run in measure(model, arguments)):
        runs.append(run)
        if arguments.json:
            arguments.json.write_text(json.dumps({"runs": runs}, indent=1) + "\n")
    if measured := [run for run in runs if "error" not in run]:
        print(table(measured))
        for run in measured:
            if reason := run.get("kernel_fallback"):
                print(f"{run['name']}: a slower kernel stood in, because {reason}")
        if arguments.chart:
            arguments.chart.write_text(draw(measured))
    sys.exit(len(measured) < len(runs))


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(str(error))
