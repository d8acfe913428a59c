"""thinking_token_budget, mask by mask, in each syntax of reasoning."""

import json
from contextlib import contextmanager

import pytest
from test_constraints import (
    CHAT,
    HERMES,
    MARKERS,
    NUMBER_FORMAT,
    REQUIRED,
    STRICT,
    Driver,
    write_text_model,
)
from tokenizers import Tokenizer

SPECIAL = [*MARKERS, "[THINK]", "[/THINK]", "<|channel>", "<channel|>"]
ADDED = ["<think>", "</think>", "assistant", "analysis", "final"]

# The opening marker, and the tokens of the closing one.
SYNTAXES = {
    "think": ("<think>", ["</think>"]),
    "mistral": ("[THINK]", ["[/THINK]"]),
    "gemma": ("<|channel>thought\n", ["<channel|>"]),
    "harmony": ("<|channel|>analysis<|message|>", ["<|end|>", "<|start|>", "assistant"]),
}


class Model:
    def __init__(self, folder, driver):
        self.driver = driver
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.everything = [*range(json.loads((folder / "config.json").read_text())["vocab_size"])]

    def ids(self, *pieces):
        return [token for piece in pieces for token in self.tokenizer.encode(piece).ids]

    def ask(self, budget, fields=None, **job):
        return self.driver(chat=CHAT | {"thinking_token_budget": budget} | (fields or {}), **job)

    def allowed(self, budget, prefix, fields=None):
        return self.ask(budget, fields, prefixes=[prefix])["allowed"][0]


@contextmanager
def model_with(folder, template):
    write_text_model(folder, special=SPECIAL, added=ADDED)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ tools }}" + template)
    with Driver(folder) as driver:
        yield Model(folder, driver)


@pytest.fixture(scope="module")
def thinking(tmp_path_factory):
    with model_with(tmp_path_factory.mktemp("model"), "<think>\n") as model:
        yield model


@pytest.mark.parametrize("by_prompt", [False, True])
@pytest.mark.parametrize("name", SYNTAXES)
def test_only_the_way_out_follows_a_spent_budget(tmp_path, name, by_prompt):
    opening, closing = SYNTAXES[name]
    template = "{{ " + json.dumps(opening) + " }}" if by_prompt else "{# " + opening + " #}"
    with model_with(tmp_path, template) as model:
        begun, way_out = [] if by_prompt else model.ids(opening), model.ids(*closing)
        for budget in 0, 1, 5:
            spent = begun + model.ids("x") * budget
            reply = spent + way_out + model.ids("y")
            answer = model.ask(budget, prefixes=[reply[:n] for n in range(len(reply) + 1)])
            expected = [model.everything] * len(spent) + [[token] for token in way_out]
            assert answer["allowed"] == expected + [model.everything] * 2
            assert all(answer["in_free_text"])
            forced = [model.allowed(budget, spent + way_out[:n], NUMBER_FORMAT) for n in (0, -1)]
            assert forced == [way_out[:1], way_out[-1:]]


def test_reasoning_that_ends_in_time_is_left_alone(thinking):
    reply = thinking.ids("x", "</think>", *"abcdef", "<think>", *"abcdef")
    assert thinking.allowed(3, reply) == thinking.everything


def test_reasoning_that_opens_again_has_no_new_budget(thinking):
    reply = thinking.ids("x", "</think>", "\n", "<think>")
    assert thinking.allowed(1, reply) == thinking.ids("</think>")


def test_only_the_start_of_a_reply_opens_reasoning(tmp_path):
    with model_with(tmp_path, "{# <think> #}") as model:
        assert model.allowed(0, model.ids("Write ", "<think>")) == model.everything
        assert model.allowed(0, model.ids("\n", "<think>")) == model.ids("</think>")
        assert model.allowed(0, model.ids(*"<think>")) == model.ids("</think>")


def test_a_character_is_finished_first(thinking):
    first, second, third = thinking.ids("\u0800")
    seconds = thinking.allowed(1, [first])
    texts = [thinking.tokenizer.decode([first, token, third]) for token in seconds]
    assert {chr(0x800 + 64 * n) for n in range(32)} == {text for text in texts if len(text) == 1}
    assert len(thinking.allowed(1, [first, second])) == 64
    assert thinking.allowed(1, [first, second, third]) == thinking.ids("</think>")


def test_the_marker_is_not_spelt_in_pieces(thinking):
    assert thinking.allowed(2, thinking.ids("a", "<")) == thinking.ids("</think>")


def test_harmony_cannot_begin_again(tmp_path):
    opening, closing = SYNTAXES["harmony"]
    with model_with(tmp_path, "{# <|channel|> #}") as model:
        message = model.ids(opening, "x", *closing)
        allowed = model.allowed(1, message + model.ids("<|channel|>"))
        assert [token in allowed for token in model.ids("analysis", "final")] == [False, True]
        twice = message + model.ids(opening, "x")
        assert model.allowed(5, twice) == model.ids("<|end|>")
        assert model.allowed(6, twice) == model.everything


@pytest.mark.parametrize(
    ("fields", "answer"), [(NUMBER_FORMAT, "1"), (REQUIRED, HERMES), (STRICT, "Hi")]
)
def test_a_constrained_answer_follows(thinking, fields, answer):
    texts = [f"{'§' * n}</think>\n\n{answer}" for n in (2, 3)] + ["</think>\n\n<tool_call>!"]
    budget = len(thinking.ids("§§"))
    assert thinking.ask(budget, fields, texts=texts)["accepted"] == [True, False, False]


def test_no_limit_is_no_constraint(thinking, tmp_path):
    assert thinking.ask(-1) == thinking.ask(None) == {"free": True}
    assert thinking.driver(chat={"thinking_token_budget": 5}) == {"free": True}
    for template in "", "<think></think>":
        with model_with(tmp_path, template) as model:
            assert model.ask(5) == {"free": True}


@pytest.mark.parametrize("budget", [-2, 1.5, "5", True])
def test_a_bad_budget_is_named(thinking, budget):
    assert "thinking_token_budget" in thinking.ask(budget)["error"]
