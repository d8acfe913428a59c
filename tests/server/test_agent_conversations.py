"""An agent's conversation in each of the three APIs: its prompts, and the prefix cache."""

import json
import random

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.chats import ARGUMENTS, TEMPLATES, TOOLS, say, template
from support.families import QWEN3_5
from support.oracle import ABSENT
from support.serving import CALL, Server, write_scripted_model
from tokenizers import Tokenizer

# ---- The clients ---------------------------------------------------------------------------------
# Each builds a conversation in its API's form. A text is a string, or a list of them for parts.


def parts(text, kind="text"):
    return text if isinstance(text, str) else [{"type": kind, "text": part} for part in text]


class Chat:
    path = "/v1/chat/completions"

    def __init__(self, system, tools):
        self.history = [say("system", parts(system))] if system else []
        self.body = {"messages": self.history, "tools": tools or None}

    def user(self, text):
        self.history.append(say("user", parts(text)))

    def system(self, text):
        self.history.append(say("system", parts(text)))

    def assistant(self, reasoning, text, calls):
        self.history.append(message := say("assistant", text))
        if reasoning:
            message["reasoning_content"] = reasoning
        for call_id, name, arguments in calls:
            function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
            call = {"id": call_id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)

    def results(self, results):
        self.history += [say("tool", parts(text), tool_call_id=key) for key, text in results]

    def limit(self, tokens):
        return {"max_tokens": tokens}

    def keep(self, answer):
        """Adds the server's reply as it came, and gives the ids of its calls."""
        self.history.append(message := answer["choices"][0]["message"])
        assert message["reasoning_content"]
        return [call["id"] for call in message.get("tool_calls", [])]

    def tokens(self, usage):
        """Those of the prompt, and those of them that were cached."""
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


class Responses:
    path = "/v1/responses"

    def __init__(self, system, tools):
        self.history = []
        tools = [{"type": "function"} | tool["function"] for tool in tools]
        self.body = {"input": self.history, "tools": tools, "store": False}
        if isinstance(system, str):
            self.body["instructions"] = system
        elif system:
            self.system(system)

    def user(self, text):
        self.history.append(say("user", parts(text, "input_text")))

    def system(self, text):
        self.history.append(say("system", parts(text, "input_text")))

    def assistant(self, reasoning, text, calls):
        if reasoning:
            content = parts([reasoning], "reasoning_text")
            self.history.append({"type": "reasoning", "summary": [], "content": content})
        if text:
            self.history.append(say("assistant", parts([text], "output_text"), type="message"))
        for call_id, name, arguments in calls:
            call = {"type": "function_call", "call_id": call_id, "name": name}
            self.history.append(call | {"arguments": json.dumps(arguments, ensure_ascii=False)})

    def results(self, results):
        for call_id, text in results:
            output = parts(text, "input_text")
            self.history.append(
                {"type": "function_call_output", "call_id": call_id, "output": output}
            )

    def limit(self, tokens):
        return {"max_output_tokens": tokens}

    def keep(self, answer):
        self.history += answer["output"]
        assert answer["output"][0]["type"] == "reasoning"
        return [item["call_id"] for item in answer["output"] if item["type"] == "function_call"]

    def tokens(self, usage):
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]


class Messages:
    """With Claude Code's habits: a billing header, single blocks, and results out of order."""

    path = "/v1/messages"

    def __init__(self, system, tools):
        self.history = []
        header = parts(["x-anthropic-billing-header: cc_version=2.1.358.79a;"])
        tools = [dict(tool["function"]) for tool in tools]
        for tool in tools:
            tool["input_schema"] = tool.pop("parameters")
        self.body = {
            "system": header + self.blocks(system),
            "messages": self.history,
            "tools": tools,
        }

    def blocks(self, text):
        return parts([text] if isinstance(text, str) else text or [])

    def user(self, text):
        self.history.append(say("user", self.blocks(text)))

    def system(self, text):
        self.history.append(say("system", self.blocks(text)))

    def assistant(self, reasoning, text, calls):
        content = (
            [{"type": "thinking", "thinking": reasoning, "signature": "x"}] if reasoning else []
        )
        content += self.blocks(text)
        for call_id, name, arguments in calls:
            content.append({"type": "tool_use", "id": call_id, "name": name, "input": arguments})
        self.history.append(say("assistant", content))

    def results(self, results):
        content = [
            {"type": "tool_result", "tool_use_id": call_id, "content": parts(text)}
            for call_id, text in reversed(results)
        ]
        self.history.append(say("user", content))

    def limit(self, tokens):
        return {"max_tokens": tokens}

    def keep(self, answer):
        self.history.append(say("assistant", answer["content"]))
        assert answer["content"][0]["type"] == "thinking"
        return [block["id"] for block in answer["content"] if block["type"] == "tool_use"]

    def tokens(self, usage):
        cached = usage["cache_read_input_tokens"]
        return usage["input_tokens"] + cached, cached


