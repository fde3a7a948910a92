"""Pooling, resizing and padding as tables of what each index of an axis reads."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine.graph import operations as ops
from convengine.ir.tensor import Ints
from convengine.runtimes.graph_steps import Taps


def taps_of(operation: Any, source: Ints, result: Ints) -> dict[int, Taps]:
    """The table of each axis that an operation without expressions changes."""
    tables: dict[int, Taps] = {}
    for axis, (old, new) in enumerate(zip(source, result, strict=True)):
        match operation:
            case ops.Pool() if axis >= 2:
                tables[axis] = _pool(operation, axis - 2, old, new)
            case ops.AdaptivePool() if old != new:
                tables[axis] = _adaptive_pool(old, new)
            case ops.Resize() if old != new or operation.scales[axis] not in (None, 1):
                tables[axis] = _resize(operation, old, new, operation.scales[axis])
            case ops.Pad() if operation.padding[axis] != (0, 0):
                tables[axis] = _pad(operation.border, old, *operation.padding[axis])
    return tables


def _shares(indices: NDArray[Any], counted: NDArray[Any]) -> Taps:
    """Taps of equal weight, which would sum to 1 over those that are counted."""
    return Taps(indices, np.broadcast_to(1 / counted.sum(1, keepdims=True).clip(1), indices.shape))


def _pool(pool: Any, axis: int, old: int, new: int) -> Taps:
    before, after = pool.padding[axis]
    starts = np.arange(new)[:, None] * pool.stride[axis] - before
    indices = starts + np.arange(pool.window[axis]) * pool.dilation[axis]
    exists = (indices >= 0) & (indices < old)
    return _shares(np.where(exists, indices, -1), indices < old + after if pool.counts_padding else exists)


def _adaptive_pool(old: int, new: int) -> Taps:
    places = np.arange(new)[:, None]
    starts, stops = places * old // new, -(-(places + 1) * old // new)
    indices = starts + np.arange((stops - starts).max())
    return _shares(np.where(indices < stops, indices, -1), indices < stops)


def _resize(resize: ops.Resize, old: int, new: int, scale: float | None) -> Taps:
    length, index = old * scale if scale else new, np.arange(new, dtype=np.float64)[:, None]
    match resize.coordinates:
        case ops.Coordinates.ALIGN_CORNERS:
            places = index * (old - 1) / (length - 1) if length > 1 else index * 0
        case ops.Coordinates.ASYMMETRIC:
            places = index * old / length
        case ops.Coordinates.PYTORCH_NEAREST:
            places = (index.astype(np.float32) * (np.float32(old) / np.float32(length))).astype(np.float64)
        case ops.Coordinates.PYTORCH_HALF_PIXEL if new == 1:
            places = index
        case ops.Coordinates.HALF_PIXEL_SYMMETRIC:
            places = old / 2 * (1 - new / length) + (index + 0.5) * old / length - 0.5
        case _:
            places = (index + 0.5) * old / length - 0.5
    share, low = np.modf(places.clip(0, old - 1))
    low = low.astype(np.int64)
    if resize.interpolation is ops.Interpolation.LINEAR:
        return Taps(np.hstack([low, np.where(share > 0, low + 1, -1)]), np.hstack([1 - share, share]))
    rounds_up = {
        ops.Interpolation.FLOOR: False,
        ops.Interpolation.CEIL: share > 0,
        ops.Interpolation.ROUND_PREFER_FLOOR: share > 0.5,
        ops.Interpolation.ROUND_PREFER_CEIL: share >= 0.5,
    }[resize.interpolation]
    return Taps(low + rounds_up, np.ones(low.shape))


def _pad(border: ops.Border, old: int, before: Any, after: Any) -> Taps:
    kept = np.arange(max(-before, 0), old + min(after, 0))
    blank: Any = {"constant_values": -1} if border is ops.Border.CONSTANT else {}
    indices = np.pad(kept, (max(before, 0), max(after, 0)), border.value, **blank)[:, None]
    return Taps(indices, np.ones(indices.shape))
