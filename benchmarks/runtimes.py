"""Inference in ONNX Runtime and OpenVINO.

Each gets constant weights and a result that is allocated once, and a single layer in either layout.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from benchmarks.sessions import Binder, Call, bind_onnx_runtime, bind_openvino
from benchmarks.sides import Sides, Work

T = TypeVar("T")


def _model(sides: Sides, order: list[int], x: torch.Tensor, y: torch.Tensor) -> bytes:
    """`x` and `y` have their axes in `order`."""
    from onnx import TensorProto, helper, numpy_helper

    problem = sides.problem
    before, after = zip(*problem.padding, strict=True)
    geometry: dict[str, Any] = {"strides": problem.stride, "dilations": problem.dilation, "pads": before * 2}
    if problem.kind.is_deconv:
        geometry["output_padding"] = [b - a for b, a in zip(before, after, strict=True)]
    op = "ConvTranspose" if problem.kind.is_deconv else "Conv"
    nodes = [
        helper.make_node("Transpose", ["x"], ["input"], perm=[order.index(i) for i in range(len(order))]),
        helper.make_node(op, ["input", "w", "bias"], ["sums"], group=problem.groups, **geometry),
        helper.make_node("Relu", ["sums"], ["output"]),
        helper.make_node("Transpose", ["output"], ["y"], perm=order),
    ]
    ends = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, t.shape)] for name, t in (("x", x), ("y", y))
    )
    constants = [numpy_helper.from_array(getattr(sides, name).numpy(), name) for name in ("w", "bias")]
    graph = helper.make_graph(nodes, "layer", next(ends), next(ends), constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return bytes(model.SerializeToString())


def _giving(result: T, run: Callable[[], object]) -> Callable[[], T]:
    def work() -> T:
        run()
        return result

    return work


def _works(sides: Sides, bind: Binder) -> Iterator[Work]:
    axes = list(range(sides.x.dim()))
    for order in (axes, [0, *axes[2:], 1]):
        x, y = (t.permute(order).clone(memory_format=torch.contiguous_format) for t in (sides.x, sides.dy))
        run = bind(Call(_model(sides, order, x, y), x.numpy(), [y.numpy()], torch.get_num_threads()))
        yield _giving((y.permute([order.index(axis) for axis in axes]),), run)


def onnx_runtime(sides: Sides) -> list[Work]:
    return list(_works(sides, bind_onnx_runtime))


def openvino(sides: Sides) -> list[Work]:
    return list(_works(sides, bind_openvino))
