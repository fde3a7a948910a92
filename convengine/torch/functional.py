"""Drop-in versions of PyTorch's six convolution functions.

A call that the engine cannot plainly take goes to PyTorch, which so also writes the error messages.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from convengine.arrays.torch import PLAIN_TYPES
from convengine.engine import Engine
from convengine.errors import ArgumentError, ArgumentTypeError
from convengine.torch import casting
from convengine.torch.arguments import find_pass
from convengine.torch.eager import Prepared
from convengine.torch.engines import engine_numbered, require_engine
from convengine.torch.handbacks import hand_back, reason_for
from convengine.torch.observers import is_intercepted
from convengine.torch.operator import dispatch
from convengine.torch.passes import Pass, is_channels_last, is_recorded
from convengine.torch.shortcuts import Expression, applied, constant, with_shortcuts
from convengine.torch.visits import is_recording

PerAxis: TypeAlias = int | Sequence[int]

DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64
_MAX_PREPARED = 2048
_prepared: dict[tuple[Any, ...], Prepared] = {}


def _recall(is_deconv: bool, axes: int, x: Tensor, w: Tensor, steps: tuple[Any, ...]) -> Prepared | str:
    key = is_deconv, axes, steps, *x.shape, x.stride(), *w.shape, w.stride()
    try:
        return _prepared[key]
    except (KeyError, TypeError) as miss:  # A list or a symbolic extent has no hash.
        if isinstance(miss, TypeError):
            return _prepare(is_deconv, axes, x, w, steps)
    # A layer's sizes share one Prepared, which is kept under a key without them too.
    layer = is_deconv, axes, steps, x.dim(), x.shape[1:2], is_channels_last(x), w.shape, w.stride()
    prepared: Prepared | str | None = _prepared.get(layer)
    if (
        not isinstance(prepared, Prepared)
        or min(*x.shape, *prepared.pass_.geometry.result_shape(x.shape, w.shape)) < 1
    ):
        prepared = _prepare(is_deconv, axes, x, w, steps)
    if isinstance(prepared, Prepared):
        if len(_prepared) >= _MAX_PREPARED:
            _prepared.clear()
        _prepared[key] = _prepared[layer] = prepared
    return prepared


def _prepare(is_deconv: bool, axes: int, x: Tensor, w: Tensor, steps: tuple[Any, ...]) -> Prepared | str:
    pass_ = find_pass(is_deconv, axes, x, w, steps)
    return pass_ if isinstance(pass_, str) else Prepared(pass_, x, w)


def _is_cast(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype not in (dtype, torch.float64) and tensor.is_floating_point()


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype=dtype) if _is_cast(tensor, dtype) else tensor


def _ours(
    is_deconv: bool, axes: int, x: Any, w: Any, bias: Any, steps: tuple[Any, ...], engine: Engine | None
) -> Tensor | str:
    """Computes a call with convengine, or returns the reason why it is left to PyTorch."""
    is_compiling = torch.compiler.is_compiling()
    # In PyTorch 2.11, `is_exporting()` is true under torch.compile as well.
    if torch.compiler._is_exporting_flag if is_compiling else torch._C._is_tracing():
        return "it is being exported or traced, to run without convengine"
    for tensor in (x, w) if bias is None else (x, w, bias):
        if type(tensor) not in PLAIN_TYPES:
            return f"an operand is a {type(tensor).__name__}, which is no plain tensor"
    device_type = "cuda" if x.is_cuda else x.is_cpu and "cpu"
    if not device_type:
        return f"its input is on {x.device.type}"
    if not x.layout is w.layout is torch.strided or x.is_nested or w.is_nested:
        return "an operand is sparse, nested or in another layout that has no strides"
    if x.dim() == axes + 1:
        y = _ours(is_deconv, axes, x.unsqueeze(0), w, bias, steps, engine)
        return y if isinstance(y, str) else y.squeeze(0)
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        x, w = _autocast(x, dtype), _autocast(w, dtype)
        bias = None if bias is None else _autocast(bias, dtype)
    dtype = x.dtype
    if dtype not in DTYPES:
        return f"its input is {dtype}"
    if w.dtype != dtype or (bias is not None and bias.dtype != dtype):
        return "its operands differ in type"
    if is_compiling:
        return _compiled(is_deconv, axes, x, w, bias, steps, engine)
    prepared = _recall(is_deconv, axes, x, w, steps)
    try:
        return prepared if isinstance(prepared, str) else prepared.run(engine, x, w, bias)
    except (ArgumentError, ArgumentTypeError) as error:
        return reason_for(error)


def _compiled(
    is_deconv: bool, axes: int, x: Tensor, w: Tensor, bias: Any, steps: tuple[Any, ...], engine: Engine | None
) -> Tensor | str:
    pass_ = find_pass(is_deconv, axes, x, w, steps)
    if isinstance(pass_, str):
        return pass_
    if w.device != x.device or (bias is not None and bias.device != x.device):
        return "its operands are on different devices"
    shape = pass_.geometry.result_shape(x.shape, w.shape)
    if bias is not None and bias.shape != shape[1:2]:
        return "its bias does not fit its result's channels"
    if 0 in shape[2:]:
        # PyTorch computes such a deconv eagerly, but cannot trace it. The sums give zero gradients.
        return (x.sum() + w.sum() + (0 if bias is None else bias.sum())).to(x.dtype).expand(shape).clone()
    return dispatch(Pass(pass_.geometry, engine, pass_.channels_last), x, w, bias)


def convolve(
    is_deconv: bool, axes: int, x: Any, w: Any, bias: Any, steps: tuple[Any, ...], engine: Engine | None
) -> Tensor:
    """Computes a conv or deconv with convengine if it can, and otherwise with PyTorch.

    `steps` are stride, padding, output padding, dilation and groups.
    """
    if not torch.compiler.is_dynamo_compiling():
        return convolve_eagerly(is_deconv, axes, x, w, bias, steps, engine)
    if is_recording():
        require_engine(engine)
        return convolution(is_deconv, axes, x, w, bias, steps, 0 if engine is None else engine._number)
    return convolve_in_python(is_deconv, axes, x, w, bias, steps, engine)


def convolve_in_python(
    is_deconv: bool, axes: int, x: Any, w: Any, bias: Any, steps: tuple[Any, ...], engine: Engine | None
) -> Tensor:
    """`convolve` without its shortcuts, which Dynamo traces into calls of our operator."""
    if engine is not None:
        require_engine(engine)
    y = _ours(is_deconv, axes, x, w, bias, steps, engine)
    if not isinstance(y, str):
        return y
    theirs = _theirs(is_deconv, axes, x, w, bias, steps)
    hand_back(engine, y)  # Only now, since a call that PyTorch refuses too is just an error.
    return theirs


def _plan(
    is_deconv: bool, axes: int, x: Any, w: Any, bias: Any, steps: tuple[Any, ...], engine: Engine | None
) -> Expression | None:
    """A call's shortcut. One that first changes a tensor goes on with the shortcut of the changed call."""
    tensors = {place: each for place, each in ((2, x), (3, w), (4, bias)) if each is not None}
    if x.dim() == axes + 1:
        y = applied(convolve_eagerly, 0, 1, applied(Tensor.unsqueeze, 2, constant(0)), 3, 4, 5, 6)
        return applied(Tensor.squeeze, y, constant(0))
    if any(each.dtype not in DTYPES for each in tensors.values()):
        return None
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        cast = {place for place, each in tensors.items() if _is_cast(each, dtype)}
        if is_recorded(x, w, bias) and x.dtype is not torch.float64 and casting.can_cast(w, bias):
            prepared = _recall(is_deconv, axes, x, w, steps)
            if x.dtype is dtype and isinstance(prepared, Prepared):
                return casting.shortcut(prepared, engine, (x, w, bias), 6, 2, 3, 4)
            cast = cast & {2} or cast
        if cast:
            given = (applied(Tensor.to, i, constant(dtype)) if i in cast else i for i in range(7))
            return applied(convolve_eagerly, *given)
    prepared = _recall(is_deconv, axes, x, w, steps)
    if isinstance(prepared, str) or any(each.dtype != x.dtype for each in tensors.values()):
        return None
    return prepared.shortcut(engine, (x, w, bias), 6, 2, 3, 4)


