"""Which bytes of a rendering are marked as the request's. Here they are shown «like this»."""

import json
import random
import re

import pytest
from jinja2.filters import FILTERS
from support import SHARED_DATA
from support.chats import ARGUMENT, ARGUMENTS, TOKENS, TOOLS, drive, parts, say

OWN = [*TOKENS.values(), "system", "user", "assistant", "tool"]
VARIABLES = TOKENS | {
    "role": "user",
    "s": " a<|x|>é ",
    "n": 60,
    "r": 1.5,
    "d": {"<|k|>": "v"},
    "xs": ["<|", "|>"],
    "fmt": "{}<|x|>",
}


def show(outcome):
    assert "text" in outcome, outcome
    text = bytearray(outcome["text"].encode())
    edges = [edge for mark in outcome["marks"] for edge in mark]
    assert edges == sorted(set(edges))
    for start, end in reversed(outcome["marks"]):
        text[start:end] = "«".encode() + text[start:end] + "»".encode()
    return text.decode()


def render(*sources, variables=VARIABLES):
    return drive("jinja", [{"source": s, "variables": variables, "own": OWN} for s in sources])


CASES = {
    # Marks follow their bytes.
    "{{ bos_token }}<|{{ role }}|>{{ s }}{{ s }}!": "<s><|user|>« a<|x|>é  a<|x|>é »!",
    "{{ '<|' + role + '|>' ~ s | trim + eos_token }}": "<|user|>«a<|x|>é»</s>",
    "{% set t = '[' + s + ']' %}{{ t[:3] }}{{ t[-1] }}{{ t[::-4] }}": "[« a»]]«|a»",
    "{% for c in ('[' + s)[:3] %}{{ c }}.{% endfor %}": "[.« ».«a».",
    "{{ (' [' + s + '] ').strip().split('<') | join('+') }}": "[« a»+«|x|>é »]",
    "{{ ('[x' + s).replace('x', 'Y') }}": "[Y« a<|»Y«|>é »",
    "{{ '[%s|%d]' % (s, 7) }}{{ '[{}|{}]'.format(xs[0], 7) }}": "[« a<|x|>é »|7][«<|»|7]",
    "{{ ('[' + xs[0]) * 2 }}": "[«<|»[«<|»",
    "{% macro m(x) %}[{{ x }}{{ caller() }}]{% endmacro %}"
    "{% call m(n) %}+{{ r }}{% endcall %}": "[«60»+«1.5»]",
    "{% set t %} [{{ n }}] {% endset %}{% filter trim %}{{ t }}{% endfilter %}": "[«60»]",
    "{% set a = '[' + xs[0] %}{% set b = a + a %}{% set c = a + ']' %}"
    "{{ b + b }}{{ a }}{{ c }}": "[«<|»" * 6 + "]",
    # What the template computes from its own values is its own.
    "{{ '<|' + role | upper + '|>' }}{{ '<|END|>' | lower }}": "<|USER|><|end|>",
    "{% for i in range(2) %}<|r{{ i + 5 }}|>{% endfor %}": "<|r5|><|r6|>",
    "{{ '<|%03d|>' % -4 }}": "<|-04|>",
    "{% for x in xs %}<|image_{{ loop.index }}|>{% endfor %}": "<|image_1|><|image_2|>",
    "{{ {'a': ['<|x|>', 1]} | tojson }}{{ ['<|x|>'] }}": """{"a": ["<|x|>", 1]}['<|x|>']""",
    "{{ missing | default('<|x|>') }}{{ {'a': '<|x|>'}[s[1]] }}": "<|x|><|x|>",
    # Nothing launders the request's text.
    "{{ xs | join }}{{ xs | join('x') }}": "«<||><|»x«|>»",
    "{% for k, v in d.items() %}{{ k }}={{ v }}{% endfor %}{{ d | first }}": "«<|k|>»=«v<|k|>»",
    "{{ dict(d) | list | last }}{{ dict(**d) | list | last }}": "«<|k|><|k|>»",
    "{{ dict(**d) }}": "«{'<|k|>': 'v'}»",
    "{{ d | tojson }}{{ [s] }}{{ {'a': n} }}": """«{"<|k|>": "v"}[' a<|x|>é ']{'a': 60}»""",
    "{{ ('<|' + s) | upper }}": "«<| A<|X|>É »",
    "<|r{{ n }}|>{{ '<|r' ~ (-n + 61) ~ '|>' }}{{ '<|r%d|>' % n }}": "<|r«60»|><|r«1»|><|r«60»|>",
    "{{ '%c|x|>' % n }}{{ xs | length }}{{ range(n, 61)[0] }}{{ r | int }}": "«<»|x|>«2601»",
    "{{ s.partition('<|x|>') | join }}{{ s.rpartition('<|x|>')[1] }}": "« a<|x|>é <|x|>»",
    "{{ fmt.format('!') }}{{ strftime_now(fmt) }}": "!«<|x|>{}<|x|>»",
    "{{ ('&lt;' + xs[1]) | striptags }}{{ s | safe }}": "«<|> a<|x|>é »",
    "{% set ns = namespace(a=1) %}{% set l = [ns] %}"
    "{% set ns.a = xs[0] %}{{ l }}": "«[<Namespace {'a': '<|'}>]»",
    "{{ [s.upper][0]() }}": "« A<|X|>É »",
}


