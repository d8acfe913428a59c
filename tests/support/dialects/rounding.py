"""How checkpoints' authors quantise activations and the KV cache, for references that round alike.

Each function takes f32 values and gives back what they become, in f32.
"""

import torch
import transformers


def e4m3(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def e4m3_token(x, bound=None):
    largest = x.abs().amax(-1, keepdim=True).clamp(max=bound or torch.inf)
    return e4m3(x, (largest / 448).clamp(min=1 / (448 * 512)))


def e4m3_group(x, power_of_two=False):
    groups = []
    for group in x.split(128, -1):
        scale = group.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
        groups.append(e4m3(group, scale.log2().ceil().exp2() if power_of_two else scale))
    return torch.cat(groups, -1)


def int8(x, scale, zero=0):
    return (((x / scale).round() + zero).clamp(-128, 127) - zero) * scale


def int8_token(x):
    return int8(x, x.abs().amax(-1, keepdim=True) / 127)


def nvfp4(x, scale):
    blocks = x.unflatten(-1, (-1, 16))
    scales = e4m3(blocks.abs().amax(-1, keepdim=True) / 6, scale)
    ratios = (blocks / scales).nan_to_num(0, 0, 0).clamp(-6, 6)
    steps = torch.where(ratios.abs() < 2, 0.5, torch.where(ratios.abs() < 4, 1.0, 2.0))
    return ((ratios / steps).round() * steps * scales).flatten(-2)


class Fp8Cache(transformers.DynamicCache):
    """The scales are single values, or one for each head as [heads, 1, 1]."""

    def __init__(self, key_scale, value_scale):
        super().__init__()
        self.scales = key_scale, value_scale

    def update(self, keys, values, *others, **options):
        rounded = [
            e4m3(states.float(), scale).to(states.dtype)
            for states, scale in zip((keys, values), self.scales, strict=True)
        ]
        return super().update(*rounded, *others, **options)
