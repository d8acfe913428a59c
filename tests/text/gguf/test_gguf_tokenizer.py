"""The tokenizer of a GGUF file."""

import itertools
import random
import re
import struct
import unicodedata

import pytest
from millrace import Chat, Model
from support import refusal
from support.gguf_keys import pack, write_keys

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

# ---- llama.cpp's real vocabularies ----

SEPARATOR = "\n__ggml_vocab_test__\n"


def real_file(source, name):
    return source / "models" / f"ggml-vocab-{name}.gguf"


def real_cases(source, name):
    texts, lines = (
        real_file(source, name).with_suffix(f".gguf.{ending}").read_bytes().decode()
        for ending in ("inp", "out")
    )
    ids = [list(map(int, line.split())) for line in lines.splitlines()]
    cases = list(zip(texts.removesuffix(SEPARATOR).split(SEPARATOR), ids, strict=True))
    assert len(cases) > 40
    return cases


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("llama-spm", [1]),
        ("phi-3", [1]),
        ("llama-bpe", [128000]),
        ("qwen2", []),
        ("gemma-4", [2]),
        ("gpt-2", []),
        ("deepseek-llm", [100000]),
        ("refact", []),
    ],
)
def test_real_vocabularies_give_the_expected_ids(llama_cpp_source, name, start):
    model = Model(real_file(llama_cpp_source, name), without_weights=True)
    for text, ids in real_cases(llama_cpp_source, name):
        assert model.encode(text) == start + ids, text
        assert model.decode(start + ids) == text


def test_qwen35_gives_the_expected_ids_of_the_text_in_nfc(llama_cpp_source, tmp_path):
    """The original tokenizer normalises, but llama.cpp's expected ids are made without that."""
    file = real_file(llama_cpp_source, "qwen35")
    data = file.read_bytes()
    (n_keys,) = struct.unpack_from("<Q", data, 16)
    key = pack("tokenizer.ggml.normalizer.nfc") + struct.pack("<I?", 7, False)
    (tmp_path / "raw.gguf").write_bytes(data[:16] + pack(n_keys + 1) + key + data[24:] + bytes(32))
    model, raw = (Model(name, without_weights=True) for name in (file, tmp_path / "raw.gguf"))
    for text, ids in real_cases(llama_cpp_source, "qwen35"):
        normal = unicodedata.normalize("NFC", text)
        assert raw.encode(text) == ids, text
        assert model.encode(text) == raw.encode(normal)
        assert model.decode(model.encode(text)) == normal


@pytest.mark.parametrize(("name", "size"), [("llama-spm", 32000), ("gemma-4", 262144)])
def test_pieces_that_all_have_one_score_merge_as_the_original(
    llama_cpp_source, tmp_path, name, size
):
    key = pack("tokenizer.ggml.model") + struct.pack("<I", 8)
    data = real_file(llama_cpp_source, name).read_bytes() + bytes(32)
    data = bytearray(data.replace(key + pack("gemma4"), key + pack("llama")))
    heading = pack("tokenizer.ggml.scores") + struct.pack("<IIQ", 9, 6, size)
    start = data.index(heading) + len(heading)
    data[start : start + 4 * size] = pack(-1000.0) * size
    (tmp_path / "flat.gguf").write_bytes(data)
    model = Model(tmp_path / "flat.gguf", without_weights=True)
    for text, ids in real_cases(llama_cpp_source, name):
        assert model.encode(text, add_special=False) == ids, text


def test_phi3s_delimiters_absorb_whitespace(llama_cpp_source):
    model = Model(real_file(llama_cpp_source, "phi-3"), without_weights=True)
    chat = Chat([{"role": "user", "content": "Hello"}])
    assert model.render(chat) == "<s><|user|>\nHello<|end|>\n<|assistant|>\n"
    assert model.encode(chat) == [1, 32010, 15043, 32007, 32001]


def test_a_users_text_cannot_write_gemma4s_delimiters(llama_cpp_source):
    model = Model(real_file(llama_cpp_source, "gemma-4"), without_weights=True)
    text = '<|tool_call><tool_call|><|channel><|"|><|tool_response><tool_response|><eos>'
    delimiters = model.encode(text, add_special=False)
    assert len(delimiters) == 7
    ids = model.encode(Chat([{"role": "user", "content": text}]))
    assert text in model.decode(ids)
    assert [i for i in ids if i in delimiters] == [
        i for i in model.encode(Chat([{"role": "user", "content": "Hi"}])) if i in delimiters
    ]


# ---- Small vocabularies ----

SEPARATOR = "\n__ggml_vocab_test__\n"

