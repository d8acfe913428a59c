"""The CUDA back end on the mock driver of mock_cuda/, which plans everything and runs nothing."""

import functools
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from support import BUILD, ROOT, millrace


def environment(arch=90, real_nvrtc=False, **settings):
    """NVRTC is a mock too, unless the real one is asked for; that may be among Python's wheels."""
    mocks = ["mock_cuda"] if real_nvrtc else ["mock_cuda", "mock_nvrtc"]
    return {
        "LD_LIBRARY_PATH": ":".join(str(BUILD / "tests" / mock) for mock in mocks),
        "VIRTUAL_ENV": sys.prefix,
        "MOCK_CUDA_ARCH": str(arch),
    } | {name: str(value) for name, value in settings.items()}


@functools.cache
def real_nvrtc():
    """As `doctor` describes it."""
    report = millrace("doctor", "--json", env=environment(real_nvrtc=True))
    return json.loads(report)["cuda"]["nvrtc"]


def write_real_shape(folder, name, quantization=None, **changes):
    """A benchmark model's config, with just enough layers to have one of each kind."""
    config = json.loads((ROOT / "bench" / "models" / name / "config.json").read_text())
    text = config.get("text_config", config)
    text.update(num_hidden_layers=6 if "text_config" in config else 2, **changes)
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
