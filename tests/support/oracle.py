"""Tiny checkpoints that can fail, and transformers as the judge of our logits on them.

    folder = make_checkpoint(tmp_path, "qwen3", head_dim=96)
    reference = Reference(folder, random_ids(70))
    reference.check(our_logits(folder, reference.ids, "--device", device, prefill=40), device)

torch and transformers take seconds to import, so only the functions that need them do.
"""

import functools
import json
import re
import tempfile
from pathlib import Path

import numpy as np

from support import millrace

VOCABULARY = 1003

# No size is a power of two, a head is not width / heads, and three query heads share a KV head.
# The large epsilon and the small base make a wrong one show within a few dozen tokens.
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 168,
    "intermediate_size": 328,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-2,
    "rope_theta": 700.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

# transformers does not load these as causal language models.
ONLY_MULTIMODAL = ("llama4", "mistral3", "muse_glimmer", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")

ABSENT = object()  # as the value of an override: leave the key out


def tiny_config(family="llama", dtype="bfloat16", **overrides):
    """A config.json in the older spelling, which is the one that most published models have."""
    config = {"model_type": family, "torch_dtype": dtype} | TINY | overrides
    return {key: value for key, value in config.items() if value is not ABSENT}


def parameter_shapes(config):
    """The names and shapes that transformers gives the text model; a tied head is left out."""
    import torch
    from transformers import (
        MODEL_FOR_CAUSAL_LM_MAPPING,
        AutoConfig,
        AutoModel,
        AutoModelForCausalLM,
    )

    outer = {key: config[key] for key in config.keys() & {"tie_word_embeddings"}}
    settings = json.loads(json.dumps(config.get("text_config", config) | outer))
    text = AutoConfig.for_model(**settings)
    has_head = type(text) in MODEL_FOR_CAUSAL_LM_MAPPING
    with torch.device("meta"):
        model = (AutoModelForCausalLM if has_head else AutoModel).from_config(text)
    stored = [item for item in model.named_buffers() if item[0].endswith(("layer_scalar", "bias"))]
    shapes = {name: tuple(value.shape) for name, value in [*model.named_parameters(), *stored]}
    if has_head:
        return shapes
    head = (
        {} if settings["tie_word_embeddings"] else {"lm_head.weight": shapes["embed_tokens.weight"]}
    )
    return {f"model.{name}": shape for name, shape in shapes.items()} | head


def shape_values(normal, name, family, sharpness):
    """Turns standard normal numbers into a plausible tensor of this name."""
    inputs = normal.shape[-1]
    if name.endswith(("correction_bias", "expert_bias")):
        return 0.1 * normal  # enough to change many choices, but not to make them all
    if name.endswith(("bias", "sinks")):
        return 0.5 * normal + 3 * name.endswith("sinks")
    if name.endswith("A_log"):
        return normal - 2.5  # some heads forget within a token, and some remember them all
    if normal.ndim == 1:
        values = 1 + 0.25 * normal
    elif "embed_tokens" in name and not family.startswith("gemma"):
        values = 0.3 * normal
    elif family == "gpt_oss" and "experts" in name:  # transposed, and large enough to be clamped
        values = normal * normal.shape[1] ** -0.5 * (4 if "gate_up" in name else 0.2)
    elif family == "llama4_text" and "experts" in name:  # transposed
        values = normal * normal.shape[1] ** -0.5
    else:
        values = normal * inputs**-0.5

    if name.endswith(("q_proj.weight", "k_proj.weight", "q_norm.weight", "k_norm.weight")):
        values *= sharpness
    if name.endswith("qkv_proj.weight"):
        values *= sharpness
    if family.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):
        values *= inputs**-0.25  # its scores have no scale of their own
    if "hyper_connection" in name and normal.ndim == 2:
        values *= 3  # their products are divided by the number of streams
    if name.endswith("router.scale"):
        values *= inputs**0.5
    lacks_one = family.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next", "qwen4"))
    lacks_one = "layers" in name if "muse" in family else lacks_one and "linear_attn" not in name
    return values - 1 if lacks_one and re.search(r"(norm|ple\.norm_\w+)\.weight$", name) else values


