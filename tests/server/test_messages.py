"""Anthropic's Messages API, through its own SDK and in the shapes that Claude Code sends."""

import copy
import json
import random
import re
import uuid

import anthropic
import pytest
from support.chats import say
from support.serving import CALL, Server, send, strict_json, write_scripted_model

MESSAGES = "/v1/messages"
COUNT = "/v1/messages/count_tokens"
CONTEXT = 2000

# Shows all that it is given, and ends with the last message, so a cue there decides the reply.
TEMPLATE = """{# <think> #}{{ tools | tojson if tools }}
{{- '[effort ' + reasoning_effort + ']' if reasoning_effort }}
{{- '[thinking ' ~ enable_thinking ~ ']' if enable_thinking is defined }}
{%- for m in messages %}[{{ m.role }}{{ m.tool_call_id }}]
{{- '(' + m.reasoning_content + ')' if m.reasoning_content }}
{%- for call in m.tool_calls or [] %}{{ call.id }}{{ call.function | tojson }}{% endfor %}
{{- m.content if m.content is string else (m.content or []) | join('|', attribute='text') }}
{%- if m.role == 'assistant' %}[end]{% endif %}
{%- endfor %}"""

SCRIPTS = {
    "<mixed>": [
        "<think>Hm, ",
        'é "sums".</think>',
        "First.",
        CALL % ("add", '{"a": 2, "b": "x"}'),
        "Then.",
        CALL % ("now", '{"n": 0.1}'),
    ],
    "<gives up>": ['Well.<tool_call>\n{"name": "add", "arguments": {"a": 7, "b": "unfinis'],
}

SCHEMA = {"type": "object", "properties": {"b": {"type": "string"}, "a": {"type": "integer"}}}
TOOLS = [
    {"name": "add", "description": "Adds <two> é", "input_schema": SCHEMA},
    {"name": "now", "input_schema": {"type": "object"}},
]
CHAT_TOOLS = [
    {"name": "add", "description": "Adds <two> é", "parameters": SCHEMA},
    {"name": "now", "parameters": {"type": "object"}},
]
CHAT_TOOLS = [{"type": "function", "function": function} for function in CHAT_TOOLS]
CACHED = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_scripted_model(tmp_path_factory.mktemp("scripted"), SCRIPTS)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(model):
    with Server(model, "--threads", 1, "--block-size", 1, "--max-model-len", CONTEXT) as server:
        yield server


def connect(server, **credentials):
    return anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{server.port}",
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        **credentials or {"api_key": "-"},
    )


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def create(request, client):
    def streamed(**fields):
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return client.messages.create if request.param == "whole" else streamed


def ask(*messages, **fields):
    messages = [say("user", m) if isinstance(m, str) else m for m in messages]
    return {"model": "any", "max_tokens": 50, "messages": messages} | fields


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def thinking(words, signature="from elsewhere"):
    return {"type": "thinking", "thinking": words, "signature": signature}


