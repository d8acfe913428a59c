"""vLLM's request fields, other servers' names for them, and the defaults of a whole server."""

import json
import re

import pytest
from support import refusal
from support.serving import Server, strict_json, write_config, write_scripted_model

CHAT, PLAIN, RESPONSES, MESSAGES = (
    f"/v1/{path}" for path in ("chat/completions", "completions", "responses", "messages")
)
BOS, CONTEXT = 256, 300
SMALL = ("--context", CONTEXT, "--threads", 1, "--memory", "64M")


def said(text):
    return [{"role": "user", "content": text}]


def ask(server, path, text, **fields):
    body = {"prompt": text} if path == PLAIN else {"messages": said(text)}
    return server.post(path, **body, **fields)


def reply(server, path, text, **fields):
    (choice,) = ask(server, path, text, **fields)["choices"]
    return choice["text"] if path == PLAIN else choice["message"]["content"], choice[
        "finish_reason"
    ]


def refused(server, path, text="x", **fields):
    response = server.fetch(path, {"prompt": text, "messages": said(text)} | fields)
    assert response.status == 400, response.text[:500]
    return strict_json(response.text)["error"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, *SMALL) as server:
        yield server


@pytest.fixture(params=[CHAT, PLAIN])
def path(request):
    return request.param


def token(server, text):
    (token,) = server.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"]
    return token


# ---- Aliases -------------------------------------------------------------------------------------

SCHEMA = {"enum": [[1]]}
GRAMMAR = 'root ::= "ab" [0-9]'
GUIDED = [  # an alias, the member of structured_outputs, a value, and what it allows
    ("guided_json", "json", SCHEMA, r"\s*\[\s*1\s*\]\s*"),
    ("guided_json", "json", json.dumps(SCHEMA), r"\s*\[\s*1\s*\]\s*"),
    ("json_schema", "json", SCHEMA, r"\s*\[\s*1\s*\]\s*"),
    ("guided_regex", "regex", "x[yz]{3}", "x[yz]{3}"),
    ("regex", "regex", "x[yz]{3}", "x[yz]{3}"),
    ("guided_choice", "choice", ["yes", "no"], "yes|no"),
    ("guided_grammar", "grammar", GRAMMAR, r"ab\d"),
    ("grammar", "grammar", GRAMMAR, r"ab\d"),
    ("ebnf", "grammar", GRAMMAR, r"ab\d"),
]


def test_each_name_for_a_structured_output_constrains_the_reply(server, path):
    for alias, member, value, allowed in GUIDED:
        same = {"seed": 1, "max_tokens": 100}
        text, finish = reply(server, path, "<greet>", **{alias: value}, **same)
        assert re.fullmatch(allowed, text) and finish == "stop"
        assert reply(server, path, "<greet>", structured_outputs={member: value}, **same)[0] == text
    assert reply(server, path, "<second end>", grammar="") == ("Bye", "stop")


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "with guided_regex"),
        ({"grammar": GRAMMAR, "structured_outputs": {"regex": "a"}}, "grammar", "with structured_"),
        (
            {"guided_regex": "a", "response_format": {"type": "json_object"}},
            None,
            "response_format",
        ),
        ({"guided_choice": 3}, "guided_choice", "guided_choice"),
        ({"repeat_penalty": 2, "repetition_penalty": 3}, "repeat_penalty", "repetition_penalty"),
        ({"repeat_penalty": "high"}, "repeat_penalty", "must be a number"),
        ({"reasoning": {"depth": 1}}, "reasoning", "reasoning.depth"),
        ({"reasoning": "high"}, "reasoning", "must be an object"),
        ({"stop_token_ids": [9999]}, "stop_token_ids", "9999"),
        ({"stop_token_ids": 5}, "stop_token_ids", "array"),
        ({"stop_token_ids": [5] * 257}, "stop_token_ids", "at most 256"),
        ({"max_tokens": -2}, "max_tokens", "at least"),
        ({"prompt_logprobs": 21}, "prompt_logprobs", "20"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs", "streamed"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "at least 1"),
        ({"truncation_side": "middle"}, "truncation_side", "left"),
    ],
)
def test_a_refusal_names_the_field_that_was_sent(server, path, fields, param, cause):
    error = refused(server, path, **fields)
    assert cause in error["message"] and (param is None or error["param"] == param)


