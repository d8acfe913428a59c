"""A checkpoint with its tokenizer and chat template."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_int32, c_size_t
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from . import _abi
from ._handle import Handle, Owner
from ._library import call, call_for_json, call_for_text, lib, token_array
from ._options import EngineOptions, device_fields
from ._waiting import in_background

if TYPE_CHECKING:
    from typing_extensions import Unpack

Json = Mapping[str, Any]


@dataclass(frozen=True)
class Chat:
    """A conversation in OpenAI's form, which serves wherever a prompt does."""

    messages: Sequence[Json]
    tools: Sequence[Json] | None = None
    tool_choice: str | Json | None = None
    chat_template_kwargs: Json | None = None

    def _fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


Prompt = str | Sequence[int] | Chat


class Model(Owner):
    """A folder, or a hub name that is downloaded if need be. It uses no device.

    `on_progress` is told a file's name, its bytes so far and its size, on another thread.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        without_weights: bool = False,
        chat_template: str | None = None,
        on_progress: Callable[[str, int, int], object] | None = None,
    ) -> None:
        path = _abi.convert(c_char_p, os.fsencode(name), "a model's name")
        options = _abi.ModelOptions(without_weights=without_weights, chat_template=chat_template)
        if on_progress:
            options.on_progress = _abi.OnProgress(
                lambda _, file, done, total: on_progress(os.fsdecode(file), done, total)
            )
        self._owned = in_background(
            lambda: Handle(lib.mr_model_open, lib.mr_model_free, path, byref(options))
        )

    def encode(self, text: str, *, add_special: bool = True) -> list[int]:
        """`add_special` adds what the tokenizer puts around a text, such as BOS."""
        data, ids, count = text.encode(), POINTER(c_int32)(), c_size_t()
        outputs = byref(ids), byref(count)
        try:
            call(lib.mr_model_encode, *outputs, self._handle, data, len(data), add_special)
            return list(ids[: count.value])
        finally:
            lib.mr_free(ids)

    def decode(self, ids: Iterable[int], *, keep_special: bool = False) -> str:
        tokens = token_array(ids)
        return call_for_text(lib.mr_model_decode, self._handle, tokens, len(tokens), keep_special)

    def render(self, chat: Chat) -> str:
        """The prompt that asks for the next reply."""
        fields = json.dumps(chat._fields()).encode()
        return call_for_text(lib.mr_model_render_chat, self._handle, fields)

    def describe(self, **options: Unpack[EngineOptions]) -> dict[str, Any]:
        """What `millrace inspect --json` prints."""
        settings = _abi.EngineOptions(**device_fields(options))
        return call_for_json(lib.mr_model_describe, self._handle, byref(settings))

    def _share(self) -> Model:
        """Another owner of the same model, which stays open if this one is closed."""
        other = object.__new__(Model)
        other._owned = self._handle
        return other

    def _tokens(self, prompt: Prompt) -> Any:
        if isinstance(prompt, Chat):
            return token_array(self.encode(self.render(prompt), add_special=False))
        return token_array(self.encode(prompt) if isinstance(prompt, str) else prompt)
