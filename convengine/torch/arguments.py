"""Reads the arguments of PyTorch's convolutions, and refuses what PyTorch would."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from convengine.torch.passes import Geometry, Pass, is_channels_last


def per_axis(value: Any, axes: int, least: int) -> tuple[int, ...]:
    """An argument as one integer for each axis, or () if PyTorch would refuse it or it has other types."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    is_valid = len(values) in (1, axes) and all(type(v) is int and v >= least for v in values)
    return values * (axes // len(values)) if is_valid else ()


def find_geometry(
    is_deconv: bool,
    taps: Sequence[int],
    stride: Any,
    padding: Any,
    output_padding: Any,
    dilation: Any,
    groups: Any,
) -> Geometry | None:
    """The Geometry for PyTorch's arguments, or None if they are out of range or not plain integers."""
    axes = len(taps)
    stride, dilation, extra = (
        per_axis(stride, axes, 1),
        per_axis(dilation, axes, 1),
        per_axis(output_padding, axes, 0),
    )
    if not (stride and dilation and extra and type(groups) is int and groups > 0):
        return None
    if not isinstance(padding, str) or is_deconv:
        pairs = tuple((size, size) for size in per_axis(padding, axes, 0))
    elif padding == "same" and max(stride) == 1:
        totals = [(count - 1) * gap for count, gap in zip(taps, dilation, strict=True)]
        pairs = tuple((total // 2, total - total // 2) for total in totals)
    else:
        pairs = ((0, 0),) * axes if padding == "valid" else ()
    return Geometry(is_deconv, stride, pairs, extra, dilation, groups) if pairs else None


def find_pass(is_deconv: bool, axes: int, x: Tensor, w: Tensor, steps: tuple[Any, ...]) -> Pass | str:
    """The Pass for a call, or the reason why there is none.

    Everything is checked here, since a compiled graph cannot fall back to PyTorch later.
    """
    if x.dim() != axes + 2 or w.dim() != axes + 2:
        return "its tensors have the wrong number of axes"
    if 0 in x.shape[1:] or 0 in w.shape:
        return "a tensor is empty in another axis than the batch"
    geometry = find_geometry(is_deconv, w.shape[2:], *steps)
    if geometry is None:
        return "its stride, padding, dilation or groups is out of range, or is not made of Python's integers"
    groups = geometry.groups
    if x.shape[1] != (w.shape[0] if is_deconv else w.shape[1] * groups) or w.shape[0] % groups:
        return "its weights do not fit its input's channels"
    limits = zip(geometry.output_padding, geometry.stride, geometry.dilation, strict=True)
    if any(extra >= max(stride, dilation) for extra, stride, dilation in limits):
        return "its output padding is not below its stride or dilation"
    if any(extent < (0 if is_deconv else 1) for extent in geometry.result_shape(x.shape, w.shape)[2:]):
        return "its input is too small"
    return Pass(geometry, None, is_channels_last(x) or is_channels_last(w))
