"""Marked text, which came from a request, yields no control token by any road."""

import json
import random

import pytest
from support.tokenizer_styles import FRAGMENTS, STYLES, ask, save, step, style
from tokenizers import Tokenizer


def marked(*parts, **options):
    """The parts are the template's and the request's by turns."""
    marks, at = [], 0
    for index, part in enumerate(parts):
        end = at + len(part.encode())
        if index % 2 and part:
            marks.append([at, end])
        at = end
    return {"text": "".join(parts), "marks": marks, **options}


def added(content, special=True, **flags):
    usual = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": 0, "content": content, "special": special, **usual, **flags}


def with_tokens(name, *tokens, **stages):
    spec = style(name) | stages
    spec["added_tokens"] += tokens
    return spec


class Subject:
    def __init__(self, folder, spec):
        self.path = save(folder, spec)
        self.reference = Tokenizer.from_str(json.dumps(spec))
        tokens = self.reference.get_added_tokens_decoder()
        self.special = {i for i, token in tokens.items() if token.special}

    def encode(self, *parts, **options):
        return ask(self.path, [marked(*parts, **options)])[0][1]

    def unmarked(self, *parts):
        return self.reference.encode("".join(parts), add_special_tokens=False).ids

    def controls(self, ids):
        return [self.reference.id_to_token(i) for i in ids if i in self.special]

    def decode(self, ids):
        return "".join(ask(self.path, [ids])[0][0])


@pytest.mark.parametrize("name", STYLES)
def test_random_chats(tmp_path, name):
    """Harmless text keeps the library's ids, and no text changes the template's tokens."""
    subject = Subject(tmp_path, style(name))
    rng = random.Random(4)
    harmless = [f for f in FRAGMENTS if "<" not in f]
    hostile = [*FRAGMENTS, *["<s>", "</s>", "<|end|>", "<both>", "<", "s>", "</"] * 8]

    def chats(pool):
        texts = ["".join(rng.choices(pool, k=rng.randint(1, 8))) for _ in range(200)]
        pairs = zip(texts[::2], texts[1::2], strict=True)
        return [("<s> the", a, "<|end|><", b, "s> <both>") for a, b in pairs]

    calm, wild = chats(harmless), chats(hostile)
    answers = [ids for _, ids in ask(subject.path, [marked(*chat) for chat in calm + wild])]
    assert answers[: len(calm)] == [subject.unmarked(*chat) for chat in calm]
    for ids in answers:
        found = [token for token in subject.controls(ids) if token != "<unk>"]
        assert found == ["<s>", "<|end|>", "<both>"]


@pytest.mark.parametrize(
    "parts, controls",
    [
        (("", "<s>"), []),
        (("<", "s", ">"), []),
        (("<s", ">", "<s>"), ["<s>"]),
        (("<s>", "<s>", "<s>"), ["<s>", "<s>"]),
        (("<s>", "!"), ["<s>"]),  # not the longer "<s>!"
        (("", "!", "<s>"), ["<s>"]),  # nor "!<s", which begins earlier
        (("", "@", "@@"), ["@@"]),
    ],
)
def test_a_token_passed_over_hides_no_other(tmp_path, parts, controls):
    subject = Subject(tmp_path, with_tokens("qwen", *map(added, ["<s>!", "!<s", "@@"])))
    ids = subject.encode(*parts)
    assert subject.controls(ids) == controls
    assert subject.decode(ids) == "".join(parts)


def test_stripped_space_does_not_touch(tmp_path):
    subject = Subject(tmp_path, style("qwen"))
    parts = ("", "a \n", "<both>", "\t b")
    assert subject.encode(*parts) == subject.unmarked("a<both>b")


def test_other_added_tokens_are_control_tokens_only_if_listed(tmp_path):
    subject = Subject(tmp_path, style("qwen"))
    for text in "<a>", "Mixed Case":
        token = subject.reference.token_to_id(text)
        assert subject.encode(text, text) == [token, token]
        ids = subject.encode(text, text, control=[token])
        assert ids[0] == token not in ids[1:]
        assert subject.decode(ids) == text * 2


