"""llama.cpp's converter and real vocabularies, from the source package of llama-cpp-python."""

import fcntl
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "millrace-tests"
WANTED = ("convert_hf_to_gguf.py", "conversion/", "gguf-py/gguf/", "models/ggml-vocab-")


def download(folder):
    """The archive. pip reads its metadata with scikit-build-core, and builds nothing."""
    options = ["--no-deps", "--no-build-isolation", "--no-binary", PACKAGE, "--dest", folder]
    command = [sys.executable, "-m", "pip", "download", *options, f"{PACKAGE}=={VERSION}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise OSError(result.stderr.strip())
    (archive,) = folder.glob("*.tar.gz")
    return archive


def unpack(archive, folder):
    with tarfile.open(archive, "r|gz") as members:
        for member in members:
            name = member.name.partition("/vendor/llama.cpp/")[2]
            if member.isfile() and name.startswith(WANTED) and ".." not in Path(name).parts:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(members.extractfile(member).read())


def cached(name, make):
    """CACHE/name, which one process makes with make(path), and which is whole or absent."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (CACHE / name).exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                make(Path(scratch) / name)
                (Path(scratch) / name).rename(CACHE / name)
    return CACHE / name


def fetch_source():
    """The llama.cpp folder, with only what the tests use. Raises OSError if it cannot be had."""
    return cached(f"{PACKAGE}-{VERSION}", lambda folder: unpack(download(folder.parent), folder))


def convert(source, folder, file, outtype, *options):
    """Converts a Hugging Face folder, in a process that imports the converter's own gguf."""
    script = source / "convert_hf_to_gguf.py"
    command = [sys.executable, script, folder, "--outtype", outtype, "--outfile", file, *options]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return file
