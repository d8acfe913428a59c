"""The parts of millrace.h and millrace_ops.h that we use, as ctypes sees them."""

import ctypes
import math
from ctypes import (
    POINTER,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)
from typing import Any, ClassVar


class Enum(c_int):
    """A C enumeration, which Python spells with `names`."""

    names: ClassVar[tuple[str | None, ...]]

    @property
    def name(self) -> Any:
        return self.names[self.value]


def enum(c_name: str, *names: str | None) -> type[Enum]:
    return type(c_name, (Enum,), {"names": names})


def convert(kind: Any, value: Any, name: str) -> Any:
    """`value` for a field of this kind. ctypes alone would wrap an integer, cut a string at a null
    character, and take anything for a flag."""
    if issubclass(kind, Enum):
        if value not in kind.names:
            choices = ", ".join(repr(choice) for choice in kind.names if choice)
            raise ValueError(f"{name} must be one of {choices}, not {value!r}")
        return kind.names.index(value)
    if kind is c_char_p:
        value = value if isinstance(value, bytes) else utf8(value, name)
        if b"\0" in value:
            raise ValueError(f"{name} cannot hold a null character")
    elif kind is c_bool:
        if not is_flag(value) and not (isinstance(value, int) and value in (0, 1)):
            raise TypeError(f"{name} must be True or False, not {value!r}")
        return bool(value)
    elif kind is c_float:
        if is_flag(value) or not hasattr(type(value), "__float__"):
            raise TypeError(f"{name} must be a number, not {type(value).__name__}")
        if math.isinf(kind(value).value) and not math.isinf(value):
            raise ValueError(f"{name} cannot be {value}")
    elif kind in (c_int32, c_uint64, c_size_t):
        if is_flag(value) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
        value = value.__index__()
        if kind(value).value != value:
            raise ValueError(f"{name} cannot be {value}")
    return value


def is_flag(value: object) -> bool:
    return type(value).__name__ in ("bool", "bool_")  # NumPy's too, without importing it


def utf8(text: object, name: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {type(text).__name__}")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} holds half of a surrogate pair, at {error.start}") from None


class Struct(ctypes.Structure):
    """Sets its own `size`, checks the fields that it is given, and leaves None as the default."""

    def __init__(self, **fields: Any) -> None:
        kinds = {field[0]: field[1] for field in self._fields_}
        if kinds.pop("size", None):
            self.size = ctypes.sizeof(self)
        for name, value in fields.items():
            if name not in kinds:
                raise TypeError(f"there is no option {name!r}")
            if value is not None:
                setattr(self, name, convert(kinds[name], value, name))


def struct(c_name: str, **fields: Any) -> type[Struct]:
    return type(c_name, (Struct,), {"_fields_": list(fields.items())})


# ---- millrace.h ----------------------------------------------------------------------------------

Status = enum(
    "mr_status",
    *(None, "argument", "io", "format", "unsupported", "memory", "device", "too_long", "busy"),
    "numeric",
)
AttentionForm = enum("mr_attention_form", "auto", "direct", "split")
KvDtype = enum("mr_kv_dtype", "auto", "fp8")
Quantize = enum("mr_quantize", None, "fp8", "int4", "nvfp4", "nf4")
Activations = enum("mr_activations", "auto", "16bit", "checkpoint")
Tuning = enum("mr_tuning", "startup", "cached", "off", "full")
Speculate = enum("mr_speculate", "off", "ngram", "auto", "mtp")
EventKind = enum("mr_event_kind", None, "prompt", "token", "end")
Finish = enum("mr_finish", None, "stop", "length", "cancelled")
PartKind = enum("mr_part_kind", None, "content", "reasoning", "call", "arguments", "stop")

OnProgress = ctypes.CFUNCTYPE(None, c_void_p, c_char_p, c_uint64, c_uint64)

