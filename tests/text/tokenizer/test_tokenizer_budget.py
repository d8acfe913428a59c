"""Long words, and texts of more tokens than the caller allows."""

import json
import random

import pytest
from support import BUILD, millrace
from support.tokenizer_styles import STYLES, ask, random_texts, save, step, style
from tokenizers import Tokenizer


def with_long_tokens(name, letters):
    """Runs of each letter become tokens, up to 128 of it."""
    spec = style(name)
    vocab, merges = spec["model"]["vocab"], spec["model"]["merges"]
    for half in (letter * 2**power for letter in letters for power in range(7)):
        vocab.setdefault(half, len(vocab))
        vocab.setdefault(half * 2, len(vocab))
        if [half, half] not in merges:
            merges.append([half, half])
    return spec


def check_exact_budget(path, texts):
    """A budget of just the text's tokens changes nothing, and one less refuses it."""
    unlimited = [ids for ids, _ in ask(path, texts)]
    for text, ids in zip(texts, unlimited, strict=True):
        budgets = [n for n in (len(ids), len(ids) - 1, len(ids) // 3) if n > 0]
        answers = [a for a, _ in ask(path, [{"text": text, "max_tokens": n} for n in budgets])]
        refusals = [f"the text has more than {n} tokens" for n in budgets[1:]]
        same = answers == [ids, *refusals][: len(budgets)]
        assert same, ascii(text[:50])


@pytest.mark.parametrize("name", STYLES)
def test_short_texts(tmp_path, name):
    check_exact_budget(save(tmp_path, style(name)), random_texts(seed=5, count=10))


def two_letters(merges):
    vocab = {"a": 0, "b": 1}
    for left, right in merges:
        vocab.setdefault(left + right, len(vocab))
    return {"model": {"type": "BPE", "vocab": vocab, "merges": merges}}


@pytest.mark.parametrize("seed", range(4))
def test_long_words_under_merges_in_any_order(tmp_path, seed):
    rng = random.Random(seed)
    tokens, merges = ["a", "b"], []
    while len(merges) < 40:
        pair = rng.choices(tokens, k=2)
        if "".join(pair) not in tokens and len("".join(pair)) < 24:
            tokens.append("".join(pair))
            merges.append(pair)
    if seed % 2:
        rng.shuffle(merges)
    path = save(tmp_path, two_letters(merges))
    texts = ["".join(rng.choices(tokens, k=4000)), "ab" * 9000, "a" * 20_001]
    reference = Tokenizer.from_file(str(path))
    same = [ids for ids, _ in ask(path, texts)] == [reference.encode(t).ids for t in texts]
    assert same
    check_exact_budget(path, texts)


def test_a_word_whose_last_letter_decides_its_first_token(tmp_path):
    """Its pairs merge from the right, so no window can settle."""
    letters = [chr(0x4E00 + i) for i in range(9001)]
    merges = [[letters[i - 1], letters[i]] for i in range(9000, 0, -1)]
    vocab = {token: i for i, token in enumerate(letters + ["".join(pair) for pair in merges])}
    path = save(tmp_path, {"model": {"type": "BPE", "vocab": vocab, "merges": merges}})
    texts = ["".join(letters), "".join(letters[:-1])]
    reference = Tokenizer.from_file(str(path))
    same = [ids for ids, _ in ask(path, texts)] == [reference.encode(t).ids for t in texts]
    assert same
    check_exact_budget(path, texts)


def normalised(normalizer):
    return lambda: with_long_tokens("qwen", "aĠ") | {"normalizer": normalizer}


def without_byte_fallback(unknown):
    spec = with_long_tokens("gemma", "a")
    spec["model"] |= {"byte_fallback": False, "unk_token": unknown}
    return spec


def with_added(content, **flags):
    spec = style("gemma")
    spec["added_tokens"].append({"content": content, "normalized": True, **flags})
    return spec


N = 300_000  # bytes, enough for the lower bound to be tried
FEW_TOKENS = {
    "long tokens": (normalised(None), " " * N),
    "long tokens of ▁": (lambda: with_long_tokens("llama2", "▁"), " " * N),
    "NFKC": (normalised(step("NFKC")), "𝐚" * (N // 4)),
    "Lowercase": (normalised(step("Lowercase")), "A" * N),
    "StripAccents": (normalised(step("StripAccents")), "a\u0301" * (N // 3)),
    "Strip": (normalised(step("Strip", strip_left=True, strip_right=True)), "\t" * N + "the end"),
    "Replace": (
        normalised(step("Replace", pattern={"Regex": "<.*>"}, content="")),
        f"a<{'x' * N}>",
    ),
    "removed": (lambda: style("gemma") | {"pre_tokenizer": step("WhitespaceSplit")}, "\t" * N),
    "fused": (lambda: without_byte_fallback("<unk>"), "𐍈" * (N // 4)),
    "dropped": (lambda: without_byte_fallback(None), "a𐍈" * (N // 5)),
    "lstrip": (lambda: style("qwen"), "\t" * N + "<left>"),
    "normalised lstrip": (lambda: with_added("<n>", lstrip=True), "\t" * N + "<n>"),
    "a long added token": (lambda: with_added("𐍈 " * 100), "𐍈 " * (N // 5)),
}


@pytest.mark.parametrize("case", FEW_TOKENS)
def test_a_long_text_of_few_tokens_fits(tmp_path, case):
    spec, text = FEW_TOKENS[case]
    check_exact_budget(save(tmp_path, spec()), [text])


def cost(folder, text, budget):
    settings = {"scenario": "tokenize", "model": str(folder), "text": text, "budget": budget}
    driver = BUILD / "tests" / "scenario_cost"
    return json.loads(millrace(stdin=json.dumps(settings, ensure_ascii=False), program=driver))


@pytest.mark.parametrize("name, long", [("qwen", "Ġ="), ("llama2", "▁=")])
@pytest.mark.parametrize("unit", ["a", " ", "日", "\u0301\u0323", "a "], ids=ascii)
def test_refusing_takes_less_memory_than_the_text(tmp_path, name, long, unit):
    """Text of any kind but spaces would fit if its tokens were as long as the longest."""
    save(tmp_path, with_long_tokens(name, long))
    size, budget = 8_000_000, 20_000 if unit == " " else 100_000
    refused = cost(tmp_path, unit * (size // len(unit.encode())), budget)
    assert refused["error"] == f"the text has more than {budget} tokens"
    assert refused["bytes"] < size


def test_merging_stops_inside_a_word(tmp_path):
    """Every pair of these letters is in a long token that no merge makes."""
    spec = two_letters([["a", "a"]])
    spec["model"]["vocab"]["ab" * 128] = 3
    save(tmp_path, spec)
    refused = cost(tmp_path, "ab" * 2_000_000, 20_000)
    assert refused["error"] == "the text has more than 20000 tokens"
    assert refused["bytes"] < 3_000_000


def test_a_long_word_needs_little_memory(tmp_path):
    save(tmp_path, two_letters([["a" * 2**power] * 2 for power in range(7)]))
    encoded = cost(tmp_path, "a" * 1_000_000, 0)
    assert encoded["error"] is None
    assert encoded["bytes"] < 8_000_000  # with decoding; merging it all at once would take 44 MB
