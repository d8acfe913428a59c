"""A model on a device."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Sequence
from ctypes import byref
from typing import TYPE_CHECKING, Any

from . import _abi
from ._handle import Handle, Owner
from ._library import Error, call, call_for_json, lib
from ._model import Chat, Json, Model, Prompt
from ._options import EngineOptions, RequestOptions, device_fields
from ._reply import Reply
from ._session import Session
from ._stream import Stream

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._session import Logits


def describe_system() -> dict[str, Any]:
    """What `millrace doctor --json` prints."""
    return call_for_json(lib.mr_system_describe, None)


class Engine(Owner):
    """One copy of a model's weights on a device. Calls from all threads are batched together.

    A prompt is a text to continue, its token ids, or a Chat to answer.
    """

    def __init__(
        self, model: Model | str | os.PathLike[str], **options: Unpack[EngineOptions]
    ) -> None:
        settings = _abi.EngineOptions(**device_fields(options))
        if not isinstance(model, Model):
            model = Model(model, without_weights=settings.random_weights)
        self.model = model._share()
        needs = model._handle, settings
        self._owned = Handle(
            lib.mr_engine_create, lib.mr_engine_free, model._handle, byref(settings), needs=needs
        )

    def close(self) -> None:
        super().close()
        self.model.close()

    def stream(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> Stream:
        """Queues a request and returns at once."""
        return Stream(self._handle, self.model, prompt, options)

    def generate(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> Reply:
        stream = self.stream(prompt, **options)
        try:  # `with` would leave the request running if Ctrl-C fell in __enter__()
            return stream.result()
        finally:
            stream.close()

    def chat(self, messages: str | Sequence[Json], **options: Unpack[RequestOptions]) -> Reply:
        """Answers the messages, or a user's single one. For tools, give generate() a Chat."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self.generate(Chat(messages), **options)

    def generate_batch(
        self, prompts: Iterable[Prompt], **options: Unpack[RequestOptions]
    ) -> list[Reply]:
        """Runs any number of prompts together. Prompt i draws with `seed` + i."""
        if isinstance(prompts, str):
            raise TypeError("generate_batch() takes a list of prompts; generate() takes one")
        seed = options.get("seed")
        replies: list[Reply] = []
        queued: deque[Stream] = deque()
        try:
            for i, prompt in enumerate(prompts):
                if seed is not None:
                    options["seed"] = (seed + i) % 2**64
                queued.append(self._stream_when_there_is_room(prompt, options, queued))
                replies.append(queued[-1].reply)
            for stream in queued:
                stream.result()
        finally:
            for stream in queued:
                stream.close()
        return replies

    def _stream_when_there_is_room(
        self, prompt: Prompt, options: RequestOptions, queued: deque[Stream]
    ) -> Stream:
        while True:
            try:
                return self.stream(prompt, **options)
            except Error as error:
                if error.status != "busy" or not queued:
                    raise
            queued[0].result()
            queued.popleft()

    def session(self) -> Session:
        stats = self.stats()
        return Session(self._handle, stats["vocabulary"], stats["prefill_chunk"])

    def logits(self, prompt: Prompt) -> Logits:
        """The logits after each token of the prompt, as [tokens, vocabulary]."""
        with self.session() as session:
            tokens = self.model._tokens(prompt)
            return session.append(tokens, len(tokens))

    def stats(self) -> dict[str, Any]:
        """The fields of mr_engine_stats, such as "device", "running" and "cache_use"."""
        engine, stats = self._handle, _abi.EngineStats()
        call(lib.mr_engine_read_stats, byref(stats), engine)
        fields = {field[0]: getattr(stats, field[0]) for field in stats._fields_[1:]}
        return fields | {"device": stats.device.decode()}
