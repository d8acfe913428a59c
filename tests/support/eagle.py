"""Tiny EAGLE-3 drafters in both layouts, and the `speculators` library's layer as their oracle."""

import functools
import json
from dataclasses import dataclass, field

from support import families, oracle
from support.draft_folders import randomized
from support.drafting import import_alone

STATES = "eagle_aux_hidden_state_layer_ids"

# Nothing but the width and the vocabulary is the target's, and it claims a shorter context.
LAYER = {
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "intermediate_size": 200,
    "rope_theta": 90.0,
    "rms_norm_eps": 3e-2,
    "max_position_embeddings": 24,
}


@dataclass
class Eagle:
    layout: str  # "flat", or the model_type of a nested layer
    keys: dict = field(default_factory=dict)  # EAGLE's own
    layer: dict = field(default_factory=dict)  # those of the layer's config
    tables: tuple = ("lm_head",)  # and perhaps "embed_tokens"

    @property
    def layer_config(self):
        family = "llama" if self.layout == "flat" else self.layout
        return oracle.tiny_config(family, **LAYER | self.layer)

    @property
    def config(self):
        if self.layout == "flat":
            return self.layer_config | {"architectures": ["LlamaForCausalLMEagle3"]} | self.keys
        outer = {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
        return outer | {"transformer_layer_config": self.layer_config} | self.keys

    @property
    def prefix(self):
        return "midlayer." if self.layout == "flat" else "layers.0."

    def get(self, key, default=None):
        return (self.keys | self.keys.get("eagle_config", {})).get(key, default)

    def make_layer(self):
        from transformers import AutoConfig

        config = AutoConfig.for_model(**json.loads(json.dumps(self.layer_config)))
        config._attn_implementation = "eager"
        definitions = import_alone("speculators.models.eagle3.model_definitions")
        classes = definitions.model_classes[config.model_type]
        layer = classes.first_layer_class(config, 0, self.get("norm_before_residual", False))
        return layer, classes.rotary_emb_class(config)

    @functools.cached_property
    def tensors(self):
        import torch

        width, vocabulary = (self.layer_config[key] for key in ("hidden_size", "vocab_size"))
        n_states, target_width = len(self.get(STATES, "...")), self.get("target_hidden_size", width)
        reduced = self.get("draft_vocab_size", vocabulary)
        tables = {"lm_head": (reduced, width), "embed_tokens": (vocabulary, width)}
        modules = {name: tables[name] for name in self.tables}
        modules |= {"fc": (width, n_states * target_width), "norm": (width,)}
        if self.get("norm_before_fc"):
            modules["input_norm"] = (n_states * target_width,)
        if self.get("fc_norm"):
            modules |= {f"fc_norm.{i}": (target_width,) for i in range(n_states)}
        shapes = {f"{name}.weight": shape for name, shape in modules.items()}
        shapes |= {self.prefix + n: t.shape for n, t in self.make_layer()[0].state_dict().items()}
        tensors = randomized(shapes, "llama", seed=5)
        if reduced < vocabulary:
            ids = torch.randperm(vocabulary, generator=torch.Generator().manual_seed(6))[:reduced]
            tensors["d2t"] = ids - torch.arange(reduced)
            tensors["t2d"] = torch.zeros(vocabulary, dtype=torch.bool).index_fill(0, ids, True)
        return tensors

    def write(self, folder):
        return oracle.write_checkpoint(folder, self.config, self.tensors)


def make_target(folder, family, **overrides):
    if family == "llama":
        return oracle.make_checkpoint(folder, **overrides)
    return families.make_checkpoint(folder, family, **overrides)


def layer_inputs(body, ids):
    """Each layer's input, and then the final norm's."""
    found = []

    def note(_, arguments):
        found.append(arguments[0])

    hooks = [module.register_forward_pre_hook(note) for module in [*body.layers, body.norm]]
    body(ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    return found


def make_oracle(target_folder, eagle, dtype):
    """Row i, at position i, takes the target's states i and token i + 1."""
    import torch
    from torch.nn.functional import linear, rms_norm

    target = oracle.load_model(target_folder, dtype)
    body, device, n_layers = target.model, target.device, len(target.model.layers)
    layer, rotary = eagle.make_layer()
    own = {n: t for n, t in eagle.tensors.items() if n.startswith(eagle.prefix)}
    layer.load_state_dict(families.renamed(own, f"^{eagle.prefix}", ""))
    layer, rotary = layer.to(device, target.dtype).eval(), rotary.to(device)
    weights = {"embed_tokens": body.embed_tokens.weight, "lm_head": target.lm_head.weight} | {
        name.removesuffix(".weight"): tensor.to(device, target.dtype)
        for name, tensor in eagle.tensors.items()
    }
    ids = torch.arange(len(weights["lm_head"])) + eagle.tensors.get("d2t", 0)
    window = eagle.layer.get("sliding_window", 1 << 30)

    def norm(x, name):
        return rms_norm(x, x.shape[-1:], weights[name], LAYER["rms_norm_eps"])

    @functools.cache
    def states_of(tokens):
        inputs = layer_inputs(body, torch.tensor([tokens], device=device))
        parts = [inputs[i] for i in eagle.get(STATES, (2, n_layers // 2, n_layers - 3))]
        if eagle.get("fc_norm"):
            parts = [norm(part, f"fc_norm.{i}") for i, part in enumerate(parts)]
        joined = torch.cat(parts, -1)
        joined = norm(joined, "input_norm") if eagle.get("norm_before_fc") else joined
        return linear(joined, weights["fc"])

    def last_output(states, tokens):
        positions = torch.arange(len(tokens), device=device)
        distance = positions[:, None] - positions
        mask = torch.where((distance >= 0) & (distance < window), 0, -torch.inf).to(target.dtype)
        joined = torch.cat([weights["embed_tokens"][tokens][None], states], -1)
        rope = rotary(states, positions[None])
        return layer(joined, mask[None, None], position_embeddings=rope)[:, -1:]

    @torch.inference_mode()
    def logits(tokens, anchor, drafts):
        states = states_of(tokens)[:, :anchor]
        rows = torch.full((len(drafts), len(weights["embed_tokens"])), -torch.inf)
        for j in range(len(drafts)):
            output = last_output(states, [*tokens[1 : anchor + 1], *drafts[:j]])
            normed = norm(output, "norm")
            rows[j, ids] = linear(normed[0, 0], weights["lm_head"]).float().cpu()
            states = torch.cat([states, normed if eagle.get("norm_output") else output], 1)
        return rows.numpy()

    return logits
