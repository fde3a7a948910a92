"""Checks a call's arguments and turns them into a Problem."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from convengine._support.limits import MAX_STEP, MAX_TENSOR_BYTES
from convengine.errors import ArgumentError, ArgumentTypeError, brief, nearest_known
from convengine.ir.encoding import MAX_TERMS
from convengine.ir.epilogue import DEFAULT_ALPHAS, DEFAULT_BETAS, Activation, Epilogue
from convengine.ir.problem import Kind, Problem
from convengine.ir.quantization import Quantization
from convengine.ir.tensor import DType, Ints, Layout, TensorSpec

T = TypeVar("T")
PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]
DimensionNumbers: TypeAlias = Sequence[str] | None

_MAX_SCALAR = float(np.finfo(np.float32).max)


class Options(NamedTuple):
    """A call's arguments that are not arrays, as the caller gave them."""

    stride: Any = 1
    padding: Any = 0
    output_padding: Any = 0
    dilation: Any = 1
    groups: Any = 1
    dimension_numbers: Any = None
    result_shape: Any = None
    conv_scale: Any = 1.0
    side_input_scale: Any = 1.0
    activation: Any = None
    alpha: Any = None
    beta: Any = None
    layout: str | None = None  # The result's, for frameworks that have a rule of their own.
    quantization: Any = None


@functools.cache
def argument_names(kind: Kind) -> tuple[str, ...]:
    """What the public function calls each of its arrays, in the order of `roles.POSITIONS`."""
    return *("dy" if role == "y" else role for role in kind.call_roles[:-1]), "out"


def describe(
    kind: Kind,
    specs: Mapping[str, TensorSpec | None],
    options: Options,
    prepacked: bool = False,
    w_bits: int = 8,
) -> tuple[Problem, TensorSpec]:
    """The problem that a call poses, and its result in the caller's order of axes.

    `specs` go by role. Only the pass's two inputs must be there.
    """
    names = argument_names(kind)
    by_name = {name: specs.get(role) for name, role in zip(names, kind.call_roles, strict=True)}
    first, second, bias, side_input, out = map(by_name.get, (*names[:2], "bias", "side_input", "out"))
    if first is None or second is None:
        raise ArgumentTypeError(f"{names[first is not None]} is None; expected an array")
    quantization = options.quantization
    _check_types(kind, first, by_name, quantization)

    shapes = dict(zip(kind.inputs, (first.shape, second.shape), strict=True))
    labels = _Labels(shapes, dict(zip(kind.inputs, names, strict=False)))
    if kind.result != "y":
        shapes[kind.result] = _shape(f"{kind.result}_shape", options.result_shape)
    rank = len(first.shape)
    _check_ranks(rank, shapes, labels)
    for name, spec in by_name.items():
        if spec and _is_too_large(spec):
            raise ArgumentError(
                f"{name} has shape {spec.shape} and strides {spec.strides}, which no memory holds"
            )
    orders = axis_orders(kind, options.dimension_numbers, rank)

    x_shape, w_shape = (tuple(shapes[role][axis] for axis in orders[role]) for role in "xw")
    geometry = _Geometry(kind, x_shape, w_shape, options, labels)
    y_shape = tuple(geometry.y_shape[orders["y"].index(axis)] for axis in range(rank))
    if shapes.setdefault("y", y_shape) != y_shape:
        raise ArgumentError(
            f"dy has shape {shapes['y']}; expected {y_shape}, which is what the forward pass gives "
            f"for {labels.of('x')} and {labels.of('w')} with this stride, padding and dilation"
        )

    layout = options.layout or (
        first.likely_layout if options.dimension_numbers is None else Layout.ROW_MAJOR
    )
    encodings = quantization and quantization._encodings(first, side_input, geometry.y_shape[1], w_bits)
    dtype = first.dtype if not encodings else encodings.y.dtype if encodings.y else DType.FLOAT32
    if out and out.dtype is not dtype:
        raise ArgumentTypeError(f"out has dtype {out.dtype}; expected {dtype}, as quantization says")
    result = first.dense(Layout(layout), shape=shapes[kind.result], dtype=dtype)
    if _is_too_large(result):
        raise ArgumentError(f"the result would have shape {result.shape}, which no memory holds")
    for name, spec in (("side_input", side_input), ("out", out)):
        if spec and spec.shape != result.shape:
            raise ArgumentError(f"{name} has shape {spec.shape}; expected the result's, {result.shape}")
    if bias and bias.shape != (geometry.y_shape[1],):
        raise ArgumentError(
            f"bias has shape {bias.shape}; expected ({geometry.y_shape[1]},), one value an output channel"
        )
    result = out or result

    given = dict(zip((*kind.inputs, kind.result), (first, second, result), strict=True))
    x, w, y = (given[role].permuted(orders[role]).canonical() for role in "xwy")
    epilogue = _epilogue(
        options, bias and bias.canonical(), side_input and side_input.permuted(orders["y"]).canonical()
    )
    steps = geometry.stride, geometry.padding, geometry.dilation
    problem = Problem(
        kind, x, _shared(w), y, *steps, geometry.groups, epilogue, prepacked, encodings=encodings
    )
    if encodings and problem.terms > MAX_TERMS:
        raise ArgumentError(
            f"{labels.of('w')} gives sums of {problem.terms:,} products, which could overflow int32; "
            f"expected at most {MAX_TERMS:,}"
        )
    return problem, result


