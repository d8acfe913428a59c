"""Masks for calls: they take what templates write, and the parser reads valid calls from them."""

import itertools
import json
import random

import pytest
from support.chats import CALLS as OWN
from support.chats import call, drive, reference, say, template
from support.replies import CALL, FINISHED, joined, reply, summary
from test_constraints import (
    CASES,
    INTEGER,
    MARKERS,
    Driver,
    function,
    strict,
    string,
    write_text_model,
)
from test_random_schemas import checker, random_schema

XML, GLM, GEMMA, HERMES = "parameter_tags", "key_tags", "bare_keys", "objects"
MUSE, PYTHON = "recipients", "python_lists"
RAW = [XML, GLM, GEMMA, MUSE]

# Each template that writes calls, and the token that ends its turn.
ENDS = dict.fromkeys(sorted(OWN), "<|stop|>") | {
    "Qwen2.5-Instruct": "<|im_end|>",
    "Qwen3-Instruct-2507": "<|im_end|>",
    "Qwen3": "<|im_end|>",
    "Qwen3-Coder-30B-A3B-Instruct": "<|im_end|>",
    "Qwen3.5-0.8B": "<|im_end|>",
    "Qwen3.5-35B-A3B": "<|im_end|>",
    "Qwen3.6": "<|im_end|>",
    "Qwen3.8": "<|im_end|>",
    "Llama-3.1-8B-Instruct": "<|eot_id|>",
    "Llama-3.2-1B-Instruct": "<|eot_id|>",
    "Mistral-7B-Instruct-v0.3": "</s>",
    "Mistral-Nemo-Instruct-2407": "</s>",
    "Ministral-3-8B-Instruct-2512": "</s>",
    "gemma-4-31B-it": "<|tool_response>",
    "gemma-4-E2B-it": "<|tool_response>",
    "gemma-4-E2B-it-2026-04": "<|tool_response>",
    "gpt-oss": "<|call|>",
    "GLM-4.5": "<|observation|>",
    "DeepSeek-R1": "<｜end▁of▁sentence｜>",
    "DeepSeek-V3.1": "<｜end▁of▁sentence｜>",
}
SPECIALS = [*MARKERS, '<|"|>', "<|tool_call>", "<tool_call|>"]
ADDED = ["<tool_call>", "</tool_call>", "</parameter>", "<parameter=", "<arg_key>", "</arg_value>"]
# With these, random replies find their way out of a raw string.
ADDED += ["\n</parameter>\n<parameter=", "\n</parameter>\n</function>", "</arg_key>"]
ADDED += ["</arg_value>\n<arg_key>", "</arg_value>\n</tool_call>", "</arg_value><arg_key>"]
ADDED += ["</arg_value></tool_call>", '<|message|><atem:function_calls>\n<atem:invoke name="']
ADDED += ['<atem:parameter name="', "</atem:invoke>\n</atem:function_calls>"]
ADDED += ['</atem:parameter>\n<atem:parameter name="', "</atem:parameter>\n</atem:invoke>", '">']
CLOSERS = {XML: "\n>", GLM: '"]}<', GEMMA: "]}<:", HERMES: '"]}', MUSE: '"]}<', PYTHON: "\"']})="}


def chat_with(schema, choice="required", **more):
    tools = [function("f", schema, strict=True), function("fg", strict=True)]
    return {"messages": [say("user", "Go")], "tools": tools, "tool_choice": choice} | more


