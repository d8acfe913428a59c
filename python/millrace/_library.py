"""Finds the library and calls it. ctypes releases the interpreter lock for every call."""

import ctypes
import json
import os
from collections.abc import Iterable
from ctypes import byref, c_int32, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from . import _abi


class Error(Exception):
    """A failure in the library. `status` is its mr_status in lower case, such as "too_long"."""

    def __init__(self, message: str, status: str = "argument") -> None:
        super().__init__(message)
        self.status = status


def _load() -> ctypes.CDLL:
    packaged = Path(__file__).with_name("libmillrace.so")
    path = os.environ.get("MILLRACE_LIBRARY") or (
        str(packaged) if packaged.exists() else "libmillrace.so.0"
    )
    try:
        library = ctypes.CDLL(path)
        for name, (result, *parameters) in _abi.FUNCTIONS.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, parameters
    except (OSError, AttributeError) as error:
        raise ImportError(
            f"Millrace's library cannot be loaded: {error}. Install what is missing, or name"
            " another libmillrace.so in MILLRACE_LIBRARY."
        ) from None
    return library


lib = _load()


def call(function: Any, *arguments: Any) -> None:
    """Calls a function whose last parameter is an mr_error, and raises that."""
    error = _abi.Error()
    status = function(*arguments, byref(error))
    if status.value:
        raise Error(error.message.decode(errors="replace"), status.name)


def call_for_text(function: Any, *arguments: Any) -> str:
    """For a function whose outputs are a text and its length."""
    text, length = c_void_p(), c_size_t()
    try:
        call(function, byref(text), byref(length), *arguments)
        return ctypes.string_at(text, length.value).decode()
    finally:
        lib.mr_free(text)


def call_for_json(function: Any, *arguments: Any) -> dict[str, Any]:
    text = c_void_p()
    try:
        call(function, byref(text), *arguments)
        return dict(json.loads(ctypes.string_at(text)))
    finally:
        lib.mr_free(text)


def array(kind: Any, items: Iterable[Any], name: str = "") -> Any:
    values = [_abi.convert(kind, item, name) for item in items]
    return (kind * len(values))(*values)


def token_array(ids: Iterable[int]) -> Any:
    return array(c_int32, ids, "a token id")


def path_bytes(path: str | os.PathLike[str] | None) -> bytes | None:
    return None if path is None else os.fsencode(path)
