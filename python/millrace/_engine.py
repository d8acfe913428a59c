"""A model on a device."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, overload

from ._base_engine import BaseEngine
from ._batch import run_batch
from ._library import call_for_json, lib
from ._model import Prompt, make_chat
from ._options import ChatOptions, Json, RequestOptions
from ._reply import Reply
from ._session import Session
from ._stream import Stream

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._session import Logits


def describe_system() -> dict[str, Any]:
    """What `millrace doctor --json` prints."""
    return call_for_json(lib.mr_system_describe, None)


class Engine(BaseEngine):
    """One copy of a model's weights on a device. Calls from all threads are batched together.

    A prompt is a text to continue, its token ids, or a Chat to answer.
    """

    @overload
    def stream(
        self, prompt: Prompt, *, n: None = None, **options: Unpack[RequestOptions]
    ) -> Stream: ...
    @overload
    def stream(
        self, prompt: Prompt, *, n: int, **options: Unpack[RequestOptions]
    ) -> list[Stream]: ...
    def stream(
        self, prompt: Prompt, *, n: int | None = None, **options: Unpack[RequestOptions]
    ) -> Stream | list[Stream]:
        """Queues a request, or one for each of `n` choices, and does not wait for a token."""
        engine, request = self._handle, self._request(prompt, options)
        if n is None:
            return Stream(engine, request)
        return [Stream(engine, choice) for choice in request.choices(n)]

    @overload
    def generate(
        self, prompt: Prompt, *, n: None = None, **options: Unpack[RequestOptions]
    ) -> Reply: ...
    @overload
    def generate(
        self, prompt: Prompt, *, n: int, **options: Unpack[RequestOptions]
    ) -> list[Reply]: ...
    def generate(
        self, prompt: Prompt, *, n: int | None = None, **options: Unpack[RequestOptions]
    ) -> Reply | list[Reply]:
        """Gives a reply, or a list of `n` of them. Choice i is sampled with `seed` + i."""
        if n is not None:
            return self.generate_batch([prompt], n=n, **options)[0]
        stream = self.stream(prompt, **options)
        try:  # `with` would leave the request running if Ctrl-C fell in __enter__()
            return stream.result()
        finally:
            stream.close()

    @overload
    def chat(
        self, messages: str | Sequence[Json], *, n: None = None, **options: Unpack[ChatOptions]
    ) -> Reply: ...
    @overload
    def chat(
        self, messages: str | Sequence[Json], *, n: int, **options: Unpack[ChatOptions]
    ) -> list[Reply]: ...
    def chat(
        self,
        messages: str | Sequence[Json],
        *,
        n: int | None = None,
        **options: Unpack[ChatOptions],
    ) -> Reply | list[Reply]:
        """Answers a list of messages, or one user message. It also takes the fields of a Chat."""
        chat, rest = make_chat(messages, options)
        return self.generate(chat, n=n, **rest)

    @overload
    def generate_batch(
        self, prompts: Iterable[Prompt], *, n: None = None, **options: Unpack[RequestOptions]
    ) -> list[Reply]: ...
    @overload
    def generate_batch(
        self, prompts: Iterable[Prompt], *, n: int, **options: Unpack[RequestOptions]
    ) -> list[list[Reply]]: ...
    def generate_batch(
        self, prompts: Iterable[Prompt], *, n: int | None = None, **options: Unpack[RequestOptions]
    ) -> list[Reply] | list[list[Reply]]:
        """Runs any number of prompts together. The seeds count up from `seed`."""
        engine, batch = self._handle, self._batch(prompts, n, options)
        replies = run_batch(engine, batch)
        return replies if n is None else batch.by_prompt(replies)

    def session(self) -> Session:
        return Session(self._handle, self.stats())

    def logits(self, prompt: Prompt) -> Logits:
        """The logits after each token of the prompt, as [tokens, vocabulary]."""
        with self.session() as session:
            tokens = self._request(prompt, {}).tokens
            return session.append(tokens, len(tokens))