class Model:
    """A template, its masks and its parser."""

    def __init__(self, folder, name):
        self.name, self.folder = name, folder
        if name in ENDS:
            self.source = template(name)
            self.source = "{{ tools }}" * ("DeepSeek" in name) + self.source  # they show none
        else:
            self.source = "{{ messages }}{{ tools }}" + name
        write_text_model(folder, special=SPECIALS, added=ADDED)
        (folder / "chat_template.jinja").write_text(self.source)
        (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "<end>"}')
        self.mask = Driver(folder)

    def write(self, chat, calls, content=""):
        made = [call(*pair, number) for number, pair in enumerate(calls)]
        for each, (_, arguments) in zip(made, calls, strict=True):
            each["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
        turn = say("assistant", content, tool_calls=made, reasoning_content="Hm.")
        turn |= {} if content else {"thinking": "Hm."}
        history = {"messages": [*chat["messages"], turn], "add_generation_prompt": False}
        prompt = reference(self.source, chat)
        whole = reference(self.source, chat | history, decode="DeepSeek" not in self.name)
        if self.name == "DeepSeek-R1":  # opens reasoning in the prompt, but not in the history
            whole = whole.replace("<｜Assistant｜>", "<｜Assistant｜><think>\n</think>")
        assert whole.startswith(prompt)
        return whole[len(prompt) :].partition(ENDS[self.name])[0]

    def accepts(self, chat, texts):
        answer = self.mask(chat=chat, texts=texts)
        assert "accepted" in answer, answer
        return answer["accepted"]

    def read(self, chat, texts, decode=json.loads):
        job = {"folder": str(self.folder), "source": self.source, "chat": json.dumps(chat)}
        job |= {"runs": [[text, []] for text in texts], "finish": FINISHED}
        return [
            [
                (name, decode(text))
                for (kind, name), (_, text) in itertools.pairwise(parts)
                if kind == CALL
            ]
            for parts in map(joined, drive("reply", job)["runs"])
        ]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}

    def model(name):
        if name not in made:
            made[name] = Model(tmp_path_factory.mktemp("model"), name)
        return made[name]

    yield model
    for each in made.values():
        each.mask.__exit__()


# ---- What templates write is accepted -------------------------------------------------------

PIECES = [*"\"'\\{}[]<>,:`\n\t é🌧\x01", "a", "007", "None", "</b>", "<tool_call>.", "<think>"]
PIECES += ["</parameter>!", "</arg_value>!", "!<parameter=x>", "</function>."]
BOX = {"properties": {"west": {"type": "number"}, "East": string()}, "required": ["west"]}
RICH = {
    "type": "object",
    "properties": {
        "text": string(),
        "short": string(minLength=1, maxLength=200),
        "unit": {"enum": ["°C", "a\nb", "1"]},
        "day": string(format="date"),
        "tag": string(pattern="^<[a-z/]+>$"),
        "days": INTEGER | {"minimum": -99},
        "Hourly": {"type": "boolean"},
        "note": {"anyOf": [string(maxLength=5000), {"type": "null"}]},
        "either": {"type": ["string", "integer"]},
        "list": {"type": "array", "items": {"type": ["string", "null", "boolean"]}},
        "a box": {"type": "object"} | BOX,
        "map": {"type": "object", "additionalProperties": INTEGER},
        "any": {},
    },
    "required": ["text"],
}


def random_call(draw):
    def text():
        return "".join(draw.choices(PIECES, k=draw.choice([0, 1, 3, 9])))

    def shuffled(pairs):
        return dict(draw.sample(list(pairs), len(pairs)))

    optional = {
        "short": "." + text(),
        "unit": draw.choice(["°C", "a\nb", "1"]),
        "day": "2024-02-29",
        "tag": draw.choice(["<p>", "</a>"]),
        "days": draw.randint(-99, 99),
        "Hourly": draw.random() < 0.5,
        "note": draw.choice([None, "." + text()]),
        "either": draw.choice([7, "7 up"]),
        "list": [draw.choice([text(), None, True]) for _ in range(draw.randrange(3))],
        "a box": shuffled([("west", draw.random() * 10 ** draw.randint(-9, 20)), ("East", text())]),
        "map": dict.fromkeys(draw.sample(["b", "A c", "é"], draw.randrange(3)), 1),
        "any": draw.choice([1.5, "." + text(), [{"k": text()}]]),
    }
    chosen = [("text", text()), *draw.sample(list(optional.items()), draw.randrange(9))]
    return ("f", shuffled(chosen)) if draw.random() < 0.9 else ("fg", {})


@pytest.mark.parametrize("name", ENDS)
def test_random_calls_are_accepted_as_the_template_writes_them(models, name):
    model, draw = models(name), random.Random(name)
    most = 1 if "Llama" in name or name == "gpt-oss" else 3
    thinks = {"chat_template_kwargs": {"enable_thinking": name != "DeepSeek-V3.1"}}
    for choice, content in [("required", ""), ("auto", ""), ("auto", "One moment.")]:
        chat = chat_with(RICH, choice, **thinks)
        turns = [[random_call(draw) for _ in range(draw.randint(1, most))] for _ in range(6)]
        if content and "Mistral" in name:  # these cannot write both
            continue
        texts = [model.write(chat, calls, content) for calls in turns]
        verdicts = zip(texts, model.accepts(chat, texts), strict=True)
        assert [text for text, accepted in verdicts if not accepted] == []
        assert model.read(chat, texts) == turns
        wrong = [{"text": "", "days": -100}, {"days": 1}, {"text": "", "unit": "K"}]
        assert not any(model.accepts(chat, [model.write(chat, [("f", a)], content) for a in wrong]))


