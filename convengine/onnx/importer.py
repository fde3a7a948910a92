"""Goes through a model's nodes once, and finds what each is to us."""

from __future__ import annotations

import contextlib
import enum
import heapq
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from convengine._support.caching import cached
from convengine._support.limits import MAX_ONNX_BYTES, MIB
from convengine.errors import ConfigError, brief, printable
from convengine.ir.tensor import DType
from convengine.onnx import inference
from convengine.onnx.calls import Scope
from convengine.onnx.source import Source, subgraphs
from convengine.onnx.translation import STANDARD_DOMAINS, is_folded, translate
from convengine.onnx.values import Declined, Given, Value
from convengine.onnx.weights import frozen
from convengine.onnx.wire import Stored

_COPIES = 8  # How often its own size a stored weight may take, as it is cast, normalised and scaled.
_CONSTANTS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


class Kind(enum.Enum):
    """Who computes a node."""

    SHAPES = enum.auto()  # Whoever needs its results, which follow from shapes.
    OURS = enum.auto()
    FOREIGN = enum.auto()


@dataclass(eq=False)
class Step:
    """A node whose results are not constant. `reads` includes what its subgraphs take from outside."""

    node: onnx.NodeProto
    reads: list[str]
    writes: list[str]
    kind: Kind
    reason: str = ""  # Why it is foreign.


def label_of(node: onnx.NodeProto) -> str:
    """What a message calls a node."""
    return printable(f"{node.op_type[:100]!s} {brief(node.name or next(iter(node.output), ''))}")


