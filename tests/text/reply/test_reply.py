"""The reply parser: content, reasoning, calls that are well formed, and stop strings."""

import json
import random

import pytest
from support.chats import tool
from support.replies import (
    BOTH,
    CALL,
    CHAT,
    GEMMA,
    GLM,
    HARMONY,
    HERMES,
    LLAMA,
    MISTRAL,
    MORE_ARGUMENTS,
    NOW,
    SOURCES,
    SPECIALS,
    STOP,
    THINKING,
    XML,
    forced_reply,
    joined,
    reply,
    summary,
    weather,
    xml,
)


@pytest.mark.parametrize("source", SOURCES)
def test_forced_text_is_read_back(parse, source):
    forced = parse.forced(source)
    thought = "Hm." if forced["close"] else ""
    start = forced["open"] + thought + forced["close"] if thought else ""
    tricky = {"zone": '</tool_call></function></think>[TOOL_CALLS]<|"|><|end|><tool_call|>```'}
    calls = [("get_weather", tricky), *BOTH][: 1 if forced["between_calls"] is None else 3]
    assert parse(source, start + forced_reply(forced, calls), tool_choice="required") == reply(
        "", thought, calls
    )
    answer = json.dumps({"a": "<think><|end|><s>" + NOW})
    text = start + forced["before_content"] + answer
    assert parse(source, text, response_format={"type": "json_object"}) == reply(answer, thought)


CASES = [
    (HERMES, " \n a < b <think> {[;🌧 <tool_ca \n", reply(" \n a < b <think> {[;🌧 <tool_ca \n")),
    (HERMES, "\n<think>\nA\n\nB\n</think>\n\n    code\n", reply("    code\n", "A\n\nB")),
    (HERMES, f"<think>{NOW} </thi", reply("", f"{NOW} </thi")),
    (HERMES, "<s><think>a<|pad|></think>b<|pad|>x<|im_start|>c<|pad", reply("bc<|pad", "a")),
    (THINKING, "Hm.\n</think>\n\nYes </think>", reply("Yes </think>", "Hm.")),
    (THINKING, "<think>\nHm.", reply("", "Hm.")),
    (HERMES, f"Wait.\n\n{NOW}\n{NOW}\n", reply("Wait.", calls=[("now", {})] * 2)),
    (HERMES, f"Wait.\n{NOW}\nDone.", reply("Wait.\nDone.", calls=[("now", {})])),
    (
        HERMES,
        '<tool_call>{"name": "now"}</tool_call>'
        '<tool_call>{"arguments": "{\\"days\\": 1}", "name": "get_weather"}',
        reply(calls=[("now", {}), ("get_weather", {"days": 1})]),
    ),
    (
        HERMES,
        '<tool_call>{"name": "get_weather", "arguments": {"days": 100000000000000000001}}',
        weather(days=10**20 + 1),
    ),
    (
        HERMES,
        '<tool_call>{"name": {</tool_call>\n' + NOW,
        reply('<tool_call>{"name": {</tool_call>', calls=[("now", {})]),
    ),
    (
        XML,
        xml(code="007", zone="true", days="3", Hourly="True", note="None"),
        weather(code="007", zone="true", days=3, Hourly=True, note=None),
    ),
    (
        XML,
        xml(note="12", days="many", other="[1]", code='"q"', zone=""),
        weather(note="12", days="many", other=[1], code='"q"', zone=""),
    ),
    (XML, xml(zone="\n a</parameter>\tb\x01\n"), weather(zone="\n a</parameter>\tb\x01\n")),
    (XML, xml(zone="a" * 5000), weather(zone="a" * 5000)),
    (
        LLAMA,
        '<|python_tag|>{"name": "now", "parameters": {}}; '
        '{"type": "function", "name": "now", "parameters": {}}',
        reply(calls=[("now", {})] * 2),
    ),
    (
        MISTRAL,
        "[THINK]Hm[/THINK]Ok[TOOL_CALLS]now[CALL_ID]a1[ARGS]{}",
        reply("Ok", "Hm", [("now", {})]),
    ),
    (
        GEMMA,
        '<|tool_call>call:get_weather{a b:[1,{<|"|>k<|"|>:None}],c:<|"|>"}\n<|"|>}<tool_call|>',
        weather(**{"a b": [1, {"k": None}], "c": '"}\n'}),
    ),
    (GEMMA, "<|channel>thought\nHm.\n<channel|>Yes.<channel|>", reply("Yes.", "Hm.")),
    (GEMMA + "<|channel>thought\n\n", "Hm.<channel|>Yes.", reply("Yes.", "Hm.")),
    (
        HARMONY,
        "<|channel|>analysis<|message|>Hm.<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>One.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Two.",
        reply("One.\nTwo.", "Hm."),
    ),
    (
        HARMONY,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>fi",
        reply("", "Hm."),
    ),
    (HARMONY, "today <|message|>is <|start|>plain", reply("today is plain")),
]


