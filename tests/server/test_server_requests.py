"""What the server makes of a request's body: the fields of other servers, and what it may cost."""

import gzip
import json
import zlib
from contextlib import closing
from pathlib import Path

import pytest
from support.serving import Server, send, strict_json, write_scripted_model

CHAT, PLAIN = "/v1/chat/completions", "/v1/completions"


def said(text):
    return [{"role": "user", "content": text}]


def either(text):
    """A body for any route."""
    return {"messages": said(text), "prompt": text}


def refused(server, path, body):
    response = server.fetch(path, body)
    assert response.status == 400, response.text[:500]
    return strict_json(response.text)["error"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("scripted"))


def serve(folder, *options):
    return Server(folder, "--context", 2000, "--threads", 1, "--memory", "64M", *options)


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder) as server:
        yield server


# ---- Bodies and fields ---------------------------------------------------------------------------


def test_a_body_may_begin_with_a_byte_order_mark(server):
    body = json.dumps({"prompt": "é"}, ensure_ascii=False).encode("utf-8-sig")
    assert strict_json(server.fetch("/tokenize", body).text)["tokens"] == [256, 0xC3, 0xA9]


def test_a_body_that_is_not_text_is_named(server):
    text = json.dumps({"prompt": "a"})
    for body in gzip.compress(text.encode()), zlib.compress(text.encode()):
        assert "gzip" in refused(server, PLAIN, body)["message"]
    for encoding in "utf-16", "utf-16-le", "utf-16-be":
        assert "UTF-16" in refused(server, PLAIN, text.encode(encoding))["message"]
    for body in b"", b"{", b"prompt=a":
        assert "not valid JSON" in refused(server, PLAIN, body)["message"]


def test_without_served_names_any_name_reaches_the_model(server):
    assert server.post(PLAIN, model="gpt-4", prompt="<second end>")["choices"][0]["text"] == "Bye"


FOREIGN = {  # a value that would change the answer, and one that would not
    "reasoning_budget_tokens": (2, -1),
    "thinking": ({"type": "disabled"}, None),
    "separate_reasoning": (False, True),
    "reasoning_format": ("none", "deepseek"),
    "return_tokens_as_token_ids": (True, False),
    "stop_regex": ("a+", []),
    "no_stop_trim": (True, False),
    "input_ids": ([1], None),
    "extra_key": ("tenant", None),
    "lora": ([{"id": 0, "scale": 1}], []),
    "n_probs": (5, 0),
    "top_n_sigma": (1, 0.0),
    "max_new_tokens": (1, None),
    "extra_body": ({"top_k": 1}, {}),
    "cache_salt": (7, None),
    "model": (["a"], None),
}
ELSEWHERE = [
    (PLAIN, "top_logprobs", 5, 0),
    (PLAIN, "tool_choice", "required", "none"),
    (PLAIN, "reasoning_effort", "none", None),
    (PLAIN, "enable_thinking", False, None),
    (PLAIN, "include_reasoning", False, True),
    (PLAIN, "chat_template_kwargs", {"mood": "calm"}, {}),
    (CHAT, "echo", True, False),
    ("/tokenize", "return_token_strs", True, False),
    ("/tokenize", "parse_special", False, True),
]


def test_a_field_that_would_be_ignored_is_refused(server):
    rows = [(path, name, *values) for name, values in FOREIGN.items() for path in (CHAT, PLAIN)]
    for path, name, changing, neutral in rows + ELSEWHERE:
        error = refused(server, path, either("x") | {name: changing})
        assert error["param"] == name and name in error["message"]
        server.post(path, **either("x"), **{name: neutral})


def test_a_penalty_window_is_refused_only_beside_a_penalty(server):
    server.post(PLAIN, prompt="x", repeat_last_n=64)
    body = {"prompt": "x", "repeat_last_n": 64, "presence_penalty": 1}
    assert refused(server, PLAIN, body)["param"] == "repeat_last_n"


def test_hidden_reasoning_does_not_show_in_tokens(server):
    for field in "logprobs", "return_token_ids":
        error = refused(server, CHAT, either("x") | {"include_reasoning": False, field: True})
        assert error["param"] == "include_reasoning" and field in error["message"]


