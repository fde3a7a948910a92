"""Other ways to index a buffer. None of them moves any data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from convengine.executor import Address
from convengine.ir.tensor import Ints, TensorSpec
from convengine.runtimes import Limit


@dataclass(frozen=True)
class View:
    """A tensor that starts `offset_bytes` into a buffer: an operand, the workspace or the packed weights.

    Only the elements within its `limits` exist. The others read as zeros, and are not written.
    """

    buffer: str
    spec: TensorSpec
    offset_bytes: int = 0
    limits: tuple[Limit, ...] = ()

    @property
    def address(self) -> Address:
        """Its buffer with its offset."""
        return self.buffer, self.offset_bytes

    def cut(self, axis: int, start: int, stop: int) -> View:
        """The slice `start:stop` of one axis, which may reach past the axis's ends."""
        return self.spread(axis, [(stop - start, 1)], start)

    def spread(self, axis: int, parts: Sequence[tuple[int, int]], start: int = 0) -> View:
        """The view with one axis for each (extent, step) of `parts` in place of `axis`.

        The new indices `i` stand for the old index `start + sum(step * i)`.
        """
        spec, (extents, steps) = self.spec, zip(*parts, strict=True)

        def spread_over(values: Ints) -> Ints:
            return *values[:axis], *(step * values[axis] for step in steps), *values[axis + 1 :]

        limits = [
            Limit(old.start + start * old.steps[axis], spread_over(old.steps), old.extent)
            for old in self.limits
        ]
        reaches = [(extent - 1) * step for extent, step in parts]
        lowest, highest = (start + sum(end(reach, 0) for reach in reaches) for end in (min, max))
        if all(extents) and (lowest < 0 or highest >= spec.shape[axis]):
            own = tuple(int(index == axis) for index in range(len(spec.shape)))
            limits.append(Limit(start, spread_over(own), spec.shape[axis]))
        shift = start * spec.strides[axis] * spec.dtype.itemsize
        shape = *spec.shape[:axis], *extents, *spec.shape[axis + 1 :]
        spec = replace(
            spec, shape=shape, strides=spread_over(spec.strides), alignment=math.gcd(spec.alignment, shift)
        )
        return View(self.buffer, spec, self.offset_bytes + shift, tuple(limits))

    def split(self, axis: int, *extents: int) -> View:
        """The view with `axis` reshaped into several axes, the outermost first."""
        return self.spread(axis, [(extent, math.prod(extents[i + 1 :])) for i, extent in enumerate(extents)])

    def split_as(self, shape: Ints) -> View:
        """The view reshaped to `shape`, each run of whose axes multiplies to one of this view's.

        This view must have no limits.
        """
        if shape == self.spec.shape:
            return self
        strides, axes = [], iter(zip(self.spec.shape, self.spec.strides, strict=True))
        left = stride = 1
        for extent in shape:
            while left == 1 and extent > 1:
                left, stride = next(axes)
            left //= extent
            strides.append(left * stride)
        return replace(self, spec=replace(self.spec, shape=shape, strides=tuple(strides)))

    def permuted(self, *axes: int) -> View:
        """The view with its axes in the order `axes`."""
        limits = (limit._replace(steps=tuple(limit.steps[axis] for axis in axes)) for limit in self.limits)
        return replace(self, spec=self.spec.permuted(axes), limits=tuple(limits))

    def lies_as(self, spec: TensorSpec) -> bool:
        """Whether its memory is a tensor like `spec`, whose axes may each join several of its own."""
        return (
            not self.limits
            and self.spec.canonical() == View("", spec).split_as(self.spec.shape).spec.canonical()
        )

    def relabelled(self, spec: TensorSpec) -> View:
        """The same memory as a tensor like `spec`, for which `lies_as` must hold."""
        return replace(self, spec=replace(spec, alignment=self.spec.alignment))
