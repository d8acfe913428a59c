"""Every family, RoPE kind and dtype gives transformers' logits, on each path through the engine."""

import json

import numpy as np
import pytest
from support import oracle, refusal
from support.oracle import ABSENT, Reference, make_checkpoint, our_logits, random_ids

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 48}
TUNED_YARN = YARN | {
    "beta_fast": 4,
    "beta_slow": 0.5,
    "truncate": False,
    "mscale": 2.0,
    "mscale_all_dim": 0.5,
}

# A GPU compiles kernels for each shape, so cases change the shape only where that is their point.
CASES = {
    "llama": dict(family="llama"),
    "llama3-tied-sharded": dict(rope_scaling=LLAMA3, tie_word_embeddings=True, shards=3),
    "llama-biases-linear": dict(
        attention_bias=True, mlp_bias=True, rope_scaling={"type": "linear", "factor": 3.0}
    ),
    "llama2-f16-head-96": dict(
        dtype="float16",
        hidden_size=192,
        num_attention_heads=2,
        num_key_value_heads=ABSENT,
        head_dim=ABSENT,
        rope_theta=ABSENT,
    ),
    "llama-f32-gelu": dict(dtype="float32", hidden_act="gelu_pytorch_tanh"),
    "llama-tuned-yarn": dict(rope_theta=ABSENT, rope_parameters=TUNED_YARN | {"rope_theta": 90.0}),
    "mistral-window": dict(family="mistral", sliding_window=21),
    "mistral-no-window": dict(family="mistral", sliding_window=None),
    "ministral-alternating": dict(
        family="ministral", sliding_window=21, layer_types=["sliding_attention", "full_attention"]
    ),
    "qwen2-unused-window": dict(family="qwen2", sliding_window=21, max_window_layers=0),
    "qwen2-late-window-yarn": dict(
        family="qwen2",
        use_sliding_window=True,
        sliding_window=21,
        max_window_layers=1,
        rope_scaling=YARN,
    ),
    "qwen3-head-128": dict(family="qwen3", head_dim=ABSENT, tie_word_embeddings=True),
    "qwen3-biases-head-256": dict(
        family="qwen3", head_dim=256, num_key_value_heads=1, attention_bias=True
    ),
}

N_TOKENS = 77
PATHS = {
    "prefill": dict(prefill=None, options=()),
    "chunks-then-decode": dict(prefill=50, options=("--prefill-chunk", 19)),
    "decode": dict(prefill=1, options=()),
}


@pytest.fixture(scope="module")
def run(device, kernel_cache):
    def logits(reference, *options, prefill=None):
        shared = ("--device", device, "--cache-dir", kernel_cache, "--tuning", "off")
        return our_logits(reference.folder, reference.ids, *shared, *options, prefill=prefill)

    return logits


@pytest.mark.parametrize("case", CASES)
def test_every_path_gives_the_reference(case, device, run, tmp_path):
    reference = Reference(make_checkpoint(tmp_path, **CASES[case]), random_ids(N_TOKENS))
    for path in PATHS.values():
        reference.check(run(reference, *path["options"], prefill=path["prefill"]), device)
    if device == "cuda":
        path = PATHS["chunks-then-decode"]
        portable = run(reference, *path["options"], "--cuda-arch", 80, prefill=path["prefill"])
        reference.check(portable, device)


