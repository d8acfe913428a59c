"""Calls that the model wrote wrongly: which are mended, which are marked, and which are text."""

import json

import pytest
from support.chats import tool
from support.replies import (
    CUT,
    FINISHED,
    GEMMA,
    GLM,
    HARMONY,
    HERMES,
    LLAMA,
    MISTRAL,
    NOW,
    OLD_MISTRAL,
    SOURCES,
    THINKING,
    XML,
    forced_reply,
    reply,
    weather,
    xml,
)

OSLO = weather(days=3, zone="Oslo")
BODY = '{"days": 3, "zone": "Oslo"}'
TAGGED = xml(days=3, zone="Oslo")
GLM_CALL = (
    "<tool_call>get_weather\n<arg_key>code</arg_key>\n<arg_value>3</arg_value>\n"
    "<arg_key>zone</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>"
)
VOID = {"malformed": True}


def hermes(arguments):
    return f'<tool_call>\n{{"name": "get_weather", "arguments": {arguments}}}\n</tool_call>'


SLIPS = {
    "{'zone': 'O\"s\\'lo\\x21', 'Hourly': True, 'note': None}": {
        "zone": "O\"s'lo!",
        "Hourly": True,
        "note": None,
    },
    '{"fields": [1, [2,],], "days": 3,\n}': {"fields": [1, [2]], "days": 3},
    '{days: 3 "zone": "Oslo"}': {"days": 3, "zone": "Oslo"},
    '{"zone": "a\n\tb"}': {"zone": "a\n\tb"},
    r'{"zone": "\d+\.\x41 \user \'"}': {"zone": r"\d+\.\x41 \user '"},
    r'{"zone": "\ud83d \ude0a\ud83d\u0041"}': {"zone": "\ufffd \ufffd\ufffdA"},
    json.dumps(BODY): json.loads(BODY),
    json.dumps("{'days': 3,}"): {"days": 3},
    '""': {},
    BODY + "}": json.loads(BODY),
}


@pytest.mark.parametrize("source", SOURCES)
def test_slips_in_json_are_mended_in_every_syntax(parse, source):
    forced = parse.forced(source)
    start = forced["close"] if forced["open"] == "" else ""
    shape = start + forced_reply(forced, [("get_weather", "@")])
    parsed = parse.many(source, [shape.replace('"@"', written) for written in SLIPS])
    assert parsed == [weather(**meant) for meant in SLIPS.values()]


@pytest.mark.parametrize("source", SOURCES)
def test_what_was_sent_of_an_unreadable_call_is_voided(parse, source):
    forced = parse.forced(source)
    start = forced["close"] if forced["open"] == "" else ""
    written = '{"days": 3, "area": {"west": ["echo "hello" > x"]}}'
    text = start + forced_reply(forced, [("get_weather", "@")]).replace('"@"', written)
    parsed = parse(source, text)
    [(name, arguments)] = parsed["calls"]
    assert arguments.pop("malformed_arguments").startswith(written)
    assert (parsed["content"], name, arguments) == ("", "get_weather", {"days": VOID, "area": VOID})


