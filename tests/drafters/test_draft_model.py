"""Any model that we run can draft for another: its drafts have transformers' logits."""

import functools
import json

import pytest
from support import ROOT, attempt, drafting, families, oracle, refusal

SMALL = {"hidden_size": 104, "intermediate_size": 136}

# The target's family and the drafter's, the number of drafts, and the drafter's settings.
PAIRS = {
    "less-padding": ("qwen3", "qwen2", 3, {"vocab_size": 900, "tie_word_embeddings": True}),
    "two-windows": ("mistral", "gemma4_text", 4, {"vocab_size": 1100, "sliding_window": 13}),
    "two-hybrids": ("qwen3_5_text", "qwen3_5_moe_text", 5, {"num_experts": 2}),
}


def make_oracle(folder, dtype):
    model = oracle.load_model(folder, dtype)
    last = model.config.vocab_size - 1  # which stands for any id that the drafter lacks

    def logits(tokens, anchor, drafts):
        ids = [min(token, last) for token in (*tokens[: anchor + 1], *drafts[:-1])]
        return oracle.model_logits(model, ids)[anchor:]

    return logits


@pytest.mark.parametrize("pair", PAIRS)
def test_every_draft_has_the_logits_of_transformers(pair, device, kernel_cache, tmp_path):
    target_family, family, k, settings = PAIRS[pair]
    target = families.make_checkpoint(tmp_path / "target", target_family)
    draft = families.make_checkpoint(tmp_path / "draft", family, **SMALL | settings)
    reference = functools.partial(make_oracle, draft)
    drafting.check_drafter(target, reference, device, kernel_cache, draft=draft, draft_tokens=k)


def test_a_model_that_drafts_for_itself_is_always_right(tmp_path):
    """Its drafts are sampled with the target's own noise."""
    model = families.make_checkpoint(tmp_path, "gpt_oss")
    request = {"prompt": oracle.random_ids(9), "max_tokens": 33, "temperature": 1}
    report = drafting.run(model, [[request]], draft=model, device="cpu")
    assert report["drafter"] == "draft model"
    assert [one.kept for one in report["rounds"]] == [7] * 4


def write_model(folder, tokens=None, special=(), **settings):
    """A config, and perhaps a tokenizer, but no weights."""
    from tokenizers import Tokenizer, models

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(oracle.tiny_config(**settings)))
    if tokens:
        tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
        tokenizer.add_special_tokens(list(special))
        tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def inspect(model, draft, *options):
    return json.loads(attempt("inspect", model, "--draft", draft, "--json", *options).stdout)


@pytest.mark.parametrize(
    ("tokens", "special", "differs_at"),
    [
        (None, (), None),
        ("abcd", ("<reserved>", "<more>"), None),
        ("abdc", ("<tool>",), 2),
        ("abcde", (), 4),
    ],
)
def test_tokenizers_must_agree_but_for_special_tokens(tokens, special, differs_at, tmp_path):
    target = write_model(tmp_path / "target", "abcd", ["<tool>"])
    report = inspect(target, write_model(tmp_path / "draft", tokens, special))
    if differs_at is None:
        assert (report["reason"], report["drafter"]) == (None, "draft model")
    else:
        assert f"differs from the model's, first at token {differs_at}" in report["reason"]


def test_a_drafter_that_cannot_run_is_named(tmp_path):
    target = write_model(tmp_path / "target")
    reason = inspect(target, write_model(tmp_path / "stranger", family="bert"))["reason"]
    assert reason.startswith('the drafter: config.json: model_type is "bert"')

    config = oracle.tiny_config()
    oracle.write_checkpoint(
        tmp_path / "cut", config | {"num_hidden_layers": 1}, oracle.random_tensors(config)
    )
    reason = inspect(target, tmp_path / "cut")["reason"]
    assert reason.startswith("the drafter: the checkpoint holds model.layers.1.")


def test_a_drafter_that_is_no_model_is_refused_as_one():
    drafter = ROOT / "bench/models/Qwen3.8-27B-DFlash2"
    assert "give this one as --draft" in refusal("bench", drafter, "--random-weights")


def test_quantize_leaves_a_quantised_drafter_as_it_is(tmp_path):
    target, plain = (write_model(tmp_path / name) for name in ("target", "plain"))
    fp8 = write_model(tmp_path / "fp8", quantization_config={"quant_method": "fp8"})

    def sizes(draft):
        return [
            inspect(target, draft, *more)["drafter_bytes"] for more in ((), ("--quantize", "int4"))
        ]

    assert sizes(fp8)[0] == sizes(fp8)[1] and sizes(plain)[0] > sizes(plain)[1]


def test_a_large_lm_head_of_its_own_is_replaced_unless_it_is_tied(tmp_path):
    sizes, target = {"hidden_size": 1024, "vocab_size": 140000}, write_model(tmp_path / "target")
    plain, small = 140000 * 2048, 140000 * (1024 + 4)
    for tied, growth in [(True, small), (False, small - plain)]:
        draft = write_model(tmp_path / str(tied), tie_word_embeddings=tied, **sizes)
        gpu, cpu = (inspect(target, draft, "--device", device) for device in ("cuda", "cpu"))
        assert gpu["drafter_bytes"] - cpu["drafter_bytes"] == growth
