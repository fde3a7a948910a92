"""What several passes look for in a node."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convengine.graph import operations as ops
from convengine.graph.nodes import Node
from convengine.ir.epilogue import Activation
from convengine.ir.formula import Formula, Function, Term


def applied(term: Term, *inputs: Node, name: str) -> Node:
    """A node of one term, whose arguments are those inputs."""
    formula = Formula(len(inputs), (term._replace(arguments=tuple(range(len(inputs)))),))
    return Node(ops.Pointwise(formula), inputs, name)


def term_of(node: Node) -> Term | None:
    """The node's term, if it is one function of its inputs in their order."""
    if isinstance(node.operation, ops.Pointwise) and len(terms := node.operation.formula.terms) == 1:
        return terms[0] if terms[0].arguments == tuple(range(len(node.inputs))) else None
    return None


def operands(node: Node, function: Function) -> tuple[Node, ...]:
    """The node's inputs if it is that function of them, and otherwise none."""
    term = term_of(node)
    return node.inputs if term and term.function is function else ()


def either_way(node: Node, function: Function) -> list[tuple[Node, ...]]:
    """The operands of a commutative function, in both orders."""
    return [pair, pair[::-1]] if (pair := operands(node, function)) else []


def activation_of(node: Node) -> Term | None:
    """The node's term, if it is an activation."""
    term = term_of(node)
    return term if term and isinstance(term.function, Activation) else None


def number_of(node: Node) -> float | None:
    """The node's value, if it is a constant of one element."""
    return float(node.constant.item()) if node.constant is not None and node.constant.size == 1 else None


def gives_bare_sums(node: Node) -> bool:
    """Whether the node is a convolution of integers whose epilogue has at most a bias."""
    conv = node.operation
    if not (isinstance(conv, ops.Conv) and conv.w_scale is not None):
        return False
    return not (conv.activation or conv.sums or conv.encoding) and conv.roles == ("x",)


def channel_vector(values: NDArray[Any], channels: int) -> NDArray[Any] | None:
    """A value for each channel, if the array varies along no axis but axis 1."""
    is_by_channel = values.ndim > 1 and values.size == values.shape[1] and values.size in (1, channels)
    return np.broadcast_to(values.reshape(-1), channels) if is_by_channel else None


def scaled_weights(conv: ops.Conv, factors: NDArray[Any], of_inputs: bool = False) -> NDArray[Any]:
    """The weights, times a factor for each output channel or for each input channel."""
    weights = conv.weights
    rows = weights.reshape(conv.groups, len(weights) // conv.groups, weights.shape[1], -1)
    shape = (conv.groups, 1, -1, 1) if conv.transposed != of_inputs else (conv.groups, -1, 1, 1)
    scaled: NDArray[Any] = (rows * factors.reshape(shape).astype(weights.dtype)).reshape(weights.shape)
    return scaled


class Affine(NamedTuple):
    """`scale * x + shift`, in x's shape. The constants are finite, in float64, and have one shape."""

    x: Node
    scale: NDArray[Any]
    shift: NDArray[Any]


def affine_of(node: Node) -> Affine | None:
    """The node as an Affine, if it adds, subtracts, multiplies or divides by a constant."""
    if not (term := term_of(node)) or len(node.inputs) != 2:
        return None
    is_swapped = node.inputs[1].constant is None
    x, other = node.inputs[::-1] if is_swapped else node.inputs
    if other.constant is None or x.shape != node.shape:
        return None
    values = other.constant.astype(np.float64)
    ones, zeros = np.ones_like(values), np.zeros_like(values)
    if not np.isfinite(values).all():
        return None
    match term.function:
        case Function.ADD:
            return Affine(x, ones, values)
        case Function.SUBTRACT:
            return Affine(x, -ones, values) if is_swapped else Affine(x, ones, -values)
        case Function.MULTIPLY:
            return Affine(x, values, zeros)
        case Function.DIVIDE if not is_swapped and (abs(values) >= np.finfo(other.constant.dtype).tiny).all():
            return Affine(x, 1 / values, zeros)
    return None
