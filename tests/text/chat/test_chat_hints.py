"""Hints about reasoning are obeyed wherever there is a way, and accepted where they are idle."""

import itertools

import pytest
from support.chats import TEMPLATES, TOOLS, reference, say, template

ASK = say("user", "@ask@")
EFFORTS = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def wishing(**variables):
    return {"messages": [ASK], "chat_template_kwargs": variables}


NO = [{"enable_thinking": False}, {"reasoning_effort": "none"}, {"thinking": False}]


@pytest.mark.parametrize(
    ("name", "switch"),
    [
        *itertools.product(
            ["everything", "Qwen3", "Qwen3.6", "GLM-4.5", "SmolLM3-3B", "gemma-4-E2B-it"],
            ["enable_thinking"],
        ),
        ("DeepSeek-V3.1", "thinking"),
        ("granite-3.3-2b-instruct", "thinking"),
    ],
)
def test_a_switch_is_set_under_any_of_its_names(render, name, switch):
    source = template(name)
    on, off = (reference(source, wishing(**{switch: state})) for state in (True, False))
    assert on != off
    assert render(source, *(wishing(**no) for no in NO)) == [{"text": off}] * 3
    yes = wishing(enable_thinking=True), wishing(reasoning_effort="high"), wishing(thinking=True)
    assert render(source, *yes) == [{"text": on}] * 3


@pytest.mark.parametrize(
    "name", ["roles_as_tokens", "Qwen3-Instruct-2507", "Llama-3.2-1B-Instruct"]
)
def test_a_model_that_never_reasons_takes_no_for_an_answer(render, name):
    expected = {"text": reference(template(name), wishing())}
    assert render(template(name), *(wishing(**no) for no in NO)) == [expected] * 3


@pytest.mark.parametrize("name", ["everything", "channels", "always_thinking"])
def test_a_wish_may_stand_beside_the_messages(render, name):
    wishes = [*NO[:2], {"reasoning_effort": "low"}, {"enable_thinking": True}]
    beside = render(template(name), *({"messages": [ASK]} | wish for wish in wishes))
    assert beside == render(template(name), *(wishing(**wish) for wish in wishes))
    [refused] = render(template(name), wishing(enable_thinking=True) | NO[0])
    assert refused["error"].startswith("enable_thinking contradicts")


def test_reasoning_that_is_left_to_the_model_is_closed(render):
    source = "{{ messages[0].content.split('</think>')[-1] }}:"
    assert render(source, wishing(**NO[1])) == [{"text": "@ask@:<think>\n\n</think>\n\n"}]


def test_a_template_that_knows_no_effort_gets_it(render):
    source = "[THINK]{{ messages[0].content }} {{ 'quick' if reasoning_effort == 'none' }}"
    assert render(source, wishing(**NO[0])) == [{"text": "[THINK]@ask@ quick"}]


def asking(**fields):
    return {"messages": [ASK]} | fields


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_hint_is_accepted_and_changes_only_a_template_that_reasons(render, name):
    source = template(name)
    hints = [
        asking(reasoning_effort=effort, enable_thinking=on, verbosity="low")
        for effort, on in itertools.product([None, *EFFORTS], [None, True, False])
        if (effort, on) != ("none", True)
    ]
    plain, terse, *hinted = render(source, asking(), asking(verbosity="low"), *hints)
    assert terse == plain
    assert all("@ask@" in ours["text"] for ours in hinted)
    if "think" not in source:
        assert hinted == [plain] * len(hints)


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("channels", ["low", "low", "medium", "high", "high", "high"]),
        ("gpt-oss", ["low", "low", "medium", "high", "high", "high"]),
        ("Qwen3.8", ["low", "low", "medium", "xhigh", "xhigh", "xhigh"]),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_knows(render, name, levels):
    source = template(name)
    ours = render(source, *(asking(reasoning_effort=effort) for effort in EFFORTS[1:]))
    assert ours == [{"text": reference(source, wishing(reasoning_effort=e))} for e in levels]


def test_a_low_effort_does_not_turn_reasoning_off(render):
    source = (
        "{{ raise_exception('No') if reasoning_effort | default('none') not in ('none', 'high') }}"
        "[THINK]{{ messages[0].content }} {{ reasoning_effort }}"
    )
    ours = render(source, asking(reasoning_effort="minimal"), wishing(reasoning_effort="minimal"))
    assert ours == [{"text": "[THINK]@ask@ high"}] * 2


def test_a_variable_that_the_template_renders_is_left_alone(render):
    chat = wishing(reasoning_effort="xhigh")
    assert render(template("channels"), chat) == [{"text": reference(template("channels"), chat)}]


def test_a_template_may_read_verbosity_or_name_a_level_of_its_own(render):
    source = "{{ messages[0].content }} {{ verbosity }} {{ reasoning_effort == 'ultra' }}"
    chat = asking(verbosity="high", reasoning_effort="ultra")
    assert render(source, chat) == [{"text": "@ask@ high True"}]


@pytest.mark.parametrize("field", ["reasoning_effort", "verbosity"])
def test_a_misspelt_hint_is_refused(render, field):
    [ours] = render(template("channels"), asking(**{field: "hgih"}))
    assert ours["error"].startswith(f"{field} should be ")


@pytest.mark.parametrize("name", ["always_thinking", "DeepSeek-R1"])
def test_reasoning_that_the_template_always_opens_is_closed(render, name):
    opened = reference(template(name), wishing())
    assert opened.endswith("<think>\n")
    ours = render(template(name), *(wishing(**no) for no in NO))
    assert ours == [{"text": opened + "\n</think>\n\n"}] * 3


@pytest.mark.parametrize("name", ["channels", "gpt-oss"])
def test_harmony_gets_its_lowest_effort_and_an_empty_analysis(render, name):
    low = reference(template(name), wishing(reasoning_effort="low") | {"tools": TOOLS})
    wishes = [*NO, {"enable_thinking": False, "reasoning_effort": "high"}]
    ours = render(template(name), *(wishing(**no) | {"tools": TOOLS} for no in wishes))
    assert ours == [{"text": low + "<|channel|>analysis<|message|><|end|><|start|>assistant"}] * 4
