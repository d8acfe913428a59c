"""Tiny DFlash and DFlash 2 checkpoints, and the `dflash` package as their oracle."""

import functools
import json

import pytest

from support import oracle

SECOND = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 24, "selector_top_k": 6}


def config_of(version, section=None, **overrides):
    """For a target of oracle.TINY's width, with three layers. `section` changes dflash_config."""
    settings = {"block_size": 8, "mask_token_id": 17, "target_layer_ids": [0, 1]}
    settings |= (SECOND if version == 2 else {}) | (section or {})
    own = {
        "architectures": ["DFlash2DraftModel" if version == 2 else "DFlashDraftModel"],
        "dflash_config": {k: value for k, value in settings.items() if value is not oracle.ABSENT},
        "num_target_layers": 3,
        "num_attention_heads": 4,
        "intermediate_size": 136,
        "rms_norm_eps": 3e-2,
        "rope_theta": 300.0,
    }
    return oracle.tiny_config("qwen3", **own | overrides)


def model_class(config):
    return getattr(pytest.importorskip("dflash.model"), config["architectures"][0])


def parameter_shapes(config):
    import torch
    from transformers import Qwen3Config

    with torch.device("meta"):
        model = model_class(config)(Qwen3Config(**json.loads(json.dumps(config))))
    return {name: tuple(value.shape) for name, value in model.named_parameters()}


def random_tensors(config):
    """Under their published names. A convolution's two kinds of weight matter about equally, and so
    do the logits and the codebooks."""
    import torch

    generator, tensors = torch.Generator().manual_seed(3), {}
    for name, shape in parameter_shapes(config).items():
        normal = torch.randn(shape, generator=generator)
        if "codebook" in name or "base_kernel" in name:
            values = 0.5 * normal
        else:
            values = oracle.shape_values(normal, name, "qwen3", sharpness=1.3)
            values *= 0.5 if "kernel_projection" in name else 1
        tensors[name.replace("codebook.weight", "codebook")] = values.bfloat16()
    return tensors


def make_checkpoint(folder, config):
    return oracle.write_checkpoint(folder, config, random_tensors(config))


class Oracle:
    """One round of the package's generation loop, on the whole context and with no cache."""

    def __init__(self, target, draft, dtype):
        config = json.loads((draft / "config.json").read_text())
        self.target = oracle.load_model(target, dtype)
        model, report = model_class(config).from_pretrained(
            draft, dtype=self.target.dtype, output_loading_info=True
        )
        assert not report["missing_keys"] and not report["unexpected_keys"]
        self.model = model.to(self.target.device).eval()
        self.features = functools.cache(self.compute_features)
        self.hidden = functools.cache(self.compute_hidden)

    def tensor(self, values):
        import torch

        return torch.tensor(values, device=self.target.device)

    def compute_features(self, tokens):
        from dflash.model import extract_context_feature

        output = self.target(self.tensor([tokens]), use_cache=False, output_hidden_states=True)
        return extract_context_feature(output.hidden_states, self.model.target_layer_ids)

    def compute_hidden(self, tokens, anchor):
        """Of the block's rows after the anchor."""
        import torch
        from dflash.model import _draft_value, _raw_input_embeddings

        model = self.model
        block = self.tensor([[tokens[anchor]] + [model.mask_token_id] * (model.block_size - 1)])
        scale = _draft_value(model.config, "input_embedding_scale", 1.0)
        with torch.inference_mode():
            return model(
                self.tensor([range(anchor + model.block_size)]),
                noise_embedding=_raw_input_embeddings(self.target, block, scale),
                target_hidden=self.features(tokens)[:, :anchor],
            )[:, 1:]

    def __call__(self, tokens, anchor, drafts):
        """The logits, as support.drafting asks for them."""
        import torch

        hidden = self.hidden(tokens, anchor)[0, : len(drafts)]
        with torch.inference_mode():
            return self.model.compute_logits(hidden, self.target.lm_head).float().cpu().numpy()

    def propose(self, tokens, anchor, first, count, previous):
        """DFlash 2's greedy path through so many rows from `first`, after the token `previous`."""
        import torch

        hidden = self.hidden(tokens, anchor)[:, first : first + count]
        with torch.inference_mode():
            path, *_ = self.model.propose(hidden, self.tensor([previous]), self.target.lm_head, 0)
        return path[0].tolist()
