"""Small tokenizers, trained here with each family's pipeline, and the text that tries them."""

import functools
import json
import random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre
from tokenizers.trainers import BpeTrainer

from support import BUILD, millrace

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3_WORDS = (
    CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
)
QWEN_WORDS = LLAMA3_WORDS.replace("{1,3}", "")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
O200K_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+{CONTRACTIONS}?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*{CONTRACTIONS}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
)

FRAGMENTS = [
    *("the", " the", " quick", "Hello", " world", "HTTPServer", "camelCase", "snake_case", "aaaaa"),
    *("'s", "'S", "'ſ", "'ll", "'RE", "don't", "’", "1", "12345", "3.14", "١٢٣", "²", "½", "Ⅷ"),
    *(" ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", " \n ", "\x0b", "\x0c", "\x1c", "\x85"),
    *("\xa0", "\xad", "\u180e", "\u200b", "\u200d", "\u2028", "\u3000", "\ufeff", "\0", "\x7f"),
    *(".", ",", "!?", "--", "-", "/", "\\", '"', "$", "_", "[", "]", "^", "…", "。", "、", "«"),
    *("é", "e\u0301", "\u0301", "a\u0323\u0307", "\u0307\u0323", "Å", "ﬁ", "ﷺ", "İ", "ẞ", "ΟΣ"),
    *("가", "\u1100\u1161", "\u11a8", "가\u11a7", "क़", "हिन्दी", "ｶﾞ", "Ⓐ", "\u0344", "ǅ"),
    *("日本語", "ひらがな", "Привет", "مرحبا", "ไทย", "🙂", "👩‍👩‍👧", "🇳🇱", "\ufffd", "\U0010ffff"),
    *("▁", "▁▁", "Ġ", "Ċ", "<0x41>", "<s>", "</s>", "<unk>", "<", "<|", "|>", "<mask>", " <mask>"),
    *("<|endoftext|>", "<|im_start|>", "<|end|>", "<left>", "<both>", "word", "Mixed Case", "<a>"),
    "<a><b>",
]

AWKWARD = [
    "",
    *FRAGMENTS,
    "  leading and trailing  ",
    "<s> a</s>b <s><s>\n</s> ",
    "a <left> <both>  <both> <|end|> \n\n<|end|>\n\n\nb",
    "word words sword word_ (word) éword word\u0301 1word",
    "def f(x):\r\n\treturn x**2  # ok\r\n\r\n",
    "".join(map(chr, range(0x250))),
]


def random_texts(seed, count, longest=24):
    rng = random.Random(seed)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randint(1, longest))) for _ in range(count)]


def trained(tokenizer, **options):
    """The training text lacks every seventh fragment, so that some characters stay unknown."""
    rng = random.Random(0)
    known = [fragment for i, fragment in enumerate(FRAGMENTS) if i % 7 != 6]
    corpus = ["".join(rng.choices(known, k=12)) for _ in range(400)]
    specials = ["<unk>", "<s>", "</s>"]
    trainer = BpeTrainer(vocab_size=900, special_tokens=specials, show_progress=False, **options)
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer


def finished(tokenizer, template):
    tokenizer.add_special_tokens(
        [
            AddedToken("<|end|>", rstrip=True),  # as in Phi-3
            AddedToken("<left>", lstrip=True),
            AddedToken("<both>", lstrip=True, rstrip=True),
        ]
    )
    tokenizer.add_tokens(
        [
            AddedToken("word", single_word=True, normalized=False),
            AddedToken("Mixed Case", normalized=True),
            *(AddedToken(text, normalized=False) for text in ("<a>", "<a><b>", "\n\n")),
        ]
    )
    ids = [(name, tokenizer.token_to_id(name)) for name in ("<s>", "</s>")]
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(), processors.TemplateProcessing(template, special_tokens=ids)]
    )
    return tokenizer


def byte_level(words, template="$A", normalizer=None, ignore_merges=False):
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre.Sequence(
        [
            pre.Split(Regex(words), "isolated"),
            pre.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    spec = json.loads(trained(tokenizer, initial_alphabet=pre.ByteLevel.alphabet()).to_str())
    if ignore_merges:  # leaves tokens that only a look-up of the whole word can reach
        del spec["model"]["merges"][::5]
    return finished(Tokenizer.from_str(json.dumps(spec)), template)


def sentencepiece(normalizer=None, pre_tokenizer=None, strip=True):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * strip)
    spec = json.loads(trained(tokenizer).to_str())
    vocab = spec["model"]["vocab"]
    for byte in range(256):
        vocab.setdefault(f"<0x{byte:02X}>", len(vocab))
    return finished(Tokenizer.from_str(json.dumps(spec)), "<s> $A")


def affixed():
    affixes = {"continuing_subword_prefix": "##", "end_of_word_suffix": "</w>"}
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", **affixes))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre.Whitespace()
    tokenizer.decoder = decoders.BPEDecoder("</w>")
    return finished(trained(tokenizer, **affixes), "<s> $A </s>")


STYLES = {
    "llama2": lambda: sentencepiece(
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    ),
    "mistral": lambda: sentencepiece(None, pre.Metaspace(prepend_scheme="first", split=False)),
    "gemma": lambda: sentencepiece(
        normalizers.Replace(" ", "▁"), pre.Split(" ", "merged_with_previous"), strip=False
    ),
    "llama3": lambda: byte_level(LLAMA3_WORDS, "<s> $A", ignore_merges=True),
    "qwen": lambda: byte_level(QWEN_WORDS, normalizer=normalizers.NFC()),
    "o200k": lambda: byte_level(O200K_WORDS, ignore_merges=True),
    "affixed": affixed,
}


@functools.cache
def _style_text(name):
    return STYLES[name]().to_str()


def style(name):
    """The contents of a tokenizer.json, which the caller may change."""
    return json.loads(_style_text(name))


def step(kind, **settings):
    return {"type": kind, **settings}


def save(folder, spec, **options):
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "tokenizer.json").write_text(json.dumps(spec, **options))
    return folder / "tokenizer.json"


def ask(path, questions):
    driver = BUILD / "tests" / "tokenizer_batch"
    return json.loads(millrace(path.parent, stdin=json.dumps(questions), program=driver))
