"""Chat prompts against transformers' own, and what we add for OpenAI's form."""

import itertools
import json

import pytest
from chats import (
    ARGUMENT,
    ARGUMENTS,
    FORMAT,
    TOKENS,
    TOOLS,
    UNSUPPORTED,
    call,
    drive,
    parts,
    reference,
    result,
    say,
)
from support import SHARED_DATA, millrace, refusal

PUBLISHED = sorted(path.stem for path in SHARED_DATA.glob("templates/*.jinja")) or ["absent"]

ASK = say("user", "  Wie ist's in Zürich?\r\n{{ 1 }} \0 🌧\u3000")
WEATHER = call("get_weather", ARGUMENTS)
CONVERSATIONS = [
    [ASK],
    [say("system", " Be brief. /no_think\n"), ASK],
    [ASK, say("assistant", "\nCold. "), say("user", "")],
    [ASK, say("assistant", "<think>\nHm.\n</think>\n\nCold."), ASK, say("assistant", "Yes.")],
    [ASK, say("assistant", "Cold.", reasoning_content="\nHm.\n", thinking="Hm.")],
    [ASK, ASK, say("system", "Late.")],
    [ASK, say("assistant", None, tool_calls=[WEATHER]), result('{"°C": 3}')],
    [ASK, say("assistant", "", tool_calls=[WEATHER], reasoning_content="Look."), result("3")],
    [ASK, {"role": "assistant", "tool_calls": [WEATHER]}, result({"content": [1.5, None]})],
    [
        ASK,
        say("assistant", "Wait.", tool_calls=[call("now", {}), call("now", {"a": None}, 1)]),
        result("noon"),
        result("one", 1),
        say("assistant", "Noon."),
        ASK,
    ],
    [ASK, say("assistant", "Cold.", tool_calls=None), ASK],
]
SETTINGS = [
    {},
    {"add_generation_prompt": False},
    {"chat_template_kwargs": {"enable_thinking": False, "date_string": "1 May 2020"}},
    {
        "chat_template_kwargs": {
            "enable_thinking": True,
            "thinking": True,
            "reasoning_effort": "low",
            "builtin_tools": ["browser", "python"],
            "documents": [{"doc_id": 7, "text": "Rain."}],
        }
    },
]
ECHO = "{{ messages | tojson }}"


@pytest.fixture
def render(tmp_path):
    """Renders chats with a folder that holds only special tokens, until a test adds more."""
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(TOKENS))

    def run(source, *chats):
        return drive(
            "render", [{"folder": str(tmp_path), "source": source, "chat": c} for c in chats]
        )

    return run


@pytest.fixture(params=PUBLISHED)
def published(request, shared_data):
    return (shared_data / "templates" / f"{request.param}.jinja").read_text()


def test_published_templates_render_as_in_transformers(published, render):
    chats = [
        {"messages": messages, "tools": tools} | settings
        for messages, tools, settings in itertools.product(
            CONVERSATIONS, [None, [], TOOLS], SETTINGS
        )
    ]
    compared = 0
    for chat, ours in zip(chats, render(published, *chats), strict=True):
        expected = reference(published, chat)
        if expected is not None:
            assert ours == {"text": expected}, chat
            compared += 1
    assert compared > len(chats) // 3


def test_published_templates_take_openai_tool_history(published, render):
    """Even those that transformers cannot give a null, or decoded arguments."""
    turn = say("assistant", None, tool_calls=[WEATHER], refusal=None)
    chat = {"messages": [ASK, turn, result("3")], "tools": TOOLS}
    filled = chat | {"messages": [ASK, say("assistant", "", tool_calls=[WEATHER]), result("3")]}
    expected = (
        reference(published, chat)
        or reference(published, filled)
        or reference(published, chat, decode=False)
    )
    [ours] = render(published, chat)
    if expected is None:
        assert "roles must alternate" in ours["error"]  # Gemma 2 and 3 have no tools
    else:
        assert ours == {"text": expected}