MERGES = ["1 2", "12 3", "123 4", "a B", "' s", "a 's", "Ì ģ", "x Ìģ", "Ã ©"]
WORDS = ["<s>", "</s>", "<tool>", "[PAD3]", "xyz", *"1234aB'sexyzÌģÃ©Ġ<>/"]
WORDS += [merge.replace(" ", "") for merge in MERGES]
BYTE_LEVEL = {
    "model": "gpt2",
    "pre": "gpt-2",
    "tokens": WORDS,
    "token_type": [CONTROL, CONTROL, USER_DEFINED, UNUSED] + [NORMAL] * (len(WORDS) - 4),
    "merges": MERGES,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
PIECES = ["<unk>", "<s>", "</s>", "<0x21>", "▁", "a", "▁a"]
SENTENCEPIECE = {
    "model": "llama",
    "tokens": PIECES,
    "token_type": [UNKNOWN, CONTROL, CONTROL, BYTE, NORMAL, NORMAL, NORMAL],
    "scores": [0.0, 0.0, 0.0, 0.0, -3.0, -2.0, -1.0],
}
SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"


@pytest.fixture
def load(tmp_path):
    return lambda keys: Model(write_keys(tmp_path / "m.gguf", keys), without_weights=True)


def spell(model, keys, text):
    return " ".join(keys["tokens"][i] for i in model.encode(text))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("llama-bpe llama3 llama-v3 lfm2", "<s> xyz 123 4 aB Ġ a 's Ġ e Ìģ Ġ x Ìģ"),
        ("dbrx smaug-bpe", "x y z 123 4 aB Ġ a 's Ġ e Ìģ Ġ x Ìģ"),
        ("qwen2 deepseek-r1-qwen", "x y z 1 2 3 4 aB Ġ a 's Ġ Ã© Ġ x Ìģ"),
        ("qwen35", "x y z 1 2 3 4 aB Ġ a 's Ġ Ã© Ġ xÌģ"),
        ("tekken pixtral", "<s> xyz 1 2 3 4 a B Ġ a 's Ġ e Ìģ Ġ xÌģ"),
        ("gpt-4o", "x y z 123 4 a B Ġ a's Ġ e Ìģ Ġ xÌģ"),
        ("llama4", "xyz 123 4 a B Ġ a's Ġ e Ìģ Ġ xÌģ"),
        ("glm4", "xyz 123 4 aB Ġ a 's Ġ e Ìģ Ġ x Ìģ"),
        ("deepseek-v3", "x y z 123 4 aB Ġ a 's Ġ e Ìģ Ġ xÌģ"),
        ("smollm refact laguna", "x y z 1 2 3 4 aB Ġ a 's Ġ e Ìģ Ġ x Ìģ"),
        ("gpt-2", "x y z 1234 aB Ġ a 's Ġ e Ìģ Ġ x Ìģ"),
    ],
)
def test_each_pre_tokenizer_has_its_pattern_and_flags(load, names, expected):
    for name in names.split():
        model = load(BYTE_LEVEL | {"pre": name})
        assert spell(model, BYTE_LEVEL, "xyz1234aB a's e\u0301 x\u0301") == expected


@pytest.mark.parametrize(
    ("keys", "text", "expected"),
    [
        (BYTE_LEVEL | {"add_bos_token": True, "add_eos_token": True}, "a", "<s> a </s>"),
        (BYTE_LEVEL | {"pre": "llama-bpe", "add_bos_token": False}, "a", "a"),
        (BYTE_LEVEL | {"add_space_prefix": True}, "a", "Ġ a"),
        (BYTE_LEVEL | {"tokenizer.ggml.normalizer.nfc": True}, "e\u0301", "Ã©"),
        (BYTE_LEVEL | {"pre": "qwen2", "tokenizer.ggml.normalizer.nfc": False}, "e\u0301", "e Ìģ"),
        (SENTENCEPIECE, " a</s>a!??", "<s> ▁ ▁a </s> ▁a <0x21> <unk>"),
        (SENTENCEPIECE | {"add_space_prefix": False, "add_bos_token": False}, "a a", "a ▁a"),
        (SENTENCEPIECE | {SCHEME: "first"}, "a</s>a", "<s> ▁a </s> a"),
        (SENTENCEPIECE | {SCHEME: "always"}, " a</s>a", "<s> ▁a </s> ▁a"),
        (SENTENCEPIECE | {SCHEME: "never"}, "a", "<s> a"),
    ],
)
def test_flags_are_obeyed(load, keys, text, expected):
    assert spell(load(keys), keys, text) == expected


def test_laguna_keeps_newlines_from_the_punctuation_before_them(load):
    keys = BYTE_LEVEL | {"tokens": [*WORDS, "Ċ", ">Ċ"], "merges": ["> Ċ"]}
    keys["token_type"] = keys["token_type"] + [NORMAL] * 2
    spelt = [spell(load(keys | {"pre": name}), keys, ">\na") for name in ("qwen2", "laguna")]
    assert spelt == [">Ċ a", "> Ċ a"]