def test_a_structured_output_that_does_not_compile_is_refused(server, path):
    for name, value, cause in [
        ("guided_regex", "(a", "not closed"),
        ("guided_json", {"type": "strung"}, "strung"),
        ("structured_outputs", {"regex": "(a"}, "not closed"),
    ]:
        error = refused(server, path, **{name: value})
        assert cause in error["message"] and (path == CHAT or error["param"] == name)


def test_repeat_penalty_is_repetition_penalty(server, path):
    def again(**fields):
        return reply(server, path, "<forever>", max_tokens=8, seed=1, temperature=2, **fields)

    penalised = again(repetition_penalty=100)
    assert again(repeat_penalty=100) == penalised != again()
    assert again(repeat_penalty=100.0, repetition_penalty=100) == penalised


def test_openrouter_s_reasoning_object(server):
    def prompt(**fields):
        thorough = {"chat_template_kwargs": {"thorough": True}}
        return server.post("/tokenize", messages=said("a"), **thorough, **fields)["tokens"]

    assert prompt(reasoning={"effort": "low"}) == prompt(reasoning_effort="low") != prompt()
    assert prompt(reasoning={"enabled": False}) == prompt(enable_thinking=False) != prompt()
    hidden = ask(server, CHAT, "<reason>", reasoning={"exclude": True})
    message = hidden["choices"][0]["message"]
    assert message["content"] == "Forty-two" and "reasoning" not in message
    short = ask(server, CHAT, "<reason>", reasoning={"max_tokens": 1})["choices"][0]["message"]
    assert short["reasoning"].strip() == "Let me"


# ---- Fields --------------------------------------------------------------------------------------


def test_max_tokens_of_minus_one_fills_the_context(server, path):
    assert ask(server, path, "<forever>", max_tokens=-1)["usage"]["total_tokens"] == CONTEXT


def test_a_stop_token_ends_the_reply_and_is_left_out(server, path):
    stops = [5, token(server, ", world")]
    assert reply(server, path, "<greet>", stop_token_ids=stops) == ("Hello", "stop")
    assert reply(server, path, "<greet>", stop_token_ids=stops, ignore_eos=True)[0] == "Hello"


def test_reasoning_tokens_are_counted_over_all_choices(server):
    def counted(text, **fields):
        answer = ask(server, CHAT, text, **fields)
        usage = (answer[-1] if fields.get("stream") else answer)["usage"]
        return usage["completion_tokens_details"]["reasoning_tokens"]

    assert (counted("<greet>"), counted("<reason>"), counted("<reason>", n=2)) == (0, 3, 6)
    assert counted("<reason>", stream=True, stream_options={"include_usage": True}) == 3


def test_prompt_logprobs_agree_with_an_echo(tmp_path):
    ids = [7, 250, 31, 99, 4, 180]
    with Server(write_config(tmp_path), *SMALL, "--random-weights") as server:

        def choice(prompt=ids, **fields):
            return server.post(PLAIN, prompt=prompt, max_tokens=1, seed=1, **fields)["choices"][0]

        echoed = choice(echo=True, logprobs=20)["logprobs"]["top_logprobs"]
        first, *rest = choice(prompt_logprobs=3)["prompt_logprobs"]
        assert first is None and len(rest) == len(ids) - 1
        for own, entries, top in zip(ids[1:], rest, echoed[1:], strict=False):
            order = [name.removeprefix("token_id:") for name in sorted(top, key=top.get)][::-1]
            assert entries.keys() == {str(own), *order[:3]}
            for name, entry in entries.items():
                assert entry["logprob"] == top[f"token_id:{name}"]
                assert min(entry["rank"], 21) == order.index(name) + 1

        both = choice(prompt_logprobs=0, logprobs=2, temperature=0)
        assert [[*entries] for entries in both["prompt_logprobs"][1:]] == [
            [str(own)] for own in ids[1:]
        ]
        assert [len(top) for top in both["logprobs"]["top_logprobs"]] == [2]
        fewer = choice(prompt_logprobs=5, logprobs=1, temperature=0)["logprobs"]["top_logprobs"]
        assert [len(top) for top in fewer] == [1]
        assert choice(prompt_logprobs=1, echo=True)["logprobs"] is None
        assert choice([7], prompt_logprobs=1)["prompt_logprobs"] == [None]


