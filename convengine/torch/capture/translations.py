"""Builds the graph's nodes for PyTorch's operations.

Each function has the arguments of the operations that it is registered for, after a Site. A tensor comes as a
node, or as an array if it is constant. A call that the function's signature does not fit stays with PyTorch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from convengine.errors import UnsupportedError
from convengine.graph.builder import Graph
from convengine.graph.extents import Extent
from convengine.graph.integers import integer_weights
from convengine.graph.nodes import Node
from convengine.torch.arguments import find_geometry
from convengine.torch.capture import quantized

T = TypeVar("T", bound=Callable[..., Any])

TRANSLATIONS: dict[str, Callable[..., Any]] = {}
VIEWS: set[str] = set()  # The operations whose result may share its first argument's memory.


class Site(NamedTuple):
    """The graph that is being built, and the shape that PyTorch gives the result, or each of its parts."""

    graph: Graph
    shape: Any


def _for(names: str, *, is_view: bool = False) -> Callable[[T], T]:
    def register(function: T) -> T:
        TRANSLATIONS.update(dict.fromkeys(names.split(), function))
        VIEWS.update(names.split() * is_view)
        return function

    return register


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def _require_constant(*weights: object) -> None:
    _require(not any(isinstance(each, Node) for each in weights), "its weights are not constant")


def _per_axis(value: Any, axes: int) -> list[Any]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    return values * axes if len(values) == 1 else values


# Layers with weights.


@_for("convolution")
def _convolution(at: Site, is_deconv: bool, axes: int, x: Any, w: Any, bias: Any, steps: Any, _: int) -> Node:
    _require_constant(w, bias)
    geometry = find_geometry(is_deconv, w.shape[2:], *steps)
    _require(geometry and len(x.shape) == axes + 2, "it has no batch axis, or steps that vary")
    assert geometry
    options = geometry._asdict()
    del options["is_deconv"]
    w, options["w_scale"] = integer_weights(w, is_deconv, geometry.groups if is_deconv else 1)
    if is_deconv:
        return at.graph.deconv(x, w, bias, **options)
    del options["output_padding"]
    return at.graph.conv(x, w, bias, **options)


@_for("linear")
def _linear(at: Site, input: Any, weight: Any, bias: Any = None) -> Node:
    _require_constant(weight, bias)
    weight, scales = integer_weights(weight, 0)
    return at.graph.linear(input, weight, bias, w_scale=scales)


@_for(quantized.QUANTIZE)
def _quantize(at: Site, *arguments: Any) -> Node:
    return quantized.quantize(at.graph, *arguments)


@_for(quantized.DEQUANTIZE)
def _dequantize(at: Site, *arguments: Any, **options: Any) -> Node:
    return quantized.dequantize(at.graph, *arguments, **options)


@_for("matmul mm")
def _matmul(at: Site, input: Any, other: Any) -> Node:
    _require(isinstance(other, np.ndarray) and other.ndim == 2, "its second operand is no constant matrix")
    return at.graph.linear(input, other.T)


@_for("batch_norm")
def _batch_norm(
    at: Site,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = None,
    eps: float = 1e-5,
) -> Node:
    _require(training is False, "it takes its statistics from the batch")
    _require_constant(running_mean, running_var, weight, bias)
    return at.graph.batch_norm(input, running_mean, running_var, weight, bias, eps)


@_for("instance_norm")
def _instance_norm(
    at: Site,
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = None,
    eps: float = 1e-5,
) -> Node:
    if use_input_stats is False:
        return _batch_norm(at, input, running_mean, running_var, weight, bias, eps=eps)
    return _group_norm(at, input, None, weight, bias, eps)


def _reordered(norm: Callable[..., Node], at: Site, x: Any, weight: Any, bias: Any, *rest: Any) -> Node:
    return norm(at, x, *rest[:2], weight, bias, *rest[2:5])


_for("torch_batch_norm")(functools.partial(_reordered, _batch_norm))
_for("torch_instance_norm")(functools.partial(_reordered, _instance_norm))


@_for("group_norm")
def _group_norm(
    at: Site,
    input: Any,
    num_groups: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> Node:
    _require_constant(weight, bias)
    return at.graph.group_norm(input, num_groups, weight, bias, eps)


@_for("layer_norm")
def _layer_norm(
    at: Site,
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> Node:
    _require_constant(weight, bias)
    return at.graph.layer_norm(input, len(_per_axis(normalized_shape, 1)), weight, bias, eps)


# Elementwise work.


def _unary(function: str, at: Site, input: Any) -> Node:
    return at.graph.elementwise(function, input)


def _binary(function: str, at: Site, input: Any, other: Any, *, alpha: float = 1) -> Node:
    scaled = other if alpha == 1 else at.graph.elementwise("multiply", other, alpha)
    return at.graph.elementwise(function, input, scaled)


def _activation(name: str, at: Site, input: Any, inplace: bool = False) -> Node:
    return at.graph.activation(input, name)


for _name in ("abs", "sqrt", "exp", "log", "erf", "sin", "cos"):
    _for(_name)(functools.partial(_unary, _name))
_for("neg negative")(functools.partial(_unary, "negative"))
for _name, _others in {
    "add": "",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div truediv true_divide",
    "maximum": "",
    "minimum": "",
}.items():
    _for(f"{_name} {_others}")(functools.partial(_binary, _name))
for _name in ("relu", "relu6", "sigmoid", "tanh", "silu", "hardswish", "hardsigmoid", "mish"):
    _for(_name)(functools.partial(_activation, _name))


@_for("pow")
def _pow(at: Site, input: Any, exponent: Any) -> Node:
    _require(isinstance(exponent, int | float) and isinstance(input, Node), "its exponent is no plain number")
    if exponent == 2:
        return _square(at, input)
    return at.graph.elementwise(*(("sqrt", input) if exponent == 0.5 else ("power", input, exponent)))


@_for("square")
def _square(at: Site, input: Any) -> Node:
    return at.graph.elementwise("multiply", input, input)


@_for("reciprocal")
def _reciprocal(at: Site, input: Any) -> Node:
    return at.graph.elementwise("divide", 1, input)


@_for("rsqrt")
def _rsqrt(at: Site, input: Any) -> Node:
    return _reciprocal(at, at.graph.elementwise("sqrt", input))


@_for("leaky_relu")
def _leaky_relu(at: Site, input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Node:
    return at.graph.activation(input, "leaky_relu", negative_slope)


@_for("elu")
def _elu(at: Site, input: Any, alpha: float = 1.0, *, inplace: bool = False) -> Node:
    return at.graph.activation(input, "elu", alpha)


@_for("gelu")
def _gelu(at: Site, input: Any, approximate: str = "none") -> Node:
    return at.graph.activation(input, "gelu_tanh" if approximate == "tanh" else "gelu")


@_for("hardtanh")
def _hardtanh(at: Site, input: Any, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Node:
    return _clamp(at, input, min_val, max_val)


@_for("clamp clip clamp_min")
def _clamp(at: Site, input: Any, min: Any = None, max: Any = None) -> Node:
    _require(
        all(isinstance(each, int | float | None) for each in (min, max)), "its bounds are no plain numbers"
    )
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    _require(low <= high, "its bounds are not in order")
    if low == 0 and high in (6, math.inf):
        return at.graph.activation(input, "relu6" if high == 6 else "relu")
    return at.graph.activation(input, "clip", low, high)


@_for("prelu")
def _prelu(at: Site, input: Any, weight: Any) -> Node:
    _require_constant(weight)
    return at.graph.prelu(input, weight.reshape(-1, *[1] * (len(input.shape) - 2)))


@_for("glu")
def _glu(at: Site, input: Any, dim: int = -1) -> Node:
    value, gate = at.graph.split(input, [at.shape[dim]] * 2, dim)
    return at.graph.elementwise("multiply", value, at.graph.activation(gate, "sigmoid"))


# Reductions and resampling.


def _softmax(log: bool, at: Site, input: Any, dim: int, _stacklevel: int = 3, dtype: Any = None) -> Node:
    return at.graph.softmax(input, dim, log=log)


def _reduce(reduction: str, at: Site, input: Any, dim: Any = None, keepdim: bool = False) -> Node:
    axes = [] if dim is None else _per_axis(dim, 1)
    return at.graph.reduce(input, reduction, axes or list(range(len(input.shape))), keepdims=keepdim)


_for("softmax")(functools.partial(_softmax, False))
_for("log_softmax")(functools.partial(_softmax, True))
for _name in ("sum", "mean", "amax", "amin"):
    _for(_name)(functools.partial(_reduce, _name.removeprefix("a")))


@_for("norm")
def _norm(at: Site, input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Node:
    _require(p in (1, 2), "it is neither the 1-norm nor the 2-norm")
    return _reduce(f"l{int(p)}", at, input, dim, keepdim)


@_for("normalize")
def _normalize(at: Site, input: Any, p: Any = 2, dim: Any = 1, eps: float = 1e-12) -> Node:
    return at.graph.elementwise("divide", input, _clamp(at, _norm(at, input, p, dim, True), eps))


def _pool(reduction: str, axes: int, at: Site, x: Any, window: Any, stride: Any, **steps: Any) -> Node:
    _require(len(x.shape) == axes + 2, "it has no batch axis")
    steps |= {name: _per_axis(steps[name], axes) for name in steps.keys() & {"padding", "dilation"}}
    return at.graph.pool(
        x, reduction, _per_axis(window, axes), stride=_per_axis(stride or window, axes), **steps
    )


def _max_pool(
    axes: int,
    at: Site,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Node:
    return _pool(
        "max", axes, at, input, kernel_size, stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode
    )


def _avg_pool(
    axes: int,
    at: Site,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Node:
    _require(divisor_override is None, "it has a divisor of its own")
    flags = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return _pool("mean", axes, at, input, kernel_size, stride, padding=padding, **flags)


def _adaptive_pool(
    reduction: str, axes: int, at: Site, input: Any, output_size: Any, return_indices: bool = False
) -> Node:
    _require(len(input.shape) == axes + 2, "it has no batch axis")
    return at.graph.adaptive_pool(input, reduction, at.shape[2:])


for _axes in (1, 2, 3):
    _for(f"max_pool{_axes}d")(functools.partial(_max_pool, _axes))
    _for(f"avg_pool{_axes}d")(functools.partial(_avg_pool, _axes))
    _for(f"adaptive_max_pool{_axes}d")(functools.partial(_adaptive_pool, "max", _axes))
    _for(f"adaptive_avg_pool{_axes}d")(functools.partial(_adaptive_pool, "mean", _axes))


@_for("interpolate")
def _interpolate(
    at: Site,
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Node:
    _require((mode == "nearest" or mode.endswith("linear")) and not antialias, f"it interpolates by {mode}")
    factors = (
        [] if scale_factor is None or recompute_scale_factor or align_corners else _per_axis(scale_factor, 1)
    )
    _require(all(float(each).is_integer() for each in factors), "its scale is a fraction")
    if mode == "nearest":
        _require(at.graph._dtype != "float64", "PyTorch rounds its places in float64 by the tensor's layout")
        return at.graph.resize(input, at.shape, interpolation="floor", coordinates="pytorch_nearest")
    return at.graph.resize(input, at.shape, coordinates="align_corners" if align_corners else "half_pixel")


@_for("pad")
def _pad(at: Site, input: Any, pad: Sequence[Extent], mode: str = "constant", value: Any = None) -> Node:
    _require(mode == "constant" or not any(isinstance(n, int) and n < 0 for n in pad), "it crops as it pads")
    pairs = [*[(0, 0)] * (len(input.shape) - len(pad) // 2), *zip(pad[-2::-2], pad[::-2], strict=True)]
    return at.graph.pad(input, pairs, {"replicate": "edge", "circular": "wrap"}.get(mode, mode), value or 0)


# Copies and views.


@_for("cat concat concatenate")
def _cat(at: Site, tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> Node:
    parts = [each if isinstance(each, Node) else at.graph.constant(each) for each in tensors]
    return at.graph.concat(parts, dim if axis is None else axis)


@_for("pixel_shuffle")
def _pixel_shuffle(at: Site, input: Any, upscale_factor: int) -> Node:
    return at.graph.pixel_shuffle(input, upscale_factor)


@_for("channel_shuffle")
def _channel_shuffle(at: Site, input: Any, groups: int) -> Node:
    return at.graph.channel_shuffle(input, groups)


@_for("clone")
@_for("contiguous to float double type_as detach", is_view=True)
def _same(at: Site, input: Any, *_arguments: Any, **_options: Any) -> Any:
    return input


@_for("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze", is_view=True)
def _reshape(at: Site, input: Any, *_arguments: Any, **_options: Any) -> Node:
    return at.graph.reshape(input, at.shape)


@_for("permute", is_view=True)
def _permute(at: Site, input: Any, *axes: Any, dims: Any = None) -> Node:
    return at.graph.transpose(input, dims or (_per_axis(axes[0], 1) if len(axes) == 1 else axes))


@_for("transpose swapaxes", is_view=True)
def _transpose(at: Site, input: Any, dim0: int, dim1: int) -> Node:
    axes = list(range(len(input.shape)))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return at.graph.transpose(input, axes)


@_for("movedim moveaxis", is_view=True)
def _movedim(at: Site, input: Any, source: int, destination: int) -> Node:
    axes = list(range(len(input.shape)))
    axes.insert(destination % len(axes), axes.pop(source))
    return at.graph.transpose(input, axes)


@_for("chunk split split_with_sizes", is_view=True)
def _split(at: Site, input: Any, _lengths: Any, dim: int = 0) -> list[Node]:
    return at.graph.split(input, [shape[dim] for shape in at.shape], dim)


@_for("getitem", is_view=True)
def _getitem(at: Site, x: Any, index: Any) -> Any:
    if isinstance(x, list):
        return x[index]
    items = [each for each in (index if isinstance(index, tuple) else (index,)) if each is not None]
    _require(all(each is ... or type(each) in (int, slice) for each in items), "it gathers by an index")
    if ... in items:
        place = items.index(...)
        items[place : place + 1] = [slice(None)] * (len(x.shape) - len(items) + 1)
    for axis, item in enumerate(items):
        cut = item if isinstance(item, slice) else slice(item, item + 1 or None)
        x = at.graph.slice(x, axis, cut.start, cut.stop, cut.step or 1)
    return (
        x
        if all(isinstance(each, slice) for each in items) and len(x.shape) == len(at.shape)
        else at.graph.reshape(x, at.shape)
    )
