"""Recognises activations that an exporter has spelt out, such as GELU by erf.

Exporters order the factors in many ways, so nodes are compared by a normal form: a polynomial in x and in
functions of such polynomials.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from convengine.graph.nodes import Network, Node
from convengine.graph.passes.patterns import activation_of, applied, number_of, operands, term_of
from convengine.ir.epilogue import Activation
from convengine.ir.formula import Function, Term
from convengine.ir.tensor import DType

_Form: TypeAlias = frozenset[tuple[tuple[Any, ...], float]]  # Of monomials, each with its factor.

_MAX_NODES = 10  # Of one activation.
# How far off a constant may be: four units in the last place, or one in a type of 16 bits.
_TOLERANCES = {DType.FLOAT64: 2**-50, DType.FLOAT32: 2**-21, DType.FLOAT16: 2**-10, DType.BFLOAT16: 2**-7}
_ROOT_HALF, _LINEAR = math.sqrt(0.5), math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_CONSTANTS = 1, 0.5, 1 / 6, _ROOT_HALF, _LINEAR, _CUBIC


def _form(terms: Iterable[tuple[tuple[Any, ...], float]], tolerance: float = 0) -> _Form:
    sums: dict[tuple[Any, ...], float] = {}
    for atoms, factor in terms:
        monomial = tuple(sorted(atoms, key=hash))
        sums[monomial] = sums.get(monomial, 0) + factor
    return frozenset((monomial, _snapped(factor, tolerance)) for monomial, factor in sums.items())


def _snapped(value: float, tolerance: float) -> float:
    """The constant of a definition that the value is a rounding of, or else the value."""
    return next((each for each in _CONSTANTS if math.isclose(value, each, rel_tol=tolerance)), value)


def _gated(function: str, argument: _Form, *scalars: float, factor: float = 1, offset: float = 0) -> _Form:
    """`x * (factor * function(argument) + offset)`."""
    gate = function, argument, *(scalars or (0, 0))
    return _form([(("x", gate), factor), *[(("x",), offset)] * bool(offset)])


_X = _form([(("x",), 1)])
_X_PLUS_3 = _form([(("x",), 1), ((), 3)])
_DEFINITIONS = {
    _gated("sigmoid", _X): Activation.SILU,
    _gated("hardsigmoid", _X, 1 / 6, 0.5): Activation.HARDSWISH,
    _gated("relu6", _X_PLUS_3, factor=1 / 6): Activation.HARDSWISH,
    _gated("tanh", _form([((("softplus", _X, 0, 0),), 1)])): Activation.MISH,
    _gated("erf", _form([(("x",), _ROOT_HALF)]), factor=0.5, offset=0.5): Activation.GELU,
    _gated(
        "tanh", _form([(("x",), _LINEAR), (("x",) * 3, _CUBIC)]), factor=0.5, offset=0.5
    ): Activation.GELU_TANH,
}
_CLIPS: dict[tuple[float, float], Activation] = {(0, 6): Activation.RELU6, (0, math.inf): Activation.RELU}


def recognise_activations(network: Network) -> Network:
    """Replaces each such group of nodes by one, and small powers by products."""
    tolerance = _TOLERANCES[network.dtype]

    def rule(node: Node, is_private: object) -> Node | None:
        if term := activation_of(node):
            simpler = term.function is Activation.CLIP and _CLIPS.get((term.alpha, term.beta))
            return applied(Term(simpler), *node.inputs, name=node.name) if simpler else None
        if power := operands(node, Function.POWER):
            return _product(node, power[0], number_of(power[1]))
        if operands(node, Function.MULTIPLY) or operands(node, Function.DIVIDE):
            for x in _ancestors(node):
                if x.shape == node.shape and (form := _form_of(node, {x: _X}, tolerance)) in _DEFINITIONS:
                    return applied(Term(_DEFINITIONS[form]), x, name=node.name)
        return None

    return network.rewritten(rule)


def _product(node: Node, x: Node, exponent: float | None) -> Node | None:
    if exponent not in (2, 3):
        return None
    square = applied(Term(Function.MULTIPLY), x, x, name=node.name)
    return square if exponent == 2 else applied(Term(Function.MULTIPLY), square, x, name=node.name)


def _ancestors(node: Node) -> Iterator[Node]:
    """The nearest nodes that are read twice on the way to this one, as the x of each definition is."""
    seen = [node]
    for each in seen:
        for source in each.inputs if term_of(each) and len(seen) <= _MAX_NODES else ():
            if source in seen:
                yield source
            elif source.constant is None:
                seen.append(source)


def _form_of(node: Node, forms: dict[Node, _Form | None], tolerance: float, depth: int = 0) -> _Form | None:
    if node not in forms:
        number, term = number_of(node), term_of(node)
        forms[node] = None if number is None else _form([((), number)])
        if term and depth < _MAX_NODES:
            arguments = [_form_of(each, forms, tolerance, depth + 1) for each in node.inputs]
            if all(each and len(each) <= _MAX_NODES for each in arguments):
                forms[node] = _combined(term, arguments, tolerance)
    return forms[node]


def _combined(term: Term, arguments: list[Any], tolerance: float) -> _Form | None:
    one, other = arguments[0], arguments[-1]
    if len(arguments) == 1:
        return _form([(((term.function, one, _snapped(term.alpha, tolerance), term.beta),), 1)])
    if term.function is Function.ADD:
        return _form([*one, *other], tolerance)
    if term.function is Function.MULTIPLY:
        return _form(((a + b, f * g) for a, f in one for b, g in other), tolerance)
    if term.function is Function.DIVIDE and len(other) == 1 and (divisor := dict(other).get(())):
        return _form(((atoms, factor / divisor) for atoms, factor in one), tolerance)
    return None
