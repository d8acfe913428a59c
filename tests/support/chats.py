"""Conversations in OpenAI's form, and the two renderers that the tests compare."""

import contextlib
import copy
import json
from pathlib import Path

import pytest

from support import BUILD, SHARED_DATA, millrace

ARGUMENT, FORMAT, UNSUPPORTED = 1, 3, 4  # mr_status

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

OWN = {path.stem: path for path in sorted(Path(__file__).parent.glob("templates/*.jinja"))}
CALLS = {path.stem: path for path in sorted(Path(__file__).parent.glob("templates/calls/*.jinja"))}
PUBLISHED = sorted(path.stem for path in SHARED_DATA.glob("templates/*.jinja")) or ["absent"]
TEMPLATES = [*OWN, *PUBLISHED]


def template(name):
    """The source of one of our own templates or of a published one."""
    path = (OWN | CALLS).get(name) or SHARED_DATA / "templates" / f"{name}.jinja"
    if not path.exists():
        pytest.skip(f"no published templates in {SHARED_DATA}")
    return path.read_text()


def tool(name, description, properties, required=()):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool(
        "get_weather",
        'Météo for <city> & the user\'s "home" 🌧',
        {
            "zone": {"type": "string", "description": "Where", "enum": ["Zürich", "東京"]},
            "code": {"type": "string", "description": "Postal code"},
            "days": {"type": "integer", "description": "How long", "default": 3, "minimum": 1},
            "scale": {"type": "number", "description": "Factor", "maximum": 1e22},
            "Hourly": {"type": "boolean", "description": "Detail", "nullable": True},
            "fields": {"type": "array", "description": "Which", "items": {"type": "string"}},
            "area": {
                "type": "object",
                "description": "Box",
                "properties": {"west": {"type": "number"}, "east": {"type": "number"}},
                "required": ["west"],
            },
            "note": {"description": "Either", "oneOf": [{"type": "string"}, {"type": "null"}]},
        },
        required=["zone"],
    ),
    tool("now", "The time", {}),
]

ARGUMENTS = {
    "zone": 'Zürich <b> & "co" \\ {x}\n  🌧',
    "code": "8001",
    "days": -3,
    "scale": 0.1,
    "Hourly": True,
    "fields": ["wind", "rain, hail"],
    "area": {"west": 1e-07, "east": 2.0},
}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name, arguments, number=0):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(content, number=0):
    return say("tool", content, tool_call_id=f"call0000{number}")


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def drive(driver, jobs):
    return json.loads(millrace(stdin=json.dumps(jobs), program=BUILD / "tests" / driver))


def make_chats(folder, source, chats, encode=False):
    job = {"folder": str(folder), "source": source, "encode": encode}
    return drive("chat", job | {"chats": [json.dumps(chat) for chat in chats]})


def reference(source, chat, decode=True):
    """What transformers renders, or None where it raises."""
    from transformers.utils.chat_template_utils import render_jinja_template

    messages = copy.deepcopy(chat["messages"])
    for message in messages if decode else []:
        for made in message.get("tool_calls") or []:
            with contextlib.suppress(ValueError):
                made["function"]["arguments"] = json.loads(made["function"]["arguments"])
    continues = chat.get("continue_final_message", False)
    try:
        rendered, _ = render_jinja_template(
            [messages],
            tools=chat.get("tools"),
            chat_template=source,
            add_generation_prompt=chat.get("add_generation_prompt", not continues),
            continue_final_message=continues,
            **TOKENS | chat.get("chat_template_kwargs", {}),
        )
    except Exception:
        return None
    return rendered[0]
