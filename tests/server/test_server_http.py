"""HTTP itself: paths, framing, and the ways in which a connection ends."""

import contextlib
import http.client
import json
import random
import socket

import pytest
from support.serving import (
    ENDLESS,
    PLAIN,
    SHORT,
    TINY,
    Server,
    raw_post,
    read_error,
    read_events,
    send,
    statuses,
    write_config,
)

BODY = json.dumps(SHORT).encode()
POST = b"POST /v1/completions HTTP/1.1\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
HEALTH = b"GET /health HTTP/1.1\r\n\r\n"
NAMES = ["small", "org/a model", "/models/é/"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_config(tmp_path_factory.mktemp("tiny"))
    names = [f"--served-model-name={name}" for name in NAMES]
    with Server(model, *TINY, "--max-body", "1M", "--max-batch", 1, *names) as server:
        yield server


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


def test_requests_sent_ahead_and_older_clients(server):
    with server.socket() as connection:
        connection.sendall(raw_post(SHORT))
        connection.sendall(raw_post(SHORT, extra="Expect: 100-continue\r\n"))
        connection.sendall(raw_post(SHORT | {"stream": True}, "1.0", "Connection: keep-alive\r\n"))
        text = connection.makefile().read()
    assert (
        text.count(" 200 OK") == 3 and text.count('"length"') == 3 and text.endswith("[DONE]\n\n")
    )


@pytest.mark.parametrize(
    "path",
    [f"{PLAIN}/", f"{PLAIN}/?a=b", "/v1//completions", f"/{PLAIN}", f"HTTP://localhost{PLAIN}"],
)
def test_other_spellings_of_a_path(server, path):
    assert statuses(server.exchange(raw_post(SHORT).replace(PLAIN.encode(), path.encode()))) == [
        200
    ]


def test_models_by_name(server):
    assert [server.client.models.retrieve(name).id for name in NAMES] == NAMES
    for path, name in (
        ("small/", "small"),
        ("org/a%20model", NAMES[1]),
        ("/models/%c3%A9/", NAMES[2]),
    ):
        assert json.loads(server.fetch(f"/v1/models/{path}").text)["id"] == name
    assert len(json.loads(server.fetch("/v1/models/").text)["data"]) == 3
    for path in "large", "Small", "small%00", "org", "org/a+model", "%ff":
        response = server.fetch(f"/v1/models/{path}")
        assert (response.status, json.loads(response.text)["error"]["code"]) == (
            404,
            "model_not_found",
        )


def test_a_compressed_body_is_refused_by_name(server):
    for coding in "gzip", "identity, br", "\xff":
        response = server.fetch(PLAIN, BODY, Content_Encoding=coding)
        assert response.status == 415 and "Content-Encoding" in response.text
    assert server.fetch(PLAIN, BODY, Content_Encoding="Identity").status == 200


FAULTS = [
    (POST + b"Content-Length: 2\r\nContent-Length: 3\r\n\r\n{}", 400, "differ"),
    (POST + b"Content-Length: 2, 3\r\n\r\n{}", 400, "differ"),
    *(
        (POST + b"Content-Length: %s\r\n\r\n{}" % length, 400, "Content-Length is not")
        for length in [b"", b"-2", b"+2", b"0x2", b"2.0", b"2 2", b"2,"]
    ),
    (POST + b"Content-Length: 18446744073709551618\r\n\r\n{}", 413, "larger"),
    (POST + b"Content-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n", 400, "both"),
    (POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n", 400, "Transfer-Encoding"),
    (POST + b"Transfer-Encoding: chunked\r\n" * 2 + b"\r\n", 400, "Transfer-Encoding"),
    (CHUNKED.replace(b"1.1", b"1.0"), 400, "HTTP/1.0"),
    *((CHUNKED + size + b"\r\n", 400, "size") for size in [b"", b"0x2", b"-2", b" 2", b"2 2"]),
    (CHUNKED + b"10000000000000002\r\n{}\r\n", 413, "larger"),
    (CHUNKED + (b"80000\r\n" + b" " * 0x80000 + b"\r\n") * 3, 413, "larger"),
    (CHUNKED + b"1\r\n{}\r\n0\r\n\r\n", 400, "longer than its size"),
    (CHUNKED + b"2;a\n{}\r\n0\r\n\r\n", 400, "CR LF"),
    (CHUNKED + b"0\r\n", 400, "a colon"),
    (CHUNKED + b"0\r\n" + b"A: b\r\n" * 11_000, 400, "65536"),
    (POST + b"Content-Length : 2\r\n\r\n{}", 400, "a colon"),
    (POST + b"A: b\r\n Content-Length: 2\r\n\r\n{}", 400, "folded"),
    (POST + b"A: b\rContent-Length: 2\r\n\r\n{}", 400, "control character"),
    (POST + b"Host: localhost\0.example\r\n\r\n", 400, "control character"),
    (POST + b"Host: localhost\r\nHost: pages.example\r\n\r\n", 400, "two Host"),
    (POST + b"Expect: more\r\n\r\n", 417, "100-continue"),
    (b"GET http://localhost@pages.example/ HTTP/1.1\r\n\r\n", 400, "user name"),
    (b"GET health HTTP/1.1\r\n\r\n", 400, "neither a path"),
    (b"GET /a b HTTP/1.1\r\n\r\n", 400, "first line"),
    (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505, "HTTP/1.1"),
    (b"\x16\x03\x01", 400, "TLS"),
    (POST + b"Content-Length: 999\r\n\r\n{}", 400, "ended before"),
]


@pytest.mark.parametrize(("request_", "status", "cause"), FAULTS, ids=[f[2] for f in FAULTS])
def test_a_fault_in_framing_is_named_and_nothing_after_it_is_read(server, request_, status, cause):
    answers = server.exchange(request_ + HEALTH)
    assert statuses(answers) == [status]
    assert cause in json.loads(answers.partition(b"\r\n\r\n")[2])["error"]["message"]


@pytest.mark.parametrize("method", [b"GET", b"HEAD", b"OPTIONS", b"TRACE"])
@pytest.mark.parametrize("framing", [b"Content-Length: 24", b"Transfer-Encoding: chunked"])
def test_a_body_that_is_not_wanted_is_never_taken_for_a_request(server, method, framing):
    answers = server.exchange(b"%s /health HTTP/1.1\r\n%s\r\n\r\n%s" % (method, framing, HEALTH))
    assert statuses(answers) == [200 if method in (b"GET", b"HEAD") else 405]
    assert b"Connection: close" in answers


def test_every_valid_framing_however_it_is_cut(server):
    length = b"content-length:\t%d \r\n" % len(BODY)
    chunks = b'1;note="a;b"\r\n%s\r\n00%X ;x\r\n%s\r\n0\r\n' % (BODY[:1], len(BODY) - 1, BODY[1:])
    requests = [
        raw_post(SHORT) + b"\r\n",
        CHUNKED + chunks + b"\r\n",
        CHUNKED + chunks + b"Origin: null\r\nContent-Length: 5\r\n\r\n",
        POST + length * 2 + b"\r\n" + BODY,
        raw_post(SHORT).replace(b"\r", b"") + b"\n",
        raw_post(SHORT, "1.0", "Connection: Keep-Alive\r\n"),
        raw_post(SHORT, extra="Connection: TE, close\r\n"),
    ]
    ids = str(server.post(PLAIN, **SHORT)["choices"][0]["token_ids"]).replace(" ", "").encode()
    rng = random.Random(0)
    for longest in 1, 30, 3000:
        data = b"".join(requests) + HEALTH
        with server.socket() as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data:
                data = data[connection.send(data[: rng.randint(1, longest)]) :]
            answers = connection.makefile("rb").read()
        assert statuses(answers) == [200] * len(requests) and answers.count(ids) == len(requests)


def test_a_client_is_told_to_continue_only_if_its_body_is_wanted(server):
    head, _, body = raw_post(SHORT, extra="Expect: 100-Continue\r\n").partition(b"\r\n\r\n")
    for sent, status in (head.replace(b"/v1", b"/v2"), 404), (head + b"000000", 413), (head, 100):
        with server.socket() as connection, connection.makefile("rb") as answers:
            connection.sendall(sent + b"\r\n\r\n")
            assert statuses(answers.readline()) == [status]
            if status == 100:
                connection.sendall(body)
                assert statuses(answers.readline() + answers.readline()) == [200]


def half_close(server, body, version, after_the_head):
    """A request that waits behind another, from a client that has no more to send."""
    connection = server.socket()
    connection.sendall(raw_post(body, version, "Connection: close\r\n"))
    server.wait_for(num_requests_waiting=1)
    seen = connection.recv(4096) if after_the_head else b""
    connection.shutdown(socket.SHUT_WR)
    return connection, seen + connection.recv(1)  # which the server writes to see if we are there


@pytest.mark.parametrize("version", ["1.1", "1.0"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_has_no_more_to_send_is_answered_until_it_leaves(server, stream, version):
    body = SHORT | {"stream": stream}
    with contextlib.closing(send(server.connect(), PLAIN, ENDLESS)):
        server.wait_for(num_requests_running=1)
        leaving, _ = half_close(server, body, version, stream)
        leaving.close()
        server.wait_for(num_requests_waiting=0)
        staying, seen = half_close(server, body, version, stream)
    near, far = socket.socketpair()
    with staying, near, http.client.HTTPResponse(near) as response:
        with far:
            far.sendall(seen + staying.makefile("rb").read())
        response.begin()
        text = response.read().decode().lstrip("\n")
    assert response.status == 200
    chunks = read_events(text) if stream else [json.loads(text)]
    assert sum(len(chunk["choices"][0]["token_ids"]) for chunk in chunks) == 4