def test_detokenize_can_skip_special_tokens(server):
    assert server.post("/detokenize", tokens=[256, 97])["prompt"] == "<s>a"
    assert server.post("/detokenize", tokens=[256, 97], skip_special_tokens=True)["prompt"] == "a"


def test_the_ways_to_ask_for_no_reasoning_agree(folder, shared_data):
    template = shared_data / "templates" / "Qwen3.jinja"
    ways = [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"enable_thinking": False},
        {"reasoning_effort": "none"},
    ]
    with serve(folder, "--template", template) as server:
        usual, off, *others = (
            server.post("/tokenize", messages=said("a"), **fields) for fields in [{}, *ways]
        )
        assert usual != off and others == [off, off]
        assert server.post("/tokenize", messages=said("a"), reasoning_effort="high") == usual
        for way in ways[0], ways[2]:
            error = refused(server, CHAT, either("a") | way | {"enable_thinking": True})
            assert "enable_thinking" in error["message"]


def test_an_effort_reaches_the_template(folder, shared_data):
    with serve(folder, "--template", shared_data / "templates" / "gpt-oss.jinja") as server:
        for effort, level in ("none", "low"), ("medium", "medium"), ("max", "high"):
            tokens = server.post("/tokenize", messages=said("a"), reasoning_effort=effort)["tokens"]
            assert f"Reasoning: {level}".encode() in bytes(t for t in tokens if t < 256)


def test_a_plain_template_refuses_a_misspelt_effort_and_tools_by_name(folder, tmp_path):
    template = tmp_path / "plain.jinja"
    template.write_text("{{ messages[0].content }}")
    with serve(folder, "--template", template) as server:
        tools = [{"type": "function", "function": {"name": "f"}}]
        for field, value in ("reasoning_effort", "hgih"), ("tools", tools):
            error = refused(server, CHAT, either("a") | {field: value})
            assert error["param"] == field and error["message"].startswith(field)


@pytest.mark.parametrize("path", [CHAT, PLAIN])
def test_prefixes_are_shared_only_under_one_salt(server, path):
    def cached(**fields):
        usage = server.post(path, **either(path.ljust(40)), **fields)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(cache_salt=salt) for salt in ["a", "b", None] * 2] == [0, 0, 0, 32, 32, 32]
    assert [cached(cache_prompt=False) for _ in range(2)] == [0, 0]
    for salt in "", "a\0b", "a" * 1025:
        assert refused(server, path, either("x") | {"cache_salt": salt})["param"] == "cache_salt"


def test_stop_strings_and_biases_add_to_the_models(tmp_path):
    own = {"stop_strings": ["world"], "suppress_tokens": [ord("z")]}
    file = write_scripted_model(tmp_path) / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | own))
    with serve(tmp_path) as server:
        for fields, text in [
            ({"stop": "?", "logit_bias": {ord("z"): 100}}, "Hello, "),
            ({"stop": "llo"}, "He"),
        ]:
            fields |= either("<greet>")
            assert server.post(PLAIN, **fields)["choices"][0]["text"] == text
            assert server.post(CHAT, **fields)["choices"][0]["message"]["content"] == text


def test_a_stop_string_may_spell_an_ignored_end_token(server):
    fields = either("<greet>") | {"ignore_eos": True, "max_tokens": 40}
    for route in PLAIN, CHAT:
        ended, stopped, ignored = (
            server.post(route, **fields | more)["choices"][0]
            for more in ({"ignore_eos": False}, {"stop": "<end>"}, {})
        )
        assert stopped == ended and stopped["finish_reason"] == "stop"
        assert ignored["finish_reason"] == "length" and "<end>" not in json.dumps(ignored)


def test_control_tokens_typed_in_a_chat_stay_text(server):
    ids = [256, *b"[user]<end><s>"]
    assert server.post("/tokenize", messages=said("<end><s>"))["tokens"] == ids
    assert server.post(CHAT, messages=said("<end><s>"))["usage"]["prompt_tokens"] == len(ids)
    assert server.post("/tokenize", prompt="<end><s>")["tokens"] == [256, 257, 256]


# ---- Costs ---------------------------------------------------------------------------------------