def use(call_id, name="now", **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def chat_call(call_id, name="now", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def chat_result(call_id, content):
    return say("tool", content, tool_call_id=call_id)


def read_stream(response):
    assert response.status == 200, response.text
    *events, nothing = response.text.split("\n\n")
    assert not nothing
    events = [re.fullmatch(r"event: (\w+)\ndata: (.*)", event).groups() for event in events]
    assert all(strict_json(data)["type"] == name for name, data in events)
    return [strict_json(data) for _, data in events]


def assemble(events):
    """The message that a stream spells, whose order of events is checked."""
    events = [event for event in events if event["type"] != "ping"]
    order = " ".join(e["type"].removeprefix("content_block_") for e in events)
    assert re.fullmatch(r"message_start (start (delta )+stop )*message_delta message_stop", order)
    message, blocks = events[0]["message"], []
    assert (message["content"], message["stop_reason"]) == ([], None)
    for event in events[1:-2]:
        if "content_block" in event:
            blocks.append(event["content_block"])
        assert event["index"] == len(blocks) - 1
        for key, piece in event.get("delta", {}).items():
            if key != "type":
                blocks[-1][key] = blocks[-1].get(key, "") + piece
    for block in blocks:
        if block["type"] == "tool_use":
            assert block["input"] == {}
            block["input"] = block.pop("partial_json")
    return message | events[-2]["delta"] | {"content": blocks, "usage": events[-2]["usage"]}


def refusal(server, body, path=MESSAGES, status=400, kind="invalid_request_error", **options):
    response = server.fetch(path, body, **options)
    answer = strict_json(response.text)
    assert (response.status, answer.keys(), answer["type"]) == (status, {"type", "error"}, "error")
    assert (answer["error"].keys(), answer["error"]["type"]) == ({"type", "message"}, kind)
    return answer["error"]["message"]


def assert_same_prompt(server, request, *messages, **fields):
    """The request finds all of its prompt, but the token that it must run, in the chat's cache."""
    own = {"cache_salt": uuid.uuid4().hex, "max_tokens": 1}
    chat = server.post("/v1/chat/completions", messages=messages, **fields | own)
    usage = server.post(MESSAGES, **request | own | {"stream": False})["usage"]
    length = chat["usage"]["prompt_tokens"]
    assert (usage["cache_read_input_tokens"], usage["input_tokens"]) == (length - 1, 1)
    counted = {key: value for key, value in request.items() if key != "max_tokens"}
    assert server.post(COUNT, **counted | {"stream": False}) == {"input_tokens": length}


# ---- Replies -------------------------------------------------------------------------------------


def test_a_round_trip_with_two_calls(server, create):
    request = ask("<calls>", system="Be brief.", tools=TOOLS)
    reply = create(**request)
    said, now, add = reply.content
    assert (said.text.strip(), reply.stop_reason) == ("One moment.", "tool_use")
    assert (now.name, now.input, add.name, add.input) == ("now", {}, "add", {"a": 1, "b": "é"})
    assert now.id != add.id

    results = [result(now.id, "noon"), result(add.id, [text("<greet>")])]
    request["messages"] += [say("assistant", reply.content), say("user", results)]
    answer = create(**request)
    assert [block.text for block in answer.content] == ["Hello, world!\u2028"]
    assert (answer.stop_reason, answer.stop_sequence) == ("end_turn", None)
    assert answer.usage.output_tokens == 4
    assert (
        answer.usage.cache_read_input_tokens
        >= reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    )


@pytest.mark.parametrize("cue", ["<greet>", "<emoji>", "<reason>", "<calls>", "<mixed>", "nothing"])
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_stream_equals_the_whole(server, cue, display):
    shown = {"type": "adaptive", "display": display}
    request = ask(cue, tools=TOOLS, thinking=shown, cache_prompt=False)
    whole = server.post(MESSAGES, **request)
    anthropic.types.Message.model_validate(whole, strict=True)
    streamed = assemble(read_stream(server.fetch(MESSAGES, request | {"stream": True})))
    for message in whole, streamed:
        assert message.pop("id").startswith("msg_")
        for block in message["content"]:
            assert block.pop("id", "toolu_").startswith("toolu_")
            if message is streamed and "input" in block:
                block["input"] = strict_json(block["input"])
    assert streamed == whole


def test_blocks_keep_the_order_in_which_they_were_written(create):
    reply = create(**ask("<mixed>", tools=TOOLS))
    thought, first, add, then, now = reply.content
    assert (thought.thinking, first.text, then.text.strip()) == ('Hm, é "sums".', "First.", "Then.")
    assert thought.signature  # some clients send back only thinking that has one
    assert (add.input, now.input) == ({"a": 2, "b": "x"}, {"n": 0.1})
    assert reply.usage.output_tokens_details.thinking_tokens == 2


def test_a_call_that_the_model_gives_up_is_marked_as_malformed(create):
    call = create(**ask("<gives up>", tools=TOOLS)).content[-1]
    assert call.input["b"] == {"malformed": True}
    assert call.input["malformed_arguments"].endswith('"unfinis')


def test_integers_beyond_64_bits_do_not_end_a_conversation(create):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 2**64 - 1}}}
    call = {"type": "tool_use", "id": "1", "name": "now", "input": {"n": 10**30}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "<greet>"}
    history = ask("a", say("assistant", [call]), say("user", [result]))
    reply = create(**history, tools=[{"name": "now", "strict": True, "input_schema": schema}])
    assert reply.content[0].text.startswith("Hello")
    with pytest.raises(anthropic.BadRequestError, match=r"smaller than 2\^63"):
        form = {"type": "json_schema", "schema": {"enum": [[10**30]]}}
        create(**history, output_config={"format": form})


