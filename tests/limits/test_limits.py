"""docs/limits.md: what passes a limit is refused at once, and what does not costs linear time."""

import itertools
import json
import os
import shutil
import sys

import pytest
from support import BUILD, PROGRAM, ROOT, millrace

CAPS = ("--as=1500000000", "--cpu=10")  # bytes of addresses, and seconds of processor time
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(ROOT / "tests" / "fuzz" / "model", tmp_path / "model")


@pytest.fixture
def cost(model):
    def run(scenario, caps=CAPS, **settings):
        usual = {"scenario": scenario, "model": model, "threads": 1, "device": "cpu"}
        text = json.dumps(usual | settings, default=str)
        driver, one_heap = BUILD / "tests" / "scenario_cost", {"MALLOC_ARENA_MAX": "1"}
        return json.loads(millrace(*caps, driver, stdin=text, env=one_heap, program="prlimit"))

    return run


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def nested(depth):
    return "[" * depth + "]" * depth


# ---- Refusals ------------------------------------------------------------------------------------

FILES = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"]


def open_whole(cost):
    return cost("engine")["error"] or cost("open", text="a", chat=json.dumps(HELLO))["error"]


@pytest.mark.parametrize("file", ["config.json", *FILES])
def test_a_huge_file(file, model, cost):
    (model / file).write_text("{}")
    os.truncate(model / file, 1 << 29)
    assert f"{file} is larger than the limit of 128 MiB" in open_whole(cost)


def test_json_that_is_too_deep_or_too_wide(model, cost):
    def verdict(value):
        (model / "generation_config.json").write_text(f'{{"key": {value}}}')
        return open_whole(cost)

    assert verdict(nested(127)) is None
    assert verdict(json.dumps('"' + "[," * 5_000_000)) is None
    assert "nested more than 128 deep" in verdict(nested(128))
    assert "limit of 4194304 JSON values" in verdict("[" + "{}," * 7_000_000 + "0]")


@pytest.mark.parametrize("scenario", ["render", "constrain", "parse"])
def test_a_conversation_that_is_too_deep(scenario, cost):
    assert "nested more than 128 deep" in cost(scenario, chat=nested(10**5))["error"]


def test_a_safetensors_header_that_is_too_long(model, cost):
    (model / "model.safetensors").write_bytes((10**8 + 1).to_bytes(8, "little"))
    os.truncate(model / "model.safetensors", 1 << 29)
    assert "does not begin with a safetensors header" in cost("open", weights=1)["error"]


MIXTURE = {"model_type": "mixtral", "num_key_value_heads": 1}
BACKTRACKING = {"quant_method": "fp8", "ignored_layers": [r"(.*)*(.*)*\1\2\d\d"]}
CONFIGS = {
    "from 1 to 4096": {"num_hidden_layers": 4097},
    "from 1 to 16777216": {"vocab_size": 2**24 + 1},
    "at most 131072": MIXTURE | {"num_hidden_layers": 4096, "num_local_experts": 4096},
    "67108864 values": {"num_hidden_layers": 4096, "hidden_size": 2**24, "head_dim": 16},
    "at most 1024 ids": {"vocab_size": 10**6, "eos_token_id": list(range(300_000))},
    "limit of 100000 steps": {"quantization_config": BACKTRACKING},
}


@pytest.mark.parametrize("words", CONFIGS)
def test_a_config(words, model, cost):
    edit(model / "config.json", **CONFIGS[words])
    assert words in cost("engine")["error"]


def test_describing_the_deepest_drafter_takes_linear_time(model):
    """A search of the earlier operators for each weight would pass the limit."""
    edit(model / "config.json", num_hidden_layers=4096)
    command = (PROGRAM, "inspect", model, "--draft", model, "-pp", 2, "--json")
    assert json.loads(millrace("--cpu=10", *command, program="prlimit"))["drafter_bytes"]


def test_describing_a_very_wide_model_fills_none_of_its_vectors(model):
    edit(model / "config.json", hidden_size=2**24, head_dim=16)  # three norms of 64 MiB
    script = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
    script += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    report = millrace("-c", script, PROGRAM, "inspect", model, program=sys.executable)
    assert int(report.split()[-1]) < 64 << 10


