"""Ids and text against the `tokenizers` library, and the `tokenize` command."""

import json
import random
import re
import shutil
import unicodedata
from pathlib import Path

import pytest
from support import SMOLLM2, millrace, refusal
from support.tokenizer_styles import (
    AWKWARD,
    LLAMA3_WORDS,
    QWEN_WORDS,
    STYLES,
    ask,
    random_texts,
    save,
    step,
    style,
)
from tokenizers import Tokenizer

TEXTS = AWKWARD + random_texts(seed=1, count=200)


def check_encoding(path, texts):
    reference = Tokenizer.from_file(str(path))
    answers = ask(path, texts)
    for text, ours in zip(texts, answers, strict=True):
        theirs = [reference.encode(text, add_special_tokens=add).ids for add in (True, False)]
        same = ours == theirs  # pytest would take minutes to compare long lists
        assert same, f"{text[:200]!a}: {ours[0][:100]} should be {theirs[0][:100]}"
    return [ids for ids, _ in answers]


def check_decoding(path, id_lists):
    reference = Tokenizer.from_file(str(path))
    for ids, streams in zip(id_lists, ask(path, id_lists), strict=True):
        for pieces, skip in zip(streams, (False, True), strict=True):
            assert None not in pieces, ids
            assert "".join(pieces) == reference.decode(ids, skip_special_tokens=skip), ids


def random_id_lists(path):
    """Byte-fallback tokens are left to their own test, as we differ on broken runs of them."""
    vocab = Tokenizer.from_file(str(path)).get_vocab()
    ids = sorted(i for token, i in vocab.items() if not re.fullmatch("<0x[89A-F].>", token))
    rng = random.Random(2)
    return [rng.choices(pool, k=rng.randint(1, 12)) for pool in (ids, ids[:300]) * 100]


def check_both_ways(path, texts=TEXTS):
    check_decoding(path, check_encoding(path, texts) + random_id_lists(path))


@pytest.mark.parametrize("name", [SMOLLM2, "openai-community/gpt2", "FacebookAI/roberta-base"])
def test_published(tmp_path, name):
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(name, "tokenizer.json")
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error}")
    check_both_ways(Path(shutil.copy(path, tmp_path)), [*TEXTS, Path(__file__).read_text()])


@pytest.mark.parametrize("name", STYLES)
def test_styles(tmp_path, name):
    check_both_ways(save(tmp_path, style(name)), [*TEXTS, "".join(TEXTS)])


@pytest.mark.parametrize("name", ["llama2", "qwen", "o200k"])
def test_long_runs(tmp_path, name):
    runs = [letter * 131072 for letter in "a\n "] + ["e" + "\u0301\u0323" * 20000]
    check_encoding(save(tmp_path, style(name)), runs)


def split(pattern, behavior="Isolated", invert=False, form="Regex"):
    return step("Split", pattern={form: pattern}, behavior=behavior, invert=invert)


SEVERAL_SPLITS = {
    "deepseek": [
        split(r"\p{N}{1,3}"),
        split("[一-龥぀-ゟ゠-ヿ]+"),
        split(r"\s+$"),
        split(
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
        ),
        step("Digits", individual_digits=True),
    ],
    "laguna": [split(r"(?:\r?\n)+(?!\r?\n)", "MergedWithNext"), split(QWEN_WORDS)],
    "granite": [split(LLAMA3_WORDS, "Removed", invert=True)],
}


@pytest.mark.parametrize("name", SEVERAL_SPLITS)
def test_byte_level_pipelines_of_other_splits(tmp_path, name):
    spec = style("llama3") | {"normalizer": step("Sequence", normalizers=[])}
    spec["pre_tokenizer"]["pretokenizers"][:1] = SEVERAL_SPLITS[name]
    check_encoding(save(tmp_path, spec), TEXTS)


def metaspace(scheme, splits=True):
    return step("Metaspace", replacement="▁", prepend_scheme=scheme, split=splits)


def replace(pattern, content, form="Regex"):
    return step("Replace", pattern={form: pattern}, content=content)


def transparent():
    """Every pair of bytes merges, so a cut in the wrong place changes the ids."""
    spec = style("qwen") | {"normalizer": None}
    vocab = spec["model"]["vocab"]
    letters = [token for token in vocab if len(token) == 1]
    used = [a for a in letters if a.isascii() or a in "ĠĊÂÃâãģĤĢĸ©"]
    spec["model"]["merges"] = [[a, b] for a in letters for b in used]
    random.Random(3).shuffle(spec["model"]["merges"])
    for a, b in spec["model"]["merges"]:
        vocab.setdefault(a + b, len(vocab))
    return spec


@pytest.fixture(scope="module")
def pairs():
    return transparent()


