"""References for models with experts, where rounding can flip a near tie in the routing.

A flipped choice changes its token's logits, and through attention later ones, by far more than
rounding does. To allow for that, by dropping rows or widening the tolerance, would hide faults
too. So the tokens are chosen instead: in the f32 reference, every token's last chosen expert
leads the next, in every layer, by several times what the device's rounding can move them. Then a
correct engine has to choose the same experts, and every row is held to the usual tolerance.
transformers' own 16-bit run, which sets a GPU's tolerance, is checked to choose them too.
"""

import numpy as np

from support import oracle

# In router logits, which spread by about 1. test_families.py holds the GPU's to its purpose.
MARGINS = {"cpu": 1e-3, "cuda": 0.2}


def router_logits(model, ids):
    """[layers with experts][tokens][experts], or None for a dense model."""
    found = []

    def keep(_module, _inputs, output):
        found.append((output[0] if isinstance(output, tuple) else output).float().cpu().numpy())

    names = ("mlp.gate", "mlp.router", "router.proj")
    routers = [module for name, module in model.named_modules() if name.endswith(names)]
    if not routers:
        return None
    hooks = [router.register_forward_hook(keep) for router in routers]
    oracle.model_logits(model, ids)
    for hook in hooks:
        hook.remove()
    return np.stack(found)


def n_chosen(model):
    config = model.config.get_text_config()
    return getattr(config, "top_k_experts", None) or config.num_experts_per_tok


def choices(model, ids):
    return np.sort(np.argsort(-router_logits(model, ids))[..., : n_chosen(model)])


def decisive_ids(model, count, margin):
    """Draws a token again until it is routed by this margin. The model is causal, so each round
    leaves alone the start that has passed."""
    vocabulary = model.config.get_text_config().vocab_size
    ids, chance = np.array(oracle.random_ids(count, vocabulary)), np.random.default_rng(1)
    for _ in range(20 * count):
        logits = router_logits(model, ids.tolist())
        if logits is None:
            return ids.tolist()
        ranked = np.sort(logits)
        leads = ranked[..., -n_chosen(model)] - ranked[..., -n_chosen(model) - 1]
        close = leads.min(axis=0) < margin
        if not close.any():
            return ids.tolist()
        ids[close] = chance.integers(vocabulary, size=close.sum())
    raise AssertionError("no tokens are routed clearly enough")


def reference(folder, count, device):
    """An oracle.Reference for `count` tokens, of any model."""
    model = oracle.load_model(folder)
    made = oracle.Reference(folder, decisive_ids(model, count, MARGINS[device]), model)
    if device != "cpu" and router_logits(model, made.ids[:1]) is not None:
        assert np.array_equal(choices(made.model_in_16_bits, made.ids), choices(model, made.ids))
    return made
