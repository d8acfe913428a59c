"""Token masks, against the jsonschema package: what they let out is valid, and the reverse."""

import functools
import itertools
import json
import random
import re
import subprocess
from decimal import Decimal

import jsonschema
import pytest
from support import BUILD
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers


class Driver:
    def __init__(self, folder):
        self.process = subprocess.Popen(
            [BUILD / "tests" / "constraint", folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def __call__(self, schema=None, chat=None, **job):
        job |= {"schema": json.dumps(schema)} if chat is None else {"chat": json.dumps(chat)}
        self.process.stdin.write(json.dumps(job).encode() + b"\n")
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()
        assert self.process.returncode == 0


@functools.cache
def train_tokenizer():
    """A small one whose tokens straddle JSON's punctuation, and characters."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    samples = [
        json.dumps(case, ensure_ascii=False, indent=i) for case in CASES.values() for i in (None, 1)
    ]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, max_token_length=9)
    tokenizer.train_from_iterator(samples, trainer)
    return tokenizer.to_str()


def write_text_model(folder, special=(), added=()):
    tokenizer = Tokenizer.from_str(train_tokenizer())
    tokenizer.add_special_tokens(["<end>", "<pad>", *special])
    tokenizer.add_tokens(["a" * 40, *added])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
        "vocab_size": tokenizer.get_vocab_size() + 7,
        "eos_token_id": tokenizer.token_to_id("<end>"),
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    with Driver(write_text_model(tmp_path_factory.mktemp("model"))) as driver:
        yield driver


def exactly(text):
    """Decimals, since jsonschema takes 0.07 for no multiple of 0.01 when given floats."""
    return json.loads(text, parse_float=Decimal)


def validate(text, schema):
    assert isinstance(text, str), "the reply did not end, or is not UTF-8"
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    validator = jsonschema.Draft202012Validator(exactly(json.dumps(schema)), format_checker=checker)
    validator.validate(exactly(text))
    json.dumps(json.loads(text), ensure_ascii=False, allow_nan=False).encode()  # no lone surrogate


def strict(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def string(**keywords):
    return {"type": "string", **keywords}


INTEGER = {"type": "integer"}
TREE = strict(value=INTEGER, children={"type": "array", "items": {"$ref": "#"}, "maxItems": 2})
LINKED = {
    "$defs": {"a/b c": strict(next={"anyOf": [{"$ref": "#/$defs/a~1b%20c"}, {"type": "null"}]})},
    "$ref": "#/$defs/a~1b%20c",
}
PETS = {"oneOf": [strict(kind={"const": "cat"}, lives=INTEGER), strict(kind={"enum": ["dog"]})]}

# A schema, values that it must accept, and values that it must not.
CASES = {
    "anything": ({}, [None, 1.5e30, "é😀\n", [1, {"": []}], {"a": {"b": False}}], []),
    "object": (
        strict(name=string(description="who"), age=INTEGER, **{'q"\\é\n': {"type": "boolean"}}),
        [{"name": "Zoë 日本語", "age": -3, 'q"\\é\n': True}],
        [{"name": "x", "age": 1}, {}, []],
    ),
    "optional": (
        {"type": "object", "properties": dict.fromkeys("abcd", INTEGER), "required": ["c"]},
        [{"c": 1}, {"a": 1, "c": 2}, {"b": 1, "c": 2, "d": 3}],
        [{}, {"a": 1}, {"a": 1, "d": 1}],
    ),
    "additional": (
        {
            "type": "object",
            "properties": {"a": INTEGER, "ab": INTEGER, "no": False},
            "additionalProperties": string(),
        },
        [{}, {"a": 1, "abc": "x", "": "y"}, {"n": "x"}],
        [{"a": "x"}, {"ab": "x"}, {"b": 1}, {"no": "x"}],
    ),
    "required only": ({"type": "object", "required": ["x"]}, [{"x": [], "y": 2}], [{"y": 2}]),
    "array": (
        {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 4},
        [[1, 2], [1, 2, 3, 4]],
        [[], [1], [1, 2, 3, 4, 5], [1, 2.5]],
    ),
    "empty array": ({"type": "array", "maxItems": 0}, [[]], [[1]]),
    "tuple": (
        {"type": "array", "prefixItems": [INTEGER, string()], "items": False, "minItems": 1},
        [[1], [1, "a"]],
        [[], ["a"], [1, "a", 2]],
    ),
    "enum": (
        {"enum": ["a", "ab", 1, 12, 0.1, None, [1, {"k": "v"}], {}]},
        ["a", "ab", 1, 12, 0.1, None, [1, {"k": "v"}], {}],
        ["abc", 2, [1]],
    ),
    "filtered enum": (
        {
            "type": ["string", "integer"],
            "enum": ["a", "abc", 1, 6, 9, 1.5, None],
            "maxLength": 2,
            "minimum": 2,
            "multipleOf": 2,
        },
        ["a", 6],
        ["abc", 1, 9, 1.5, None],
    ),
    "type list": ({"type": ["number", "null"], "maximum": 0}, [None, -2.5, 0], [0.1, "a"]),
    "tree": (
        TREE,
        [{"value": 1, "children": [{"value": 2, "children": []}]}],
        [{"value": 1, "children": [{}]}],
    ),
    "linked": (LINKED, [{"next": {"next": None}}], [{"next": {}}]),
    "siblings": (
        {
            "$defs": {"n": INTEGER | {"minimum": 0}},
            "allOf": [{"$ref": "#/$defs/n"}],
            "anyOf": [{"maximum": 3}, {"minimum": 100}],
        },
        [0, 3, 100],
        [-1, 4, 99, "a"],
    ),
    "one of": (PETS, [{"kind": "cat", "lives": 9}, {"kind": "dog"}], [{"kind": "cat"}]),
    "lengths": (string(minLength=2, maxLength=5), ["😀😀", '"\\\n\x01é'], ["😀", "abcdef"]),
    "long": (string(minLength=35, maxLength=45), ["a" * 45], ["a" * 34, "a" * 46, "a" * 80]),
    "two strings": (
        {"anyOf": [string(maxLength=1), string(pattern="^a{3,9}$")]},
        ["x", "aaaaa"],
        ["aa"],
    ),
    "pattern": (
        string(pattern=r'^(?:[A-Z]{2}-\d{1,3}|é+[^a-z]?|"\\\t[\u4e00-\u9fff])$'),
        ["AB-12", "éé😀", '"\\\t日'],
        ["AB-1234", "éa", ""],
    ),
    "unanchored": (
        string(pattern="ab|^c|d$", maxLength=6),
        ["xxabxx", "cx", "xd"],
        ["xc", "dx", "xxxxxab"],
    ),
    "nfa": (
        string(pattern="^[a-z_]*_[a-z_]{24}$"),
        ["_" * 25, "a_b_" + "c" * 24],
        ["_" * 24, "_" + "c" * 25],
    ),
    "many patterns": (
        {"anyOf": [string(pattern=f"^[^{letter}]{{0,5}}{letter}.?$") for letter in "aeinost"]},
        ["xxa", "aae!", "é日t😀"],
        ["", "xyz", "aeinost!!"],
    ),
    "pattern and length": (
        string(pattern="^(abc)+$", minLength=4, maxLength=10),
        ["abc" * 2, "abc" * 3],
        ["abc", "abc" * 4],
    ),
    "date": (
        string(format="date"),
        ["2024-02-29", "2000-02-29"],
        ["2023-02-29", "1900-02-29", "2024-04-31"],
    ),
    "date-time": (
        string(format="date-time"),
        ["2024-12-31T23:59:59.5+01:00"],
        ["2024-12-31T24:00:00Z"],
    ),
    "time": (string(format="time"), ["08:30:00Z"], ["08:30:00"]),
    "duration": (string(format="duration"), ["P1Y2M3DT4H5M6S", "PT90M", "P2W"], ["P", "PT", "P1H"]),
    "email": (string(format="email"), ["a.b+c@mail.example.org"], ["a@", "a..b@example.org"]),
    "hostname": (string(format="hostname"), ["localhost", "a-b.example.org"], ["-a.org", "a..org"]),
    "ipv4": (string(format="ipv4"), ["192.0.2.255"], ["192.0.2.256", "192.0.02.1"]),
    "ipv6": (string(format="ipv6"), ["::", "2001:db8::1", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2:3"]),
    "uuid": (string(format="uuid"), ["123e4567-e89b-12d3-a456-426614174000"], ["123e4567"]),
    "uri": (string(format="uri"), ["https://example.org:80/a%20b?x=1#y", "urn:a:b"], ["a b", "/x"]),
    "integers": (
        INTEGER | {"minimum": -17, "exclusiveMaximum": 1203},
        [-17, 0, 999, 1202],
        [-18, 1203, 1.5],
    ),
    "wide integers": (
        INTEGER | {"minimum": 2**62, "maximum": 2**63 - 1},
        [2**62, 2**63 - 1],
        [2**62 - 1, 2**63],
    ),
    "numbers": (
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1.25},
        [0.001, 1, 1.25, 0.1 + 0.2],
        [0, 1.251, -0.5],
    ),
    "negative": (
        {"type": "number", "minimum": -10.5, "exclusiveMaximum": -0.03},
        [-10.5, -0.031, -7],
        [-10.51, -0.03, 0],
    ),
    "tiny": ({"type": "number", "minimum": 1e-30, "maximum": 2e-30}, [], [0]),
    "huge": (
        {"type": "number", "minimum": 1e30, "maximum": 1.7976931348623157e308},
        [10**30],
        [10**29],
    ),
    "sevens": (INTEGER | {"multipleOf": 7, "minimum": 10, "maximum": 100}, [14, 98], [7, 15, 105]),
    "cents": ({"type": "number", "multipleOf": 0.05, "minimum": 0}, [0, 1.1, 19.95], [0.01, 1.051]),
    "hours": (INTEGER | {"multipleOf": 3600}, [0, -7200], [360, 3601]),
}


@pytest.mark.parametrize("name", CASES)
def test_random_replies_are_valid(drive, name):
    schema = CASES[name][0]
    replies = drive(schema, walks=60)["replies"]
    for reply in replies:
        validate(reply, schema)
    assert len(set(replies)) > 1


@pytest.mark.parametrize("name", CASES)
def test_valid_documents_pass_and_others_do_not(drive, name):
    schema, good, bad = CASES[name]
    styles = [{}, {"separators": (",", ":")}, {"indent": 2}]
    texts = [
        json.dumps(value, ensure_ascii=False, **style) for value in good + bad for style in styles
    ]
    expected = [True] * (len(good) * len(styles)) + [False] * (len(bad) * len(styles))
    accepted = drive(schema, texts=texts)["accepted"]
    assert dict(zip(texts, accepted, strict=True)) == dict(zip(texts, expected, strict=True))


@pytest.mark.parametrize(
    "name", ["object", "lengths", "long", "two strings", "additional", "pattern", "many patterns"]
)
def test_masks_hold_exactly_the_tokens_that_are_accepted(drive, name):
    assert len(drive(CASES[name][0], walks=5, audit=True)["replies"]) == 5


@pytest.mark.parametrize(
    ("low", "high", "step"), [(-120, 37, 1), (9, 101, 3), (-100, -10, 10), (0, 0, 1)]
)
def test_every_number_near_a_range(drive, low, high, step):
    schema = {"type": "number", "minimum": low / 10, "maximum": high / 10, "multipleOf": step / 10}
    hundredths = range(-1300, 1300)
    accepted = drive(schema, texts=[str(n / 100) for n in hundredths])["accepted"]
    assert accepted == [10 * low <= n <= 10 * high and n % (10 * step) == 0 for n in hundredths]


def test_what_json_forbids_or_would_never_end(drive):
    good = ['"\\u00e9\\ud83d\\ude00\\/"', "-0.5E+10", "[\n" + " " * 20 + "]"]
    bad = ['"\\ud83d"', '"\\ude00"', '"\n"', '"\\x"', "01", "1.", "-", "[1,]", "1 ", '"<pad>"']
    bad += ["[\n\n]", "[  ]", "[\n" + " " * 21 + "]", "1" * 19, "0." + "1" * 21, "1e100"]
    assert drive({}, texts=good + bad)["accepted"] == [True] * len(good) + [False] * len(bad)


def test_unicode_categories(drive):
    texts = ['"Émile"', '"Жук"', '"émile"', '"A1"']
    assert drive(string(pattern=r"^\p{Lu}\p{L}+$"), texts=texts)["accepted"] == [
        True,
        True,
        False,
        False,
    ]


def test_random_expressions_match_as_pythons_do(drive):
    rng = random.Random(0)

    def expression(depth):
        if not depth:
            return rng.choice(["a", "b", ".", "[^a]", "[a-b]", r"\w", "(?:)", "(?:^)", "(?:$)"])
        form = rng.choice(
            [
                "{}{}",
                "{}{}",
                "(?:{}|{})",
                "(?:{})*",
                "(?:{})+?",
                "(?:{}){{1,2}}",
                "({})?",
                "({}){{2,}}",
            ]
        )
        return form.format(expression(depth - 1), expression(depth - 1))

    words = ["".join(word) for n in range(5) for word in itertools.product("ab-", repeat=n)]
    for _ in range(150):
        pattern = rng.choice(["^{}$", "^{}", "{}"]).format(expression(3))
        answer = drive(string(pattern=pattern, maxLength=3), texts=[json.dumps(w) for w in words])
        expected = [len(word) <= 3 and bool(re.search(pattern, word)) for word in words]
        assert answer.get("accepted", [False] * len(words)) == expected, pattern


def test_random_counts_match_as_pythons_do(drive):
    """A DFA leaves out the copies of a count that a later one covers."""
    rng = random.Random(1)

    def expression(depth):
        if not depth:
            return rng.choice(["a", "b", "[ab]", "a?", "b*", "[ab]+", "(?:a|ab)"])
        low = rng.randrange(3)
        count = f"(?:{expression(depth - 1)}){{{low},{low + rng.randrange(4)}}}"
        return rng.choice([count, count + expression(depth - 1), expression(0) + count])

    words = ["".join(word) for n in range(7) for word in itertools.product("ab", repeat=n)]
    for _ in range(150):
        pattern = rng.choice(["^{}$", "^{}$", "{}$", "^{}"]).format(expression(2))
        answer = drive(string(pattern=pattern), texts=[json.dumps(word) for word in words])
        assert answer["accepted"] == [bool(re.search(pattern, word)) for word in words], pattern


def test_an_ambiguous_pattern_is_followed_to_its_end(drive):
    texts = ["a" * 2000, "ab " * 300, "ab " * 300 + "a", " a"]
    answer = drive(string(pattern=r"^(\S+\s*){1,300}$"), texts=[json.dumps(t) for t in texts])
    assert answer["accepted"] == [True, True, False, False]


def test_ambiguous_recursion_is_followed_to_its_end(drive):
    """Either branch fits each level, which makes 2 ** 100 readings."""
    branches = [{"type": "array", "items": {"$ref": "#"}, "maxItems": most} for most in (1, 2)]
    texts = ["[" * 100 + inner + "]" * 100 for inner in ("", "[], []", "[], [], []")]
    assert drive({"anyOf": branches}, texts=texts)["accepted"] == [True, True, False]


def test_a_reply_outlives_the_cache_of_states(drive):
    """Each character of a counted string is a new state, so this fills the cache several times."""
    schema = strict(a={"type": "array", "items": string(maxLength=20000)}, b=INTEGER)
    texts = [json.dumps({"a": ["xy" * 10000 + more], "b": 1}) for more in ("", "z")]
    assert drive(schema, texts=texts)["accepted"] == [True, False]


UNENFORCEABLE = {
    "uniqueItems": {"type": "array", "uniqueItems": True},
    'negated "const"': strict(a={"not": {"const": [1]}}),
    "patternProperties": {"patternProperties": {"a(?=b)": INTEGER}},
    "minProperties": {"minProperties": 6},
    "maxContains": {"contains": INTEGER, "maxContains": 2},
    "unevaluatedProperties": {"allOf": [{}], "unevaluatedProperties": False},
    "$dynamicRef": {"$dynamicRef": "#a"},
    "multipleOf": INTEGER | {"multipleOf": 1234567},
    "format": string(format="postcode"),
    "$ref": {"$ref": "other.json"},
    "look-around": string(pattern="a(?=b)"),
    "back reference": string(pattern=r"(a)\1"),
    "states": string(pattern="^((a{1000}){1000}){1000}$"),
    "alternatives": {
        "type": "null",
        "allOf": [{"anyOf": [{"minimum": 9 * i + j} for j in range(9)]} for i in range(9)],
        "not": {"const": None},
    },
    "too ambiguous": {"anyOf": [string(pattern=f"^a*{i}$") for i in range(257)]},
    "read in many ways": {"anyOf": [string(pattern=f"{i}.{{32}}$") for i in range(9)]},
    "1048576 states": string(pattern="((){100000}){100000}"),
    "nested too deeply": string(pattern="(" * 100 + ")" * 100),
    "longer than": {"description": "x" * 2**20},
}


@pytest.mark.parametrize("cause", UNENFORCEABLE)
def test_what_cannot_be_enforced_is_named(drive, cause):
    answer = drive(UNENFORCEABLE[cause])
    assert answer["unsupported"] and cause in answer["error"]


MALFORMED = [
    ([], "object or a boolean"),
    ({"type": "text"}, "text"),
    ({"maxLength": -1}, "maxLength"),
    ({"required": "a"}, "required"),
    ({"$ref": "#/$defs/gone"}, "points to nothing"),
    ({"$ref": "#"}, "back to itself"),
    (string(pattern="(a"), "not closed"),
    (string(pattern="[a"), "unfinished"),
    (False, "no value"),
    ({"enum": []}, "no value"),
    (INTEGER | {"minimum": 1.2, "maximum": 1.8}, "no value"),
    (string(pattern="^ab$", minLength=3), "no value"),
    (strict(again={"$ref": "#"}), "no value"),
]


@pytest.mark.parametrize(("schema", "cause"), MALFORMED)
def test_malformed_and_impossible_schemas(drive, schema, cause):
    answer = drive(schema)
    assert not answer["unsupported"] and cause in answer["error"]


def function(name, parameters=None, **more):
    return {
        "type": "function",
        "function": {"name": name, "description": "", "parameters": parameters or strict(), **more},
    }


ADD = strict(a=INTEGER)
CHAT = {
    "messages": [{"role": "user", "content": "Hi"}],
    "tools": [function("add", ADD), function("now")],
}
HERMES = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
LLAMA = '{"name": "add", "parameters": {"a": 1}}'
MISTRAL = '[TOOL_CALLS]add[ARGS]{"a": 1}'
HARMONY = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
MARKERS = [
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|channel|>",
    "<|message|>",
    "<|end|>",
    "<|start|>",
    "<|constrain|>",
    "<|python_tag|>",
]
REQUIRED = {"tool_choice": "required"}
NUMBER_FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": INTEGER}}}
STRICT = {"tools": [function("add", ADD, strict=True)]}
ONLY_NOW = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [function("now")]}}

# What a template shows of its syntax, the request, and replies that fit and that do not.
REPLIES = {
    "required": (
        "",
        REQUIRED,
        [HERMES, f"{HERMES}\n{HERMES}"],
        ["", "Hi", HERMES.replace("1", "[]")],
    ),
    "single": ("", REQUIRED | {"parallel_tool_calls": False}, [HERMES], [f"{HERMES}\n{HERMES}"]),
    "named": ("", {"tool_choice": function("now")}, [], [HERMES]),
    "allowed": ("", {"tool_choice": ONLY_NOW}, ["Hi"], [HERMES]),
    "format or call": ("", NUMBER_FORMAT, ["1", HERMES], ["Hi", "<think></think>\n\n1"]),
    "format, no call": ("", NUMBER_FORMAT | {"tool_choice": "none"}, ["1"], [HERMES]),
    "may reason": (
        "{# <think> #}",
        NUMBER_FORMAT,
        ["1", "<think>a</</think>\n\n1"],
        ["<think>1", "<think></think>"],
    ),
    "is reasoning": ("<think>\n", REQUIRED, [f"a</think>\n\n{HERMES}", HERMES], ["a", "a</think>"]),
    "strict": (
        "",
        STRICT,
        ["", "a <tool", f"Wait.\n{HERMES}"],
        ["Wait. " + HERMES.replace("1", "1.5")],
    ),
    "llama": ("{# <|start_header_id|>ipython #}", REQUIRED, [LLAMA], [LLAMA * 2, HERMES]),
    "llama strict": (
        "{# <|start_header_id|>ipython #}",
        STRICT,
        ["Hi {}", LLAMA, "<|python_tag|>" + LLAMA],
        ["{}"],
    ),
    "mistral": ("{# [ARGS] #}", REQUIRED, [MISTRAL, MISTRAL * 2], ["[ARGS]", MISTRAL[1:]]),
    "harmony": ("{# <|channel|> #}", REQUIRED, [HARMONY, ANALYSIS + HARMONY], [ANALYSIS]),
    "harmony format": (
        "{# <|channel|> #}",
        NUMBER_FORMAT,
        [ANALYSIS + "<|channel|>final<|message|>1"],
        ["1"],
    ),
}


@pytest.mark.parametrize("name", REPLIES)
def test_whole_replies(tmp_path, name):
    template, fields, good, bad = REPLIES[name]
    write_text_model(tmp_path, special=MARKERS, added=["<think>", "</think>", "<tool_call>"])
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}{{ tools }}" + template)
    with Driver(tmp_path) as driver:
        assert driver(chat=CHAT) == {"free": True}
        accepted = driver(chat=CHAT | fields, texts=good + bad)["accepted"]
    assert accepted == [True] * len(good) + [False] * len(bad)


def test_a_tool_that_nothing_satisfies_is_named(tmp_path):
    write_text_model(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}{{ tools }}")
    tools = [function("add", ADD), function("never", strict(a=False), strict=True)]
    with Driver(tmp_path) as driver:
        answer = driver(chat=CHAT | REQUIRED | {"tools": tools})
    assert 'tool "never": no value' in answer["error"]


def test_a_mask_outlives_the_cache_of_states(smollm2):
    """Nearly each token leads this NFA to a state of its own."""
    pattern = "^[a-z]{0,14}[aeiost][a-z]{14}$|^[a-z]{0,9}[b-m][a-z]{9}$"
    with Driver(smollm2) as driver:
        (reply,) = driver(string(pattern=pattern), walks=1, audit=True)["replies"]
    validate(reply, string(pattern=pattern))


def test_a_published_tokenizer(smollm2):
    schema = strict(name=string(maxLength=30), tags={"type": "array", "items": string()}, pet=PETS)
    value = {"name": "Zoë 😀", "tags": ["a b", "<c>"], "pet": {"kind": "dog"}}
    with Driver(smollm2) as driver:
        answer = driver(schema, walks=10, texts=[json.dumps(value, ensure_ascii=False)])
    assert answer["accepted"] == [True]
    for reply in answer["replies"]:
        validate(reply, schema)
