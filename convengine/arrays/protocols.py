"""Reads any array through DLPack, the CUDA array interface or NumPy's."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from convengine.arrays import dlpack
from convengine.errors import ArgumentError, ArgumentTypeError, ConvEngineError
from convengine.ir.tensor import Ints
from convengine.runtimes import runtime_for
from convengine.runtimes.cuda import require_bindings

_IMMUTABLE_LIBRARIES = ("jax", "jaxlib", "tensorflow")  # Their capsules do not say so.


class Exported(NamedTuple):
    """An array's address and description, as DLPack or an array interface gave them."""

    address: int
    shape: Ints
    strides: Ints | None  # In elements. None is row-major.
    dtype: str
    device: str
    read_only: bool
    owner: object


def export(array: Any, stream: int) -> Exported:
    """Reads an array through the first protocol that it supports.

    It also makes `stream` wait for the work that produces the array.
    """
    if hasattr(array, "__dlpack__"):
        return _from_dlpack(array, stream)
    if hasattr(array, "__cuda_array_interface__"):
        return _from_cuda_interface(array, stream)
    if hasattr(array, "__array_interface__"):
        try:
            view = np.asarray(array)
        except (TypeError, ValueError) as error:
            raise ArgumentTypeError(f"its __array_interface__ cannot be read: {error}") from error
        return _from_interface(view.__array_interface__, view.dtype, "cpu", view)
    if isinstance(array, bytearray | memoryview):
        return export(np.asarray(memoryview(array)), stream)
    raise ArgumentTypeError(
        f"its type is {type(array).__name__}; expected an array with DLPack, or the NumPy or CUDA "
        "array interface"
    )


def has_only_cuda_interface(array: Any) -> bool:
    """Whether the array offers the CUDA array interface, but not DLPack."""
    return not hasattr(array, "__dlpack__") and hasattr(array, "__cuda_array_interface__")


def producers_stream(array: Any) -> int | None:
    """The stream that an array's CUDA array interface names. It must wait for all our work on the array."""
    return array.__cuda_array_interface__.get("stream") if has_only_cuda_interface(array) else None


def _from_dlpack(array: Any, stream: int) -> Exported:
    try:
        device_type, index = array.__dlpack_device__()
        if device_type not in (dlpack.CPU, dlpack.CUDA_HOST, dlpack.CUDA, dlpack.CUDA_MANAGED):
            raise BufferError(f"its device type is {device_type!r}; expected a CPU or a CUDA GPU")
        on_gpu = device_type in (dlpack.CUDA, dlpack.CUDA_MANAGED)
        ordering = {"stream": stream or 1} if on_gpu else {}  # DLPack spells the default stream 1.
        try:
            capsule = array.__dlpack__(max_version=(1, 0), **ordering)
        except TypeError:
            capsule = array.__dlpack__(**ordering)
    except ConvEngineError:
        raise
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentTypeError(f"it cannot be read through DLPack: {error}") from error
    tensor, read_only = dlpack.open_capsule(capsule)
    name = dlpack.TYPE_NAMES.get(tensor.type_code, f"type {tensor.type_code} of ")
    return Exported(
        address=(tensor.data or 0) + tensor.byte_offset,
        shape=tuple(tensor.shape[: tensor.rank]),
        strides=tuple(tensor.strides[: tensor.rank]) if tensor.strides else None,
        dtype=f"{name}{tensor.bits}" + (f"x{tensor.lanes}" if tensor.lanes != 1 else ""),
        device=f"cuda:{index}" if on_gpu else "cpu",
        read_only=read_only or type(array).__module__.partition(".")[0] in _IMMUTABLE_LIBRARIES,
        owner=capsule,  # Left unconsumed, so that it calls the producer's deleter when it is collected.
    )


def _from_cuda_interface(array: Any, stream: int) -> Exported:
    require_bindings()
    from convengine.runtimes.cuda.driver import device_of

    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ArgumentTypeError("it has a mask; expected a plain array")
    runtime = runtime_for(f"cuda:{device_of(interface['data'][0])}")
    if interface.get("stream"):
        with runtime.activate():
            runtime.order(interface["stream"], stream)
    return _from_interface(interface, np.dtype(interface["typestr"]), runtime.device, array)


def _from_interface(interface: dict[str, Any], dtype: np.dtype[Any], device: str, owner: object) -> Exported:
    address, read_only = interface["data"]
    strides = interface.get("strides")
    if strides is not None:
        if any(stride % dtype.itemsize for stride in strides):
            raise ArgumentError(f"its strides are {strides} bytes; expected multiples of {dtype.itemsize}")
        strides = tuple(stride // dtype.itemsize for stride in strides)
    return Exported(address, tuple(interface["shape"]), strides, str(dtype), device, read_only, owner)