@pytest.mark.parametrize(
    "change",
    [
        {"rope_theta": 1000.0},
        {"rms_norm_eps": 1e-6},
        {"sliding_window": 22},
        {"rope_scaling": {"type": "linear", "factor": 1.02}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_fixtures_show_a_small_fault_even_in_16_bits(change, tmp_path):
    settings = dict(family="mistral", sliding_window=21)
    reference = Reference(make_checkpoint(tmp_path / "right", **settings), random_ids(N_TOKENS))
    wrong = Reference(make_checkpoint(tmp_path / "wrong", **settings | change), reference.ids)
    assert oracle.relative_error(wrong.logits, reference.logits) > reference.tolerance("cuda")


def test_both_spellings_of_rope_hold_over_2000_tokens(device, run, tmp_path):
    scaling = LLAMA3 | {"original_max_position_embeddings": 512}
    old = make_checkpoint(tmp_path / "old", rope_theta=500000.0, rope_scaling=scaling)
    new = make_checkpoint(
        tmp_path / "new", rope_theta=ABSENT, rope_parameters=scaling | {"rope_theta": 500000.0}
    )
    reference = Reference(old, random_ids(2000))
    logits = run(reference, prefill=1990)
    reference.check(logits, device)
    reference.folder = new
    assert np.array_equal(run(reference, prefill=1990), logits)


@pytest.mark.parametrize("policy", ["auto", "direct", "split:64", "split:192:550"])
def test_a_long_context_is_decoded_under_every_attention_policy(policy, device, run, tmp_path):
    reference = Reference(make_checkpoint(tmp_path), random_ids(512 + 64))
    options = ("--attention", policy, "--block-size", 16, "--prefill-chunk", 128)
    reference.check(run(reference, *options, prefill=512), device)


@pytest.mark.parametrize("stored", ["both", "only the head", "two that differ"])
def test_a_tied_matrix_may_be_stored_in_any_way(stored, device, run, tmp_path):
    config = oracle.tiny_config(tie_word_embeddings=True)
    tensors = oracle.random_tensors(config)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    if stored == "only the head":
        del tensors["model.embed_tokens.weight"]
    if stored == "two that differ":
        tensors["lm_head.weight"][-1] *= -30
    reference = Reference(oracle.write_checkpoint(tmp_path, config, tensors), random_ids(20))
    reference.check(run(reference, prefill=10), device)


def test_a_model_saved_without_its_head_class_runs(device, run, tmp_path):
    config = oracle.tiny_config(tie_word_embeddings=True)
    tensors = oracle.random_tensors(config)
    bare = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    reference = Reference(oracle.write_checkpoint(tmp_path, config, bare), random_ids(20))
    reference.check(run(reference, prefill=10), device)


def test_activations_beyond_the_range_of_f16(device, run, tmp_path):
    config = oracle.tiny_config()
    tensors = oracle.random_tensors(config)
    for large, small in [("mlp.up", "mlp.down"), ("self_attn.v", "self_attn.o")]:
        tensors[f"model.layers.0.{large}_proj.weight"] *= 2.0**17
        tensors[f"model.layers.0.{small}_proj.weight"] *= 2.0**-17
    tensors["model.layers.1.mlp.down_proj.weight"] *= 2.0**18  # and in the residual stream
    reference = Reference(oracle.write_checkpoint(tmp_path, config, tensors), random_ids(40))
    reference.check(run(reference, prefill=30), device)


def test_logits_that_are_not_finite_are_an_error(device, kernel_cache, tmp_path):
    config = oracle.tiny_config()
    tensors = oracle.random_tensors(config)
    tensors["model.layers.1.mlp.down_proj.weight"][3, 5] = float("nan")
    oracle.write_checkpoint(tmp_path, config, tensors)
    (tmp_path / "ids.json").write_text(json.dumps(random_ids(5)))
    options = ("--device", device, "--cache-dir", kernel_cache, "--tuning", "off")
    assert "finite" in refusal("score", tmp_path, "--ids", tmp_path / "ids.json", *options)


def test_the_cpu_takes_any_even_head_size_and_odd_widths(tmp_path):
    sizes = dict(hidden_size=51, intermediate_size=77, num_attention_heads=3, head_dim=10)
    folder = make_checkpoint(tmp_path, "qwen3", num_key_value_heads=3, **sizes)
    reference = Reference(folder, random_ids(40))
    options = ("--device", "cpu", "--block-size", 3)
    reference.check(our_logits(folder, reference.ids, *options, prefill=25), "cpu")
