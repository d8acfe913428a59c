"""A model on a device."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from ctypes import byref
from typing import TYPE_CHECKING, Any

from . import _abi
from ._batch import run_batch
from ._handle import Handle, Owner
from ._library import call, call_for_json, lib
from ._model import Chat, Json, Model, Prompt
from ._options import EngineOptions, RequestOptions, device_fields
from ._reply import Reply
from ._request import Request, Settings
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
        self.model = model = model._share()
        needs = model._handle, settings
        self._owned = Handle(
            lib.mr_engine_create, lib.mr_engine_free, model._handle, byref(settings), needs=needs
        )
        self._context = self.stats()["context"]

    def close(self) -> None:
        super().close()
        self.model.close()

    def stream(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> Stream:
        """Queues a request and returns at once."""
        return Stream(self._handle, Request(self._settings(options), prompt))

    def generate(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> Reply:
        stream = self.stream(prompt, **options)
        try:  # `with` would leave the request running if Ctrl-C fell in __enter__()
            return stream.result()
        finally:
            stream.close()

    def chat(self, messages: str | Sequence[Json], **options: Unpack[RequestOptions]) -> Reply:
        """Answers a list of messages, or one user message. For tools, give generate() a Chat."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self.generate(Chat(messages), **options)

    def generate_batch(
        self, prompts: Iterable[Prompt], **options: Unpack[RequestOptions]
    ) -> list[Reply]:
        """Runs any number of prompts together. Prompt i is sampled with `seed` + i."""
        return run_batch(self._handle, self._settings(options), prompts, self.stats())

    def _settings(self, options: RequestOptions) -> Settings:
        return Settings(self.model, options, self._context)

    def session(self) -> Session:
        return Session(self._handle, self.stats())

    def logits(self, prompt: Prompt) -> Logits:
        """The logits after each token of the prompt, as [tokens, vocabulary]."""
        with self.session() as session:
            tokens = Request(self._settings({}), prompt).tokens
            return session.append(tokens, len(tokens))

    def stats(self) -> dict[str, Any]:
        """The fields of mr_engine_stats, such as "device", "running" and "cache_use"."""
        engine, stats = self._handle, _abi.EngineStats()
        call(lib.mr_engine_read_stats, byref(stats), engine)
        fields = {field[0]: getattr(stats, field[0]) for field in stats._fields_[1:]}
        return {
            name: value.decode() if isinstance(value, bytes) else value
            for name, value in fields.items()
        }
