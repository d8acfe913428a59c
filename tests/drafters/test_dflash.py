"""DFlash and DFlash 2 draft as the `dflash` package does, or are refused with the reason."""

import functools
import json

import numpy as np
import pytest
from support import ROOT, attempt, drafting, families, millrace, oracle, refusal
from support.dflash_oracle import (
    Oracle,
    config_of,
    make_checkpoint,
    parameter_shapes,
    random_tensors,
)
from support.dialects import fixtures
from support.dialects.cases import CASES
from support.oracle import ABSENT

SLIDING, FULL = "sliding_attention", "full_attention"


def layers(window, *types):
    keys = {"use_sliding_window": True, "sliding_window": window}
    return keys | {"layer_types": list(types), "num_hidden_layers": len(types)}


def make_pair(folder, family, config, **target):
    settings = {"num_hidden_layers": 3} | target
    return (
        families.make_checkpoint(folder / "target", family, **settings),
        make_checkpoint(folder / "draft", config),
    )


SCALES = {"input_embedding_scale": 2.5, "output_multiplier": 1.75, "final_logit_softcapping": 4.0}

# The target's family, the number of drafts, and the drafter's config.
DRAFTERS = {
    "causal-sliding-and-full": (
        "qwen3_5_text",
        7,
        config_of(1, SCALES, attention_bias=True, **layers(19, SLIDING, FULL, SLIDING)),
    ),
    # Gemma scales its embedding, caps its logits and has a window, none of which the drafter takes.
    "part-of-a-long-block": (
        "gemma2",
        3,
        config_of(1, {"block_size": 12, "target_layer_ids": [2, 0]}),
    ),
    "second": (
        "qwen3_5_text",
        7,
        config_of(2, is_causal=False, **layers(19, SLIDING, SLIDING)),
    ),
    "second-with-a-window-shorter-than-the-block": (
        "qwen3",
        4,
        config_of(
            2,
            SCALES | {"conv_kernel_size": 3, "conv_group_size": 24},
            is_causal=False,
            **layers(5, SLIDING, FULL),
        ),
    ),
}


def check_paths(rounds, make_oracle, device):
    """In 16 bits a near tie may go either way, so each step starts from our own draft before."""
    greedy = [one for one in rounds if one.request["temperature"] == 0]
    steps = [
        (one.tokens, one.anchor, j, 1, previous)
        for one in greedy
        for j, previous in enumerate([one.tokens[one.anchor], *one.proposed[:-1]])
    ]

    def choices(dtype):
        return np.concatenate([make_oracle(dtype).propose(*step) for step in steps])

    ours, reference = np.concatenate([one.proposed for one in greedy]), choices("float32")
    allowed = 0 if device == "cpu" else 2 * np.mean(choices("bfloat16") != reference)
    assert np.mean(ours != reference) <= allowed, f"ours are {ours}, and its {reference}"
    by_logits = np.concatenate([one.logits.argmax(1) for one in greedy])
    assert np.mean(by_logits != reference) > 0.5 > allowed, "the codebooks should matter"


@pytest.mark.parametrize("name", DRAFTERS)
def test_every_draft_is_the_oracles(name, device, kernel_cache, tmp_path):
    family, k, config = DRAFTERS[name]
    target, draft = make_pair(tmp_path, family, config)
    make_oracle = functools.cache(functools.partial(Oracle, target, draft))
    selects = "selector_rank" in config["dflash_config"]
    options = {"draft": draft, "draft_tokens": k, "by_argmax": not selects}
    rounds = drafting.check_drafter(target, make_oracle, device, kernel_cache, **options)
    if selects and device != "cpu":  # the rounds of its last mode are not greedy
        waves = [[request(count) for count in (9, 30, 47)]]
        options = {"draft": draft, "draft_tokens": k, "device": device, "cache_dir": kernel_cache}
        rounds = drafting.run(target, waves, **options)["rounds"]
    if selects:
        check_paths(rounds, make_oracle, device)


def request(count=20, vocabulary=oracle.VOCABULARY, **fields):
    prompt = oracle.random_ids(count, vocabulary, seed=count)
    return {"prompt": prompt, "max_tokens": 18, "temperature": 0} | fields


def first_rounds(target, draft, **options):
    rounds = drafting.run(target, [[request()]], draft=draft, device="cpu", **options)["rounds"]
    assert rounds
    return rounds


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return families.make_checkpoint(tmp_path_factory.mktemp("target"), "qwen3", num_hidden_layers=6)


