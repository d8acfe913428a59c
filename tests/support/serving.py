"""A real server on loopback, and small models for it to serve."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from support import PROGRAM

PLAIN = "/v1/completions"
SHORT = {"prompt": [5, 6, 7], "max_tokens": 4, "ignore_eos": True, "seed": 1}
ENDLESS = SHORT | {"max_tokens": 150_000}
TINY = ("--random-weights", "--threads", 1)


class Server(contextlib.AbstractContextManager):
    """Leaving the block drains the server, which must then exit with `status`."""

    def __init__(self, model, *options, key=None, status=0, stderr=None):
        self.errors = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.status = status
        self.process = subprocess.Popen(
            [PROGRAM, "serve", model, "--port", "0", "--device", "cpu", *map(str, options)],
            stdout=subprocess.PIPE,
            stderr=stderr or self.errors,
            env=os.environ | ({"MILLRACE_API_KEY": key} if key else {}),
        )
        ready = re.fullmatch(rb"Listening on http://[\d.]+:(\d+)\n", self.process.stdout.readline())
        assert ready, self.log()
        self.port = int(ready[1])
        self.client = openai_client(self.port, key)

    def __exit__(self, *failure):
        self.client.close()
        if not self.draining:
            self.drain()
        try:
            assert self.process.wait(60) == self.status, self.log()
        finally:
            self.process.kill()

    draining = False

    def drain(self):
        self.draining = True
        self.process.send_signal(signal.SIGTERM)

    def log(self):
        with open(self.errors.name, errors="replace") as file:
            return file.read()

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def socket(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def exchange(self, data):
        """All that the server answers to these bytes, after which the client sends no more."""
        with self.socket() as connection:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            return connection.makefile("rb").read()

    def peak_bytes(self):
        with open(f"/proc/{self.process.pid}/status") as status:
            return int(re.search(r"VmHWM:\s+(\d+)", status.read())[1]) << 10

    def fetch(self, path, body=None, method=None, **headers):
        """The response, with its `text` read."""
        with contextlib.closing(self.connect()) as connection:
            response = send(connection, path, body, method, **headers).getresponse()
            response.text = response.read().decode()
            return response

    def post(self, path, **fields):
        """The answer to a request that must succeed: its JSON, or that of its chunks."""
        response = self.fetch(path, fields)
        assert response.status == 200, response.text
        return read_events(response.text) if fields.get("stream") else strict_json(response.text)

    def metrics(self):
        """By name, with any labels but the model's."""
        lines = self.fetch("/metrics").text.splitlines()
        rows = [
            re.fullmatch(r'vllm:(\w+)\{model_name="(?:[^"\\]|\\.)*",?(.*)\} (\S+)', line)
            for line in lines
            if line[0] != "#"
        ]
        return {f"{row[1]} {row[2]}".strip(): float(row[3]) for row in rows}

    def wait_for(self, **wanted):
        eventually(lambda: wanted.items() <= self.metrics().items())


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def openai_client(port, key=None):
    import openai  # the GPU tests use this module too, on machines that lack it

    url = f"http://127.0.0.1:{port}/v1"
    http_client = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=key or "-", max_retries=0, http_client=http_client)


def send(connection, path, body=None, method=None, **headers):
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
    return connection


def raw_post(body, version="1.1", extra=""):
    data = json.dumps(body)
    head = f"POST {PLAIN} HTTP/{version}\r\nHost: localhost\r\n{extra}Content-Length: {len(data)}"
    return f"{head}\r\n\r\n{data}".encode()


def read_error(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())["error"]["message"]


def statuses(answers):
    return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d+) ", answers)]


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def read_events(text):
    *events, done, nothing = text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") for event in events)
    return [strict_json(event.removeprefix("data: ")) for event in events]


# For write_config(): a hybrid with an MTP head.
WITH_MTP = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "mtp_num_hidden_layers": 1,
}


def write_config(folder, **overrides):
    """Enough for --random-weights."""
    config = {
        "model_type": "llama",
        "torch_dtype": "float32",
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
        "max_position_embeddings": 200_000,
        "vocab_size": 300,
        "eos_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(config | overrides))
    return folder


CALL = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'

# The tokens that follow each cue. An integer is a single byte, and no token is in two scripts.
SCRIPTS = {
    "<greet>": ["Hello", ", world", "!\u2028"],
    "<emoji>": [0xF0, 0x9F, 0x98, 0x81, " and ", 0x80, " so"],
    "<second end>": ["Bye", "<end 2>"],
    "<stop>": ["Go on. ", "END", " N", "OW", " never"],
    "<almost>": ["Go on. END", " NO"],
    "<reason>": ["<think>", "\nLet me", " see.\n", "</think>", "\n\nForty", "-two"],
    "<calls>": [
        "One moment.\n",
        CALL % ("now", "{}"),
        "\n<tool_",
        'call>\n{"name": "add", "argu',
        'ments": {"a": 1,',
        ' "b": "é"}}\n</tool_call>',
    ],
    "<broken>": ["Fine so far", "<nan>"],
    "<forever>": ["again ", "again "],
    "<other thoughts end>": ["[/THINK]", "<channel|>", "<|end|><|start|>assistant"],
}

# The prompt ends with the last message, so that a cue there decides the reply.
TEMPLATE = """{# <think> #}{{ bos_token }}{{ tools | tojson if tools }}
{{- mood }}{{ reasoning_effort if thorough }}
{%- for message in messages %}[{{ message.role }}]
{%- for call in message.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments }}
{%- endfor %}
{{- message.content or '' }}{% endfor %}"""


def byte_token(byte):
    """GPT-2's printable stand-in for a byte."""
    unprintable = [b for b in range(256) if b <= 32 or 127 <= b <= 160 or b == 173]
    return chr(256 + unprintable.index(byte) if byte in unprintable else byte)


def write_scripted_model(folder, more_scripts=()):
    """A real checkpoint in which the last token alone decides the next, by SCRIPTS. Any other is
    followed by the end. Token ids below 256 are bytes."""
    tokenizer = Tokenizer(models.BPE({byte_token(byte): byte for byte in range(256)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "<end>", "<end 2>"])
    tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    scripts = [[cue, *tokens] for cue, tokens in (SCRIPTS | dict(more_scripts)).items()]
    tokenizer.add_tokens(
        [t for script in scripts for t in script if isinstance(t, str) and "<end" not in t]
    )
    tokenizer.save(str(folder / "tokenizer.json"))

    def id_of(token):
        return token if isinstance(token, int) else tokenizer.token_to_id(token)

    width, size = 64, tokenizer.get_vocab_size()
    following = {id_of(a): id_of(b) for script in scripts for a, b in pairwise(script)}
    embedding, head = np.zeros((2, size, width), np.float32)
    embedding[:, 0] = 1
    head[id_of("<end>"), 0] = 5
    # Where a constraint masks the scripted token, another is drawn: none may lead to the NaN.
    head[[id_of(token) for token in ["<broken>", *SCRIPTS["<broken>"]]]] = -5
    for column, (token, after) in enumerate(following.items(), 1):
        embedding[token] = np.eye(width)[column]
        head[after, column] = 5
    embedding[id_of("<nan>")] = np.nan

    tensors = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{name}.weight"] = np.ones(width, np.float32)
    for name in [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{name}_proj.weight"] = np.zeros((width, width), np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    ends = [id_of("<end>"), id_of("<end 2>")]
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": ends, "do_sample": True, "temperature": 0.5})
    )
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": "<s>", "chat_template": TEMPLATE})
    )
    return write_config(folder, vocab_size=size, eos_token_id=ends[0], tie_word_embeddings=False)
