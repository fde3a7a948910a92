"""One ONNX node as its translation sees it: checked attributes, and inputs in the form that it needs."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

from convengine._support.limits import MAX_RANK
from convengine.errors import brief
from convengine.graph.builder import Graph
from convengine.graph.extents import Expression, Extent, Shape
from convengine.graph.nodes import Node
from convengine.onnx.values import BYTES, Declined, Given, Integers, Stretched, Symbolic, Value

_Kind = onnx.AttributeProto
_REQUIRED: Any = object()


class Scope:
    """A graph under construction, and the values that its nodes may read."""

    def __init__(self, dtype: np.dtype[Any], opset: int, values: MutableMapping[str, Value]) -> None:
        self.graph, self.dtype, self.opset, self.values = Graph(dtype), dtype, opset, values
        self.inputs: dict[str, Node] = {}
        self.extents: set[Expression] = set()  # Of tensors, and so never negative.

    def dtype_of(self, value: Value) -> np.dtype[Any] | None:
        """The type of a value's elements, if that is known."""
        base = value.base if isinstance(value, Stretched) else value
        return self.dtype if isinstance(base, Node) else base.dtype

    def integer_type(self, value: Value) -> np.dtype[Any] | None:
        """The value's type if it is of 8-bit integers, and the graph can hold those."""
        dtype = self.dtype_of(value)
        return dtype if dtype is not None and dtype in BYTES and self.dtype == np.float32 else None

    def node(self, name: str, may_be_integers: bool = False) -> Node:
        """The named value as a node of the graph."""
        value = self.values[name]
        if (dtype := self.dtype_of(value)) is None or value.shape is None:
            raise Declined("the type or rank of an input is not known")
        if dtype != self.dtype and not (may_be_integers and self.integer_type(value) is not None):
            raise Declined(f"it works on {dtype}")
        if len(value.shape) > MAX_RANK:
            raise Declined(f"an input has more than {MAX_RANK} axes")
        if isinstance(value, Symbolic):
            raise Declined("it computes with the value of an extent")
        if isinstance(value, Given):
            if name not in self.inputs:
                self.inputs[name] = self.graph.input(name, value.shape, dtype)  # type: ignore[arg-type]
            return self.inputs[name]
        if isinstance(value, Integers):
            return value.node
        if isinstance(value, Stretched):
            return self._written_out(value)
        return value if isinstance(value, Node) else self.graph.constant(value)

    def _written_out(self, value: Stretched) -> Node:
        rank, graph = len(value.shape), self.graph
        have = (1,) * (rank - len(value.base.shape)) + tuple(value.base.shape)
        pads = [(0, 0 if old == new else new - 1) for old, new in zip(have, value.shape, strict=True)]
        ones = graph.pad(graph.constant(np.ones((1,) * rank)), pads, value=1.0)
        return graph.elementwise("multiply", value.base, ones)


