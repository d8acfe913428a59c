"""The terminal chat, through a pseudo-terminal."""

import json
import os
import random
import signal

import pytest
from support.scripted import END, write_scripted_model
from support.terminal import Terminal

PASTE_ON, PASTE_OFF = "\x1b[?2004h", "\x1b[?2004l"
UP, ERASE_LINE = "\x1b[A", "\x15"
# A template that refuses the message "show", and so tells what the messages before it are.
TEMPLATE = """{% if messages[-1].content == 'show' %}
{{- raise_exception('<<' ~ messages[:-1] | map(attribute='content') | list | tojson ~ '>>') }}
{%- endif %}{% for m in messages %}{{ m.content }};{% endfor %}?"""


def paste(text):
    return f"\x1b[200~{text}\x1b[201~"


class Chat(Terminal):
    def __init__(self, *arguments, **options):
        super().__init__("run", *arguments, "--threads", 1, **options)
        self.opening = self.expect("> ")

    def say(self, keys):
        self.type(keys + "\r", "Hi!\r\n", "> ")

    def history(self):
        return json.loads(self.type("show\r", "<<", ">>"))


def write_model(folder, *chain, template=TEMPLATE, context=100_000):
    write_scripted_model(folder, ["?", *chain], context=context)
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "H", "i", "!", END)


@pytest.fixture
def chat(model):
    with Chat(model) as chat:
        yield chat


# ---- Pastes


@pytest.mark.parametrize("line_end", ["\n", "\r", "\r\n"])
def test_a_paste_is_one_turn(chat, line_end):
    text = 'def f():\n\t"""漢字 🌧 e\u0301"""\n\n/clear\n\x1b[20\x04\x7f\x15'
    assert PASTE_ON in chat.opening
    chat.say("Explain: " + paste((text + "\n").replace("\n", line_end)))
    assert chat.history() == ["Explain: " + text, "Hi!"]


@pytest.mark.parametrize("text", ["/clear", "/tmp is full", '"""A docstring."""', '"""\nopen'])
def test_a_paste_is_never_a_command_or_a_quote(chat, text):
    chat.say(paste(text))
    chat.say('"""' + paste(text) + '\r"""')
    assert chat.history() == [text, "Hi!"] * 2
    chat.type(paste(text) + ERASE_LINE + "/help\r", "/system")


def test_a_long_paste_arrives_whole(chat):
    pieces = ["a", "bc ", "\t", "é", "漢", "🌧", "\n"]
    text = "(" + "".join(random.Random(0).choices(pieces, k=100_000)) + ")"
    chat.type(f"/system {paste(text)}\r", "is set")
    assert chat.type("/system\r", "\r\n(", ")") == text[1:-1].replace("\n", "\r\n")


def test_broken_bytes_in_a_paste_are_marked(chat):
    chat.type(b"\x1b[200~caf\xe9 \0\xf0\x9f\x1b[201~\r", "Hi!")
    assert chat.history() == ["caf\ufffd \ufffd\ufffd", "Hi!"]


def test_a_paste_during_a_reply_waits_for_the_next_turn(tmp_path):
    with Chat(write_model(tmp_path, "4", "4")) as chat:
        chat.type("go\r", "444")
        chat.type(paste("one\r\ntwo"))
        chat.process.send_signal(signal.SIGINT)
        assert "one" not in chat.expect("> ")
        chat.expect("two")
        assert chat.type("\x01/system \r/system\r", "is set", "/system", "\r\n", "\r\n> ") == (
            "one\r\ntwo"
        )


def test_ctrl_c_drops_a_paste_that_never_ends(chat):
    chat.type("a\x1b[200~lost", "a")
    chat.process.send_signal(signal.SIGINT)
    chat.expect("> ")
    assert chat.history() == []


# ---- Commands


