"""Whole checkpoints from AutoRound, and what it reads from them, for a JSON list of jobs.

Importing the library patches transformers, so it gets a process of its own. A job has `source`,
`out`, `format` and the quantiser's `options`. `out` receives the checkpoint, and as logits.npy the
f32 logits of `ids` from the layers that AutoRound's loader makes of it.
"""

import gc
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models

from support.dialects.writers import library

sys.modules["datasets"] = mock.MagicMock(__spec__=mock.Mock())  # only calibration needs it
gc.collect = mock.Mock()  # the library would spend most of its time here
gc.disable()


def write(job):
    from auto_round import AutoRound

    model = transformers.AutoModelForCausalLM.from_pretrained(job["source"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    quantiser = AutoRound(
        model,
        tokenizer,
        iters=0,
        low_cpu_mem_usage=False,
        disable_opt_rtn=True,
        device_map="cpu",
        enable_torch_compile=False,
        **job["options"],
    )
    _, folder = quantiser.quantize_and_save(job["out"], format=job["format"])
    for file in Path(folder).iterdir():
        file.rename(Path(job["out"], file.name))


def load_awq(job):
    """AutoRound leaves this packing to other libraries, so AutoAWQ decodes it."""
    decode = library("awq.utils.packing_utils").dequantize_gemm
    stored = load_file(Path(job["out"], "model.safetensors"))
    model = transformers.AutoModelForCausalLM.from_pretrained(job["source"])
    model.load_state_dict(stored, strict=False)
    for name, module in model.named_modules():
        if f"{name}.qweight" in stored:
            words, zeros, scales = (stored[f"{name}.{x}"] for x in ("qweight", "qzeros", "scales"))
            module.weight.data = decode(words, zeros, scales.float(), 4, 128).T
    return model


def load(job):
    if "awq" in Path(job["out"], "config.json").read_text():
        return load_awq(job)
    settings = transformers.AutoRoundConfig(backend="torch")
    return transformers.AutoModelForCausalLM.from_pretrained(
        job["out"], quantization_config=settings
    )


def read(job):
    model = load(job)
    model.set_attn_implementation("eager")
    with torch.inference_mode():
        logits = torch.nn.Module.float(model)(torch.tensor([job["ids"]])).logits[0]
    np.save(Path(job["out"], "logits.npy"), logits.numpy())


if __name__ == "__main__":
    for job in json.loads(sys.argv[1]):
        write(job)
        read(job)
