"""A problem's kernel, held ready by the caller."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from convengine.arguments import Options, argument_names
from convengine.arrays import adapters
from convengine.arrays.adapter import stream_handle
from convengine.errors import ArgumentError, ArgumentTypeError, CaptureError
from convengine.kernel import Kernel
from convengine.launch import Launch
from convengine.operands import Request, examine, locate
from convengine.planning.offers import scratch_bytes
from convengine.planning.planner import Program
from convengine.planning.records import Trial
from convengine.report import explain
from convengine.rewrites.compose import compose
from convengine.rewrites.lowering import Lowering
from convengine.scratch import Allocator
from convengine.selection import SelectionCache

_MAX_LAUNCHES = 64


class Plan:
    """What `Engine.plan` returns. It never tunes, is thread-safe, and outlives eviction and its engine."""

    def __init__(
        self,
        request: Request,
        options: Options,
        program: Program,
        allocator: Allocator | None,
        limit_bytes: int,
    ) -> None:
        self._request = request
        self._kind = request.problem.kind
        self._options = options
        self._program = program
        self._allocator = allocator
        self._limit_bytes = limit_bytes
        self._launches: SelectionCache[Hashable, Launch] = SelectionCache(_MAX_LAUNCHES)

    @property
    def problem(self) -> str:
        """The problem in one line, as `convengine explain` and the config's `pin` take it."""
        return str(self._program.problem)

    @property
    def name(self) -> str:
        """The winner with the rewrites round it, as the config's `exclude` and `pin` take it."""
        return self._program.built.choice.name

    @property
    def backend(self) -> str:
        """Who does the arithmetic: "none" for an empty problem."""
        return self._program.built.choice.chain[-1].backend or "none"

    @property
    def algorithm(self) -> str:
        """The backend's name for its kernel."""
        return self._program.built.choice.chain[-1].candidate

    @property
    def rewrites(self) -> tuple[str, ...]:
        """The steps round that kernel, from the outside in."""
        return tuple(link.candidate for link in self._program.built.choice.chain[:-1])

    @property
    def workspace_bytes(self) -> int:
        """All the scratch that a call needs, the rewrites' temporaries included."""
        return scratch_bytes(self._program.built.kernel.workspace_bytes)

    @property
    def trials(self) -> tuple[Trial, ...]:
        """Every candidate's time, scratch, error and outcome, in the contest that the selection came from."""
        return self._program.selection.trials if self._program.selection else ()

    def explain(self) -> str:
        """The trials as text."""
        return explain(self._program)

    def __deepcopy__(self, memo: object) -> Plan:
        return self  # It never changes, and its native handles have one owner.

    def __repr__(self) -> str:
        return f"Plan({self.problem!r}, {self.name!r})"

    def __call__(
        self,
        x: Any,
        w: Any,
        out: Any = None,
        workspace: Any = None,
        stream: Any = None,
        *,
        bias: Any = None,
        side_input: Any = None,
    ) -> Any:
        """Runs on arrays of the planned shapes, types and device, given in the pass's own order.

        `workspace` is any dense array of at least `workspace_bytes`. An array with other strides or less
        alignment than planned is copied, which takes scratch beyond that.
        """
        arrays = x, w, bias, side_input, out
        handle = adapters[type(x)].current_stream(x) if stream is None else stream_handle(stream)
        addresses, key, owners = locate(self._kind, arrays, handle)
        launch = self._launches.recall(key)
        if launch is None:
            launch = self._launches.get_or_select(key, lambda: self._bind(arrays, handle))
        return launch.run(arrays, addresses, owners, handle, stream is not None, workspace)

    def _bind(self, arrays: Sequence[Any], stream: int) -> Launch:
        names, planned = argument_names(self._kind), self._request
        for name, array, spec in zip(names[2:4], arrays[2:4], planned.specs[2:4], strict=True):
            if (array is None) != (spec is None):
                state, wanted = ("missing", f"{name}=") if spec else ("given", "none")
                raise ArgumentError(f"{name} is {state}; expected {wanted}, as when the plan was made")
        request = examine(self._kind, arrays, self._options, stream)
        for name, given, spec in zip(names, request.specs, planned.specs, strict=True):
            for fact in ("shape", "dtype", "device") if given and spec else ():
                if getattr(given, fact) != getattr(spec, fact):
                    raise (ArgumentTypeError if fact == "dtype" else ArgumentError)(
                        f"{name} has {fact} {getattr(given, fact)}; "
                        f"expected the planned {getattr(spec, fact)}"
                    )
        if planned.problem.prepacked and not request.problem.prepacked:
            raise ArgumentTypeError(
                "w is a plain array; expected prepacked weights, as when the plan was made"
            )
        return Launch(request, self._program, self._kernel_for(request, stream), arrays, self._allocator)

    def _kernel_for(self, request: Request, stream: int) -> Kernel:
        program, given = self._program, request.problem.tensors
        copies = {
            role: spec
            for role, spec in program.problem.tensors.items()
            if given[role].strides != spec.strides or given[role].alignment < spec.alignment
        }
        if not copies:
            return program.built.kernel
        role, spec = next(iter(copies.items()))
        mismatch = (
            f"{role} has strides {given[role].strides} and alignment {given[role].alignment}; "
            f"expected the planned {spec.strides} and {spec.alignment}"
        )
        if not all(spec.is_nested for spec in copies.values()):
            raise ArgumentError(mismatch)
        lowering = Lowering(replace(request.problem, prepacked=program.problem.prepacked))
        lowering.compute_on_copies(copies)
        with program.runtime.activate():
            if program.runtime.is_capturing(stream):
                raise CaptureError(f"{mismatch}. Warm up first: make the same call once before the capture")
            kernel = compose(lowering, {lowering.inner_problems[0]: program.built.kernel}, program.runtime)
        if scratch_bytes(kernel.workspace_bytes) > self._limit_bytes:
            raise ArgumentError(f"{mismatch}, since a copy would not fit in workspace_limit")
        return kernel
