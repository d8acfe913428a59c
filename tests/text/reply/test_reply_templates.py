"""Calls as each published template writes them: whole, cut off, damaged and quoted."""

import json
import random
import re

import pytest
from support.chats import PUBLISHED as ALL_PUBLISHED
from support.chats import call, reference, say, template
from support.replies import (
    BOTH,
    CALL,
    CHAT,
    CUT,
    FINISHED,
    MORE_ARGUMENTS,
    NOW,
    UNEXPLAINED,
    joined,
    reply,
    summary,
)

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
# Templates of our own stand in for the syntaxes that no published one above has.
STAND_INS = {
    "recipients": ("Muse Glimmer", "<|stop|>", True),
    "python_lists": ("LFM2", "<|stop|>", False),
}
PUBLISHED |= STAND_INS

# These write no calls in a history. Their instructions, or their models' makers, give the form.
OBJECT = '{"name": "%s", "arguments": %s}'
DESCRIBED = {
    "SmolLM3-3B": ("Hermes JSON", f"<tool_call>\n{OBJECT}\n</tool_call>"),
    "granite-3.3-2b-instruct": ("Granite", f"<|tool_call|>[{OBJECT}]"),
    "Phi-4-mini-instruct": ("Phi-4-mini", f"<|tool_call|>[{OBJECT}]<|/tool_call|>"),
}
WITHOUT_TOOLS = [
    "Phi-3.5-mini-instruct",
    "phi-4",
    "SmolLM2-135M-Instruct",
    "gemma-2-it",
    "gemma-3-it",
]
# One template for each way of writing a call.
SYNTAXES = [*{syntax: name for name, (syntax, *_) in (DESCRIBED | PUBLISHED).items()}.values()]
THOUGHT = "Is it <cold>?\n\nLook."


class Model:
    """Writes replies as the model of a published template was taught to."""

    def __init__(self, parse, name):
        self.parse, self.name, self.source = parse, name, template(name)
        self.chat = CHAT | {"chat_template_kwargs": {"enable_thinking": name != "DeepSeek-V3.1"}}
        self.forced = parse.drive(self.source, [], self.chat)["forced"]
        self.thought = THOUGHT if name in PUBLISHED and PUBLISHED[name][2] else ""
        self.most_calls = 1 if self.forced["between_calls"] is None or name in DESCRIBED else 3

    def write(self, calls):
        if self.name in DESCRIBED:
            [(name, arguments)] = calls
            return DESCRIBED[self.name][1] % (name, json.dumps(arguments))
        made = [call(*pair, number) for number, pair in enumerate(calls)]
        turn = say("assistant", "", tool_calls=made, reasoning_content=THOUGHT, thinking=THOUGHT)
        history = {"messages": [*CHAT["messages"], turn], "add_generation_prompt": False}
        prompt = reference(self.source, self.chat)
        whole = reference(self.source, self.chat | history, decode="DeepSeek" not in self.name)
        if self.name == "DeepSeek-R1":  # opens reasoning in the prompt, but not in the history
            whole = whole.replace("<｜Assistant｜>", "<｜Assistant｜><think>\n</think>")
        assert whole.startswith(prompt)
        return whole[len(prompt) :].partition(PUBLISHED[self.name][1])[0]

    def split(self, calls):
        """The text before the answer, and the calls."""
        text, close = self.write(calls), self.forced["close"]
        start = text.index(close) + len(close) if close and close in text else 0
        return text[:start], text[start:].lstrip("\n")

    def read(self, texts, **more):
        return self.parse.many(self.source, texts, self.chat, **more)


def test_every_published_template_is_accounted_for(shared_data):
    assert sorted([*PUBLISHED.keys() - STAND_INS, *DESCRIBED, *WITHOUT_TOOLS]) == ALL_PUBLISHED
    assert not any("tool" in template(name) for name in WITHOUT_TOOLS)


PIECES = [*"\"'\\{}[]<>,:`\n\t é🌧\u2028\x01", "\\n", "\\u00", "a", "007", "true", "```", "None"]
PIECES += ["</parameter>.", "</arg_value>.", "<parameter=x>", "</function>.", "<tool_call>"]
PIECES += ["</tool_call>.", "<tool_call|>", "[TOOL_CALLS]", "<think>", "<|end|>", "<s>"]


def random_text(draw):
    return "".join(draw.choices(PIECES, k=draw.choice([0, 1, 3, 9])))


def random_number(draw):
    return draw.choice(
        [draw.randint(-9, 9), 10**20 + 1, draw.random() * 10 ** draw.randint(-9, 20)]
    )