def sequence(key, step, count):
    return {"type": "Sequence", key: [step] * count}


GROWTH = {"type": "Replace", "pattern": {"String": "a"}, "content": "a" * 1000}
SPLIT = {"type": "Split", "pattern": {"Regex": r"(a|aa)+\1[bc]"}}
MARKS = {"type": "Metaspace", "replacement": " a" * 100}
SPECIALS = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "s"}}] * 30_000,
    "special_tokens": {"s": {"ids": [1] * 30_000}},
}
BUDGET = "limit of 256 steps for each byte"
TOKENIZERS = [
    ({"normalizer": sequence("normalizers", GROWTH, 30)}, BUDGET),
    ({"decoder": sequence("decoders", GROWTH, 30)}, BUDGET),
    ({"pre_tokenizer": sequence("pretokenizers", MARKS, 30)}, BUDGET),
    ({"pre_tokenizer": SPLIT}, BUDGET),
    ({"normalizer": sequence("normalizers", {"type": "NFC"}, 32)}, "more than 32 steps"),
    ({"post_processor": SPECIALS}, "limit of 1024 tokens"),
    ({"added_tokens": [{"content": "a" * 1025}]}, "limit of 1024 bytes"),
    ({"model": {"vocab": {"a": 2**24}, "merges": []}}, "from 0 to 16777215"),
]


@pytest.mark.parametrize(("stages", "words"), TOKENIZERS, ids=range(len(TOKENIZERS)))
def test_a_tokenizer(stages, words, model, cost):
    edit(model / "tokenizer.json", **stages)
    assert words in cost("tokenize", text=("a" * 80 + " b ") * 10)["error"]


LOOP = "{% for _ in range(100000) %}"
TEMPLATES = {
    "longer than the limit of 1 MiB": "a" * (2**20 + 1),
    "limit of 1000 levels": "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
    "limit of 100000000 steps": f"{{% set a = [0] * 99999 %}}{LOOP}{{{{ 1 in a }}}}{{% endfor %}}",
    "limit of 64 MiB": "{{ 'a' * 10 ** 12 }}",
    "limit of 1024 MiB": "{{ [0] * 10 ** 12 }}",
}


@pytest.mark.parametrize("words", TEMPLATES)
def test_a_template(words, cost):
    """Loading tries it on several chats, and rendering in several ways: none may start afresh."""
    function = {"name": "f", "arguments": "{}"}
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": function}]}
    chat = json.dumps({"messages": [call]})
    assert words in cost("open", template=TEMPLATES[words], chat=chat)["error"]


@pytest.mark.parametrize(
    "work",
    ["a.strip(b)", "a.rfind(b)", "a.isalpha()", "a.splitlines()", "{a: 1}[d]", "c | string"],
)
def test_a_template_pays_for_all_that_it_reads(work, cost):
    values = "{% set a, b, c = 'a' * 10 ** 7, 'b' * 10 ** 6 + 'a', [0.1 + 0.2] * 1000 %}"
    values += "{% set d = 'a' * 10 ** 7 %}"
    template = f"{{% if slow %}}{values}{LOOP}{{% set _ = {work} %}}{{% endfor %}}{{% endif %}}"
    template += "{{ messages }}"
    chat = json.dumps(HELLO | {"chat_template_kwargs": {"slow": True}})
    assert "limit of 100000000 steps" in cost("render", template=template, chat=chat)["error"]


def choices(count, k=0):
    return {"anyOf": [{"minimum": 1000 * k + i} for i in range(count)]}


ENUMS = [{"enum": list(range(start, start + 10_000))} for start in (0, 10_000)]
STEPS = "more than 67108864 steps"
SCHEMAS = [
    ({"title": "a" * 2**20}, "longer than 1048576 bytes"),
    ({"enum": list(range(10_001))}, "more than 10000 values"),
    ({"pattern": "((a{999}){999}){999}"}, "more than 1048576 states"),
    ({"pattern": "a" * 8193}, "longer than 8192 bytes"),
    ({"pattern": "(" * 65 + ")" * 65}, "nested too deeply"),
    ({"allOf": [{"minimum": i} for i in range(129)]}, "more than 128 assertions"),
    (
        {"type": "null", "not": {"const": None}, "allOf": [choices(100, k) for k in range(3)]},
        "200000 alternatives",
    ),
    ({"allOf": ENUMS} | choices(1000), STEPS),
]


