"""A GGUF model that runs, under each of its names, in the commands, the server and Python."""

import json

import gguf
import millrace as library
import numpy as np
import pytest
from support import millrace, refusal
from support.mock_hub import NAME, MockHub
from support.serving import Server, write_config

TAGGED = f"{NAME}:F32"
CPU = ("--device", "cpu", "--threads", 1)
WIDTH, CONTEXT = 64, 48
TOKENS = ["<unk>", "<s>", "</s>", "▁", *"abcdefghijklmnopqrstuvwxyz", "▁a", "ab"]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny-F32.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_scores([-float(i) for i in range(len(TOKENS))])
    writer.add_token_types([2, 3, 3] + [1] * (len(TOKENS) - 3))
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    shapes = {f"blk.0.{name}": (WIDTH, WIDTH) for name in matrices}
    shapes |= dict.fromkeys(["blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"], WIDTH)
    random = np.random.default_rng(0)
    for name, shape in (shapes | {"token_embd": (len(TOKENS), WIDTH)}).items():
        writer.add_tensor(f"{name}.weight", random.standard_normal(shape, np.float32) / 4)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def hub(file, tmp_path, monkeypatch):
    hub = MockHub()
    hub.publish({file.name: file.read_bytes()})
    hub.use(monkeypatch, tmp_path / "home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    yield hub
    hub.close()


def test_every_name_gives_the_same_model(hub, file):
    def results(name):
        facts = json.loads(millrace("inspect", name, "--json"))
        assert facts["supported"] and facts["quantization"] == "gguf"
        return facts, millrace("tokenize", name, stdin="a cab")

    def score(name):
        report = millrace("score", name, "--text=-", "--json", *CPU, stdin="a bad cab " * 4)
        return json.loads(report)["perplexity"]

    names = TAGGED, NAME, file, file.parent
    assert len({score(name) for name in names}) == 1
    assert all(results(name) == results(file) for name in names)
    assert hub.downloads() == [file.name]


def test_the_server_goes_by_the_name_that_was_typed(hub):
    options = "--load-format", "gguf", "--quantization", "gguf", "--tokenizer", TAGGED
    with Server(TAGGED, *options, "--threads", 1, "--memory", "64M") as server:
        assert json.loads(server.fetch(f"/v1/models/{TAGGED}").text)["max_model_len"] == CONTEXT
        reply = server.post("/v1/completions", prompt="a cab", max_tokens=3, ignore_eos=True)
        assert (reply["model"], reply["usage"]["completion_tokens"]) == (TAGGED, 3)


def test_vllm_s_options_must_fit_the_model(file, tmp_path):
    def cause(model, *options, status=1):
        return refusal("serve", model, "--port=0", *CPU, *options, status=status)

    assert "quantised by gguf" in cause(file, "--quantization", "fp8")
    assert "the model is a GGUF file" in cause(file, "--load-format", "safetensors")
    assert "leave it out for a GGUF file" in cause(file, "--tokenizer", NAME, status=2)
    folder = write_config(tmp_path)
    assert "is in safetensors" in cause(folder, "--random-weights", "--load-format", "gguf")
    assert "is not quantised" in cause(folder, "--random-weights", "--quantization", "gguf")


def test_python_takes_a_tag_or_a_path(hub, file):
    fetched = set()
    tagged = library.Model(TAGGED, on_progress=lambda name, done, total: fetched.add(name))
    assert fetched == {file.name}
    wanted = [TOKENS.index(token) for token in ("▁a", "▁", "c", "ab")]
    for model in tagged, library.Model(file):
        assert model.encode("a cab", add_special=False) == wanted
