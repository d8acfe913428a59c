"""What the commands show on a terminal: no text, wherever it came from, can steer it."""

import json
import os
import random
import re

import pytest
from support import has_gpu, millrace
from support.mock_hub import NAME, MockHub
from support.scripted import END, write_scripted_model
from support.terminal import Terminal, screen

HOSTILE = "\x1b]0;x\x07\x9b\x7f\r\té"
SHOWN = r"\u001b]0;x\u0007\u009b\u007f\u000d" + "\té"
CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    reply = [bytes([byte]) for byte in HOSTILE.encode()]
    return write_scripted_model(tmp_path_factory.mktemp("hostile"), ["?", *reply, END])


def test_a_reply_is_escaped_on_a_terminal_and_exact_in_a_pipe(model):
    for prompt in (["hello"], ["--raw", "?"]):
        assert screen("run", model, *prompt, "--device", "cpu") == SHOWN + "\n"
        assert millrace("run", model, *prompt) == HOSTILE + "\n"
    with Terminal("run", model) as chat:
        chat.expect("> ")
        chat.type("hello\n", SHOWN, "> ")


def test_reasoning_is_escaped_too(tmp_path):
    write_scripted_model(tmp_path, [">", "\x1b", "c", END])
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}{# </think> #}<think>")
    assert screen("run", tmp_path, "hello", "--device", "cpu").strip() == r"\u001bc"


def test_json_means_the_same_on_a_terminal(model):
    shown = screen("run", model, "hello", "--json", "--device", "cpu")
    assert not CONTROL.search(shown)
    assert json.loads(shown)["text"] == HOSTILE


def test_random_bytes_are_shown_as_python_decodes_them():
    draw = random.Random(0)
    pieces = [bytes([byte]) for byte in range(1, 256) if byte != 10] + 40 * ["\x9b".encode()]
    pieces += 20 * ["é".encode(), "€".encode(), "🌧".encode()]
    name = b"".join(draw.choices(pieces, k=20_000))  # so long that it takes several writes
    expected = CONTROL.sub(lambda c: f"\\u{ord(c[0]):04x}", name.decode(errors="replace"))
    assert screen(name).startswith(f"millrace: there is no command '{expected}'; ")


def test_every_command_escapes_what_it_quotes(model, tmp_path):
    folder = tmp_path / HOSTILE
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": HOSTILE}))
    chat = json.dumps({"messages": [{"role": "user", "content": HOSTILE}]}).encode()
    for shown in (
        screen("inspect", folder),
        screen("run", folder / "absent", "hello"),
        screen("serve", folder / "absent", "--port", 0),
        screen("bench", folder / "absent"),
        screen("tune", folder / "absent"),
        screen("doctor", "--cache-dir", folder),
        screen("score", model, "--text", folder),
        screen("run", model, "--seed", HOSTILE),
        screen("tokenize", model, "--chat", stdin=chat),
        screen("tokenize", model, "--decode", stdin=str(list(HOSTILE.encode())).encode()),
    ):
        assert SHOWN in shown
        assert not CONTROL.search(shown)


def test_progress_rewrites_its_line_and_escapes_a_shards_name(model, tmp_path, monkeypatch):
    for variable in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    shard = "a\x9b\x7f.safetensors"
    index = json.dumps({"weight_map": {"lm_head.weight": shard}}).encode()
    files = {"config.json": (model / "config.json").read_bytes(), shard: b"weights"}
    hub = MockHub()
    try:
        hub.publish(files | {"model.safetensors.index.json": index})
        shown = screen("pull", NAME, env={"HF_ENDPOINT": hub.url})
    finally:
        hub.close()
    assert "\r\x1b[Kdownloading " + r"a\u009b\u007f.safetensors" in shown
    assert not CONTROL.search(shown.replace("\r\x1b[K", ""))


def test_logits_are_not_written_to_a_terminal(model):
    shown = screen("score", model, "--text", "-", "--logits", "/dev/stdout", stdin=b"")
    assert shown == "millrace: /dev/stdout is a terminal; name a file or a pipe\n"


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
def test_a_terminal_is_told_why_a_command_fell_back_to_the_cpu(model):
    for command in (["run", model], ["score", model, "--text", "-"], ["tune", model]):
        assert re.match("millrace: running on the CPU: .+\n", screen(*command, stdin=b"hello"))
