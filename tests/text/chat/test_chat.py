"""Chat prompts against transformers' own, and what we add for OpenAI's form."""

import itertools
import json

import pytest
from support import millrace, refusal
from support.chats import (
    ARGUMENT,
    ARGUMENTS,
    FORMAT,
    PUBLISHED,
    TOOLS,
    UNSUPPORTED,
    call,
    parts,
    reference,
    result,
    say,
    template,
)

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
    [ASK, {"role": "assistant", "tool_calls": [WEATHER]}, result({"content": [1.25, None]})],
    [
        ASK,
        say("assistant", "Wait.", tool_calls=[call("now", {}), call("later", {"a": None}, 1)]),
        result("noon"),
        result("midnight", 1),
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
# A prompt that lacks one of these, though its chat has it, has lost something.
WORDS = ["Wie ist", "Be brief", "Late.", "Cold.", "Météo", "8001", "°C", "1.25", "Look.", "Wait."]
WORDS += ["later", "noon", "midnight"]
HI = say("user", "hi")
FIRST = "{{ messages[0].content }}"
ECHO = "{{ messages | tojson }}"


@pytest.fixture(params=PUBLISHED)
def published(request):
    return template(request.param)


def test_published_templates_render_as_in_transformers(published, render, request):
    chats = [
        {"messages": messages, "tools": tools} | settings
        for messages, tools, settings in itertools.product(
            CONVERSATIONS, [None, [], TOOLS], SETTINGS
        )
    ]
    compared = 0
    ignores_the_switch = request.node.callspec.id in ("DeepSeek-R1", "gpt-oss")
    for chat, ours in zip(chats, render(published, *chats), strict=True):
        expected = reference(published, chat)
        given = json.dumps(chat, ensure_ascii=False)
        if expected is None or any(given.count(word) > expected.count(word) for word in WORDS):
            continue
        # Wishes about reasoning that a template would ignore have tests of their own.
        if '"enable_thinking": false' in given and ignores_the_switch:
            continue
        assert ours == {"text": expected}, chat
        compared += 1
    assert compared > len(chats) // 8


def test_published_templates_take_openai_tool_history(published, render):
    """Even those that transformers cannot give a null, or decoded arguments."""
    turn = say("assistant", None, tool_calls=[WEATHER], refusal=None)
    chat = {"messages": [ASK, turn, result("3")]}
    filled = {"messages": [ASK, say("assistant", "", tool_calls=[WEATHER]), result("3")]}
    expected = (
        reference(published, chat)
        or reference(published, filled)
        or reference(published, chat, decode=False)
    )
    [ours] = render(published, chat)
    if expected and "8001" in expected:
        assert ours == {"text": expected}
    else:
        assert "8001" in ours.get("text", "") or ours["error"].startswith("messages[")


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
    [ours] = render(FIRST + "{{ tools | tojson }}", {"messages": [HI], "tools": TOOLS})
    assert ours == {"text": "hi" + json.dumps(TOOLS, ensure_ascii=False)}


@pytest.mark.parametrize(
    ("given", "decoded"),
    [
        ('{"b": 1, "a": [2.0]}', {"b": 1, "a": [2.0]}),
        ("", {}),
        ({"a": 1}, {"a": 1}),
        ('{"a": ', '{"a": '),
        ("[1]", "[1]"),
        (" ", {}),
        (7, 7),
        (None, None),
    ],
)
def test_arguments_reach_the_template_as_an_object_if_they_are_one(render, given, decoded):
    turn = say("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": given}}])
    function = {"name": "f", "arguments": decoded}
    [ours] = render(ECHO, {"messages": [turn]})
    assert json.loads(ours["text"]) == [turn | {"tool_calls": [{"function": function}]}]


