"""The chat page, in a real browser and against a real server."""

import re

import pytest
from support.browser import CHROMIUM, Browser
from support.serving import Server, eventually, write_scripted_model

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>&amp;"
KEY = "clé secrète"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return write_scripted_model(folder, {"<markup>": ["<b>bold</b>", MARKUP]})


@pytest.fixture
def browser(tmp_path):
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with Browser(tmp_path) as browser:
        yield browser
        assert browser.complaints == []


def visit(browser, server):
    browser.call("Page.navigate", url=f"http://127.0.0.1:{server.port}/")
    browser.wait_for("form")


def ask(browser, text):
    browser.enter(text)
    browser.wait_for("#send")
    return browser.texts(".content")[-1:]


def test_only_the_page_is_open_without_the_key(model):
    with Server(model, key="secret") as server:
        page = server.fetch("/")
        assert (page.status, page.headers["Content-Type"]) == (200, "text/html; charset=utf-8")
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        assert "unsafe" not in page.headers["Content-Security-Policy"]
        for name in re.findall(r'(?:src|href)="(.*?)"', page.text):
            assert server.fetch(f"/{name}").status == 200
        for path in "/metrics", "/v1/models", "/page.c", "/page/page.js":
            assert server.fetch(path).status == 401
        assert server.fetch("/", {}).status == 401


def test_a_conversation_behind_a_key_stays_text(model, browser):
    with Server(model, "--served-model-name", MARKUP, "--context", 400, key=KEY) as server:
        visit(browser, server)
        browser.enter("wrong")
        eventually(lambda: browser.texts("#problem") == ["That is not the key."])
        browser.evaluate("document.activeElement.select()")
        browser.enter(KEY)
        browser.wait_for("#message")

        assert ask(browser, f"{MARKUP} <markup>") == [f"<b>bold</b>{MARKUP}"]
        assert browser.texts(".user, #model") == [MARKUP, f"{MARKUP} <markup>"]
        assert (
            browser.evaluate("document.querySelector('main :is(img, script, b), #model *')") is None
        )

        assert ask(browser, "Why is the answer what it is? <reason>") == ["Forty-two"]
        assert browser.texts(".reasoning") == ["Let me see."]
        ask(browser, "<greet>")
        note = browser.texts(".note")[-1]
        assert re.fullmatch(r"Tokens: \d+ in \([1-9]\d cached\), 4 out", note)

        ask(browser, "x" * 400)  # a message that is refused is kept, to be edited
        assert "400" in browser.texts("#problem")[0]
        assert browser.evaluate("document.activeElement.value") == "x" * 400
        assert len(browser.texts(".user")) == 3

        browser.click("#clear")
        browser.evaluate("document.activeElement.select()")
        assert ask(browser, "<broken>") == ["Fine so far<nan>"]
        assert "finite" in browser.texts("#problem")[0]
        assert browser.texts(".note") == ["Tokens: 8 in (0 cached), 2 out"]


def test_meters_are_live_and_stop_cancels(model, browser):
    with Server(model, "--threads", 1) as server:
        visit(browser, server)
        browser.enter("<forever>")
        meters = r"[1-9][\d.]* \d+ ms [\d.]*[1-9]\d*%"
        eventually(lambda: re.fullmatch(meters, " ".join(browser.texts("dd"))))
        assert server.metrics()["num_requests_running"] == 1

        browser.click("#stop")
        server.wait_for(**{'request_success_total finished_reason="abort"': 1})
        browser.wait_for("#send")
        assert browser.texts(".content")[0].startswith("again again ")
        assert browser.texts("#problem") == [""]
