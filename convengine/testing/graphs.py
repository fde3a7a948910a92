"""Checks each kind of node of a graph against its float64 reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convengine.api import default_engine
from convengine.engine import Engine
from convengine.graph import operations as ops
from convengine.graph import reference
from convengine.graph.builder import Graph
from convengine.graph.nodes import Network, Node
from convengine.ir.epilogue import Activation
from convengine.ir.formula import Function
from convengine.ir.precision import tolerance
from convengine.ir.tensor import DType, Ints

_IMAGE, _SIGNAL, _VOLUME = (2, 20, 9, 11), (2, 6, 37), (1, 5, 4, 6, 7)
_LARGE = 2, 72, 23, 19  # For several threads, chunks and vectors.
_POSITIVE = Function.SQRT, Function.LOG, Function.POWER


class NodeCase(NamedTuple):
    """A small graph, which `build(graph, x)` adds for an input of that shape."""

    name: str
    shape: Ints
    build: Callable[[Graph, Node], Node]


def _random(*shape: int) -> NDArray[Any]:
    return np.random.default_rng(shape).standard_normal(shape)


def _case(method: str, shape: Ints, *arguments: Any, **options: Any) -> NodeCase:
    words = [each for each in (*arguments, *options.items()) if not isinstance(each, np.ndarray)]
    name = " ".join(map(str, (method, shape, *words)))

    def build(graph: Graph, x: Node) -> Node:
        typed = (
            each.astype(graph._dtype.numpy) if isinstance(each, np.ndarray) else each for each in arguments
        )
        node: Node = getattr(graph, method)(x, *typed, **options)
        return node

    return NodeCase(name, shape, build)


def _function(function: Function) -> NodeCase:
    def build(graph: Graph, x: Node) -> Node:
        first = graph.elementwise("abs", x) if function in _POSITIVE else x
        if function is Function.POWER:  # So that float16 holds the result.
            first = graph.elementwise("maximum", first, 0.1)
        return graph.elementwise(function, *[first, graph.slice(x, 2, 0, 1)][: function.arity])

    return NodeCase(function, _IMAGE, build)


def _convolutions() -> Iterator[NodeCase]:
    for shape in (_SIGNAL, _IMAGE, _VOLUME):
        channels, taps = shape[1], [3] * (len(shape) - 2)
        yield _case("conv", shape, _random(7, channels, *taps), _random(7), stride=2, padding="same")
        yield _case("deconv", shape, _random(channels, 4, *taps), stride=2, padding=1, output_padding=1)
    yield _case("conv", _IMAGE, _random(20, 1, 3, 3), dilation=2, groups=20)
    for rows in ((11,), (3, 11), _IMAGE, (2, 1, 2, 3, 2, 11)):
        yield _case("linear", rows, _random(5, 11), _random(5))


def _norms() -> Iterator[NodeCase]:
    yield _case("batch_norm", _IMAGE, _random(20), abs(_random(20)) + 0.1, _random(20), -_random(20))
    for shape, groups in ((_IMAGE, 4), (_SIGNAL, None), (_VOLUME, 1), (_LARGE, 8), ((3, 8), 2)):
        yield _case("group_norm", shape, groups, _random(shape[1]), -_random(shape[1]))
    yield _case("layer_norm", _LARGE, 1, _random(19), -_random(19))
    yield _case("layer_norm", _LARGE, 3)
    for axis in range(4):
        yield _case("softmax", _LARGE, axis, log=bool(axis % 2))
    for reduction in ops.Reduction:
        for axes in ((1,), (2, 3), (0, 2), (0, 1, 2, 3)):
            yield _case("reduce", _LARGE, str(reduction), axes, keepdims=len(axes) == 2)


def _resamplings() -> Iterator[NodeCase]:
    for shape in (_SIGNAL, _LARGE, _VOLUME):
        for reduction in ("max", "mean"):
            yield _case("pool", shape, reduction, 3, stride=2, padding=1, ceil_mode=True)
            yield _case("pool", shape, reduction, 2, padding=1, dilation=2, count_include_pad=True)
            yield _case("adaptive_pool", shape, reduction, 5)
    for interpolation, coordinates in zip([*ops.Interpolation, "floor"], ops.Coordinates, strict=True):
        modes = {"interpolation": str(interpolation), "coordinates": str(coordinates)}
        yield _case("resize", _IMAGE, (2, 20, 18, 4), **modes)
        yield _case("resize", _IMAGE, scales=(1, 1, 0.7, 2.5), coordinates=str(coordinates))
    for border in ops.Border:
        yield _case("pad", _IMAGE, (0, 0, (2, 3), (-2, 4)), str(border), 1.5)
        yield _case("pad", _VOLUME, 2, str(border))


def _rearrangements() -> Iterator[NodeCase]:
    yield _case("slice", _IMAGE, 1, -2, 3, -3)
    yield _case("transpose", _VOLUME, (3, 0, 4, 1, 2))
    yield _case("reshape", _IMAGE, (6, -1, 5))
    yield _case("pixel_shuffle", _IMAGE, 2)
    yield _case("channel_shuffle", _LARGE, 2)
    yield NodeCase("split and concat", _IMAGE, lambda g, x: g.concat(g.split(x, (3, 17))[::-1]))


def node_cases() -> list[NodeCase]:
    """Each kind of node, with each of its modes."""
    activations = (_case("activation", _IMAGE, str(each)) for each in Activation if each != "prelu")
    functions = (_function(each) for each in Function if each.arity)
    return [*_convolutions(), *_norms(), *_resamplings(), *_rearrangements(), *activations, *functions]


def require_close(name: str, actual: Any, expected: NDArray[Any], bound: float) -> None:
    """Raises AssertionError unless the error is within the bound, relative to the values' usual size."""
    if actual.shape != expected.shape:
        raise AssertionError(f"{name}: its shape is {actual.shape}; expected {expected.shape}")
    finite = expected[np.isfinite(expected)]
    scale = np.sqrt(np.mean(finite**2)) if finite.size else 0
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, bound, bound * scale, err_msg=name)


def reference_outputs(graph: Graph, feeds: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """The graph's outputs in float64, with no pass and no kernel."""
    return reference.run(Network(graph._outputs, graph._dtype), feeds)


def check_node(case: NodeCase, engine: Engine | None, dtype: DType, device: str = "cpu") -> None:
    """Runs a case on row-major and channels-last inputs, and raises AssertionError if it is wrong."""
    graph = Graph(dtype)
    graph.output("y", case.build(graph, graph.input("x", case.shape)))
    compiled, x = graph.compile(engine, device=device), _random(*case.shape).astype(dtype.numpy)
    expected = reference_outputs(graph, {"x": x})["y"]
    channels = min(1, x.ndim - 1)
    has_tf32 = device != "cpu" and (engine or default_engine()).config.precision == "tf32"
    bound = tolerance(dtype, "tf32" if has_tf32 else "standard")
    for feed in (x, np.moveaxis(np.moveaxis(x, channels, -1).copy(), -1, channels)):
        require_close(case.name, compiled.run({"x": feed})["y"], expected, bound)


def assert_nodes_conform(
    engine: Engine | None = None, dtype: object = "float32", device: str = "cpu"
) -> None:
    """Raises AssertionError if any kind of node is wrong in a graph that runs on that engine and device."""
    for case in node_cases():
        check_node(case, engine, DType.of(dtype), device)
