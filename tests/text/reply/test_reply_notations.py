"""What is particular to the replies and templates of Muse Glimmer, LFM2, Llama 4 and Mistral."""

import pytest
from support.chats import TOOLS, call, make_chats, result, say, template
from support.replies import CHAT, CUT, FINISHED, LFM2, MUSE, reply, weather

NEXT = "<|eom|><|start|>assistant"
NOW = '<atem:invoke name="now">\n</atem:invoke>\n'
DAYS = '<atem:invoke name="get_weather">\n<atem:parameter name="days">3</atem:parameter>\n'
DAYS += "</atem:invoke>\n"


def group(*calls):
    return f"<atem:function_calls>\n{''.join(calls)}</atem:function_calls>"


def test_muse_messages(parse):
    both = [("now", {}), ("get_weather", {"days": 3})]
    cases = {
        f" to=self<|message|>Hm.{NEXT} to=user<|message|>Yes.<|eot|>": reply("Yes.", "Hm."),
        " to=self<|message|>Hm.<|start|>assistant<|message|>Yes.": reply("Yes.", "Hm."),
        f" to=user<|message|>So.{NEXT} to=now<|message|>{group(NOW)}": reply("So.", calls=both[:1]),
        f" to=now<|message|>{group(NOW, DAYS)}": reply(calls=both),
        f" to=now{NOW}{NEXT} to=functions.x<|message|>{DAYS}": reply(calls=both),
        ' to=get_weather<|message|>{"days": 3}': weather(days=3),
        f" to=now<|message|>{group(DAYS.replace('</atem:parameter>', ''))}": weather(days=3),
        f" to=user<|message|>{group(NOW)}": reply(group(NOW)),
        f" to=self<|message|>{group(NOW)}": reply("", group(NOW)),
        " to=now<|message|>No call.": reply("No call."),
        "No header.": reply("No header."),
    }
    for text, parsed in zip(cases, parse.many(MUSE, list(cases), finish=FINISHED), strict=True):
        assert parsed == cases[text], text
    assert parse(MUSE, f" to=now<|message|>{group(NOW)}", tool_choice="none") == reply(group(NOW))
    header = " to=user<|message|>"
    cut = [header[:n] for n in range(len(header))]
    assert parse.many(MUSE, cut, finish=CUT) == [reply()] * len(cut)


def test_muse_takes_the_effort_and_can_be_kept_from_reasoning(parse):
    wishes = [{}, {"reasoning_effort": "minimal"}, {"reasoning_effort": "none"}]
    made = make_chats(parse.folder, template("recipients"), [CHAT | wish for wish in wishes])
    assert [each["text"].partition(".")[0] for each in made] == [
        "Effort: high",
        "Effort: low",
        "Effort: low",
    ]
    assert [each["text"].endswith(f" to=self<|message|>{NEXT}") for each in made] == [0, 0, 1]


def test_python_calls(parse):
    def marked(text):
        return f"<|tool_call_start|>{text}<|tool_call_end|>"

    cases = {
        marked(
            r"""[get_weather(zone='a\'"', code="\x41'", area={"w": true, 'e': None})]"""
        ): weather(zone="a'\"", code="A'", area={"w": True, "e": None}),
        marked("[ get_weather( zone = 'a\nb' ,\n) ,\n now(), ]") + "So.": reply(
            "So.", calls=[("get_weather", {"zone": "a\nb"}), ("now", {})]
        ),
        marked("get_weather(days=3)"): weather(days=3),
        marked("[other.tool(a b=1)]"): reply(calls=[("other.tool", {"a b": 1})]),
        marked('[{"name": "get_weather", "arguments": {"days": 3}}]'): weather(days=3),
        "[get_weather(days=3)]": weather(days=3),
        "See\n[now(ish)](a) or [now()] here.": None,
        "[1] now() and [other(a=1)]": None,
    }
    for text, parsed in zip(cases, parse.many(LFM2, list(cases), finish=FINISHED), strict=True):
        assert parsed == (cases[text] or reply(text)), text
    for damaged in ["'Rome'", "zone='it's'", "days=1+2"]:
        [(_, arguments)] = parse(LFM2, marked(f"[get_weather({damaged})]"))["calls"]
        assert damaged in arguments["malformed_arguments"]


@pytest.mark.parametrize("listing", ['"List of tools: ["', '"<|tool_list_start|>"'])
def test_a_template_that_writes_no_calls_is_given_them_in_python(parse, listing):
    source = "{{" + listing + "}}{{ tools }}{% for m in messages %}{{ m.content }}|{% endfor %}"
    calls = [call("get_weather", {"zone": 'é"', "Hourly": True, "fields": [1]}), call("now", {}, 1)]
    messages = [
        say("user", "Go"),
        say("assistant", "", tool_calls=calls),
        result("a"),
        result("b", 1),
    ]
    [made] = make_chats(parse.folder, source, [{"messages": messages, "tools": TOOLS}])
    written = '[get_weather(zone="é\\"", Hourly=True, fields=[1]), now()]'
    assert made["text"].endswith(f"Go|<|tool_call_start|>{written}<|tool_call_end|>|a|b|")


def test_llama_4_has_its_markers_around_calls_or_around_content(parse):
    now = '{"name": "now", "parameters": {}}'
    cases = {
        f"<|python_start|>{now}<|python_end|>": reply(calls=[("now", {})]),
        f"<|python_start|>So.<|python_end|>{now}{now}": reply("So.", calls=[("now", {})] * 2),
        "<|python_start|>So.<|python_end|>": reply("So."),
    }
    assert parse.many("{# <|header_start|>ipython #}", list(cases), finish=FINISHED) == list(
        cases.values()
    )


def test_reasoning_is_kept_from_a_template_that_cuts_it_from_all_but_the_last_message(parse):
    source = "{{ tools }}{% for m in messages %}"
    source += "{{ m.content.split('</think>')[-1] if loop.revindex > 2 else m.content }}"
    source += "{% endfor %}"
    steps = [
        [
            say("assistant", "", reasoning_content=f"Why {n}.", tool_calls=[call("now", {}, n)]),
            result("a", n),
        ]
        for n in (0, 1)
    ]
    chat = {"messages": [say("user", "Go"), *steps[0], *steps[1]], "tools": TOOLS}
    [made] = make_chats(parse.folder, source, [chat])
    assert "Why 0." in made["text"] and "Why 1." in made["text"]


def test_a_result_after_a_user_reaches_a_template_that_refuses_only_that(parse):
    source = "{% for m in messages %}{{ m }}"
    source += "{% if m.role == 'tool' and loop.previtem.role == 'user' %}"
    source += "{{ raise_exception('out of order') }}{% endif %}{% endfor %}"
    [made] = make_chats(parse.folder, source, [{"messages": [say("user", "Go"), result("Sunny")]}])
    assert "Sunny" in made["text"]


@pytest.mark.parametrize(("default", "when_on"), [("none", "medium"), ("high", "high")])
def test_the_switch_raises_only_a_level_that_is_none_by_default(parse, default, when_on):
    source = "{# 'none' #}{{ reasoning_effort | default('" + default + "') }}.{{ messages }}"
    wishes = [{}, {"enable_thinking": True}, {"enable_thinking": False}]
    made = make_chats(parse.folder, source, [{"messages": CHAT["messages"]} | w for w in wishes])
    assert [each["text"].partition(".")[0] for each in made] == [default, when_on, "none"]
