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
from convengine.torch.capture.quantized import BYTES, DEQUANTIZE, DEQUANTIZE_CHANNELS, QUANTIZE, weights_of
from convengine.torch.capture.sizes import Sizes
from convengine.torch.capture.translations import TRANSLATIONS, Site

NEEDS_GRADIENT = "its gradient is needed"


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
            value = example(node)
            self._inputs[node] = self.graph.input(node.name, self.sizes.of(value.shape), integer_type(value))
            self.feeds[self._inputs[node]] = node
        return self._inputs[node]

    def _has_bytes(self, node: fx.Node) -> bool:
        return (
            example(node).dtype is self._wide is torch.float32
            and example(node.all_input_nodes[0]).dtype in BYTES
        )

    def _argument(self, node: fx.Node) -> Any:
        value = example(node)
        if node in self.values:
            return self.values[node]
        if isinstance(value, Tensor):
            if node not in self._constants:
                return self.feed(node)
            if name_of(node) in (DEQUANTIZE, DEQUANTIZE_CHANNELS) and self._has_bytes(node):
                return weights_of(name_of(node), [*fx.map_arg(node.args, self._constants.take)])
            array = self._constants.take(node).to("cpu", self._wide).numpy()
            array.flags.writeable = False  # So that the graph does not copy it again.
            return array
        if isinstance(value, torch.SymInt | torch.Size | int):
            return self.sizes.of(value)
        raise UnsupportedError("one of its arguments is known only when it runs")


def integer_type(value: Tensor) -> torch.dtype | None:
    """The tensor's type, if it is of a graph's integers."""
    return value.dtype if value.dtype in BYTES else None


def require_translatable(node: fx.Node, constants: Container[fx.Node] = ()) -> None:
    """Raises UnsupportedError if no graph holds the node, whatever its arguments' values.

    `constants` may have another floating-point type than the result, as weights do under autocast.
    """
    if name_of(node) not in TRANSLATIONS:
        raise UnsupportedError("a graph has no such node")
    if not is_pure(node):
        raise UnsupportedError("it writes to memory that something else reads, or has several results")
    if records_gradient(node):
        raise UnsupportedError(NEEDS_GRADIENT)
    tensors = tensors_in([example(each) for each in (node, *node.all_input_nodes)])
    if not all(map(is_plain, tensors)):
        raise UnsupportedError("one of its tensors is empty or not dense")
    if name_of(node) in (QUANTIZE, DEQUANTIZE):
        real, integer = (each.dtype for each in tensors[:2][:: 1 if name_of(node) == DEQUANTIZE else -1])
        if real is not torch.float32 or integer not in BYTES:
            raise UnsupportedError("a graph quantizes only float32, to 8 bits")
        return
    typed = tensors_in([example(each) for each in (node, *node.all_input_nodes) if each not in constants])
    is_real = all(each.is_floating_point() for each in tensors)
    if (
        len({each.device for each in tensors}) != 1
        or len({each.dtype for each in (typed if is_real else tensors)}) != 1
    ):
        raise UnsupportedError("its tensors differ in type or device")
