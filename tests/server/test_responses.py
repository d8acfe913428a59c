"""POST /v1/responses, on a scripted model."""

import copy
import json
import random
import uuid
from itertools import dropwhile

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from support.serving import CALL, Server, send, strict_json, write_scripted_model

PATH = "/v1/responses"
CONTEXT, BLOCK = 4096, 16

# The prompt holds all that the chat does, a cache block of padding, and then the last message.
TEMPLATE = """{# <think> #}{{ tools | tojson if tools }}{{ reasoning_effort }}
{{- messages | tojson }}{{ '.' * 16 }}
{{- messages[-1].content if messages[-1].content is string }}"""

PATCH = '*** é "\\\n😀'
SCRIPTS = {
    "<patch>": [
        '<tool_call>\n{"name": "edit__patch", "arguments": { "inp',
        'ut": "*** é \\',
        '"\\\\\\n\\ud83d',
        '\\ude00"}}\n</tool_call>',
    ],
    "<other key>": [CALL % ("edit__patch", '{"patch": "a\\nb"}')],
    "<two keys>": [CALL % ("edit__patch", '{"why": "x", "input": "c"}')],
    "<no text>": [CALL % ("edit__patch", '{"input": 1}')],
    "<search>": [CALL % ("tool_search", '{"query": "é\u2028"}')],
    "<found>": [CALL % ("crm__find", '{"id": 1}')],
    "<mixed>": [
        "<think>\nFirst",
        "\n</think>\n\nSo:\n",
        CALL % ("now", "{ }"),
        "\nand\n",
        CALL % ("made_up", "{}"),
    ],
    "<json>": ['{"n":', "42}"],
}

ADD = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}
NOW = {"type": "function", "name": "now"}
EDIT = {
    "type": "namespace",
    "name": "edit",
    "description": "",
    "tools": [{"type": "custom", "name": "patch"}],
}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
CRM = {
    "type": "namespace",
    "name": "crm",
    "description": "",
    "tools": [{"type": "function", "name": "find", "defer_loading": True}],
}
TOOLS = [NOW, {"type": "function", "name": "add", "parameters": ADD}, EDIT, SEARCH]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_scripted_model(tmp_path_factory.mktemp("model"), SCRIPTS)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with Server(folder, "--threads", 1, "--context", CONTEXT, "--block-size", BLOCK) as running:
        yield running


def stream(server, **fields):
    """The events, each of which is one of the SDK's."""
    response = server.fetch(PATH, fields | {"stream": True})
    assert response.status == 200, response.text
    *blocks, nothing = response.text.split("\n\n")
    assert not nothing
    events = []
    for block in (block for block in blocks if block != ":"):
        name, data = block.splitlines()
        events.append(strict_json(data.removeprefix("data: ")))
        assert name == f"event: {EVENT.validate_python(events[-1], strict=True).type}"
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
    return events


def text_of(item):
    if "content" in item:
        return "".join(part["text"] for part in item["content"])
    return item["input" if "input" in item else "arguments"]


INNER_EVENTS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


def check_item_events(item, added, inner, done):
    assert (added["type"], done["type"], done["item"]) == (
        "response.output_item.added",
        "response.output_item.done",
        item,
    )
    assert not text_of(added["item"])
    empty = {key: added["item"][key] for key in {"content", "arguments", "input"} & item.keys()}
    assert added["item"] == item | empty | {"status": "in_progress"}
    assert all(event["item_id"] == item["id"] for event in inner)
    if "content" in item:
        opened, *inner, closed = inner
        (part,) = item["content"]
        assert opened["type"] == "response.content_part.added"
        assert closed["type"] == "response.content_part.done"
        assert (opened["part"], closed["part"]) == (part | {"text": ""}, part)
    if item["type"] == "tool_search_call":
        assert not inner
        return
    *deltas, whole = inner
    name = f"response.{INNER_EVENTS[item['type']]}"
    assert [event["type"] for event in inner] == [f"{name}.delta"] * len(deltas) + [f"{name}.done"]
    assert "".join(event["delta"] for event in deltas) == text_of(item)
    assert text_of(item) == whole.get("text", whole.get("input", whole.get("arguments")))


