"""Parses an ONNX file around its weights.

Protobuf would hold a copy of them for as long as the model lives, and make another for each array.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import onnx

from convengine._support.limits import MAX_ONNX_NODES

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # Fields of a ModelProto, a GraphProto and a TensorProto.
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5
_MAX_FIELDS = 8 * MAX_ONNX_NODES  # A node brings a few initializers and declarations along.


class Span(NamedTuple):
    """Some bytes of a file."""

    start: int
    stop: int


class Stored(NamedTuple):
    """A tensor's description, with the place of its raw data if that was left in the file."""

    tensor: onnx.TensorProto
    raw: Span | None = None


def parse(file: BinaryIO, size: int) -> tuple[onnx.ModelProto, list[Stored]]:
    """The model without its graph's initializers, and those."""
    model, initializers = onnx.ModelProto(), []
    rest, graphs = _without(file, Span(0, size), _GRAPH)
    model.MergeFromString(rest)
    for graph in graphs:
        rest, tensors = _without(file, graph, _INITIALIZER)
        model.graph.SetInParent()
        model.graph.MergeFromString(rest)
        for tensor in tensors:
            rest, raws = _without(file, tensor, _RAW_DATA)
            initializers.append(Stored(onnx.TensorProto.FromString(rest), raws[-1] if raws else None))
    return model, initializers


def _without(file: BinaryIO, message: Span, number: int) -> tuple[bytes, list[Span]]:
    """A message's bytes without the fields of that number, and where the values of those lie."""
    found, kept, position = [], [], message.start
    for start, value in [*_sized_fields(file, message, number), (message.stop, None)]:
        file.seek(position)
        kept.append(file.read(start - position))
        if value:
            found.append(value)
            position = value.stop
    return b"".join(kept), found


def _sized_fields(file: BinaryIO, message: Span, number: int) -> Iterator[tuple[int, Span]]:
    """Where each field of that number starts, and where its value lies."""
    position = message.start
    for _ in range(_MAX_FIELDS):
        if position == message.stop:
            return
        file.seek(position)
        head = file.read(20)
        tag, used = _varint(head, 0)
        kind, length = tag & 7, 4 if tag & 7 == _FIXED_32 else 8
        if tag < 8 or kind not in (_VARINT, _FIXED_64, _SIZED, _FIXED_32):
            raise ValueError(f"byte {position} does not start a field")
        if kind in (_VARINT, _SIZED):
            value, used = _varint(head, used)
            length = value if kind == _SIZED else 0
        stop = position + used + length
        if stop > message.stop:
            raise ValueError(f"the field at byte {position} is cut short")
        if kind == _SIZED and tag >> 3 == number:
            yield position, Span(position + used, stop)
        position = stop
    raise ValueError(f"it has more parts than the limit of {MAX_ONNX_NODES:,} nodes allows")


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """The number that starts there, and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise ValueError("a number in it is cut short")
