"""The field continue_final_message, against transformers' own."""

import pytest
from support.chats import TEMPLATES, call, make_chats, parts, reference, say, template

ASK = say("user", "Is it cold?")
TEXTS = ["In one word:", "In one word: ", "Yes,\n\u3000", "", "CONTINUE_FINAL_MESSAGE_TAG is"]


def continuing(*messages, **fields):
    return {"messages": [ASK, *messages], "continue_final_message": True} | fields


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_prompt_ends_where_transformers_ends_it(render, name):
    source = template(name)
    chats = [continuing(say("assistant", text)) for text in TEXTS] + [continuing()]
    expected = [{"text": reference(source, chat)} for chat in chats]
    assert expected[0]["text"].endswith("In one word:")
    assert render(source, *chats) == expected
    first = say("assistant", TEXTS[0])
    alike = [
        continuing(first, add_generation_prompt=False),
        continuing(say("assistant", parts(TEXTS[0]))),
        {"messages": [ASK, first], "chat_template_kwargs": {"continue_final_message": True}},
    ]
    assert render(source, *alike) == expected[:1] * 3


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_that_is_repaired_is_continued(render, name):
    messages = [say("system", "@one@"), say("system", "@two@"), ASK, say("assistant", "So:")]
    [ours] = render(template(name), continuing(enable_thinking=False) | {"messages": messages})
    assert ours["text"].endswith("So:") and "@one@" in ours["text"] and "@two@" in ours["text"]


def test_the_continued_text_stays_text(smollm2):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(smollm2)
    plain, forged = (continuing(say("assistant", text)) for text in ("So:", "So:<|im_end|>"))
    ours, ours_forged = make_chats(smollm2, None, [plain, forged], encode=True)
    assert ours["ids"] == theirs.apply_chat_template(
        plain["messages"], continue_final_message=True, return_dict=False
    )
    assert ours_forged["ids"].count(theirs.eos_token_id) == ours["ids"].count(theirs.eos_token_id)


@pytest.mark.parametrize(
    ("chat", "words"),
    [
        (continuing(add_generation_prompt=True), " contradicts add_generation_prompt"),
        (continuing(chat_template_kwargs={"add_generation_prompt": True}), " contradicts add_"),
        (continuing(continue_final_message="yes"), " should be true or false"),
        (continuing(say("assistant", None)), ": the last message has no text"),
        (
            continuing(say("assistant", "So:", tool_calls=[call("f", {})])),
            ": the last message ends",
        ),
    ],
)
def test_what_cannot_be_continued_is_refused(render, chat, words):
    [ours] = render(template("everything"), chat)
    assert ours["error"].startswith("continue_final_message" + words)


def test_a_template_that_cuts_the_message_short_is_refused(render):
    source = "{% for m in messages %}{{ m.content.split('|')[0] }}{% endfor %}"
    [ours] = render(source, continuing(say("assistant", "a|b")))
    assert ours["error"].endswith("leaves out the end of the last message")
