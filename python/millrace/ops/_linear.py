"""The operators on rows of activations: GEMMs, RMSNorm, GLUs and quantisers."""

from ctypes import c_int32
from typing import Literal, TypeVar

from .. import _abi
from .._library import lib
from .._options import Activations
from ._context import Context
from ._dlpack import Tensor
from ._matrix import Matrix
from ._operator import Dtype, Layout, Norm, Operator, float_layout, norm_field

Gating = Literal["silu", "gelu_tanh"]
Quantizer = Literal["fp8_static", "fp8_token", "fp8_group", "nvfp4"]
Output = TypeVar("Output", bound=Tensor)


def _code_layout(quantizer: str, columns: int) -> Layout:
    if quantizer == "nvfp4":
        return Layout(("U8",), columns // 2)
    return Layout(("F8_E4M3", "U8"), columns)


def _scale_bytes(quantizer: str | None, n_tokens: int, columns: int) -> int:
    count = _abi.convert(c_int32, n_tokens, "the number of tokens")
    return int(lib.mr_quantizer_scale_bytes(_abi.Quantizer.names.index(quantizer), count, columns))


class Linear(Operator):
    """output = W norm(input) + bias, where W is one to three matrices concatenated by rows.

    `gating` makes it a GLU: activation(the first matrix's output) * the second's.
    `accumulate` adds to an f32 output.
    """

    def __init__(
        self,
        *parts: Matrix,
        max_tokens: int = 1,
        dtype: Dtype = "bf16",
        f32_input: bool = False,
        f32_output: bool = False,
        norm: Norm | None = None,
        gating: Gating | None = None,
        accumulate: bool = False,
        activations: Activations = "auto",
        prequantized: bool = False,
    ) -> None:
        if not 1 <= len(parts) <= 3 or any(part.context is not parts[0].context for part in parts):
            raise ValueError("a linear takes one to three matrices of one context")
        first, handles = parts[0], [part._handle for part in parts]
        options = _abi.LinearOptions(
            parts=tuple(handle.pointer for handle in handles),
            max_tokens=max_tokens,
            dtype=dtype,
            f32_input=f32_input,
            f32_output=f32_output,
            norm=norm_field(norm, "norm", first.columns),
            gating=gating,
            accumulate=accumulate,
            activations=activations,
            prequantized=prequantized,
        )
        super().__init__(first.context, lib.mr_linear_prepare, options, needs=handles)

        self._columns = first.columns
        self._quantizer = first.quantizer if prequantized else None
        self._input = float_layout("f32" if f32_input else dtype, first.columns)
        if self._quantizer:
            self._input = _code_layout(self._quantizer, first.columns)
        outputs = first.rows if gating else sum(part.rows for part in parts)
        self._output = float_layout("f32" if f32_output or accumulate else dtype, outputs)

    def __call__(self, input: Tensor, output: Output, *, scales: Tensor | None = None) -> Output:
        """`scales` are those of a prequantized input."""
        rows = self._rows(input, "input", self._input)
        n_tokens = rows.shape[0]
        scale_bytes = _scale_bytes(self._quantizer, n_tokens, self._columns)
        self._run(
            n_tokens=n_tokens,
            input=rows,
            output=self._rows(output, "output", self._output, n_tokens),
            input_scales=self._bytes(scales, "scales", scale_bytes),
        )
        return output


class Rows(Operator):
    """Computes the input itself, its RMSNorm, or activation(input) * up; optionally quantised.

    With a `consumer` it quantises as that matrix's checkpoint says, for a prequantized Linear.
    """

    def __init__(
        self,
        context: Context,
        columns: int,
        *,
        max_tokens: int = 1,
        input_stride: int | None = None,
        dtype: Dtype = "bf16",
        f32_input: bool = False,
        norm: Norm | None = None,
        gating: Gating | None = None,
        quantizer: Quantizer | None = None,
        scale: float | None = None,
        consumer: Matrix | None = None,
    ) -> None:
        options = _abi.RowsOptions(
            columns=columns,
            input_stride=input_stride,
            max_tokens=max_tokens,
            dtype=dtype,
            f32_input=f32_input,
            norm=norm_field(norm, "norm", columns),
            gating=gating,
            quantizer=quantizer,
            scale=scale,
            consumer=consumer._handle.pointer if consumer else None,
        )
        super().__init__(context, lib.mr_rows_prepare, options)

        self._columns, self._gated = columns, bool(gating)
        self._quantizer = consumer.quantizer if consumer else quantizer
        self._input = float_layout("f32" if f32_input else dtype, columns, input_stride)
        self._output = float_layout(dtype, columns)
        if self._quantizer:
            self._output = _code_layout(self._quantizer, columns)

    def scale_bytes(self, n_tokens: int) -> int:
        """The bytes of the scales of that many rows."""
        return _scale_bytes(self._quantizer, n_tokens, self._columns)

    def __call__(
        self,
        input: Tensor,
        output: Output,
        *,
        up: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> Output:
        if self._gated != (up is not None):
            raise ValueError("up is for gated rows, which need it")
        rows = self._rows(input, "input", self._input)
        n_tokens = rows.shape[0]
        self._run(
            n_tokens=n_tokens,
            input=rows,
            output=self._rows(output, "output", self._output, n_tokens),
            up=None if up is None else self._rows(up, "up", self._input, n_tokens),
            output_scales=self._bytes(scales, "scales", self.scale_bytes(n_tokens)),
        )
        return output
