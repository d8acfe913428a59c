"""A mask lets a model write calls in its own syntax, and a refused one names its field."""

import json

import pytest
from support.chats import tool
from support.serving import TEMPLATE, Server, write_scripted_model
from test_server_replies import CHAT, XML, ask, called, chat

PARAMETERS = {"town": {"type": "string"}, "days": {"type": "integer", "maximum": 9}}
FORECAST = tool("forecast", "", PARAMETERS, required=PARAMETERS)
STRICT = FORECAST | {"function": FORECAST["function"] | {"strict": True}}
CHOICES = {
    "strict": {"tools": [STRICT]},
    "required": {"tools": [FORECAST], "tool_choice": "required"},
    "named": {
        "tools": [FORECAST],
        "tool_choice": {"type": "function", "function": {"name": "forecast"}},
    },
}
CALLS = {
    "<parameter= think>": XML,
    "<|tool_call>": '<|tool_call>call:forecast{days:3,town:<|"|>Oslo<|"|>}<tool_call|>',
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    def start(evidence):
        before, after = CALLS[evidence].split("3")
        scripts = {
            "(calls)": [before, "3" + after],
            "(errs)": [before + "3", "0" + after],
            "(thinks)": ["<think>I will look.\n", CALLS[evidence]],
            "(omits)": [XML.removeprefix("<tool_call>\n")],
        }
        folder = write_scripted_model(tmp_path_factory.mktemp("scripted"), scripts)
        (folder / "chat_template.jinja").write_text(f"{{# {evidence} #}}{TEMPLATE}")
        return Server(folder, "--max-model-len", 2000, "--threads", 1)

    with start("<parameter= think>") as xml, start("<|tool_call>") as gemma:
        yield {"Qwen XML": xml, "Gemma 4": gemma}


@pytest.mark.parametrize("syntax", ["Qwen XML", "Gemma 4"])
@pytest.mark.parametrize("choice", CHOICES)
def test_the_call_is_the_one_that_the_model_means(servers, syntax, choice):
    assert chat(servers[syntax], ask("calls", **CHOICES[choice])) == called()


@pytest.mark.parametrize("syntax", ["Qwen XML", "Gemma 4"])
@pytest.mark.parametrize("choice", CHOICES)
def test_a_value_outside_the_schema_is_not_written(servers, syntax, choice):
    free = chat(servers[syntax], ask("errs", tools=[FORECAST]))
    assert free == called(arguments='{"days": 30, "town": "Oslo"}')
    _, _, [(_, arguments)], _ = chat(servers[syntax], ask("errs", max_tokens=40, **CHOICES[choice]))
    assert arguments.startswith('{"days": 3,')


@pytest.mark.parametrize("choice", ["strict", "required"])
def test_a_call_ends_the_reasoning(servers, choice):
    assert chat(servers["Qwen XML"], ask("thinks", **CHOICES[choice])) == called("", "I will look.")


def test_a_strict_call_lacks_its_opener(servers):
    assert chat(servers["Qwen XML"], ask("omits", **CHOICES["strict"])) == called()


def refusal(server, path, **fields):
    response = server.fetch(path, fields)
    assert response.status == 400, response.text
    return json.loads(response.text)["error"]


UNIQUE = {"type": "array", "uniqueItems": True}
AMBIGUOUS = {"anyOf": [{"type": "string", "pattern": f"{i}.{{32}}$"} for i in range(9)]}


def as_format(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    }


def as_tool(schema):
    odd = tool("odd", "", {"a": schema}, required=["a"])
    return {"tools": [STRICT, odd | {"function": odd["function"] | {"strict": True}}]}


@pytest.mark.parametrize(
    ("fields", "param", "start"),
    [
        *(
            (as_format(s), "response_format", "response_format: ")
            for s in [UNIQUE, False, AMBIGUOUS]
        ),
        *((as_tool(s), "tools", 'tools[1]: tool "odd": ') for s in [UNIQUE, False]),
        (as_tool(AMBIGUOUS) | as_format({}), "tools", "tools: "),
        ({"structured_outputs": {"regex": "(a"}}, "structured_outputs", "structured_outputs: "),
        ({"structured_outputs": {"grammar": "a"}}, "structured_outputs", "structured_outputs: "),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs", '"structured_outputs" '),
        (
            {"tool_choice": {"type": "function", "function": {"name": "x"}}},
            "tool_choice",
            '"tool_choice" ',
        ),
        ({"thinking_token_budget": -2}, "thinking_token_budget", '"thinking_token_budget" '),
    ],
)
def test_a_refused_constraint_names_its_field(servers, fields, param, start):
    error = refusal(servers["Qwen XML"], CHAT, **ask("calls", **fields))
    assert error["param"] == param and error["message"].startswith(start)


def test_the_other_apis_name_their_own_fields(servers):
    server, wanted = servers["Qwen XML"], {"type": "json_schema", "schema": UNIQUE}
    error = refusal(server, "/v1/responses", input="Hi", text={"format": wanted | {"name": "s"}})
    assert error["param"] == "text.format" and "response_format" not in error["message"]
    messages = [{"role": "user", "content": "Hi"}]
    error = refusal(
        server, "/v1/messages", messages=messages, max_tokens=9, output_config={"format": wanted}
    )
    assert (
        error["message"].startswith("output_config.format: ")
        and "response_format" not in error["message"]
    )
