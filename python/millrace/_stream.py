"""One request, from its submission to its end."""

from __future__ import annotations

import ctypes
import json
import secrets
import threading
from ctypes import byref, c_char_p
from typing import Any

from . import _abi
from ._handle import Handle, Owner
from ._library import array, call, lib
from ._model import Chat, Model, Prompt
from ._options import RequestOptions
from ._reply import Piece, Reply, ReplyParser, ToolCall
from ._waiting import Semaphore

_KEYWORDS = RequestOptions.__optional_keys__
_MODELS_OWN = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def _settings(model: Handle, options: RequestOptions) -> _abi.Struct:
    """The model's own sampling and a random seed, unless `options` say otherwise."""
    if unknown := options.keys() - _KEYWORDS:
        raise TypeError(f"there is no option {min(unknown)!r}")
    own = _abi.RequestOptions()
    lib.mr_model_default_sampling(byref(own), model)
    fields: dict[str, Any] = {name: getattr(own, name) for name in _MODELS_OWN}
    fields["seed"] = secrets.randbits(64)
    fields |= {name: value for name, value in options.items() if value is not None}
    fields.pop("schema", None)
    if options.get("top_p") == 0:
        fields["top_k"] = 1  # to the library, 0 would mean no filter

    stop, bias = fields.get("stop", ()), fields.get("logit_bias", {})
    stop = array(c_char_p, [stop] if isinstance(stop, str) else stop, "a stop string")
    bias = array(_abi.TokenValue, (_abi.TokenValue(token=t, value=v) for t, v in bias.items()))
    fields |= {"stop": stop, "n_stop": len(stop), "logit_bias": bias, "n_logit_bias": len(bias)}
    fields["logprobs"] = fields.get("logprobs") or bool(fields.get("top_logprobs"))
    return _abi.RequestOptions(**fields)


def _constraint(model: Handle, chat: dict[str, Any]) -> Handle:
    create, free = lib.mr_constraint_from_chat, lib.mr_constraint_free
    return Handle(create, free, model, json.dumps(chat).encode(), needs=model)


class Stream(Owner):
    """An iterator over the pieces of a reply, which is generated whether or not it is read.

    Closing it, dropping it, or Ctrl-C while it waits cancels the request.
    """

    reply: Reply
    """All that has been read so far."""

    def __init__(
        self, engine: Handle, model: Model, prompt: Prompt, options: RequestOptions
    ) -> None:
        tokens, settings = model._tokens(prompt), _settings(model._handle, options)
        chat = prompt._fields() if isinstance(prompt, Chat) else {}
        if (schema := options.get("schema")) is not None:
            chat["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        if chat:
            constraint = _constraint(model._handle, chat)
            settings.constraint = constraint.pointer
        self._parser = None
        if isinstance(prompt, Chat):
            self._parser = ReplyParser(model._handle, chat)
            settings.keep_special = True  # the parser needs the markers

        self.reply = Reply(prompt_tokens=len(tokens))
        self._logprobs = settings.logprobs
        self._reading = threading.Lock()
        self._ready = Semaphore()
        settings.on_ready, settings.user = Semaphore.post, self._ready.address
        arguments = engine, tokens, len(tokens), byref(settings)
        self._owned = Handle(
            lib.mr_engine_submit, lib.mr_request_free, *arguments, needs=(engine, self._ready)
        )

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Piece:
        with self._reading:
            while not self.reply.finish_reason:
                try:
                    piece = self._read(self._handle)
                except BaseException:
                    self.cancel()
                    raise
                if piece.token is not None or piece.text or piece.reasoning:
                    return piece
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

    def cancel(self) -> None:
        """Ends the reply soon, with the reason "cancelled". Any thread may call it."""
        if request := self._owned:
            lib.mr_request_cancel(request)

    def close(self) -> None:
        self.cancel()
        super().close()

    def _read(self, request: Handle) -> Piece:
        event, piece, reply = _abi.Event(), Piece(), self.reply
        while True:
            call(lib.mr_request_next, byref(event), request, False)
            if event.kind.name:
                break
            self._ready.wait()

        if event.kind.name == "token":
            piece.token = event.token
            reply.token_ids.append(event.token)
            if self._logprobs:
                piece.logprob = event.logprob
                piece.top_logprobs = {top.token: top.value for top in event.top[: event.n_top]}
                reply.logprobs.append(event.logprob)
                reply.top_logprobs.append(piece.top_logprobs)
        self._add_text(piece, ctypes.string_at(event.text, event.length), event.kind.name == "end")
        reply.cached_tokens, reply.finish_reason = event.cached_tokens, event.finish.name
        return piece

    def _add_text(self, piece: Piece, text: bytes, last: bool) -> None:
        parts = self._parser.feed(text, last) if self._parser else [("content", text.decode())]
        for kind, part in parts:
            if kind == "content":
                piece.text += part
            elif kind == "reasoning":
                piece.reasoning += part
            elif kind == "call":
                self.reply.tool_calls.append(ToolCall(part))
            else:
                self.reply.tool_calls[-1].arguments += part
        self.reply.text += piece.text
        self.reply.reasoning += piece.reasoning
