"""Drives the reply parser. Each reply is fed whole, by bytes, by tokens and in random pieces."""

import json
import random
import re
from itertools import accumulate

from support.chats import ARGUMENTS, TOOLS, drive, say

CONTENT, REASONING, CALL, MORE_ARGUMENTS, STOP = range(1, 6)  # mr_part_kind
UNEXPLAINED, FINISHED, CUT = range(3)  # mr_finish

SPECIALS = """<s> </s> <|pad|> <|pad|>x <|im_start|> <|python_tag|> [TOOL_CALLS] [ARGS] [THINK]
    [/THINK] <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|> <|tool_call>
    <tool_call|> <|"|> <|channel> <channel|> <|eom|> <|eot|> <|tool_call_start|>
    <|tool_call_end|>"""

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
MUSE = "{# <atem:invoke #}<|start|>assistant"
LFM2 = "{# <|tool_call_start|> </think> #}"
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
    "<|/tool|>",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁outputs▁begin｜>",
    "<|header_start|>ipython",
    "<TOOLCALL>",
]

CHAT = {"messages": [say("user", "Hello <think>")], "tools": TOOLS}
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
BOTH = [("now", {}), ("get_weather", ARGUMENTS)]


TOKEN = re.compile(rb"<[^<>=]*>|\[[A-Z_/]+\]| ?\w{1,5}|.", re.DOTALL)


def reply(content="", reasoning="", calls=(), stopped=False):
    """The arguments of a call are an object, or their text if it is unfinished."""
    return {"content": content, "reasoning": reasoning, "calls": list(calls), "stopped": stopped}


def joined(parts):
    merged = []
    for kind, text, _ in parts:
        if merged and merged[-1][0] == kind != CALL:
            merged[-1][1] += text
        else:
            merged.append([kind, text])
    return merged


def decoded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def summary(parts):
    calls = [(text, decoded(parts[i + 1][1])) for i, (k, text) in enumerate(parts) if k == CALL]
    content, reasoning = (
        "".join(t for k, t in parts if k == kind) for kind in (CONTENT, REASONING)
    )
    kinds = [kind for kind, _ in parts]
    assert STOP not in kinds[:-1] and kinds.count(CALL) == kinds.count(MORE_ARGUMENTS)
    return reply(content, reasoning, calls, STOP in kinds)


class Parser:
    def __init__(self, folder):
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers

        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(SPECIALS.split())
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "config.json").write_text("{}")
        (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
        self.folder = str(folder)

    def drive(self, source, runs, chat=CHAT, **more):
        shown = "{{ messages }}{{ tools }}" + source  # a template must leave nothing out
        job = {"folder": self.folder, "source": shown, "chat": json.dumps(chat), "runs": runs}
        return drive("reply", job | more)

    def by_byte(self, source, text, chat=CHAT, **more):
        """Each part, with the number of bytes that had been fed when it came."""
        cuts = list(range(len(text.encode()) + 1))
        return self.drive(source, [[text, cuts]], chat, **more)["runs"][0]

    def parts(self, source, texts, chat=CHAT, **more):
        draw, runs = random.Random(0), []
        for text in texts:
            every = list(range(len(text.encode()) + 1))
            tokens = list(accumulate(map(len, TOKEN.findall(text.encode()))))
            pieces = sorted(draw.choices(every, k=len(every) // 12))
            runs += [[text, cuts] for cuts in ([], every, tokens, pieces)]
        parsed = list(map(joined, self.drive(source, runs, chat, **more)["runs"]))
        for i, text in enumerate(texts):
            assert parsed[4 * i + 1 : 4 * i + 4] == [parsed[4 * i]] * 3, text
        return parsed[::4]

    def many(self, source, texts, chat=CHAT, **more):
        return list(map(summary, self.parts(source, texts, chat, **more)))

    def __call__(self, source, text, stop=(), finish=UNEXPLAINED, **fields):
        return self.many(source, [text], CHAT | fields, stop=stop, finish=finish)[0]

    def forced(self, source):
        return self.drive(source, [])["forced"]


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


def xml(**values):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=get_weather>\n{tags}</function>\n</tool_call>"


def weather(**arguments):
    return reply(calls=[("get_weather", arguments)])
