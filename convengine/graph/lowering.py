"""Turns a network into tasks, for one size of its inputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine._support.limits import MAX_TENSOR_BYTES
from convengine.errors import ArgumentError
from convengine.graph import operations as ops
from convengine.graph.extents import Values
from convengine.graph.layouts import Layouts, channels_last
from convengine.graph.nodes import Network, Node
from convengine.graph.passes.gates import gate_of
from convengine.graph.passes.views import inverse
from convengine.graph.placement import Placement
from convengine.graph.problems import pose
from convengine.graph.rounding import balanced, is_exact
from convengine.graph.schedule import Task
from convengine.graph.taps import taps_of
from convengine.graph.tensors import Buffer, Tensor
from convengine.graph.weights import Weights
from convengine.ir.encoding import Encoding
from convengine.ir.formula import Formula, Function, Term
from convengine.ir.tensor import DType, Ints, TensorSpec
from convengine.runtimes import graph_steps as steps
from convengine.runtimes import runtime_for

_RESAMPLED_AXES = 3  # Of one step.
_MIN_LANES = 4  # With fewer channels, vectors of them are not worth a copy.
# (x - centre) * factor + offset.
_NORMALISATION = Term(Function.SUBTRACT, (0, 1)), Term(Function.MULTIPLY, (4, 2)), Term(Function.ADD, (5, 3))
_PRODUCT = Formula(2, (Term(Function.MULTIPLY, (0, 1)),))


class Lowerer:
    """Lowers one network at any size. It keeps what all sizes share."""

    def __init__(self, network: Network, device: str, has_tf32: bool = False) -> None:
        self.device, self._dtype, self._has_tf32 = device, network.dtype, has_tf32
        self.weights: dict[Node, Weights] = {}
        self.wide_biases: set[Node] = set()  # Those that the network's type would round.
        self.network = network.rewritten(self._take_weights)
        self.layouts = Layouts(self.network)
        self.gates = {
            node: gate_of(node.operation)
            for node in self.network.nodes
            if isinstance(node.operation, ops.Excite)
        }
        self._constants: dict[tuple[Node, str, DType], Tensor] = {}

    def _take_weights(self, node: Node, is_private: object) -> Node | None:
        """Leaves a convolution only the shape of its weights, so that their memory can be freed."""
        if not isinstance(conv := node.operation, ops.Conv):
            return None
        node = node.changed(weights=np.broadcast_to(np.zeros((), conv.weights.dtype), conv.weights.shape))
        self.weights[node] = Weights(balanced(conv, self._dtype, has_tf32=self._has_tf32), self.device)
        if conv.bias is not None and not is_exact(conv.bias, self._dtype):
            self.wide_biases.add(node)
        return node

    def lower(self, inputs: Mapping[str, TensorSpec], values: Values) -> tuple[list[Task], list[TensorSpec]]:
        """The tasks and the outputs. The numbered slots hold the inputs, and then the outputs."""
        network, operations = self.network, {}
        shapes: dict[Node, Ints] = {}
        for node in network.nodes:
            operations[node] = node.operation.at(values)
            shapes[node] = self._shape(node, operations[node], [shapes[each] for each in node.inputs])
        given = {name: Tensor(Buffer(slot=slot), inputs[name]) for slot, name in enumerate(inputs)}
        outputs = []
        for slot, (name, node) in enumerate(network.outputs.items(), len(inputs)):
            held = Encoding(dtype=network.integers[name]) if name in network.integers else network.dtype
            outputs.append(
                (node, Tensor.dense(shapes[node], held, self.device, range(len(node.shape)), slot))
            )
        places = {
            node.inputs[0]: output.transposed(inverse(node.operation.axes))
            for node, output in outputs
            if isinstance(node.operation, ops.Transpose)
        }
        placement = Placement(network, self.layouts, shapes, places | dict(outputs), self.device)
        tensors = {node: given[node.name]._replace(encoding=node.encoding) for node in network.inputs}
        for node in network.nodes:
            if node not in tensors:
                lowering = _NodeLowering(self, placement, node, shapes[node])
                tensors[node] = lowering.of(operations[node], *(tensors[each] for each in node.inputs))
        for node, output in outputs:
            placement.copy(node, tensors[node], output)
        return placement.tasks, [output.spec for _, output in outputs]

    def constant(
        self, node: Node, role: str, values: NDArray[Any], order: Ints | None = None, is_wide: bool = False
    ) -> Tensor:
        """One of a node's constants, which is laid out once. A wide one has the accumulator's type."""
        dtype = self._dtype.accumulator if is_wide else self._dtype
        if (tensor := self._constants.get(key := (node, role, dtype))) is None:
            tensor = Tensor.of_constant(values, dtype, self.device, order)
        return self._constants.setdefault(key, tensor)

    def _shape(self, node: Node, operation: ops.Operation, shapes: list[Ints]) -> Ints:
        shape: Any = node.shape_for(operation, shapes)
        if math.prod(filter(None, shape)) * self.network.dtype.itemsize > MAX_TENSOR_BYTES:
            raise ArgumentError(f"{node.label}: its result would have shape {shape}, which no memory holds")
        return tuple(shape)


class _NodeLowering:
    """Appends one node's tasks. Each method returns the node's tensor."""

    def __init__(self, lowerer: Lowerer, placement: Placement, node: Node, shape: Ints) -> None:
        self._lowerer, self._placement, self._node, self._shape = lowerer, placement, node, shape
        self._wish = lowerer.layouts.wishes.get(node)
        self._is_on_cpu = lowerer.device == "cpu"
        self._axes = tuple(range(len(shape)))

    def of(self, operation: Any, *inputs: Tensor) -> Tensor:
        """Lowers the node's operation, which has no expressions, on its inputs' tensors."""
        match operation:
            case ops.Conv():
                return self._conv(operation, dict(zip(operation.roles, inputs, strict=True)))
            case ops.Pointwise(formula):
                y = self._home(self._wish or max(inputs, key=lambda x: x.spec.size).order)
                return self._placement.compute(self._node, formula, self._unrounded(inputs), y)
            case ops.Quantize():
                # An image's few channels make no vectors, and a GPU's kernels read them in any order.
                is_image = not self._is_on_cpu and math.prod(self._shape[1:2]) < _MIN_LANES
                order = inputs[0].order if is_image else self._wish or inputs[0].order
                return self._placement.copy(self._node, inputs[0], self._home(order))
            case ops.Reinterpret(source, target):
                return self._placement.held_as(self._node, inputs[0], source)._replace(encoding=target)
            case ops.Constant(array):
                return self._lowerer.constant(self._node, "y", array, self._wish)
            case ops.Transpose(axes):
                return inputs[0].transposed(axes)
            case ops.Slice():
                view: Any = operation.axis, operation.start, operation.stop, operation.step
                return inputs[0].sliced(*view)
            case ops.Reshape():
                return inputs[0].reshaped(self._shape) or self._reshaping_copy(*inputs)
            case ops.Concat():
                y = self._home(self._wish or inputs[0].order)
                for x, part in zip(inputs, self._placement.parts(self._node, y), strict=True):
                    self._placement.copy(self._node, x, part)
                return y
        if not math.prod(self._shape):
            return self._home(self._axes)
        match operation:
            case ops.Lookup():
                return self._look_up(operation, *inputs)
            case ops.Excite():
                return self._excite(*inputs)
            case ops.Resampling():
                return self._resample(operation, *inputs)
            case ops.Reduce("mean" | "max", axes) if inputs[0].encoding:
                if self._is_on_cpu and axes == self._axes[2:5] == self._axes[2:]:
                    pool = ops.AdaptivePool(operation.reduction == "max", self._shape[2:])
                    return self._resample(pool, *inputs)
                if not self._is_on_cpu and self._node.encoding:
                    return self._reduce(operation, *inputs)
        x = self._placement.held_as(self._node, inputs[0], None)
        match operation:
            case ops.GroupNorm():
                return self._group_norm(operation, x)
            case ops.LayerNorm():
                return self._layer_norm(operation, x)
            case ops.Softmax(axis, is_log):
                return self._row_norm(x, (axis,), "log_softmax" if is_log else "softmax")
        return self._reduce(operation, x)

    def _home(self, order: Ints) -> Tensor:
        return self._placement.home(self._node, order)

    def _look_up(self, lookup: ops.Lookup, x: Tensor) -> Tensor:
        placement, node = self._placement, self._node
        x = placement.held_as(node, x, lookup.source)
        y = self._home(self._wish or x.order)
        order = tuple(sorted(y.order, key=lambda axis: self._shape[axis] > 1))
        splits = [[order[:cut], order[cut:]] for cut in range(max(len(order), 1))]
        groups = next((each for each in splits if x.merged(each) and y.merged(each)), splits[0])
        rows = placement.reading(node, x, groups)
        with placement.writing(node, y, groups) as to:
            placement.add(node, steps.Lookup(to.spec, rows.spec, lookup.table), ("x",), None, x=rows, y=to)
        return y

    def _excite(self, x: Tensor) -> Tensor:
        """A large sample has steps of their own for its means and its product."""
        placement, node, order = self._placement, self._node, channels_last(len(self._shape))
        gate, groups = self._lowerer.gates[node], [(0,), self._axes[2:], (1,)]
        x = self._with_dense_channels(x)
        rows, y = placement.reading(node, x, groups), self._home(order)
        assert x.encoding
        if math.prod(self._shape[1:]) <= steps.MAX_EXCITED_BYTES:
            target = y if y.spec.strides[1] == 1 else placement.temporary(self._shape, order, y.encoding)
            with placement.writing(node, target, groups) as to:
                placement.add(
                    node, steps.Excite(to.spec, rows.spec, x.encoding, gate, y.encoding), x=rows, y=to
                )
            return placement.copy(node, target, y)
        shape = *self._shape[:2], *(1,) * len(self._shape[2:])
        means, gates = (
            placement.temporary(shape, order, each) for each in (gate.means, gate.layers[1].result)
        )
        flat_means, flat_gates = (placement.reading(node, each, groups) for each in (means, gates))
        mean = steps.Reduce(flat_means.spec, rows.spec, "mean", (gate.means, x.encoding))
        placement.add(node, mean, x=rows, y=flat_means)
        placement.add(
            node, steps.Excite(flat_gates.spec, flat_means.spec, gate.means, gate), x=flat_means, y=flat_gates
        )
        return placement.compute(node, _PRODUCT, [x, gates], y)

    def _constants(self, is_wide: bool, **arrays: NDArray[Any] | None) -> dict[str, Tensor]:
        given = ((role, values) for role, values in arrays.items() if values is not None)
        return {
            role: self._lowerer.constant(self._node, role, values, None, is_wide) for role, values in given
        }

    def _unrounded(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The node's inputs, with its constants as they were folded."""
        lowerer = self._lowerer
        return [
            x
            if node.constant is None
            else lowerer.constant(node, "y", node.constant, lowerer.layouts.wishes.get(node), True)
            for node, x in zip(self._node.inputs, inputs, strict=True)
        ]

    def _conv(self, conv: ops.Conv, tensors: dict[str, Tensor]) -> Tensor:
        placement, node = self._placement, self._node
        if conv.w_scale is None:
            tensors = {role: placement.held_as(node, each, None) for role, each in tensors.items()}
        elif self._is_on_cpu:
            tensors = {role: self._with_dense_channels(each) for role, each in tensors.items()}
        for role in tensors.keys() & {"x_scale", "x_shift"}:
            rows = tensors[role]
            if not rows.spec.has_layout(rows.spec.likely_layout):
                rows = placement.copy(node, rows, placement.temporary(rows.spec.shape, self._axes))
            tensors[role] = placement.reading(node, rows, [(0,), self._axes[1:]])
        y = self._home(channels_last(len(self._shape)))
        tensors |= self._constants(False, slope=conv.slope, w_scale=conv.w_scale)
        tensors |= self._constants(node in self._lowerer.wide_biases, bias=conv.bias)
        weights = self._lowerer.weights[node]
        problem, tensors = pose(node, conv, tensors | {"y": y}, weights.bits)
        overwritable = ("side_input",) * ("side_input" in tensors)
        placement.add(node, problem, overwritable, weights, **tensors)
        return y

    def _with_dense_channels(self, x: Tensor) -> Tensor:
        """A CPU's kernels for integers need that, and so does a gate."""
        if x.spec.shape[1] == 1 or x.spec.strides[1] == 1:
            return x
        room = self._placement.temporary(x.spec.shape, channels_last(len(x.spec.shape)), x.encoding)
        return self._placement.copy(self._node, x, room)

    def _reshaping_copy(self, x: Tensor) -> Tensor:
        """The copy has the wished order if that can be seen in x's shape, as when axes are only merged."""
        y = self._home(self._wish or self._axes)
        if not (view := y.reshaped(x.spec.shape)):
            y = self._placement.temporary(self._shape, self._axes, x.encoding)
            view = y.reshaped(x.spec.shape)
        assert view
        self._placement.copy(self._node, x, view)
        return y

    def _group_norm(self, norm: ops.GroupNorm, x: Tensor) -> Tensor:
        placement, node, (samples, channels, *extents) = self._placement, self._node, self._shape
        order = channels_last(len(self._shape))
        if not x.merged(groups := [(0,), self._axes[2:], (1,)]):
            x = placement.copy(node, x, placement.temporary(self._shape, order))
        rows, y = placement.reading(node, x, groups), self._home(order)
        affine = self._constants(True, w=norm.scale, bias=norm.shift)
        if to := y.merged(groups):
            whole = steps.GroupNorm(to.spec, rows.spec, norm.groups, norm.epsilon, norm.activation)
            if runtime_for(x.spec.device).fuses(whole):
                placement.add(node, whole, ("x",), None, x=rows, y=to, **affine)
                return y
        shape = steps.STATISTICS * samples, channels, *(1,) * len(extents)
        statistics = placement.temporary(shape, self._axes, x.spec.dtype.accumulator)
        step = steps.GroupStatistics(rows.spec, norm.groups, norm.epsilon)
        placement.add(node, step, (), None, x=rows, y=statistics, **affine)
        terms = _NORMALISATION + ((norm.activation._replace(arguments=(6,)),) if norm.activation else ())
        planes = [statistics.sliced(0, plane * samples, (plane + 1) * samples) for plane in range(3)]
        return placement.compute(node, Formula(4, terms), [x, *planes], y)

    def _layer_norm(self, norm: ops.LayerNorm, x: Tensor) -> Tensor:
        columns = math.prod(self._shape[-norm.axes :])
        affine = self._constants(True, w=norm.scale, bias=norm.shift)
        for role in {"w", "bias"} - affine.keys():
            affine[role] = Tensor.of_constant(
                np.full(columns, role == "w"), x.spec.dtype.accumulator, x.spec.device
            )
        return self._row_norm(x, self._axes[-norm.axes :], "layer_norm", norm.epsilon, **affine)

    def _row_norm(self, x: Tensor, columns: Ints, kind: str, epsilon: float = 0, **affine: Tensor) -> Tensor:
        groups = [tuple(axis for axis in x.order if axis not in columns), columns]
        rows, y = self._placement.reading(self._node, x, groups), self._home(groups[0] + columns)
        with self._placement.writing(self._node, y, groups) as to:
            step = steps.RowNorm(to.spec, rows.spec, kind, epsilon)
            self._placement.add(self._node, step, ("x",), None, x=rows, y=to, **affine)
        return y

    def _reduce(self, reduce: ops.Reduce, x: Tensor) -> Tensor:
        """The kept axes that lie inside all the reduced ones stay there, as the lanes."""
        order = sorted(x.order, key=lambda axis: x.spec.shape[axis] > 1)
        inner = tuple(itertools.takewhile(lambda axis: axis not in reduce.axes, reversed(order)))[::-1]
        reduced = tuple(axis for axis in order if axis in reduce.axes)
        groups = [tuple(axis for axis in order if axis not in reduced + inner), reduced, inner]
        rows, home = self._placement.reading(self._node, x, groups), self._home(x.order)
        y = self._placement.temporary(self._shape, x.order) if home.encoding and not x.encoding else home
        with self._placement.writing(self._node, y, groups) as to:
            step = steps.Reduce(to.spec, rows.spec, reduce.reduction, (y.encoding, x.encoding))
            self._placement.add(self._node, step, x=rows, y=to)
        return self._placement.copy(self._node, y, home)

    def _resample(self, operation: Any, x: Tensor) -> Tensor:
        placement, node = self._placement, self._node
        is_pool, is_max = (
            isinstance(operation, ops.Pool | ops.AdaptivePool),
            getattr(operation, "is_max", False),
        )
        order = channels_last(len(self._shape)) if is_pool else self._wish or x.order
        blank = -math.inf if is_max else getattr(operation, "value", 0.0)
        if not x.spec.size:
            return placement.compute(
                node, Formula(0, (Term(Function.NUMBER, (), blank),)), [], self._home(order)
            )
        tables = list(taps_of(operation, x.spec.shape, self._shape).items())
        has_lanes = order[-1] not in dict(tables) and self._shape[order[-1]] >= _MIN_LANES
        if has_lanes and not x.has_order(order):
            x = placement.copy(node, x, placement.temporary(x.spec.shape, order, x.encoding))
        home = self._home(order)
        while tables:
            taps, tables = dict(tables[:_RESAMPLED_AXES]), tables[_RESAMPLED_AXES:]
            shape = tuple(self._shape[axis] if axis in taps else n for axis, n in enumerate(x.spec.shape))
            is_direct = not tables and (home.has_order(order) or not has_lanes)
            y = home if is_direct else placement.temporary(shape, order)
            placement.add(
                node, steps.Resample(y.spec, x.spec, taps, is_max, blank, (y.encoding, x.encoding)), x=x, y=y
            )
            x = y
        return placement.copy(node, x, home)
