"""Elementwise arithmetic on several tensors, and its definition in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convengine.ir.epilogue import Activation, Epilogue


class Function(StrEnum):
    """What a formula can compute, beside the activations. pointwise.c lists them in this order."""

    NUMBER = "number"  # The term's alpha.
    NEGATIVE = "negative"
    ABS = "abs"
    SQRT = "sqrt"
    EXP = "exp"
    LOG = "log"
    ERF = "erf"
    SOFTPLUS = "softplus"
    SIN = "sin"
    COS = "cos"
    ROUND = "round"  # Ties go to the even integer.
    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    DIVIDE = "divide"
    POWER = "power"
    MAXIMUM = "maximum"
    MINIMUM = "minimum"
    SCALE_NEGATIVES = "scale_negatives"  # PReLU, of a value and its slope.

    @property
    def arity(self) -> int:
        """The number of its arguments."""
        order = list(Function)
        return 0 if self is Function.NUMBER else 1 + (order.index(self) >= order.index(Function.ADD))


class Term(NamedTuple):
    """One function of a formula. Its arguments count the formula's inputs first, and then its terms."""

    function: Function | Activation
    arguments: tuple[int, ...] = (0,)
    alpha: float = 0.0
    beta: float = 0.0


@dataclass(frozen=True)
class Formula:
    """Terms that are computed in order. The last is the result or, if there are none, the one input is."""

    inputs: int = 1
    terms: tuple[Term, ...] = ()

    def evaluate(self, inputs: Sequence[NDArray[Any]], dtype: Any) -> NDArray[Any]:
        """The result in `dtype`, for arrays that broadcast together."""
        values = [np.asarray(each, dtype) for each in inputs]
        with np.errstate(all="ignore"):
            for function, arguments, alpha, beta in self.terms:
                if function is Function.NUMBER:
                    value = np.array(alpha, dtype)
                elif isinstance(function, Function):
                    value = np.asarray(_DEFINITIONS[function](*(values[i] for i in arguments)), dtype)
                else:
                    value = np.array(values[arguments[0]], ndmin=1)
                    Epilogue(activation=function, alpha=alpha, beta=beta).activate(value)
                    value = value.reshape(values[arguments[0]].shape)
                values.append(value)
        return values[-1]

    def __str__(self) -> str:
        return ", ".join(term.function for term in self.terms if term.arguments) or "copy"


class FormulaWriter:
    """Builds a Formula term by term. A value is its place among the inputs and the terms."""

    def __init__(self, inputs: int) -> None:
        self._inputs = inputs
        self._terms: list[Term] = []

    @property
    def formula(self) -> Formula:
        """The terms so far."""
        return Formula(self._inputs, tuple(self._terms))

    def add(self, function: Function | Activation, *arguments: int, alpha: float = 0, beta: float = 0) -> int:
        """A term of those values."""
        self._terms.append(Term(function, arguments, alpha, beta))
        return self._inputs + len(self._terms) - 1

    def with_number(self, function: Function, value: int, number: float) -> int:
        """A term of a value and a number."""
        return self.add(function, value, self.add(Function.NUMBER, alpha=number))

    def times(self, value: int, number: float) -> int:
        """A value times a number."""
        return self.with_number(Function.MULTIPLY, value, number)

    def activate(self, value: int, epilogue: Epilogue, slope: int) -> None:
        """The epilogue's activation of a value, if it has one."""
        if epilogue.slope:
            self.add(Function.SCALE_NEGATIVES, value, slope)
        elif epilogue.activation:
            self.add(epilogue.activation, value, alpha=epilogue.alpha, beta=epilogue.beta)


def _erf(values: NDArray[Any]) -> Any:
    from scipy.special import erf  # Slow to import.

    return erf(values)


_DEFINITIONS: dict[Function, Callable[..., Any]] = {
    **{function: getattr(np, function) for function in Function if hasattr(np, function)},
    Function.ERF: _erf,
    Function.SOFTPLUS: lambda x: np.logaddexp(x, 0),
    Function.SCALE_NEGATIVES: lambda x, slope: np.where(x < 0, x * slope, x),
}
