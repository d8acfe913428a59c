"""The API through OpenAI's own client, on a model whose replies are scripted."""

import json

import jsonschema
import openai
import pytest
from support import refusal
from support.serving import SCRIPTS, Server, strict_json, write_scripted_model

BOS = 256
CHAT, PLAIN = "/v1/chat/completions", "/v1/completions"
HELLO = "Hello, world!\u2028"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_scripted_model(tmp_path_factory.mktemp("scripted"))
    with Server(
        folder, "--served-model-name", "parrot", "--max-model-len", 2000, "--threads", 1
    ) as server:
        yield server


def said(text):
    return [{"role": "user", "content": text}]


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    reasoning = getattr(message, "reasoning_content", None)
    assert getattr(message, "reasoning", None) == reasoning
    return message.content or "", reasoning, calls, choice.finish_reason


def chat(server, text, **fields):
    """Content, reasoning, calls and the reason for ending, which streaming must not change."""
    fields = {"model": "parrot", "messages": said(text), "seed": 1} | fields
    whole = server.client.chat.completions.create(**fields)
    content, reasoning, calls, ids = "", "", [], set()
    for chunk in server.client.chat.completions.create(stream=True, **fields):
        (choice,) = chunk.choices
        content += choice.delta.content or ""
        piece = getattr(choice.delta, "reasoning_content", "")
        assert getattr(choice.delta, "reasoning", "") == piece
        reasoning += piece
        for call in choice.delta.tool_calls or []:
            if call.id:
                assert call.index == len(calls) == len(ids) and call.type == "function"
                calls.append((call.function.name, ""))
                ids.add(call.id)
            name, arguments = calls[call.index]
            calls[call.index] = (name, arguments + call.function.arguments)
    assert len(ids) == len(calls)
    assert (content, reasoning or None, calls, choice.finish_reason) == summary(whole.choices[0])
    return summary(whole.choices[0])


def complete(server, prompt, **fields):
    fields["seed"] = 1
    whole = server.client.completions.create(model="parrot", prompt=prompt, **fields).choices[0]
    chunks = list(
        server.client.completions.create(model="parrot", prompt=prompt, stream=True, **fields)
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.text
    assert chunks[-1].choices[0].finish_reason == whole.finish_reason
    return whole.text, whole.finish_reason


def tool(name, strict=None, **properties):
    parameters = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    return {
        "type": "function",
        "function": {
            "name": name,
            "description": "Does it.",
            "parameters": parameters,
            "strict": strict,
        },
    }


TOOLS = [
    tool("now"),
    tool("add", a={"type": "integer", "maximum": 9, "minimum": 0}, b={"enum": ["é", "x"]}),
]


def test_the_served_name_reaches_the_model(server):
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len) == ("parrot", 2000)
    answer = server.client.chat.completions.create(model="parrot", messages=said("<greet>"))
    assert (answer.model, answer.object, answer.choices[0].message.content) == (
        "parrot",
        "chat.completion",
        HELLO,
    )
    assert (
        answer.usage.prompt_tokens,
        answer.usage.completion_tokens,
        answer.usage.total_tokens,
    ) == (8, 4, 12)


@pytest.mark.parametrize("path", [CHAT, PLAIN, "/tokenize", "/detokenize"])
def test_another_name_is_not_found(server, path):
    body = {"messages": said("x"), "prompt": "x", "tokens": [1]}
    assert server.fetch(path, body | {"model": "parrot"}).status == 200
    response = server.fetch(path, body | {"model": "parrot-large", "stream": True})
    error = strict_json(response.text)["error"]
    assert (response.status, error["code"], error["param"]) == (404, "model_not_found", "model")
    assert "parrot-large" in error["message"]


