"""Waiting in ways that Ctrl-C can end. Python sees no signal while it is inside a C function."""

import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from ctypes import c_long, c_void_p
from typing import TypeVar

T = TypeVar("T")

_libc = ctypes.CDLL(None)


class Semaphore:
    """A POSIX semaphore, which the engine's thread can post without the interpreter lock."""

    post = ctypes.cast(_libc.sem_post, c_void_p)

    def __init__(self) -> None:
        self._memory = (c_long * 16)()  # a sem_t of any C library fits
        self.address = ctypes.addressof(self._memory)
        _libc.sem_init(self._memory, 0, 0)

    def wait(self) -> None:
        """May return early. The timeout covers a signal that went to another thread."""
        deadline = divmod(time.time_ns() + 100_000_000, 1_000_000_000)
        _libc.sem_timedwait(self._memory, (c_long * 2)(*deadline))

    def clear(self) -> None:
        """Forgets the posts so far."""
        while _libc.sem_trywait(self._memory) == 0:
            pass


def in_background(work: Callable[[], T]) -> T:
    """The result of `work`, which runs on to its end if the caller is interrupted."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result()
