"""A checkpoint with its tokenizer and chat template."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import byref, c_bool, c_char_p, c_size_t, c_void_p
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, cast

from . import _abi
from ._handle import Handle, Owner
from ._library import call, call_for_ids, call_for_json, json_text, lib, token_array
from ._options import (
    ChatOptions,
    Effort,
    EngineOptions,
    Json,
    RequestOptions,
    Verbosity,
    device_fields,
)
from ._parallel import parallel_fields
from ._waiting import in_background

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Chat:
    """A conversation in OpenAI's form, which serves wherever a prompt does."""

    messages: Sequence[Json]
    tools: Sequence[Json] | None = None
    tool_choice: str | Json | None = None
    chat_template_kwargs: Json | None = None
    _: KW_ONLY
    parallel_tool_calls: bool | None = None
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    continue_final_message: bool | None = None


Prompt = str | Sequence[int] | Chat


def make_chat(messages: str | Sequence[Json], options: ChatOptions) -> tuple[Chat, RequestOptions]:
    """A Chat with its share of `options`, and the rest of them. A string is a user's message."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    rest: dict[str, Any] = dict(options)
    own = {name: rest.pop(name) for name in options if name in Chat.__dataclass_fields__}
    return Chat(messages, **own), cast(RequestOptions, rest)


def _overrides(given: Json | None, name: str) -> bytes | None:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a dictionary, not {type(given).__name__}")
    return None if given is None else json_text(dict(given))


def refuse_overrides(config: Json | None, generation: Json | None) -> None:
    if config is not None or generation is not None:
        raise ValueError("the model is open already; give the overrides to Model()")


def _open(path: bytes, options: _abi.Struct) -> Handle:
    return in_background(lambda: Handle(lib.mr_model_open, lib.mr_model_free, path, byref(options)))


class Model(Owner):
    """A folder, a GGUF file, or a hub name that is downloaded if need be. It uses no device.

    A tag after a hub name, as in "owner/model:Q4_K_M", chooses one of its GGUF files.

    `on_progress` is told a file's name, its bytes so far and its size, on another thread. The
    overrides are merged over config.json and generation_config.json.
    """

    _survives_fork = True

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        without_weights: bool = False,
        chat_template: str | None = None,
        on_progress: Callable[[str, int, int], object] | None = None,
        config_overrides: Json | None = None,
        generation_overrides: Json | None = None,
    ) -> None:
        path = _abi.convert(c_char_p, os.fsencode(name), "a model's name")
        options = _abi.ModelOptions(
            without_weights=without_weights,
            chat_template=chat_template,
            config_overrides=_overrides(config_overrides, "config_overrides"),
            generation_overrides=_overrides(generation_overrides, "generation_overrides"),
        )
        if on_progress is not None:
            if not callable(on_progress):
                raise TypeError(f"on_progress must be a function, not {on_progress!r}")
            options.on_progress = _abi.OnProgress(
                lambda _, file, done, total: on_progress(os.fsdecode(file), done, total)
            )
        self._owned = _open(path, options)
        self._source = os.path.abspath(path) if os.path.exists(path) else path, options

    def encode(self, text: str | Chat, *, add_special: bool | None = None) -> list[int]:
        """The ids that an engine is given for a prompt. Control tokens written in a string become
        those tokens; in a Chat they stay text.

        `add_special` adds what the tokenizer puts around a text, such as BOS. It is on for a
        string, and off for a Chat, whose template writes its own.
        """
        if add_special is None:
            add_special = not isinstance(text, Chat)
        add_special = _abi.convert(c_bool, add_special, "add_special")
        source = self._parse(text) if isinstance(text, Chat) else text
        return list(self._encode(source, add_special))

    def decode(self, ids: Iterable[int], *, keep_special: bool = False) -> str:
        tokens, text, length = token_array(ids), c_void_p(), c_size_t()
        inputs = tokens, len(tokens), _abi.convert(c_bool, keep_special, "keep_special")
        try:
            call(lib.mr_model_decode, byref(text), byref(length), self._handle, *inputs)
            return ctypes.string_at(text, length.value).decode()
        finally:
            lib.mr_free(text)

    def render(self, chat: Chat) -> str:
        """The prompt that asks for the next reply, for people to read. As a prompt it would lose
        which text is the template's, so give the Chat itself to encode() and to an engine."""
        if not isinstance(chat, Chat):
            raise TypeError(f"chat must be a Chat, not {type(chat).__name__}")
        parsed, length = self._parse(chat), c_size_t()
        text = lib.mr_chat_prompt(byref(length), parsed)
        return ctypes.string_at(text, length.value).decode()

    def describe(self, **options: Unpack[EngineOptions]) -> dict[str, Any]:
        """What `millrace inspect --json` prints."""
        settings = EngineSettings(options)
        settings.open_draft(without_weights=True)
        return call_for_json(lib.mr_model_describe, self._handle, byref(settings.struct))

    def _share(self) -> Model:
        """Another owner of the same model, which stays open if this one is closed. A forked child
        opens it anew, since the parent's threads may have held the locks of its constraints."""
        other = object.__new__(Model)
        other._source = self._source
        other._owned = _open(*self._source) if self._handle.inherited else self._handle
        return other

    def _parse(self, chat: Chat, **more: object) -> Handle:
        """An mr_chat."""
        model = self._handle
        fields = {name: value for name, value in vars(chat).items() if value is not None} | more
        return Handle(lib.mr_chat_create, lib.mr_chat_free, model, json_text(fields), needs=model)

    def _encode(self, source: str | Handle, add_special: bool, max_tokens: int = 0) -> Any:
        """A C array of the ids of a text, or of an mr_chat."""
        if isinstance(source, Handle):
            return call_for_ids(lib.mr_chat_encode, source, add_special, max_tokens)
        data = _abi.utf8(source, "the text")
        return call_for_ids(
            lib.mr_model_encode_within, self._handle, data, len(data), add_special, max_tokens
        )


class EngineSettings:
    """An mr_engine_options, and the drafter that it points to."""

    def __init__(self, options: EngineOptions) -> None:
        """Checks the options, before anything is downloaded."""
        fields = parallel_fields(device_fields(options))
        self._draft = fields.pop("draft", None)
        if not isinstance(self._draft, Model | str | os.PathLike | None):
            kind = type(self._draft).__name__
            raise TypeError(f"draft must be a name, a path or a Model, not {kind}")
        if fields.get("speculate") is None:
            fields["speculate"] = "auto"
        self.struct, speculate = _abi.EngineOptions(**fields), fields["speculate"]
        if self._draft is not None and speculate != "auto":
            raise ValueError(f"draft contradicts speculate={speculate!r}")
        for name in ("draft_tokens", "fixed_drafts"):
            if speculate == "off" and fields.get(name):
                raise ValueError(f"{name} contradicts speculate='off'")

    def open_model(
        self, model: Model | str | os.PathLike[str], config: Json | None, generation: Json | None
    ) -> Model:
        """A new owner of the model, with these overrides. Opens the drafter too."""
        if isinstance(model, Model):
            refuse_overrides(config, generation)
            model = model._share()
        else:
            model = Model(
                model,
                without_weights=self.struct.random_weights,
                config_overrides=config,
                generation_overrides=generation,
            )
        self.open_draft(self.struct.random_weights)
        return model

    def open_draft(self, without_weights: bool) -> None:
        if isinstance(self._draft, Model):
            self._draft = self._draft._share()
        elif self._draft is not None:
            self._draft = Model(self._draft, without_weights=without_weights)
        self.struct.draft = self._draft and self._draft._handle.pointer