class Imported:
    """A model's inputs, outputs and values, and the steps that its outputs need, in order."""

    def __init__(self, source: Source, device: str = "cpu") -> None:
        self.device = device
        self._source, self.label, self.model = source, source.label, source.model
        graph = self.model.graph
        self.values: dict[str, Value] = {}
        self.outputs = [each.name for each in graph.output]
        self._declared = {each.name: each.type for each in (*graph.value_info, *graph.output)}
        self._steps: list[Step] = []
        self._spare_bytes = MAX_ONNX_BYTES  # For the constants that are computed. Stored ones add to it.
        with self._blaming():
            self._read_constants(source.initializers, graph.sparse_initializer)
            self.inputs = self._read_inputs()
            self.scope = Scope(self._dtype(), self._opset(), self.values)
            for name, value in self.inputs.items():
                if value.shape is not None and value.dtype is not None:
                    with contextlib.suppress(Declined):
                        self.scope.node(name, may_be_integers=True)
            for function in self.model.functions:
                source.weights.embed(function)
            self._import(graph.node, self.outputs)
        self.steps = self._live_steps()

    @contextlib.contextmanager
    def _blaming(self, node: onnx.NodeProto | None = None) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            place = self.label if node is None else f"{self.label}, node {label_of(node)}"
            raise ConfigError(f"{place}: {printable(error)}") from error

    def _opset(self) -> int:
        for each in self.model.opset_import:
            if each.domain in STANDARD_DOMAINS:
                return int(each.version)
        if any(node.domain in STANDARD_DOMAINS for node in self.model.graph.node):
            raise ValueError("it does not say which opset it uses")
        return 0

    def _dtype(self) -> np.dtype[Any]:
        """The type of our graph: that of the convolutions' weights, or else of an input or a constant."""
        convolutions = (node for node in self.model.graph.node if node.op_type in ("Conv", "ConvTranspose"))
        weights = [self.values.get(name) for node in convolutions for name in node.input[1:2]]
        dtypes = (
            getattr(each, "dtype", None) for each in (*weights, *self.inputs.values(), *self.values.values())
        )
        known = [each for each in DType if self.device != "cpu" or each.accumulator is each]
        return DType(next((str(each) for each in dtypes if str(each) in known), "float32")).numpy

    def _define(self, name: str, value: Value) -> None:
        if name in self.values or not isinstance(name, str):
            raise ValueError(f"the name {brief(name)} is defined twice, or is not text")
        self.values[name] = value

    def _read_constants(self, initializers: Iterable[Stored], sparse: Iterable[Any]) -> None:
        for stored in initializers:
            self._define(stored.tensor.name, array := self._source.weights.read(stored))
            self._spare_bytes += _COPIES * array.nbytes
        for each in sparse:
            self._define(each.values.name, array := self._source.weights.read_sparse(each))
            self._charge([array])

    def _charge(self, values: Iterable[Value]) -> None:
        self._spare_bytes -= sum(
            each.nbytes
            for each in values
            if isinstance(each, np.ndarray)
            and (each.base is None or getattr(each, "integers", None) is not None)
        )
        if self._spare_bytes < 0:
            raise ValueError(
                f"the constants that it computes are past the limit of {MAX_ONNX_BYTES // MIB} MiB"
            )

    def _read_inputs(self) -> dict[str, Given]:
        constants, inputs = set(self.values), {}
        for each in self.model.graph.input:
            if each.name not in constants:
                inputs[each.name] = value = inference.given(each.type)
                if value.dtype is None and value.type is None:
                    raise ValueError(f"its input {brief(each.name)} has no type")
                self._define(each.name, value)
        return inputs

    def _import(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> None:
        reads = [_reads(node) for node in nodes]
        needed = {*outputs, *(name for names in reads for name in names)}
        for index in _order(nodes, reads, self.values):
            with self._blaming(node := nodes[index]):
                for name, value in zip(node.output, self._results(node, reads[index], needed), strict=False):
                    if name:
                        self._define(name, value)
        if missing := [name for name in outputs if name not in self.values]:
            raise ValueError(f"no node computes the output {brief(missing[0])}")

    def _results(self, node: onnx.NodeProto, reads: list[str], needed: set[str]) -> Sequence[Value]:
        is_standard, reason = node.domain in STANDARD_DOMAINS, ""
        if is_standard and node.op_type == "Constant" and (constant := self._constant(node)) is not None:
            return [constant]
        if is_standard and node.op_type == "If" and self._inline(node):
            return []
        if node.op_type == "ConstantOfShape":
            self._source.weights.embed(node)
        values: Sequence[Value]
        try:
            values = translate(node, self.scope, needed)
            self._charge(each for each in values if not any(each is self.values[name] for name in reads))
            kind = Kind.SHAPES if is_folded(values) else Kind.OURS
        except Declined as declined:
            self._source.weights.embed(node)
            values = inference.results_of(node, reads, self.scope, self.model, self._declared)
            kind, reason = Kind.FOREIGN, printable(declined)
        if not all(isinstance(value, np.ndarray) for value in values):
            writes = [name for name in node.output[: len(values)] if name]
            self._steps.append(Step(node, reads, writes, kind, reason))
        return values

    def _constant(self, node: onnx.NodeProto) -> Value | None:
        if len(node.attribute) != 1 or len(node.output) != 1:
            raise ValueError("expected one attribute and one output")
        attribute = node.attribute[0]
        if attribute.name == "value":
            return self._source.weights.read(Stored(attribute.t))
        if attribute.name == "sparse_value":
            return self._source.weights.read_sparse(attribute.sparse_tensor)
        dtype = _CONSTANTS.get(attribute.name)
        return frozen(np.array(onnx.helper.get_attribute_value(attribute), dtype)) if dtype else None

    def _inline(self, node: onnx.NodeProto) -> bool:
        """Imports the branch that an If takes, if its condition is constant and its names are its own."""
        condition = self.values.get(next(iter(node.input), ""))
        if not isinstance(condition, np.ndarray):
            return False
        taken = "then_branch" if condition.item() else "else_branch"
        branch = next((each.g for each in node.attribute if each.name == taken), None)
        if branch is None or len(branch.output) != len(node.output):
            raise ValueError(f"expected a {taken} with {len(node.output)} outputs")
        if any(name in self.values or name in self._outer_names for name in _defined(branch)):
            return False
        self._read_constants(map(Stored, branch.initializer), branch.sparse_initializer)
        pairs = [(inner.name, name) for inner, name in zip(branch.output, node.output, strict=True) if name]
        copies = [onnx.helper.make_node("Identity", [inner], [name]) for inner, name in pairs]
        self._import([*branch.node, *copies], [name for _, name in pairs])
        return True

    @cached
    def _outer_names(self) -> set[str]:
        return _defined(self.model.graph)

    def _live_steps(self) -> list[Step]:
        live, steps = set(self.outputs), []
        for step in reversed(self._steps):
            if any(name in live and not isinstance(self.values[name], np.ndarray) for name in step.writes):
                live.update(step.reads)
                steps.append(step)
        for name in self.values.keys() - live:
            if isinstance(self.values[name], np.ndarray):
                del self.values[name]
        return steps[::-1]


def _defined(graph: onnx.GraphProto) -> set[str]:
    names = [each.name for each in (*graph.input, *graph.initializer)]
    names += [each.values.name for each in graph.sparse_initializer]
    return {*names, *(name for node in graph.node for name in node.output)} - {""}


def _reads(node: onnx.NodeProto) -> list[str]:
    names = list(node.input)
    for graph in subgraphs(node):
        inner = [
            *(name for each in graph.node for name in _reads(each)),
            *(each.name for each in graph.output),
        ]
        own = _defined(graph)
        names += [name for name in inner if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def _order(nodes: Sequence[Any], reads: Sequence[list[str]], known: Container[str]) -> list[int]:
    """The nodes' indices, each after those that it reads, and otherwise as in the file."""
    waiting: defaultdict[str, list[int]] = defaultdict(list)
    counts = [0] * len(nodes)
    for index, names in enumerate(reads):
        for name in names:
            if name not in known:
                waiting[name].append(index)
                counts[index] += 1
    ready, order = [index for index, count in enumerate(counts) if not count], []
    while ready:
        order.append(index := heapq.heappop(ready))
        for name in nodes[index].output:
            for reader in waiting.pop(name, ()):
                counts[reader] -= 1
                if not counts[reader]:
                    heapq.heappush(ready, reader)
    if waiting:
        written = {name for node in nodes for name in node.output}
        name = next((name for name in waiting if name not in written), next(iter(waiting)))
        cause = "which lies on or after a cycle" if name in written else "which nothing defines"
        raise ValueError(f"node {label_of(nodes[waiting[name][0]])} reads {brief(name)}, {cause}")
    return order