CONTRADICTION = {"enable_thinking": True, "reasoning_effort": "none"}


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
        ({"messages": [ASK], "tools": [{"name": "f", "strict": "true"}]}, "tools[0]: strict"),
        ({"messages": [ASK], "tools": [{"name": "f", "description": ["a"]}]}, "]: description"),
        ({"messages": [ASK], "chat_template_kwargs": []}, "should be an object"),
        ({"messages": [ASK], "chat_template_kwargs": {"messages": []}}, "cannot replace"),
        ({"messages": [ASK], "chat_template_kwargs": {"enable_thinking": "no"}}, "true or false"),
        ({"messages": [ASK], "chat_template_kwargs": CONTRADICTION}, '"none", but enable_thinking'),
        ({"messages": [ASK, {"role": "tool", "output": "3"}]}, '"content" is missing'),
        ({"messages": [say("user", "", tool_calls=[WEATHER])]}, "only an assistant's message"),
        ({"messages": [say("assistant", "", reasoning=["a"])]}, "reasoning should be a string"),
        ({"messages": [say("assistant", None, function_call={"name": "f"})]}, '"function_call"'),
        ({"messages": [say("assistant", None, refusal="No.")]}, '"refusal" is not supported'),
        ({"messages": [say("assistant", None, audio={"id": "a"})]}, '"audio" is not supported'),
        ({"messages": [say("assistant", "In a word:", prefix=True)]}, '"prefix" is not supported'),
        ({"messages": [say("user", "Look:", images=["AAAA"])]}, '"images" is not supported'),
        ({"messages": [ASK], "functions": [{"name": "f"}]}, '"functions" is not supported'),
        ({"messages": [ASK], "documents": [{"text": "a"}]}, '"documents" is not supported'),
        ({"messages": [ASK], "system": "Be brief."}, '"system" is not supported'),
        ({"messages": [ASK], "reasoning_effort": 3}, "reasoning_effort should be a string"),
    ],
)
def test_malformed_chats_are_refused(render, chat, words):
    [ours] = render(ECHO, chat)
    assert ours["status"] == ARGUMENT
    assert words in ours["error"]


def test_a_template_refuses_in_its_own_words(render):
    source = "\n{{ raise_exception('No ' ~ mood) if mood }}" + ECHO
    [ours] = render(source, {"messages": [ASK], "chat_template_kwargs": {"mood": "joy"}})
    assert ours == {"status": ARGUMENT, "error": "chat template: line 2: No joy"}


def test_a_refusal_of_the_tools_names_them(render):
    source = "{{ raise_exception('No') if tools }}" + ECHO
    [ours] = render(source, {"messages": [ASK], "tools": TOOLS})
    assert ours["error"] == "tools: chat template: line 1: No"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("chatml", "it never renders the messages"),
        ("{% for m in messages %}{{ m.role }}: {{ m.text }}{% endfor %}", "it never renders"),
        ("{{ turns[0].content }}", "line 1: "),
        ("{{ messages[0].content + sep_token }}", "line 1: 'sep_token' is undefined"),
        ("\n{% if x %}", "line 2: 'if' has no 'endif'"),
    ],
)
def test_an_unusable_template_is_a_fault_of_the_model(render, source, words):
    [ours] = render(source, {"messages": [ASK]})
    assert ours["status"] == FORMAT
    assert f"chat template: {words}" in ours["error"]


def test_developer_is_system_unless_the_template_knows_it(render):
    chat = {"messages": [say("developer", "x")]}
    assert render(FIRST + "{{ messages[0].role }}", chat) == [{"text": "xsystem"}]
    assert render(FIRST + "{{ messages[0].role == 'developer' }}", chat) == [{"text": "xTrue"}]


def test_text_parts_are_joined_only_for_templates_that_need_it(render):
    chat = {"messages": [say("user", parts("a", "b"))]}
    assert render("{{ messages[0].content }}", chat) == [{"text": "a\nb"}]
    assert render("{{ messages[0].content | join('+', 'text') }}", chat) == [{"text": "a+b"}]


def test_parts_reach_a_template_that_refuses_other_chats(render):
    source = "{{ settings.style }}{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    chat = {"messages": [say("user", parts("a", "b"))], "chat_template_kwargs": {"settings": {}}}
    assert render(source, chat) == [{"text": "ab"}]


def test_half_of_a_surrogate_pair_becomes_a_replacement_character(render):
    chat = {"messages": [say("user", "sleet \ud83d later \ude0a \ud83d😊\ud83d")]}
    assert render(FIRST, chat) == [{"text": "sleet \ufffd later \ufffd \ufffd😊\ufffd"}]


def test_tool_choice_none_hides_the_tools(render):
    chat = {"messages": [HI], "tools": TOOLS, "tool_choice": "none"}
    assert render(FIRST + " {{ tools }}", chat) == [{"text": "hi None"}]


SHOW = FIRST + "{{ tools }} {{ bos_token }} {{ eos_token }} {{ pad_token }} {{ image_token }}\r\n"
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
    write_files(tmp_path, {"chat_template.json": {"chat_template": "{{ bos_token }}" + FIRST}})
    assert render(None, {"messages": [HI]}) == [{"text": "<s>hi"}]
    write_files(tmp_path, {"chat_template.jinja": FIRST})
    assert render(None, {"messages": [HI]}) == [{"text": "hi"}]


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
