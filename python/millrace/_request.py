"""From a prompt and keyword arguments to what the library is given for a request."""

import copy
import secrets
from collections.abc import Mapping
from ctypes import byref, c_char_p, c_float, c_int32
from typing import Any

from . import _abi
from ._handle import Handle
from ._library import array, check_list, json_text, lib, token_array
from ._model import Chat, Model, Prompt
from ._options import RequestOptions
from ._parser import ReplyParser

_KEYWORDS = RequestOptions.__optional_keys__
_FORMATS = ("schema", "regex", "choice", "grammar")
_MODELS_OWN = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


def _stops(given: Any) -> list[Any]:
    if isinstance(given, str):
        return [given]
    check_list(given, "stop")
    return list(given)


def _biases(given: object) -> list[_abi.Struct]:
    if not isinstance(given, Mapping):
        raise TypeError(f"logit_bias must map token ids to numbers, not be {type(given).__name__}")
    return [
        _abi.TokenValue(
            token=_abi.convert(c_int32, token, "a key of logit_bias"),
            value=_abi.convert(c_float, value, "a value of logit_bias"),
        )
        for token, value in given.items()
    ]


def _logprobs(given: Mapping[str, Any]) -> dict[str, Any]:
    """An integer `logprobs` is a count of alternatives, as in OpenAI's completions and vLLM."""
    top = _abi.convert(c_int32, given.get("top_logprobs", 0), "top_logprobs")
    wish = given.get("logprobs", top != 0)
    count = top if _abi.is_flag(wish) else _abi.convert(c_int32, wish, "logprobs")
    wanted = bool(wish) or not _abi.is_flag(wish)
    if "top_logprobs" in given and top != (count if wanted else 0):
        raise ValueError(f"logprobs={wish} contradicts top_logprobs={top}")
    return {"logprobs": wanted, "top_logprobs": count}


def _take_demands(given: dict[str, Any]) -> dict[str, Any]:
    """Moves the options that constrain the reply out of `given`, into the fields of a chat."""
    demands: dict[str, Any] = {}
    if (budget := given.pop("thinking_token_budget", None)) is not None:
        demands["thinking_token_budget"] = _abi.convert(c_int32, budget, "thinking_token_budget")
    formats = {name: given.pop(name) for name in _FORMATS if name in given}
    if len(formats) > 1:
        raise ValueError(f"give only one of {' and '.join(formats)}")
    if "choice" in formats:
        check_list(formats["choice"], "choice")
        formats["choice"] = list(formats["choice"])
    if "schema" in formats:
        demands["response_format"] = {"type": "json_schema", "json_schema": formats}
    elif formats:
        demands["structured_outputs"] = formats
    return demands


def _options(model: Handle, given: dict[str, Any]) -> _abi.Struct:
    """The model's own sampling and a random seed, unless `given` says otherwise. Its stop
    strings and biases add to the model's."""
    own = _abi.RequestOptions()
    lib.mr_model_default_sampling(byref(own), model)
    own_stops = [] if given.get("ids_only") else own.stop[: own.n_stop]
    stop = array(c_char_p, own_stops + _stops(given.get("stop", ())), "a stop string")
    bias = own.logit_bias[: own.n_logit_bias] + _biases(given.get("logit_bias", {}))

    fields: dict[str, Any] = {name: getattr(own, name) for name in _MODELS_OWN}
    fields |= {"seed": secrets.randbits(64)} | given | {"stop": stop, "n_stop": len(stop)}
    fields |= {"logit_bias": array(_abi.TokenValue, bias), "n_logit_bias": len(bias)}
    ends = token_array(given.get("stop_tokens", ()))
    fields |= {"stop_tokens": ends, "n_stop_tokens": len(ends)}
    result = _abi.RequestOptions(**fields | _logprobs(given))

    # To the library, 0 would mean the default.
    for name in given.keys() & {"max_tokens", "repetition_penalty"}:
        if getattr(result, name) == 0:
            raise ValueError(f"{name} must be above 0, or None for the default")
    if "top_p" in given and result.top_p == 0:
        result.top_k = 1
    return result


class Settings:
    """What the requests of one call have in common."""

    def __init__(self, model: Model, options: RequestOptions, context: int) -> None:
        self.model, self.context = model, context
        if unknown := options.keys() - _KEYWORDS:
            name = min(unknown)
            if name in Chat.__dataclass_fields__:
                raise TypeError(f"{name} is a field of a Chat; give it there, or to chat()")
            raise TypeError(f"there is no option {name!r}")
        given = {name: value for name, value in options.items() if value is not None}
        self.demands = _take_demands(given)
        self.options = _options(model._handle, given)
        self.group = secrets.randbits(64) | 1


class Request:
    """A prompt that is encoded, and has yet to be submitted."""

    def __init__(self, settings: Settings, prompt: Prompt) -> None:
        model, context = settings.model, settings.context
        self.settings = settings  # which keeps what the options point to
        self.options = _abi.RequestOptions.from_buffer_copy(settings.options)
        self.chat: Handle | None = None
        self.single_call = isinstance(prompt, Chat) and prompt.parallel_tool_calls is False
        if isinstance(prompt, Chat):
            self._adapt_to_parser()
            self.chat = model._parse(prompt, **settings.demands)
            self.tokens = model._encode(self.chat, False, context)
        elif isinstance(prompt, str):
            self.tokens = model._encode(prompt, True, context)
        else:
            self.tokens = token_array(prompt)

    def _adapt_to_parser(self) -> None:
        """Keeps special tokens for the reply parser, and leaves the stop strings to it."""
        if self.options.keep_special:
            raise ValueError("keep_special is not for a chat, whose markers become its parts")
        self.options.keep_special = self.options.keep_end_tokens = True
        if not self.options.ids_only:  # with which the library refuses stop strings
            self.options.n_stop = 0

    def choices(self, n: int | None, index: int = 0) -> list["Request"]:
        """`n` copies, or one, for the prompt at `index` of a call. All the copies of one call are
        scheduled as one client, and their seeds count up."""
        count = 1 if n is None else _abi.convert(c_int32, n, "n")
        if count < 1:
            raise ValueError(f"n must be above 0, not {count}")
        copies = [copy.copy(self) for _ in range(count)]
        for offset, request in enumerate(copies, index * count):
            request.options = _abi.RequestOptions.from_buffer_copy(self.options)
            request.options.group = self.settings.group
            request.options.seed = (self.options.seed + offset) % 2**64
        return copies

    def create_constraint(self) -> Handle | None:
        free, model = lib.mr_constraint_free, self.settings.model._handle
        if self.chat:
            return Handle(lib.mr_chat_create_constraint, free, self.chat, needs=model)
        if self.settings.demands:
            text = json_text(self.settings.demands)
            return Handle(lib.mr_constraint_from_chat, free, model, text, needs=model)
        return None

    def create_parser(self) -> ReplyParser | None:
        if not self.chat:
            return None
        return ReplyParser(self.settings.model._handle, self.chat, self.settings.options)
