"""The API through OpenAI's own client, on a trained model."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pydantic
import pytest
from support.serving import Server

STORY = "Once upon a time, in a small village by the sea, there lived an old fisherman who"


@pytest.fixture(scope="module")
def server(smollm2):
    with Server(smollm2, "--max-model-len", 512, "--max-num-seqs", 8) as server:
        yield server


def ask(text):
    return {"model": "smol", "messages": [{"role": "user", "content": text}], "temperature": 0}


def story(server, **fields):
    return server.post("/v1/completions", **{"prompt": STORY, "max_tokens": 10} | fields)[
        "choices"
    ][0]["text"]


def test_a_chat_streamed_and_whole(server):
    question = ask("What is the capital of France?") | {"max_tokens": 12, "logprobs": True}
    whole = server.client.chat.completions.create(**question)
    with server.client.chat.completions.stream(
        **question, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    assert "Paris" in whole.choices[0].message.content
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.choices[0].logprobs.content == whole.choices[0].logprobs.content
    assert (
        streamed.usage.prompt_tokens_details.cached_tokens
        == (whole.usage.prompt_tokens - 1) // 16 * 16
    )


def test_each_request_in_a_batch_has_its_own_settings(server):
    settings = [
        {"temperature": 0},
        {"temperature": 0.0001},
        {"temperature": 1, "top_p": 0.0001},
        {"temperature": 1, "top_k": 1},
        {"temperature": 1, "min_p": 1},
        {"temperature": 1, "seed": 1},
        {"temperature": 1, "seed": -1},
        {"temperature": 0, "repetition_penalty": 3},
    ]
    alone = [story(server, **fields) for fields in settings]
    with ThreadPoolExecutor(len(settings)) as pool:
        assert list(pool.map(lambda fields: story(server, **fields), settings)) == alone
    assert len(set(alone[:5])) == 1 and len(set(alone)) == 4


def test_choices_differ_and_so_do_requests_without_a_seed(server):
    answer = server.client.completions.create(
        model="", prompt=STORY, n=3, seed=5, temperature=1.5, max_tokens=10
    )
    texts = [choice.text for choice in answer.choices]
    assert texts[0] == story(server, seed=5, temperature=1.5)
    assert len({*texts, story(server, temperature=1.5), story(server, temperature=1.5)}) == 5


@pytest.mark.parametrize("length", [32, 33])
def test_a_cached_prompt_is_scored_in_full(server, length):
    ids = server.post("/tokenize", prompt=f"{length}. " + STORY * 2)["tokens"][:length]
    first, second = (
        server.client.completions.create(
            model="", prompt=ids, echo=True, logprobs=2, max_tokens=1, temperature=0
        ).choices[0]
        for _ in range(2)
    )
    assert len(first.logprobs.token_logprobs) == length + 1
    assert second.logprobs == first.logprobs
    assert "".join(first.logprobs.tokens) == first.text


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    continent: Literal["Europe", "Asia"]
    millions: int = pydantic.Field(ge=1, le=40)


def test_structured_output(server):
    answer = server.client.chat.completions.parse(
        **ask("Describe Paris in JSON."), response_format=City
    )
    assert answer.choices[0].message.parsed.name == "Paris"


def test_a_required_tool(server, smollm2, tmp_path):
    """The model's own template shows no tools."""
    function = {"name": "describe", "parameters": City.model_json_schema()}
    fields = ask("Describe Paris.") | {
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    response = server.fetch("/v1/chat/completions", fields)
    assert response.status == 400 and "tools" in response.text

    template = tmp_path / "tools.jinja"
    template.write_text(
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "<|im_start|>assistant\n\n"
    )
    with Server(smollm2, "--context", 512, "--max-batch", 1, "--template", template) as other:
        answer = other.client.chat.completions.create(**fields)
    (call,) = answer.choices[0].message.tool_calls
    assert (call.function.name, answer.choices[0].finish_reason) == ("describe", "tool_calls")
    City(**json.loads(call.function.arguments))
