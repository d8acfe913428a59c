"""Runs Millrace beside its peers on this machine, and prints each target with its verdict.

The exit status is 0 if every chosen target was measured, whether it was met or not.
"""

import argparse
import json
import os
import shlex
import sys
import tempfile
from pathlib import Path

import targets
from measure import HERE, Figures, Lab, Unmeasured

GPU_SECTIONS = [
    "decode",
    "prefill",
    "attention",
    "causal",
    "quantized",
    "gguf",
    "fusion",
    "experts",
    "ranks",
    "modes",
    "start",
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", help=f"default: {' '.join(GPU_SECTIONS)}; there is also cpu")
    add("--program", type=Path, default=HERE.parent / "build" / "millrace")
    add("--options", default="--device cuda", help="for millrace; default: %(default)s")
    add("--checkpoint", type=Path, help="for start: weights and a tokenizer, shaped like Qwen3-4B")
    add("--cpu-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for cpu")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for cpu")
    add("--no-peers", action="store_true", help="leave out PyTorch, and the lines that need it")
    add("--json", type=Path, metavar="FILE", help="write the verdicts and every raw figure")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - {*GPU_SECTIONS, "cpu"}:
        parser.error(f"there is no section {', '.join(sorted(unknown))}")
    if not arguments.program.is_file():
        parser.error(f"{arguments.program} is missing; run make, or give --program")
    return arguments


def choose_sections(lab: Lab, arguments: argparse.Namespace) -> dict[str, targets.Section]:
    sections = {
        "decode": targets.decode_section(lab),
        "prefill": targets.prefill_section(lab),
        "attention": targets.attention_section(lab),
        "causal": targets.causal_section(lab),
        "quantized": targets.quantized_section(lab),
        "gguf": targets.gguf_section(lab),
        "fusion": targets.fusion_section(lab),
        "experts": targets.experts_section(lab),
        "ranks": targets.ranks_section(lab),
        "modes": targets.modes_section(lab),
        "start": targets.start_section(lab, arguments.checkpoint),
        "cpu": targets.cpu_section(lab, arguments.cpu_model, arguments.threads),
    }
    return {name: sections[name] for name in arguments.sections or GPU_SECTIONS}


def judge(target: targets.Target) -> Figures:
    line: Figures = {
        "name": target.name,
        "unit": target.unit,
        "at_least": target.at_least,
        "at_most": target.at_most,
    }
    try:
        value, detail = target.read()
    except (Unmeasured, KeyError) as error:
        why = f"a report lacks {error}" if isinstance(error, KeyError) else str(error)
        return line | {"measured": None, "verdict": "not measured", "detail": why}
    too_low = target.at_least is not None and value < target.at_least
    too_high = target.at_most is not None and value > target.at_most
    verdict = "not met" if too_low or too_high else "met"
    return line | {"measured": value, "verdict": verdict, "detail": detail}


def print_line(*cells: str) -> None:
    print("| {:<50} | {:<19} | {:>13} | {:<12} | {} |".format(*cells), flush=True)


def print_verdict(line: Figures) -> None:
    unit, value = line["unit"], line["measured"]
    bound = "at_most" if line["at_least"] is None else "at_least"
    measured = "" if value is None else f"{value:.{1 if unit == '%' else 2}f} {unit}"
    target = f"{bound.replace('_', ' ')} {line[bound]:g} {unit}"
    print_line(line["name"], target, measured, line["verdict"], line["detail"])


def compare(lab: Lab, arguments: argparse.Namespace) -> bool:
    sections = choose_sections(lab, arguments)
    if not arguments.no_peers:
        lab.run_peers(dict.fromkeys(peer for part in sections.values() for peer in part.peers))

    verdicts: dict[str, list[Figures]] = {}
    for name, section in sections.items():
        for target in section.targets:
            verdicts.setdefault(name, []).append(judge(target))
            if arguments.json:  # at every line, so that a run that is cut short keeps its figures
                report = {"sections": verdicts, "measurements": lab.results}
                arguments.json.write_text(json.dumps(report, indent=1) + "\n")
        print(f"\n{section.title}\n")
        print_line("", "target", "measured", "verdict", "from")
        print_line(*["---"] * 5)
        for line in verdicts[name]:
            print_verdict(line)
    devices = {figures["device"] for figures in lab.results.values() if "device" in figures}
    print(f"\nMeasured on: {', '.join(sorted(devices)) or 'nothing'}")
    return all(line["measured"] is not None for lines in verdicts.values() for line in lines)


def main() -> int:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(arguments.program.resolve(), shlex.split(arguments.options), Path(folder))
        return 0 if compare(lab, arguments) else 1


if __name__ == "__main__":
    sys.exit(main())
