"""Turns the keyword arguments for several GPUs into fields of mr_engine_options."""

import os
from ctypes import c_int32
from typing import Any

from . import _abi
from ._library import array, check_list, find_program, path_bytes

FIELDS = {"enable_expert_parallel": "expert_parallel", "nnodes": "n_nodes"}  # by vLLM's names


def _size(options: dict[str, Any], name: str) -> int:
    return 1 if options.get(name) is None else int(_abi.convert(c_int32, options[name], name)) or 1


def parallel_fields(options: dict[str, Any]) -> dict[str, Any]:
    fields = {FIELDS.get(name, name): value for name, value in options.items()}
    for keyword, field in FIELDS.items():
        if field in options:
            raise TypeError(f"there is no option {field!r}; it is {keyword!r}")
    n_stages = _size(options, "pipeline_parallel_size")
    if (layers := options.get("stage_layers")) is not None:
        check_list(layers, "stage_layers")
        fields["stage_layers"] = layers = array(c_int32, layers, "a stage's number of layers")
        if len(layers) != n_stages:
            raise ValueError(
                f"stage_layers has length {len(layers)}, but pipeline_parallel_size is {n_stages}"
            )
    if _size(options, "nnodes") > 1 and options.get("cluster_secret") is None:
        fields["cluster_secret"] = os.environb.get(b"MILLRACE_CLUSTER_SECRET")
    program = options.get("rank_program")
    if program is None and _size(options, "tensor_parallel_size") * n_stages > 1:
        program = find_program()
    return fields | {"rank_program": path_bytes(program)}