def sequence(*steps):
    return step("Sequence", normalizers=steps)


@pytest.mark.parametrize(
    "normalizer, disguise",
    [
        (None, "<|turn|>"),
        (step("NFKC"), "＜｜ｔｕｒｎ｜＞"),
        (step("NFC"), "\u0338<|turn|>"),  # the mark would compose with the template's ">"
        (step("Lowercase"), "İİ<|TURN|>"),
        (sequence(step("NFD"), step("StripAccents")), "<|türñ|>"),
        (step("Replace", pattern={"Regex": "#+"}, content="<|turn|>"), "###"),
        (sequence(step("Strip", strip_left=True, strip_right=True), step("NFKD")), "ﷺ<|turn|>"),
    ],
)
def test_tokens_found_after_normalisation(tmp_path, normalizer, disguise):
    spec = with_tokens("qwen", added("<|turn|>", normalized=True), normalizer=normalizer)
    subject = Subject(tmp_path, spec)
    assert subject.controls(subject.unmarked(disguise)) == ["<|turn|>"]
    ids = subject.encode("  <|turn|>", disguise, "<|turn|><s> ", disguise, "<|turn|>")
    assert subject.controls(ids) == ["<|turn|>", "<|turn|>", "<s>", "<|turn|>"]
    harmless = ("  <|turn|>", "Ünï ﬁ İ ", "<|turn|> ", "the", "<|turn|>")
    assert subject.encode(*harmless) == subject.unmarked(*harmless)


def test_a_normalised_token_takes_the_space_before_it(tmp_path):
    """The oldest Llama 2 files search for "▁[END]"."""
    subject = Subject(tmp_path, with_tokens("llama2", added("[END]", normalized=True)))
    token = subject.reference.token_to_id("[END]")
    assert subject.encode("", "the ", "[END]") == subject.unmarked("the [END]")
    assert subject.encode("", "the [END] ", "[END]").count(token) == 1


@pytest.mark.parametrize(
    "name, content, text",
    [
        ("qwen", "the", "the"),  # by merges
        ("qwen", "Ġthe", "a the"),  # under another spelling
        ("llama3", "Hello", "Hello"),  # as a whole word
        ("gemma", "é", "aéa"),  # as a character
        ("gemma", "the", "the" * 5000),  # in a long word
    ],
    ids=range(5),
)
def test_control_tokens_that_are_in_the_vocabulary(tmp_path, name, content, text):
    plain = Tokenizer.from_str(json.dumps(style(name)))
    assert plain.token_to_id(content) in plain.encode(text).ids
    subject = Subject(tmp_path, with_tokens(name, added(content)))
    ids = subject.encode(content, text)
    assert subject.controls(ids) == [content]
    assert subject.decode(ids[1:]) == text


def test_a_character_that_has_only_a_control_token(tmp_path):
    subject = Subject(tmp_path, with_tokens("qwen", added("!")))
    assert "can write only as its control token" in subject.encode("", "Hello!")
    (tmp_path / "tokenizer_config.json").write_text('{"pad_token": "!"}')
    assert subject.encode("", "Hello!") == subject.unmarked("Hello!")


def test_an_unknown_character_ends_no_text_and_no_turn(tmp_path):
    spec = style("gemma")
    spec["model"]["byte_fallback"] = False
    subject = Subject(tmp_path, spec)
    unknown = subject.reference.token_to_id("<unk>")
    assert subject.controls(subject.encode("", "a𐍈<unk>")) == ["<unk>"]
    refused = f"can write only as its control token {unknown}"
    assert refused in subject.encode("", "a𐍈", control=[unknown])
    for role in "bos_token", "eos_token":
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({role: "<unk>"}))
        assert refused in subject.encode("", "a𐍈")
        assert subject.encode("a𐍈") == subject.unmarked("a𐍈")
