"""`Graph`, with which an embedder or a front end describes a network."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convengine._support.limits import MAX_RANK, MAX_STEP
from convengine.errors import ArgumentError, ArgumentTypeError, brief
from convengine.graph import checks, integers
from convengine.graph import operations as ops
from convengine.graph.extents import Expression, Extent, call, unknown
from convengine.graph.nodes import Network, Node
from convengine.ir.encoding import Encoding
from convengine.ir.epilogue import DEFAULT_ALPHAS, DEFAULT_BETAS, Activation
from convengine.ir.formula import Formula, Function, Term
from convengine.ir.tensor import DType

if TYPE_CHECKING:
    from convengine.engine import Engine
    from convengine.graph.compiled import CompiledGraph

_SPATIAL, _CHANNELS, _ANY = range(3, 6), range(2, MAX_RANK + 1), range(1, MAX_RANK + 1)
_FUNCTIONS = [each for each in Function if each.arity]


class Graph:
    """A network under construction, which knows no device. Each method adds a node and returns it.

    Tensors have PyTorch's order of axes. Weights are copied, unless they are read-only arrays. An extent may
    be arithmetic on the items of a node's `shape`.
    """

    def __init__(self, dtype: object = "float32") -> None:
        self._dtype = DType.of(dtype)
        if self._dtype.is_integer:
            raise ArgumentTypeError(
                f"dtype is {self._dtype}; expected a floating-point type. See Graph.quantize"
            )
        self._wide = self._dtype.accumulator  # Constants are folded in this type, and then rounded once.
        self._inputs: dict[str, Node] = {}
        self._outputs: dict[str, Node] = {}
        self._integers: dict[str, DType] = {}
        self._symbols: dict[str, Expression] = {}
        self._scope = ""  # The name that new nodes get.

    def input(self, name: str, shape: Sequence[int | str | None], dtype: object = None) -> Node:
        """A tensor that each run is given. An extent that is a name or None may differ between runs.

        Extents with the same name must be equal. `dtype` may be "int8" or "uint8", in place of the graph's.
        """
        extents = tuple(
            unknown("?")
            if each is None
            else self._symbols.setdefault(each, unknown(each))
            if isinstance(each, str)
            else checks.extent("shape", each)
            for each in checks.items("shape", shape)
        )
        encoding = self._own_integers(name, dtype)
        x = _register(
            self._inputs, name, checks.node(name, Node(ops.Input(extents, encoding=encoding), name=name))
        )
        return integers.quantized(x, encoding, name) if encoding else x

    def output(self, name: str, x: Node, dtype: object = None) -> None:
        """Has each run return `x` under that name. As "int8" or "uint8", it is rounded and saturated."""
        encoding = self._own_integers(name, dtype)
        _register(self._outputs, name, checks.node("x", x))
        if encoding:
            self._integers[name] = encoding.dtype

    def compile(self, engine: Engine | None = None, *, device: str = "cpu") -> CompiledGraph:
        """Optimises the graph. Its convolutions get their kernels from `engine`, when it first runs.

        A graph of float16 or bfloat16 needs a GPU.
        """
        from convengine.graph.compiled import CompiledGraph

        network = Network(dict(self._outputs), self._dtype, dict(self._integers))
        if not network.outputs:
            raise ArgumentError("the graph has no output; expected a call of output(name, node)")
        if strangers := [node for node in network.inputs if self._inputs.get(node.name) is not node]:
            raise ArgumentError(f"{strangers[0].label} belongs to another graph")
        return CompiledGraph(network, self._inputs, engine, device)

    def constant(self, values: ArrayLike) -> Node:
        """A tensor that never changes."""
        return self._add(ops.Constant(checks.array("values", values, self._wide)))

    def quantize(self, x: Node, scale: float, zero_point: int = 0, dtype: object = "uint8") -> Node:
        """ONNX's QuantizeLinear, for the whole tensor. Its result's values are the integers."""
        encoding = self._encoding("the result", scale, zero_point, dtype)
        return integers.integers_of(checks.node("x", x), encoding, self._scope)

    def dequantize(self, x: Node, scale: float, zero_point: int = 0, dtype: object = "uint8") -> Node:
        """ONNX's DequantizeLinear, of integers of that type. Later nodes read the integers where they can."""
        return integers.reals_of(
            checks.node("x", x), self._encoding("x", scale, zero_point, dtype), self._scope
        )

    def conv(
        self,
        x: Node,
        w: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        w_scale: ArrayLike | None = None,
    ) -> Node:
        """A convolution in 1 to 3 axes. `w` is [K, C/groups, *filter]. `padding` may be "same".

        With `w_scale`, which may have an item for each output channel, `w` holds integers.
        """
        weights, strides, gaps = self._filter(x, self._weights(w, w_scale), stride, dilation, groups)
        pads = checks.window_pads(padding, x.shape[2:], weights.shape[2:], strides, gaps)
        biases = self._vector("bias", bias, len(weights))
        return self._add(
            integers.scaled(ops.Conv(weights, biases, strides, pads, gaps, int(groups)), w_scale), x
        )

    def deconv(
        self,
        x: Node,
        w: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        w_scale: ArrayLike | None = None,
    ) -> Node:
        """A transposed convolution in 1 to 3 axes. `w` is [C, K/groups, *filter]."""
        weights, strides, gaps = self._filter(x, self._weights(w, w_scale), stride, dilation, groups)
        extra = [
            checks.extent("output_padding", n)
            for n in checks.items("output_padding", output_padding, len(gaps))
        ]
        pairs = zip(checks.pads(padding, len(gaps), least=0), extra, strict=True)
        pads = tuple((before, after - more) for (before, after), more in pairs)
        biases = self._vector("bias", bias, weights.shape[1] * groups)
        conv = ops.Conv(weights, biases, strides, pads, gaps, int(groups), transposed=True)
        return self._add(integers.scaled(conv, w_scale), x)

    def linear(
        self, x: Node, w: ArrayLike, bias: ArrayLike | None = None, *, w_scale: ArrayLike | None = None
    ) -> Node:
        """`x @ w.T + bias`, as a pointwise convolution. `w` is [outputs, inputs]."""
        rank, weights = len(checks.node("x", x, _ANY).shape), self._weights(w, w_scale)
        if weights.ndim != 2 or not weights.size:
            raise ArgumentError(f"w has shape {weights.shape}; expected [outputs, inputs]")
        if not 2 <= rank <= 5:
            rows = self.linear(
                self.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])), weights, bias, w_scale=w_scale
            )
            return self.reshape(rows, (*x.shape[:-1], len(weights)))
        ones, biases = (1,) * (rank - 2), self._vector("bias", bias, len(weights))
        conv = ops.Conv(weights.reshape(weights.shape + ones), biases, ones, ((0, 0),) * len(ones), ones)
        y = self._add(integers.scaled(conv, w_scale), self.transpose(x, (0, rank - 1, *range(1, rank - 1))))
        return self.transpose(y, (0, *range(2, rank), 1))

    def elementwise(self, function: str, *operands: Node | ArrayLike) -> Node:
        """Arithmetic with NumPy's names and broadcasting, on nodes, arrays and numbers.

        It has add, subtract, multiply, divide, power, maximum, minimum, negative, abs, sqrt, exp, log, erf,
        softplus, sin, cos and round.
        """
        chosen = checks.choice("function", function, _FUNCTIONS)
        if len(operands) != chosen.arity:
            raise ArgumentError(f"{chosen} has {len(operands)} operands; expected {chosen.arity}")
        nodes = [each if isinstance(each, Node) else self.constant(each) for each in operands]
        rank = max(len(each.shape) for each in nodes)
        nodes = [
            each
            if len(each.shape) == rank
            else self.reshape(each, (1,) * (rank - len(each.shape)) + each.shape)
            for each in nodes
        ]
        return self._add(
            ops.Pointwise(Formula(len(nodes), (Term(chosen, tuple(range(len(nodes)))),))), *nodes
        )

    def activation(self, x: Node, name: str, alpha: float | None = None, beta: float | None = None) -> Node:
        """Any activation that `conv` takes, with the same `alpha` and `beta`."""
        chosen = checks.choice("name", name, [each for each in Activation if each != "prelu"])
        scalars = [defaults[chosen] for defaults in (DEFAULT_ALPHAS, DEFAULT_BETAS) if chosen in defaults]
        for index, (label, value) in enumerate((("alpha", alpha), ("beta", beta))):
            if value is not None and index >= len(scalars):
                raise ArgumentError(f"{label} is {brief(value)}; expected None, since {chosen} takes none")
            if value is not None:
                scalars[index] = checks.real(label, value)
        return self._add(ops.Pointwise(Formula(1, (Term(chosen, (0,), *scalars),))), checks.node("x", x))

    def prelu(self, x: Node, slope: Node | ArrayLike) -> Node:
        """`x` where it is not negative, and else `slope * x`. The slope broadcasts as in NumPy."""
        return self.elementwise(Function.SCALE_NEGATIVES, checks.node("x", x), slope)

    def batch_norm(
        self,
        x: Node,
        mean: ArrayLike,
        variance: ArrayLike,
        scale: ArrayLike | None = None,
        shift: ArrayLike | None = None,
        epsilon: float = 1e-5,
    ) -> Node:
        """Batch norm with given statistics, each of which has a value for each channel."""
        means = checks.array("mean", mean, DType.FLOAT64)
        variances = checks.array("variance", variance, DType.FLOAT64, (means.size,))
        scales, shifts = self._affine(x, scale, shift, means.size)
        with np.errstate(all="ignore"):
            factors = scales / np.sqrt(variances + checks.real("epsilon", epsilon))
        by_channel = -1, *[1] * (len(x.shape) - 2)
        centred = self.elementwise("subtract", x, means.reshape(by_channel))
        scaled = self.elementwise("multiply", centred, factors.reshape(by_channel))
        return self.elementwise("add", scaled, shifts.reshape(by_channel))

    def group_norm(
        self,
        x: Node,
        groups: int | None,
        scale: ArrayLike | None = None,
        shift: ArrayLike | None = None,
        epsilon: float = 1e-5,
    ) -> Node:
        """Group norm or, if `groups` is None, instance norm. Scale and shift are for each channel."""
        channels = checks.node("x", x, _CHANNELS).shape[1] if scale is None else np.size(scale)
        if not isinstance(channels, int) or not channels:
            raise ArgumentError(f"x has shape {x.shape}; expected a fixed number of channels")
        count = channels if groups is None else checks.integer("groups", groups, 1)
        if channels % count:
            raise ArgumentError(f"groups is {count}; expected a divisor of the {channels} channels")
        affine = self._affine(x, scale, shift, channels)
        return self._add(ops.GroupNorm(count, checks.real("epsilon", epsilon), *affine), x)

    def layer_norm(
        self,
        x: Node,
        axes: int = 1,
        scale: ArrayLike | None = None,
        shift: ArrayLike | None = None,
        epsilon: float = 1e-5,
    ) -> Node:
        """Layer norm over the last `axes` axes. Scale and shift have the shape of those."""
        count = checks.integer("axes", axes, 1, len(checks.node("x", x, _ANY).shape))
        named = ("scale", scale), ("shift", shift)
        affine = [None if each is None else checks.array(name, each, self._wide) for name, each in named]
        if any(each is not None and each.ndim != count for each in affine):
            raise ArgumentError(f"scale and shift must each have the shape of x's last {count} axes")
        return self._add(ops.LayerNorm(count, checks.real("epsilon", epsilon), *affine), x)

    def softmax(self, x: Node, axis: int = -1, *, log: bool = False) -> Node:
        """The softmax along an axis, or its logarithm."""
        return self._add(ops.Softmax(checks.axis(axis, checks.node("x", x, _ANY)), bool(log)), x)

    def reduce(self, x: Node, reduction: str, axes: Sequence[int], *, keepdims: bool = True) -> Node:
        """The sum, mean, max, min, l1, l2 or sum_of_squares over some axes. Global pooling is one."""
        chosen = checks.choice("reduction", reduction, ops.Reduction)
        reduced = tuple(
            sorted({checks.axis(each, checks.node("x", x)) for each in checks.items("axes", axes)})
        )
        y = self._add(ops.Reduce(chosen, reduced), checks.node("x", x))
        return y if keepdims else self.reshape(y, [n for i, n in enumerate(x.shape) if i not in reduced])

    def pool(
        self,
        x: Node,
        reduction: str,
        window: Any,
        *,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = False,
    ) -> Node:
        """The "max" or "mean" of each window, in 1 to 3 axes. The stride is the window by default."""
        count = len(checks.node("x", x, _SPATIAL).shape) - 2
        taps, gaps = checks.steps("window", window, count), checks.steps("dilation", dilation, count)
        strides = taps if stride is None else checks.steps("stride", stride, count)
        pads = checks.window_pads(padding, x.shape[2:], taps, strides, gaps)
        flags = bool(ceil_mode), bool(count_include_pad)
        return self._add(ops.Pool(_is_max(reduction), taps, strides, pads, gaps, *flags), x)

    def adaptive_pool(self, x: Node, reduction: str, extents: Any) -> Node:
        """PyTorch's adaptive pooling, by "max" or "mean", to those spatial extents."""
        count = len(checks.node("x", x, _SPATIAL).shape) - 2
        wanted = tuple(checks.extent("extents", n, 1) for n in checks.items("extents", extents, count))
        if wanted == (1,) * count:
            return self.reduce(x, "max" if _is_max(reduction) else "mean", list(range(2, 2 + count)))
        return self._add(ops.AdaptivePool(_is_max(reduction), wanted), x)

    def resize(
        self,
        x: Node,
        shape: Sequence[Extent] | None = None,
        *,
        scales: Sequence[float] | None = None,
        interpolation: str = "linear",
        coordinates: str = "half_pixel",
    ) -> Node:
        """Resamples to a `shape`, or by `scales`, each of which has an item for every axis.

        `interpolation` is "linear", or one of ONNX's roundings to the nearest pixel, such as "floor".
        `coordinates` is ONNX's coordinate transformation mode. "pytorch_nearest" goes with "floor".
        """
        rank = len(checks.node("x", x, _ANY).shape)
        if (shape is None) == (scales is None):
            raise ArgumentError("expected one of shape and scales")
        factors: tuple[float | None, ...] = (None,) * rank
        if scales is not None:
            factors = numbers = tuple(checks.real("scales", s) for s in checks.items("scales", scales, rank))
            if not all(0 < scale <= MAX_STEP for scale in numbers):
                raise ArgumentError(f"scales is {numbers}; expected positive numbers")
            shape = [_scaled(extent, scale) for extent, scale in zip(x.shape, numbers, strict=True)]
        extents = tuple(checks.extent("shape", each) for each in checks.items("shape", shape, rank))
        mode = checks.choice("interpolation", interpolation, ops.Interpolation)
        places = checks.choice("coordinates", coordinates, ops.Coordinates)
        if places is ops.Coordinates.ALIGN_CORNERS:  # The corners place the samples, whatever the scale.
            factors = (None,) * rank
        return self._add(ops.Resize(extents, factors, mode, places), x)

    def pad(self, x: Node, padding: Any, border: str = "constant", value: float = 0.0) -> Node:
        """Pads by (before, after) on every axis, with a "constant", or by "reflect", "edge" or "wrap"."""
        pads = checks.pads(padding, len(checks.node("x", x, _ANY).shape), least=-MAX_STEP)
        pad = ops.Pad(pads, checks.choice("border", border, ops.Border), checks.real("value", value))
        return self._add(pad, x)

    def concat(self, parts: Sequence[Node], axis: int = 1) -> Node:
        """Joins nodes along an axis."""
        nodes = [checks.node("parts", each, _ANY) for each in checks.items("parts", parts)]
        if len({len(each.shape) for each in nodes}) != 1:
            raise ArgumentError(f"parts have the shapes {[each.shape for each in nodes]}; expected one rank")
        return self._add(ops.Concat(checks.axis(axis, nodes[0])), *nodes)

    def slice(
        self, x: Node, axis: int, start: Extent | None = None, stop: Extent | None = None, step: int = 1
    ) -> Node:
        """Python's slice of one axis."""
        along = checks.axis(axis, checks.node("x", x, _ANY))
        named = ("start", start), ("stop", stop)
        first, end = (None if n is None else checks.extent(name, n, -math.inf, math.inf) for name, n in named)
        if not (gap := checks.integer("step", step, -math.inf, math.inf)):
            raise ArgumentError("step is 0; expected any other integer")
        is_whole = gap == 1 and first in (None, 0) and end in (None, x.shape[along])
        return x if is_whole else self._add(ops.Slice(along, first, end, gap), x)

    def split(self, x: Node, lengths: Sequence[Extent], axis: int = 1) -> list[Node]:
        """Cuts an axis into parts of those lengths."""
        extent = checks.node("x", x, _ANY).shape[checks.axis(axis, x)]
        parts: list[Node] = []
        start: Extent = 0
        for length in checks.items("lengths", lengths):
            parts.append(self.slice(x, axis, start, start := start + checks.extent("lengths", length)))
        if isinstance(left := extent - start, int) and left:
            raise ArgumentError(f"lengths is {brief(lengths)}; expected a sum of {extent}")
        return parts

    def transpose(self, x: Node, axes: Sequence[int]) -> Node:
        """Reorders the axes, as `numpy.transpose` does."""
        order = tuple(checks.axis(each, checks.node("x", x)) for each in checks.items("axes", axes))
        if sorted(order) != list(range(len(checks.node("x", x).shape))):
            raise ArgumentError(f"axes is {brief(axes)}; expected each of {len(x.shape)} axes once")
        return x if order == tuple(sorted(order)) else self._add(ops.Transpose(order), x)

    def reshape(self, x: Node, shape: Sequence[Extent]) -> Node:
        """Another shape for the elements in row-major order. One extent may be -1."""
        extents = [checks.extent("shape", each, least=-1) for each in checks.items("shape", shape)]
        size, others = list(checks.node("x", x).shape), [each for each in extents if each != -1]
        if len(extents) > len(others) + 1 or (-1 in extents and 0 in others):
            raise ArgumentError(f"shape is {brief(shape)}, in which -1 could be anything")
        if -1 in extents:
            for common in [each for each in others if isinstance(each, Expression)]:
                if common in size:
                    size.remove(common)
                    others.remove(common)
            extents[extents.index(-1)] = operator.floordiv(math.prod(size), math.prod(others))
        return x if tuple(extents) == x.shape else self._add(ops.Reshape(tuple(extents)), x)

    def pixel_shuffle(self, x: Node, factor: int) -> Node:
        """PyTorch's pixel shuffle, from [N, C * factor**2, H, W] to [N, C, H * factor, W * factor]."""
        (n, c, h, w), r = checks.node("x", x, range(4, 5)).shape, checks.integer("factor", factor, 1)
        blocks = self.transpose(self.reshape(x, (n, c // (r * r), r, r, h, w)), (0, 1, 4, 2, 5, 3))
        return self.reshape(blocks, (n, c // (r * r), h * r, w * r))

    def channel_shuffle(self, x: Node, groups: int) -> Node:
        """ShuffleNet's transposition of the channels, seen as [groups, channels of a group]."""
        n, c, *extents = checks.node("x", x, range(2, MAX_RANK)).shape
        grouped = self.reshape(x, (n, groups, c // checks.integer("groups", groups, 1), *extents))
        return self.reshape(self.transpose(grouped, (0, 2, 1, *range(3, len(grouped.shape)))), x.shape)

    def _add(self, operation: ops.Operation, *inputs: Node) -> Node:
        return checks.node("the result", Node(operation, inputs, self._scope))

    def _encoding(self, name: str, scale: object, zero_point: object, dtype: object) -> Encoding:
        if self._dtype is not DType.FLOAT32:
            raise ArgumentTypeError(f"the graph is of {self._dtype}; expected float32 beside integers")
        return Encoding.checked(name, scale, zero_point, dtype)

    def _own_integers(self, name: str, dtype: object) -> Encoding | None:
        return (
            None
            if dtype is None or DType.of(dtype) is self._dtype
            else self._encoding(brief(name), 1, 0, dtype)
        )

    def _weights(self, w: ArrayLike, w_scale: object) -> NDArray[Any]:
        return checks.array("w", w, self._wide) if w_scale is None else integers.checked_weights(w)

    def _filter(
        self, x: Node, weights: NDArray[Any], stride: Any, dilation: Any, groups: int
    ) -> tuple[NDArray[Any], tuple[int, ...], tuple[int, ...]]:
        rank = len(checks.node("x", x, _SPATIAL).shape)
        if weights.ndim != rank or not weights.size:
            raise ArgumentError(f"w has shape {weights.shape}; expected {rank} axes like x, and none empty")
        if len(weights) % checks.integer("groups", groups, 1):
            raise ArgumentError(f"groups is {groups}; expected a divisor of w's first extent, {len(weights)}")
        return weights, checks.steps("stride", stride, rank - 2), checks.steps("dilation", dilation, rank - 2)

    def _vector(self, name: str, values: ArrayLike | None, length: int) -> NDArray[Any] | None:
        return None if values is None else checks.array(name, values, self._wide, (length,))

    def _affine(
        self, x: Node, scale: ArrayLike | None, shift: ArrayLike | None, channels: int
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        if isinstance(found := checks.node("x", x, _CHANNELS).shape[1], int) and found != channels:
            raise ArgumentError(f"x has shape {x.shape}; expected {channels} channels, as its norm has")
        return (
            checks.array("scale", np.ones(channels) if scale is None else scale, self._wide, (channels,)),
            checks.array("shift", np.zeros(channels) if shift is None else shift, self._wide, (channels,)),
        )


def _register(known: dict[str, Node], name: object, node: Node) -> Node:
    if not isinstance(name, str) or name in known:
        raise ArgumentError(f"name is {brief(name)}; expected a string that is not taken")
    return known.setdefault(name, node)


def _is_max(reduction: str) -> bool:
    return checks.choice("reduction", reduction, (ops.Reduction.MAX, ops.Reduction.MEAN)) == "max"


def _floor_of_product(extent: int, scale: float) -> int:
    """In float32, as ONNX Runtime has it: 0.7 is stored as a little less, and 10 times that is still 7."""
    return math.floor(np.float32(extent) * np.float32(scale) if extent < 2**24 else extent * scale)


def _scaled(extent: Extent, scale: float) -> Extent:
    scaled: Extent = extent * int(scale) if scale.is_integer() else call(_floor_of_product, extent, scale)
    return scaled
