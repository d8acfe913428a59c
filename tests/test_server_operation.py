"""Limits, access, metrics, logs and shutting down, on a tiny random model without a tokenizer."""

import contextlib
import http.client
import json
import re
import resource
import signal
import socket
import subprocess
import time
from pathlib import Path

import openai
import pytest
from serving import Server, eventually, openai_client, read_events, send, write_config
from support import refusal

PLAIN = "/v1/completions"
SHORT = {"prompt": [5, 6, 7], "max_tokens": 4, "ignore_eos": True, "seed": 1}
ENDLESS = SHORT | {"max_tokens": 150_000}
TINY = ("--random-weights", "--threads", 1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def server(model):
    limits = ("--max-body", "1M", "--max-batch", 2, "--max-queue", 1)
    with Server(model, *TINY, *limits, "--served-model-name", 'a"b\\') as server:
        yield server


@pytest.fixture(scope="module")
def impatient(model):
    """Kept apart, because on a busy machine any client may be this slow."""
    with Server(model, *TINY, "--client-timeout", 1, "--max-batch", 2) as server:
        yield server


def read_error(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())["error"]["message"]


def raw_post(body, version="1.1", extra=""):
    data = json.dumps(body)
    head = f"POST {PLAIN} HTTP/{version}\r\nHost: x\r\n{extra}Content-Length: {len(data)}"
    return f"{head}\r\n\r\n{data}".encode()


def test_without_a_tokenizer_each_token_is_a_chunk_of_ids(server):
    ids = server.post(PLAIN, **SHORT)["choices"][0]["token_ids"]
    chunks = server.post(PLAIN, **SHORT, stream=True, logprobs=1)
    assert [chunk["choices"][0]["token_ids"] for chunk in chunks] == [[id] for id in ids] + [[]]
    response = server.fetch(PLAIN, {"prompt": "text"})
    assert response.status == 400 and "tokenizer.json" in response.text


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"a":' + b"[" * 100_000, "128 deep"),
    ],
    ids=range(6),
)
def test_bodies_that_are_not_requests(server, body, cause):
    response = server.fetch(PLAIN, body)
    assert response.status == 400 and cause in json.loads(response.text)["error"]["message"]


def test_paths_and_methods(server):
    asked = [
        ("GET", "/v2"),
        ("GET", PLAIN),
        ("POST", "/health"),
        ("OPTIONS", PLAIN),
        ("DELETE", "/v1/models/x"),
    ]
    responses = [server.fetch(path, method=method) for method, path in asked]
    assert [response.status for response in responses] == [404, 405, 405, 405, 405]
    assert all(json.loads(response.text)["error"]["message"] for response in responses)
    with contextlib.closing(server.connect()) as connection:
        for method in ["HEAD", "GET"]:
            response = send(connection, "/health?x=1", method=method).getresponse()
            assert (response.status, bool(response.read())) == (200, method == "GET")


def test_a_body_that_is_too_large(server):
    response = server.fetch(PLAIN, b" " * (20 << 20))
    assert response.status == 413 and "1048576" in json.loads(response.text)["error"]["message"]
    with server.socket() as connection:  # no need to send it
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n")
        assert read_error(connection)[0] == 413


@pytest.mark.parametrize(
    "text", [b"nonsense\r\n\r\n", b"GET / HTTP/1.1\r\nA: " + b"a" * 70_000], ids=["words", "header"]
)
def test_what_is_not_http(server, text):
    with server.socket() as connection:
        connection.sendall(text)
        assert read_error(connection)[0] == 400


def test_a_client_that_trickles_or_says_nothing_is_let_go(impatient):
    with impatient.socket() as slow, impatient.socket() as silent:
        for byte in raw_post(SHORT)[:15]:
            slow.sendall(bytes([byte]))
            time.sleep(0.1)
        assert read_error(slow) == (408, "the request did not arrive within 1 seconds")
        assert silent.recv(1) == b""


def test_a_client_that_stops_reading_is_let_go(impatient):
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", impatient.port))
        connection.sendall(raw_post(ENDLESS | {"stream": True, "logprobs": 20, "n": 2}))
        impatient.wait_for(num_requests_running=2)
        impatient.wait_for(num_requests_running=0)


