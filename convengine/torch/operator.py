"""The six passes as one PyTorch operator, for `torch.compile`, `torch.func` and dispatch modes.

autograd.py gives it its derivatives and its batching rule.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import flop_counter

from convengine.torch.engines import engine_numbered
from convengine.torch.passes import Geometry, Pass, compute, is_recorded
from convengine.torch.shortcuts import Expression, applied, runner, with_shortcuts

library = torch.library.Library("convengine", "DEF")  # The operator lives as long as this does.
library.define(
    "convolution(Tensor first, Tensor second, Tensor? bias, bool is_deconv, SymInt[] stride, "
    "SymInt[] padding, SymInt[] output_padding, SymInt[] dilation, SymInt groups, int engine, "
    "bool channels_last, str result, SymInt[] shape) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
OPERATOR = torch.ops.convengine.convolution.default


def _plan(first: Tensor, second: Tensor, bias: Tensor | None, *arguments: Any) -> Expression | None:
    if is_recorded(first, second, bias) or torch._C._is_torch_function_mode_enabled():
        return None
    return applied(runner(read_pass(*arguments), first), 0, 1, 2)


# Inductor calls it from Python. Going into the dispatcher and out again would cost more than the launch.
# This changes the operator's hash, so it comes before all that is registered for it.
OPERATOR._op = with_shortcuts(OPERATOR._op, _plan, torch._C._is_torch_function_mode_enabled)


def dispatch(pass_: Pass, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    """Runs a pass through PyTorch's dispatcher."""
    is_deconv, stride, padding, output_padding, dilation, groups = pass_.geometry
    ends = [end for pair in padding for end in pair]
    number = 0 if pass_.engine is None else pass_.engine._number
    geometry = is_deconv, stride, ends, output_padding, dilation, groups
    rest = number, pass_.channels_last, pass_.result, pass_.shape or ()
    result: Tensor = OPERATOR(first, second, bias, *geometry, *rest)
    return result


def read_pass(*arguments: Any) -> Pass:
    """The pass that the operator's arguments describe, given all of them but the three tensors."""
    is_deconv, stride, ends, output_padding, dilation, groups, number, channels_last, result, shape = (
        arguments
    )
    padding = tuple(zip(ends[::2], ends[1::2], strict=True))
    geometry = Geometry(is_deconv, tuple(stride), padding, tuple(output_padding), tuple(dilation), groups)
    return Pass(geometry, engine_numbered(number), channels_last, result, tuple(shape) or None)


def _run(first: Tensor, second: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    with torch.no_grad(), forward_ad._set_fwd_grad_enabled(False):
        return compute(read_pass(*arguments), first, second, bias)


def _fake(first: Tensor, second: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    return read_pass(*arguments).empty_result(first, second)


def _flops(first: torch.Size, second: torch.Size, _bias: Any, *arguments: Any, out_shape: torch.Size) -> Any:
    """The operator's flop count, for PyTorch's flop counter.

    It uses PyTorch's own formulas, so that a converted model counts what the stock one does.
    """
    pass_, aten = read_pass(*arguments), torch.ops.aten
    shapes = dict(zip((*pass_.kind.inputs, pass_.result), (first, second, out_shape), strict=True))
    x, w, y = (shapes[role] for role in "xwy")
    steps = None, None, None, None, pass_.geometry.is_deconv, None, pass_.geometry.groups
    if pass_.result == "y":
        return flop_counter.flop_registry[aten.convolution](x, w, *steps, out_val=y)
    wanted = [pass_.result == role for role in "xw"]
    return flop_counter.flop_registry[aten.convolution_backward](y, x, w, *steps, wanted, out_val=[x, w])


library.impl("convolution", _run, "CPU")
library.impl("convolution", _run, "CUDA")
torch.library.register_fake(OPERATOR, _fake, lib=library)
flop_counter.register_flop_formula(OPERATOR.overloadpacket)(_flops)