SPELLINGS = {
    "all-at-the-top": config_of(1, dflash_config=ABSENT, block_size=5, mask_token_id=3, **SCALES),
    "the-section-wins": config_of(1, SCALES, block_size=4, output_multiplier=9.0),
    "default-block": config_of(2, {"block_size": ABSENT}),
    "causal-full-layers": config_of(1, is_causal=True),
    "default-id-of-one-layer": config_of(1, {"target_layer_ids": ABSENT}, num_hidden_layers=1),
    "default-ids-round-to-even": config_of(1, {"target_layer_ids": ABSENT}, num_hidden_layers=5),
    "a-window-of-the-whole-context": config_of(1, **layers(4096, SLIDING, FULL)),
    "late-layers-slide": config_of(
        1, use_sliding_window=True, sliding_window=9, max_window_layers=1
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_config_means_what_it_does_to_the_oracle(name, target, tmp_path):
    draft = make_checkpoint(tmp_path, SPELLINGS[name] | {"num_target_layers": 6})
    reference, rounds = Oracle(target, draft, "float32"), first_rounds(target, draft)
    assert len(rounds[0].drafts) == reference.model.block_size - 1
    drafting.check_logits(rounds, lambda dtype: reference, "cpu")


def test_the_selector_has_the_noise_of_the_target(device, kernel_cache, tmp_path):
    """Every token is a candidate here, and the noise outweighs all scores."""
    config = config_of(2, {"selector_top_k": 32}, vocab_size=32)
    target, draft = make_pair(tmp_path, "qwen3", config, vocab_size=32)
    waves = [[request(count, 32, max_tokens=25, temperature=1e6) for count in (3, 20)]]
    report = drafting.run(target, waves, draft=draft, device=device, cache_dir=kernel_cache)
    assert [one.kept for one in report["rounds"]] == [7] * 6


# ---- Storage -------------------------------------------------------------------------------------


@pytest.mark.parametrize("dialect", ["fp8-block", "modelopt-nvfp4", "gptq-v1", "ct-w4a16"])
def test_a_quantised_drafter_equals_its_decoded_weights(dialect, tmp_path):
    case, config = CASES[dialect], config_of(2, hidden_size=128, intermediate_size=128)
    target, _ = make_pair(tmp_path, "qwen3", config, hidden_size=128)
    written, decoded = {}, {}
    for name, tensor in random_tensors(config).items():
        if name.endswith(("_proj.weight", "fc.weight", "kernel_projection.weight")):
            module = name.removesuffix(".weight")
            tensors, values = fixtures.write_module(case, case.write, module, tensor)
            written, decoded[name] = written | tensors, values.float().contiguous()
        else:
            written[name] = decoded[name] = tensor
    fixtures.save(tmp_path / "quantized", case, config, written)
    oracle.write_checkpoint(tmp_path / "decoded", config, decoded)

    ours, reference = (first_rounds(target, tmp_path / name) for name in ("quantized", "decoded"))
    for one, other in zip(ours, reference, strict=True):
        assert oracle.relative_error(one.logits, other.logits) < 1e-4
        assert one.proposed == other.proposed


@pytest.fixture(scope="module")
def second():
    config = config_of(2, num_target_layers=6)
    return config, random_tensors(config)


def inspect(model, draft, *options):
    return json.loads(attempt("inspect", model, "--draft", draft, "--json", *options).stdout)


def test_quantize_covers_all_but_the_codebooks(target, second, tmp_path):
    config, tensors = second
    draft = oracle.write_checkpoint(tmp_path, config, tensors)
    plain, small = (
        inspect(target, draft, *options)["drafter_bytes"] for options in ((), ("--quantize", "fp8"))
    )
    assert plain == sum(tensor.nbytes for tensor in tensors.values())
    matrices = [t for name, t in tensors.items() if t.ndim == 2 and "codebook" not in name]
    assert plain - small == sum(t.numel() - 4 * len(t) for t in matrices)  # a scale for each row


def test_the_codebooks_may_be_saved_as_embeddings(target, second, tmp_path):
    config, tensors = second
    forms = [tensors, families.renamed(tensors, "codebook$", "codebook.weight")]
    bare, suffixed = (
        first_rounds(target, oracle.write_checkpoint(tmp_path / str(i), config, form))[0].proposed
        for i, form in enumerate(forms)
    )
    assert bare == suffixed


@pytest.mark.parametrize("options", [(), ("--quantize", "int4")])
def test_random_weights_need_only_the_config(options, target, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_of(2, num_target_layers=6)))
    sizes = ("--prompt", 8, "--generate", 12, "--device", "cpu")
    report = millrace("bench", target, "--draft", tmp_path, "--random-weights", *sizes, *options)
    assert "7 drafts" in report


# ---- Refusals ------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("section", "top", "message"),
    [
        ({"attention_sink_bias": True}, {}, "attention_sink_bias is true, which is not supported"),
        ({}, {"add_swa_attention_sink_bias": True}, "add_swa_attention_sink_bias is true, which"),
        ({"causal": False}, {}, "causal is false, which is not supported"),
        ({}, {"speculators_model_type": "dflash"}, 'speculators_model_type is "dflash", which'),
        ({}, {"architectures": ["DFlash3DraftModel"]}, 'architectures is ["DFlash3DraftModel"]'),
        ({}, {"model_type": "llama"}, 'model_type is "llama", which is not supported'),
        ({}, {"dflash_config": [8]}, "dflash_config is [8], but should be an object"),
        ({}, {"is_causal": "no"}, 'is_causal is "no", but should be true or false'),
        ({"block_size": 17}, {}, "block_size is 17, but should be a whole number from 2 to 16"),
        ({"block_size": 1}, {}, "block_size is 1, but"),
        ({"mask_token_id": ABSENT}, {}, "mask_token_id is missing"),
        ({"mask_token_id": 1003}, {}, "mask_token_id is 1003, but should be a whole number from 0"),
        ({"output_multiplier": "2"}, {}, 'output_multiplier is "2", but'),
        ({"target_layer_ids": []}, {}, "target_layer_ids is [], but should be a list of 1 to 16"),
        ({"target_layer_ids": [-1]}, {}, "target_layer_ids is [-1], but"),
        ({"target_layer_ids": [0] * 17}, {}, "but should be a list of 1 to 16 layers"),
        ({"target_layer_ids": ABSENT}, {"num_target_layers": ABSENT}, "num_target_layers is miss"),
        ({"conv_group_size": 16}, {}, "conv_group_size is 16, but should be a divisor"),
        ({"conv_kernel_size": ABSENT}, {}, "conv_kernel_size is missing"),
        ({"selector_top_k": 33}, {}, "selector_top_k is 33, but"),
        ({}, {"hidden_size": 176}, "hidden_size is 176, but this model's is 168"),
        ({}, {"vocab_size": 1024}, "vocab_size is 1024, but this model's is 1003"),
        ({}, {"num_target_layers": 7}, "num_target_layers is 7, but this model's is 6"),
        ({"target_layer_ids": [1, 6]}, {}, "target_layer_ids has 6, but the model has only 6"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(section, top, message, target, tmp_path):
    config = config_of(2, section, **{"num_target_layers": 6} | top)
    (tmp_path / "config.json").write_text(json.dumps(config))
    reason = inspect(target, tmp_path)["reason"]
    assert reason.startswith("the drafter: ") and message in reason


CODEBOOK = "candidate_selector.successor_codebook"


@pytest.mark.parametrize(
    ("change", "tensors", "message"),
    [
        ({}, {CODEBOOK: None}, f"lacks {CODEBOOK}"),
        ({}, {CODEBOOK: "fc.weight"}, CODEBOOK),
        ({}, {"layers.0.self_attn.sinks": "norm.weight"}, "holds layers.0.self_attn.sinks"),
        ({"architectures": ["DFlashDraftModel"]}, {}, "holds candidate_selector."),
    ],
)
def test_tensors_that_do_not_fit_are_named(change, tensors, message, target, second, tmp_path):
    config, own = second
    own = own | {name: like and own[like].clone() for name, like in tensors.items()}
    own = {name: tensor for name, tensor in own.items() if tensor is not None}
    oracle.write_checkpoint(tmp_path, config | change, own)
    assert message in inspect(target, tmp_path)["reason"]


def test_a_block_limits_the_drafts(target, second, tmp_path):
    draft = oracle.write_checkpoint(tmp_path, *second)
    assert "makes at most 7 drafts" in inspect(target, draft, "--draft-tokens", 8)["reason"]


def test_a_step_must_hold_a_whole_block(target, second, tmp_path):
    draft = oracle.write_checkpoint(tmp_path, *second)
    command = ["bench", target, "--draft", draft, "--device=cpu", "--prompt=8", "--generate=4"]
    command += ["--draft-tokens=3", "--json", "--prefill-chunk"]
    assert "needs steps of 8 tokens" in refusal(*command, 7)
    assert json.loads(millrace(*command, 8))["draft_tokens"] == 3


# ---- Real shapes ---------------------------------------------------------------------------------

SHAPES = ROOT / "bench" / "models"


@pytest.mark.parametrize(
    ("name", "drafter", "model"),
    [
        ("z-lab--Qwen3.8-27B-DFlash2", "DFlash 2", "Qwen--Qwen3.5-27B"),
        ("incoai--Qwen3.6-35B-A3B-DFlash2", "DFlash 2", "nvidia--Qwen3.6-35B-A3B-NVFP4"),
        ("z-lab--Qwen3.5-4B-DFlash", "DFlash", None),
    ],
)
def test_published_drafters_have_the_oracles_size(name, drafter, model, shared_data, tmp_path):
    draft = shared_data / "drafters" / name
    config = json.loads((draft / "config.json").read_text())
    size = 2 * sum(np.prod(shape) for shape in parameter_shapes(config).values())
    sizes = {"hidden_size": 2560, "vocab_size": 248320, "num_hidden_layers": 32}  # Qwen3.5-4B's
    (tmp_path / "config.json").write_text(json.dumps(families.config_of("qwen3_5_text", **sizes)))
    report = inspect(
        shared_data / "configs" / model if model else tmp_path, draft, "--device", "cuda"
    )
    assert (report["reason"], report["drafter"], report["drafter_bytes"]) == (None, drafter, size)


def test_the_benchmarks_shape_is_the_published_one(shared_data):
    drafts = [SHAPES / "Qwen3.8-27B-DFlash2", shared_data / "drafters/z-lab--Qwen3.8-27B-DFlash2"]
    ours, published = (inspect(SHAPES / "Qwen3.6-27B-FP8", draft) for draft in drafts)
    assert ours["drafter"] == "DFlash 2" and ours == published