@functools.lru_cache(1024)
def _shared(value: T) -> T:
    """One object for all equal values, so that a layer's many sizes keep one copy of what they share."""
    return value


class _Labels(NamedTuple):
    """What an error's message calls each tensor. Most calls have no error, so it is worded on demand."""

    shapes: dict[str, Ints]
    names: dict[str, str]  # Of the inputs.

    def of(self, role: str) -> str:
        """The tensor's argument, with its shape."""
        name, shape = self.names.get(role), self.shapes[role]
        return f"{name} of shape {shape}" if name else f"{role}_shape={shape}"


def _is_too_large(spec: TensorSpec) -> bool:
    """Whether a tensor's span, or its size if it were dense, is beyond MAX_TENSOR_BYTES.

    An empty or broadcast array takes little room, but kernels must still be able to count its extents.
    """
    dense_bytes = (spec.size or math.prod(filter(None, spec.shape))) * spec.dtype.itemsize
    return max(dense_bytes, spec.span_bytes) > MAX_TENSOR_BYTES


# Those that a quantized call's arrays may have.
_QUANTIZED_TYPES = {
    "x": (DType.INT8, DType.UINT8),
    "w": (DType.INT8,),
    "bias": (DType.FLOAT32,),
    **dict.fromkeys(("side_input", "out"), (DType.INT8, DType.UINT8, DType.FLOAT32)),
}


def _check_types(
    kind: Kind, first: TensorSpec, by_name: Mapping[str, TensorSpec | None], quantization: object
) -> None:
    names = argument_names(kind)
    if not isinstance(quantization, Quantization | None):
        raise ArgumentTypeError(f"quantization is {brief(quantization)}; expected a Quantization, or None")
    if first.dtype.is_integer and not quantization:
        other = ", or a Quantization as convengine.conv and convengine.deconv take it" * (kind.result == "y")
        raise ArgumentTypeError(f"{names[0]} has dtype {first.dtype}; expected a floating-point type{other}")
    for name, spec in by_name.items():
        if spec is None:
            continue
        if spec.device != first.device:
            raise ArgumentError(f"{name} is on {spec.device}; expected {first.device}, where {names[0]} is")
        if quantization:
            if spec.dtype not in _QUANTIZED_TYPES[name]:
                expected = " or ".join(_QUANTIZED_TYPES[name])
                raise ArgumentTypeError(
                    f"{name} has dtype {spec.dtype}; expected {expected} in a quantized call"
                )
        elif spec.dtype != first.dtype and not (name == "bias" and spec.dtype is DType.FLOAT32):
            alternative = ", or float32" if name == "bias" and first.dtype is not DType.FLOAT32 else ""
            raise ArgumentTypeError(
                f"{name} has dtype {spec.dtype}; expected {first.dtype}, as {names[0]} has{alternative}"
            )


def _check_ranks(rank: int, shapes: dict[str, Ints], labels: _Labels) -> None:
    first = next(iter(shapes))
    if not 3 <= rank <= 5:
        raise ArgumentError(
            f"{labels.of(first)} has {rank} axes; expected 3 to 5: batch, channels and 1 to 3 spatial"
        )
    for role, shape in shapes.items():
        if len(shape) != rank:
            raise ArgumentError(
                f"{labels.of(role)} has {len(shape)} axes; expected {rank}, like {labels.of(first)}"
            )


