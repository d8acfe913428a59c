"""Gemma, Phi, the MoE models and the hybrids give transformers' logits on each path.
routing.py says how near ties between experts are dealt with."""

import json

import numpy as np
import pytest
from support import ROOT, families, millrace, oracle, refusal, routing
from support.families import GEMMA4_EXPERTS, make_checkpoint
from support.oracle import ABSENT, Reference, our_logits, random_ids

WINDOWED, FULL = "sliding_attention", "full_attention"

# A GPU compiles kernels for each shape, so these share what shapes they can.
CASES = {
    "gemma2": dict(family="gemma2"),
    "gemma3-multimodal": dict(family="gemma3"),
    "gemma4-shared-kv-layer-inputs": dict(
        family="gemma4",
        num_hidden_layers=5,
        layer_types=[WINDOWED, WINDOWED, FULL, WINDOWED, FULL],
        num_kv_shared_layers=2,
        hidden_size_per_layer_input=24,
        vocab_size_per_layer_input=oracle.VOCABULARY + 5,
    ),
    "gemma4-experts-heads-256-512": dict(
        family="gemma4", head_dim=256, global_head_dim=512, **GEMMA4_EXPERTS
    ),
    "phi3-partial-rope": dict(family="phi3", sliding_window=21, partial_rotary_factor=0.5),
    "mixtral": dict(family="mixtral", sliding_window=21),
    "qwen3-moe": dict(family="qwen3_moe"),
    "gpt-oss": dict(family="gpt_oss"),
    "qwen3.5": dict(family="qwen3_5"),
    "qwen3.5-moe": dict(family="qwen3_5_moe"),
    "qwen3.5-moe-text-wider-shared": dict(
        family="qwen3_5_moe_text", shared_expert_intermediate_size=104
    ),
    "qwen3-next": dict(family="qwen3_next"),
    "ministral3": dict(family="mistral3", inner="ministral3"),
    "muse-glimmer": dict(family="muse_glimmer"),
    "granite": dict(family="granite"),
    "glm4-moe": dict(family="glm4_moe"),
    "laguna": dict(family="laguna"),
    "llama4": dict(family="llama4"),
    "nemotron": dict(family="nemotron_h"),
}

# These differ in how a config is read, or in sizes that only the CPU takes.
VARIANTS = {
    "gemma4-unified": dict(family="gemma4_unified"),
    "qwen2.5-vl": dict(family="qwen2_5_vl"),
    "qwen3-vl": dict(family="qwen3_vl"),
    "mistral3-around-mistral": dict(family="mistral3", inner="mistral"),
    "mistral4": dict(family="mistral3", inner="mistral4"),
    "granite-hybrid-with-rope": dict(family="granitemoehybrid", position_embedding_type="rope"),
    "lfm2-moe": dict(family="lfm2_moe"),
    "laguna-gates-by-element": dict(family="laguna", gating="per-element"),
    "llama4-layers-by-interval": dict(
        family="llama4_text", no_rope_layers=[], no_rope_layer_interval=2, use_qk_norm=False
    ),
    "gemma2-no-caps": dict(
        family="gemma2", attn_logit_softcapping=None, final_logit_softcapping=None
    ),
    "gemma3-text-caps": dict(
        family="gemma3_text",
        attn_logit_softcapping=5.0,
        final_logit_softcapping=3.0,
        rope_theta=ABSENT,
        rope_local_base_freq=ABSENT,
        attention_bias=True,
    ),
    "gemma3-multimodal-drops-the-cap": dict(family="gemma3", final_logit_softcapping=3.0),
    "gemma4-text-defaults-double-wide": dict(
        family="gemma4_text",
        num_hidden_layers=8,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        rope_parameters=ABSENT,
        intermediate_size=40,
    ),
    "gemma4-per-layer-config": dict(
        family="gemma4_text",
        attention_k_eq_v=True,
        global_head_dim=ABSENT,
        layer_types=[WINDOWED, WINDOWED],
        per_layer_config={"01": {"head_dim": 40, "num_key_value_heads": 3}},
    ),
    "qwen3-moe-some-dense": dict(
        family="qwen3_moe",
        num_hidden_layers=4,
        decoder_sparse_step=2,
        mlp_only_layers=[3],
        norm_topk_prob=ABSENT,
        use_sliding_window=True,
        sliding_window=21,
    ),
    "qwen3.5-text-odd-heads": dict(
        family="qwen3_5_text",
        num_hidden_layers=3,
        layer_types=["linear_attention", FULL, "linear_attention"],
        linear_num_key_heads=2,
        linear_num_value_heads=6,
        linear_key_head_dim=12,
        linear_value_head_dim=20,
        linear_conv_kernel_dim=3,
        tie_word_embeddings=True,
    ),
}

N_TOKENS = 77
CHUNKS = ("--prefill-chunk", 19)


