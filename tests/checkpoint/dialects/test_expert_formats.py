"""Quantised experts, and quantised families other than Llama, against transformers on the weights
that their own library decodes."""

import dataclasses
import json

import numpy as np
import pytest
from support import families, has_gpu, millrace, oracle, ranks, routing
from support.dialects import experts, fixtures
from support.dialects.cases import gptq, writer
from support.dialects.experts import EXPERT_CASES

GPU = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="no GPU")]
RUNS = [(name, "cpu") for name in EXPERT_CASES]
RUNS += [pytest.param(name, "cuda", marks=GPU) for name, c in EXPERT_CASES.items() if c.on_gpu]
IDS = oracle.random_ids(30, experts.SIZES["vocab_size"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return fixtures.finder(experts.build, EXPERT_CASES, tmp_path_factory)


def inspect(folder, *options):
    return json.loads(millrace("inspect", folder, "--json", *options))


def cpu_logits(folder, *options):
    return oracle.our_logits(folder, IDS, "--device", "cpu", *options, prefill=25)


def rewrite(source, folder, change):
    from safetensors.torch import load_file

    tensors = load_file(source / "model.safetensors")
    change(tensors)
    return oracle.write_checkpoint(
        folder, json.loads((source / "config.json").read_text()), tensors
    )


@pytest.mark.parametrize(("name", "device"), RUNS)
def test_logits(name, device, model, kernel_cache):
    stored = model(name) / "stored"
    assert inspect(stored)["formats"].keys() - {"bf16"} == EXPERT_CASES[name].formats
    reference = routing.reference(model(name) / "decoded", 60, device)
    options = ("--device", device, "--cache-dir", kernel_cache, "--tuning", "off")
    options += ("--activations", "16bit", "--prefill-chunk", 37)
    reference.check(oracle.our_logits(stored, reference.ids, *options, prefill=45), device)
    if device == "cpu":
        layouts = [dict(tp=2), dict(tp=4), dict(tp=8), dict(tp=2, pp=2, ep=True)]
        ranks.check_logits(stored, reference, layouts, device, *options[2:])


@pytest.mark.gpu
@pytest.mark.ranks
@pytest.mark.skipif(not has_gpu(), reason="no GPU")
@pytest.mark.parametrize("name", ["qwen3-fp8-block", "gpt-oss-mxfp4", "gemma4-nvfp4"])
def test_logits_on_two_ranks_of_a_gpu(name, model, kernel_cache):
    reference = routing.reference(model(name) / "decoded", 60, "cuda")
    options = ("--cache-dir", kernel_cache, "--tuning", "off", "--activations", "16bit")
    ranks.check_logits(model(name) / "stored", reference, [dict(tp=2)], "cuda", *options)


def test_experts_take_the_largest_of_their_input_scales(model, tmp_path):
    def shrink(keep):
        def change(tensors):
            for name in tensors:
                if "input_scale" in name and ".experts." in name and keep not in name:
                    tensors[name] = tensors[name] / 3

        return change

    stored, option = model("mixtral-fp8-static") / "stored", ("--activations", "checkpoint")
    logits = cpu_logits(stored, *option)
    one_left = rewrite(stored, tmp_path / "one", shrink("experts.4."))
    none_left = rewrite(stored, tmp_path / "none", shrink("no such name"))
    assert np.array_equal(cpu_logits(one_left, *option), logits)
    assert not np.array_equal(cpu_logits(none_left, *option), logits)


@pytest.mark.parametrize(
    ("family", "settings"), [("gpt_oss", experts.GPT_OSS), ("qwen3_5_moe", experts.SHARED)]
)
def test_quantising_on_load_rounds_each_expert_as_modelopt_does(family, settings, tmp_path):
    case = experts.Case(family, settings, {}, {r"proj": writer("modelopt_nvfp4")}, set())
    if family == "gpt_oss":  # whose gates and ups are quantised apart, once they are rows

        def lay_out(tensors):
            rows = experts.gpt_oss_rows(tensors)
            for name in [name for name in rows if name.endswith("gate_up_proj.weight")]:
                fused = rows.pop(name)
                rows |= {f"{half}{name}": fused[:, half::2] for half in (0, 1)}
            return rows

        case = dataclasses.replace(case, lay_out=lay_out)
    config = families.config_of(family, **experts.SIZES | settings)
    plain = oracle.random_tensors(config)
    for name, tensors in {"plain": plain, "decoded": experts.quantize(case, plain)[1]}.items():
        published = experts.copies(families.published(config, tensors))
        oracle.write_checkpoint(tmp_path / name, config, published)
    reference = routing.reference(tmp_path / "decoded", 30, "cpu")
    options = ("--device", "cpu", "--quantize", "nvfp4")
    reference.check(oracle.our_logits(tmp_path / "plain", reference.ids, *options), "cpu")


def test_an_experts_missing_or_odd_tensor_is_named(model, tmp_path):
    import torch

    def remove(name):
        return lambda tensors: tensors.pop(name)

    def shorten(name):
        return lambda tensors: tensors.update({name: tensors[name][:-1].clone()})

    def add(name):
        return lambda tensors: tensors.update({name: torch.ones(2, 2)})

    path = "model.layers.1.mlp.experts"
    faults = [
        ("qwen3-nvfp4", remove, f"{path}.3.up_proj.weight_scale_2"),
        ("qwen3-nvfp4", shorten, f"{path}.5.down_proj.weight_scale"),
        ("qwen3-nvfp4", add, f"{path}.6.up_proj.weight"),
        ("qwen3-nvfp4", add, f"{path}.2.up_proj.pre_quant_scale"),
        ("gpt-oss-mxfp4", shorten, f"{path}.gate_up_proj_scales"),
        ("gpt-oss-mxfp4", shorten, f"{path}.down_proj_bias"),
        ("gpt-oss-mxfp4", remove, f"{path}.down_proj_scales"),
        ("gpt-oss-mxfp4", remove, "model.layers.0.self_attn.sinks"),
    ]
    for index, (case, fault, name) in enumerate(faults):
        report = inspect(rewrite(model(case) / "stored", tmp_path / str(index), fault(name)))
        assert not report["supported"] and name in report["reason"]

    lost = remove(f"{path}.3.up_proj.input_scale")
    reason = inspect(rewrite(model("qwen3-nvfp4") / "stored", tmp_path / "lost", lost))["reason"]
    assert f"{path}.3.up_proj" in reason and "input scales" in reason


@pytest.mark.parametrize(
    ("writers", "words"),
    [
        ({r"\.experts\.": writer("gptqmodel", 4, 64, 1, order="own")}, "act-order"),
        ({r"\.experts\.[0-4]": writer("gptqmodel", 4, 64, 1)}, "stored alike"),
    ],
)
def test_experts_that_cannot_be_one_operator_are_refused(writers, words, tmp_path):
    case = experts.Case("qwen3_moe", experts.EXPERTS, gptq(4, 64, sym=False), writers, set())
    assert words in inspect(experts.build(tmp_path, case) / "stored")["reason"]
