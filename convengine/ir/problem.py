"""The hashable description of one pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, NamedTuple

from convengine._support.caching import cached
from convengine.ir.encoding import Encodings
from convengine.ir.epilogue import BASIC_ACTIVATIONS, Activation, Epilogue
from convengine.ir.prologue import Prologue
from convengine.ir.roles import EPILOGUE_ROLES
from convengine.ir.tensor import DType, Ints, TensorSpec, clipped_indices


class Kind(StrEnum):
    """The six passes. Each reads two of the tensors x, w and y, and writes the third."""

    CONV = "conv"
    CONV_BACKWARD_DATA = "conv_backward_data"
    CONV_BACKWARD_FILTER = "conv_backward_filter"
    DECONV = "deconv"
    DECONV_BACKWARD_DATA = "deconv_backward_data"
    DECONV_BACKWARD_FILTER = "deconv_backward_filter"

    @cached
    def is_deconv(self) -> bool:
        """Whether it is one of the three passes of a transposed convolution."""
        return self.startswith("deconv")

    @cached
    def result(self) -> str:
        """The role of the tensor that is written."""
        return "x" if self.endswith("data") else "w" if self.endswith("filter") else "y"

    @cached
    def inputs(self) -> tuple[str, str]:
        """The roles of the tensors that are read, in the order of the public function's arguments."""
        return {"y": ("x", "w"), "x": ("y", "w"), "w": ("x", "y")}[self.result]

    @cached
    def call_roles(self) -> tuple[str, ...]:
        """The role of each of a call's arrays, in the order of `roles.POSITIONS`."""
        return *self.inputs, *EPILOGUE_ROLES, self.result

    @cached
    def wide(self) -> str:
        """The role of the tensor that the filter slides over, and that padding applies to."""
        return "y" if self.is_deconv else "x"

    @cached
    def narrow(self) -> str:
        """The role of the tensor that has one element for each position of the filter."""
        return "x" if self.is_deconv else "y"


KINDS = {(kind.is_deconv, kind.result): kind for kind in Kind}
# All that `Problem.features` can hold.
FEATURES = frozenset(
    {*map(str, set(Activation) - BASIC_ACTIVATIONS), "prologue", "int8", "rounded_sums", "table"}
)


