"""EAGLE-3 gives its oracle's logits, in both layouts and with every switch, or is refused."""

import functools

import pytest
from support import draft_folders, drafting, eagle, oracle
from support.draft_folders import finite_error, first_logits, inspect, refusal, write_config
from support.eagle import STATES, Eagle
from support.oracle import ABSENT, VOCABULARY

REDUCED = {"draft_vocab_size": 301}
BOTH_TABLES = ("lm_head", "embed_tokens")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}
SLIDES = {"sliding_window": 27, "layer_types": ["sliding_attention"]}

# The target's family and layers, the drafts in a round, and the drafter.
VARIANTS = {
    "flat": ("llama", 8, 4, Eagle("flat", REDUCED)),
    "flat-switches": (
        "gemma3_text",
        3,
        3,
        Eagle(
            "flat",
            {"eagle_config": {STATES: [0, 1, 3], "norm_before_fc": True}, "norm_output": True},
            {"attention_bias": True, "mlp_bias": True, "rope_scaling": YARN},
            tables=(),
        ),
    ),
    "llama-narrow-sliding": (
        "qwen3",
        3,
        3,
        Eagle(
            "llama",
            REDUCED | {STATES: [1, 2], "norm_before_residual": True, "target_hidden_size": 168},
            SLIDES | {"hidden_size": 104},
            BOTH_TABLES,
        ),
    ),
    "qwen3-on-a-hybrid": (
        "qwen3_5_text",
        2,
        2,
        Eagle(
            "qwen3",
            {"draft_vocab_size": VOCABULARY, STATES: [0, 1, 2], "fc_norm": True},
            tables=BOTH_TABLES,
        ),
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_draft_has_the_logits_of_the_oracle(variant, device, kernel_cache, tmp_path):
    family, n_layers, k, drafter = VARIANTS[variant]
    target = eagle.make_target(tmp_path / "target", family, num_hidden_layers=n_layers)
    make_oracle = functools.partial(eagle.make_oracle, target, drafter)
    folder = drafter.write(tmp_path / "drafter")
    drafting.check_drafter(target, make_oracle, device, kernel_cache, draft=folder, draft_tokens=k)


# ---- How it is stored ----------------------------------------------------------------------------

USUAL = Eagle("flat", REDUCED | {STATES: [0, 1, 2]}, {"hidden_size": 128, "intermediate_size": 128})


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return oracle.make_checkpoint(folder, hidden_size=128, num_attention_heads=4)


@pytest.fixture(scope="module")
def usual_logits(target, tmp_path_factory):
    return first_logits(target, USUAL.write(tmp_path_factory.mktemp("usual")))


@pytest.mark.parametrize("dialect", ["fp8-block", "gptq-v1", "ct-w4a16"])
def test_the_drafter_may_be_quantised(dialect, target, tmp_path):
    endings = ("_proj.weight", "fc.weight")
    draft_folders.check_quantised(target, tmp_path, dialect, USUAL.config, USUAL.tensors, endings)


def test_quantize_covers_the_drafter(target, usual_logits, tmp_path):
    folder = USUAL.write(tmp_path)
    plain, small = (inspect(target, folder, *options) for options in ((), ("--quantize", "fp8")))
    assert small["drafter_bytes"] < 0.65 * plain["drafter_bytes"]
    assert 1e-3 < finite_error(first_logits(target, folder, quantize=1), usual_logits) < 0.5


@pytest.mark.parametrize("name", ["Eagle3LlamaForCausalLM", "LlamaForCausalLM"])
def test_other_spellings_give_the_same_logits(name, target, usual_logits, tmp_path):
    """With a copy of the target's embedding, which takes no memory, and what training leaves."""
    from safetensors.torch import load_file

    table = load_file(target / "model.safetensors")["model.embed_tokens.weight"]
    tensors = {name.replace("midlayer.", "layers.0."): t for name, t in USUAL.tensors.items()}
    tensors |= {"d2t": tensors["d2t"].int(), "embed_tokens.weight": table}
    tensors["verifier_norm.weight"] = tensors["norm.weight"].clone()
    keys = {"architectures": [name], "tie_word_embeddings": True, "sliding_window": 5}
    folder = oracle.write_checkpoint(tmp_path, USUAL.config | keys, tensors)
    assert (first_logits(target, folder) == usual_logits).all()
    own = (tensor for name, tensor in tensors.items() if name.startswith(("la", "lm", "fc", "no")))
    assert inspect(target, folder)["drafter_bytes"] == sum(t.nbytes for t in own) + 4 * 301


def test_random_weights_draft(device, kernel_cache, target, tmp_path):
    draft_folders.check_random_weights(
        target, write_config(tmp_path, USUAL.config), device, kernel_cache
    )


# ---- Refusals ------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_hidden_layers": 2}, "num_hidden_layers is 2, which is not supported"),
        ({"logit_scale": 0.5}, "logit_scale is 0.5, which is not supported"),
        ({"bias": True}, "bias is true, which is not supported"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state is false"),
        ({"eagle_config": {"use_last_layernorm": False}}, "use_last_layernorm is false"),
        ({"eagle_config": {"parallel_draft_step": 4}}, "parallel_draft_step is 4"),
        ({"eagle_config": []}, "eagle_config is [], but should be an object"),
        ({"fc_norm": True, "norm_before_fc": True}, "should be false with norm_before_fc"),
        ({"norm_output": "yes"}, 'norm_output is "yes", but should be true or false'),
        ({"use_sliding_window": True}, "use_sliding_window is true, which is not supported"),
        ({"layer_types": ["linear_attention"]}, "layer_types is"),
        ({"layer_types": ["sliding_attention"]}, "sliding_window is missing"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, 'rope_type is "dynamic"'),
        ({"draft_vocab_size": VOCABULARY + 1}, "draft_vocab_size is 1004, but should be"),
        ({STATES: [1, 0, 2]}, "increasing layer numbers"),
        ({STATES: [-1, 0, 2]}, "increasing layer numbers"),
        ({STATES: list(range(17))}, "a list of up to 16"),
        ({STATES: [0, 1, 3]}, "has 3, but the model has only 2 layers"),
        ({STATES: ABSENT}, "the model's 2 layers are too few for the default"),
        ({"hidden_size": 96}, "whose hidden_size is 96, but this model's is 128"),
        ({"target_hidden_size": 96}, "whose hidden_size is 96, but this model's is 128"),
        ({"vocab_size": 1000}, "whose vocab_size is 1000, but this model's is 1003"),
        ({"speculators_model_type": "eagle3"}, "transformer_layer_config is missing"),
        (Eagle("mistral", REDUCED).config, 'model_type is "mistral", which is not supported'),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_name(keys, message, target, tmp_path):
    assert message in refusal(target, write_config(tmp_path, USUAL.config | keys))


def with_offset(index, value):
    def change(d2t):
        d2t[index] = value(d2t)
        return d2t

    return change


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("d2t", with_offset(7, lambda _: -8), "d2t[7] is -8, which names a token outside"),
        ("d2t", with_offset(7, lambda _: VOCABULARY - 7), "d2t[7] is 996, which names a token"),
        ("d2t", with_offset(7, lambda _: 2**63 - 1), "d2t[7] is 9223372036854775807, which"),
        ("d2t", with_offset(7, lambda d2t: d2t[6] - 1), " twice"),
        ("d2t", lambda d2t: d2t.float(), "calls for 32- or 64-bit integers of shape [301]"),
        ("d2t", lambda d2t: d2t[1:], "d2t is I64 of shape [300]"),
        ("d2t", lambda _: ABSENT, "the checkpoint lacks d2t"),
        ("lm_head.weight", lambda _: ABSENT, "lm_head"),
        ("input_norm.weight", lambda norm: norm, "holds input_norm.weight"),
    ],
)
def test_a_bad_tensor_is_named(name, change, message, target, tmp_path):
    tensor = change(USUAL.tensors.get(name, USUAL.tensors["norm.weight"]).clone())
    tensors = draft_folders.without_absent(USUAL.tensors | {name: tensor})
    assert message in refusal(target, oracle.write_checkpoint(tmp_path, USUAL.config, tensors))
