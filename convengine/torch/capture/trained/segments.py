"""Replaces the nodes of consecutive layers by one call of a Segment."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from convengine.engine import Engine
from convengine.torch.capture.calls import example, is_pure, name_of, reads_tensors
from convengine.torch.capture.trained.nodes import layer_of, mark, paste_definition
from convengine.torch.capture.translations import VIEWS
from convengine.torch.training.convolutions import Convolution, doubling_weights
from convengine.torch.training.norms import Scaling
from convengine.torch.training.recorded import Recorded
from convengine.torch.training.segment import Segment, Step

_WEIGHTS = slice(1, 3)  # Of a convolution's operands.


def replace_layers(graph: fx.Graph, engine: Engine | None) -> None:
    """Rewrites the graph. A segment stays open until another node reads from it, or may have an effect."""
    members: dict[fx.Node, None] = {}
    for node in list(graph.nodes):
        if members and not (_can_join if layer_of(node) else _can_go_first)(node, members):
            _replace(list(members), node, engine)
            members.clear()
        if layer_of(node):
            members[node] = None


def _can_join(node: fx.Node, members: dict[fx.Node, None]) -> bool:
    """A segment has one device, and has its convolutions' weights from the start.

    Autograd must see the readers of what the model returns, for the sake of its hooks and its gradient.
    """
    is_returned = (
        any(user.op == "output" for user in each.users) for each in node.all_input_nodes if each in members
    )
    has_weights = all(each not in members for each in _weights_of(node))
    return (
        example(next(iter(members), node)).device == example(node).device
        and has_weights
        and not any(is_returned)
    )


def _can_go_first(node: fx.Node, members: dict[fx.Node, None]) -> bool:
    """Whether another node may run before the layers that precede it, which may move running statistics."""
    if any(each in members for each in node.all_input_nodes):
        return False
    is_safe = not (reads_tensors(node) and any(each.meta["has_effect"] for each in members))
    return node.target is doubling_weights or (is_pure(node) and is_safe)


def _weights_of(node: fx.Node) -> list[Any]:
    return list(filter(None, node.args[_WEIGHTS])) if isinstance(layer_of(node), Convolution) else []


def _replace(members: list[fx.Node], before: fx.Node, engine: Engine | None) -> None:
    graph, inside = before.graph, set(members)
    inputs = list(
        dict.fromkeys(each for node in members for each in node.all_input_nodes if each not in inside)
    )
    outputs = [node for node in members if not inside.issuperset(node.users)]
    table = _Table(inputs, members, outputs)
    recorded = Recorded(
        Segment(table.steps, table.rest, [table.slots[node] for node in outputs], table.casts),
        _definition(inputs, members, outputs),
        [slot for slot, node in enumerate(inputs) if any(member.args[0] is node for member in members)],
        [slot for slot, node in enumerate(inputs) if _may_be_written(node)],
        example(members[0]).device,
        engine,
    )
    with graph.inserting_before(before):
        call = mark(graph.call_function(recorded.run, tuple(inputs)), None)
        call.meta["is_segment"] = True
        for index, node in enumerate(outputs):
            result = mark(graph.call_function(operator.getitem, (call, index)), example(node))
            node.replace_all_uses_with(result, lambda user: user not in inside)
    for node in reversed(members):
        graph.erase_node(node)


def _may_be_written(node: fx.Node) -> bool:
    """Whether a value is no tensor, or something other than its known readers has access to its memory."""
    is_private = all(
        "kind" in each.meta or (is_pure(each) and name_of(each) not in VIEWS) for each in (node, *node.users)
    )
    return not (isinstance(example(node), Tensor) and is_private)


class _Table:
    """Gives each of a segment's values a slot, and makes its steps."""

    def __init__(self, inputs: list[fx.Node], members: list[fx.Node], outputs: list[fx.Node]) -> None:
        self.slots: dict[object, int] = {node: slot for slot, node in enumerate(inputs)}
        self.rest: list[Any] = []
        self.casts: dict[tuple[torch.dtype, torch.dtype], list[tuple[int, int]]] = {}
        self._first = len(inputs)
        operands = []
        for node in members:
            operands.append(tuple(self._operand(node, place) for place in range(len(node.args))))
            self.slots[node] = self._new(None)
        last_uses = {slot: index for index, own in enumerate(operands) for slot in own}
        for node in outputs:
            last_uses.pop(self.slots[node], None)
        self.steps = [
            Step(
                node.meta["layer"],
                own,
                self.slots[node],
                tuple(slot for slot in own if last_uses.get(slot) == index),
                _joins(node, members),
                _source(node, members),
            )
            for index, (node, own) in enumerate(zip(members, operands, strict=True))
        ]

    def _new(self, value: object) -> int:
        self.rest.append(value)
        return self._first + len(self.rest) - 1

    def _operand(self, node: fx.Node, place: int) -> int:
        value, dtype = node.args[place], example(node).dtype
        if not isinstance(value, fx.Node):
            return self._new(value)
        if value in _weights_of(node) and place in range(3)[_WEIGHTS] and example(value).dtype is not dtype:
            self.casts.setdefault((example(value).dtype, dtype), []).append(
                (self.slots[value], slot := self._new(None))
            )
            return slot
        return self.slots[value]


def _joins(node: fx.Node, members: list[fx.Node]) -> bool:
    """Not if the layer that made x adds its gradients, or if one of those may be on a side stream."""
    x: Any = node.args[0]
    if x in members:
        return not x.meta["layer"].adds_gradients
    return not any(x in _weights_of(user) for user in x.users)


def _source(node: fx.Node, members: list[fx.Node]) -> int | None:
    """A gate whose result only this convolution reads. Its inputs are saved, so that need not be."""
    x: Any = node.args[0]
    gate, conv = layer_of(x), layer_of(node)
    if not (
        isinstance(gate, Scaling) and isinstance(conv, Convolution) and gate.needed[2] and conv.needed[1]
    ):
        return None
    is_plain = x.args[1] is None and len(x.users) == 1 and example(x).dtype is example(node).dtype
    return members.index(x) if is_plain else None


def _definition(inputs: list[fx.Node], members: list[fx.Node], outputs: list[fx.Node]) -> Any:
    graph = fx.Graph()
    twins: dict[fx.Node, Any] = {node: graph.placeholder(node.name) for node in inputs}
    for node in members:
        twins[node] = paste_definition(node, graph, twins.__getitem__)
    graph.output([twins[node] for node in outputs])
    module = functools.cache(lambda: fx.GraphModule({}, graph))  # Most are never run.

    def define(*values: Any) -> Sequence[Tensor]:
        results: Sequence[Tensor] = module().forward(*values)
        return results

    return define