class Axis(NamedTuple):
    """The geometry of one spatial axis of a problem.

    Narrow index `i` and tap `t` meet wide index `i * stride + t * dilation - before`.
    """

    wide: int
    narrow: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def window(self) -> int:
        """The extent that the dilated filter covers."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """The extent that all positions of the filter cover together, padding included."""
        return (self.narrow - 1) * self.stride + self.window

    @property
    def overhang(self) -> int:
        """How far the filter's last position goes past the wide tensor's end. Negative if it stops short."""
        return self.reach - self.before - self.wide

    @property
    def evenest_after(self) -> int:
        """Of the end paddings that give a conv the narrow extent, the one nearest to `before`.

        It is negative if the wide tensor is too long for any.
        """
        return min(max(self.before, self.overhang), self.overhang + self.stride - 1)

    def meeting(self, tap: int) -> tuple[range, range]:
        """The wide and the narrow indices that filter tap `tap` pairs up, without those in the padding."""
        return clipped_indices(tap * self.dilation - self.before, self.stride, self.narrow, self.wide)


_shared_axis = functools.lru_cache(2048)(Axis)  # Sizes are many, but the extents of one axis are few.


@dataclass(frozen=True)
class Problem:
    """One pass, with axes in PyTorch's order whatever the caller's were.

    A gradient takes its tensor's role: `y` is dy in both backward passes, `x` is dx in backward-data
    and `w` is dw in backward-filter. In every kind, `w` is [narrow channels, wide channels / groups,
    *filter]. A deconv's output padding is subtracted from its padding at the end, which can so be
    negative. `prepacked` says that `w` is constant, so that a kernel may keep a transformed copy. Only
    a forward pass has an epilogue or a prologue, or is quantized, which `encodings` says.
    """

    kind: Kind
    x: TensorSpec
    w: TensorSpec
    y: TensorSpec
    stride: Ints
    padding: tuple[tuple[int, int], ...]
    dilation: Ints
    groups: int = 1
    epilogue: Epilogue = Epilogue()  # noqa: RUF009 - frozen
    prepacked: bool = False
    prologue: Prologue = Prologue()  # noqa: RUF009 - frozen
    encodings: Encodings | None = None

    def __hash__(self) -> int:
        return hash((self.kind, self.x.shape, self.w.shape, self.y.shape))

    @property
    def dtype(self) -> DType:
        """The element type of x, which w and y have too unless the problem is quantized."""
        return self.x.dtype

    @property
    def device(self) -> str:
        """The device that all the tensors are on: "cpu" or "cuda:N"."""
        return self.x.device

    @cached
    def tensors(self) -> dict[str, TensorSpec]:
        """Every tensor of the pass by role: x, w and y, and then any others."""
        tensors = {"x": self.x, "w": self.w, "y": self.y, **self.epilogue.tensors, **self.prologue.tensors}
        return tensors | {"w_scale": self.encodings.w_scale} if self.encodings else tensors

    @property
    def scalars(self) -> tuple[float, ...]:
        """The numbers that its kernel is built with, and that are no part of its selection's key."""
        others = self.encodings.scalars if self.encodings else ()
        return *self.epilogue.all_scalars, self.prologue.alpha, self.prologue.beta, *others

    def with_default_scalars(self) -> Problem:
        """The problem with default `scalars`. Those that agree in this share a selection."""
        epilogue, prologue = self.epilogue.with_default_scalars(), self.prologue.with_default_scalars()
        encodings = self.encodings and self.encodings.with_default_scalars()
        if epilogue is self.epilogue and prologue is self.prologue and not encodings:
            return self
        return replace(self, epilogue=epilogue, prologue=prologue, encodings=encodings)

    @property
    def result(self) -> TensorSpec:
        """The tensor that the pass writes."""
        return self.tensors[self.kind.result]

    @property
    def wide(self) -> TensorSpec:
        """The tensor that the filter slides over: x of a conv, and y of a deconv."""
        return self.tensors[self.kind.wide]

    @property
    def narrow(self) -> TensorSpec:
        """The tensor with one element for each position of the filter: y of a conv, and x of a deconv."""
        return self.tensors[self.kind.narrow]

    @cached
    def axes(self) -> tuple[Axis, ...]:
        """The geometry of each spatial axis."""
        extents = self.wide.shape[2:], self.narrow.shape[2:], self.w.shape[2:]
        rows = zip(*extents, self.stride, self.dilation, self.padding, strict=True)
        return tuple(
            [_shared_axis(wide, narrow, taps, s, d, *pads) for wide, narrow, taps, s, d, pads in rows]
        )

    @property
    def features(self) -> frozenset[str]:
        """What it uses that a backend must declare in its `features`, to be offered it."""
        activations = self.epilogue.activation, self.prologue.activation
        newer = [str(each) for each in activations if each and each not in BASIC_ACTIVATIONS]
        if self.encodings:
            newer += [
                "int8",
                *["rounded_sums"] * bool(self.encodings.sums),
                *["table"] * bool(self.encodings.table),
            ]
        return frozenset(newer + ["prologue"] * bool(self.prologue))

    @property
    def may_be_in_place(self) -> bool:
        """Whether the side input may be y itself."""
        side = self.epilogue.side_input
        return side is not None and (side.dtype, side.strides) == (self.y.dtype, self.y.strides)

    @property
    def is_empty(self) -> bool:
        """Whether there is no product to compute. Backends never see such a problem."""
        return not (self.x.size and self.w.size and self.y.size)

    @property
    def flops(self) -> int:
        """The operations of a direct sum: two for each product, those with padding included."""
        return 2 * self.narrow.size * math.prod(self.w.shape[1:])

    @property
    def terms(self) -> int:
        """The most products that one element of the result sums."""
        if self.kind.result == "w":
            return self.narrow.shape[0] * math.prod(self.narrow.shape[2:])
        if self.kind.result == self.kind.narrow:
            return math.prod(self.w.shape[1:])
        taps = (-(-a.taps * math.gcd(a.stride, a.dilation) // a.stride) for a in self.axes)
        return self.w.shape[0] // self.groups * math.prod(taps)

    def with_tensors(self, tensors: dict[str, TensorSpec]) -> Problem:
        """The same pass on other tensors, given by role."""
        new = self.tensors | {role: spec.canonical() for role, spec in tensors.items()}
        extras: dict[str, Any] = {role: new.get(role) for role in (*EPILOGUE_ROLES, "slope")}
        epilogue = replace(self.epilogue, **extras)
        prologue = self.prologue and replace(
            self.prologue, scale=new.get("x_scale"), shift=new.get("x_shift")
        )
        encodings = self.encodings and replace(self.encodings, w_scale=new["w_scale"])
        return replace(
            self,
            x=new["x"],
            w=new["w"],
            y=new["y"],
            epilogue=epilogue,
            prologue=prologue,
            encodings=encodings,
        )

    def __str__(self) -> str:
        """The problem in one line, which `convengine explain` reads. The device is left out."""
        words = [self.kind, self.dtype, *(f"{role}={_spell(self.tensors[role])}" for role in "xwy")]
        epilogue, prologue = self.epilogue, self.prologue
        ends, extra = split_padding(self)
        for name, values, default in (
            ("stride", self.stride, 1),
            ("padding", [before if before == after else f"{before}:{after}" for before, after in ends], 0),
            ("output_padding", extra, 0),
            ("dilation", self.dilation, 1),
            ("groups", [self.groups], 1),
            ("conv_scale", [epilogue.conv_scale], 1),
            ("side_input_scale", [epilogue.side_input_scale], 1),
            ("activation", [epilogue.activation], None),
            ("alpha", [epilogue.alpha], epilogue.with_default_scalars().alpha),
            ("beta", [epilogue.beta], epilogue.with_default_scalars().beta),
            ("x_activation", [prologue.activation], None),
            ("x_alpha", [prologue.alpha], prologue.with_default_scalars().alpha),
            ("x_beta", [prologue.beta], prologue.with_default_scalars().beta),
        ):
            if any(value != default for value in values):
                words.append(f"{name}={'x'.join(map(str, values if len(set(values)) > 1 else values[:1]))}")
        words += (f"{role}={_spell(spec)}" for role, spec in prologue.tensors.items())
        if epilogue.bias:
            words.append(f"bias={epilogue.bias.dtype}{spell_storage(epilogue.bias)}")
        if epilogue.side_input:
            words.append(f"side_input={_spell(epilogue.side_input)}")
        if self.encodings:
            words += (f"{role}_encoding={each}" for role, each in self.encodings.by_role.items())
            words += ["w_bits=7"] * (self.encodings.w_bits == 7)
        if self.prepacked:
            words.append("prepacked")
        return " ".join(words)


def is_signal_filter(x_shape: Sequence[int], groups: int) -> bool:
    """Whether a layer with this input is 1-D, with one input channel a group."""
    return len(x_shape) == 3 and x_shape[1] == groups


def split_padding(problem: Problem) -> tuple[tuple[tuple[int, int], ...], Ints]:
    """A `padding` and an `output_padding` that pose the problem."""
    ends = tuple((before, max(after, 0)) for before, after in problem.padding)
    return ends, tuple(max(-after, 0) for _, after in problem.padding)


def spell_storage(spec: TensorSpec) -> str:
    """What follows a shape in a problem's line: nothing for row-major and fully aligned."""
    layouts = {"row_major": "", "channels_last": "/cl"}
    layout = layouts[spec.layout] if spec.layout else "/" + ",".join(map(str, spec.strides))
    aligned = spec.device == "cpu" or spec.alignment == spec.dense().alignment
    return layout if aligned else f"{layout}@{spec.alignment}"


def _spell(spec: TensorSpec) -> str:
    return "x".join(map(str, spec.shape)) + spell_storage(spec)
