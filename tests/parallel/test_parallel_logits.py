"""Every family gives transformers' logits on several ranks. The quantised formats are tested beside
their fixtures, in tests/checkpoint/dialects."""

import numpy as np
import pytest
from support import families, has_gpu, oracle, ranks, routing
from support.ranks import DELTA_HEADS, HEADS

WINDOWED, FULL = "sliding_attention", "full_attention"
BIASES = {"attention_bias": True, "mlp_bias": True}
NINE_EXPERTS = {"num_experts": 9}

CASES = {
    "llama-biases": dict(family="llama", **BIASES),
    "mistral": dict(family="mistral"),
    "qwen2-tied": dict(family="qwen2", tie_word_embeddings=True),
    "qwen3-even": dict(family="qwen3", num_attention_heads=16, num_key_value_heads=8),
    "phi3": dict(family="phi3", hidden_size=192),
    "gemma2": dict(family="gemma2"),
    "gemma3": dict(family="gemma3"),
    "gemma4-shared-kv-layer-inputs": dict(
        family="gemma4",
        num_hidden_layers=6,
        layer_types=[WINDOWED, WINDOWED, WINDOWED, FULL, WINDOWED, FULL],
        num_kv_shared_layers=2,
        hidden_size_per_layer_input=24,
        vocab_size_per_layer_input=oracle.VOCABULARY + 5,
    ),
    "gemma4-experts": dict(family="gemma4", **families.GEMMA4_EXPERTS | NINE_EXPERTS),
    "mixtral": dict(family="mixtral", num_local_experts=9),
    "qwen3-moe": dict(family="qwen3_moe", **NINE_EXPERTS),
    "gpt-oss": dict(family="gpt_oss", num_local_experts=9),
    "qwen3.5": dict(family="qwen3_5", **DELTA_HEADS),
    "qwen3.5-moe": dict(family="qwen3_5_moe", **DELTA_HEADS | NINE_EXPERTS),
    "qwen3.5-moe-wider-shared": dict(
        family="qwen3_5_moe_text", shared_expert_intermediate_size=104, **DELTA_HEADS | NINE_EXPERTS
    ),
}
ON_GPU = ["llama-biases", "qwen3-moe", "qwen3.5", "qwen3.5-moe", "gemma4-shared-kv-layer-inputs"]
GPU = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="no GPU")]
RUNS = [(name, "cpu") for name in CASES] + [pytest.param(n, "cuda", marks=GPU) for n in ON_GPU]


def make_model(folder, name):
    return families.make_checkpoint(folder, **HEADS | CASES[name])


@pytest.mark.parametrize(("name", "device"), RUNS)
@pytest.mark.ranks
def test_logits(name, device, kernel_cache, tmp_path):
    folder = make_model(tmp_path, name)
    layouts = [dict(tp=2), dict(tp=4), dict(tp=2, pp=2)]
    has_experts = any("experts" in key for key in CASES[name])
    layouts += [dict(tp=4, ep=True)] * has_experts
    if device == "cpu":
        layouts += [dict(tp=8), dict(pp=2)] + [dict(tp=8, ep=True)] * has_experts
    options = ("--cache-dir", kernel_cache, "--tuning", "off", "--prefill-chunk", 19)
    ranks.check_logits(folder, routing.reference(folder, 50, device), layouts, device, *options)


def test_eight_unequal_stages(tmp_path):
    """Some have only recurrent state, and some only a KV cache."""
    folder = families.make_checkpoint(tmp_path, "qwen3_5", num_hidden_layers=11)
    reference = oracle.Reference(folder, oracle.random_ids(50))
    for layers in ((), ("--stage-layers", "1,3,1,1,1,2,1,1")):
        ranks.check_logits(folder, reference, [dict(pp=8)], "cpu", "--prefill-chunk", 7, *layers)


@pytest.mark.parametrize("format", ["fp8", "int4", "nvfp4", "nf4"])
def test_quantising_on_load_comes_before_the_cut(format, tmp_path):
    """So the weights are those of one rank."""
    sizes = {"intermediate_size": 128, "shared_expert_intermediate_size": 128, "hidden_size": 192}
    for name in ("phi3", "qwen3.5-moe"):
        settings = HEADS | CASES[name] | sizes | {"moe_intermediate_size": 128}
        folder = families.make_checkpoint(tmp_path / name, **settings)
        ids, options = oracle.random_ids(20), ("--quantize", format, "--activations", "16bit")
        whole = oracle.our_logits(folder, ids, "--device", "cpu", *options)
        for tp in (2, 8):
            ours = oracle.our_logits(folder, ids, *ranks.options("cpu", tp), *options)
            assert oracle.relative_error(ours, whole) < 1e-4


@pytest.mark.ranks
def test_deterministic_logits_do_not_depend_on_the_steps(device, kernel_cache, tmp_path):
    folder, ids = make_model(tmp_path, "llama-biases"), oracle.random_ids(40)
    options = (*ranks.options(device, 3), "--deterministic", "--cache-dir", kernel_cache)
    first, second = (
        oracle.our_logits(folder, ids, *options, "--tuning", "off", prefill=prefill)
        for prefill in (None, 30)
    )
    assert np.array_equal(first, second)
    oracle.Reference(folder, ids).check(first, device)