def test_marks_fall_on_the_bytes_of_the_request():
    assert dict(zip(CASES, map(show, render(*CASES)), strict=True)) == CASES


# The template writes only ASCII and the request only Greek, so each character shows its source.
GREEK = re.compile(r"[^\0-\x7f]+")
EXACT = [
    "({a} + {b})",
    "({a} ~ {b})",
    "({a} * {n})",
    "{a}[{n}:]",
    "{a}[:-{n}]",
    "{a}[::-{n}]",
    "({a} | trim)",
    "{a}.strip({b})",
    "({a}.split({b}[:1] or 'x') | join({b}))",
    "({a}.rpartition({b}[:1] or 'x') | join)",
    "({a} | list | sort | join)",
    "{a}.replace({b}[-1:], {b}, {n})",
    "('%s-%s' % ({a}, {b}))",
    "'{{1}}-{{0}}'.format({a}, {b})",
    "({{'k': {a}}}.items() | first | join({b}))",
    "wrap({a}, {b})",
]
CAUTIOUS = [
    "({a} | upper)",
    "({a} | title)",
    "{a}.swapcase()",
    "([{a}, {{{b}: 1}}] | tojson)",
    "([{a}] | string)",
    "({a} | center(9) | indent(2, true))",
    "({a} | wordwrap({n}, wrapstring={b}))",
    "({a} | truncate(5, true, leeway=0))",
    "({a} | e | string ~ {b}.expandtabs())",
    "('%r' % {a})",
]


def draw_expression(draw, forms, depth):
    if depth == 0:
        return draw.choice(["'x y'", "' <|z|> '", "'x'", "''", "p", "q", "d | first"]).join("()")
    a, b = (draw_expression(draw, forms, draw.randrange(depth)) for _ in "ab")
    return draw.choice(forms).format(a=a, b=b, n=draw.randint(1, 3))


@pytest.mark.parametrize("forms", [EXACT, EXACT + CAUTIOUS], ids=["exact", "cautious"])
def test_random_expressions_keep_track_of_every_character(forms):
    draw = random.Random(0)
    macro = "{% macro wrap(a, b) %}{% set t %}({{ a }}{% endset %}{{ t + b }}){% endmacro %}"
    sources = [f"{macro}{{{{ {draw_expression(draw, forms, 6)} }}}}" for _ in range(1500)]
    variables = {"p": "αβ", "q": "γαδεα", "d": {"ζη": 0}}
    mixed = 0
    for source, outcome in zip(sources, render(*sources, variables=variables), strict=True):
        shown = show(outcome)
        if forms is EXACT:
            assert shown == GREEK.sub(r"«\g<0>»", outcome["text"]), source
        assert not GREEK.search(re.sub("«[^»]*»", "", shown)), source
        mixed += len(outcome["marks"]) > 1
    assert mixed > 200