Error = struct("mr_error", status=Status, message=c_char * 1020)
ModelOptions = struct(
    "mr_model_options",
    size=c_size_t,
    without_weights=c_bool,
    chat_template=c_char_p,
    on_progress=OnProgress,
    user=c_void_p,
    config_overrides=c_char_p,
    generation_overrides=c_char_p,
)
EngineOptions = struct(
    "mr_engine_options",
    size=c_size_t,
    device=c_char_p,
    memory=c_uint64,
    memory_share=c_float,
    context=c_int32,
    block_size=c_int32,
    prefill_chunk=c_int32,
    max_batch=c_int32,
    max_queue=c_int32,
    threads=c_int32,
    cuda_arch=c_int32,
    attention=AttentionForm,
    attention_partition=c_int32,
    attention_threshold=c_int32,
    kv_dtype=KvDtype,
    quantize=Quantize,
    activations=Activations,
    tuning=Tuning,
    speculate=Speculate,
    random_weights=c_bool,
    preallocate=c_bool,
    no_prefix_cache=c_bool,
    deterministic=c_bool,
    cache_dir=c_char_p,
    draft_tokens=c_int32,
    fixed_drafts=c_bool,
    draft=c_void_p,
    tensor_parallel_size=c_int32,
    pipeline_parallel_size=c_int32,
    expert_parallel=c_bool,
    one_rank=c_bool,
    n_nodes=c_int32,
    node_rank=c_int32,
    master_port=c_int32,
    master_addr=c_char_p,
    cluster_secret=c_char_p,
    stage_layers=POINTER(c_int32),
    rank_program=c_char_p,
)
EngineStats = struct(
    "mr_engine_stats",
    size=c_size_t,
    device=c_char_p,
    vocabulary=c_int32,
    context=c_int32,
    max_batch=c_int32,
    prefill_chunk=c_int32,
    longest_sequence=c_int32,
    weight_bytes=c_uint64,
    cache_bytes=c_uint64,
    running=c_int32,
    waiting=c_int32,
    cache_use=c_double,
    steps=c_uint64,
    prompt_tokens=c_uint64,
    cached_tokens=c_uint64,
    generated_tokens=c_uint64,
    preemptions=c_uint64,
    drafts=c_uint64,
    drafted_tokens=c_uint64,
    accepted_tokens=c_uint64,
    cpu_reason=c_char_p,
    max_requests=c_uint64,
    kernel_fallback=c_char_p,
    drafter=c_char_p,
    drafter_reason=c_char_p,
    draft_tokens=c_int64,
)
TokenValue = struct("mr_token_value", token=c_int32, value=c_float)
RequestOptions = struct(
    "mr_request_options",
    size=c_size_t,
    max_tokens=c_int32,
    min_tokens=c_int32,
    temperature=c_float,
    top_k=c_int32,
    top_p=c_float,
    min_p=c_float,
    seed=c_uint64,
    repetition_penalty=c_float,
    presence_penalty=c_float,
    frequency_penalty=c_float,
    logit_bias=POINTER(TokenValue),
    n_logit_bias=c_size_t,
    stop=POINTER(c_char_p),
    n_stop=c_size_t,
    constraint=c_void_p,
    ignore_eos=c_bool,
    keep_special=c_bool,
    ids_only=c_bool,
    logprobs=c_bool,
    score_prompt=c_bool,
    prompt_only=c_bool,
    no_speculation=c_bool,
    top_logprobs=c_int32,
    random_drafts=c_int32,
    on_ready=c_void_p,
    user=c_void_p,
    keep_end_tokens=c_bool,
    reserved=c_bool * 7,
    cache_salt=c_char_p,
    group=c_uint64,
    stop_tokens=POINTER(c_int32),
    n_stop_tokens=c_size_t,
)
Event = struct(
    "mr_event",
    size=c_size_t,
    kind=EventKind,
    token=c_int32,
    text=c_void_p,
    length=c_size_t,
    logprob=c_float,
    top=POINTER(TokenValue),
    n_top=c_int32,
    finish=Finish,
    cached_tokens=c_int32,
    queue_seconds=c_double,
    seconds=c_double,
    rank=c_int64,
)

# ---- millrace_ops.h ------------------------------------------------------------------------------

Dtype = enum("mr_dtype", "bf16", "f16", "f32", "e4m3")
Quantizer = enum("mr_quantizer", None, "fp8_static", "fp8_token", "fp8_group", "nvfp4")
Gating = enum("mr_gating", None, "silu", "gelu_tanh")

