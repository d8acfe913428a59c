"""What a config comes to: RoPE's frequencies, cache groups, end tokens and default sampling."""

import json

import numpy as np
import oracle
import pytest
from support import BUILD, millrace

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 8192}
YARN = {"type": "yarn", "factor": 4.0, ORIGINAL: 32768}


@pytest.fixture
def facts(tmp_path):
    def read(config, generation=None):
        (tmp_path / "config.json").write_text(json.dumps(config))
        if generation is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return json.loads(millrace(tmp_path, program=BUILD / "tests" / "model_facts"))

    return read


@pytest.mark.parametrize(
    "settings",
    [
        dict(rope_theta=1e4, head_dim=96),
        dict(rope_theta=1000000, head_dim=128),
        dict(rope_theta=5e5, head_dim=128, rope_scaling=LLAMA3 | {"factor": 8.0}),
        dict(rope_theta=5e5, head_dim=64, rope_scaling=LLAMA3 | {"factor": 32.0}),
        dict(rope_theta=1e6, head_dim=256, rope_scaling={"type": "linear", "factor": 3}),
        dict(rope_theta=1e6, head_dim=128, rope_scaling=YARN),
        dict(rope_theta=1.5e5, rope_scaling=YARN | {"factor": 32.0, "truncate": False}),
        dict(rope_scaling=YARN | {"factor": None, "attention_factor": 1.5}),
        dict(rope_scaling=YARN, **{ORIGINAL: 1024}),
        dict(rope_theta=10.0, rope_parameters={"rope_type": "default", "rope_theta": 3e4}),
        dict(rope_parameters={"rope_theta": 3e4}, rope_scaling={"type": "linear", "factor": 2.0}),
    ],
)
def test_rope_rounds_as_transformers_does(facts, settings):
    from transformers import AutoConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    config = oracle.tiny_config(max_position_embeddings=131072, **settings)
    ours = facts(config)
    theirs = LlamaRotaryEmbedding(AutoConfig.for_model(**json.loads(json.dumps(config))))
    assert np.float32(ours["gain"]) == np.float32(theirs.attention_scaling)

    # PyTorch's vector pow() now and then misses the nearest float, in a way that depends on the
    # processor. Arithmetic in doubles, rounded at the end, would differ in a quarter of these.
    frequencies, expected = np.float32(ours["frequencies"]), theirs.inv_freq.numpy()
    np.testing.assert_array_max_ulp(frequencies, expected, 2)
    assert np.mean(frequencies != expected) <= 1 / 16


def test_layers_with_one_window_share_pages(facts):
    types = ["sliding_attention", "full_attention", "sliding_attention"]
    config = oracle.tiny_config("mistral", num_hidden_layers=3, layer_types=types, sliding_window=9)
    size = 2 * 2 * 16 * 64 * 2
    assert facts(config)["layers"] == [[0, 9, 0, 2 * size], [1, 0, 0, size], [0, 9, size, 2 * size]]
    whole = facts(config | {"max_position_embeddings": 9})["layers"]
    assert whole == [[0, 0, i * size, 3 * size] for i in range(3)]


def test_end_tokens_come_from_both_files(facts):
    assert facts(oracle.tiny_config(eos_token_id=None))["end_tokens"] == []
    generation = {"eos_token_id": [7, 5, 7, oracle.VOCABULARY]}
    assert facts(oracle.tiny_config(eos_token_id=0), generation)["end_tokens"] == [0, 7, 5]


def test_default_sampling(facts):
    config = oracle.tiny_config()
    assert facts(config)["sampling"] == [0, 0, 0, 0, 0]
    settings = dict(temperature=0.7, top_k=20, top_p=0.8, min_p=0.1, repetition_penalty=1.05)
    assert facts(config, settings | {"do_sample": True})["sampling"] == list(settings.values())
    assert facts(config, settings)["sampling"][0] == 0
    assert facts(config, {"do_sample": True, "top_k": None})["sampling"] == [1, 0, 0, 0, 0]