def test_the_order_of_a_stream(server):
    *chunks, usage = server.post(
        CHAT, messages=said("<greet>"), stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert choices[0]["delta"] == {"role": "assistant", "content": ""}
    assert all(chunk["usage"] is None and chunk["id"] == usage["id"] for chunk in chunks)
    assert usage["choices"] == [] and usage["usage"]["completion_tokens"] == 4


def test_characters_that_span_tokens_or_are_broken(server):
    assert complete(server, "<emoji>") == ("😁 and \ufffd so", "stop")
    assert complete(server, "<emoji>", max_tokens=2) == ("\ufffd", "length")
    assert chat(server, "<emoji>") == ("😁 and \ufffd so", None, [], "stop")


def test_either_end_token_ends_a_reply_and_stays_out_of_it(server):
    assert chat(server, "<second end>") == ("Bye", None, [], "stop")


def test_stop_strings(server):
    assert chat(server, "<stop>", stop="END NOW") == ("Go on. ", None, [], "stop")
    assert complete(server, "<almost>", stop=["x", "END NOW"]) == ("Go on. END NO", "stop")


def test_a_chats_stop_strings_end_only_the_answer(server):
    assert chat(server, "<reason>", stop=["me", "-"]) == ("Forty", "Let me see.", [], "stop")
    *_, calls, reason = chat(server, "<calls>", tools=TOOLS, stop=["name", "é", "tool_call"])
    assert (calls, reason) == ([("now", "{}"), ("add", '{"a": 1, "b": "é"}')], "tool_calls")


def test_stop_strings_do_not_cut_a_constrained_value(server):
    fields = {"stop": ".", "extra_body": {"response_format": json_format({"const": "a.b"})}}
    assert json.loads(chat(server, "<reason>", **fields)[0]) == "a.b"
    assert json.loads(complete(server, "x", max_tokens=99, **fields)[0]) == "a.b"


@pytest.mark.parametrize(("min_tokens", "max_tokens"), [(0, 999), (3, 999), (3, 4)])
def test_a_stopped_choice_is_counted_up_to_its_stop(server, min_tokens, max_tokens):
    """However far the engine has run ahead."""
    fields = {"stop": "gain", "min_tokens": min_tokens, "max_tokens": max_tokens, "n": 2}
    fields |= {"return_token_ids": True, "stream_options": {"include_usage": True}}
    text, count = "again " * min_tokens + "a", min_tokens + 1
    assert server.post(PLAIN, prompt="<forever>", **fields)["choices"][1]["text"] == text

    fields |= {"messages": said("<forever>"), "logprobs": True}
    whole = server.post(CHAT, **fields)
    *chunks, last = server.post(CHAT, stream=True, **fields)
    assert whole["usage"]["completion_tokens"] == last["usage"]["completion_tokens"] == 2 * count
    for choice in whole["choices"]:
        assert (choice["message"]["content"], choice["finish_reason"]) == (text, "stop")
        assert len(choice["logprobs"]["content"]) == len(choice["token_ids"]) == count
        pieces = [c for chunk in chunks for c in chunk["choices"] if c["index"] == choice["index"]]
        assert "".join(piece["delta"].get("content", "") for piece in pieces) == text
        assert sum(len(piece["token_ids"]) for piece in pieces) == count
        assert pieces[-1]["finish_reason"] == "stop"


def test_a_special_token_is_a_stop_string_like_any_other(server):
    bias = {"logit_bias": {BOS: 100}, "max_tokens": 5}
    assert complete(server, "x", **bias) == ("", "length")
    assert complete(server, "x", stop="<s>", **bias) == ("", "stop")
    assert chat(server, "x", stop="<s>", **bias) == ("", None, [], "stop")


def test_lengths(server):
    assert chat(server, "<greet>", max_tokens=9, max_completion_tokens=1)[::3] == (
        "Hello",
        "length",
    )
    assert complete(server, "<forever>") == ("again " * 16, "length")
    assert complete(server, "<forever>", max_tokens=10**12) == ("again " * 1998, "length")
    assert (
        server.post(PLAIN, prompt="x", min_tokens=5, temperature=0)["usage"]["completion_tokens"]
        == 6
    )
    assert server.post(PLAIN, prompt="x", ignore_eos=True)["usage"]["completion_tokens"] == 16


@pytest.mark.parametrize(
    ("penalty", "logit", "repeats"),
    [("presence_penalty", 1, 1), ("presence_penalty", 3, 16), ("frequency_penalty", 5, 3)],
)
def test_penalties(server, penalty, logit, repeats):
    """The script gives its token a logit of 40 and the others 0, and the bias brings that down."""
    _, again = server.post("/tokenize", prompt="again ")["tokens"]
    text, _ = complete(
        server, "<forever>", temperature=0, logit_bias={again: logit - 40}, **{penalty: 2}
    )
    assert text.count("again") == repeats


def test_several_prompts_and_choices(server):
    answer = server.client.completions.create(
        model="", prompt=["<greet>", "<second end>"], n=2, echo=True
    )
    texts = ["<greet>" + HELLO] * 2 + ["<second end>Bye"] * 2
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(texts))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (4, 12)
    assert complete(server, [104, 105], echo=True, max_tokens=0) == ("hi", "length")


