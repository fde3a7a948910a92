"""The language that rewrites are written in: steps of the runtime, and inner problems."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from convengine.ir.encoding import Encoding
from convengine.ir.epilogue import Epilogue
from convengine.ir.formula import Formula
from convengine.ir.problem import Problem
from convengine.ir.roles import PACKED, WORKSPACE
from convengine.ir.tensor import DType, TensorSpec, align_scratch
from convengine.plugin_api.kernel import Candidate
from convengine.rewrites.view import View
from convengine.runtimes import Elementwise, Step
from convengine.runtimes.graph_steps import SOURCE_ROLES, Pointwise


@dataclass(frozen=True)
class Transform:
    """A step that the runtime builds, such as a copy or an FFT, with a view for each of its roles."""

    operation: Step
    views: Mapping[str, View]


@dataclass(frozen=True)
class Inner:
    """A step that is itself a problem, which gets its kernel by selection, with a view for each role."""

    problem: Problem
    views: Mapping[str, View]


@dataclass
class Lowering:
    """The steps that compute `problem`, built up by a rewrite."""

    problem: Problem
    steps: list[Transform | Inner] = field(default_factory=list)
    packing_steps: list[Transform] = field(default_factory=list)
    temporary_bytes: int = 0
    packed_bytes: int = 0

    @property
    def operands(self) -> dict[str, View]:
        """The outer problem's tensors, by role."""
        return {role: View(role, spec) for role, spec in self.problem.tensors.items()}

    @property
    def inner_problems(self) -> list[Problem]:
        """The distinct inner problems, in the order of their first use."""
        return list(dict.fromkeys(step.problem for step in self.steps if isinstance(step, Inner)))

    def temporary(self, spec: TensorSpec) -> View:
        """Reserves room in the workspace for a tensor like `spec`."""
        view = View(WORKSPACE, spec, self.temporary_bytes)
        self.temporary_bytes += align_scratch(spec.span_bytes)
        return view

    def buffer_for(self, source: View, spec: TensorSpec) -> View:
        """Reserves room for a tensor like `spec` that is computed from `source`.

        If that is the prepacked weights, the room is among the packed weights, so that it is filled only
        once.
        """
        if source.buffer != "w" or not self.problem.prepacked:
            return self.temporary(spec)
        view = View(PACKED, spec, self.packed_bytes)
        self.packed_bytes += align_scratch(spec.span_bytes)
        return view

    def add(self, step: Transform) -> None:
        """Adds a step to each call, or to the packing if it writes packed weights."""
        (self.packing_steps if step.views["y"].buffer == PACKED else self.steps).append(step)

    def converted(self, source: View, spec: TensorSpec) -> View:
        """Gives the input `source` as a tensor like `spec`, adding a copy unless it is laid out so already.

        Each axis of `spec` may join several of the source's.
        """
        if source.lies_as(spec):
            return source.relabelled(spec)
        view = self.buffer_for(source, spec)
        self.transform(view.split_as(source.spec.shape), source)
        return view

    def transform(
        self,
        result: View,
        source: View | None,
        epilogue: Epilogue = Epilogue(),  # noqa: B008 - frozen
        side_input: View | None = None,
    ) -> None:
        """Adds `result = epilogue(source)`: by default a copy, or zeros if there is no source.

        Only one of the two may have limits.
        """
        bias = View("bias", epilogue.bias) if epilogue.bias else None
        slope = View("slope", epilogue.slope) if epilogue.slope else None
        epilogue = replace(epilogue, side_input=side_input.spec if side_input else None)
        limits = result.limits or (source.limits if source else ())
        operation = Elementwise(
            result.spec, source.spec if source else None, epilogue, limits, bool(result.limits)
        )
        views = {"y": result, "x": source, "bias": bias, "side_input": side_input, "slope": slope}
        self.add(Transform(operation, {role: view for role, view in views.items() if view}))

    def pointwise(
        self, result: View, sources: Sequence[View], formula: Formula, *encodings: Encoding | None
    ) -> None:
        """Adds `result = formula(sources)`. A source with fewer axes than the result runs along its channels.

        `encodings` are the result's, and then the sources'.
        """
        rank = len(result.spec.shape)
        specs = tuple(_with_rank(source.spec, rank) for source in sources)
        views = {"y": result, **dict(zip(SOURCE_ROLES, sources, strict=False))}
        self.add(Transform(Pointwise(result.spec, specs, formula, encodings), views))

    def finish(self, sums: View, arrange: Callable[[View], View], scale: float = 1) -> None:
        """Adds the last step, which applies the epilogue to `sums` and writes the result.

        `arrange` views the result and the side input in the shape of `sums`.
        """
        operands, epilogue = self.operands, self.problem.epilogue
        side_input = arrange(operands["side_input"]) if epilogue.side_input else None
        epilogue = replace(epilogue, conv_scale=epilogue.conv_scale * scale)
        self.transform(arrange(operands[self.problem.kind.result]), sums, epilogue, side_input)

    def compute(self, views: Mapping[str, View], like: Problem | None = None) -> None:
        """Adds an inner problem: `like`, by default the outer one, with `views` for those roles."""
        like = like or self.problem
        views = {role: views.get(role) or View(role, spec) for role, spec in like.tensors.items()}
        self.steps.append(Inner(like.with_tensors({role: view.spec for role, view in views.items()}), views))

    def compute_with_weights(
        self, views: Mapping[str, View], w: View, spec: TensorSpec, like: Problem
    ) -> None:
        """Adds an inner problem that reads or writes `w`, a view of the weights, as a tensor like `spec`."""
        if self.problem.kind.result != "w" or w.lies_as(spec):
            self.compute({**views, "w": self.converted(w, spec)}, like)
            return
        gradient = self.temporary(spec)
        self.compute({**views, "w": gradient}, like)
        self.transform(w, gradient.split_as(w.spec.shape))

    def compute_on_copies(self, specs: Mapping[str, TensorSpec]) -> None:
        """Adds the outer problem as an inner one, on copies like `specs` of the tensors in those roles."""
        role, operands = self.problem.kind.result, self.operands
        views = {name: self.converted(operands[name], spec) for name, spec in specs.items() if name != role}
        if role not in specs:
            self.compute(views)
            return
        result = self.temporary(specs[role])
        self.compute(views | {role: result})
        self.transform(operands[role], result)