BEHAVIORS = ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
PATTERNS = [
    *(r"\p{Han}+", r"\w+", r"\W\d|\h+", r"[^\S\n]+", r"^.|.$", r"\s*", r"(?=e)", r"(?m:<.{,3})"),
    *(r"\p{N}{1,3}+|\p{L}++", r" ?[^(\s|[.,!?…。])]+", r"[\u3040-\u30ff]+|\v", r"(a|\s)+"),
]
PRE_TOKENIZERS = [
    *(split(r"[\s.e]", behavior, invert) for behavior in BEHAVIORS for invert in (False, True)),
    *map(split, PATTERNS),
    split(".", form="String"),
    *(metaspace(scheme, s) for scheme in ("always", "first", "never") for s in (False, True)),
    step("Metaspace", replacement="▁", add_prefix_space=True),
    step("Sequence", pretokenizers=[step("WhitespaceSplit"), metaspace("first")]),
    *(step("Digits", individual_digits=singly) for singly in (False, True)),
    step("Punctuation", behavior="Contiguous"),
    *map(step, ["Punctuation", "Whitespace", "BertPreTokenizer"]),
    step("CharDelimiterSplit", delimiter="e"),
    step("ByteLevel", add_prefix_space=True, trim_offsets=True),
]
NORMALIZERS = [
    *map(step, ["NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents"]),
    *(step("Strip", strip_left=left, strip_right=not left) for left in (False, True)),
    *(replace(" {2,}", " "), replace(r"\s", ""), replace(".", "$1", "String")),
    step("Sequence", normalizers=[step("NFKD"), step("Prepend", prepend="e"), step("NFC")]),
]
DECODERS = [
    None,
    *map(metaspace, ["always", "never"]),
    step("Sequence", decoders=[replace("▁+", "_"), step("Fuse")]),
    step(
        "Sequence",
        decoders=[replace("▁", " "), step("Fuse"), step("Strip", content=" ", start=3, stop=0)],
    ),
]


def describe(settings):
    return json.dumps(settings, separators=",:").replace('"', "")


def then_bytes(first):
    last = step("ByteLevel", add_prefix_space=False, trim_offsets=False, use_regex=False)
    return step("Sequence", pretokenizers=[first, last])


@pytest.mark.parametrize("settings", PRE_TOKENIZERS, ids=describe)
def test_pre_tokenizers(tmp_path, pairs, settings):
    check_encoding(save(tmp_path, pairs | {"pre_tokenizer": then_bytes(settings)}), TEXTS)


@pytest.mark.parametrize("settings", NORMALIZERS, ids=describe)
def test_normalizers(tmp_path, settings):
    check_both_ways(save(tmp_path, style("mistral") | {"normalizer": settings}))


@pytest.mark.parametrize("form", ["NFC", "NFKD"])
def test_normal_forms_of_all_old_characters(tmp_path, form):
    """The library's tables are older than ours, so this keeps to Unicode 3.2."""
    old = [c for c in map(chr, range(0x10000)) if unicodedata.ucd_3_2_0.category(c)[0] != "C"]
    old = [c for c in old if unicodedata.category(c) != "Lo" or c < "\u3400" or c >= "\uf900"]
    texts = ["".join(old), unicodedata.normalize("NFD", "".join(old))]
    check_encoding(save(tmp_path, style("qwen") | {"normalizer": step(form)}), texts)


@pytest.mark.parametrize("settings", DECODERS, ids=describe)
def test_decoders(tmp_path, settings):
    check_both_ways(save(tmp_path, style("llama2") | {"decoder": settings}))


@pytest.mark.parametrize("unknown, fuse", [("<unk>", True), ("<unk>", False), (None, False)])
def test_characters_without_a_token(tmp_path, unknown, fuse):
    spec = style("llama2")
    spec["model"] |= {"byte_fallback": False, "unk_token": unknown, "fuse_unk": fuse}
    check_encoding(save(tmp_path, spec), TEXTS)


def test_a_pattern_that_backtracks_deeply(tmp_path):
    spec = style("qwen") | {"pre_tokenizer": then_bytes(split("(a|b)+"))}
    check_encoding(save(tmp_path, spec), ["ab" * 20000 + " the"])


@pytest.mark.parametrize("name", ["llama2", "llama3"])
def test_broken_characters_spare_whole_ones(tmp_path, name):
    spec = style(name)
    vocab = spec["model"]["vocab"]
    spelling = ["<0xF0>", "<0x9F>", "<0x99>", "<0x82>", "<0x80>"] if name == "llama2" else "ðŁĻĤĢ"
    *emoji, stray = (vocab[token] for token in spelling)
    cut = "\ufffd" * (3 if name == "llama2" else 1)  # as the library counts them
    answers = ask(save(tmp_path, spec), [[*emoji, stray, *emoji], emoji + emoji[:3]])
    assert answers[0][0] == ["", "", "", "🙂", "\ufffd", "", "", "", "🙂", ""]
    assert answers[1][0] == ["", "", "", "🙂", "", "", "", cut]