def test_echoed_offsets_leave_out_the_token_that_the_tokenizer_added(server):
    (choice,) = server.post(PLAIN, prompt="é<greet>", echo=True, logprobs=1, max_tokens=2)[
        "choices"
    ]
    logprobs = choice["logprobs"]
    assert logprobs["tokens"] == [
        "<s>",
        r"bytes:\xc3",
        r"bytes:\xa9",
        "<greet>",
        "Hello",
        ", world",
    ]
    assert logprobs["text_offset"] == [0, 0, 1, 1, 8, 13]
    assert logprobs["token_logprobs"][0] is None and logprobs["top_logprobs"][0] is None
    assert logprobs["top_logprobs"][3].keys() == {"<end>", "<greet>"}


def test_logprobs_ignore_bias_and_filters(server):
    answer = server.post(
        CHAT,
        messages=said("<greet>"),
        max_tokens=1,
        logprobs=True,
        top_logprobs=5,
        top_k=1,
        logit_bias={"65": 100},
    )
    (entry,) = answer["choices"][0]["logprobs"]["content"]
    assert (entry["token"], entry["bytes"], entry["logprob"]) == (
        "A",
        [65],
        pytest.approx(-40, abs=0.01),
    )
    assert len(entry["top_logprobs"]) == 5 and entry["top_logprobs"][0]["token"] == "Hello"


def test_a_chat_has_one_bos_and_so_has_a_plain_prompt(server):
    for fields in [{"messages": said("a")}, {"prompt": "a"}]:
        assert server.post("/tokenize", **fields)["tokens"].count(BOS) == 1
    assert server.post("/tokenize", prompt="a\0", add_special_tokens=False) == {
        "count": 2,
        "max_model_len": 2000,
        "tokens": [97, 0],
    }


def rendered(server, **fields):
    return server.post("/detokenize", tokens=server.post("/tokenize", **fields)["tokens"])["prompt"]


def test_what_the_template_is_given(server):
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "f", "arguments": '{"city": "Oslo"}'},
    }
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "be brief"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "cold"},
    ]
    prompt = rendered(server, messages=messages, chat_template_kwargs={"mood": "calm"})
    assert prompt == "<s>calm[system]be brief[assistant]f{'city': 'Oslo'}[tool]cold"
    prompt = rendered(
        server, messages=said("a"), reasoning_effort="high", chat_template_kwargs={"thorough": True}
    )
    assert prompt == "<s>high[user]a"
    call["function"]["arguments"] = '{"city": "Os'
    assert '[assistant]f{"city": "Os[tool]' in rendered(server, messages=messages)


def test_reasoning(server):
    content, reasoning, *_ = chat(server, "<reason>")
    assert (content, reasoning.strip()) == ("Forty-two", "Let me see.")
    hidden = chat(server, "<reason>", extra_body={"include_reasoning": False})
    assert hidden == ("Forty-two", None, [], "stop")


def test_tool_calls(server):
    content, _, calls, reason = chat(server, "<calls>", tools=TOOLS)
    assert (content.strip(), reason) == ("One moment.", "tool_calls")
    assert calls == [("now", "{}"), ("add", '{"a": 1, "b": "é"}')]
    assert chat(server, "<calls>", tools=TOOLS, parallel_tool_calls=False)[2:] == (
        calls[:1],
        "tool_calls",
    )
    assert chat(server, "<calls>", tools=TOOLS, tool_choice="none")[2:] == ([], "stop")