@pytest.mark.parametrize("name", OWN)
def test_keys_come_in_any_order_but_once(models, name):
    model, chat = models(name), chat_with(strict(c=INTEGER, a=INTEGER, b=INTEGER))
    text = (
        model.write(chat, [("f", {"a": 1, "b": 1, "c": 1})]).replace("{", "{{").replace("}", "}}")
    )
    for key in "abc":
        for before, after in ["=>", "><", '""', "{:", ",:", "(=", " ="]:
            text = text.replace(before + key + after, before + "{}" + after)
    orders = ["".join(keys) for keys in itertools.product("abc", repeat=3)]
    accepted = model.accepts(chat, [text.format(*keys) for keys in orders])
    assert accepted == [len(set(keys)) == 3 for keys in orders]


@pytest.mark.parametrize("name", OWN)
def test_many_keys_come_in_the_natural_order(models, name):
    keys = [f"{'kK'[n % 2]}{n:02}" for n in reversed(range(40))]
    model, chat = models(name), chat_with(strict(**dict.fromkeys(keys, INTEGER)))
    assert model.accepts(chat, [model.write(chat, [("f", dict.fromkeys(keys, 1))])]) == [True]


@pytest.mark.parametrize("name", RAW)
def test_lengths_count_characters_at_any_size(models, name):
    model, chat = models(name), chat_with(strict(a=string(minLength=3, maxLength=1000)))
    values = ["é\n", "é\n<", "<é\n" * 333 + "\n", "<é\n" * 333 + "\n\n"]
    texts = [model.write(chat, [("f", {"a": value})]) for value in values]
    assert model.accepts(chat, texts) == [False, True, True, False]
    assert model.accepts(chat_with(strict(a=string(maxLength=10**9))), texts) == [True] * 4


@pytest.mark.parametrize("name", RAW)
def test_arguments_in_json_are_not_allowed(models, name):
    model, chat = models(name), chat_with(strict())
    empty = model.write(chat, [("f", {})])
    at = empty.index("{" if name == GEMMA else "</")
    text = empty[:at] + '{"a": 1}' + empty[at:].removeprefix("{}")
    assert model.read(chat, [text]) == [[("f", {"a": 1})]]
    assert model.accepts(chat_with(strict(a=INTEGER)), [text]) == [False]


# ---- What is accepted is valid --------------------------------------------------------------


def check_calls(model, chat, texts, exactly_one=True):
    schema = chat["tools"][0]["function"]["parameters"]
    is_valid = checker(schema)
    for text, calls in zip(texts, model.read(chat, texts, str), strict=True):
        assert len(calls) == 1 or not exactly_one, text
        for name, arguments in calls:
            assert is_valid(arguments) if name == "f" else not json.loads(arguments), (schema, text)


NAMED = {"type": "function", "function": {"name": "f"}}
UNIONS = [
    {"type": ["string", "integer"], "minimum": 5},
    {"type": ["string", "integer"], "minimum": 5, "maxLength": 2},
    {"type": ["string", "null"], "minLength": 4},
    {"type": ["string", "array"], "items": INTEGER},
    {"anyOf": [string(pattern="^[0-9]+$"), {"type": "number", "maximum": 0}]},
    {"anyOf": [INTEGER, {"not": {"type": ["boolean", "null"]}}]},
    {"anyOf": [{"enum": ["a"]}, {"type": "number", "minimum": 1e70, "maximum": 1e71}]},
    {"enum": ["1", 1, "None", True]},
    {"enum": ["1", 1], "type": "integer"},
    {"allOf": [{"enum": ["1", 1, 2]}, {"minLength": 2}]},
    {"anyOf": [{"const": "1"}, {"const": 2}]},
    {"not": {"type": "integer"}},
    {"minimum": 3, "maxItems": 0},
    string(nullable=True),
]
LOOKALIKES = [
    "1",
    "7",
    " 1\n",
    "-3",
    "1.0",
    "1e1",
    "None",
    "null",
    "True",
    "[]",
    '["a"]',
    "{}",
    "a",
]