def without_ids(response):
    output = [item | {"id": 0, "call_id": 0} for item in response["output"]]
    return response | {"id": 0, "created_at": 0, "output": output}


def create(server, **fields):
    """The whole response, once a stream has been seen to build the same."""
    fields |= {"cache_prompt": False}
    whole = server.post(PATH, **fields)
    Response.model_validate(whole, strict=True)
    created, in_progress, *events, last = stream(server, **fields)
    events = [*dropwhile(lambda event: event["type"] == "response.in_progress", events)]
    response = last["response"]
    assert without_ids(response) == without_ids(whole)
    assert last["type"] == f"response.{whole['status']}"
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    begun = {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    assert created["response"] == in_progress["response"] == response | begun

    indices = [event["output_index"] for event in events]
    assert indices == sorted(indices)
    assert set(indices) == set(range(len(response["output"])))
    for index, item in enumerate(response["output"]):
        added, *inner, done = [event for event in events if event["output_index"] == index]
        check_item_events(item, added, inner, done)
    ids = [item[key] for item in response["output"] for key in ("id", "call_id") if key in item]
    assert len(set(ids)) == len(ids)
    return whole


def summary(response):
    return [(item["type"], item.get("name"), text_of(item)) for item in response["output"]]


def refusal(server, **fields):
    response = server.fetch(PATH, fields)
    assert response.status == 400, response.text
    return strict_json(response.text)["error"]


# ---- Replies ------------------------------------------------------------------------------------

REPLIES = {
    "<greet>": [("message", None, "Hello, world!\u2028")],
    "<emoji>": [("message", None, "😁 and \ufffd so")],
    "nothing": [("message", None, "")],
    "<reason>": [("reasoning", None, "Let me see."), ("message", None, "Forty-two")],
    "<calls>": [
        ("message", None, "One moment."),
        ("function_call", "now", "{}"),
        ("function_call", "add", '{"a": 1, "b": "é"}'),
    ],
    "<patch>": [("custom_tool_call", "patch", PATCH)],
    "<other key>": [("custom_tool_call", "patch", "a\nb")],
    "<two keys>": [("custom_tool_call", "patch", "c")],
    "<no text>": [("custom_tool_call", "patch", '{"input": 1}')],
    "<search>": [("tool_search_call", None, {"query": "é\u2028"})],
}


@pytest.mark.parametrize("cue", REPLIES)
def test_a_reply_becomes_items(server, cue):
    response = create(server, input=cue, tools=TOOLS)
    assert summary(response) == REPLIES[cue]
    assert {response["status"], *(item["status"] for item in response["output"])} == {"completed"}
    for item in response["output"]:
        assert item.get("namespace") == ("edit" if item.get("name") == "patch" else None)


def test_the_response_repeats_the_request(server):
    echoed = {
        "instructions": "Be\u2028brief.",
        "tools": [*TOOLS, {"type": "web_search"}],
        "tool_choice": "none",
        "parallel_tool_calls": False,
        "temperature": 0.7,
        "top_p": 0.9,
        "max_output_tokens": 10**12,
        "metadata": {"a": "b"},
        "reasoning": {"effort": "high", "summary": "auto"},
        "text": {"format": {"type": "text"}, "verbosity": "medium"},
    }
    hints = {
        "include": ["reasoning.encrypted_content"],
        "store": True,
        "background": False,
        "previous_response_id": None,
        "top_logprobs": 0,
        "truncation": "auto",
        "prompt_cache_key": "k",
        "client_metadata": {"a": "b"},
    }
    response = create(server, input="<greet>", **echoed, **hints)
    assert {name: response[name] for name in echoed} == echoed
    assert (response["store"], summary(response)) == (False, REPLIES["<greet>"])


def test_usage_counts_reasoning_and_the_cache(server):
    fields = {"input": "<reason>", "cache_salt": "usage"}
    count = server.post("/tokenize", messages=[{"role": "user", "content": "<reason>"}])["count"]
    for cached in 0, (count - 1) // BLOCK * BLOCK:
        assert server.post(PATH, **fields)["usage"] == {
            "input_tokens": count,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": 7,
            "output_tokens_details": {"reasoning_tokens": 3},
            "total_tokens": count + 7,
        }


@pytest.mark.parametrize("cue", ["<reason>", "<calls>", "<patch>"])
def test_a_reply_that_is_cut_anywhere_is_incomplete(server, cue):
    count = create(server, input=cue, tools=TOOLS)["usage"]["output_tokens"]
    for limit in range(1, count):
        response = create(server, input=cue, tools=TOOLS, max_output_tokens=limit)
        assert response["status"] == "incomplete"
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        statuses = [item["status"] for item in response["output"]]
        assert statuses == (["completed"] * len(statuses) + ["incomplete"])[1:]
        for item in response["output"]:
            assert PATCH.startswith(item.get("input", ""))
    assert [row[:2] for row in summary(response)] == [row[:2] for row in REPLIES[cue]]


def test_a_failure_ends_a_stream_with_its_item_not_done(server):
    *events, last = stream(server, input="<broken>")
    response = last["response"]
    assert (last["type"], response["status"]) == ("response.failed", "failed")
    assert "not finite" in response["error"]["message"]
    assert [item["status"] for item in response["output"]] == ["incomplete"]
    assert not [event for event in events if event["type"].endswith(".done")]
    assert server.fetch(PATH, {"input": "<broken>"}).status >= 500


def test_a_stream_that_waits_repeats_an_event(tmp_path):
    with Server(write_scripted_model(tmp_path), "--threads", 1, "--max-num-seqs", 1) as server:
        endless = send(server.connect(), PATH, {"input": "<forever>"})
        server.wait_for(num_requests_running=1)
        with server.client.responses.stream(model="m", input="<greet>") as events:
            waiting = [next(events).type for _ in range(3)]
            endless.close()
            assert waiting[1:] == ["response.in_progress"] * 2
            assert events.get_final_response().output_text == "Hello, world!\u2028"


def test_without_parallel_calls_a_reply_ends_at_its_second(server):
    response = create(server, input="<calls>", tools=TOOLS, parallel_tool_calls=False)
    assert summary(response) == REPLIES["<calls>"][:2]


def test_an_extension_is_obeyed(server):
    assert summary(create(server, input="<stop>", stop="END NOW")) == [("message", None, "Go on. ")]


def test_the_format_binds_the_answer(server):
    schema = {"type": "json_schema", "name": "n", "strict": True, "schema": {"const": [7]}}
    text = {"format": schema}
    response = create(server, input="<greet>", text=text, seed=1)
    assert (json.loads(text_of(response["output"][-1])), response["text"]) == ([7], text)
    text = {"format": {"type": "json_object"}}
    response = create(server, input="<greet>", text=text, seed=1, max_output_tokens=1)
    assert "Hello" not in str(response["output"])


EMPTY = {"type": "object", "properties": {}, "additionalProperties": False}
CODE = {"type": "grammar", "syntax": "regex", "definition": "ab|ba"}
CHOOSABLE = [NOW | {"name": name, "parameters": EMPTY} for name in ("f", "g")]


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ({"type": "function", "name": "g"}, "g"),
        ({"type": "custom", "name": "code"}, "code"),
        ({"type": "allowed_tools", "mode": "required", "tools": [NOW | {"name": "f"}]}, "f"),
    ],
)
def test_the_tool_choice_binds_the_call(server, choice, name):
    tools = [*CHOOSABLE, {"type": "custom", "name": "code", "format": CODE}]
    fields = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False, "seed": 1}
    call = create(server, input="<greet>", max_output_tokens=400, **fields)["output"][-1]
    assert (call["name"], call["status"]) == (name, "completed")
    assert call["input"] in ("ab", "ba") if name == "code" else json.loads(call["arguments"]) == {}


