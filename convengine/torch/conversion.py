"""Points a model's convolutions at convengine.

A module keeps its class, and gains an attribute that hides one method. So subclasses, parametrizations and
checks of its type all work as before.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._jit_internal import get_closure
from torch.overrides import TorchFunctionMode

from convengine.engine import Engine
from convengine.errors import ArgumentTypeError, ConvEngineError
from convengine.torch import functional
from convengine.torch.engines import require_engine
from convengine.torch.handbacks import hand_back
from convengine.torch.methods import Computation, method_in

Model = TypeVar("Model", bound=nn.Module)

CONVS = nn.Conv1d, nn.Conv2d, nn.Conv3d
DECONVS = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_OURS = {
    getattr(torch, name): getattr(functional, name)
    for name in (f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3))
}
_STOCK_DECONV_FORWARDS = tuple(each.forward for each in DECONVS)
_PATCHED = "something else has replaced its forward method"


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    *,
    engine: Engine | None,
) -> Tensor:
    """Computes `torch.convolution` with convengine."""
    steps = stride, padding, output_padding if transposed else 0, dilation, groups
    return functional.convolve(transposed, weight.dim() - 2, input, weight, bias, steps, engine)


_OURS[torch.convolution] = _convolution


def _is_patched(module: nn.Module, *names: str) -> bool:
    """Whether something other than `convert` hides one of those methods."""
    return any(name in vars(module) and not method_in(vars(module)[name]) for name in names)


def _is_stock(module: nn.Module, classes: tuple[type[nn.Module], ...]) -> bool:
    """Whether the module is an instance of one of `classes`, with its forward methods not overridden."""
    base = next((each for each in classes if isinstance(module, each)), None)
    names = [name for name in ("forward", "_conv_forward") if hasattr(base, name)]
    return (
        base is not None
        and not _is_patched(module, *names)
        and all(getattr(type(module), n) is getattr(base, n) for n in names)
    )


class _ConvForward(Computation):
    """Replaces `_conv_forward`, the one method of a stock Conv module that convolves."""

    name = "_conv_forward"

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        module = self.module()
        padding = module.padding
        if module.padding_mode != "zeros":
            x, padding = nn.functional.pad(x, module._reversed_padding_repeated_twice, module.padding_mode), 0
        steps = module.stride, padding, 0, module.dilation, module.groups
        return functional.convolve(False, len(module.kernel_size), x, weight, bias, steps, self.engine)


class Redirection(TorchFunctionMode):
    """A function mode that sends calls of PyTorch's convolution functions to ours."""

    def __init__(self, engine: Engine | None) -> None:
        super().__init__()
        self.engine = engine

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _OURS:
            return _OURS[func](*args, **(kwargs or {}), engine=self.engine)
        return func(*args, **(kwargs or {}))


def _call(self: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return self(*args, **kwargs)


@functools.lru_cache(256)
def wrapper_of(own: Callable[..., Any]) -> Callable[..., Any]:
    """`_call` with the source and globals of a class's `forward`, which `inspect` and TorchScript read."""
    # Dynamo keeps what it has compiled on the code object, and expects one set of globals for that.
    wrapper = functools.update_wrapper(FunctionType(_call.__code__.replace(), get_closure(own)), own)
    wrapper.__name__ = "__call__"  # Pickle finds a method again by its name.
    return wrapper


def _deconv_forward(module: Any, engine: Engine | None, input: Tensor, output_size: Any = None) -> Tensor:
    """Does what a stock ConvTranspose's `forward` does, with convengine.

    `Redirection` would serve too, but a function mode would keep the module out of `torch.cond` and the
    like.
    """
    axes, stride, padding, dilation = len(module.kernel_size), module.stride, module.padding, module.dilation
    output_padding = module._output_padding(
        input, output_size, stride, padding, module.kernel_size, axes, dilation
    )
    steps = stride, padding, output_padding, dilation, module.groups
    return functional.convolve(True, axes, input, module.weight, module.bias, steps, engine)


class _RedirectedForward(Computation):
    """The class's own `forward`, with its calls of PyTorch's convolutions going to ours."""

    name = "forward"

    def __init__(self, module: nn.Module, engine: Engine | None) -> None:
        super().__init__(module, engine)
        self._is_stock = type(module).forward in _STOCK_DECONV_FORWARDS
        vars(module)[self.name] = MethodType(wrapper_of(type(module).forward), self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if module is None:
            raise ConvEngineError(
                "this forward method's module is gone; keep the module, not only its method"
            )
        if self._is_stock and module.padding_mode == "zeros":
            return _deconv_forward(module, self.engine, *args, **kwargs)
        with Redirection(self.engine):
            return type(module).forward(module, *args, **kwargs)


def _Forward(module: nn.Module, engine: Engine | None) -> Any:
    """What released pickles call for a module's `forward` attribute."""
    _RedirectedForward(module, engine)
    return module.forward


def _obstacle(module: nn.Module) -> str:
    """Why a module's calls would stay with PyTorch, with its present type and device, or ""."""
    if _is_patched(module, "forward", "_conv_forward"):
        return _PATCHED
    for weight in module.parameters():
        if weight.dtype not in functional.DTYPES:
            return f"its weights are {weight.dtype}"
        if weight.device.type not in ("cpu", "cuda"):
            return f"its weights are on {weight.device}"
    return ""


def require_model(model: object, engine: object) -> None:
    """Raises ArgumentTypeError unless `model` is an unscripted Module, and `engine` an Engine or None."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ArgumentTypeError(
            f"model is a {type(model).__name__}; expected a torch.nn.Module that is not scripted"
        )
    require_engine(engine)


def convert(
    model: Model, engine: Engine | None = None, *, report: Callable[[str], object] | None = None
) -> Model:
    """Makes the model's Conv and ConvTranspose modules compute with convengine, in place, and returns it.

    Without an engine, they follow PyTorch's switches for TF32 and determinism. `report`, such as `print`,
    gets a line for each that stays with PyTorch for as long as it has its present type and device.
    """
    require_model(model, engine)
    for name, module in model.named_modules():
        if not isinstance(module, CONVS + DECONVS):
            continue
        if report and (obstacle := _obstacle(module)):
            report(f"{name or type(module).__name__} stays with PyTorch: {obstacle}")
        if _is_stock(module, CONVS):
            _ConvForward(module, engine)
        elif _is_patched(module, "forward"):
            hand_back(engine, _PATCHED)
        elif isinstance(method_in(vars(module).get("forward")), _RedirectedForward | None):  # Not frozen.
            _RedirectedForward(module, engine)
    return model
