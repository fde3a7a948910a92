"""One pass on plain tensors, and the passes that are its derivatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from convengine.engine import Engine
from convengine.problem import KINDS, Kind
from convengine.torch.engines import engine_for

INPUTS = {kind.result: kind.inputs for kind in Kind}


class Geometry(NamedTuple):
    is_deconv: bool
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    output_padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


class Pass(NamedTuple):
    """The result's layout is settled here, since `torch.compile` must know it before any kernel is chosen."""

    geometry: Geometry
    engine: Engine | None
    channels_last: bool
    result: str = "y"
    shape: tuple[int, ...] | None = None  # Of a backward pass's result.

    def options(self, activation: str | None = None, alpha: float | None = None) -> tuple[Any, ...]:
        """The fields of Options."""
        layout = "channels_last" if self.channels_last else "row_major"
        return *self.geometry[1:], None, self.shape, 1.0, 1.0, activation, alpha, layout

    @property
    def kind(self) -> Kind:
        return KINDS[self.geometry.is_deconv, self.result]

    def derivative(self, role: str, tensor: Tensor) -> Pass:
        """The pass that gives the gradient of `tensor`, the input in that role."""
        channels_last = is_channels_last(tensor) if role == "w" else self.channels_last
        shape = None if role == "y" else tuple(tensor.shape)
        return Pass(self.geometry, self.engine, channels_last, role, shape)


Runner = Callable[[Pass, Tensor, Tensor, Tensor | None], Tensor]


def is_channels_last(tensor: Tensor) -> bool:
    """As PyTorch's convolutions judge it. To them, nothing with one spatial axis is."""
    strides = tensor.stride()
    return len(strides) > 3 and strides[1] == 1 and strides[2] > 1


def compute(pass_: Pass, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    engine = pass_.engine or engine_for(first)
    result: Tensor = engine._call(pass_.kind, (first, second, bias, None, None), None, pass_.options())
    return result


def sum_by_channel(gradient: Tensor) -> Tensor:
    return gradient.sum((0, *range(2, gradient.dim())))


def gradients(
    run: Runner, pass_: Pass, inputs: Sequence[Tensor], gradient: Tensor, needed: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Of the two inputs and the bias. That of x, w or y is the pass of the other two."""
    roles = INPUTS[pass_.result]
    tensors = {roles[0]: inputs[0], roles[1]: inputs[1], pass_.result: gradient}

    def of(role: str) -> Tensor:
        first, second = INPUTS[role]
        return run(pass_.derivative(role, tensors[role]), tensors[first], tensors[second], None)

    return (
        of(roles[0]) if needed[0] else None,
        of(roles[1]) if needed[1] else None,
        sum_by_channel(gradient) if needed[2] else None,
    )
