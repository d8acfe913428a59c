"""Paged attention, KV cache writes, and the plan: the ragged batch that they run on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from ctypes import byref, c_int32
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, TypeVar

from .. import _abi
from .._library import array, call, lib
from .._options import KvDtype
from ._context import Context
from ._dlpack import Tensor
from ._operator import Dtype, Norm, Operator, float_layout, floats, norm_field

if TYPE_CHECKING:
    from typing_extensions import Unpack

Output = TypeVar("Output", bound=Tensor)


class PlanSequence(NamedTuple):
    """One sequence of a batch. Position p is in page pages[p // block_size]."""

    start: int
    n_tokens: int
    pages: Sequence[int]


class Plan:
    """The sequences of a step, for every layer whose cache has `n_pages` pages."""

    def __init__(self, context: Context, n_pages: int, block_size: int = 16) -> None:
        self._context = context
        self.n_pages = _abi.convert(c_int32, n_pages, "n_pages")
        self.n_tokens = 0
        sizes = self.n_pages, _abi.convert(c_int32, block_size, "block_size")
        self._handle = context._make(lib.mr_plan_create, lib.mr_plan_free, *sizes)

    def set(self, sequences: Iterable[tuple[int, int, Sequence[int]]]) -> None:
        """Sets the batch, whose tokens are consecutive rows. A refused one changes nothing."""
        step = [
            _abi.PlanSequence(
                start=start, n_tokens=n, pages=array(c_int32, pages, "a page"), n_pages=len(pages)
            )
            for start, n, pages in sequences
        ]
        with self._context._on_callers_stream():
            call(lib.mr_plan_set, self._handle, array(_abi.PlanSequence, step), len(step))
            self.n_tokens = sum(sequence.n_tokens for sequence in step)


class LayerOptions(TypedDict, total=False):
    """As in mr_attention_options. Scales and frequencies are tensors or lists."""

    block_size: int
    max_tokens: int
    max_sequences: int
    max_context: int
    input_stride: int
    dtype: Dtype
    kv_dtype: KvDtype
    key_scales: Any
    value_scales: Any
    scale: float
    window: int
    query_norm: Norm
    key_norm: Norm
    rope_frequencies: Any
    rope_gain: float


class _Layer(Operator):
    page_bytes: int
    """The size of a page, which holds [keys, values][n_kv_heads][block_size][head_size]."""

    def __init__(
        self, context: Context, prepare: Any, width: int, options: LayerOptions, **shape: int
    ) -> None:
        fields: dict[str, Any] = {**options, **shape}
        for name in "key_scales", "value_scales":
            fields[name] = floats(fields.get(name), name, shape["n_kv_heads"])
        for name in "query_norm", "key_norm":
            fields[name] = norm_field(fields.get(name), name, shape["head_size"])
        frequencies = floats(fields.get("rope_frequencies"), "rope_frequencies")
        fields |= {"rope_frequencies": frequencies, "rope_width": 2 * len(frequencies or ())}
        settings = _abi.AttentionOptions(**fields)
        super().__init__(context, prepare, settings)
        self.page_bytes = lib.mr_cache_page_bytes(byref(settings))
        self._dtype = settings.dtype.name
        self._input = float_layout(self._dtype, width, settings.input_stride)

    def _run_step(self, plan: Plan, cache: Tensor, **rows: Any) -> None:
        """`rows` holds a tensor and its layout for each argument."""
        with self._context._lock:  # so that the plan keeps the size that we check against
            if not plan.n_tokens:
                raise ValueError("the plan has no step set")
            self._run(
                plan=plan._handle.pointer,
                cache=self._bytes(cache, "cache", plan.n_pages * self.page_bytes),
                **{
                    name: self._rows(tensor, name, layout, plan.n_tokens)
                    for name, (tensor, layout) in rows.items()
                },
            )


class CacheWrite(_Layer):
    """Writes each token's keys, after RMSNorm and RoPE, and its values to the KV cache."""

    def __init__(
        self, context: Context, n_kv_heads: int, head_size: int, **options: Unpack[LayerOptions]
    ) -> None:
        prepare, width = lib.mr_cache_write_prepare, n_kv_heads * head_size
        super().__init__(
            context, prepare, width, options, n_kv_heads=n_kv_heads, head_size=head_size
        )

    def __call__(self, plan: Plan, cache: Tensor, keys: Tensor, values: Tensor) -> None:
        self._run_step(plan, cache, keys=(keys, self._input), values=(values, self._input))


class Attention(_Layer):
    """Causal attention from each token's queries over the KV cache, which includes that token.

    If `fused`, an input row is [queries, keys, values], and the cache is written first.
    """

    def __init__(
        self,
        context: Context,
        n_heads: int,
        n_kv_heads: int,
        head_size: int,
        *,
        fused: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        width = (n_heads + 2 * n_kv_heads if fused else n_heads) * head_size
        shape = {"n_heads": n_heads, "n_kv_heads": n_kv_heads, "head_size": head_size}
        super().__init__(context, lib.mr_attention_prepare, width, options, fused=fused, **shape)
        self._output = float_layout(self._dtype, n_heads * head_size)

    def __call__(self, plan: Plan, cache: Tensor, input: Tensor, output: Output) -> Output:
        self._run_step(plan, cache, input=(input, self._input), output=(output, self._output))
        return output