def random_tensors(config, seed=0, device="cpu", sharpness=1.7):
    """Weights under which every term matters. Default initialisation would hide faults behind flat
    attention, unit norms and zero biases; here scores spread by about sharpness squared."""
    import torch

    generator = torch.Generator(device).manual_seed(seed)
    dtype = getattr(torch, config.get("dtype") or config.get("torch_dtype", "bfloat16"))
    family = config.get("text_config", config)["model_type"]
    tensors = {}
    for name, shape in parameter_shapes(config).items():
        normal = torch.randn(shape, generator=generator, device=device)
        tensors[name] = shape_values(normal, name, family, sharpness).to(dtype).cpu()
    return tensors


def write_checkpoint(folder, config, tensors, shards=1):
    from safetensors.torch import save_file

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    weight_map = {}
    for index in range(shards):
        file = f"model-{index + 1:05}-of-{shards:05}.safetensors"
        names = list(tensors)[index::shards]  # so that a layer is spread over all of them
        save_file({name: tensors[name] for name in names}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def make_checkpoint(folder, family="llama", dtype="bfloat16", seed=0, shards=1, **overrides):
    """Writes a tiny random model, without a tokenizer. `overrides` are keys of config.json."""
    config = tiny_config(family, dtype, **overrides)
    return write_checkpoint(folder, config, random_tensors(config, seed), shards)


def random_ids(count, vocabulary=VOCABULARY, seed=0):
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


def our_logits(folder, ids, *options, prefill=None):
    """From `millrace score`. The tokens after the first `prefill` take the decode path."""
    with tempfile.TemporaryDirectory() as scratch:
        ids_file, logits_file = Path(scratch, "ids.json"), Path(scratch, "logits.npy")
        ids_file.write_text(json.dumps(ids))
        split = () if prefill is None else ("--prefill", prefill)
        millrace("score", folder, "--ids", ids_file, "--logits", logits_file, *split, *options)
        return np.load(logits_file)


def load_model(folder, dtype="float32"):
    """transformers' model with eager attention, on the GPU if torch has one."""
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.utils import logging

    logging.disable_progress_bar()
    family = json.loads(Path(folder, "config.json").read_text(encoding="utf-8-sig"))["model_type"]
    auto = AutoModelForImageTextToText if family in ONLY_MULTIMODAL else AutoModelForCausalLM
    model, report = auto.from_pretrained(
        folder, dtype=getattr(torch, dtype), attn_implementation="eager", output_loading_info=True
    )
    missing = [
        key
        for key in report["missing_keys"]
        if not re.search("vision|visual|audio|multi_modal", key)
    ]
    assert not missing, "transformers would fill these at random"
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def model_logits(model, ids):
    import torch

    with torch.inference_mode():
        batch = torch.tensor([ids], device=model.device)
        return model(batch, use_cache=False).logits[0].float().cpu().numpy()


def relative_error(ours, reference):
    """NaN, which passes no comparison, if either holds one."""
    assert ours.shape == reference.shape
    difference = ours.astype(np.float64) - reference
    return float(np.linalg.norm(difference) / np.linalg.norm(reference.astype(np.float64)))


class Reference:
    """transformers' f32 logits for `ids`, and how far from them ours may be."""

    def __init__(self, folder, ids, model=None):
        self.folder, self.ids = Path(folder), ids
        self.logits = model_logits(model or load_model(folder), ids)
        assert np.isfinite(self.logits).all()

    @functools.cached_property
    def model_in_16_bits(self):
        """In the type that our GPU back end uses."""
        config = json.loads((self.folder / "config.json").read_text(encoding="utf-8-sig"))
        half = (config.get("dtype") or config.get("torch_dtype")) == "float16"
        return load_model(self.folder, "float16" if half else "bfloat16")

    @functools.cached_property
    def error_in_16_bits(self):
        return relative_error(model_logits(self.model_in_16_bits, self.ids), self.logits)

    def tolerance(self, device):
        if device != "cpu":
            return 2 * self.error_in_16_bits
        return 1e-4 if len(self.ids) <= 1000 else 5e-4  # further on, the reference itself drifts

    def check(self, ours, device):
        """Asserts that `ours` are close enough, and returns their error."""
        error, tolerance = relative_error(ours, self.logits), self.tolerance(device)
        by_row = np.linalg.norm(ours - self.logits, axis=1) / np.linalg.norm(self.logits, axis=1)
        assert error <= tolerance, (
            f"error {error:.3g} exceeds {tolerance:.3g}; the worst row is {by_row.argmax()}, "
            f"with {by_row.max():.3g}, and the first has {by_row[0]:.3g}"
        )
        return error
