"""Seeded random schemas that combine every keyword, against the jsonschema package."""

import decimal
import itertools
import json
import random

import jsonschema
import pytest
from test_constraints import (
    CHAT,
    INTEGER,
    REQUIRED,
    Driver,
    exactly,
    function,
    strict,
    write_text_model,
)

DRAFT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
KEYS = ["a", "b", "c", "ab"]
SCALARS = [None, True, False, -1, 0, 1, 2, 3, 6, 0.5, 2.25, "", "a", "b", "ab", "bca"]
PATTERNS = ["^a", "b", "^[bc]", "^[a-c]{2}"]  # no $, which Python matches before a last \n too
UNENFORCEABLE = [
    {"uniqueItems": True},
    {"pattern": "^(?!a)"},
    {"patternProperties": {"^(?!a)": INTEGER}, "additionalProperties": False},
    {"propertyNames": {"pattern": "^(?!a)"}},
    {"contains": INTEGER, "maxContains": 1},
    {"contains": INTEGER, "minContains": 2},
    {"multipleOf": 1234567},
    {"not": {"enum": [[], {}, [1]]}},
    {"allOf": [{"required": ["a"]}], "unevaluatedProperties": False},
]


def chat_driver(folder):
    write_text_model(folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ tools }}")
    return Driver(folder)


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    with chat_driver(tmp_path_factory.mktemp("model")) as driver:
        yield driver


def random_schema(rng, depth, extras=()):
    def part():
        return random_schema(rng, depth - 1, extras)

    def parts():
        return [part() for _ in range(rng.randint(2, 3))]

    def keys():
        return rng.sample(KEYS, rng.randint(1, 2))

    def others():
        return {"additionalProperties": rng.choice([True, True, False, part()])}

    def one(names, values):
        return lambda: {rng.choice(names.split()): rng.choice(values)}

    leaves = [
        one("type", TYPES),
        lambda: {"type": rng.sample(TYPES, 3)},
        one("const", SCALARS),
        lambda: {"enum": rng.sample(SCALARS, 5)},
        one("minimum maximum exclusiveMinimum exclusiveMaximum", [0, 1, 2.25]),
        one("multipleOf", [2, 3, 0.5]),
        one("minLength maxLength minItems maxItems", [0, 1, 2]),
        one("minProperties maxProperties", [0, 1, 2, 3]),
        one("pattern", PATTERNS),
        lambda: {"required": keys()},
        lambda: {"dependentRequired": {key: keys() for key in keys()}},
        *[lambda: rng.choice(extras)] * (4 if extras else 0),
    ]
    nested = [
        lambda: {"properties": {key: part() for key in keys()}} | others(),
        lambda: {"properties": {key: part() for key in keys()}, "required": keys()} | others(),
        lambda: {"patternProperties": {p: part() for p in rng.sample(PATTERNS, 2)}} | others(),
        lambda: {rng.choice(["items", "contains", "propertyNames", "not", "not"]): part()},
        lambda: {"prefixItems": [part()], "items": part()},
        lambda: {rng.choice(["allOf", "anyOf", "oneOf", "oneOf"]): parts()},
        lambda: {"if": part()} | {key: part() for key in rng.sample(["then", "else"] * 2, 2)},
        lambda: {"dependentSchemas": {rng.choice(KEYS): part()}},
        lambda: {"not": part()},
    ]
    schema = rng.choice(nested if depth > 0 else leaves)()
    return rng.choice(leaves + nested * (depth > 0))() | schema if rng.random() < 0.5 else schema


def random_value(rng, depth):
    kind = rng.random() if depth else 0
    if kind < 0.35:
        return rng.choice(SCALARS)
    count = rng.randint(0, 3 if depth > 1 else 2)
    if kind < 0.55:
        return [random_value(rng, depth - 1) for _ in range(count)]
    return {key: random_value(rng, depth - 1) for key in rng.sample(KEYS, count)}


def spellings(value):
    """Its JSON text, with the keys in each order."""
    if isinstance(value, list):
        return ["[" + ",".join(row) + "]" for row in itertools.product(*map(spellings, value))]
    if not isinstance(value, dict):
        return [json.dumps(value)]
    members = [[f'"{key}":{text}' for text in spellings(part)] for key, part in value.items()]
    orders = itertools.permutations(members)
    return ["{" + ",".join(row) + "}" for order in orders for row in itertools.product(*order)]


def with_duplicates(rng):
    pairs = [f'"{rng.choice(KEYS[:3])}":{json.dumps(rng.choice(SCALARS))}' for _ in range(3)]
    return "{" + ",".join(pairs) + "}"


def checker(schema):
    validator = jsonschema.Draft202012Validator(exactly(json.dumps(schema)))

    def is_valid(text):
        with decimal.localcontext(prec=200):  # for the remainder of 1e99
            return validator.is_valid(exactly(text))

    return is_valid


@pytest.mark.parametrize(("depth", "count"), [(1, 100), (2, 150), (3, 40)])
def test_exactly_the_valid_values_are_accepted_in_some_order(drive, depth, count):
    rng = random.Random(depth)
    refused = n_valid = n_invalid = 0
    for _ in range(count):
        schema = DRAFT | random_schema(rng, depth)
        is_valid = checker(schema)
        values = [spellings(random_value(rng, 2)) for _ in range(25)]
        texts = [*itertools.chain(*values), *(with_duplicates(rng) for _ in range(5))]
        answer = drive(schema, texts=texts, walks=1)
        if answer.get("unsupported"):
            refused += 1
            continue
        assert "error" not in answer or "no value" in answer["error"], schema
        accepted = set(itertools.compress(texts, answer.get("accepted", [])))
        for text in [*accepted, *filter(None, answer.get("replies", []))]:
            assert is_valid(text), (schema, text)
        for orders in values:
            valid = is_valid(orders[0])
            assert valid == bool(accepted.intersection(orders)), (schema, orders[0])
            n_valid, n_invalid = n_valid + valid, n_invalid + (not valid)
    assert refused < count / 20 and min(n_valid, n_invalid) > 4 * count


def test_constants_are_judged_as_jsonschema_judges_them(drive):
    rng = random.Random(4)
    for _ in range(150):
        values = [random_value(rng, 2) for _ in range(20)]
        schema = {"enum": values, "allOf": [random_schema(rng, 2, [{"uniqueItems": True}])]}
        texts = [json.dumps(value) for value in values]
        accepted = drive(schema, texts=texts).get("accepted", [False] * len(texts))
        assert accepted == list(map(checker(schema), texts)), schema


def test_leaving_a_keyword_out_only_allows_more(drive):
    """For a tool that is not strict. Its other parameter shows that the rest is enforced."""
    rng = random.Random(5)

    def call(value, number=1):
        arguments = f'{{"value": {value}, "n": {number}}}'
        return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'

    for _ in range(150):
        schema = random_schema(rng, 2, UNENFORCEABLE)
        is_valid = checker(schema)
        values = [spellings(random_value(rng, 2)) for _ in range(12)]
        values = [orders for orders in values if is_valid(orders[0])]
        texts = [call(text, n) for orders in values for text in orders for n in (1, 1.5)]
        tools = [function("f", strict(value=schema, n=INTEGER))]
        answer = drive(chat=CHAT | REQUIRED | {"tools": tools}, texts=texts)
        assert not any(answer["accepted"][1::2]), schema
        accepted = set(itertools.compress(texts, answer["accepted"]))
        for orders in values:
            assert accepted.intersection(map(call, orders)), (schema, orders[0])
