"""The reply parser. Every reply here is fed whole, a byte at a time and in random pieces."""

import json
import random

import pytest
from support.chats import ARGUMENTS, TOOLS, call, drive, reference, say, tool

CONTENT, REASONING, CALL, STOP = 1, 2, 3, 5  # mr_part_kind

SPECIALS = """<s> </s> <|pad|> <|pad|>x <|im_start|> <|python_tag|> [TOOL_CALLS] [ARGS] [THINK]
    [/THINK] <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|> <|tool_call>
    <tool_call|> <|"|> <|channel> <channel|>"""

# Just enough of each template to be recognised.
HERMES = "{# <tool_call> </think> #}"
THINKING = HERMES + "<think>\n\n"
XML = "{# <parameter= #}"
GLM = "{# <arg_key> #}"
LLAMA = "{# <|start_header_id|>ipython #}"
OLD_MISTRAL = "{# [TOOL_CALLS] #}"
MISTRAL = "{# [TOOL_CALLS] [ARGS] [THINK] #}"
GEMMA = "{# <|tool_call> <|channel> #}"
HARMONY = "{# <|channel|> #}<|end|><|start|>assistant"
SOURCES = [
    HERMES,
    THINKING,
    XML,
    GLM,
    LLAMA,
    OLD_MISTRAL,
    MISTRAL,
    GEMMA,
    HARMONY,
    "{# no tags #}",
    "[TOOL_CALLS] [",
    "<|tool_call|>",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁outputs▁begin｜>",
]

CHAT = {"messages": [say("user", "Hello <think>")], "tools": TOOLS}
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
BOTH = [("now", {}), ("get_weather", ARGUMENTS)]


def reply(content="", reasoning="", calls=(), stopped=False):
    return {"content": content, "reasoning": reasoning, "calls": list(calls), "stopped": stopped}


def joined(parts):
    merged = []
    for kind, text, _ in parts:
        if merged and merged[-1][0] == kind != CALL:
            merged[-1][1] += text
        else:
            merged.append([kind, text])
    return merged


def summary(parts):
    calls = [
        (text, json.loads(parts[i + 1][1])) for i, (kind, text) in enumerate(parts) if kind == CALL
    ]
    content, reasoning = (
        "".join(t for k, t in parts if k == kind) for kind in (CONTENT, REASONING)
    )
    assert STOP not in [kind for kind, _ in parts[:-1]]
    return reply(content, reasoning, calls, any(kind == STOP for kind, _ in parts))


