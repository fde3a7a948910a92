"""A quantized layer with as many channels as a GPU's tensor cores take together."""

from convengine.ir.problem import Problem
from convengine.ir.tensor import Layout
from convengine.plugin_api.kernel import Candidate, Note
from convengine.rewrites.lowering import Lowering, Rewrite

_MULTIPLE = 16


class PadChannels(Rewrite):
    """Pads the input and output channels to multiples of 16. The new weights are zeros."""

    name = "pad_channels"
    takes_integers = True

    def candidates(self, problem: Problem) -> list[Candidate]:
        is_uneven = any(channels % _MULTIPLE for channels in problem.w.shape[:2])
        if not (problem.encodings and problem.device != "cpu" and problem.groups == 1 and is_uneven):
            return []
        # Our own kernels pad prepacked weights themselves.
        return [Candidate(self.name, notes=frozenset([Note.UNLIKELY] * problem.prepacked))]

    def competes(self, problem: Problem, candidate: Candidate, fast_copies: bool) -> bool:
        return True

    def lower(self, problem: Problem, candidate: Candidate) -> Lowering:
        lowering, views = Lowering(problem), {}
        for role, view in lowering.operands.items():
            rank, padded = len(view.spec.shape), view
            for axis in (0, 1) if role == "w" else (min(rank - 1, 1),):
                padded = padded.cut(axis, 0, -(-view.spec.shape[axis] // _MULTIPLE) * _MULTIPLE)
            spec = padded.spec.dense(Layout.CHANNELS_LAST)
            if padded.limits:
                views[role] = lowering.temporary(spec) if role == "y" else lowering.converted(padded, spec)
        lowering.compute(views)
        if "y" in views:
            lowering.transform(lowering.operands["y"], views["y"].cut(1, 0, problem.y.shape[1]))
        return lowering