QUOTED = "A call:\n" + TAGGED + "\n" + TAGGED + "\nThat was all."
TO = "<|channel|>commentary to=functions.get_weather"
FINAL = "<|start|>assistant<|channel|>final<|message|>"
MENDED = [
    (HERMES, hermes(BODY).removesuffix("</tool_call>"), OSLO),
    (HERMES, hermes(BODY).replace("}}", "}"), OSLO),
    (HERMES, hermes(BODY).replace("}}", ""), OSLO),
    (HERMES, hermes(BODY).replace("arguments", "parameters"), OSLO),
    (HERMES, hermes(BODY).replace('"', "'"), OSLO),
    (HERMES, "<tool_call>\n" + hermes(BODY + ","), OSLO),
    (HERMES, hermes(BODY).replace("\n{", "\n```json\n{").replace("}\n", "}\n```\n"), OSLO),
    (HERMES, hermes(BODY + "}").replace("\n{", "\n{{"), OSLO),
    (HERMES, f'<tool_call>{{"arguments": {BODY}, "name": "get_weather"}}</tool_call>', OSLO),
    (HERMES, f'<tool_call>{{"function": {{"name": "get_weather", "arguments": {BODY}}}}}', OSLO),
    (HERMES, f"<tool_call>get_weather\n{BODY}</tool_call>", OSLO),
    (HERMES, NOW.replace("</tool_call>", NOW), reply(calls=[("now", {})] * 2)),
    (HERMES, NOW.replace("</tool_call>", "Done."), reply("Done.", calls=[("now", {})])),
    (
        HERMES,
        "```a```\n~~~\n```\n~~~\nPress `." + NOW,
        reply("```a```\n~~~\n```\n~~~\nPress `.", calls=[("now", {})]),
    ),
    (HERMES, NOW.replace("now", "other"), reply(calls=[("other", {})])),
    (OLD_MISTRAL, f'[TOOL_CALLS][{{"name": "get_weather", "arguments": {BODY}}},]', OSLO),
    (OLD_MISTRAL, f'[TOOL_CALLS]{{"name": "get_weather", "arguments": {BODY}}}', OSLO),
    (MISTRAL, f"[TOOL_CALLS]get_weather{BODY}", OSLO),
    (XML, hermes(BODY), OSLO),
    (XML, TAGGED.replace("</parameter>\n", "", 1), OSLO),
    (XML, TAGGED.replace("Oslo\n</parameter>", "Oslo"), OSLO),
    (XML, TAGGED.replace("</parameter>\n", ""), OSLO),
    (XML, TAGGED.replace("</function>", ""), OSLO),
    (XML, TAGGED.replace("</tool_call>", ""), OSLO),
    (XML, TAGGED.replace("\n", "").replace("</parameter>", "", 1), OSLO),
    (XML, TAGGED.replace("</parameter>\n", "") * 2, reply(calls=OSLO["calls"] * 2)),
    (XML, xml(zone="a", code="").replace("\n</parameter>", "", 1), weather(zone="a", code="")),
    (XML, "I will use" + TAGGED.removeprefix("<tool_call>\n"), OSLO | {"content": "I will use"}),
    (
        XML,
        xml(zone="a <parameter=days> b\n<parameter=x>"),
        weather(zone="a <parameter=days> b\n<parameter=x>"),
    ),
    (XML, xml(code=QUOTED, days=3), weather(code=QUOTED, days=3)),
    (GLM, GLM_CALL.replace("</arg_value>", ""), weather(code="3", zone="Oslo")),
    (
        GLM,
        GLM_CALL.replace("\n", "").replace("</arg_value>", "", 1),
        weather(code="3", zone="Oslo"),
    ),
    (GLM, GLM_CALL.replace("Oslo", GLM_CALL + "\n"), weather(code="3", zone=GLM_CALL + "\n")),
    (GEMMA, '<|tool_call>get_weather{days:3,zone:<|"|>Oslo<|"|><tool_call|>', OSLO),
    (GEMMA, "<|tool_call>call:get_weather{days: 3, zone: 'Oslo',}", OSLO),
    (
        HARMONY,
        f"<|channel|>commentary? to=functions.get_weather <|constrain|>json<|message|>{BODY}",
        OSLO,
    ),
    (HARMONY, f"{TO}?<|channel|>commentary json<|message|>{BODY}", OSLO),
    (HARMONY, f"{TO} json {BODY}<|call|>", OSLO),
    (HARMONY, f"<|channel|>analysis to=get_weather code<|message|>{BODY}", OSLO),
    (HARMONY, f"<|channel|>commentary<|constrain|>functions.get_weather<|message|>{BODY}", OSLO),
    (
        HARMONY,
        f"<|channel|>analysis<|message|>Hm.{TO}<|message|>{BODY}",
        OSLO | {"reasoning": "Hm."},
    ),
    (HARMONY, f"<|channel|>??<|end|>{FINAL}Sunny.", reply("Sunny.")),
    (HARMONY, "<|channel|>final answer<|message|>Sunny.", reply("Sunny.")),
    (
        HARMONY,
        "<|channel|>final **Sunny** and " + "warm " * 20,
        reply("**Sunny** and " + "warm " * 20),
    ),
    (HARMONY, f"<|channel|>analysis Hm.{FINAL}Sunny.", reply("Sunny.", "Hm.")),
    (HARMONY, f"analysis<|message|>Hm.<|end|>{FINAL}Sunny.", reply("Sunny.", "Hm.")),
]


@pytest.mark.parametrize(("source", "text", "expected"), MENDED, ids=range(len(MENDED)))
def test_damage_whose_meaning_is_plain(parse, source, text, expected):
    assert parse(source, text) == expected


MALFORMED = [
    (HERMES, hermes('{"zone": "Oslo, "days": 3}')),
    (HERMES, hermes('{"zone": "Oslo}')),
    (HERMES, hermes('{"zone": Oslo}')),
    (HERMES, hermes('{"zone": "Oslo", "days": 01}')),
    (HERMES, hermes('{"zone": "Oslo"}, "days": 3}')),
    (HERMES, hermes('{"zone": "Oslo"}, "name": "now"')),
    (MISTRAL, '[TOOL_CALLS]get_weather[ARGS]{"zone": "Oslo"}, "days": 3}'),
    (GEMMA, '<|tool_call>call:get_weather{zone:<|"|>Oslo}<tool_call|>'),
    (GEMMA, "<|tool_call>call:get_weather{zone:" + "[" * 300 + "'Oslo'" + "]" * 300 + "}"),
    (XML, xml(zone="Oslo", days=3).replace("</parameter>", "</parameter> and", 1)),
    (XML, xml(zone="Oslo").replace("</parameter>", "</parameter> and")),
    (XML, xml(zone="Oslo", days=3).replace("days>", "days")),
    (XML, xml(zone="Oslo", days=3).replace("<parameter=days", "parameter=days")),
    (XML, xml(zone="Oslo", days=3, x=1).replace("<parameter=x", "x")),
    (
        GLM,
        GLM_CALL.replace("code", "zone", 1).replace(
            "<arg_key>zone</arg_key>\n<arg_value>O", "code</arg_key>\n<arg_value>O"
        ),
    ),
    (GEMMA, '<|tool_call>call:get_weather{zone:<|"|>Oslo<|"|>,days3,code:1}<tool_call|>'),
    (XML, xml(zone="Oslo\n<parameter=days>\n1", days=3)),
    (XML, xml(zone="Oslo\n<function=f>\n<parameter=x>", days=3)),
]


