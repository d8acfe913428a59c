"""Lifetimes. A C object is freed when nothing uses it: no owner, no dependant, no running call."""

import os
import weakref
from collections.abc import Callable
from ctypes import byref, c_void_p
from typing import Any, TypeVar

from ._library import Error, call


def _release(free: Callable[[c_void_p], None], pointer: c_void_p, pid: int, _: object) -> None:
    if pointer and os.getpid() == pid:  # a forked child has none of the threads to stop
        free(pointer)


class Handle:
    """Owns a C object, made by `create` from `arguments`. It keeps what it `needs` alive."""

    def __init__(
        self, create: Any, free: Callable[[c_void_p], None], *arguments: Any, needs: object = None
    ) -> None:
        self._as_parameter_ = self.pointer = c_void_p()
        self._pid = os.getpid()
        # The finalizer holds `needs`, so the order is right even within a cycle of garbage. At
        # exit nothing is freed, since daemon threads may still be inside the library.
        release = weakref.finalize(self, _release, free, self.pointer, self._pid, needs)
        release.atexit = False
        try:
            call(create, byref(self.pointer), *arguments)
        except BaseException:  # Ctrl-C may follow a success, and its traceback would keep `self`
            release()
            raise

    @property
    def inherited(self) -> bool:
        """Whether this process is a forked child of the one that made the object."""
        return os.getpid() != self._pid

    def check_process(self) -> None:
        """Call it before taking a lock: in a forked child, the lock's holder may be gone."""
        if self.inherited:
            raise Error(
                "this was made before os.fork(), and its threads are not in the child process;"
                ' create it in the child, or start processes with multiprocessing\'s "spawn"'
            )


Self = TypeVar("Self", bound="Owner")


class Owner:
    """A public object with a handle."""

    _owned: Handle | None = None
    _survives_fork = False

    @property
    def _handle(self) -> Handle:
        handle = self._owned
        if handle is None:
            raise ValueError(f"this {type(self).__name__} is closed")
        if not self._survives_fork:
            handle.check_process()
        return handle

    def close(self) -> None:
        """Releases the memory now, or as soon as all that was made from this has gone too."""
        self._owned = None

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
