"""What a config comes to: RoPE's frequencies, cache groups, end tokens and default sampling."""

import json
import math

import numpy as np
import pytest
from millrace import Chat, Engine
from support import BUILD, millrace, oracle, refusal
from support.serving import TEMPLATE, write_scripted_model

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


END = "<end 2>"
PAST_THE_END = {"<weather>": ["Sunny.", END, " And past the end."]}


@pytest.mark.parametrize(
    ("name", "token", "ends"),
    [
        ("tokenizer_config.json", END, True),
        ("tokenizer_config.json", {"__type": "AddedToken", "content": END}, True),
        ("special_tokens_map.json", {"content": END}, True),
        ("tokenizer_config.json", None, False),
        ("tokenizer_config.json", "<beyond the logits>", False),
    ],
)
def test_the_tokenizers_end_token_ends_a_reply_too(tmp_path, name, token, ends):
    write_scripted_model(tmp_path, PAST_THE_END)
    (tmp_path / "generation_config.json").write_text("{}")
    (tmp_path / name).write_text(json.dumps({"eos_token": token}))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    with Engine(tmp_path, device="cpu") as engine:
        chat = Chat([{"role": "user", "content": "<weather>"}])
        replies = engine.generate("<weather>"), engine.generate(chat)
    for reply in replies:
        assert reply.text == ("Sunny." if ends else "Sunny. And past the end.")
        assert reply.finish_reason == "stop"


def test_default_sampling(facts):
    config = oracle.tiny_config()
    assert facts(config)["sampling"] == [0, 0, 0, 0, 0]
    settings = dict(temperature=0.7, top_k=20, top_p=0.8, min_p=0.1, repetition_penalty=1.05)
    assert facts(config, settings | {"do_sample": True})["sampling"] == list(settings.values())
    assert facts(config, settings)["sampling"][0] == 0
    assert facts(config, {"do_sample": True, "top_k": None})["sampling"] == [1, 0, 0, 0, 0]
    assert 0 < facts(config, {"top_p": 0})["sampling"][2] < 1e-30


def test_bans_stops_and_lengths_come_from_whichever_file_transformers_reads(facts):
    settings = {
        "suppress_tokens": [3, oracle.VOCABULARY],
        "bad_words_ids": [[9], [4]],
        "stop_strings": ["\u00e9nd", "##"],
        "max_new_tokens": 77,
    }

    def obeyed(*files):
        read = facts(*files)
        return read["banned"], read["stop"], read["max_tokens"]

    config = oracle.tiny_config(eos_token_id=4)
    inner = config | {"model_type": "gemma3_text"} | settings
    wrapped = {"model_type": "gemma3", "text_config": inner, "stop_strings": None}
    expected = [3, 9], settings["stop_strings"], 77
    assert obeyed(config | settings) == obeyed(wrapped) == obeyed(config, settings) == expected
    assert obeyed(config | settings, {"stop_strings": "one"}) == ([], ["one"], 0)


# ---- Refusals ----


@pytest.fixture
def refusal_of(tmp_path):
    def read(config, generation=None):
        (tmp_path / "config.json").write_text(json.dumps(config))
        if generation is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return refusal(tmp_path, program=BUILD / "tests" / "model_facts")

    return read


OBEYED = """bad_words_ids do_sample eos_token_id max_new_tokens min_p repetition_penalty
    stop_strings suppress_tokens temperature top_k top_p"""
REFUSED = {
    "begin_suppress_tokens": [5],
    "constraints": [{}],
    "dola_layers": "high",
    "encoder_no_repeat_ngram_size": 2,
    "encoder_repetition_penalty": 1.1,
    "epsilon_cutoff": 3e-4,
    "eta_cutoff": 3e-4,
    "exponential_decay_length_penalty": [5, 1.1],
    "force_words_ids": [[5]],
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 0,
    "guidance_scale": 1.5,
    "max_time": 10,
    "min_length": 20,
    "min_new_tokens": 1,
    "no_repeat_ngram_size": 3,
    "num_beams": 4,
    "penalty_alpha": 0.6,
    "sequence_bias": [[[5], 2.0]],
    "token_healing": True,
    "top_h": 0.4,
    "typical_p": 0.9,
    "watermarking_config": {"bias": 2.0},
}
# These choose how a reply is computed or returned, belong to beam search or to encoders, or, like
# max_length, are the context's business.
HARMLESS = """assistant_ bos_token_id cache_ compile_config continuous_batching_config
    decoder_start_token_id disable_compile diversity_penalty early_stopping is_assistant
    length_penalty low_memory max_cache_len max_length max_matching_ngram_size num_assistant_
    num_beam_groups num_return_sequences output_ pad_token_id prefill_chunk_size prompt_lookup_
    remove_invalid_values renormalize_logits return_dict_ speculation_type target_lookbehind
    transformers_version use_cache use_mtp _"""