def test_the_sdk_streams_and_parses(server):
    class Answer(pydantic.BaseModel):
        n: int

    responses = server.client.responses
    assert responses.parse(model="m", input="<json>", text_format=Answer).output_parsed.n == 42
    with responses.stream(model="m", input="<json>", text_format=Answer) as events:
        assert events.get_final_response().output_parsed.n == 42


# ---- Prompts ------------------------------------------------------------------------------------


def assert_same_prompt(server, request, **chat):
    """The prompts are of one length, and the second finds all but its last block in the cache."""
    salt = uuid.uuid4().hex
    tokens = server.post("/tokenize", **chat)["tokens"]
    server.post("/v1/completions", prompt=tokens, max_tokens=1, cache_salt=salt)
    usage = server.post(PATH, max_output_tokens=1, cache_salt=salt, **request)["usage"]
    assert usage["input_tokens"] == len(tokens)
    assert usage["input_tokens_details"]["cached_tokens"] == (len(tokens) - 1) // BLOCK * BLOCK


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def thought(*texts):
    return {"type": "reasoning", "summary": [], "content": parts("reasoning_text", *texts)}


def function(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def chat_call(call_id, name, arguments):
    return {"id": call_id} | function(name, arguments=arguments)


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def one_string(**more):
    properties = {"input": {"type": "string", **more}}
    closed = {"required": ["input"], "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}
CONVERSATION = {
    "instructions": "Be brief.",
    "reasoning": {"effort": "low"},
    "tools": [
        {"strict": False, "parameters": ADD, "description": "é", "name": "add", "type": "function"},
        NOW | {"description": None, "parameters": None, "strict": None},
        {"type": "web_search_preview"},
        NOW | {"name": "for_programs", "allowed_callers": ["programmatic"]},
        EDIT | {"description": "Edits.", "tools": [*EDIT["tools"], NOW]},
        {"type": "custom", "name": "a", "description": "Says a.", "format": LARK},
        SEARCH,
        CRM,
    ],
    "input": [
        {"type": "additional_tools", "role": "developer", "tools": [NOW | {"name": "later"}]},
        {"type": "message", "role": "developer", "content": parts("input_text", "One", "Two")},
        say("user", "Hi\0"),
        thought("Hm", "yes"),
        say("assistant", parts("output_text", "Well,"), id="msg_1", status="completed"),
        {"type": "function_call", "call_id": "1", "name": "add", "arguments": '{"a": 1}'},
        say("assistant", " and"),
        {"type": "custom_tool_call", "call_id": "2", "namespace": "edit", "name": "patch"}
        | {"input": PATCH},
        {"type": "function_call_output", "call_id": "1", "output": "2"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": parts("input_text", "Done")},
        {"type": "reasoning", "summary": parts("summary_text", "Look")},
        {"type": "tool_search_call", "call_id": "3", "execution": "client", "arguments": {"q": 1}},
        {"type": "tool_search_output", "call_id": "3", "execution": "client", "tools": [CRM]},
        say("assistant", [*parts("output_text", "A"), {"type": "refusal", "refusal": "B"}]),
        say("assistant", "C"),
        say("user", parts("input_text", "Go on")),
        {"type": "reasoning", "summary": [], "encrypted_content": "x"},
        say("system", "Late"),
    ],
}


def test_a_conversation_gives_the_prompt_of_its_chat(server):
    tools = [
        function("add", description="é", parameters=ADD, strict=False),
        function("now"),
        function(
            "edit__patch",
            description="About all tools with this prefix:\nEdits.",
            parameters=one_string(),
        ),
        function("edit__now"),
        function(
            "a",
            description='Says a.\n\nThe input must follow this Lark grammar:\nstart: "a"',
            parameters=one_string(),
        ),
        function("tool_search", parameters={"type": "object"}),
        function("later"),
        function("crm__find"),
    ]
    calls = [
        chat_call("1", "add", '{"a": 1}'),
        chat_call("2", "edit__patch", json.dumps({"input": PATCH})),
    ]
    search = [chat_call("3", "tool_search", '{"q": 1}')]
    messages = [
        say("system", "Be brief."),
        say("developer", parts("text", "One", "Two")),
        say("user", "Hi\0"),
        say("assistant", "Well, and", reasoning_content="Hm\nyes", tool_calls=calls),
        result("1", "2"),
        result("2", parts("text", "Done")),
        say("assistant", None, reasoning_content="Look", tool_calls=search),
        result("3", '["crm__find"]'),
        say("assistant", parts("text", "A", "B", "C")),
        say("user", parts("text", "Go on")),
        say("system", "Late"),
    ]
    assert_same_prompt(server, CONVERSATION, messages=messages, tools=tools, reasoning_effort="low")


def test_output_that_is_sent_back_is_the_message_of_chat_completions(server):
    asked, tools = [say("user", "<mixed>")], [function("now"), function("made_up")]
    request = {"tools": [NOW, NOW | {"name": "made_up"}]}
    output = create(server, input=asked, **request)["output"]
    kinds = ["reasoning", "message", "function_call", "message", "function_call"]
    assert [item["type"] for item in output] == kinds

    reply = server.post("/v1/chat/completions", messages=asked, tools=tools)["choices"][0][
        "message"
    ]
    ids = [item["call_id"] for item in output if "call_id" in item]
    calls = [call | {"id": own} for call, own in zip(reply["tool_calls"], ids, strict=True)]
    turn = say(
        "assistant", reply["content"], reasoning_content=reply["reasoning"], tool_calls=calls
    )
    outputs = [{"type": "function_call_output", "call_id": own, "output": "1"} for own in ids]
    messages = [*asked, turn, *(result(own, "1") for own in ids)]
    request["input"] = [*asked, *output, *outputs]
    assert_same_prompt(server, request, messages=messages, tools=tools)


def test_reasoning_can_be_kept_to_the_current_turn(server):
    items = [say("user", "a"), thought("b"), say("assistant", "c")] * 2
    messages = [say("user", "a"), say("assistant", "c")] * 2
    messages[-1] = messages[-1] | {"reasoning_content": "b"}
    request = {"input": items, "reasoning": {"context": "current_turn"}}
    assert_same_prompt(server, request, messages=messages)


def test_a_deferred_tool_is_hidden_only_while_the_client_can_find_it(server):
    messages = [say("user", "<found>")]
    search = function("tool_search", parameters={"type": "object"})
    for tools, shown in ([CRM, SEARCH], search), ([CRM, {"type": "tool_search"}], None):
        request = {"input": "<found>", "tools": tools}
        assert_same_prompt(
            server, request, messages=messages, tools=[shown or function("crm__find")]
        )
    (call,) = create(server, **request)["output"]
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "crm", "find")


# ---- Refusals -----------------------------------------------------------------------------------


def one_item(**item):
    return {"input": [say("user", "a"), item]}


REFUSED = [
    ({"input": None}, "input"),
    ({"input": []}, "input"),
    ({"input": 1}, "input"),
    ({"input": ["a"]}, "input[0]"),
    ({"instructions": ["a"]}, "instructions"),
    (one_item(content="a"), "input[1].role"),
    (one_item(role="tool", content="a"), "input[1].role"),
    (one_item(role="user"), "input[1].content"),
    (one_item(role="assistant", content=1), "input[1].content"),
    (one_item(role="user", content=[{"type": "input_text"}]), "input[1].content[0].text"),
    (one_item(role="user", content=[{"type": "input_image"}]), "input[1].content[0].type"),
    (one_item(role="user", content=[{"type": "input_audio"}]), "input[1].content[0].type"),
    (
        one_item(type="function_call_output", call_id="1", output=[{"type": "input_file"}]),
        "input[1].output[0].type",
    ),
    (one_item(type="function_call_output", output="a"), "input[1].call_id"),
    (one_item(type="function_call", name="f", arguments="{}"), "input[1].call_id"),
    (one_item(type="function_call", call_id="1", name="f", arguments={}), "input[1].arguments"),
    (one_item(type="custom_tool_call", call_id="1", name="f"), "input[1].input"),
    (one_item(type="tool_search_output", call_id="1", tools=[{}]), "input[1].tools[0].type"),
    (one_item(type="web_search_call"), "input[1].type"),
    (one_item(type="item_reference", id="msg_1"), "input[1]"),
    (one_item(id="msg_1"), "input[1]"),
    ({"tools": {}}, "tools"),
    ({"tools": [function("f")]}, "tools[0].name"),
    ({"tools": [NOW | {"name": "f" * 257}]}, "tools[0].name"),
    ({"tools": [NOW | {"parameters": []}]}, "tools[0].parameters"),
    ({"tools": [{"type": "local_shell"}]}, "tools[0].type"),
    ({"tools": [EDIT | {"tools": [EDIT]}]}, "tools[0].tools[0].type"),
    ({"tools": [NOW | {"name": "edit__patch"}, EDIT]}, "tools[1].tools[0]"),
    (
        {"tools": [{"type": "custom", "name": "f", "format": LARK | {"syntax": "gbnf"}}]},
        "tools[0].format.syntax",
    ),
    ({"tools": [NOW], "tool_choice": {"type": "function", "name": "f"}}, "tool_choice"),
    ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
    ({"tools": [NOW], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ({"text": {"format": {"type": "json_schema", "schema": 1}}}, "text.format.schema"),
    ({"text": {"verbosity": "some"}}, "text.verbosity"),
    ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
    ({"metadata": 1}, "metadata"),
    ({"text": {"format": {"type": "yaml"}}}, "text.format.type"),
    ({"reasoning": "low"}, "reasoning"),
    ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
    ({"include_reasoning": False}, "include_reasoning"),
    ({"max_output_tokens": 0}, "max_output_tokens"),
    ({"temperature": 3}, "temperature"),
    ({"truncation": "left"}, "truncation"),
    ({"n": 2}, "n"),
    ({"previous_response_id": "resp_1"}, "previous_response_id"),
    ({"conversation": {"id": "c"}}, "conversation"),
    ({"background": True}, "background"),
    ({"prompt": {"id": "p"}}, "prompt"),
    ({"context_management": [{"type": "compaction"}]}, "context_management"),
    ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
    ({"top_logprobs": 1}, "top_logprobs"),
    ({"previous_input_messages": [say("user", "a")]}, "previous_input_messages"),
    ({"output_config": {"effort": "low"}}, "output_config"),
    ({"include": ["message.output_text.logprobs"]}, "include"),
    ({"messages": [say("user", "a")]}, "messages"),
    ({"max_tokens": 1}, "max_tokens"),
    ({"response_format": {"type": "json_object"}}, "response_format"),
]


def test_a_refusal_names_the_field(server):
    for fields, path in REFUSED:
        error = refusal(server, **{"input": "a", "stream": True} | fields)
        assert (error["type"], error["param"]) == ("invalid_request_error", path), error
        assert error["message"].startswith(f"{path} ")


def test_no_member_of_reasoning_is_ignored(server):
    error = refusal(server, input="a", reasoning={"effort": "low", "depth": 3})
    assert error["message"] == "reasoning.depth is not supported"


@pytest.mark.parametrize("truncation", ["disabled", "auto"])
def test_an_overflow_is_refused_before_the_stream(server, truncation):
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.responses.create(
            model="m", input="a" * CONTEXT, stream=True, truncation=truncation
        )
    error = caught.value
    assert (error.code, error.param) == ("context_length_exceeded", "input")
    assert f"maximum context length is {CONTEXT} tokens" in error.message
    assert ("truncation" in error.message) == (truncation == "auto")


def places(value):
    """Every (container, key) within a JSON value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def test_no_mutation_of_a_request_is_a_server_error(server):
    rng = random.Random(14)
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [NOW, SEARCH]}
    text = {"format": {"type": "json_schema", "name": "n", "schema": {"type": "object"}}}
    requests = [CONVERSATION, CONVERSATION | {"tool_choice": choice, "text": text}]
    donors = [holder[key] for holder, key in places(requests)]
    oddities = [None, True, -1, 0.5, "", "\0", [], {}, [None], [[]]]
    statuses = []
    for _ in range(300):
        request = copy.deepcopy(rng.choice(requests))
        for _ in range(rng.randint(1, 3)):
            holder, key = rng.choice([*places(request)])
            if rng.random() < 0.3:
                del holder[key]
            else:
                holder[key] = copy.deepcopy(rng.choice(rng.choice([donors, oddities])))
        response = server.fetch(PATH, request | {"max_output_tokens": 1})
        assert response.status in (200, 400), (request, response.text)
        answer = strict_json(response.text)
        assert answer["error"]["message"] if response.status == 400 else answer["status"]
        statuses.append(response.status)
    assert min(statuses.count(200), statuses.count(400)) > 30
