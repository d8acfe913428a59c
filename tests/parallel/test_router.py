"""Two CPU replicas behind vllm-router, started with the options that docs/parallel.md shows."""

import contextlib
import http.client
import json
import os
import random
import re
import shlex
import string
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ROOT
from support.serving import Server, eventually, free_ports, read_events, send, write_scripted_model

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
TOOL = {"name": "now", "parameters": {"type": "object"}}


def documented(command):
    """The options of the recipe's first such command, without addresses and ports."""
    recipe = (ROOT / "docs/parallel.md").read_text().partition("\n## Replicas")[2]
    line = re.search(rf"{command} ([^&\n]*)", recipe.replace("\\\n", " "))[1]
    return shlex.split(re.sub(r"--(prometheus-)?port \d+|--worker-urls( http\S+)+", "", line))


class Router(contextlib.ExitStack):
    def __init__(self, folder, replicas):
        super().__init__()
        self.port, metrics_port = free_ports(2)
        self.log = folder / "router.log"
        command = [Path(sys.executable).with_name("vllm-router"), *documented("vllm-router")]
        command += ["--port", str(self.port), "--prometheus-port", str(metrics_port)]
        command += ["--worker-urls", *(f"http://127.0.0.1:{each.port}" for each in replicas)]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | {"no_proxy": "*"}
            )
        self.enter_context(self.process)
        self.callback(self.process.kill)

    def fetch(self, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        with contextlib.closing(connection):
            response = send(connection, path, body, Content_Type="application/json").getresponse()
            return response.status, response.read().decode()

    def post(self, path, **fields):
        status, text = self.fetch(path, {"model": "any"} | fields)
        assert status == 200, text
        return read_events(text) if fields.get("stream") else json.loads(text)

    def is_ready(self):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(ConnectionRefusedError):
            return self.fetch("/health")[0] == 200


@contextlib.contextmanager
def routed(folder):
    options = *documented("millrace serve MODEL"), "--threads", 1, "--memory", "64M"
    model = write_scripted_model(folder)
    with (
        Server(model, *options) as first,
        Server(model, *options) as second,
        Router(folder, [first, second]) as router,
    ):
        eventually(router.is_ready)
        try:
            yield router, first, second
        finally:
            for replica in first, second:  # together, as each takes its --drain-delay
                if not replica.draining:
                    replica.drain()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with routed(tmp_path_factory.mktemp("routed")) as all_three:
        yield all_three


def user(text):
    return {"role": "user", "content": text}


def random_text(rng):
    return "".join(rng.choices(string.ascii_lowercase, k=600))


@contextlib.contextmanager
def endless_request(router, replicas, path, fields):
    """Keeps the replica that has this prefix busy, so that a new prompt goes to the other."""
    body = {"model": "any", "stream": True} | fields
    connection = http.client.HTTPConnection("127.0.0.1", router.port, timeout=60)
    with contextlib.closing(connection):
        response = send(connection, path, body, Content_Type="application/json").getresponse()
        assert response.status == 200
        yield
        response.close()
    for replica in replicas:  # which shows that a client's leaving reaches the replica
        replica.wait_for(num_requests_running=0)


@pytest.mark.parametrize(
    ("path", "key", "fields"),
    [
        (CHAT, "messages", {}),
        (CHAT, "messages", {"tools": [{"type": "function", "function": TOOL}]}),
        (RESPONSES, "input", {"tools": [{"type": "function"} | TOOL]}),
    ],
    ids=["chat", "tools", "responses"],
)
def test_a_conversation_stays_with_the_replica_that_has_its_prefix(cluster, path, key, fields):
    router, *replicas = cluster
    rng = random.Random(f"{path}{fields}")

    def turn(messages):
        """The replica that answered, by its metrics; and the prompt's tokens, all and cached."""
        before = [replica.metrics() for replica in replicas]
        usage = router.post(path, **{key: messages}, **fields)["usage"]
        name = "input_tokens" if path == RESPONSES else "prompt_tokens"
        n_prompt, n_cached = usage[name], usage[f"{name}_details"]["cached_tokens"]
        after = [replica.metrics() for replica in replicas]
        queries, hits = (
            [new[metric] - old[metric] for old, new in zip(before, after, strict=True)]
            for metric in ("prefix_cache_queries_total", "prefix_cache_hits_total")
        )
        assert sorted(queries) == [0, n_prompt]
        home = queries.index(n_prompt)
        assert hits[home] == n_cached
        messages += [{"role": "assistant", "content": "Hello"}, user("And? <greet>")]
        return home, n_prompt, n_cached

    chats = [[user(random_text(rng) + "<greet>")] for _ in range(2)]
    latest = [turn(chats[0])]
    with endless_request(router, replicas, path, fields | {key: [*chats[0], user("<forever>")]}):
        eventually(lambda: replicas[latest[0][0]].metrics()["num_requests_running"] == 1)
        latest.append(turn(chats[1]))
    assert {home for home, _, _ in latest} == {0, 1}

    for _ in range(3):
        for index, messages in enumerate(chats):
            home, n_before, _ = latest[index]
            latest[index] = replica, _, n_cached = turn(messages)
            assert replica == home
            assert n_cached > n_before - 16  # all the whole pages of the turn before


def test_no_request_is_lost_when_one_of_two_replicas_drains(tmp_path):
    """The router retries chat completions, but not Anthropic's messages."""
    enough = threading.Event()

    def client(seed):
        rng = random.Random(seed)
        history = random_text(rng)
        while not enough.wait(0.03):
            count, kind = rng.randint(1, 60), rng.choice(["whole", "streamed", "messages"])
            fields = {"messages": [user(f"{history}{count}<forever>")], "max_tokens": count}
            if kind == "whole":
                text = router.post(CHAT, **fields)["choices"][0]["message"]["content"]
            elif kind == "streamed":
                chunks = router.post(CHAT, stream=True, **fields)
                assert chunks[-1]["choices"][0]["finish_reason"] == "length"
                text = "".join(each["choices"][0]["delta"].get("content") or "" for each in chunks)
            else:
                text = router.post(MESSAGES, **fields)["content"][0]["text"]
            assert text.split() == ["again"] * count

    def wait_until_served(replica, count):
        def served():
            return replica.log().count(" generated=")

        wanted = served() + count
        eventually(lambda: served() >= wanted or any(each.done() for each in clients))

    # The router prefers the first of two that are equally busy.
    with routed(tmp_path) as (router, leaving, staying), ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client, seed) for seed in range(8)]
        try:
            wait_until_served(leaving, 50)
            leaving.drain()
            assert leaving.process.wait(60) == 0
            wait_until_served(staying, 100)
        finally:
            enough.set()
            for each in clients:
                each.result()


def test_render_gives_the_ids_that_a_request_would_run(cluster):
    _, replica, _ = cluster
    messages = [user("What time is it? <greet>")]
    chat = {"messages": messages, "tools": [{"type": "function", "function": TOOL}]}
    ran = replica.post("/tokenize", **chat)["tokens"]
    assert len(ran) == replica.post(CHAT, **chat)["usage"]["prompt_tokens"]
    assert replica.post(f"{CHAT}/render", **chat) == {"token_ids": ran}
    same = {"input": messages, "tools": [{"type": "function"} | TOOL]}
    assert replica.post(f"{RESPONSES}/render", **same) == {"token_ids": ran}
    for path, field in (CHAT, "messages"), (RESPONSES, "input"):
        refusal = replica.fetch(f"{path}/render", {field: []})
        assert (refusal.status, json.loads(refusal.text)["error"]["param"]) == (400, field)
