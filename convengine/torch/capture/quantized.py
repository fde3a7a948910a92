"""The operators that PyTorch's export flow puts into a quantized model. translations.py registers them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from convengine.errors import UnsupportedError
from convengine.graph.builder import Graph
from convengine.graph.integers import Dequantized
from convengine.graph.nodes import Node

QUANTIZED_NAMESPACE = "quantized_decomposed"
BYTES = torch.int8, torch.uint8
QUANTIZE, DEQUANTIZE = "decomposed_quantize_per_tensor", "decomposed_dequantize_per_tensor"
DEQUANTIZE_CHANNELS = "decomposed_dequantize_per_channel"


def _numbers(*values: Any) -> list[Any]:
    if any(isinstance(each, Node) for each in values):
        raise UnsupportedError("its scale is known only when it runs")
    return [np.asarray(each).item() for each in values]


def quantize(
    graph: Graph, x: Node, scale: Any, zero_point: Any, low: Any, high: Any, dtype: torch.dtype
) -> Node:
    """Its integers may have a narrower range than their type's."""
    scale, zero_point, low, high = _numbers(scale, zero_point, low, high)
    if dtype in BYTES and (low, high) != (torch.iinfo(dtype).min, torch.iinfo(dtype).max):
        x = graph.activation(x, "clip", (low - zero_point) * scale, (high - zero_point) * scale)
    return graph.quantize(x, scale, int(zero_point), dtype)


def dequantize(
    graph: Graph,
    x: Node,
    scale: Any,
    zero_point: Any,
    _low: Any,
    _high: Any,
    dtype: torch.dtype,
    out_dtype: Any = None,
) -> Node:
    """The result's type has been checked."""
    scale, zero_point = _numbers(scale, zero_point)
    return graph.dequantize(x, scale, int(zero_point), dtype)


def weights_of(name: str, arguments: list[Any]) -> Dequantized:
    """What one of the two dequantizations gives for constant tensors."""
    integers, scales, points = (
        np.asarray(each.cpu() if torch.is_tensor(each) else each or 0) for each in arguments[:3]
    )
    along = (
        (-1, *[1] * (integers.ndim - 1 - arguments[3] % integers.ndim)) if name == DEQUANTIZE_CHANNELS else ()
    )
    return Dequantized.of(
        integers, scales.astype(np.float32).reshape(along), points.astype(np.int16).reshape(along)
    )