def test_half_a_call_is_never_one_to_run(server):
    request = ask("<calls>", tools=TOOLS, max_tokens=5)
    whole = server.post(MESSAGES, **request)
    streamed = assemble(read_stream(server.fetch(MESSAGES, request | {"stream": True})))
    assert [block["type"] for block in whole["content"]] == ["text", "tool_use"]
    assert "tool_call" not in whole["content"][0]["text"]
    assert whole["stop_reason"] == streamed["stop_reason"] == "max_tokens"
    assert streamed["content"][-1]["input"].startswith('{"a": ')


def test_why_a_reply_ends(create):
    reply = create(**ask("<stop>", stop_sequences=["unused", "END NOW"]))
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "END NOW")
    assert reply.content[0].text == "Go on. "
    reply = create(**ask("<almost>", stop_sequences=["END NOW"]))
    assert (reply.stop_reason, reply.stop_sequence) == ("end_turn", None)
    reply = create(**ask("<forever>", max_tokens=3))
    assert (reply.stop_reason, reply.content[0].text) == ("max_tokens", "again " * 3)


def test_the_models_own_stop_string_ends_its_turn(model):
    with Server(model, "--override-generation-config", '{"stop_strings": ["END"]}') as server:
        reply = server.post(MESSAGES, **ask("<stop>", stop_sequences=["never"]))
    assert reply["content"] == [text("Go on. ")]
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("end_turn", None)


# Under a mask a script breaks off, and the model samples at random from what is allowed.
MASKED = {"thinking": {"type": "disabled"}, "max_tokens": 200, "extra_body": {"seed": 1}}


def test_tool_choice(create):
    def calls(cue, tools, **choice):
        reply = create(**ask(cue, tools=tools, tool_choice=choice, **MASKED))
        return [block.name for block in reply.content if block.type == "tool_use"]

    strict = [{"name": "now", "strict": True, "input_schema": {"const": {"n": 1}}}]
    assert calls("<calls>", TOOLS, type="auto") == ["now", "add"]
    assert calls("<calls>", TOOLS, type="none") == calls("<greet>", TOOLS, type="auto") == []
    assert calls("<greet>", strict, type="any", disable_parallel_tool_use=True) == ["now"]
    assert calls("<greet>", [TOOLS[0], *strict], type="tool", name="now") == ["now"]


def test_without_parallel_calls_a_reply_ends_at_its_second(create):
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    reply = create(**ask("<calls>", tools=TOOLS, tool_choice=choice))
    assert ([block.name for block in reply.content[1:]], reply.stop_reason) == (["now"], "tool_use")


def test_a_format_binds_the_text(create):
    form = {"type": "json_schema", "schema": {"enum": [{"a": 1}]}}
    reply = create(**ask("<greet>", output_config={"format": form}, **MASKED))
    assert json.loads(reply.content[-1].text) == {"a": 1}


def test_a_thinking_budget(create):
    budget = {"type": "enabled", "budget_tokens": 1}
    assert create(**ask("<reason>", thinking=budget)).content[0].thinking == "Let me"
    budget["budget_tokens"] = 1024
    assert create(**ask("<reason>", thinking=budget)).content[0].thinking == "Let me see."


