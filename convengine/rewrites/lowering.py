"""The language that rewrites are written in: views, elementwise steps and inner problems."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from convengine.epilogue import Epilogue
from convengine.kernel import Candidate
from convengine.problem import Problem
from convengine.runtimes import Elementwise
from convengine.tensor import TensorSpec, align_scratch

WORKSPACE = "workspace"
PACKED = "packed"


@dataclass(frozen=True)
class View:
    """A tensor that starts `offset_bytes` into a buffer: an operand, the workspace or the packed weights."""

    buffer: str
    spec: TensorSpec
    offset_bytes: int = 0

    def cut(self, axis: int, start: int, stop: int) -> View:
        spec = self.spec
        shift = start * spec.strides[axis] * spec.dtype.itemsize
        shape = (*spec.shape[:axis], stop - start, *spec.shape[axis + 1 :])
        spec = replace(spec, shape=shape, alignment=math.gcd(spec.alignment, shift))
        return View(self.buffer, spec, self.offset_bytes + shift)


@dataclass(frozen=True)
class Transform:
    """An elementwise step. `views` are its result, source, bias and side input."""

    operation: Elementwise
    views: tuple[View | None, ...]


@dataclass(frozen=True)
class Inner:
    """A step that the engine selects a kernel for. `views` go by role."""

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
        return {role: View(role, spec) for role, spec in self.problem.tensors.items()}

    @property
    def inner_problems(self) -> list[Problem]:
        """Each different one, in the order of its first use."""
        return list(dict.fromkeys(step.problem for step in self.steps if isinstance(step, Inner)))

    def temporary(self, spec: TensorSpec) -> View:
        view = View(WORKSPACE, spec, self.temporary_bytes)
        self.temporary_bytes += align_scratch(spec.span_bytes)
        return view

    def converted(self, source: View, spec: TensorSpec) -> View:
        """A copy of an input in another layout or type. Constant weights are copied only once."""
        if source.buffer != "w" or not self.problem.prepacked:
            view = self.temporary(spec)
            self.transform(view, source)
            return view
        view = View(PACKED, spec, self.packed_bytes)
        self.packed_bytes += align_scratch(spec.span_bytes)
        self.packing_steps.append(Transform(Elementwise(spec, source.spec), (view, source, None, None)))
        return view

    def transform(
        self,
        result: View,
        source: View | None,
        epilogue: Epilogue = Epilogue(),  # noqa: B008 - frozen
        side_input: View | None = None,
    ) -> None:
        """Adds `result = epilogue(source)`: by default a copy, or zeros if there is no source."""
        bias = View("bias", epilogue.bias) if epilogue.bias else None
        epilogue = replace(epilogue, side_input=side_input.spec if side_input else None)
        operation = Elementwise(result.spec, source.spec if source else None, epilogue)
        self.steps.append(Transform(operation, (result, source, bias, side_input)))

    def compute(self, views: Mapping[str, View], like: Problem | None = None) -> None:
        """Adds an inner problem: `like`, by default the outer one, with `views` for those roles."""
        like = like or self.problem
        views = {role: views.get(role) or View(role, spec) for role, spec in like.tensors.items()}
        self.steps.append(Inner(like.with_tensors({role: view.spec for role, view in views.items()}), views))

    def compute_on_copies(self, specs: Mapping[str, TensorSpec]) -> None:
        """Adds the outer problem, with the roles in `specs` held in new buffers of that kind."""
        role, operands = self.problem.kind.result, self.operands
        views = {name: self.converted(operands[name], spec) for name, spec in specs.items() if name != role}
        if role not in specs:
            self.compute(views)
            return
        result = self.temporary(specs[role])
        self.compute(views | {role: result})
        self.transform(operands[role], result)


class Rewrite(Protocol):
    name: str

    def candidates(self, problem: Problem) -> Sequence[Candidate]:
        """Empty where the rewrite would change nothing."""

    def competes(self, problem: Problem, candidate: Candidate, fast_copies: bool) -> bool:
        """Whether it could be faster than a kernel that takes `problem` as it is.

        If not, it is tried only when nothing else works.
        """

    def lower(self, problem: Problem, candidate: Candidate) -> Lowering: ...
