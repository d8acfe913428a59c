"""Each host allocation, CUDA call and write fails in turn; faults/sweep.c says what must hold.

The inputs are the fuzzers' seeds, which between them reach every family, dialect and syntax.
"""

import contextlib
import copy
import json
import math
import os
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import BUILD, ROOT, attempt, chats
from support.gguf_keys import write_keys
from support.mock_hub import NAME, MockHub
from support.mocked_gpu import MOCK_DRIVER, environment
from support.serving import write_scripted_model

FUZZ = ROOT / "tests" / "fuzz"
EXHAUSTIVE = "MILLRACE_TEST_EXHAUSTIVE" in os.environ
TUNABLES = [
    "malloc.tcache_count=0",  # without these three caches, glibc counts exactly what is in use
    "malloc.arena_max=1",
    "pthread.stack_cache_size=0",
    "malloc.mmap_threshold=1000000",  # and it need not clear the mock's large buffers
    "malloc.trim_threshold=100000000",  # nor shrink the heap after each of thousands of runs
]
EXACT_HEAP = ":".join(f"glibc.{tunable}" for tunable in TUNABLES)


def seeds(target):
    """Without those marked as refused: a sweep needs an input that works until the fault."""
    lines = (FUZZ / "seeds" / f"{target}.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith(("#", "!"))]


def each(name, values):
    return pytest.mark.parametrize(name, values, ids=range(len(values)))


CHATS = [seed for seed in seeds("request") if '"messages"' in seed]
CONFIGS = [json.loads(seed) for seed in seeds("config")]
MATRICES = [json.loads(seed) for seed in seeds("safetensors") if "__metadata__" in seed]
EVIDENCE = re.findall(r'^    "(.*)",$', (FUZZ / "reply.c").read_text(), re.MULTILINE)
SMALL = {"vocab_size": 100, "vocab_size_per_layer_input": 100, "hidden_size": 16}
SMALL |= {
    "intermediate_size": 16,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
SMALL |= {"num_attention_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
TEXT = "The e\u0301clair<|im_end|> \U0001f327 " * 3


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(FUZZ / "model", tmp_path / "model")


@pytest.fixture
def sweep(model, tmp_path, record_property):
    no_cache = tmp_path / "not a folder"  # so that every run compiles
    no_cache.touch()

    def run(scenario, fault="memory", survived=False, env=None, **settings):
        usual = {"scenario": scenario, "model": model, "threads": 1, "cache_dir": no_cache}
        result = attempt(
            stdin=json.dumps(
                usual | {"fault": fault, "exhaustive": EXHAUSTIVE} | settings, default=str
            ),
            env=environment(GLIBC_TUNABLES=EXACT_HEAP) | (env or {}),
            program=BUILD / "tests" / "fault_sweep",
        )
        if result.returncode or result.stderr:
            pytest.fail(f"status {result.returncode}\n{result.stderr.decode()}", pytrace=False)
        counts = json.loads(result.stdout)  # so the library printed nothing
        assert counts["faults"] > 0
        assert (counts["refusals"] == 0) == survived
        record_property(fault, counts["faults"])

    return run


def write_weights(model):
    """In two shards, with an index."""
    config = json.loads((model / "config.json").read_text())
    width, layer = config["hidden_size"], "model.layers.0"
    parts = [f"self_attn.{x}" for x in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    norms = ["model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    shards = {
        "a.safetensors": {f"{layer}.{part}_proj": (width, width) for part in parts},
        "b.safetensors": dict.fromkeys(norms, (width,))
        | dict.fromkeys(["model.embed_tokens", "lm_head"], (config["vocab_size"], width)),
    }
    random, places = np.random.default_rng(0), {}
    for file, shapes in shards.items():
        tensors = {f"{n}.weight": random.normal(size=s).astype("f2") for n, s in shapes.items()}
        save_file(tensors, model / file)
        places |= dict.fromkeys(tensors, file)
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def write_config(model, config):
    (model / "config.json").write_text(json.dumps(config))


def write_matrix(path, seed):
    """The settings that make a matrix of a seed of the safetensors fuzzer."""
    data, tensors = b"", []
    for name, tensor in seed.items():
        if name != "__metadata__":
            length = math.prod(tensor["shape"]) * int(re.search(r"\d+", tensor["dtype"])[0]) // 8
            place = {"name": name, "offset": len(data), "length": length, "fill": None}
            tensors.append(tensor | place)
            data += (tensor.get("fill", "<").encode() * length)[:length]
    path.write_bytes(data)
    settings = seed["__metadata__"].get("quantization_config")
    return {"path": path, "tensors": tensors, "quantization": settings and json.dumps(settings)}


# ---- Host memory ---------------------------------------------------------------------------------


def test_opening_a_whole_model(sweep, model):
    write_weights(model)
    (model / "generation_config.json").write_text('{"eos_token_id": [3, 4]}')
    (model / "tokenizer_config.json").write_text('{"eos_token": {"content": "<|im_end|>"}}')
    sweep("open", weights=1, text=TEXT, chat=CHATS[0], device="cpu")


@each("config", CONFIGS)
def test_opening_each_family(config, sweep, model):
    shutil.rmtree(model)
    model.mkdir()
    write_config(model, config)
    sweep("open", device="auto")


@each("tokenizer", seeds("tokenizer"))
def test_opening_each_tokenizer(tokenizer, sweep, model):
    (model / "chat_template.jinja").unlink()
    (model / "tokenizer.json").write_text(tokenizer)
    if "tokenizer_class" in tokenizer:
        (model / "tokenizer_config.json").write_text(tokenizer)
    sweep("open", text=json.loads(tokenizer)["text"])


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_opening_the_text_of_a_gguf_file(kind, sweep, tmp_path):
    keys = {
        "model": kind,
        "pre": "qwen2",
        "tokens": ["<unk>", "<s>", "</s>", "a", "b", "ab"],
        "token_type": [2, 3, 3, 1, 1, 1],
        "scores": [0.0, 0.0, 0.0, -1.0, -2.0, -3.0],
        "merges": ["a b"],
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}",
    }
    chat = json.dumps({"messages": [{"role": "user", "content": "ab"}]})
    file = write_keys(tmp_path / "model.gguf", keys)
    sweep("open", model=file, text="ab</s>", chat=chat)


def test_tokenizing(sweep):
    sweep("tokenize", text=TEXT)


@each("chat", CHATS)
def test_rendering(chat, sweep):
    sweep("render", chat=chat)


@pytest.mark.parametrize("name", ["alternating", "channels", "everything", "roles_as_tokens"])
def test_rendering_a_chat_that_needs_repairs(name, sweep, model):
    (model / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    calls = [chats.call("f", {"a": 0.5}), chats.call("g", {}, 1)]
    turn = chats.say("assistant", "Wait.", tool_calls=calls, reasoning="Why?")
    messages = [chats.say("system", "a"), chats.say("developer", "b"), chats.say("user", "c"), turn]
    chat = {"messages": [*messages, chats.result({"d": 1}, 1), chats.result("e")]}
    if name != "roles_as_tokens":
        chat["tools"] = [chats.tool("f", "F", {"a": {"type": "number"}})]
    sweep("render", template=chats.template(name), chat=json.dumps(chat))


@each("schema", seeds("schema"))
def test_compiling_a_schema(schema, sweep):
    sweep("constrain", schema=schema)


@each("chat", CHATS[1:])
def test_constraining_a_chat(chat, sweep):
    sweep("constrain", chat=chat)


TAG = {"structures": [{"begin": "<a", "end": ">", "schema": {"type": "null"}}], "triggers": ["<"]}
OUTPUTS = {
    "grammar": 'root ::= root "a" | b{2,3} [^x]\nb ::= "é"? .',
    "regex": "[a-z]{1,9}é",
    "choice": ["a", "ab"],
    "json": '{"type": "integer"}',
    "structural_tag": TAG,
}


@pytest.mark.parametrize("kind", OUTPUTS)
def test_compiling_a_structured_output(kind, sweep):
    sweep("constrain", chat=json.dumps({"structured_outputs": {kind: OUTPUTS[kind]}}))


def test_falling_back_for_a_tool_that_is_not_strict(sweep):
    schemas = {'a "b': {"type": "integer"}, "c": {"properties": {}}}
    tools = [{"function": {"name": name, "parameters": value}} for name, value in schemas.items()]
    chat = {"messages": [{"role": "user", "content": "?"}], "thinking_token_budget": 1}
    sweep("constrain", chat=json.dumps(chat | {"tools": tools, "tool_choice": "required"}))


@each("evidence", EVIDENCE)
def test_masking_calls_in_each_syntax(evidence, sweep):
    properties = {"a": {"type": "string", "maxLength": 3}, "b": {"type": ["integer", "string"]}}
    tools = [{"function": {"name": "f", "strict": True, "parameters": {"properties": properties}}}]
    chat = {"messages": [{"role": "user", "content": "?"}], "tools": tools}
    sweep("constrain", template="{{ messages }}{{ tools }}" + evidence, chat=json.dumps(chat))


@each("seed", seeds("reply"))
def test_parsing_a_reply(seed, sweep):
    chat = {"messages": [{"role": "user", "content": "?"}], "tools": [{"function": {"name": "f"}}]}
    template, reply = EVIDENCE[ord(seed[0]) - ord("a")], seed[2:].replace("⏎", "\n")
    template = "{{ messages }}{{ tools }}" + template
    sweep("parse", template=template, chat=json.dumps(chat), reply=reply)


def test_generating_under_a_schema(sweep):
    sweep("generate", device="cpu", schema=seeds("schema")[0])


def test_generating_with_drafts(sweep):
    sweep("generate", device="cpu", drafts=2)


@pytest.mark.parametrize("quantize", [1, 2, 3, 4], ids=["fp8", "int4", "nvfp4", "nf4"])
def test_quantising_on_load(quantize, sweep, tmp_path):
    matrix = write_matrix(tmp_path / "tensors", MATRICES[0])
    sweep("operators", device="cpu", quantize=quantize, **matrix)


def test_describing_the_system(sweep):
    """NCCL stays loaded, or the dynamic loader's own tables would come and go on the heap."""
    sweep("system", env={"LD_PRELOAD": MOCK_DRIVER / "libnccl.so.2"})


# ---- The server ----------------------------------------------------------------------------------


def chat(cue, **fields):
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": cue}], **fields}


TOOLS = [{"type": "function", "function": {"name": name}} for name in ("now", "add")]
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
SCORED = {"prompt": ["<emoji>", [1, 2]], "echo": True, "logprobs": 1, "return_token_ids": True}
RESPONSE = {"input": "<calls>", "tools": [{"type": "function"} | t["function"] for t in TOOLS]}
MESSAGE = {
    "system": [{"type": "text", "text": "Hi"}],
    "messages": [
        {"role": "user", "content": "a"},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "now", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": "<calls>"}],
        },
    ],
    "tools": [tool["function"] | {"input_schema": {}} for tool in TOOLS],
    "max_tokens": 20,
}
REQUESTS = {  # a path, a body, and the status and a piece of the usual answer
    "reasoning": (*chat("<reason>", logprobs=True, best_of=1), 200, "Forty-two"),
    "streamed reasoning": (*chat("<reason>", logprobs=True, **STREAM), 200, "-two"),
    "calls": (*chat("<calls>", tools=TOOLS), 200, '"name":"add"'),
    "streamed calls": (*chat("<calls>", tools=TOOLS, **STREAM), 200, '"name":"add"'),
    "response": ("/v1/responses", RESPONSE, 200, '"name":"add"'),
    "streamed response": ("/v1/responses", RESPONSE | {"stream": True}, 200, '"name":"add"'),
    "message": ("/v1/messages", MESSAGE, 200, '"name":"add"'),
    "streamed message": ("/v1/messages", MESSAGE | {"stream": True}, 200, '"name":"add"'),
    "completions": ("/v1/completions", SCORED | {"n": 2}, 200, '"index":3'),
    "streamed completion": ("/v1/completions", SCORED | STREAM | {"prompt": "<emoji>"}, 200, " so"),
    "format": (
        "/v1/completions",
        {"prompt": "a", "response_format": {"type": "json_object"}},
        200,
        "{",
    ),
    "tokenize": ("/tokenize", {"prompt": "ab"}, 200, "97,98]"),
    "detokenize": ("/detokenize", {"tokens": [97, 98]}, 200, '"ab"'),
    "refused": (*chat("<greet>", reasoning_effort="hgih"), 400, "should be none"),
    "too large": ("/tokenize", {"prompt": "a" * 5000}, 413, "larger than the limit"),
    "models": ("/v1/models", None, 200, "max_model_len"),
    "metrics": ("/metrics", None, 200, "vllm:num_requests_running"),
    "page": ("/", None, 200, "Content-Security-Policy"),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_serving(name, sweep, tmp_path):
    path, body, status, holds = REQUESTS[name]
    request = {"path": path, "body": body and json.dumps(body | {"temperature": 0})}
    engine = {"model": write_scripted_model(tmp_path), "weights": 1, "device": "cpu", "uncached": 1}
    sweep("serve", status=status, holds=holds, **engine, **request)


# ---- Host memory and CUDA calls ------------------------------------------------------------------

WAYS = {
    "memory on the CPU": {"device": "cpu"},
    "memory on a GPU": {"device": "cuda"},
    "CUDA calls": {"device": "cuda", "fault": "cuda"},
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@every_way
@pytest.mark.parametrize("scenario", ["engine", "generate", "session", "measure"])
def test_an_engine(scenario, way, sweep, model):
    write_weights(model)
    sweep(scenario, weights=1, threads=2, **way)


@every_way
@pytest.mark.parametrize("family", [6, 7, 8], ids=["gated delta", "experts", "layer inputs"])
def test_creating_an_engine_for_each_operator(family, way, sweep, model):
    config = copy.deepcopy(CONFIGS[family])
    config.get("text_config", config).update(SMALL)
    write_config(model, config)
    sweep("engine", **way)


LLAMA = json.loads((FUZZ / "model" / "config.json").read_text()) | {"num_hidden_layers": 2}
DFLASH2 = {"block_size": 4, "mask_token_id": 17, "target_layer_ids": [0, 1], "selector_rank": 8}
DFLASH2 |= {"conv_kernel_size": 2, "conv_group_size": 8, "selector_top_k": 4}
GEMMA = LLAMA | {"model_type": "gemma4_text", "head_dim": 16, "global_head_dim": 16}
GEMMA |= {"num_key_value_heads": 1, "hidden_size_per_layer_input": 0, "sliding_window": 8}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
CENTROIDS = {"use_ordered_embeddings": True, "num_centroids": 17, "centroid_intermediate_top_k": 2}
DRAFTERS = {  # the model's config, and its drafter's
    "mtp": (LLAMA | {"mtp_num_hidden_layers": 1}, None),
    "model": (LLAMA, LLAMA),
    "dflash": (
        LLAMA,
        LLAMA
        | {"model_type": "qwen3", "architectures": ["DFlash2DraftModel"], "head_dim": 16}
        | {"num_key_value_heads": 1, "num_target_layers": 2, "dflash_config": DFLASH2},
    ),
    "eagle": (
        LLAMA,
        LLAMA
        | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
        | {"draft_vocab_size": 64, "eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
    ),
    "assistant": (
        GEMMA,
        {"model_type": "gemma4_assistant", "backbone_hidden_size": 16}
        | {"text_config": GEMMA | {"num_kv_shared_layers": 2}}
        | CENTROIDS,
    ),
}


@pytest.mark.parametrize(
    ("kind", "way"),
    [(kind, "memory on the CPU") for kind in DRAFTERS]
    + [(kind, "memory on a GPU") for kind in ("dflash", "eagle", "assistant")]
    + [("mtp", "CUDA calls")],
)
def test_speculating(kind, way, sweep, model, tmp_path):
    config, draft = DRAFTERS[kind]
    write_config(model, config)
    settings = dict(WAYS[way])
    if draft:
        settings["draft"] = tmp_path / "draft"
        settings["draft"].mkdir()
        write_config(settings["draft"], draft)
    if kind == "mtp" and settings["device"] == "cpu":
        settings["schema"] = seeds("schema")[0]
    sweep("speculate", **settings)


@each("seed", MATRICES)
def test_operators_on_the_cpu(seed, sweep, tmp_path):
    sweep("operators", device="cpu", **write_matrix(tmp_path / "tensors", seed))


@pytest.mark.parametrize("fault", ["memory", "cuda"])
@each("seed", MATRICES if EXHAUSTIVE else [MATRICES[3], MATRICES[5]])  # NVFP4 and GPTQ
def test_operators_on_a_gpu(seed, fault, sweep, tmp_path):
    sweep("operators", fault, device="cuda", **write_matrix(tmp_path / "tensors", seed))


# ---- Caches and downloads ------------------------------------------------------------------------


@pytest.mark.parametrize("fault", ["memory", "cuda", "disk"])
def test_tuning_and_filling_the_caches(fault, sweep, tmp_path):
    """A full disk only leaves the caches emptier."""
    matrix, cache = write_matrix(tmp_path / "tensors", MATRICES[0]), tmp_path / "cache"
    settings = {"device": "cuda", "tune": 1, "cache_dir": cache, "scratch": cache}
    sweep("operators", fault, survived=fault == "disk", **settings, **matrix)


@pytest.mark.parametrize("fault", ["memory", "disk"])
def test_downloading(fault, sweep, model, tmp_path):
    write_weights(model)
    files, home = {file.name: file.read_bytes() for file in model.iterdir()}, tmp_path / "home"
    with contextlib.closing(MockHub()) as hub:
        hub.publish(files)
        hub.token = "hf_made_up"
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(home), "HF_TOKEN": hub.token}
        env |= {"HF_HUB_OFFLINE": "", "TRANSFORMERS_OFFLINE": "", "no_proxy": "127.0.0.1,localhost"}
        sweep("pull", fault, env=env, model=NAME, files=list(files), scratch=home)
    if fault == "memory":
        sweep("open", env=env | {"HF_HUB_OFFLINE": "1"}, model=NAME, weights=1)
