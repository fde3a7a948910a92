"""A convolution with constant weights, and what has been fused into it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from convengine.dispatch.packed import PackedWeights
from convengine.engine import Engine
from convengine.errors import ArgumentError, ArgumentTypeError
from convengine.ir.problem import Kind, is_signal_filter
from convengine.torch.eager import has_dispatch_mode
from convengine.torch.engines import engine_for
from convengine.torch.functional import convolve, find_geometry
from convengine.torch.passes import Pass, is_channels_last
from convengine.torch.profiling import call

_SETTINGS = (
    "in_channels",
    "out_channels",
    "kernel_size",
    "stride",
    "padding",
    "output_padding",
    "dilation",
    "groups",
)


class _Packed(NamedTuple):
    """The arguments that each call of a FrozenConv gives the engine.

    The last two are its options for each layout of the result.
    """

    weights: PackedWeights
    kind: Kind
    row_major: tuple[Any, ...]
    channels_last: tuple[Any, ...]


class FrozenConv(nn.Module):
    """An inference-only convolution with prepacked weights and a fused epilogue.

    It computes `activation(conv(x) + side_input + bias)`. A call that the engine cannot take whole is done as
    separate operations.
    """

    out_channels: int
    groups: int
    weight: Tensor
    bias: Tensor | None
    beta: float | None = None  # On the class, since older pickles lack it.

    def __init__(self, conv: Any, engine: Engine | None, channels_last: bool) -> None:
        super().__init__()
        vars(self).update({name: getattr(conv, name) for name in _SETTINGS})
        self.register_buffer("weight", conv.weight.detach())
        self.register_buffer("bias", None if conv.bias is None else conv.bias.detach())
        self.activation: str | None = None
        self.alpha: float | None = None
        self._padding = None
        if conv.padding_mode != "zeros":
            self._padding = conv._reversed_padding_repeated_twice, conv.padding_mode
        self._steps = (
            conv.stride,
            0 if self._padding else conv.padding,
            conv.output_padding,
            conv.dilation,
            conv.groups,
        )
        geometry = find_geometry(conv.transposed, conv.kernel_size, *self._steps)
        if geometry is None:
            raise ArgumentError(f"{conv} has a stride, padding or dilation that PyTorch refuses")
        self._pass = Pass(
            geometry, engine, (channels_last or is_channels_last(self.weight)) and self.weight.dim() > 3
        )
        self._packed: _Packed | None = None
        self.train(False)

    def fold(
        self, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> None:
        """Folds the batch norm that follows the convolution into its weights and bias."""
        scale = (variance.double() + eps).rsqrt() * (1 if weight is None else weight.double())
        shift = ((0 if self.bias is None else self.bias.double()) - mean.double()) * scale
        geometry, spatial = self._pass.geometry, [1] * (self.weight.dim() - 2)
        by_group = scale.view(geometry.groups, *((1, -1) if geometry.is_deconv else (-1, 1)), *spatial)
        folded = self.weight.unflatten(0, (geometry.groups, -1)) * by_group
        self.weight = torch.empty_like(self.weight).copy_(folded.flatten(0, 1))
        self.bias = (shift if bias is None else shift + bias.double()).to(self.weight.dtype)

    def forward(self, x: Tensor, side_input: Any = None) -> Tensor:
        """Convolves `x`, adds the bias and any `side_input`, and applies the activation."""
        if self._padding:
            x = nn.functional.pad(x, *self._padding)
        if not torch.compiler.is_compiling() and _is_plain_call(x, side_input):
            engine = self._pass.engine or engine_for(x, is_signal_filter(x.shape, self.groups))
            try:
                packed, kind, row_major, channels_last = self._packed or self._pack(engine)
                options = channels_last if self._pass.channels_last or is_channels_last(x) else row_major
                return call(engine, kind, options, x, packed, self._buffers["bias"], side_input)
            except (ArgumentError, ArgumentTypeError):
                pass
        return self._in_steps(x, side_input)

    def _pack(self, engine: Engine) -> _Packed:
        row_major, channels_last = (
            self._pass._replace(channels_last=each).options(self.activation, self.alpha, self.beta)
            for each in (False, True)
        )
        self._packed = _Packed(engine.prepack(self.weight), self._pass.kind, row_major, channels_last)
        return self._packed

    def _in_steps(self, x: Tensor, side_input: Any) -> Tensor:
        geometry, engine = self._pass[:2]
        y = convolve(geometry.is_deconv, len(geometry.stride), x, self.weight, self.bias, self._steps, engine)
        y = y if side_input is None else y + side_input
        if self.activation is None:
            return y
        if self.activation == "gelu_tanh":
            return nn.functional.gelu(y, approximate="tanh")
        function = getattr(nn.functional, "hardtanh" if self.activation == "clip" else self.activation)
        activated: Tensor = function(y, *[each for each in (self.alpha, self.beta) if each is not None])
        return activated

    def extra_repr(self) -> str:
        """The settings that printing the module shows."""
        return ", ".join(f"{name}={getattr(self, name)}" for name in (*_SETTINGS, "activation"))

    # The snapshot of the weights is taken again after anything that changes them through the module.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_packed": None, "_compiled_call_impl": None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._packed = None
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._packed = None
        super()._load_from_state_dict(*arguments)


class FrozenLinear(FrozenConv):
    """A frozen Linear layer, computed as a 1x1 convolution over the positions of an image."""

    def __init__(self, linear: nn.Linear, engine: Engine | None) -> None:
        conv = nn.Conv2d(linear.in_features, linear.out_features, 1, device="meta")
        conv.weight, conv.bias = (
            nn.Parameter(linear.weight[..., None, None], requires_grad=False),
            linear.bias,
        )
        super().__init__(conv, engine, channels_last=True)

    def forward(self, x: Tensor, side_input: None = None) -> Tensor:
        """Applies the layer, with any fused activation, to the last axis of `x`."""
        positions = x.reshape(1, 1, -1, x.shape[-1]).movedim(-1, 1)
        return super().forward(positions).movedim(1, -1).reshape(*x.shape[:-1], self.out_channels)


def _is_plain_call(x: Any, side_input: Any) -> bool:
    if type(x) is not Tensor or not (side_input is None or type(side_input) is Tensor):
        return False
    return not (torch._C._is_any_autocast_enabled() or torch._C._is_tracing() or has_dispatch_mode())
