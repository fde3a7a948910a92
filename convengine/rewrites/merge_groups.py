"""Small groups as fewer, larger ones, whose weights are block-diagonal."""

from dataclasses import replace

from convengine.ir.problem import Problem
from convengine.plugin_api.kernel import Candidate, Note
from convengine.rewrites.lowering import Lowering, Rewrite, Strategy
from convengine.runtimes import Limit

_MERGED_CHANNELS = 16, 8, 32  # The widths of vectors and matrix units, the likeliest to pay first.


class MergeGroups(Rewrite):
    """Merges small groups into fewer, larger ones, whose weights are block-diagonal.

    The products with zeros fill lanes that would idle. Only the weights are copied.
    """

    name = "merge_groups"
    strategy = Strategy.SPECULATIVE

    def candidates(self, problem: Problem) -> list[Candidate]:
        channels = max(problem.w.shape[0] // problem.groups, problem.w.shape[1])
        if problem.groups == 1 or problem.w.shape[1] == 1:  # Depthwise layers have kernels of their own.
            return []
        divisors = [n for n in range(1, max(_MERGED_CHANNELS) + 1) if problem.groups % n == 0]
        counts = (max(n for n in divisors if n == 1 or n * channels <= most) for most in _MERGED_CHANNELS)
        notes = frozenset({Note.INDIRECT})
        return [Candidate(self.name, {"by": count}, notes) for count in dict.fromkeys(counts) if count > 1]

    def competes(self, problem: Problem, candidate: Candidate, fast_copies: bool) -> bool:
        return True

    def lower(self, problem: Problem, candidate: Candidate) -> Lowering:
        lowering, count = Lowering(problem), int(candidate.params["by"])
        narrow, wide, *taps = problem.w.shape
        # As [merged group, group in it, narrow channel, group of the wide channel, wide channel, taps].
        w = lowering.operands["w"].spread(1, [(count, 0), (wide, 1)])
        w = w.split(0, problem.groups // count, count, narrow // problem.groups)
        diagonal = Limit(0, (0, 1, 0, -1, 0, *[0] * len(taps)), 1)
        spec = problem.w.dense(problem.x.likely_layout, shape=(narrow, count * wide, *taps))
        inner = replace(problem, groups=problem.groups // count)
        lowering.compute_with_weights({}, replace(w, limits=(diagonal,)), spec, inner)
        return lowering
