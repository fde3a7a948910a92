"""PyTorch's six functions. Whatever is not plainly ours goes to PyTorch, which also words the errors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from convengine.arrays.torch import PLAIN_TYPES
from convengine.engine import Engine
from convengine.errors import ArgumentError, ArgumentTypeError
from convengine.torch.autograd import is_transformed, run
from convengine.torch.eager import Prepared
from convengine.torch.engines import require_engine
from convengine.torch.passes import Geometry, Pass, is_channels_last

PerAxis: TypeAlias = int | Sequence[int]

DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64
_MAX_PREPARED = 4096
_prepared: dict[tuple[Any, ...], Prepared] = {}


def _per_axis(value: Any, axes: int, least: int) -> tuple[int, ...]:
    """Empty if PyTorch would refuse it, or it is not made of plain integers."""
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
    axes = len(taps)
    stride, dilation, extra = (
        _per_axis(stride, axes, 1),
        _per_axis(dilation, axes, 1),
        _per_axis(output_padding, axes, 0),
    )
    if not (stride and dilation and extra and type(groups) is int and groups > 0):
        return None
    if not isinstance(padding, str) or is_deconv:
        pairs = tuple((size, size) for size in _per_axis(padding, axes, 0))
    elif padding == "same" and max(stride) == 1:
        totals = [(count - 1) * gap for count, gap in zip(taps, dilation, strict=True)]
        pairs = tuple((total // 2, total - total // 2) for total in totals)
    else:
        pairs = ((0, 0),) * axes if padding == "valid" else ()
    return Geometry(is_deconv, stride, pairs, extra, dilation, groups) if pairs else None


def _find_pass(is_deconv: bool, axes: int, x: Tensor, w: Tensor, steps: tuple[Any, ...]) -> Pass | None:
    if x.dim() != axes + 2 or w.dim() != axes + 2 or 0 in x.shape[1:] or 0 in w.shape:
        return None
    geometry = find_geometry(is_deconv, w.shape[2:], *steps)
    return None if geometry is None else Pass(geometry, None, is_channels_last(x) or is_channels_last(w))


def _recall(is_deconv: bool, axes: int, x: Tensor, w: Tensor, steps: tuple[Any, ...]) -> Prepared | None:
    key = is_deconv, axes, steps, x.shape, x.stride(), w.shape, w.stride()
    try:
        return _prepared[key]
    except (KeyError, TypeError) as miss:  # A list or a symbolic extent has no hash.
        is_hashable = isinstance(miss, KeyError)
    pass_ = _find_pass(is_deconv, axes, x, w, steps)
    prepared = pass_ and Prepared(pass_, x, w)
    if prepared and is_hashable:
        if len(_prepared) >= _MAX_PREPARED:
            _prepared.clear()
        _prepared[key] = prepared
    return prepared


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    stays = tensor.dtype in (dtype, torch.float64) or not tensor.is_floating_point()
    return tensor if stays else tensor.to(dtype=dtype)


def _ours(
    is_deconv: bool, axes: int, x: Any, w: Any, bias: Any, steps: tuple[Any, ...], engine: Engine | None
) -> Tensor | None:
    is_plain = (
        type(x) in PLAIN_TYPES and type(w) in PLAIN_TYPES and (bias is None or type(bias) in PLAIN_TYPES)
    )
    device_type = is_plain and ("cuda" if x.is_cuda else x.is_cpu and "cpu")
    if not (device_type and x.layout is w.layout is torch.strided) or x.is_nested or w.is_nested:
        return None
    is_compiling = torch.compiler.is_compiling()
    # What is traced or exported must run where convengine is not. In PyTorch 2.11, `is_exporting()` is
    # true under torch.compile as well.
    if (torch.compiler._is_exporting_flag or is_transformed()) if is_compiling else torch._C._is_tracing():
        return None
    if x.dim() == axes + 1:
        y = _ours(is_deconv, axes, x.unsqueeze(0), w, bias, steps, engine)
        return None if y is None else y.squeeze(0)
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        x, w = _autocast(x, dtype), _autocast(w, dtype)
        bias = None if bias is None else _autocast(bias, dtype)
    dtype = x.dtype
    if dtype not in DTYPES or w.dtype != dtype or (bias is not None and bias.dtype != dtype):
        return None
    try:
        if is_compiling:
            pass_ = _find_pass(is_deconv, axes, x, w, steps)
            return (
                None if pass_ is None else run(Pass(pass_.geometry, engine, pass_.channels_last), x, w, bias)
            )
        prepared = _recall(is_deconv, axes, x, w, steps)
        return None if prepared is None else prepared.run(engine, x, w, bias)
    except (ArgumentError, ArgumentTypeError):
        return None


def convolve(
    is_deconv: bool, axes: int, x: Any, w: Any, bias: Any, steps: tuple[Any, ...], engine: Engine | None
) -> Tensor:
    """`steps` are stride, padding, output padding, dilation and groups."""
    if engine is not None:
        require_engine(engine)
    y = _ours(is_deconv, axes, x, w, bias, steps, engine)
    if y is not None:
        return y
    stride, padding, output_padding, dilation, groups = steps
    arguments = (
        (stride, padding, output_padding, groups, dilation)
        if is_deconv
        else (stride, padding, dilation, groups)
    )
    theirs: Tensor = getattr(torch, f"conv_transpose{axes}d" if is_deconv else f"conv{axes}d")(
        x, w, bias, *arguments
    )
    return theirs


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    engine: Engine | None = None,
) -> Tensor:
    """As `torch.nn.functional.conv1d`."""
    return convolve(False, 1, input, weight, bias, (stride, padding, 0, dilation, groups), engine)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    engine: Engine | None = None,
) -> Tensor:
    """As `torch.nn.functional.conv2d`."""
    return convolve(False, 2, input, weight, bias, (stride, padding, 0, dilation, groups), engine)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    engine: Engine | None = None,
) -> Tensor:
    """As `torch.nn.functional.conv3d`."""
    return convolve(False, 3, input, weight, bias, (stride, padding, 0, dilation, groups), engine)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    engine: Engine | None = None,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose1d`."""
    return convolve(True, 1, input, weight, bias, (stride, padding, output_padding, dilation, groups), engine)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    engine: Engine | None = None,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose2d`."""
    return convolve(True, 2, input, weight, bias, (stride, padding, output_padding, dilation, groups), engine)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    engine: Engine | None = None,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose3d`."""
    return convolve(True, 3, input, weight, bias, (stride, padding, output_padding, dilation, groups), engine)