def test_a_chat_has_its_prompt_logprobs_once(server):
    answer = ask(server, CHAT, "<greet>Hello", prompt_logprobs=2, n=2, logprobs=True)
    assert len(answer["prompt_logprobs"]) == answer["usage"]["prompt_tokens"]
    last = answer["prompt_logprobs"][-1][str(token(server, "Hello"))]
    assert last == {"logprob": pytest.approx(0, abs=1e-6), "rank": 1, "decoded_token": "Hello"}
    for choice in answer["choices"]:
        assert "prompt_logprobs" not in choice
        assert [entry["top_logprobs"] for entry in choice["logprobs"]["content"]] == [[]] * 3
    response = server.fetch(RESPONSES, {"input": "x", "prompt_logprobs": 1})
    assert response.status == 400 and "prompt_logprobs" in response.text


def test_truncation_keeps_one_end_of_the_prompt(server):
    def kept(prompt, count, **fields):
        fields |= {"truncate_prompt_tokens": count, "echo": True, "max_tokens": 0}
        return reply(server, PLAIN, prompt, **fields)[0]

    assert kept("abcdef", 3) == kept("abcdef", 3, truncation_side="left") == "<s>ef"
    assert kept("abcdef", 3, truncation_side="right") == "<s>ab"
    assert kept("abcdef", 3, add_special_tokens=False) == kept(list(b"abcdef"), 3) == "def"
    assert (kept("abcdef", 1), kept("ab", 9)) == ("<s>", "<s>ab")


