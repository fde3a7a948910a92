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
from convengine.torch.arguments import find_geometry
from convengine.torch.engines import engine_for
from convengine.torch.functional import convolve
from convengine.torch.observers import has_dispatch_mode
from convengine.torch.passes import Pass, is_channels_last
from convengine.torch.profiling import call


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

    weight: Tensor
    bias: Tensor | None
    activation: str | None = None
    alpha: float | None = None
    beta: float | None = None
    _padding: Any = None  # The arguments of `pad`, which released pickles may hold.

    def __init__(
        self,
        is_deconv: bool,
        weight: Tensor,
        bias: Tensor | None,
        steps: tuple[Any, ...],
        engine: Engine | None,
        channels_last: bool,
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        geometry = find_geometry(is_deconv, weight.shape[2:], *steps)
        assert geometry
        self.groups, self._steps = geometry.groups, steps
        self._pass = Pass(geometry, engine, channels_last)
        self._packed: _Packed | None = None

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
    """A Linear layer as a 1x1 convolution over the positions of an image. Only released pickles hold one."""

    out_channels: int

    def forward(self, x: Tensor, side_input: None = None) -> Tensor:
        """Applies the layer, with any fused activation, to the last axis of `x`."""
        positions = x.reshape(1, 1, x.shape[:-1].numel(), x.shape[-1]).movedim(-1, 1)
        return super().forward(positions).movedim(1, -1).reshape(*x.shape[:-1], self.out_channels)


def _is_plain_call(x: Any, side_input: Any) -> bool:
    if type(x) is not Tensor or not (side_input is None or type(side_input) is Tensor):
        return False
    return not (torch._C._is_any_autocast_enabled() or torch._C._is_tracing() or has_dispatch_mode())
