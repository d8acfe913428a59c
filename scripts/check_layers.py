"""check_layers.py SRC: checks that includes point only downwards through the folders of SRC."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the top down. The faces use the library as any program would, through its public headers.
FACES = ("cli", "server")
LIBRARY = [
    ("engine", "ops"),
    ("model",),
    ("text",),
    ("runner",),
    ("backend",),
    ("program",),
    ("checkpoint",),
    ("base",),
]
FOLDERS = {*FACES, *(folder for layer in LIBRARY for folder in layer)}

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def allowed(folder: str) -> set[str]:
    if folder in FACES:
        return {*FACES, "base"}
    depth = next(i for i, layer in enumerate(LIBRARY) if folder in layer)
    return {folder, *(lower for layer in LIBRARY[depth + 1 :] for lower in layer)}


def faults(path: Path, folder: str) -> Iterator[str]:
    if folder not in FOLDERS:
        yield f"{path}: {folder} has no place among the layers in {Path(__file__).name}"
        return
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        if not (include := INCLUDE.match(line)):
            continue
        parts = include[1].split("/")
        if ".." in parts:
            yield f"{path}:{number}: name {include[1]} by its path from src/"
        elif parts[0] in FOLDERS - allowed(folder):
            yield f"{path}:{number}: {folder}/ may not include {include[1]}"


def main(source: Path) -> int:
    files = sorted(p for p in source.rglob("*") if p.suffix in {".c", ".h", ".cu", ".cuh"})
    found = [fault for p in files for fault in faults(p, p.relative_to(source).parts[0])]
    for fault in found:
        print(fault, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
