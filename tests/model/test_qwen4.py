"""Qwen4's hyper-connections, sparse attention and n-gram tables give transformers' logits, however
the model is stored, cut or stepped through.

The indexer's choice of blocks can tip on a near tie, as the routing can, and exact ties at zero are
common. So tokens are chosen for both, in the way that routing.py explains."""

import json

import numpy as np
import pytest
from millrace import Engine
from support import ROOT, SHARED_DATA, families, millrace, oracle, ranks, refusal, routing
from support.oracle import ABSENT, Reference, our_logits, random_ids

END_TOKEN = oracle.TINY["eos_token_id"]
TABLE = "model.layers.0.ple.ple_embedding."

# As a share of the scores' spread.
MARGINS = {"cpu": 1e-3, "cuda": 0.15}

# The second table is in the last of two stages, after streams that have not settled.
DEEP = dict(num_hidden_layers=4, ple_layer_ids=[3, 1], attention_bias=True)
ODD = dict(hc_count=3, hc_lowrank=7, hidden_size=52, indexer_head_dim=18, norm_topk_prob=False)
ODD |= dict(indexer_compress_ratio=3, ngram_size=4, ple_conv_kernel_size=3, ple_embed_dim=30)
ODD |= dict(output_gate_type=ABSENT, eos_token_id=[END_TOKEN, 5], tie_word_embeddings=True)


