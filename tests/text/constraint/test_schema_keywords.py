"""The keywords that relate a value's parts, negate schemas or refer to them, by example."""

import json

import jsonschema
import pytest
from test_constraints import CHAT, INTEGER, REQUIRED, exactly, function, strict, string
from test_random_schemas import DRAFT, chat_driver

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
OBJECT = {"type": "object"}


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    with chat_driver(tmp_path_factory.mktemp("model")) as driver:
        yield driver


def having(**properties):
    return OBJECT | {"properties": properties}


def tagged(tag):
    return {"if": having(kind={"const": tag}), "then": having(n={"const": tag})}


# A schema, texts that it must accept, and texts that it must not.
CASES = {
    "patternProperties": (
        having(x1={"minimum": 5}) | {"patternProperties": {"^x": INTEGER, "1": {"maximum": 7}}},
        ['{"x1": 6, "xy": 9, "a1": "s"}', "{}"],
        ['{"x1": 4}', '{"x1": 8}', '{"x1": 5.5}', '{"xx1": 8}', '{"\\u0078": "s"}', '{"y": 1}'],
    ),
    "many patterns": (
        OBJECT | {"patternProperties": {f"^p{i}_": {"const": i} for i in range(20)}},
        ['{"p19_a": 19, "p1_": 1}'],
        ['{"p1_": 19}'],
    ),
    "propertyNames": (
        having(long=INTEGER, a=INTEGER)
        | {"propertyNames": {"maxLength": 2}, "additionalProperties": True},
        ['{"a": 1, "日本": 2}'],
        ['{"long": 1}', '{"abc": 1}'],
    ),
    "counted names": (
        having(a=INTEGER, b=INTEGER, c=INTEGER) | {"minProperties": 1, "maxProperties": 2},
        ['{"b": 1}', '{"a": 1, "c": 1}'],
        ["{}", '{"a": 1, "b": 1, "c": 1}', '{"z": 1}'],
    ),
    "counted map": (
        OBJECT | {"additionalProperties": INTEGER, "minProperties": 3, "maxProperties": 4},
        ['{"k1": 1, "k2": 1, "k3": 1}', '{"a": 1, "b": 1, "c": 1, "d": 1}'],
        [
            '{"a": 1, "b": 1}',
            '{"a": 1, "b": 1, "a": 1}',
            '{"a": 1, "b": 1, "\\u0061": 1}',
            '{"a": 1, "b": 1, "c": 1, "d": 1, "e": 1}',
        ],
    ),
    "a duplicate undoes no witness": (
        OBJECT | {"not": {"additionalProperties": INTEGER}},
        ['{"a": 1, "b": null}'],
        ['{"a": null, "a": 1}', "{}"],
    ),
    "dependencies": (
        DRAFT_7
        | having(card=INTEGER, address=string(), age=INTEGER)
        | {"dependencies": {"card": ["address"], "address": having(age={"minimum": 18})}},
        ['{"card": 1, "address": ""}', '{"age": 3}'],
        ['{"card": 1}', '{"address": "", "age": 3}'],
    ),
    "many dependencies": (
        having(**{f"{side}{i}": INTEGER for i in range(40) for side in "ab"})
        | {"dependentRequired": {f"a{i}": [f"b{i}"] for i in range(40)}},
        ['{"a3": 1, "b3": 1, "b39": 1}'],
        ['{"a3": 1, "b4": 1}'],
    ),
    "many ifs": (
        having(kind=INTEGER, n=INTEGER) | {"allOf": [tagged(i) for i in range(20)]},
        ['{"kind": 7, "n": 7}', '{"kind": 20, "n": 7}', "{}"],
        ['{"kind": 7, "n": 8}', '{"n": 7}'],
    ),
    "either property": (
        having(a=INTEGER, b=INTEGER) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        ['{"a": 1}', '{"b": 1}'],
        ["{}", '{"a": 1, "b": 1}'],
    ),
    "either multiple": (
        INTEGER | {"oneOf": [{"multipleOf": 3}, {"multipleOf": 5}]},
        ["9", "-10"],
        ["15", "0", "2"],
    ),
    "both multiples": (
        {"type": "number", "allOf": [{"multipleOf": 0.4}, {"multipleOf": 3}]},
        ["6", "-12.0"],
        ["3", "1.2"],
    ),
    "no integer": (
        {"oneOf": [INTEGER, {"type": "number"}]},
        ["0.5", "-37.774929123456"],
        ["1", "1.0", "1e2", "1.00000000000000000001"],
    ),
    "either format": (
        string(oneOf=[{"format": "ipv4"}, {"format": "ipv6"}, {"format": "email"}]),
        ['"192.0.2.1"', '"::1"', '"a@example.org"'],
        ['"a"'],
    ),
    "other constants": (
        {"type": ["string", "number", "boolean"], "not": {"enum": ["a", 0, 2.5, True]}},
        ['"ab"', '""', "2.4", "-1", "false"],
        ['"a"', '"\\u0061"', "0", "-0", "0.0", "2.50", "true"],
    ),
    "a thousand titles": (
        {"oneOf": [{"const": f"v{i}", "title": str(i)} for i in range(1000)]},
        ['"v0"', '"v999"'],
        ['"v1000"'],
    ),
    "a repeated constant": ({"oneOf": [{"enum": [1, 2, 3]}, {"const": 1.0}]}, ["2"], ["1", "1.0"]),
    "contains": (
        {"type": "array", "items": INTEGER, "contains": {"minimum": 5}, "maxItems": 3},
        ["[5]", "[1, 2, 7]"],
        ["[]", "[1, 2]", "[7, 1, 1, 1]"],
    ),
    "uniqueItems": (
        {"type": "array", "items": {"enum": ["a", "b", 1, 1.0]}, "uniqueItems": True},
        ["[]", '["b", 1, "a"]'],
        ['["a", "b", "a"]', "[1, 1.0]"],
    ),
    "unevaluatedProperties": (
        having(a=INTEGER) | {"unevaluatedProperties": string()},
        ['{"a": 1, "b": ""}'],
        ['{"b": 1}'],
    ),
    "no extra keys": (having(a=INTEGER), ['{"a": 1}'], ['{"a": 1, "b": 1}']),
    "extra keys by the letter": (DRAFT | having(a=INTEGER), ['{"a": 1, "b": 1}'], ['{"a": ""}']),
    "identifiers": (
        {
            "$id": "https://example.org/s/root.json",
            "type": "array",
            "prefixItems": [{"$ref": to} for to in ("#n", "inner.json", "/s/inner.json#/$defs/x")],
            "$defs": {
                "x": INTEGER | {"$anchor": "n"},
                "inner": {"$id": "inner.json", "$ref": "#/$defs/x", "$defs": {"x": string()}},
            },
        },
        ['[1, "a", "b"]'],
        ['["a"]', "[1, 1]", '[1, "a", 1]'],
    ),
    "draft 4": (
        DRAFT_4
        | {
            "type": "array",
            "items": [{"$ref": "#n", "type": "string"}],
            "additionalItems": INTEGER | {"not": {"minimum": 3, "exclusiveMinimum": True}},
            "definitions": {"n": INTEGER | {"id": "#n"}},
        },
        ["[9, 3]"],
        ['["a"]', "[9, 4]"],
    ),
    "uri-template": (string(format="uri-template"), ['"/a/{id}{?x,y}"'], ['"/a/{id"']),
    "regex": (string(format="regex"), [r'"^([a-z]+|\\d{1,3})$"'], ['"(a"', '"*"', '"[z-a]"']),
}


