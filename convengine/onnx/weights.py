"""A model's tensors as read-only arrays, from the model's own file or from those beside it.

They are read and not mapped, so a file may be replaced while its model is in use.
"""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from convengine._support.limits import MAX_ONNX_BYTES, MIB
from convengine.errors import brief
from convengine.onnx.wire import Span, Stored


def numpy_type(code: int) -> np.dtype[Any]:
    """NumPy's type for a TensorProto.DataType."""
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ValueError(f"{code} is not one of ONNX's element types") from None


def frozen(array: Any) -> NDArray[Any]:
    """The array, made read-only, so that a Graph does not copy it."""
    result: NDArray[Any] = np.asanyarray(array)
    result.flags.writeable = False
    return result


class Weights:
    """Reads the tensors of one model. `path` is None if the model came from memory."""

    def __init__(self, file: BinaryIO, path: Path | None) -> None:
        self._file, self._path = file, path

    def read(self, stored: Stored) -> NDArray[Any]:
        """A tensor's values. It raises ValueError if they do not match its description."""
        tensor = stored.tensor
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError(f"its shape is {brief(list(tensor.dims))}")
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return frozen(self._external(tensor))
            if stored.raw:
                return frozen(_raw(tensor, self._file, stored.raw))
            numpy_type(tensor.data_type)
            return frozen(numpy_helper.to_array(tensor))
        except (TypeError, ValueError) as error:
            raise ValueError(f"tensor {brief(tensor.name)}: {error}") from error

    def read_sparse(self, sparse: onnx.SparseTensorProto) -> NDArray[Any]:
        """A sparse tensor's values, with its zeros."""
        values, indices = (self.read(Stored(each)) for each in (sparse.values, sparse.indices))
        if math.prod(sparse.dims) * values.itemsize > MAX_ONNX_BYTES:
            name, limit = brief(sparse.values.name), MAX_ONNX_BYTES // MIB
            raise ValueError(f"tensor {name} is larger than the limit of {limit} MiB")
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense.put(
            indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape), values
        )
        return frozen(dense)

    def embed(self, message: Any) -> None:
        """Moves all external data into a message, at any depth, so that no other library opens a file."""
        if not isinstance(message, onnx.TensorProto):
            for field, value in message.ListFields():
                if field.message_type:
                    for inner in [value] if hasattr(value, "ListFields") else value:
                        self.embed(inner)
        elif message.data_location == onnx.TensorProto.EXTERNAL:
            message.CopyFrom(numpy_helper.from_array(self.read(Stored(message)), message.name))

    def _external(self, tensor: onnx.TensorProto) -> NDArray[Any]:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        try:
            with self._locate(location).open("rb") as file:
                size, start = os.fstat(file.fileno()).st_size, int(entries.get("offset", 0))
                stop = start + int(entries["length"]) if "length" in entries else size
                if "length" not in entries and _is_plain(dtype := numpy_type(tensor.data_type)):
                    stop = start + math.prod(tensor.dims) * dtype.itemsize
                if not 0 <= start <= stop <= size:
                    raise ValueError(
                        f"its data is bytes {start} to {stop} of {brief(location)}, which has {size}"
                    )
                return _raw(tensor, file, Span(start, stop))
        except OSError as error:
            raise ValueError(
                f"its external data {brief(location)} cannot be read: {error.strerror}"
            ) from error

    def _locate(self, location: str) -> Path:
        if self._path is None:
            raise ValueError(
                "it has external data, and a model from memory has no folder; load it by its path"
            )
        # In a download cache, the model and its data are both links into one other folder.
        folders = [Path(os.path.realpath(self._path.parent)), Path(os.path.realpath(self._path)).parent]
        relative, target = Path(location), Path(os.path.realpath(folders[0] / location))
        is_inside = target.is_relative_to(folders[0]) or target.parent == folders[1]
        if relative.is_absolute() or ".." in relative.parts or not is_inside:
            raise ValueError(f"its external data {brief(location)} lies outside the model's folder")
        if target.exists() and not target.is_file():
            raise ValueError(f"its external data {brief(location)} is not a plain file")
        return target


def _is_plain(dtype: np.dtype[Any]) -> bool:
    """Whether it is one of NumPy's own numbers. ONNX packs some of the others into parts of bytes."""
    return dtype.kind in "biufc" and dtype.isbuiltin == 1


def _raw(tensor: onnx.TensorProto, file: BinaryIO, span: Span) -> NDArray[Any]:
    dtype, length = numpy_type(tensor.data_type), span.stop - span.start
    file.seek(span.start)
    if not _is_plain(dtype):
        whole = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=file.read(length))
        return numpy_helper.to_array(whole)
    if length != (expected := math.prod(tensor.dims) * dtype.itemsize):
        shape = brief(list(tensor.dims))
        raise ValueError(f"it has {length} bytes; expected {expected}, for {dtype} of shape {shape}")
    array = np.empty(tuple(tensor.dims), dtype.newbyteorder("<"))
    if file.readinto(array.reshape(-1).view(np.uint8)) != length:  # type: ignore[attr-defined]
        raise ValueError("its file was cut short while it was read")
    return array.astype(dtype, copy=False).view(dtype)
