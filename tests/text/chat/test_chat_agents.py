"""What agents send reaches the prompt whole, through every template that takes tools."""

import functools
import itertools
import json
import random
import re

import pytest
from support.chats import TEMPLATES, parts, reference, say, template, tool

ASK = say("user", "@ask@")
WITHOUT_TOOLS = ("always_", "roles_", "DeepSeek", "Phi", "phi", "SmolLM2", "gemma-2", "gemma-3")
WITH_TOOLS = [name for name in TEMPLATES if not name.startswith(WITHOUT_TOOLS)]

TEXT = {"type": "string", "description": "@where@"}
PLACE = {"type": "object", "properties": {"@street@": TEXT}}
PROPERTIES = [
    {"a": {"type": ["string", "null"], "description": "@where@"}},
    {"a": {"type": "array", "items": {"type": ["string", "integer"]}}, "b": {"type": "array"}},
    {"a": {"type": "array", "items": [{"type": "string"}, True]}},
    {"a": {"type": "array", "items": {"type": 3, "required": True, "properties": []}}},
    {"a": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}},
    {"a": {"oneOf": [{"const": 1}, True], "default": 1, "description": "@where@"}},
    {"a": {"type": "integer", "enum": [1, 2], "default": 1, "description": "@where@"}},
    {"a": {"type": "object", "additionalProperties": {"type": "string"}, "required": True}},
    {"a": {"type": "object", "properties": None}, "b": {"description": 7}},
    {"a": True, "b": False, "c": {}, "d": None, "e": "string"},
    {name: TEXT | {"description": f"@{name}@"} for name in ("description", "type", "required")},
]
SCHEMAS = [
    *({"type": "object", "properties": properties} for properties in PROPERTIES),
    {"type": "object", "properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {}}},
    {"$ref": "#/$defs/Place", "$defs": {"Place": PLACE}},
    {"type": "object", "anyOf": [PLACE, {"required": ["b"]}]},
    {"type": ["object", "null"], "properties": [], "required": None},
    {"type": "object", "properties": ["a"], "required": 1},
    *({"type": "object"}, {}, None, True),
]
ODD_TOOLS = [
    *(
        {
            "type": "function",
            "function": {"name": "@f@", "description": "@d@", "parameters": schema},
        }
        for schema in SCHEMAS
    ),
    {"type": "function", "function": {"name": "@f@"}},
    {"type": "function", "function": {"name": "@f@", "description": None, "strict": False}},
    {"function": {"name": "@f@", "parameters": PLACE}},
    {"name": "@f@", "description": "@d@", "parameters": PLACE},
]
SHELL = tool("@shell@", "@runs@", {"@cmd@": TEXT, "description": TEXT}, ["@cmd@"])


def texts(value):
    return re.findall(r"@\w+@", json.dumps(value))


def call(id, arguments='{"cmd": "ls"}', name="shell"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_no_tool_is_refused_for_its_schema(render, name):
    source = template(name)
    chats = [{"messages": [ASK], "tools": [odd]} for odd in ODD_TOOLS]
    chats.append({"messages": [ASK], "tools": [SHELL, *ODD_TOOLS]})
    for chat, ours in zip(chats, render(source, *chats), strict=True):
        assert set(texts(ours)) == set(texts(chat)), (ours, chat)
        theirs = reference(source, chat)
        if theirs and set(texts(theirs)) == set(texts(chat)) and len(chat["tools"]) == 1:
            assert ours == {"text": theirs}


def test_only_the_tool_that_trips_the_template_is_rewritten(render):
    source = template("gpt-oss")
    schema = SCHEMAS[6]
    described = f"@d@\nThe parameters, as JSON Schema: {json.dumps(schema)}"
    outline = tool("@f@", described, {"a": {"type": "integer", "description": "@where@"}})
    ours = render(source, {"messages": [ASK], "tools": [SHELL, ODD_TOOLS[6]]})
    assert ours == [{"text": reference(source, {"messages": [ASK], "tools": [SHELL, outline]})}]


CODEX = [
    say("system", "@instructions@"),
    say("developer", parts("@permissions@", "@skills@")),
    say("developer", parts("@mode@")),
    say("user", parts("@environment@")),
    say("user", parts("@task@")),
    say("assistant", "@plan@", tool_calls=[call("call_" + "a" * 24), call("call_" + "b" * 24)]),
    say("tool", "@first@", tool_call_id="call_" + "a" * 24),
    say("tool", "@second@", tool_call_id="call_" + "b" * 24),
    say("assistant", parts("@done@")),
    say("developer", parts("@changed@")),
    say("user", parts("@more@")),
]
CLAUDE_CODE = [
    say("system", parts("@identity@", "@rules@")),
    say("user", parts("@reminder@", "@task@")),
    say("system", parts("@skills@")),
    say("assistant", None, reasoning_content="Look.", tool_calls=[call("toolu_01A-b")]),
    say("tool", parts("@listing@"), tool_call_id="toolu_01A-b"),
    say("user", parts("@interrupted@")),
    say("assistant", "", tool_calls=[call("toolu_02")]),
    say("tool", "@again@", tool_call_id="toolu_02"),
    say("system", "@plan@"),
]


@pytest.mark.parametrize("name", WITH_TOOLS)
@pytest.mark.parametrize("history", [CODEX, CLAUDE_CODE], ids=["codex", "claude_code"])
def test_a_coding_agents_history_is_rendered_whole_and_in_order(render, name, history):
    turns = [
        history[:n] for n in range(3, len(history) + 1) if history[n - 1]["role"] != "assistant"
    ]
    chats = [{"messages": messages, "tools": [SHELL]} for messages in turns]
    for messages, ours in zip(turns, render(template(name), *chats), strict=True):
        assert set(texts(ours)) == {*texts(messages), *texts(SHELL)}, ours
        # Gemma 4 shows an assistant's text after the results of its calls.
        ordered = [text for text in texts(messages) if text != "@plan@"]
        assert [text for text in texts(ours) if text in ordered] == ordered


# DeepSeek's templates gather the system messages at the top themselves, as in transformers.
@pytest.mark.parametrize("name", [name for name in TEMPLATES if "DeepSeek" not in name])
def test_a_later_system_message_stays_in_place_as_text_or_as_parts(render, name):
    start = [say("system", "@system@"), ASK, say("assistant", "@answer@")]
    chats = [
        {"messages": [*start, say(role, content), say("user", "@again@")]}
        for role, content in [
            ("system", "@late@"),
            ("system", parts("@late@")),
            ("developer", "@late@"),
        ]
    ]
    as_text, as_parts, developer = render(template(name), *chats)
    assert as_text == as_parts
    assert texts(as_text) == texts(developer) == texts(chats[0])


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_text_part_and_reasoning_under_another_name_change_nothing(render, name):
    def chat(content, key):
        made = say("assistant", content("@plan@"), tool_calls=[call("a")], **{key: "@why@"})
        answer, result = say("assistant", content("@a@")), say("tool", content("@result@"))
        asked = say("user", content("@ask@"))
        return {"messages": [asked, answer, asked, made, result | {"tool_call_id": "a"}]}

    forms = [(str, "reasoning_content"), (parts, "reasoning_content"), (str, "reasoning")]
    plain, *others = render(template(name), *itertools.starmap(chat, forms))
    assert "@why@" in plain["text"] and others == [plain, plain]


@pytest.mark.parametrize("name", ["Mistral-Nemo-Instruct-2407", "Mistral-7B-Instruct-v0.3"])
def test_ids_become_nine_characters_and_still_match(render, name):
    ids = ["call_Qx7Lm2Vb9T0k4Rz8Wn3Hc5Jd", "call_Qx7Lm2Vb9T0k4Rz8Wn3Hc5Je", "abcDEF123", "é", 7]

    def written(*rounds):
        messages = [ASK]
        for calls, results in rounds:
            messages.append(say("assistant", None, tool_calls=[call(id) for id in calls]))
            messages += [say("tool", "ok", tool_call_id=id) for id in results]
        [ours] = render(template(name), {"messages": messages})
        return [re.findall(f'"{key}": "(.*?)"', ours["text"]) for key in ("id", "call_id")]

    calls, results = written((ids, ids[::-1]))
    assert all(re.fullmatch("[A-Za-z0-9]{9}", id) for id in calls) and calls[2] == "abcDEF123"
    assert len(set(calls)) == len(ids) and results == calls[::-1]
    # A later id may be one that we made, or be missing.
    later = [calls[0], None, ""]
    more_calls, more_results = written((ids, ids), (later, later))
    assert more_calls[: len(ids)] == calls and more_results == more_calls
    assert len(set(more_calls)) == len(ids) + len(later)


@pytest.mark.parametrize("name", ["Qwen3.5-0.8B", "gpt-oss", "Ministral-3-8B-Instruct-2512"])
def test_a_repaired_history_keeps_its_prefix_as_it_grows(render, name):
    def step(n):
        made = say("assistant", None, tool_calls=[call(f"toolu_{n}")])
        return [made, say("tool", f"@result{n}@", tool_call_id=f"toolu_{n}")]

    histories = itertools.accumulate(map(step, range(4)), initial=CLAUDE_CODE[:3])
    ours = render(template(name), *({"messages": m, "tools": [SHELL]} for m in histories))
    for before, after in itertools.pairwise(ours):
        end = before["text"].rindex("@") + 1
        assert after["text"].startswith(before["text"][:end])


def test_empty_turns_do_not_repeat_the_tools(render):
    turn = [say("assistant", "Wait.", tool_calls=[call("a")]), say("tool", "ok", tool_call_id="a")]
    chat = {"messages": [ASK, *turn * 3], "tools": [SHELL]}
    [ours] = render(template("Mistral-Nemo-Instruct-2407"), chat)
    assert texts(ours).count("@shell@") == 1


def test_an_assistant_may_quote_harmony(render):
    quote = "<|channel|>final<|message|>@quoted@"
    turn = [say("assistant", None, reasoning=quote, tool_calls=[call("a")]), say("tool", "ok")]
    [ours] = render(template("gpt-oss"), {"messages": [ASK, say("assistant", quote), ASK, *turn]})
    assert ours["text"].replace("\u200b", "").count(quote) == 2


def draw_history(draw, with_tools):
    """An agent's history with all its irregularities. Every @text@ in it must reach the prompt."""
    serial = itertools.count()

    def text():
        return f"@t{next(serial)}@"

    def content():
        return draw.choice([text(), text(), parts(text()), parts(text(), text())])

    def arguments():
        whole = json.dumps({"cmd": text(), "more": {"list": [text(), 1.5, None]}})
        odd = [whole[:-9], "", " ", "null", None, json.dumps([text()]), [text()], {"cmd": text()}]
        return whole if draw.random() < 0.6 else draw.choice(odd)

    def round_of_calls():
        shape = draw.choice(["call_{:024}", "toolu_{}", "functions.shell:{}", "{:09}", "{}", ""])
        calls = [
            call(shape.format(next(serial)), arguments(), text()) for _ in range(draw.randint(1, 3))
        ]
        turn = say("assistant", draw.choice([None, "", content()]), tool_calls=calls)
        if draw.random() < 0.4:
            turn[draw.choice(["reasoning", "reasoning_content"])] = f"#{next(serial)}#"
        answered = draw.sample(calls, len(calls) - (draw.random() < 0.1))
        return [turn] + [
            say("tool", draw.choice([content(), ""]), tool_call_id=c["id"]) for c in answered
        ]

    steps = [
        lambda: [say("user", content())],
        lambda: [say("user", draw.choice([content(), "", []]))],
        lambda: [say(draw.choice(["system", "developer"]), content())],
        lambda: [say("assistant", content())],
        lambda: [say("assistant", draw.choice([None, "", []]), tool_calls=draw.choice([None, []]))],
    ]
    if with_tools:
        steps += [round_of_calls] * 4 + [lambda: [say("tool", text(), tool_call_id="trimmed")]]
    messages = [
        say(draw.choice(["system", "developer"]), content()) for _ in range(draw.randint(0, 3))
    ]
    messages += [say("user", content())] * (draw.random() < 0.9)
    for _ in range(draw.randint(1, 7)):
        messages += draw.choice(steps)()
    return messages


def current_reasoning(messages):
    turn = itertools.takewhile(lambda m: m["role"] == "tool" or m.get("tool_calls"), messages[::-1])
    return re.findall(r"#\d+#", json.dumps(list(turn)))


@functools.cache
def histories(with_tools):
    return [draw_history(random.Random(seed), with_tools) for seed in range(100)]


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_history_is_refused_and_nothing_of_one_is_lost(render, name):
    tools = [SHELL] if name in WITH_TOOLS else None
    chats = [{"messages": messages, "tools": tools} for messages in histories(bool(tools))]
    for chat, ours in zip(chats, render(template(name), *chats), strict=True):
        assert set(texts(ours)) == set(texts(chat)), (ours, chat["messages"])
        assert all(text in ours["text"] for text in current_reasoning(chat["messages"]))
