"""Runs the examples of the README and the manual: those of a page in order, in one folder.

A comment on the line before an example leaves it out:  <!-- not run: needs root -->
"""

import contextlib
import json
import os
import pty
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from support import BUILD, ROOT, SMOLLM2
from support.serving import Server, write_scripted_model

PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^(<!-- not run: .+ -->\n)?```(.*)\n((?:.*\n)*?)```$", re.M)
SERVE = re.compile(r"^(?:build/)?millrace serve .*\n", re.M)


def examples(page):
    found = EXAMPLE.findall(page.read_text())
    assert 2 * len(found) == page.read_text().count("```"), f"{page} has an indented example"
    return [(kind, text) for not_run, kind, text in found if not not_run and kind != "text"]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    subprocess.run(["cmake", "--install", BUILD, "--prefix", folder], check=True)
    return folder


@pytest.fixture
def real_model(page, request):
    """Only for a page that shows what is printed."""
    if "console" in dict(examples(page)):
        return request.getfixturevalue("smollm2")


@pytest.fixture
def desk(real_model, tmp_path, monkeypatch):  # which goes offline, so the download comes first
    """What a reader has at hand. Models are folders with a tiny one, which greets any chat."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("no_proxy", "*")
    for name in "MODEL", SMOLLM2:
        Path(name).mkdir(parents=True)
        write_scripted_model(Path(name))
        Path(name, "chat_template.jinja").write_text("{{ messages }}{{ tools }}<greet>")
    for folder in BUILD, ROOT / "examples", ROOT / "include":
        Path("build" if folder == BUILD else folder.name).symlink_to(folder)
    shutil.copy(ROOT / "examples/generate.c", "program.c")
    Path("report.txt").write_text("It rained all week.\n")
    Path("chapter.txt").write_text("It was a bright day.\n")
    Path("ids.json").write_text(json.dumps([*range(200)]))
    Path(".curlrc").write_text("fail\n")
    return tmp_path


class Reader(contextlib.ExitStack):
    """Has a method for each kind of example."""

    def __init__(self, prefix, real_model):
        super().__init__()
        self.real_model, self.names, self.port = real_model, {}, None
        (library,) = prefix.rglob("libmillrace.so.0")
        self.env = os.environ | {
            "PATH": f"{prefix}/bin:{os.environ['PATH']}:/usr/sbin",
            "PKG_CONFIG_PATH": f"{library.parent}/pkgconfig",
            "LD_LIBRARY_PATH": str(library.parent),
            "CMAKE_PREFIX_PATH": str(prefix),
            "CURL_HOME": os.getcwd(),
            "CUDA_VISIBLE_DEVICES": "",
        }

    def to_our_server(self, text):
        assert self.port or ":8000" not in text, "no example before this one starts a server"
        return text.replace(":8000", f":{self.port}")

    def sh(self, script):
        """A server stays up for the rest of the page. A chat finds a message on its terminal."""
        for line in SERVE.findall(script):
            arguments = shlex.split(line.rstrip("&\n"), comments=True)[2:]
            self.port = self.enter_context(Server(*arguments)).port
        keyboard, terminal = pty.openpty()
        with open(keyboard, "wb", 0) as keys, open(terminal) as stdin:
            keys.write(b"Hello\n/exit\n")
            command = "bash", "-euo", "pipefail", "-c", self.to_our_server(SERVE.sub("", script))
            result = subprocess.run(
                command, stdin=stdin, capture_output=True, text=True, env=self.env, timeout=120
            )
        assert result.returncode == 0, script + result.stdout + result.stderr
        return result.stdout

    def console(self, session):
        real = shlex.quote(self.real_model)
        for command, printed in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", session, re.M):
            assert self.sh(command.replace(SMOLLM2, real)) == printed

    def python(self, source):
        exec(self.to_our_server(source), self.names)

    def c(self, source):
        Path("program.c").write_text(source)
        flags = "-Wall -Wextra -Werror $(pkg-config --cflags --libs millrace)"
        assert self.sh(f"cc program.c {flags} -o program && ./program")

    def cmake(self, lines):
        opening = "cmake_minimum_required(VERSION 3.20)\nproject(program C)\n"
        Path("CMakeLists.txt").write_text(f"{opening}add_executable(program program.c)\n{lines}")
        self.sh("cmake -B made && cmake --build made")

    def haproxy(self, config):
        Path("haproxy.cfg").write_text(config)
        self.sh("haproxy -c -f haproxy.cfg")


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_run(page, prefix, desk, real_model):
    with Reader(prefix, real_model) as reader:
        for kind, text in examples(page):
            assert kind, f"say which language this is, or 'text':\n{text}"
            getattr(reader, kind)(text)
