"""What a client gets when the model writes a call slowly, wrongly or only in part."""

import pytest
from support.chats import tool
from support.serving import TEMPLATE, Server, write_scripted_model

CHAT = "/v1/chat/completions"
PARAMETERS = {"days": {"type": "integer"}, "town": {"type": "string"}, "towns": {"type": "array"}}
TOOLS = [tool("forecast", "", PARAMETERS), tool("clock", "", {})]
BODY = '{"days": 3, "town": "Oslo"}'
FUNCTION = (
    "<function=forecast>\n<parameter=days>\n3\n</parameter>\n"
    "<parameter=town>\nOslo\n</parameter>\n</function>\n</tool_call>"
)
XML = "<tool_call>\n" + FUNCTION
TOWNS = "<tool_call>\n<function=forecast>\n<parameter=towns>\n['Oslo', 'Alta']\n</parameter>\n"
LONG = ['<tool_call>\n{"name": "forecast", ', '"arguments": {"town": "Llan', "fair", "pwll"]


def called(content="", reasoning="", arguments=BODY, finish="tool_calls"):
    return content, reasoning, [("forecast", arguments)], finish


def said(content, reasoning=""):
    return content, reasoning, [], "stop"


# For each syntax: what shows it in a template, and each script with the reply that it must give.
SCRIPTS = {
    "<parameter=": {
        "ends its reasoning": (["<think>I will look.\n", XML], called("", "I will look.")),
        "precedes the closer": (["<think>So.\n" + XML, "\n</think>"], called("", "So.")),
        "has no opener": ([FUNCTION], called()),
        "follows a sentence": (["Wait.\n\n" + FUNCTION], called("Wait.")),
        "is prose": (
            ["Write <function=other> to begin."],
            said("Write <function=other> to begin."),
        ),
        "lacks its first closer": ([XML.replace("3\n</parameter>", "3")], called()),
        "lacks its last closer": ([XML.replace("Oslo\n</parameter>", "Oslo")], called()),
        "ends the turn unclosed": ([XML.partition("\n</function>")[0]], called()),
        "has a Python list": (
            [TOWNS, "</function>\n</tool_call>"],
            called(arguments='{"towns": ["Oslo", "Alta"]}'),
        ),
    },
    "<tool_call>": {
        "is long": ([*LONG, '"}}\n</tool_call>'], called(arguments='{"town": "Llanfairpwll"}')),
    },
    "<|channel|>": {
        "has a stray mark": (
            ["<|channel|>commentary? to=functions.forecast <|constrain|>json<|message|>", BODY],
            called(),
        ),
        "has no channel": (
            ["<|channel|>??<|end|>", "<|start|>assistant<|channel|>final<|message|>Sunny."],
            said("Sunny."),
        ),
    },
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    def start(evidence):
        scripts = {f"({cue})": tokens for cue, (tokens, _) in SCRIPTS[evidence].items()}
        folder = write_scripted_model(tmp_path_factory.mktemp("scripted"), scripts)
        (folder / "chat_template.jinja").write_text(f"{{# {evidence} #}}{TEMPLATE}")
        return Server(folder, "--max-model-len", 1000, "--threads", 1)

    with (
        start("<parameter=") as xml,
        start("<tool_call>") as hermes,
        start("<|channel|>") as harmony,
    ):
        yield dict(zip(SCRIPTS, (xml, hermes, harmony), strict=True))


def ask(cue, **fields):
    messages = [{"role": "user", "content": f"({cue})"}]
    return {"messages": messages, "tools": TOOLS, "temperature": 0} | fields


def functions(message):
    return [call["function"] for call in message.get("tool_calls") or []]


def summarise(messages, finish):
    calls = []
    for function in (function for message in messages for function in functions(message)):
        if function.get("name"):
            calls.append((function["name"], ""))
        calls[-1] = (calls[-1][0], calls[-1][1] + function["arguments"])
    content, reasoning, alias = (
        "".join(message.get(field) or "" for message in messages)
        for field in ("content", "reasoning_content", "reasoning")
    )
    assert alias == reasoning
    return content, reasoning, calls, finish


def chat(server, request):
    """The reply, which streaming must not change."""
    [whole] = server.post(CHAT, **request)["choices"]
    choices = [chunk["choices"][0] for chunk in server.post(CHAT, **request, stream=True)]
    streamed = summarise([choice["delta"] for choice in choices], choices[-1]["finish_reason"])
    assert streamed == summarise([whole["message"]], whole["finish_reason"])
    return streamed


@pytest.mark.parametrize(
    ("evidence", "cue"), [(evidence, cue) for evidence in SCRIPTS for cue in SCRIPTS[evidence]]
)
def test_a_reply_that(servers, evidence, cue):
    assert chat(servers[evidence], ask(cue)) == SCRIPTS[evidence][cue][1]


def test_arguments_come_in_pieces_after_the_name(servers):
    chunks = servers["<tool_call>"].post(CHAT, **ask("is long", stream=True))
    sent = [function for chunk in chunks for function in functions(chunk["choices"][0]["delta"])]
    assert sent[0]["name"] == "forecast"
    pieces = [function["arguments"] for function in sent if function["arguments"]]
    assert pieces == ['{"town": "Llan', "fair", "pwll", '"}']


def test_a_call_that_the_limit_cuts_off_stays_unfinished(servers):
    server = servers["<tool_call>"]
    assert chat(server, ask("is long", max_tokens=1)) == ("", "", [], "length")
    partial = called(arguments='{"town": "Llanfair', finish="length")
    assert chat(server, ask("is long", max_tokens=3)) == partial
