"""References for models with experts, where rounding can flip a near tie in the routing.

A flipped choice changes its token's logits, and through attention later ones, by far more than
rounding does. To allow for that, by dropping rows or widening the tolerance, would hide faults
too. So the tokens are chosen instead: in the f32 reference, every token's choice stands, in every
layer, if its router's logits move by several times what the device's rounding can move them. Then a
correct engine has to choose the same experts, and every row is held to the usual tolerance.
transformers' own 16-bit run, which sets a GPU's tolerance, is checked to choose them too.
"""

import dataclasses

import numpy as np

from support import oracle

# In router logits, which spread by about 1. test_families.py holds the GPU's to its purpose.
MARGINS = {"cpu": 1e-3, "cuda": 0.2}


ROUTERS = ("mlp.gate", "mixer.gate", "feed_forward.gate", ".router", "router.proj")
# Which of a router's results is its logits, if not the first.
LOGITS_AT = {"Llama4Router": 1, "GraniteMoeHybridTopKRouter": 2}


def best(values, count):
    """Marks the largest along the last axis."""
    return np.argsort(np.argsort(-values, kind="stable")) < count


@dataclasses.dataclass
class Routed:
    """One layer's router, as it ran. Only the sigmoid comes with a bias."""

    logits: np.ndarray  # [tokens][experts]
    top_k: int
    bias: np.ndarray | None
    n_groups: int
    top_groups: int

    def chosen(self, shift=0):
        ranks = self.logits.astype(np.float64) + shift
        if self.bias is not None:
            ranks = 1 / (1 + np.exp(-ranks)) + self.bias
        grouped = ranks.reshape(len(ranks), self.n_groups, -1)
        scores = np.sort(grouped)[..., -1 if self.bias is None else -2 :].sum(axis=-1)
        competing = np.where(best(scores, self.top_groups)[..., None], grouped, -np.inf)
        return best(competing.reshape(ranks.shape), self.top_k)

    def is_close(self, margin):
        """For each token, whether its choice changes if the other experts, or those of any one
        group, gain `margin` on the rest."""
        chosen = self.chosen()
        groups = np.arange(chosen.shape[1]) * self.n_groups // chosen.shape[1]
        gainers = [~chosen] + [groups == g for g in range(self.n_groups) if self.n_groups > 1]
        changes = [self.chosen(margin * (gains - 0.5)) != chosen for gains in gainers]
        return np.any(changes, axis=(0, 2))


def run_routers(model, ids):
    """A Routed for each layer with experts."""
    config, found = model.config.get_text_config(), []

    def keep(router, inputs, output):
        if isinstance(output, tuple):
            output = output[LOGITS_AT.get(type(router).__name__, 0)]
        # LFM2 passes its bias in.
        bias = getattr(router, "e_score_correction_bias", inputs[1] if inputs[1:] else None)
        grouped = getattr(router, "num_group", 1) and getattr(router, "topk_method", "") != "greedy"
        found.append(
            Routed(
                output.float().cpu().numpy(),
                getattr(config, "top_k_experts", None) or config.num_experts_per_tok,
                None if bias is None else bias.detach().float().cpu().numpy(),
                getattr(router, "num_group", 1) if grouped else 1,
                getattr(router, "topk_group", 1) if grouped else 1,
            )
        )

    routers = [
        module
        for name, module in model.named_modules()
        if name.endswith(ROUTERS) and hasattr(module, "weight")
    ]
    hooks = [router.register_forward_hook(keep) for router in routers]
    if hooks:
        oracle.model_logits(model, ids)
    for hook in hooks:
        hook.remove()
    return found


def router_logits(model, ids):
    """[layers with experts][tokens][experts]"""
    return np.array([layer.logits for layer in run_routers(model, ids)])


def choices(model, ids):
    return np.array([layer.chosen() for layer in run_routers(model, ids)])


def decisive_ids(model, count, margin):
    """Draws a token again until it is routed by this margin. The model is causal, so each round
    leaves alone the start that has passed."""
    vocabulary = model.config.get_text_config().vocab_size
    ids, chance = np.array(oracle.random_ids(count, vocabulary)), np.random.default_rng(1)
    for _ in range(20 * count):
        close = np.any([layer.is_close(margin) for layer in run_routers(model, ids.tolist())], 0)
        if not close.any():
            return ids.tolist()
        ids[close] = chance.integers(vocabulary, size=close.sum())
    raise AssertionError("no tokens are routed clearly enough")


def reference(folder, count, device):
    """An oracle.Reference for `count` tokens, of any model."""
    model = oracle.load_model(folder)
    made = oracle.Reference(folder, decisive_ids(model, count, MARGINS[device]), model)
    if device != "cpu":
        assert np.array_equal(choices(made.model_in_16_bits, made.ids), choices(model, made.ids))
    return made
