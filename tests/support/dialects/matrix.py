"""Single matrices, in a checkpoint of their own and through drivers/read_weight.c."""

import json

import numpy as np

from support import BUILD, millrace, refusal

MODULE = "model.layers.0.mlp.up_proj"
DRIVER = BUILD / "tests" / "read_weight"
QUANTIZE = [None, "fp8", "int4", "nvfp4", "nf4"]  # in the order of mr_quantize


def random_matrix(rows, columns, dtype="bfloat16"):
    """Rows and stretches of columns differ in size, so a scale in the wrong place shows."""
    import torch

    generator = torch.Generator().manual_seed(rows * columns)
    sizes = torch.rand(rows, 1, generator=generator) + torch.arange(columns) / columns + 0.3
    return (torch.randn(rows, columns, generator=generator) * sizes / 20).to(getattr(torch, dtype))


def arguments(folder, shape, quantize):
    return folder, MODULE, *shape, QUANTIZE.index(quantize), folder / "values"


def read(folder, shape, quantize=None):
    """The matrix's values, and how it is held."""
    held = json.loads(millrace(*arguments(folder, shape, quantize), program=DRIVER))
    return np.fromfile(folder / "values", np.float32).reshape(shape), held


def refused(folder, shape, quantize=None):
    return refusal(*arguments(folder, shape, quantize), program=DRIVER)


def assert_same_values(ours, theirs):
    """Two scales may be multiplied in either order, and a divisor inverted: a few ulps of f32."""
    theirs = theirs.numpy()
    np.testing.assert_allclose(ours, theirs, rtol=5e-7, atol=np.abs(theirs).max() * 1e-7)