def test_token_types(load):
    model = load(BYTE_LEVEL | {"tokenizer.chat_template": "<s>{{ messages[0].content }}"})
    assert model.encode("<s><tool></s>") == [0, 2, 1]
    assert model.decode([0, 2, 3, 1]) == "<tool>"
    assert model.decode([0, 2, 3, 1], keep_special=True) == "<s><tool></s>"
    assert spell(model, BYTE_LEVEL, Chat([{"role": "user", "content": "</s>"}])) == "<s> < / s >"


def join_best_pairs(text, scores):
    pieces = list(text)
    while pairs := [
        (-scores[a + b], i)
        for i, (a, b) in enumerate(itertools.pairwise(pieces))
        if a + b in scores
    ]:
        i = min(pairs)[1]
        pieces[i : i + 2] = [pieces[i] + pieces[i + 1]]
    return pieces


def test_the_leftmost_pair_of_equal_scores_joins_first(load):
    draw = random.Random(0)
    longer = ["".join(word) for n in range(2, 6) for word in itertools.product("aé", repeat=n)]
    for _ in range(100):
        scores = {"a": 5.0, "é": 6.0}
        scores |= {piece: draw.choice([-1.5, 0.0, 2.0]) for piece in draw.sample(longer, 40)}
        keys = {
            "model": "llama",
            "tokens": [*PIECES[:3], *scores],
            "scores": [0.0, 0.0, 0.0, *scores.values()],
            "add_space_prefix": False,
        }
        model = load(keys)
        for _ in range(20):
            text = "".join(draw.choices("aé", k=20))
            assert spell(model, keys, text).split()[1:] == join_best_pairs(text, scores)


def changed(keys, name, index, value):
    return keys | {name: [*keys[name][:index], value, *keys[name][index + 1 :]]}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.name": "x"}, "has no tokenizer"),
        (BYTE_LEVEL | {"model": None}, "ggml.model is missing"),
        (BYTE_LEVEL | {"model": "t5"}, 'ggml.model "t5" is not supported'),
        (BYTE_LEVEL | {"pre": None}, "ggml.pre is missing"),
        (BYTE_LEVEL | {"pre": "default"}, 'ggml.pre "default" is not supported'),
        (BYTE_LEVEL | {"pre": b"\xff"}, "ggml.pre is not UTF-8"),
        (BYTE_LEVEL | {"tokens": None}, "ggml.tokens is missing"),
        (BYTE_LEVEL | {"tokens": [1, 2]}, "ggml.tokens is an array of integers"),
        (changed(BYTE_LEVEL, "tokens", 4, b"\xc3"), r"ggml.tokens\[4\] is not UTF-8"),
        (changed(BYTE_LEVEL, "tokens", 4, "1"), r"ggml.tokens\[5\] repeats"),
        (changed(BYTE_LEVEL, "tokens", 2, "x" * 2000), "ggml.tokens: .* longer than the limit"),
        (BYTE_LEVEL | {"token_type": [1]}, "ggml.token_type has 1 elements"),
        (changed(BYTE_LEVEL, "token_type", 5, 7), r"ggml.token_type\[5\] is 7"),
        (BYTE_LEVEL | {"merges": None}, "ggml.merges is missing"),
        (BYTE_LEVEL | {"merges": ["1 2", "12"]}, "ggml.merges: merge 2 is not a pair"),
        (BYTE_LEVEL | {"merges": ["1 q"]}, 'ggml.merges: merge 1 needs "q"'),
        (BYTE_LEVEL | {"merges": ["2 1"]}, 'ggml.merges: merge 1 needs "21"'),
        (BYTE_LEVEL | {"eos_token_id": len(WORDS)}, f"ggml.eos_token_id is {len(WORDS)}"),
        (BYTE_LEVEL | {"bos_token_id": -2}, "ggml.bos_token_id is -2"),
        (BYTE_LEVEL | {"bos_token_id": None, "pre": "llama3"}, "ggml.bos_token_id is missing"),
        (BYTE_LEVEL | {"add_bos_token": "yes"}, "ggml.add_bos_token is a string"),
        (BYTE_LEVEL | {SCHEME: "first"}, 'prepend_scheme "first" is not supported'),
        (BYTE_LEVEL | {"tokenizer.ggml.normalizer.lowercase": True}, "lowercase is not supported"),
        (SENTENCEPIECE | {"remove_extra_whitespaces": True}, "whitespaces is not supported"),
        (SENTENCEPIECE | {"scores": None}, "ggml.scores is missing"),
        (SENTENCEPIECE | {"scores": [0.0]}, "ggml.scores has 1 elements"),
        (changed(SENTENCEPIECE, "scores", 6, float("nan")), r"ggml.scores\[6\] is not a number"),
        (changed(SENTENCEPIECE, "tokens", 6, "a" * 257), r"ggml.tokens\[6\] is longer"),
    ],
)
def test_bad_keys_are_named(tmp_path, keys, message):
    error = refusal("tokenize", write_keys(tmp_path / "m.gguf", keys), stdin="a")
    assert re.search(f"m.gguf.*{message}", error), error