def test_only_a_slash_and_a_word_is_a_command(chat):
    listed = chat.type("/help\r", "Ctrl-C")
    assert all(name in listed for name in ["/system", "/clear", "/trim", "/exit"])
    chat.type("/hlep me\r", "/hlep is not a command")
    chat.type("/clear the table\r", "/clear takes no text")
    texts = ["/usr/bin/env", "/* why? */", "// note", "/"]
    for keys in [*texts, '"""/clear"""']:
        chat.say(keys)
    assert chat.history()[::2] == [*texts, "/clear"]


def test_the_system_message_is_set_shown_kept_and_removed(model):
    with Chat(model, "--system", "Be brief.") as chat:
        chat.say("one")
        chat.type("/system\r", "Be brief.")
        chat.type('/system """Be\rkind."""\r', "is set")
        assert chat.history() == ["Be\nkind.", "one", "Hi!"]
        chat.type("/clear \r", "forgotten")
        assert chat.history() == ["Be\nkind."]
        chat.say("two")
        chat.type("/system off\r/system\r", "removed", "no system message")
        assert chat.history() == ["two", "Hi!"]


# ---- A full context


@pytest.mark.parametrize(
    ("length", "complaint", "forgotten"),
    [
        (25, "longer than the context", 6),
        (17, "fills the context", 6),
        (15, "the reply was cut", 5),
    ],
)
def test_trim_forgets_the_oldest_turns_and_answers(model, length, complaint, forgotten):
    with Chat(model, "--context", 101, "--system", "S") as chat:
        for turn in range(8):
            chat.say(f"turn{turn}")  # ten tokens with its reply
        message = "x" * length
        chat.type(message + "\r", complaint, "/trim")
        chat.type("/trim\r", f"Forgot the oldest {forgotten} of 8 turns", "Hi!")
        kept = [text for turn in range(forgotten, 8) for text in (f"turn{turn}", "Hi!")]
        assert chat.history() == ["S", *kept, message, "Hi!"]
        chat.type("/trim\r", "No message is waiting")


def test_a_message_that_can_never_fit_costs_no_history(model):
    with Chat(model, "--context", 40) as chat:
        chat.say("hello")
        chat.type(paste("x" * 20 + "\n" + "y" * 20) + "\r", "no room for so long a message")
        chat.type("/trim\r", "No message is waiting")
        chat.say(2 * UP + 19 * "\x7f")
        assert chat.history() == ["hello", "Hi!", "x" * 20 + "\ny", "Hi!"]


# ---- The terminal


@pytest.mark.parametrize(
    "way", ["/exit\r", "\x04", signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE, signal.SIGUSR1]
)
def test_the_terminal_is_restored_on_every_way_out(chat, way):
    assert not chat.is_as_it_was()
    if isinstance(way, str):
        chat.type(way)
    else:
        chat.process.send_signal(way)
    chat.expect(PASTE_OFF)
    assert chat.process.wait(60) == (0 if isinstance(way, str) else -way)
    assert chat.is_as_it_was()


def test_the_terminal_is_restored_after_a_failure(tmp_path):
    write_scripted_model(tmp_path, ["?", "5"], poisoned="5")
    with Chat(tmp_path) as chat:
        chat.type("go\r", PASTE_OFF, "not finite")
        assert chat.process.wait(60) == 1
        assert chat.is_as_it_was()


def test_ctrl_z_gives_the_terminal_back_until_the_chat_resumes(chat):
    chat.type("half", "half")
    chat.process.send_signal(signal.SIGTSTP)
    assert os.WIFSTOPPED(os.waitpid(chat.process.pid, os.WUNTRACED)[1])
    chat.expect(PASTE_OFF)
    assert chat.is_as_it_was()
    chat.process.send_signal(signal.SIGCONT)
    chat.type("", PASTE_ON, "> half")
    chat.say(paste(" a\r\nline"))
    assert chat.history() == ["half a\nline", "Hi!"]


def test_a_dumb_terminal_gets_no_escape_sequence(model):
    with Chat(model, env={"TERM": "dumb"}) as chat:
        assert "\x1b" not in chat.opening + chat.type("hello\r", "Hi!")
