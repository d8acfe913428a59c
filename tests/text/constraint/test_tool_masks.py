"""A tool that is not strict is never refused, and a strict one is enforced or refused."""

import json

import pytest
from test_constraints import (
    ADD,
    CHAT,
    INTEGER,
    MARKERS,
    REQUIRED,
    Driver,
    function,
    strict,
    string,
    write_text_model,
)


def driver_for(folder, template=""):
    write_text_model(folder, special=MARKERS)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ tools }}" + template)
    return Driver(folder)


@pytest.fixture(scope="module")
def require(tmp_path_factory):
    with driver_for(tmp_path_factory.mktemp("model")) as driver:
        yield lambda tools, **job: driver(chat=CHAT | REQUIRED | {"tools": tools}, **job)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


AT_FAULT = {
    "unsatisfiable": strict(a=False),
    "not an object": INTEGER,
    "not a schema": "none",
    "too long": strict(a=INTEGER) | {"description": "x" * 2**20},
    "too many states": strict(a=string(pattern="^((a{1000}){1000}){1000}$")),
    "too ambiguous": strict(a={"anyOf": [string(pattern=f"^a*{i}$") for i in range(300)]}),
    "look-ahead": strict(a=string(pattern=r"^(?!(a)\1)")),
}


@pytest.mark.parametrize("fault", AT_FAULT)
def test_only_a_strict_tool_is_refused(require, fault):
    texts = [call("odd", a="a1"), call("add", a=1), call("add", a="1")]
    tools = [function("add", ADD), function("odd", AT_FAULT[fault])]
    assert require(tools, texts=texts)["accepted"] == [True, True, False]
    assert "error" in require([tools[0], function("odd", AT_FAULT[fault], strict=True)])


def test_the_largest_tools_give_way_when_all_are_too_many(require):
    large = [function(f"t{n}", strict(a={"const": f"{n}" + "x" * 100000})) for n in range(12)]
    texts = [call("t11", a=1), call("t0", a=1), call("add", a="1"), call("add", a=1)]
    answer = require([*large, function("add", ADD)], texts=texts)
    assert answer["accepted"] == [True, False, False, True]


@pytest.mark.parametrize("is_strict", [False, True])
def test_five_hundred_tools(require, is_strict):
    def schema(n):
        return strict(**{f"id{n}": INTEGER, "note": string(description="Why. " * 500)})

    tools = [function(f"mcp__tool_{n}", schema(n), strict=is_strict) for n in range(500)]
    calls = [(4, 4), (49, 49), (499, 499), (49, 4), (500, 500)]
    texts = [call(f"mcp__tool_{n}", **{f"id{key}": 1, "note": ""}) for n, key in calls]
    assert require(tools, texts=texts)["accepted"] == [True, True, True, False, False]


def test_any_name_will_do(require, tmp_path):
    name = 'my "tool" <1>'
    for is_strict in False, True:
        answer = require([function(name, ADD, strict=is_strict)], texts=[call(name, a=1)])
        assert answer["accepted"] == [True]
    with driver_for(tmp_path, "{# [ARGS] #}") as driver:
        chat = CHAT | REQUIRED | {"tools": [function("my tool")]}
        assert driver(chat=chat, texts=["[TOOL_CALLS]my tool[ARGS]{}"])["accepted"] == [True]
        chat["tools"] = [function("my tool", strict=True)]
        assert 'tool "my tool": a strict' in driver(chat=chat)["error"]


@pytest.mark.parametrize("template", ["", "{# [ARGS] #}", "{# <|start_header_id|>ipython #}"])
def test_a_strict_tool_leaves_prose_free(tmp_path, template):
    texts = ["Hello.", "<b>Hi</b>", "[1] says {}", "é\n"]
    with driver_for(tmp_path, template) as driver:
        answer = driver(chat=CHAT | {"tools": [function("add", ADD, strict=True)]}, texts=texts)
    assert all(answer["accepted"])
