"""Running a model on several ranks of one device."""

from support import oracle

# No number of ranks that the tests use divides these evenly, and from 4 on they share KV heads.
HEADS = {"num_attention_heads": 12, "num_key_value_heads": 3}
DELTA_HEADS = {"linear_num_key_heads": 3, "linear_num_value_heads": 9}


def device_of(device, tp=1, pp=1):
    return device if device == "cpu" else "cuda:" + ",".join("0" * (tp * pp))


def options(device, tp=1, pp=1, ep=False):
    """For the program."""
    return ("--device", device_of(device, tp, pp), "-tp", tp, "-pp", pp, *["-ep"] * ep)


def keywords(device, tp=1, pp=1, ep=False):
    """For Python's Engine."""
    sizes = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "enable_expert_parallel": ep}
    return {"device": device_of(device, tp, pp), **sizes}


def check_logits(folder, reference, layouts, device, *others, decoded=8):
    """Through prefill and decode, for each of the keyword arguments of options()."""
    for layout in layouts:
        given = (*options(device, **layout), *others)
        ours = oracle.our_logits(
            folder, reference.ids, *given, prefill=len(reference.ids) - decoded
        )
        try:
            error = reference.check(ours, device)
        except AssertionError as failure:
            raise AssertionError(f"with {layout}: {failure}") from None
        print(f"{layout}: error {error:.3g}, limit {reference.tolerance(device):.3g}")
