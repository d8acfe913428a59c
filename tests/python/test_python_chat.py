"""Chats from Python: reasoning, tools and the history."""

import pytest
from millrace import Chat, Engine, Model, ToolCall
from support.serving import write_scripted_model

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("now", "add")]
CALLS = [ToolCall("now", "{}"), ToolCall("add", '{"a": 1, "b": "é"}')]


def said(text):
    return [{"role": "user", "content": text}]


def test_reasoning_is_apart_from_the_text(scripted):
    reply = scripted.chat("<reason>")
    assert (reply.reasoning, reply.text) == ("Let me see.", "Forty-two")
    assert reply.message["reasoning_content"] == reply.reasoning


def test_calls_and_their_results_join_the_history(scripted):
    reply = scripted.chat("<calls>", tools=TOOLS)
    assert (reply.tool_calls, reply.partial_call) == (CALLS, None)
    now, add = reply.tool_calls
    assert add.parsed_arguments == {"a": 1, "b": "é"}

    results = [now.result("noon"), add.result({"sum": "é"})]
    ids = [call["id"] for call in reply.message["tool_calls"]]
    assert ids == [result["tool_call_id"] for result in results]
    assert len({*ids, scripted.chat("<calls>", tools=TOOLS).tool_calls[0].id}) == 3
    prompt = scripted.model.render(Chat([*said("<calls>"), reply.message, *results]))
    assert prompt.endswith("now{}add{'a': 1, 'b': 'é'}One moment.[tool]noon[tool]{\"sum\": \"é\"}")


def test_tool_choice_is_obeyed(scripted):
    assert scripted.chat("<calls>", tools=TOOLS, tool_choice="none").tool_calls == []
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    now = {"type": "function", "function": {"name": "now", "parameters": schema}}
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    reply = scripted.chat("<reason>", tools=[now], max_tokens=300, **options)
    assert [(call.name, call.parsed_arguments) for call in reply.tool_calls] == [("now", {})]


def test_without_parallel_calls_a_reply_ends_at_its_second(scripted):
    reply = scripted.chat("<calls>", tools=TOOLS, parallel_tool_calls=False)
    assert (reply.tool_calls, reply.partial_call, reply.finish_reason) == (CALLS[:1], None, "stop")


def test_calls_stream_in_pieces(scripted):
    pieces = list(scripted.stream(Chat(said("<calls>"), TOOLS)))
    assert [call for piece in pieces for call in piece.tool_calls] == CALLS
    for index, call in enumerate(CALLS):
        deltas = [delta for p in pieces for delta in p.call_deltas if delta.index == index]
        assert {delta.name for delta in deltas} == {call.name}
        assert "".join(delta.arguments for delta in deltas) == call.arguments
    assert sum(any(delta.index == 1 for delta in p.call_deltas) for p in pieces) > 1


def test_a_call_that_is_cut_off_is_not_among_the_whole_ones(scripted):
    reply = scripted.chat("<calls>", tools=TOOLS, max_tokens=5)
    assert (reply.finish_reason, reply.text, reply.tool_calls) == (
        "length",
        "One moment.",
        CALLS[:1],
    )
    assert reply.partial_call.name == "add"
    assert CALLS[1].arguments.startswith(reply.partial_call.arguments)
    assert len(reply.message["tool_calls"]) == 1


def test_a_call_that_is_cut_between_its_parameters_is_not_whole(tmp_path):
    """The parser takes a call that lacks its closing tags, but only the model may end one so."""
    script = ["<tool_call>\n<function=add>\n", "<parameter=a>\n1\n</parameter>\n"]
    script += ["<parameter=b>\n2\n</parameter>\n</function>\n</tool_call>"]
    source = "{# <parameter= #}{{ tools }}{{ messages[0].content }}"
    model = Model(write_scripted_model(tmp_path, {"<xml>": script}), chat_template=source)
    engine = Engine(model, device="cpu", threads=1)
    cut, whole = (engine.chat("<xml>", tools=TOOLS, max_tokens=n) for n in (2, 3))
    assert (cut.tool_calls, cut.partial_call.name) == ([], "add")
    assert list(whole.tool_calls[0].parsed_arguments) == ["a", "b"]


def test_a_final_message_is_continued(scripted):
    messages = [*said("a"), {"role": "assistant", "content": "<greet>Hello"}]
    assert scripted.chat(messages, continue_final_message=True).text == ", world!\u2028"


def test_hints_reach_the_template(scripted_folder):
    source = (
        "{{ messages[0].content }} {{ enable_thinking }} {{ reasoning_effort }} {{ verbosity }}"
    )
    chat = Chat(said("a"), enable_thinking=True, reasoning_effort="max", verbosity="low")
    assert Model(scripted_folder, chat_template=source).render(chat) == "a True high low"


def test_a_chats_field_is_refused_for_a_raw_prompt(scripted):
    with pytest.raises(TypeError, match="tools is a field of a Chat"):
        scripted.generate("a", tools=TOOLS)
