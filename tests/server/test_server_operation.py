"""Starting, limits, metrics, logs and shutting down, mostly on a tiny model with no tokenizer."""

import contextlib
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
from support import refusal
from support.serving import (
    ENDLESS,
    PLAIN,
    SHORT,
    TINY,
    Server,
    eventually,
    raw_post,
    read_error,
    read_events,
    send,
    write_config,
    write_scripted_model,
)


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
        (b'{"prompt": "\\ud80g"}', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"a":' + b"[" * 100_000, "128 deep"),
    ],
    ids=range(6),
)
def test_bodies_that_are_not_requests(server, body, cause):
    response = server.fetch(PLAIN, body)
    assert response.status == 400 and cause in json.loads(response.text)["error"]["message"]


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


def test_without_descriptors_a_connection_waits_until_another_closes(model):
    with Server(model, *TINY) as server:
        limit = len(list(Path(f"/proc/{server.process.pid}/fd").iterdir())) + 2
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (limit, limit + 64))
        for connection in [send(server.connect(), "/health") for _ in range(10)]:
            assert connection.getresponse().status == 200
            connection.close()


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
        with pytest.raises(openai.BadRequestError, match=r"length is \d+ tokens.* 20000") as caught:
            server.client.completions.create(model="", prompt=[1] * 20000)
        assert caught.value.code == "context_length_exceeded"
        longest = server.client.models.list().data[0].max_model_len
        assert f"Context: {longest} tokens, as the cache cannot hold 200000" in server.log()
        assert longest < 20000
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
    with Server(model, *TINY, "--speculate", "ngram", "--fixed-drafts") as server:
        server.post(PLAIN, **SHORT | {"prompt": [5, 5, 5], "max_tokens": 7, "logit_bias": {5: 100}})
        metrics = server.metrics()
    names = ("drafts", "draft_tokens", "accepted_tokens")
    assert [metrics[f"spec_decode_num_{name}_total"] for name in names] == [1, 4, 4]


def test_the_log_gives_reasons_and_holds_no_prompt(tmp_path):
    template = tmp_path / "picky.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.content }}"
        "{{ raise_exception('Not this: ' + m.content) if 'private' in m.content }}{% endfor %}"
    )
    with Server(write_scripted_model(tmp_path), "--template", template) as server:
        server.post(PLAIN, prompt=[123, 234], max_tokens=1)
        server.fetch(PLAIN, {"prompt": "private", "n": "two"})
        server.fetch(PLAIN, {"prompt": "a", "logit_bias": {'\n\x1b[2J\x9b" 200': 1}})
        chat = {"messages": [{"role": "user", "content": "private"}]}
        assert "Not this: private" in server.fetch("/v1/chat/completions", chat).text
        server.fetch(PLAIN, {"prompt": "<broken>", "stream": True})
        server.exchange(b"GET /a\xc2\x9b%0Ab?key=private HTTP/1.0\r\n\r\n")
        server.exchange(b"GET / HTTP/1.1\r\nAuthorization Bearer private\r\n\r\n")
    assert "private" not in server.log() and "123, 234" not in server.log()
    assert re.fullmatch(r"[ -~\n]+", server.log())
    expected = [
        r"POST /v1/completions 200 \S+ id=\S+ prompt=2 cached=0 generated=1",
        r'POST /v1/completions 400 \S+ reason="n must be an integer.*"',
        r'POST /v1/completions 400 \S+ reason="logit_bias .*\\x0a\\x1b\[2J\\xc2\\x9b\\" 200.*"',
        r'POST /v1/chat/completions 400 \S+ reason="messages\[0\]: chat template: line 1"',
        r'POST /v1/completions 200 .* failed=500 reason=".*finite.*"',
        r'GET /a%C2%9B%0Ab 404 \S+ reason="there is no such path.*"',
        r'GET / 400 \S+ reason=".*a name, a colon and a value"',
    ]
    lines = server.log().splitlines()[3:]  # after the device, the context and the cache
    for line, pattern in zip(lines, expected, strict=True):
        assert re.fullmatch(rf"\S+Z 127.0.0.1 {pattern}", line)


def test_a_log_that_nobody_reads_holds_nothing_up(model):
    with Server(model, *TINY, stderr=subprocess.PIPE) as server:
        assert all(server.fetch("/" + "x" * 200).status == 404 for _ in range(400))


def test_the_start_names_the_device_the_context_and_the_cache(model, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with Server(model, *TINY, "--context", 640, "--device", "auto") as server:
        device, context, cache, ids = server.log().splitlines()
    assert re.fullmatch(r"Device: CPU .* \(no GPU is used: .+\)", device)
    assert context == "Context: 640 tokens"
    assert re.fullmatch(r"KV cache: [1-9][\d.]* MiB", cache) and "token ids" in ids


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("tokenizer.json", '{"model": {"type": "BPE", "vo', "tokenizer.json"),
        ("tokenizer_config.json", '{"chat_template": "{{ a', "tokenizer_config.json"),
        ("chat_template.jinja", "{% for message in %}", "template"),
        ("given.jinja", "{% for message in %}", "template"),
        ("given.jinja", "chatml", "template"),
    ],
)
def test_text_that_cannot_be_used_stops_the_start(tmp_path, name, text, cause):
    (write_scripted_model(tmp_path) / name).write_text(text)
    options = ("--template", tmp_path / name) if name == "given.jinja" else ()
    # Loading the weights would fail too, for want of memory, if it came first.
    assert cause in refusal("serve", tmp_path, "--port", 0, "--memory", "1K", *options)


def test_a_model_without_a_template_serves_completions(tmp_path):
    (write_scripted_model(tmp_path) / "tokenizer_config.json").write_text("{}")
    with Server(tmp_path) as server:
        assert "no chat template" in server.log()
        assert server.post(PLAIN, prompt="<second end>")["choices"][0]["text"] == "Bye"
        chat = {"messages": [{"role": "user", "content": "Hi"}]}
        response = server.fetch("/v1/chat/completions", chat)
        assert response.status == 400 and "no chat template" in response.text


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


def test_sigterm_does_not_wait_for_a_step_whose_client_has_left(tmp_path):
    """The step would take many minutes."""
    model = write_config(
        tmp_path,
        num_hidden_layers=64,
        head_dim=16,
        num_attention_heads=16,
        num_key_value_heads=1,
        max_position_embeddings=32_008,
    )
    with Server(model, *TINY, "--max-batch", 1, "--prefill-chunk", 32_000) as server:
        connection = send(server.connect(), PLAIN, SHORT | {"prompt": [5] * 32_000})
        server.wait_for(num_requests_running=1)
        connection.close()
    assert " 499 " in server.log()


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
    """More memory lets the body get further: from the socket into the JSON reader."""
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
