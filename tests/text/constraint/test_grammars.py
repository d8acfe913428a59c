"""structured_outputs: regexes against those of Python, and GBNF against what it derives."""

import itertools
import json
import random
import re

import pytest
from test_constraints import (
    ANALYSIS,
    CHAT,
    HERMES,
    INTEGER,
    MARKERS,
    NUMBER_FORMAT,
    Driver,
    strict,
    write_text_model,
)


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    with Driver(write_text_model(tmp_path_factory.mktemp("model"))) as driver:
        yield lambda outputs, **job: driver(chat={"structured_outputs": outputs}, **job)


def words(letters, most):
    return ["".join(word) for n in range(most + 1) for word in itertools.product(letters, repeat=n)]


TAG = {
    "structures": [
        {"begin": "<f=a>", "schema": INTEGER, "end": "</f>"},
        {"begin": "<f=b>", "schema": strict(), "end": "</f>"},
    ],
    "triggers": ["<f="],
}
SUMS = 'root ::= sum\nsum ::= sum "+" term\n  | term # the last\nterm ::= [0-9]+ | "(" sum ")"\n'

# The field, replies that fit, and replies that do not.
CASES = {
    "json": ({"json": strict(a=INTEGER)}, ['{"a": 1}', ' {"a":1}'], ["{}"]),
    "json text": ({"json": json.dumps(INTEGER), "regex": None}, ["1"], ['"1"']),
    "json_object": ({"json_object": True, "disable_fallback": True}, ['{"b": []}'], ["[]"]),
    "compact": (
        {"json": strict(a={}), "disable_any_whitespace": True, "json_object": False},
        ['{"a":[1," "]}'],
        ['{"a": 1}', '{"a":[1, 2]}', ' {"a":1}'],
    ),
    "regex": ({"regex": r'a|"\d\\\n[)é]'}, ["a", '"1\\\né'], ["aa", " a", 'a"1\\\né', ""]),
    "empty regex": ({"regex": ""}, [""], ["a"]),
    "nfa": ({"regex": "[ab]*a[ab]{24}"}, ["ba" + "b" * 24], ["ab" + "b" * 24]),
    "choice": (
        {"choice": ["no", "not", "", "no", 'é"\n', "a.c", "\0"]},
        ["no", "not", "", 'é"\n', "a.c", "\0"],
        ["n", "note", "abc", " no"],
    ),
    "left recursion": ({"grammar": SUMS}, ["1", "1+(23+4)+5"], ["", "1+", "(1", "+1"]),
    "as Windows saves it": ({"grammar": "\ufeff" + SUMS.replace("\n", "\r\n")}, ["1+2"], ["1+"]),
    "escapes": (
        {"grammar": r'root ::= "\x41\u00e9\U0001F600\t\r\n\\\"#" [\]\-^#a-] [^\x00-\x7F] .'},
        ['Aé😀\t\r\n\\"#' + end for end in ("]é\n", "-日a", "^😀😀", "#éé", "aé!")],
        ['Aé😀\t\r\n\\"#' + end for end in ("bé!", "]a!", "]é")],
    ),
    "counts": (
        {"grammar": 'root ::= "ab"{2} my-rule_1{ 1, 2 } "d"{2,} "e"{0}\nmy-rule_1 ::= "c"'},
        ["ababcdd", "ababccdddd"],
        ["abcdd", "ababcccdd", "ababcd", "ababcdde"],
    ),
    "long right recursion": ({"grammar": 'root ::= "x" root | ""'}, ["x" * 20000], ["xy"]),
    "ambiguous": ({"grammar": 'root ::= "x" root root | ""'}, ["x" * 40], ["xy"]),
    "structural tag": (
        {"structural_tag": json.dumps(TAG)},
        ["", "a <f b", "a <f=a>1</f> b <f=b>{}</f>"],
        ["<f=a>{}</f>", "<f=c>", "<f=a>1"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_replies(drive, name):
    outputs, good, bad = CASES[name]
    assert drive(outputs, texts=good + bad)["accepted"] == [True] * len(good) + [False] * len(bad)


def test_stop_strings_do_not_cut_a_match(drive):
    for outputs in {"regex": "[^a]*"}, {"grammar": "root ::= .*"}:
        assert drive(outputs, prefixes=[[]])["in_free_text"] == [False]


def test_ten_thousand_choices(drive):
    rng = random.Random(0)
    choices = ["".join(rng.choices("abcde é", k=rng.randint(1, 60))) for _ in range(10000)]
    tried = [text for choice in choices[:100] for text in (choice, choice[:-1])]
    answer = drive({"choice": choices}, texts=tried, walks=20)
    assert answer["accepted"] == [text in choices for text in tried]
    assert set(answer["replies"]) <= set(choices)


def test_choices_that_branch_at_every_byte(drive):
    choices = ["x" * n for n in range(0, 1200, 2)]
    texts = ["x" * n for n in (4, 5, 1100, 1101)]
    assert drive({"choice": choices}, texts=texts)["accepted"] == [True, False, True, False]


def test_random_regexes_match_as_pythons_do(drive):
    rng = random.Random(0)

    def expression(depth):
        if not depth:
            return rng.choice(["a", '"', "é", ".", "[^a]", "[a-é]", r"\n", r"\s", "(?:)"])
        forms = ["{}{}", "{}{}", "{}|{}", "(?:{})*", "({})+", "({}){{1,2}}", "({})?", "({}){{2,}}"]
        return rng.choice(forms).format(expression(depth - 1), expression(depth - 1))

    texts = words('a"é\n', 3)
    for _ in range(100):
        regex = expression(3)
        answer = drive({"regex": regex}, texts=texts)
        assert answer["accepted"] == [bool(re.fullmatch(regex, text)) for text in texts], regex


def test_random_ranges_of_characters(drive):
    rng = random.Random(0)
    edges = [0x7F, 0x7FF, 0xFFF, 0xD7FF, 0xFFFF, 0x3FFFF, 0x10FFC0]
    for _ in range(60):
        low, high = sorted(rng.choice(edges) + rng.randint(-70, 63) for _ in range(2))
        codes = [edge + n for edge in (low, high, *edges) for n in (-64, -1, 0, 1, 64)]
        codes = [code for code in codes if 0 <= code <= 0x10FFFF and code >> 11 != 27]
        answer = drive(
            {"grammar": f"root ::= [!\\U{low:08x}-\\U{high:08x}]"}, texts=[*map(chr, codes)]
        )
        assert answer["accepted"] == [low <= code <= high or code == 33 for code in codes]


MOST = 5


def joined(firsts, seconds):
    return {a + b for a in firsts for b in seconds if len(a + b) <= MOST}


def random_term(rng, rules, depth):
    """Its GBNF, and a function from the rules' words of up to MOST letters to its own."""
    if not depth or rng.random() < 0.2:
        if rng.random() < 0.35:
            rule = rng.choice(rules)
            return rule, lambda known: known[rule]
        text, derived = rng.choice([('"a"', ["a"]), ('"ba"', ["ba"]), ('""', [""]), ("[ab]", "ab")])
        return text, lambda _: set(derived)
    (a, of_a), (b, of_b) = (random_term(rng, rules, depth - 1) for _ in range(2))
    kind = rng.random()
    if kind < 0.45:
        return f"{a} {b}", lambda known: joined(of_a(known), of_b(known))
    if kind < 0.7:
        return f"({a} | {b})", lambda known: of_a(known) | of_b(known)
    counts = {"*": (0, MOST), "+": (1, MOST), "?": (0, 1), "{2}": (2, 2), "{1,3}": (1, 3)}
    sign, (low, high) = rng.choice([*counts.items(), ("{2,}", (2, MOST))])

    def repeated(known):
        powers = itertools.accumulate([of_a(known)] * high, joined, initial={""})
        return set().union(*[*powers][low:])

    return f"({a}){sign}", repeated


def test_random_grammars_accept_what_they_derive(drive):
    """Every short word is tried, so every mutation of a short derivation is too."""
    rng, rules, texts, n_compiled = random.Random(0), ["root", "x", "y"], words("ab", MOST), 0
    for _ in range(420):
        bodies = {rule: [random_term(rng, rules, 2) for _ in range(2)] for rule in rules}
        grammar = "\n".join(f"{rule} ::= {a} | {b}" for rule, ((a, _), (b, _)) in bodies.items())
        known, before = dict.fromkeys(rules, frozenset()), None
        while known != before:
            before = known
            known = {rule: a(before) | b(before) for rule, ((_, a), (_, b)) in bodies.items()}
        answer = drive({"grammar": grammar}, texts=texts)
        if "left recursion" in answer.get("error", ""):
            continue
        n_compiled += 1
        accepted = answer.get("accepted", [False] * len(texts))
        assert accepted == [text in known["root"] for text in texts], (grammar, answer.get("error"))
    assert n_compiled > 100


def test_masks_hold_exactly_the_words_that_are_accepted(tmp_path):
    """A mask takes the words over an alphabet untried, where it can prove that all fit."""
    rng = random.Random(0)
    alphabets = ["abz", "aZ", "a0_", "aZ9", " ae", " aZ", "aé日한", " Zж", "a\u3000\u1680.", "#~ e"]
    added = {"".join(rng.choices(a, k=n)) for a in alphabets for n in [*range(2, 12), 31, 32, 33]}
    sets = [
        "[a-z]",
        "[a-y]",
        "[a-zA-Z ]",
        r"\w",
        r"\S",
        ".",
        "[^e]",
        "[^日]",
        "[^~]",
        "(?:[a-z]{2})",
    ]
    counts = ["{0,3}", "{2,9}", "{0,32}", "{4}", "+", "?"]
    with Driver(write_text_model(tmp_path, added=sorted(added))) as driver:
        for _ in range(150):
            parts = [rng.choice(sets) + rng.choice(counts) for _ in range(rng.randint(1, 2))]
            chat = {"structured_outputs": {"regex": "".join(parts)}}
            assert driver(chat=chat, walks=1, steps=3, audit=True)["replies"] != [False], parts


def doubling(depth):
    rules = "".join(f'r{n} ::= r{n + 1} r{n + 1} ""?\n' for n in range(depth))
    return rules + f'r{depth} ::= "a"?\n'


REFUSED = [
    ({}, "exactly one of"),
    ({"regex": "a", "choice": ["a"]}, "exactly one of"),
    ("a", "exactly one of"),
    ({"choice": []}, "structured_outputs.choice"),
    ({"choice": ["a", 1]}, "structured_outputs.choice"),
    ({"json": "{"}, "structured_outputs"),
    ({"json": {}, "whitespace_pattern": " ?"}, "whitespace_pattern"),
    ({"json": {}, "disable_additional_properties": True}, "disable_additional_properties"),
    ({"regex": "a)|(b"}, '"regex": a ) closes nothing'),
    ({"regex": "(a"}, "not closed"),
    ({"regex": r"(a)\1"}, "back reference"),
    ({"regex": "a^"}, "no value can satisfy the regex"),
    ({"structural_tag": {"format": {}}}, '"structural_tag": the only form'),
    ({"structural_tag": TAG | {"triggers": ["<g"]}}, "starts with the trigger"),
    ({"grammar": ""}, 'no rule "root"'),
    ({"grammar": '\nroot ::= a\n\na ::= "x" b'}, 'line 4: the rule "b" is not defined'),
    ({"grammar": 'root ::= "a"\nroot ::= "b"'}, 'line 2: the rule "root" is defined on line 1'),
    ({"grammar": 'root ::= a\na ::= b "x"\nb ::= "y"? a'}, "left recursion"),
    ({"grammar": 'root ::= "a" root'}, "no value can satisfy the grammar"),
    ({"grammar": '?start: "a"+'}, "Lark"),
    ({"grammar": "%import common.WS"}, "Lark"),
    ({"grammar": 'root ::= "a\n\n'}, 'line 1: the closing " is missing'),
    ({"grammar": 'root ::= ("a"\nb ::= "b"'}, "line 2: expected )"),
    ({"grammar": "root ::= 'a'"}, "before 'a'"),
    ({"grammar": r"root ::= [\d]"}, r"no escape \d"),
    ({"grammar": r'root ::= "\ud83d"'}, "surrogate"),
    ({"grammar": r'root ::= "\x4"'}, "2 hexadecimal digits"),
    ({"grammar": "root ::= [z-a]"}, "range runs backwards"),
    ({"grammar": 'root ::= "a"{3,2}'}, "count runs backwards"),
    ({"grammar": 'root ::= "a"{100001}'}, "above 100000"),
    ({"grammar": "root ::= <[7]>"}, "matching a token"),
    ({"grammar": 'root ::= "a" (="b")'}, "look-ahead"),
    ({"grammar": "root ::= " + "(" * 65}, "nested more than 64"),
    ({"grammar": "root ::= ." + "?" * 65}, "nested more than 64"),
    ({"grammar": "#" * 2**20 + "\n"}, "longer than"),
    ({"grammar": "root ::= r0\n" + doubling(40)}, "too ambiguous"),
]


@pytest.mark.parametrize(("outputs", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_refusals_name_their_cause(drive, outputs, cause):
    assert cause in drive(outputs)["error"]


def test_a_grammar_that_explodes_later_ends_its_reply(drive):
    outputs = {"grammar": 'root ::= "x" r0\n' + doubling(40)}
    assert "too ambiguous" in drive(outputs, prefixes=[[]])["allowed"][0]


ANY_LINE = {"structured_outputs": {"regex": "[^!]+"}}
YES = {"structured_outputs": {"choice": ["yes"]}}

# What a template shows of its syntax, the request, and replies that fit and that do not.
CHATS = {
    "beside tools": ("", YES, ["yes", HERMES], ["no", "yes" + HERMES]),
    "is reasoning": ("<think>", YES, ["no</think>\n\nyes"], ["yes"]),
    "reasoning is no answer": (
        "{# <think> #}",
        ANY_LINE,
        ["<thin", "<think>!</think>\n\na"],
        ["<think>a", "<think></think>\n\n"],
    ),
    "harmony": ("{# <|channel|> #}", YES, [ANALYSIS + "<|channel|>final<|message|>yes"], ["yes"]),
}


@pytest.mark.parametrize("name", CHATS)
def test_in_a_chat(tmp_path, name):
    template, fields, good, bad = CHATS[name]
    write_text_model(tmp_path, special=MARKERS, added=["<think>", "</think>", "<tool_call>"])
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}{{ tools }}" + template)
    with Driver(tmp_path) as driver:
        accepted = driver(chat=CHAT | fields, texts=good + bad)["accepted"]
        assert "both constrain" in driver(chat=CHAT | fields | NUMBER_FORMAT)["error"]
    assert accepted == [True] * len(good) + [False] * len(bad)


@pytest.mark.parametrize("template", ["{# <think> #}", "{# <|channel|> #}"])
def test_a_continued_message_is_constrained_from_where_it_ends(tmp_path, template):
    write_text_model(tmp_path, special=MARKERS, added=["<think>", "</think>"])
    turns = "{{ tools }}{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(turns + template)
    messages = [*CHAT["messages"], {"role": "assistant", "content": "In one word: "}]
    chat = CHAT | {"messages": messages, "continue_final_message": True}
    chat["add_generation_prompt"] = False
    texts = ["yes", "<think></think>\n\nyes", "<|channel|>final<|message|>yes"]
    with Driver(tmp_path) as driver:
        assert driver(chat=chat | YES, texts=texts)["accepted"] == [True, False, False]
        answer = driver(chat=chat | {"tool_choice": "required"}, texts=[HERMES])
    if "channel" in template:
        assert "continue_final_message" in answer["error"]
    else:
        assert answer["accepted"] == [True]
