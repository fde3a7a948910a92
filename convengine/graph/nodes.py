"""A network as nodes that never change. A pass makes new nodes in place of old ones."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import NDArray

from convengine._support.caching import cached
from convengine.errors import ArgumentError, printable
from convengine.graph.extents import Shape
from convengine.graph.operations import Constant, Conv, Input, Operation
from convengine.ir.encoding import Encoding
from convengine.ir.tensor import DType


class Node:
    """One tensor of a graph, with the operation that computes it from other nodes.

    `shape` holds an integer for each extent that is fixed, and an expression for each other. `encoding` says
    which integers hold it, if any do. Its values are always the real numbers that those stand for.
    """

    __slots__ = "__weakref__", "encoding", "inputs", "name", "operation", "shape"

    def __init__(
        self, operation: Operation, inputs: Iterable[Node] = (), name: str = "", shape: Shape | None = None
    ) -> None:
        self.operation = operation
        self.inputs = tuple(inputs)
        self.name = name
        self.shape: Shape = shape or self.shape_for(operation, [each.shape for each in self.inputs])
        self.encoding: Encoding | None = operation.encoding_for(*[each.encoding for each in self.inputs])

    def shape_for(self, operation: Operation, shapes: Iterable[Shape]) -> Shape:
        """The shape that the operation gives, or an error that names this node."""
        try:
            return operation.shape(*shapes)
        except ArgumentError as error:
            raise ArgumentError(f"{self.label}: {error}") from None

    @property
    def label(self) -> str:
        """What a message calls it."""
        return printable(f"{self.operation} {self.name!r}" if self.name else self.operation)

    @property
    def constant(self) -> NDArray[Any] | None:
        """Its value, if that is a constant."""
        return self.operation.array if isinstance(self.operation, Constant) else None

    def changed(self, inputs: Iterable[Node] | None = None, **attributes: Any) -> Node:
        """A node like this one, with other inputs or other attributes of its operation."""
        operation = replace(self.operation, **attributes) if attributes else self.operation
        return Node(operation, self.inputs if inputs is None else inputs, self.name)

    def __repr__(self) -> str:
        return f"Node({self.label}, shape={self.shape})"


# From a node whose inputs have been rewritten, and a test for nodes with one reader, to the node's successor.
Rule = Callable[[Node, Callable[[Node], bool]], Node | None]


@dataclass(frozen=True, eq=False)
class Network:
    """The nodes that some named outputs need."""

    outputs: Mapping[str, Node]
    dtype: DType
    integers: Mapping[str, DType] = field(default_factory=dict)  # The types of the outputs that are such.

    @cached
    def nodes(self) -> list[Node]:
        """All of them, each after its inputs, depth first."""
        done: dict[Node, None] = {}
        pending = [(node, False) for node in reversed(list(self.outputs.values()))]
        while pending:
            node, is_ready = pending.pop()
            if is_ready:
                done[node] = None
            elif node not in done:
                pending += [(node, True), *((each, False) for each in reversed(_in_turn(node)))]
        return list(done)

    @cached
    def inputs(self) -> list[Node]:
        """The nodes that the caller provides."""
        return [node for node in self.nodes if isinstance(node.operation, Input)]

    @cached
    def readers(self) -> Counter[Node]:
        """How many nodes read each node. Each output counts as a reader too."""
        return Counter([*(each for node in self.nodes for each in set(node.inputs)), *self.outputs.values()])

    def rewritten(self, rule: Rule) -> Network:
        """The network with each node, in order, replaced by what the rule gives for it, if anything.

        That must have the node's shape at every size.
        """
        successors: dict[Node, Node] = {}
        readers: Counter[Node] = Counter()

        def is_private(node: Node) -> bool:
            return readers[node] <= 1

        for old in self.nodes:
            inputs = tuple([successors[each] for each in old.inputs])
            node = old if inputs == old.inputs else Node(old.operation, inputs, old.name, old.shape)
            new = rule(node, is_private) or node
            if new is not node:
                _move_readers(node, new, readers)
            successors[old] = new
            readers[new] += self.readers[old]
        if all(successors[node] is node for node in self.outputs.values()):
            return self
        return replace(self, outputs={name: successors[node] for name, node in self.outputs.items()})


def _in_turn(node: Node) -> tuple[Node, ...]:
    """The inputs in the order to compute them.

    A shortcut that narrows its input comes first, so that the other branch can then overwrite that input.
    """
    if isinstance(conv := node.operation, Conv) and "side_input" in conv.roles:
        side = node.inputs[conv.roles.index("side_input")]
        if (
            isinstance(side.operation, Conv)
            and operator.gt(*side.operation.channels)
            and len(side.inputs) == 1
        ):
            return side, *node.inputs
    return node.inputs


def _move_readers(old: Node, new: Node, readers: Counter[Node]) -> None:
    """Counts what a new node reads, and then no longer what only the old one kept alive."""
    pending = [new] if new not in readers else []
    while pending:
        for each in set(pending.pop().inputs):
            pending += [each] * (each not in readers)
            readers[each] += 1
    readers[new] += 1
    pending = [old]
    while pending:
        for each in set(pending.pop().inputs):
            readers[each] -= 1
            pending += [each] * (not readers[each])
    readers[new] -= 1