@pytest.mark.parametrize("name", [XML, GLM])
def test_a_value_is_valid_however_the_parser_types_it(models, name):
    model = models(name)
    for schema in UNIONS:
        chat = chat_with(strict(a=schema), NAMED)
        texts = [model.write(chat, [("f", {"a": text})]) for text in LOOKALIKES]
        answer = model.mask(chat=chat, texts=texts, walks=8, closers=CLOSERS[name])
        check_calls(
            model, chat, [*itertools.compress(texts, answer["accepted"]), *answer["replies"]]
        )


@pytest.mark.parametrize("name", RAW)
def test_a_key_is_never_too_long_for_the_parser(models, name):
    model, chat = models(name), chat_with({"patternProperties": {"_id$": INTEGER}}, NAMED)
    calls = [[("f", {"🌧" * count + "_id": 1})] for count in (97, 98)]
    texts = [model.write(chat, made) for made in calls]
    assert model.accepts(chat, texts) == [True, False]
    assert model.read(chat, texts[:1]) == calls[:1]


def test_a_mask_leaves_room_for_the_rest_of_a_key(models):
    model, chat = models(XML), chat_with({"patternProperties": {"^a*b{70}$": INTEGER}}, NAMED)
    texts = [model.write(chat, [("f", {"a" * count + "b" * 70: 1})]) for count in (120, 330)]
    assert model.accepts(chat, texts) == [True, False]


def test_a_string_may_resemble_another_type(models):
    model, chat = models(XML), chat_with(strict(a=UNIONS[0], b=UNIONS[3], c=UNIONS[8]))
    calls = [("f", {"a": "1 or 2", "b": "[WIP] Fix", "c": 1})]
    texts = [model.write(chat, calls)]
    assert model.accepts(chat, texts) == [True] and model.read(chat, texts) == [calls]


TAGS = ["</parameter>", "<parameter=", "b>", "<parameter=b>", "</function>", "<function=f>"]
TAGS += ["</tool_call>", "<tool_call>", "</arg_value>", "<arg_key>", "b</arg_key>", "<arg_value>"]
MUSE_TAGS = ["</atem:parameter>", '<atem:parameter name="b">', 'b">', '<atem:invoke name="f">']
MUSE_TAGS += ["</atem:invoke>", "<atem:function_calls>", "</atem:function_calls>", "<|eom|>"]
MUSE_TAGS += ["<|start|>", "<|eot|>", "x", "<", *"\n\n"]
TAGS += ['<|"|>', '<|"', "}", "b", "x", "<", *"\n\n\n\n"]


@pytest.mark.parametrize("name", RAW)
@pytest.mark.parametrize("kind", ["free", "pattern", "long pattern", "nested"])
def test_no_string_that_is_accepted_breaks_out_of_its_tags(models, name, kind):
    model, draw = models(name), random.Random(name + kind)
    schema = {
        "free": string(),
        "pattern": string(pattern="^[^!]*$"),
        "long pattern": string(pattern="^[^!]{0,300}$"),
        "nested": {"type": "array", "items": string()},
    }[kind]
    chat = chat_with(strict(a=schema, b=INTEGER), NAMED)
    blank = model.write(chat, [("f", {"a": ["@"] if kind == "nested" else "@", "b": 1})])
    values = [
        "".join(draw.choices(MUSE_TAGS if name == MUSE else TAGS, k=draw.randint(1, 5)))
        for _ in range(600)
    ]
    nested = kind == "nested" and name != GEMMA
    texts = [blank.replace("@", json.dumps(v)[1:-1] if nested else v) for v in values]
    accepted = model.accepts(chat, texts)
    assert 30 < sum(accepted) < 600
    for value, calls in itertools.compress(
        zip(values, model.read(chat, texts), strict=True), accepted
    ):
        assert calls == [("f", {"a": [value] if kind == "nested" else value, "b": 1})]


