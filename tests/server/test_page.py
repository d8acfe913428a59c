"""The chat page, in a real browser and against a real server."""

import json
import random
import re

import pytest
from support.browser import CHROMIUM, LAN_HOST, Browser
from support.serving import Server, eventually, write_scripted_model

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>&amp;"
KEY = "clé secrète"
CODE = "all:\n\tcc a.c && echo '<b>&amp;'"
WITH_CODE = f"Try **this**:\n\n```make\n{CODE}\n```"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return write_scripted_model(
        folder, {"<markup>": ["<b>bold</b>", MARKUP], "<code>": [WITH_CODE]}
    )


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with Browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def browser(tab):
    tab.complaints.clear()
    yield tab
    assert tab.complaints == []


@pytest.fixture(scope="module")
def server(model):
    with Server(model, "--threads", 1, "--allow-origin", f"http://{LAN_HOST}") as server:
        yield server


def visit(browser, server, host="127.0.0.1"):
    browser.call("Page.navigate", url=f"http://{host}:{server.port}/")
    browser.wait_for("form")


def visit_with_markdown(browser, server, host="127.0.0.1"):
    visit(browser, server, host)
    if not browser.evaluate("'marked' in globalThis"):
        pytest.skip("the program was built without marked")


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
        assert browser.texts("summary, .reasoning") == ["Reasoning"]
        browser.click("details:not([hidden]) summary")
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


def test_settings_are_sent_unless_blank_and_need_only_the_keyboard(server, browser):
    visit(browser, server)
    browser.evaluate("""const real = fetch; sent = [];
        fetch = (url, init) => (init.body && sent.push(JSON.parse(init.body)), real(url, init))""")
    ask(browser, "<greet>")
    assert set(browser.evaluate("sent[0]")) == {"messages", "stream", "stream_options"}

    while browser.evaluate("document.activeElement.id") != "adjust":
        browser.press("Tab", modifiers=8)  # with Shift
    browser.press("Enter")
    for text in ["Be brief.", "0", "0.5", "3", "0.1", "1.1", "2", "1e"]:
        browser.call("Input.insertText", text=text)
        browser.press("Tab")
    browser.press("Escape")
    browser.evaluate("message.focus()")
    browser.enter("<forever>")  # the seed cannot be read, and must not be taken for blank
    assert browser.evaluate("[sent.length, document.activeElement.name]") == [1, "seed"]
    browser.evaluate("document.activeElement.select()")
    browser.enter("7")

    assert ask(browser, "") == ["again again "]
    assert browser.texts(".note")[-1].endswith("2 out. Cut at your max tokens.")
    request = browser.evaluate("sent[1]")
    assert [m["role"] for m in request["messages"]] == ["system", "user", "assistant", "user"]
    assert request["messages"][0]["content"] == "Be brief."
    sampling = {"temperature": 0, "top_p": 0.5, "top_k": 3, "min_p": 0.1, "seed": 7}
    assert request.items() >= (sampling | {"repetition_penalty": 1.1, "max_tokens": 2}).items()

    browser.click("#clear")
    ask(browser, "<greet>")
    assert [m["role"] for m in browser.evaluate("sent[2].messages")] == ["system", "user"]


def test_a_reply_and_its_code_are_copied_as_written_even_over_plain_http(server, browser):
    visit_with_markdown(browser, server, LAN_HOST)
    assert not browser.evaluate("isSecureContext")
    ask(browser, "<code>")
    for button, text in [("figure .copy", CODE), (".ending .copy", WITH_CODE)]:
        browser.click(button)
        assert browser.texts(button) == ["Copied"]
        browser.evaluate("message.select()")
        browser.paste()
        assert browser.evaluate("message.value") == text


def test_nothing_is_wider_than_a_phone(server, browser):
    visit(browser, server)
    phone = {"width": 320, "height": 640, "deviceScaleFactor": 1, "mobile": False}
    browser.call("Emulation.setDeviceMetricsOverride", **phone)
    ask(browser, "x" * 200 + "<code>")
    browser.click("#adjust")
    widths = "[document.body, scroller, settings].map(e => e.scrollWidth - e.clientWidth)"
    assert browser.evaluate(widths) == [0, 0, 0]
    browser.call("Emulation.clearDeviceMetricsOverride")


# ---- Markdown


