"""A model's inputs and outputs: their descriptions, and the arrays that cross them."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from convengine.arrays import adapters, dlpack
from convengine.errors import ArgumentError, ArgumentTypeError, brief, printable
from convengine.graph.extents import Values, symbol_of
from convengine.ir.tensor import DType, TensorSpec
from convengine.onnx.values import Given
from convengine.runtimes import runtime_for

_FLOATS = frozenset(each.value for each in DType)


@dataclass(frozen=True)
class Port:
    """An input or output, as ONNX Runtime describes one. An open extent is its name, or None."""

    name: str
    shape: list[int | str | None]
    type: str


def port_of(declared: onnx.ValueInfoProto) -> Port:
    """The description that the file gives."""
    dims = declared.type.tensor_type.shape.dim
    shape = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in dims
    ]
    return Port(declared.name, shape, _type_name(declared.type))


def _type_name(declared: onnx.TypeProto) -> str:
    def element(code: int) -> str:
        names = onnx.TensorProto.DataType
        return str(names.Name(code)).lower() if code in names.values() else "undefined"

    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(declared.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(declared.map_type.key_type)},{_type_name(declared.map_type.value_type)})"
    return f"tensor({element(declared.tensor_type.elem_type)})"


def accept(name: str, feed: Any, expected: Given, symbols: Values, device: str) -> Any:
    """A feed as a NumPy array, once it is checked. Its open extents go into `symbols`."""
    if expected.dtype is None:
        return feed  # It is no tensor, and only ONNX Runtime reads it.
    if getattr(feed, "requires_grad", False):
        raise ArgumentError(f"input {brief(name)} requires grad, and a model records none. Pass it detached")
    array = _as_numpy(name, feed, device)
    if array.dtype != expected.dtype and not (expected.dtype.kind == "O" and array.dtype.kind == "U"):
        raise ArgumentTypeError(f"input {brief(name)} is {array.dtype}; expected {expected.dtype}")
    if (shape := expected.shape) is not None:
        pairs = list(zip(shape, array.shape, strict=False))
        if len(shape) != array.ndim or any(isinstance(one, int) and one != other for one, other in pairs):
            raise ArgumentError(printable(f"input {brief(name)} has shape {array.shape}; expected {shape}"))
        symbols.update((symbol_of(one), other) for one, other in pairs if not isinstance(one, int))
    return array


def _as_numpy(name: str, feed: Any, device: str) -> NDArray[Any]:
    try:
        if "numpy.ma" in sys.modules and isinstance(feed, np.ma.MaskedArray):
            raise TypeError("its mask would be lost")
        if isinstance(feed, np.ndarray | np.generic | memoryview):
            array = np.asarray(feed)
        elif hasattr(feed, "__dlpack__"):
            array = np.from_dlpack(feed, device="cpu" if device != "cpu" and _is_on_gpu(feed) else None)
        elif hasattr(feed, "__array_interface__"):
            array = np.asarray(feed)
        else:
            raise TypeError(f"its type is {type(feed).__name__}")
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentTypeError(
            f"input {brief(name)}: {printable(error)}; expected an array on the CPU"
            + f" or on {device}" * (device != "cpu")
        ) from error
    return (
        array if array.dtype.isnative and array.flags.aligned else array.astype(array.dtype.newbyteorder("="))
    )


def _is_on_gpu(feed: Any) -> bool:
    return hasattr(feed, "__dlpack_device__") and feed.__dlpack_device__()[0] == dlpack.CUDA


def in_library_of(feed: Any, result: Any, device: str) -> Any:
    """A result as an array of a feed's library and device, where that has an adapter for its type."""
    if isinstance(feed, np.ndarray | np.generic | list | dict | None) or not isinstance(result, np.ndarray):
        return result
    if (
        (torch := sys.modules.get("torch"))
        and isinstance(feed, torch.Tensor)
        and result.dtype.kind in "biufc"
    ):
        return torch.from_numpy(result).to(feed.device)
    if str(result.dtype) not in _FLOATS:
        return result
    adapter, spec = (
        adapters[type(feed)],
        TensorSpec(result.shape, result.dtype, device if _is_on_gpu(feed) else "cpu"),
    )
    runtime, stream = runtime_for(spec.device), adapter.current_stream(feed)
    with runtime.activate():
        array, address = adapter.factory(spec)(stream)
        if result.size:
            runtime.upload(address, np.ascontiguousarray(result), stream)
    return array
