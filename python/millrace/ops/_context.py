"""A device for operators, and the stream that they run on."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from ctypes import byref, c_void_p
from typing import TYPE_CHECKING, Any

from .. import _abi
from .._handle import Handle
from .._library import call, lib
from .._options import DeviceOptions, device_fields

if TYPE_CHECKING:
    from typing_extensions import Unpack

_DEFAULT_STREAM = 1  # cudaStreamLegacy; PyTorch calls it 0, which to the library means its own


class Context:
    """A device. It and its operators may be used from any thread; a lock serialises the calls."""

    device: str
    """Where tensors must be: "cpu" or "cuda:N"."""

    stream: int | None = None
    """A cudaStream_t to use instead of PyTorch's current one."""

    def __init__(self, **options: Unpack[DeviceOptions]) -> None:
        settings = _abi.ContextOptions(**device_fields(options))
        self._handle = Handle(lib.mr_context_create, lib.mr_context_free, byref(settings))
        self._turns = threading.RLock()
        self._preparing = False
        self._gpu = None
        if lib.mr_context_is_gpu(self._handle):
            self._gpu = int((options.get("device") or "").partition(":")[2] or 0)
        self.device = "cpu" if self._gpu is None else f"cuda:{self._gpu}"

    @property
    def _lock(self) -> threading.RLock:
        self._handle.check_process()
        return self._turns

    def wait(self) -> None:
        """Waits until every operator is prepared and all queued work is done."""
        with self._lock:
            call(lib.mr_context_wait, self._handle)
            self._preparing = False

    def _make(self, create: Any, free: Any, *arguments: Any, needs: object = None) -> Handle:
        lock = self._lock

        def free_in_turn(pointer: c_void_p) -> None:
            with lock:
                free(pointer)

        with lock:
            # Tuning captures CUDA graphs, which CUDA forbids on the default stream.
            call(lib.mr_context_use_stream, self._handle, None)
            self._preparing = True
            needs = self._handle, needs
            return Handle(create, free_in_turn, self._handle, *arguments, needs=needs)

    @contextlib.contextmanager
    def _on_callers_stream(self) -> Iterator[None]:
        with self._lock:
            if self._preparing:
                self.wait()
            if self._gpu is not None:
                call(lib.mr_context_use_stream, self._handle, self._stream() or _DEFAULT_STREAM)
            yield

    def _stream(self) -> int | None:
        if self.stream is None and (torch := sys.modules.get("torch")):
            return int(torch.cuda.current_stream(self._gpu).cuda_stream)
        return self.stream
