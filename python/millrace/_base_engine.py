"""What Engine and AsyncEngine have in common."""

from __future__ import annotations

import os
from collections.abc import Iterable
from ctypes import byref
from typing import TYPE_CHECKING, Any

from . import _abi
from ._batch import Batch
from ._handle import Handle, Owner
from ._library import call, lib
from ._model import EngineSettings, Model, Prompt, refuse_overrides
from ._options import EngineOptions, Json, RequestOptions
from ._request import Request, Settings

if TYPE_CHECKING:
    from typing_extensions import Unpack


class BaseEngine(Owner):
    model: Model

    def __init__(
        self,
        model: BaseEngine | Model | str | os.PathLike[str],
        *,
        config_overrides: Json | None = None,
        generation_overrides: Json | None = None,
        **options: Unpack[EngineOptions],
    ) -> None:
        """Loads a path, a hub name or a Model; or shares another engine's weights and batch."""
        settings = EngineSettings(options)
        if isinstance(model, BaseEngine):
            refuse_overrides(config_overrides, generation_overrides)
            if options:
                raise ValueError(f"the engine is loaded already, and cannot take {min(options)}")
            self._owned, self.model = model._handle, model.model._share()
        else:
            self.model = settings.open_model(model, config_overrides, generation_overrides)
            source, struct = self.model._handle, byref(settings.struct)
            create, free = lib.mr_engine_create, lib.mr_engine_free
            self._owned = Handle(create, free, source, struct, needs=(source, settings))
        self._context: int = self.stats()["context"]

    def close(self) -> None:
        super().close()
        self.model.close()

    def stats(self) -> dict[str, Any]:
        """The fields of mr_engine_stats, such as "device", "running" and "cache_use"."""
        engine, stats = self._handle, _abi.EngineStats()
        call(lib.mr_engine_read_stats, byref(stats), engine)
        fields = {field[0]: getattr(stats, field[0]) for field in stats._fields_[1:]}
        return {
            name: value.decode() if isinstance(value, bytes) else value
            for name, value in fields.items()
        }

    def _request(self, prompt: Prompt, options: RequestOptions) -> Request:
        return Request(Settings(self.model, options, self._context), prompt)

    def _batch(self, prompts: Iterable[Prompt], n: int | None, options: RequestOptions) -> Batch:
        return Batch(Settings(self.model, options, self._context), prompts, n, self.stats())