def test_more_choices_than_the_engine_ever_holds_are_refused(folder):
    with serve(folder, "--max-batch", 2, "--max-queue", 2) as server:
        assert len(server.post(CHAT, messages=said("x"), n=4)["choices"]) == 4
        for path, fields in [(CHAT, {"n": 5}), (PLAIN, {"prompt": ["a"] * 3, "n": 2})]:
            assert "at most 4" in refused(server, path, either("x") | fields)["message"]


@pytest.mark.parametrize(
    ("path", "fields"), [(CHAT, {"n": 64}), (PLAIN, {"prompt": ["<forever>"] * 16, "n": 4})]
)
def test_a_requests_choices_share_one_turn(folder, path, fields):
    """If each were a client of its own, the short request would come after all of them."""
    body = either("<forever>") | fields | {"max_tokens": 1900}
    with serve(folder, "--max-batch", 2) as server, closing(server.connect()) as connection:
        send(connection, path, body | {"stream": True}).getresponse()
        server.post(PLAIN, prompt="<greet>", max_tokens=1)
        assert server.metrics()["num_requests_waiting"] > 0


def test_a_bad_prompt_in_a_list_is_named(server):
    error = refused(server, PLAIN, {"prompt": ["a", "b", "c" * 3000]})
    assert error["code"] == "context_length_exceeded"
    assert "maximum context length is 2000 tokens" in error["message"]
    assert "prompt 2" in error["message"]


def test_tokenize_and_detokenize_have_a_limit_beyond_the_context(server):
    limit = 1 << 20
    assert server.post("/tokenize", prompt="a " * 3000)["count"] == 6001
    assert str(limit) in refused(server, "/tokenize", {"prompt": "a " * (limit // 2)})["message"]
    assert str(limit) in refused(server, "/detokenize", {"tokens": [9] * (limit + 1)})["message"]


def peak_bytes(server):
    if "san.so" in Path(f"/proc/{server.process.pid}/maps").read_text():
        pytest.skip("sanitizers keep freed memory")
    return server.peak_bytes()


WORD = 16 << 20


@pytest.mark.parametrize(
    ("path", "field"),
    [(PLAIN, "prompt"), (CHAT, "messages"), ("/tokenize", "prompt"), ("/tokenize", "messages")],
)
def test_a_huge_word_is_refused_for_the_cost_of_reading_it(folder, path, field):
    """Encoding it would take over 20 bytes for each of its own."""
    with serve(folder) as server:
        before = peak_bytes(server)
        error = refused(server, path, {field: either("a" * WORD)[field]})
        assert error["code"] == "context_length_exceeded"
        assert peak_bytes(server) - before < 10 * WORD


def test_choices_share_one_parsed_chat(folder, tmp_path):
    """The template shows only the tool's name, so that the prompt stays short."""
    template = tmp_path / "names.jinja"
    template.write_text(
        "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
        "{% for message in messages %}{{ message.content }}{% endfor %}"
    )
    parameters = {"type": "object", "examples": [{}] * 50_000}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    growth = []
    for n in 1, 16:
        with serve(folder, "--template", template) as server:
            before = peak_bytes(server)
            server.post(CHAT, messages=said("<greet>"), tools=tools, n=n)
            growth.append(peak_bytes(server) - before)
    assert growth[1] < 1.5 * growth[0]


def test_a_long_answer_is_whole_and_in_order(server):
    """It takes many turns of the event loop."""
    prompts = [[32 + i] * 100 for i in range(32)]
    fields = {"prompt": prompts, "n": 2, "echo": True, "logprobs": 5, "max_tokens": 0}
    choices = server.post(PLAIN, **fields)["choices"]
    assert [choice["index"] for choice in choices] == list(range(64))
    chunks = [chunk["choices"][0] for chunk in server.post(PLAIN, stream=True, **fields)]
    streamed = {chunk["index"]: chunk["logprobs"] for chunk in chunks if chunk["text"]}
    for i, choice in enumerate(choices):
        assert choice["text"] == "".join(choice["logprobs"]["tokens"]) == chr(32 + i // 2) * 100
        assert choice["logprobs"] == streamed[i]
