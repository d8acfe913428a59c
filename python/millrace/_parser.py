"""The library's parser of a chat's reply."""

import ctypes
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_void_p

from . import _abi
from ._handle import Handle
from ._library import call, lib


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

    def feed(self, text: bytes, finish: _abi.Enum) -> Iterator[tuple[str, str]]:
        """The kind and the text of each part that is now complete."""
        last = bool(finish.name)
        if last:
            lib.mr_reply_parser_set_finish(self._handle, finish)
        call(lib.mr_reply_parser_feed, self._handle, text, len(text), last)
        part, length = c_void_p(), c_size_t()
        while kind := lib.mr_reply_parser_next(byref(part), byref(length), self._handle).name:
            yield kind, ctypes.string_at(part, length.value).decode()
