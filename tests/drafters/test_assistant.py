"""Gemma 4's assistants give transformers' logits, from the target's KV cache, or are refused."""

import functools
import json

import pytest
from support import assistant, draft_folders, drafting, families, oracle
from support.assistant import CENTROIDS, FULL, SLIDING
from support.draft_folders import finite_error, first_logits, inspect, refusal, write_config
from support.oracle import ABSENT

# Like E2B: the last two layers read the KV of the two before, which are not the first of a type.
SHARED_KV = {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL] * 3,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": oracle.VOCABULARY,
}
# Like 31B: in the full layers, one projection gives fewer keys and values.
KEYS_AS_VALUES = {
    "num_hidden_layers": 3,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "sliding_window": 33,
}

# The target and its settings, the drafts in a round, and the assistant's settings. Every window is
# shorter than the longest context.
VARIANTS = {
    "centroids": ("gemma4", SHARED_KV, 4, CENTROIDS),
    "dense-head": ("gemma4_text", KEYS_AS_VALUES, 3, {}),
    "untied-shorter-window": (
        "gemma4_text",
        {},
        2,
        CENTROIDS | {"tie_word_embeddings": False, "text": {"sliding_window": 6}},
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_draft_has_the_logits_of_the_oracle(variant, device, kernel_cache, tmp_path):
    family, settings, k, keys = VARIANTS[variant]
    target = families.make_checkpoint(tmp_path / "target", family, **settings)
    config = assistant.config_for(families.config_of(family, **settings), **keys)
    folder = assistant.write_checkpoint(tmp_path / "assistant", config)
    make_oracle = functools.partial(assistant.make_oracle, target, folder)
    drafting.check_drafter(target, make_oracle, device, kernel_cache, draft=folder, draft_tokens=k)


# ---- How it is stored ----------------------------------------------------------------------------

TARGET = families.config_of("gemma4_text", hidden_size=128)
USUAL = assistant.config_for(TARGET, {"hidden_size": 128, "intermediate_size": 128}, **CENTROIDS)
FP8 = 1  # an mr_kv_dtype
ORDERING = "masked_embedding.token_ordering"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return oracle.write_checkpoint(
        tmp_path_factory.mktemp("target"), TARGET, oracle.random_tensors(TARGET)
    )


@pytest.fixture(scope="module")
def tensors():
    return assistant.random_tensors(USUAL)


@pytest.mark.parametrize("dialect", ["fp8-block", "awq"])
def test_the_assistant_may_be_quantised(dialect, target, tensors, tmp_path):
    endings = ("_proj.weight", "_projection.weight")
    draft_folders.check_quantised(target, tmp_path, dialect, USUAL, tensors, endings)


def test_an_fp8_cache_is_read_with_the_scales_of_the_target(target, tensors, tmp_path):
    """Powers of two change the stored codes, but hardly their values."""
    import torch

    scales = {
        f"model.layers.{layer}.self_attn.{part}_scale": torch.tensor(scale / (1 + layer))
        for layer in range(2)
        for part, scale in (("k", 1 / 16), ("v", 1 / 4))
    }
    scaled = oracle.write_checkpoint(
        tmp_path / "scaled", TARGET, oracle.random_tensors(TARGET) | scales
    )
    folder = oracle.write_checkpoint(tmp_path / "assistant", USUAL, tensors)
    ours, unscaled = (first_logits(model, folder, kv_dtype=FP8) for model in (scaled, target))
    assert 0 < finite_error(ours, unscaled) < finite_error(unscaled, first_logits(target, folder))


def test_layers_keep_their_type_when_a_window_covers_the_context(tensors, tmp_path):
    def logits(**keys):
        config = TARGET | {"sliding_window": 512} | keys
        model = oracle.write_checkpoint(tmp_path / "model", config, oracle.random_tensors(TARGET))
        own = USUAL | {"text_config": USUAL["text_config"] | {"sliding_window": 512}}
        return first_logits(model, oracle.write_checkpoint(tmp_path / "assistant", own, tensors))

    assert (logits(max_position_embeddings=512) == logits()).all()


def test_random_weights_draft(device, kernel_cache, target, tmp_path):
    draft_folders.check_random_weights(target, write_config(tmp_path, USUAL), device, kernel_cache)


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_the_published_assistant_fits_only_its_own_target(where, shared_data):
    folder = shared_data / "drafters" / "google--gemma-4-E2B-it-assistant"
    if not folder.exists():
        pytest.skip(f"{folder} is absent")
    own, other = (shared_data / "configs" / f"google--gemma-4-{n}-it" for n in ("E2B", "E4B"))
    report = inspect(own, folder, "--device", where)
    assert (report["supported"], report["drafter"]) == (True, "Gemma assistant")
    config = json.loads((folder / "config.json").read_text())
    parameters = sum(shape.numel() for shape in assistant.shapes_of(config).values())
    assert report["drafter_bytes"] == 2 * parameters + 2 * 262144  # the ordering takes 32 bits
    assert "whose hidden_size is 1536, but this model's is 2560" in refusal(other, folder)


# ---- Refusals ------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("keys", "text", "message"),
    [
        ({"text_config": ABSENT}, {}, "text_config is missing"),
        ({"num_centroids": 60}, {}, "num_centroids is 60, but should be a divisor of vocab_size"),
        ({"centroid_intermediate_top_k": 60}, {}, "should be at most num_centroids"),
        ({}, {"model_type": "gemma3_text"}, 'model_type is "gemma3_text"'),
        ({}, {"hidden_size_per_layer_input": 8}, "hidden_size_per_layer_input is 8, which is not"),
        ({}, {"enable_moe_block": True}, "enable_moe_block is true, which is not supported"),
        ({}, {"use_double_wide_mlp": True}, "use_double_wide_mlp is true, which is not supported"),
        ({}, {"final_logit_softcapping": 30}, "final_logit_softcapping is 30, which is not"),
        ({}, {"num_kv_shared_layers": 1}, "num_kv_shared_layers is 1, which is not supported"),
        ({}, {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is"),
        ({"backbone_hidden_size": 96}, {}, "whose hidden_size is 96, but this model's is 128"),
        ({}, {"vocab_size": 59}, "whose vocab_size is 59, but this model's is 1003"),
        ({}, {"head_dim": 32}, "sliding attention layers read 2 KV heads of size 32, but"),
        ({}, {"global_head_dim": 64}, "full attention layers read 2 KV heads of size 64, but"),
        ({}, {"num_key_value_heads": 4}, "read 4 KV heads of size 64, but the model's have 2"),
        ({}, {"sliding_window": 22}, "sliding_window is 22, but the model keeps only 21"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_name(keys, text, message, target, tmp_path):
    config = USUAL | {"text_config": USUAL["text_config"] | text} | keys
    assert message in refusal(target, write_config(tmp_path, config))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (families.config_of("gemma3_text"), "for Gemma 4, but the model is gemma3_text"),
        (TARGET | {"layer_types": [FULL] * 2}, "sliding attention layers, and the model has none"),
    ],
)
def test_another_kind_of_target_is_refused(config, message, tmp_path):
    model, folder = write_config(tmp_path / "model", config), write_config(tmp_path / "own", USUAL)
    assert message in refusal(model, folder)


@pytest.mark.parametrize(
    ("token", "message"),
    [
        (-1, f"{ORDERING}[3] is -1, which names a token outside the vocabulary of 1003"),
        (1003, f"{ORDERING}[3] is 1003, which names a token outside the vocabulary of 1003"),
        (0, f"{ORDERING} names token 0 twice"),
    ],
)
def test_a_bad_token_ordering_is_refused(token, message, target, tensors, tmp_path):
    ordering = tensors[ORDERING].clone()
    ordering[3] = token
    folder = oracle.write_checkpoint(tmp_path, USUAL, tensors | {ORDERING: ordering})
    assert message in refusal(target, folder)