class Call:
    """A node in a scope. Its methods raise ValueError for a bad node, and Declined for one not ours."""

    def __init__(self, node: onnx.NodeProto, scope: Scope) -> None:
        self.scope, self.graph, self.opset = scope, scope.graph, scope.opset
        self.op, self.names, self.outputs = node.op_type, list(node.input), list(node.output)
        self._attributes = {each.name: each for each in node.attribute}
        self.takes_integers = False
        self.unread = set(self._attributes)  # Any that is left may have a meaning that we do not know.

    def on(self, op: str, *values: Value | None) -> Call:
        """A call of another operator on other inputs, with this one's attributes."""
        other, named = (
            copy.copy(self),
            {f"\0{index}": each for index, each in enumerate(values) if each is not None},
        )
        other.op, other.scope = op, copy.copy(self.scope)
        other.scope.values = ChainMap(named, self.scope.values)
        other.names = [name * (name in named) for name in map("\0{}".format, range(len(values)))]
        return other

    def ignore(self, *names: str) -> None:
        """Notes that those attributes make no difference."""
        self.unread.difference_update(names)

    def attribute(self, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """The value of an attribute of that AttributeProto.AttributeType."""
        if (found := self._attributes.get(name)) is None:
            if default is _REQUIRED:
                raise ValueError(f"its attribute {name} is missing")
            return default
        if found.type != kind:
            raise ValueError(f"its attribute {name} is not of type {_Kind.AttributeType.Name(kind)}")
        self.unread.discard(name)
        return onnx.helper.get_attribute_value(found)

    def integer(self, name: str, default: Any = _REQUIRED) -> int:
        """An attribute that is an integer."""
        return self.attribute(name, _Kind.INT, default)  # type: ignore[no-any-return]

    def integers(self, name: str, default: Any = _REQUIRED) -> list[int]:
        """An attribute that is a list of integers."""
        return self.attribute(name, _Kind.INTS, default)  # type: ignore[no-any-return]

    def real(self, name: str, default: Any = _REQUIRED) -> float:
        """An attribute that is a real number."""
        return self.attribute(name, _Kind.FLOAT, default)  # type: ignore[no-any-return]

    def choice(self, name: str, *choices: str) -> str:
        """An attribute that is a word. The first choice is the default, and any other word is declined."""
        word: str = self.attribute(name, _Kind.STRING, b"").decode(errors="replace") or choices[0]
        if word not in choices:
            raise Declined(f"its {name} is {brief(word)}")
        return word

    def has(self, index: int) -> bool:
        """Whether that input is given."""
        return index < len(self.names) and bool(self.names[index])

    def value(self, index: int) -> Value:
        """An input, of whatever kind."""
        if not self.has(index):
            raise ValueError(f"its input {index} is missing")
        return self.scope.values[self.names[index]]

    def shape(self, index: int = 0) -> Shape:
        """An input's shape."""
        if (shape := self.value(index).shape) is None:
            raise Declined("the rank of an input is not known")
        return shape

    def tensor(self, index: int = 0) -> Node:
        """An input as a node of the graph."""
        self.value(index)
        return self.scope.node(self.names[index], self.takes_integers)

    def is_constant(self, index: int) -> bool:
        """Whether that input is a constant, or is left out."""
        return not self.has(index) or isinstance(self.value(index), np.ndarray)

    def constant(self, index: int, role: str) -> NDArray[Any]:
        """An input that we take only as a constant."""
        if not isinstance(value := self.value(index), np.ndarray):
            raise Declined(f"its {role} is not constant")
        return value

    def extents(self, index: int, role: str) -> list[Extent]:
        """An input of integers that follow from shapes."""
        if not isinstance(value := self.value(index), np.ndarray | Symbolic):
            raise Declined(f"its {role} depends on the values of tensors")
        if value.dtype.kind not in "iu" or len(value.shape) > 1:
            raise ValueError(
                f"its {role} is {value.dtype} of shape {value.shape}; expected a list of integers"
            )
        return (value.items if isinstance(value, Symbolic) else value).reshape(-1).tolist()  # type: ignore[no-any-return]

    def fixed(self, index: int, role: str) -> list[int]:
        """An input of constant integers."""
        self.constant(index, role)
        return self.extents(index, role)  # type: ignore[return-value]

    def listed(self, name: str, index: int) -> list[int]:
        """Constant integers that older opsets give as an attribute, and newer ones as an input, if at all."""
        return self.fixed(index, name) if self.has(index) else self.integers(name, [])


def axis_in(axis: int, rank: int) -> int:
    """An axis that may count from the end, as one that counts from the start."""
    if not -rank <= axis < rank:
        raise ValueError(f"it names axis {axis} of {rank} axes")
    return axis % rank


def axes_in(axes: Sequence[int], rank: int) -> list[int]:
    """Distinct axes that may count from the end."""
    found = [axis_in(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise ValueError(f"its axes {brief(axes)} repeat")
    return found


Translation: TypeAlias = Callable[[Call], Value | Sequence[Value]]


class Table(dict[str, Translation]):
    """Translations by the name of their operator."""

    def of(self, *operators: str) -> Callable[[Translation], Translation]:
        """A decorator that enters a function for those operators."""

        def enter(function: Translation) -> Translation:
            self.update(dict.fromkeys(operators, function))
            return function

        return enter