def test_a_client_that_reads_late_loses_nothing(model):
    with Server(model, *TINY) as server, contextlib.closing(server.connect()) as connection:
        send(
            connection, PLAIN, SHORT | {"stream": True, "logprobs": 20, "n": 100, "max_tokens": 150}
        )
        server.wait_for(generation_tokens_total=15_000)
        assert len(read_events(connection.getresponse().read().decode())) == 15_100


def test_requests_sent_ahead_and_older_clients(server):
    with server.socket() as connection:
        connection.sendall(raw_post(SHORT))
        connection.sendall(raw_post(SHORT, extra="Expect: 100-continue\r\n"))
        connection.sendall(raw_post(SHORT | {"stream": True}, "1.0", "Connection: keep-alive\r\n"))
        text = connection.makefile().read()
    assert (
        text.count(" 200 OK") == 3 and text.count('"length"') == 3 and text.endswith("[DONE]\n\n")
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_leaving_frees_everything(server, stream):
    aborted = server.metrics()['request_success_total finished_reason="abort"']
    connections = [send(server.connect(), PLAIN, ENDLESS | {"stream": stream}) for _ in range(3)]
    server.wait_for(num_requests_running=2, num_requests_waiting=1)
    response = server.fetch(PLAIN, SHORT)
    assert (response.status, response.headers["Retry-After"]) == (503, "1")
    for connection in connections:
        connection.close()
    server.wait_for(num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0)
    assert server.metrics()['request_success_total finished_reason="abort"'] == aborted + 3


def test_a_wait_in_the_queue_is_not_the_clients_fault(impatient):
    blocker = send(impatient.connect(), PLAIN, ENDLESS | {"n": 2})
    impatient.wait_for(num_requests_running=2)
    with contextlib.closing(send(impatient.connect(), PLAIN, SHORT)) as patient:
        time.sleep(1.3)
        blocker.close()
        assert patient.getresponse().status == 200


def test_a_prompt_that_the_cache_cannot_hold_is_refused_at_once(tmp_path):
    model = write_config(tmp_path, num_hidden_layers=32, head_dim=128, num_attention_heads=2)
    with Server(model, *TINY, "--memory", "100M", "--max-batch", 2) as server:
        with pytest.raises(openai.BadRequestError, match=r"20000 tokens.* \d+") as caught:
            server.client.completions.create(model="", prompt=[1] * 20000)
        assert caught.value.code == "context_length_exceeded"
        assert server.post(PLAIN, **SHORT)["usage"]["completion_tokens"] == 4


def test_metrics_count_a_request(server):
    before = server.metrics()
    server.post(PLAIN, **SHORT)
    grown = {name: value - before[name] for name, value in server.metrics().items()}
    expected = {
        "prompt_tokens_total": 3,
        "generation_tokens_total": 4,
        "request_generation_tokens_sum": 4,
        'request_prompt_tokens_bucket le="2"': 0,
        'request_prompt_tokens_bucket le="5"': 1,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 3,
        'e2e_request_latency_seconds_bucket le="+Inf"': 1,
        'request_success_total finished_reason="length"': 1,
    }
    assert {name: grown[name] for name in expected} == expected
    assert 0 < grown["time_to_first_token_seconds_sum"] <= grown["e2e_request_latency_seconds_sum"]


def test_metrics_count_drafts(model):
    with Server(model, *TINY, "--speculate", "ngram") as server:
        server.post(PLAIN, **SHORT | {"prompt": [5, 5, 5], "max_tokens": 7, "logit_bias": {5: 100}})
        metrics = server.metrics()
    names = ("drafts", "draft_tokens", "accepted_tokens")
    assert [metrics[f"spec_decode_num_{name}_total"] for name in names] == [1, 4, 4]


def test_the_key_origins_and_the_log(model):
    page = "https://app.example"
    with Server(model, *TINY, "--allow-origin", page, key="sesame") as server:
        for wrong in ["sesam", "sesamee", "sesamesesame"]:
            with (
                openai_client(server.port, wrong) as client,
                pytest.raises(openai.AuthenticationError),
            ):
                client.models.list()
        assert [server.fetch(path).status for path in ["/health", "/metrics"]] == [200, 401]
        server.client.completions.create(model="", prompt=[123, 234], max_tokens=1)

        allowed = server.fetch(PLAIN, method="OPTIONS", Origin=page)
        assert (allowed.status, allowed.headers["Access-Control-Allow-Origin"]) == (204, page)
        assert (
            "Access-Control-Allow-Origin" not in server.fetch("/health", Origin=page + "s").headers
        )
        with server.socket() as connection:
            connection.sendall(b"GET /a%0Ab?key=sesame HTTP/1.0\r\n\r\n")
            assert read_error(connection)[0] == 401
    lines = server.log().splitlines()
    assert len(lines) == 9 and "sesam" not in server.log() and "123, 234" not in server.log()
    assert " POST /v1/completions 200 " in lines[5] and lines[5].endswith(
        " prompt=2 cached=0 generated=1"
    )


def test_cors_is_off_unless_asked_for(server):
    assert (
        "Access-Control-Allow-Origin"
        not in server.fetch("/health", Origin="https://app.example").headers
    )


def test_a_log_that_nobody_reads_holds_nothing_up(model):
    with Server(model, *TINY, stderr=subprocess.PIPE) as server:
        assert all(server.fetch("/" + "x" * 200).status == 404 for _ in range(400))


def test_an_open_address_without_a_key_is_warned_of(tmp_path):
    """The model is missing, so nothing ever listens."""
    arguments = ("serve", tmp_path, "--port", 0, "--host")
    assert "--api-key" in refusal(*arguments, "0.0.0.0")
    assert "--api-key" not in refusal(*arguments, "0.0.0.0", "--api-key", "k")
    assert "--api-key" not in refusal(*arguments, "127.0.0.1")
    assert "empty" in refusal("serve", tmp_path, "--api-key", "", status=2)


def test_a_port_in_use(server, model):
    assert "in use" in refusal("serve", model, "--port", server.port)


def is_refusing(server):
    try:
        server.socket().close()
    except ConnectionError:
        return True
    return False


def test_sigterm_drains(model):
    with Server(model, *TINY, "--max-batch", 1) as server:
        blocker = send(server.connect(), PLAIN, ENDLESS)
        server.wait_for(num_requests_running=1)
        queued = [send(server.connect(), PLAIN, SHORT | {"stream": s}) for s in (False, True)]
        server.wait_for(num_requests_waiting=2)
        with server.socket() as half_sent:
            half_sent.sendall(b"GET /health HTTP/1.1\r\n")
            assert server.fetch("/health").status == 200
            server.drain()
            eventually(lambda: is_refusing(server))
            half_sent.sendall(b"\r\n")
            assert read_error(half_sent) == (503, "the server is shutting down")
        blocker.close()
        whole, streamed = (connection.getresponse() for connection in queued)
        assert whole.headers["Connection"] == "close"
        assert json.load(whole)["usage"]["completion_tokens"] == 4
        assert len(read_events(streamed.read().decode())) == 5


def test_a_drain_answers_those_who_wait_to_be_accepted(model):
    with Server(model, *TINY) as server:
        server.process.send_signal(signal.SIGSTOP)
        server.drain()
        waiting = [send(server.connect(), PLAIN, SHORT) for _ in range(20)]
        server.process.send_signal(signal.SIGCONT)
        assert [connection.getresponse().status for connection in waiting] == [200] * 20


def test_a_second_signal_does_not_wait(model):
    with Server(model, *TINY, status=1) as server:
        connection = send(server.connect(), PLAIN, ENDLESS)
        server.wait_for(num_requests_running=1)
        server.drain()
        eventually(lambda: is_refusing(server))
        server.drain()
    connection.close()
    assert "second signal" in server.log()


@pytest.mark.parametrize("spare_mib", [4, 40, 70])
def test_a_request_that_memory_cannot_hold(spare_mib, model):
    """More memory lets the body get further: into libevent, out of it, and into the parser."""
    with Server(model, *TINY) as server:
        usual = server.post(PLAIN, **SHORT)["choices"]
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        cap = (int(re.search(r"VmData:\s*(\d+)", status)[1]) << 10) + (spare_mib << 20)
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))
        with server.socket() as connection:
            connection.sendall(raw_post(SHORT | {"user": "a" * (30 << 20)}))
            assert read_error(connection)[0] == 503

        def recovered():
            with contextlib.suppress(ConnectionError):
                return server.fetch("/health").status == 200

        eventually(recovered)
        assert server.post(PLAIN, **SHORT)["choices"] == usual
