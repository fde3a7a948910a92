"""A problem's kernel, held ready by the caller."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from convengine.config import CacheConfig
from convengine.dispatch.dispatcher import Dispatcher
from convengine.dispatch.export import native_capsule
from convengine.dispatch.launch import Launch
from convengine.dispatch.packed import PackedForm, PackedWeights
from convengine.dispatch.realignment import count_realignment
from convengine.dispatch.relayout import with_layout_conversions
from convengine.dispatch.request import Request, examine
from convengine.dispatch.workspace import Allocator
from convengine.dispatch.wrapping import for_request
from convengine.errors import ArgumentError, ArgumentTypeError
from convengine.ir.arguments import Options, argument_names
from convengine.ir.problem import Kind
from convengine.ir.roles import EPILOGUE_ROLES
from convengine.planning.offers import scratch_bytes
from convengine.planning.program import Program
from convengine.planning.records import Trial
from convengine.planning.report import explain
from convengine.planning.stats import Counters
from convengine.plugin_api.kernel import Kernel

_CACHE = CacheConfig(capacity=64)


class Plan(Dispatcher):
    """One problem's selected kernel, ready to call, as `Engine.plan` returns it.

    It never tunes, is thread-safe, and outlives both eviction from the cache and its engine.
    """

    def __init__(
        self,
        request: Request,
        options: Options,
        program: Program,
        kernel: Kernel,
        allocator: Allocator | None,
        limit_bytes: int,
        _weights: PackedWeights | None = None,
        _counters: Counters | None = None,
    ) -> None:
        super().__init__(_CACHE)
        self._request = request
        self._kind = request.problem.kind
        self._options = options
        self._program = program
        self._kernel = kernel
        self._weights = _weights
        self._form = PackedForm.of(kernel.packing)  # Whatever was packed for this kernel stays while it does.
        self._allocator = allocator
        self._limit_bytes = limit_bytes
        self._counters = _counters or Counters()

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
        """The name of the backend that computes: "none" for an empty problem, or if a rewrite does it all."""
        return self._program.built.choice.leaf.backend or "none"

    @property
    def algorithm(self) -> str:
        """The backend's name for its kernel."""
        return self._program.built.choice.leaf.candidate

    @property
    def rewrites(self) -> tuple[str, ...]:
        """The names of the rewrites round the backend's kernel, from the outside in."""
        compact = ["compact"] * (self._request.problem != self._program.problem)
        return (*compact, *(link.candidate for link in self._program.built.choice.chain[:-1]))

    @property
    def workspace_bytes(self) -> int:
        """All the scratch that a call needs, the rewrites' temporaries included."""
        return scratch_bytes(self._whole_kernel.workspace_bytes)

    @functools.cached_property
    def native(self) -> object:
        """A PyCapsule of convengine.h's `convengine_kernel`, which C can run on any thread, without the GIL.

        It takes tensors with the planned strides and alignment, and keeps alive all else that it needs. If
        the plan was made with prepacked weights, it uses those.
        """
        return native_capsule(self._request, self._whole_kernel, self._weights, self._program.runtime)

    @functools.cached_property
    def _whole_kernel(self) -> Kernel:
        return for_request(self._kernel, self._request, self._program.runtime)

    @property
    def trials(self) -> tuple[Trial, ...]:
        """Every candidate's time, scratch, error and outcome, in the contest that the selection came from."""
        return self._program.selection.trials if self._program.selection else ()

    def explain(self) -> str:
        """A table of the trials, as text, under the problem and the winner's name."""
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
        if workspace is None:
            return self._call(self._kind, arrays, stream, ())
        return self._call_in_python(self._kind, arrays, stream, (), workspace)

    def _bind(self, kind: Kind, arrays: Sequence[Any], options: tuple[Any, ...], stream: int) -> Launch:
        planned = self._request
        for role, array in zip(kind.call_roles, arrays, strict=True):
            if role in EPILOGUE_ROLES and (array is not None) != (role in planned.specs):
                state, wanted = ("missing", f"{role}=") if array is None else ("given", "none")
                raise ArgumentError(f"{role} is {state}; expected {wanted}, as when the plan was made")
        request = examine(kind, arrays, self._options, stream)
        for name, role in zip(argument_names(kind), kind.call_roles, strict=True):
            given, spec = request.specs.get(role), planned.specs.get(role)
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
        ours, theirs = planned.problem.encodings, request.problem.encodings
        if ours and theirs and theirs.w_bits > ours.w_bits:
            raise ArgumentError("w has values beyond -64 to 64; expected none, as when the plan was made")
        kernel = self._kernel
        if request.problem != planned.problem:
            kernel = with_layout_conversions(self._program, request.problem, self._limit_bytes, stream)
        if not planned.misaligned:
            count_realignment(request.misaligned, self._counters)
        return Launch(request, self._program, kernel, arrays, self._allocator)
