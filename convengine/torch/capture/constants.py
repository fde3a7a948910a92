"""Computes the nodes of a captured graph that depend only on weights."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from convengine.errors import UnsupportedError
from convengine.torch.capture.calls import (
    ancestors,
    example,
    is_plain,
    is_pure,
    name_of,
    records_gradient,
    tensors_in,
    with_bases,
)
from convengine.torch.capture.quantized import QUANTIZED_NAMESPACE


class _WithoutEffects(TorchDispatchMode):
    """Raises before an operator that draws random numbers, writes to a tensor or is not PyTorch's own."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A batch norm's schema does not say that it updates the statistics that it is given.
        updates = "batch_norm" in func.__name__ and isinstance(args[3], Tensor) and args[5] is True
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if (
            updates
            or is_random
            or func._schema.is_mutable
            or func.namespace not in ("aten", QUANTIZED_NAMESPACE)
        ):
            raise UnsupportedError(f"{func} has an effect")
        return func(*args, **(kwargs or {}))


class Constants:
    """The values of a graph's constant nodes.

    A tensor is not constant if anything that may write to it reads it, or an alias of it.
    """

    def __init__(self, graph: fx.Graph, inputs: Mapping[fx.Node, Any], weights: Collection[fx.Node]) -> None:
        self.used: set[fx.Node] = set()  # The weights that the values which were taken depend on.
        self._weights = set(weights)
        self._values: dict[fx.Node, Any] = {node: inputs[node] for node in weights}
        suspects: set[fx.Node] = set()
        for node in graph.nodes:
            if node.op not in ("placeholder", "output") and not self._evaluate(node) and not is_pure(node):
                suspects.update(node.all_input_nodes)
        suspects = with_bases(graph, suspects)
        # The inputs that may be written.
        self.suspects = {node for node in suspects & inputs.keys() if is_plain(example(node))}
        values = [*(inputs[node] for node in self.suspects), *(self._values.get(node) for node in suspects)]
        exposed = _storages(values)
        for node in graph.nodes:
            if node in self and (
                _storages(self._values[node]) & exposed
                or not all(map(self.__contains__, node.all_input_nodes))
            ):
                del self._values[node]

    def __contains__(self, node: object) -> bool:
        return node in self._values

    def take(self, node: fx.Node) -> Tensor:
        """A copy of a constant tensor."""
        self.used |= ancestors(node) & self._weights
        copy: Tensor = self._values[node].detach().clone()
        return copy

    def _evaluate(self, node: fx.Node) -> bool:
        expected = tensors_in(example(node))
        if not (name_of(node) or node.target is getattr) or not expected or not all(map(is_plain, expected)):
            return False
        if records_gradient(node) or not all(each in self for each in node.all_input_nodes):
            return False
        args: Any = fx.map_arg(node.args, self._values.__getitem__)
        kwargs: Any = fx.map_arg(node.kwargs, self._values.__getitem__)
        target: Any = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
        with contextlib.suppress(UnsupportedError), _WithoutEffects():  # type: ignore[no-untyped-call]
            value = target(*args, **kwargs)
            # Under autocast, the call itself gives another type.
            if [each.dtype for each in tensors_in(value)] == [each.dtype for each in expected]:
                self._values[node] = value
        return node in self


def _storages(value: Any) -> set[int]:
    return {each.untyped_storage()._cdata for each in tensors_in(value)}
