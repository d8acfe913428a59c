"""An MTP head gives its oracle's logits, however it is stored, or is refused."""

import contextlib
import functools
import json

import pytest
from support import ROOT, attempt, drafting, families, has_gpu, millrace, mocked_gpu, mtp, oracle
from support.dialects import fixtures
from support.dialects.cases import CASES
from support.mock_hub import NAME, MockHub

# Dense and wrapped, with more drafts than a page has room for; MoE and bare, with one tensor for
# each expert; MoE and wrapped, with fused experts and a tied head. Then two heads that are
# stored as the next layer, with latent and with ordinary attention.
MODELS = {
    "qwen3_5": (7, {}),
    "qwen3_5_moe_text": (3, {"attention_bias": True}),
    "qwen3_5_moe": (2, {"tie_word_embeddings": True}),
    "glm4_moe_lite": (3, {}),
    "glm4_moe": (2, {}),
}


def stored(config, head):
    return families.one_by_one(head) if config["model_type"] == "qwen3_5_moe_text" else head


@pytest.mark.parametrize("family", MODELS)
def test_every_draft_has_the_logits_of_the_oracle(family, device, kernel_cache, tmp_path):
    k, overrides = MODELS[family]
    if device == "cuda" and "moe" in family:  # in 16 bits, a near tie would choose other experts
        overrides = overrides | {
            "n_routed_experts" if family in mtp.NEXT_LAYER else "num_experts": 2
        }
    config = mtp.config_of(family, **overrides)
    if family in families.WRAPPERS:
        config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"]
    head = mtp.random_head(config)
    mtp.write_checkpoint(tmp_path, config, stored(config, head), shards=2)
    make_oracle = functools.partial(mtp.make_oracle, tmp_path, head)
    drafting.check_drafter(
        tmp_path, make_oracle, device, kernel_cache, speculate="auto", draft_tokens=k
    )


def first_rounds(folder, device="cpu", **options):
    request = {"prompt": oracle.random_ids(20), "max_tokens": 4, "temperature": 0}
    return drafting.run(folder, [[request]], speculate="mtp", device=device, **options)["rounds"]


