"""The files beside tokenizer.json, against transformers."""

import json

import pytest
from support import refusal
from support.tokenizer_styles import ask, random_texts, save, style
from tokenizers import Tokenizer

TEXTS = [
    *("a<|sluice|>b", "a <|sluice|> b", " <x> <y>the<z> ", "<s>the</s> the", "the <a> <|end|> a"),
    *random_texts(seed=6, count=40),
]


def token(content, special=True, **flags):
    usual = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"content": content, "special": special, **usual, **flags}


def write(folder, spec, model_type, config, **files):
    path = save(folder, spec)
    files |= {"config": {"model_type": model_type}, "tokenizer_config": config}
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return path


def listing(spec, *tokens):
    """An added_tokens_decoder with the file's tokens and these, not in the order of their ids."""
    listed = {str(t["id"]): {k: t[k] for k in t.keys() - {"id"}} for t in spec["added_tokens"]}
    ids = {entry["content"]: key for key, entry in listed.items()}
    size = max(map(int, listed)) + 1
    new = [(ids.get(t["content"], str(size + i)), t) for i, t in enumerate(tokens)]
    return listed | dict(reversed(new))


def check(path, texts=TEXTS):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(path.parent)
    answers = ask(path, texts)
    for text, ours in zip(texts, answers, strict=True):
        assert ours == [reference.encode(text, add_special_tokens=a) for a in (True, False)], text
    id_lists = [ids for ids, _ in answers]
    for ids, streams in zip(id_lists, ask(path, id_lists), strict=True):
        theirs = [reference.decode(ids, skip_special_tokens=skip) for skip in (False, True)]
        assert list(map("".join, streams)) == theirs, ids


BASE = {"tokenizer_class": "PreTrainedTokenizerFast"}
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
QWEN = {
    "tokenizer_class": "Qwen2Tokenizer",
    "unk_token": None,
    "eos_token": "</s>",
    "pad_token": None,
}
GEMMA = dict.fromkeys(("pad_token", "mask_token")) | {"bos_token": "<s>", "eos_token": "<a>"}
TYPED = {"__type": "AddedToken"}
CONFIGS = [
    (
        "llama3",
        "llama",
        BASE | {"add_bos_token": False, "add_eos_token": True, "eos_token": "</s>"},
    ),
    ("llama3", "llama", BASE | {"add_prefix_space": True}),
    ("llama3", "granitemoehybrid", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
    ("llama3", "deepseek_v3", LLAMA),
    ("qwen", "qwen3_next", QWEN | {"tokenizer_class": None, "add_prefix_space": True}),
    ("llama3", "llama", BASE | {"split_special_tokens": True}),
    (
        "llama3",
        "llama",
        {"pad_token": "<x>", "bos_token": TYPED | token("<y>", False, lstrip=True)},
    ),
    ("llama3", "llama", BASE | {"image_token": "<z>", "eos_token": "<a>", "mask_token": "the"}),
    ("llama3", "llama", BASE | {"additional_special_tokens": ["<y>", "<x>", "<a>"]}),
    ("llama3", "llama", BASE | {"extra_special_tokens": {"boi_token": "<y>"}, "sep_token": "<z>"}),
    *(("llama2", "llama", LLAMA | {"legacy": legacy}) for legacy in (False, True, None)),
    ("llama2", "llama", {"tokenizer_class": "LlamaTokenizerFast"}),
    ("mistral", "llama", LLAMA | {"add_prefix_space": False, "add_bos_token": False}),
    ("llama2", "llama", BASE | {"legacy": False}),
    ("llama2", "mistral", LLAMA | {"legacy": False}),
    ("llama2", "phi3", LLAMA | {"add_prefix_space": False}),
    ("qwen", "qwen3", QWEN | {"add_prefix_space": True}),
    ("qwen", "qwen2", QWEN | LLAMA | {"add_prefix_space": True, "eos_token": "<|end|>"}),
    ("gemma", "gemma2", GEMMA),
]


@pytest.mark.parametrize("name, model_type, config", CONFIGS, ids=range(len(CONFIGS)))
def test_settings(tmp_path, name, model_type, config):
    check(write(tmp_path, style(name), model_type, config))


@pytest.mark.parametrize("name, config", [("llama3", BASE), ("qwen", QWEN), ("llama2", LLAMA)])
def test_added_tokens_decoder(tmp_path, name, config):
    """It also makes the older files obsolete."""
    spec = style(name)
    tokens = [token("<|sluice|>"), token("<x>", False, rstrip=True), token("<y>", False)]
    listed = listing(spec, *tokens, token("<a>", lstrip=True), token("<|end|>"))
    config = config | {"added_tokens_decoder": listed, "pad_token": "<y>"}
    older = {"special_tokens_map": {"sep_token": "<z>"}, "added_tokens": {"the": 5000}}
    path = write(tmp_path, spec, "llama", config, **older)
    check(path)
    assert len(ask(path, ["a<|sluice|>b"])[0][1]) <= 4


def test_the_older_files(tmp_path):
    spec = style("llama3")
    size = Tokenizer.from_str(json.dumps(spec)).get_vocab_size()
    older = {
        "special_tokens_map": {
            "eos_token": {"content": "<z>", "lstrip": True},
            "pad_token": "<y>",
            "additional_special_tokens": ["<|sluice|>"],
        },
        "added_tokens": {"<y>": size + 1, "<x>": size},
    }
    check(write(tmp_path, spec, "llama", BASE | {"eos_token": "the"}, **older))


def test_fix_mistral_regex(tmp_path):
    spec = style("llama3")
    vocab = spec["model"]["vocab"]
    vocab |= {f"unused{i}": i for i in range(len(vocab), 100_001)}
    check(write(tmp_path, spec, "mistral", BASE | {"fix_mistral_regex": True}))
    assert ask(tmp_path / "tokenizer.json", ["12345"])[0][1] == [vocab[c] for c in "12345"]


def test_a_class_of_the_wrong_kind_loses_no_text(tmp_path):
    """DeepSeek-R1's Llama distillations name LlamaTokenizerFast for a byte-level vocabulary."""
    path = write(tmp_path, style("llama3"), "llama", LLAMA | {"legacy": True})
    reference = Tokenizer.from_file(str(path))
    assert [ids for ids, _ in ask(path, TEXTS)] == [reference.encode(t).ids for t in TEXTS]


@pytest.mark.parametrize(
    "config",
    [
        {"fast_tokenizer_files": ["tokenizer.4.0.0.json"]},
        {
            "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True,
            "clean_up_tokenization_spaces": True,
        },
        {"legacy": "false"},
        {"split_special_tokens": 1},
        {"eos_token": 2},
        {"additional_special_tokens": "<x>"},
        {"added_tokens_decoder": [token("<x>")]},
        {"added_tokens_decoder": {"next": token("<x>")}},
        {"added_tokens_decoder": {"7": "<x>"}},
    ],
)
def test_refused_by_name(tmp_path, config):
    write(tmp_path, style("llama2"), "llama", LLAMA | config)
    assert f'tokenizer_config.json: "{next(iter(config))}"' in refusal("tokenize", tmp_path)