APIS = [Chat, Responses, Messages]
WORDS = ["rain", "Zürich", "東京", '"so"', "a\\b", "<b>", "{x}", "\n", " ", "🌧", "<|im_end|>"]


def sentence(rng):
    return f"So {' '.join(rng.choices(WORDS, k=rng.randint(1, 6)))}."


# ---- The same prompt -----------------------------------------------------------------------------


def random_conversation(api, seed, tools):
    rng = random.Random(seed)

    def text():
        return sentence(rng) if rng.random() < 0.7 else [sentence(rng), sentence(rng)]

    def maybe(make):
        return make() if rng.random() < 0.6 else None

    def call():
        call_id = f"call_{rng.getrandbits(40):x}"
        arguments = dict(rng.sample([*ARGUMENTS.items()], rng.randint(1, 3)))
        return (call_id, "get_weather", arguments) if rng.random() < 0.7 else (call_id, "now", {})

    client = api(maybe(text), tools)
    for turns_left in reversed(range(rng.randint(1, 3))):
        client.user(text())
        if rng.random() < 0.2:
            client.system(text())
        for _ in range(rng.randint(0, 2) if tools else 0):
            calls = [call() for _ in range(rng.randint(1, 3))]
            client.assistant(maybe(lambda: sentence(rng)), maybe(lambda: sentence(rng)), calls)
            client.results([(call_id, text()) for call_id, _, _ in calls])
        if turns_left:
            client.assistant(maybe(lambda: sentence(rng)), sentence(rng), [])
    return client


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_conversation_has_one_prompt_in_all_apis(name, tmp_path):
    """With pages of one token, equal prompts share all but the last, which a request must run."""
    model = write_scripted_model(tmp_path)
    (model / "chat_template.jinja").write_text(template(name))
    (model / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "<end>"}')
    rng = random.Random(name)
    with Server(model, "--threads", 1, "--block-size", 1) as server:
        probe = Chat(None, TOOLS)
        probe.user("Hi")
        takes_tools = server.fetch(Chat.path, probe.body | probe.limit(1)).status == 200
        for number in range(6):
            seed, tools = rng.getrandbits(30), TOOLS if takes_tools and number % 3 else []
            counts = []
            for api in APIS:
                client = random_conversation(api, seed, tools)
                answer = server.post(client.path, **client.body | client.limit(1))
                counts.append(client.tokens(answer["usage"]))
            (length, _), *others = counts
            assert others == [(length, length - 1)] * 2, seed


# ---- The prefix cache ----------------------------------------------------------------------------

# Keeps all reasoning, and writes a turn as the model does.
OWN_TEMPLATE = """{{ tools | tojson }}
{%- for m in messages %}
{{- '<reply>' if m.role == 'assistant' else '<|im_start|>' + m.role + '\\n' }}
{{- '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content or '' }}
{%- for call in m.tool_calls or [] %}
{{- '<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' }}
{%- endfor %}<|im_end|>
{%- endfor %}{{ '<reply>' if add_generation_prompt }}"""

XML_CALL = "<tool_call>\n<function=%s>\n%s</function>\n</tool_call>"

# For each template, its prompts' last token and the reply to it: reasoning, text and two calls.
REPLIES = {
    "own": [
        "<reply>",
        "<think>The tools will know.</think>",
        "I see.",
        CALL % ("get_weather", '{"zone": "Zürich"}'),
        CALL % ("now", "{ }"),
    ],
    "Qwen3.5-35B-A3B": [
        ord("\n"),
        "The tools will know.\n</think>\n\n",
        "I see.",
        "\n\n" + XML_CALL % ("get_weather", "<parameter=zone>\nZürich\n</parameter>\n"),
        "\n" + XML_CALL % ("now", ""),
    ],
}
MARKERS = ["<|im_start|>", "<|im_end|>", "<tool_response>", "</tool_response>", "assistant", "user"]


