"""Turns PyTorch's symbolic sizes into the graph's extents."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy import functions

from convengine.errors import UnsupportedError
from convengine.graph.extents import Expression, Extent, Values, call, evaluate, symbol_of, unknown
from convengine.torch.capture.calls import example

_REMEMBERED_SIZES = 64


def symbol_inputs(graph: fx.Graph) -> dict[sympy.Symbol, fx.Node]:
    """The input that gives each symbol its value. A size that depends on data has none."""
    found = ((example(node), node) for node in graph.find_nodes(op="placeholder"))
    return {
        value.node.expr: node
        for value, node in found
        if isinstance(value, torch.SymInt) and value.node.expr.is_Symbol
    }


class Sizes:
    """Converts sizes, and keeps the inputs that they depend on."""

    def __init__(self, inputs: dict[sympy.Symbol, fx.Node]) -> None:
        self._inputs = inputs
        self._unknowns: dict[sympy.Symbol, Expression] = {}
        self._converted: dict[sympy.Expr, Extent] = {}

    @property
    def needed(self) -> list[fx.Node]:
        """The inputs that give the symbols their values."""
        return [self._inputs[symbol] for symbol in self._unknowns]

    def binder(self) -> Callable[[Sequence[int]], Values]:
        """A function from the values of `needed` to those of the symbols."""
        symbols = [symbol_of(each) for each in self._unknowns.values()]
        return lambda numbers: dict(zip(symbols, numbers, strict=True))

    def of(self, size: Any) -> Any:
        """The extent for a size, or the shape for a sequence of them."""
        if isinstance(size, tuple | list):
            return tuple(map(self.of, size))
        return self._convert(size.node.expr) if isinstance(size, torch.SymInt) else size

    def evaluator(self, size: Any) -> Any:
        """A function from the values of `needed` to the size, or to a `torch.Size` of a sequence."""
        extents, bind = self.of(size), self.binder()

        @functools.lru_cache(_REMEMBERED_SIZES)
        def size_for(*numbers: int) -> Any:
            result = evaluate(extents, bind(numbers))
            return torch.Size(result) if isinstance(result, tuple) else result

        return size_for

    def _convert(self, expression: Any) -> Extent:
        if expression not in self._converted:
            self._converted[expression] = self._new(expression)
        return self._converted[expression]

    def _new(self, expression: Any) -> Any:
        parts = map(self._convert, expression.args)
        match expression:
            case sympy.Integer():
                return int(expression)
            case sympy.Symbol():
                if expression not in self._inputs:
                    raise UnsupportedError("one of its sizes depends on data")
                return self._unknowns.setdefault(expression, unknown(str(expression)))
            case sympy.Add() | sympy.Mul() if all(each.is_integer for each in expression.args):
                return sum(parts) if expression.is_Add else math.prod(parts)
            case functions.FloorDiv():
                return next(parts) // next(parts)
        symbols = tuple(sorted(expression.free_symbols, key=str))
        return call(functools.partial(_substituted, expression, symbols), *map(self._convert, symbols))


def _substituted(expression: Any, symbols: tuple[sympy.Symbol, ...], *numbers: int) -> int:
    return int(expression.xreplace(dict(zip(symbols, map(sympy.Integer, numbers), strict=True))))
