"""Inference in ONNX Runtime and OpenVINO.

Each gets constant weights and a result that is allocated once, and a single layer in either layout.
"""

from __future__ import annotations

import io
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch

from benchmarks.sides import Sides, Work

T = TypeVar("T")
Binder = Callable[[bytes, Any, Any], Callable[[], object]]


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


def _giving(result: T, run: Callable[[], object], x: torch.Tensor) -> Callable[[], T]:
    def work(_kept: object = x) -> T:
        run()
        return result

    return work


def _works(sides: Sides, bind: Binder) -> Iterator[Work]:
    axes = list(range(sides.x.dim()))
    for order in (axes, [0, *axes[2:], 1]):
        x, y = (t.permute(order).clone(memory_format=torch.contiguous_format) for t in (sides.x, sides.dy))
        run = bind(_model(sides, order, x, y), x.numpy(), y.numpy())
        yield _giving((y.permute([order.index(axis) for axis in axes]),), run, x)


def _bind_onnx_runtime(model: bytes, x: Any, y: Any) -> Callable[[], object]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    return lambda: session.run_with_iobinding(binding)


def _bind_openvino(model: bytes, x: Any, y: Any) -> Callable[[], object]:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # Or it would report its use.
    import openvino as ov

    core = ov.Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    request.set_input_tensor(ov.Tensor(x, shared_memory=True))
    request.set_output_tensor(ov.Tensor(y, shared_memory=True))
    return lambda: request.infer(share_outputs=True)


def onnx_runtime(sides: Sides) -> list[Work]:
    return list(_works(sides, _bind_onnx_runtime))


def openvino(sides: Sides) -> list[Work]:
    return list(_works(sides, _bind_openvino))


def whole_network(model: torch.nn.Module, x: torch.Tensor) -> Iterator[Callable[[], torch.Tensor]]:
    x, file = x.contiguous(), io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(model, (x,), cast(Any, file), input_names=["x"], output_names=["y"], dynamo=False)
    for bind in (_bind_onnx_runtime, _bind_openvino):
        y = torch.empty(model(x).shape)
        yield _giving(y, bind(file.getvalue(), x.numpy(), y.numpy()), x)