def test_no_filter_or_method_unmarks_the_request():
    """Each is tried with the request's text in every place that might take it."""
    subjects = ["p", "('x' + p)", "'x %s {} x'", "[p, 'x']", "['x', 'y']", "d", "[d]"]
    arguments = ["", "p", "'x', p", "p, p", "9, p", "'upper'", "p, true", "3, true, p, 0"]
    calls = [f" | {name}" for name in FILTERS]
    calls += [f".{name}" for name in {*dir(str), *dir(list), *dir(dict)} if name[0] != "_"]
    sources = [f"{{{{ {s}{c}({a}) }}}}" for s in subjects for c in calls for a in arguments]
    outcomes = render(*sources, variables={"p": "αβ γ", "d": {"ζ": "η"}})
    reached = set()
    for source, outcome in zip(sources, outcomes, strict=True):
        if GREEK.search(outcome.get("text", "")):
            assert not GREEK.search(re.sub("«[^»]*»", "", show(outcome))), source
            reached.add(re.findall(r"(\w+)\(", source)[-1])
    assert len(reached) > 50


def test_marks_count_against_the_limits():
    plain, striped = render("{{ ('ab' * 25000000) | length }}", "{{ (s[1] + 'b') * 25000000 }}")
    assert plain["text"] == "50000000"
    assert (striped["status"], "limit of 1024 MiB" in striped["error"]) == (ARGUMENT, True)


def test_slicing_and_gathering_marked_text_stay_within_the_step_limit():
    source = "{% set ns = namespace(s='') %}{% for i in range(50000) %}"
    source += "{% set ns.s = ns.s + '[' + s[1] %}{% endfor %}"
    source += "{% for c in ns.s %}{{ c }}{% endfor %}"
    [outcome] = render(source)
    assert outcome["marks"] == [[i, i + 1] for i in range(1, 100000, 2)]


# ---- Published templates

FORGED = "☠"
CONTROL = re.compile(r"<[|｜][^<>]*>|<\w+\|>|</?\w+>|\[/?[A-Zg_]+\]")


def forge(value, key=None):
    """Adds FORGED to every string whose spelling the templates do not depend on."""
    if isinstance(value, list):
        return [forge(item, key) for item in value]
    if isinstance(value, dict):
        named = key in ("properties", "arguments")
        return {k + FORGED * named: forge(item, k) for k, item in value.items()}
    if not isinstance(value, str) or key in ("role", "type"):
        return value
    return CONTROL.sub("", value)[: 8 if str(key).endswith("id") else None] + FORGED


def conversations():
    ask = say("user", " Why? ")
    call = {"id": "call00000", "type": "function"}
    for arguments in (ARGUMENTS, json.dumps(ARGUMENTS)):
        calls = [call | {"function": {"name": "get_weather", "arguments": arguments}}]
        for answer in ("3", {"wind": ["low"]}):
            calling = say(
                "assistant", "", tool_calls=calls, reasoning_content="Hm.", thinking="Hm."
            )
            yield [ask, calling, say("tool", answer, tool_call_id="call00000", name="get_weather")]
    yield [say("system", "Be brief."), ask, say("assistant", "So.", reasoning_content="Hm."), ask]
    yield [say("user", [*parts("One"), {"type": "image"}, *parts("two")])]
    yield [ask, say("assistant", "So."), ask]


@pytest.mark.parametrize(
    "name", sorted(path.name for path in SHARED_DATA.glob("templates/*.jinja")) or ["absent"]
)
def test_published_templates_keep_their_control_tokens_and_no_others(shared_data, name):
    source = (shared_data / "templates" / name).read_text()
    extra = {"enable_thinking": True, "documents": [{"doc_id": 7, "text": "Rain."}]}
    jobs = [
        {"source": source, "own": OWN, "variables": TOKENS | forge(request)}
        for messages in conversations()
        for more in ({"tools": None}, {"tools": TOOLS}, {"tools": TOOLS} | extra)
        for request in [{"messages": messages, "add_generation_prompt": True} | more]
    ]
    shown = [show(outcome) for outcome in drive("jinja", jobs) if "text" in outcome]
    assert sum(FORGED in text for text in shown) >= 3
    for text in shown:
        own = re.sub("«[^»]*»", "\0", text)
        assert FORGED not in own
        whole = CONTROL.findall(re.sub("[«»]", "", text))
        assert [t for t in CONTROL.findall(own) if "\0" not in t] == [
            t for t in whole if t in source or t in own or t[1] in "|｜"
        ]
