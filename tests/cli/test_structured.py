"""The options of `run` that constrain a reply, and replies that look like tool calls."""

import json
import re

import pytest
from support import millrace, refusal, scripted
from support.serving import write_scripted_model
from support.terminal import Terminal

CALL = ["<tool_call>", '\n{"name": "clock", "argu', 'ments": {"zone": "UTC"}}\n', "</tool_call>"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    scripts = {"<muse>": ["<think>", "hm ", "hm "], "<phone>": CALL}
    return write_scripted_model(tmp_path_factory.mktemp("model"), scripts)


@pytest.mark.parametrize("raw", [[], ["--raw"]])
def test_each_form_holds_the_answer(tmp_path, raw):
    scripted.write_scripted_model(tmp_path, ["?", "H", "i", scripted.END])

    def answer(*options, stdin=""):
        return millrace("run", tmp_path, "?", *raw, *options, stdin=stdin).removesuffix("\n")

    assert answer() == "Hi"
    assert re.fullmatch(r"é\d{3}", answer("--regex", r"é\d{3}"))
    assert answer("--choice", "yes", "--choice", "no, never") in ("yes", "no, never")
    grammar = '\ufeffroot ::= "(" digit ")"\r\ndigit ::= [0-9]\r\n'
    assert re.fullmatch(r"\(\d\)", answer("--grammar", "-", stdin=grammar))
    assert json.loads(answer("--schema", "-", stdin='{"enum": [[1], [2]]}')) in ([1], [2])


def test_reasoning_ends_at_its_budget(model):
    options = "--json", "--max-tokens", 40
    free = json.loads(millrace("run", model, "<muse>", *options))
    assert free["reasoning"].count("hm") == 39
    held = json.loads(millrace("run", model, "<muse>", *options, "--thinking-token-budget", 5))
    assert held["reasoning"].count("hm") == 5


def test_a_bad_constraint_is_refused_before_a_chat_begins(model):
    with Terminal("run", model, "--regex", "(a") as chat:
        assert "/help" not in chat.expect("regex")
        assert chat.process.wait(60) == 1
    assert "standard input" in refusal("run", model, "hi", "--schema", "-", stdin="{")
    assert "only one" in refusal("run", model, "--regex", "a", "--choice", "b", status=2)
    assert "--raw" in refusal("run", model, "a", "--raw", "--thinking-token-budget", 1, status=2)


@pytest.mark.parametrize("n_tokens", [2, 4])
def test_a_call_is_shown_as_it_was_written_since_run_has_no_tools(model, tmp_path, n_tokens):
    template = tmp_path / "template"
    template.write_text("{# <tool_call> </tool_call> #}{{ tools or '' }}{{ messages[0].content }}")
    shown = millrace("run", model, "<phone>", "--template", template, "--max-tokens", n_tokens)
    assert shown == "".join(CALL[:n_tokens]) + "\n"