def axis_orders(kind: Kind, names: object, rank: int) -> dict[str, list[int]]:
    """For each of x, w and y, the caller's axis that holds each axis of PyTorch's order."""
    if names is None:
        return {role: list(range(rank)) for role in "xwy"}
    example = "three strings such as ('NHWC', 'HWIO', 'NHWC')"
    if not (isinstance(names, tuple | list) and len(names) == 3 and all(isinstance(n, str) for n in names)):
        raise ArgumentTypeError(f"dimension_numbers is {names!r}; expected {example}")
    spatial = "".join(letter for letter in names[1] if letter not in "IO")
    ours = "NC" + spatial, ("IO" if kind.is_deconv else "OI") + spatial, "NC" + spatial
    for theirs, letters in zip(names, ours, strict=True):
        if sorted(theirs) != sorted(letters) or not len(set(theirs)) == len(theirs) == rank:
            raise ArgumentError(
                f"dimension_numbers is {tuple(names)!r}, where {theirs!r} does not fit; expected {example}, "
                f"each of {rank} different letters: N and C (I and O for w), and the same spatial ones"
            )
    return {
        role: [theirs.index(letter) for letter in letters]
        for role, theirs, letters in zip("xwy", names, ours, strict=True)
    }


class _Geometry:
    """The checked stride, padding, dilation and groups of a forward pass, and the shape it gives."""

    def __init__(self, kind: Kind, x: Ints, w: Ints, options: Options, labels: _Labels) -> None:
        self._labels = labels
        self._deconv = kind.is_deconv
        for role, shape in (("x", x), ("w", w)):
            if 0 in shape[2:]:
                raise ArgumentError(
                    f"{labels.of(role)} has an empty spatial axis; expected 1 or more on each"
                )
        count = len(x) - 2
        self.groups = _integer("groups", options.groups, options.groups, least=1)
        self.stride = _per_axis("stride", options.stride, count, least=1)
        self.dilation = _per_axis("dilation", options.dilation, count, least=1)
        windows = tuple((taps - 1) * step + 1 for taps, step in zip(w[2:], self.dilation, strict=True))
        self.padding = self._padding(options, x[2:], windows)
        self.y_shape = (x[0], self._channels(x[1], w), *self._extents(x[2:], windows, options))

    def _channels(self, channels: int, w: Ints) -> int:
        needed = w[0] if self._deconv else w[1] * self.groups
        if channels != needed:
            order = "[C, K/groups, *filter]" if self._deconv else "[K, C/groups, *filter]"
            raise ArgumentError(
                f"{self._labels.of('x')} has {channels} channels; expected {needed} for "
                f"{self._labels.of('w')} with groups={self.groups}. "
                f"Without dimension_numbers, w is {order}"
            )
        if w[0] % self.groups:
            raise ArgumentError(
                f"groups is {self.groups}; expected a divisor of the {w[0]} "
                f"{'input' if self._deconv else 'output'} channels of {self._labels.of('w')}"
            )
        return w[1] * self.groups if self._deconv else w[0]

    def _padding(self, options: Options, extents: Ints, windows: Ints) -> tuple[tuple[int, int], ...]:
        extra = _per_axis("output_padding", options.output_padding, len(extents), least=0)
        limits = tuple(map(max, self.stride, self.dilation))
        if any(map(operator.ge, extra, limits)):
            raise ArgumentError(
                f"output_padding is {options.output_padding!r}; expected less than "
                f"max(stride, dilation), which is {limits}"
            )
        if not (isinstance(options.padding, str) and options.padding == "same"):
            pairs = _padding_pairs(options.padding, len(extents))
            return tuple((before, after - more) for (before, after), more in zip(pairs, extra, strict=True))
        if any(extra):
            raise ArgumentError(
                f"output_padding is {options.output_padding!r}; expected 0, since padding='same' "
                "already sets the result's size"
            )
        totals = [
            window - stride if self._deconv else max(window - 1 - (extent - 1) % stride, 0)
            for extent, window, stride in zip(extents, windows, self.stride, strict=True)
        ]
        return tuple((max(total, 0) // 2, total - max(total, 0) // 2) for total in totals)

    def _extents(self, extents: Ints, windows: Ints, options: Options) -> Ints:
        rows = zip(extents, windows, self.stride, map(sum, self.padding), strict=True)
        if self._deconv:
            result = tuple((extent - 1) * stride + window - pad for extent, window, stride, pad in rows)
        else:
            result = tuple((extent + pad - window) // stride + 1 for extent, window, stride, pad in rows)
        if min(result) < 1:
            cause = "padding removes all of it" if self._deconv else f"the filter spans {windows}"
            raise ArgumentError(
                f"{self._labels.of('x')} and {self._labels.of('w')} with padding={options.padding!r} and "
                f"dilation={options.dilation!r} give an output of extent {result}, as {cause}; "
                "expected 1 or more on each axis"
            )
        return result


def _is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _integer(name: str, whole: object, value: Any, least: int, most: int = MAX_STEP) -> int:
    """Checks `value`, which is the argument `whole` or one of its items."""
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise ArgumentTypeError(f"{name} is {whole!r}; expected an integer, not {type(value).__name__}")
    if not least <= int(value) <= most:
        raise ArgumentError(f"{name} is {whole!r}; expected at least {least} and at most {most}")
    return int(value)


def _items(name: str, value: Any, count: int) -> Sequence[Any]:
    if not _is_sequence(value):
        return [value] * count
    if len(value) != count:
        raise ArgumentError(f"{name} is {value!r}; expected one value, or {count}: one a spatial axis")
    return list(value)


def _per_axis(name: str, value: object, count: int, least: int) -> Ints:
    return tuple([_integer(name, value, item, least) for item in _items(name, value, count)])


def _shape(name: str, value: Any) -> Ints:
    if not _is_sequence(value):
        raise ArgumentTypeError(f"{name} is {value!r}; expected a sequence of integers")
    return tuple(_integer(name, value, item, least=0, most=MAX_TENSOR_BYTES) for item in value)


def _padding_pairs(padding: object, count: int) -> list[tuple[int, int]]:
    if isinstance(padding, str):
        if padding != "valid":
            raise ArgumentError(f"padding is {padding!r}; expected 'valid', 'same' or integers")
        return [(0, 0)] * count
    pairs = []
    for item in _items("padding", padding, count):
        ends = item if _is_sequence(item) else (item, item)
        if len(ends) != 2:
            raise ArgumentError(f"padding is {padding!r}; expected an integer or (before, after) an axis")
        before, after = (_integer("padding", padding, end, least=0) for end in ends)
        pairs.append((before, after))
    return pairs


def _real(name: str, value: Any, may_be_infinite: bool = False) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise ArgumentTypeError(f"{name} is {value!r}; expected a number")
    number: Any = value.item() if isinstance(value, np.generic) else value
    if may_be_infinite and abs(number) == math.inf:
        return float(number)
    if not abs(number) <= _MAX_SCALAR:  # Also true of a NaN.
        raise ArgumentError(f"{name} is {value!r}; expected a finite number that float32 can hold")
    return float(number)


def checked_activation(
    name: Any, alpha: Any, beta: Any, prefix: str = ""
) -> tuple[Activation | None, float, float]:
    """An activation with its alpha and beta, where None is the default. Errors name them with `prefix`."""
    activation = None
    if name is not None:
        if not isinstance(name, str):
            raise ArgumentTypeError(
                f"{prefix}activation is {name!r}; expected a name such as 'relu', or None"
            )
        if name not in list(Activation):
            known = nearest_known(name, (str(each) for each in Activation if each is not Activation.PRELU))
            raise ArgumentError(f"{prefix}activation is {name!r}, which is unknown. {known}")
        activation = Activation(name)
        if activation is Activation.PRELU:
            raise ArgumentError(
                f"{prefix}activation is 'prelu', whose slope for each channel only a graph's layers can "
                f"apply, after their sums. For one slope, use {prefix}activation='leaky_relu' "
                f"with {prefix}alpha"
            )

    def parameter(label: str, value: Any, defaults: Mapping[Activation, float]) -> float:
        if activation and activation in defaults:
            return (
                defaults[activation] if value is None else _real(label, value, activation is Activation.CLIP)
            )
        if value is not None:
            *others, last = (repr(str(each)) for each in defaults)
            raise ArgumentError(
                f"{label} is {value!r} with {prefix}activation={name!r}; "
                f"expected None, since only {', '.join(others)} and {last} take one"
            )
        return 0.0

    return (
        activation,
        parameter(f"{prefix}alpha", alpha, DEFAULT_ALPHAS),
        parameter(f"{prefix}beta", beta, DEFAULT_BETAS),
    )


def _epilogue(options: Options, bias: TensorSpec | None, side_input: TensorSpec | None) -> Epilogue:
    activation, alpha, beta = checked_activation(options.activation, options.alpha, options.beta)
    side_input_scale = _real("side_input_scale", options.side_input_scale)
    epilogue = Epilogue(
        bias,
        side_input,
        conv_scale=_real("conv_scale", options.conv_scale),
        side_input_scale=side_input_scale if side_input else 1.0,
        activation=activation,
        alpha=alpha,
        beta=beta,
    )
    return epilogue if side_input else _shared(epilogue)