def block_scores(indexer, hidden, rope):
    """[tokens][blocks], with -inf for a block that the token has not completed."""
    import torch
    from transformers.models.qwen4_exp.modeling_qwen4_exp import apply_rotary_pos_emb

    ratio, count = indexer.compress_ratio, hidden.shape[1]
    heads = indexer.index_qk_proj(hidden).unflatten(-1, (-1, indexer.index_head_dim))
    queries = apply_rotary_pos_emb(indexer.q_layernorm(heads[:, :, :-1]), None, *rope, 2)
    end = count // ratio * ratio
    pooled = indexer.k_layernorm(heads[:, :end, -1:].unflatten(1, (-1, ratio)).mean(2))
    keys = apply_rotary_pos_emb(pooled, None, *(part[:, :end:ratio] for part in rope), 2)
    scores = torch.einsum("thd,bd->thb", queries[0], keys[0, :, 0]).relu().sum(1).cpu().numpy()
    complete = np.arange(end // ratio) < (np.arange(count)[:, None] + 1) // ratio
    return np.where(complete, scores, -np.inf)


def near_ties(model, ids, device):
    """For each token, whether any of its choices of blocks or experts is close."""
    close = [np.zeros(len(ids), bool)]

    def keep(indexer, inputs):
        scores = block_scores(indexer, *inputs[:2])
        margin = MARGINS[device] * scores[np.isfinite(scores)].std()
        ranked, top_k = -np.sort(-scores), indexer.block_topk
        close.append(ranked[:, top_k] > ranked[:, top_k - 1] - margin)

    indexers = [module for name, module in model.named_modules() if name.endswith("indexer")]
    hooks = [indexer.register_forward_pre_hook(keep) for indexer in indexers]
    routed = routing.run_routers(model, ids)
    if not routed:
        oracle.model_logits(model, ids)
    for hook in hooks:
        hook.remove()
    return np.any(close + [layer.is_close(routing.MARGINS[device]) for layer in routed], 0)


def make_reference(folder, device="cpu", count=45, model=None):
    """Draws a token again until it chooses clearly. One in six is the end token."""
    model, chance = model or oracle.load_model(folder), np.random.default_rng(1)
    ids, close = np.zeros(count, int), np.ones(count, bool)
    for _ in range(20 * count):
        drawn = chance.integers(oracle.VOCABULARY, size=count)
        ids[close] = np.where(chance.random(count) < 1 / 6, END_TOKEN, drawn)[close]
        close = near_ties(model, ids.tolist(), device)
        if not close.any():
            assert END_TOKEN in ids[:-2]
            return Reference(folder, ids.tolist(), model)
    raise AssertionError("no tokens choose clearly enough")


def make_parts(**overrides):
    config = families.config_of("qwen4_exp_text", **overrides)
    return config, families.published(config, oracle.random_tensors(config))


def check_paths(reference, device, *options):
    for prefill, more in [(None, ()), (len(reference.ids) - 5, ("--prefill-chunk", 7)), (1, ())]:
        given = ("--device", device, *options, *more)
        ours = our_logits(reference.folder, reference.ids, *given, prefill=prefill)
        reference.check(ours, device)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    config, tensors = make_parts()
    folder = oracle.write_checkpoint(tmp_path_factory.mktemp("qwen4"), config, tensors)
    return config, tensors, make_reference(folder)


# ---- Logits --------------------------------------------------------------------------------------


def test_every_path_gives_the_reference(device, kernel_cache, tmp_path):
    reference = make_reference(families.make_checkpoint(tmp_path, "qwen4_exp"), device, 27)
    assert reference.tolerance(device) < 0.03, "transformers' own 16-bit run chose otherwise"
    options = ("--cache-dir", kernel_cache, "--tuning", "off")
    check_paths(reference, device, *options)
    first, second = (
        our_logits(tmp_path, reference.ids, "--device", device, "--deterministic", *options, **how)
        for how in ({}, {"prefill": 20})
    )
    assert np.array_equal(first, second)
    reference.check(first, device)


def test_ranks_and_stages(tmp_path):
    reference = make_reference(families.make_checkpoint(tmp_path, "qwen4_exp_text", **DEEP))
    layouts = [dict(tp=1), dict(tp=2), dict(tp=3, ep=True), dict(pp=2), dict(tp=2, pp=4)]
    ranks.check_logits(tmp_path, reference, layouts, "cpu", "--prefill-chunk", 19)


def test_the_cpu_takes_any_size(tmp_path):
    reference = make_reference(families.make_checkpoint(tmp_path, "qwen4_exp_text", **ODD))
    check_paths(reference, "cpu", "--block-size", 6)
    ranks.check_logits(tmp_path, reference, [dict(tp=3)], "cpu", "--block-size", 3)
    assert "--block-size that is a multiple of 3" in refusal("bench", tmp_path, "--device", "cpu")


def test_qwen4_moe_is_the_same_model(small, tmp_path):
    """Its table is in one piece here, and its hash is left to the config."""
    config, _, reference = small
    whole = oracle.random_tensors(config)
    assert f"{TABLE}ngram_embedding.weight" in whole and f"{TABLE}layer_multipliers" not in whole
    types = {
        "model_type": "qwen4_moe_text",
        "layer_types": ["linear_attention", "indexed_attention"],
    }
    outer = {"model_type": "qwen4_moe", "text_config": config | types}
    oracle.write_checkpoint(tmp_path, outer, families.renamed(whole, r"^model\.", families.INNER))
    reference.check(our_logits(tmp_path, reference.ids, "--device", "cpu", prefill=30), "cpu")


def test_dense_qwen4(tmp_path):
    """The oracle is qwen4_exp, with only its shared experts."""
    config, tensors = make_parts(ple_layer_ids=[])
    model = oracle.load_model(oracle.write_checkpoint(tmp_path / "experts", config, tensors))
    for layer in model.model.layers:
        layer.mlp = layer.mlp.shared_expert
    kept = {k: v for k, v in tensors.items() if ".mlp." not in k or ".shared_expert." in k}
    dense = config | {"model_type": "qwen4_text", "intermediate_size": 88}
    folder = tmp_path / "dense"
    oracle.write_checkpoint(folder, dense, families.renamed(kept, r"shared_expert\.", ""))
    ranks.check_logits(folder, make_reference(folder, model=model), [{}, dict(tp=2)], "cpu")


def test_an_fp8_table_with_its_own_hash(small, tmp_path):
    """The stored hash wins over the one that the config implies."""
    import torch

    config, tensors, _ = small
    shuffled = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
    decoded = tensors | {TABLE + name: tensors[TABLE + name].flip(0) for name in shuffled}
    stored = decoded | {f"{TABLE}ngram_embedding.weight_scale": torch.tensor([2.0**-7])}
    for name in [name for name in tensors if ".shard_" in name]:
        stored[name] = (tensors[name] * 2**7).to(torch.float8_e4m3fn)
        decoded[name] = stored[name].to(torch.bfloat16) * 2**-7
    reference = make_reference(oracle.write_checkpoint(tmp_path / "decoded", config, decoded))
    folder = oracle.write_checkpoint(tmp_path / "stored", config, stored)
    ranks.check_logits(folder, reference, [{}, dict(tp=3)], "cpu")


def test_every_matrix_in_fp8(small, tmp_path):
    import torch

    config, tensors, _ = small
    stored, decoded = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and any(word in name for word in ("_proj", "hyper_connection")):
            stored[name] = (tensor * 2**6).to(torch.float8_e4m3fn)
            stored[f"{name}_scale"] = torch.tensor(2.0**-6)
            decoded[name] = stored[name].to(torch.bfloat16) * 2**-6
    reference = make_reference(oracle.write_checkpoint(tmp_path / "decoded", config, decoded))
    scheme = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
    folder = oracle.write_checkpoint(tmp_path / "stored", config | scheme, stored)
    ranks.check_logits(folder, reference, [{}, dict(tp=2)], "cpu")


# ---- The engine ----------------------------------------------------------------------------------


@pytest.mark.parametrize("drafter", ["ngram", "model", "model-in-stages"])
def test_rejected_drafts_and_prefix_hits_change_no_reply(drafter, small, tmp_path):
    """The bias leaves three tokens to choose from, so that n-grams recur and often mislead."""
    folder, prompt = families.make_checkpoint(tmp_path, "qwen4_exp_text", **DEEP), random_ids(70)
    bias = dict.fromkeys([END_TOKEN, 7, 8], 99)
    request = dict(max_tokens=60, seed=1, temperature=8, logit_bias=bias)
    request |= dict(ids_only=True, ignore_eos=True, logprobs=2)
    with Engine(folder, device="cpu", threads=1, speculate="off") as engine:
        expected = engine.generate(prompt, **request)
    options = dict(speculate="ngram") if drafter == "ngram" else dict(draft=folder)
    options |= ranks.keywords("cpu", pp=2 if drafter == "model-in-stages" else 1)
    options |= dict(threads=1, prefill_chunk=24, draft_tokens=4, fixed_drafts=True)
    with Engine(folder, **options) as engine:
        for reply in [engine.generate(prompt, **request) for _ in range(3)]:
            assert (reply.token_ids, reply.logprobs) == (expected.token_ids, expected.logprobs)
        stats = engine.stats()
        greedy = engine.generate(prompt, max_tokens=21, ids_only=True, ignore_eos=True)
        after = engine.stats()
    assert stats["cached_tokens"] > 0
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    if drafter != "ngram":  # the model drafts for itself, so its draft passes must be exact too
        counts = [after[key] - stats[key] for key in ("accepted_tokens", "drafted_tokens")]
        assert len(greedy.token_ids) == 21 and counts[0] == counts[1] > 0


# ---- Sizes and refusals --------------------------------------------------------------------------


def inspect(folder, *options):
    return json.loads(millrace("inspect", folder, "--json", *options))


def test_flash_next_keeps_its_table_off_the_card():
    folder = SHARED_DATA / "more-configs" / "Qwen--Qwen3.8-Flash-Next"
    if not folder.exists():
        pytest.skip("no published configs")
    shapes = oracle.parameter_shapes(json.loads((folder / "config.json").read_text()))
    table = 2 * sum(np.prod(shape) for name, shape in shapes.items() if "ngram_embedding" in name)
    report = inspect(folder, "--context", 1)
    assert report["supported"] and report["drafter"] is None
    assert report["parameters"] == sum(map(np.prod, shapes.values()))
    assert report["host_table_bytes"] == table
    assert 0 < report["memory_bytes"] - (report["weight_bytes"] - table) < 2**28
    assert inspect(folder, "--device", "cpu")["memory_bytes"] > report["weight_bytes"]


def test_a_random_table_costs_little(small, tmp_path):
    """As stored, this one would be 190 GB."""
    (tmp_path / "config.json").write_text(json.dumps(small[0] | {"ngram_vocab_size_base": 10**9}))
    options = ("--device", "cpu", "--memory", "200M", "--prompt", 40, "--generate", 2, "--profile")
    assert "ngram_embed" in millrace("bench", tmp_path, "--random-weights", *options)


def test_a_host_that_is_too_small_is_refused(small, tmp_path):
    """The table is a hole in a sparse file, and reading it would take hours."""
    import torch

    config = small[0] | {
        "ngram_vocab_size_base": 10**9,
        "heads_per_ngram": 1,
        "ple_embed_dim": 2048,
    }
    tensors = {k: v for k, v in small[1].items() if not k.startswith(TABLE)}
    for name in ("model.layers.0.ple.key_proj.weight", "model.layers.0.ple.value_proj.weight"):
        tensors[name] = torch.zeros(len(tensors[name]), 2048, dtype=torch.bfloat16)
    oracle.write_checkpoint(tmp_path, config, tensors, shards=2)
    name = f"{TABLE}ngram_embedding.weight"
    shape = oracle.parameter_shapes(config)[name]
    size = 2 * shape[0] * shape[1]
    header = json.dumps({name: {"dtype": "BF16", "shape": shape, "data_offsets": [0, size]}})
    with open(tmp_path / "table.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.truncate(8 + len(header) + size)
    index = tmp_path / "model.safetensors.index.json"
    names = json.loads(index.read_text())["weight_map"] | {name: "table.safetensors"}
    index.write_text(json.dumps({"weight_map": names}))
    message = refusal("bench", tmp_path, "--device", "cpu")
    assert "too little host memory" in message and "n-gram table" in message


def test_a_damaged_table_is_refused(small, tmp_path):
    import torch

    config, tensors, _ = small
    shard, sizes = f"{TABLE}ngram_embedding.shard_3.weight", f"{TABLE}ngram_heads_vocab_sizes"
    in_fp8 = {k: v.to(torch.float8_e4m3fn) for k, v in tensors.items() if ".shard_" in k}
    for changes, words in [
        ({shard: None}, "only the first"),
        ({shard: tensors[shard][:, 1:].contiguous()}, "shard_3.weight is BF16 of shape"),
        ({shard: tensors[shard].to(torch.int8)}, "shard_3.weight is I8"),
        ({f"{shard}_scale": torch.ones(1)}, "shard_3.weight_scale"),
        (in_fp8, "needs a weight_scale"),
        ({sizes: tensors[sizes] * 2}, "ngram_heads_vocab_sizes[3]"),
        ({sizes: tensors[sizes] * 0}, "ngram_heads_vocab_sizes[0] is 0"),
        ({sizes: tensors[sizes].float()}, "calls for I64"),
        ({f"{TABLE}layer_multipliers": torch.tensor([1, 2**62, 3])}, "layer_multipliers[1]"),
    ]:
        changed = {k: v for k, v in (tensors | changes).items() if v is not None}
        assert words in inspect(oracle.write_checkpoint(tmp_path, config, changed))["reason"]


@pytest.mark.parametrize(
    "key, value",
    [
        ("hc_count", 1),
        ("output_gate_type", "gelu"),
        ("indexer_kv_heads", 2),
        ("indexer_budget", 13),
        ("indexer_head_dim", 8),
        ("indexer_n_heads", None),
        ("ple_layer_ids", [0]),
        ("ple_embed_dim", 98),
        ("eos_token_id", None),
    ],
)
def test_a_wrong_setting_is_named(key, value, tmp_path):
    config = families.config_of("qwen4_exp_text", **{key: value})
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert key in inspect(tmp_path)["reason"]


def test_drafters_that_read_hidden_states_are_refused(tmp_path):
    eagle = ROOT / "tests/support/drafter_shapes/eagle3"
    sizes = {"hidden_size": 4096, "vocab_size": 128256, "num_hidden_layers": 32}
    (tmp_path / "config.json").write_text(json.dumps(families.config_of("qwen4_exp_text", **sizes)))
    for options in ("--speculate", "mtp"), ("--draft", eagle):
        assert "hyper-connections" in inspect(tmp_path, *options)["reason"]
