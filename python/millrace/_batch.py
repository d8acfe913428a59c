"""Any number of prompts, run together as one client of the engine."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ._async_stream import AsyncStream
from ._handle import Handle
from ._library import Error, check_list
from ._model import Prompt
from ._reply import Reply
from ._request import Request, Settings
from ._stream import Stream

_EVENTS_IN_A_TURN = 64  # so that a long reply does not keep the others from being read
_BUSY_SECONDS = 0.01  # between attempts to enter a queue that others have filled


@contextlib.contextmanager
def _naming_prompt(index: int) -> Iterator[None]:
    try:
        yield
    except (Error, TypeError, ValueError) as error:
        error.args = (f"prompt {index}: {error}",)
        raise


def _check(request: Request, stats: Mapping[str, Any]) -> None:
    """Raises now what the engine would otherwise refuse only once the request is submitted."""
    ids = request.tokens[:]
    most = min(stats["context"] - 1, stats["longest_sequence"])
    if len(ids) > most:
        raise Error(f"it has {len(ids)} tokens, but only {most} fit with a reply", "too_long")
    if not ids:
        raise Error("it has no tokens")
    for token in min(ids), max(ids):
        if not 0 <= token < stats["vocabulary"]:
            raise Error(f"it holds {token}, but the model's ids are 0 to {stats['vocabulary'] - 1}")
    request.create_constraint()


class Batch:
    """The requests of one call. Every prompt is encoded first, so that a bad one is found before
    any work could be lost."""

    def __init__(
        self, settings: Settings, prompts: Iterable[Prompt], n: int | None, stats: Mapping[str, Any]
    ) -> None:
        check_list(prompts, "the prompts of generate_batch()")
        self.n = n or 1
        # Twice the batch size keeps the engine busy, and leaves its queue to others.
        self.max_running: int = 2 * stats["max_batch"]
        self.waiting: deque[Request] = deque()
        for index, prompt in enumerate(prompts):
            with _naming_prompt(index):
                request = Request(settings, prompt)
                _check(request, stats)
            self.waiting += request.choices(n, index)

    def naming(self, index: int) -> contextlib.AbstractContextManager[None]:
        """Puts the prompt's number before the errors of the request at `index`."""
        return _naming_prompt(index // self.n)

    def by_prompt(self, replies: list[Reply]) -> list[list[Reply]]:
        return [replies[start : start + self.n] for start in range(0, len(replies), self.n)]


def _read_all(batch: Batch, running: dict[int, Stream]) -> None:
    """Reads every stream, since a chat's stop strings are found only as it is read. Removes those
    that have ended, and waits a little if none had anything new."""
    idle = True
    for index, stream in list(running.items()):
        with batch.naming(index):
            for _ in range(_EVENTS_IN_A_TURN):
                if stream.reply.finish_reason or not stream._read():
                    break
                idle = False
        if stream.reply.finish_reason:
            stream.close()
            del running[index]
    if idle:
        next(iter(running.values()))._ready.wait()


def run_batch(engine: Handle, batch: Batch) -> list[Reply]:
    replies: list[Reply] = []
    running: dict[int, Stream] = {}
    try:
        while batch.waiting or running:
            while batch.waiting and len(running) < batch.max_running:
                index = len(replies)
                try:
                    with batch.naming(index):
                        running[index] = Stream(engine, batch.waiting[0])
                except Error as error:
                    if error.status == "busy":
                        break
                    raise
                batch.waiting.popleft()
                replies.append(running[index].reply)
            if running:
                _read_all(batch, running)
            else:
                time.sleep(_BUSY_SECONDS)
    finally:
        for stream in running.values():
            stream.close()
    return replies


async def _run_when_admitted(engine: Handle, request: Request) -> Reply:
    constraint = await asyncio.to_thread(request.create_constraint)
    while True:
        try:
            stream = AsyncStream(engine, request, constraint)
        except Error as error:
            if error.status != "busy":
                raise
            await asyncio.sleep(_BUSY_SECONDS)
        else:
            async with stream:
                return await stream.result()


async def run_batch_async(engine: Handle, batch: Batch) -> list[Reply]:
    replies = [Reply() for _ in batch.waiting]

    async def work() -> None:
        while batch.waiting:
            index = len(replies) - len(batch.waiting)
            with batch.naming(index):
                replies[index] = await _run_when_admitted(engine, batch.waiting.popleft())

    workers = [asyncio.create_task(work()) for _ in range(min(batch.max_running, len(replies)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
    return replies
