"""CPU time of token masks that no cache holds yet, on a made-up vocabulary of 150,000 tokens.

Each constraint is new, and one reply is drawn at random under it. It needs no GPU.
"""

import argparse
import json
import random
import statistics
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from serve import HERE, invent_schema, response_format, with_tokenizer

Json = dict[str, Any]
PATTERNS = [
    "^[a-z0-9_-]{1,N}$",
    "^[A-Z][a-zA-Z ]{0,N}$",
    r"^\w{1,N}(\.\w+)*$",
    "^.{1,N}$",
    r"^\S+#N$",
]


def records(rng: random.Random) -> Json:
    """The schemas of serve.py."""
    return {"response_format": response_format(invent_schema(rng))}


def wide_patterns(rng: random.Random) -> Json:
    """Strings in which much of the vocabulary fits, but not all."""
    pattern = rng.choice(PATTERNS).replace("N", str(rng.randint(8, 64)))
    properties = {
        "text": {"type": "string", "pattern": pattern},
        "link": {"type": "string", "format": rng.choice(["email", "uri", "hostname"])},
        "more": invent_schema(rng, True) | {"additionalProperties": {"type": "integer"}},
    }
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    return {"response_format": response_format(schema)}


def tools(rng: random.Random, count: int) -> Json:
    functions = [
        {"name": f"mcp__tool_{n}", "parameters": invent_schema(rng), "strict": n % 2 == 0}
        for n in range(count)
    ]
    return {
        "messages": [{"role": "user", "content": "Go"}],
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }


def prose(rng: random.Random) -> Json:
    """Free text, as in reasoning or beside a strict tool."""
    return tools(rng, 1) | {"tool_choice": "auto"}


def raw_strings(rng: random.Random, **bounds: int) -> Json:
    """A tool that writes a file."""
    properties = {f"text_{rng.randrange(10**6)}": {"type": "string"} | bounds for _ in range(2)}
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    function = {"name": "write", "parameters": parameters, "strict": True}
    return tools(rng, 0) | {"tools": [{"type": "function", "function": function}]}


def gbnf(rng: random.Random) -> Json:
    grammar = rf"""
        root  ::= "[" value ("," value){{4,9}} "]"
        value ::= [0-9]{{1,9}} | "\"" text "\"" | "[" value "]"
        text  ::= [^"\\\x00-\x1F]{{0,{rng.randint(20, 999)}}}
    """
    return {"structured_outputs": {"grammar": grammar}}


WORKLOADS: dict[str, tuple[int, Callable[[random.Random], Json]]] = {
    "records": (64, records),
    "wide patterns": (32, wide_patterns),
    "GBNF": (32, gbnf),
    "prose": (32, prose),
    "strings": (16, raw_strings),
    "counted strings": (16, lambda rng: raw_strings(rng, maxLength=rng.randint(200, 9999))),
    "500 tools": (8, lambda rng: tools(rng, 500)),
}
# What shows each syntax of calls in a template.
SYNTAXES = {"json": "", "xml": "<parameter=", "glm": "<arg_key>", "gemma": "<|tool_call>"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--driver", type=Path, default=HERE.parent / "build/tests/constraint")
    parser.add_argument("--only", choices=WORKLOADS)
    parser.add_argument("--syntax", choices=SYNTAXES, default="json")
    arguments = parser.parse_args()
    with with_tokenizer(HERE / "models" / "Qwen3-4B") as model:
        template = "{{ messages[0].content }}{{ tools }}" + SYNTAXES[arguments.syntax]
        (model / "chat_template.jinja").write_text(template)
        for name, (count, invent) in WORKLOADS.items():
            if arguments.only not in (None, name):
                continue
            rng = random.Random(0)
            jobs = [
                {"chat": json.dumps(invent(rng)), "walks": 1, "steps": 500}
                for _ in range(1 + count)
            ]
            lines = subprocess.check_output(
                [arguments.driver, model], input="\n".join(map(json.dumps, jobs)), text=True
            )
            answers = [*map(json.loads, lines.splitlines())][1:]  # the first builds the tries
            times = sorted(1e6 * time for answer in answers for time in answer["mask_seconds"])
            compiling = statistics.mean(answer["compile_seconds"] for answer in answers)
            print(
                f"{name}: compiles in {1e3 * compiling:.1f} ms; {len(times)} masks, "
                f"{sum(times) / count / 1e3:.1f} ms a reply, mean {statistics.mean(times):.0f} us, "
                f"p99 {times[len(times) * 99 // 100]:.0f} us, most {times[-1]:.0f} us, "
                f"{sum(time > 1000 for time in times) / len(times):.2%} above 1 ms"
            )


if __name__ == "__main__":
    main()
