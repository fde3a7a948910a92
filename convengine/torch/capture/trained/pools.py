"""Replaces global means, pooling and upsampling."""

from __future__ import annotations

import math
from typing import Any

from torch import fx

from convengine.errors import UnsupportedError
from convengine.runtimes.training_steps import Window
from convengine.torch.arguments import per_axis
from convengine.torch.capture.calls import argument, example, label_of, name_of
from convengine.torch.capture.trained.nodes import (
    is_image,
    put_layer,
    read_example,
    require_kernels,
    shape_of,
)
from convengine.torch.training.pooling import GlobalMean, Pooling, Upsampling

WINDOWS = "max_pool2d", "avg_pool2d", "interpolate"
_MAX_TAPS = 64  # A kernel's loop over them is unrolled.


def replace_mean(node: fx.Node) -> None:
    """Replaces a mean over all positions."""
    require_kernels(node)
    x: Any = argument(node, 0, "input")
    rank, shape = example(x).dim(), shape_of(node)
    if rank < 3:
        return
    if name_of(node) == "mean":
        axes = argument(node, 1, "dim")
        axes = axes if isinstance(axes, tuple | list) else [axes]
        is_global = all(type(axis) is int for axis in axes) and {axis % rank for axis in axes} == {
            *range(2, rank)
        }
    else:
        is_global = name_of(node).endswith(f"{rank - 2}d") and all(n == 1 for n in shape[2:])
    if is_global and is_image(x) and example(x).dtype is example(node).dtype:
        put_layer(GlobalMean(len(shape) == rank), (x,), [node], node, example(node))


def replace_windows(node: fx.Node) -> str:
    """Replaces one of WINDOWS, and returns its name."""
    x: Any = argument(node, 0, "input")
    if name_of(node) == "max_pool2d" and isinstance(example(node), tuple):
        raise UnsupportedError("it gives its indices")
    require_kernels(node)
    if example(x).dim() != 4:
        raise UnsupportedError("no kernel has its images")
    if name_of(node) == "interpolate":
        value = read_example(node)
        put_layer(Upsampling(_factors(node, x), value.dtype), (x,), [node], node, value)
    else:
        put_layer(Pooling(_window(node)), (x,), [node], node, example(node))
    return f"{label_of(node)} ({node.name})"


def _window(node: fx.Node) -> Window:
    taps = per_axis(argument(node, 1, "kernel_size"), 2, 1)
    stride, padding = (
        per_axis(argument(node, 2, "stride") or taps, 2, 1),
        per_axis(argument(node, 3, "padding", 0), 2, 0),
    )
    is_max = name_of(node) == "max_pool2d"
    if is_max:
        is_plain = per_axis(argument(node, 4, "dilation", 1), 2, 1) == (1, 1)
    else:
        counts_all = argument(node, 5, "count_include_pad", True) is True or not any(padding)
        is_plain = counts_all and argument(node, 6, "divisor_override") is None
    if not (is_plain and taps and math.prod(taps) <= _MAX_TAPS and stride and padding) or argument(
        node, 4 + is_max, "ceil_mode"
    ):
        raise UnsupportedError("no kernel has its windows")
    return Window(taps, stride, padding, is_max, 1.0 if is_max else 1 / math.prod(taps))


def _factors(node: fx.Node, x: fx.Node) -> tuple[int, ...]:
    scale = argument(node, 2, "scale_factor")
    scales = scale if isinstance(scale, tuple | list) else [scale] * 2
    ratios = [new / old for new, old in zip(shape_of(node)[2:], shape_of(x)[2:], strict=True)]
    # For other factors, the rounding of PyTorch's places may take a pixel's neighbour.
    factors = tuple(next((each for each in (1, 2, 4, 8) if ratio == each), 0) for ratio in ratios)
    is_nearest = argument(node, 3, "mode", "nearest") in ("nearest", "nearest-exact")
    if not (is_nearest and all(factors) and (scale is None or tuple(scales) == factors)):
        raise UnsupportedError("it is no repetition of pixels")
    return factors
