"""A request that a task of asyncio reads."""

from __future__ import annotations

import asyncio

from ._handle import Handle
from ._reader import Reader
from ._reply import Piece, Reply
from ._request import Request
from ._watcher import current_watcher


class AsyncStream(Reader):
    """An asynchronous iterator over the pieces of a reply, for the event loop that made it.

    Closing it, dropping it, or cancelling a task that waits for it cancels the request.
    """

    reply: Reply
    """All that has been read so far."""

    def __init__(self, engine: Handle, request: Request, constraint: Handle | None) -> None:
        self._watcher = current_watcher()
        super().__init__(engine, request, constraint, self._watcher.ready)

    def __aiter__(self) -> AsyncStream:
        return self

    async def __anext__(self) -> Piece:
        try:
            await asyncio.sleep(0)  # a backlog of events must not keep other tasks from running
            while not self.reply.finish_reason:
                piece = self._read()
                if piece is None:
                    await self._watcher.wait(self._can_go_on)
                elif piece != Piece():
                    return piece
        except BaseException:
            self.cancel()
            raise
        self.close()
        raise StopAsyncIteration

    def _can_go_on(self) -> bool:
        return self._owned is None or self._poll(self._owned)

    async def result(self) -> Reply:
        """Waits for the whole reply."""
        async for _ in self:
            pass
        return self.reply

    async def __aenter__(self) -> AsyncStream:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