@pytest.mark.parametrize("name", CASES)
def test_examples(drive, name):
    schema, good, bad = CASES[name]
    answer = drive(schema, texts=good + bad, walks=4)
    expected = dict.fromkeys(good, True) | dict.fromkeys(bad, False)
    assert dict(zip(good + bad, answer["accepted"], strict=True)) == expected
    kind = jsonschema.validators.validator_for(schema)
    validator = kind(exactly(json.dumps(schema)), format_checker=kind.FORMAT_CHECKER)
    for text in [*good, *filter(None, answer["replies"])]:  # a random walk may not end
        validator.validate(exactly(text))


DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"  # as pydantic writes it

# A parameter's schema, what names its fault, a value that passes and one that is still stopped.
LEFT_OUT = [
    ({"type": "array", "items": INTEGER, "uniqueItems": True}, "uniqueItems", [1, 1], ["a"]),
    (string(pattern=DECIMAL, maxLength=3), "look-around", "x", "1234"),
    (string(pattern="(a"), "not closed", "x", 1),
    (string(format="file-path"), "file-path", "a b", 1),
    (INTEGER | {"$ref": "https://example.org/a.json"}, "$ref", 1, "a"),
    (INTEGER | {"$ref": "#/$defs/gone"}, "points to nothing", 1, "a"),
    (INTEGER | {"$ref": "#/properties/a"}, "back to itself", 1, "a"),
    (string(required=True), "required", "a", 1),
    ({"type": "float", "minimum": 0}, "float", 1.5, -1),
    (OBJECT | {"properties": [], "additionalProperties": False}, "properties", {"b": 1}, 1),
    (having(b="string", c=INTEGER), "object or a boolean", {"b": 1}, {"c": ""}),
    (string(**{"not": {"pattern": DECIMAL}}), "look-around", "1", 1),
    (INTEGER | {"not": {"minimum": 0, "maximum": "9"}}, "maximum", 10, "a"),
    (
        string(**{"if": {"format": "odd"}, "then": False, "else": {"maxLength": 1}}),
        "odd",
        "a",
        "ab",
    ),
]


def try_tool(drive, parameters, values, **more):
    calls = [json.dumps({"name": "f", "arguments": value}) for value in values]
    chat = CHAT | REQUIRED | {"tools": [function("f", parameters, **more)]}
    return drive(chat=chat, texts=[f"<tool_call>\n{call}\n</tool_call>" for call in calls])


@pytest.mark.parametrize(("schema", "fault", "good", "bad"), LEFT_OUT)
def test_only_a_strict_tool_is_refused(drive, schema, fault, good, bad):
    values = [{"a": good}, {"a": bad}]
    assert try_tool(drive, strict(a=schema), values)["accepted"] == [True, False]
    assert fault in try_tool(drive, strict(a=schema), [], strict=True)["error"]


def test_a_tool_gets_no_extra_arguments(drive):
    answer = try_tool(drive, DRAFT | having(a=INTEGER), [{"a": 1}, {"a": 1, "b": 1}], strict=True)
    assert answer["accepted"] == [True, False]


def test_a_keyword_for_another_type_is_no_fault(drive):
    schema = {"allOf": [INTEGER], "format": "int32", "pattern": DECIMAL, "uniqueItems": True}
    assert drive(schema, texts=["1", '"1"'])["accepted"] == [True, False]
