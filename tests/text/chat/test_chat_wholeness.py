"""All of a chat reaches the prompt or is refused by name."""

import json
import re

import pytest
from support.chats import ARGUMENT, TEMPLATES, parts, reference, say, template, tool

TOOLS = [
    tool("@forecast@", "@weather@", {"@town@": {"type": "string", "description": "@where@"}}),
    tool("@clock@", "@time@", {}),
]
ASK, AGAIN = say("user", "@ask@"), say("user", "@again@")
ANSWER = say("assistant", "@answer@")


def call(n, arguments=None):
    function = {"name": f"@call{n}@", "arguments": arguments or json.dumps({"town": f"@town{n}@"})}
    return {"id": f"call0000{n}", "type": "function", "function": function}


def calling(*calls, content=None, **fields):
    return say("assistant", content, tool_calls=list(calls), **fields)


def result(n, content=None):
    return say("tool", content or f"@result{n}@", tool_call_id=f"call0000{n}")


def loop(n, **fields):
    return [calling(call(n), **fields), result(n)]


SYSTEM = say("system", "@system@")
# What a client sends back of our own replies. Every template takes the first kind.
PLAIN_HISTORIES = [
    [ASK],
    [SYSTEM, ASK, ANSWER, AGAIN],
    [SYSTEM, say("developer", "@developer@"), ASK],
    [say("developer", parts("@one@", "@two@")), say("user", parts("@three@", "@four@"))],
    [ASK, say("assistant", parts("@one@", "@two@")), AGAIN],
    [ASK, say("assistant", ""), AGAIN],
    [ASK, say("assistant", None, reasoning_content="earlier", reasoning="earlier"), AGAIN],
    [ASK, say("assistant", "earlier</think>@answer@", refusal=None, tool_calls=[]), AGAIN],
    [say("user", "@ask@", name="@ann@"), ANSWER, say("user", "@again@", name="@bob@")],
]
# And every template that takes tools takes these.
TOOL_HISTORIES = [
    [ASK, *loop(1)],
    [SYSTEM, ASK, *loop(1), *loop(2)],
    [ASK, *loop(1, content="@first@"), *loop(2, content="@second@")],
    [
        SYSTEM,
        ASK,
        *loop(1, content="@first@"),
        *loop(2),
        ANSWER,
        AGAIN,
        *loop(3, content="@third@"),
    ],
    *([ASK, *loop(1, **{key: "@why@"})] for key in ("reasoning_content", "reasoning", "thinking")),
    [ASK, *loop(1, content="@first@", reasoning="@why@"), *loop(2, reasoning_content="@then@")],
    [ASK, *loop(1, content="@first@", reasoning="earlier"), ANSWER, AGAIN],
    [ASK, calling(call(1), call(2), call(3), reasoning="@why@"), result(3), result(1), result(2)],
    [ASK, calling(call(1, '{"town": "@cut@')), result(1)],
    [ASK, calling(call(1)), {"role": "tool", "tool_call_id": "call00001"}],
    [ASK, calling(call(1)), result(1, parts("@one@", "@two@"))],
    [ASK, calling(call(1)), result(1, {"content": "@one@", "more": ["@two@"]})],
]
CALLS_APART = [ASK, calling(call(1)), calling(call(2)), result(1), result(2)]
ROLES = ["system", "developer", "user", "assistant", "tool", "function", "ipython", "User", ""]
OTHER_CHATS = [
    *([say(role, "@odd@"), ASK] for role in ROLES),
    *([ASK, say(role, "@odd@")] for role in ROLES),
    *([ASK, ANSWER, say(role, "@odd@"), AGAIN] for role in ROLES),
    [say("system", "@system@ /system_override"), ASK],
    CALLS_APART,
    [ASK, calling(call(1)), AGAIN],
]


def texts(chat):
    return set(re.findall(r"@\w+@", json.dumps(chat)))


