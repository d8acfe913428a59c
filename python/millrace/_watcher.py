"""Wakes the tasks of an event loop when their requests have events.

The engine's thread must not wait for the interpreter lock, so its `on_ready` is no Python callback.
It posts a semaphore that all the requests of a loop share, and one thread passes that on.
"""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ._waiting import Semaphore


class Watcher:
    def __init__(self) -> None:
        self.ready = Semaphore()
        self._thread = ThreadPoolExecutor(1, "millrace-watcher")
        self._watching = False
        self._waiters: dict[asyncio.Future[None], Callable[[], bool]] = {}

    async def wait(self, poll: Callable[[], bool]) -> None:
        """Returns once `poll` gives True after a post, or raises what it raises."""
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        self._waiters[waiter] = poll
        try:
            self._start(loop)
            await waiter
        finally:
            del self._waiters[waiter]

    def _start(self, loop: asyncio.AbstractEventLoop) -> None:
        if not self._watching:
            self._thread.submit(self._watch, loop)
            self._watching = True

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        self.ready.wait()
        self.ready.clear()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self._wake, loop)

    def _wake(self, loop: asyncio.AbstractEventLoop) -> None:
        self._watching = False
        for waiter, poll in list(self._waiters.items()):
            try:
                if not waiter.done() and poll():
                    waiter.set_result(None)
            except Exception as error:
                waiter.set_exception(error)
        if not all(waiter.done() for waiter in self._waiters):
            self._start(loop)


_watchers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Watcher] = (
    weakref.WeakKeyDictionary()
)


def current_watcher() -> Watcher:
    """That of the running loop."""
    loop = asyncio.get_running_loop()
    if loop not in _watchers:
        _watchers[loop] = Watcher()
    return _watchers[loop]
