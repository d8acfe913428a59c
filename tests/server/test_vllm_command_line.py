"""`millrace serve` with the lines that model cards give for `vllm serve`."""

import json
import re
import shlex

import pytest
from support import ROOT, millrace, refusal
from support.serving import Server, write_config, write_scripted_model

SMALL = ("--threads", 1, "--memory", "64M")
YARN = '{"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1000}'

# In the manner of the cards of Qwen, Gemma, Mistral and NVIDIA, with the context that each gives.
LINES = {
    "--tensor-parallel-size 1 --max-model-len 1K --reasoning-parser qwen3 --language-model-only "
    "--enable-auto-tool-choice --tool-call-parser=qwen3_coder --enable-prefix-caching": 1024,
    f"--rope-scaling '{YARN}' --max-model-len 3.5k --enable-reasoning --enforce-eager": 3500,
    f"""--hf-overrides '{{"text_config": {{"rope_parameters": {YARN}}}}}' """
    "--max-model-len -1": 4000,
    "--config_format mistral --load_format mistral --tokenizer_mode auto -tp 1 "
    "--limit-mm-per-prompt.image 4 --max_model_len=auto --max-num-batched-tokens 8K": 2000,
    "--trust-remote-code --mamba_ssm_cache_dtype float32 --no-enable-chunked-prefill --dtype auto "
    "--no-enable-lora --max-num-seqs 4 --seed 0 --generation-config auto --async-scheduling": 2000,
    "--disable-cascade-attn --safetensors-load-strategy eager --performance-mode throughput "
    "--exclude-tools-when-tool-choice-none --gdn-prefill-backend triton": 2000,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_scripted_model(tmp_path_factory.mktemp("scripted"))
    config = json.loads((folder / "config.json").read_text())
    return write_config(folder, **config | {"max_position_embeddings": 2000})


def models(server):
    return {model.id: model.max_model_len for model in server.client.models.list()}


@pytest.mark.parametrize("line", LINES, ids=range(len(LINES)))
def test_a_card_s_line_starts(folder, line):
    with Server(folder, *SMALL, *shlex.split(line)) as server:
        assert models(server) == {str(folder): LINES[line]}
        assert server.post("/v1/completions", prompt="<second end>")["choices"][0]["text"] == "Bye"
        assert server.fetch("/version").text == json.dumps(
            {"version": millrace("--version").split()[1]}, separators=(",", ":")
        )


@pytest.mark.parametrize(
    "line",
    [
        "MODEL --served-model-name a b",
        "--model=MODEL --served-model-name a b",
        "--threads=1 --served-model-name a b --model MODEL",
        "--threads=1 --served-model-name a MODEL --served-model-name b",
    ],
)
def test_the_model_and_its_names_come_in_any_order(folder, line):
    with Server(*line.replace("MODEL", str(folder)).split(), *SMALL) as server:
        assert list(models(server)) == ["a", "b"]
        assert server.post("/v1/completions", model="b", prompt="x")["model"] == "a"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-dcp 2", "--decode-context-parallel-size 2 is not supported: the KV cache"),
        ("-dp=8", "--data-parallel-size 8 is not supported"),
        ("--speculative_config.method medusa", "the method 'medusa' is not supported"),
        ("--spec-method eagle --spec-model x", "the method 'eagle' is not supported"),
        ("--spec-method dflash", "the method dflash needs a model"),
        ("--spec-method ngram --spec-model x", "the method ngram takes no model"),
        ("--spec-method mtp --speculate off", "and --speculate each choose the drafter"),
        ("--spec-model x --draft y", "and --draft each choose the drafter"),
        ("--spec-method mtp -sc.method ngram", "method contradicts --spec-method"),
        (
            "-sc.num_speculative_tokens 16",
            "num_speculative_tokens takes a whole number from 1 to 15",
        ),
        ("-sc.num_speculative_tokens 2.5", "num_speculative_tokens takes a whole number"),
        ("-sc.num_speculative_tokens 2 --speculate off", "contradicts --speculate off"),
        (
            "-sc.num_speculative_tokens 2 --draft-tokens 3 --speculate mtp",
            "contradicts --draft-tokens",
        ),
        ("-sc.model [1]", "model takes a name"),
        ("-sc.revision main", "revision is for a model that is a hub name"),
        ("-sc.parallel_drafting true", "parallel_drafting true is not supported"),
        ("-sc.rejection_sample_method synthetic", '"synthetic" is not supported'),
        ("-sc.synthetic_acceptance_length 3", "synthetic_acceptance_length 3 is not supported"),
        ("-sc.speculative_token_tree x", "the key 'speculative_token_tree' is not supported"),
        ("--enable-lora", "--enable-lora is not supported: LoRA"),
        ("--tokenizer-mode mistral", "--tokenizer-mode mistral is not supported"),
        ("--tokenizer other/model", "--tokenizer other/model is not supported"),
        ("--load-format tensorizer", "--load-format tensorizer is not supported"),
        ("--generation-config folder", "one of auto|vllm"),
        ("--disable-sliding-window", "there is no option --disable-sliding-window"),
        ("--no-deterministic", "there is no option --no-deterministic"),
        ("--port.x 1", "there is no option --port.x"),
        ("--enforce-eager=1", "takes no value"),
        ("--model other", "give --model only once"),
        ("--revision main", "--revision is for a hub name"),
        ("--max-model-len 4kb", "not '4kb'"),
        ("--max-model-len k", "not 'k'"),
        ("--max-model-len 4096M", "not '4096M'"),
        ("--hf-overrides {a:1}", "--hf-overrides takes a JSON object"),
        ("--hf-overrides [1]", "--hf-overrides takes a JSON object"),
        ("--hf-overrides.a..b 1", "keys between its dots"),
        ("--hf-overrides.a {b:1}", "not '{b:1}'"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(folder, line, cause):
    assert cause in refusal("serve", folder, *shlex.split(line), status=2)


def test_a_refused_token_is_not_shown(folder):
    assert "secret" not in refusal("serve", folder, "--hf-token=secret", status=2)


def test_the_manual_names_every_option_that_the_help_leaves_out():
    source = (ROOT / "src/cli/vllm.c").read_text()
    manual = (ROOT / "docs/vllm.md").read_text()
    options = set(re.findall(r'[{ ]"(--[a-z-]+)"[,}]', source))
    assert len(options) > 60 and options <= set(re.findall(r"--[a-z-]+", manual))


def test_a_revision_joins_the_hub_name(tmp_path):
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    repository = tmp_path / "models--an--example"
    (repository / "refs").mkdir(parents=True)
    for branch, layers in ("main", 1), ("deep", 2):
        commit = str(layers) * 40
        (repository / "refs" / branch).write_text(commit)
        (repository / "snapshots" / commit).mkdir(parents=True)
        write_config(repository / "snapshots" / commit, num_hidden_layers=layers)
    report = millrace("inspect", "an/example", "--revision", "deep", "--json", env=env)
    assert json.loads(report)["layers"] == 2


def test_a_dtype_that_is_not_used_is_reported(folder):
    for dtype, noted in ("half", True), ("float32", False):
        with Server(folder, *SMALL, "--dtype", dtype) as server:
            assert (
                "--dtype asks for f16, but this checkpoint runs in f32" in server.log()
            ) == noted
            assert ("--dtype" in server.log()) == noted


def test_quantization_is_the_checkpoint_s_or_is_done_on_loading(tmp_path):
    def logprobs(*options):
        with Server(tmp_path, *SMALL, "--load-format", "dummy", *options) as server:
            reply = server.post("/v1/completions", prompt=[5, 6], logprobs=0, temperature=0)
            return reply["choices"][0]["logprobs"]["token_logprobs"]

    def cause(*options):
        return refusal("serve", tmp_path, "--port=0", "--random-weights", *options)

    sizes = {"hidden_size": 128, "intermediate_size": 128, "torch_dtype": "float16"}
    write_config(tmp_path, **sizes)
    assert logprobs("-q", "fp8") == logprobs("--quantize", "fp8") != logprobs()
    assert "is not quantised" in cause("--quantization", "awq")
    assert "contradicts --quantize" in cause("--quantization", "fp8", "--quantize", "int4")
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128}
    write_config(tmp_path, **sizes, quantization_config=awq)
    assert logprobs("--quantization", "awq_marlin") == logprobs()
    assert "is fp8, but the checkpoint is quantised by awq" in cause("--quantization", "fp8")
