"""A machine other than the first, which only runs ranks."""

from __future__ import annotations

import os
from ctypes import byref
from typing import TYPE_CHECKING

from ._library import call, lib
from ._model import EngineSettings, Model
from ._options import EngineOptions, Json
from ._waiting import in_background

if TYPE_CHECKING:
    from typing_extensions import Unpack


def run_node(
    model: Model | str | os.PathLike[str],
    *,
    config_overrides: Json | None = None,
    generation_overrides: Json | None = None,
    **options: Unpack[EngineOptions],
) -> None:
    """Runs this machine's ranks until the engine of machine 0 is closed. It takes that engine's
    arguments, with a `node_rank` above 0. After Ctrl-C the ranks run on until the process ends."""
    settings = EngineSettings(options)
    handle = settings.open_model(model, config_overrides, generation_overrides)._handle
    in_background(lambda: call(lib.mr_node_run, handle, byref(settings.struct)))
