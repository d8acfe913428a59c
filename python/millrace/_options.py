"""The keyword arguments that several functions share. include/millrace.h describes each."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from ._library import path_bytes

if TYPE_CHECKING:
    from ._model import Model

Json = Mapping[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
Quantize = Literal["fp8", "int4", "nvfp4", "nf4"]
Activations = Literal["auto", "16bit", "checkpoint"]
KvDtype = Literal["auto", "fp8"]


class DeviceOptions(TypedDict, total=False):
    device: str
    cache_dir: str | os.PathLike[str]
    threads: int
    cuda_arch: int
    attention: Literal["auto", "direct", "split"]
    attention_partition: int
    attention_threshold: int
    tuning: Literal["startup", "cached", "off", "full"]


class EngineOptions(DeviceOptions, total=False):
    memory: int
    memory_share: float
    context: int
    block_size: int
    prefill_chunk: int
    max_batch: int
    max_queue: int
    kv_dtype: KvDtype
    quantize: Quantize | None
    activations: Activations
    speculate: Literal["auto", "off", "ngram", "mtp"]
    draft: "Model | str | os.PathLike[str] | None"
    draft_tokens: int
    fixed_drafts: bool
    random_weights: bool
    preallocate: bool
    no_prefix_cache: bool
    deterministic: bool
    tensor_parallel_size: int
    pipeline_parallel_size: int
    enable_expert_parallel: bool
    stage_layers: Sequence[int] | None
    one_rank: bool
    nnodes: int
    node_rank: int
    master_addr: str
    master_port: int
    cluster_secret: str
    rank_program: str | os.PathLike[str]


class RequestOptions(TypedDict, total=False):
    max_tokens: int
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    stop: str | Sequence[str]
    stop_tokens: Sequence[int]
    schema: Json
    regex: str
    choice: Sequence[str]
    grammar: str
    thinking_token_budget: int
    ignore_eos: bool
    keep_special: bool
    ids_only: bool
    logprobs: bool | int
    top_logprobs: int
    no_speculation: bool
    cache_salt: str


class ChatOptions(RequestOptions, total=False):
    """Those of a request, and the fields of a Chat."""

    tools: Sequence[Json]
    tool_choice: str | Json
    chat_template_kwargs: Json
    parallel_tool_calls: bool
    enable_thinking: bool
    reasoning_effort: Effort
    verbosity: Verbosity
    continue_final_message: bool


def device_fields(options: DeviceOptions) -> dict[str, Any]:
    return {**options, "cache_dir": path_bytes(options.get("cache_dir"))}