def random_value(draw, depth=0):
    kind = draw.randrange(5 if depth < 3 else 3)
    if kind < 3:
        return [random_text(draw), random_number(draw), draw.choice([True, False, None])][kind]
    keys = draw.sample(["a", "B c", "é", "name", "0"], draw.randrange(3))
    values = {key: random_value(draw, depth + 1) for key in keys}
    return values if kind == 3 else list(values.values())


def random_call(draw):
    arguments = {
        "zone": random_text(draw),
        "code": random_text(draw),
        "days": draw.randint(-99, 99),
        "scale": random_number(draw),
        "Hourly": draw.random() < 0.5,
        "fields": [random_value(draw) for _ in range(draw.randrange(3))],
        "area": {"west": random_value(draw)},
        "note": draw.choice([None, "." + random_text(draw)]),
    }
    chosen = draw.sample(list(arguments.items()), draw.randrange(6))
    return ("get_weather" if chosen else "now"), dict(chosen)


@pytest.mark.parametrize("name", PUBLISHED | DESCRIBED)
def test_random_calls_are_read_back(parse, name):
    model, draw = Model(parse, name), random.Random(name)
    assert model.forced["name"] == (PUBLISHED | DESCRIBED)[name][0]
    turns = [
        [random_call(draw) for _ in range(draw.randint(1, model.most_calls))] for _ in range(15)
    ]
    turns.append(BOTH[-model.most_calls :])
    texts = [model.write(calls) for calls in turns]
    for text, calls, parsed in zip(texts, turns, model.read(texts), strict=True):
        expected = reply("", model.thought, calls)
        assert json.dumps(parsed, sort_keys=True) == json.dumps(expected, sort_keys=True), text


def test_llama_calls_a_built_in_tool_as_a_method(parse):
    model = Model(parse, "Llama-3.1-8B-Instruct")
    calls = [("search", {"query": "é, (a)", "site": "b"})]
    kwargs = {"chat_template_kwargs": {"builtin_tools": ["search"]}, "add_generation_prompt": False}
    turn = say("assistant", "", tool_calls=[call(*calls[0])])
    whole = reference(model.source, CHAT | kwargs | {"messages": [*CHAT["messages"], turn]})
    text = whole[whole.index("<|python_tag|>") :].removesuffix("<|eom_id|>")
    assert model.read([text]) == [reply(calls=calls)]


def test_gemma_puts_braces_around_arguments_that_are_text(parse):
    source = template("gemma-4-E2B-it-2026-04")
    turn = say("assistant", "", tool_calls=[call(*BOTH[1])])
    whole = reference(source, CHAT | {"messages": [*CHAT["messages"], turn]}, decode=False)
    text = whole[whole.index("<|tool_call>") :].partition("<|tool_response>")[0]
    assert parse(source, text) == reply(calls=BOTH[1:])


SHORT = [("get_weather", {"days": 31, "fields": [True], "zone": 'é "\n<b'})]


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize("key", ["zone", "note"])
def test_a_long_string_streams(parse, name, key):
    model = Model(parse, name)
    text = model.write([("get_weather", {key: 'Then "x" < [y]\n' * 20 + "#" + "z" * 80})])
    parts = parse.by_byte(model.source, text, model.chat)
    halfway = text.encode().index(b"#") + 1
    sent = joined([part for part in parts if part[2] <= halfway])[-2:]
    expected = json.dumps({key: 'Then "x" < [y]\n' * 20 + "#"})[:-2]
    assert sent == [[CALL, "get_weather"], [MORE_ARGUMENTS, expected]]


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize("finish", [UNEXPLAINED, CUT])
def test_a_call_cut_off_anywhere_is_a_prefix_and_no_content(parse, name, finish):
    model = Model(parse, name)
    start, text = model.split(SHORT)
    first = re.match(r"<.*?>|\[\w+\]|.", text).end()  # an opener is one token
    prefixes = [
        text[:n] for n in range(first + 3 * (name in ("gpt-oss", "recipients")), len(text) + 1)
    ]
    parsed = parse.parts(model.source, [start + p for p in prefixes], model.chat, finish=finish)
    whole = parsed[-1][-1][1]
    assert json.loads(whole) == SHORT[0][1]
    for prefix, parts in zip(prefixes, parsed, strict=True):
        assert not summary(parts)["content"], prefix
        for kind, arguments in parts:
            assert kind != MORE_ARGUMENTS or whole.startswith(arguments), prefix
            assert arguments != whole or "<b" in prefix


