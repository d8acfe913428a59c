"""The template language, against Jinja2 in transformers' environment."""

import json
import random
import struct
import unicodedata
from pathlib import Path

import pytest
from support.chats import ARGUMENT, FORMAT, UNSUPPORTED, drive

VARIABLES = json.loads(Path(__file__).with_name("jinja_variables.json").read_bytes())

LINES = Path(__file__).with_name("jinja_cases.txt").read_text(encoding="utf-8").split("\n")
CASES = {
    f"line{number}": line.replace("⏎", "\n").replace("⇥", "\t")
    for number, line in enumerate(LINES, 1)
    if line and not line.startswith("#")
} | {"empty": "", "line endings": "\ufeffa\r\n{% if 1 %}\r\nb\r{{ 'c\r\nd' }}{% endif %}\0\r\n\r\n"}


def render(*sources, variables=VARIABLES):
    return drive("jinja", [{"source": source, "variables": variables} for source in sources])


def compile_theirs(source):
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source)


@pytest.fixture(scope="module")
def rendered():
    return dict(zip(CASES, render(*(s.removeprefix("!") for s in CASES.values())), strict=True))


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("case", CASES)
def test_language(rendered, case):
    from jinja2 import TemplateError

    source = CASES[case]
    if source.startswith("!"):
        with pytest.raises(
            (TemplateError, SyntaxError, TypeError, ValueError, LookupError, ArithmeticError)
        ):
            compile_theirs(source[1:]).render(VARIABLES)
        assert rendered[case]["error"].startswith("line 1: ")
    else:
        assert rendered[case].get("text") == compile_theirs(source).render(VARIABLES), rendered[
            case
        ]


def test_random_floats_print_as_in_python():
    draw = random.Random(0)
    reals = [struct.unpack("d", struct.pack("Q", draw.getrandbits(62)))[0] for _ in range(500)]
    reals += [
        round(draw.uniform(-1, 1) * 10 ** draw.randrange(18), draw.randrange(6)) for _ in range(500)
    ]
    reals += [2.0**power for power in range(-1074, 1024)]
    [ours] = render("{{ reals }}", variables={"reals": reals})
    assert ours["text"].split() == str(reals).split()


def test_letters_change_case_as_in_python():
    letters = [
        chr(code)
        for code in range(0x20000)
        if unicodedata.category(chr(code)) in ("Ll", "Lu", "Lt")
    ]
    source = "{% for c in letters %}{{ c.lower() ~ c.upper() ~ c.casefold() ~ c.title() }} "
    source += "{% endfor %}"
    [ours] = render(source, variables={"letters": letters})
    assert ours["text"].split() == compile_theirs(source).render(letters=letters).split()


def test_random_text_wraps_as_in_python():
    draw = random.Random(0)
    pieces = ["a", "éb", "word", "lengthiest", "-", "--", " ", " ", "\t", "\n", ",", "1", "\xa0"]
    cases = [
        [
            "".join(draw.choices(pieces, k=20)),
            draw.randint(1, 15),
            draw.random() < 0.7,
            "|",
            draw.random() < 0.7,
        ]
        for _ in range(500)
    ]
    source = "{% for case in cases %}{{ case[0] | wordwrap(*case[1:]) }}\n{% endfor %}"
    [ours] = render(source, variables={"cases": cases})
    assert ours["text"].split("\n") == compile_theirs(source).render(cases=cases).split("\n")


REFUSALS = {
    "\n{% include 'a' %}": (UNSUPPORTED, "line 2: the tag 'include' is not supported"),
    "{# \n #}\n{{ 'a\n' }}\n{{ s | urlize }}": (
        UNSUPPORTED,
        "line 5: the filter 'urlize' is not supported",
    ),
    "{{ s is shiny }}": (UNSUPPORTED, "the test 'shiny' is not supported"),
    "{{ s.encode() }}": (UNSUPPORTED, "'encode'"),
    "{{ 2 ** 64 }}": (UNSUPPORTED, "integers beyond 64 bits"),
    "{{ xs | select }}": (UNSUPPORTED, "printing a generator"),
    "{% macro m() %}\n{{ d.x.y }}{% endmacro %}\n{{ m() }}": (ARGUMENT, "line 2: 'x' is undefined"),
    "{{ xs.append(1) }}": (ARGUMENT, "cannot change a list"),
    "\n{% for x in xs %}\n\n": (FORMAT, "line 2: 'for' has no 'endfor'"),
    "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}": (ARGUMENT, "limit of 1000 levels"),
    "{% if 1 %}" * 5000: (ARGUMENT, "limit of 1000 levels"),
    "{{ 1" + " + 1" * 5000 + " }}": (ARGUMENT, "limit of 1000 levels"),
    "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}": (ARGUMENT, "limit of 1000 levels"),
    "{% set a = namespace() %}{% set a.a = a %}{{ a }}": (ARGUMENT, "limit of 1000 levels"),
    "{{ s * 10 ** 18 }}": (ARGUMENT, "limit of 64 MiB"),
    "{{ xs | slice(10 ** 12) }}": (ARGUMENT, "limit of 1024 MiB"),
    "{% set r = range(99999) %}{% for a in r %}{{ r | last }}{% endfor %}": (
        ARGUMENT,
        "limit of 100000000 steps",
    ),
}


@pytest.mark.parametrize("source", REFUSALS, ids=lambda source: source[:30])
def test_refusals_name_the_cause_and_the_line(source):
    status, words = REFUSALS[source]
    [ours] = render(source)
    assert ours["status"] == status
    assert words in ours["error"]


def test_a_prompt_gathered_in_a_namespace_stays_within_the_memory_limit():
    source = "{% set ns = namespace(s='') %}{% for i in range(20000) %}"
    source += "{% set ns.s = ns.s + 'x' * 50 ~ '\n' %}{% endfor %}{{ ns.s | length }}"
    assert render(source)[0]["text"] == "1020000"
