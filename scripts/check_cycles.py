"""check_cycles.py BUILD: checks that the files of src/ do not call each other in cycles."""

import graphlib
import itertools
import json
import subprocess
import sys
from pathlib import Path


def read_calls(build: Path) -> dict[str, dict[str, str]]:
    """For each source file: the files whose symbols it uses, each with one such symbol."""
    source = Path(__file__).resolve().parent.parent / "src"
    files = {
        entry["command"].partition(" -o ")[2].split()[0]: str(
            Path(entry["file"]).relative_to(source)
        )
        for entry in json.loads((build / "compile_commands.json").read_text())
        if Path(entry["file"]).is_relative_to(source)
    }
    command = ["nm", "--extern-only", "--print-file-name", "--portability", *files]
    listing = subprocess.run(command, cwd=build, capture_output=True, text=True, check=True).stdout
    symbols = [(files[row[0][:-1]], row[1], row[2]) for row in map(str.split, listing.splitlines())]
    owners = {name: file for file, name, kind in symbols if kind != "U"}
    calls: dict[str, dict[str, str]] = {file: {} for file in files.values()}
    for file, name, kind in symbols:
        if kind == "U" and name in owners:
            calls[file][owners[name]] = name
    return calls


def main(build: Path) -> int:
    calls, status = read_calls(build), 0
    while True:
        try:
            graphlib.TopologicalSorter(calls).prepare()
            return status
        except graphlib.CycleError as error:
            cycle, status = error.args[1][::-1], 1
            links = [f"{a} uses {calls[a][b]} of" for a, b in itertools.pairwise(cycle)]
            print(*links, cycle[0], file=sys.stderr)
            del calls[cycle[0]][cycle[1]]


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