def check_every_path(folder, device, cache):
    reference = routing.reference(folder, N_TOKENS, device)
    shared = ("--device", device, "--cache-dir", cache, "--tuning", "off")
    paths = [(None, ()), (50, CHUNKS), (1, ())]
    if device == "cuda":
        paths.append((50, (*CHUNKS, "--cuda-arch", 80)))
    for prefill, options in paths:
        ours = our_logits(folder, reference.ids, *shared, *options, prefill=prefill)
        reference.check(ours, device)


@pytest.mark.parametrize("case", CASES)
def test_every_path_gives_the_reference(case, device, kernel_cache, tmp_path):
    check_every_path(make_checkpoint(tmp_path, **CASES[case]), device, kernel_cache)


@pytest.mark.parametrize("case", VARIANTS)
def test_variants_of_the_configs(case, kernel_cache, tmp_path):
    check_every_path(make_checkpoint(tmp_path, **VARIANTS[case]), "cpu", kernel_cache)


@pytest.mark.parametrize("case", ["gpt-oss", "gemma4-experts-heads-256-512"])
def test_the_margin_outweighs_rounding_and_a_gpu_would_notice_a_wrong_expert(case, tmp_path):
    reference = routing.reference(make_checkpoint(tmp_path, **CASES[case]), 40, "cuda")
    exact, rounded = (
        routing.router_logits(model, reference.ids)
        for model in (oracle.load_model(tmp_path), reference.model_in_16_bits)
    )
    assert routing.MARGINS["cuda"] > 5 * np.sqrt(2) * np.std(rounded - exact)

    wrong = oracle.load_model(tmp_path)
    downs = [value for name, value in wrong.named_parameters() if "experts.down_proj" in name]
    downs[0].data[0] = downs[0].data[1]
    error = oracle.relative_error(oracle.model_logits(wrong, reference.ids), reference.logits)
    assert error > reference.tolerance("cuda")


def test_qwen2_5_vl_is_published_with_a_flat_config(tmp_path):
    make_checkpoint(tmp_path, "qwen2_5_vl")
    config = families.config_of("qwen2_5_vl")
    (tmp_path / "config.json").write_text(json.dumps(config.pop("text_config") | config))
    reference = Reference(tmp_path, random_ids(30))
    reference.check(our_logits(tmp_path, reference.ids, "--device", "cpu"), "cpu")


def test_mistral3_ties_a_head_that_it_does_not_store(tmp_path):
    config = families.config_of("mistral3", "mistral", tie_word_embeddings=True)
    tensors = families.published(config, oracle.random_tensors(config))
    del config["text_config"]["tie_word_embeddings"]
    reference = Reference(oracle.write_checkpoint(tmp_path, config, tensors), random_ids(30))
    reference.check(our_logits(tmp_path, reference.ids, "--device", "cpu"), "cpu")


def test_shared_layers_ignore_the_keys_that_they_are_published_with(tmp_path):
    settings = CASES["gemma4-shared-kv-layer-inputs"]
    config = families.config_of(**settings)
    unshared = families.config_of(**settings | {"num_kv_shared_layers": 0})
    oracle.write_checkpoint(
        tmp_path, config, families.published(config, oracle.random_tensors(unshared))
    )
    reference = Reference(tmp_path, random_ids(30))
    reference.check(our_logits(tmp_path, reference.ids, "--device", "cpu"), "cpu")


@pytest.fixture(scope="module")
def longrope(tmp_path_factory):
    scaling = {
        "type": "su",
        "short_factor": np.linspace(1, 2, 48).tolist(),
        "long_factor": np.linspace(1.5, 30, 48).tolist(),
        "original_max_position_embeddings": 32,
    }
    return make_checkpoint(
        tmp_path_factory.mktemp("longrope"),
        "phi3",
        rope_scaling=scaling,
        original_max_position_embeddings=32,
        max_position_embeddings=256,
    )


@pytest.mark.parametrize(
    ("count", "options"), [(32, ()), (33, ()), (20, ("--context", 200)), (77, ("--context", 200))]
)
def test_longrope_is_scored_with_the_factors_for_the_texts_length(longrope, count, options):
    reference = Reference(longrope, random_ids(count))
    ours = our_logits(longrope, reference.ids, "--device", "cpu", *options, prefill=15)
    reference.check(ours, "cpu")


