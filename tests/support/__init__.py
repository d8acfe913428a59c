"""What the Python tests share. This module says where things are, and runs the program."""

import functools
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("MILLRACE_BUILD", ROOT / "build"))
PROGRAM = BUILD / "millrace"
SHARED_DATA = Path(os.environ.get("MILLRACE_TEST_DATA", ROOT.parent / "shared" / "data"))
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fetch_smollm2():
    """Its folder in the Hugging Face cache. Asks by name, as some mirrors list no folders."""
    from huggingface_hub import hf_hub_download

    stems = ("config", "generation_config", "tokenizer", "tokenizer_config", "special_tokens_map")
    names = [*(f"{stem}.json" for stem in stems), "model.safetensors"]
    (folder,) = {Path(hf_hub_download(SMOLLM2, name)).parent for name in names}
    return str(folder)


def attempt(*arguments, stdin=b"", env=None, program=PROGRAM):
    """Runs the program, whatever comes of it. Its output stays in bytes."""
    return subprocess.run(
        [program, *map(str, arguments)],
        input=stdin.encode() if isinstance(stdin, str) else stdin,
        capture_output=True,
        env=os.environ | (env or {}),
        timeout=600,
        check=False,
    )


def millrace(*arguments, **options):
    """The standard output of a run that must succeed."""
    result = attempt(*arguments, **options)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    return result.stdout.decode()


def refusal(*arguments, status=1, **options):
    """The message of a run that must fail with `status` and print no result."""
    result = attempt(*arguments, **options)
    assert (result.returncode, result.stdout) == (status, b""), result.stderr.decode(
        errors="replace"
    )
    return result.stderr.decode(errors="replace")


@functools.cache
def has_gpu():
    return Path("/dev/nvidiactl").exists()
