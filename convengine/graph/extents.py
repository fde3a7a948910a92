"""Extents that are not known until a graph runs, and arithmetic on them.

An expression is a polynomial in symbols and in calls that cannot be simplified. That form is canonical enough
to prove what fusion needs, such as that the two branches of a residual block have the same shape.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from convengine.errors import ArgumentError


@dataclass(frozen=True, eq=False)
class Symbol:
    """An unknown extent, which an input's shape gives a value. Its name is only for messages."""

    name: str

    def __str__(self) -> str:
        return self.name


class _Call:
    """A function that is applied once its arguments are known."""

    def __init__(self, function: Callable[..., Any], arguments: Iterable[Any]) -> None:
        self.function = function
        self.arguments = frozenset(arguments) if function is _stretched else tuple(arguments)
        self._hash = hash((function, self.arguments))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Call) and (self.function, self.arguments) == (
            other.function,
            other.arguments,
        )

    def __str__(self) -> str:
        return "?"


_Monomial: TypeAlias = tuple[Symbol | _Call, ...]
Values: TypeAlias = dict[Any, Any]  # Of symbols. `evaluate` adds those of the calls that it makes.


class Expression:
    """An integer that depends on symbols. It has `+`, `-`, `*`, `//` and `%`.

    Two are equal only if they are so for all values of their symbols.
    """

    def __init__(self, terms: Mapping[_Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.terms == other.terms

    def __repr__(self) -> str:
        atom = _atom_of(self)
        return str(atom) if atom else "?"

    def __add__(self, other: Extent) -> Extent:
        return self if other == 0 else _polynomial([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Extent) -> Extent:
        if other == 1:
            return self
        return _polynomial(
            (tuple(sorted(one + two, key=hash)), a * b)
            for one, a in self.terms.items()
            for two, b in _terms(other).items()
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __floordiv__(self, other: Extent) -> Extent:
        if other == 1:
            return self
        if isinstance(other, Expression) or other < 1:
            quotient = _exact_quotient(self, other)
            return _floor_quotient(self, other) if quotient is None else quotient
        whole = _polynomial((monomial, factor // other) for monomial, factor in self.terms.items())
        rest = self - whole * other
        if not isinstance(rest, Expression):
            return whole
        offset = rest.terms.get((), 0)
        inner = _atom_of(rest - offset)
        if isinstance(inner, _Call) and inner.function is operator.floordiv:
            dividend, divisor = inner.arguments
            if isinstance(divisor, int) and divisor > 0:
                return whole + _floor_quotient(dividend + offset * divisor, divisor * other)
        return whole + _floor_quotient(rest, other)

    def __rfloordiv__(self, other: Extent) -> Extent:
        return _floor_quotient(other, self)

    def __mod__(self, other: Extent) -> Extent:
        return self - self // other * other

    def __rmod__(self, other: Extent) -> Extent:
        return other - other // self * self


Extent: TypeAlias = int | Expression
Shape: TypeAlias = tuple[Extent, ...]


def unknown(name: str) -> Expression:
    """A new symbol, as an extent."""
    return Expression({(Symbol(name),): 1})


def symbol_of(extent: Extent) -> Symbol | None:
    """The symbol that the extent is, if it is no more than that."""
    return atom if isinstance(atom := _atom_of(extent), Symbol) else None


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, now if no argument is an expression, and otherwise as an expression."""
    if any(isinstance(each, Expression) for each in arguments):
        return Expression({(_Call(function, arguments),): 1})
    return function(*arguments)


def broadcast(*extents: Extent) -> Extent:
    """The extent that these broadcast to. Unknown ones are checked when they are known."""
    if len(longer := set(extents) - {1}) <= 1:
        return longer.pop() if longer else 1
    unknowns: set[Any] = set()
    for extent in (each for each in extents if isinstance(each, Expression)):
        atom = _atom_of(extent)
        unknowns.update(
            atom.arguments if isinstance(atom, _Call) and atom.function is _stretched else [extent]
        )
    known = _stretched(*(each for each in extents if not isinstance(each, Expression)))
    if known != 1 or not unknowns:
        return known
    result: Extent = unknowns.pop() if len(unknowns) == 1 else call(_stretched, *unknowns)
    return result


def evaluate(value: Any, values: Values) -> Any:
    """The value, or nested tuples of such, with each expression replaced by its number."""
    if isinstance(value, Expression):
        total = 0
        for monomial, product in value.terms.items():
            for atom in monomial:
                if atom not in values and isinstance(atom, _Call):
                    values[atom] = _apply(atom, [evaluate(each, values) for each in atom.arguments])
                product *= values[atom]
            total += product
        return total
    return tuple([evaluate(each, values) for each in value]) if type(value) is tuple else value


def is_known(value: Any) -> bool:
    """Whether a value, or nested tuples of such, holds no expression."""
    return all(map(is_known, value)) if type(value) is tuple else not isinstance(value, Expression)


def symbols_in(value: Any) -> set[Symbol]:
    """The symbols that a value, or nested tuples of such, depends on."""
    found: set[Symbol] = set()
    seen: set[_Call] = set()
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, Symbol):
            found.add(item)
        elif isinstance(item, _Call) and item not in seen:
            seen.add(item)
            pending += item.arguments
        elif isinstance(item, Expression):
            pending += item.terms
        elif type(item) is tuple:
            pending += item
    return found


def _floor_quotient(dividend: Extent, divisor: Extent) -> Extent:
    quotient: Extent = call(operator.floordiv, dividend, divisor)
    return quotient


def _apply(atom: _Call, arguments: list[Any]) -> Any:
    try:
        return atom.function(*arguments)
    except ArithmeticError as error:
        raise ArgumentError(f"an extent cannot be computed for these inputs: {error}") from error


def _stretched(*extents: int) -> int:
    longer = set(extents) - {1}
    if len(longer) > 1:
        raise ArgumentError(f"the extents {sorted(longer)} do not broadcast together")
    return longer.pop() if longer else 1


def _terms(extent: Extent) -> Mapping[_Monomial, int]:
    return extent.terms if isinstance(extent, Expression) else {(): operator.index(extent)}


def _polynomial(terms: Iterable[tuple[_Monomial, int]]) -> Extent:
    sums: dict[_Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    sums = {monomial: factor for monomial, factor in sums.items() if factor}
    return Expression(sums) if sums.keys() - {()} else sums.get((), 0)


def _atom_of(extent: Extent) -> Symbol | _Call | None:
    (monomial, factor), *others = _terms(extent).items()
    return monomial[0] if len(monomial) == factor == 1 and not others else None


def _exact_quotient(dividend: Expression, divisor: Extent) -> Extent | None:
    """The quotient, if the divisor is one product that divides each of the dividend's."""
    (atoms, scale), *others = _terms(divisor).items()
    quotient = []
    for monomial, factor in dividend.terms.items():
        if others or not scale or factor % scale or any(atoms.count(a) > monomial.count(a) for a in atoms):
            return None
        rest = list(monomial)
        for atom in atoms:
            rest.remove(atom)
        quotient.append((tuple(rest), factor // scale))
    return _polynomial(quotient)
