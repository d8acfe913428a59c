"""One request, from its submission to its end. Stream and AsyncStream add the ways to wait."""

import ctypes
from ctypes import byref

from . import _abi
from ._handle import Handle, Owner
from ._library import call, lib
from ._reply import CallDelta, Piece, Reply, ToolCall
from ._request import Request
from ._waiting import Semaphore


def _is_whole(tool_call: ToolCall) -> bool:
    try:
        _ = tool_call.parsed_arguments
    except ValueError:
        return False
    return True


class Reader(Owner):
    """Turns a request's events into pieces, and adds them to its reply."""

    def __init__(
        self, engine: Handle, request: Request, constraint: Handle | None, ready: Semaphore
    ) -> None:
        """The engine posts `ready` when there are new events."""
        tokens, settings = request.tokens, request.options
        self.reply = Reply(prompt_tokens=len(tokens))
        self._parser = request.create_parser()
        self._single_call = request.single_call
        self._logprobs = settings.logprobs
        self._event, self._has_event = _abi.Event(), False
        self._ready = ready
        settings.constraint = constraint.pointer if constraint else None
        settings.on_ready, settings.user = Semaphore.post, ready.address
        arguments = engine, tokens, len(tokens), byref(settings)
        self._owned = Handle(
            lib.mr_engine_submit, lib.mr_request_free, *arguments, needs=(engine, ready)
        )

    def cancel(self) -> None:
        """Ends the reply soon, with the reason "cancelled". Any thread may call it."""
        if request := self._owned:
            request.check_process()
            lib.mr_request_cancel(request)

    def close(self) -> None:
        if (request := self._owned) and not request.inherited:
            lib.mr_request_cancel(request)
        super().close()

    def _poll(self, request: Handle) -> bool:
        """Whether there is an event for _read()."""
        if not self._has_event:
            call(lib.mr_request_next, byref(self._event), request, False)
            self._has_event = bool(self._event.kind.value)
        return self._has_event

    def _read(self) -> Piece | None:
        """Adds the next event to the reply, if one is ready."""
        request = self._handle  # which keeps what the event points to
        if not self._poll(request):
            return None
        event, piece, reply = self._event, Piece(), self.reply
        self._has_event = False
        if event.kind.name == "token":
            self._add_token(piece)
        text, parser = ctypes.string_at(event.text, event.length), self._parser
        parts = parser.feed(text, event.finish) if parser else [("content", text.decode())]
        for kind, part in parts:
            if kind == "stop" or (kind == "call" and self._single_call and reply.partial_call):
                self.cancel()
                reply.finish_reason = "stop"
                break
            self._add_part(piece, kind, part)
        reply.text += piece.text
        reply.reasoning += piece.reasoning
        reply.cached_tokens = event.cached_tokens
        reply.finish_reason = reply.finish_reason or event.finish.name
        if reply.finish_reason:
            self._end_call(piece)
        return piece

    def _add_token(self, piece: Piece) -> None:
        event, reply = self._event, self.reply
        if self._parser:
            self._parser.begin_token(len(reply.token_ids))
        piece.token = event.token
        reply.token_ids.append(event.token)
        if self._logprobs:
            piece.logprob, piece.rank = event.logprob, event.rank
            piece.top_logprobs = {top.token: top.value for top in event.top[: event.n_top]}
            reply.logprobs.append(event.logprob)
            reply.ranks.append(event.rank)
            reply.top_logprobs.append(piece.top_logprobs)

    def _add_part(self, piece: Piece, kind: str, text: str) -> None:
        reply = self.reply
        if kind == "content":
            piece.text += text
        elif kind == "reasoning":
            piece.reasoning += text
        elif kind == "call":
            self._end_call(piece)
            reply.partial_call = ToolCall(text)
            piece.call_deltas.append(CallDelta(len(reply.tool_calls), text))
        elif kind == "arguments" and (tool_call := reply.partial_call):
            tool_call.arguments += text
            piece.call_deltas.append(CallDelta(len(reply.tool_calls), tool_call.name, text))

    def _end_call(self, piece: Piece) -> None:
        if (tool_call := self.reply.partial_call) and _is_whole(tool_call):
            self.reply.partial_call = None
            self.reply.tool_calls.append(tool_call)
            piece.tool_calls.append(tool_call)