def test_every_generation_setting_is_accounted_for_and_harmless_by_default(facts):
    from transformers import GenerationConfig

    known = {*OBEYED.split(), *REFUSED}
    others = vars(GenerationConfig()).keys() - known
    assert [key for key in others if not key.startswith(tuple(HARMLESS.split()))] == []
    for sampling in False, True:
        defaults = GenerationConfig._get_default_generation_params() | {"do_sample": sampling}
        assert facts(oracle.tiny_config(), defaults | {"sequence_bias": []})["banned"] == []


@pytest.mark.parametrize(("key", "value"), [*REFUSED.items(), ("bad_words_ids", [[5], [6, 7]])])
def test_a_generation_setting_that_is_not_implemented(refusal_of, key, value):
    settings = {key: value, "do_sample": key != "penalty_alpha"}
    assert f"config.json: {key} is" in refusal_of(oracle.tiny_config(**settings))
    message = refusal_of(oracle.tiny_config(), settings)
    assert f"generation_config.json: {key} is" in message and "remove" in message


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, {"a": 1}], ids=str)
def test_a_generation_setting_of_the_wrong_kind(refusal_of, value):
    for key in OBEYED.split():
        assert f"{key} is {json.dumps(value)}" in refusal_of(oracle.tiny_config(), {key: value})


def leaves(value, path=()):
    """The path to every member of a config, and to the first item of every list."""
    members = value.items() if isinstance(value, dict) else []
    for key, member in [(0, value[0])] if isinstance(value, list) else members:
        yield (*path, key)
        yield from leaves(member, (*path, key))


def with_value(config, path, value):
    place = config = json.loads(json.dumps(config))
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    return config


ARGUMENTS = {"type": "int", "num_bits": 8, "symmetric": True, "strategy": "tensor", "group_size": 0}
SKIPPED = {"modules_to_not_convert": ["lm_head"]}
READ_IN_FULL = [
    {
        "architectures": ["Phi3ForCausalLM"],
        "model_type": "phi3",
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
        "sliding_window": 9,
        "tie_word_embeddings": False,
        "rope_scaling": {"type": "longrope", "short_factor": [1] * 32, "long_factor": [2] * 32},
    },
    {"rope_scaling": YARN | {"beta_fast": 32, "mscale": 1, "truncate": True}},
    *(
        {"quantization_config": {"quant_method": method} | settings}
        for method, settings in {
            "awq": SKIPPED | {"bits": 4, "group_size": 8, "backend": "autoawq"},
            "bitsandbytes": {"load_in_8bit": True, "llm_int8_skip_modules": ["lm_head"]},
            "compressed-tensors": {
                "ignore": ["lm_head"],
                "config_groups": {
                    "W8A8": ["Linear"],
                    "own": {
                        "targets": ["Linear"],
                        "weights": ARGUMENTS | {"actorder": "weight"},
                        "input_activations": ARGUMENTS | {"dynamic": False},
                    },
                },
            },
            "fbgemm_fp8": SKIPPED | {"activation_scale_ub": 1200.0},
            "fp8": SKIPPED | {"weight_block_size": [8, 8], "ignored_layers": ["lm_head"]},
            "gptq": {
                "sym": True,
                "desc_act": False,
                "lm_head": False,
                "dynamic": {"+:.*up_proj": {"bits": 8}},
                "modules_in_block_to_quantize": [["mlp.up_proj"]],
            },
            "mlx": {"bits": 4, "model.layers.0.mlp.up_proj": {"bits": 8}},
            "modelopt": {"ignore": ["lm_head"], "quantized_layers": {"a": {"quant_algo": "FP8"}}},
            "mxfp4": SKIPPED,
        }.items()
    ),
]


@pytest.mark.parametrize("settings", READ_IN_FULL)
def test_nan_and_infinity_are_refused_by_name_wherever_they_are_read(facts, refusal_of, settings):
    config = oracle.tiny_config() | settings
    assert facts(config | {"initializer_range": math.nan, "limits": [0, math.inf]}) == facts(config)
    for path in leaves(settings):
        *_, parent, key = "", *(key for key in path if isinstance(key, str))
        for value in math.nan, math.inf:
            message = refusal_of(with_value(config, path, value))
            assert key in message or parent in ("dynamic", "quantized_layers"), (path, message)
