"""ONNX models in ONNX Runtime and OpenVINO, each set up for its lowest latency in float32.

This module imports no PyTorch, so that a process whose memory is measured can use it.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

ONNX_RUNTIME, OPENVINO = "ONNX Runtime", "OpenVINO"


class Call(NamedTuple):
    """A model of one input, and the contiguous arrays that each run reads and writes."""

    model: bytes | Path
    x: NDArray[Any]
    ys: Sequence[NDArray[Any]]
    threads: int
    dynamic_axes: Mapping[int, str] = {}  # The model's names for the axes of `x` that it leaves open.


Binder = Callable[[Call], Callable[[], object]]


def onnx_runtime_session(model: bytes | Path, threads: int, extents: Mapping[str, int] | None = None) -> Any:
    """An `InferenceSession`. `extents` fixes dynamic axes by name, which lets it fold their arithmetic."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    for name, extent in (extents or {}).items():
        options.add_free_dimension_override_by_name(name, extent)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def bind_onnx_runtime(call: Call) -> Callable[[], object]:
    x = call.x
    extents = {name: x.shape[axis] for axis, name in call.dynamic_axes.items()}
    session = onnx_runtime_session(call.model, call.threads, extents)
    binding = session.io_binding()
    binding.bind_input(session.get_inputs()[0].name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    for declared, y in zip(session.get_outputs(), call.ys, strict=True):
        binding.bind_output(declared.name, "cpu", 0, y.dtype, y.shape, y.ctypes.data)

    def run(_kept: Call = call) -> object:  # The binding holds only the arrays' addresses.
        return session.run_with_iobinding(binding)

    return run


def bind_openvino(call: Call) -> Callable[[], object]:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # Or it would report its use.
    import openvino as ov

    core = ov.Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": call.threads,
    }
    model = core.read_model(call.model)
    model.reshape(list(call.x.shape))  # Its fastest kernels need static shapes.
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    request.set_input_tensor(ov.Tensor(call.x, shared_memory=True))
    for index, y in enumerate(call.ys):
        request.set_output_tensor(index, ov.Tensor(y, shared_memory=True))

    def run(_kept: Call = call) -> object:
        return request.infer(share_outputs=True)

    return run


def installed_binders() -> dict[str, Binder]:
    """The binder of each peer that is installed, by the peer's name."""
    peers = (ONNX_RUNTIME, "onnxruntime", bind_onnx_runtime), (OPENVINO, "openvino", bind_openvino)
    return {name: bind for name, module, bind in peers if importlib.util.find_spec(module)}
