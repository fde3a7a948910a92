"""Checks the arrays that a graph is run on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from convengine.arrays import adapters
from convengine.dispatch.request import naming
from convengine.errors import ArgumentError, ArgumentTypeError, brief, nearest_known, printable
from convengine.graph.extents import Values, evaluate, symbol_of, symbols_in
from convengine.graph.nodes import Node
from convengine.ir.tensor import DType, TensorSpec


def label_of(name: str) -> str:
    """What a message calls an input."""
    return printable(f"input {name!r}")


def require_names(feeds: object, inputs: Mapping[str, Node]) -> None:
    """Raises unless the feeds are a mapping with just the inputs' names."""
    if not isinstance(feeds, Mapping):
        raise ArgumentTypeError(f"feeds is {brief(feeds)}; expected a dict from input names to arrays")
    for name in feeds.keys() - inputs.keys():
        raise ArgumentError(f"there is no input {brief(name)}. {nearest_known(str(name), inputs)}")
    for name in inputs.keys() - feeds.keys():
        raise ArgumentError(f"{label_of(name)} is missing")


def describe(name: str, array: Any, dtype: DType, device: str, stream: int) -> tuple[TensorSpec, bool]:
    """A feed's spec, and whether it is misaligned."""
    with naming(label_of(name)):
        spec, _, needs_gradient, is_misaligned = adapters[type(array)].inspect(array, stream)
    if spec.dtype is not dtype:
        raise ArgumentTypeError(f"{label_of(name)} has dtype {spec.dtype}; expected {dtype}")
    if spec.device != device:
        place = "the CPU" if device == "cpu" else device
        raise ArgumentError(f"{label_of(name)} is on {spec.device}; expected {place}, where the graph runs")
    if needs_gradient:
        raise ArgumentError(f"{label_of(name)} requires grad, and a graph records none. Pass it detached")
    return spec, is_misaligned


def bind_symbols(inputs: Mapping[str, Node], specs: Mapping[str, TensorSpec], known: Values) -> Values:
    """The value of each symbol. It raises if a feed's shape is not its input's."""
    values = dict(known)
    for name, node in inputs.items():
        for extent, given in zip(node.shape, specs[name].shape, strict=False):
            if symbol := symbol_of(extent):
                values.setdefault(symbol, given)
    for name, node in inputs.items():
        shape = specs[name].shape
        expected = evaluate(node.shape, values) if symbols_in(node.shape) <= values.keys() else node.shape
        if shape != expected:
            bound = (
                f", which is {expected} here"
                if len(shape) == len(expected) and expected != node.shape
                else ""
            )
            raise ArgumentError(
                printable(f"{label_of(name)} has shape {shape}; expected {node.shape}{bound}")
            )
    return values