def test_a_prompt_beyond_the_context_can_be_truncated(server, path):
    long = "a" * 5000 + "<second end>"
    assert reply(server, path, long, truncate_prompt_tokens=10) == ("Bye", "stop")
    usage = ask(server, path, long, truncate_prompt_tokens=-1)["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (CONTEXT - 1, 1)


def test_every_overflow_is_worded_as_agents_expect(server):
    frame = server.post("/tokenize", messages=said(""))["count"]
    for excess in 0, 1, 5000:
        ids, text = [5] * (CONTEXT + excess), "a" * (CONTEXT + excess - frame)
        for error in [
            refused(server, PLAIN, ids),
            refused(server, PLAIN, "a" * (CONTEXT + excess - 1), stream=True),
            refused(server, PLAIN, ids, truncate_prompt_tokens=CONTEXT),
            refused(server, CHAT, text, stream=True),
            strict_json(server.fetch(RESPONSES, {"input": text}).text)["error"],
        ]:
            assert error["code"] == "context_length_exceeded"
            assert f"This model's maximum context length is {CONTEXT} tokens" in error["message"]
    assert reply(server, PLAIN, [5] * CONTEXT, max_tokens=0) == ("", "length")


def test_a_call_is_streamed_in_pieces_and_may_be_cut(server):
    tools = [{"type": "function", "function": {"name": name}} for name in ("now", "add")]

    def pieces(**fields):
        chunks = ask(server, CHAT, "<calls>", tools=tools, stream=True, **fields)
        choices = [chunk["choices"][0] for chunk in chunks]
        calls = [call for choice in choices for call in choice["delta"].get("tool_calls", [])]
        first, *later = (call for call in calls if call["index"] == 1)
        assert re.fullmatch("[a-zA-Z0-9]{9}", first["id"]) and first["function"]["name"] == "add"
        assert all(call.keys() == {"index", "function"} for call in later)
        arguments = [call["function"]["arguments"] for call in (first, *later)]
        (whole,) = ask(server, CHAT, "<calls>", tools=tools, **fields)["choices"]
        assert whole["message"]["tool_calls"][1]["function"]["arguments"] == "".join(arguments)
        assert whole["finish_reason"] == choices[-1]["finish_reason"]
        return [*filter(None, arguments)], whole["finish_reason"]

    arguments, finish = pieces()
    assert len(arguments) > 1 and finish == "tool_calls"
    assert json.loads("".join(arguments)) == {"a": 1, "b": "é"}
    cut, finish = pieces(max_tokens=5)
    assert "".join(arguments).startswith("".join(cut)) and finish == "length"


# ---- The server's defaults -----------------------------------------------------------------------

SHOW_VARIABLES = (
    "{# <think> #}{{ mood }}|{{ enable_thinking }}|{{ reasoning_effort }}|{{ messages[0].content }}"
)
OFF, HIGH = {"enable_thinking": False}, {"reasoning_effort": "high"}


@pytest.mark.parametrize(
    ("defaults", "rows"),
    [
        (
            OFF | {"mood": "calm"},
            [
                ({}, "calm|False|"),
                ({"chat_template_kwargs": {"mood": "wry"}}, "wry|False|"),
                ({"chat_template_kwargs": {"mood": None}}, "calm|False|"),
                ({"enable_thinking": True}, "calm|True|"),
                ({"chat_template_kwargs": {"thinking": True}}, "calm|True|"),
                (HIGH, "calm|True|high"),
            ],
        ),
        (
            HIGH,
            [
                ({}, "|True|high"),
                ({"enable_thinking": True}, "|True|high"),
                ({"reasoning_effort": "low"}, "|True|low"),
                ({"chat_template_kwargs": OFF}, "|False|"),
            ],
        ),
        ({"reasoning_effort": "none"}, [({"enable_thinking": True}, "|True|")]),
    ],
)
def test_a_request_s_wishes_override_the_default_kwargs(folder, tmp_path, defaults, rows):
    (tmp_path / "show.jinja").write_text(SHOW_VARIABLES)
    options = "--chat-template", tmp_path / "show.jinja", "--default-chat-template-kwargs"
    with Server(folder, *SMALL, *options, json.dumps(defaults)) as server:
        for fields, shown in rows:
            ids = server.post("/tokenize", messages=said("a"), **fields)["tokens"]
            assert server.post("/detokenize", tokens=ids)["prompt"] == f"{shown}|a"


def test_default_kwargs_that_would_fail_every_chat_stop_the_start(folder):
    message = refusal(
        "serve", folder, "--port=0", "--default-chat-template-kwargs.enable_thinking=no"
    )
    assert "--default-chat-template-kwargs: enable_thinking should be true or false" in message


def test_the_defaults_hold_in_every_api(server, folder):
    bodies = {
        CHAT: {"messages": said("<forever>")},
        RESPONSES: {"input": "<forever>", "max_output_tokens": 9},
        MESSAGES: {"messages": said("<forever>"), "max_tokens": 9},
    }
    options = "--default-chat-template-kwargs.mood=calm", "--override-generation-config"
    usual = server.post("/tokenize", messages=said("<forever>"))["count"]
    with Server(folder, *SMALL, "--no-prefix-cache", *options, '{"max_new_tokens": 3}') as capped:
        for path, body in bodies.items():
            usage = capped.post(path, **body)["usage"]
            keys = ["input_tokens", "output_tokens"]
            keys = ["prompt_tokens", "completion_tokens"] if path == CHAT else keys
            assert [usage[key] for key in keys] == [usual + len("calm"), 3]
        for limit, count in (None, 3), (-1, 3), (9, 3), (2, 2), (0, 0):
            assert reply(capped, PLAIN, "<forever>", max_tokens=limit)[0] == "again " * count


def test_default_sampling_can_be_replaced_dropped_and_seeded(tmp_path):
    write_config(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"top_k": 2, "repetition_penalty": 1.5}')

    def sample(server, **fields):
        return ask(server, PLAIN, [5], ignore_eos=True, max_tokens=200, **fields)["choices"][0][
            "token_ids"
        ]

    def serve(*options):
        return Server(tmp_path, *SMALL, "--random-weights", *options)

    wanted = {"temperature": 0.1, "top_k": 5, "presence_penalty": 2}
    with (
        serve() as usual,
        serve("--override-generation-config", json.dumps(wanted)) as replaced,
        serve("--generation-config", "vllm", "--seed", 7) as dropped,
        serve("--generation-config", "vllm", "--seed", 7) as twin,
    ):
        assert sample(replaced, seed=1) == sample(usual, seed=1, **wanted)
        assert sample(replaced, seed=1) != sample(replaced, seed=1, presence_penalty=0)
        neutral = {"temperature": 1, "top_k": 0, "repetition_penalty": 1}
        drawn = [sample(dropped), sample(dropped)]
        assert drawn == [sample(twin), sample(twin)] and drawn[0] != drawn[1]
        assert sample(dropped, seed=1) == sample(usual, seed=1, **neutral) != sample(usual, seed=1)
