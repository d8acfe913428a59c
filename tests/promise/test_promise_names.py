"""No flag, JSON key, route or Python name in the record is ever taken away."""

import inspect
import json
import os
import re
import textwrap

import millrace as package
from millrace.ops import _attention
from support import ROOT
from support import millrace as program
from support.serving import Server, write_scripted_model

RECORD = ROOT / "tests/promise/names.txt"
CUE = "<greet>"
OPTION = re.compile(r"^  (--\S+)(?: (\S+))?((?:.|\n {3})*)", re.M)
NEVER_CONSTRUCTED = package.Session, package.Stream, package.ops.Tensor  # by a user


def flags(*command):
    """With their aliases, and the words that they take."""
    for flag, value, text in OPTION.findall(program(*command, "--help")):
        yield flag
        yield from re.findall(r"\(or (--\S+)\)$", text)
        if "|" in value:
            yield from (f"{flag}={word}" for word in re.findall(r"(?:^|\|)(\w+)", value))


def keys(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            yield from keys(item, f"{prefix}{key}.")


def command_line(model):
    commands = re.findall(r"^  (\w+)  ", program("--help"), re.M)
    for command in [*commands, "bench --op linear"]:
        yield f"millrace {command}", flags(*command.split())
    for command, *arguments in [
        ("run", model, CUE),
        ("score", model, "--text", "-"),
        ("inspect", model),
        ("bench", model, "--prompt=4", "--generate=4", "--profile", "--speculate=ngram"),
    ]:
        printed = program(command, *arguments, "--json", "--device=cpu", stdin=CUE)
        yield f"millrace {command} --json", keys(json.loads(printed))
    system = json.loads(program("doctor", "--json"))  # what lies deeper depends on the machine
    yield "millrace doctor --json", (key for key in keys(system) if key.count(".") < 2)


def routes(model):
    chat = {
        "messages": [{"role": "user", "content": "<calls>"}],
        "tools": [{"type": "function", "function": {"name": name}} for name in ("now", "add")],
        "logprobs": True,
        "top_logprobs": 1,
    }
    reasoned = {"messages": [{"role": "user", "content": "<reason>"}]}
    text = {"prompt": CUE, "logprobs": 0}
    ways = [{}, {"stream": True, "stream_options": {"include_usage": True}}]
    with Server(model) as server:
        for path, bodies in ("/v1/chat/completions", [chat, reasoned]), ("/v1/completions", [text]):
            answers = [
                server.post(path, **body, **way, return_token_ids=True)
                for body in bodies
                for way in ways
            ]
            # A plain completion's top_logprobs has tokens for keys.
            tokens = "choices.logprobs.top_logprobs."
            yield f"POST {path}", [key for key in keys(answers) if not key.startswith(tokens)]
        yield "POST /tokenize", keys(server.post("/tokenize", prompt=CUE))
        yield "POST /detokenize", keys(server.post("/detokenize", tokens=[65]))
        for path in "/v1/models", "/v1/models/any", "/health", "/nowhere":
            yield f"GET {path}", keys(json.loads(server.fetch(path).text))
        yield "GET /metrics", re.findall(r"^# TYPE (\S+)", server.fetch("/metrics").text, re.M)


def members(kind):
    """Attributes, and each parameter: `stream(1:prompt)` if it can be given by position."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("millrace")]
    names = {*getattr(kind, "__annotations__", ()), *(name for base in ours for name in vars(base))}
    special = {"__call__"} if kind in NEVER_CONSTRUCTED else {"__call__", "__init__"}
    for name in (name for name in names if name[0] != "_" or name in special):
        yield name
        if inspect.isfunction(method := getattr(kind, name, None)):
            for place, parameter in enumerate(inspect.signature(method).parameters.values()):
                if parameter.kind is parameter.KEYWORD_ONLY:
                    yield f"{name}({parameter.name})"
                elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD and place > 0:
                    yield f"{name}({place}:{parameter.name})"


def python(model):
    for module in package, package.ops:
        yield module.__name__, module.__all__
        for name in module.__all__:
            if inspect.isclass(thing := getattr(module, name)):
                yield f"{module.__name__}.{name}", members(thing)
    yield "millrace.ops: options of attention", members(_attention.LayerOptions)
    with package.Engine(model, device="cpu") as engine:
        yield "millrace.Engine.stats()", engine.stats()


def read_record():
    paragraphs = (text.partition("\n") for text in RECORD.read_text().split("\n\n"))
    return {(title, name) for title, _, names in paragraphs for name in names.split()}


def write_record(groups):
    layout = textwrap.TextWrapper(100, "    ", "    ", break_on_hyphens=False)
    paragraphs = (
        f"{title}\n{layout.fill(' '.join(names))}\n" for title, names in groups.items() if names
    )
    RECORD.write_text("\n".join(paragraphs))


def test_the_recorded_names_stand(tmp_path):
    model = write_scripted_model(tmp_path)
    faces = command_line, routes, python
    today = {title: sorted(set(names)) for face in faces for title, names in face(model)}
    renew = os.environ.get("MILLRACE_TEST_RECORD")
    if RECORD.exists() or not renew:
        promised = read_record()
        assert ("millrace serve", "--max-num-seqs") in promised
        assert sorted(promised - {(title, n) for title in today for n in today[title]}) == []
    if renew:
        write_record(today)