def test_published_templates_lose_no_text_part(published, render):
    def chat(content):
        turns = [("user", "u"), ("assistant", "a"), ("user", "v")]
        if "System role not supported" not in published:
            turns.insert(0, ("system", "s"))
        return {"messages": [say(role, content(f"@{tag}1", f"@{tag}2")) for role, tag in turns]}

    in_parts, joined = chat(parts), chat(lambda *texts: "\n".join(texts))
    ours, ours_joined = (answer["text"] for answer in render(published, in_parts, joined))
    assert "".join(ours.split()) == "".join(ours_joined.split())
    theirs = reference(published, in_parts)
    if theirs and "'type'" not in theirs and all(f"@{tag}2" in theirs for tag in "suav"):
        assert ours == theirs


def test_tojson_keeps_order_spacing_and_characters(render):
    [ours] = render("{{ tools | tojson }}", {"messages": [ASK], "tools": TOOLS})
    assert ours == {"text": json.dumps(TOOLS, ensure_ascii=False)}


@pytest.mark.parametrize(
    ("given", "decoded"),
    [('{"b": 1, "a": [2.0]}', {"b": 1, "a": [2.0]}), ("", {}), ({"a": 1}, {"a": 1})],
)
def test_arguments_reach_the_template_as_an_object(render, given, decoded):
    turn = say("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": given}}])
    source = "{{ messages[0].content }} {{ messages[0].tool_calls[0].function.arguments }}"
    assert render(source, {"messages": [turn]}) == [{"text": f"None {decoded}"}]


def calling(arguments):
    made = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [ASK, say("assistant", None, tool_calls=[made])]}


@pytest.mark.parametrize(
    ("chat", "words"),
    [
        ([], "should be a JSON object"),
        ({}, '"messages" should be an array'),
        ({"messages": []}, "at least one message"),
        ({"messages": ["hi"]}, 'messages[0]: a message should be an object with a "role"'),
        ({"messages": [{"role": "user", "text": "hi"}]}, 'messages[0]: "content" is missing'),
        ({"messages": [{"role": "system", "Content": "hi"}, ASK]}, '"content" is missing'),
        ({"messages": [say("user", 3)]}, "messages[0]: content should be a string"),
        ({"messages": [say("user", [{"type": "image_url"}])]}, 'has the type "image_url"'),
        ({"messages": [say("user", [{"type": "text"}])]}, "content[0] should be"),
        ({"messages": [say("assistant", "", tool_calls=[{}])]}, "should have a name"),
        ({"messages": [ASK], "tools": {}}, '"tools" should be an array'),
        ({"messages": [ASK], "tools": [1]}, "tools[0] should be an object"),
        ({"messages": [ASK], "chat_template_kwargs": []}, "should be an object"),
        ({"messages": [ASK], "chat_template_kwargs": {"messages": []}}, "cannot replace"),
        (calling("[1]"), "messages[1]: tool_calls[0]: arguments should be a JSON object"),
        (calling('{"a": '), "arguments should be a JSON object"),
        (calling(7), "arguments should be a JSON object"),
        (calling(None), "arguments should be a JSON object"),
    ],
)
def test_malformed_chats_are_refused(render, chat, words):
    [ours] = render(ECHO, chat)
    assert ours["status"] == ARGUMENT
    assert words in ours["error"]


def test_a_template_refuses_in_its_own_words(render):
    [ours] = render("\n{{ raise_exception('No ' ~ messages[0].role) }}", calling("{}"))
    assert ours == {"status": ARGUMENT, "error": "chat template: line 2: No user"}


def test_developer_is_system_unless_the_template_knows_it(render):
    chat = {"messages": [say("developer", "x")]}
    assert render("{{ messages[0].role }}", chat) == [{"text": "system"}]
    assert render("{{ messages[0].role == 'developer' }}", chat) == [{"text": "True"}]


