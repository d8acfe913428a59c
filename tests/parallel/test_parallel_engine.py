"""An engine on several ranks serves as one on a single device does: batches, the prefix cache,
preemption, constraints and every kind of drafter."""

import numpy as np
import pytest
from millrace import Engine
from support import (
    assistant,
    dflash_oracle,
    eagle,
    families,
    has_gpu,
    mtp,
    oracle,
    ranks,
)
from support.eagle import STATES, Eagle
from support.ranks import DELTA_HEADS, HEADS

LAYOUTS = [dict(tp=2), dict(pp=3), dict(tp=4, pp=2)]
SAMPLING = {"ids_only": True, "ignore_eos": True, "top_logprobs": 5}


def assert_same(replies, expected):
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in expected]
    for ours, theirs in zip(replies, expected, strict=True):
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-3)


# ---- Batches -------------------------------------------------------------------------------------


def serve_crowd(engine):
    """More requests than the batch holds, of all lengths and kinds, with prefixes in common."""
    common, streams = oracle.random_ids(48), []
    for i in range(14):
        prompt = common[: 16 * (i % 4)] + oracle.random_ids(1 + 5 * i, seed=i + 1)
        sampling = {"temperature": i % 3 / 2, "seed": i, "top_k": 40 * (i % 2), **SAMPLING}
        penalties = {"frequency_penalty": 0.5, "logit_bias": {7: 4.0}} if i % 5 == 0 else {}
        streams.append(engine.stream(prompt, max_tokens=60 - 3 * i, **sampling, **penalties))
    dropped = engine.stream(common, max_tokens=200, **SAMPLING)
    next(iter(dropped))
    dropped.close()
    return [stream.result() for stream in streams]


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5"])
def test_a_crowd_gets_the_same_replies(family, tmp_path):
    settings = HEADS | {"num_hidden_layers": 4} | (DELTA_HEADS if family == "qwen3_5" else {})
    folder = families.make_checkpoint(tmp_path, family, **settings)
    limits = {"max_batch": 6, "prefill_chunk": 24, "speculate": "off"}
    with Engine(folder, device="cpu", **limits) as engine:
        expected = serve_crowd(engine)
    for layout in LAYOUTS:
        with Engine(folder, **ranks.keywords("cpu", **layout), **limits) as engine:
            assert_same(serve_crowd(engine), expected)
            assert engine.stats()["cached_tokens"] > 0


@pytest.mark.parametrize("layout", [dict(tp=2), dict(pp=2)], ids=str)
def test_the_rank_with_the_least_room_sizes_the_cache(layout, tmp_path):
    """Rank 0 has two KV heads of three, or two layers of three, and sequences are preempted."""
    folder = families.make_checkpoint(tmp_path, "qwen3", num_hidden_layers=3, **HEADS)
    limits = {"max_batch": 6, "prefill_chunk": 24, "context": 256}
    with Engine(folder, device="cpu", **limits) as engine:
        expected = serve_crowd(engine)
    stages = {"stage_layers": [2, 1]} if "pp" in layout else {}
    keywords = ranks.keywords("cpu", **layout) | limits | stages
    with Engine(folder, memory=3_400_000, **keywords) as engine:
        assert_same(serve_crowd(engine), expected)
        assert engine.stats()["preemptions"] > 0


@pytest.mark.parametrize("layout", [dict(tp=2), dict(pp=2)], ids=str)
def test_constraints_hold_under_drafts(layout, smollm2):
    keywords = ranks.keywords("cpu", **layout) | {"draft_tokens": 2, "fixed_drafts": True}
    with Engine(smollm2, draft=smollm2, context=256, **keywords) as engine:
        streams = [
            engine.stream("The year was", regex=f" [0-9]{{{n}}}!", temperature=1, seed=n)
            for n in (2, 3, 4)
        ]
        texts = [stream.result().text for stream in streams]
    assert [(len(text), text[1:-1].isdigit()) for text in texts] == [(n, True) for n in (4, 5, 6)]


# ---- Drafters ------------------------------------------------------------------------------------

THREE_LAYERS = HEADS | {"num_hidden_layers": 3}
FEW = 67  # tokens
PROMPTS = [oracle.random_ids(3, FEW, seed=i) * (4 + 5 * i) for i in range(5)]


def with_mtp(folder):
    config = mtp.config_of("qwen3_5_moe_text", **THREE_LAYERS | DELTA_HEADS)
    return mtp.write_checkpoint(folder, config, mtp.random_head(config)), {"speculate": "mtp"}


def with_dense_mtp(folder):
    config = mtp.config_of("qwen3_5_text", **THREE_LAYERS | DELTA_HEADS)
    return mtp.write_checkpoint(folder, config, mtp.random_head(config)), {"speculate": "mtp"}


def with_ngrams(folder):
    target = families.make_checkpoint(folder, "qwen3_5_text", **THREE_LAYERS | DELTA_HEADS)
    return target, {"speculate": "ngram"}


def with_draft_model(folder):
    """With its two heads, it is cut for 2 ranks and runs whole on each of 4."""
    small = {"hidden_size": 104, "num_attention_heads": 2, "vocab_size": 900}
    target = families.make_checkpoint(folder / "target", "mistral", **THREE_LAYERS)
    return target, {"draft": families.make_checkpoint(folder / "draft", "qwen2", **small)}