@pytest.mark.parametrize(("source", "text", "expected"), CASES, ids=range(len(CASES)))
def test_replies(parse, source, text, expected):
    assert parse(source, text) == expected


def test_calls_are_text_unless_there_are_tools_to_call(parse):
    assert parse(HERMES, NOW, tools=None) == reply(NOW)
    assert parse(HERMES, NOW, tool_choice="none") == reply(NOW)


TYPED = [
    ({"$ref": "#/$defs/code"}, "1", "1"),
    ({"$ref": "#/$defs/either/anyOf/0"}, "1", "1"),
    ({"$ref": "#/$defs/circle"}, "1", 1),
    ({"allOf": [{"$ref": "#/$defs/either"}]}, "1", 1),
    ({"$ref": "#/$defs/either"}, "1.5", "1.5"),
    ({"$ref": "#/$defs/either"}, "007", "007"),
    ({"enum": [1, 2]}, "1", 1),
    ({"enum": ["1", 2]}, "1", "1"),
    ({"enum": ["None", None]}, "None", "None"),
    ({"const": "true"}, "true", "true"),
    ({"type": ["string", "null"]}, "None", None),
    ({"type": ["string", "null"]}, "[1]", "[1]"),
    ({"type": "string", "nullable": True}, "null", None),
    ({"type": "string"}, "null", "null"),
    ({"type": "boolean"}, " False ", False),
    ({"type": "array"}, "['Oslo', \"Alta\", None,]", ["Oslo", "Alta", None]),
    ({"type": "array"}, "[1, 2] or so", "[1, 2] or so"),
    ({"type": "object"}, "{'a': True}", {"a": True}),
    ({"type": ["array", "string"]}, json.dumps([1] * 50), [1] * 50),
    ({"type": ["array", "string"]}, "['a']", "['a']"),
    ({}, " " * 70 + "[1]", [1]),
]


def test_values_between_tags_take_their_types_from_the_schema(parse):
    schemas, texts, values = ({f"k{i}": row[n] for i, row in enumerate(TYPED)} for n in range(3))
    described = tool("get_weather", "", {})
    described["function"]["parameters"] = {
        "$ref": "#/$defs/root",
        "$defs": {
            "root": {"properties": schemas, "additionalProperties": {"type": "string"}},
            "code": {"enum": ["1"]},
            "either": {"anyOf": [{"type": "string"}, {"type": "integer"}]},
            "circle": {"$ref": "#/$defs/circle"},
        },
    }
    parsed = parse(XML, xml(**texts, more=1), tools=[described])
    assert json.dumps(parsed) == json.dumps(weather(**values, more="1"))


def test_text_streams_and_so_does_a_call(parse):
    text = 'a <b<tool_call>{"name": "now", "arguments": {"k":"xy"}}</tool_call>.'
    assert [(part, text[:fed][-4:]) for _, part, fed in parse.by_byte(HERMES, text)] == [
        ("a", "a"),
        (" <b", "a <b"),
        ("now", '": {'),
        ("{", '": {'),
        ('"k":"', 'k":"'),
        ("x", '":"x'),
        ("y", ':"xy'),
        ('"', '"xy"'),
        ("}", "all>"),
        (".", "ll>."),
    ]


