"""check_layers.py SRC: checks that includes point only downwards through the folders of SRC."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# The folders directly below each one. The faces use the library as any program would, through its
# public headers.
BELOW: dict[str, tuple[str, ...]] = {
    "cli": ("server",),
    "server": ("base",),
    "engine": ("parallel",),
    "parallel": ("executor",),
    "executor": ("model", "runner"),
    "ops": ("runner",),
    "model": ("text", "program"),
    "runner": ("backend",),
    "backend": ("program",),
    "text": ("checkpoint",),
    "program": ("checkpoint",),
    "checkpoint": ("base",),
    "base": (),
}

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def allowed(folder: str) -> set[str]:
    return {folder}.union(*map(allowed, BELOW[folder]))


def faults(path: Path, folder: str) -> Iterator[str]:
    if folder not in BELOW:
        yield f"{path}: {folder} has no place among the layers in {Path(__file__).name}"
        return
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        if not (include := INCLUDE.match(line)):
            continue
        parts = include[1].split("/")
        if ".." in parts:
            yield f"{path}:{number}: name {include[1]} by its path from src/"
        elif parts[0] in BELOW.keys() - allowed(folder):
            yield f"{path}:{number}: {folder}/ may not include {include[1]}"


def main(source: Path) -> int:
    files = sorted(p for p in source.rglob("*") if p.suffix in {".c", ".h", ".cu", ".cuh"})
    found = [fault for p in files for fault in faults(p, p.relative_to(source).parts[0])]
    for fault in found:
        print(fault, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
