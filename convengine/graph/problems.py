"""A graph's convolution as a Problem, which the contest finds a kernel for."""

from __future__ import annotations

import functools
from typing import Any

from convengine._support.limits import MAX_STEP
from convengine.errors import ArgumentError
from convengine.graph.nodes import Node
from convengine.graph.tensors import Tensor
from convengine.graph.weights import layout_on
from convengine.ir.encoding import Encodings
from convengine.ir.epilogue import Epilogue
from convengine.ir.formula import Term
from convengine.ir.problem import Kind, Problem
from convengine.ir.prologue import Prologue
from convengine.ir.tensor import DType, Ints, TensorSpec


def pose(node: Node, conv: Any, given: dict[str, Tensor], w_bits: int) -> tuple[Problem, dict[str, Tensor]]:
    """The problem of a Conv without expressions on those tensors, and the views that its kernel takes."""
    tensors, (stride, dilation, padding) = dict(given), (conv.stride, conv.dilation, list(conv.padding))
    if not stride:
        stride, dilation, padding = (1,), (1,), [(0, 0)]
        for role in tensors.keys() & {"x", "y", "side_input"}:
            tensors[role] = tensors[role].reshaped((*tensors[role].spec.shape, 1)) or tensors[role]
    for axis, (before, after) in enumerate(padding):
        least = (0, 1 - max(stride[axis], dilation[axis])) if conv.transposed else (-MAX_STEP, -MAX_STEP)
        if before < least[0] or after < least[1] or max(before, after) > MAX_STEP:
            raise ArgumentError(f"{node.label}: its padding is {conv.padding}, which is out of range")
        if not conv.transposed and min(before, after) < 0:
            tensors["x"] = tensors["x"].sliced(2 + axis, max(-before, 0), after if after < 0 else None)
            padding[axis] = max(before, 0), max(after, 0)
    specs = {role: tensor.spec.canonical() for role, tensor in tensors.items()}
    epilogue = Epilogue(
        specs.get("bias"), specs.get("side_input"), slope=specs.get("slope"), **_fields(conv.activation)
    )
    prologue = Prologue(specs.get("x_scale"), specs.get("x_shift"), **_fields(conv.x_activation))
    kind, geometry = Kind.DECONV if conv.transposed else Kind.CONV, (stride, tuple(padding), dilation)
    x, y = specs["x"], specs["y"]
    encodings = None
    if "w_scale" in specs:
        held: dict[str, Any] = {role: each.encoding for role, each in tensors.items() if each.encoding}
        held |= {"table": conv.table.encoding, "entries": conv.table.table} if conv.table else {}
        encodings = Encodings(specs["w_scale"], sums=conv.sums, w_bits=w_bits, **held)
    w = _weights_spec(
        conv.weights.shape + (1,) * (not conv.stride), DType.INT8 if encodings else x.dtype, x.device
    )
    return Problem(kind, x, w, y, *geometry, conv.groups, epilogue, True, prologue, encodings), tensors


def _fields(term: Term | None) -> dict[str, Any]:
    return {"activation": term.function, "alpha": term.alpha, "beta": term.beta} if term else {}


@functools.lru_cache(1024)
def _weights_spec(shape: Ints, dtype: DType, device: str) -> TensorSpec:
    return TensorSpec(shape, dtype, device, layout_on(device).strides(shape)).canonical()
