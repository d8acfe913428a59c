"""A damaged or foreign checkpoint gets one message that names the cause; an untidy one works."""

import json
import shutil
import struct

import numpy as np
import pytest
from support import has_gpu, oracle, refusal

IDS = oracle.random_ids(9)
SHARD = "model-00002-of-00003.safetensors"
INDEX = "model.safetensors.index.json"
NORM = "model.norm.weight"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"


@pytest.fixture(scope="module")
def tensors():
    return oracle.random_tensors(oracle.tiny_config())


@pytest.fixture
def single(tensors, tmp_path):
    return oracle.write_checkpoint(tmp_path / "single", oracle.tiny_config(), tensors)


@pytest.fixture
def sharded(tensors, tmp_path):
    return oracle.write_checkpoint(tmp_path / "sharded", oracle.tiny_config(), tensors, shards=3)


def logits(folder):
    return oracle.our_logits(folder, IDS, "--device", "cpu")


@pytest.fixture
def expected(single):
    return logits(single)


@pytest.fixture
def refuses(tmp_path):
    def check(folder, *words, options=("--device", "cpu")):
        (tmp_path / "ids.json").write_text(json.dumps(IDS))
        message = refusal("score", folder, "--ids", tmp_path / "ids.json", *options)
        assert message.count("\n") == 1, message
        assert all(word in message for word in words), message

    return check


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite_header(path, change):
    """`change` takes the header as a dict, and may return the new one's text."""
    data = path.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + length])
    text = (change(header) or json.dumps(header)).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data[8 + length :])


# ---- Files ----


def test_a_missing_shard(sharded, refuses):
    (sharded / SHARD).unlink()
    refuses(sharded, SHARD, "missing", "download")


def test_a_missing_index(sharded, refuses):
    (sharded / INDEX).unlink()
    refuses(sharded, INDEX, "missing")


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_shard(sharded, refuses, kept):
    (sharded / SHARD).write_bytes((sharded / SHARD).read_bytes()[:kept])
    refuses(sharded, SHARD, "truncated", "download it again")


@pytest.mark.parametrize(
    ("content", "word"),
    [(LFS_POINTER, "git lfs pull"), ("<!DOCTYPE html>", "web page"), ("x" * 99, "header")],
)
def test_something_else_in_place_of_a_shard(sharded, refuses, content, word):
    (sharded / SHARD).write_text(content)
    refuses(sharded, SHARD, word)


def test_a_shard_from_another_checkpoint(sharded, refuses):
    shutil.copy(sharded / "model-00001-of-00003.safetensors", sharded / SHARD)
    refuses(sharded, SHARD, "lacks")


@pytest.mark.parametrize("name", ["../single/model.safetensors", "/model.safetensors", 7])
def test_an_index_cannot_leave_its_folder(single, sharded, refuses, name):
    edit_json(sharded / INDEX, weight_map={NORM: name})
    refuses(sharded, INDEX, "inside")


@pytest.mark.parametrize(
    ("file", "word"),
    [
        ("pytorch_model.bin", "save_pretrained"),
        ("q4.gguf", "not a GGUF file"),
        ("notes.txt", "no weights"),
    ],
)
def test_weights_in_another_format(single, refuses, file, word):
    (single / "model.safetensors").rename(single / file)
    refuses(single, word)


@pytest.mark.parametrize(
    "file",
    [
        "adapter_config.json",
        "adapter_model.safetensors",
        "adapter_model.bin",
        "adapters.safetensors",
    ],
)
def test_an_adapter_is_never_passed_over(single, refuses, file):
    (single / file).write_text("{}")
    refuses(single, file, "merge")
    (single / "model.safetensors").unlink()
    (single / "config.json").unlink()
    refuses(single, file, "merge")


def test_paths_that_are_no_model(single, refuses, tmp_path):
    refuses(tmp_path / "nowhere", "nowhere", "neither a folder")
    refuses(single / "config.json", "not a GGUF file", "the folder")
    (single / "config.json").unlink()
    refuses(single, "no config.json")


@pytest.mark.parametrize(
    ("entry", "word"),
    [
        ({"dtype": "F17"}, "F17"),
        ({"dtype": "F32"}, "does not fill"),
        ({"shape": [-168]}, "impossible shape"),
        ({"shape": [2**62, 2**62]}, "impossible shape"),
        ({"shape": [1] * 9}, "impossible shape"),
        ({"data_offsets": [0, 336]}, "overlaps"),
        ({"data_offsets": [2**62, 2**62 + 336]}, "gap"),
        ({"data_offsets": [336, 0]}, "does not fill"),
        ({"data_offsets": [0]}, "data_offsets"),
    ],
)
def test_a_header_that_lies(single, refuses, entry, word):
    rewrite_header(single / "model.safetensors", lambda header: header[NORM].update(entry))
    refuses(single, "model.safetensors", word)


def test_a_repeated_name_and_stray_bytes(single, sharded, refuses):
    rewrite_header(sharded / SHARD, lambda h: json.dumps(h)[:-1] + ', "a": 1, "a": 1}')
    refuses(sharded, SHARD, "duplicate")
    with (single / "model.safetensors").open("ab") as file:
        file.write(b"more")
    refuses(single, "4 stray bytes")


