"""Many clients at once, each of which knows what its answer must be."""

import contextlib
import http.client
import itertools
import json
import os
import random
import re
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.serving import Server, eventually, read_events, send, write_config

PLAIN = "/v1/completions"
# The cache becomes resident as it is first used, so it is small enough to fill early.
TINY = (
    "--random-weights",
    "--threads",
    1,
    "--max-batch",
    64,
    "--prefill-chunk",
    128,
    "--context",
    512,
    "--memory",
    "3M",
)


def make_cases(server, count=100):
    """Seeded requests that share prefixes, with the tokens that each gets when it is alone."""
    rng = random.Random(0)
    stems = [rng.choices(range(300), k=40) for _ in range(4)]
    cases = []
    for seed in range(count):
        prompt = rng.choice(stems)[: rng.randint(1, 40)] + rng.choices(range(300), k=3)
        body = {"prompt": prompt, "seed": seed, "temperature": 1, "max_tokens": rng.randint(1, 12)}
        cases.append((body, server.post(PLAIN, **body)["choices"][0]["token_ids"]))
    assert len({tuple(ids) for _, ids in cases}) > 0.9 * count
    return cases


def check_one(connection, cases, rng):
    body, expected = rng.choice(cases)
    stream = rng.random() < 0.5
    response = send(connection, PLAIN, body | {"stream": stream}).getresponse()
    text = response.read().decode()
    assert response.status == 200, text
    chunks = read_events(text) if stream else [json.loads(text)]
    assert [id for chunk in chunks for id in chunk["choices"][0]["token_ids"]] == expected


def walk_away(connection, cases, rng):
    """At once, or when the reply has begun."""
    stream = rng.random() < 0.7
    send(
        connection,
        PLAIN,
        rng.choice(cases)[0] | {"stream": stream, "max_tokens": 300, "ignore_eos": True},
    )
    if stream and rng.random() < 0.7:
        with connection.getresponse() as response:
            assert response.readline().startswith(b"data: ")
    connection.close()


def resident_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) << 10


def test_ten_thousand_requests_of_which_a_fifth_are_abandoned(tmp_path, monkeypatch):
    # Each of malloc's arenas reaches its own high-water mark slowly, which looks like a leak.
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    with Server(write_config(tmp_path), *TINY) as server:
        cases = make_cases(server)

        def run(numbers):
            rng = random.Random(numbers[0])
            with contextlib.closing(server.connect()) as connection:
                for number in numbers:
                    (check_one if number % 5 else walk_away)(connection, cases, rng)

        resident = []
        with ThreadPoolExecutor(64) as pool:
            for start in range(0, 10_000, 2500):
                list(pool.map(run, [range(start + i, start + 2500, 64) for i in range(64)]))
                server.wait_for(
                    num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0
                )
                resident.append(resident_bytes(server))
        sanitized = "san.so" in Path(f"/proc/{server.process.pid}/maps").read_text()
    assert server.log().count("POST /v1/completions") == 10_000 + len(cases)
    # A leak grows in every quarter. One quarter alone may grow when the server's thread is starved:
    # events queue up, and malloc keeps that memory.
    growth = min(after - before for before, after in itertools.pairwise(resident))
    # Sanitizers keep freed memory, and report leaks themselves at the exit.
    assert sanitized or growth / 2500 < 200, resident


HAPROXY = """
defaults
    mode http
    timeout connect 5s
    timeout client 60s
    timeout server 60s
    retries 3
    retry-on conn-failure empty-response
    option redispatch 1
listen millrace
    bind fd@{descriptor}
    balance leastconn
    option httpchk GET /health
    server one 127.0.0.1:{ports[0]} check inter 1s
    server two 127.0.0.1:{ports[1]} check inter 1s
"""


@contextlib.contextmanager
def haproxy(folder, *servers):
    program = shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        pytest.skip("haproxy is not installed")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = folder / "haproxy.cfg"
        config.write_text(
            HAPROXY.format(descriptor=listener.fileno(), ports=[s.port for s in servers])
        )
        with subprocess.Popen(
            [program, "-db", "-n", "200", "-f", config], pass_fds=[listener.fileno()]
        ) as process:
            try:
                yield listener.getsockname()[1]
            finally:
                process.terminate()


def test_no_request_is_lost_when_one_of_two_replicas_drains(tmp_path):
    model = write_config(tmp_path)
    with Server(model, *TINY) as staying, Server(model, *TINY) as leaving:
        cases = make_cases(staying, 20)
        enough = threading.Event()

        def run(seed):
            rng = random.Random(seed)
            with contextlib.closing(
                http.client.HTTPConnection("127.0.0.1", port, timeout=60)
            ) as connection:
                while not enough.is_set():
                    check_one(connection, cases, rng)

        def served(server):
            return server.log().count("POST /v1/completions 200")

        with haproxy(tmp_path, staying, leaving) as port, ThreadPoolExecutor(16) as pool:
            clients = [pool.submit(run, seed) for seed in range(16)]
            try:
                eventually(lambda: served(leaving) > 200)
                leaving.drain()
                assert leaving.process.wait(60) == 0
                before = served(staying)
                eventually(lambda: served(staying) > before + 200)
            finally:
                enough.set()
                for client in clients:
                    client.result()
