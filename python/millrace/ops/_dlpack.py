"""Reads where a tensor lies, and its type and shape, through DLPack."""

import ctypes
import math
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, Protocol

from .._abi import struct

_CPU, _CUDA, _PINNED = 1, 2, 3  # DLDeviceType

# From DLDataTypeCode and the bits of an element, to its name in safetensors.
_DTYPES = {
    **{(0, bits): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"U{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"F{bits}" for bits in (16, 32, 64)},
    (4, 16): "BF16",
    (6, 8): "BOOL",
    (10, 8): "F8_E4M3",
    (12, 8): "F8_E5M2",
    (14, 8): "F8_E8M0",
}

_DLTensor = struct(
    "DLTensor",
    data=c_void_p,
    device_type=c_int32,
    device_id=c_int32,
    ndim=c_int32,
    code=c_uint8,
    bits=c_uint8,
    lanes=c_uint16,
    shape=POINTER(c_int64),
    strides=POINTER(c_int64),
    byte_offset=c_uint64,
)

_open_capsule = ctypes.PYFUNCTYPE(POINTER(_DLTensor), ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(Protocol):
    def __dlpack__(self, *, stream: Any = ...) -> Any: ...

    def __dlpack_device__(self) -> tuple[Any, int]: ...


class View:
    """A tensor's memory, which stays valid while this lives. `name` is for messages."""

    def __init__(self, tensor: Tensor, name: str, device: str) -> None:
        if not hasattr(tensor, "__dlpack__"):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        kind, index = tensor.__dlpack_device__()
        found = {_CPU: "cpu", _PINNED: "cpu", _CUDA: f"cuda:{index}"}.get(kind, "another device")
        if found != device:
            raise ValueError(f"{name} must be on {device}, but is on {found}")
        # -1 asks for no synchronisation, since we queue on the stream that the producer uses.
        self._capsule = tensor.__dlpack__(stream=-1 if kind == _CUDA else None)
        raw = _open_capsule(self._capsule, b"dltensor").contents

        self.name = name
        self.address: int = (raw.data or 0) + raw.byte_offset
        self.dtype = _DTYPES.get((raw.code, raw.bits * raw.lanes), "an unknown type")
        self.shape: tuple[int, ...] = tuple(raw.shape[: raw.ndim])
        self.n_bytes: int = math.prod(self.shape) * raw.bits * raw.lanes // 8
        self._strides = raw.strides[: raw.ndim] if raw.strides else self._packed_strides()

    def _packed_strides(self) -> list[int]:
        return [math.prod(self.shape[i + 1 :]) for i in range(len(self.shape))]

    def check_strides(self, row_stride: int | None = None) -> None:
        """It must be contiguous, apart from any gaps between rows that `row_stride` leaves."""
        wanted = self._packed_strides()
        if row_stride:
            wanted[0] = row_stride
        pairs = zip(self.shape, self._strides, wanted, strict=True)
        if any(size > 1 and found != stride for size, found, stride in pairs):
            raise ValueError(f"{self.name} must have strides {wanted}, not {self._strides}")

    def check_dtype(self, *dtypes: str) -> None:
        if self.dtype not in dtypes:
            raise ValueError(f"{self.name} must be {' or '.join(dtypes)}, not {self.dtype}")