@pytest.fixture
def render(server, browser):
    """Draws each reply from its pieces in turn, and gives `result`, an expression of `element`."""
    visit_with_markdown(browser, server)

    def render(replies, result="element.innerHTML"):
        return browser.evaluate(f"""import("./markdown.js").then(({{ MarkdownView }}) =>
            {json.dumps(replies)}.map((pieces) => {{
                const element = log.appendChild(document.createElement("div"));
                const view = new MarkdownView(element);
                let text = "";
                for (const piece of pieces) view.update(text += piece);
                return {result};
            }}))""")

    return render


def test_markdown_becomes_elements(render):
    tight = '<li><p class="tight">{}</p></li>'.format
    expected = {
        "# *b*\n**c** ~~d~~\n\\*": "<h2><em>b</em></h2><p><strong>c</strong> <del>d</del>\n*</p>",
        "`` `<a>&amp; `` 'x' < y": "<p><code>`&lt;a&gt;&amp;amp;</code> 'x' &lt; y</p>",
        "3. a\r\n4. b": f'<ol start="3">{tight("a")}{tight("b")}</ol>',
        "> a\n\n---": "<blockquote><p>a</p></blockquote><hr>",
    }
    assert render([[text] for text in expected]) == [*expected.values()]
    cells = "[...element.querySelectorAll('th, td')].map(e => e.className + e.textContent)"
    assert render([["a | b\n-: | :-:\n1 | 2"]], cells) == [
        ["righta", "centerb", "right1", "center2"]
    ]


def test_only_web_and_mail_addresses_become_links(render):
    expected = {
        "[a](https://a.test/?b=1&c=2)": "https://a.test/?b=1&c=2",
        "<HTTP://a.test/?b&c>": "HTTP://a.test/?b&c",
        "See http://a.test/?b&c.": "http://a.test/?b&c",
        "www.a.test": "http://www.a.test",
        "me@a.test": "mailto:me@a.test",
        "![a](https://a.test/b.png)": "https://a.test/b.png",
    }
    links = "[...element.querySelectorAll('p *')].map(e => [e.getAttribute('href'), e.rel])"
    found = render([[text] for text in expected], links)
    assert found == [[[href, "noopener noreferrer"]] for href in expected.values()]


def test_hostile_markdown_stays_text(render):
    hostile = [
        MARKUP,
        "<style>*{display:none}</style>",
        '<a href="a" onclick="alert(1)">',
        "<!-- hidden -->",
        "<pre>'&<code>\n<svg onload=alert(1)>",
        "[a](javascript:alert(1))",
        "[a]( JaVaScRiPt:alert(1))",
        "[a](javascript&#58;alert(1))",
        "[a](<java\tscript:alert(1)>)",
        "<javascript:alert(1)>",
        "[a](data:text/html,x)",
        "[a](//a.test)",
        "[a](/metrics)",
        "[a](file:///etc/passwd)",
        "![a](data:image/svg+xml,x)",
        "![a](icon.svg)",
        "[a]: javascript:alert(1)\n[a]",
    ]
    shown = render(
        [[text] for text in hostile], "[element.textContent, element.querySelector('p *')]"
    )
    assert shown == [[text, None] for text in hostile]
    (fence,) = render([['```"><img/src=x>\n</pre><img src=x>']])
    assert "<img" not in fence


def test_markdown_that_is_too_costly_is_shown_plain(render):
    costly = [">" * 60, ">" * 20_000, "*a " * 60_000]
    shown = render(
        [["# Kept" + "\n\na" * 4, f"\n\n{text}end"] for text in costly], "element.innerHTML"
    )
    for html in shown:
        assert html.startswith("<h2>Kept</h2>")
        assert html.endswith("end</span></p>")


def test_a_reply_is_the_same_streamed_or_whole(render):
    draw = random.Random(0)
    parts = ["\n", "\n\n", "\r\n", "a b", "- ", "1. ", "  ", "    ", "\t", "> ", "# ", "```", "---"]
    parts += ["**", "`", "| a | b |\n", "|-|-|\n", "[a](http://a.test)", "<p>", "\n", "\n\n"]
    texts = ["".join(draw.choices(parts, k=40)) for _ in range(150)]
    streamed, whole = render([list(text) for text in texts]), render([[text] for text in texts])
    for text, one, other in zip(texts, streamed, whole, strict=True):
        assert one == other, repr(text)


def test_streaming_keeps_what_the_reader_selected(render, browser):
    render([["```\nfirst line"]], "void (globalThis.view = view)")
    browser.evaluate(
        "getSelection().setBaseAndExtent(t = log.querySelector('.lines').firstChild, 0, t, 5)"
    )
    browser.evaluate(r"view.update('```\nfirst line\n' + 'more\n'.repeat(99) + '```\n\na\n\nb')")
    assert browser.evaluate("getSelection().toString()") == "first"