@pytest.mark.parametrize(("schema", "words"), SCHEMAS, ids=range(len(SCHEMAS)))
def test_a_schema(schema, words, cost):
    assert words in cost("constrain", schema=json.dumps(schema))["error"]


# ---- Growth --------------------------------------------------------------------------------------


def grow_vocabulary(model, size):
    """Every string of a few letters becomes a token, merged from its last letter and the rest."""
    tokenizer = json.loads((ROOT / "tests" / "fuzz" / "model" / "tokenizer.json").read_text())
    vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    words = ("".join(w) for n in range(2, 9) for w in itertools.product("abcdfgij", repeat=n))
    for word in itertools.islice(words, size):
        vocab[word] = len(vocab)
        merges.append([word[:-1], word[-1]])
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    edit(model / "config.json", vocab_size=len(vocab) + 5, eos_token_id=len(vocab))
    return {}


def with_window(model, prompt):
    """Full attention is quadratic by its nature."""
    window = {"sliding_window": 16, "num_key_value_heads": 1, "max_position_embeddings": 2**20}
    edit(model / "config.json", model_type="mistral", **window)
    return {"prompt": prompt}


def with_spaces_stripped(model, text):
    edit(model / "tokenizer.json", added_tokens=[{"content": "\n", "rstrip": True}])
    return {"text": text}


def long_chat(turns):
    return {"chat": json.dumps({"messages": HELLO["messages"] * turns})}


def long_reply(text):
    return {"chat": json.dumps(HELLO | {"tools": [{"function": {"name": "f"}}]}), "reply": text}


def wide_schema(count):
    return {"schema": json.dumps({"properties": {str(i): {"maxLength": i} for i in range(count)}})}


CALL = '<tool_call>{"name": "f", "arguments": {"code": "%s"}}</tool_call>'
# A scenario, and its settings at n times a usual size.
WORK = {
    "a text": ("tokenize", lambda m, n: {"text": "The e\u0301clair, at 10.\n" * 2000 * n}),
    "one word": ("tokenize", lambda m, n: {"text": "the" * 10_000 * n}),
    "spaces": ("tokenize", lambda m, n: {"text": " " * 30_000 * n + "a"}),
    "stripped spaces": ("tokenize", lambda m, n: with_spaces_stripped(m, "\n" * 10_000 * n)),
    "a chat": ("render", lambda m, n: long_chat(500 * n)),
    "a schema": ("constrain", lambda m, n: wide_schema(200 * n)),
    "a reply": ("parse", lambda m, n: long_reply("a < b, [c]. " * 3000 * n)),
    "a call": ("parse", lambda m, n: long_reply(CALL % ("if (a[i] > 0) {}" * 1000 * n))),
    "a prompt": ("generate", lambda m, n: with_window(m, 4000 * n)),
    "a batch": ("generate", lambda m, n: {"batch": 100 * n}),
    "a vocabulary, to open": ("open", lambda m, n: grow_vocabulary(m, 15_000 * n) | {"text": "a"}),
    "a vocabulary, to sample": (
        "generate",
        lambda m, n: grow_vocabulary(m, 15_000 * n) | {"schema": '{"type": "string"}'},
    ),
}


@pytest.mark.parametrize("work", WORK)
def test_ten_times_the_input_costs_about_ten_times_as_much(work, model, cost):
    """Quadratic work would cost a hundred times. Arrays double, and caches favour the small."""
    scenario, settings = WORK[work]
    caps = CAPS[:1]  # under a cap on time, the kernel counts it only in ticks
    usual = cost(scenario, caps, **settings(model, 1))
    larger = settings(model, 10)
    tenfold = min((cost(scenario, caps, **larger) for _ in range(2)), key=lambda c: c["seconds"])
    assert usual["error"] is tenfold["error"] is None
    assert tenfold["bytes"] < 25 * usual["bytes"]
    assert tenfold["seconds"] < 40 * usual["seconds"]
