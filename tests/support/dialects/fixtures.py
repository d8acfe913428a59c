"""Tiny quantised models, with transformers' logits on the weights as their library decodes them.

A machine without those libraries can test from a saved copy of the GPU's cases:

    PYTHONPATH=tests python -m support.dialects.fixtures FOLDER
    MILLRACE_TEST_FIXTURES=FOLDER pytest -m gpu tests/checkpoint/dialects/test_{dialect_m,expert}*
"""

import copy
import functools
import json
import os
import sys
from pathlib import Path

import numpy as np

from support import has_gpu, oracle
from support.dialects import experts
from support.dialects.cases import CASES

MODEL = {
    "vocab_size": 52,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,  # for 8 ranks
    "num_key_value_heads": 1,
}
IDS = oracle.random_ids(300, MODEL["vocab_size"])
ATTENTION = "model.layers.0.self_attn"


def save(folder, case, config, tensors):
    """Writes a checkpoint, with the case's settings where its dialect keeps them."""
    in_config = case.settings is not None and not case.side_file
    config = config | ({"quantization_config": case.settings} if in_config else {})
    tensors = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    oracle.write_checkpoint(folder, config, tensors)
    if case.side_file:
        Path(folder, case.side_file).write_text(json.dumps(case.settings))
    return folder


def write_module(case, write, module, matrix):
    """A module's tensors by their full names, and its values."""
    import torch

    stored, values = write(matrix)
    for suffix, value in case.input_tensors.items():
        stored[suffix] = torch.tensor([value], dtype=torch.int8 if type(value) is int else None)
    return {f"{module}.{suffix}": tensor for suffix, tensor in stored.items()}, values


def plain_tensors(config):
    tensors = oracle.random_tensors(config)
    tensors["model.layers.0.mlp.up_proj.weight"] *= 2  # so its scales are twice those of the gate
    return tensors


def quantize(case, config):
    """The tensors to store, and those that a plain model with the same values would have."""
    import torch

    stored, decoded = {}, {}
    for name, tensor in plain_tensors(config).items():
        module = name.removesuffix(".weight")
        last = module.rsplit(".", 1)[-1]
        write = case.writers.get(last, case.write if last.endswith("_proj") else None)
        if write and tensor.ndim == 2:
            tensors, decoded[name] = write_module(case, write, module, tensor)
            stored |= tensors
        else:
            stored[name] = decoded[name] = tensor
    for suffix, scales in case.kv_scales.items():
        shape = (-1, 1, 1) if isinstance(scales, list) else ()
        stored[f"{ATTENTION}.{suffix}"] = torch.tensor(scales).reshape(shape)
    return stored, decoded


def run(model, round_inputs=None, kv_scales=None):
    import torch

    from support.dialects.rounding import Fp8Cache

    def hook(_, inputs):
        return round_inputs(inputs[0].float()).to(inputs[0].dtype)

    linears = [part for name, part in model.named_modules() if name.endswith("_proj")]
    hooks = [linear.register_forward_pre_hook(hook) for linear in linears if round_inputs]
    with torch.inference_mode():
        cache = Fp8Cache(*kv_scales) if kv_scales else None
        logits = model(torch.tensor([IDS]), past_key_values=cache).logits[0]
    for handle in hooks:
        handle.remove()
    return logits.float().numpy()


# The 16-bit references are slow on a CPU, and only a GPU's tests read them: here, or from the
# fixtures that running this file saves.
FOR_GPU = has_gpu() or __name__ == "__main__"


def write_reference(folder, config, decoded, round_inputs=None, kv_scales=None):
    """Saves the f32 logits, and how far from them transformers lands when it rounds as each of our
    devices does: in f32 for the CPU, and in the model's 16-bit type for a GPU."""
    import torch
    import transformers

    settings = transformers.AutoConfig.for_model(**config | {"torch_dtype": "float32"})
    exact = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager")
    for name, parameter in exact.eval().named_parameters():
        parameter.data = decoded[name].float()
    models = {"cpu": exact}
    if FOR_GPU:
        models["cuda"] = copy.deepcopy(exact)
        for parameter in models["cuda"].parameters():  # and not the RoPE frequencies, as on loading
            parameter.data = parameter.data.to(getattr(torch, config["torch_dtype"]))

    logits = run(exact)
    errors = (
        {"plain": {"cuda": oracle.relative_error(run(models["cuda"]), logits)}} if FOR_GPU else {}
    )
    for mode, option in {"round_inputs": round_inputs, "kv_scales": kv_scales}.items():
        if option:
            errors[mode] = {
                device: oracle.relative_error(run(model, **{mode: option}), logits)
                for device, model in models.items()
            }
    np.save(folder / "logits.npy", logits)
    (folder / "errors.json").write_text(json.dumps(errors))


def build(folder, case):
    config = oracle.tiny_config(**MODEL | case.model)
    stored, decoded = quantize(case, config)
    save(folder, case, config, stored)
    scales = [stored[f"{ATTENTION}.{suffix}"] for suffix in case.kv_scales]
    kv_scales = scales and (scales[0], scales[-1])
    write_reference(folder, config, decoded, case.round_inputs, kv_scales)
    return folder


def finder(make, cases, tmp_path_factory):
    """Gives a function from a case's name to its folder: the saved one if there is one."""

    @functools.cache
    def find(name):
        saved = os.environ.get("MILLRACE_TEST_FIXTURES")
        if saved and Path(saved, name).is_dir():
            return Path(saved, name)
        return make(tmp_path_factory.mktemp(name), cases[name])

    return find


if __name__ == "__main__":
    for case in CASES.values():
        if case.on_gpu:
            build(Path(sys.argv[1], case.name), case)
    for name, case in experts.EXPERT_CASES.items():
        if case.on_gpu:
            experts.build(Path(sys.argv[1], name), case)
