"""A large filter as a product of spectra."""

from __future__ import annotations

import math
from dataclasses import replace

from convengine.ir.problem import Axis, Problem
from convengine.ir.roles import WORKSPACE
from convengine.ir.tensor import Layout
from convengine.plugin_api.kernel import Candidate, Note
from convengine.rewrites.lowering import Lowering, Rewrite, Strategy, Transform
from convengine.rewrites.view import View
from convengine.runtimes import Fourier, SpectralProduct

_MIN_TAPS = 96
# What a transform costs for each element and doubling of its length, and a product for each element,
# in flops of a direct sum that runs as poorly as the libraries' do on large filters.
_TRANSFORM_FLOPS = 2.5
_PRODUCT_FLOPS = 40


def _length(axis: Axis) -> int:
    """The FFT length for one axis: the least even one with small factors that is long enough.

    At that length, the circular convolution wraps round only onto the padding at the start.
    """
    least = max(axis.before + axis.wide, axis.reach - axis.before, axis.narrow, axis.taps)
    odd = 1, 3, 5, 9, 15, 25, 27, 45, 75
    return min(factor << max((-(-least // factor) - 1).bit_length(), 1) for factor in odd)


class Fft(Rewrite):
    """Computes a convolution with a large filter by FFT, as a product of spectra.

    It leaves no inner problem, and never computes in 16 bits. Constant weights keep their spectra.
    """

    name = "fft"
    strategy = Strategy.SPECULATIVE

    def candidates(self, problem: Problem) -> list[Candidate]:
        if math.prod(problem.w.shape[2:]) < _MIN_TAPS or max(*problem.stride, *problem.dilation) > 1:
            return []
        size = math.prod(map(_length, problem.axes))
        signals = sum(math.prod(problem.tensors[role].shape[:2]) for role in "xwy")
        products = problem.x.shape[0] * math.prod(problem.w.shape[:2])
        flops = size * (_TRANSFORM_FLOPS * signals * math.log2(size) + _PRODUCT_FLOPS * products)
        offered = flops < problem.flops and all(axis.overhang >= 0 for axis in problem.axes)
        leaks = [Note.LEAKS] * (problem.device != "cpu")
        return [Candidate(self.name, notes=frozenset({Note.INDIRECT, *leaks}))] * offered

    def competes(self, problem: Problem, candidate: Candidate, fast_copies: bool) -> bool:
        return True

    def lower(self, problem: Problem, candidate: Candidate) -> Lowering:
        lowering, kind, dtype = Lowering(problem), problem.kind, problem.dtype.accumulator
        operands, lengths = lowering.operands, tuple(map(_length, problem.axes))
        starts = {role: [axis.before * (role == kind.wide) for axis in problem.axes] for role in "xwy"}
        transforms, buffers = {}, {}
        for role in "xwy":
            outer = operands[role].spec
            transforms[role] = Fourier(
                math.prod(outer.shape[:2]), lengths, dtype, inverse=role == kind.result
            )
            spec = outer.dense(
                Layout.ROW_MAJOR, shape=(*outer.shape[:2], *transforms[role].shape[1:]), dtype=dtype
            )
            buffers[role] = lowering.buffer_for(operands[role], spec)
        each_call = [buffers[role].spec for role in ("xy" if problem.prepacked else "xwy")]
        scratch = dict.fromkeys("xwy", lowering.temporary(max(each_call, key=lambda spec: spec.size)))
        if problem.prepacked:
            scratch["w"] = lowering.buffer_for(operands["w"], buffers["w"].spec)

        for role in kind.inputs:
            padded = operands[role]
            for index, start in enumerate(starts[role], start=2):
                padded = padded.cut(index, -start, buffers[role].spec.shape[index] - start)
            lowering.transform(buffers[role], padded)
            lowering.add(Transform(transforms[role], {"y": buffers[role], WORKSPACE: scratch[role]}))
        lowering.add(_product(problem, buffers))
        sums = buffers[kind.result]
        lowering.add(Transform(transforms[kind.result], {"y": sums, WORKSPACE: scratch[kind.result]}))
        for index, start in enumerate(starts[kind.result], start=2):
            sums = sums.cut(index, start, start + problem.result.shape[index])
        lowering.finish(sums, lambda result: result, scale=1 / math.prod(lengths))
        return lowering


def _product(problem: Problem, buffers: dict[str, View]) -> Transform:
    kind, groups = problem.kind, problem.groups

    def flat(role: str) -> View:
        spec = buffers[role].spec
        shape = *spec.shape[:2], math.prod(spec.shape[2:])
        return replace(buffers[role], spec=spec.dense(Layout.ROW_MAJOR, shape=shape))

    # As [sample, group, channel, spectrum] and [narrow channel, group, wide channel, spectrum].
    wide, narrow = (
        flat(r).split(1, groups, buffers[r].spec.shape[1] // groups) for r in (kind.wide, kind.narrow)
    )
    w = flat("w").split(0, groups, problem.w.shape[0] // groups).permuted(1, 0, 2, 3)
    turned = 2, 1, 0, 3
    if kind.result == kind.narrow:
        views = narrow, wide, w
    elif kind.result == kind.wide:
        views = wide, narrow, w.permuted(*turned)
    else:
        views = w.permuted(*turned), wide.permuted(*turned), narrow.permuted(*turned)
    result, left, right = (view.spec for view in views)
    product = SpectralProduct(result, left, right, conjugates_right=kind.result != kind.wide)
    return Transform(product, dict(zip("yxw", views, strict=True)))