ODD_KEYS = ["a>b", " a", "", "a:b", "'q", "two\nlines", "é ü", "x" * 450]
OBJECTS = [
    *(strict(**{key: INTEGER}) for key in ODD_KEYS),
    {"additionalProperties": INTEGER},
    {"patternProperties": {"^a": INTEGER, "^b": string()}, "minProperties": 1},
    {
        "anyOf": [
            strict(a=INTEGER),
            strict(a=string(), b=INTEGER),
            {"additionalProperties": string()},
        ]
    },
    {"properties": {"a": string(), "b": INTEGER}, "maxProperties": 1, "minProperties": 1},
    {"enum": [{"a": "1"}, {"a": 1}]},
    strict(a=CASES["enum"][0], b=CASES["object"][0], c=CASES["additional"][0]),
    RICH,
]


@pytest.mark.parametrize("name", OWN)
def test_random_replies_are_valid_calls(models, name):
    model, draw = models(name), random.Random(name)
    invented = [random_schema(draw, 2) for _ in range(10)]
    invented += [strict(a=random_schema(draw, 2), b=random_schema(draw, 1)) for _ in range(20)]
    n_checked = 0
    for schema in OBJECTS + invented:
        chat = chat_with(schema, NAMED)
        answer = model.mask(
            chat=chat,
            walks=3 + 2 * (name == MUSE),
            steps=300 if name in (GLM, MUSE) else 150,
            closers=CLOSERS[name],
        )
        assert "error" not in answer or schema in invented, answer
        replies = [text for text in answer.get("replies", []) if text is not None]
        check_calls(model, chat, replies)
        n_checked += len(replies)
    assert n_checked > 80


@pytest.mark.parametrize("name", RAW)
def test_masks_hold_exactly_the_tokens_that_are_accepted(models, name):
    chat = chat_with(strict(a=string(maxLength=9), b=UNIONS[1]), NAMED)
    assert all(models(name).mask(chat=chat, walks=1, closers=CLOSERS[name], audit=True)["replies"])


# ---- Every place where the parser sees a call -----------------------------------------------

FUNCTION = "<function=f>\n<parameter=a>\n@\n</parameter>\n</function>\n</tool_call>"
IN_XML, IN_JSON = "<tool_call>\n" + FUNCTION, '{"name": "f", "arguments": {"a": @}}'
IN_LLAMA = IN_JSON.replace("arguments", "parameters")
IN_DEEPSEEK = '<｜tool▁call▁begin｜>f<｜tool▁sep｜>{"a": @}<｜tool▁call▁end｜><｜tool▁calls▁end｜>'
IN_MUSE = (
    '<atem:function_calls>\n<atem:invoke name="f">\n<atem:parameter name="a">@</atem:parameter>\n'
)
IN_MUSE += "</atem:invoke>\n</atem:function_calls>"
BODY, NEXT = '<|message|>{"a": @}', "<|end|><|start|>assistant"
HEADERS = [
    f"{header}{kind}{BODY}"
    for header in ["<|channel|>commentary to=functions.f", " to=functions.f<|channel|>commentary"]
    for kind in ["", " json", " <|constrain|>json", "<|constrain|>json"]
]

