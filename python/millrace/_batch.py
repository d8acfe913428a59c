"""Any number of prompts, run together as one client of the engine."""

import contextlib
import secrets
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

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


def _prepare(
    settings: Settings, prompts: Iterable[Prompt], stats: Mapping[str, Any]
) -> deque[Request]:
    """Encodes every prompt first, so that a bad prompt is found before any work could be lost."""
    check_list(prompts, "the prompts of generate_batch()")
    requests: deque[Request] = deque()
    group = secrets.randbits(64) | 1
    for index, prompt in enumerate(prompts):
        with _naming_prompt(index):
            request = Request(settings, prompt)
            _check(request, stats)
        request.options.group = group
        request.options.seed = (request.options.seed + index) % 2**64
        requests.append(request)
    return requests


def _read_all(running: dict[int, Stream]) -> None:
    """Reads every stream, since a chat's stop strings are found only as it is read. Removes those
    that have ended, and waits a little if none had anything new."""
    idle = True
    for index, stream in list(running.items()):
        with _naming_prompt(index):
            for _ in range(_EVENTS_IN_A_TURN):
                if stream.reply.finish_reason or not stream._read(stream._handle):
                    break
                idle = False
        if stream.reply.finish_reason:
            stream.close()
            del running[index]
    if idle:
        next(iter(running.values()))._ready.wait()


def run_batch(
    engine: Handle, settings: Settings, prompts: Iterable[Prompt], stats: Mapping[str, Any]
) -> list[Reply]:
    waiting = _prepare(settings, prompts, stats)
    replies: list[Reply] = []
    running: dict[int, Stream] = {}
    try:
        while waiting or running:
            # Twice the batch size keeps the engine busy, and leaves its queue to others.
            while waiting and len(running) < 2 * stats["max_batch"]:
                index = len(replies)
                try:
                    with _naming_prompt(index):
                        running[index] = Stream(engine, waiting[0])
                except Error as error:
                    if error.status == "busy":
                        break
                    raise
                waiting.popleft()
                replies.append(running[index].reply)
            if running:
                _read_all(running)
            else:
                time.sleep(_BUSY_SECONDS)
    finally:
        for stream in running.values():
            stream.close()
    return replies
