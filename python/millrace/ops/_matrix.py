"""A weight, from the tensors of a checkpoint."""

import json
from collections.abc import Mapping
from ctypes import byref
from typing import Any

from .. import _abi
from .._library import array, call, lib
from .._options import Quantize
from ._context import Context
from ._dlpack import Tensor, View


def _raw_tensor(view: View) -> _abi.Struct:
    view.check_strides()
    return _abi.RawTensor(
        name=view.name,
        dtype=view.dtype,
        rank=len(view.shape),
        shape=view.shape[:4],
        length=view.n_bytes,
        data=view.address,
    )


class Matrix:
    """A module's CPU tensors, named as in its state_dict(), in any dialect that the engine reads.

    They are copied. `shape` is (outputs, inputs), and by default that of "weight". `module` is the
    full name, which a `quantization_config` may treat specially.
    """

    def __init__(
        self,
        context: Context,
        tensors: Mapping[str, Tensor],
        *,
        shape: tuple[int, int] | None = None,
        module: str = "matrix",
        quantization_config: Mapping[str, Any] | None = None,
        quantize: Quantize | None = None,
    ) -> None:
        views = {name: View(tensor, f"{module}.{name}", "cpu") for name, tensor in tensors.items()}
        found = shape or (views["weight"].shape if "weight" in views else ())
        if len(found) != 2:
            raise ValueError(f"{module} needs a shape, or a weight with two dimensions")
        self.context = context
        self.rows, self.columns = found
        options = _abi.MatrixOptions(
            module=module,
            rows=self.rows,
            columns=self.columns,
            quantization_config=json.dumps(quantization_config) if quantization_config else None,
            tensors=array(_abi.RawTensor, map(_raw_tensor, views.values())),
            n_tensors=len(views),
            quantize=quantize,
        )
        self._handle = context._make(lib.mr_matrix_create, lib.mr_matrix_free, byref(options))

        info = _abi.MatrixInfo()
        call(lib.mr_matrix_read_info, byref(info), self._handle)
        self.format: str = info.format.decode()
        self.n_bytes: int = info.bytes
        self.quantizer: str | None = info.quantizer.name