def test_spellings_of_the_file(tmp_path):
    spec = style("llama2")
    expected = check_encoding(save(tmp_path, spec), TEXTS)
    spec["model"]["merges"] = ["#version: 0.2", *map(" ".join, spec["model"]["merges"])]
    path = save(tmp_path, spec, ensure_ascii=False, indent="\t", sort_keys=True)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert [ids for ids, _ in ask(path, TEXTS)] == expected


def test_truncation_and_padding_leave_a_prompt_whole(tmp_path):
    tokenizer = Tokenizer.from_str(json.dumps(style("llama3")))
    expected = [tokenizer.encode(text).ids for text in TEXTS]
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=4)
    assert [
        ids for ids, _ in ask(save(tmp_path, json.loads(tokenizer.to_str())), TEXTS)
    ] == expected


# ---- The command ----


@pytest.fixture
def model(tmp_path):
    return save(tmp_path, style("llama3")).parent


@pytest.mark.parametrize("text", ["", "\ufeffa\0b <s>🙂\r\n"])
def test_command(model, text):
    reference = Tokenizer.from_file(str(model / "tokenizer.json"))
    ids = millrace("tokenize", model, stdin=text)
    assert json.loads(ids) == reference.encode(text).ids
    plain = millrace("tokenize", model, "--no-special", stdin=text)
    assert json.loads(plain) == reference.encode(text, add_special_tokens=False).ids
    assert millrace("tokenize", model, "--decode", stdin=ids) == "<s>" + text
    dropped = millrace("tokenize", model, "--decode", "--no-special", stdin=ids)
    assert dropped == text.replace("<s>", "")


def test_chat_with_another_template(model):
    template = model / "other.jinja"
    template.write_text("\ufeff{{ messages[0].content }}|{{ add_generation_prompt }}")
    chat = "\ufeff" + json.dumps({"messages": [{"role": "user", "content": "é"}]})
    assert millrace("tokenize", model, "--chat", "--template", template, stdin=chat) == "é|True"
    for empty in "", "\ufeff\r\n":
        template.write_text(empty)
        message = refusal("tokenize", model, "--chat", "--template", template, stdin=chat)
        assert "template is empty" in message


@pytest.mark.parametrize(
    "flags, stdin, status, words",
    [
        ([], b"ab\xffc", 1, "byte 0xFF at offset 2"),
        (["--decode"], "[1, 2", 1, "not valid JSON"),
        (["--decode"], "7", 1, "array of ids"),
        (["--decode"], "[1, 2.5]", 1, "position 1"),
        (["--decode"], "[4294967297]", 1, "position 0"),
        (["--decode"], "[-1]", 1, "not a token id"),
        (["--decode"], "[99999999]", 1, "99999999"),
        (["--chat"], "{}".encode("utf-16-le"), 1, "zero byte"),
        (["--chat", "--template", "absent.jinja"], "", 1, "absent.jinja"),
        (["--chat", "--decode"], "", 2, "either"),
        (["--template", "t.jinja"], "", 2, "--chat"),
    ],
)
def test_bad_input(model, flags, stdin, status, words):
    assert words in refusal("tokenize", model, *flags, stdin=stdin, status=status)


@pytest.mark.parametrize(
    "key, settings, words",
    [
        ("model", {"type": "Unigram", "vocab": [["a", 0.0]]}, "Unigram"),
        ("model", {"dropout": 0.1}, "dropout"),
        ("model", {"vocab": {"a": -1}}, 'entry 1 of "vocab"'),
        ("model", {"vocab": {"a": 0, "b": 2**40}}, 'entry 2 of "vocab"'),
        ("model", {"merges": [["a", "absent"]]}, 'merge 1 needs "absent"'),
        ("model", {"merges": ["ab"]}, "merge 1 is not a pair"),
        ("model", {"vocab": {}, "merges": [], "unk_token": "?"}, "unk_token"),
        ("normalizer", step("Precompiled"), "normalizer: Precompiled"),
        ("pre_tokenizer", step("UnicodeScripts"), "pre_tokenizer: UnicodeScripts"),
        ("pre_tokenizer", split("a", "Sideways"), "Sideways"),
        ("pre_tokenizer", split("(a"), "parenthesis"),
        ("pre_tokenizer", split(r"[\p{L}&&[^a]]"), "&&"),
        ("post_processor", step("Other"), "post_processor: Other"),
        ("decoder", step("WordPiece"), "decoder: WordPiece"),
    ],
)
def test_refused_by_name(tmp_path, key, settings, words):
    spec = style("llama3")
    spec[key] = spec[key] | settings if key == "model" else settings
    save(tmp_path, spec)
    assert words in refusal("tokenize", tmp_path, stdin="text")


def test_damaged_file(model):
    path = model / "tokenizer.json"
    whole = path.read_bytes()
    for length in range(0, len(whole), len(whole) // 20):
        path.write_bytes(whole[:length])
        assert "tokenizer.json is not valid JSON" in refusal("tokenize", model)
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    assert "Git LFS" in refusal("tokenize", model)