def test_valid_json_is_passed_on_as_it_was_written(parse):
    arguments = '{ "a" :[1.50, -0 ,1E+2,{ }] ,\n"\\u00e9\\/":"\\ud83c\\udf27é"' + " " * 600 + "}"
    assert parse.parts(MISTRAL, ["[TOOL_CALLS]now[ARGS]" + arguments]) == [
        [[CALL, "now"], [MORE_ARGUMENTS, arguments]]
    ]


@pytest.mark.parametrize("source", [HERMES, LLAMA, XML, MISTRAL, GEMMA])
def test_an_offered_name_may_be_odd(parse, source):
    name = 'a "b" <\\é>'
    forced = parse.forced(source)
    spelling = json.dumps(name, ensure_ascii=False)[1:-1] if "{" in forced["before_name"] else name
    tools = [tool("a", "", {}), tool(name, "", {})]
    assert parse(source, forced_reply(forced, [(spelling, {})]), tools=tools) == reply(
        calls=[(name, {})]
    )


def test_granite_wraps_the_answer_that_follows_its_reasoning(parse):
    source = "{# <think></think> <response></response> #}"
    assert parse(source, "<think>Hm.</think><response>Yes.</response>") == reply("Yes.", "Hm.")
    assert parse(source, "<response>1</response>") == reply("<response>1</response>")


@pytest.mark.parametrize("source", [HERMES, THINKING, LLAMA, GEMMA, HARMONY])
@pytest.mark.parametrize("outputs", [{"regex": "(?s).*"}, {"grammar": 'root ::= "a"'}])
def test_a_constrained_text_is_verbatim(parse, source, outputs):
    forced = parse.forced(source)
    thought = "Hm." if forced["close"] else ""
    gap = "\n\n" if forced["close"] == "</think>" else ""
    start = (forced["open"] + thought + forced["close"] + gap) if thought else ""
    values = ["\n\n a END\n", "<s><|end|> ", f"a{NOW}", " ", '{"na', "<think>a"]
    texts = [start + forced["before_content"] + value for value in values]
    parsed = parse.many(source, texts, CHAT | {"structured_outputs": outputs}, stop=["END"])
    assert parsed == [reply(value, thought) for value in values]


def test_constrained_json_is_no_call(parse):
    value = '{"name": "now", "arguments": {"a": "END"}}'
    assert parse(HERMES, value, ["END"], structured_outputs={"json": {}}) == reply(value)


@pytest.mark.parametrize("source", SOURCES)
def test_cuts_never_matter_in_a_jumble_of_markers(parse, source):
    forced = parse.forced(source)
    pieces = [piece for piece in forced.values() if piece] + SPECIALS.split()[:4]
    pieces += [forced_reply(forced, BOTH[:1]), "now", "{}", "{", '"', "\n", " ", "é", "<", ";"]
    draw = random.Random(source)
    texts = ["".join(draw.choices(pieces, k=8)) for _ in range(60)]
    assert any(parsed["calls"] for parsed in parse.many(source, texts))
    stop = ["now", "\n ", "<|pad|>", "</think>", "</tool_call>", "<|end|>"]
    assert any(parsed["stopped"] for parsed in parse.many(source, texts, stop=stop))


@pytest.mark.parametrize("source", SOURCES)
def test_stop_strings_end_only_the_answer(parse, source):
    forced = parse.forced(source)
    thought = "I could write END\nhere." if forced["close"] else ""
    start = forced["open"] + thought + forced["close"] if thought else ""
    answer = start + forced["before_content"]
    made = [("get_weather", {"zone": "END."})]
    called = forced_reply(forced, made)
    cut = called[: called.index("END") + 4]
    stop = ["END", "\n", '"', "get", "<tool_call>"]
    texts = [answer + "Sunny. END And more.", answer + "Sunny. EN", start + called, start + cut]
    *whole, cut_off = parse.many(source, texts, stop=stop)
    assert whole == [
        reply("Sunny. ", thought, stopped=True),
        reply("Sunny. EN", thought),
        reply("", thought, made),
    ]
    assert cut_off == reply("", thought, [("get_weather", '{"zone": "END.')])
    value = '{"a": "END"}'
    parsed = parse(source, answer + value, ["</think>", *stop], response_format=JSON)
    assert parsed == reply(value, thought)