@pytest.mark.parametrize(("source", "text"), MALFORMED, ids=range(len(MALFORMED)))
def test_damage_whose_meaning_is_not_plain(parse, source, text):
    parsed = parse(source, text)
    [(_, arguments)] = parsed["calls"]
    written = arguments.pop("malformed_arguments")
    assert "Oslo" in written and written in text and not parsed["content"]
    assert "zone" in arguments and all(value == VOID for value in arguments.values())


def test_text_and_calls_follow_a_malformed_call(parse):
    parsed = parse(HERMES, hermes('{"days": x}') + "\nSorry.\n" + NOW)
    assert (parsed["content"], parsed["calls"][1:]) == ("Sorry.", [("now", {})])


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (HERMES, '<tool_call>{"name": "now", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "now", "arguments": "soon"}</tool_call>'),
        (HERMES, '<tool_call>{"name": "now", "days": 1}</tool_call>'),
        (HERMES, '<tool_call>{"name": 3, "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"arguments": {"a": "b}, name: now}</tool_call>'),
        (HERMES, "Use <tool_call> tags."),
        (HERMES, '{"name": "now"}'),
        (XML, "<tool_call>\n<function=now>\nstray</function>\n</tool_call>"),
        (XML, "Write <function=other> to begin."),
        (XML, "<function=now> begins one."),
        (XML, "Write <function=now></function> to call it."),
        (XML, "Write <function=get_weather><parameter=zone> and a place."),
        (GLM, "Put it between <tool_call> and </tool_call>, as <tool_call>name</tool_call>."),
        (GLM, 'now {"a": 1} and get_weather'),
        (GEMMA, "I recall:now{} and call: now."),
        (LLAMA, '{"name": "Ada", "parameters": {}}'),
        (LLAMA, '{"name": "Ada'),
        (LLAMA, 'Write {"name": "now", "parameters": {}}'),
        (LLAMA, "<|python_tag|>print(1)"),
        (HARMONY, "<|channel|>commentary to=functions.now<|message|>oops"),
        (HARMONY, '<|channel|>commentary to=browser.open<|message|>{"id": 1}'),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_no_call_is_content(parse, source, text):
    assert parse(source, text) == reply(text)


def test_a_call_that_no_mask_has_seen_is_not_recovered_for_a_strict_tool(parse):
    strict = tool("get_weather", "", {})
    strict["function"]["strict"] = True
    bare = TAGGED.removeprefix("<tool_call>\n")
    loose, in_reasoning = bare.replace(">\n", ">", 1), hermes(BODY).replace(">\n", ">", 1)
    assert parse(XML, bare, tools=[strict]) == OSLO
    assert parse(XML, loose, tools=[strict]) == reply(loose)
    assert parse(THINKING, hermes(BODY), tools=[strict]) == OSLO
    assert parse(THINKING, in_reasoning, tools=[strict]) == reply("", in_reasoning)
    assert parse(XML, TAGGED, tools=[strict]) == OSLO
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "now"}}]}
    only_now = {"type": "allowed_tools", "allowed_tools": allowed}
    assert parse(XML, bare, tool_choice=only_now) == reply(bare)


OPEN = '{"days": 3, "zone": "Oslo'
VOIDED = weather(days=VOID, zone=VOID, malformed_arguments=OPEN + "}")
ENDINGS = [
    (XML, TAGGED.removesuffix("</function>\n</tool_call>"), OSLO, OPEN),
    (XML, TAGGED.replace("Oslo\n</parameter>", "Oslo").removesuffix("</tool_call>"), OSLO, OPEN),
    (XML, TAGGED.replace("Oslo\n</parameter>", "Oslo"), OSLO, OPEN),
    (MISTRAL, f'[TOOL_CALLS]get_weather[ARGS]{OPEN}"', OSLO, OPEN + '"'),
    (MISTRAL, f"[TOOL_CALLS]get_weather[ARGS]{OPEN}}}", VOIDED, OPEN + "}"),
    (HARMONY, f"{TO}<|message|>", weather(), None),
    (HERMES, '<tool_call>{"na', reply('<tool_call>{"na'), None),
]


@pytest.mark.parametrize(("source", "text", "finished", "cut"), ENDINGS, ids=range(len(ENDINGS)))
def test_why_the_reply_ended_decides_an_open_call(parse, source, text, finished, cut):
    assert parse(source, text, finish=FINISHED) == finished
    assert parse(source, text, finish=CUT) == reply(calls=[("get_weather", cut)] if cut else [])
