"""A server with a drafter answers as one without does. The weights are random, and the temperature
so high that drafts hold."""

import json

import pytest
from support.serving import PLAIN, TINY, WITH_MTP, Server, write_config, write_scripted_model

CHAT = "/v1/chat/completions"
SCHEMA = {
    "type": "object",
    "properties": {"town": {"type": "string", "minLength": 12, "maxLength": 20}},
    "required": ["town"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "forecast", "parameters": SCHEMA, "strict": True}}
HOT = {
    "messages": [{"role": "user", "content": "Hi"}],
    "temperature": 2,
    "seed": 7,
    "thinking_token_budget": 8,
}
REQUESTS = {
    "penalties": {"presence_penalty": 1.5, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
    "logprobs": {"logprobs": True, "top_logprobs": 3},
    "schema": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    },
    "tools": {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
}
SMALL = (*TINY, "--memory", "64M", "--max-batch", 4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_scripted_model(tmp_path_factory.mktemp("mtp"))
    config = json.loads((folder / "config.json").read_text())
    return write_config(folder, **config | WITH_MTP)


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("draft"))


def answer(server, name):
    (choice,) = server.post(CHAT, **HOT, **REQUESTS[name], max_tokens=150)["choices"]
    for call in choice["message"].get("tool_calls") or []:
        del call["id"]
    return choice


@pytest.fixture(scope="module")
def plain_answers(folder):
    with Server(folder, *SMALL, "--speculate", "off") as server:
        assert "Drafter" not in server.log()
        answers = {name: answer(server, name) for name in REQUESTS}
    assert answers["tools"]["message"]["tool_calls"][0]["function"]["name"] == "forecast"
    assert list(json.loads(answers["schema"]["message"]["content"])) == ["town"]
    return answers


@pytest.mark.parametrize("drafter", ["MTP", "draft model"])
def test_answers_are_those_of_plain_decoding(folder, draft, plain_answers, drafter):
    options = [] if drafter == "MTP" else ["--draft", draft]
    with Server(folder, *SMALL, *options, "--draft-tokens", 3, "--fixed-drafts") as server:
        assert f"Drafter: {drafter}, 3 tokens a round\n" in server.log()
        for name, expected in plain_answers.items():
            before = server.metrics()["spec_decode_num_accepted_tokens_total"]
            assert answer(server, name) == expected
            assert server.metrics()["spec_decode_num_accepted_tokens_total"] > before, name


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (['-sc={"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'], "MTP, up to 2 tokens"),
        (["--spec-method", "mtp", "--spec-model", "MODEL", "--spec-tokens", "1"], "MTP, up to 1"),
        (
            ["--speculative-config.model", "DRAFT", "-sc.draft_tensor_parallel_size=1"],
            "draft model",
        ),
        (["-sc.method=draft_model", "-sc.model", "DRAFT", "-sc.revision=null"], "draft model"),
        (["--speculative-model", "[ngram]", "--num-speculative-tokens", "4"], "n-gram, up to 4"),
    ],
)
def test_vllm_s_options_choose_the_drafter(folder, draft, words, said):
    words = [{"MODEL": folder, "DRAFT": draft}.get(word, word) for word in words]
    with Server(folder, *SMALL, *words, "-sc.prompt_lookup_max=4") as server:
        assert f"Drafter: {said}" in server.log()
        assert "note: prompt_lookup_max of --speculative-config has no effect" in server.log()
        answered = server.post(PLAIN, prompt=[5], max_tokens=6, ignore_eos=True)
        assert answered["usage"]["completion_tokens"] == 6