def test_longrope_goes_beyond_its_first_context_only_if_asked(longrope):
    report = json.loads(millrace("inspect", longrope, "--json"))
    assert (report["default_context"], report["max_context"]) == (32, 256)
    bench = ("bench", longrope, "--device", "cpu", "--prompt", 40, "--generate", 2, "--json")
    assert "context" in refusal(*bench)
    assert json.loads(millrace(*bench, "--context", 64))["prompt"] == 40


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 5}}}, "per_layer_config"),
        ("gemma4", {"enable_moe_block": True}, "num_experts is missing"),
        ("gemma4", {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 9}, "is 9"),
        ("gemma3", {"rope_parameters": {"rope_type": "default"}}, "keyed by the type"),
        ("gemma2", {"final_logit_softcapping": 0}, "final_logit_softcapping"),
        ("phi3", {"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor"),
        ("phi3", {"partial_rotary_factor": 0.33}, "partial_rotary_factor"),
        ("phi3", {"partial_rotary_factor": 1e30}, "partial_rotary_factor"),
        (
            "gemma4",
            {"rope_scaling": {"type": "proportional", "partial_rotary_factor": 1e30}},
            "partial_rotary_factor is 1e30",
        ),
        ("mixtral", {"num_experts_per_tok": 7}, "num_experts_per_tok is 7"),
        ("qwen3_moe", {"mlp_only_layers": ["0"]}, "mlp_only_layers"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob is true"),
        ("deepseek_v3", {"scoring_func": "softmax"}, 'one of ["sigmoid"]'),
        ("deepseek_v3", {"n_group": 3}, "n_group is 3"),
        ("deepseek_v3", {"n_routed_experts": 0}, "n_routed_experts is 0"),
        ("glm4_moe_lite", {"partial_rotary_factor": 0.5}, "qk_rope_head_dim"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense", "hash"]}, "dense or sparse"),
        ("mistral4", {"n_group": 2}, "n_group is 2"),
        ("nemotron_h", {"hybrid_override_pattern": "ME*X"}, "M, *, E or -"),
        ("nemotron_h", {"num_hidden_layers": 3}, "num_hidden_layers is 3"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron_h", {"n_groups": 4}, "n_groups is 4"),
        ("nemotron_h", {"time_step_limit": [1, 0]}, "time_step_limit"),
        ("lfm2", {"layer_types": ["conv", WINDOWED]}, "full_attention or conv"),
        ("laguna", {"moe_router_logit_softcapping": 30}, "moe_router_logit_softcapping"),
        ("laguna", {"num_attention_heads_per_layer": [6]}, "num_attention_heads_per_layer"),
        ("gemma4_unified", {"hidden_size_per_layer_input": 8}, "hidden_size_per_layer_input"),
        (
            "mistral3",
            {"inner": "qwen3"},
            "within mistral3: mistral, ministral, ministral3, mistral4",
        ),
        ("gpt_oss", {"swiglu_limit": 9}, "swiglu_limit"),
        ("qwen3_5", {"linear_num_key_heads": 2}, "linear_num_key_heads"),
        ("qwen3_5", {"layer_types": [WINDOWED, FULL]}, "linear_attention"),
        ("qwen3_5", {"linear_key_head_dim": 20}, "--device cpu"),
    ],
)
def test_a_config_that_we_would_misread_is_refused(family, changes, words, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(families.config_of(family, **changes)))
    report = json.loads(millrace("inspect", tmp_path, "--json", "--device", "cuda"))
    assert not report["supported"] and words in report["reason"]


@pytest.mark.parametrize("case", CASES)
def test_random_weights_run_from_the_config_alone(case, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(families.config_of(**CASES[case])))
    workload = ("--prompt", 24, "--generate", 3, "--repeats", 1, "--json", "--device", "cpu")
    report = json.loads(millrace("bench", tmp_path, "--random-weights", *workload))
    step = json.loads(millrace("inspect", tmp_path, "--json"))["step_weight_bytes"]
    assert report["bytes_per_step"] > step > 0


@pytest.mark.parametrize("name", ["gpt-oss-20b", "Gemma-4-26B-A4B-NVFP4", "Qwen3.5-35B-A3B"])
def test_random_weights_spread_the_tokens_over_the_experts(name, tmp_path):
    """The benchmark's models at their full depth, but narrow."""
    config = json.loads((ROOT / "bench/models" / name / "config.json").read_text())
    text = config.get("text_config", config)
    narrow = dict(hidden_size=128, intermediate_size=32, moe_intermediate_size=32, vocab_size=4096)
    narrow |= dict(num_attention_heads=2, num_key_value_heads=2, head_dim=16, global_head_dim=16)
    narrow |= dict(linear_num_key_heads=1, linear_num_value_heads=1, linear_key_head_dim=16)
    text |= narrow | {"shared_expert_intermediate_size": 32, "max_position_embeddings": 1024}
    (tmp_path / "config.json").write_text(json.dumps(config))
    workload = ("--prompt", 512, "--prefill-chunk", 512, "--generate", 2, "--repeats", 1)
    report = millrace("bench", tmp_path, "--random-weights", *workload, "--json", "--device", "cpu")
    assert 1 < json.loads(report)["busiest_expert"] <= 4


def test_the_busiest_experts_load_is_counted(device, kernel_cache, tmp_path):
    config = families.config_of("gpt_oss")
    tensors = oracle.random_tensors(config)
    tensors["model.layers.1.mlp.router.bias"][4] = 100  # every token chooses it, and one more
    oracle.write_checkpoint(tmp_path, config, tensors)
    options = ("--device", device, "--cache-dir", kernel_cache, "--tuning", "off", "--json")
    report = millrace("bench", tmp_path, "--prompt", 40, "--generate", 2, "--repeats", 1, *options)
    assert json.loads(report)["busiest_expert"] == 6 / 2
