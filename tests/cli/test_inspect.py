"""`millrace inspect`: its figures, and its verdict on every published config that we have."""

import json
import math
import shutil

import pytest
from support import ROOT, millrace, oracle, refusal

REFUSED = ("deepseek_v4", "glm_image", "glm_moe_dsa", "kimi_k25", "minimax_m2")

# Llama-3.1-8B, which has 8,030,261,248 parameters.
LARGE = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


def inspect(folder, *options):
    return json.loads(millrace("inspect", folder, "--json", *options))


@pytest.fixture
def lone_config(tmp_path):
    def write(**changes):
        (tmp_path / "config.json").write_text(json.dumps(LARGE | changes))
        return tmp_path

    return write


def test_figures_from_a_config_alone(lone_config):
    folder = lone_config()
    report = inspect(folder, "--context", 8192)
    assert (report["supported"], report["reason"]) == (True, None)
    assert report["parameters"] == 8_030_261_248
    assert report["weight_bytes"] == 2 * report["parameters"]
    assert report["step_weight_bytes"] == report["weight_bytes"] - 2 * 128256 * 4096
    assert report["kv_bytes_per_token"] == 32 * 2 * 8 * 128 * 2
    assert report["memory_bytes"] == report["weight_bytes"] + 2**30
    assert "8.03 billion" in millrace("inspect", folder)


def test_figures_follow_the_options(lone_config):
    folder = lone_config()
    assert inspect(folder, "--kv-dtype", "fp8")["kv_bytes_per_token"] == 2**16
    assert inspect(folder, "--device", "cpu")["kv_bytes_per_token"] == 2**18
    formats = inspect(folder, "--quantize", "fp8")["formats"]
    assert formats.pop("bf16") == 2 * 2 * 128256 * 4096  # the embedding and the head
    assert sum(formats.values()) == pytest.approx(8_030_261_248 - 2 * 128256 * 4096, rel=0.01)


@pytest.mark.parametrize(
    ("changes", "options", "word"),
    [
        ({"model_type": "rwkv"}, (), "rwkv"),
        ({"head_dim": 72}, ("--device", "cuda"), "--device cpu"),
        ({}, ("--memory", "8G"), "memory"),
        ({}, ("--context", 131073), "131072"),
    ],
)
def test_reasons(lone_config, changes, options, word):
    report = inspect(lone_config(**changes), *options)
    assert not report["supported"] and word in report["reason"]
    assert {"parameters", "weight_bytes", "kv_bytes_per_token"} <= report.keys()


def test_options_that_an_engine_refuses_get_no_verdict(lone_config):
    assert "block_size is 8192" in refusal("inspect", lone_config(), "--block-size", 8192)


def test_windows_and_stretched_contexts(lone_config):
    assert inspect(lone_config(model_type="mistral"))["window"] == 4096
    assert inspect(lone_config(model_type="mistral", sliding_window=131072))["window"] == 0
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    folder = lone_config(max_position_embeddings=32768, rope_scaling=yarn)
    assert inspect(folder)["max_context"] == 131072


def test_a_window_counts_if_a_later_layer_stretches_the_context_past_it(lone_config):
    folder = lone_config(
        model_type="gemma3_text",
        num_hidden_layers=12,
        max_position_embeddings=4096,
        sliding_window=4096,
        rope_scaling={"rope_type": "yarn", "factor": 4.0},
    )
    report = inspect(folder)
    assert (report["max_context"], report["windowed_layers"]) == (16384, 10)


def test_a_step_reads_only_the_chosen_experts():
    report = inspect(ROOT / "bench/models/Qwen3-30B-A3B")
    idle = 48 * (128 - 8) * 3 * 2048 * 768 + 151936 * 2048
    assert report["step_weight_bytes"] == 2 * (report["parameters"] - idle)
    assert (report["experts"], report["experts_per_token"], report["expert_size"]) == (128, 8, 768)


def test_a_cache_is_sized_by_each_kind_of_layer():
    windowed, full = 25 * 2 * 8 * 256 * 2, 5 * 2 * 2 * 512 * 2
    report = inspect(ROOT / "bench/models/Gemma-4-26B-A4B-NVFP4", "--context", 32768)
    assert report["kv_bytes_per_token"] == windowed + full
    assert report["kv_bytes"] == (1024 + 16) * windowed + 32768 * full

    report = inspect(ROOT / "bench/models/Qwen3.5-35B-A3B")  # with MTP, and two states a page
    assert report["kv_bytes_per_token"] == 11 * 2 * 2 * 256 * 2 + 2 * 2048 * 2 // 16
    report = inspect(ROOT / "bench/models/Qwen3.5-35B-A3B", "--speculate", "off")
    assert report["kv_bytes_per_token"] == 10 * 2 * 2 * 256 * 2
    matrices, window, logs = 32 * 128 * 128, 4 * (16 + 16 + 32) * 128, 32 * (16 + 7 * 256)
    assert report["state_bytes"] == 30 * 4 * (matrices + window + logs)