def test_text_parts_are_joined_only_for_templates_that_need_it(render):
    chat = {"messages": [say("user", parts("a", "b"))]}
    assert render("{{ messages[0].content }}", chat) == [{"text": "a\nb"}]
    assert render("{{ messages[0].content | join('+', 'text') }}", chat) == [{"text": "a+b"}]


def test_parts_reach_a_template_that_refuses_other_chats(render):
    source = "{{ settings.style }}{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    chat = {"messages": [say("user", parts("a", "b"))], "chat_template_kwargs": {"settings": {}}}
    assert render(source, chat) == [{"text": "ab"}]


def test_tool_choice_none_hides_the_tools(render):
    chat = {"messages": [ASK], "tools": TOOLS, "tool_choice": "none"}
    assert render("{{ tools }}", chat) == [{"text": "None"}]


SHOW = " {{ bos_token }} {{ eos_token }} {{ pad_token }} {{ image_token }}\r\n"
NAMED = [{"name": name, "template": name + SHOW} for name in ("rag", "tool_use", "default")]
ADDED = {"__type": "AddedToken", "content": "<b>"}
FOLDERS = {
    "string": {"tokenizer_config.json": {"chat_template": "a" + SHOW, "bos_token": ADDED}},
    "named": {"tokenizer_config.json": {"chat_template": NAMED, "image_token": "<i>"}},
    "files": {
        "tokenizer_config.json": {
            "chat_template": "old",
            "extra_special_tokens": {"image_token": "<i>"},
        },
        "chat_template.jinja": "new" + SHOW,
        "additional_chat_templates/tool_use.jinja": "tools" + SHOW,
    },
    "map": {
        "tokenizer_config.json": {"chat_template": SHOW, "bos_token": "<a>", "pad_token": None},
        "special_tokens_map.json": {"bos_token": {"content": "<b>"}, "eos_token": "<e>"},
    },
    "stale map": {
        "tokenizer_config.json": {
            "chat_template": SHOW,
            "bos_token": "<a>",
            "added_tokens_decoder": {},
        },
        "special_tokens_map.json": {"bos_token": "<b>"},
    },
}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.mark.parametrize("layout", FOLDERS)
def test_templates_and_tokens_are_found_as_transformers_finds_them(render, tmp_path, layout):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    Tokenizer(models.BPE({"a": 0}, [])).save(str(tmp_path / "tokenizer.json"))
    write_files(tmp_path, FOLDERS[layout])
    theirs = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    for tools in (None, TOOLS):
        expected = theirs.apply_chat_template([ASK], tools=tools, tokenize=False)
        assert render(None, {"messages": [ASK], "tools": tools}) == [{"text": expected}]


def test_a_processors_template_is_the_last_resort(render, tmp_path):
    [missing] = render(None, {"messages": [ASK]})
    assert missing["status"] == UNSUPPORTED
    assert "has no chat template" in missing["error"]
    write_files(tmp_path, {"chat_template.json": {"chat_template": "{{ bos_token }}!"}})
    assert render(None, {"messages": [ASK]}) == [{"text": "<s>!"}]
    write_files(tmp_path, {"chat_template.jinja": "\n{% if x %}"})
    assert render(None, {"messages": [ASK]}) == [
        {"status": FORMAT, "error": "chat template: line 2: 'if' has no 'endif'"}
    ]


def test_the_command_line_prints_the_prompt(smollm2, tmp_path):
    from transformers import AutoTokenizer

    chat = json.dumps({"messages": [ASK]})
    expected = AutoTokenizer.from_pretrained(smollm2).apply_chat_template(
        [ASK], tokenize=False, add_generation_prompt=True
    )
    assert millrace("tokenize", smollm2, "--chat", stdin=chat) == expected
    (tmp_path / "t.jinja").write_text("{% include 'other' %}")
    message = refusal("tokenize", smollm2, "--chat", "--template", tmp_path / "t.jinja", stdin=chat)
    assert "line 1: the tag 'include' is not supported" in message
