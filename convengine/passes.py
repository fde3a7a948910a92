"""The signatures of the six passes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from convengine.errors import ArgumentTypeError
from convengine.ir.arguments import DimensionNumbers, Options, Padding, PerAxis
from convengine.ir.problem import Kind
from convengine.ir.quantization import Quantization

# Looking a member up in its enum would cost each call as much as a dictionary lookup does.
_CONV, _CONV_DATA, _CONV_FILTER, _DECONV, _DECONV_DATA, _DECONV_FILTER = Kind


class Passes(ABC):
    """The six passes as methods, which Engine inherits.

    Each only puts its arguments in order for `_call`: five arrays, and the leading fields of Options.
    """

    @abstractmethod
    def _call(self, kind: Kind, arrays: Sequence[Any], stream: Any, options: tuple[Any, ...]) -> Any: ...

    def conv(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        side_input: Any = None,
        conv_scale: float = 1.0,
        side_input_scale: float = 1.0,
        activation: str | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        quantization: Quantization | None = None,
        dimension_numbers: DimensionNumbers = None,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """Convolves `x` with `w`, as a cross-correlation, and applies the fused epilogue.

        The result is `activation(conv_scale * conv(x, w) + side_input_scale * side_input + bias)`.

        `x` is [N, C, *spatial] with 1 to 3 spatial axes, `w` is [K, C/groups, *filter] and `bias` is [K]. All
        have one device and one of the four float types, but `bias` may be float32. The result is of `x`'s
        library, and channels-last if `x` is. Bad arguments raise ArgumentError or ArgumentTypeError.
        docs/operations.md describes each argument. With `quantization`, `x` and `w` hold 8-bit integers.
        """
        options = stride, padding, 0, dilation, groups, dimension_numbers, None
        scalars = conv_scale, side_input_scale, activation, alpha, beta
        rest = scalars if quantization is None else (*scalars, None, quantization)
        return self._call(_CONV, (x, w, bias, side_input, out), stream, options + rest)

    def deconv(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        side_input: Any = None,
        conv_scale: float = 1.0,
        side_input_scale: float = 1.0,
        activation: str | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        quantization: Quantization | None = None,
        dimension_numbers: DimensionNumbers = None,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """The transpose of `conv`, with the same epilogue. `w` is [C, K/groups, *filter]."""
        options = stride, padding, output_padding, dilation, groups, dimension_numbers, None
        scalars = conv_scale, side_input_scale, activation, alpha, beta
        rest = scalars if quantization is None else (*scalars, None, quantization)
        return self._call(_DECONV, (x, w, bias, side_input, out), stream, options + rest)

    def conv_backward_data(
        self,
        dy: Any,
        w: Any,
        *,
        x_shape: Sequence[int],
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        dimension_numbers: DimensionNumbers = None,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """The gradient of `conv` for its `x`, given the gradient `dy` of its result."""
        options = stride, padding, 0, dilation, groups, dimension_numbers, _plain(x_shape)
        return self._call(_CONV_DATA, (dy, w, None, None, out), stream, options)

    def conv_backward_filter(
        self,
        x: Any,
        dy: Any,
        *,
        w_shape: Sequence[int],
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        dimension_numbers: DimensionNumbers = None,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """The gradient of `conv` for its `w`, given the gradient `dy` of its result."""
        options = stride, padding, 0, dilation, groups, dimension_numbers, _plain(w_shape)
        return self._call(_CONV_FILTER, (x, dy, None, None, out), stream, options)

    def deconv_backward_data(
        self,
        dy: Any,
        w: Any,
        *,
        x_shape: Sequence[int],
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        dimension_numbers: DimensionNumbers = None,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """The gradient of `deconv` for its `x`, given the gradient `dy` of its result."""
        options = stride, padding, output_padding, dilation, groups, dimension_numbers, _plain(x_shape)
        return self._call(_DECONV_DATA, (dy, w, None, None, out), stream, options)

    def deconv_backward_filter(
        self,
        x: Any,
        dy: Any,
        *,
        w_shape: Sequence[int],
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        dimension_numbers: DimensionNumbers = None,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """The gradient of `deconv` for its `w`, given the gradient `dy` of its result."""
        options = stride, padding, output_padding, dilation, groups, dimension_numbers, _plain(w_shape)
        return self._call(_DECONV_FILTER, (x, dy, None, None, out), stream, options)


def _plain(shape: object) -> object:
    """A torch.Size as a plain tuple, which is far quicker to make a key of."""
    return tuple(shape) if isinstance(shape, tuple) else shape


class _Recorder(Passes):
    """Passes that return their ordered arguments instead of running, for `plan_arguments`."""

    def _call(self, kind: Kind, arrays: Sequence[Any], stream: Any, options: tuple[Any, ...]) -> Any:
        return arrays, stream, Options(*options)


def plan_arguments(
    kind: Kind, operands: Sequence[Any], arguments: Mapping[str, Any]
) -> tuple[Sequence[Any], Any, Options]:
    """The arrays, stream and options of a call, had it been made."""
    try:
        arrays, stream, options = getattr(_Recorder(), kind)(*operands, **arguments)
    except TypeError as error:
        raise ArgumentTypeError(str(error).removeprefix("Passes.")) from error
    return arrays, stream, options
