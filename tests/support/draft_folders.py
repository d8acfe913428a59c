"""Checks on drafters that are published as checkpoints of their own."""

import json

from support import attempt, drafting, millrace, oracle
from support.dialects import fixtures
from support.dialects.cases import CASES


def randomized(shapes, family, seed):
    """A plausible bf16 tensor for each name and shape."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    normals = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {
        name: oracle.shape_values(n, name, family, 1.7).bfloat16() for name, n in normals.items()
    }


def without_absent(values):
    return {key: value for key, value in values.items() if value is not oracle.ABSENT}


def write_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(without_absent(config)))
    return folder


def inspect(target, draft, *options):
    return json.loads(attempt("inspect", target, "--draft", draft, "--json", *options).stdout)


def refusal(target, draft):
    report = inspect(target, draft)
    assert not report["supported"]
    assert report["reason"].startswith("the drafter: ")
    return report["reason"]


def first_logits(target, draft, **options):
    """Of the first round's first draft, on the CPU."""
    request = {"prompt": oracle.random_ids(40), "max_tokens": 3, "temperature": 0}
    report = drafting.run(target, [[request]], draft, device="cpu", draft_tokens=1, **options)
    return report["rounds"][0].logits


def finite_error(ours, reference):
    """Over the tokens that both may propose, which must be most of those that either may."""
    own, other = ours > -float("inf"), reference > -float("inf")
    assert (own & other).sum() > (own | other).sum() / 2
    return oracle.relative_error(ours[own & other], reference[own & other])


def check_quantised(target, folder, dialect, config, tensors, endings):
    """Stores the matrices whose names end so in a dialect, and compares with their decoded copy."""
    case, stored, decoded = CASES[dialect], {}, dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(endings):
            module = name.removesuffix(".weight")
            parts, values = fixtures.write_module(case, case.write, module, tensor)
            stored, decoded[name] = stored | parts, values.float().contiguous()
        else:
            stored[name] = tensor
    quantized = fixtures.save(folder / "quantized", case, config, stored)
    plain = oracle.write_checkpoint(folder / "decoded", config, decoded)
    assert finite_error(first_logits(target, quantized), first_logits(target, plain)) < 1e-4


def check_random_weights(target, draft, device, cache_dir):
    """Rounds run from the drafter's config alone."""
    options = ("--random-weights", "--prompt", 8, "--generate", 8, "--draft-tokens", 3, "--json")
    where = ("--device", device, "--cache-dir", cache_dir)
    report = json.loads(millrace("bench", target, "--draft", draft, *options, *where))
    assert report["draft_tokens"] == 3 and report["speculative_step_ms"] > 0
