"""The six passes as one PyTorch operator, which is what `torch.compile` and dispatch modes see."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from convengine.engine import numbered_engines
from convengine.errors import ConvEngineError
from convengine.torch.passes import Geometry, Pass, compute, gradients

_NAME = "convengine::convolution"
_library = torch.library.Library("convengine", "DEF")  # The operator lives as long as this does.
_library.define(
    "convolution(Tensor first, Tensor second, Tensor? bias, bool is_deconv, SymInt[] stride, "
    "SymInt[] padding, SymInt[] output_padding, SymInt[] dilation, SymInt groups, int engine, "
    "bool channels_last, str result, SymInt[] shape) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)


def dispatch(pass_: Pass, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    is_deconv, stride, padding, output_padding, dilation, groups = pass_.geometry
    ends = [end for pair in padding for end in pair]
    number = 0 if pass_.engine is None else pass_.engine._number
    geometry = is_deconv, stride, ends, output_padding, dilation, groups
    rest = number, pass_.channels_last, pass_.result, pass_.shape or ()
    result: Tensor = torch.ops.convengine.convolution.default(first, second, bias, *geometry, *rest)
    return result


def _read(*arguments: Any) -> Pass:
    is_deconv, stride, ends, output_padding, dilation, groups, number, channels_last, result, shape = (
        arguments
    )
    engine = numbered_engines.get(number)
    if number and engine is None:
        raise ConvEngineError(
            "this graph was compiled for an engine that is gone; expected it to be kept alive"
        )
    padding = tuple(zip(ends[::2], ends[1::2], strict=True))
    geometry = Geometry(is_deconv, tuple(stride), padding, tuple(output_padding), tuple(dilation), groups)
    return Pass(geometry, engine, channels_last, result, tuple(shape) or None)


def _run(first: Tensor, second: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    with torch.no_grad():
        return compute(_read(*arguments), first, second, bias)


def _forward_shape(geometry: Geometry, x: torch.Size, w: torch.Size) -> tuple[int, ...]:
    extents = []
    for extent, taps, stride, ends, extra, dilation in zip(x[2:], w[2:], *geometry[1:5], strict=True):
        overhang = (taps - 1) * dilation + 1 - sum(ends)
        extents.append(
            (extent - 1) * stride + overhang + extra
            if geometry.is_deconv
            else (extent - overhang) // stride + 1
        )
    return x[0], w[1] * geometry.groups if geometry.is_deconv else w[0], *extents


def _fake(first: Tensor, second: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    pass_ = _read(*arguments)
    shape = pass_.shape or _forward_shape(pass_.geometry, first.shape, second.shape)
    order = (0, *range(2, len(shape)), 1) if pass_.channels_last else tuple(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=first.dtype, device=first.device)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.pass_, ctx.has_bias = _read(*inputs[3:]), inputs[2] is not None


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    needed = *ctx.needs_input_grad[:2], ctx.has_bias and ctx.needs_input_grad[2]
    return *gradients(dispatch, ctx.pass_, ctx.saved_tensors, gradient, needed), *[None] * 10


_library.impl("convolution", _run, "CPU")
_library.impl("convolution", _run, "CUDA")
torch.library.register_fake(_NAME, _fake, lib=_library)
torch.library.register_autograd(_NAME, _backward, setup_context=_save, lib=_library)
