"""The CUDA back end on the mock driver of mock_cuda/, which plans everything and runs nothing."""

import functools
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import BUILD, ROOT, millrace

MOCK_DRIVER, MOCK_NVRTC = BUILD / "tests" / "mock_cuda", BUILD / "tests" / "mock_nvrtc"


def environment(arch=90, **settings):
    """NVRTC is a mock too."""
    return {
        "LD_LIBRARY_PATH": f"{MOCK_DRIVER}:{MOCK_NVRTC}",
        "VIRTUAL_ENV": sys.prefix,
        "MOCK_CUDA_ARCH": str(arch),
    } | {name: str(value) for name, value in settings.items()}


@dataclass
class Nvrtc:
    """A real compiler. Under a driver of its own version, no other is preferred to it."""

    folder: Path
    version: tuple

    @classmethod
    @functools.cache
    def usual(cls):
        """The one that this machine would use, which may be among Python's wheels."""
        report = millrace("doctor", "--json", env=environment(LD_LIBRARY_PATH=MOCK_DRIVER))
        found = json.loads(report)["cuda"]["nvrtc"]
        if not found["found"]:
            pytest.skip("no NVRTC")
        return cls(Path(found["path"]).parent, tuple(map(int, found["version"].split("."))))

    @classmethod
    def extreme(cls, major):
        """Of requirements-nvrtc.txt."""
        for path in Path(sys.prefix, "nvrtc").glob(f"**/libnvrtc-builtins.so.{major}.*"):
            return cls(path.parent, (major, int(path.suffix[1:])))
        pytest.skip("the NVRTCs of requirements-nvrtc.txt are missing; `make test` installs them")

    def environment(self, arch, mocked=False):
        """A mock in its place makes entries of the kernel cache that it will take for its own."""
        major, minor = self.version
        return environment(
            arch,
            LD_LIBRARY_PATH=f"{MOCK_DRIVER}:{MOCK_NVRTC if mocked else self.folder}",
            MOCK_CUDA_VERSION=1000 * major + 10 * minor,
            MOCK_NVRTC_VERSION=f"{major}.{minor}",
        )


def write_real_shape(folder, name, quantization=None, **changes):
    """A benchmark model's config, with just enough layers to have one of each kind."""
    config = json.loads((ROOT / "bench" / "models" / name / "config.json").read_text())
    text = config.get("text_config", config)
    text.update({"num_hidden_layers": 6 if "text_config" in config else 2} | changes)
    if quantization:
        config["quantization_config"] = quantization
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


@dataclass
class Kernel:
    """An entry of the kernel cache."""

    path: Path
    name: str
    defines: dict
    text: str  # the recipe, and then the compiler's report
    image: bytes

    @classmethod
    def read(cls, path):
        head, _, image = path.read_bytes().partition(b"\0")
        text = head.decode()
        defines = dict(re.findall(r"^#define (\w+) (.*)$", text, re.MULTILINE))
        return cls(path, path.name.partition("-")[0], defines, text, image)


def cached_kernels(cache):
    return [Kernel.read(path) for path in sorted((cache / "kernels").iterdir())]