@pytest.mark.parametrize("seed", range(4))
def test_forced_tools(server, seed):
    """The model would greet, and knows nothing else, so the mask alone makes the call."""
    named = {"type": "function", "function": {"name": "add"}}
    no_thinking = {
        ord("h"): -100,  # where <think> and <tool_call> part
        str(server.post("/tokenize", prompt="<think>")["tokens"][1]): -100,
    }
    content, _, [(name, arguments)], reason = chat(
        server, "<greet>", tools=TOOLS, tool_choice=named, seed=seed, logit_bias=no_thinking
    )
    assert (content, name, reason) == ("", "add", "tool_calls")
    jsonschema.validate(json.loads(arguments), TOOLS[1]["function"]["parameters"])
    *_, calls, reason = chat(
        server, "<greet>", tools=TOOLS, tool_choice="required", seed=seed, logit_bias=no_thinking
    )
    assert calls and reason == "tool_calls"


def test_a_template_file_is_read_as_tokenize_reads_it(tmp_path):
    folder, template = write_scripted_model(tmp_path), tmp_path / "other.jinja"
    template.write_bytes(b"\xef\xbb\xbfQ:\r\n{{ messages[0].content }}")
    with Server(folder, "--template", template, "--threads", 1) as server:
        assert bytes(server.post("/tokenize", messages=said("Hi"))["tokens"]) == b"Q:\nHi"
    template.write_text("{{ messages[0].content }}", encoding="utf-16-le")
    assert "zero byte" in refusal("serve", folder, "--template", template, "--port", 0)


WITHOUT_TOOLS = ("deepseek", "phi", "smollm2", "gemma-2", "gemma-3")


def test_what_is_forced_is_read_back_under_every_published_template(shared_data, tmp_path):
    folder = write_scripted_model(tmp_path)
    endings = "".join(["</think>", *SCRIPTS["<other thoughts end>"]])
    templates = sorted((shared_data / "templates").glob("*.jinja"))
    assert templates
    for template in templates:
        with Server(folder, "--chat-template", template, "--threads", 1) as server:
            brief = dict.fromkeys(server.post("/tokenize", prompt=endings)["tokens"], 100)
            for seed in range(2):
                fields = {"seed": seed, "logit_bias": brief, "max_tokens": 500}
                content, *_ = chat(
                    server, "Hi", response_format=json_format({"const": [1]}), **fields
                )
                assert json.loads(content) == [1], template.name
                fields |= {"tools": TOOLS[1:], "tool_choice": "required"}
                if template.name.lower().startswith(WITHOUT_TOOLS):
                    with pytest.raises(openai.BadRequestError, match=r"tools\[0\]"):
                        chat(server, "Hi", **fields)
                    continue
                *_, calls, reason = chat(server, "Hi", **fields)
                assert calls and reason == "tool_calls", template.name
                for _, arguments in calls:
                    jsonschema.validate(json.loads(arguments), TOOLS[1]["function"]["parameters"])


def test_a_strict_tool_is_enforced_even_when_the_model_chooses(server):
    tools = [
        tool("now", strict=True),
        tool("add", strict=True, a={"const": 1}, b={"const": "other"}),
    ]
    assert chat(server, "<greet>", tools=tools)[0] == HELLO
    *_, calls, _ = chat(server, "<calls>", tools=tools)
    assert [json.loads(arguments) for _, arguments in calls] == [{}, {"a": 1, "b": "other"}]


def test_a_format_applies_after_reasoning(server):
    schema = {"name": "answer", "schema": {"enum": [42]}}
    content, reasoning, _, reason = chat(
        server, "<reason>", response_format={"type": "json_schema", "json_schema": schema}
    )
    assert (content, reasoning.strip(), reason) == ("42", "Let me see.", "stop")


def test_a_format_keeps_every_digit_of_its_numbers(server):
    fields = {"response_format": json_format({"const": 0.123456789012}), "max_tokens": 99}
    assert float(server.post(PLAIN, prompt="x", **fields)["choices"][0]["text"]) == 0.123456789012


def test_white_space_cannot_go_on_for_ever(server):
    bias = {"10": 100, "32": 100, "125": 50}
    text, reason = complete(
        server,
        "x",
        logit_bias=bias,
        max_tokens=50,
        extra_body={"response_format": {"type": "json_object"}},
    )
    assert (json.loads(text), reason) == ({}, "stop")


