"""Finds each node's tensor its memory, and copies a tensor where a step needs another layout."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from convengine.graph.layouts import Layouts
from convengine.graph.nodes import Network, Node
from convengine.graph.schedule import Task
from convengine.graph.tensors import Tensor
from convengine.graph.weights import Weights
from convengine.ir.encoding import Encoding
from convengine.ir.formula import Formula
from convengine.ir.tensor import DType, Ints
from convengine.runtimes.graph_steps import SOURCE_ROLES, Pointwise

Groups = Sequence[Sequence[int]]


class Placement:
    """The tasks so far of a network at one size. `outputs` has the caller's array for some of its nodes."""

    def __init__(
        self,
        network: Network,
        layouts: Layouts,
        shapes: Mapping[Node, Ints],
        outputs: Mapping[Node, Tensor],
        device: str,
    ) -> None:
        self._device = device
        self.tasks: list[Task] = []
        self._network, self._layouts, self._shapes, self._outputs = network, layouts, shapes, outputs
        self._homes: dict[Node, Tensor] = {}

    def temporary(self, shape: Ints, order: Sequence[int], held: DType | Encoding | None = None) -> Tensor:
        """A new tensor in the arena, by default of the network's type."""
        return Tensor.dense(shape, held or self._network.dtype, self._device, order)

    def home(self, node: Node, order: Ints) -> Tensor:
        """Where a node that would write its axes in `order` is to write them.

        That is its place in an output or in a concat, unless another reader would then get another order.
        """
        if node not in self._homes:
            place = self._outputs.get(node)
            if place is None and (concat := self._layouts.hosts.get(node)):
                whole = self.home(concat, self._layouts.wishes.get(concat, order))
                place = self.parts(concat, whole)[concat.inputs.index(node)]
            fits = place and (self._network.readers[node] == 1 or place.has_order(order))
            if not (place and fits and place.encoding == node.encoding):
                place = self.temporary(self._shapes[node], order, node.encoding)
            self._homes[node] = place
        return self._homes[node]

    def parts(self, concat: Node, whole: Tensor) -> list[Tensor]:
        """The slice of a concat's result that each of its inputs fills."""
        operation: Any = concat.operation
        parts, start = [], 0
        for source in concat.inputs:
            parts.append(
                whole.sliced(operation.axis, start, start := start + self._shapes[source][operation.axis])
            )
        return parts

    def add(
        self,
        node: Node,
        work: Any,
        overwritable: tuple[str, ...] = (),
        weights: Weights | None = None,
        **tensors: Tensor,
    ) -> None:
        """Appends a task, unless it has nothing to write."""
        if tensors["y"].spec.size:
            self.tasks.append(Task(node, work, tensors, overwritable, weights))

    def compute(self, node: Node, formula: Formula, sources: Sequence[Tensor], y: Tensor) -> Tensor:
        """Appends the task that writes a formula of the sources to `y`."""
        roles = SOURCE_ROLES[: len(sources)]
        encodings = tuple([each.encoding for each in (y, *sources)])
        step = Pointwise(y.spec, tuple([each.spec for each in sources]), formula, encodings)
        self.add(node, step, roles, None, y=y, **dict(zip(roles, sources, strict=True)))
        return y

    def copy(self, node: Node, x: Tensor, y: Tensor) -> Tensor:
        """Appends a copy, unless the tensor has been written in that place."""
        return y if x == y else self.compute(node, Formula(), [x], y)

    def held_as(self, node: Node, x: Tensor, encoding: Encoding | None) -> Tensor:
        """The tensor itself, or a copy of it, in those integers or in floats."""
        return (
            x
            if x.encoding == encoding
            else self.copy(node, x, self.temporary(x.spec.shape, x.order, encoding))
        )

    def reading(self, node: Node, x: Tensor, groups: Groups) -> Tensor:
        """`x.merged(groups)`, of a copy if x itself has no such view."""
        view = x.merged(groups) or self.copy(node, x, self._mergeable(x, groups)).merged(groups)
        assert view
        return view

    @contextlib.contextmanager
    def writing(self, node: Node, y: Tensor, groups: Groups) -> Iterator[Tensor]:
        """`y.merged(groups)` for the block's task to write, or a tensor that is then copied to y."""
        target = y if y.merged(groups) else self._mergeable(y, groups)
        yield self.reading(node, target, groups)
        self.copy(node, target, y)

    def _mergeable(self, like: Tensor, groups: Groups) -> Tensor:
        return self.temporary(like.spec.shape, [axis for group in groups for axis in group], like.encoding)