def is_whole(prompt, chat):
    """Whether transformers' prompt has all of the chat, and nothing in it needed translating."""
    return (
        prompt
        and texts(chat) <= texts(prompt)
        and not re.search(r"""type['"]: ['"]text""", prompt)  # parts, printed as they came
        and not re.search('"developer"|"earlier"', json.dumps(chat))
        and chat["messages"] != CALLS_APART
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_text_reaches_the_prompt_or_is_refused_by_name(name, render):
    source = template(name)
    histories = PLAIN_HISTORIES + TOOL_HISTORIES + OTHER_CHATS
    chats = [{"messages": m, "tools": t} for t in (None, TOOLS) for m in histories]
    takes_tools = "@clock@" in (reference(source, {"messages": [ASK], "tools": TOOLS}) or "")
    for chat, ours in zip(chats, render(source, *chats), strict=True):
        if is_whole(theirs := reference(source, chat), chat):
            assert ours == {"text": theirs}, chat
        if "text" in ours:
            assert texts(ours) == texts(chat), chat
            continue
        assert ours["status"] == ARGUMENT
        named = re.match(r"(tools|messages)\[(\d+)\]: ", ours["error"])
        assert named and int(named[2]) < len(chat[named[1]]), (ours, chat)
        if takes_tools or not chat["tools"]:
            assert chat["messages"] not in PLAIN_HISTORIES, (ours, chat)
        if takes_tools:
            assert chat["messages"] not in TOOL_HISTORIES, (ours, chat)


@pytest.mark.parametrize(
    ("name", "messages", "words"),
    [
        ("everything", [ASK, say("User", "x")], 'messages[1]: .* content of this "User" message'),
        ("everything", [ASK, ANSWER, say("function", "")], 'messages[2]: .* "function" message'),
        ("always_thinking", [ASK, *loop(1)], "messages[1]: .* leaves out the tool_calls"),
        ("alternating", [ASK, ANSWER] * 9 + [say("User", "x")] * 4, "messages[18]: .* alternate"),
        ("Qwen2.5-Instruct", [ASK, say("User", "x")], 'messages[1]: .* "User" message'),
        ("Phi-3.5-mini-instruct", [ASK, ANSWER, result(1)], 'messages[2]: .* "tool" message'),
        ("gemma-3-it", [ASK, ANSWER, result(1)], "messages[2]: .* must alternate"),
        ("gemma-3-it", [ASK, *loop(1)], "messages[1]: .* leaves out the tool_calls"),
    ],
)
def test_a_refusal_names_the_message(render, name, messages, words):
    [ours] = render(template(name), {"messages": messages})
    assert re.match(words.replace("[", r"\["), ours["error"])


@pytest.mark.parametrize(
    "name", ["roles_as_tokens", "gemma-3-it", "phi-4", "Phi-4-mini-instruct", "DeepSeek-R1"]
)
def test_a_template_without_tools_refuses_them_unless_none_is_chosen(render, name):
    chat = {"messages": [ASK], "tools": TOOLS}
    later = chat | {"messages": [ASK, *loop(1)]}
    refused, refused_later, *taken = render(
        template(name), chat, later, chat | {"tool_choice": "none"}, chat | {"tools": []}
    )
    assert refused_later == refused
    assert refused["error"].startswith("tools[0]: the model's chat template takes no tools")
    assert taken == [{"text": reference(template(name), {"messages": [ASK]})}] * 2


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_parameter_named_like_a_keyword_is_shown_if_tools_are(render, name):
    keywords = ["description", "type", "properties", "required", "nullable", "items", "return"]
    schemas = [{word: {"type": "string", "description": "@where@"}} for word in keywords]
    chats = [{"messages": [ASK], "tools": [tool("f", "@weather@", schema)]} for schema in schemas]
    for chat, ours in zip(chats, render(template(name), *chats), strict=True):
        theirs = reference(template(name), chat)
        if theirs and "@where@" in theirs:
            assert ours == {"text": theirs}
        elif theirs and "@weather@" in theirs:
            assert "@where@" in ours["text"]
        else:
            assert re.match(r"tools(\[0\])?: ", ours["error"])


def test_a_template_must_show_a_tools_description_and_parameters(render):
    source = "{{ messages }}{% for t in tools or [] %}{{ t.function.name }}X{% endfor %}"
    chat = {"messages": [ASK], "tools": TOOLS}
    assert render(source, chat)[0]["error"].startswith("tools[0]: ")
    [ours] = render(source.replace("X", "{{ t.function.description }}"), chat)
    assert texts(ours) == texts(chat)
    chat["tools"] = [tool("f", "", {"town": {"type": "string"}})]
    [ours] = render(source.replace("X", "{{ t.function.parameters.properties | list }}"), chat)
    assert ours["text"].endswith("f['town']")


def test_tools_that_a_variable_replaces_are_refused(render):
    chat = {"messages": [ASK], "tools": TOOLS, "chat_template_kwargs": {"tools": TOOLS[:1]}}
    assert render(template("everything"), chat)[0]["error"].startswith("tools[0]: ")


@pytest.mark.parametrize("name", ["channels", "gpt-oss"])
def test_each_result_stands_under_its_own_function(render, name):
    def without_ids(message):
        return json.loads(re.sub(r"call0000\d", "same", json.dumps(message)))

    both = calling(call(1), call(2), reasoning_content="@why@")
    histories = [
        [ASK, both, result(1), result(2)],
        [ASK, both, result(2), result(1)],
        [ASK, calling(call(1), reasoning="@why@"), calling(call(2)), result(1), result(2)],
        [ASK, *map(without_ids, (both, result(1), result(2)))],
    ]
    expected = reference(
        template(name),
        {"messages": [ASK, *loop(1, content="", thinking="@why@"), *loop(2, content="")]},
    )
    assert "analysis<|message|>@why@" in expected
    assert re.search(r"functions.@call2@ to=assistant\S*@result2@", expected)
    ours = render(template(name), *({"messages": messages} for messages in histories))
    assert ours == [{"text": expected}] * len(histories)


@pytest.mark.parametrize("name", ["everything", "Qwen3.5-0.8B", "Qwen3.8", "gemma-4-31B-it"])
def test_reasoning_is_taken_under_any_of_its_names(render, name):
    def chat(key):
        earlier = say("assistant", "@answer@", **{key: "@earlier@"})
        return {"messages": [ASK, earlier, AGAIN, *loop(1, **{key: "@why@"})]}

    expected = reference(template(name), chat("reasoning_content"))
    assert "@why@" in expected
    assert render(template(name), chat("reasoning"), chat("thinking")) == [{"text": expected}] * 2


def test_calls_that_a_template_skips_are_written_as_the_model_writes_them(render):
    turn = calling(call(1, '{"share":0.1}'), content="Wait.")
    [ours] = render(template("roles_as_tokens"), {"messages": [ASK, turn, result(1)]})
    written = '<tool_call>\n{"name": "@call1@", "arguments": {"share": 0.1}}\n</tool_call>'
    assert f"<|assistant|>Wait.\n{written}</s><|tool|>@result1@" in ours["text"]
