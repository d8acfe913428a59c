"""An engine for asyncio."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, overload

from ._async_stream import AsyncStream
from ._base_engine import BaseEngine
from ._batch import run_batch_async
from ._model import Prompt, make_chat
from ._options import ChatOptions, Json, RequestOptions
from ._reply import Reply

if TYPE_CHECKING:
    from typing_extensions import Unpack


class AsyncEngine(BaseEngine):
    """An Engine whose requests are coroutines. Cancelling one cancels its request.

    Prompts are rendered and encoded, and constraints compiled, in the loop's default executor.
    """

    @overload
    async def stream(
        self, prompt: Prompt, *, n: None = None, **options: Unpack[RequestOptions]
    ) -> AsyncStream: ...
    @overload
    async def stream(
        self, prompt: Prompt, *, n: int, **options: Unpack[RequestOptions]
    ) -> list[AsyncStream]: ...
    async def stream(
        self, prompt: Prompt, *, n: int | None = None, **options: Unpack[RequestOptions]
    ) -> AsyncStream | list[AsyncStream]:
        """Queues a request, or one for each of `n` choices, and does not wait for a token."""
        engine = self._handle
        request = await asyncio.to_thread(self._request, prompt, options)
        constraint = await asyncio.to_thread(request.create_constraint)
        if n is None:
            return AsyncStream(engine, request, constraint)
        return [AsyncStream(engine, choice, constraint) for choice in request.choices(n)]

    @overload
    async def generate(
        self, prompt: Prompt, *, n: None = None, **options: Unpack[RequestOptions]
    ) -> Reply: ...
    @overload
    async def generate(
        self, prompt: Prompt, *, n: int, **options: Unpack[RequestOptions]
    ) -> list[Reply]: ...
    async def generate(
        self, prompt: Prompt, *, n: int | None = None, **options: Unpack[RequestOptions]
    ) -> Reply | list[Reply]:
        """Gives a reply, or a list of `n` of them. Choice i is sampled with `seed` + i."""
        if n is not None:
            return (await self.generate_batch([prompt], n=n, **options))[0]
        async with await self.stream(prompt, **options) as stream:
            return await stream.result()

    @overload
    async def chat(
        self, messages: str | Sequence[Json], *, n: None = None, **options: Unpack[ChatOptions]
    ) -> Reply: ...
    @overload
    async def chat(
        self, messages: str | Sequence[Json], *, n: int, **options: Unpack[ChatOptions]
    ) -> list[Reply]: ...
    async def chat(
        self,
        messages: str | Sequence[Json],
        *,
        n: int | None = None,
        **options: Unpack[ChatOptions],
    ) -> Reply | list[Reply]:
        """Answers a list of messages, or one user message. It also takes the fields of a Chat."""
        chat, rest = make_chat(messages, options)
        return await self.generate(chat, n=n, **rest)

    @overload
    async def generate_batch(
        self, prompts: Iterable[Prompt], *, n: None = None, **options: Unpack[RequestOptions]
    ) -> list[Reply]: ...
    @overload
    async def generate_batch(
        self, prompts: Iterable[Prompt], *, n: int, **options: Unpack[RequestOptions]
    ) -> list[list[Reply]]: ...
    async def generate_batch(
        self, prompts: Iterable[Prompt], *, n: int | None = None, **options: Unpack[RequestOptions]
    ) -> list[Reply] | list[list[Reply]]:
        """Runs any number of prompts together. The seeds count up from `seed`."""
        engine = self._handle
        batch = await asyncio.to_thread(self._batch, prompts, n, options)
        replies = await run_batch_async(engine, batch)
        return replies if n is None else batch.by_prompt(replies)

    async def __aenter__(self) -> AsyncEngine:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
