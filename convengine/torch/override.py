"""A switch that makes convengine the kernel of PyTorch's own convolution, in the whole process.

It lies below autograd, autocast and `torch.func`, which so work as PyTorch has them.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from convengine.arrays.torch import PLAIN_TYPES
from convengine.engine import Engine
from convengine.errors import ArgumentError, ArgumentTypeError
from convengine.torch.arguments import find_pass
from convengine.torch.eager import outside_dynamo
from convengine.torch.engines import require_engine
from convengine.torch.functional import DTYPES
from convengine.torch.handbacks import hand_back, reason_for
from convengine.torch.observers import global_of
from convengine.torch.passes import Pass, compute, sum_by_channel
from convengine.torch.shortcuts import Expression, applied, gradients_of, runner, together, with_shortcuts

_lock = threading.Lock()
_library: Any = None  # Our kernels are registered for as long as it is there.
_engine: Engine | None = None
# What PyTorch's choice of a kernel, and so of a layout, reads.
_LAYOUT_SWITCHES = (
    torch._C._get_cudnn_enabled,
    torch._C._get_mkldnn_enabled,
    torch._C._get_nnpack_enabled,
    torch.get_num_threads,
)


class override:
    """Sends every convolution of the process through convengine, or with False back to PyTorch.

    It acts at once. As a context manager, it restores the earlier setting when the block ends.
    """

    def __init__(self, enabled: bool = True, engine: Engine | None = None) -> None:
        if not isinstance(enabled, bool):
            raise ArgumentTypeError(f"enabled is {enabled!r}; expected True or False")
        require_engine(engine)
        self._earlier = _switch(enabled, engine)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_exception: object) -> None:
        _switch(*self._earlier)


def _switch(enabled: bool, engine: Engine | None) -> tuple[bool, Engine | None]:
    """Returns the earlier setting."""
    global _library, _engine
    with _lock:
        earlier, _engine = (_library is not None, _engine), engine
        if enabled and _library is None:
            _library = torch.library.Library("aten", "IMPL")
            for device in ("CPU", "CUDA"):
                _register("convolution", _forward, _plan_forward, device)
                _register("convolution_backward", _backward, _plan_backward, device)
        elif not enabled and _library is not None:
            _library._destroy()
            _library = None
    return earlier


def _register(name: str, ours: Callable[..., Any], plan: Callable[..., Any], device: str) -> None:
    stock: Any = torch.library.get_kernel(f"aten::{name}", device)

    @outside_dynamo
    def kernel(keys: Any, *arguments: Any) -> Any:
        try:
            with torch.no_grad(), forward_ad._set_fwd_grad_enabled(False):
                result = ours(*arguments)
        except (ArgumentError, ArgumentTypeError) as error:
            result = reason_for(error)
        if not isinstance(result, str):
            return result
        theirs = stock.call_boxed(keys, *arguments)
        hand_back(_engine, result)  # Only now, since a call that PyTorch refuses too is just an error.
        return theirs

    quick = with_shortcuts(kernel, plan, global_of(globals(), "_engine"), *_LAYOUT_SWITCHES)
    with warnings.catch_warnings(action="ignore"):  # That a kernel of PyTorch's is overridden.
        _library.impl(name, quick, device, with_keyset=True, allow_override=True)


def _pass_of(x: Tensor, w: Tensor, third: Tensor | None, steps: Sequence[Any]) -> Pass | str:
    """The forward pass, with the layout that PyTorch would give, or the reason why there is none."""
    stride, padding, dilation, is_deconv, output_padding, groups = steps
    if not 3 <= w.dim() <= 5:
        return "its tensors have the wrong number of axes"
    for tensor in (x, w) if third is None else (x, w, third):
        if type(tensor) not in PLAIN_TYPES:
            return f"an operand is a {type(tensor).__name__}, which is no plain tensor"
    if x.dtype not in DTYPES:
        return f"its input is {x.dtype}"
    own = stride, padding, output_padding if is_deconv else 0, dilation, groups
    pass_ = find_pass(is_deconv, w.dim() - 2, x, w, own)
    if isinstance(pass_, str):
        return pass_
    # Compiled code counts on these strides.
    backend = torch._C._select_conv_backend(x, w, None, *steps)
    layout = torch._C._conv_determine_backend_memory_format(x, w, backend)
    return pass_._replace(engine=_engine, channels_last=w.dim() > 3 and layout != torch.contiguous_format)


def _forward(x: Tensor, w: Tensor, bias: Tensor | None, *steps: Any) -> Tensor | str:
    pass_ = _pass_of(x, w, bias, steps)
    return pass_ if isinstance(pass_, str) else compute(pass_, x, w, bias)


def _plan_forward(_keys: Any, x: Tensor, w: Tensor, bias: Tensor | None, *steps: Any) -> Expression | None:
    pass_ = _pass_of(x, w, bias, steps)
    return None if isinstance(pass_, str) else applied(runner(pass_, x), 1, 2, 3)


def _backward_passes(dy: Tensor, x: Tensor, w: Tensor, steps: Sequence[Any]) -> list[Pass] | str:
    if isinstance(pass_ := _pass_of(x, w, dy, steps), str):
        return pass_
    return [pass_._replace(result=role, shape=tuple(each.shape)) for role, each in (("x", x), ("w", w))]


def _backward(
    dy: Tensor, x: Tensor, w: Tensor, _bias_shape: Any, *rest: Any
) -> tuple[Tensor | None, ...] | str:
    *steps, needed = rest
    if isinstance(passes := _backward_passes(dy, x, w, steps), str):
        return passes
    return (
        compute(passes[0], dy, w, None) if needed[0] else None,
        compute(passes[1], x, dy, None) if needed[1] else None,
        sum_by_channel(dy) if needed[2] else None,
    )


def _plan_backward(
    _keys: Any, dy: Tensor, x: Tensor, w: Tensor, _bias_shape: Any, *rest: Any
) -> Expression | None:
    *steps, needed = rest
    passes = _backward_passes(dy, x, w, steps)
    return None if isinstance(passes, str) else together(*gradients_of(passes, x, needed, 1, 2, 3))
