"""Each way to install gives something that runs a model, away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from support import BUILD, PROGRAM, ROOT, millrace
from support.serving import write_scripted_model

MOST_BYTES = 10_000_000
CUE, GREETING = "<greet>", "Hello, world!"
OURS = ("MILLRACE_LIBRARY", "PYTHONPATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "MAKEFLAGS")
PIP, OFFLINE = (sys.executable, "-m", "pip"), ("--no-index", "--no-deps")


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    return write_scripted_model(tmp_path / "model")


def run(*command, **variables):
    """The output of a command that must succeed, with no variable to lead it to the checkout."""
    env = {name: value for name, value in os.environ.items() if name not in OURS}
    env |= {name: str(value) for name, value in variables.items()}
    result = subprocess.run([*map(str, command)], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def make(*arguments):
    run("make", "-C", ROOT, "--assume-old=all", *arguments)


def size_of(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*"))


def has_marked():
    return "built without marked" not in (BUILD / "marked/marked.js").read_text()


def check_prefix(prefix, model):
    """The program runs, and so does an example built through pkg-config."""
    assert run(prefix / "bin/millrace", "run", model, CUE).startswith(GREETING)
    assert size_of(prefix) < MOST_BYTES
    assert (prefix / "share/doc/millrace/LICENSE.marked").is_file() == has_marked()
    (library,) = prefix.rglob("libmillrace.so.0")
    search = {"PKG_CONFIG_PATH": library.parent / "pkgconfig"}
    flags = run("pkg-config", "--cflags", "--libs", "millrace", **search).split()
    run("cc", ROOT / "examples/generate.c", *flags, "-o", "generate")
    assert run("./generate", model, CUE, LD_LIBRARY_PATH=library.parent).startswith(GREETING)
    assert "[libmillrace.so.0]" in run("readelf", "--dynamic", "generate")


def test_make_install(model, tmp_path):
    make("install", f"DESTDIR={tmp_path}/stage", "PREFIX=/opt/mill")
    prefix = tmp_path / "stage/opt/mill"
    check_prefix(prefix, model)
    assert (prefix / "lib/systemd/system/millrace.service").is_file()
    assert (prefix / "share/man/man1/millrace.1").is_file()
    assert (prefix / "share/bash-completion/completions/millrace").is_file()

    Path("CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.20)
        project(user C)
        find_package(millrace 0.1 REQUIRED)
        add_executable(linear "{ROOT}/examples/linear.c")
        target_link_libraries(linear millrace::millrace)""")
    run("cmake", "-B", "user", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", "user")
    assert run("user/linear", "cpu") == "64 128 192 256\n-32 -64 -96 -128\n"


def test_the_systemd_unit_is_valid(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    unit = (ROOT / "packaging/millrace.service").read_text()
    assert "\nExecStart=millrace " in unit  # which systemd looks for only under /usr
    (tmp_path / "millrace.service").write_text(unit.replace("=millrace serve", f"={PROGRAM} serve"))
    command = ["systemd-analyze", "verify", "--man=no", tmp_path / "millrace.service"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "millrace.service" not in result.stderr  # a misspelt setting is only a warning


def test_the_dockerfile_takes_the_wheels_of_the_cuda_extra():
    wheels = re.search(r'ARG CUDA_WHEELS="(.*)"', (ROOT / "packaging/Dockerfile").read_text())[1]
    assert f"\ncuda = {json.dumps(wheels.split())}" in (ROOT / "pyproject.toml").read_text()


def test_make_package(model, tmp_path):
    make("package", f"PACKAGES={tmp_path}")
    run("tar", "xf", *tmp_path.glob("*.tar.gz"), "--strip-components=1", "--one-top-level=moved")
    check_prefix(tmp_path / "moved", model)

    if not shutil.which("dpkg"):
        pytest.skip("the tarball works, but there is no dpkg to make a .deb")
    (deb,) = tmp_path.glob("*.deb")
    run("dpkg-deb", "--extract", deb, "root")
    check_prefix(tmp_path / "root/usr", model)
    depends = run("dpkg-deb", "--field", deb, "Depends")
    for library in "curl", "edit", "event", "jansson", "pcre2", "ssl", "utf8proc":
        assert f"lib{library}" in depends


def build_wheel(folder):
    """From a commit of the working tree. What the tests' own build has compiled from the same
    sources by the same command is not compiled again."""
    git = ("git", "--git-dir", folder / "millrace.git", "-C", ROOT, "--work-tree", ROOT)
    run(*git[:3], "init", "--bare")
    run(*git, "add", "--all")
    run(*git, "-c", "user.name=-", "-c", "user.email=-", "commit", "-m-")
    assert run(*git, "ls-files", "--others", "src/*.[ch]", "include") == ""  # none is ignored

    with (folder / "commands").open("w") as commands:
        for entry in json.loads((BUILD / "compile_commands.json").read_text()):
            words = entry["command"].replace(str(ROOT), "ROOT").split()
            print(*(word for word in words if word != "-Werror"), file=commands)
    reuse = {
        "CMAKE_C_COMPILER_LAUNCHER": Path(__file__).with_name("reuse_object.sh"),
        "CC": words[0],
        "BUILT": BUILD,
        "COMMANDS": commands.name,
    }
    url = f"git+file://{folder}/millrace.git"
    run(*PIP, "wheel", *OFFLINE, "--no-build-isolation", "--no-cache-dir", url, **reuse)


def test_pip(model, tmp_path):
    build_wheel(tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    version = millrace("--version").split()[1]
    assert wheel.name.startswith(f"millrace-{version}-py3-none-linux_")
    with zipfile.ZipFile(wheel) as archive:
        assert sum(file.file_size for file in archive.infolist()) < MOST_BYTES
        assert "millrace/py.typed" in archive.namelist()
        notice = f"millrace-{version}.dist-info/licenses/LICENSE.marked"
        assert (notice in archive.namelist()) == has_marked()
        metadata = archive.read(f"millrace-{version}.dist-info/METADATA").decode()
    extra = re.findall(r"Requires-Dist: ([a-z-]+).*extra == .cuda.$", metadata, re.M)
    assert extra == ["nvidia-cuda-nvrtc", "nvidia-cublas"]

    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python, program = home / "bin/python", home / "bin/millrace"
    run(*PIP, "--python", python, "install", *OFFLINE, wheel)
    assert run(program, "run", model, CUE).startswith(GREETING)
    chat = f"import millrace, millrace.ops; print(millrace.Engine('model').chat({CUE!r}))"
    assert run(python, "-c", chat).startswith(GREETING)
    check_that_cuda_wheels_are_found(home)


def check_that_cuda_wheels_are_found(home):
    """With mocks where the cuda12 extra puts NVIDIA's libraries, and only a driver elsewhere."""
    mocks = BUILD / "tests"
    nvidia = Path(sysconfig.get_path("platlib", vars={"platbase": home}), "nvidia")
    wheels = {
        "nvrtc": nvidia / "cuda_nvrtc/lib/libnvrtc.so.12",
        "cublaslt": nvidia / "cublas/lib/libcublasLt.so.12",
    }
    for path, mock in zip(wheels.values(), ["nvrtc/libnvrtc.so", "cuda/libcuda.so"], strict=True):
        path.parent.mkdir(parents=True)
        shutil.copy(mocks / f"mock_{mock}", path)

    (home / "driver").mkdir()
    shutil.copy(mocks / "mock_cuda/libcuda.so.1", home / "driver")
    driver = {
        "LD_LIBRARY_PATH": home / "driver",
        "MOCK_CUDA_VERSION": 12080,
        "MOCK_NVRTC_VERSION": 12.8,
    }
    describe = "import json, millrace; print(json.dumps(millrace.describe_system()))"
    for command in ["millrace", "doctor", "--json"], ["python", "-c", describe]:
        cuda = json.loads(run(home / "bin" / command[0], *command[1:], **driver))["cuda"]
        assert {name: Path(cuda[name]["path"]) for name in wheels} == wheels


# ---- The man page and completion, against the program's own help --------------------------------

COMMANDS = "run serve score tokenize inspect bench pull tune doctor"


def options_of(*command):
    return set(re.findall(r"^  (--\S+)", millrace(*command, "--help"), re.M))


def complete(line):
    """What bash offers at the end of `line`, which it has split at spaces and equals signs."""
    script = """source "$1"; COMP_WORDS=("${@:2}"); COMP_CWORD=$(($# - 2))
        _millrace "$2" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}" """
    words = line.replace("=", " = ").split(" ")
    offers = run("bash", "-c", script, "-", ROOT / "packaging/completion.bash", PROGRAM, *words)
    return set(offers.split())


def test_completion():
    assert complete("") >= set(COMMANDS.split())
    assert complete("s") == {"serve", "score"}
    assert complete("serve model --") == options_of("serve") | {"--help"}
    assert complete("run --json --top") == {"--top-k", "--top-p"}
    assert complete("run --device ") == {"auto", "cpu", "cuda"}
    assert complete("run --quantize=n") == {"nvfp4", "nf4"}
    assert complete("serve --kv-cache-dtype a") == {"auto"}
    assert complete("bench --op ") == {"attention", "linear", "fusion"}
    assert complete("score --text ") == complete("run ") == complete("nonsense x") == set()


def test_the_man_page_has_every_option():
    command = ["groff", "-ww", "-man", "-Tascii", "-P-cbou", BUILD / "millrace.1"]
    page = subprocess.run(command, capture_output=True, text=True, check=True)
    assert page.stderr == ""
    shared = page.stdout.partition("\nENGINE OPTIONS")[2]
    for name in COMMANDS.split():
        own = re.search(rf"^   millrace {name} .*?(?=^ {{0,3}}\S)", page.stdout, re.M | re.S)[0]
        assert options_of(name) <= set(re.findall(r"^ {7}(--\S+)", own + shared, re.M)), name