ContextOptions = struct(
    "mr_context_options",
    size=c_size_t,
    device=c_char_p,
    cache_dir=c_char_p,
    threads=c_int32,
    cuda_arch=c_int32,
    attention=AttentionForm,
    attention_partition=c_int32,
    attention_threshold=c_int32,
    tuning=Tuning,
)
RawTensor = struct(
    "mr_raw_tensor",
    name=c_char_p,
    dtype=c_char_p,
    rank=c_int32,
    shape=c_int64 * 4,
    length=c_uint64,
    data=c_void_p,
    path=c_char_p,
    offset=c_uint64,
)
MatrixOptions = struct(
    "mr_matrix_options",
    size=c_size_t,
    module=c_char_p,
    rows=c_int32,
    columns=c_int32,
    quantization_config=c_char_p,
    tensors=POINTER(RawTensor),
    n_tensors=c_size_t,
    random=c_bool,
    quantize=Quantize,
)
MatrixInfo = struct(
    "mr_matrix_info", size=c_size_t, format=c_char_p, quantizer=Quantizer, bytes=c_uint64
)
PlanSequence = struct(
    "mr_plan_sequence", start=c_int32, n_tokens=c_int32, pages=POINTER(c_int32), n_pages=c_int32
)
RmsNorm = struct("mr_rms_norm", weight=POINTER(c_float), epsilon=c_float)
LinearOptions = struct(
    "mr_linear_options",
    size=c_size_t,
    parts=c_void_p * 3,
    max_tokens=c_int32,
    dtype=Dtype,
    f32_input=c_bool,
    f32_output=c_bool,
    gating=Gating,
    accumulate=c_bool,
    prequantized=c_bool,
    activations=Activations,
    norm=RmsNorm,
)
RowsOptions = struct(
    "mr_rows_options",
    size=c_size_t,
    columns=c_int32,
    input_stride=c_int32,
    max_tokens=c_int32,
    dtype=Dtype,
    f32_input=c_bool,
    norm=RmsNorm,
    gating=Gating,
    quantizer=Quantizer,
    scale=c_float,
    consumer=c_void_p,
)
AttentionOptions = struct(
    "mr_attention_options",
    size=c_size_t,
    n_heads=c_int32,
    n_kv_heads=c_int32,
    head_size=c_int32,
    block_size=c_int32,
    max_tokens=c_int32,
    max_sequences=c_int32,
    max_context=c_int32,
    input_stride=c_int32,
    dtype=Dtype,
    kv_dtype=KvDtype,
    fused=c_bool,
    key_scales=POINTER(c_float),
    value_scales=POINTER(c_float),
    scale=c_float,
    window=c_int32,
    query_norm=RmsNorm,
    key_norm=RmsNorm,
    rope_width=c_int32,
    rope_gain=c_float,
    rope_frequencies=POINTER(c_float),
)
OperatorArguments = struct(
    "mr_operator_arguments",
    size=c_size_t,
    n_tokens=c_int32,
    plan=c_void_p,
    input=c_void_p,
    output=c_void_p,
    input_scales=c_void_p,
    output_scales=c_void_p,
    up=c_void_p,
    keys=c_void_p,
    values=c_void_p,
    cache=c_void_p,
)

# ---- Functions: the result, and then the parameters ----------------------------------------------

P = c_void_p  # any pointer

FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "mr_version": (c_char_p,),
    "mr_free": (None, P),
    "mr_model_open": (Status, P, P, P, P),
    "mr_model_free": (None, P),
    "mr_model_encode_within": (Status, P, P, P, P, c_size_t, c_bool, c_size_t, P),
    "mr_model_decode": (Status, P, P, P, P, c_size_t, c_bool, P),
    "mr_model_describe": (Status, P, P, P, P),
    "mr_model_default_sampling": (None, P, P),
    "mr_chat_create": (Status, P, P, P, P),
    "mr_chat_free": (None, P),
    "mr_chat_prompt": (P, P, P),
    "mr_chat_encode": (Status, P, P, P, c_bool, c_size_t, P),
    "mr_chat_create_parser": (Status, P, P, P),
    "mr_chat_create_constraint": (Status, P, P, P),
    "mr_system_describe": (Status, P, P, P),
    "mr_engine_create": (Status, P, P, P, P),
    "mr_engine_free": (None, P),
    "mr_node_run": (Status, P, P, P),
    "mr_engine_read_stats": (Status, P, P, P),
    "mr_engine_submit": (Status, P, P, P, c_size_t, P, P),
    "mr_request_next": (Status, P, P, c_bool, P),
    "mr_request_cancel": (None, P),
    "mr_request_free": (None, P),
    "mr_session_create": (Status, P, P, P),
    "mr_session_free": (None, P),
    "mr_session_append": (Status, P, c_size_t, P, P, c_size_t, P),
    "mr_session_rewind": (Status, P, c_size_t, P),
    "mr_session_length": (c_size_t, P),
    "mr_reply_parser_free": (None, P),
    "mr_reply_parser_set_stops": (Status, P, P, c_size_t, P),
    "mr_reply_parser_set_finish": (None, P, Finish),
    "mr_reply_parser_feed": (Status, P, P, c_size_t, c_bool, P),
    "mr_reply_parser_next": (PartKind, P, P, P),
    "mr_constraint_from_chat": (Status, P, P, P, P),
    "mr_constraint_free": (None, P),
    "mr_context_create": (Status, P, P, P),
    "mr_context_free": (None, P),
    "mr_context_device": (c_char_p, P),
    "mr_context_is_gpu": (c_bool, P),
    "mr_context_use_stream": (Status, P, P, P),
    "mr_context_wait": (Status, P, P),
    "mr_matrix_create": (Status, P, P, P, P),
    "mr_matrix_free": (None, P),
    "mr_matrix_read_info": (Status, P, P, P),
    "mr_plan_create": (Status, P, P, c_int32, c_int32, P),
    "mr_plan_free": (None, P),
    "mr_plan_set": (Status, P, P, c_int32, P),
    "mr_linear_prepare": (Status, P, P, P, P),
    "mr_rows_prepare": (Status, P, P, P, P),
    "mr_cache_write_prepare": (Status, P, P, P, P),
    "mr_attention_prepare": (Status, P, P, P, P),
    "mr_quantizer_scale_bytes": (c_size_t, Quantizer, c_int32, c_int32),
    "mr_cache_page_bytes": (c_size_t, P),
    "mr_operator_run": (Status, P, P, P),
    "mr_operator_free": (None, P),
}
