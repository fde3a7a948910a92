"""Opens a model from a path, from bytes or from a ModelProto, within the limits."""

from __future__ import annotations

import contextlib
import functools
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import onnx.inliner

from convengine._support.files import read_bytes
from convengine._support.limits import MAX_NESTING, MAX_ONNX_BYTES, MAX_ONNX_NODES, MIB
from convengine.errors import ArgumentTypeError, ConfigError, ConvEngineError, brief, printable
from convengine.onnx import wire
from convengine.onnx.weights import Weights


@dataclass(frozen=True)
class Source:
    """An open model. Its functions are inlined, and its graph's initializers are kept apart, unread."""

    label: str  # What a message calls it.
    model: onnx.ModelProto
    initializers: list[wire.Stored]
    weights: Weights


@contextlib.contextmanager
def opened(source: object) -> Iterator[Source]:
    """The model, whose weights can be read until the block ends."""
    path = Path(os.fsdecode(source)) if isinstance(source, str | os.PathLike) else None
    label = "the model" if path is None else printable(path)
    with _open_file(path) if path else _open_memory(source) as file:
        if (size := file.seek(0, os.SEEK_END)) > MAX_ONNX_BYTES:
            raise ConfigError(f"{label}: it is larger than the limit of {MAX_ONNX_BYTES // MIB} MiB")
        try:
            model, initializers = wire.parse(file, size)
            if not model.graph.output:
                raise ValueError("it has no graph with an output")
            model = inlined(model)
        except ConvEngineError:
            raise
        except Exception as error:  # Protobuf's, the inliner's and the system's.
            raise ConfigError(f"{label} cannot be read as an ONNX model: {printable(error)}") from error
        yield Source(label, model, initializers, Weights(file, path))


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its functions inlined. It raises ValueError if that would be past the limits."""
    if _count_nodes(model) > MAX_ONNX_NODES:
        raise ValueError(f"it has more than the limit of {MAX_ONNX_NODES:,} nodes")
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """The graphs that a node holds as attributes, such as the branches of an If."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _open_file(path: Path) -> BinaryIO:
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            return path.open("rb")
    return io.BytesIO(read_bytes(path, MAX_ONNX_BYTES))  # It reads a pipe, or says what is wrong.


def _open_memory(source: object) -> BinaryIO:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(bytes(source))
    if not isinstance(source, onnx.ModelProto):
        raise ArgumentTypeError(f"source is {brief(source)}; expected a path, bytes or an onnx.ModelProto")
    try:
        return io.BytesIO(source.SerializeToString())
    except Exception as error:  # Each implementation of protobuf has its own.
        raise ConfigError(
            f"the model is larger than the limit of {MAX_ONNX_BYTES // MIB} MiB, or nested too deeply "
            f"({printable(error)}); save it with external data, and load it by its path"
        ) from error


def _count_nodes(model: onnx.ModelProto) -> int:
    """The number of nodes that the model would have with its functions inlined.

    A few functions that each call the next twice can make billions.
    """
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}

    @functools.cache
    def in_function(key: tuple[str, str, str], depth: int) -> int:
        return in_graph(functions[key], depth) if key in functions else 0

    def in_graph(graph: Any, depth: int) -> int:
        if depth > MAX_NESTING:
            raise ValueError(f"it is nested deeper than the limit of {MAX_NESTING} levels")
        return sum(
            1
            + in_function((node.domain, node.op_type, node.overload), depth + 1)
            + sum(in_graph(inner, depth + 1) for inner in subgraphs(node))
            for node in graph.node
        )

    return in_graph(model.graph, 0)
