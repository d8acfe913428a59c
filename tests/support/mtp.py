"""Tiny checkpoints with an MTP head. The oracle is the `speculators` library for Qwen's, and
transformers for DeepSeek's, which is stored as one more layer."""

import functools

from support import families, oracle
from support.drafting import import_alone

# The oracle's names for the modules outside the decoder layer.
OWN_MODULES = {
    "fc": "input_proj",
    "pre_fc_norm_embedding": "token_layernorm",
    "pre_fc_norm_hidden": "hidden_layernorm",
    "norm": "final_layernorm",
}
NEXT_LAYER = ("deepseek_v3", "glm4_moe", "glm4_moe_lite")
NEXT_LAYER_MODULES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}


def config_of(family, **overrides):
    keys = {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
    keys = {"num_nextn_predict_layers": 1} if family in NEXT_LAYER else keys
    return families.config_of(family, **keys | overrides)


def random_head(config):
    """The head's tensors, with any experts fused. Another model lends its attention layer."""
    import torch

    lender = oracle.random_tensors(config, seed=1)
    head = {
        name.replace("model.layers.1.", "mtp.layers.0."): tensor
        for name, tensor in lender.items()
        if name.startswith("model.layers.1.")
    }
    width, generator = len(lender["model.norm.weight"]), torch.Generator().manual_seed(2)
    for module in OWN_MODULES:
        shape, scale = (
            ((width, 2 * width), (2 * width) ** -0.5) if module == "fc" else (width, 0.25)
        )
        head[f"mtp.{module}.weight"] = (torch.randn(shape, generator=generator) * scale).bfloat16()
    if config["model_type"] in NEXT_LAYER:  # whose norms are stored with their 1
        head |= {f"mtp.{m}.weight": head[f"mtp.{m}.weight"] + 1 for m in OWN_MODULES if m != "fc"}
    return head


def in_one_layer(head):
    for ours, theirs in NEXT_LAYER_MODULES.items():
        head = families.renamed(head, rf"^mtp\.{ours}\.", f"{theirs}.")
    return head


def write_checkpoint(folder, config, head, shards=1):
    tensors = families.published(config, oracle.random_tensors(config))
    if config["model_type"] in NEXT_LAYER:
        head = in_one_layer(head) | {
            "embed_tokens.weight": tensors["model.embed_tokens.weight"].clone(),
            "shared_head.head.weight": tensors["lm_head.weight"].clone(),
        }
        head = families.renamed(
            families.one_by_one(head), r"^(mtp\.layers\.0\.)?", "model.layers.2."
        )
    return oracle.write_checkpoint(folder, config, tensors | head, shards)


def load_next_layer(target, head):
    from transformers.modeling_layers import MtpLayer

    body = target.model
    layer = MtpLayer(target.config, type(body.layers[1]), type(body.norm), 1)
    state = families.renamed(in_one_layer(head), r"^mtp\.layers\.0", "mtp_block")
    layer.load_state_dict(families.renamed(state, "shared_head.norm", "post_norm"))
    layer.to(target.device, target.dtype).eval()
    return lambda states, embedded, mask, positions, rope: layer(
        embedded, states, rope, mask, positions, None
    )


def load_layer(target, head):
    if target.config.model_type in NEXT_LAYER:
        return load_next_layer(target, head)
    definitions = import_alone("speculators.models.mtp.model_definitions")
    layer = definitions.mtp_model_classes[target.config.model_type].first_layer_class(target.config)
    state = {name.removeprefix("mtp.layers.0."): tensor for name, tensor in head.items()}
    for ours, theirs in OWN_MODULES.items():
        state[f"{theirs}.weight"] = state.pop(f"mtp.{ours}.weight")
    layer.load_state_dict(state)
    return layer.to(target.device, target.dtype).eval()


def make_oracle(folder, head, dtype, fp8_lm_head=False):
    """Row i, at position i, takes the target's state i and token i + 1."""
    import torch

    target = oracle.load_model(folder, dtype)
    layer, body, device = load_layer(target, head), target.model, target.device

    lm_head = target.lm_head.weight.detach()
    if fp8_lm_head:
        scales = lm_head.float().abs().amax(1, True) / 448
        lm_head = ((lm_head / scales).to(torch.float8_e4m3fn).float() * scales).to(target.dtype)

    @functools.cache
    def states_of(tokens):
        return body(torch.tensor([tokens], device=device), use_cache=False).last_hidden_state

    def last_output(states, tokens):
        positions = torch.arange(len(tokens), device=device)[None]
        mask = torch.full((len(tokens),) * 2, -torch.inf, dtype=target.dtype, device=device).triu(1)
        embedded = body.embed_tokens(torch.tensor([tokens], device=device))
        rope = body.rotary_emb(
            states,
            positions if target.config.model_type in NEXT_LAYER else positions.expand(3, 1, -1),
        )
        return layer(states, embedded, mask[None, None], positions, rope)[:, -1:]

    @torch.inference_mode()
    def logits(tokens, anchor, drafts):
        states = states_of(tokens)[:, :anchor]
        for j in range(len(drafts)):
            output = last_output(states, [*tokens[1 : anchor + 1], *drafts[:j]])
            states = torch.cat([states, output], 1)
        return (states[0, anchor:] @ lm_head.T).float().cpu().numpy()

    return logits