@pytest.mark.parametrize(
    ("ours", "published"),
    [
        ("Qwen3-30B-A3B", "Qwen--Qwen3-30B-A3B"),
        ("gpt-oss-20b", "openai--gpt-oss-20b"),
        ("Gemma-4-26B-A4B-NVFP4", "nvidia--Gemma-4-26B-A4B-NVFP4"),
        ("Qwen3.5-35B-A3B", "Qwen--Qwen3.5-35B-A3B"),
        ("Qwen3-30B-A3B-FP8", "Qwen--Qwen3-30B-A3B-FP8"),
        ("Qwen3.6-27B-FP8", "Qwen--Qwen3.6-27B-FP8"),
        ("Qwen3.6-35B-A3B-NVFP4", "nvidia--Qwen3.6-35B-A3B-NVFP4"),
        ("GLM-4.7-Flash", "zai-org--GLM-4.7-Flash"),
        ("Nemotron-3-Nano-30B-A3B", "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
    ],
)
def test_the_benchmarks_shapes_are_the_published_ones(ours, published, shared_data):
    (folder,) = shared_data.glob(f"*configs/{published}")
    assert inspect(ROOT / "bench/models" / ours) == inspect(folder)


def test_stored_weights_are_measured_and_checked(tmp_path):
    config = oracle.tiny_config("qwen2", "float16", tie_word_embeddings=True)
    tensors = oracle.random_tensors(config)
    parameters = sum(tensor.numel() for tensor in tensors.values())
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    oracle.write_checkpoint(tmp_path, config | {"torch_dtype": "float32"}, tensors)
    report = inspect(tmp_path)
    assert (report["parameters"], report["weight_bytes"]) == (parameters, 2 * parameters)
    assert (report["tied_head"], report["activation_dtype"]) == (True, "f16")

    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2])
    assert "truncated" in inspect(tmp_path)["reason"]


@pytest.fixture
def with_text(tmp_path):
    return shutil.copytree(ROOT / "tests" / "fuzz" / "model", tmp_path / "model")


def test_a_model_without_a_template_or_tokenizer_runs_and_says_what_it_takes(with_text):
    for takes, has, next_to_go in [
        ("chats and raw prompts", [True, True], "chat_template.jinja"),
        ("raw prompts only", [True, False], "tokenizer.json"),
        ("token ids only: tokenizer.json is missing", [False, False], "config.json"),
    ]:
        report = inspect(with_text)
        assert [report["has_tokenizer"], report["has_chat_template"]] == has
        assert report["supported"] and takes in millrace("inspect", with_text)
        (with_text / next_to_go).unlink()


@pytest.mark.parametrize("name", ["tokenizer.model", "vocab.json", "tekken.json"])
def test_a_tokenizer_in_another_format_is_named_with_the_remedy(with_text, name):
    (with_text / "tokenizer.json").rename(with_text / name)
    report = inspect(with_text)
    assert not report["supported"] and not report["has_tokenizer"] and report["parameters"]
    assert name in report["reason"] and "save_pretrained" in report["reason"]
    assert f"supported    no: {report['reason']}" in millrace("inspect", with_text)


@pytest.mark.parametrize(
    ("name", "text", "word"),
    [
        ("tokenizer.json", '{"model": {"vocab": {"a', "tokenizer.json"),
        ("tokenizer_config.json", '{"eos_token": 5}', "eos_token"),
        ("chat_template.jinja", "{% if %}", "template"),
    ],
)
def test_text_that_cannot_be_used_is_the_reason(with_text, name, text, word):
    (with_text / name).write_text(text)
    assert word in inspect(with_text)["reason"]


def with_inputs(bits, kind, strategy, **inputs):
    weights = {"num_bits": bits, "type": kind, "strategy": "group", "group_size": 32}
    group = {"targets": ["Linear"], "weights": weights}
    group["input_activations"] = weights | {"strategy": strategy, "dynamic": True} | inputs
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}}


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "outliers"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "weight_block_size"),
        ({"quant_method": "compressed-tensors", "config_groups": {"MXFP4": ["Linear"]}}, "input_"),
        (with_inputs(4, "float", "group"), "input_activations"),
        (with_inputs(8, "int", "token", symmetric=False), "input_activations"),
        (with_inputs(8, "int", "token"), None),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, None),
        ({"quant_method": "fp8", "weight_block_size": [64, 64], "activation_scheme": "none"}, None),
    ],
)
def test_the_checkpoints_activations_are_followed_or_refused(lone_config, settings, word):
    folder = lone_config(quantization_config=settings, num_hidden_layers=1)
    assert inspect(folder)["reason"] is None
    reason = inspect(folder, "--activations", "checkpoint")["reason"]
    assert word in reason if word else reason is None


def test_a_folder_without_a_config_is_a_failure(tmp_path):
    assert "config.json" in refusal("inspect", tmp_path)


def test_every_published_config_gets_the_right_verdict(shared_data):
    folders = sorted(shared_data.glob("*configs/*"))
    assert folders
    for folder in folders:
        config, report = json.loads((folder / "config.json").read_text()), inspect(folder)
        if config["model_type"] in REFUSED:
            assert not report["supported"] and config["model_type"] in report["reason"], folder
            continue
        assert report["supported"], (folder, report["reason"])
        if config["model_type"] == "qwen2_5_vl":  # whose config is flat
            config["model_type"] += "_text"
        if config["model_type"] == "laguna":  # transformers fails on this stray number
            del config["rope_parameters"]["original_max_position_embeddings"]
        shapes = oracle.parameter_shapes(config)
        assert report["parameters"] == sum(map(math.prod, shapes.values())), folder