def test_omitted_thinking_reaches_the_next_prompt(server, create):
    reply = create(**ask("<reason>", thinking={"type": "adaptive", "display": "omitted"}))
    assert (reply.content[0].thinking, reply.content[1].text) == ("", "Forty-two")
    blocks = [block.model_dump(exclude_none=True) for block in reply.content]
    assert_same_prompt(
        server,
        ask("<reason>", say("assistant", blocks), "Sure?"),
        say("user", "<reason>"),
        say("assistant", "Forty-two", reasoning_content="Let me see."),
        say("user", "Sure?"),
    )


def test_a_final_assistant_turn_is_continued(server, create):
    reply = create(**ask("Greet me.", say("assistant", "<greet>Hello")))
    assert reply.content[0].text == ", world!\u2028"
    for nothing in "", [], [text("")]:
        assert_same_prompt(server, ask("Hi", say("assistant", nothing)), say("user", "Hi"))


def test_a_waiting_stream_is_pinged(model):
    with Server(model, "--threads", 1, "--max-num-seqs", 1) as server:
        endless = ask("<forever>", max_tokens=150_000)
        first = send(server.connect(), MESSAGES, endless)
        server.wait_for(num_requests_running=1)
        second = send(server.connect(), MESSAGES, ask("<greet>", stream=True)).getresponse()
        lines = [second.readline() for _ in range(6)]
        first.close()
        assert lines[3:] == [b"event: ping\n", b'data: {"type":"ping"}\n', b"\n"]
        second.text = (b"".join(lines) + second.read()).decode()
        assert assemble(read_stream(second))["content"] == [text("Hello, world!\u2028")]


# ---- Prompts -------------------------------------------------------------------------------------