def make_hybrid(model):
    """Puts a gated delta layer before the attention. Neither adds to the residual, so the scripts
    still hold, but the engine must keep their state as for any Qwen3.5."""
    config = json.loads((model / "config.json").read_text())
    config |= {key: value for key, value in QWEN3_5.items() if value is not ABSENT}
    config |= {"model_type": "qwen3_5_text", "num_hidden_layers": 2, "linear_num_value_heads": 1}
    config |= {"num_key_value_heads": 1, "head_dim": 64}
    (model / "config.json").write_text(json.dumps(config))

    tensors = load_file(model / "model.safetensors")
    for name in [name for name in tensors if ".layers.0." in name]:
        tensors[name.replace(".0.", ".1.")] = tensors.pop(name) if "attn" in name else tensors[name]
    shapes = {"in_proj_qkv": (384, 64), "in_proj_z": (128, 64), "conv1d": (384, 1, 4)}
    shapes |= {"in_proj_a": (1, 64), "in_proj_b": (1, 64), "norm": (128,)}
    shapes = {f"0.linear_attn.{name}.weight": shape for name, shape in shapes.items()}
    shapes |= {"0.linear_attn.A_log": (1,), "0.linear_attn.dt_bias": (1,)}
    shapes |= {"1.self_attn.q_proj.weight": (128, 64)}
    shapes |= {f"1.self_attn.{name}_norm.weight": (64,) for name in "qk"}
    rng = np.random.default_rng(1)
    for name, shape in shapes.items():
        tensors[f"model.layers.{name}"] = 0.1 * rng.standard_normal(shape, np.float32)
    tensors["model.layers.0.linear_attn.out_proj.weight"] = np.zeros((64, 128), np.float32)
    save_file(tensors, model / "model.safetensors", {"format": "pt"})


@pytest.fixture(
    scope="module",
    params=[(kind, name) for kind in ("dense", "hybrid") for name in REPLIES],
    ids="-".join,
)
def agent_server(request, tmp_path_factory):
    kind, name = request.param
    cue, *reply = REPLIES[name]
    scripts = {cue: reply} | {marker: [] for marker in MARKERS}
    model = write_scripted_model(tmp_path_factory.mktemp(kind), scripts)
    (model / "chat_template.jinja").write_text(OWN_TEMPLATE if name == "own" else template(name))
    if kind == "hybrid":
        make_hybrid(model)
    token = Tokenizer.from_file(str(model / "tokenizer.json")).token_to_id
    with Server(model, "--threads", 1) as server:
        server.without_calls = {"logit_bias": {token(reply[2]): -100, token("<end>"): 1}}
        server.drops_reasoning = name != "own"
        yield server


@pytest.mark.parametrize("api", APIS)
def test_each_turn_finds_the_last_in_the_prefix_cache(agent_server, api, record_property):
    """Five tasks of four turns: three with two calls, and an answer."""
    server, rng = agent_server, random.Random(5)
    client = api("Work step by step. " * 40, TOOLS)
    fields = client.limit(50) | {"cache_salt": api.path, "temperature": 0}
    if api is Messages:
        fields["thinking"] = {"type": "adaptive", "display": "omitted"}
    prompts, shares = [], []
    for turn in range(20):
        is_first, is_last = turn % 4 == 0, turn % 4 == 3
        if is_first:
            client.user(sentence(rng))
        if turn == 0:
            client.system("It is Monday.")
        more = server.without_calls if is_last else {}
        answer = server.post(client.path, **client.body | fields | more)
        calls = client.keep(answer)
        assert len(calls) == (0 if is_last else 2)
        if calls:
            client.results([(call_id, sentence(rng)) for call_id in calls])

        prompt, cached = client.tokens(answer["usage"])
        if turn:
            shares.append(cached / prompts[-1])
            # A template that drops reasoning rewrites the last task when the next begins. Up to
            # there, no more may be lost than a snapshot's 8 tokens and the rest of their page.
            unchanged = prompts[-4 if is_first and server.drops_reasoning else -1]
            assert cached > unchanged - 8 - 16, turn
        prompts.append(prompt)
    record_property("worst_share", min(shares))
    assert min(shares) >= 0.9, shares