# What a template shows; replies that are a call; and others that the parser could take for one.
PLACES = {
    "{# <parameter= #}<think>\n": (
        [
            f"Hm.\n{IN_XML}",
            f"Hm.\n{IN_XML}\n</think>\n\n",
            f"Say <tool_call> next.</think>\n\n{IN_XML}",
            f"</think>\n\n{FUNCTION}",
            f"Hm.</think>\n\nOne moment. {FUNCTION}",
        ],
        [
            f"{FUNCTION}</think>",
            f"<tool_call>{FUNCTION}</think>",
            f"<tool_call>{IN_JSON}</tool_call></think>",
            f"<tool_call>{FUNCTION}\n{IN_XML.replace('@', '1')}",
            "</think>" + FUNCTION.replace("f>\n", "f>"),
        ],
    ),
    "{# <tool_call> </think> #}": (
        [f"<think>Hm.<tool_call>\n{IN_JSON}\n</tool_call>"],
        [IN_JSON, f"<think><tool_call>{IN_JSON}</tool_call></think>"],
    ),
    "{# <|tool_call> <|channel> #}": (
        ["<|channel>thought\nHm.<|tool_call>call:f{a:@}<tool_call|>"],
        ["call:f{a:@}<tool_call|>"],
    ),
    "{# <|channel|> #}": (
        [
            before + header
            for before in [
                "",
                *(
                    f"<|channel|>{c}<|message|>Hm.{NEXT}"
                    for c in ["analysis", "commentary", "final"]
                ),
            ]
            for header in HEADERS
        ],
        [
            f"<|channel|>{channel}<|message|>Hm.{gap}{header}"
            for channel in ["analysis", "final"]
            for gap in ["", "<|end|>", "<|call|>", "<|start|>"]
            for header in [HEADERS[0], HEADERS[4], "<|channel|>analysis to=functions.f" + BODY]
        ],
    ),
    "{# <|start_header_id|>ipython #}": (
        [IN_LLAMA, "<|python_tag|>" + IN_LLAMA],
        [" " + IN_LLAMA, f"[{IN_LLAMA}]", "<pad>" + IN_LLAMA, "<|python_tag|>f.call(a=@)"],
    ),
    "{# <｜tool▁calls▁begin｜> #}": (["So.<｜tool▁calls▁begin｜>" + IN_DEEPSEEK, IN_DEEPSEEK], []),
    "{# [ARGS] #}": (['[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{"a": @}'], ['f[ARGS]{"a": @}']),
    "{# <atem:invoke #}": (
        [
            f"{before} to=f<|message|>{IN_MUSE}"
            for before in [
                "",
                *(
                    f"{to}<|message|>Hm.<|eom|><|start|>assistant"
                    for to in [" to=self", " to=user", ""]
                ),
            ]
        ],
        [
            f" to={to}<|message|>{gap}{IN_MUSE}"
            for to in ["self", "user", "fg"]
            for gap in ["", "<|start|>assistant to=f<|message|>", "<|eom|>to=f"]
        ]
        + [f" to=f{BODY}"],
    ),
    "{# <|tool_call_start|> </think> #}": (
        [
            f"{before}<|tool_call_start|>[f(a=@)]<|tool_call_end|>"
            for before in ["", "<think>Hm.</think>So."]
        ],
        ["[f(a=@)]", "So.\n[f(a=@)]<|tool_call_end|>", "<think><|tool_call_start|>[f(a=@)]"],
    ),
    "{# [func_name1( #}": (
        ["[f(a=@)]", "<|python_start|>[f(a=@)]<|python_end|>", "So.<|python_start|>[f(a=@)]"],
        [" [f(a=@)]", "<pad>[f(a=@)]", "So.\n[f(a=@)]", "<|python_start|>f(a=@)"],
    ),
    "{# <|header_start|>ipython #}": (
        [
            IN_LLAMA,
            f"<|python_start|>{IN_LLAMA}<|python_end|>",
            f"<|python_start|><|python_end|>{IN_LLAMA}",
        ],
        [" " + IN_LLAMA, f"So.\n{IN_LLAMA}<|python_end|>"],
    ),
    "{# <arg_key> #}": (
        [
            f"<tool_call>f{n}<arg_key>a</arg_key>{n}<arg_value>@</arg_value>{n}</tool_call>{end}"
            for n in ["", "\n"]
            for end in ["", "\n"]
        ],
        [],
    ),
    "{# <TOOLCALL> #}": ([f"So.<TOOLCALL>[{IN_JSON}]</TOOLCALL>"], [f"[{IN_JSON}]"]),
    "{# <|/tool|> #}": ([f"So.<|tool_call|>[{IN_JSON}]<|/tool_call|>"], [f"[{IN_JSON}]"]),
    "{# <|tool_call|> #}": ([f"<|tool_call|>[{IN_JSON}]"], [f"<|tool_call|>{IN_JSON}"]),
}


@pytest.mark.parametrize("source", PLACES)
def test_a_call_is_held_to_its_schema_wherever_it_stands(models, source):
    model, chat = models(source), chat_with(strict(a=INTEGER), "auto")
    calls, others = PLACES[source]
    good = [text.replace("@", "1") for text in calls]
    assert model.accepts(chat, good) == [True] * len(good)
    assert model.read(chat, good) == [[("f", {"a": 1})]] * len(good)
    bad = [text.replace("@", "1.5") for text in calls + others]
    accepted = model.accepts(chat, bad)
    assert not any(accepted[: len(calls)])
    check_calls(model, chat, list(itertools.compress(bad, accepted)), exactly_one=False)


