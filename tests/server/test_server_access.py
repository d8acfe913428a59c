"""Who may use the server. Foreign names appear only as the values of headers."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from support import refusal
from support.serving import (
    PLAIN,
    SHORT,
    TINY,
    Server,
    openai_client,
    read_error,
    statuses,
    write_config,
)

APP = "https://app.example"
CORS = "Access-Control-Allow-Origin"
KEY = {"Authorization": "bearer  sesame"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def server(model):
    with Server(model, *TINY, "--allow-origin", "HTTPS://App.example:443/") as server:
        yield server


@pytest.fixture(scope="module")
def locked(model):
    with Server(model, *TINY, "--api-key=earlier", "--api-key", "sesame") as server:
        yield server


@pytest.mark.parametrize("header", [{"Origin": "https://pages.example"}, {"Host": "pages.example"}])
def test_a_foreign_page_gets_nothing_from_any_route(server, model, header):
    paths = ["/", "/page.js", "/health", "/metrics", "/v1/models", "/v1/models/x", "/nowhere"]
    asked = [(path, None, method) for path in [*paths, PLAIN] for method in ("GET", "OPTIONS")]
    for path, body, method in [*asked, (PLAIN, SHORT, "POST"), ("/tokenize", SHORT, "POST")]:
        response = server.fetch(path, body, method, Content_Type="text/plain", **header)
        assert response.status == 403 and CORS not in response.headers
        assert "pages.example" in response.text and str(model) not in response.text


@pytest.mark.parametrize(
    ("name", "served", "refused"),
    [
        (
            "Host",
            "localhost LocalHost.:9 127.0.0.1:1 127.0.0.2 [::1] [::1]:9 app.example:8",
            "localhost.pages.example 127.0.0.1.pages.example pages.example.:80 localhost.. "
            "localhost@pages.example pages.example@localhost localhost:1@pages.example "
            "localhost,pages.example localhost/ 0.0.0.0 [::1].example [::1 [::2] :80 " + "a" * 300,
        ),
        (
            "Origin",
            f"http://localhost:9 http://[::1] HTTP://127.0.0.1:1 {APP}",
            f"null localhost file:// http://localhost.pages.example http://localhost@pages.example "
            f"http://pages.example/localhost null,http://localhost {APP}s {APP}:8 http://app.example",
        ),
    ],
    ids=["Host", "Origin"],
)
def test_spellings_of_a_site(server, name, served, refused):
    expected = dict.fromkeys(served.split(), 200) | dict.fromkeys(refused.split(), 403)
    assert {text: server.fetch("/health", **{name: text}).status for text in expected} == expected


@pytest.mark.parametrize(
    ("head", "status"),
    [
        ("/health HTTP/1.0", 200),
        ("/health HTTP/1.1\r\nHost:", 200),
        ("/health HTTP/1.1\r\nhOST:pages.example", 403),
        ("/health HTTP/1.1\r\nOrigin:", 403),
        ("/health HTTP/1.1\r\nOrigin: http://localhost\r\nOrigin: http://pages.example", 403),
        ("/health HTTP/1.1\r\nOrigin: http://pages.example\r\nOrigin: http://localhost", 403),
        ("http://pages.example/health HTTP/1.1\r\nHost: localhost", 403),
        ("http://localhost/health HTTP/1.1\r\nHost: pages.example", 403),
        ("/health HTTP/1.1\r\nHost: pages.example\r\nOrigin: http://pages.example", 403),
    ],
)
def test_missing_and_repeated_names(server, head, status):
    assert statuses(server.exchange(f"GET {head}\r\n\r\n".encode())) == [status]


def test_cors_is_only_for_the_origins_named(server, locked, model):
    allowed = server.fetch(PLAIN, method="OPTIONS", Origin=APP)
    assert (allowed.status, allowed.headers[CORS]) == (204, APP)
    assert server.fetch(PLAIN, b" " * (33 << 20), Origin=APP).headers[CORS] == APP
    assert CORS not in server.fetch("/health", Origin="http://localhost:9").headers
    assert CORS not in locked.fetch("/health", Origin=APP).headers
    with Server(model, *TINY, "--allow-origin", "*", key="sesame") as anyone:
        response = anyone.fetch(PLAIN, method="OPTIONS", Origin="null")
        assert (response.status, response.headers[CORS]) == (204, "*")
    for wrong in "app.example", "https://*.example", f"{APP}/chat", f"{APP},{APP}":
        assert wrong in refusal("serve", model, "--allow-origin", wrong, status=2)


def test_with_a_key_any_host_is_served_but_only_its_own_pages(locked):
    def status(**headers):
        return locked.fetch(PLAIN, SHORT, **KEY, **headers).status

    assert (
        status(Host="llm.example")
        == status(Host="llm.example", Origin="https://llm.example")
        == 200
    )
    assert status(Host="llm.example:8", Origin="http://llm.example:9") == 403
    assert status(Origin="https://llm.example", Sec_Fetch_Site="same-origin") == 200
    assert status(Origin="https://llm.example", Sec_Fetch_Site="cross-site") == 403


def test_the_key(locked):
    for wrong in ["sesam", "sesamee", "sesamesesame", "earlier"]:
        with openai_client(locked.port, wrong) as client, pytest.raises(openai.AuthenticationError):
            client.models.list()
    assert [locked.fetch(path).status for path in ["/health", "/metrics"]] == [200, 401]
    assert locked.fetch("/v1/models/any/name", **KEY).status == 200
    arguments = Path(f"/proc/{locked.process.pid}/cmdline").read_text()
    assert "--api-key" in arguments
    assert not re.search("sesam|earlier", arguments + locked.log())


@pytest.mark.parametrize("key", ["sesame\r", "sesame\n", " sesame", "sesame "])
def test_a_key_that_no_header_could_carry(model, key):
    message = refusal("serve", model, "--api-key", key, status=2)
    assert "the API key" in message and "sesame" not in message


@pytest.mark.parametrize(
    ("method", "path", "headers", "status"),
    [
        ("POST", PLAIN, {}, 401),
        ("POST", PLAIN, KEY | {"Origin": APP}, 403),
        ("POST", "/nowhere", KEY, 404),
        ("PUT", PLAIN, KEY, 405),
        ("GET", "/health", {}, 200),
    ],
)
def test_an_answer_from_the_head_keeps_no_body(locked, method, path, headers, status):
    """http.client sends all of its body before it reads."""
    before, body = locked.peak_bytes(), b" " * (24 << 20)
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda _: locked.fetch(path, body, method, **headers), range(4))
        assert [answer.status for answer in answers] == [status] * 4
    assert locked.peak_bytes() - before < 8 << 20


def test_a_refusal_does_not_wait_for_the_body(locked):
    for framing in b"Content-Length: 9", b"Transfer-Encoding: chunked":
        with locked.socket() as connection:
            connection.sendall(b"POST /tokenize HTTP/1.1\r\n%s\r\n\r\n" % framing)
            assert read_error(connection)[0] == 401


def test_an_open_address_without_a_key_is_warned_of(tmp_path):
    """The model is missing, so nothing ever listens."""
    arguments = ("serve", tmp_path, "--port", 0, "--host")
    assert "--api-key" in refusal(*arguments, "0.0.0.0")
    assert "--api-key" not in refusal(*arguments, "0.0.0.0", "--api-key", "k")
    assert "--api-key" not in refusal(*arguments, "127.0.0.1")
    assert "empty" in refusal("serve", tmp_path, "--api-key", "", status=2)