def test_logits_that_are_not_finite_fail_that_request_alone(server):
    with pytest.raises(openai.InternalServerError, match="not finite"):
        server.client.completions.create(model="", prompt="<broken>")
    stream = server.client.completions.create(model="", prompt="<broken>", stream=True)
    assert next(stream).choices[0].text == "Fine so far"
    with pytest.raises(openai.APIError, match="not finite"):
        list(stream)
    assert complete(server, "<greet>") == (HELLO, "stop")


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


REFUSED = [
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"content": "x"}]}, "role"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
    (CHAT, {"temperature": "hot"}, "temperature"),
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"top_p": 1.5}, "top_p"),
    (CHAT, {"n": 0}, "n must"),
    (CHAT, {"seed": 0.5}, "seed"),
    (CHAT, {"stream": 1}, "stream"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
    (CHAT, {"stop": [1]}, "stop"),
    (CHAT, {"stop": "a\0b"}, "stop"),
    (CHAT, {"logit_bias": {"9999": 1}}, "9999"),
    (CHAT, {"logit_bias": {"1": 101}}, "logit_bias"),
    (CHAT, {"top_logprobs": 2}, "logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"tool_choice": "required"}, 'no "tools"'),
    (CHAT, {"tools": TOOLS, "tool_choice": "always"}, "tool_choice"),
    (
        CHAT,
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "sub"}}},
        "sub",
    ),
    (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0]"),
    (CHAT, {"tools": [tool("f", strict=True, a={"uniqueItems": True})]}, "uniqueItems"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format"),
    (CHAT, {"response_format": json_format({"uniqueItems": True})}, "uniqueItems"),
    (CHAT, {"response_format": json_format(False)}, "no value"),
    (CHAT, {"reasoning_effort": "hgih"}, "reasoning_effort"),
    (CHAT, {"functions": [{"name": "f"}]}, "functions"),
    (CHAT, {"skip_special_tokens": False}, "skip_special_tokens"),
    (CHAT, {"messages": said("a" * 2000)}, "2000"),
    (PLAIN, {"prompt": None}, "prompt"),
    (PLAIN, {"prompt": []}, "prompt"),
    (PLAIN, {"prompt": [1, -1]}, "item 1"),
    (PLAIN, {"prompt": [2**32 + 1]}, "item 0"),
    (PLAIN, {"prompt": [9999], "echo": True}, "9999"),
    (PLAIN, {"prompt": ["a", 5]}, "prompt"),
    (PLAIN, {"prompt": ["a"] * 65, "n": 2}, "128"),
    (PLAIN, {"suffix": "x"}, "suffix"),
    (PLAIN, {"best_of": 2}, "best_of"),
    (CHAT, {"text": {"format": {"type": "json_object"}}}, "text is not"),
    (CHAT, {"input": "a"}, "input is not"),
    (CHAT, {"conversation": "c"}, "conversation is not"),
    (CHAT, {"output_config": {"effort": "low"}}, "output_config is not"),
    (CHAT, {"output_format": {"type": "json_schema"}}, "output_format is not"),
    (CHAT, {"mcp_servers": [{}]}, "mcp_servers is not"),
    ("/tokenize", {"messages": None, "prompt": [1]}, "prompt"),
    ("/detokenize", {"tokens": [9999]}, "9999"),
    ("/detokenize", {}, "tokens"),
]


@pytest.mark.parametrize(("path", "fields", "cause"), REFUSED, ids=[row[2] for row in REFUSED])
def test_refusals_name_their_cause(server, path, fields, cause):
    response = server.fetch(path, {"messages": said("x"), "prompt": "x", "stream": True} | fields)
    error = strict_json(response.text)["error"]
    assert response.status == 400 and cause in error["message"]
    assert error.keys() == {"message", "type", "param", "code"}


def test_fields_that_ask_for_nothing_are_taken(server):
    idle = dict.fromkeys(
        ["tools", "tool_choice", "stop", "seed", "logprobs", "response_format", "audio"]
    )
    idle |= {
        "user": "u",
        "metadata": {},
        "best_of": 1,
        "typical_p": 1.0,
        "top_k": -1,
        "top_p": 0,
        "max_tokens": 9.0,
    }
    assert (
        server.post(CHAT, messages=said("<greet>"), **idle)["choices"][0]["message"]["content"]
        == HELLO
    )
