"""The array that a call returns when the first operand's library has no adapter."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine.arrays import dlpack
from convengine.errors import ArgumentError, ArgumentTypeError
from convengine.ir.roles import Operands
from convengine.ir.tensor import Described, TensorSpec, dense_strides
from convengine.runtimes import Copy, runtime_for


class Array(Described):
    """A dense array on a CPU or a GPU. Hand it to any library's `from_dlpack`, which makes no copy."""

    def __init__(self, spec: TensorSpec, stream: int = 0) -> None:
        """New memory for the dense `spec`, whose values will be written on `stream`."""
        self._spec = spec
        self._runtime = runtime_for(spec.device)
        self._written: object = None
        with self._runtime.activate():
            self._owner, self._address = self._runtime.allocate(spec.span_bytes, stream)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles take the values, since the address means nothing without its owner."""
        return to_device, (self.numpy(), self.device)

    def _await_values(self, stream: int) -> None:
        if self._written is not None:
            with self._runtime.activate():
                self._runtime.wait(self._written, stream)

    def _copy(self) -> Array:
        """Copies the array on its device, and waits, so that the copy may be used on any stream."""
        twin, runtime = Array(self._spec), self._runtime
        self._await_values(0)
        with runtime.activate():
            runtime.build(Copy(self._spec.span_bytes))(Operands(self._address, 0, twin._address), 0, 0)
            runtime.synchronize(0)
        return twin

    def numpy(self) -> NDArray[Any]:
        """A copy on the host, with the same layout. It waits for the values."""
        self._await_values(0)
        with self._runtime.activate():
            data = self._runtime.download(self._address, self._spec.span_bytes, 0)
        strides = [stride * self.dtype.itemsize for stride in self._spec.strides]
        return np.ndarray(self.shape, self.dtype.numpy, data, strides=strides if data.size else None)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ArgumentError("copy is False, but an Array becomes a NumPy one by copying; use from_dlpack")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if self.device == "cpu" else (dlpack.CUDA, int(self.device.partition(":")[2]))

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        target = self.__dlpack_device__() if dl_device is None else tuple(dl_device)
        is_there = target == self.__dlpack_device__()
        if not is_there and (copy is False or target != (dlpack.CPU, 0)):
            raise BufferError(f"an Array on {self.device} is exported only there, or as a copy on the CPU")
        if copy or not is_there:
            twin = self._copy() if is_there else to_device(self.numpy(), "cpu")
            capsule = twin.__dlpack__(stream=stream, max_version=max_version)
            dlpack.mark_copied(capsule)
            return capsule
        if stream != -1:
            self._await_values(stream or 0)
        # NumPy makes the capsule, since its deleter is native and so is safe on any thread and at exit.
        # It never reads the memory, and the two facts that it cannot express are then written in.
        capsule = np.asarray(_Memory(self)).__dlpack__(max_version=max_version)
        tensor, _ = dlpack.open_capsule(capsule)
        tensor.device_type, tensor.device_index = self.__dlpack_device__()
        tensor.type_code = dlpack.TYPE_CODES[self.dtype.rstrip("0123456789")]
        return capsule


class _Memory:
    """An Array's bytes, for NumPy to describe. It keeps the Array alive."""

    def __init__(self, array: Array) -> None:
        self._array = array
        itemsize = array.dtype.itemsize
        self.__array_interface__ = {
            "version": 3,
            "data": (array._address, False),
            "shape": array.shape,
            "strides": tuple(stride * itemsize for stride in array._spec.strides),
            "typestr": f"u{itemsize}",
        }


def to_device(values: NDArray[Any], device: str) -> Array:
    """Copies a NumPy array to "cpu", "cuda" or "cuda:N", keeping the order of its axes in memory."""
    if not isinstance(values, np.ndarray):
        raise ArgumentTypeError(f"values is a {type(values).__name__}; expected a NumPy array")
    order = sorted(range(values.ndim), key=lambda axis: -abs(values.strides[axis]))
    array = Array(TensorSpec(values.shape, values.dtype, device, dense_strides(values.shape, order)))
    with array._runtime.activate():
        array._runtime.upload(array._address, np.ascontiguousarray(values.transpose(order)), 0)
    return array
