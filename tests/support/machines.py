"""Servers with several ranks, as processes to look at and to harm."""

import contextlib
import json
import os
import re
import select
import socket
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from support import PROGRAM, scripted, serving

SECRET = "sixteen bytes or more"
SECONDS = 30  # in which a failure must have ended everything


def write_random_model(folder, seed=0):
    """Two layers of two heads, with a tokenizer and a chat template."""
    folder.mkdir(exist_ok=True)
    scripted.write_scripted_model(folder)
    width, vocabulary = 128, scripted.WIDTH
    shapes = {"model.embed_tokens": (vocabulary, width), "lm_head": (vocabulary, width)}
    shapes["model.norm"] = (width,)
    for layer in ("model.layers.0", "model.layers.1"):
        for name in ("input", "post_attention"):
            shapes[f"{layer}.{name}_layernorm"] = (width,)
        for name in [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
            shapes[f"{layer}.{name}_proj"] = (width, width)
    normal = np.random.default_rng(seed).standard_normal
    tensors = {
        f"{name}.weight": normal(shape, np.float32) / 8 + np.float32(len(shape) == 1)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 2}
    return serving.write_config(folder, vocab_size=vocabulary, num_hidden_layers=2, **sizes)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def read_proc(pid, name):
    """Empty once the process has gone."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except OSError:
        return ""


def is_running(pid):
    """An orphan may stay a zombie, where process 1 does not reap."""
    return read_proc(pid, "stat").rpartition(") ")[2][:1] not in {"", "Z"}


def find_ranks(parent):
    """Their process ids, by rank."""
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        if match := re.match(rf"\d+ \(millrace-r(\d+)\) . {parent} ", read_proc(pid, "stat")):
            found[int(match[1])] = int(pid)
    return found


def listening_addresses(pid):
    """Where the process accepts IPv4 and IPv6 connections; the latter stay in hexadecimal."""
    held = set()
    for entry in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            held.add(os.readlink(entry))
    found = set()
    for line in (read_proc(pid, "net/tcp") + read_proc(pid, "net/tcp6")).splitlines():
        _, local, _, state, *rest = line.split()
        if state == "0A" and f"socket:[{rest[5]}]" in held:
            host, port = local.split(":")
            host = socket.inet_ntoa(bytes.fromhex(host)[::-1]) if len(host) == 8 else host
            found.add((host, int(port, 16)))
    return found


class Machine(serving.Server):
    """`millrace serve`, which is not waited for. Leaving the block kills it."""

    def __init__(self, model, *options, device="cpu", prefix=(), env=None):
        self.errors = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.ranks = {}
        usual = ("--port", 0, "--device", device, "--threads", 1, "--max-batch", 2)
        self.process = subprocess.Popen(
            [*prefix, PROGRAM, "serve", model, *map(str, usual + options)],
            stdout=subprocess.PIPE,
            stderr=self.errors,
            env=os.environ | {"MILLRACE_CLUSTER_SECRET": SECRET} | (env or {}),
        )

    def __exit__(self, *failure):
        self.process.kill()
        self.process.communicate()
        self.errors.close()

    def await_ranks(self, count):
        def are_there():
            assert self.process.poll() is None, self.log()
            self.ranks = find_ranks(self.process.pid)
            return len(self.ranks) == count

        serving.eventually(are_there)
        return self

    def await_ready(self):
        assert select.select([self.process.stdout], [], [], 120)[0], self.log()
        ready = re.fullmatch(rb"Listening on http://[\d.]+:(\d+)\n", self.process.stdout.readline())
        assert ready, self.log()
        self.port = int(ready[1])
        self.ranks = find_ranks(self.process.pid)
        return self

    def chat(self):
        messages = [{"role": "user", "content": "Why is the sky blue?"}]
        fields = {"temperature": 0, "max_tokens": 24, "ignore_eos": True, "logprobs": True}
        reply = self.post("/v1/chat/completions", messages=messages, **fields)
        tokens = reply["choices"][0]["logprobs"]["content"]
        return [json.dumps(token["bytes"]) for token in tokens], [t["logprob"] for t in tokens]

    def assert_ends(self, status, pattern=""):
        assert self.process.wait(SECONDS) == status, self.log()
        assert re.search(pattern, self.log()), self.log()
        assert not any(map(is_running, self.ranks.values()))