class Parser:
    def __init__(self, folder):
        self.folder = str(folder)

    def run(self, source, texts, chat=CHAT, **more):
        draw = random.Random(0)
        shown = "{{ messages }}{{ tools }}" + source  # a template must leave nothing out
        jobs = []
        for text in texts:
            every = list(range(len(text.encode()) + 1))
            pieces = [sorted(draw.choices(every, k=len(every) // step)) for step in (3, 20)]
            job = {"folder": self.folder, "source": shown, "chat": json.dumps(chat), "text": text}
            jobs.append(job | {"cuts": [[], every, *pieces]} | more)
        return drive("reply", jobs)

    def many(self, source, texts, chat=CHAT, stop=()):
        replies = []
        for text, answer in zip(texts, self.run(source, texts, chat, stop=stop), strict=True):
            whole, *others = map(joined, answer["runs"])
            assert others == [whole] * 3, text
            replies.append(summary(whole))
        return replies

    def __call__(self, source, text, stop=(), **fields):
        return self.many(source, [text], CHAT | fields, stop)[0]

    def forced(self, source):
        return self.run(source, [""])[0]["forced"]


@pytest.fixture(scope="module")
def parse(tmp_path_factory):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("reply")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS.split())
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text("{}")
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return Parser(folder)


# Each template's syntax, the token that ends its turn, and whether it shows reasoning.
PUBLISHED = {
    "Qwen2.5-Instruct": ("Hermes JSON", "<|im_end|>", False),
    "Qwen3-Instruct-2507": ("Hermes JSON", "<|im_end|>", False),
    "Qwen3": ("Hermes JSON", "<|im_end|>", True),
    "Qwen3-Coder-30B-A3B-Instruct": ("Qwen XML", "<|im_end|>", False),
    "Qwen3.5-0.8B": ("Qwen XML", "<|im_end|>", True),
    "Qwen3.5-35B-A3B": ("Qwen XML", "<|im_end|>", True),
    "Qwen3.6": ("Qwen XML", "<|im_end|>", True),
    "Qwen3.8": ("Qwen XML", "<|im_end|>", True),
    "Llama-3.1-8B-Instruct": ("Llama 3", "<|eot_id|>", False),
    "Llama-3.2-1B-Instruct": ("Llama 3", "<|eot_id|>", False),
    "Mistral-7B-Instruct-v0.3": ("Mistral array, SentencePiece", "</s>", False),
    "Mistral-Nemo-Instruct-2407": ("Mistral array", "</s>", False),
    "Ministral-3-8B-Instruct-2512": ("Mistral", "</s>", False),
    "gemma-4-31B-it": ("Gemma 4", "<|tool_response>", True),
    "gemma-4-E2B-it": ("Gemma 4", "<|tool_response>", True),
    "gemma-4-E2B-it-2026-04": ("Gemma 4", "<|tool_response>", True),
    "gpt-oss": ("harmony", "<|call|>", True),
    "GLM-4.5": ("GLM", "<|observation|>", True),
    "DeepSeek-R1": ("DeepSeek R1", "<｜end▁of▁sentence｜>", False),
    "DeepSeek-V3.1": ("DeepSeek V3.1", "<｜end▁of▁sentence｜>", False),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_what_a_published_template_writes_is_read_back(parse, shared_data, name):
    syntax, end, thinks = PUBLISHED[name]
    source = (shared_data / "templates" / f"{name}.jinja").read_text()
    forced = parse.forced(source)
    assert forced["name"] == syntax
    calls = BOTH if forced["between_calls"] is not None else BOTH[1:]
    made = [call(*pair, number) for number, pair in enumerate(calls)]
    thought = "Is it <cold>?\n\nLook."
    turn = say("assistant", "", tool_calls=made, reasoning_content=thought, thinking=thought)
    chat = CHAT | {"chat_template_kwargs": {"enable_thinking": name != "DeepSeek-V3.1"}}
    history = chat | {"messages": [*chat["messages"], turn], "add_generation_prompt": False}
    prompt = reference(source, chat)
    whole = reference(source, history, decode=not name.startswith("DeepSeek"))
    if name == "DeepSeek-R1":  # opens reasoning in the prompt, and leaves it out of the history
        whole = whole.replace("<｜Assistant｜>", "<｜Assistant｜><think>\n</think>")
    assert whole.startswith(prompt)
    text = whole[len(prompt) :].partition(end)[0]
    assert parse(source, text, **chat) == reply("", thought if thinks else "", calls)


def forced_reply(forced, calls):
    made = [
        forced["before_name"]
        + name
        + forced["after_name"]
        + json.dumps(arguments, ensure_ascii=False)
        + forced["after_arguments"]
        for name, arguments in calls
    ]
    return (
        forced["before_calls"] + (forced["between_calls"] or "").join(made) + forced["after_calls"]
    )


@pytest.mark.parametrize("source", SOURCES)
def test_forced_text_is_read_back(parse, source):
    forced = parse.forced(source)
    thought = "Hm." if forced["close"] else ""
    start = forced["open"] + thought + forced["close"] if thought else ""
    tricky = {"zone": '</tool_call></function></think>[TOOL_CALLS]<|"|><|end|><tool_call|>```'}
    calls = [("get_weather", tricky), *BOTH][: 1 if forced["between_calls"] is None else 3]
    assert parse(source, start + forced_reply(forced, calls), tool_choice="required") == reply(
        "", thought, calls
    )
    answer = json.dumps({"a": "<think><|end|><s>" + NOW})
    text = start + forced["before_content"] + answer
    assert parse(source, text, response_format={"type": "json_object"}) == reply(answer, thought)


@pytest.mark.parametrize("source", SOURCES)
def test_a_call_cut_off_anywhere_is_whole_or_is_content(parse, source):
    forced = parse.forced(source)
    start = forced["close"] if forced["open"] == "" else ""
    made = [("get_weather", {"zone": "é"})]
    text = forced_reply(forced, made)
    prefixes = [text[:n] for n in range(text.index("get_weather") + 1, len(text) + 1)]
    for prefix, parsed in zip(
        prefixes, parse.many(source, [start + p for p in prefixes]), strict=True
    ):
        if parsed["calls"]:
            assert parsed["calls"] == made
        else:
            assert parsed == reply(prefix)
    assert parsed == reply(calls=made)


def xml(**values):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=get_weather>\n{tags}</function>\n</tool_call>"


def weather(**arguments):
    return reply(calls=[("get_weather", arguments)])


CASES = [
    (HERMES, " \n a < b <think> {[;🌧 <tool_ca \n", reply(" \n a < b <think> {[;🌧 <tool_ca \n")),
    (HERMES, "\n<think>\nA\n\nB\n</think>\n\n    code\n", reply("    code\n", "A\n\nB")),
    (HERMES, f"<think>{NOW} </thi", reply("", f"{NOW} </thi")),
    (HERMES, "<s><think>a<|pad|></think>b<|pad|>x<|im_start|>c<|pad", reply("bc<|pad", "a")),
    (THINKING, "Hm.\n</think>\n\nYes </think>", reply("Yes </think>", "Hm.")),
    (THINKING, "<think>\nHm.", reply("", "Hm.")),
    (HERMES, f"Wait.\n\n{NOW}\n{NOW}\n", reply("Wait.", calls=[("now", {})] * 2)),
    (HERMES, f"Wait.\n{NOW}\nDone.", reply("Wait.\nDone.", calls=[("now", {})])),
    (
        HERMES,
        '<tool_call>{"name": "now"}</tool_call>'
        '<tool_call>{"arguments": "{\\"days\\": 1}", "name": "get_weather"}',
        reply(calls=[("now", {}), ("get_weather", {"days": 1})]),
    ),
    (
        HERMES,
        '<tool_call>{"name": "get_weather", "arguments": {"days": 100000000000000000001}}',
        weather(days=10**20 + 1),
    ),
    (
        HERMES,
        '<tool_call>{"name": {</tool_call>\n' + NOW,
        reply('<tool_call>{"name": {</tool_call>', calls=[("now", {})]),
    ),
    (
        XML,
        xml(code="007", zone="true", days="3", Hourly="True", note="None"),
        weather(code="007", zone="true", days=3, Hourly=True, note=None),
    ),
    (
        XML,
        xml(note="12", days="many", other="[1]", code='"q"', zone=""),
        weather(note="12", days="many", other=[1], code='"q"', zone=""),
    ),
    (XML, xml(zone="\n a</parameter>\tb\x01\n"), weather(zone="\n a</parameter>\tb\x01\n")),
    (XML, xml(zone="a" * 5000), weather(zone="a" * 5000)),
    (
        LLAMA,
        '<|python_tag|>{"name": "now", "parameters": {}}; '
        '{"type": "function", "name": "now", "parameters": {}}',
        reply(calls=[("now", {})] * 2),
    ),
    (
        MISTRAL,
        "[THINK]Hm[/THINK]Ok[TOOL_CALLS]now[CALL_ID]a1[ARGS]{}",
        reply("Ok", "Hm", [("now", {})]),
    ),
    (
        GEMMA,
        '<|tool_call>call:get_weather{a b:[1,{<|"|>k<|"|>:None}],c:<|"|>"}\n<|"|>}<tool_call|>',
        weather(**{"a b": [1, {"k": None}], "c": '"}\n'}),
    ),
    (GEMMA, "<|channel>thought\nHm.\n<channel|>Yes.<channel|>", reply("Yes.", "Hm.")),
    (GEMMA + "<|channel>thought\n\n", "Hm.<channel|>Yes.", reply("Yes.", "Hm.")),
    (
        HARMONY,
        "<|channel|>analysis<|message|>Hm.<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>One.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Two.",
        reply("One.\nTwo.", "Hm."),
    ),
    (
        HARMONY,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>fi",
        reply("", "Hm."),
    ),
    (HARMONY, "today <|message|>is <|start|>plain", reply("today is plain")),
]


@pytest.mark.parametrize(("source", "text", "expected"), CASES, ids=range(len(CASES)))
def test_replies(parse, source, text, expected):
    assert parse(source, text) == expected


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (HERMES, '<tool_call>{"name": "now", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "now", "days": 1}</tool_call>'),
        (HERMES, '<tool_call>{"name": 3, "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "now", "arguments": {"a": 01}}</tool_call> Sorry.'),
        (XML, "<tool_call>\n<function=now>\n<parameter=a>\n1\n</tool_call>"),
        (XML, "<tool_call>\n<function=now>\nstray</function>\n</tool_call>"),
        (LLAMA, '{"name": "Ada", "parameters": {}}'),
        (LLAMA, 'Write {"name": "now", "parameters": {}}'),
        (OLD_MISTRAL, '[TOOL_CALLS][{"name": "now", "arguments": {}}, 3]'),
        (MISTRAL, "[TOOL_CALLS]now[ARGS]{oops}"),
        (GEMMA, '<|tool_call>call:now{a:<|"|>x<|"|>,b:word}<tool_call|>'),
        (GEMMA, "<|tool_call>call:now{a:" + "[" * 300 + "]" * 300 + "}<tool_call|>"),
        (HARMONY, "<|channel|>commentary to=functions.now<|message|>{oops"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_no_call_is_content(parse, source, text):
    assert parse(source, text) == reply(text)


def test_calls_are_text_unless_there_are_tools_to_call(parse):
    assert parse(HERMES, NOW, tools=None) == reply(NOW)
    assert parse(HERMES, NOW, tool_choice="none") == reply(NOW)


def test_tags_are_typed_through_references(parse):
    properties = {"a": {"$ref": "#/$defs/code"}, "b": {"enum": [1, 2]}, "c": {"$ref": "#/$defs/c"}}
    described = tool("get_weather", "", properties)
    described["function"]["parameters"]["$defs"] = {"code": {"enum": ["1"]}, "c": properties["c"]}
    assert parse(XML, xml(a=1, b=1, c=1), tools=[described]) == weather(a="1", b=1, c=1)


def test_text_streams_and_a_call_comes_as_it_closes(parse):
    text = "a <b" + NOW + "."
    by_byte = parse.run(HERMES, [text])[0]["runs"][1]
    assert [(part, fed) for _, part, fed in by_byte] == [
        ("a", 1),
        (" <b", 4),
        ("now", len(text) - 1),
        ("{}", len(text) - 1),
        (".", len(text)),
    ]


@pytest.mark.parametrize("source", SOURCES)
def test_cuts_never_matter_in_a_jumble_of_markers(parse, source):
    forced = parse.forced(source)
    pieces = [piece for piece in forced.values() if piece] + SPECIALS.split()[:4]
    pieces += [forced_reply(forced, BOTH[:1]), "now", "{}", "{", '"', "\n", " ", "é", "<", ";"]
    draw = random.Random(source)
    texts = ["".join(draw.choices(pieces, k=8)) for _ in range(60)]
    assert any(parsed["calls"] for parsed in parse.many(source, texts))
    stop = ["now", "\n ", "<|pad|>", "</think>", "</tool_call>", "<|end|>"]
    assert any(parsed["stopped"] for parsed in parse.many(source, texts, stop=stop))


@pytest.mark.parametrize("source", SOURCES)
def test_stop_strings_end_only_the_answer(parse, source):
    forced = parse.forced(source)
    thought = "I could write END\nhere." if forced["close"] else ""
    start = forced["open"] + thought + forced["close"] if thought else ""
    answer = start + forced["before_content"]
    made = [("get_weather", {"zone": "END."})]
    called = forced_reply(forced, made)
    cut = called[: called.index("END") + 4]
    stop = ["END", "\n", '"', "get", "<tool_call>"]
    texts = [answer + "Sunny. END And more.", answer + "Sunny. EN", start + called, start + cut]
    *whole, cut_off = parse.many(source, texts, stop=stop)
    assert whole == [
        reply("Sunny. ", thought, stopped=True),
        reply("Sunny. EN", thought),
        reply("", thought, made),
    ]
    assert cut_off["content"].endswith(cut) and not cut_off["stopped"]
    value = '{"a": "END"}'
    parsed = parse(source, answer + value, ["</think>", *stop], response_format=JSON)
    assert parsed == reply(value, thought)


ONE, TWO = [("now", {})], [("now", {})] * 2
JSON = {"type": "json_object"}
FINAL = "<|start|>assistant<|channel|>final<|message|>"
STOPS = [
    # Whitespace that sets a marker off is no part of the answer.
    (THINKING, "\n", "Hm.\n</think>\n\nOne.\nTwo.", reply("One.", "Hm.", stopped=True)),
    (HERMES, "\n", f"Wait.\n{NOW}\n{NOW}\n", reply("Wait.", calls=TWO)),
    (HERMES, "\n", "One.\n", reply("One.", stopped=True)),
    # A call parts what comes before it from what comes after.
    (HERMES, "END", f"EN{NOW}D", reply("END", calls=ONE)),
    (HERMES, "END", f"END{NOW}", reply(stopped=True)),
    (HERMES, "END", f"{NOW}a END", reply("a ", calls=ONE, stopped=True)),
    (HERMES, "END", "<tool_call> opens END", reply("<tool_call> opens ", stopped=True)),
    # Special tokens.
    (HERMES, "<|im_start|>", "a<|im_start|>b", reply("a", stopped=True)),
    (HERMES, "\n<s>user", "a\n<s>us\n<s>user b", reply("a\nus", stopped=True)),
    (HERMES, "<s>user", "a<s>us", reply("aus")),
    (HERMES, "END", "aEN<s>Db", reply("a", stopped=True)),
    (HERMES, "pad", "a<|pad|>b", reply("ab")),
    (THINKING, "<s>", "H<s>m.</think>a<s>b", reply("a", "Hm.", stopped=True)),
    # Markers that close something.
    (THINKING, "</think>", "Hm.\n</think>\n\nYes.", reply("", "Hm.", stopped=True)),
    (THINKING, "</think>", f"Hm.</think>\n\n{NOW}\nYes.", reply("", "Hm.", ONE, True)),
    (HERMES, "\n</tool_call>", f"a{NOW}\n{NOW}\nIt is noon.", reply("a", "", TWO, True)),
    (GLM, "</tool_call>", "<tool_call>now\n</tool_call>b", reply("", "", ONE, True)),
    (HARMONY, "<|end|>", f"{FINAL}a<|end|>{FINAL}b", reply("a", stopped=True)),
]


@pytest.mark.parametrize(("source", "stop", "text", "expected"), STOPS, ids=range(len(STOPS)))
def test_stop_strings(parse, source, stop, text, expected):
    assert parse(source, text, [stop]) == expected


@pytest.mark.parametrize(("stop", "fed"), [("</think>", 11), ("\n", 15)])
def test_without_tools_a_stop_comes_with_its_last_byte(parse, stop, fed):
    chat = CHAT | {"tools": None}
    by_byte = parse.run(THINKING, ["Hm.</think>\n\na\n\nb"], chat, stop=[stop])[0]["runs"][1]
    assert by_byte[-1] == [STOP, stop, fed]


@pytest.mark.parametrize(
    ("text", "match"), [("a END b", " END"), ("aEND", "END"), (f"{NOW}b", "\n</tool_call>")]
)
def test_a_stop_names_the_string_that_matched(parse, text, match):
    runs = parse.run(HERMES, [text], stop=["b", "END", " END", "\n</tool_call>"])[0]["runs"]
    assert [run[-1][:2] for run in runs] == [[STOP, match]] * 4


def test_stop_strings_may_be_set_in_the_middle(parse):
    by_byte = parse.run(HERMES, ["a.b.c.d"], stop=["."], stop_from=4)[0]["runs"][1]
    assert summary(joined(by_byte)) == reply("a.b.c", stopped=True)
