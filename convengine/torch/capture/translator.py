"""Builds one graph from nodes of a captured one."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from convengine.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from convengine.graph.builder import Graph
from convengine.graph.nodes import Node
from convengine.torch.capture.calls import (
    example,
    is_plain,
    is_pure,
    label_of,
    name_of,
    records_gradient,
    tensors_in,
)
from convengine.torch.capture.constants import Constants
from convengine.torch.capture.sizes import Sizes
from convengine.torch.capture.translations import TRANSLATIONS, Site


class Translator:
    """Translates nodes of one type and device. A tensor that is neither translated nor constant is a feed."""

    def __init__(
        self, dtype: torch.dtype, constants: Constants, symbols: dict[sympy.Symbol, fx.Node]
    ) -> None:
        self.graph = Graph(dtype)
        self.sizes = Sizes(symbols)
        self.values: dict[fx.Node, Any] = {}
        self.feeds: dict[Node, fx.Node] = {}
        self._wide = torch.promote_types(dtype, torch.float32)
        self._constants = constants
        self._inputs: dict[fx.Node, Node] = {}

    def add(self, node: fx.Node) -> None:
        """Translates a node, or raises UnsupportedError with the reason."""
        require_translatable(node, self._constants)
        value, translation = example(node), TRANSLATIONS[name_of(node)]
        shape = value.shape if isinstance(value, Tensor) else [each.shape for each in value]
        self.graph._scope = label_of(node)
        try:
            args: Any = (Site(self.graph, self.sizes.of(shape)), *fx.map_arg(node.args, self._argument))
            kwargs = {name: fx.map_arg(each, self._argument) for name, each in node.kwargs.items()}
            self.values[node] = translation(*args, **kwargs)
        except (ArgumentError, ArgumentTypeError) as error:
            raise UnsupportedError(f"a graph refuses it: {error}") from None
        except (TypeError, IndexError) as error:  # PyTorch takes arguments in many forms.
            raise UnsupportedError(f"a graph's node has other arguments: {error}") from None

    def feed(self, node: fx.Node) -> Node:
        """The graph's input for a tensor."""
        if node not in self._inputs:
            self._inputs[node] = self.graph.input(node.name, self.sizes.of(example(node).shape))
            self.feeds[self._inputs[node]] = node
        return self._inputs[node]

    def _argument(self, node: fx.Node) -> Any:
        value = example(node)
        if node in self.values:
            return self.values[node]
        if isinstance(value, Tensor):
            if node not in self._constants:
                return self.feed(node)
            array = self._constants.take(node).to("cpu", self._wide).numpy()
            array.flags.writeable = False  # So that the graph does not copy it again.
            return array
        if isinstance(value, torch.SymInt | torch.Size | int):
            return self.sizes.of(value)
        raise UnsupportedError("one of its arguments is known only when it runs")


def require_translatable(node: fx.Node, constants: Container[fx.Node] = ()) -> None:
    """Raises UnsupportedError if no graph holds the node, whatever its arguments' values.

    `constants` may have another floating-point type than the result, as weights do under autocast.
    """
    if name_of(node) not in TRANSLATIONS:
        raise UnsupportedError("a graph has no such node")
    if not is_pure(node):
        raise UnsupportedError("it writes to memory that something else reads, or has several results")
    if records_gradient(node):
        raise UnsupportedError("its gradient is needed")
    tensors = tensors_in([example(each) for each in (node, *node.all_input_nodes)])
    if not all(map(is_plain, tensors)):
        raise UnsupportedError("one of its tensors is empty or not dense")
    typed = tensors_in([example(each) for each in (node, *node.all_input_nodes) if each not in constants])
    is_real = all(each.is_floating_point() for each in tensors)
    if (
        len({each.device for each in tensors}) != 1
        or len({each.dtype for each in (typed if is_real else tensors)}) != 1
    ):
        raise UnsupportedError("its tensors differ in type or device")