def _with_rank(spec: TensorSpec, rank: int) -> TensorSpec:
    """A tensor of [channels] or [samples, channels], with further axes of length 1."""
    before = (1,) * (len(spec.shape) == 1)
    after = (1,) * (rank - len(spec.shape) - len(before))
    return replace(spec, shape=before + spec.shape + after, strides=before + spec.strides + after)


def may_defer_epilogue(problem: Problem) -> bool:
    """Whether the epilogue may run as a separate step, after the sums have been stored unscaled.

    Not in float16 with a scale below 1: sums that the scale would bring into range could overflow.
    """
    return problem.dtype is not DType.FLOAT16 or abs(problem.epilogue.conv_scale) >= 1


class Strategy(Enum):
    """What a rewrite is for, which decides when a contest tries it."""

    ENABLING = auto()  # It lets more kernels take the problem, and does the same arithmetic.
    SPECULATIVE = auto()  # It changes the arithmetic, and only timing can tell whether that pays.
    SPLITTING = auto()  # Its candidates are ever finer pieces, for a problem that does not fit whole.


class Rewrite(ABC):
    """A way to turn a problem into steps of the runtime and inner problems."""

    name: str
    strategy = Strategy.ENABLING
    removes_epilogue = False  # Whether its inner problem is the outer one, less the epilogue.
    removes_prologue = False  # Whether it takes a problem that has a prologue, which no other is offered.
    takes_integers = False  # Whether it is offered quantized problems.
    only_relabels = False  # Whether it has no step but its inner problem, so that it costs nothing.

    @abstractmethod
    def candidates(self, problem: Problem) -> Sequence[Candidate]:
        """The rewrite's variants for `problem`: none where it would change nothing, or serve no purpose."""

    @abstractmethod
    def competes(self, problem: Problem, candidate: Candidate, fast_copies: bool) -> bool:
        """Whether the candidate could be faster than a kernel that takes `problem` as it is.

        If not, it is tried only when nothing else works.
        """

    @abstractmethod
    def lower(self, problem: Problem, candidate: Candidate) -> Lowering:
        """The steps that compute `problem` by one of the rewrite's candidates."""

    def pays(self, problem: Problem, candidate: Candidate) -> bool:
        """Whether a speculative candidate is so sure to win on a GPU that it may be taken without timing."""
        return False

    def piece_count(self, candidate: Candidate) -> int:
        """Into how many pieces a candidate cuts the problem."""
        return 1
