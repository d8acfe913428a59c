"""The scripts behind `make` that make decisions of their own."""

import json
import os
import re
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from support import ROOT, attempt, millrace, refusal

SCRIPTS = ROOT / "scripts"


@pytest.mark.parametrize(
    "folder, include, allowed",
    [
        ("engine", '"model/model.h"', True),
        ("cli", '"server/server.h"', True),
        ("server", '"base/json.h"', True),
        ("base", "<sys/mman.h>", True),
        ("text", '"model/model.h"', False),
        ("backend/cuda", "<engine/engine.h>", False),
        ("ops", '"engine/engine.h"', False),
        ("cli", '"text/tokenizer.h"', False),
        ("base", '"../engine/engine.h"', False),
        ("unlisted", '"base/json.h"', False),
    ],
)
def test_layers(tmp_path, folder, include, allowed):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / "file.c").write_text(f"#include {include}\n")
    result = attempt(SCRIPTS / "check_layers.py", tmp_path, program=sys.executable)
    assert (result.returncode, b"file.c" in result.stderr) == ((0, False) if allowed else (1, True))


@pytest.mark.parametrize("last_calls", ["puts", "a", "b"])
def test_cycles(tmp_path, last_calls):
    (tmp_path / "src").mkdir()
    (tmp_path / "scripts").mkdir()
    script, entries = shutil.copy(SCRIPTS / "check_cycles.py", tmp_path / "scripts"), []
    for name, callee in ("a", "b"), ("b", "c"), ("c", last_calls):
        file = tmp_path / "src" / f"{name}.c"
        call = f"int {callee}(const char *); int {name}(const char *s) {{ return {callee}(s); }}"
        file.write_text(call)
        millrace("-c", file, "-o", tmp_path / f"{name}.o", program="cc")
        entries.append({"file": str(file), "command": f"cc -o {name}.o -c {file}"})
    (tmp_path / "compile_commands.json").write_text(json.dumps(entries))

    result = attempt(script, tmp_path, program=sys.executable)
    links = set(re.findall(r"(\w)\.c uses (\w) of", result.stderr.decode()))
    expected = {"puts": [], "a": ["ab", "bc", "ca"], "b": ["bc", "cb"]}[last_calls]
    assert (result.returncode, links) == (int(bool(expected)), set(map(tuple, expected)))


@pytest.mark.parametrize("area", ["nonsense", "support", "../tests", "base cli"])
def test_an_unknown_area_is_refused_with_the_list(area):
    message = refusal(area, status=2, program=SCRIPTS / "test.sh")
    assert f"there is no area '{area}'" in message
    assert {"engine", "text", "text/jinja", "fuzz"} <= set(message.split())


def test_wheels_are_no_newer_than_the_driver():
    wheels_for = runpy.run_path(SCRIPTS / "fetch_cuda_wheels.py")["wheels_for"]
    assert wheels_for("11.8") == []
    for driver, versions in ("12.0", ">=12.2,<12.3"), ("12.4", ">=12.2,<12.5"):
        assert wheels_for(driver) == [
            f"nvidia-{x}-cu12{versions}" for x in ("cuda-nvrtc", "cublas")
        ]
    assert wheels_for("13.0")[0] == wheels_for("14.1")[0] == "nvidia-cuda-nvrtc==13.0.*"


def test_configuring_again_changes_no_command(tmp_path):
    def configure():
        millrace("-S", ROOT, "-B", tmp_path, "-G", "Ninja", program="cmake")
        return (tmp_path / "compile_commands.json").read_text()

    assert configure() == configure()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_sudo_builds_as_the_owner_of_the_checkout():
    with tempfile.TemporaryDirectory() as folder:  # only root may enter pytest's own
        checkout = Path(folder)
        shutil.copytree(SCRIPTS, checkout / "scripts")
        (checkout / "CMakeLists.txt").write_text("project(empty NONE)")
        shutil.chown(checkout, "nobody")
        sudo = {"SUDO_USER": "nobody", "PATH": os.environ["PATH"] + ":/usr/sbin"}
        millrace("build", program=checkout / "scripts/build.sh", env=sudo)
        assert {path.owner() for path in (checkout / "build").rglob("*")} == {"nobody"}


def test_gpu_check_does_not_pass_without_a_gpu(tmp_path):
    program = tmp_path / "millrace"
    program.write_text("""#!/bin/sh\necho '{"cuda": {"driver": {"found": false}}}'\n""")
    program.chmod(0o755)
    message = refusal(program=SCRIPTS / "gpu-check.sh", env={"MILLRACE_BUILD": str(tmp_path)})
    assert "no NVIDIA GPU" in message or "the driver" in message