def test_content_that_looks_like_a_call_is_held_to_its_schema(models):
    model = models("{# <|start_header_id|>ipython #}")
    chat = chat_with(strict(a=INTEGER), "auto", response_format={"type": "json_object"})
    good, bad = IN_LLAMA.replace("@", "1"), IN_LLAMA.replace("@", "1.5")
    texts = [good, bad.replace(" ", ""), '{"name": "Ada"}']
    assert model.accepts(chat, [*texts, bad]) == [True, True, True, False]
    assert model.read(chat, texts) == [[("f", {"a": 1})], [], []]


def test_a_list_that_is_content_may_begin_as_a_python_call_does(models):
    model = models("{# [func_name1( #}")
    chat = chat_with(
        strict(a=INTEGER),
        "auto",
        response_format={
            "type": "json_schema",
            "json_schema": {"name": "a", "schema": {"type": "array"}},
        },
    )
    texts = ["[false]", "[f(a=1)]"]
    assert model.accepts(chat, [*texts, "[f(a=1.5)]"]) == [True, True, False]
    assert model.read(chat, texts) == [[], [("f", {"a": 1})]]


@pytest.mark.parametrize("outputs", [{"json_object": True}, {"choice": ["{}"]}])
def test_a_message_has_constrained_content_or_calls(models, outputs):
    model, chat = models(MUSE), chat_with(strict(a=INTEGER), "auto", structured_outputs=outputs)
    calls = [("f", {"a": 1}), ("fg", {})]
    texts = [model.write(chat, calls), model.write(chat, [], "{}"), model.write(chat, [], "No.")]
    assert model.accepts(chat, texts) == [True, True, False]
    job = {"folder": str(model.folder), "source": model.source, "chat": json.dumps(chat)}
    runs = drive("reply", job | {"runs": [[text, []] for text in texts[:2]]})["runs"]
    assert [summary(joined(run)) for run in runs] == [reply("", "Hm.", calls), reply("{}", "Hm.")]


def test_a_tool_cannot_be_named_as_a_channel(models):
    chat = chat_with(None) | {"tools": [function("user")]}
    assert 'named "self" or "user"' in models(MUSE).mask(chat=chat)["error"]


def test_a_spent_budget_keeps_a_message_from_reasoning_again(models):
    model, chat = models(MUSE), chat_with(strict(), "auto", thinking_token_budget=2)
    chat["tools"] = [function("send")]
    thought = " to=self<|message|>##<|eom|><|start|>assistant"
    call = " to=send<|message|>" + IN_MUSE.replace('"f"', '"send"')
    texts = [thought + then for then in [" to=user<|message|>Go to bed.", call, thought]]
    assert model.accepts(chat, [*texts, thought.replace("##", "###")]) == [True, True, False, False]


def test_a_required_call_may_end_the_reasoning(models):
    model, chat = models("{# <parameter= #}<think>\n"), chat_with(strict(a=string()))
    one = IN_XML.replace("@", "</think> <tool_call>")
    texts = [f"Hm.\n{one}", f"{one}\n</think>", f"{one} No.</think>\n\n{one}"]
    assert model.accepts(chat, [*texts, "Hm.</think>", f"{one} No."]) == [True] * 3 + [False] * 2
    assert model.read(chat, texts) == [[("f", {"a": "</think> <tool_call>"})]] * 3


def test_a_thinking_budget_lets_a_call_finish(models):
    model = models("{# <parameter= #}<think>\n")
    chat, one = (
        chat_with(strict(a=string()), thinking_token_budget=20),
        IN_XML.replace("@", "x" * 50),
    )
    assert model.accepts(chat, [f"{one}</think>", f"{one} So.</think>{one}"]) == [True, False]


@pytest.mark.parametrize("name", RAW)
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_five_hundred_tools(models, name, choice):
    def schema(n):
        return strict(**{f"p{n}_{i}": string(maxLength=n + 1) for i in range(8)})

    model, chat = models(name), chat_with(None, choice)
    arguments = dict.fromkeys(schema(4)["required"], "12345")
    texts = [model.write(chat, [(f"mcp__tool_{n}", arguments)]) for n in (4, 49)]
    chat["tools"] = [function(f"mcp__tool_{n}", schema(n), strict=True) for n in range(500)]
    assert model.accepts(chat, texts) == [True, False]
