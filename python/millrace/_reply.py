"""What a request gives, piece by piece and as a whole."""

import ctypes
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_void_p
from dataclasses import dataclass, field
from typing import Any, Literal

from . import _abi
from ._handle import Handle
from ._library import call, lib


@dataclass
class Piece:
    """A token and the text that it completes. Text that was held back may come without one."""

    token: int | None = None
    text: str = ""
    reasoning: str = ""
    logprob: float | None = None
    top_logprobs: dict[int, float] = field(default_factory=dict)  # likeliest first


@dataclass
class ToolCall:
    name: str
    arguments: str = ""  # a JSON object, unless the reply was cut short


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "cancelled"] | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0

    def __str__(self) -> str:
        return self.text

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the messages of a chat."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            # Mistral's templates refuse any id but nine letters and digits.
            message["tool_calls"] = [
                {"id": f"call{i:05}", "type": "function", "function": dict(vars(tool_call))}
                for i, tool_call in enumerate(self.tool_calls)
            ]
        return message


class ReplyParser:
    """Splits the reply to a chat into content, reasoning and tool calls."""

    def __init__(self, model: Handle, chat: Handle, options: _abi.Struct) -> None:
        """`options` give the stop strings, and min_tokens."""
        create, free = lib.mr_chat_create_parser, lib.mr_reply_parser_free
        self._handle = Handle(create, free, chat, needs=model)
        self._options = options

    def begin_token(self, index: int) -> None:
        """Call it before feeding the text of the reply's token `index`."""
        options = self._options
        if index == options.min_tokens and options.n_stop:
            call(lib.mr_reply_parser_set_stops, self._handle, options.stop, options.n_stop)

    def feed(self, text: bytes, last: bool) -> Iterator[tuple[str, str]]:
        """The kind and the text of each part that is now complete."""
        call(lib.mr_reply_parser_feed, self._handle, text, len(text), last)
        part, length = c_void_p(), c_size_t()
        while kind := lib.mr_reply_parser_next(byref(part), byref(length), self._handle).name:
            yield kind, ctypes.string_at(part, length.value).decode()
