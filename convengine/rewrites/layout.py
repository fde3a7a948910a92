"""A problem on dense, aligned copies in one layout."""

from convengine.ir.problem import Problem
from convengine.ir.tensor import Layout, TensorSpec
from convengine.plugin_api.kernel import Candidate
from convengine.rewrites.lowering import Lowering, Rewrite


class ChangeLayout(Rewrite):
    """Runs a problem on dense, aligned copies in one layout, copying only the tensors that need it."""

    name = "layout"
    takes_integers = True

    def candidates(self, problem: Problem) -> list[Candidate]:
        layouts = Layout.CHANNELS_LAST, Layout.ROW_MAJOR
        return [Candidate(self.name, {"to": str(layout)}) for layout in layouts if _copies(problem, layout)]

    def competes(self, problem: Problem, candidate: Candidate, fast_copies: bool) -> bool:
        if problem.encodings:  # Kernels for integers have the channels innermost.
            packs = problem.device == "cpu" or problem.prepacked
            return candidate.params["to"] == Layout.CHANNELS_LAST and not all(
                spec.has_layout(Layout.CHANNELS_LAST)
                for role, spec in problem.tensors.items()
                if role != "w" or not packs
            )
        # Leaving channels-last pays only where a filter meets one channel, as in depthwise layers.
        leaves = (
            candidate.params["to"] == Layout.ROW_MAJOR and problem.x.likely_layout is Layout.CHANNELS_LAST
        )
        return fast_copies and (problem.w.shape[1] == 1 or not leaves)

    def lower(self, problem: Problem, candidate: Candidate) -> Lowering:
        lowering = Lowering(problem)
        lowering.compute_on_copies(_copies(problem, Layout(str(candidate.params["to"]))))
        return lowering


def _copies(problem: Problem, layout: Layout) -> dict[str, TensorSpec]:
    dense = {role: spec.dense(layout) for role, spec in problem.tensors.items()}
    return {role: spec for role, spec in dense.items() if spec.canonical() != problem.tensors[role]}
