"""fetch_cuda_wheels.py MILLRACE: gets NVRTC and cuBLASLt for a machine that has only the driver."""

import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

OLDEST_MINOR = 2  # of CUDA 12, as in src/backend/cuda/runtime/libraries.c


def wheels_for(driver_version: str) -> list[str]:
    """Empty for a driver before CUDA 12. A driver cannot load PTX from a newer NVRTC, so they are
    newer only where they must be: it still runs the binaries of its own major version."""
    major, minor = map(int, driver_version.split(".")[:2])
    if major >= 13:
        return ["nvidia-cuda-nvrtc==13.0.*", "nvidia-cublas==13.1.*"]
    if major == 12:
        versions = f">=12.{OLDEST_MINOR},<12.{max(minor, OLDEST_MINOR) + 1}"
        return [f"nvidia-{name}-cu12{versions}" for name in ("cuda-nvrtc", "cublas")]
    return []


def install(wheels: list[str], target: Path) -> bool:
    """The wheels share one top folder, which pip replaces whole, so they always go in together."""
    pip = ["-m", "pip", "install", "--upgrade", "--no-deps", "--only-binary", ":all:"]
    with tempfile.TemporaryDirectory() as scratch:
        venv.create(scratch, with_pip=True)  # Debian's Python has no pip of its own
        command = [f"{scratch}/bin/python", *pip, "--target", str(target), *wheels]
        return subprocess.run(command, stdout=sys.stderr, check=False).returncode == 0


def main(program: str) -> int:
    report = subprocess.run([program, "doctor", "--json"], stdout=subprocess.PIPE, check=False)
    if not report.stdout:
        print(f"`{program} doctor` failed with status {report.returncode}.", file=sys.stderr)
        return 1
    cuda = json.loads(report.stdout)["cuda"]
    if not cuda["driver"]["found"] or (cuda["nvrtc"]["found"] and cuda["cublaslt"]["found"]):
        return 0
    version = cuda["driver"]["version"]
    if not (wheels := wheels_for(version)):
        print(f"The driver is for CUDA {version}; update it to use the GPU.", file=sys.stderr)
        return 0
    target = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "millrace", "wheels")
    print(f"Fetching NVIDIA's NVRTC and cuBLAS into {target}", file=sys.stderr)
    if install(wheels, target):
        return 0
    print("That failed. Try again, or use `build/millrace run --device cpu`.", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
