"""What all operators share. The library trusts the size of an array, so it is checked here."""

import math
from ctypes import byref, c_float
from typing import Any, Literal, NamedTuple

from .. import _abi
from .._library import array, call, check_list, lib
from ._context import Context
from ._dlpack import Tensor, View

Dtype = Literal["bf16", "f16", "f32"]


class Norm(NamedTuple):
    """RMSNorm: x / sqrt(mean(x * x) + epsilon) * weight, with a tensor or a list as the weight."""

    weight: Any
    epsilon: float


def floats(values: Any, name: str, count: int | None = None) -> Any:
    if values is None:
        return None
    check_list(values, name)
    values = values.tolist() if hasattr(values, "tolist") else values
    numbers = array(c_float, values, f"an item of {name}")
    if count is not None and len(numbers) != count:
        raise ValueError(f"{name} must hold {count} numbers, not {len(numbers)}")
    return numbers


def norm_field(norm: Norm | None, name: str, width: int) -> _abi.Struct | None:
    if norm is None:
        return None
    return _abi.RmsNorm(weight=floats(norm.weight, f"{name}'s weight", width), epsilon=norm.epsilon)


class Layout(NamedTuple):
    """The layout of an array with a row for each token."""

    dtypes: tuple[str, ...]
    width: int
    stride: int | None = None


def float_layout(dtype: str, width: int, stride: int | None = None) -> Layout:
    return Layout((dtype.upper(),), width, stride)


class Operator:
    def __init__(
        self, context: Context, prepare: Any, options: _abi.Struct, needs: object = None
    ) -> None:
        self._context = context
        self._handle = context._make(prepare, lib.mr_operator_free, byref(options), needs=needs)

    def _rows(self, tensor: Tensor, name: str, layout: Layout, n_tokens: int | None = None) -> View:
        """A tensor of [tokens, width], whose rows may be divided further, such as into heads."""
        view = View(tensor, name, self._context.device)
        view.check_dtype(*layout.dtypes)
        rows, *rest = view.shape or (0,)
        if not rest or math.prod(rest) != layout.width or n_tokens not in (None, rows):
            wanted = f"[{'tokens' if n_tokens is None else n_tokens}, {layout.width}]"
            raise ValueError(f"{name} must have the shape {wanted}, not {list(view.shape)}")
        view.check_strides(layout.stride)
        return view

    def _bytes(self, tensor: Tensor | None, name: str, n_bytes: int) -> View | None:
        """A contiguous tensor of any type and shape, with room for that many bytes."""
        if not n_bytes:
            return None
        if tensor is None:
            raise ValueError(f"{name} is missing")
        view = View(tensor, name, self._context.device)
        view.check_strides()
        if view.n_bytes < n_bytes:
            raise ValueError(f"{name} must hold {n_bytes} bytes, but holds {view.n_bytes}")
        return view

    def _run(self, **arguments: Any) -> None:
        fields = {name: getattr(value, "address", value) for name, value in arguments.items()}
        with self._context._on_callers_stream():
            call(lib.mr_operator_run, self._handle, byref(_abi.OperatorArguments(**fields)))
