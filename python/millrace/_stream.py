"""A request that a thread reads."""

from __future__ import annotations

import threading

from ._handle import Handle
from ._reader import Reader
from ._reply import Piece, Reply
from ._request import Request
from ._waiting import Semaphore


class Stream(Reader):
    """An iterator over the pieces of a reply, which is generated whether or not it is read.

    Closing it, dropping it, or Ctrl-C while it waits cancels the request.
    """

    reply: Reply
    """All that has been read so far."""

    def __init__(self, engine: Handle, request: Request) -> None:
        self._reading = threading.Lock()
        super().__init__(engine, request, request.create_constraint(), Semaphore())

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Piece:
        if request := self._owned:
            request.check_process()
        with self._reading:
            try:
                while not self.reply.finish_reason:
                    piece = self._read()
                    if piece is None:
                        self._ready.wait()
                    elif piece != Piece():
                        return piece
            except BaseException:
                self.cancel()
                raise
        self.close()
        raise StopIteration

    def result(self) -> Reply:
        """Waits for the whole reply."""
        try:
            for _ in self:
                pass
        finally:
            self.cancel()
        return self.reply