def mutate(draw, text):
    for _ in range(draw.randint(1, 2)):
        at, other = draw.randrange(len(text)), draw.randrange(len(text))
        inserted = draw.choice(["", "", draw.choice(PIECES), text[other : other + 20]])
        text = text[:at] + inserted + text[at + draw.choice([0, 1, 1, 4, 12]) :]
    return text


@pytest.mark.parametrize("name", SYNTAXES)
def test_damage_never_depends_on_cuts_and_leaves_objects(parse, name):
    model, draw = Model(parse, name), random.Random(name)
    whole = model.write((SHORT * 2)[: model.most_calls])
    texts = [mutate(draw, whole) for _ in range(60)]
    made = [a for parsed in model.read(texts, finish=FINISHED) for _, a in parsed["calls"]]
    assert all(isinstance(arguments, dict) for arguments in made)
    assert SHORT[0][1] in made and any("malformed_arguments" in arguments for arguments in made)
    model.read([text[: draw.randrange(len(text) + 30)] for text in texts[:30]])


def without_opener(text):
    return re.sub(r"^(<tool_call>|<\|\w+\|?>|\[\w+\]|<｜tool▁calls?▁begin｜>)+\s*", "", text)


@pytest.mark.parametrize(
    "name", [name for name in SYNTAXES if name not in ("gpt-oss", "recipients")]
)
def test_calls_are_recovered_but_not_made_out_of_prose(parse, name):
    model = Model(parse, name)
    start, text = model.split(SHORT)
    bare = without_opener(text)
    unknown = bare.replace("get_weather", "other")
    cases = {bare: reply(calls=SHORT), f"```\n{text}\n```": None, f"Write `{text}`.": None}
    if not bare.endswith(("}", "}]")) or "[ARGS]" in bare:
        cases |= {f"One moment.{gap}{bare}": reply("One moment.", calls=SHORT) for gap in " \n"}
    else:
        cases[f"One would write:\n{bare}"] = None
    parsed = model.read([start + answer for answer in [*cases, unknown]])
    for (answer, expected), found in zip(cases.items(), parsed, strict=False):
        assert found == (expected or reply(answer)) | {"reasoning": model.thought}, answer
    assert not parsed[-1]["calls"] and "other" in parsed[-1]["content"]


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3.6", "GLM-4.5", "gemma-4-31B-it", "DeepSeek-R1"])
def test_a_call_in_reasoning_counts_only_if_nothing_follows(parse, name):
    model = Model(parse, name)
    start, close = model.forced["open"] + "I will look.\n", model.forced["close"]
    one, two = (model.split(SHORT * n)[1] for n in (1, 2))
    fragment, unknown = one[: one.index("<b")], one.replace("get_weather", "other")
    cases = {
        one: reply("", "I will look.", SHORT),
        f"{two}\n{close}\n\n": reply("", "I will look.", SHORT * 2),
        without_opener(one): reply("", "I will look.", SHORT),
        f"{one} No: {one}": reply("", f"I will look.\n{one} No:", SHORT),
        f"{one} Or not.": reply("", f"I will look.\n{one} Or not."),
        f"{one}{close}Yes.": reply("Yes.", f"I will look.\n{one}"),
        f"{one}{close}{one}": reply("", f"I will look.\n{one}", SHORT),
        f"{fragment}{close}{one}": reply("", f"I will look.\n{fragment}".strip(), SHORT),
        fragment: reply("", f"I will look.\n{fragment}".strip()),
        unknown: reply("", f"I will look.\n{unknown}"),
    }
    for text, parsed in zip(cases, model.read([start + text for text in cases]), strict=True):
        assert parsed == cases[text], text
    assert model.read([start + one], finish=CUT) == [reply("", f"I will look.\n{one}")]


def continuing(text):
    messages = [*CHAT["messages"], say("assistant", text)]
    return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3.6", "gpt-oss", "gemma-4-31B-it", "GLM-4.5"])
def test_a_continued_message_goes_on_as_content(parse, name):
    for text in ["\n\n sunny", "<think>a", " to=be"]:
        assert parse(template(name), text, **continuing("In one word:")) == reply(text)


@pytest.mark.parametrize("name", ["Qwen3", "SmolLM3-3B"])
def test_a_continued_message_may_have_left_something_open(parse, name):
    source = template(name)
    parsed = parse(source, "\nsee.</think>\n\nYes.", **continuing("<think>\nLet me"))
    assert parsed == reply("Yes.", "\nsee.")
    parsed = parse(source, f"\n{NOW}\n```\n{NOW}", **continuing("Like so:\n```xml"))
    assert parsed == reply(f"\n{NOW}\n```", calls=[("now", {})])