ONE, TWO = [("now", {})], [("now", {})] * 2
JSON = {"type": "json_object"}
FINAL = "<|start|>assistant<|channel|>final<|message|>"
STOPS = [
    # Whitespace that sets a marker off is no part of the answer.
    (THINKING, "\n", "Hm.\n</think>\n\nOne.\nTwo.", reply("One.", "Hm.", stopped=True)),
    (HERMES, "\n", f"Wait.\n{NOW}\n{NOW}\n", reply("Wait.", calls=TWO)),
    (HERMES, "\n", "One.\n", reply("One.", stopped=True)),
    # A call parts what comes before it from what comes after.
    (HERMES, "END", f"EN{NOW}D", reply("END", calls=ONE)),
    (HERMES, "END", f"END{NOW}", reply(stopped=True)),
    (HERMES, "END", f"{NOW}a END", reply("a ", calls=ONE, stopped=True)),
    (HERMES, "END", "<tool_call> opens END", reply("<tool_call> opens ", stopped=True)),
    # Special tokens.
    (HERMES, "<|im_start|>", "a<|im_start|>b", reply("a", stopped=True)),
    (HERMES, "\n<s>user", "a\n<s>us\n<s>user b", reply("a\nus", stopped=True)),
    (HERMES, "<s>user", "a<s>us", reply("aus")),
    (HERMES, "END", "aEN<s>Db", reply("a", stopped=True)),
    (HERMES, "pad", "a<|pad|>b", reply("ab")),
    (THINKING, "<s>", "H<s>m.</think>a<s>b", reply("a", "Hm.", stopped=True)),
    # Markers that close something.
    (THINKING, "</think>", "Hm.\n</think>\n\nYes.", reply("", "Hm.", stopped=True)),
    (THINKING, "</think>", f"Hm.</think>\n\n{NOW}\nYes.", reply("", "Hm.", ONE, True)),
    (HERMES, "\n</tool_call>", f"a{NOW}\n{NOW}\nIt is noon.", reply("a", "", TWO, True)),
    (GLM, "</tool_call>", "<tool_call>now\n</tool_call>b", reply("", "", ONE, True)),
    (HARMONY, "<|end|>", f"{FINAL}a<|end|>{FINAL}b", reply("a", stopped=True)),
]


@pytest.mark.parametrize(("source", "stop", "text", "expected"), STOPS, ids=range(len(STOPS)))
def test_stop_strings(parse, source, stop, text, expected):
    assert parse(source, text, [stop]) == expected


@pytest.mark.parametrize(("stop", "fed"), [("</think>", 11), ("\n", 15)])
def test_without_tools_a_stop_comes_with_its_last_byte(parse, stop, fed):
    chat = CHAT | {"tools": None}
    by_byte = parse.by_byte(THINKING, "Hm.</think>\n\na\n\nb", chat, stop=[stop])
    assert by_byte[-1] == [STOP, stop, fed]


@pytest.mark.parametrize(
    ("text", "match"), [("a END b", " END"), ("aEND", "END"), (f"{NOW}b", "\n</tool_call>")]
)
def test_a_stop_names_the_string_that_matched(parse, text, match):
    [parts] = parse.parts(HERMES, [text], stop=["b", "END", " END", "\n</tool_call>"])
    assert parts[-1] == [STOP, match]


def test_stop_strings_may_be_set_in_the_middle(parse):
    by_byte = parse.by_byte(HERMES, "a.b.c.d", stop=["."], stop_from=4)
    assert summary(joined(by_byte)) == reply("a.b.c", stopped=True)