def with_dflash(folder):
    """It drafts among its 32 best tokens, which can often hold only in a small vocabulary."""
    target = families.make_checkpoint(folder / "target", "qwen3", vocab_size=FEW, **THREE_LAYERS)
    section = {"target_layer_ids": [0, 2], "selector_top_k": 32}
    config = dflash_oracle.config_of(2, section, attention_bias=True, vocab_size=FEW)
    return target, {"draft": dflash_oracle.make_checkpoint(folder / "draft", config)}


def with_eagle(folder):
    keys = {"draft_vocab_size": 701, STATES: [0, 1, 2], "fc_norm": True}
    drafter = Eagle("qwen3", keys, tables=("lm_head", "embed_tokens"))
    target = eagle.make_target(folder / "target", "llama", **THREE_LAYERS)
    return target, {"draft": drafter.write(folder / "draft")}


def with_assistant(folder):
    settings = {"num_attention_heads": 8, "num_hidden_layers": 4}
    target = families.make_checkpoint(folder / "target", "gemma4_text", **settings)
    config = assistant.config_for(families.config_of("gemma4_text", **settings))
    return target, {"draft": assistant.write_checkpoint(folder / "draft", config)}


def speculate(engine, length=40):
    """Replies, and the drafts that held in each of the first few. The drafter and the model share
    their noise, and at this temperature each draft's fate depends on the drafter's logits."""
    options = {"max_tokens": length, "temperature": 2.5, **SAMPLING}
    if engine.stats()["drafter"] == "n-gram":
        options["logit_bias"] = dict.fromkeys(range(3), 40.0)
    replies, held = [], []
    for seed, prompt in enumerate(PROMPTS[:3]):
        replies.append(engine.generate(prompt, seed=seed, **options))
        held.append(engine.stats()["accepted_tokens"])
    streams = [engine.stream(prompt, seed=9, **options) for prompt in PROMPTS]
    return replies + [stream.result() for stream in streams], held


DRAFTS = {"draft_tokens": 3, "fixed_drafts": True, "prefill_chunk": 32}


@pytest.mark.parametrize(
    "make", [with_mtp, with_ngrams, with_draft_model, with_dflash, with_eagle, with_assistant]
)
def test_drafters_draft_as_on_one_rank(make, tmp_path):
    target, drafter = make(tmp_path)
    with Engine(target, device="cpu", **drafter, **DRAFTS) as engine:
        expected, expected_held = speculate(engine)
    assert 5 < expected_held[-1] < 80, "the drafts are too good or too bad to tell anything"
    for layout in LAYOUTS:
        with Engine(target, **ranks.keywords("cpu", **layout), **drafter, **DRAFTS) as engine:
            replies, held = speculate(engine)
        assert_same(replies, expected)
        # A pipeline looks n-grams up at every step, and one device only when it expects to draft.
        assert held == expected_held or (make is with_ngrams and held[-1] > 5), layout


@pytest.mark.gpu
@pytest.mark.skipif(not has_gpu(), reason="no GPU")
@pytest.mark.parametrize("layout", [dict(tp=2), dict(tp=2, pp=2)], ids=str)
@pytest.mark.parametrize("make", [with_dense_mtp, with_dflash])
@pytest.mark.ranks
def test_rounds_on_a_gpu_give_the_logprobs_of_transformers(make, layout, kernel_cache, tmp_path):
    """A GPU's rounding may change a token, so each reply is judged on its own tokens."""
    import torch

    target, drafter = make(tmp_path)
    keywords = ranks.keywords("cuda", **layout) | {"cache_dir": kernel_cache, "tuning": "off"}
    with Engine(target, **keywords, **drafter, **DRAFTS) as engine:
        replies, held = speculate(engine, 16)
    assert held[-1] > 2

    def logprobs(model):
        for prompt, reply in zip(PROMPTS[:3] + PROMPTS, replies, strict=True):
            logits = oracle.model_logits(model, prompt + reply.token_ids)[len(prompt) - 1 :]
            rows = torch.from_numpy(logits).log_softmax(1).numpy()
            for row, top in zip(rows, reply.top_logprobs, strict=False):
                yield from row[list(top)]

    ours = np.array([value for r in replies for top in r.top_logprobs for value in top.values()])
    exact, rounded = (
        np.array(list(logprobs(oracle.load_model(target, dtype))))
        for dtype in ("float32", "bfloat16")
    )
    assert oracle.relative_error(ours, exact) <= 2 * oracle.relative_error(rounded, exact)


def test_an_mtp_head_that_does_not_fit_is_left_out(tmp_path):
    target, _ = with_dense_mtp(tmp_path)
    keywords = ranks.keywords("cpu", pp=2) | {"speculate": "auto", "context": 64}
    with Engine(target, **keywords) as engine:
        assert engine.stats()["drafter"] == "MTP"
        expected = engine.generate([5, 6], max_tokens=4, temperature=0, **SAMPLING)
    with Engine(target, prefill_chunk=1, **keywords) as engine:
        assert engine.stats()["drafter"] is None and engine.stats()["drafter_reason"]
        assert_same([engine.generate([5, 6], max_tokens=4, temperature=0, **SAMPLING)], [expected])