_AUTOCAST = [
    functools.partial(read, device)
    for read in (torch.is_autocast_enabled, torch.get_autocast_dtype)
    for device in ("cpu", "cuda")
]
convolve_eagerly: Callable[..., Tensor] = with_shortcuts(convolve_in_python, _plan, *_AUTOCAST)


def convolution(
    is_deconv: bool, axes: int, x: Any, w: Any, bias: Any, steps: tuple[Any, ...], engine_number: int
) -> Tensor:
    """`convolve` as one node of a graph that Dynamo captures for convengine.

    PyTorch's own fake convolution guards on the sizes at which it changes kernels, which would recompile.
    """
    if (type(x) in PLAIN_TYPES and not is_intercepted()) or not is_fake(x):
        return convolve(is_deconv, axes, x, w, bias, steps, engine_numbered(engine_number))
    from convengine.torch.capture import fakes

    fakes.require_tractable(x)
    tensors = [each for each in (x, w, bias) if each is not None]
    is_plain = len({(type(each), each.dtype, each.device) for each in tensors}) == 1
    is_special = torch._C._is_any_autocast_enabled() or (
        torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    )
    pass_ = find_pass(is_deconv, axes, x, w, steps) if is_plain and not is_special else ""
    if isinstance(pass_, str):
        return _theirs(is_deconv, axes, x, w, bias, steps)
    return fakes.fake_result(pass_, x, w)


def _theirs(is_deconv: bool, axes: int, x: Any, w: Any, bias: Any, steps: tuple[Any, ...]) -> Tensor:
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
    """A drop-in replacement for `torch.nn.functional.conv1d`."""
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
    """A drop-in replacement for `torch.nn.functional.conv2d`."""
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
    """A drop-in replacement for `torch.nn.functional.conv3d`."""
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
    """A drop-in replacement for `torch.nn.functional.conv_transpose1d`."""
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
    """A drop-in replacement for `torch.nn.functional.conv_transpose2d`."""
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
    """A drop-in replacement for `torch.nn.functional.conv_transpose3d`."""
    return convolve(True, 3, input, weight, bias, (stride, padding, output_padding, dilation, groups), engine)