def claude_code(conversation, *messages):
    header = f"x-anthropic-billing-header: cc_version=2.1.358.{conversation}; cc_entrypoint=cli;"
    return ask(
        *messages,
        system=[text(header), text("You are an agent.", **CACHED), text("Be careful.", **CACHED)],
        tools=[TOOLS[0] | CACHED, TOOLS[1] | {"defer_loading": True}],
        metadata={"user_id": json.dumps({"session_id": conversation})},
        max_tokens=32000,
        thinking={"type": "adaptive", "display": "omitted"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
        stream=True,
    )


def test_claude_codes_requests(server):
    opening = say("user", [text("<system-reminder>"), text("Hi")])
    chat = [say("system", [text("You are an agent."), text("Be careful.")]), opening]
    chat.append(say("system", "<reason>"))
    first = claude_code("79a", opening, say("system", [text("<reason>", **CACHED)]))
    assert_same_prompt(server, first, *chat, tools=CHAT_TOOLS[:1], reasoning_effort="high")
    events = read_stream(server.fetch(MESSAGES + "?beta=true", first, anthropic_beta="effort"))
    assert assemble(events)["content"][1] == text("Forty-two")

    # It lists results as they finish, and the model may have only their order to go by.
    found = result("1", [{"type": "tool_reference", "tool_name": "now"}])
    results = [result("2", "No such file.", is_error=True), found | CACHED, text("Go on.")]
    calls = say("assistant", [use("1", "add", b="x", a=1), use("2", "add")])
    assert_same_prompt(
        server,
        claude_code("c03", opening, say("system", "<reason>"), calls, say("user", results)),
        *chat,
        say(
            "assistant", None, tool_calls=[chat_call("1", "add", b="x", a=1), chat_call("2", "add")]
        ),
        chat_result("1", "now"),
        chat_result("2", "Error: No such file."),
        say("user", "Go on."),
        tools=CHAT_TOOLS,
        reasoning_effort="high",
    )


HI = say("user", "Hi")
DEFERRED = [TOOLS[0], TOOLS[1] | {"defer_loading": True}]
THOUGHTS = [HI, say("assistant", [thinking("a"), text("b")])] * 2 + [HI]


def change(kind, **tool):
    return say("system", [{"type": kind, "tool": {"type": "tool_reference"} | tool}])


def clear_thinking(**edit):
    return {"edits": [{"type": "clear_thinking_20251015", **edit}]}


TRANSLATIONS = {
    "no system": (ask(HI, system=[]), [HI], {}),
    "a header in a string": (
        ask(HI, system="x-anthropic-billing-header: 1\n\nBe brief."),
        [say("system", "Be brief."), HI],
        {},
    ),
    "a user's header stays": (
        ask("x-anthropic-billing-header: 1"),
        [say("user", "x-anthropic-billing-header: 1")],
        {},
    ),
    "control characters": (ask(say("user", [text("a\0b")])), [say("user", "a\0b")], {}),
    "one turn in two messages": (
        ask(
            HI,
            say("assistant", [thinking("a"), {"type": "redacted_thinking", "data": "x"}]),
            say("assistant", [text("b"), use("1"), use("2"), use("3")]),
            say("user", [result("3", None, is_error=True), result("2", "error 5", is_error=True)]),
            say("user", [result("1", [text("c"), text("d")], is_error=False)]),
        ),
        [
            HI,
            say("assistant", "b", reasoning_content="a", tool_calls=[*map(chat_call, "123")]),
            chat_result("1", [text("c"), text("d")]),
            chat_result("2", "error 5"),
            chat_result("3", "Error"),
        ],
        {},
    ),
    "pieces of one reply": (
        ask(
            HI,
            say("assistant", [thinking("a"), thinking("b"), text("c"), text("d"), thinking("e")]),
            say("assistant", [use("1"), text("f")]),
            say("user", [result("1", "g")]),
        ),
        [
            HI,
            say(
                "assistant",
                [text("c"), text("df")],
                reasoning_content="a\nbe",
                tool_calls=[chat_call("1")],
            ),
            chat_result("1", "g"),
        ],
        {},
    ),
    "thinking off": (ask(HI, thinking={"type": "disabled"}), [HI], {"enable_thinking": False}),
    "thinking on": (ask(HI, thinking={"type": "adaptive"}), [HI], {"enable_thinking": True}),
    "earlier thinking cleared": (
        ask(
            *THOUGHTS,
            context_management=clear_thinking(keep={"type": "thinking_turns", "value": 1}),
        ),
        [HI, say("assistant", "b"), HI, say("assistant", "b", reasoning_content="a"), HI],
        {},
    ),
    "system messages for one turn": (
        ask(
            HI,
            say("system", "old", clear_at="next_user_message"),
            HI,
            say("system", "new", clear_at="next_user_message", output_config={"effort": "low"}),
            output_config={"effort": "high"},
        ),
        [HI, HI, say("system", "new")],
        {"reasoning_effort": "low"},
    ),
    "a strict tool": (
        ask(HI, tools=[{"strict": True, "type": "custom"} | TOOLS[1]]),
        [HI],
        {"tools": [{"type": "function", "function": CHAT_TOOLS[1]["function"] | {"strict": True}}]},
    ),
    "only deferred tools": (ask(HI, tools=DEFERRED[1:]), [HI], {}),
    "a hosted tool search": (
        ask(HI, tools=[{"type": "tool_search_tool_regex", "name": "search"}, *DEFERRED]),
        [HI],
        {"tools": CHAT_TOOLS},
    ),
    "tools added and removed": (
        ask(
            HI,
            change("tool_addition", name="now"),
            change("tool_removal", name="add"),
            tools=DEFERRED,
        ),
        [HI],
        {"tools": CHAT_TOOLS[1:]},
    ),
    "a tool defined on the way": (
        ask(HI, change("tool_addition", type="tool_definition", definition=TOOLS[0])),
        [HI],
        {"tools": CHAT_TOOLS[:1]},
    ),
}


@pytest.mark.parametrize("name", TRANSLATIONS)
def test_the_prompt_is_that_of_chat_completions(server, name):
    request, messages, fields = TRANSLATIONS[name]
    assert_same_prompt(server, request, *messages, **fields)


# ---- Errors --------------------------------------------------------------------------------------


def test_a_prompt_that_is_too_long(server, client):
    def of_length(tokens):
        return ask("a" * (tokens - len("[user]")), stream=True)

    assert assemble(read_stream(server.fetch(MESSAGES, of_length(CONTEXT - 1))))["stop_reason"]
    for tokens, most in (CONTEXT, CONTEXT - 1), (CONTEXT + 1, CONTEXT), (50_000, CONTEXT):
        request = of_length(tokens)
        assert refusal(server, request) == f"prompt is too long: {tokens} tokens > {most} maximum"
        count = client.messages.count_tokens(model="any", messages=request["messages"])
        assert count.input_tokens == tokens
    for path in MESSAGES, COUNT:
        message = refusal(server, of_length(1_100_000), path)
        assert message.startswith(f"prompt is too long: {2**20 + 1} tokens > {CONTEXT} maximum")


def blocks(role, *content):
    return {"messages": [HI, say(role, [text("a"), *content]), HI]}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
REFUSALS = [
    ({"max_tokens": None}, "max_tokens is required"),
    ({"max_tokens": 0}, "max_tokens must be an integer of at least 1"),
    ({"messages": None}, "messages is required"),
    ({"messages": []}, "messages must not be empty"),
    ({"messages": [HI, 5]}, "messages[1] must be an object"),
    ({"messages": [say("tool", "a")]}, "messages[0].role must be"),
    ({"messages": [{"role": "user"}]}, "messages[0].content is required"),
    ({"messages": [{"role": "user", "output_config": {}}]}, "messages[0].content is required"),
    ({"messages": [say("user", 5)]}, "messages[0].content must be a string or an array"),
    (blocks("user", IMAGE), 'messages[1].content[1].type is "image", which is not supported'),
    (blocks("user", {"type": "document"}), 'messages[1].content[1].type is "document"'),
    (blocks("user", result("1", [IMAGE])), 'messages[1].content[1].content[0].type is "image"'),
    (blocks("user", result(None, "a")), "messages[1].content[1].tool_use_id is required"),
    (blocks("user", use("1")), 'messages[1].content[1].type is "tool_use", which belongs in an'),
    (blocks("assistant", use("1") | {"input": "{}"}), "messages[1].content[1].input must be an"),
    (blocks("assistant", thinking(None)), "messages[1].content[1].thinking is required"),
    ({"system": [text(5)]}, "system[0].text must be a string"),
    ({"tools": [{"name": "f"}]}, "tools[0].input_schema is required"),
    ({"tools": TOOLS * 2}, 'tools[2].name is "add", as is that of an earlier tool'),
    ({"tools": [{"type": "web_search_20250305"}]}, 'tools[0].type is "web_search_20250305"'),
    ({"tool_choice": "auto"}, "tool_choice must be an object"),
    ({"tool_choice": {"type": "any"}}, 'tool_choice.type is "any", but there are no tools'),
    ({"tool_choice": {"type": "tool", "name": "f"}}, 'tool_choice.name is "f", which is not in'),
    ({"thinking": {"type": "enabled"}}, "thinking.budget_tokens is required"),
    ({"thinking": {"type": "disabled"}, "enable_thinking": True}, "thinking.type contradicts"),
    ({"stop_sequences": [5]}, "stop_sequences must be an array of strings"),
    ({"stop_sequences": ["a"] * 65}, "stop_sequences may hold at most 64"),
    ({"output_config": {"format": {"type": "xml"}}}, "output_config.format.type must be"),
    ({"output_config": {"task_budget": {}}}, "output_config.task_budget is not supported"),
    (
        {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
        "context_management.edits[0].type must be",
    ),
    ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
    ({"temperature": 9}, "temperature must be"),
    ({"n": 2}, "n must be 1"),
    ({"logprobs": True}, "logprobs is not supported"),
    ({"top_logprobs": 2}, "top_logprobs is not supported"),
    ({"return_token_ids": True}, "return_token_ids is not supported"),
    ({"text": {"format": {"type": "json_object"}}}, "text is not supported"),
]


@pytest.mark.parametrize(("fields", "words"), REFUSALS, ids=[words for _, words in REFUSALS])
def test_a_refusal_names_the_field(server, fields, words):
    assert refusal(server, ask(HI, stream=True) | fields).startswith(words)


def test_every_error_has_anthropics_shape(server, client):
    for path in MESSAGES, COUNT:
        assert "not valid JSON" in refusal(server, b"{", path)
        assert "POST" in refusal(server, None, path, 405)
        foreign = {"Origin": "https://pages.example"}
        assert "Origin" in refusal(server, ask(HI), path, 403, "permission_error", **foreign)
    message = refusal(server, ask("<broken>"), status=500, kind="api_error")
    events = read_stream(server.fetch(MESSAGES, ask("<broken>", stream=True)))
    assert events[-1] == {"type": "error", "error": {"type": "api_error", "message": message}}
    assert "message_stop" not in [event["type"] for event in events]
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(client.messages.create(**ask("<broken>"), stream=True))


def test_an_unknown_model_is_not_found(model):
    with Server(model, "--threads", 1, "--served-model-name", "only") as server:
        assert '"any"' in refusal(server, ask(HI), status=404, kind="not_found_error")


def test_an_unknown_path_of_this_api_is_not_found_in_its_shape(server):
    response = server.fetch("/v1/messages/batches", {})
    assert (response.status, json.loads(response.text)["error"]["type"]) == (404, "not_found_error")


def test_the_key_comes_in_either_header(model):
    with Server(model, "--threads", 1, key="sesame") as server:
        for name in "api_key", "auth_token":
            with connect(server, **{name: "sesame"}) as client:
                assert client.messages.create(**ask("<greet>")).stop_reason == "end_turn"
        for wrong in "", "sesam", "sesamee", "Bearer sesame":
            message = refusal(
                server, ask(HI), MESSAGES, 401, "authentication_error", x_api_key=wrong
            )
            assert "X-Api-Key" in message
        for key, token in ("sesame", "unset"), ("unset", "sesame"):
            headers = {"x-api-key": key, "Authorization": f"Bearer {token}"}
            assert server.fetch(MESSAGES, ask(HI), **headers).status == 200
        assert server.fetch("/v1/models", x_api_key="sesame").status == 200
        assert "sesam" not in server.log()


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def test_mutated_requests_are_answered_or_refused(server):
    rng = random.Random(7)
    valid = [request for request, _, _ in TRANSLATIONS.values()]
    valid += [
        claude_code("1", HI),
        ask(HI, tools=TOOLS, tool_choice={"type": "tool", "name": "now"}),
    ]
    values = [
        None,
        True,
        -1,
        0.5,
        2**62,
        "",
        "\0",
        "é" * 300,
        [],
        [[]],
        [None],
        {},
        {"type": "text"},
    ]
    values += [owner[key] for request in valid for owner, key in places(request)][::3]
    statuses = []
    for _ in range(600):
        request = copy.deepcopy(rng.choice(valid))
        for _ in range(rng.randint(1, 2)):
            owner, key = rng.choice([*places(request)])
            if rng.random() < 0.3:
                del owner[key]
            else:
                owner[key] = copy.deepcopy(rng.choice(values))
        request["seed"] = 1
        if request.get("max_tokens") in (50, 32000, 2**62):
            request["max_tokens"] = 2
        response = server.fetch(rng.choice([MESSAGES, COUNT]), request)
        statuses.append(response.status)
        assert response.status in (200, 400), (request, response.text)
        if response.status == 400:
            assert strict_json(response.text)["error"]["type"] == "invalid_request_error"
        elif response.text.startswith("event:"):
            assemble(read_stream(response))
        else:
            assert strict_json(response.text).keys() & {"content", "input_tokens"}
    assert min(statuses.count(200), statuses.count(400)) > 100