# ---- Configs ----


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"intermediate_size": 320}, ["gate_proj", "328", "320"]),
        ({"vocab_size": 1000}, ["embed_tokens", "1003", "1000"]),
        ({"num_hidden_layers": 3}, ["model.layers.2."]),
        ({"num_hidden_layers": 1}, ["model.layers.1.", "no place"]),
        ({"attention_bias": True}, ["q_proj.bias"]),
        ({"model_type": "qwen3"}, ["q_norm"]),
        ({"model_type": "mamba"}, ["mamba", "llama, llama4"]),
        ({"model_type": None}, ["model_type"]),
        ({"architectures": ["LlamaForSequenceClassification"]}, ["SequenceClassification"]),
        ({"hidden_size": None}, ["hidden_size"]),
        ({"hidden_size": "168"}, ["hidden_size", "whole number"]),
        ({"num_attention_heads": 0}, ["num_attention_heads"]),
        ({"num_hidden_layers": 10**12}, ["num_hidden_layers"]),
        ({"num_key_value_heads": 4}, ["num_key_value_heads", "divisor"]),
        ({"head_dim": 63}, ["head_dim", "even"]),
        ({"hidden_act": "relu2"}, ["hidden_act", "relu2"]),
        ({"rope_theta": 0}, ["rope_theta"]),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, ["dynamic", "RoPE"]),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, ["low_freq_factor"]),
        ({"rope_scaling": "yarn"}, ["rope_scaling"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"is_causal": False}, ["is_causal"]),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, ["layer_types"]),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 2}, ["chunked"]),
        ({"eos_token_id": "</s>"}, ["eos_token_id"]),
        ({"quantization_config": {"quant_method": "aqlm"}}, ["aqlm"]),
    ],
    ids=lambda value: "-".join(value),
)
def test_a_config_that_does_not_fit(single, refuses, change, words):
    edit_json(single / "config.json", **change)
    refuses(single, *words)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("text", ["", '{"model_type": ', "[]", LFS_POINTER])
def test_a_config_that_is_no_json_object(single, refuses, file, text):
    (single / file).write_text(text)
    refuses(single, file)


def test_an_untied_model_needs_its_head(tensors, refuses, tmp_path):
    headless = {name: tensor for name, tensor in tensors.items() if name != "lm_head.weight"}
    refuses(oracle.write_checkpoint(tmp_path, oracle.tiny_config(), headless), "lm_head.weight")


def test_a_bias_is_never_dropped_unless_it_is_zero(tensors, expected, refuses, tmp_path):
    name, bias = "model.layers.1.mlp.down_proj.bias", tensors[NORM].clone()
    refuses(oracle.write_checkpoint(tmp_path, oracle.tiny_config(), tensors | {name: bias}), name)
    harmless = {name: bias * 0, "model.layers.0.self_attn.rotary_emb.inv_freq": bias}
    oracle.write_checkpoint(tmp_path, oracle.tiny_config(), tensors | harmless)
    assert np.array_equal(logits(tmp_path), expected)


# ---- Limits ----


def test_more_tokens_than_the_model_has_positions(single, refuses):
    edit_json(single / "config.json", max_position_embeddings=7)
    refuses(single, "context", "9", "7")


def test_too_little_memory(single, refuses):
    refuses(single, "memory", options=("--device", "cpu", "--memory", "1M"))


@pytest.mark.skipif(has_gpu(), reason="this machine has a driver")
def test_a_gpu_is_asked_for_and_there_is_none(single, refuses):
    refuses(single, "driver", options=("--device", "cuda"))


# ---- What just works ----


def test_marks_line_ends_spaces_and_slashes(sharded, expected, tmp_path):
    (sharded / "generation_config.json").write_text('{\n"eos_token_id": [2, 99999]\n}')
    for file in sharded.glob("*.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    folder = sharded.rename(tmp_path / "my model [é] 100%s")
    assert np.array_equal(logits(f"{folder}//"), expected)


def test_files_that_the_index_does_not_name_are_not_read(sharded, expected):
    (sharded / "consolidated.safetensors").write_text(LFS_POINTER)
    assert np.array_equal(logits(sharded), expected)


@pytest.mark.parametrize("stale", ["model-00000.safetensors", "model-99999.safetensors"])
def test_of_two_copies_of_a_tensor_the_index_chooses(sharded, tensors, expected, refuses, stale):
    from safetensors.torch import save_file

    places = json.loads((sharded / INDEX).read_text())["weight_map"]
    save_file({NORM: -tensors[NORM], "spare": tensors[NORM]}, sharded / stale)
    edit_json(sharded / INDEX, weight_map={"spare": stale} | places)
    assert np.array_equal(logits(sharded), expected)
    edit_json(sharded / INDEX, weight_map=places | {NORM: stale})
    assert np.array_equal(logits(sharded), -expected)
    del places[NORM]
    edit_json(sharded / INDEX, weight_map=places | {"spare": stale})
    refuses(sharded, NORM, stale, "different copies")


def test_weights_under_another_name(single, expected):
    (single / "model.safetensors").rename(single / "gptq_model-4bit-128g.safetensors")
    assert np.array_equal(logits(single), expected)
    (single / "other.safetensors").write_text(LFS_POINTER)
    edit_json(single / "config.json", transformers_weights="gptq_model-4bit-128g.safetensors")
    assert np.array_equal(logits(single), expected)


def test_an_unusual_header_and_data_at_an_odd_offset(single, expected):
    def loosen(header):
        header["__metadata__"] = None
        header["empty"] = {"shape": [0, 3], "dtype": "I64", "data_offsets": [0, 0], "extra": 1}
        text = " " + json.dumps(dict(reversed(header.items()))).replace("norm", "n\\u006frm")
        return text + " " * (len(text) % 2 == 0)

    rewrite_header(single / "model.safetensors", loosen)
    assert np.array_equal(logits(single), expected)
