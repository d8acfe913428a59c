"""Finds the library and calls it. ctypes releases the interpreter lock for every call."""

import ctypes
import json
import os
from collections.abc import Iterable, Mapping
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
        # find_program() may need the path after the working directory has changed.
        library = ctypes.CDLL(os.path.abspath(path) if os.sep in path else path)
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


def find_program() -> Path | None:
    """The `millrace` that was built or installed with the loaded library: beside it, or in the
    nearest `bin` above it. It must have the library's owner, as others may write to /tmp."""
    found = (ctypes.c_char_p * 4)()  # a Dl_info, which begins with the file's name
    ctypes.CDLL(None).dladdr(lib.mr_version, found)
    library = Path(os.fsdecode(found[0] or b"")).resolve()
    for folder in library.parent, *(parent / "bin" for parent in library.parents):
        program = folder / "millrace"
        if os.path.isfile(program) and program.stat().st_uid == library.stat().st_uid:
            return program
    return None


def call(function: Any, *arguments: Any) -> None:
    """Calls a function whose last parameter is an mr_error, and raises that."""
    error = _abi.Error()
    status = function(*arguments, byref(error))
    if status.value:
        raise Error(error.message.decode(errors="replace"), status.name)


def call_for_ids(function: Any, *arguments: Any) -> Any:
    """For a function whose outputs are token ids and their number."""
    ids, count = c_void_p(), c_size_t()
    try:
        call(function, byref(ids), byref(count), *arguments)
        copy = (c_int32 * count.value)()
        ctypes.memmove(copy, ids, ctypes.sizeof(copy))
        return copy
    finally:
        lib.mr_free(ids)


def call_for_json(function: Any, *arguments: Any) -> dict[str, Any]:
    text = c_void_p()
    try:
        call(function, byref(text), *arguments)
        return dict(json.loads(ctypes.string_at(text)))
    finally:
        lib.mr_free(text)


def json_text(value: object) -> bytes:
    return json.dumps(value, allow_nan=False).encode()


def check_list(items: object, name: str) -> None:
    """Text and mappings are iterable too, but their items are not what the caller meant."""
    iterable = hasattr(items, "__iter__") or hasattr(items, "__getitem__")
    if not iterable or isinstance(items, str | bytes | bytearray | Mapping):
        raise TypeError(f"{name} must be a list, not {type(items).__name__}")


def array(kind: Any, items: Iterable[Any], name: str = "") -> Any:
    """`name` is that of one item."""
    values = [_abi.convert(kind, item, name) for item in items]
    return (kind * len(values))(*values)


def token_array(ids: Iterable[int]) -> Any:
    check_list(ids, "token ids")
    return array(c_int32, ids, "a token id")


def path_bytes(path: str | os.PathLike[str] | None) -> bytes | None:
    return None if path is None else os.fsencode(path)