@pytest.mark.parametrize(
    ("dialect", "family", "quantized"),
    [
        ("fp8-block", "qwen3_5_moe_text", True),
        ("modelopt-nvfp4", "qwen3_5_moe_text", False),
        ("modelopt-nvfp4", "qwen3_5_moe", False),
        ("gptq-v1", "qwen3_5", True),
        ("awq", "qwen3_5", False),
        ("ct-w4a16", "qwen3_5_moe_text", True),
    ],
)
def test_a_quantised_checkpoint_may_quantise_its_head_or_not(dialect, family, quantized, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    if "moe" in family:
        sizes |= {"num_experts": 3, "moe_intermediate_size": 128}
        sizes |= {"shared_expert_intermediate_size": 128}
    case, config = CASES[dialect], mtp.config_of(family, **sizes)
    head = mtp.random_head(config)
    plain = families.published(config, oracle.random_tensors(config)) | stored(config, head)

    written, decoded = {}, {name: tensor.float() for name, tensor in plain.items()}
    for name, tensor in plain.items():
        module = name.removesuffix(".weight")
        if name.endswith("_proj.weight") and (quantized or not name.startswith("mtp.")):
            tensors, values = fixtures.write_module(case, case.write, module, tensor)
            written, decoded[name] = written | tensors, values.float().contiguous()
        else:
            written[name] = tensor
    fixtures.save(tmp_path / "quantized", case, config, written)
    oracle.write_checkpoint(tmp_path / "decoded", config, decoded)

    ours, reference = (first_rounds(tmp_path / name) for name in ("quantized", "decoded"))
    assert ours
    for one, other in zip(ours, reference, strict=True):
        assert oracle.relative_error(one.logits, other.logits) < 1e-4


@pytest.fixture(scope="module")
def parts():
    config = mtp.config_of("qwen3_5_text")
    return config, oracle.random_tensors(config), mtp.random_head(config)


def inspect(folder, speculate, *options):
    result = attempt("inspect", folder, "--json", "--speculate", speculate, *options)
    return json.loads(result.stdout)


def test_the_head_is_counted_apart_from_the_model(parts, tmp_path):
    config, model, head = parts
    oracle.write_checkpoint(tmp_path, config, model | head)
    off, auto = (inspect(tmp_path, choice) for choice in ("off", "auto"))
    assert (off["drafter"], off["drafter_bytes"]) == (None, 0)
    assert (auto["drafter"], auto["drafter_bytes"]) == ("MTP", sum(t.nbytes for t in head.values()))
    for key in ("parameters", "weight_bytes", "step_weight_bytes", "tied_head"):
        assert auto[key] == off[key]
    grown = sum(auto[key] - off[key] for key in ("kv_bytes", "state_bytes", "drafter_bytes"))
    assert auto["memory_bytes"] - off["memory_bytes"] >= grown > auto["drafter_bytes"]
    assert inspect(tmp_path, "ngram")["drafter"] == "n-gram"

    tight = inspect(tmp_path, "auto", "--context", 4096, "--memory", off["memory_bytes"])
    assert tight["supported"] and tight["drafter"] is None and "memory" in tight["drafter_reason"]


def test_quantize_covers_the_head(parts, tmp_path):
    config, model, head = parts
    oracle.write_checkpoint(tmp_path, config, model | head)
    plain, small = (inspect(tmp_path, "mtp", *options) for options in ((), ("--quantize", "fp8")))
    assert small["drafter_bytes"] == pytest.approx(plain["drafter_bytes"] / 2, rel=0.05)
    exact, rounded = (first_rounds(tmp_path, quantize=fp8)[0].logits[0] for fp8 in (0, 1))
    assert 1e-3 < oracle.relative_error(rounded, exact) < 0.3


@pytest.mark.parametrize("prefix", ["model.mtp.", "language_model.mtp."])
def test_the_head_may_have_another_prefix_and_no_keys(prefix, parts, tmp_path):
    config, model, head = parts
    usual = oracle.write_checkpoint(tmp_path / "usual", config, model | head)
    keyless = {key: value for key, value in config.items() if not key.startswith("mtp")}
    other = model | families.renamed(head, r"^mtp\.", prefix)
    other = oracle.write_checkpoint(tmp_path / "other", keyless, other)
    assert (first_rounds(other)[0].logits == first_rounds(usual)[0].logits).all()


@pytest.mark.parametrize(
    ("file", "shards", "indexed", "lists_files"),
    [
        ("model_mtp.safetensors", 1, True, True),  # as compressed-tensors writes it
        ("mtp.safetensors", 2, False, False),  # as ModelOpt copies it
        ("extra.safetensors", 2, True, True),
    ],
)
def test_a_head_in_a_file_of_its_own_is_downloaded(
    file, shards, indexed, lists_files, parts, tmp_path
):
    from safetensors.torch import save_file

    config, model, head = parts
    folder = oracle.write_checkpoint(tmp_path / "model", config, model, shards)
    save_file(head, folder / file)
    if indexed:
        index = folder / "model.safetensors.index.json"
        whole = dict.fromkeys(model, "model.safetensors")
        places = json.loads(index.read_text())["weight_map"] if shards > 1 else whole
        index.write_text(json.dumps({"weight_map": places | dict.fromkeys(head, file)}))

    with contextlib.closing(MockHub()) as hub:
        hub.lists_files = lists_files
        hub.publish({path.name: path.read_bytes() for path in folder.iterdir()})
        env = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
        snapshot = millrace("pull", NAME, env=env | {"no_proxy": "127.0.0.1,localhost"}).strip()
    assert inspect(snapshot, "mtp")["drafter_bytes"] == sum(t.nbytes for t in head.values())


@pytest.mark.parametrize(
    ("change", "with_tensors", "message"),
    [
        ({}, False, "its checkpoint has no mtp.* tensors"),
        ({"mtp_num_hidden_layers": 0}, True, "config.json has mtp_num_hidden_layers 0"),
    ],
)
def test_a_model_without_a_head_says_what_is_missing(
    change, with_tensors, message, parts, tmp_path
):
    config, model, head = parts
    oracle.write_checkpoint(tmp_path, config | change, model | (head if with_tensors else {}))
    auto = inspect(tmp_path, "auto")
    assert (auto["supported"], auto["drafter"], auto["drafter_reason"]) == (True, None, None)
    assert f"no MTP head: {message}" in inspect(tmp_path, "mtp")["reason"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (families.config_of("qwen3_5"), "config.json lacks mtp_num_hidden_layers"),
        (mtp.config_of("qwen3"), "only those of Qwen3-Next and later"),
    ],
)
def test_a_config_alone_says_whether_there_is_a_head(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert message in inspect(tmp_path, "mtp")["reason"]


NORM = "mtp.norm.weight"


@pytest.mark.parametrize(
    ("change", "tensors", "message"),
    [
        ({"mtp_num_hidden_layers": 2}, {}, "mtp_num_hidden_layers is 2, which is not supported"),
        ({"mtp_num_hidden_layers": "one"}, {}, 'mtp_num_hidden_layers is "one", but should be'),
        ({"mtp_use_dedicated_embeddings": True}, {}, "mtp_use_dedicated_embeddings is true"),
        ({}, {NORM: None}, f"lacks {NORM}"),
        ({}, {"mtp.fc.weight": "mtp.layers.0.mlp.up_proj.weight"}, "mtp.fc.weight"),
        ({}, {"mtp.layers.1.input_layernorm.weight": NORM}, "holds mtp.layers.1.input_layernorm"),
    ],
)
def test_a_bad_head_is_named_and_the_model_runs_without(change, tensors, message, parts, tmp_path):
    config, model, head = parts
    head = head | {name: like and head[like].clone() for name, like in tensors.items()}
    head = {name: tensor for name, tensor in head.items() if tensor is not None}
    oracle.write_checkpoint(tmp_path, config | change, model | head)
    reason = inspect(tmp_path, "mtp")["reason"]
    assert reason.startswith("the MTP head: ") and message in reason
    auto = inspect(tmp_path, "auto")
    assert (auto["supported"], auto["drafter"], auto["drafter_reason"]) == (True, None, reason)


def test_published_configs_have_a_head_in_the_format_that_they_say(shared_data):
    folders = [
        path for path in (shared_data / "configs").glob("*Qwen3.[56]*") if "mlx" not in path.name
    ]
    assert len(folders) >= 6
    for folder in folders:
        on_cpu = inspect(folder, "auto", "--device", "cpu")
        assert on_cpu["drafter"] == "MTP", folder
        if "27B" in folder.name:  # 425M parameters, of which 52M are in fc
            size = 425e6 + 52e6 if "FP8" in folder.name else 2 * 425e6
            assert on_cpu["drafter_bytes"] == pytest.approx(size, rel=0.01), folder


@pytest.mark.parametrize(
    "published",
    [
        "Qwen--Qwen3.5-27B",
        "Qwen--Qwen3.5-35B-A3B",
        "Qwen--Qwen3.6-27B-FP8",
        "nvidia--Qwen3.6-35B-A3B-NVFP4",
    ],
)
def test_the_benchmarks_shapes_have_the_published_heads(published, shared_data):
    ours = inspect(ROOT / "bench/models" / published.partition("--")[2], "mtp")
    theirs = inspect(shared_data / "configs" / published, "mtp")
    for key in ("drafter_bytes", "formats", "memory_bytes"):
        assert ours[key] == theirs[key]


@pytest.mark.parametrize("tied", [False, True])
def test_a_gpu_drafts_with_a_quantised_copy_of_a_large_lm_head(tied, tmp_path):
    def extra_bytes(vocabulary):
        config = mtp.config_of(
            "qwen3_5_text", hidden_size=1024, vocab_size=vocabulary, tie_word_embeddings=tied
        )
        (tmp_path / "config.json").write_text(json.dumps(config))
        gpu, cpu = (inspect(tmp_path, "mtp", "--device", device) for device in ("cuda", "cpu"))
        assert gpu["weight_bytes"] == cpu["weight_bytes"]
        return gpu["drafter_bytes"] - cpu["drafter_bytes"]

    assert extra_bytes(131072) == 0
    assert extra_bytes(131073) == 131073 * (1024 + 4)


@pytest.mark.gpu
@pytest.mark.skipif(not has_gpu(), reason="no GPU")
def test_the_copy_is_the_lm_head_in_fp8(kernel_cache, tmp_path):
    config = mtp.config_of(
        "qwen3_5_text", hidden_size=1024, vocab_size=131080, tie_word_embeddings=True
    )
    head = mtp.random_head(config)
    mtp.write_checkpoint(tmp_path, config, head)
    rounds = first_rounds(tmp_path, device="cuda", cache_dir=kernel_cache)
    reference = functools.partial(mtp.make_oracle, tmp_path, head, fp8_lm_head=True)
    drafting.check_logits(rounds, reference, "cuda")


@pytest.mark.parametrize("name", ["Qwen3.6-27B-FP8", "Qwen3.6-35B-A3B-NVFP4"])
def test_a_gpu_can_plan_the_heads_of_real_shapes(name, tmp_path):
    mocked_gpu.write_real_shape(tmp_path, name, num_experts=16)
    options = ("--random-weights", "--device", "cuda", "--tuning", "off", "--cache-dir", tmp_path)
    env = mocked_gpu.environment()
    millrace("bench", tmp_path, "--speculate", "mtp", *options, env=env)
    assert any("shift" in kernel.name for kernel in mocked_gpu.cached_kernels(tmp_path))
