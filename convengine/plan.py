"""A problem's kernel, held ready by the caller."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from convengine.arrays.adapter import stream_handle
from convengine.dispatch.call_key import identify
from convengine.dispatch.fast_path import Routes
from convengine.dispatch.launch import Launch
from convengine.dispatch.realignment import realigning
from convengine.dispatch.relayout import fitted
from convengine.dispatch.request import Request, examine
from convengine.dispatch.workspace import Allocator
from convengine.errors import ArgumentError, ArgumentTypeError
from convengine.ir.arguments import Options, argument_names
from convengine.planning.offers import scratch_bytes
from convengine.planning.planner import Program
from convengine.planning.records import Trial
from convengine.planning.report import explain
from convengine.plugin_api.kernel import Kernel
from convengine.selection import SelectionCache

_MAX_LAUNCHES = 64


class Plan:
    """What `Engine.plan` returns. It never tunes, is thread-safe, and outlives eviction and its engine."""

    def __init__(
        self,
        request: Request,
        options: Options,
        program: Program,
        kernel: Kernel,
        allocator: Allocator | None,
        limit_bytes: int,
    ) -> None:
        self._request = request
        self._kind = request.problem.kind
        self._options = options
        self._program = program
        self._kernel = kernel
        self._allocator = allocator
        self._limit_bytes = limit_bytes
        self._launches: SelectionCache[Hashable, Launch] = SelectionCache(_MAX_LAUNCHES)
        self._routes = Routes()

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
        """Who does the arithmetic: "none" for an empty problem, or if a rewrite does it all."""
        return self._program.built.choice.leaf.backend or "none"

    @property
    def algorithm(self) -> str:
        """The backend's name for its kernel."""
        return self._program.built.choice.leaf.candidate

    @property
    def rewrites(self) -> tuple[str, ...]:
        """The steps round that kernel, from the outside in."""
        compact = ["compact"] * (self._request.problem != self._program.problem)
        return (*compact, *(link.candidate for link in self._program.built.choice.chain[:-1]))

    @property
    def workspace_bytes(self) -> int:
        """All the scratch that a call needs, the rewrites' temporaries included."""
        planned = self._request
        kernel = realigning(self._kernel, planned.problem, planned.misaligned, self._program.runtime)
        return scratch_bytes(kernel.workspace_bytes)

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
        try:
            result = self._routes.follow(self._kind, arrays, stream, None) if workspace is None else None
        except Exception as error:
            self._bind(arrays, identify(self._kind, arrays, None, None)[-1]).blame(error)
        if result is not None:
            return result
        given = stream is not None
        key, addresses, owners, handle = identify(
            self._kind, arrays, stream_handle(stream) if given else None, None
        )
        launch = self._launches.recall(key)
        if launch is None:
            launch = self._launches.get_or_select(key, lambda: self._bind(arrays, handle))
        if launch.may_have_route and not given and workspace is None:
            self._routes.learn(key, handle, lambda: launch.route(arrays, handle, ()))
        return launch.run(arrays, addresses, owners, handle, given, workspace)

    def _bind(self, arrays: Sequence[Any], stream: int) -> Launch:
        self._routes.clear()  # Another launch may have to make room.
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
        kernel = self._kernel
        if request.problem != planned.problem:
            kernel = fitted(self._program, request.problem, self._limit_bytes, stream)
        return Launch(request, self._program, kernel, arrays, self._allocator)
